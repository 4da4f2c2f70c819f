"""Every file agrees on the Python version, and `make` finds that version or fails with an explanation."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

REPOSITORY_ROOT = Path(__file__).parent.parent
VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()
PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]


def test_the_package_and_the_image_require_the_pinned_version():
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{minor}" for minor in range(30))) == [VERSION]
    assert f"FROM python:{VERSION}-" in (REPOSITORY_ROOT / "cluster/Dockerfile").read_text()


def test_every_imported_distribution_is_declared():
    requirements = [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["quantize"]]
    declared = {canonicalize_name(Requirement(requirement).name) for requirement in requirements}
    modules = set()
    for path in (REPOSITORY_ROOT / "capt_ray").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    third_party = modules - sys.stdlib_module_names - {"capt_ray"}
    assert "tokenizers" in third_party
    assert {
        name for name in third_party if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [name])))
    } == set()


@pytest.fixture
def bin_directory(tmp_path):
    """The only directory on PATH. Its `python3` reports a newer version."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in ("bash", "cat", "dirname", "make"):
        (directory / name).symlink_to(shutil.which(name))
    write_script(directory / "python3", f'exec {sys.executable} -c "import sys; sys.version_info = (3, 99); $2"')
    return directory


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_with_path(bin_directory, *command, cwd=REPOSITORY_ROOT, **variables):
    environment = {"PATH": str(bin_directory), **variables}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_a_versioned_interpreter_is_preferred_to_a_newer_default(bin_directory):
    write_script(bin_directory / f"python{VERSION}", f'exec {sys.executable} "$@"')
    assert run_with_path(bin_directory, "tools/find-python.sh").stdout.strip() == sys.executable
    process = run_with_path(bin_directory, "tools/find-python.sh", PYTHON="python3")
    assert process.returncode == 1 and "PYTHON=python3 is another version" in process.stderr


def test_uv_installs_a_missing_interpreter(bin_directory):
    marker = bin_directory / "installed"
    write_script(
        bin_directory / "uv", f'if [ "$2" = install ]; then echo "/uv/python$3" > {marker}; else cat {marker}; fi'
    )
    assert run_with_path(bin_directory, "tools/find-python.sh").stdout == f"/uv/python{VERSION}\n"


def test_make_fails_with_the_install_command_and_keeps_the_old_environment(bin_directory, tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version", "tools/find-python.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY_ROOT / name, tmp_path / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    process = run_with_path(bin_directory, "make", "demo", cwd=tmp_path)
    assert process.returncode != 0 and re.search(f"uv python install {VERSION}", process.stderr)
    assert (tmp_path / ".venv/bin").is_dir() and "pip install" not in process.stdout
