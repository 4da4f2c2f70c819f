"""The commands as Python functions, with signatures and docstrings generated from `capt_ray.config`."""

import importlib
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any

from pydantic.fields import FieldInfo

from capt_ray.config.commands import COMMANDS
from capt_ray.config.parsing import describe_option
from capt_ray.errors import CaptRayError, get_first_line
from capt_ray.reporting.progress import log_to_stderr
from capt_ray.storage.config_files import read_yaml

CONFIG_FILE_DESCRIPTION = "A YAML file of options, which the keyword arguments override."


class Result(dict[str, Any]):
    """A command's result, as printed by `--json`. A notebook displays its `summary`."""

    command: str

    @property
    def summary(self) -> str:
        """The text that the command prints without `--json`."""
        from capt_ray.reporting.terminal import format_summary

        return format_summary(self.command, self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary)


def execute_command(command: str, options: Mapping[str, Any]) -> Result:
    config = COMMANDS[command].parse(options)  # validated before the slow imports
    log_to_stderr()
    try:
        pipeline = importlib.import_module(f"capt_ray.pipelines.{command}")
        result = Result(getattr(pipeline, f"run_{command}")(config))
    except OSError as error:  # a storage error, such as access denied by S3
        raise CaptRayError(get_first_line(error)) from error
    except _get_hub_error_type() as error:
        raise CaptRayError(f"Hugging Face cannot be reached: {get_first_line(error)}") from error
    result.command = command
    return result


def _get_hub_error_type() -> type[Exception]:
    from huggingface_hub.utils import httpx  # deferred until an exception has to be matched

    return httpx.HTTPError


def _create_parameters(fields: Mapping[str, FieldInfo], has_config_parameter: bool) -> list[Parameter]:
    """Return a command function's parameters. The options after the last required one are keyword-only."""
    if has_config_parameter:
        parameters = [Parameter("config", Parameter.POSITIONAL_OR_KEYWORD, default=None)]
        positional_count = 0
    else:
        parameters = []
        positional_count = max(
            (index + 1 for index, field in enumerate(fields.values()) if field.is_required()), default=0
        )
    has_optional_field = False
    for index, (name, field) in enumerate(fields.items()):
        default = None if field.is_required() else field.default
        has_optional_field = has_optional_field or not field.is_required()
        if index >= positional_count:
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
        elif has_optional_field:  # a required parameter cannot follow an optional one, such as `proxy` of `score`
            parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default))
        else:
            parameters.append(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD))
    return parameters


def _create_command_function(command: str) -> Callable[..., Result]:
    config_class = COMMANDS[command]
    fields = config_class.get_ordered_fields()
    # The commands that run an update take a YAML file as their first argument, so none of their keywords is required.
    has_config_parameter = "recipe" in fields
    parameters = _create_parameters(fields, has_config_parameter)
    positional_signature = Signature(
        [parameter for parameter in parameters if parameter.kind != Parameter.KEYWORD_ONLY]
    )

    def command_function(*arguments: Any, **keywords: Any) -> Result:
        options = dict(**positional_signature.bind_partial(*arguments).arguments, **keywords)
        config_path = options.pop("config", None) if has_config_parameter else None
        if config_path is not None:
            options = read_yaml(config_path) | options
        return execute_command(command, options)

    descriptions = {"config": CONFIG_FILE_DESCRIPTION} if has_config_parameter else {}
    descriptions |= {name: describe_option(field) for name, field in fields.items()}
    argument_lines = "\n".join(f"    {name}: {description}" for name, description in descriptions.items())
    command_function.__doc__ = f"{config_class.__doc__}\n\nArgs:\n{argument_lines}"
    command_function.__name__ = command_function.__qualname__ = command
    command_function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command_function


globals().update({command: _create_command_function(command) for command in COMMANDS})
