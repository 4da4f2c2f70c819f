"""The actor that connects a driver with its workers. It imports only Ray, so that its process starts quickly."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import ray

# The address of a message for whichever recipient asks first.
ANY_RECIPIENT = None


@ray.remote(num_cpus=0, scheduling_strategy="DEFAULT")
class RequestQueue:
    """Carries messages from the driver to addressed recipients, and events back. Large values travel as references."""

    def __init__(self) -> None:
        self._messages: defaultdict[Hashable, deque[Any]] = defaultdict(deque)
        self._message_added = asyncio.Condition()
        self._events: list[Any] = []
        self._has_events = asyncio.Event()

    async def put_message(self, addresses: list[Hashable], message: Any) -> None:
        for address in addresses:
            self._messages[address].append(message)
        async with self._message_added:
            self._message_added.notify_all()

    async def get_message(self, addresses: list[Hashable]) -> Any:
        """Wait for the next message to any of `addresses`. Earlier addresses take precedence."""
        async with self._message_added:
            queue = await self._message_added.wait_for(
                lambda: next((self._messages[address] for address in addresses if self._messages[address]), None)
            )
            assert queue
            return queue.popleft()

    async def put_event(self, event: Any) -> None:
        self._events.append(event)
        self._has_events.set()

    async def get_events(self, timeout_seconds: float) -> list[Any]:
        """Return all pending events, in order. The list is empty if none arrives within `timeout_seconds`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_events.wait(), timeout_seconds)
        self._has_events.clear()
        events, self._events = self._events, []
        return events


def start_request_queue(node_selector: dict[str, str]) -> Any:
    return RequestQueue.options(label_selector=node_selector).remote()  # type: ignore[attr-defined]
