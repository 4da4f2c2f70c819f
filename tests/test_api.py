import inspect
import subprocess
import sys

import pytest

import capt_ray
from capt_ray.cli import run_command
from capt_ray.config.commands import COMMANDS
from tools.generate import RENDERERS, ROOT


@pytest.mark.parametrize("path", RENDERERS)
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text(encoding="utf-8") == RENDERERS[path](), "run make generated"


def test_command_functions_expose_signature_docstring_and_summary(stored):
    assert set(COMMANDS) < set(dir(capt_ray))
    assert str(inspect.signature(capt_ray.select)).startswith("(scores, out, *, budget=0.3, ")
    assert "budget: Rows to select" in capt_ray.adapt.__doc__
    assert capt_ray.select(stored / "run/scores", out=stored / "selected").summary.startswith("Selected 48 of 160")
    with pytest.raises(TypeError, match="multiple values"):
        capt_ray.select("a", scores="b", out="c")


def test_package_import_is_lazy():
    script = "import sys, capt_ray; print([name for name in sys.modules if name.startswith(('capt_ray', 'pydantic'))])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "['capt_ray']\n"


@pytest.mark.parametrize(
    ("partial_command", "expected"), [("sw", "sweep"), ("adapt --bud", "--budget"), ("adapt --recipe pub", "published")]
)
def test_bash_completion(capsys, partial_command, expected):
    assert run_command(["completion", "bash"]) == 0
    variables = f"COMP_WORDS=(capt-ray {partial_command}); COMP_CWORD={len(partial_command.split())}"
    script = f'{capsys.readouterr().out}\n{variables}; _shtab_capt_ray; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [expected]
