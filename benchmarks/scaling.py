"""Compares `capt-ray score` with the standalone engine on a long CPU job, by row order and actor count."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks import harness
from benchmarks.implementations import StandaloneEngine
from benchmarks.models import create_task, write_models
from benchmarks.workloads import generate_repeated_contexts
from capt_ray.config.options import InferenceOptions
from capt_ray.engine.hardware import configure_process
from capt_ray.storage.artifacts import Result
from capt_ray.tasks.forward import resolve_hardware


def time_standalone_engine(directory: Path, should_compile: bool) -> tuple[float, np.ndarray]:
    """Return the seconds and losses of a run with the models loaded and warmed up, and the rows in memory."""
    configure_process(len(os.sched_getaffinity(0)))
    rows = pq.read_table(directory / "rows.parquet")
    options = InferenceOptions(device="cpu")
    task = create_task([f"{directory}/target", f"{directory}/proxy"], rows, None, options)
    engine = StandaloneEngine(task, resolve_hardware(task, options), should_compile=should_compile)
    engine.prepare_run(rows[:256])(None)
    start_time = time.perf_counter()
    losses = engine.prepare_run(rows)(None)
    return time.perf_counter() - start_time, losses


def time_score_process(
    directory: Path, data_name: str, core_count: int, actor_count: int | None
) -> tuple[float, np.ndarray, Result]:
    """Return the seconds, losses and JSON result of a `capt-ray score` process, including its startup."""
    output_directory = directory / f"scores-{data_name}-{core_count}-{actor_count}"
    options: dict[str, object] = {
        "target": directory / "target",
        "proxy": directory / "proxy",
        "data": directory / f"{data_name}.parquet",
        "out": output_directory,
        "device": "cpu",
    }
    if actor_count:
        options["actors"] = actor_count
    command = [sys.executable, *harness.build_python_arguments("score", options), "--json"]
    # The process starts a local Ray instance with `core_count` CPUs.
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    environment["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": core_count})
    start_time = time.perf_counter()
    stdout = subprocess.check_output(command, env=environment)
    seconds = time.perf_counter() - start_time
    scores = pq.read_table(output_directory / "rows").sort_by("id")
    return seconds, np.array([scores["loss_target"], scores["loss_proxy"]]), json.loads(stdout)


def measure_scaling(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    rng = np.random.default_rng(0)
    workload = generate_repeated_contexts(rng, arguments.rows)
    write_models(arguments.model, workload, InferenceOptions(device="cpu"), scratch_directory)
    rows = workload.rows.append_column("id", [np.arange(arguments.rows)])
    pq.write_table(rows, scratch_directory / "rows.parquet")
    pq.write_table(rows.take(rng.permutation(arguments.rows)), scratch_directory / "shuffled.parquet")
    core_count = len(os.sched_getaffinity(0))
    # Values are (data_name, core_count, actor_count).
    configurations = {"score": ("rows", core_count, None)}
    if not arguments.alone:
        configurations |= {
            "score, one actor on all cores": ("rows", core_count, 1),
            "score, one actor on all cores, shuffled rows": ("shuffled", core_count, 1),
            "score, one actor on a core": ("rows", 1, 1),
            "score, two actors on a core each": ("rows", 2, 2),
        }
    runs = {
        name: time_score_process(scratch_directory, *configuration) for name, configuration in configurations.items()
    }
    _, _, score_result = runs["score"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        runs["bare engine"] = pool.apply(time_standalone_engine, (scratch_directory, score_result["compiled"]))
    engine_seconds, expected_losses = runs["bare engine"]
    return [
        {
            "run": name,
            "seconds": seconds,
            "rows/s": arguments.rows / seconds,
            "of the bare engine": engine_seconds / seconds,
            "differs by": harness.verify_losses(name, losses, expected_losses, score_result["dtype"]),
        }
        for name, (seconds, losses, *_) in runs.items()
    ]


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=harness.parse_positive_int, default=100_000, help="row count, four per context")
    parser.add_argument("--alone", action="store_true", help="run only score in file order and the standalone engine")
    harness.run_benchmark(parser, measure_scaling, use_ray=False)


if __name__ == "__main__":
    main()
