"""Model selection: keep the stale model unless another model is better on the holdout set."""

from collections.abc import Mapping
from typing import Any

from capt_ray.config.options import ModelSelectionOptions
from capt_ray.evaluation.statistics import MIN_GROUP_COUNT, GroupedMetricSums

HIGH_CONFIDENCE = 0.9
# Below this confidence the reason says that no update was needed; above it, that the result is inconclusive.
INCONCLUSIVE_CONFIDENCE = 0.6
# If the adapted model and another candidate are both accepted, the other is selected if it is better with this
# confidence. The adapted model has trained on a superset of the proxy's rows, so it is preferred to the proxy. A tie
# with the memory model means that fine-tuning added nothing, and it may have damaged weights that the memory masks.
PREFERENCE_CONFIDENCES = {"proxy": HIGH_CONFIDENCE, "memory": 0.25}
# These metrics are too noisy to show an improvement on few rows, but a probable regression rejects a model.
GUARDRAIL_METRICS = ("recall@10", "ndcg@10", "auc")
GUARDRAIL_CONFIDENCE = 0.8
# A smaller holdout set has too little statistical power for the absence of an improvement to be informative.
MIN_HOLDOUT_ROW_COUNT = 50
METRIC_LABELS = {"log_rank": "log rank of the true item"}
MODEL_LABELS = {
    "adapted": "the adapted model",
    "proxy": "the proxy",
    "memory": "the stale model with a refreshed memory",
}
# The entry of `metrics.test` for the selected model's item vectors, without the features that need its memory.
VECTOR_METRICS_NAME = "exported vectors"
UNVALIDATED_DECISION: dict[str, Any] = {
    "model": "adapted",
    "updated": True,
    "confidence": None,
    "reason": "The published recipe has no holdout set, so the adapted model is selected without validation.",
}


def select_model(
    holdout_sums: Mapping[str, GroupedMetricSums] | None, default_metric: str, options: ModelSelectionOptions
) -> dict[str, Any]:
    """Return the model selection decision, which results store as `verdict`.

    `holdout_sums` has the keys "stale", "adapted" and perhaps "proxy" or "memory". It is None without a holdout set.
    """
    if holdout_sums is None:
        return UNVALIDATED_DECISION
    stale, metric = holdout_sums["stale"], options.selection_metric or default_metric
    confidences = {
        name: holdout_sums[name].compute_confidence(stale, metric) for name in MODEL_LABELS if name in holdout_sums
    }
    accepted_names = [
        name
        for name, confidence in confidences.items()
        if confidence >= options.min_confidence
        and not has_guardrail_regression(holdout_sums[name], stale, options.max_regression)
    ]
    model_name = accepted_names[0] if accepted_names else "stale"
    for other_name in accepted_names[1:]:
        other_confidence = holdout_sums[other_name].compute_confidence(holdout_sums[model_name], metric)
        if other_confidence >= PREFERENCE_CONFIDENCES[other_name]:
            model_name = other_name
    decision = {
        "model": model_name,
        "updated": model_name != "stale",
        "confidence": confidences.get(model_name, max(confidences.values())),
        "metric": metric,
        "rows": stale.row_count,
        "groups": stale.group_count,
        "against_stale": confidences,
    }
    return decision | {"reason": _format_reason(decision, holdout_sums, options, "adapted" in accepted_names)}


def has_guardrail_regression(candidate: GroupedMetricSums, stale: GroupedMetricSums, max_regression: float) -> bool:
    return any(
        stale.compute_confidence(candidate, metric, margin=max_regression) >= GUARDRAIL_CONFIDENCE
        for metric in GUARDRAIL_METRICS
        if metric in stale.metric_sums
    )


def apply_catalogue_changes(decision: Mapping[str, Any], changes: Mapping[str, int]) -> dict[str, Any]:
    """Return `decision` with `updated` true if the catalogue changed: even the stale model must then be deployed."""
    result = {**decision, "catalogue": dict(changes)}
    if not decision["updated"] and any(changes.values()):
        counts = ", ".join(f"{count:,} {change}" for change, count in changes.items() if count)
        result |= {"updated": True, "reason": f"{decision['reason']} The catalogue changed (items: {counts})."}
    return result


def get_challenger_name(decision: Mapping[str, Any]) -> str:
    """Return the name of the model to compare with the stale model.

    If the stale model was selected, this is "adapted", so that the comparison shows the rejected update.
    """
    return "adapted" if decision["model"] == "stale" else str(decision["model"])


def _format_reason(
    decision: Mapping[str, Any],
    holdout_sums: Mapping[str, GroupedMetricSums],
    options: ModelSelectionOptions,
    is_adapted_accepted: bool,
) -> str:
    model_name, confidence, metric = decision["model"], decision["confidence"], decision["metric"]
    stale = holdout_sums["stale"]
    values = ", ".join(f"{name} {sums.compute_means()[metric]:.3f}" for name, sums in holdout_sums.items())
    prefix = (
        f"On the holdout set ({stale.row_count:,} rows from {stale.group_count:,} conversations or users; "
        f"{METRIC_LABELS.get(metric, metric)}: {values}),"
    )
    percentage = "99% or more" if confidence > 0.99 else f"{confidence:.0%}"
    is_small = stale.bucket_count < MIN_GROUP_COUNT or stale.row_count < MIN_HOLDOUT_ROW_COUNT
    if model_name != "stale":
        reason = f"{prefix} {MODEL_LABELS[model_name]} is better than the stale model (confidence {percentage})"
        if model_name != "adapted" and not is_adapted_accepted:
            reason += ", and the adapted model does not meet the acceptance criteria"
        elif model_name == "proxy":
            reason += ", and clearly outperforms the adapted model"
        elif model_name == "memory":
            reason += ", and fine-tuning does not improve on it"
        return f"{reason}. With so small a holdout set, the confidence is approximate." if is_small else f"{reason}."
    if confidence >= options.min_confidence:
        guardrail = "AUC" if "auc" in stale.metric_sums else "Recall@10 or NDCG@10"
        return (
            f"{prefix} the update is better than the stale model, but it fails a guardrail metric: "
            f"its {guardrail} is probably more than {options.max_regression * 100:g}% lower."
        )
    if confidence <= 1 - HIGH_CONFIDENCE:
        return f"{prefix} the update is worse than the stale model: the confidence that it is better is {percentage}."
    if is_small:
        conclusion = "The holdout set is too small to show an improvement."
    elif confidence < INCONCLUSIVE_CONFIDENCE:
        conclusion = "No update was needed."
    else:
        conclusion = "The improvement is inconclusive."
    return (
        f"{conclusion} {prefix} the confidence that the update is better is {percentage}; "
        f"the required confidence is {options.min_confidence:.0%}."
    )
