"""RecICL's protocol: train on the first phases, and evaluate each model on the later ones with no update."""

import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from capt_ray.config.commands import StudyConfig
from capt_ray.config.options import PATH_OPTIONS, EngineOptions, InferenceOptions, RecommenderOptions, TrainingOptions
from capt_ray.config.parsing import BaseOptions, PositiveInt
from capt_ray.data.events import History, has_event_columns, hash_ids
from capt_ray.data.rows import Rows, open_splits
from capt_ray.engine.model_source import find_model
from capt_ray.errors import InputError
from capt_ray.evaluation.statistics import GroupedMetricSums, compute_paired_interval
from capt_ray.experiments.study_design import list_phase_directories, resolve_metric
from capt_ray.runtime.executor import Executor
from capt_ray.selection.ranking import sample_rows
from capt_ray.stages.evaluate import run_evaluation
from capt_ray.stages.inputs import open_input_catalogue, open_input_history
from capt_ray.stages.job import Job
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, Result
from capt_ray.storage.cache_keys import compute_short_key
from capt_ray.storage.location import Location
from capt_ray.tasks.base import RowValues
from capt_ray.tasks.forward import concatenate_outputs
from capt_ray.tasks.metrics import compute_preference_metrics
from capt_ray.tasks.preference.baselines import COLLABORATIVE_BASELINES, COUNT_BASELINES
from capt_ray.tasks.preference.encoder import LAYOUTS, parse_layout
from capt_ray.tasks.preference.task import PreferenceTask
from capt_ray.training.segments import TrainingSegment

BASELINES = COUNT_BASELINES | COLLABORATIVE_BASELINES

logger = logging.getLogger(__name__)


class TrainingSchedule(BaseOptions):
    after: str | None = None
    """An earlier entry of option `models`, whose weights and layout this model starts from."""
    train_rows: PositiveInt | None = None
    retrain: bool = True


class ModelSpec(NamedTuple):
    name: str
    schedule: TrainingSchedule
    training: TrainingOptions | None
    """None for a baseline."""


class _TrainedModel(NamedTuple):
    path: str
    key: str


def parse_model_specs(config: StudyConfig) -> list[ModelSpec]:
    specs: dict[str, ModelSpec] = {}
    for name, values in (config.models or {}).items():
        try:
            specs[name] = _parse_model_spec(name, values, config, specs)
        except InputError as error:
            raise InputError(f"option 'models', {name!r}: {error}") from None
    return list(specs.values())


def _parse_model_spec(
    name: str, values: dict[str, Any], config: StudyConfig, earlier_specs: dict[str, ModelSpec]
) -> ModelSpec:
    schedule_values = {key: value for key, value in values.items() if key in TrainingSchedule.model_fields}
    training_values = {key: value for key, value in values.items() if key in TrainingOptions.model_fields}
    layout_values = {key: value for key, value in values.items() if key not in schedule_values | training_values}
    schedule = TrainingSchedule.parse({"retrain": config.retrain} | schedule_values)
    if name.lower() in BASELINES:
        if training_values or layout_values or schedule.after:
            raise InputError("a baseline takes only train_rows and retrain")
        return ModelSpec(name, schedule, None)
    if fixed_names := training_values.keys() & {*EngineOptions.model_fields, "seed"} - {
        "recommender",
        "recommender_settings",
    }:
        raise InputError(f"{min(fixed_names)!r} must be the same for all models")

    parent: RecommenderOptions = config
    if schedule.after:
        parent_spec = earlier_specs.get(schedule.after)
        if not (parent_spec and parent_spec.training):
            raise InputError(f"after={schedule.after!r} must name a language model that is listed before it")
        if schedule.retrain and not parent_spec.schedule.retrain:
            raise InputError(f"it cannot be retrained unless {schedule.after!r} is")
        parent = parent_spec.training
    layout_name = training_values.get("recommender") or (
        name.lower() if name.lower() in LAYOUTS else parent.recommender
    )
    if not layout_name:
        raise InputError(f"must be one of {', '.join([*LAYOUTS, *BASELINES])}, or set 'recommender' or 'after'")
    training = TrainingOptions.parse(
        config.get_values(TrainingOptions) | {"recommender_settings": {}} | training_values
    )
    inherited_values = parent.recommender_settings if layout_name == parent.recommender else {}
    layout = parse_layout(str(layout_name).lower(), inherited_values | training.recommender_settings | layout_values)
    parent_lacks_codes = schedule.after and parent.recommender_settings.get("codes", "none") == "none"
    if layout.has_codes and parent_lacks_codes and not training.epochs:
        raise InputError(f"{schedule.after!r} has no codes, so this model must be trained")
    resolved_values = {"recommender": layout.name, "recommender_settings": dict(layout.options)}
    return ModelSpec(name, schedule, training.model_copy(update=resolved_values))


