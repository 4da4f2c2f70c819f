"""Runs a study's arms through each phase: scores once for all runs that can share scores, trains, and evaluates."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from capt_ray.config.commands import StudyConfig, UpdateConfig
from capt_ray.config.options import EvaluationOptions, InferenceOptions, UpdateOptions
from capt_ray.data.columns import LOSS_COLUMNS, get_text_values
from capt_ray.data.rows import Rows, open_rows
from capt_ray.errors import CaptRayError
from capt_ray.evaluation.statistics import STALE_METHOD, compute_inclusion_curve, compute_loss_percentiles
from capt_ray.experiments.pilot import PILOT_CLASS_COLUMN, PILOT_CLASSES
from capt_ray.experiments.search import FixedListSearcher
from capt_ray.experiments.study_design import Arm, StudyDesign, StudyPhase
from capt_ray.experiments.study_evaluation import RunCandidates, evaluate_runs
from capt_ray.experiments.trials import TRIALS_DIRECTORY, TrialContext, has_trained_model
from capt_ray.experiments.tuning import (
    create_dashboard_callbacks,
    get_new_log_directory,
    open_trial_executors,
    run_trials,
)
from capt_ray.runtime.executor import Executor
from capt_ray.runtime.resources import allocate_trials
from capt_ray.selection.criteria import get_criterion, resolve_budget
from capt_ray.selection.ranking import compute_ranking_values, extract_losses, has_losses
from capt_ray.stages.candidates import has_memory_candidate, train_memory_candidate
from capt_ray.stages.capt import run_capt
from capt_ray.stages.phase import AdaptJob, PhaseData, create_adapt_job
from capt_ray.stages.plan import (
    AdaptPlan,
    build_loss_scoring,
    build_plan,
    build_proxy_options,
    build_training_options,
    resolve_plan,
)
from capt_ray.stages.score import ScoringSpec
from capt_ray.storage.artifacts import ArtifactWriter, Result, read_manifest
from capt_ray.storage.cache_keys import compute_short_key
from capt_ray.storage.location import Location

SCORING_DIRECTORY = "scoring"
RECORD_FILE = "result.json"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyRun:
    """The update of one arm in one phase."""

    arm: Arm
    phase: StudyPhase
    config: UpdateConfig
    data: PhaseData
    parent_key: str
    """Identifies the model that the run starts from, and everything that produced it."""

    @cached_property
    def default_plan(self) -> AdaptPlan:
        """The plan before a sample has resolved any `auto` option."""
        return build_plan(self.config, self.data)

    @property
    def key(self) -> str:
        selections = filter(None, [self.default_plan.selection, self.default_plan.replay_selection])
        plugin_code = [get_criterion(selection.criterion).source_fingerprint for selection in selections]
        options = (
            self.config.get_values(UpdateOptions) | dict(build_training_options(self.config)) | {"code": plugin_code}
        )
        return self._compute_key("run", self._row_sets, options)

    @property
    def stale_key(self) -> str:
        """Identifies the evaluation of the starting model on this run's rows."""
        return self._compute_key("stale", self._row_sets, self.config.get_values(InferenceOptions, EvaluationOptions))

    @property
    def proxy_key(self) -> str:
        """Equal for runs that can share a proxy."""
        options = dict(build_proxy_options(self.config)) | self.config.get_values(InferenceOptions)
        return self._compute_key("proxy", [self.data.recent], options)

    def get_scores_directory_names(self) -> dict[str, str]:
        """Return a name per scoring stage. Among runs with one proxy, equal names mean equal scores."""
        plan = self.default_plan
        names = {"probe": self._name_scores("probe", self.data.train, build_loss_scoring(self.config))}
        if plan.scoring:
            names["scores"] = self._name_scores("scores", self.data.train, plan.scoring)
        if plan.replay_scoring and self.data.replay:
            names["replay_scores"] = self._name_scores("scores", self.data.replay, plan.replay_scoring)
        return names

    def _name_scores(self, stage: str, rows: Rows, spec: ScoringSpec) -> str:
        options = (
            spec.influence.get_recorded_options(self.data.task) if spec.influence else {"negatives": spec.negatives}
        )
        return f"{spec.criterion}-{self._compute_key(stage, [rows], options)}"

    @property
    def _row_sets(self) -> list[Rows]:
        """Earlier phases are included because they may be replayed, and because they define the head items."""
        return [*self.data.splits.values(), *self.phase.earlier_row_sets]

    def _compute_key(self, stage: str, row_sets: list[Rows], options: Mapping[str, Any]) -> str:
        fingerprints = {role: source.fingerprint for role, source in self.data.task.inputs.items()}
        row_fingerprints = [rows.fingerprint for rows in row_sets]
        return compute_short_key(stage, {**fingerprints, "parent": self.parent_key, "rows": row_fingerprints}, options)


