"""Serves the calls of Tune's trial actors on the driver, and lends each running trial an executor."""

import queue
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import ray

from capt_ray.experiments.trial_actor import NEXT_REPORT
from capt_ray.experiments.trials import Point, Report, TrialContext, TrialRun
from capt_ray.runtime.connection import unwrap_ray_error
from capt_ray.runtime.executor import Executor
from capt_ray.runtime.nodes import get_node_selector
from capt_ray.runtime.request_queue import start_request_queue

POLL_INTERVAL_SECONDS = 0.2
# An idle executor then releases its workers, whose GPUs another trial may be waiting for.
IDLE_TIMEOUT_SECONDS = 20


class TrialServer:
    def __init__(self, context: TrialContext, executors: Sequence[Executor]):
        """At most one trial runs on each of `executors` at a time."""
        self.queue = start_request_queue(get_node_selector())
        self._context = context
        self._is_concurrent = len(executors) > 1
        self._idle_executors: queue.LifoQueue[Executor] = queue.LifoQueue()
        self._idle_since: dict[Executor, float] = {}
        self._idle_lock = threading.Lock()
        for executor in executors:
            self._idle_executors.put(executor)
        self._runs: dict[str, TrialRun] = {}
        # A stopping trial and its successor can each have a call in progress. One more thread stops idle workers.
        self._handlers = ThreadPoolExecutor(2 * len(executors) + 1)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._dispatch_calls, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._stop_all_trials()  # frees the executors that pending calls wait for
        self._handlers.shutdown(cancel_futures=True)
        self._stop_all_trials()
        ray.kill(self.queue)

    def _dispatch_calls(self) -> None:
        idle_check = self._handlers.submit(self._stop_idle_workers)
        while not self._stop_event.is_set():
            for call in ray.get(self.queue.get_events.remote(POLL_INTERVAL_SECONDS)):
                self._handlers.submit(self._handle_call, *call)
            if self._is_concurrent and idle_check.done():  # stopping workers is slow, so it must not block this loop
                idle_check = self._handlers.submit(self._stop_idle_workers)

    def _handle_call(self, method: str, trial_key: str, point: Point) -> None:
        reply: Report | Exception | None = None
        try:
            if method == NEXT_REPORT:
                reply = self._get_run(trial_key, point).get_next_report()
            else:
                self._stop_trial(trial_key)
        except Exception as error:
            reply = unwrap_ray_error(error) or RuntimeError("".join(traceback.format_exception(error)))
        self.queue.put_message.remote([trial_key], reply)

    def _get_run(self, trial_key: str, point: Point) -> TrialRun:
        if trial_key not in self._runs:
            executor = self._idle_executors.get()
            with self._idle_lock:
                self._idle_since.pop(executor, None)
            try:
                self._runs[trial_key] = TrialRun(self._context, point, executor)
            except BaseException:
                self._idle_executors.put(executor)
                raise
        return self._runs[trial_key]

    def _stop_trial(self, trial_key: str) -> None:
        if run := self._runs.pop(trial_key, None):
            run.stop()
            self._idle_since[run.executor] = time.monotonic()
            self._idle_executors.put(run.executor)

    def _stop_all_trials(self) -> None:
        for trial_key in list(self._runs):
            self._stop_trial(trial_key)

    def _stop_idle_workers(self) -> None:
        with self._idle_lock:
            for executor, idle_start_time in list(self._idle_since.items()):
                if time.monotonic() - idle_start_time > IDLE_TIMEOUT_SECONDS:
                    del self._idle_since[executor]
                    executor.stop_workers()
