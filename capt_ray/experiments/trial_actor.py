"""The Ray Tune trainable. It forwards each call to the driver, so it needs neither torch nor resources of its own."""

from typing import Any

import ray
from ray import tune
from ray.actor import ActorHandle

# An event is (method, trial_key, point). The driver's reply is addressed to the trial key.
NEXT_REPORT, STOP = "next_report", "stop"


class TrialActor(tune.Trainable):
    def setup(self, config: dict[str, Any], queue: ActorHandle) -> None:
        self._queue = queue
        self._running_point: dict[str, Any] | None = None

    def step(self) -> dict[str, Any]:
        self._running_point = dict(self.config)
        return dict(self._call_driver(NEXT_REPORT, self._running_point))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        """Return once the trial's workers are free for the next trial."""
        point, self._running_point = self._running_point, None
        if point:
            self._call_driver(STOP, point)

    def _call_driver(self, method: str, point: dict[str, Any]) -> Any:
        self._queue.put_event.remote((method, point["trial"], point))
        reply = ray.get(self._queue.get_message.remote([point["trial"]]))
        if isinstance(reply, Exception):
            raise reply
        return reply
