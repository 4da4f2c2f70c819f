"""The driver's side of one Ray Train run, whose workers serve requests until they are stopped."""

import itertools
import threading
import uuid
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.train import FailureConfig, RunConfig, ScalingConfig

from capt_ray.runtime.compatibility import (
    ControllerPublisher,
    abort_controller,
    create_trainer,
    start_autoscaling_coordinator,
)
from capt_ray.runtime.connection import is_connection_owned
from capt_ray.runtime.executor import RequestCancelled, StepListener, WorkerAllocation
from capt_ray.runtime.group_worker import CALL, DECISION_ADDRESS, ERROR, EXIT, INFER, RESULT, STEP, TRAIN
from capt_ray.runtime.nodes import get_node_selector
from capt_ray.runtime.request_queue import ANY_RECIPIENT, start_request_queue
from capt_ray.runtime.resources import MIN_RESERVED_CPUS
from capt_ray.storage.location import Location

POLL_INTERVAL_SECONDS = 0.2
EXIT_TIMEOUT_SECONDS = 30
ABORT_TIMEOUT_SECONDS = 8
# A controller does not respond while it starts workers.
STARTING_ABORT_TIMEOUT_SECONDS = 1
CONTROLLER_ADDRESS = "controller"


class WorkerGroupError(Exception):
    """The group has ended or lost a worker. `__cause__` is Ray's error."""


class WorkerGroup:
    def __init__(self, allocation: WorkerAllocation, scratch_directory: Location, cancellation: threading.Event):
        """Start the run in the background. Ray Train keeps its own files in a subdirectory of `scratch_directory`."""
        self.allocation = allocation
        self._cancellation = cancellation
        self._storage = scratch_directory / f"capt-ray-{uuid.uuid4().hex[:8]}"
        self._queue = start_request_queue(get_node_selector())
        self._request_ids = itertools.count(1)
        self._pending_ids: set[int] = set()
        self._has_started = False
        self._run: Future[None] = Future()
        start_autoscaling_coordinator()
        trainer = self._create_trainer()
        threading.Thread(target=self._fit, args=(trainer,), daemon=True).start()

    def run_training(self, task_ref: ray.ObjectRef, request_ref: ray.ObjectRef, listener: StepListener) -> bool:
        """Train on all ranks. Return False if `listener` stopped training early."""
        self._submit(TRAIN, [task_ref, request_ref], range(self.allocation.worker_count))
        while True:
            for kind, _, value in self._poll_events():
                if kind == RESULT:
                    return bool(self.fetch_result(value[0]))
                should_continue = listener(value)
                if "holdout" in value:
                    self._queue.put_message.remote([DECISION_ADDRESS], should_continue)

    def run_once(self, function_ref: ray.ObjectRef) -> ray.ObjectRef:
        """Call the function on any one worker, and return a reference to its result, valid while the group runs."""
        self._submit(CALL, [function_ref], [ANY_RECIPIENT])
        while True:
            for _, result_ref in self.poll_results():
                return result_ref

    def submit_block(self, task_ref: ray.ObjectRef, request_ref: ray.ObjectRef, block_ref: ray.ObjectRef) -> int:
        """Queue a block for the first idle worker, and return the request id."""
        return self._submit(INFER, [task_ref, request_ref, block_ref], [ANY_RECIPIENT])

    def poll_results(self) -> Iterator[tuple[int, ray.ObjectRef]]:
        """Yield the id and result of each request that has finished, waiting at most one poll interval."""
        for _, request_id, value in self._poll_events():
            yield request_id, value[0]

    def fetch_result(self, result_ref: ray.ObjectRef) -> Any:
        try:
            return ray.get(result_ref)
        except ray.exceptions.ObjectLostError as error:  # the worker that owned the result has died
            raise WorkerGroupError from error

    def stop(self) -> None:
        """End the run and release its resources. Idle workers exit normally. Busy or starting ones are aborted."""
        try:
            if self._has_started and not self._pending_ids:
                self._queue.put_message.remote(list(range(self.allocation.worker_count)), (EXIT, 0, []))
                wait([self._run], EXIT_TIMEOUT_SECONDS)
            self._abort()
        finally:
            ray.kill(self._queue)
            self._storage.delete()

    def _abort(self) -> None:
        controller_ref = self._queue.get_message.remote([CONTROLLER_ADDRESS])
        while not self._run.done():
            if ray.wait([controller_ref], timeout=POLL_INTERVAL_SECONDS)[0]:
                controller = ray.get(controller_ref)
                abort_controller(
                    controller, ABORT_TIMEOUT_SECONDS if self._has_started else STARTING_ABORT_TIMEOUT_SECONDS
                )
                # `fit` must return before Ray shuts down. A killed controller leaves its placement group until the
                # Ray job ends, so on the caller's connection it is left to abort by itself.
                if is_connection_owned():
                    ray.kill(controller)
                    wait([self._run], ABORT_TIMEOUT_SECONDS)
                return

    def _submit(self, operation: str, argument_refs: list[ray.ObjectRef], addresses: Sequence[Hashable]) -> int:
        request_id = next(self._request_ids)
        self._pending_ids.add(request_id)
        self._queue.put_message.remote(list(addresses), (operation, request_id, argument_refs))
        return request_id

    def _poll_events(self) -> Iterator[tuple[str, int, Any]]:
        if self._cancellation.is_set():
            raise RequestCancelled
        has_ended = self._run.done()
        events = ray.get(self._queue.get_events.remote(POLL_INTERVAL_SECONDS))
        if has_ended and not events:
            raise WorkerGroupError from self._run.exception()
        for kind, request_id, value in events:
            self._has_started = True
            if kind != STEP:
                self._pending_ids.remove(request_id)
            if kind == ERROR:
                raise value
            yield kind, request_id, value

    def _create_trainer(self) -> Any:
        queue, allocation_ref = self._queue, ray.put(self.allocation)

        # Closures, so that Ray Train's controller can pass them on without spending seconds on this package's imports.
        def serve_requests() -> None:
            from capt_ray.runtime.group_worker import GroupWorker

            GroupWorker(queue, ray.get(allocation_ref)).serve_requests()

        def publish_controller(controller: ActorHandle) -> None:
            queue.put_message.remote([CONTROLLER_ADDRESS], controller)

        uses_gpus = bool(self.allocation.gpus_per_worker)
        resources = {"GPU": 1} if uses_gpus else {"CPU": max(self.allocation.reserved_cpus, MIN_RESERVED_CPUS)}
        return create_trainer(
            serve_requests,
            scaling_config=ScalingConfig(
                num_workers=self.allocation.worker_count, use_gpu=uses_gpus, resources_per_worker=resources
            ),
            run_config=RunConfig(
                name=self._storage.name,
                storage_path=self._storage.parent.path,
                storage_filesystem=self._storage.filesystem,
                # The executor restarts failed groups itself. Ray Train would wait for a group of the same size.
                failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
                callbacks=[ControllerPublisher(publish_controller)],
            ),
        )

    def _fit(self, trainer: Any) -> None:
        try:
            trainer.fit()
        except BaseException as error:
            self._run.set_exception(error)
        else:
            self._run.set_result(None)
