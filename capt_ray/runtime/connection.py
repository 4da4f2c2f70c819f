"""Connects to a Ray cluster or starts a local Ray instance, and translates Ray's errors and signal handling."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import ray
import ray.data
import ray.train

from capt_ray.errors import CaptRayError
from capt_ray.runtime.address import find_head
from capt_ray.runtime.compatibility import disable_api_server, has_dashboard, use_loopback_address

LOGGING_OPTIONS = {"log_to_driver": False, "logging_level": logging.ERROR}
LOCAL_RUNTIME_ENV = {"worker_process_setup_hook": "capt_ray.startup.collect_garbage_rarely"}
LOCAL_RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite the name, this makes Ray listen on loopback only, on any operating system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray Train would otherwise wait 12 seconds for the dashboard's API at the end of every run.
    "RAY_API_SERVER_ADDRESS": "unavailable://",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.25",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
# The user's environment overrides these. At Ray's default niceness of 15, any other process starves the workers.
LOCAL_RAY_DEFAULT_VARIABLES = {"RAY_worker_niceness": "0"}
MAX_FAILURE_REASON_LENGTH = 400

logger = logging.getLogger(__name__)
_owned_connection = threading.Event()


def is_connection_owned() -> bool:
    """Return whether `connect_to_ray` opened the current connection, and will therefore close it."""
    return _owned_connection.is_set()


@contextmanager
def connect_to_ray() -> Iterator[None]:
    """Use the caller's Ray connection, else the cluster at RAY_ADDRESS, else a local instance for this block."""
    is_owner = not ray.is_initialized()
    try:
        if is_owner:
            _owned_connection.set()
            with _restore_signal_handler(signal.SIGTERM):
                _initialize_ray()
        if has_dashboard():
            os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")  # fills the dashboard's Train page
        yield
    except Exception as error:
        if (cause := unwrap_ray_error(error)) and cause is not error:
            raise cause from None
        raise
    finally:
        if is_owner:
            _owned_connection.clear()
            ray.shutdown()


def _initialize_ray() -> None:
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)  # a trial's error is raised anyway
    for name in ("ray.data", "ray.train"):
        for handler in logging.getLogger(name).handlers:
            if "console" in str(handler.name):  # the file handlers, in Ray's log directory, keep everything
                handler.setLevel(logging.CRITICAL)
    if (address := os.environ.get("RAY_ADDRESS", "")) in ("", "local"):
        start_local_ray()
    else:
        _connect_to_cluster(address)


def _connect_to_cluster(address: str) -> None:
    logging.getLogger("ray").setLevel(logging.ERROR)  # as `ray.init` does, but before `find_head`
    try:
        head = find_head(address)
        logger.info("connecting to the Ray cluster at %s", head.address)
        with use_loopback_address() if head.is_loopback_only else nullcontext():
            ray.init(head.address, **LOGGING_OPTIONS)
    except (ConnectionError, RuntimeError) as error:  # RuntimeError: the Ray or Python versions differ
        raise CaptRayError(f"RAY_ADDRESS={address}: {' '.join(str(error).split())}") from None


def start_local_ray(**init_options: object) -> None:
    variables = LOCAL_RAY_DEFAULT_VARIABLES | dict(os.environ) | LOCAL_RAY_VARIABLES
    init_options = {"runtime_env": LOCAL_RUNTIME_ENV, **init_options}
    with override_environment(variables), use_loopback_address(), disable_api_server():
        context = ray.init(address="local", include_dashboard=False, **LOGGING_OPTIONS, **init_options)
    logger.info("started a local Ray instance; its logs are in %s/logs", context.address_info["session_dir"])


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for this block. Variables that the block itself adds are removed afterwards too."""
    original_variables = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original_variables.keys():
            del os.environ[name]
        os.environ.update(original_variables)


def unwrap_ray_error(error: BaseException | None) -> CaptRayError | None:
    """Return the `CaptRayError` that a worker raised, if `error` wraps one at any depth."""
    if error is None:
        return None
    if isinstance(error, CaptRayError) and not isinstance(error, ray.exceptions.RayError):
        return error
    inner_errors = [getattr(error, "cause", None), *getattr(error, "worker_failures", {}).values(), error.__cause__]
    return next(filter(None, map(unwrap_ray_error, inner_errors)), None)


def format_failure_reason(error: BaseException) -> str:
    """Return Ray's explanation of a worker's failure on one line, for display, without the leading ids."""
    worker_error = next(iter(getattr(error, "worker_failures", {}).values()), error)
    message = " ".join(str(getattr(worker_error, "health_check_failure", worker_error)).split())
    return (message.partition("Worker exit detail: ")[2] or message)[:MAX_FAILURE_REASON_LENGTH]


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` where Ray exits on SIGINT, and remove the handler that Ray Tune leaves installed."""
    try:
        with _restore_signal_handler(signal.SIGINT):
            yield
    except SystemExit as exit_request:
        if exit_request.code == signal.SIGTERM:  # Ray is stopping the job
            raise
        raise KeyboardInterrupt from None


@contextmanager
def _restore_signal_handler(signal_number: signal.Signals) -> Iterator[None]:
    handler = signal.getsignal(signal_number)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal_number, handler)
