"""Every combination of task, command and interface either succeeds or fails with the expected error."""

import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks.combinations import EXPECTED_ERRORS, INTERFACES, TASKS, build_cases, open_runner, write_inputs
from capt_ray.config.commands import COMMANDS

# A pattern for each case's output when it succeeds on the 100 generated rows.
EXPECTED_OUTPUTS = {
    "prepare": r"\b(100|9\d) {task} rows",
    "train": r"Trained on 100 unweighted rows in 4 steps",
    "score": r"Scored 100 rows",
    "select": r"Selected 30 of 100 rows",
    "evaluate": r"rows +100\nloss +\d",
    "predict-rows": r"Computed predictions for 100 rows",
    "predict-context": r"probability\n.*\n(\d+ +\d+ +0\.\d+\n?){{10}}",
    "predict-user": r"probability\n.*\n(\d+ +\d+ +0\.\d+\n){{10}}\nItems that the user has rated: \d",
    "adapt": r"Selected 30 of 100 rows[\s\S]*Selected model",
    "report": r"Report: .*report.html",
    "export-model": r"Merged weights in float32",
    "export-rows": r"Wrote 30 rows",
    "forget": r"Removed 0 rows from the retrieval memory, which now holds 100",
    "sweep": r"\n0.1 +10 .*\n0.3 +30 [\s\S]*Selected model",
    "study-methods": r"random[\s\S]*Updates: 1,",
    "study-models": r"stream +0\.\d+[\s\S]*Models: 1,",
}
# The only combination not marked slow. Other tests already cover much of recommend and preference through Python.
CI_COMBINATION = ("text", "python")


def test_cases_cover_every_command():
    cases = build_cases(Path(), "text")
    assert cases.keys() == EXPECTED_OUTPUTS.keys()
    assert {command for command, _ in cases.values()} == COMMANDS.keys() - {"demo"}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("task", "interface"),
    [
        pytest.param(task, interface, marks=[] if (task, interface) == CI_COMBINATION else [pytest.mark.slow])
        for task in TASKS
        for interface in INTERFACES
    ],
)
def test_command_succeeds_or_fails_with_the_expected_error(task, interface, tmp_path):
    write_inputs(tmp_path, task, 100)
    environment = os.environ | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with open_runner(interface, tmp_path, environment) as run_command:
        for name, (command, options) in build_cases(tmp_path, task).items():
            is_success, output = run_command(command, options)
            assert is_success == ((name, task) not in EXPECTED_ERRORS), output
            pattern = EXPECTED_OUTPUTS[name].format(task=task) if is_success else EXPECTED_ERRORS[name, task]
            assert re.search(pattern, output), output
            assert "Traceback" not in output
