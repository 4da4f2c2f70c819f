"""The request loop of one rank in a Ray Train worker group, and the messages that it exchanges with the driver.

Messages and events are plain tuples, and their payloads are object references, so that the queue imports nothing.
"""

import traceback
from typing import Any

import ray
import ray.train
from ray.actor import ActorHandle

from capt_ray.errors import CaptRayError
from capt_ray.runtime.executor import WorkerAllocation
from capt_ray.runtime.request_queue import ANY_RECIPIENT
from capt_ray.runtime.worker import create_dedicated_worker
from capt_ray.training.loop import StepMetrics, TrainingCallback

# A message is (operation, request_id, argument_refs).
TRAIN, INFER, CALL, EXIT = "train", "infer", "call", "exit"
# An event is (kind, request_id, value). The value of a RESULT is a list that holds one reference.
STEP, RESULT, ERROR = "step", "result", "error"
# The address at which rank 0 receives the driver's decision after a holdout evaluation.
DECISION_ADDRESS = "decision"


class GroupWorker(TrainingCallback):
    def __init__(self, queue: ActorHandle, allocation: WorkerAllocation):
        self._queue = queue
        self._rank = ray.train.get_context().get_world_rank()
        self._worker = create_dedicated_worker(allocation)
        self._request_id = 0
        self._loaded_request_ref: ray.ObjectRef | None = None

    def serve_requests(self) -> None:
        while True:
            message = ray.get(self._queue.get_message.remote([self._rank, ANY_RECIPIENT]))
            operation, self._request_id, argument_refs = message
            if operation == EXIT:
                return
            if operation == TRAIN:
                # An error here ends the whole group, because other ranks may be blocked in a collective.
                self._train(*argument_refs)
                continue
            try:
                self._send_result(self._infer(*argument_refs) if operation == INFER else self._call(*argument_refs))
            except ray.exceptions.ObjectLostError:
                raise  # another worker or its node has died, so the group must restart
            except CaptRayError as error:
                self._send_event(ERROR, error)
            except Exception:
                self._send_event(ERROR, RuntimeError(f"worker {self._rank} failed:\n{traceback.format_exc()}"))

    def on_step_end(self, metrics: StepMetrics) -> bool:
        self._send_event(STEP, metrics)
        if "holdout" in metrics:
            return bool(ray.get(self._queue.get_message.remote([DECISION_ADDRESS])))
        return True

    def on_progress_saved(self, step_count: int, loss: float) -> None:
        ray.train.report({"step": step_count, "loss": loss})

    def _train(self, task_ref: ray.ObjectRef, request_ref: ray.ObjectRef) -> None:
        self._loaded_request_ref = None
        is_complete = self._worker.run_training(ray.get(task_ref), ray.get(request_ref), self)
        if self._rank == 0:
            self._send_result(is_complete)

    def _infer(self, task_ref: ray.ObjectRef, request_ref: ray.ObjectRef, block_ref: ray.ObjectRef) -> Any:
        if request_ref != self._loaded_request_ref:
            self._loaded_request_ref = None
            self._worker.load_for_inference(ray.get(task_ref), ray.get(request_ref))
            self._loaded_request_ref = request_ref
        return self._worker.infer_block(ray.get(block_ref))

    def _call(self, function_ref: ray.ObjectRef) -> Any:
        self._loaded_request_ref = None
        return ray.get(function_ref)(self._worker)

    def _send_result(self, value: object) -> None:
        self._send_event(RESULT, [ray.put(value)])

    def _send_event(self, kind: str, value: object) -> None:
        self._queue.put_event.remote((kind, self._request_id, value))
