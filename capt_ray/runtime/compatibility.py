"""Every use of a private Ray interface, apart from the address check. `tests/runtime` covers each of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import ray
from ray._private import node, ray_constants, state
from ray.actor import ActorHandle
from ray.data import Dataset
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import get_or_create_autoscaling_coordinator
from ray.experimental import internal_kv
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ControllerCallback


@contextmanager
def _override_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original_value)


def use_loopback_address() -> AbstractContextManager[None]:
    """Stop Ray from replacing 127.0.0.1 with the node's network address. Ray reads the variable for this at import."""
    return _override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_api_server() -> AbstractContextManager[None]:
    """Skip the dashboard process, which starts despite `include_dashboard=False` and queries cloud metadata servers."""
    return _override_attribute(node.Node, "start_api_server", lambda *_, **__: None)


def has_dashboard() -> bool:
    namespace = ray_constants.KV_NAMESPACE_DASHBOARD
    return bool(internal_kv._internal_kv_get(ray_constants.DASHBOARD_ADDRESS, namespace=namespace))


def get_actor_restart_counts() -> dict[str, int]:
    """Return the number of restarts of each actor of the current job, by actor id."""
    job_id = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    return {actor_id: actor["NumRestarts"] for actor_id, actor in state.actors(job_id=job_id).items()}


def make_cancellable(dataset: Dataset) -> Callable[[], None]:
    """Return a function that cancels the next execution of `dataset`, even before it has produced a block."""
    executor = dataset._create_executor()
    dataset._create_executor = lambda: executor
    return lambda: executor.shutdown(force=True)


def is_startup_timeout(error: BaseException) -> bool:
    """Return whether a Ray Train run failed only because the cluster had no free resources for its workers."""
    return isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError)


class ControllerPublisher(ControllerCallback):
    """Publishes the handle of Ray Train's controller. Ray Train can abort a run only from the driver's main thread."""

    def __init__(self, publish: Callable[[ActorHandle], object]):
        self._publish = publish

    def after_controller_start(self, train_run_context: Any) -> None:
        self._publish(ray.get_runtime_context().current_actor)


def abort_controller(controller: ActorHandle, timeout_seconds: float) -> None:
    """Abort a Ray Train run. A controller that is starting workers aborts later, when that ends or times out."""
    ray.wait([controller.abort.remote()], timeout=timeout_seconds)


def start_autoscaling_coordinator() -> None:
    """Start the actor that Ray Train's controller needs first, so that the two processes import Ray concurrently."""
    get_or_create_autoscaling_coordinator()


def create_trainer(train_function: Callable[[], None], **options: Any) -> Any:
    """Return a `TorchTrainer` without the callbacks that would each start an unused actor."""
    from ray.train.torch import TorchTrainer  # the controller imports this module, and should not wait for torch

    trainer = TorchTrainer(train_function, **options)
    unused_names = {"DatasetsCallback"}  # workers receive blocks through the request queue
    if not has_dashboard():
        unused_names.add("PlacementGroupCleanerCallback")  # it polls the dashboard's API
    callbacks = [
        callback for callback in trainer._create_default_callbacks() if type(callback).__name__ not in unused_names
    ]
    trainer._create_default_callbacks = lambda: callbacks
    return trainer
