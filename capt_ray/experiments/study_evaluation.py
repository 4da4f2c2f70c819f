"""Evaluates the runs of one phase of a study, many models in one pass."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from capt_ray.config.options import UpdateOptions
from capt_ray.data.rows import Rows
from capt_ray.evaluation.model_selection import select_model
from capt_ray.experiments.study_design import StudyPhase
from capt_ray.stages.candidates import read_candidate_sums
from capt_ray.stages.evaluate import merge_results, run_evaluation
from capt_ray.stages.phase import AdaptJob, PhaseData
from capt_ray.stages.plan import AdaptPlan
from capt_ray.storage.artifacts import Result
from capt_ray.tasks.protocols import SupportsSlices

# Limits on the models that are loaded together: their number, and the bytes that training wrote for them.
MAX_MODELS_PER_PASS = 20
MAX_BYTES_PER_PASS = 2**30


class RunCandidates(NamedTuple):
    models: Mapping[str, str]
    """The paths of the models among which one is selected."""
    data: PhaseData
    plan: AdaptPlan


# By the key of each run.
CandidateModels = Mapping[str, RunCandidates]


def evaluate_runs(
    job: AdaptJob, runs: CandidateModels, phase: StudyPhase, options: UpdateOptions
) -> Iterator[tuple[str, Result]]:
    """Yield each run's key with its selected model, that model's test metrics, and the adapted model's."""
    if not runs:
        return
    row_sets, set_names_by_slice = _partition_test_rows(job, phase)
    holdouts = (run.plan.holdout for run in runs.values() if not run.data.uses_memory)
    row_sets |= {holdout.fingerprint: holdout for holdout in holdouts if holdout}
    for batch in _batch_runs(job, runs):
        model_paths = _list_distinct_models(batch)
        task = job.resolve_task(job.data.test, model_paths, options)
        model_results, _ = run_evaluation(job.executor, task, row_sets, options, options.exclude_seen)
        results = dict(zip(model_paths, model_results, strict=True))
        for key, (models, data, plan) in batch.items():
            holdout_sums = None
            if plan.holdout and "stale" in models:
                set_name = plan.holdout.fingerprint
                holdout_sums = (
                    read_candidate_sums(models)
                    if data.uses_memory
                    else {name: results[path][set_name] for name, path in models.items()}
                )
            selected_name = select_model(holdout_sums, task.selection_metric, plan.model_selection)["model"]
            selected, adapted = results[models[selected_name]], results[models["adapted"]]
            metrics = {
                slice_name: merge_results(task, [selected[name] for name in set_names]).compute_means()
                for slice_name, set_names in set_names_by_slice.items()
            }
            adapted_metrics = merge_results(
                task, [adapted[name] for name in set_names_by_slice["test"]]
            ).compute_means()
            yield key, {"handed_back": selected_name, "metrics": metrics, "adapted": adapted_metrics}


def _partition_test_rows(job: AdaptJob, phase: StudyPhase) -> tuple[dict[str, Rows], dict[str, list[str]]]:
    """Group rows that are in the same slices, so that each is run once. Also return the groups of each slice."""
    data = job.data
    table = data.test.read_table()
    masks = {"test": np.ones(len(table), bool)}
    if isinstance(data.task, SupportsSlices):
        masks |= data.task.compute_slices(table, [*phase.earlier_row_sets, data.all_train])
    memberships, group_indices = np.unique(np.column_stack(list(masks.values())), axis=0, return_inverse=True)
    row_sets = {
        str(index): Rows.from_table(data.test.name, table.filter(group_indices == index))
        for index in range(len(memberships))
    }
    set_names_by_slice = {
        slice_name: list(map(str, np.flatnonzero(is_member)))
        for slice_name, is_member in zip(masks, memberships.T, strict=True)
        if is_member.any()
    }
    return row_sets, set_names_by_slice


def _batch_runs(job: AdaptJob, runs: CandidateModels) -> Iterator[CandidateModels]:
    batch: CandidateModels = {}
    for key, run in runs.items():
        model_count = len(_list_distinct_models({**batch, key: run}))
        location = job.find_model(run.models["adapted"]).location
        model_bytes = sum(location.list_files().values()) if location else 0
        if batch and (model_count > MAX_MODELS_PER_PASS or model_count * model_bytes > MAX_BYTES_PER_PASS):
            yield batch
            batch = {}
        batch = {**batch, key: run}
    yield batch


def _list_distinct_models(runs: CandidateModels) -> list[str]:
    return list(dict.fromkeys(path for run in runs.values() for path in run.models.values()))
