"""Run the GPU checks. Each group ends within --timeout and reports one status for each check."""

import argparse
import json
import os
import shutil
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import harness
from benchmarks.gpu_checks import correctness, jobs, speed
from benchmarks.gpu_checks.runner import Check, CheckResult, run_checks
from benchmarks.gpu_checks.shapes import SHAPES

GROUPS = {"jobs": jobs, "tests": correctness, "speed": speed}
# Reserved for interpreter startup and for stopping the checks that are still running.
SHUTDOWN_SECONDS = 25
MARKER_FILE_NAME = ".gpu-checks"


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_checks",
        description=__doc__,
        epilog="Other options are passed to benchmarks.scoring.",
        allow_abbrev=False,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu-checks"), help="directory for models, logs and results"
    )
    parser.add_argument(
        "--checks", nargs="+", default=list(GROUPS), help=f"groups ({', '.join(GROUPS)}) or prefixes of check names"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"], help="8b needs an 80 GB GPU")
    parser.add_argument(
        "--tokenizer", help="model whose tokenizer to use; the built-in one suits only the generated workloads"
    )
    parser.add_argument("--timeout", type=harness.parse_positive_float, default=480, help="seconds for each group")
    parser.add_argument("--list", action="store_true", help="print the selected checks and exit")
    return parser


def select_checks(arguments: argparse.Namespace) -> dict[str, list[Check]]:
    """Return the checks that match `arguments.checks`, by group. Raise `ValueError` for a name without a match."""
    selected: dict[str, list[Check]] = {}
    unmatched = set(arguments.checks)
    for group_name, group in GROUPS.items():
        checks = group.list_checks(arguments)
        selected_names = set()
        for check in checks:
            if matches := {name for name in arguments.checks if name == group_name or check.name.startswith(name)}:
                selected_names |= {check.name, *check.requires}
                unmatched -= matches
        if selected_names:
            selected[group_name] = [check for check in checks if check.name in selected_names]
    if unmatched:
        raise ValueError(f"--checks {min(unmatched)!r} matches no group or check; --list prints them")
    return selected


def run_group(group_name: str, checks: list[Check], arguments: argparse.Namespace) -> list[CheckResult]:
    group = GROUPS[group_name]
    directory = arguments.out / group_name
    deadline = time.monotonic() + arguments.timeout - SHUTDOWN_SECONDS
    # An earlier run's outputs would be reused, and its logs mistaken for this run's.
    if (directory / MARKER_FILE_NAME).exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    (directory / MARKER_FILE_NAME).touch()
    group.prepare_inputs(arguments, checks)
    results = run_checks(checks, group.get_concurrency(), directory / "logs", deadline)
    (directory / "results.json").write_text(json.dumps([asdict(result) for result in results], indent=2))
    return results


def main() -> None:
    parser = create_parser()
    arguments, scoring_options = parser.parse_known_args()
    arguments.out = arguments.out.resolve()
    arguments.scoring_options = scoring_options
    try:
        selected = select_checks(arguments)
    except ValueError as error:
        parser.error(str(error))
    if scoring_options and "speed" not in selected:
        parser.error(f"unrecognized arguments: {' '.join(scoring_options)}")
    if arguments.list:
        for group_name, checks in selected.items():
            print(f"{group_name}: {' '.join(check.name for check in checks)}")
        return
    if not torch.cuda.is_available() and arguments.shapes != ["tiny"]:
        parser.error(f"torch {torch.__version__} finds no GPU; --shapes tiny rehearses the checks on the CPU")
    for directory in (arguments.out / group_name for group_name in selected):
        if directory.exists() and not (directory / MARKER_FILE_NAME).exists():
            parser.error(f"{directory} was not written by the GPU checks; choose another --out")

    # `ray job submit ... -- python` must find this environment's executables.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU (rehearsal)"
    failure_count = 0
    for group_name, checks in selected.items():
        start_time = time.monotonic()
        results = run_group(group_name, checks, arguments)
        failure_count += sum(result.status != "passed" for result in results)
        print(f"\n{group_name}: {time.monotonic() - start_time:.0f} s on {device_name}, torch {torch.__version__}")
        print(tabulate(map(asdict, results), "keys", floatfmt=".0f"), flush=True)
    raise SystemExit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
