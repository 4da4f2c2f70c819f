"""The object that runs models inside a worker process, whichever executor owns that process."""

import gc

import pyarrow as pa
import torch

from capt_ray.config.options import EngineOptions
from capt_ray.engine.hardware import Hardware, configure_process
from capt_ray.inference.blocks import BlockResult, BlockRunner, InferenceRequest
from capt_ray.runtime.executor import WorkerAllocation
from capt_ray.tasks.base import Task
from capt_ray.tasks.forward import resolve_hardware
from capt_ray.tasks.protocols import SupportsPrecomputation
from capt_ray.training.loop import TrainingCallback, TrainRequest, run_training_loop


class ModelWorker:
    """Imports, the CUDA context and compiled kernels outlive a request. Models do not, since requests modify them."""

    def __init__(self, allocation: WorkerAllocation):
        self._allocation = allocation
        self._block_runner: BlockRunner | None = None
        self._has_loaded_models = False

    def run_training(self, task: Task, request: TrainRequest, callback: TrainingCallback) -> bool:
        """Return False if `callback` stopped training early."""
        return run_training_loop(task, request, self._prepare_hardware(task, request.options), callback)

    def load_for_inference(self, task: Task, request: InferenceRequest) -> None:
        self._block_runner = BlockRunner(task, request, self._prepare_hardware(task, request.options))

    def infer_block(self, block: pa.Table) -> BlockResult:
        assert self._block_runner
        return self._block_runner.infer_block(block)

    def precompute_shared_state(self, task: Task, options: EngineOptions) -> Task:
        assert isinstance(task, SupportsPrecomputation)
        return task.precompute_shared_state(self._prepare_hardware(task, options))

    def _prepare_hardware(self, task: Task, options: EngineOptions) -> Hardware:
        """Free the previous request's models, and resolve the device and dtype of the next one."""
        if self._has_loaded_models:
            self._block_runner = None
            gc.collect()
            torch.cuda.empty_cache()
        self._has_loaded_models = True
        return resolve_hardware(task, options, self._allocation.gpus_per_worker)


def create_dedicated_worker(allocation: WorkerAllocation) -> ModelWorker:
    """Return a worker for a process that does nothing else, with its thread count and allocator configured."""
    configure_process(allocation.thread_count)
    gc.freeze()  # the collection between two requests would otherwise spend a second on the imported modules
    return ModelWorker(allocation)
