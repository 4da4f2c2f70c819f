"""A dry run: resolves the plan, and estimates its runtime beside that of full fine-tuning."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

import pyarrow as pa

from capt_ray.config.options import UpdateOptions
from capt_ray.data.rows import Rows
from capt_ray.selection.criteria import resolve_budget
from capt_ray.selection.ranking import sample_rows
from capt_ray.stages.phase import AdaptJob
from capt_ray.stages.plan import (
    SAMPLE_ROW_COUNT,
    AdaptPlan,
    build_training_options,
    has_auto_options,
    resolve_plan_from_sample,
)
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.artifacts import Result
from capt_ray.storage.location import Location
from capt_ray.training.segments import TrainingSegment

TIMED_STEP_COUNT = 12


def estimate_runtime(job: AdaptJob, config: UpdateOptions, scratch_directory: Location) -> Result:
    data = job.data
    recent_sample = Rows.from_table(data.recent.name, sample_rows(data.recent, SAMPLE_ROW_COUNT, config.seed))
    sample_job = replace(job, output_directory=scratch_directory, data=replace(data, recent=recent_sample))
    plan = resolve_plan_from_sample(sample_job, config)

    row_count = data.train.count
    selected_count = resolve_budget(plan.selection.budget, row_count) if plan.selection else row_count
    one_epoch = build_training_options(config).model_copy(update={"epochs": 1})
    timings = {}
    for count in dict.fromkeys([row_count, selected_count]):
        rows = _sample_timing_rows(data.train, count / row_count, one_epoch.batch_size, config.seed)
        spec = TrainingSpec(segments=[TrainingSegment("data", rows, 1)], options=one_epoch)
        train_model(sample_job, f"timing-{count}", job.stale_model, spec)
        timings[count] = sample_job.results[f"timing-{count}"]
    expected_seconds = _extrapolate(job, config, plan, sample_job.results, timings, selected_count)
    return {"dry_run": True, "rows": row_count, "plan": plan.explanation, "expected_seconds": expected_seconds}


def _sample_timing_rows(rows: Rows, fraction: float, batch_size: int, seed: int) -> Rows:
    """Sample `fraction` of a window of adjacent rows, so that prefixes are shared as in that fraction of all rows."""
    sample_size = TIMED_STEP_COUNT * batch_size
    window_size = round(sample_size / fraction)
    window = pa.concat_tables(table[:window_size] for table in islice(rows.iterate_tables(), TIMED_STEP_COUNT))[
        :window_size
    ]
    return Rows.from_table(rows.name, sample_rows(Rows.from_table(rows.name, window), sample_size, seed))


def _extrapolate(
    job: AdaptJob,
    config: UpdateOptions,
    plan: AdaptPlan,
    results: Mapping[str, Result],
    timings: Mapping[int, Result],
    selected_count: int,
) -> Result:
    """Scale each stage's measured throughput to all of its rows. Neither estimate includes evaluation."""
    proxy, sample = results["proxy"], results.get("probe") or results["scores"]
    row_count, recent_count = job.data.train.count, job.data.recent.count
    # The proxy ran first, so its overhead includes starting the workers.
    startup_seconds = max(0.0, _get_overhead_seconds(proxy) - _get_overhead_seconds(timings[row_count]))

    def estimate_training_seconds(new_row_count: int, epoch_count: int) -> float:
        timing = timings[new_row_count]
        seconds_per_token = timing["median_step_seconds"] * timing["steps"] / timing["tokens"]
        new_tokens = epoch_count * new_row_count * sample["tokens"] / sample["rows"]
        recent_tokens = plan.final_epoch_count * recent_count * proxy["tokens"] / proxy["rows"]
        return float(timing["seconds"] + seconds_per_token * (new_tokens + recent_tokens - timing["tokens"]))

    stage_seconds = {}
    scores_by_loss = bool(plan.selection and plan.scoring and not plan.scoring.influence)
    if has_auto_options(config) or scores_by_loss:
        stage_seconds["proxy"] = proxy["seconds"] + proxy["step_seconds"] * (recent_count / proxy["rows"] - 1)
    if has_auto_options(config) or (scores_by_loss and "scores" in results):
        stage_seconds["probe"] = sample["seconds"]
    if scores_by_loss and "probe" in results:
        actor_count = job.executor.allocate_actors(plan.inference, job.data.task, row_count).worker_count
        scale = row_count / sample["rows"] / actor_count
        stage_seconds["scores"] = sample["seconds"] + sample["model_seconds"] * (scale - 1)
    assert plan.training
    stage_seconds["adapted"] = estimate_training_seconds(selected_count, plan.training.epochs)
    if "proxy" not in stage_seconds:
        stage_seconds["adapted"] += startup_seconds
    full_seconds = startup_seconds + estimate_training_seconds(row_count, config.epochs)
    return {"update": sum(stage_seconds.values()), "full": full_seconds, "stages": stage_seconds}


def _get_overhead_seconds(training_result: Result) -> float:
    return float(training_result["seconds"] - training_result["step_seconds"])