class MethodStudy:
    """Each finished run leaves a record in its trial's directory, from which an interrupted study resumes."""

    def __init__(self, config: StudyConfig, design: StudyDesign, output: ArtifactWriter, executor: Executor):
        self._config = config
        self._design = design
        self._output = output
        self._executor = executor
        self._trials_directory = output.output_directory / TRIALS_DIRECTORY
        self._log_directory = get_new_log_directory(output.output_directory)
        self._initial_key = design.first_data.task.sources[0].fingerprint
        self._latest_models = dict.fromkeys(design.arms, (design.initial_model, self._initial_key))
        self._shared_results: dict[str, Result] = {}
        self._encoded_memory_rows: dict[tuple[object, ...], pa.Table] = {}
        self.reused_run_count = 0

    def run_phase(self, phase: StudyPhase) -> Iterator[Result]:
        """Yield the record of the stale model, and then of each arm."""
        self._encoded_memory_rows.clear()
        runs = {arm: self._create_run(arm, phase) for arm in self._design.arms}
        keys = {arm: run.key for arm, run in runs.items()}
        pending_runs = {key: runs[arm] for arm, key in keys.items() if not self._is_finished(key, needs_model=True)}
        self.reused_run_count += sum(key not in pending_runs for key in keys.values())
        logger.info("study: phase %d, %d updates to run", phase.number, len(pending_runs))
        scored_jobs = {key: self._score_run(run) for key, run in pending_runs.items()}
        for key, run in pending_runs.items():
            job, plan = scored_jobs[key]
            # The default plan determines the candidates, since a finished run has no resolved plan.
            candidate_plan = replace(run.default_plan, holdout=plan.holdout)
            train_memory_candidate(job.fork(memory=self._get_memory_directory(run)), candidate_plan)
        if pending_runs:
            self._train_runs(pending_runs, scored_jobs, phase)

        first_run = replace(runs[self._design.arms[0]], parent_key=self._initial_key)
        stale_key = first_run.stale_key
        records = {key: self._build_record(key, job, plan) for key, (job, plan) in scored_jobs.items()}
        candidates = {
            key: RunCandidates(
                self._get_candidate_models(run, has_proxy="proxy" in scored_jobs[key][0].results),
                run.data,
                scored_jobs[key][1],
            )
            for key, run in pending_runs.items()
        }
        if not self._is_finished(stale_key, needs_model=False):
            records[stale_key] = {}
            models = {"adapted": self._design.initial_model}
            candidates[stale_key] = RunCandidates(models, first_run.data, first_run.default_plan)
        for key, evaluation in evaluate_runs(self._create_job(first_run), candidates, phase, self._config):
            (self._trials_directory / key / RECORD_FILE).write_json_atomically(records[key] | evaluation)

        stale_fields = {"method": STALE_METHOD, "budget": None, "seed": None, "handed_back": None}
        yield {
            "phase": phase.number,
            **self._read_record(stale_key),
            **stale_fields,
            "model": self._design.initial_model,
        }
        for arm, key in keys.items():
            record = self._read_record(key)
            model = self._get_candidate_models(runs[arm], has_proxy=True)[record["handed_back"]]
            self._latest_models[arm] = model, key
            yield {"phase": phase.number, **arm._asdict(), **record, "model": model}

    def run_pilot(self, table: pa.Table) -> dict[str, dict[str, list[float]]]:
        """Return, for each criterion and pilot class, the fraction of that class selected at each budget."""
        curves = {}
        rows = Rows.from_table("the pilot's rows", table)
        for arm in self._design.arms:
            run = self._create_run(arm, self._design.phases[0])
            if arm.budget and run.config.criterion not in curves:
                job, plan = self._score_run(replace(run, data=replace(run.data, train=rows, replay=None)))
                assert plan.selection
                scores = open_rows(job.results["scores"]["out"], "scores") if "scores" in job.results else rows
                values = compute_ranking_values(scores, plan.selection)
                classes = np.array(get_text_values(scores.read_table([PILOT_CLASS_COLUMN]), PILOT_CLASS_COLUMN))
                curves[run.config.criterion] = {
                    name: compute_inclusion_curve(values, classes == name) for name in PILOT_CLASSES
                }
        return curves

    def _create_run(self, arm: Arm, phase: StudyPhase) -> StudyRun:
        model, parent_key = self._latest_models[arm]
        config = self._design.create_run_config(arm, phase, model)
        return StudyRun(arm, phase, config, self._design.get_phase_data(config, phase), parent_key)

    def _create_job(self, run: StudyRun) -> AdaptJob:
        return create_adapt_job(
            self._executor, run.data, run.config.model, self._get_scoring_directory(run), self._config.reuse
        )

    def _score_run(self, run: StudyRun) -> tuple[AdaptJob, AdaptPlan]:
        """Resolve the plan, and run the stages before selection, unless an earlier run has run them."""
        scoring_directory = self._get_scoring_directory(run)
        directories = {stage: scoring_directory / name for stage, name in run.get_scores_directory_names().items()}
        job = replace(
            self._create_job(run),
            results_by_directory=self._shared_results,
            encoded_memory_rows=self._encoded_memory_rows,
        ).fork(**directories)
        if run.default_plan.scoring or run.default_plan.replay_scoring:
            self._executor.start_workers(run.config)  # or the first method's scoring time would include the startup
        plan = resolve_plan(job, run.config)
        run_capt(job, plan.without_selection())
        return job, plan

    def _train_runs(
        self, runs: Mapping[str, StudyRun], scored_jobs: Mapping[str, tuple[AdaptJob, AdaptPlan]], phase: StudyPhase
    ) -> None:
        searcher = FixedListSearcher(
            [{"phase": phase.number, **run.arm._asdict(), "trial": key} for key, run in runs.items()]
        )
        context = TrialContext(
            get_job_and_plan=lambda point: scored_jobs[point["trial"]],
            evaluates_holdout=False,
            trials_directory=self._trials_directory,
            scratch_directory=self._output.staging_directory / TRIALS_DIRECTORY,
        )
        callbacks = create_dashboard_callbacks(
            self._config.trackers, self._output.output_directory.name, self._design.metric
        )
        resources = allocate_trials(self._config, len(runs))
        with open_trial_executors(self._executor, self._config, resources, self._output.output_directory) as executors:
            run_trials(context, executors, searcher, callbacks, self._log_directory / f"phase-{phase.number}")
        if searcher.failures:
            name, failure = next(iter(searcher.failures.items()))
            raise CaptRayError(f"{name} failed: {failure}")

    def _build_record(self, key: str, job: AdaptJob, plan: AdaptPlan) -> Result:
        manifest = read_manifest(self._trials_directory / key / "model")
        assert manifest
        results, row_count = job.results, job.data.train.count
        proxy_files = Location.from_path(results["proxy"]["out"]).list_files() if "proxy" in results else {}
        proxy_bytes = sum(size for name, size in proxy_files.items() if name.endswith(".safetensors"))
        trained_count = resolve_budget(plan.selection.budget, row_count) if plan.selection else row_count
        record = {
            "criterion": plan.selection.criterion if plan.selection else None,
            "rows": manifest["result"]["rows"] if manifest["result"]["steps"] else 0,
            "share": trained_count / row_count if manifest["result"]["steps"] else 0.0,
            "scoring_seconds": sum(result["seconds"] for result in results.values()),
            "training_seconds": manifest["result"]["step_seconds"],
            "held_bytes": proxy_bytes + sum(result.get("held_bytes", 0) for result in results.values()),
        }
        scoring_result = results.get("scores") or results.get("probe")
        if scoring_result and has_losses(scores := open_rows(scoring_result["out"], "scores")):
            record["loss_target"] = compute_loss_percentiles(extract_losses(scores, scores.read_table(LOSS_COLUMNS))[0])
        return record

    def _get_candidate_models(self, run: StudyRun, has_proxy: bool) -> dict[str, str]:
        models = {"adapted": str(self._trials_directory / run.key / "model")}
        if run.data.holdout:
            models["stale"] = run.config.model
            if has_memory_candidate(run.data, run.default_plan):
                models["memory"] = str(self._get_memory_directory(run))
            elif has_proxy and not run.data.uses_memory:
                models["proxy"] = str(self._get_scoring_directory(run) / "proxy")
        return models

    def _get_scoring_directory(self, run: StudyRun) -> Location:
        return self._output.output_directory / SCORING_DIRECTORY / run.proxy_key

    def _get_memory_directory(self, run: StudyRun) -> Location:
        return self._trials_directory / run.key / "memory"

    def _is_finished(self, key: str, needs_model: bool) -> bool:
        directory = self._trials_directory / key
        if needs_model and not has_trained_model(directory):
            return False
        return self._config.reuse and (directory / RECORD_FILE).is_file()

    def _read_record(self, key: str) -> Result:
        return dict((self._trials_directory / key / RECORD_FILE).read_json())
