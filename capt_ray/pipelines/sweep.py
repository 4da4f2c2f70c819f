"""`sweep`: searches `adapt`'s hyperparameters, with one proxy and one scoring pass for all trials."""

import csv
import hashlib
import io
import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import yaml

from capt_ray.config.commands import SweepConfig, UpdateConfig
from capt_ray.config.options import SelectionOptions
from capt_ray.data.rows import open_rows
from capt_ray.errors import CaptRayError
from capt_ray.evaluation.holdout_metrics import read_holdout_sums
from capt_ray.evaluation.statistics import get_metric_sign
from capt_ray.experiments.search import DeduplicatingSearcher, get_hyperparameters
from capt_ray.experiments.search_space import SearchSpace, create_trial_config
from capt_ray.experiments.trials import TRIALS_DIRECTORY, Point, TrialContext
from capt_ray.experiments.tuning import (
    HoldoutAshaScheduler,
    create_dashboard_callbacks,
    get_new_log_directory,
    open_trial_executors,
    run_trials,
)
from capt_ray.runtime.resources import allocate_trials
from capt_ray.selection.criteria import get_criterion
from capt_ray.selection.ranking import compute_selection_mask
from capt_ray.stages.adapt_job import open_job
from capt_ray.stages.candidates import train_memory_candidate
from capt_ray.stages.capt import run_capt
from capt_ray.stages.evaluate import evaluate_models
from capt_ray.stages.memory import encode_new_rows
from capt_ray.stages.phase import AdaptJob, PhaseData, log_holdout_size, open_phase
from capt_ray.stages.plan import AdaptPlan, build_plan, validate_config
from capt_ray.stages.publish import publish_model
from capt_ray.stages.train import resolve_training_defaults
from capt_ray.storage.artifacts import Result, copy_artifact
from capt_ray.storage.cache_keys import compute_cache_key, compute_short_key
from capt_ray.storage.location import Location
from capt_ray.tasks.recommend.task import RecommendTask

Trial = dict[str, Any]

logger = logging.getLogger(__name__)


def run_sweep(config: SweepConfig) -> Result:
    data = open_phase(config, has_holdout=True)
    validate_config(config, data)
    space = SearchSpace(config, data)
    for name in sorted(space.dimensions.keys() & config.model_fields_set):
        logger.info("sweep: in the trials, search.%s overrides %s=%s", name, name, getattr(config, name))
    callbacks = create_dashboard_callbacks(config.trackers, Location.from_path(config.out).name, config.metric)
    with open_job(config, data, "sweep") as (job, output):
        config = _make_paths_absolute(config, data)
        allocate_trials(config, space.trial_count)  # rejects option `concurrency` before any scoring
        is_repeated = job.load_cached_result(output) is not None
        output.mark_incomplete()
        shared_plan = build_plan(config.model_copy(update={"criterion": space.scoring_criterion}), data)
        assert shared_plan.holdout
        log_holdout_size(data, shared_plan.holdout)
        run_capt(job, shared_plan.without_selection())
        memory_update = shared_plan.build_memory_update(data)
        if isinstance(data.task, RecommendTask) and memory_update and data.uses_memory and not is_repeated:
            encode_new_rows(job, data.task, memory_update)  # once on the whole cluster, not in each trial

        build_trial_plan = partial(_build_trial_plan, config, data, shared_plan)
        trials_directory, log_directory = (
            output.output_directory / TRIALS_DIRECTORY,
            get_new_log_directory(output.output_directory),
        )
        searcher = _create_searcher(config, space, _create_key_function(job, build_trial_plan), trials_directory)
        context = TrialContext(
            get_job_and_plan=lambda point: (job, build_trial_plan(point)),
            evaluates_holdout=True,
            trials_directory=trials_directory,
            scratch_directory=output.staging_directory / TRIALS_DIRECTORY,
        )
        scheduler = HoldoutAshaScheduler(config.metric) if config.scheduler == "asha" else None
        resources = allocate_trials(config, space.trial_count)
        logger.info("sweep: %d trials, %d at a time", space.trial_count, resources.concurrency)
        logger.info("to monitor them: tensorboard --logdir %s", shlex.quote(str(log_directory)))
        with open_trial_executors(job.executor, config, resources, output.output_directory) as executors:
            run_trials(context, executors, searcher, callbacks, log_directory, scheduler)

        trials = list(searcher.trials.values())
        best_trial, smallest_budget_trial = select_best_trials(trials, config)
        (output.staging_directory / "best.yaml").write_text(
            _format_yaml(create_trial_config(config, best_trial["settings"]))
        )
        (output.staging_directory / "trials.csv").write_text(_format_csv(trials, data.task.metrics))
        plan = build_trial_plan(best_trial["settings"])
        models = run_capt(job, plan.without_training())
        job.results["adapted"] = copy_artifact(
            trials_directory / best_trial["trial"] / "model", output.output_directory / "adapted"
        )
        models["adapted"] = job.results["adapted"]["out"]
        models |= train_memory_candidate(job, plan)
        # No model has read the test rows before this point.
        evaluation = evaluate_models(job, plan, models)
        return publish_model(
            job,
            plan,
            models,
            evaluation,
            output,
            config.show_text,
            metric=config.metric,
            tolerance=config.tolerance,
            best=best_trial,
            tied_trials=find_tied_trials(best_trial, trials, trials_directory, config),
            smallest_budget=smallest_budget_trial,
            trials=trials,
            concurrency=resources.concurrency,
            best_config=str(output.output_directory / "best.yaml"),
            tensorboard=str(log_directory),
        )


