"""Runs cluster/local.sh on dynamic ports for the duration of a `with` block."""

import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

LOCAL_SCRIPT = Path(__file__).parent.parent / "cluster/local.sh"
# `ray start` prints the second part last, after it has recorded the address for submitted jobs.
STARTED_PATTERN = re.compile(r"RAY_API_SERVER_ADDRESS='(http://[^']+)'.*block forever", re.DOTALL)
STARTUP_TIMEOUT_SECONDS = 180


def find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def start_local_cluster(log_path: Path, environment: Mapping[str, str] | None = None, *options: str) -> Iterator[str]:
    """Yield the dashboard's address. The kernel assigns the ports, so concurrent clusters cannot collide."""
    command = [LOCAL_SCRIPT, "--port=0", "--dashboard-port=0", *options]
    with log_path.open("w") as log_file:
        process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    try:
        while not (match := STARTED_PATTERN.search(log_path.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the local cluster did not start:\n{log_path.read_text()}")
            time.sleep(0.5)
        yield match[1]
    finally:
        process.terminate()
        process.wait()


def build_submit_command(address: str) -> list[str]:
    """Return the prefix of a command that submits a job to the dashboard at `address`."""
    return ["ray", "job", "submit", "--address", address, "--runtime-env", "jobs/runtime-env.yaml", "--"]
