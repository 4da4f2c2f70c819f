"""Runs a job's requests on one Ray Train worker group, which starts on the first request and restarts on failure."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import ray

from capt_ray.config.options import EngineOptions, InferenceOptions, TrainingOptions
from capt_ray.data.rows import Rows
from capt_ray.errors import CaptRayError
from capt_ray.inference.blocks import BlockResult, InferenceRequest
from capt_ray.runtime import resources
from capt_ray.runtime.actor_pool import run_actor_pool
from capt_ray.runtime.compatibility import is_startup_timeout
from capt_ray.runtime.connection import connect_to_ray, format_failure_reason, unwrap_ray_error
from capt_ray.runtime.dataset_execution import iterate_block_refs
from capt_ray.runtime.datasets import create_block_dataset, create_tokenized_dataset, is_small_input
from capt_ray.runtime.executor import (
    Executor,
    RequestCancelled,
    StepListener,
    TrainingOutcome,
    WorkerAllocation,
    tokenize_into_blocks,
)
from capt_ray.runtime.nodes import validate_shared_storage
from capt_ray.runtime.resources import GpuProperties, TrialResources
from capt_ray.runtime.worker import ModelWorker, create_dedicated_worker
from capt_ray.runtime.worker_group import WorkerGroup, WorkerGroupError
from capt_ray.storage.artifacts import PARTIAL_DIRECTORY
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Encoder
from capt_ray.tasks.protocols import SupportsPrecomputation
from capt_ray.training.checkpoints import count_checkpointed_steps
from capt_ray.training.loop import TrainRequest

# Consecutive failures, from the same checkpoint or block, that end the job.
MAX_FAILURES = 3
# One block runs while the next waits, so that a worker never waits for the driver.
PENDING_BLOCKS_PER_WORKER = 2
# For training, the driver tokenizes this many rows in about the time that a Ray task takes to import transformers.
MAX_DRIVER_TOKENIZED_ROWS = 50_000
OUT_OF_MEMORY_HINT = "\nIf a worker ran out of memory, lower pack_tokens or block_rows."

logger = logging.getLogger(__name__)
_active_executor: ContextVar[Executor | None] = ContextVar("active_executor", default=None)


@contextmanager
def open_executor(
    training: TrainingOptions | None = None, output_directory: Location | None = None
) -> Iterator[Executor]:
    """Yield the enclosing job's executor, or else a new `RayExecutor`. A job that trains passes both arguments."""
    if enclosing_executor := _active_executor.get():
        yield enclosing_executor
        return
    executor = RayExecutor(training, output_directory)
    with executor.connection, use_executor(executor):
        yield executor


@contextmanager
def use_executor(executor: Executor) -> Iterator[None]:
    """Make every command in this block run on `executor`, and stop its workers afterwards."""
    token = _active_executor.set(executor)
    try:
        yield
    finally:
        _active_executor.reset(token)
        executor.stop_workers()


