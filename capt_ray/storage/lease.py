"""Mutual exclusion of runs that write to one output directory, on any file system.

Object stores have no locks, so each run writes a uniquely named lease file and continues only if a listing shows no
other. The run renews its lease file until it exits; a lease file that stops changing belongs to a terminated run.
"""

import logging
import os
import random
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from capt_ray.errors import CaptRayError, InputError
from capt_ray.storage.location import Location, retry_on_missing_directory

LEASE_PREFIX = "lease@"
RENEWAL_INTERVAL_SECONDS = 2
EXPIRY_SECONDS = 30

logger = logging.getLogger(__name__)


class Lease:
    """An exclusive lease on `output_directory`. Lease files are stored in `lease_directory`."""

    def __init__(self, lease_directory: Location, output_directory: Location):
        self._lease_directory = lease_directory
        self._output_directory = output_directory
        self._file = lease_directory / f"{LEASE_PREFIX}{socket.gethostname()}@{os.getpid()}@{uuid.uuid4().hex}"
        self._release_event = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        while True:
            self._wait_for_lease_expiry()
            retry_on_missing_directory(lambda: self._file.write_json(time.time()), CaptRayError)
            if self.is_held():
                self._renewal_thread.start()
                return self
            # Another run wrote its lease file concurrently, so retry after a random backoff.
            self._file.delete()
            time.sleep(random.random())

    def __exit__(self, *_: object) -> None:
        self._release_event.set()
        self._renewal_thread.join()
        self._file.delete()

    def is_held(self) -> bool:
        """Return False if another run has acquired the lease, which can happen while this process is suspended."""
        return self._list_lease_names() == [self._file.name]

    def _list_lease_names(self) -> list[str]:
        return [name for name in self._lease_directory.list_entries() if name.startswith(LEASE_PREFIX)]

    def _renew_until_released(self) -> None:
        while not self._release_event.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(OSError, CaptRayError):  # the main thread's writes report storage errors
                if self._file.is_file():
                    self._file.write_json(time.time())

    def _wait_for_lease_expiry(self) -> None:
        """Delete each existing lease file when it expires. Raise `InputError` if one is renewed."""
        for lease_name in self._list_lease_names():
            lease_file = self._lease_directory / lease_name
            deadline = time.monotonic() + EXPIRY_SECONDS
            initial_content = _read_if_exists(lease_file)
            if not _is_holder_terminated(lease_name):
                logger.info("%s has a lease file; checking whether its run is still active", self._output_directory)
            while not _is_holder_terminated(lease_name):
                content = _read_if_exists(lease_file)
                if content is None or time.monotonic() >= deadline:
                    break
                if content != initial_content:
                    _, hostname, pid, _ = lease_name.split("@")
                    raise InputError(f"another run is writing to {self._output_directory}: process {pid} on {hostname}")
                time.sleep(RENEWAL_INTERVAL_SECONDS / 4)
            lease_file.delete()


def _read_if_exists(file: Location) -> bytes | None:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _is_holder_terminated(lease_name: str) -> bool:
    """Return whether the process that wrote the lease file has exited. Always False for a process on another node."""
    _, hostname, pid, _ = lease_name.split("@")
    try:
        if hostname == socket.gethostname():
            os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
