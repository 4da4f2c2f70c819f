"""The evaluation stage: mean loss and ranking metrics of several models, and the comparison between them."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from capt_ray.config.options import InferenceOptions
from capt_ray.data.rows import Rows, append_column
from capt_ray.data.splits import compute_group_indices
from capt_ray.errors import InputError
from capt_ray.evaluation.model_selection import VECTOR_METRICS_NAME, get_challenger_name, select_model
from capt_ray.evaluation.statistics import BOOTSTRAP_RESAMPLE_COUNT, GroupedMetricSums
from capt_ray.runtime.executor import Executor, retry_on_node_loss
from capt_ray.stages.baselines import evaluate_baselines
from capt_ray.stages.candidates import read_candidate_sums
from capt_ray.stages.inference import InferenceRun
from capt_ray.stages.phase import AdaptJob
from capt_ray.stages.plan import AdaptPlan
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, Result
from capt_ray.storage.location import Location
from capt_ray.tasks.base import RowValues, Task
from capt_ray.tasks.forward import concatenate_outputs, read_eval_outputs
from capt_ray.tasks.metrics import compute_ranking_metrics
from capt_ray.tasks.protocols import SupportsItemShift
from capt_ray.tasks.tokenization import GROUP_COLUMN

ROW_SET_COLUMN = "__set"


class EvaluationResult(GroupedMetricSums):
    """The metric sums of one model on one set of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.recommendation_counts = np.zeros(1, np.int64)
        self.eval_outputs: list[RowValues] = []
        """Stored, with each row's group, only if the task's metrics compare rows with each other."""
        self._vector_sums = GroupedMetricSums()

    def compute_vector_means(self) -> dict[str, float]:
        """Return the ranking metrics of the item vectors alone, or nothing for a model without a retrieval memory."""
        return self._vector_sums.compute_means() if self._vector_sums.row_count else {}

    def add_outputs(self, task: Task, outputs: RowValues) -> None:
        model_outputs = {name: values for name, values in outputs.items() if name != GROUP_COLUMN}
        self.add(outputs[GROUP_COLUMN], task.compute_row_metrics(model_outputs))
        if "vector_rank" in outputs:
            self._vector_sums.add(outputs[GROUP_COLUMN], compute_ranking_metrics(outputs["vector_rank"]))


def evaluate_models(job: AdaptJob, plan: AdaptPlan, models: Mapping[str, str]) -> Result:
    """Evaluate `models`, select one on the holdout set, and compare it with the others on the test split."""
    return job.run_stage("evaluation", lambda directory: _write_evaluation(job, directory, plan, models))


def _write_evaluation(job: AdaptJob, directory: Location, plan: AdaptPlan, models: Mapping[str, str]) -> Result:
    data, exclude_seen = job.data, plan.model_selection.exclude_seen
    options = plan.inference
    row_sets = {"test": data.test, "check": plan.holdout} if plan.holdout else {"test": data.test}
    task = job.resolve_task(data.test, list(models.values()), options)
    sources = dict(zip(models, task.sources, strict=True))
    inputs: dict[str, ArtifactInput] = {**sources, **data.splits, **row_sets, **task.inputs}
    recorded_options = options.get_values(InferenceOptions) | plan.model_selection.model_dump()
    recorded_options |= {"max_length": task.max_length, "resamples": BOOTSTRAP_RESAMPLE_COUNT}
    output = ArtifactWriter(directory, "evaluate", inputs, recorded_options)
    if cached_result := job.load_cached_result(output):
        return cached_result

    with output.open_staging_directory():
        # With a memory, training has evaluated the candidates on the holdout set.
        shared_sets = {"test": data.test} if data.uses_memory else row_sets
        model_results, run_statistics = run_evaluation(job.executor, task, shared_sets, options, exclude_seen)
        results = {
            set_name: {name: by_set[set_name] for name, by_set in zip(models, model_results, strict=True)}
            for set_name in shared_sets
        }
        sums: dict[str, Mapping[str, GroupedMetricSums]] = {"test": results["test"]}
        if plan.holdout:
            sums["check"] = read_candidate_sums(models) if data.uses_memory else results["check"]
        decision = select_model(sums.get("check"), task.selection_metric, plan.model_selection)
        metrics = {
            set_name: {name: result.compute_means() for name, result in by_model.items()}
            for set_name, by_model in sums.items()
        }
        metrics["test"] |= evaluate_baselines(job, plan, models["adapted"])
        if vector_metrics := results["test"][decision["model"]].compute_vector_means():
            metrics["test"][VECTOR_METRICS_NAME] = vector_metrics
        candidate, stale = results["test"][get_challenger_name(decision)], results["test"]["stale"]
        differences = {
            name: candidate.compute_paired_difference(other)
            for name, other in results["test"].items()
            if other is not candidate
        }
        item_shift = {}
        if isinstance(task, SupportsItemShift):
            row_count = candidate.row_count
            item_shift = task.compute_item_shift(
                stale.recommendation_counts, candidate.recommendation_counts, row_count
            )
        comparison = {"groups": candidate.group_count, "against": differences}
        return output.commit(
            {"verdict": decision, "metrics": metrics, "comparison": comparison, "shift": item_shift, **run_statistics}
        )


