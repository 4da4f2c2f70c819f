"""Text and tables that the terminal summaries, the HTML reports and the model card share."""

from itertools import compress
from typing import NamedTuple, Self

from capt_ray.evaluation.model_selection import MODEL_LABELS, VECTOR_METRICS_NAME, get_challenger_name
from capt_ray.selection.diagnostics import LOW_LOSS_THRESHOLD, SHIFTED_LOSS_RATIO
from capt_ray.storage.artifacts import Result

HEADLINE_METRICS = ("loss", "recall@1", "recall@10", "recall@50", "ndcg@10", "mrr@10", "auc", "uauc")
# The keys are those of a result's `stages`.
STAGE_LABELS = {
    "proxy": "proxy",
    "probe": "score sample",
    "scores": "score",
    "selected": "select",
    "replay_scores": "score replay rows",
    "replayed": "select replay rows",
    "adapted": "train",
    "memory": "refresh memory",
    "evaluation": "evaluate",
}


class Table(NamedTuple):
    name: str
    """The id of the table's HTML section, and the key of the figures that accompany it."""
    title: str
    note: str
    headers: list[str]
    rows: list[list[str]]

    def drop_empty_columns(self) -> Self:
        has_values = [any(column) for column in zip(*self.rows, strict=True)]
        return self._replace(
            headers=list(compress(self.headers, has_values)),
            rows=[list(compress(row, has_values)) for row in self.rows],
        )


def format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def format_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 600:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def truncate_left(text: str, max_length: int) -> str:
    """Return the last `max_length` characters of `text`, after an ellipsis if any were removed."""
    return text if len(text) <= max_length else "… " + text[-max_length:]


def count_new_training_rows(stages: Result) -> int:
    """Return the number of rows that the adapted model was trained on, excluding replayed rows."""
    if not stages["adapted"]["epochs"]:
        return 0
    replayed_count = stages["replayed"]["rows"] if "replayed" in stages else 0
    return int(stages["adapted"]["rows"] - replayed_count)


def format_row_warnings(result: Result) -> list[str]:
    """Return one line for the truncated rows of a stage, and one per reason for which it skipped rows."""
    lines = []
    if truncated_count := result.get("truncated"):
        lines.append(
            f"{format_row_count(truncated_count)} truncated to max_length={result['max_length']} (oldest text dropped)"
        )
    for skipped in result["set_aside_reasons"]:
        line = f"{format_row_count(skipped['rows'])} skipped: {skipped['reason']}"
        if first_ids := skipped["first_ids"]:
            ellipsis = ", ..." if skipped["rows"] > len(first_ids) else ""
            line += f" (id {', '.join(first_ids)}{ellipsis})"
        lines.append(line)
    return lines


def format_stage_warnings(result: Result) -> list[str]:
    return [
        f"{STAGE_LABELS[name]}: {line}"
        for name, stage_result in result["stages"].items()
        for line in format_row_warnings(stage_result)
    ]


def build_metrics_table(result: Result) -> tuple[list[list[object]], list[str]]:
    """Return (rows, headers) of the test metrics, with one row per model."""
    test_metrics = result["metrics"]["test"]
    metric_names = [name for name in HEADLINE_METRICS if name in test_metrics["stale"]]
    rows = [[model, *(metrics.get(name) for name in metric_names)] for model, metrics in test_metrics.items()]
    return rows, [f"{test_metrics['stale']['rows']:,} test rows", *metric_names]


def describe_test_metrics(result: Result) -> str:
    challenger_name = get_challenger_name(result["verdict"])
    stale_metrics = result["metrics"]["test"]["stale"]
    challenger_metrics = result["metrics"]["test"][challenger_name]
    changes = " and ".join(
        f"{metric} from {stale_metrics[metric]:.3f} to {challenger_metrics[metric]:.3f}"
        for metric in ("loss", "recall@10", "auc")
        if metric in stale_metrics
    )
    return f"On the test set (not used for model selection), the {challenger_name} model changes {changes}."


def describe_better_baselines(result: Result) -> list[str]:
    """Return a sentence for each headline metric on which a baseline beats the selected model on the test set."""
    test_metrics = result["metrics"]["test"]
    selected_metrics = test_metrics[result["verdict"]["model"]]
    baseline_names = [name for name in test_metrics if name not in ("stale", *MODEL_LABELS, VECTOR_METRICS_NAME)]
    sentences = []
    for metric in ("recall@10", "ndcg@10", "auc"):
        values = {name: test_metrics[name][metric] for name in baseline_names if metric in test_metrics[name]}
        best_name = max(values, key=values.__getitem__, default=None)
        if best_name and round(values[best_name], 4) > round(selected_metrics[metric], 4):
            sentences.append(
                f"The baseline '{best_name}' beats the selected model on test {metric}: "
                f"{values[best_name]:.4f} against {selected_metrics[metric]:.4f}."
            )
    return sentences


def describe_tied_trials(result: Result) -> str | None:
    """Return None if the sweep's top trial is significantly better than every other finished trial."""
    if not (tied_count := len(result.get("tied_trials", ()))):
        return None
    others = "1 other trial" if tied_count == 1 else f"{tied_count:,} other trials"
    return f"No trial is clearly best: the holdout set cannot tell the top trial from {others}."


def describe_overlap(overlap: dict[str, int]) -> list[str]:
    """Return a sentence for each split from which rows were removed."""
    return [
        f"Removed {format_row_count(count)} from {split}: also in {'test' if split == 'val' else 'val or test'}."
        for split, count in overlap.items()
        if count
    ]


def describe_model_selection(result: Result) -> str:
    return f"{result['verdict']['reason']} {describe_test_metrics(result)}"


def describe_sample(sample: Result) -> str:
    """Describe `sample`, which has the fields of `SampleStatistics`."""
    description = (
        f"On {sample['rows']:,} scored new rows, the mean loss is {sample['loss_target']:.2f} for the stale model "
        f"(L_t) and {sample['loss_proxy']:.2f} for the proxy (L_p). "
        f"Of these rows, {sample['shifted']:.0%} are shifted (L_t at least {SHIFTED_LOSS_RATIO:g} L_p) "
        f"and {sample['known']:.0%} are low-loss (L_t below {LOW_LOSS_THRESHOLD:g})."
    )
    if sample["wrong_labels"] is not None:
        description += f" The estimated label noise is {sample['wrong_labels']:.0%}."
    return description
