"""The HTML report of an adapt or sweep run, including its cost relative to full fine-tuning."""

from typing import NamedTuple

from capt_ray.evaluation.model_selection import get_challenger_name
from capt_ray.evaluation.statistics import is_higher_better
from capt_ray.reporting.formatting import (
    HEADLINE_METRICS,
    count_new_training_rows,
    describe_better_baselines,
    describe_sample,
    describe_test_metrics,
    describe_tied_trials,
    format_stage_warnings,
)
from capt_ray.reporting.selection_summary import SelectionSummary
from capt_ray.reporting.templates import render_template
from capt_ray.storage.artifacts import Result

MAX_LISTED_TRIALS = 30


class Cost(NamedTuple):
    row_count: int
    token_count: int
    stage_seconds: dict[str, float]
    """The duration of each stage except evaluation, which every update method needs."""

    @property
    def total_seconds(self) -> float:
        return sum(self.stage_seconds.values())


def compute_cost(result: Result) -> Cost:
    stages = result["stages"]
    stage_seconds = {name: stage["seconds"] for name, stage in stages.items() if name != "evaluation"}
    if _has_separate_proxy_job(stages):
        stage_seconds["proxy"] = stages["proxy"]["step_seconds"]  # so that worker startup counts only once
    row_count = count_new_training_rows(stages)
    return Cost(row_count, stages["adapted"]["tokens"] if row_count else 0, stage_seconds)


def _has_separate_proxy_job(stages: Result) -> bool:
    """Return whether an earlier job trained the proxy, so that this one started its workers in a later stage."""
    return "proxy" in stages and stages["proxy"]["reused"] and not stages["adapted"]["reused"]


def estimate_full_cost(result: Result) -> Cost:
    """Estimate the cost of full fine-tuning from a run that selected rows.

    The estimate assumes the run's startup time, final fine-tuning and training time per token.
    """
    stages = result["stages"]
    train_result = stages["adapted"]
    row_count = stages["selected"]["candidates"]
    if "scores" in stages:
        token_count = stages["scores"]["tokens"]
    else:
        token_count = round(train_result["tokens"] * row_count / train_result["rows"])
    final_token_count = sum(segment["tokens"] * segment["epochs"] for segment in train_result["then"])
    full_token_total = token_count * train_result["epochs"] + final_token_count
    run_token_total = train_result["tokens"] * train_result["epochs"] + final_token_count
    extra_seconds = train_result["step_seconds"] * (full_token_total / run_token_total - 1)
    # The workers start during the first stage, which is the proxy if there is one.
    first_result = train_result if _has_separate_proxy_job(stages) else stages.get("proxy", train_result)
    overhead_seconds = max(stage["seconds"] - stage["step_seconds"] for stage in (first_result, train_result))
    return Cost(row_count, token_count, {"adapted": overhead_seconds + train_result["step_seconds"] + extra_seconds})


def render_run_report(
    run_name: str, result: Result, selection: SelectionSummary | None, full_result: Result | None, show_text: bool
) -> str:
    """Return the report's HTML.

    `full_result` is a full fine-tuning run to compare with; without one, its cost is estimated.
    If `show_text` is false, the report contains no text from the rows or the catalogue.
    """
    from capt_ray.reporting import plots  # Imported lazily: matplotlib takes half a second to load.

    test_metrics = dict(result["metrics"]["test"])
    full_cost = None
    if full_result:
        test_metrics["full fine-tuning"] = full_result["metrics"]["test"]["adapted"]
        full_cost = compute_cost(full_result)
    elif "selected" in result["stages"] and result["stages"]["adapted"]["epochs"]:
        full_cost = estimate_full_cost(result)
    loss_plot = None
    if selection:
        loss_plot = plots.plot_loss_density(selection.loss_target, selection.loss_proxy, selection.is_selected)
    variables = {
        "run_name": run_name,
        "result": result,
        "show_text": show_text,
        "test_metrics": test_metrics,
        "metric_names": [metric for metric in HEADLINE_METRICS if metric in test_metrics["stale"]],
        "baseline_warnings": describe_better_baselines(result),
        "challenger_name": get_challenger_name(result["verdict"]),
        "test_description": describe_test_metrics(result),
        "sample_description": describe_sample(result["plan"]["sample"]) if result["plan"] else None,
        "cost": compute_cost(result),
        "full_cost": full_cost,
        "is_full_cost_measured": bool(full_result),
        "selection": selection,
        "examples_by_category": selection.examples if selection else {},
        "loss_plot": loss_plot,
        # Warnings contain row ids, and a chat template's error message may contain a row's text.
        "warnings": format_stage_warnings(result) if show_text else [],
    }
    if "trials" in result:
        metric = result["metric"]
        finished_trials = [trial for trial in result["trials"] if trial["status"] == "finished"]
        finished_trials.sort(key=lambda trial: trial["check"][metric], reverse=is_higher_better(metric))
        variables["tie_description"] = describe_tied_trials(result)
        variables["finished_trials"] = finished_trials
        variables["listed_trials"] = finished_trials[:MAX_LISTED_TRIALS]
        variables["sweep_plots"] = [
            plots.plot_search_dimension(dimension, finished_trials, metric, result["best"])
            for dimension in result["best"]["settings"]
        ]
    return render_template("report.html", variables)