@retry_on_node_loss
def run_evaluation(
    executor: Executor,
    task: Task,
    row_sets: Mapping[str, Rows],
    options: InferenceOptions,
    exclude_seen: bool = False,
    needs_groups: bool = True,
) -> tuple[list[dict[str, EvaluationResult]], Result]:
    """Return the result of each of the task's models on each row set, from one pass, and the run's statistics.

    Only the paired bootstrap `needs_groups`.
    """
    task = copy.copy(task)
    task.encoders = task.get_evaluation_encoders(exclude_seen)
    model_results = [{set_name: EvaluationResult() for set_name in row_sets} for _ in task.sources]
    if needs_groups:
        row_sets = {
            name: append_column(rows, GROUP_COLUMN, compute_group_indices(rows)) for name, rows in row_sets.items()
        }
    run = InferenceRun(
        executor, "evaluate", Rows.from_labelled_datasets(row_sets, ROW_SET_COLUMN), task, options, read_eval_outputs
    )
    for block, values in run:
        set_names = block[ROW_SET_COLUMN].to_numpy()
        for set_name in set(set_names):
            mask = set_names == set_name
            groups = block[GROUP_COLUMN].to_numpy()[mask] if needs_groups else np.zeros(mask.sum(), np.int64)
            for by_set, model_values in zip(model_results, values, strict=True):
                outputs = {name: array[mask] for name, array in model_values.items()} | {GROUP_COLUMN: groups}
                _accumulate_block(by_set[set_name], task, outputs)
    for by_set in model_results:
        for result in by_set.values():
            if result.eval_outputs:
                result.add_outputs(task, concatenate_outputs(result.eval_outputs))
    for set_name, rows in row_sets.items():
        if not model_results[0][set_name].bucket_sizes.any():
            raise InputError(f"{rows.name} has no valid row: {run.run_statistics['set_aside_reasons'][0]['reason']}")
    return model_results, run.run_statistics


def merge_results(task: Task, results: Sequence[EvaluationResult]) -> GroupedMetricSums:
    """Return the metric sums over the union of disjoint row sets."""
    if not task.has_pairwise_metrics:
        return GroupedMetricSums.from_parts(results)
    merged = EvaluationResult()
    merged.add_outputs(task, concatenate_outputs([outputs for result in results for outputs in result.eval_outputs]))
    return merged


def _accumulate_block(result: EvaluationResult, task: Task, outputs: RowValues) -> None:
    if task.has_pairwise_metrics:
        result.eval_outputs.append(outputs)
    else:
        result.add_outputs(task, outputs)
    if isinstance(task, SupportsItemShift):
        result.recommendation_counts = result.recommendation_counts + task.count_recommendations(outputs)
