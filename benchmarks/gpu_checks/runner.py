"""Runs checks in separate processes, each with its own log and status, within a deadline."""

import os
import queue
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.cluster import build_submit_command, start_local_cluster

REPOSITORY_ROOT = Path(__file__).parents[2]
TERMINATION_TIMEOUT_SECONDS = 5
LOG_TAIL_LINES = 20
# Several clusters share one host, and each would otherwise claim all of its cores and 30% of its memory.
CLUSTER_OPTIONS = ("--num-cpus=2", f"--object-store-memory={2**30}")


class VerificationError(Exception):
    """A check's command exited with 0, but its output is wrong."""


@dataclass(frozen=True)
class Check:
    name: str
    arguments: Sequence[str]
    """The arguments of `python`."""
    is_ray_job: bool = False
    requires: Sequence[str] = ()
    """The checks whose outputs `verify` reads, which are selected with this one."""
    prints_table: bool = False
    """Whether its log ends with a table of measurements, which is then printed."""
    verify: Callable[[], None] | None = None
    """Raises `VerificationError` if the output is wrong. It runs after all commands, to compare their outputs."""


@dataclass(frozen=True)
class CheckResult:
    name: str
    status: Literal["passed", "FAILED", "TIMED OUT", "NOT STARTED"]
    seconds: float = 0.0
    detail: str = ""


def run_checks(checks: Sequence[Check], concurrency: int, log_directory: Path, deadline: float) -> list[CheckResult]:
    """Run `checks` in order, `concurrency` at a time, until `time.monotonic()` reaches `deadline`."""
    log_directory.mkdir(parents=True, exist_ok=True)
    pending: queue.SimpleQueue[Check] = queue.SimpleQueue()
    results = {}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if concurrency > 1:  # OpenMP threads spin while they wait, which stalls the other checks
        environment["OMP_NUM_THREADS"] = "1"
    for check in checks:
        pending.put(check)
        results[check.name] = CheckResult(check.name, "NOT STARTED", detail="the group's timeout expired")

    def run_worker(worker_index: int) -> None:
        # Ray gives a GPU to one job at a time, so each worker submits to its own cluster on the same GPU.
        with ExitStack() as stack, suppress(queue.Empty):
            address = None
            while time.monotonic() < deadline:
                check = pending.get_nowait()
                log_path = log_directory / f"{check.name}.log"
                try:
                    if check.is_ray_job and not address:
                        cluster_log = log_directory / f"cluster-{worker_index}.log"
                        address = stack.enter_context(start_local_cluster(cluster_log, environment, *CLUSTER_OPTIONS))
                    python = [*build_submit_command(address), "python"] if check.is_ray_job else [sys.executable]
                    result = run_command(check.name, [*python, *check.arguments], environment, log_path, deadline)
                except (OSError, RuntimeError) as error:
                    result = CheckResult(check.name, "FAILED", detail=" ".join(str(error).split())[-200:])
                results[check.name] = result
                print_progress(result, log_path if result.status != "passed" or check.prints_table else None)

    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(run_worker, range(concurrency)))
    return [verify_output(check, results[check.name]) for check in checks]


def run_command(
    name: str, command: Sequence[str], environment: Mapping[str, str], log_path: Path, deadline: float
) -> CheckResult:
    start_time = time.monotonic()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment, stdout=log, stderr=log)
    try:
        exit_status = process.wait(deadline - start_time)
    except subprocess.TimeoutExpired:
        stop_process(process)
        return CheckResult(name, "TIMED OUT", time.monotonic() - start_time, f"see {log_path}")
    if exit_status:
        return CheckResult(name, "FAILED", time.monotonic() - start_time, f"exit status {exit_status}; see {log_path}")
    return CheckResult(name, "passed", time.monotonic() - start_time)


def print_progress(result: CheckResult, log_path: Path | None) -> None:
    """Print the command's status and the end of `log_path`, since a short-lived host may not keep the logs."""
    lines = [f"{result.name}: {result.status} after {result.seconds:.0f} s"]
    if log_path and log_path.exists():
        lines += [f"    {line[:200]}" for line in log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]]
    print("\n".join(lines), file=sys.stderr, flush=True)


def stop_process(process: subprocess.Popen[bytes]) -> None:
    """Send SIGINT first, on which a benchmark stops its Ray instance and deletes its temporary files."""
    process.send_signal(signal.SIGINT)
    try:
        process.wait(TERMINATION_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def verify_output(check: Check, result: CheckResult) -> CheckResult:
    if check.verify and result.status == "passed":
        try:
            check.verify()
        except Exception as error:  # a missing or malformed output fails this check only
            return replace(result, status="FAILED", detail=traceback.format_exception_only(error)[-1].strip())
    return result
