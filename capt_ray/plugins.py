"""Import and fingerprinting of plugins: user-defined functions and classes that an option names as `module:name`."""

import ast
import hashlib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from itertools import accumulate
from pathlib import Path
from typing import Any

from capt_ray.errors import InputError, get_first_line


def is_import_path(name: str) -> bool:
    return ":" in name


def import_object(import_path: str, option_name: str) -> Any:
    """Import and return the object at `import_path`, which is the value of the option `option_name`.

    The working directory is searched too, as it is by `python -m` and by Ray workers.
    """
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(import_path)
    except Exception as error:
        reason = "omit .py" if ".py:" in import_path else f"{type(error).__name__}: {get_first_line(error)}"
        raise InputError(f"{option_name}={import_path!r} cannot be imported as module:name ({reason})") from error


@contextmanager
def wrap_plugin_errors(option_name: str) -> Iterator[None]:
    """Convert any exception from a call of the plugin that `option_name` names to `InputError`."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # skip this frame and the caller's
        call_site = f" (in {os.path.basename(frames[0].filename)}, line {frames[0].lineno})" if frames else ""
        raise InputError(
            f"option {option_name!r}: the plugin raised {type(error).__name__}: {get_first_line(error)}{call_site}"
        ) from error


def fingerprint_code(plugin: Any) -> str:
    """Hash the source of `plugin`'s module and of the modules that it imports, so that an edit invalidates results."""
    module_name = plugin.__module__
    try:
        sources = {module_name: inspect.getsource(sys.modules[module_name])}
    except (OSError, TypeError):  # defined interactively: without source code, results are never reused
        return os.urandom(32).hex()
    pending = [(sources[module_name], sys.modules[module_name].__package__)]
    while pending:
        for name in _list_imports(*pending.pop()):
            if name not in sources and (spec := _find_user_module(name, module_name)):
                sources[name] = decode_source(Path(str(spec.origin)).read_bytes())
                pending.append((sources[name], spec.parent))
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()


def _list_imports(source: str, package: str | None) -> Iterator[str]:
    """Yield each name that `source` may import as a module, inside functions too, with its parent packages."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{parent}.{alias.name}" for alias in node.names]
        for name in names:
            yield from _list_prefixes(name)


def _find_user_module(name: str, plugin_module_name: str) -> ModuleSpec | None:
    """Return the spec of `name` if it is Python source, other than that of a library. Nothing is imported."""
    package, *submodule_names = _list_prefixes(name)
    spec = find_spec(package) if package != "__main__" else None
    if not spec or (package != plugin_module_name.partition(".")[0] and _is_library(spec)):
        return None
    for submodule_name in submodule_names:
        search_path = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(submodule_name, list(search_path)) if search_path else None
    return spec if spec and str(spec.origin).endswith(".py") else None


def _is_library(spec: ModuleSpec) -> bool:
    """Return whether a top-level module is capt_ray, in the standard library, or a non-editable installation."""
    if spec.name == __package__ or spec.name in sys.stdlib_module_names:
        return True
    paths = spec.submodule_search_locations or [str(spec.origin)]
    return any(next(Path(path).parent.glob("*.dist-info"), None) for path in paths)


def _list_prefixes(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(accumulate(name.split("."), "{}.{}".format))