class RayExecutor(Executor):
    """Training runs on the worker group. So does inference, unless it needs other resources or the job never trains."""

    def __init__(
        self,
        training: TrainingOptions | None,
        output_directory: Location | None,
        trial_resources: TrialResources | None = None,
    ):
        super().__init__()
        self.connection = ExitStack()
        """Holds the Ray connection, which is opened on first use."""
        self._is_connected = False
        self._training = training
        self._scratch_directory = output_directory and output_directory / PARTIAL_DIRECTORY
        self._trial_resources = trial_resources
        self._group: WorkerGroup | None = None
        self._gpu_properties: dict[str, GpuProperties] = {}

    def allocate_workers(self, options: TrainingOptions) -> WorkerAllocation:
        self._connect()
        return resources.allocate_workers(options, self._trial_resources)

    def allocate_actors(self, options: InferenceOptions, task: Task, row_count: int) -> WorkerAllocation:
        self._connect()
        actors = resources.allocate_actors(options, task, row_count, partial(self._get_gpu_properties, options))
        if not (workers := self._get_group_allocation()) or actors.gpus_per_worker != workers.gpus_per_worker:
            return actors
        if options.actors:
            return workers if options.actors == workers.worker_count else actors
        needs_more_actors = actors.worker_count > workers.worker_count and resources.is_long_job(task, row_count)
        return actors if needs_more_actors else workers

    def validate_storage(self, task: Task, row_sets: Iterable[Rows], directory: Location | None) -> None:
        self._connect()
        first_files = [file for rows in row_sets for file in rows.files[:1]]
        model_directories = [source.location for source in (*task.sources, *task.base_models)]
        validate_shared_storage(filter(None, [*first_files, *model_directories, directory]))

    def tokenize_rows(self, rows: Rows, encoders: Sequence[Encoder]) -> Iterable[pa.Table]:
        if rows.count <= MAX_DRIVER_TOKENIZED_ROWS:
            return super().tokenize_rows(rows, encoders)
        dataset = create_tokenized_dataset(rows, encoders, "train: tokenize")
        return dataset.iter_batches(batch_size=None, batch_format="pyarrow")

    def run_training(self, task: Task, request: TrainRequest, listener: StepListener) -> TrainingOutcome:
        request_ref = ray.put(request)
        failure_counts: Counter[int] = Counter()
        while True:
            allocation = self.allocate_workers(request.options)
            if step_count := count_checkpointed_steps(request.checkpoint_directory):
                logger.info("train: resuming after step %d, with %d workers", step_count, allocation.worker_count)
            try:
                with self._use_group(allocation) as group:
                    task_ref = self._put_task_in_object_store(task, request.options, allocation)
                    is_complete = group.run_training(task_ref, request_ref, listener)
            except WorkerGroupError as error:
                _record_failure("training", error, failure_counts, progress=step_count)
                continue
            if not is_complete:
                raise RequestCancelled
            return TrainingOutcome(allocation, step_count)

    def run_inference(
        self,
        name: str,
        rows: Rows,
        task: Task,
        request: InferenceRequest,
        allocation: WorkerAllocation,
        scratch_directory: Location | None,
    ) -> Iterator[BlockResult]:
        block_rows = request.options.block_rows
        create_dataset = partial(create_block_dataset, rows, task.encoders, name, block_rows, scratch_directory)
        if allocation != self._get_group_allocation():
            self.stop_workers()  # the pool may need the group's GPUs
            blocks = create_dataset()
            task_ref = self._put_task_in_object_store(task, request.options, allocation)
            return run_actor_pool(blocks, task_ref, request, allocation)
        self._start_group(allocation)  # the workers start while the rows are tokenized
        block_refs: Iterator[ray.ObjectRef]
        if is_small_input(rows):
            block_refs = map(ray.put, tokenize_into_blocks(rows, task.encoders, block_rows))
        else:
            block_refs = iterate_block_refs(create_dataset())
        return self._infer_on_group(name, block_refs, task, request, allocation)

    def start_workers(self, options: TrainingOptions) -> None:
        # After a failure, the next request restarts the group.
        with suppress(WorkerGroupError), self._use_group(self.allocate_workers(options)) as group:
            group.run_once(ray.put(lambda _: None))

    def stop_workers(self) -> None:
        group, self._group = self._group, None
        if group and self._scratch_directory:
            group.stop()
            self._scratch_directory.delete_if_empty()

    def _infer_on_group(
        self,
        name: str,
        block_refs: Iterator[ray.ObjectRef],
        task: Task,
        request: InferenceRequest,
        allocation: WorkerAllocation,
    ) -> Iterator[BlockResult]:
        """Yield each block's result exactly once. Blocks that are pending when the group fails are resubmitted."""
        request_ref = ray.put(request)
        failure_counts: Counter[int] = Counter()
        remaining_blocks: Iterator[tuple[int, ray.ObjectRef]] = enumerate(block_refs)
        while True:
            pending_blocks: dict[int, tuple[int, ray.ObjectRef]] = {}
            max_pending_count = PENDING_BLOCKS_PER_WORKER * allocation.worker_count
            try:
                with self._use_group(allocation) as group:
                    task_ref = self._put_task_in_object_store(task, request.options, allocation)
                    while True:
                        for index, block_ref in islice(remaining_blocks, max_pending_count - len(pending_blocks)):
                            pending_blocks[group.submit_block(task_ref, request_ref, block_ref)] = index, block_ref
                        if not pending_blocks:
                            return
                        for request_id, result_ref in group.poll_results():
                            result = group.fetch_result(result_ref)
                            del pending_blocks[request_id]
                            yield result
            except WorkerGroupError as error:
                # A block that always kills its worker stays the oldest pending one, however many others finish.
                oldest_index = min((index for index, _ in pending_blocks.values()), default=-1)
                _record_failure(name, error, failure_counts, progress=oldest_index, hint=OUT_OF_MEMORY_HINT)
                remaining_blocks = chain(list(pending_blocks.values()), remaining_blocks)
                allocation = self._get_group_allocation() or allocation

    def _connect(self) -> None:
        if not self._is_connected:
            self.connection.enter_context(connect_to_ray())
            self._is_connected = True

    def _get_group_allocation(self) -> WorkerAllocation | None:
        """Return the allocation of the running group, else of the one that the job will train on, if any."""
        if self._group:
            return self._group.allocation
        return self.allocate_workers(self._training) if self._training else None

    def _start_group(self, allocation: WorkerAllocation) -> WorkerGroup:
        if self._group and self._group.allocation != allocation:
            self.stop_workers()
        if not self._group:
            assert self._scratch_directory
            logger.info("starting %d Ray Train worker(s) on %s", allocation.worker_count, allocation.device)
            self._group = WorkerGroup(allocation, self._scratch_directory, self.cancellation)
        return self._group

    @contextmanager
    def _use_group(self, allocation: WorkerAllocation) -> Iterator[WorkerGroup]:
        """Yield the running group. After any error it is stopped, so that no worker writes to a released output."""
        try:
            yield self._start_group(allocation)
        except BaseException:
            self.stop_workers()
            raise

    def _run_once(self, function: Callable[[ModelWorker], Any], allocation: WorkerAllocation) -> ray.ObjectRef:
        """Call `function` on one worker of the group if it runs, since it may hold every GPU, and else in a task."""
        if self._group:
            return self._group.run_once(ray.put(function))
        result_ref = _call_on_new_worker.options(num_gpus=allocation.gpus_per_worker).remote(function, allocation)
        ray.wait([result_ref], fetch_local=False)  # the task must finish before workers take every GPU
        return result_ref

    def _put_task_in_object_store(
        self, task: Task, options: EngineOptions, allocation: WorkerAllocation
    ) -> ray.ObjectRef:
        """Return a reference to `task`, first computing once any state that each worker would otherwise compute."""
        if allocation.worker_count > 1 and isinstance(task, SupportsPrecomputation) and task.needs_precomputation:
            return self._run_once(lambda worker: worker.precompute_shared_state(task, options), allocation)
        return ray.put(task)

    def _get_gpu_properties(self, options: EngineOptions) -> GpuProperties:
        if options.dtype not in self._gpu_properties:
            if self._group and not self._group.allocation.gpus_per_worker:
                self.stop_workers()
            one_gpu = WorkerAllocation(worker_count=1, gpus_per_worker=1, thread_count=1, reserved_cpus=0)
            query = partial(self._run_once, lambda _: resources.query_gpu_properties(options), one_gpu)
            try:
                properties_ref = query()
            except WorkerGroupError:  # the group failed while it was idle
                self.stop_workers()
                properties_ref = query()
            self._gpu_properties[options.dtype] = ray.get(properties_ref)
        return self._gpu_properties[options.dtype]


@ray.remote(num_cpus=0, max_calls=1, scheduling_strategy="DEFAULT")
def _call_on_new_worker(function: Callable[[ModelWorker], Any], allocation: WorkerAllocation) -> Any:
    return function(create_dedicated_worker(allocation))


def _record_failure(
    activity: str, error: WorkerGroupError, failure_counts: Counter[int], progress: int, hint: str = ""
) -> None:
    """Return if the group should be restarted. `failure_counts` holds the failures so far at each `progress`."""
    cause = error.__cause__ or error
    if user_error := unwrap_ray_error(cause):
        raise user_error from None
    if is_startup_timeout(cause):
        logger.info("%s: waiting for workers, because the cluster is busy", activity)
        return
    failure_counts[progress] += 1
    reason = format_failure_reason(cause)
    if failure_counts[progress] == MAX_FAILURES:
        raise CaptRayError(f"{activity} failed {MAX_FAILURES} times in a row: {reason}{hint}") from None
    logger.warning("%s: a worker failed, so the worker group restarts: %s", activity, reason)
