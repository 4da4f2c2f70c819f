"""Scoring that counts the rows that its models run, and can kill a process partway. It also runs as a program."""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import ray

import capt_ray
from capt_ray.runtime.connection import connect_to_ray
from tests import tiny

FAULTS = {
    "exit": lambda driver_pid: sys.exit(0),
    "actor": lambda driver_pid: os.kill(os.getpid(), signal.SIGKILL),
    "driver": lambda driver_pid: os.kill(driver_pid, signal.SIGKILL),
    "node": lambda driver_pid: os.kill(os.getppid(), signal.SIGKILL),  # the raylet
}


def make_distinct_rows(row_count, seed=0):
    rows = tiny.make_text_rows(row_count, seed, max_word_count=6)
    prompts = [f"{prompt} {seed} {index}" for index, prompt in enumerate(rows["prompt"].to_pylist())]
    ids = [f"{seed}-{index:05}" for index in range(row_count)]
    return pa.table({"id": ids, "prompt": prompts, "response": rows["response"]})


def count_processed_rows(log_directory):
    """Return the number of rows that each of the two models has run."""
    return sum(map(int, (log_directory / "rows").read_text().split())) / 2


def wait_until(condition, timeout_seconds=180):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_seconds} s"
        time.sleep(0.1)


def _read_losses_with_fault(log_directory, fault, min_row_count, driver_pid, model, batch, examples):
    with (log_directory / "rows").open("a") as file:
        file.write(f"{len(examples)}\n")
    marker = log_directory / "killed"
    if fault and count_processed_rows(log_directory) >= min_row_count and not marker.exists():
        if fault == "node" and not ray.get_runtime_context().get_node_labels().get("spot"):
            wait_until(marker.exists)  # otherwise this actor could finish the job before the spot node's actor starts
        else:
            marker.touch()
            FAULTS[fault](driver_pid)
    return {"loss": model(batch, examples)}


def inject_scoring_fault(log_directory, fault=None, min_row_count=0):
    """Return a context in which scoring triggers `fault` once, after `min_row_count` rows."""
    log_directory.mkdir(exist_ok=True)
    readout = partial(_read_losses_with_fault, log_directory, fault, min_row_count, os.getpid())
    return mock.patch("capt_ray.stages.score.read_losses", readout)


def run_scoring(log_directory, *arguments, fault=None, min_row_count=0, **options):
    with inject_scoring_fault(log_directory, fault, min_row_count):
        return capt_ray.score(*arguments, **{"dtype": "float32", "block_rows": 20} | options)


def read_scores(directory, filesystem=None):
    return pq.read_table(f"{directory}/rows", filesystem=filesystem).sort_by("id")


if __name__ == "__main__":
    log_path, *paths, fault, min_row_count, actor_count = sys.argv[1:]
    with connect_to_ray():
        if fault == "node":
            # Until the fault, the head has CPUs for only one actor, so the other one is on the spot node.
            reserve_cpus = ray.remote(num_cpus=0.5, label_selector={"spot": "!yes"})(wait_until)
            reservation = reserve_cpus.remote((Path(log_path) / "killed").exists, timeout_seconds=600)
        run_scoring(Path(log_path), *paths, fault=fault, min_row_count=int(min_row_count), actors=int(actor_count))
