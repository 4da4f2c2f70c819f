"""Streams rows through a task's models. Scoring, evaluation and prediction differ only in the readout."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cache

import pyarrow as pa

from capt_ray.config.options import EngineOptions, InferenceOptions
from capt_ray.data.loss_cache import LossCache
from capt_ray.data.rows import Rows
from capt_ray.data.writers import SkippedRowWriter
from capt_ray.engine.architectures import select_packing
from capt_ray.engine.compiled import should_compile
from capt_ray.engine.packing import Packing
from capt_ray.errors import CaptRayError
from capt_ray.inference.blocks import InferenceRequest
from capt_ray.reporting.progress import Progress
from capt_ray.runtime.executor import Executor
from capt_ray.storage.artifacts import Result
from capt_ray.storage.location import Location
from capt_ray.tasks.base import RowValues, Task
from capt_ray.tasks.forward import Readout

PACKING_DESCRIPTIONS = {
    Packing.TREE: "on a prefix tree, so rows share their common prefixes",
    Packing.SEGMENTS: "on packed sequences, without padding",
    Packing.PADDED: "on padded batches, which share no prefixes",
    Packing.EQUAL_LENGTHS: "on batches of equal-length rows, which share no prefixes",
}

logger = logging.getLogger(__name__)


def log_packing(task: Task, options: EngineOptions) -> None:
    for source in task.sources:
        _log_packing_once(source.config.model_type, select_packing(source.config, options.attention != "padded"))


@cache
def _log_packing_once(model_type: str, packing: Packing) -> None:
    logger.info("%s runs %s", model_type, PACKING_DESCRIPTIONS[packing])


class InferenceRun:
    """Yields blocks of rows with each model's values, in any order. `run_statistics` is complete afterwards."""

    def __init__(
        self,
        executor: Executor,
        name: str,
        rows: Rows,
        task: Task,
        options: InferenceOptions,
        readout: Readout,
        output_directory: Location | None = None,
        loss_cache: LossCache | None = None,
    ):
        """`output_directory` receives the skipped rows, and temporarily the sorted copy of a large input."""
        self._executor = executor
        self._name = name
        self._rows = rows
        self._task = task
        self._options = options
        self._readout = readout
        self._output_directory = output_directory
        self._loss_cache = loss_cache
        self.run_statistics: Result = {}

    def __iter__(self) -> Iterator[tuple[pa.Table, list[RowValues]]]:
        rows, task, directory = self._rows, self._task, self._output_directory
        allocation = self._executor.allocate_actors(self._options, task, rows.count)
        self._executor.validate_storage(task, [rows], directory)
        log_packing(task, self._options)
        model_configs = [source.config for source in task.sources]
        is_compiled = should_compile(
            self._options, model_configs, rows.count / allocation.worker_count, allocation.device
        )
        options = InferenceOptions.parse(self._options.get_values(InferenceOptions) | {"compile": is_compiled})
        request = InferenceRequest(options, self._readout, self._loss_cache)
        scratch_directory = directory and directory / "grouping"
        results = self._executor.run_inference(self._name, rows, task, request, allocation, scratch_directory)

        counters: Counter[str] = Counter()
        skipped_rows = SkippedRowWriter(directory and directory / "set_aside")
        with Progress(self._name, rows.count, "rows") as progress:
            for result in results:
                skipped_rows.add_rows(result.skipped_rows, result.skip_reasons)
                counters.update(result.counters, rows=len(result.rows))
                if len(result.rows):
                    yield result.rows, result.values
                progress.advance(len(result.rows) + len(result.skipped_rows))
        if scratch_directory:
            scratch_directory.delete()
        skip_statistics = skipped_rows.close(counters["rows"], rows.name)
        if (processed_count := counters["rows"] + skip_statistics["set_aside"]) != rows.count:
            raise CaptRayError(
                f"{rows.name} had {rows.count:,} rows, but {processed_count:,} were read; did it change?"
            )
        self.run_statistics = {
            "task": task.name,
            **{name: round(count, 2) for name, count in counters.items()},
            **skip_statistics,
            "max_length": task.max_length,
            "actors": allocation.worker_count,
            "gpus_per_actor": allocation.gpus_per_worker,
            "device": allocation.device,
            "quantize": options.quantize,
            **result.engine_info,
        }