def select_best_trials(trials: list[Trial], config: SweepConfig) -> tuple[Trial, Trial]:
    """Return the best trial, and the trial with the fewest rows among those within `config.tolerance` of it."""
    if not (finished_trials := [trial for trial in trials if trial["status"] == "finished"]):
        raise CaptRayError(f"no trial finished: {next(trial['failure'] for trial in trials if trial['failure'])}")

    def compute_cost(trial: Trial) -> float:
        return float(trial["check"][config.metric]) * -get_metric_sign(config.metric)

    # Ranking metrics often tie, so the loss breaks ties.
    best_trial = min(finished_trials, key=lambda trial: (compute_cost(trial), trial["check"]["loss"]))
    max_cost = compute_cost(best_trial) + config.tolerance * abs(compute_cost(best_trial))
    close_trials = [trial for trial in finished_trials if compute_cost(trial) <= max_cost]
    return best_trial, min(close_trials, key=lambda trial: (trial["rows"], compute_cost(trial), trial["check"]["loss"]))


def find_tied_trials(best_trial: Trial, trials: list[Trial], directory: Location, config: SweepConfig) -> list[str]:
    """Return the ids of the other finished trials that the holdout set cannot tell from `best_trial`."""
    sums = {
        trial["trial"]: read_holdout_sums(directory / trial["trial"] / "model")
        for trial in trials
        if trial["status"] == "finished"
    }
    best_sums = sums.pop(best_trial["trial"])
    # The best trial was chosen for its metric, so each of the trials could have led by chance (Bonferroni).
    required_confidence = 1 - (1 - config.min_confidence) / (len(sums) + 1)
    return [
        name for name, other in sums.items() if best_sums.compute_confidence(other, config.metric) < required_confidence
    ]


def _make_paths_absolute(config: SweepConfig, data: PhaseData) -> SweepConfig:
    """`best.yaml` must work from any directory."""
    path_options = ("data", "items", "history", "replay", "out")
    paths = {name: str(Location.from_path(path)) for name in path_options if (path := getattr(config, name))}
    return config.model_copy(update=paths | {"model": data.task.sources[0].name})


def _build_trial_plan(config: SweepConfig, data: PhaseData, shared_plan: AdaptPlan, point: Point) -> AdaptPlan:
    return replace(
        build_plan(create_trial_config(config, get_hyperparameters(point)), data),
        proxy_training=shared_plan.proxy_training,
        scoring=shared_plan.scoring,
        holdout=shared_plan.holdout,
        replay_scoring=shared_plan.replay_scoring,
    )


def _create_searcher(
    config: SweepConfig, space: SearchSpace, compute_key: Callable[[Point], str], trials_directory: Location
) -> DeduplicatingSearcher:
    search_key = compute_cache_key(
        "search",
        {"default_trial": compute_key({"criterion": space.scoring_criterion})},
        {"dimensions": repr(space.dimensions), "searcher": space.searcher, "seed": config.seed},
    )
    return DeduplicatingSearcher(space, config, compute_key, trials_directory / f"proposals-{search_key}.json")


def _create_key_function(job: AdaptJob, build_trial_plan: Callable[[Point], AdaptPlan]) -> Callable[[Point], str]:
    """A trial's key covers its selected rows, their weights and its training options, and nothing else."""
    data = job.data
    fingerprints = {role: source.fingerprint for role, source in data.inputs.items() if role != "test"}
    candidate_rows = {
        stage_name: open_rows(job.results[stage_name]["out"], "scores") if stage_name in job.results else rows
        for stage_name, rows in (("scores", data.train), ("replay_scores", data.replay))
        if rows
    }

    @cache
    def fingerprint_selection(stage_name: str, selection: SelectionOptions | None) -> list[str]:
        if not selection:
            return []
        values, is_selected = compute_selection_mask(candidate_rows[stage_name], selection)
        digest = hashlib.sha256(is_selected.tobytes())
        if get_criterion(selection.criterion).is_weight and selection.weighting:
            digest.update(values[is_selected].tobytes())
        return [candidate_rows[stage_name].fingerprint, digest.hexdigest()]

    def compute_trial_key(point: Point) -> str:
        plan = build_trial_plan(point)
        assert plan.training
        selections = {
            "selected": fingerprint_selection("scores", plan.selection),
            "replayed": fingerprint_selection("replay_scores", plan.replay_selection),
        }
        options = resolve_training_defaults(plan.training, data.task).model_dump()
        options |= {
            "val_epochs": plan.final_epoch_count,
            "recount": plan.calibrates,
            "memory": plan.memory and dict(plan.memory),
            "holdout": plan.holdout and plan.holdout.fingerprint,
            "exclude_seen": plan.model_selection.exclude_seen,
        }
        return compute_short_key("trial", fingerprints | selections, options)

    return compute_trial_key


def _format_yaml(config: UpdateConfig) -> str:
    options = config.model_dump(exclude_unset=True, exclude={"reuse"}) | {"out": f"{config.out}-best"}
    return str(yaml.safe_dump(options, sort_keys=False, allow_unicode=True))


def _format_csv(trials: list[Trial], metrics: tuple[str, ...]) -> str:
    summary_fields = ("status", "percent_done", "rows", "seconds")
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["trial", *trials[0]["settings"], *summary_fields, *metrics])
    for trial in trials:
        for point in (trial["settings"], *trial["same_as"]):
            writer.writerow(
                [trial["trial"], *point.values(), *map(trial.get, summary_fields), *map(trial["check"].get, metrics)]
            )
    return buffer.getvalue()
