"""Times target and proxy scoring by the engine and its peers, with the same rows, models, precision and threads.

Runs are interleaved, each peer uses its best batch size, and a timing is valid only if its losses match the engine's.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.actor import ActorHandle

from benchmarks import harness
from benchmarks.flops import count_minimum_flops
from benchmarks.implementations import LmEval, PaddedLoop, PeerPair, ReusedCache, SentenceTransformers, StandaloneEngine
from benchmarks.models import create_task, write_models
from benchmarks.worker import BenchmarkWorker, Measurement
from benchmarks.workloads import GENERATORS, Workload, load_reddit, load_redial
from capt_ray.config.options import InferenceOptions
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.model_source import find_model
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example

# The number of rows that the slowest peer scores in 30 seconds on two cores.
ROW_COUNTS = {
    "redial": 128,
    "reddit-movie": 256,
    "system-prompt": 24,
    "several-responses": 32,
    "unrelated-texts": 48,
    "unrelated-contexts": 48,
    "uneven-lengths": 16,
}
ENGINE = "capt-ray"
COMPILED_ENGINE = "capt-ray, compiled"
UNRELATED_MODELS_ENGINE = "capt-ray, unrelated models"


def get_implementation_factories(
    task: Task, arguments: argparse.Namespace, gpu_count: int
) -> dict[str, Callable[..., Any]]:
    """Return a factory, by name, for each implementation that supports `task` and that `arguments` include."""
    config = task.sources[0].config
    factories = {
        ENGINE: StandaloneEngine,
        COMPILED_ENGINE: partial(StandaloneEngine, should_compile=True),
        UNRELATED_MODELS_ENGINE: StandaloneEngine,
    }
    if arguments.quantize:
        quantized_factory = partial(StandaloneEngine, quantize=arguments.quantize, should_compile=True)
        factories[f"{ENGINE}, {arguments.quantize}"] = quantized_factory
    if task.needs_head:
        factories["lm-eval"] = partial(PeerPair, LmEval)
    else:
        factories["sentence-transformers"] = partial(PeerPair, SentenceTransformers)
    if is_causal(config):
        factories["transformers, reused cache"] = partial(PeerPair, ReusedCache)
    if config.model_type == "llama" and config.rope_parameters["rope_type"] == "default" and not gpu_count:
        if find_spec("llama_cpp"):
            from benchmarks.llama_cpp_peer import LlamaCpp

            factories["llama.cpp"] = partial(PeerPair, LlamaCpp)
        else:
            print("skipping llama.cpp, which is not installed: pip install '.[llama-cpp]' builds it", file=sys.stderr)
    factories["padded loop"] = partial(PeerPair, PaddedLoop)

    def is_included(name: str) -> bool:
        if name == ENGINE:
            return True
        if arguments.no_peers and not name.startswith(ENGINE):
            return False
        return not any(substring in name for substring in arguments.without)

    return {name: factory for name, factory in factories.items() if is_included(name)}


class ScoringBenchmark:
    """Runs workloads sequentially on persistent `BenchmarkWorker` actors."""

    def __init__(self, arguments: argparse.Namespace, scratch_directory: Path):
        self.arguments = arguments
        self.scratch_directory = scratch_directory
        self.workers: dict[str, ActorHandle] = {}
        self.loaded_directory: Path | None = None

    def run_workload(self, workload_name: str, workload: Workload) -> Iterator[dict[str, object]]:
        """Yield one result per implementation and row order."""
        backbone_task = create_task([self.arguments.model], *workload, InferenceOptions())
        with open_executor() as executor:
            self.allocation = executor.allocate_actors(
                InferenceOptions(actors=1, gpus_per_actor=1), backbone_task, len(workload.rows)
            )
        factories = get_implementation_factories(backbone_task, self.arguments, self.allocation.gpus_per_worker)
        for name in factories:
            self._get_worker(name)  # starts all workers concurrently
        engine_worker = self._get_worker(ENGINE)
        dtype = ray.get(engine_worker.resolve_dtype.remote(backbone_task, InferenceOptions(dtype=self.arguments.dtype)))
        options = InferenceOptions(dtype=dtype)
        directory = self.scratch_directory / (workload_name if workload.items else "text")
        if directory != self.loaded_directory:
            ray.get([worker.unload_models.remote() for worker in self.workers.values()])
            write_arguments = (self.arguments.model, workload, options, directory, UNRELATED_MODELS_ENGINE in factories)
            ray.get(engine_worker.call_and_unload.remote(write_models, *write_arguments))
            self.loaded_directory = directory

        def create_pair_task(second_model: str) -> Task:
            return create_task([f"{directory}/target", f"{directory}/{second_model}"], workload.rows, None, options)

        task = create_pair_task("proxy")
        rows = workload.rows.filter([isinstance(encoded, Example) for encoded in task.encoders[0](workload.rows)])
        print(f"{workload_name}: loading and warming up", file=sys.stderr)
        load_refs = []
        for name, factory in factories.items():
            pair_task = create_pair_task("unrelated") if name == UNRELATED_MODELS_ENGINE else task
            load_refs.append(self._get_worker(name).load_implementation.remote(name, factory, pair_task, options))
        # The warm-up is not timed, so the engine variants may compile concurrently.
        engine_names = [name for name in factories if name.startswith(ENGINE)]
        ray.get([self._get_worker(name).measure_run.remote(name, rows, None) for name in engine_names])
        batch_sizes = {
            name: self._find_best_batch_size(name, candidate_sizes, rows)
            for name, candidate_sizes in zip(factories, ray.get(load_refs), strict=True)
        }
        measurements, matmul_throughput = self._measure_interleaved(workload_name, rows, batch_sizes)

        examples = task.encoders[0](rows)
        shared_layer_count = ray.get(engine_worker.get_shared_layer_count.remote(ENGINE))
        for name, batch_size in batch_sizes.items():
            flops = count_minimum_flops(task, examples, 0 if name == UNRELATED_MODELS_ENGINE else shared_layer_count)
            expected_losses = measurements[ENGINE]["file"][0].losses
            if name == UNRELATED_MODELS_ENGINE:  # no other implementation runs its second model
                reference_losses = ray.get(self._get_worker(name).compute_reference_losses.remote(1, rows[:8]))
                expected_losses = np.array([expected_losses[0, :8], reference_losses])
            for order, runs in measurements[name].items():
                durations = [run.seconds for run in runs]
                median_seconds = statistics.median(durations)
                engine_seconds = statistics.median(run.seconds for run in measurements[ENGINE][order])
                yield {
                    "workload": workload_name,
                    "order": order,
                    "contender": name,
                    "batch": batch_size,
                    "rows/s": len(rows) / median_seconds,
                    "spread": (max(durations) - min(durations)) / median_seconds,
                    "capt-ray is": median_seconds / engine_seconds,
                    "tokens run": runs[0].processed_token_count,
                    "given": sum(len(example.tokens) for example in examples),
                    "peak MiB": max(run.peak_bytes for run in runs) // 2**20,
                    "of matmul": flops / median_seconds / matmul_throughput,
                    "differs by": self._verify_runs(name, runs, expected_losses, dtype),
                    "details": {
                        "rows": len(rows),
                        "dtype": dtype,
                        "seconds": durations,
                        "matmul FLOP/s": matmul_throughput,
                    },
                }

    def _get_worker(self, name: str) -> ActorHandle:
        """Return the worker of implementation `name`, starting it if necessary.

        Separate processes isolate peak memory. On a GPU torch reports it per run, so the peers share one process and
        its weights.
        """
        key = "peers" if self.allocation.gpus_per_worker and not name.startswith(ENGINE) else name
        if key not in self.workers:
            actor_class = ray.remote(BenchmarkWorker).options(num_cpus=0, **harness.get_colocation_options())
            self.workers[key] = actor_class.remote(self.allocation.thread_count, self.allocation.gpus_per_worker)
        return self.workers[key]

    def _measure_run(self, name: str, rows: pa.Table, batch_size: int | None) -> Measurement | None:
        return ray.get(self._get_worker(name).measure_run.remote(name, rows, batch_size))

    def _find_best_batch_size(self, name: str, candidate_sizes: tuple[int | None, ...], rows: pa.Table) -> int | None:
        """Return the fastest of `candidate_sizes` by hill climbing, which also warms up the implementation."""
        if len(candidate_sizes) == 1:
            self._measure_run(name, rows[:64], candidate_sizes[0])
            return candidate_sizes[0]

        @cache
        def measure_seconds(size_index: int) -> float:
            if not 0 <= size_index < len(candidate_sizes):
                return np.inf
            # Best of two, since the first run at a batch size compiles kernels. Half of the rows shorten the search.
            runs = [self._measure_run(name, rows[: len(rows) // 2], candidate_sizes[size_index]) for _ in range(2)]
            return min(run.seconds if run else np.inf for run in runs)

        index = candidate_sizes.index(64) if self.allocation.gpus_per_worker else 1
        for step in (-1, 1):
            while measure_seconds(index + step) < measure_seconds(index):
                index += step
        return candidate_sizes[index]

    def _measure_interleaved(
        self, workload_name: str, rows: pa.Table, batch_sizes: dict[str, int | None]
    ) -> tuple[dict[str, dict[str, list[Measurement]]], float]:
        """Return the measurements by implementation and row order, and the median matmul throughput between them.

        The losses of each measurement are restored to file order.
        """
        orders = {"file": np.arange(len(rows)), "shuffled": np.random.default_rng(0).permutation(len(rows))}
        measurements: dict[str, dict[str, list[Measurement]]] = {
            name: {order: [] for order in orders} for name in batch_sizes
        }
        throughputs = []
        for repetition in range(self.arguments.repeats):
            print(f"{workload_name}: round {repetition + 1} of {self.arguments.repeats}", file=sys.stderr)
            for order, indices in orders.items():
                throughputs.append(ray.get(self._get_worker(ENGINE).measure_matmul_throughput.remote()))
                for name, batch_size in batch_sizes.items():
                    run = self._measure_run(name, rows.take(indices), batch_size)
                    if run is None:
                        raise SystemExit(f"{workload_name}: {name} ran out of memory")
                    measurements[name][order].append(run._replace(losses=run.losses[:, np.argsort(indices)]))
        return measurements, statistics.median(throughputs)

    def _verify_runs(self, name: str, runs: list[Measurement], expected_losses: np.ndarray, dtype: str) -> float:
        """Return the maximum relative error of `runs` on the leading rows that `expected_losses` covers."""
        precision = "8 bits" if name == f"{ENGINE}, {self.arguments.quantize}" else dtype
        row_count = expected_losses.shape[1]
        return max(harness.verify_losses(name, run.losses[:, :row_count], expected_losses, precision) for run in runs)


def load_workloads(arguments: argparse.Namespace) -> dict[str, Workload]:
    """Return the requested workloads that the model supports. A public dataset contributes its first rows."""
    row_counts = {name: max(4, round(row_count * arguments.scale)) for name, row_count in ROW_COUNTS.items()}
    public_datasets = {"redial": (load_redial, arguments.redial), "reddit-movie": (load_reddit, arguments.reddit)}
    workloads = {name: load(path) for name, (load, path) in public_datasets.items() if path}
    workloads |= {name: generate(np.random.default_rng(0), row_counts[name]) for name, generate in GENERATORS.items()}
    if missing_names := set(arguments.workloads or ()) - set(workloads):
        raise SystemExit(f"{' and '.join(sorted(missing_names))}: specify the data path with --redial or --reddit")
    is_causal_model = is_causal(find_model(arguments.model).config)
    return {
        name: workload._replace(rows=workload.rows[: row_counts[name]])
        for name, workload in workloads.items()
        if name in (arguments.workloads or ROW_COUNTS) and (is_causal_model or workload.items)
    }


def measure_scoring(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    if not arguments.no_peers and not (find_spec("lm_eval") and find_spec("sentence_transformers")):
        raise SystemExit("the peers are not installed: pip install '.[benchmark]', or pass --no-peers")
    benchmark = ScoringBenchmark(arguments, scratch_directory)
    workloads = load_workloads(arguments)
    # The text workloads run consecutively, because they share their models.
    for name in sorted(workloads, key=lambda name: workloads[name].items is None):
        yield from benchmark.run_workload(name, workloads[name])


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--redial", type=Path, help="the directory of ReDial's files")
    parser.add_argument("--reddit", type=Path, help="a CSV file of Reddit-Movie")
    parser.add_argument(
        "--workloads", nargs="+", choices=ROW_COUNTS, help="if omitted, all that the model and the data paths allow"
    )
    parser.add_argument("--scale", type=harness.parse_positive_float, default=1, help="multiplier of the row counts")
    parser.add_argument("--repeats", type=harness.parse_positive_int, default=3, help="timed runs per row order")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--quantize", choices=["int8", "fp8"], help="also time the engine with 8-bit quantization")
    parser.add_argument("--no-peers", action="store_true", help="time only the engine")
    parser.add_argument(
        "--without", nargs="+", default=[], help="exclude implementations whose name contains one of these"
    )
    harness.run_benchmark(parser, measure_scoring)


if __name__ == "__main__":
    main()