class DriftStudy:
    """Each model and each evaluation is stored under its cache key, so that an interrupted study resumes."""

    def __init__(self, config: StudyConfig):
        self._config = config
        self._catalogue = open_input_catalogue(config.items)
        self._phase_rows = [
            Rows.from_datasets(list(open_splits(str(directory)).values()))
            for directory in list_phase_directories(config)
        ]
        if not has_event_columns(self._phase_rows[0].columns):
            raise InputError("option 'models' is for preference rows; for other rows, use option 'methods'")
        self.trained_phase_count = config.trained_phases or max(1, len(self._phase_rows) // 2)
        test_phases = sorted(config.phases or range(self.trained_phase_count, len(self._phase_rows)))
        if not test_phases or test_phases[0] < self.trained_phase_count:
            raise InputError(
                f"the models train on the first {self.trained_phase_count} phases, and must be evaluated on later ones"
            )
        history = History.from_datasets(self._phase_rows, open_input_history(config.history))
        default_layout = config.model_copy(update={"recommender": None, "recommender_settings": {}})
        self._task = PreferenceTask([find_model(config.model)], self._catalogue, history, default_layout)
        for rows in self._phase_rows:
            self._task.validate_rows(rows)
        self.test_sets = {phase: sample_users(self._phase_rows[phase], config.test_rows) for phase in test_phases}
        self.metric = resolve_metric(config, self._task, list(self.test_sets.values()))
        training_events = self._task.read_complete_events(*self._phase_rows[: self.trained_phase_count])
        self._seen_users = training_events["user"].view(np.int64)

        inputs: dict[str, ArtifactInput] = {"model": self._task.sources[0], **self._task.inputs}
        self.output = ArtifactWriter(config.out, "study", inputs, config.model_dump(exclude=set(PATH_OPTIONS)))
        initial_key = compute_short_key("initial", {role: source.fingerprint for role, source in inputs.items()}, {})
        self._initial_model = _TrainedModel(self._task.sources[0].name, initial_key)
        self._trained_models: dict[tuple[str, int, int], _TrainedModel] = {}

    def run_model(self, executor: Executor, spec: ModelSpec, seed: int) -> Iterator[Result]:
        """Yield one record per test phase."""
        logger.info("study: %s, seed %d", spec.name, seed)
        records = self._train_and_evaluate(executor, spec, seed, self.trained_phase_count, self.test_sets)
        last_phase = max(self.test_sets)
        if spec.schedule.retrain and last_phase > self.trained_phase_count:
            retrained = self._train_and_evaluate(
                executor, spec, seed, last_phase, {last_phase: self.test_sets[last_phase]}
            )
            records[last_phase]["metrics"]["retrained"] = retrained[last_phase]["metrics"]["test"]
        for phase, record in records.items():
            yield {"phase": phase, "method": spec.name, "budget": None, "seed": seed, **record}

    def _train_and_evaluate(
        self, executor: Executor, spec: ModelSpec, seed: int, phase_count: int, test_sets: Mapping[int, Rows]
    ) -> dict[int, Result]:
        """Return the record of each of `test_sets`, after training on the first `phase_count` phases."""
        schedule = spec.schedule
        parent = self._trained_models[schedule.after, seed, phase_count] if schedule.after else self._initial_model
        rows = Rows.from_datasets(self._phase_rows[:phase_count])
        training = spec.training and spec.training.model_copy(update={"seed": seed})
        options = training.model_dump() if training else {"baseline": spec.name.lower(), "seed": seed}
        fingerprints = {"parent": parent.key, "rows": rows.fingerprint}
        key = compute_short_key("model", fingerprints, options | {"train_rows": schedule.train_rows})
        directory = self.output.output_directory / "models" / key
        model_path = str(directory / "model") if training and training.epochs else parent.path
        self._trained_models[spec.name, seed, phase_count] = _TrainedModel(model_path, key)

        evaluation_options = self._config.get_values(InferenceOptions) | {"trained_phases": self.trained_phase_count}
        record_files = {}
        for phase, test_rows in test_sets.items():
            evaluation_key = compute_short_key("evaluate", {"rows": test_rows.fingerprint}, evaluation_options)
            record_files[phase] = directory / f"judged-{evaluation_key}.json"
        pending_sets = {
            phase: test_rows
            for phase, test_rows in test_sets.items()
            if not (self._config.reuse and record_files[phase].is_file())
        }
        if pending_sets:
            if schedule.train_rows:
                rows = Rows.from_table(rows.name, sample_rows(rows, schedule.train_rows, seed))
            if training:
                outputs, costs = self._run_language_model(
                    executor, training, parent.path, directory, rows, pending_sets
                )
            else:
                outputs, costs = self._run_baseline(spec.name, seed, rows, pending_sets)
            for phase, values in outputs.items():
                record_files[phase].write_json_atomically({**costs, "metrics": self._compute_slice_metrics(values)})
        return {
            phase: file.read_json() | {"model": model_path if training else None}
            for phase, file in record_files.items()
        }

    def _run_language_model(
        self,
        executor: Executor,
        training: TrainingOptions,
        model_path: str,
        directory: Location,
        rows: Rows,
        test_sets: Mapping[int, Rows],
    ) -> tuple[dict[int, RowValues], Result]:
        history = self._task.history
        job = Job(
            executor=executor,
            output_directory=directory,
            reuse=self._config.reuse,
            catalogue=self._catalogue,
            history=history,
        )
        costs: Result = {"rows": 0, "training_seconds": 0.0}
        if training.epochs:
            spec = TrainingSpec(segments=[TrainingSegment("data", rows, training.epochs)], options=training)
            model_path = train_model(job, "model", model_path, spec)
            costs = {"rows": job.results["model"]["rows"], "training_seconds": job.results["model"]["step_seconds"]}
        options = InferenceOptions.parse(
            self._config.get_values(InferenceOptions) | training.get_values(RecommenderOptions)
        )
        task = PreferenceTask([job.find_model(model_path)], self._catalogue, history, options)
        row_sets = {str(phase): test_rows for phase, test_rows in test_sets.items()}
        (results,), run_statistics = run_evaluation(executor, task, row_sets, options, needs_groups=False)
        costs["seconds_per_row"] = run_statistics["model_seconds"] / run_statistics["rows"]
        return {phase: concatenate_outputs(results[str(phase)].eval_outputs) for phase in test_sets}, costs

    def _run_baseline(
        self, name: str, seed: int, rows: Rows, test_sets: Mapping[int, Rows]
    ) -> tuple[dict[int, RowValues], Result]:
        training_events = self._task.read_complete_events(rows)
        start_time = time.perf_counter()
        compute_logits = BASELINES[name.lower()](training_events, self._task.history.timeline, seed)
        costs = {"rows": len(training_events), "training_seconds": time.perf_counter() - start_time}
        outputs = {}
        start_time = time.perf_counter()
        for phase, test_rows in test_sets.items():
            events = self._task.read_complete_events(test_rows)
            outputs[phase] = {
                "logit": compute_logits(events),
                "label": events["label"],
                "user": events["user"].view(np.int64),
            }
        row_count = sum(len(values["label"]) for values in outputs.values())
        return outputs, costs | {"seconds_per_row": (time.perf_counter() - start_time) / row_count}

    def _compute_slice_metrics(self, values: RowValues) -> Result:
        is_seen = np.isin(values["user"], self._seen_users)
        masks = {"test": np.ones_like(is_seen), "seen users": is_seen, "unseen users": ~is_seen}
        return {
            name: _compute_means_and_margins(values["logit"][mask], values["label"][mask], values["user"][mask])
            for name, mask in masks.items()
            if mask.any()
        }


def _compute_means_and_margins(logits: np.ndarray, labels: np.ndarray, users: np.ndarray) -> Result:
    """A margin is half the width of the 95% bootstrap interval over users."""
    sums = GroupedMetricSums()
    sums.add(users, compute_preference_metrics(logits, labels, users))
    metrics = sums.compute_means()
    for name, group_sums in sums.metric_sums.items():
        interval = compute_paired_interval(group_sums, sums.bucket_sizes)
        if interval["low"] is not None and interval["high"] is not None:
            metrics[f"{name} margin"] = (interval["high"] - interval["low"]) / 2
    return metrics


def sample_users(rows: Rows, row_count: int | None) -> Rows:
    """Return all rows of the first users, in key order, who together have at least `row_count` rows."""
    if not row_count or row_count >= rows.count:
        return rows
    table = rows.read_table()
    keys = hash_ids(table["user_id"])
    return Rows.from_table(rows.name, table.filter(keys <= np.sort(keys)[row_count - 1]))
