"""The runner of `make gpu-checks`, and the commands of its groups."""

import json
import time

import pytest

from benchmarks.gpu_checks import jobs
from benchmarks.gpu_checks.__main__ import create_parser, select_checks
from benchmarks.gpu_checks.runner import Check, VerificationError, run_checks
from capt_ray.cli import parse_command_line
from capt_ray.config.commands import COMMANDS


def parse_arguments(*argv):
    arguments = create_parser().parse_args(argv)
    arguments.scoring_options = []
    return arguments


def reject_output():
    raise VerificationError("wrong output")


def test_each_check_has_a_separate_status_and_log(tmp_path):
    checks = [
        Check("crash", ["-c", "raise SystemExit('cause')"]),
        Check("success", ["-c", "print('done')"]),
        Check("wrong", ["-c", ""], verify=reject_output),
    ]
    results = run_checks(checks, 2, tmp_path, deadline=time.monotonic() + 300)
    assert [result.status for result in results] == ["FAILED", "passed", "FAILED"]
    assert "wrong output" in results[2].detail
    assert [(tmp_path / f"{name}.log").read_text() for name in ("crash", "success")] == ["cause\n", "done\n"]


def test_the_deadline_stops_a_check_and_reports_pending_checks(tmp_path):
    checks = [Check("hang", ["-c", "import time; time.sleep(3600)"]), Check("waiting", ["-c", ""])]
    results = run_checks(checks, 1, tmp_path, deadline=time.monotonic() + 2)
    assert [result.status for result in results] == ["TIMED OUT", "NOT STARTED"]


def test_checks_are_selected_by_group_or_prefix_with_their_reference():
    selected = select_checks(parse_arguments("--checks", "offload", "scoring"))
    assert {group: [check.name for check in checks] for group, checks in selected.items()} == {
        "jobs": ["train", "offload-optimizer", "offload-all"],
        "speed": ["scoring-1b", "scoring-8b"],
    }
    with pytest.raises(ValueError, match="'typo' matches no group"):
        select_checks(parse_arguments("--checks", "typo"))


@pytest.mark.parametrize("check", jobs.list_checks(parse_arguments()), ids=lambda check: check.name)
def test_each_job_has_valid_options(check):
    command, _, options = parse_command_line(check.arguments[2:])
    assert COMMANDS[command].parse(options).out.endswith(check.name)


@pytest.mark.parametrize(
    ("device", "losses", "message"), [("tpu", [4, 4, 2, 2], "expected device"), (None, [4, 4, 3, 3], "losses differ")]
)
def test_a_job_on_the_wrong_device_or_with_different_losses_fails(tmp_path, device, losses, message):
    for name, values in {"train": [4, 4, 2, 2], "zero-3": losses}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "training.json").write_text(json.dumps({"losses": [values]}))
        (tmp_path / name / "manifest.json").write_text(json.dumps({"result": {"device": device or jobs.get_device()}}))
    with pytest.raises(VerificationError, match=message):
        jobs.verify_job(tmp_path / "zero-3")
