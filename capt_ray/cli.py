"""The `capt-ray` command. Its arguments are generated from the config classes in `capt_ray.config.commands`."""

import argparse
import faulthandler
import gc
import json
import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

import capt_ray
from capt_ray import api
from capt_ray.config.commands import COMMANDS
from capt_ray.config.parsing import BaseOptions, apply_nested_override, describe_option
from capt_ray.errors import CaptRayError, InputError
from capt_ray.reporting.progress import log_to_stderr
from capt_ray.startup import collect_garbage_rarely
from capt_ray.storage.config_files import read_yaml
from capt_ray.version import VERSION

SHELLS = ("bash", "zsh", "fish")
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
EXIT_TERMINATED = 143

_sigterm_received = threading.Event()


def main(arguments: Sequence[str] | None = None) -> int:
    """Configure the process's logging and signal handling, run the command, and return its exit code."""
    collect_garbage_rarely()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # torchao 0.18 causes two warnings on import
    # DeepSpeed warns on import that it found no GPU, and resets its own level.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, _handle_sigterm)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with _redirect_native_stderr():
        log_to_stderr()
        exit_code = run_command(arguments)
    gc.freeze()  # otherwise garbage collection of torch's objects delays the exit by a second
    return exit_code


def _handle_sigterm(*_: object) -> NoReturn:
    """Raise `KeyboardInterrupt`, the only exception that Ray's blocking calls propagate unchanged."""
    _sigterm_received.set()
    raise KeyboardInterrupt


