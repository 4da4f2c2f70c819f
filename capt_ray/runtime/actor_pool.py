"""Inference on a Ray Data actor pool, with a watchdog for failures that Ray would retry forever."""

import pickle
import threading
import time
from collections.abc import Iterator

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset

from capt_ray.errors import CaptRayError
from capt_ray.inference.blocks import BlockResult, InferenceRequest
from capt_ray.runtime.compatibility import get_actor_restart_counts, make_cancellable
from capt_ray.runtime.dataset_execution import translate_dataset_errors
from capt_ray.runtime.executor import NodeLostError, WorkerAllocation
from capt_ray.runtime.resources import fits_in_cluster
from capt_ray.runtime.worker import create_dedicated_worker
from capt_ray.tasks.tokenization import PRIVATE_PREFIX

RESULT_COLUMN = PRIVATE_PREFIX + "result"
STALL_TIMEOUT_SECONDS = 15
MAX_ACTOR_RESTARTS = 3


def run_actor_pool(
    blocks: Dataset, task_ref: ray.ObjectRef, request: InferenceRequest, allocation: WorkerAllocation
) -> Iterator[BlockResult]:
    results = blocks.map_batches(
        ModelActor,
        # The references are in a list so that Ray passes them on unresolved. The actors of a node share the objects.
        fn_constructor_args=[[task_ref, ray.put(request)], allocation],
        compute=ActorPoolStrategy(size=allocation.worker_count),
        batch_size=request.options.block_rows,
        batch_format="pyarrow",
        num_cpus=allocation.reserved_cpus,
        num_gpus=allocation.gpus_per_worker,
    )
    for batch in _iterate_with_watchdog(results, allocation, request.options.wait):
        for result in map(pickle.loads, batch[RESULT_COLUMN].drop_null().to_pylist()):
            if isinstance(result, CaptRayError):
                raise result
            yield result


class ModelActor:
    def __init__(self, argument_refs: list[ray.ObjectRef], allocation: WorkerAllocation):
        self._argument_refs = argument_refs
        self._worker = create_dedicated_worker(allocation)
        self._is_loaded = False

    def __call__(self, block: pa.Table) -> pa.Table:
        result: BlockResult | CaptRayError
        try:
            if not self._is_loaded:  # in the constructor, Ray would report a failure only as the actor's death
                self._worker.load_for_inference(*ray.get(self._argument_refs))
                self._is_loaded = True
            result = self._worker.infer_block(block)
        except CaptRayError as error:  # if raised, it would reach the driver only as text in a traceback
            result = error
        # One opaque cell keeps values with their rows. The null cells keep the row count in Ray's dashboard right.
        cells = [pickle.dumps(result)] + [None] * (len(block) - 1)
        return pa.table({RESULT_COLUMN: pa.array(cells, pa.large_binary())})


def _iterate_with_watchdog(dataset: Dataset, allocation: WorkerAllocation, wait_seconds: float) -> Iterator[pa.Table]:
    watchdog = _Watchdog(dataset, allocation, wait_seconds)
    watchdog.start()
    try:
        with translate_dataset_errors(dataset.name):
            try:
                for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                    watchdog.last_progress_time = time.monotonic()
                    yield batch
            except ray.exceptions.RayError:
                if not watchdog.error:  # otherwise this error is only the effect of cancelling
                    raise
    finally:
        watchdog.stop_event.set()
        watchdog.join()
    if watchdog.error:
        raise watchdog.error


class _Watchdog(threading.Thread):
    """Cancels a stalled dataset whose actors cannot be rescheduled, or die repeatedly on one block."""

    def __init__(self, dataset: Dataset, allocation: WorkerAllocation, wait_seconds: float):
        super().__init__(daemon=True)
        self._dataset = dataset
        self._allocation = allocation
        self._wait_seconds = wait_seconds
        self._cancel_execution = make_cancellable(dataset)
        self._restart_counts_at_stall: dict[tuple[float, str], int] = {}
        self.last_progress_time = time.monotonic()
        self.stop_event = threading.Event()
        self.error: CaptRayError | None = None

    def run(self) -> None:
        while not self.error and not self.stop_event.wait(1):
            self.error = self._diagnose_stall()
        if self.error:
            self._cancel_execution()

    def _diagnose_stall(self) -> CaptRayError | None:
        stalled_seconds = time.monotonic() - self.last_progress_time
        if stalled_seconds <= STALL_TIMEOUT_SECONDS:
            return None
        # The actors of a lost node keep their blocks until they can restart elsewhere.
        if stalled_seconds > STALL_TIMEOUT_SECONDS + self._wait_seconds and not fits_in_cluster(self._allocation):
            return NodeLostError(self._dataset.name)
        # A limit on Ray's retries would not work: they are used up within seconds while a lost node is unreachable.
        for actor_id, restart_count in get_actor_restart_counts().items():
            initial_count = self._restart_counts_at_stall.setdefault((self.last_progress_time, actor_id), restart_count)
            if restart_count - initial_count >= MAX_ACTOR_RESTARTS:
                return CaptRayError(
                    f"{self._dataset.name}: an actor keeps dying on the same rows, probably out of memory; "
                    "lower pack_tokens or actors"
                )
        return None
