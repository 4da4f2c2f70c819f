"""Measures the time, memory and file size of `report` on a run whose scores are replaced by many random rows."""

import argparse
import shutil
from pathlib import Path

from benchmarks import harness
from benchmarks.combinations import open_runner
from benchmarks.commands import record_resource_usage, write_scores
from capt_ray.data.rows import open_rows


def measure_report(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    run_directory = scratch_directory / "run"
    shutil.copytree(arguments.run, run_directory, ignore=shutil.ignore_patterns("scores", "trials"))
    write_scores(
        run_directory / "scores", arguments.rows, open_rows(str(arguments.run / "scores"), "scores").read_table()
    )
    result: dict[str, object] = {"rows": arguments.rows, "interface": "cli"}
    with open_runner("cli", scratch_directory) as run_command, record_resource_usage(result):
        command_result = run_command("report", {"run": run_directory})
        if not command_result.is_success:
            raise SystemExit(command_result.output)
    return [result | {"KiB": (run_directory / "report.html").stat().st_size // 1024}]


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("run", type=Path, help="an output directory of adapt or sweep")
    parser.add_argument("--rows", type=harness.parse_positive_int, default=10_000_000)
    harness.run_benchmark(parser, measure_report, use_ray=False, heading="the report")


if __name__ == "__main__":
    main()