def run_command(arguments: Sequence[str] | None) -> int:
    """Run the command in `arguments`, print its result or error message, and return the exit code."""
    try:
        command, is_json_output, options = parse_command_line(arguments)
        if command == "completion":
            print(_generate_completion_script(options["shell"]))
            return 0
        with redirect_stdout(sys.stderr):  # libraries print to stdout, which is reserved for the result
            result = api.execute_command(command, options)
    except CaptRayError as error:
        print(f"capt-ray: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except KeyboardInterrupt:
        print(f"capt-ray: {'terminated' if _sigterm_received.is_set() else 'interrupted'}", file=sys.stderr)
        return EXIT_TERMINATED if _sigterm_received.is_set() else EXIT_INTERRUPTED
    with suppress(BrokenPipeError):  # raised under `| head`, for example
        print(json.dumps(result, indent=2) if is_json_output else result.summary, flush=True)
    return 0


@contextmanager
def _redirect_native_stderr() -> Iterator[None]:
    """Redirect file descriptor 2 to a temporary file, which is printed only after an unhandled exception.

    Ray's C++ core writes to it regardless of the logging configuration. The descriptor is not restored, because
    extension modules also write to it at interpreter shutdown.
    """
    sys.stderr = open(os.dup(2), "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.enable(sys.stderr)
    with tempfile.NamedTemporaryFile("w+", prefix="capt-ray-", suffix=".log", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception:
            log.seek(0)
            sys.stderr.write(log.read())
            raise


class _ArgumentParser(argparse.ArgumentParser):
    """Raises `InputError` instead of printing the usage and exiting."""

    def error(self, message: str) -> NoReturn:
        if message.endswith("required: path"):
            message = "expected a format and then a path, as in: prepare table chats.csv"
        raise InputError(f"{message} (see {self.prog} --help)")


class _AppendWithCommaAction(argparse.Action):
    """Concatenates the values of a repeated list option, separated by commas."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        previous_value = getattr(namespace, self.dest, None)
        setattr(namespace, self.dest, ",".join(filter(None, [previous_value, value])))


def parse_command_line(arguments: Sequence[str] | None) -> tuple[str, bool, dict[str, Any]]:
    """Return the command, whether `--json` is set, and the unvalidated options.

    Precedence: NAME=VALUE overrides, then flags, then the YAML file.
    """
    namespace, remaining_arguments = _create_parser().parse_known_args(arguments)
    options = vars(namespace)
    command = options.pop("command")
    is_json_output = options.pop("json", False)
    if command == "completion":
        return command, False, options
    # Without a YAML file, argparse assigns the first override to `config`.
    if "=" in options.get("config", "") and not os.path.exists(options["config"]):
        remaining_arguments.insert(0, options.pop("config"))
    overrides = [_parse_override(command, argument) for argument in remaining_arguments]
    if "config" in options:
        options = read_yaml(options.pop("config")) | options
    for name, nested_key, value in overrides:
        try:
            options[name] = apply_nested_override(options.get(name), nested_key, value) if nested_key else value
        except ValueError as error:
            raise InputError(f"option '{name}.{nested_key}' {error}") from None
    return command, is_json_output, options


def _parse_override(command: str, argument: str) -> tuple[str, str, str]:
    """Split NAME=VALUE or NAME.KEY=VALUE into the name, the nested key (possibly empty) and the value."""
    dotted_name, separator, value = argument.partition("=")
    if not separator and not argument.startswith("--"):
        hint = "put a glob in quotes" if os.path.exists(argument) else f"see capt-ray {command} --help"
        raise InputError(f"unexpected argument {argument!r} ({hint})")
    name, _, nested_key = dotted_name.removeprefix("--").replace("-", "_").partition(".")
    COMMANDS[command].validate_option_name(name)
    if not separator:
        raise InputError(f"write {argument}=VALUE, without a space")
    return name, nested_key, value


def _create_parser(is_for_completion: bool = False) -> argparse.ArgumentParser:
    parser = _ArgumentParser(prog="capt-ray", description=(capt_ray.__doc__ or "").partition("\n")[0])
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command, config_class in COMMANDS.items():
        description = config_class.__doc__
        subparser = subparsers.add_parser(
            command, help=description, description=description, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        if config_class.accepts_config_file:
            subparser.add_argument(
                "config", nargs="?", help="A YAML file of options; flags and NAME=VALUE override it."
            )
        _add_options(subparser, config_class, is_for_completion)
        subparser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    description = 'Print a shell completion script, as in: eval "$(capt-ray completion bash)".'
    subparsers.add_parser("completion", help=description, description=description).add_argument("shell", choices=SHELLS)
    return parser


def _add_options(parser: argparse.ArgumentParser, config_class: type[BaseOptions], is_for_completion: bool) -> None:
    """Add each option of `config_class` under its heading, and a usage line that names only the required ones."""
    usage = ["%(prog)s"]
    for heading, fields in config_class.group_by_heading().items():
        group = parser.add_argument_group(heading)
        for name, field in fields.items():
            help_text = describe_option(field).replace("%", "%%")
            if name in config_class.positional_options:
                parser.add_argument(name, help=help_text)
                usage.append(name)
                continue
            flag = f"--{name.replace('_', '-')}"
            is_flag_required = field.is_required() and not config_class.accepts_config_file
            if field.is_required():
                help_text += " Required."
            keywords = _get_argparse_keywords(field, is_for_completion)
            group.add_argument(flag, required=is_flag_required, help=help_text, **keywords)
            if is_flag_required:
                usage.append(f"{flag} {name.upper()}")
    if config_class.accepts_config_file:
        usage.append("[config]")
    parser.usage = " ".join([*usage, "[OPTION ...] [NAME=VALUE ...]"])


def _get_argparse_keywords(field: FieldInfo, is_for_completion: bool) -> dict[str, Any]:
    """Return the keywords of `add_argument` that depend on the type of `field`."""
    if field.annotation in (bool, bool | None):
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(field.annotation) is list or field.annotation == dict[str, str]:
        return {"action": _AppendWithCommaAction}
    if get_origin(field.annotation) is not Literal:
        return {}
    # argparse's `choices` is case-sensitive, so outside completion the config class validates the value instead.
    choices = get_args(field.annotation)
    return {"choices": choices} if is_for_completion else {"metavar": "|".join(choices)}


def _generate_completion_script(shell: Any) -> str:
    import shtab

    return shtab.complete(_create_parser(is_for_completion=True), shell)
