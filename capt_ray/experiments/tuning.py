"""Runs the trials of a sweep or a study on Ray Tune, and logs them to dashboards."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from ray import tune
from ray.tune.logger import TBXLoggerCallback
from ray.tune.schedulers import ASHAScheduler

from capt_ray.config.options import TrainingOptions
from capt_ray.errors import CaptRayError, InputError
from capt_ray.evaluation.statistics import is_higher_better
from capt_ray.experiments.search import DeduplicatingSearcher, FixedListSearcher, format_point, get_hyperparameters
from capt_ray.experiments.trial_actor import TrialActor
from capt_ray.experiments.trial_server import TrialServer
from capt_ray.experiments.trials import STEP_KEY, TrialContext, get_dashboard_tag
from capt_ray.runtime.connection import (
    format_failure_reason,
    override_environment,
    propagate_interrupts,
    unwrap_ray_error,
)
from capt_ray.runtime.executor import Executor
from capt_ray.runtime.nodes import get_node_selector
from capt_ray.runtime.ray_executor import RayExecutor
from capt_ray.runtime.resources import TrialResources, allocate_workers
from capt_ray.storage.location import Location
from capt_ray.training.loop import EVALUATION_PERCENTAGES

# Tune reads these options only from the environment.
TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints tables even with verbose=0
    # Most reports hold only the training loss.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # How often TensorBoard's files are copied to `out`.
    "TUNE_GLOBAL_CHECKPOINT_S": "10",
}
MAX_DIRECTORY_NAME_LENGTH = 200


class HoldoutAshaScheduler(ASHAScheduler):
    def __init__(self, metric: str):
        mode = "max" if is_higher_better(metric) else "min"
        grace_period = EVALUATION_PERCENTAGES[0]
        super().__init__("percent_done", get_dashboard_tag(metric), mode, 100, grace_period, reduction_factor=2)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        """A trial that an earlier run finished counts against the others, but is never stopped: it costs nothing."""
        decision: str = super().on_trial_result(tune_controller, trial, result)
        return self.CONTINUE if result.get("has_model") else decision


class TensorBoardCallback(TBXLoggerCallback):
    """Omits Tune's internal metrics, and puts the main metrics first, because HParams shows only the first few."""

    def __init__(self, metric: str):
        super().__init__()
        self._leading_tags = [
            get_dashboard_tag(metric),
            get_dashboard_tag("loss"),
            "rows",
            "percent_done",
            "training_seconds",
        ]

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if result[STEP_KEY]:
            tags = [*self._leading_tags, *(tag for tag in result if tag.startswith(("check/", "train/"))), STEP_KEY]
            super().log_trial_result(iteration, trial, {tag: result[tag] for tag in tags if tag in result})


def create_dashboard_callbacks(trackers: Sequence[str], run_name: str, metric: str) -> list[tune.Callback]:
    """Trackers read their addresses and keys from their own environment variables, so that none is stored."""
    for tracker in trackers:
        if not find_spec(tracker):
            raise InputError(f"option 'trackers' requires {tracker}; in the checkout: pip install '.[{tracker}]'")
    callbacks: list[tune.Callback] = [TensorBoardCallback(metric)]
    if "mlflow" in trackers:
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        callbacks.append(MLflowLoggerCallback(experiment_name=os.environ.get("MLFLOW_EXPERIMENT_NAME", run_name)))
    if "wandb" in trackers:
        from ray.air.integrations.wandb import WandbLoggerCallback

        callbacks.append(WandbLoggerCallback(project=os.environ.get("WANDB_PROJECT", "capt-ray"), group=run_name))
    return callbacks


def get_new_log_directory(output_directory: Location) -> Location:
    """Each run has its own, because it reports the trials of earlier runs again."""
    return output_directory / "tune" / time.strftime("%Y-%m-%d_%H-%M-%S", time.gmtime())


@contextmanager
def open_trial_executors(
    job_executor: Executor, options: TrainingOptions, resources: TrialResources, output_directory: Location
) -> Iterator[list[Executor]]:
    """Yield one executor per concurrent trial. A single one is the job's, if their allocations are equal."""
    if resources.concurrency == 1 and allocate_workers(options, resources) == job_executor.allocate_workers(options):
        yield [job_executor]
        return
    job_executor.stop_workers()
    with ExitStack() as cleanup:
        executors: list[Executor] = []
        for _ in range(resources.concurrency):
            executor = RayExecutor(None, output_directory, resources)
            cleanup.enter_context(executor.connection)
            cleanup.callback(executor.stop_workers)
            executors.append(executor)
        yield executors


def run_trials(
    context: TrialContext,
    executors: Sequence[Executor],
    searcher: DeduplicatingSearcher | FixedListSearcher,
    callbacks: Sequence[tune.Callback],
    log_directory: Location,
    scheduler: HoldoutAshaScheduler | None = None,
) -> None:
    tune_config = tune.TuneConfig(
        search_alg=searcher,
        scheduler=scheduler,
        num_samples=-1,
        max_concurrent_trials=len(executors),
        reuse_actors=True,
        trial_name_creator=_get_trial_name,
        trial_dirname_creator=lambda trial: _get_trial_name(trial).replace("/", "_")[:MAX_DIRECTORY_NAME_LENGTH],
    )
    run_config = tune.RunConfig(
        name=log_directory.name,
        storage_path=log_directory.parent.path,
        storage_filesystem=log_directory.filesystem,
        callbacks=list(callbacks),
        verbose=0,
        failure_config=tune.FailureConfig(fail_fast=True),
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
    )
    # On the driver's node, which is not preempted. Tune requires some resource, so each actor requests one byte.
    actor_resources = tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[get_node_selector()])
    with override_environment(TUNE_VARIABLES), propagate_interrupts(), TrialServer(context, executors) as server:
        trainable = tune.with_resources(tune.with_parameters(TrialActor, queue=server.queue), actor_resources)
        errors = tune.Tuner(trainable, tune_config=tune_config, run_config=run_config).fit().errors
    if errors:
        raise unwrap_ray_error(errors[0]) or CaptRayError(f"a trial failed: {format_failure_reason(errors[0])}")
    if not searcher.is_finished:  # on SIGINT, `Tuner.fit` returns normally
        raise KeyboardInterrupt


def _get_trial_name(trial: tune.experiment.Trial) -> str:
    return format_point(get_hyperparameters(trial.config))
