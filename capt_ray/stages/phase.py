"""The data of one phase, opened and validated once, and the job that updates a model on it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from capt_ray.config.commands import UpdateConfig
from capt_ray.config.options import TrainingOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.columns import GENERATED_COLUMNS, INFLUENCE_COLUMNS, SKIP_REASON_COLUMN
from capt_ray.data.holdout import MIN_GROUP_COUNT, split_holdout
from capt_ray.data.rows import Rows, open_splits
from capt_ray.data.splits import compute_group_indices, remove_overlap
from capt_ray.engine.model_source import find_model
from capt_ray.reporting.formatting import describe_overlap
from capt_ray.runtime.executor import Executor
from capt_ray.selection.ranking import estimate_prior_noise_rate
from capt_ray.stages.inputs import open_input_catalogue, open_input_history, open_unique_rows
from capt_ray.stages.job import Job
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.artifacts import ArtifactInput
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.protocols import SupportsCalibration
from capt_ray.tasks.registry import resolve_task
from capt_ray.training.segments import TrainingSegment

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PhaseData:
    train: Rows
    """The candidates for training: `all_train` without any rows that widen the holdout set."""
    all_train: Rows
    validation: Rows
    test: Rows
    recent: Rows
    """The part of `validation` that may be trained on."""
    holdout: Rows | None
    """Rows that no candidate of model selection learns from before it is evaluated. Disjoint from `recent`."""
    full_holdout: Rows | None
    """A superset of `holdout`, for an update whose candidates do not depend on `recent`."""
    uses_memory: bool
    """If true, only the proxy trains on `recent`, and the proxy is not a candidate."""
    replay: Rows | None
    """Rows of earlier phases."""
    catalogue: Catalogue | None
    task: Task
    """Bound to the model that the phase was opened with."""
    overlap: dict[str, int]
    """For train, val and replay, the number of rows that were dropped because a later split has them too."""

    @property
    def splits(self) -> dict[str, Rows]:
        return {"train": self.all_train, "val": self.validation, "test": self.test}

    @property
    def inputs(self) -> dict[str, ArtifactInput]:
        return {"model": self.task.sources[0], **self.splits, **self.task.inputs}

    @cached_property
    def label_noise_rate(self) -> float:
        """Of the training rows, estimated from their labels alone."""
        class_count = self.task.class_count
        return estimate_prior_noise_rate(self.train, self.validation, class_count) if class_count else 0

    @cached_property
    def label_counts(self) -> np.ndarray | None:
        return self.task.count_labels([self.train, self.recent]) if isinstance(self.task, SupportsCalibration) else None


@dataclass(frozen=True, kw_only=True)
class AdaptJob(Job):
    data: PhaseData
    stale_model: str


def open_phase(config: UpdateConfig, has_holdout: bool, alter_train: Callable[[Rows], Rows] | None = None) -> PhaseData:
    """Raise `InputError` now for any rows that a later stage would reject."""
    splits = {name: open_unique_rows(rows, name) for name, rows in open_splits(config.data).items()}
    train, validation, test = splits["train"], splits["val"], splits["test"]
    if alter_train:
        train = alter_train(train)
    catalogue = open_input_catalogue(config.items)
    replay = None if config.replay is None else open_unique_rows(config.replay, "replay")
    other_row_sets = [validation, test, replay] if replay else [validation, test]
    history = open_input_history(config.history)
    task = resolve_task(train, [find_model(config.model)], catalogue, config, False, history, other_row_sets)
    for rows in (train, *other_row_sets):
        task.validate_rows(rows)
    train.validate_columns_absent(*GENERATED_COLUMNS)
    if replay:
        replay.validate_columns_absent(*GENERATED_COLUMNS)
    validation.validate_columns_absent("importance", *INFLUENCE_COLUMNS.values(), SKIP_REASON_COLUMN)

    overlap = {}
    evaluation_sets = [validation, test]
    train, overlap["train"] = remove_overlap(train, evaluation_sets)
    validation, overlap["val"] = remove_overlap(validation, [test])
    if replay:
        replay, overlap["replay"] = remove_overlap(replay, evaluation_sets)
    for message in describe_overlap(overlap):
        logger.warning(message)
    data = PhaseData(train, train, validation, test, validation, None, None, False, replay, catalogue, task, overlap)
    return _add_holdout(data, config) if has_holdout else data


def _add_holdout(data: PhaseData, config: UpdateConfig) -> PhaseData:
    uses_memory = data.task.supports_memory and config.enables_memory
    split = split_holdout(data.train, data.validation, config.holdout, uses_memory)
    return replace(data, **split._asdict(), uses_memory=uses_memory)


def log_holdout_size(data: PhaseData, holdout: Rows) -> None:
    group_count = compute_group_indices(holdout).max() + 1
    message = f"The holdout set has {holdout.count:,} rows from {group_count:,} users or conversations"
    if added_count := data.all_train.count - data.train.count:
        message += f", including the newest {added_count:,} rows of the training split"
    if group_count < MIN_GROUP_COUNT:
        logger.warning("%s. With fewer than %d, only a large improvement can be accepted.", message, MIN_GROUP_COUNT)
    else:
        logger.info("%s.", message)


def create_adapt_job(
    executor: Executor, data: PhaseData, stale_model: str, directory: Location, reuse: bool
) -> AdaptJob:
    source = data.task.sources[0]
    return AdaptJob(
        executor=executor,
        output_directory=directory,
        reuse=reuse,
        catalogue=data.catalogue,
        history=data.task.history,
        model_sources={source.name: source},
        data=data,
        stale_model=stale_model,
    )


def validate_resources(executor: Executor, data: PhaseData, config: UpdateConfig, staging: Location) -> None:
    """Raise `InputError` before the first stage if any stage could not run on the cluster."""
    executor.allocate_actors(config, data.task, data.train.count)
    executor.allocate_workers(config)
    executor.validate_storage(data.task, data.splits.values(), staging)


def train_proxy(job: AdaptJob, options: TrainingOptions) -> str:
    spec = TrainingSpec(segments=[TrainingSegment("data", job.data.recent, options.epochs)], options=options)
    return train_model(job, "proxy", job.stale_model, spec)
