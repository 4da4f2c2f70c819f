"""Times `adapt` end to end on generated conversations, and the fraction of that time in which the GPU is busy."""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

import capt_ray
from benchmarks import harness
from benchmarks.workloads import generate_conversations

SAMPLE_INTERVAL_SECONDS = 0.1


@contextmanager
def sample_gpu_utilization() -> Iterator[list[float]]:
    """Yield a list that collects samples of the first GPU's busy fraction. It stays empty without a GPU."""
    samples: list[float] = []
    stop_event = threading.Event()

    def collect_samples() -> None:
        while torch.cuda.is_available() and not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            samples.append(torch.cuda.utilization(0) / 100)

    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(collect_samples)
        try:
            yield samples
        finally:
            stop_event.set()
    sampler.result()


def measure_utilization(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    evaluation_row_count = max(32, arguments.rows // 16)
    rows, items = generate_conversations(np.random.default_rng(0), arguments.rows + 2 * evaluation_row_count)
    splits = {
        "train": rows[: arguments.rows],
        "val": rows[arguments.rows : -evaluation_row_count],
        "test": rows[-evaluation_row_count:],
    }
    data_directory = scratch_directory / "data"
    data_directory.mkdir()
    for name, table in splits.items():
        pq.write_table(table, data_directory / f"{name}.parquet")
    options = {"items": items, "criterion": "capt", "epochs": 1, "val_epochs": 1}
    with sample_gpu_utilization() as samples:
        start_time = time.perf_counter()
        result = capt_ray.adapt(model=arguments.model, data=data_directory, out=scratch_directory / "run", **options)
        seconds = time.perf_counter() - start_time
    busy_fraction = statistics.fmean(samples) if samples else None
    details = {"stages": result["stages"], "sample_count": len(samples)}
    return [{"rows": arguments.rows, "seconds": seconds, "GPU busy": busy_fraction, "details": details}]


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=harness.parse_positive_int, default=8192, help="number of new training rows")
    harness.run_benchmark(parser, measure_utilization, use_ray=False)


if __name__ == "__main__":
    main()
