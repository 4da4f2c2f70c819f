"""Wall-clock time of CLI commands in this checkout and in another one, alternating between them in one run."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness
from benchmarks.combinations import build_cases, write_inputs

CASE_NAMES = ("adapt", "sweep", "score")
FOUR_TRIALS = "{budget: [0.1, 0.2, 0.3, 0.4]}"


def time_command(checkout: Path, command: str, options: dict[str, object]) -> float:
    arguments = [sys.executable, *harness.build_python_arguments(command, options)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    start_time = time.perf_counter()
    process = subprocess.run(arguments, cwd=checkout, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{command} failed in {checkout}:\n{process.stderr}")
    return time.perf_counter() - start_time


def measure(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    checkouts = {"other": arguments.other.resolve(), "this": Path(__file__).parent.parent}
    for name in arguments.commands:
        task, row_count = ("text", arguments.score_rows) if name == "score" else ("recommend", arguments.rows)
        directory = scratch_directory / name
        write_inputs(directory, task, row_count)
        command, options = build_cases(directory, task)[name]
        if name == "sweep":
            options["search"] = FOUR_TRIALS
        timings: dict[str, list[float]] = {label: [] for label in checkouts}
        for repeat in range(arguments.repeats):
            for label, checkout in checkouts.items():
                out = (arguments.outputs or directory) / f"{name}-{label}-{repeat}"
                timings[label].append(time_command(checkout, command, options | {"out": out}))
        other_seconds, this_seconds = statistics.median(timings["other"]), statistics.median(timings["this"])
        yield {
            "command": name,
            "rows": row_count,
            "other seconds": other_seconds,
            "this seconds": this_seconds,
            "ratio": this_seconds / other_seconds,
            "details": timings,
        }


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with; it uses this environment's packages")
    parser.add_argument("--commands", nargs="+", choices=CASE_NAMES, default=CASE_NAMES, help="time only these")
    parser.add_argument("--rows", type=harness.parse_positive_int, default=100, help="for adapt and sweep")
    parser.add_argument("--score-rows", type=harness.parse_positive_int, default=60_000, help="for score")
    parser.add_argument("--repeats", type=harness.parse_positive_int, default=1, help="the median is reported")
    parser.add_argument("--outputs", type=lambda path: Path(path).resolve(), help="keep the outputs in this directory")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    harness.run_benchmark(parser, measure, use_ray=False, heading="one random layer with hidden size 16")


if __name__ == "__main__":
    main()
