"""Measures end-to-end time and peak memory of each command by row count, with a model of negligible cost."""

import argparse
import contextlib
import os
import threading
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from benchmarks import harness
from benchmarks.combinations import EXPECTED_ERRORS, INTERFACES, TASKS, build_cases, open_runner, write_inputs
from benchmarks.flops import read_peak_rss_bytes
from benchmarks.models import SMALL_VOCABULARY_SIZE
from capt_ray.data.columns import LOSS_COLUMNS
from capt_ray.data.writers import RowWriter
from capt_ray.errors import InputError
from capt_ray.storage.location import Location


def write_scores(directory: Path, row_count: int, source_rows: pa.Table | None = None) -> None:
    """Write `row_count` rows with random losses. Any other columns are sampled from `source_rows`."""
    rng = np.random.default_rng(0)
    with RowWriter(Location.from_path(directory)) as writer:
        for row_ids in np.array_split(np.arange(row_count), 1 + row_count // 10**6):
            rows = source_rows.take(rng.integers(len(source_rows), size=len(row_ids))) if source_rows else pa.table({})
            losses = {name: rng.gamma(4, size=len(row_ids)).astype(np.float32) for name in LOSS_COLUMNS}
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            writer.write(pa.table(columns | {"id": pa.array(row_ids).cast(pa.string()), **losses}))


@contextlib.contextmanager
def record_resource_usage(result: dict[str, object]) -> Iterator[None]:
    """Add the block's duration and, for the CLI, the peak memory of all child processes to `result`.

    Memory is summed as proportional set size, so that shared pages count once.
    """
    start_time = time.perf_counter()
    peak_total_bytes = 0
    peak_process_bytes = 0
    stop_event = threading.Event()

    def sample_memory() -> None:
        nonlocal peak_total_bytes, peak_process_bytes
        while not stop_event.wait(0.2 if time.perf_counter() - start_time < 3 else 2):
            with contextlib.suppress(psutil.Error, OSError):
                children = psutil.Process().children(recursive=True)
                peak_total_bytes = max(peak_total_bytes, sum(child.memory_full_info().pss for child in children))
                peak_process_bytes = max([peak_process_bytes, *(read_peak_rss_bytes(child.pid) for child in children)])

    threading.Thread(target=sample_memory, daemon=True).start()
    yield
    stop_event.set()
    result["seconds"] = time.perf_counter() - start_time
    if result["interface"] == "cli":  # otherwise part of the work runs in this process or in the cluster's processes
        result |= {"peak MiB": peak_total_bytes // 2**20, "largest process": peak_process_bytes // 2**20}


def measure_commands(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    if min(arguments.rows) < 100:
        raise InputError("--rows must be at least 100")
    for interface in arguments.interfaces:
        with open_runner(interface, scratch_directory) as run_command:
            for row_count, task in product(arguments.rows, arguments.tasks):
                directory = scratch_directory / f"{interface}-{task}-{row_count}"
                if arguments.commands != ["select"]:
                    write_inputs(directory, task, row_count, arguments.items, arguments.vocabulary)
                if "select" in arguments.commands and "score" not in arguments.commands:
                    write_scores(directory / "scores", row_count)
                for name, (command, options) in build_cases(directory, task).items():
                    if name not in arguments.commands or (name, task) in EXPECTED_ERRORS:
                        continue
                    result = {"command": name, "task": task, "rows": row_count, "interface": interface}
                    with record_resource_usage(result):
                        command_result = run_command(command, options)
                    if not command_result.is_success:
                        raise SystemExit(command_result.output)
                    yield result


def main() -> None:
    parser = harness.create_parser(__doc__)
    case_names = list(build_cases(Path(), "text"))
    parser.add_argument(
        "--rows",
        type=harness.parse_positive_int,
        nargs="+",
        default=[100, 20_000],
        help="row counts, each at least 100",
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="tasks to run")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, help="interfaces to run")
    parser.add_argument(
        "--commands", nargs="+", choices=case_names, default=case_names, help="without score, select uses random scores"
    )
    parser.add_argument("--items", type=harness.parse_positive_int, default=100, help="catalogue size")
    parser.add_argument(
        "--vocabulary",
        type=harness.parse_positive_int,
        default=SMALL_VOCABULARY_SIZE,
        help="the model's vocabulary size",
    )
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    harness.run_benchmark(parser, measure_commands, use_ray=False, heading="one random layer of width 16")


if __name__ == "__main__":
    main()
