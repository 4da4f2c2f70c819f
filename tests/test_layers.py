"""Imports point down the layers of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import capt_ray

# Packages in one layer do not import each other.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["__init__", "api"],
    ["pipelines"],
    ["experiments"],
    ["stages"],
    ["runtime"],
    ["training", "inference"],
    ["reporting"],
    ["selection", "evaluation"],
    ["tasks"],
    ["engine", "ingest"],
    ["data"],
    ["storage"],
    ["config"],
    ["plugins"],
    ["errors", "startup", "version"],
]
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages}
ALLOWED_IMPORTERS = {"ray": {"experiments", "runtime"}, "deepspeed": {"training"}, "unittest": set()}
ROOT = Path(capt_ray.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))


def get_package(file):
    return file.relative_to(ROOT).parts[0].removesuffix(".py")


def list_imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_every_package_has_a_layer():
    assert {get_package(file) for file in FILES} == LAYER_INDICES.keys()


@pytest.mark.parametrize("package", LAYER_INDICES)
def test_imports_point_down(package):
    for file in (file for file in FILES if get_package(file) == package):
        for name in list_imports(file):
            library, imported_package, *_ = [*name.split("."), "__init__"]
            assert package in ALLOWED_IMPORTERS.get(library, {package}), f"{file} imports {name}"
            if library == "capt_ray" and imported_package != package:
                assert LAYER_INDICES[imported_package] > LAYER_INDICES[package], f"{file} imports {name}"


def test_only_the_demo_calls_another_pipeline():
    pipelines = (ROOT / "pipelines").glob("*.py")
    callers = {file.stem for file in pipelines for name in list_imports(file) if name.startswith("capt_ray.pipelines")}
    assert callers == {"demo"}


def test_private_ray_interfaces_are_confined():
    users = {file.stem for file in FILES for name in list_imports(file) if name.startswith("ray.") and "._" in name}
    assert users == {"address", "compatibility"}


def test_the_tasks_that_read_and_sort_do_not_import_torch():
    code = "import sys, capt_ray.runtime.data_tasks; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
