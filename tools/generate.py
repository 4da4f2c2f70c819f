"""Generates `docs/settings.md` and `capt_ray/__init__.pyi` from `capt_ray.config`."""

import inspect
import subprocess
import sys
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

import capt_ray
from capt_ray.config.commands import COMMANDS

ROOT = Path(__file__).parent.parent
NOTICE = "Written by tools/generate.py; change capt_ray/config.py, and run `make generated`."
PATHS = {"model", "target", "proxy", "source", "run", "against", "out", "config"}
# Settings that take more than the type that they are read into.
GIVEN_AS = {
    "budget": "float | str",
    "replay_budget": "float | str | None",
    "budgets": "Iterable[float | str] | None",
    "seeds": "Iterable[int] | None",
    "methods": "Iterable[str] | Mapping[str, Mapping[str, Any] | None]",
    "tolerance": "float | str",
    "columns": "Mapping[str, str] | str",
    "exclude": "Iterable[str]",
    "candidates": "Iterable[str]",
    "models": "Iterable[str] | Mapping[str, Mapping[str, Any] | None] | None",
    "context": "str | list[dict[str, Any]] | None",
}
STUB = f"""# {NOTICE}

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal

from capt_ray.api import Result as Result
from capt_ray.errors import CaptRayError as CaptRayError
from capt_ray.errors import InputError as InputError
from capt_ray.inference.ranker import Ranker as Ranker
from capt_ray.inference.recommender import Recommender as Recommender
from capt_ray.tasks.recommend.encoder import Wording as Wording
from capt_ray.tasks.recommend.model import RecommendModel as RecommendModel

type _Path = str | PathLike[str]
# A path, an Arrow table, a pandas frame, a Ray dataset or a Hugging Face data set.
type _Rows = object
"""


def settings_page() -> str:
    takers: dict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    for command, config in COMMANDS.items():
        for name, field in config.in_order().items():
            takers[name, _default(field), _meaning(field)].append(command)
    groups = defaultdict(list)
    for (name, default, meaning), commands in takers.items():
        groups[tuple(commands)].append(f"| `{name}` | {default} | {meaning} |")
    lines = [f"<!-- {NOTICE} -->", "# Settings", "", "| command | |", "| --- | --- |"]
    lines += [f"| `{command}` | {config.__doc__} |" for command, config in COMMANDS.items()]
    lines += [
        "",
        "Each heading names the commands that take its settings. [Commands](commands.md) says how to give them.",
    ]
    for commands in sorted(groups, key=lambda own: (len(own) > 1, list(COMMANDS).index(own[0]), len(own))):
        lines += ["", f"## {', '.join(commands)}", "", "| setting | default | |", "| --- | --- | --- |"]
        lines += groups[commands]
    return "\n".join(lines) + "\n"


def _default(field: FieldInfo) -> str:
    return (
        "required"
        if field.is_required()
        else ""
        if field.default in (None, [], {})
        else f"`{str(field.default).lower() if isinstance(field.default, bool) else field.default}`"
    )


def _meaning(field: FieldInfo) -> str:
    words = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return " ".join(str(field.description).split()) + f" One of {', '.join(f'`{word}`' for word in words)}." * bool(
        words
    )


def stub() -> str:
    functions = []
    for command, config in COMMANDS.items():
        function, parameters = getattr(capt_ray, command), []
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
                parameters.append("*")
            kind = _type_of(name, config.model_fields.get(name))
            parameters.append(f"{name}: {kind}" + " = ..." * (parameter.default is not parameter.empty))
        wrapped = (textwrap.fill(line, 112, subsequent_indent=" " * 8) for line in function.__doc__.splitlines())
        about = textwrap.indent('"""' + "\n".join(wrapped) + '\n"""', " " * 4)
        functions.append(f"def {command}({', '.join(parameters)}) -> Result:\n{about}\n")
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", "__init__.pyi"]
    return subprocess.check_output(formatter, input="\n".join([STUB, *functions]), encoding="utf-8", cwd=ROOT)


def _type_of(name: str, field: FieldInfo | None) -> str:
    if name in PATHS or not field or (name in ("data", "items", "history") and field.annotation is not Any):
        return "_Path" + " | None" * (not field or field.default is None)
    return GIVEN_AS.get(name) or ("_Rows" if field.annotation is Any else _written(field.annotation))


def _written(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin in (list, dict):
        return f"{origin.__name__}[{', '.join(map(_written, arguments))}]"
    if hasattr(kind, "__metadata__"):
        return _written(arguments[0])
    return " | ".join(map(_written, arguments)) or ("None" if kind is type(None) else kind.__name__)


FILES = {"docs/settings.md": settings_page, "capt_ray/__init__.pyi": stub}

if __name__ == "__main__":
    for name, text in FILES.items():
        (ROOT / name).write_text(text(), encoding="utf-8")
