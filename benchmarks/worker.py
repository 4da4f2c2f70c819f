"""The worker process of the scoring benchmark, which loads implementations and times them."""

import ctypes
import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from benchmarks.flops import measure_matmul_throughput, read_peak_rss_bytes
from benchmarks.implementations import PaddedLoop, load_transformers_model
from capt_ray.config.options import InferenceOptions
from capt_ray.engine.hardware import configure_process
from capt_ray.engine.optimization import count_shared_layers
from capt_ray.tasks.base import Task
from capt_ray.tasks.forward import resolve_hardware


class Measurement(NamedTuple):
    seconds: float
    losses: np.ndarray
    processed_token_count: int
    peak_bytes: int


class BenchmarkWorker:
    def __init__(self, thread_count: int, gpu_count: int):
        configure_process(thread_count)  # the peers use the engine's allocator configuration too
        self._gpu_count = gpu_count
        self._implementations: dict[str, Any] = {}
        self._last_batch_size: int | None = 0

    def call_and_unload(self, function: Callable[..., Any], *arguments: object) -> None:
        function(*arguments)
        self.unload_models()

    def resolve_dtype(self, task: Task, options: InferenceOptions) -> str:
        return resolve_hardware(task, options, self._gpu_count).dtype_name

    def unload_models(self) -> None:
        self._implementations.clear()
        self._last_batch_size = 0
        load_transformers_model.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()

    def load_implementation(
        self, name: str, factory: Callable[..., Any], task: Task, options: InferenceOptions
    ) -> tuple[int | None, ...]:
        """Create implementation `name` unless it is already loaded, and return its candidate batch sizes."""
        self._task = task
        self._hardware = resolve_hardware(task, options, self._gpu_count)
        if name not in self._implementations:
            self._implementations[name] = factory(task, self._hardware)
            gc.collect()
            torch.cuda.empty_cache()
        return self._implementations[name].batch_sizes

    def get_shared_layer_count(self, name: str) -> int:
        return count_shared_layers(self._implementations[name].models[0])

    def measure_matmul_throughput(self) -> float:
        return measure_matmul_throughput(self._hardware)

    @torch.inference_mode()
    def compute_reference_losses(self, model_index: int, rows: pa.Table) -> np.ndarray:
        """Return the losses of `rows` from unmodified transformers, with batch size 1."""
        reference = PaddedLoop(self._task.sources[model_index], self._task, self._hardware)
        load_transformers_model.cache_clear()
        examples = self._task.encoders[model_index](rows)
        return np.concatenate([reference.compute_batch_losses([example]) for example in examples])

    def measure_run(self, name: str, rows: pa.Table, batch_size: int | None) -> Measurement | None:
        """Time implementation `name` on `rows`. Return None if it runs out of memory at `batch_size`."""
        implementation = self._implementations[name]
        try:
            compute_losses = implementation.prepare_run(rows)
            self._reset_peak_memory(batch_size)
            with torch.inference_mode():
                start_time = time.perf_counter()
                losses = compute_losses(batch_size)
            seconds = time.perf_counter() - start_time
            return Measurement(seconds, losses, implementation.processed_token_count, self._get_peak_bytes())
        except torch.OutOfMemoryError:
            return None
        finally:
            torch.cuda.empty_cache()  # the other workers use the same GPU

    def _reset_peak_memory(self, batch_size: int | None) -> None:
        if self._gpu_count:
            torch.cuda.reset_peak_memory_stats()
            return
        gc.collect()
        if self._last_batch_size != batch_size:  # exclude heap pages retained from loading or from a larger batch
            ctypes.CDLL(None).malloc_trim(0)
        self._last_batch_size = batch_size
        Path("/proc/self/clear_refs").write_text("5")

    def _get_peak_bytes(self) -> int:
        if self._gpu_count:
            return torch.cuda.max_memory_allocated()
        return read_peak_rss_bytes("self")
