"""Runs every request in the calling process, without Ray."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from capt_ray.config.options import EngineOptions, InferenceOptions, TrainingOptions
from capt_ray.data.rows import Rows
from capt_ray.engine.hardware import detect_hardware
from capt_ray.inference.blocks import BlockResult, InferenceRequest
from capt_ray.runtime.connection import override_environment
from capt_ray.runtime.executor import (
    Executor,
    RequestCancelled,
    StepListener,
    TrainingOutcome,
    WorkerAllocation,
    tokenize_into_blocks,
)
from capt_ray.runtime.worker import ModelWorker
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.training.checkpoints import count_checkpointed_steps
from capt_ray.training.loop import StepMetrics, TrainingCallback, TrainRequest


class LocalExecutor(Executor):
    """One worker, whatever `workers` and `actors` are. It trains with DeepSpeed in a process group of one rank."""

    def allocate_workers(self, options: TrainingOptions) -> WorkerAllocation:
        return _allocate_current_process(options)

    def allocate_actors(self, options: InferenceOptions, task: Task, row_count: int) -> WorkerAllocation:
        return _allocate_current_process(options)

    def run_training(self, task: Task, request: TrainRequest, listener: StepListener) -> TrainingOutcome:
        allocation = self.allocate_workers(request.options)
        if not dist.is_initialized():  # the group is never destroyed, because DeepSpeed caches a clone of it
            backend = "nccl" if allocation.gpus_per_worker else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        resumed_step_count = count_checkpointed_steps(request.checkpoint_directory)
        with override_environment({"LOCAL_RANK": "0"}):
            if not ModelWorker(allocation).run_training(task, request, _ListenerCallback(listener)):
                raise RequestCancelled
        return TrainingOutcome(allocation, resumed_step_count)

    def run_inference(
        self,
        name: str,
        rows: Rows,
        task: Task,
        request: InferenceRequest,
        allocation: WorkerAllocation,
        scratch_directory: Location | None,
    ) -> Iterator[BlockResult]:
        worker = ModelWorker(allocation)
        worker.load_for_inference(task, request)
        return map(worker.infer_block, tokenize_into_blocks(rows, task.encoders, request.options.block_rows))


class _ListenerCallback(TrainingCallback):
    def __init__(self, listener: StepListener):
        self._listener = listener

    def on_step_end(self, metrics: StepMetrics) -> bool:
        return self._listener(metrics)


def _allocate_current_process(options: EngineOptions) -> WorkerAllocation:
    gpu_count = 1 if detect_hardware(options).device.type == "cuda" else 0
    return WorkerAllocation(1, gpu_count, torch.get_num_threads(), reserved_cpus=0)
