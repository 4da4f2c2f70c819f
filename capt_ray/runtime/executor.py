"""The interface through which stages run models, wherever the workers are."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from capt_ray.config.options import InferenceOptions, TrainingOptions
from capt_ray.data.rows import Rows
from capt_ray.errors import CaptRayError
from capt_ray.inference.blocks import BlockResult, InferenceRequest
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Encoder
from capt_ray.tasks.tokenization import tokenize_table
from capt_ray.training.loop import StepMetrics, TrainRequest

# Runs on the driver after each training step. After a holdout evaluation, training waits for it and stops on False.
StepListener = Callable[[StepMetrics], bool]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerAllocation:
    """The resources of the processes that run a model: training workers or inference actors."""

    worker_count: int
    gpus_per_worker: int
    thread_count: int
    reserved_cpus: float
    """Ray's logical CPUs per worker. Fewer than `thread_count`, so that Ray Data's tasks can be scheduled."""

    @property
    def device(self) -> str:
        return "cuda" if self.gpus_per_worker else "cpu"


class TrainingOutcome(NamedTuple):
    allocation: WorkerAllocation
    resumed_step_count: int


class RequestCancelled(Exception):
    """The step listener stopped training, or the executor was cancelled."""


class Executor(ABC):
    def __init__(self) -> None:
        self.cancellation = threading.Event()
        """When another thread sets this, the running request raises `RequestCancelled`."""

    @abstractmethod
    def allocate_workers(self, options: TrainingOptions) -> WorkerAllocation:
        """Raise `InputError` if `options` request more resources than exist."""

    @abstractmethod
    def allocate_actors(self, options: InferenceOptions, task: Task, row_count: int) -> WorkerAllocation:
        """Return the allocation with which `run_inference` should process `row_count` rows."""

    def validate_storage(self, task: Task, row_sets: Iterable[Rows], directory: Location | None) -> None:
        """Raise `InputError` unless every worker can access the models, the rows and `directory`."""
        return

    def tokenize_rows(self, rows: Rows, encoders: Sequence[Encoder]) -> Iterable[pa.Table]:
        return (tokenize_table(table, encoders) for table in rows.iterate_tables())

    @abstractmethod
    def run_training(self, task: Task, request: TrainRequest, listener: StepListener) -> TrainingOutcome:
        """Train to the end, resuming from the latest checkpoint in `request.checkpoint_directory`."""

    @abstractmethod
    def run_inference(
        self,
        name: str,
        rows: Rows,
        task: Task,
        request: InferenceRequest,
        allocation: WorkerAllocation,
        scratch_directory: Location | None,
    ) -> Iterator[BlockResult]:
        """Yield one result per block of `rows`, in any order. A large input is sorted in `scratch_directory`."""

    def start_workers(self, options: TrainingOptions) -> None:
        """Wait until workers are running, so that their startup is not timed as part of the next stage."""
        return

    def stop_workers(self) -> None:
        """Release the workers' resources. The next request starts new workers."""
        return


def tokenize_into_blocks(rows: Rows, encoders: Sequence[Encoder], block_rows: int) -> Iterator[pa.Table]:
    """Tokenize all `rows` in this process, and yield them sorted by tokens, `block_rows` at a time."""
    table = tokenize_table(rows.read_table(), encoders)
    for start in range(0, len(table), block_rows):
        yield table.take(np.arange(start, min(start + block_rows, len(table))))  # a slice would keep the whole buffers


class NodeLostError(CaptRayError):
    """Inference cannot finish without a node that has left the cluster."""

    def __init__(self, stage_name: str):
        super().__init__(f"{stage_name}: a node left the cluster and was not replaced")


def retry_on_node_loss[**P, T](run_stage: Callable[P, T]) -> Callable[P, T]:
    """Run a stage again, with a new allocation, whenever it raises `NodeLostError`."""

    @wraps(run_stage)
    def run_with_retries(*arguments: P.args, **keywords: P.kwargs) -> T:
        while True:
            try:
                return run_stage(*arguments, **keywords)
            except NodeLostError as error:
                logger.warning("%s; continuing on the remaining nodes", error)

    return run_with_retries
