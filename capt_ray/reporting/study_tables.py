"""The tables of a method study, which compares update methods, and of a drift study, which compares fixed models."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from capt_ray.config.parsing import AUTO
from capt_ray.evaluation.statistics import (
    FULL_METHOD,
    LOSS_PERCENTILES,
    PILOT_BUDGETS,
    STALE_METHOD,
    find_smallest_matching_arm,
    get_metric_sign,
)
from capt_ray.reporting.formatting import Table
from capt_ray.storage.artifacts import Result

# The table of matching budgets has these columns, after the study's own metric.
MATCHING_METRICS = ("recall@10", "mrr@10", "ndcg@10")
PILOT_TABLE_BUDGETS = (0.1, 0.2, 0.5)
DRIFT_METRIC_LABELS = {"auc": "AUC", "uauc": "per-user AUC"}


def build_study_tables(result: Result) -> list[Table]:
    """Return the tables that apply to `result`, without their empty columns."""
    if "models" in result:
        builders = [_build_drift_table, _build_drift_phase_tables, _build_drift_user_table, _build_drift_cost_table]
    else:
        builders = [
            _build_quality_table,
            _build_matching_budget_table,
            _build_decision_table,
            _build_cost_table,
            _build_slice_table,
            _build_phase_table,
            _build_loss_percentile_table,
            _build_pilot_table,
        ]
    # A builder yields nothing, or a table without rows, if its table does not apply.
    return [table.drop_empty_columns() for build in builders for table in build(result) if table.rows]


def group_arms_by_method(result: Result) -> dict[str, list[Result]]:
    """Return the arms that have a budget, by method."""
    arms_by_method = defaultdict(list)
    for arm in result.get("comparison", ()):
        if arm["budget"]:
            arms_by_method[arm["method"]].append(arm)
    return arms_by_method


def compute_phase_means(result: Result) -> dict[str, list[float]]:
    """Return each arm's test metric in each phase, averaged over the seeds."""
    values_by_arm: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in result["runs"]:
        values_by_arm[_format_arm_name(run)][run["phase"]].append(run["metrics"]["test"][result["metric"]])
    return {
        arm_name: [fmean(values_by_phase[phase]) for phase in result["phases"]]
        for arm_name, values_by_phase in values_by_arm.items()
    }


def get_loss_percentiles(result: Result) -> tuple[str, dict[int, list[float]]]:
    """Return the name of the first arm that scored rows by loss, and its first seed's percentiles of L_t by phase."""
    scored_runs = [run for run in result["runs"] if "loss_target" in run]
    if not scored_runs:
        return "", {}
    arm_name = _format_arm_name(scored_runs[0])
    seed = scored_runs[0]["seed"]
    return arm_name, {
        run["phase"]: run["loss_target"]
        for run in scored_runs
        if _format_arm_name(run) == arm_name and run["seed"] == seed
    }


def _format_budget(budget: int | float | str | None) -> str:
    if budget is None:
        return ""
    if isinstance(budget, str):
        return budget
    return f"{budget:,}" if isinstance(budget, int) else f"{budget * 100:g}%"


def _format_arm_name(arm_or_run: Result) -> str:
    return f"{arm_or_run['method']} {_format_budget(arm_or_run['budget'])}".strip()


def _format_paired_test(paired_test: Result | None) -> str:
    if not paired_test:
        return ""
    text = f"{paired_test['difference']:+.4f}"
    if paired_test["p"] is not None:
        text += f" ± {paired_test['margin']:.4f} (p {paired_test['p']:.2g})"
    return text


def _format_value_counts(runs: list[Result], key: str) -> str:
    counts = Counter(run[key] for run in runs)
    return ", ".join(f"{value} ({count})" for value, count in counts.most_common() if value)


def _is_adapted_model_rejected(run: Result) -> bool:
    return run["handed_back"] in (STALE_METHOD, "proxy", "memory")


def _build_quality_table(result: Result) -> Iterator[Table]:
    metric = result["metric"]
    rejected_arm_names = {_format_arm_name(run) for run in result["runs"] if _is_adapted_model_rejected(run)}
    headers = ["", metric, "vs. full", "vs. random"]
    if metric != "loss":
        headers.append("loss")
    rows = []
    for arm in result["comparison"]:
        label = _format_arm_name(arm)
        if label in rejected_arm_names:
            label += "*"
        mean = f"{arm['mean']:.4f}"
        if arm["margin"] is not None:
            mean += f" ± {arm['margin']:.4f}"
        row = [label, mean, *(_format_paired_test(arm.get(key)) for key in ("against_full", "against_random"))]
        if metric != "loss":
            row.append(f"{arm['metrics']['test']['loss']:.3f}")
        rows.append(row)
    if len(result["seeds"]) > 1:
        note = (
            f"Means over {len(result['seeds'])} seeds, with 95% confidence intervals and paired t-tests. These measure "
            "the variance across seeds, not across test sets. There is no p-value if all differences are equal."
        )
    else:
        note = "With one seed there are no confidence intervals or significance tests."
    if rejected_arm_names:
        note += " * In at least one update, the selected model was the stale model or the proxy."
    yield Table("quality", "Quality on the test set", note, headers, rows)


def _build_matching_budget_table(result: Result) -> Iterator[Table]:
    stale_arm = result["comparison"][0]
    for full_arm in result["comparison"]:
        if full_arm["method"].lower() != FULL_METHOD:
            continue
        candidate_metrics = dict.fromkeys([result["metric"], *MATCHING_METRICS])
        metrics = [metric for metric in candidate_metrics if metric in full_arm["metrics"]["test"]]
        rows = []
        for method, arms in group_arms_by_method(result).items():
            matching_arms = (find_smallest_matching_arm(arms, full_arm, metric) for metric in metrics)
            rows.append([method, *(_format_budget(arm["budget"]) if arm else "none" for arm in matching_arms)])
        note = "Among the evaluated budgets, comparing means only."
        if (full_arm["mean"] - stale_arm["mean"]) * get_metric_sign(result["metric"]) <= 0:
            note += f" On {result['metric']}, full fine-tuning is no better than the stale model."
        yield Table("matching", "The smallest budget that matches full fine-tuning", note, ["", *metrics], rows)


def _build_decision_table(result: Result) -> Iterator[Table]:
    if not any(_is_adapted_model_rejected(run) or AUTO in (run["method"], run["budget"]) for run in result["runs"]):
        return
    metric = result["metric"]
    runs_by_arm = defaultdict(list)
    for run in result["runs"]:
        if run["method"] != STALE_METHOD:
            runs_by_arm[_format_arm_name(run)].append(run)
    rows = []
    for arm_name, runs in runs_by_arm.items():
        has_rejection = any(map(_is_adapted_model_rejected, runs))
        rows.append(
            [
                arm_name,
                _format_value_counts(runs, "criterion"),
                f"{fmean(run['share'] for run in runs):.0%}",
                _format_value_counts(runs, "handed_back"),
                f"{fmean(run['adapted'][metric] for run in runs):.4f}" if has_rejection else "",
            ]
        )
    headers = ["", "criterion", "selected rows", "selected model", f"{metric} of the adapted model"]
    note = "The numbers in parentheses count updates. The other tables show the selected model."
    yield Table("decisions", "Plans and model selection", note, headers, rows)


def _build_cost_table(result: Result) -> Iterator[Table]:
    rows = [
        [
            _format_arm_name(arm),
            f"{arm['scoring_seconds']:.1f}",
            f"{arm['training_seconds']:.1f}",
            f"{arm['held_bytes'] / 2**20:.1f}",
        ]
        for arm in result["comparison"]
        if arm["method"] != STALE_METHOD
    ]
    note = (
        "Per update. Scoring uses the whole cluster, and includes startup and any proxy training or warmup. "
        "Training counts only the steps, which run concurrently with other trials. maxloss reuses the scores of capt, "
        "although it needs neither the proxy nor L_p. "
        "Storage is the size of the proxy, the warmup checkpoints or the validation gradient."
    )
    yield Table("cost", "Time and storage", note, ["", "scoring (s)", "training (s)", "storage (MiB)"], rows)


def _build_slice_table(result: Result) -> Iterator[Table]:
    metric = result["metric"]
    stale_arm = result["comparison"][0]
    slice_sizes = {
        name: metrics["rows"] for name, metrics in stale_arm["metrics"].items() if name != "test" and metric in metrics
    }
    if not slice_sizes:
        return
    rows = [
        [_format_arm_name(arm), *(f"{arm['metrics'][name][metric]:.4f}" for name in slice_sizes)]
        for arm in result["comparison"]
    ]
    if "head" in slice_sizes or "tail" in slice_sizes:
        title = f"{metric} by item slice"
        note = (
            "Head items are the most frequent 20% of the items in the training rows up to that phase. "
            "An item is repeated if the row's context mentions it."
        )
    else:
        title = f"{metric} by user slice"
        note = "A seen user has at least one training row."
    headers = ["", *(f"{name} ({row_count:,.0f} rows)" for name, row_count in slice_sizes.items())]
    yield Table("items", title, note, headers, rows)


def _build_phase_table(result: Result) -> Iterator[Table]:
    if len(result["phases"]) < 2:
        return
    rows = [[name, *(f"{mean:.3f}" for mean in means)] for name, means in compute_phase_means(result).items()]
    note = "Each phase starts from the previous phase's model for the same method, budget and seed."
    yield Table("phases", f"{result['metric']} by phase", note, ["", *map(str, result["phases"])], rows)


def _build_loss_percentile_table(result: Result) -> Iterator[Table]:
    arm_name, percentiles_by_phase = get_loss_percentiles(result)
    rows = [
        [f"phase {phase}", *(f"{loss:.2f}" for loss in percentiles)]
        for phase, percentiles in percentiles_by_phase.items()
    ]
    note = f"Percentiles over the new rows, under the stale model of {arm_name} in each phase."
    headers = ["", *(f"{percentile}%" for percentile in LOSS_PERCENTILES)]
    yield Table("spread", "Distribution of L_t", note, headers, rows)


def _build_pilot_table(result: Result) -> Iterator[Table]:
    columns = [(row_class, budget) for row_class in ("familiar", "outlier") for budget in PILOT_TABLE_BUDGETS]
    rows = [
        [criterion, *(f"{curves[row_class][PILOT_BUDGETS.index(budget)]:.1%}" for row_class, budget in columns)]
        for criterion, curves in result["pilot"].items()
    ]
    note = "The fraction of the familiar rows, and of the injected outliers, in the top of each ranking. "
    note += "Lower is better."
    headers = ["", *(f"{row_class}, top {budget:.0%}" for row_class, budget in columns)]
    yield Table("pilot", "The pilot study", note, headers, rows)


def _get_model_runs(result: Result, model_name: str, phase: int) -> list[Result]:
    """Return a drift study's runs of one model in one phase, one per seed."""
    return [run for run in result["runs"] if run["method"] == model_name and run["phase"] == phase]


def _compute_slice_mean(runs: list[Result], slice_name: str, key: str) -> float | None:
    """Return the mean of the metric `key` on a slice, or None if any of `runs` lacks it."""
    values = [run["metrics"].get(slice_name, {}).get(key) for run in runs]
    return None if None in values else fmean(values)


def _format_slice_mean(runs: list[Result], slice_name: str, metric: str, include_margin: bool = False) -> str:
    mean = _compute_slice_mean(runs, slice_name, metric)
    if mean is None:
        return ""
    margin = _compute_slice_mean(runs, slice_name, f"{metric} margin") if include_margin else None
    return f"{mean:.4f} ± {margin:.3f}" if margin else f"{mean:.4f}"


def _compute_last_phase_row_count(result: Result, slice_name: str) -> float | None:
    runs = _get_model_runs(result, result["models"][0], result["phases"][-1])
    return _compute_slice_mean(runs, slice_name, "rows")


def _build_drift_table(result: Result) -> Iterator[Table]:
    metric = result["metric"]
    first_phase = result["phases"][0]
    last_phase = result["phases"][-1]

    def format_advantage(model_name: str, phase: int, slice_name: str) -> str:
        """Format how much better `metric` is on this phase and slice than on the last phase's test set."""
        if phase == last_phase and slice_name == "test":
            return ""
        mean = _compute_slice_mean(_get_model_runs(result, model_name, phase), slice_name, metric)
        last_mean = _compute_slice_mean(_get_model_runs(result, model_name, last_phase), "test", metric)
        if mean is None or last_mean is None:
            return ""
        return f"{get_metric_sign(metric) * (mean - last_mean):+.4f}"

    rows = []
    for model_name in result["models"]:
        runs = _get_model_runs(result, model_name, last_phase)
        rows.append(
            [
                model_name,
                *(_format_slice_mean(runs, "test", key, include_margin=True) for key in DRIFT_METRIC_LABELS),
                format_advantage(model_name, first_phase, "test"),
                format_advantage(model_name, last_phase, "retrained"),
            ]
        )
    note = (
        f"Trained on the phases before {result['trained_phases']}, with 95% confidence intervals over users. "
        f"On {metric}, PDT is how much better a model was in phase {first_phase}, "
        f"and PDM is how much better it is when retrained on all the phases before {last_phase}."
    )
    row_count = _compute_last_phase_row_count(result, "test") or 0
    title = f"Quality without updates in phase {last_phase} ({row_count:,.0f} rows)"
    yield Table("quality", title, note, ["", *DRIFT_METRIC_LABELS.values(), "PDT", "PDM"], rows)


def _build_drift_phase_tables(result: Result) -> Iterator[Table]:
    phases = result["phases"]
    if len(phases) < 2:
        return
    for metric, label in DRIFT_METRIC_LABELS.items():
        rows = [
            [name, *(_format_slice_mean(_get_model_runs(result, name, phase), "test", metric) for phase in phases)]
            for name in result["models"]
        ]
        # The figure of the study's metric accompanies the table named "phases".
        table_name = "phases" if metric == result["metric"] else metric
        note = "The weights are the same in every phase."
        yield Table(table_name, f"{label} by phase", note, ["", *map(str, phases)], rows)


def _build_drift_user_table(result: Result) -> Iterator[Table]:
    if _compute_last_phase_row_count(result, "unseen users") is None:
        return
    last_phase = result["phases"][-1]
    columns = [(slice_name, metric) for slice_name in ("seen users", "unseen users") for metric in DRIFT_METRIC_LABELS]
    rows = []
    for model_name in result["models"]:
        runs = _get_model_runs(result, model_name, last_phase)
        rows.append([model_name, *(_format_slice_mean(runs, slice_name, metric) for slice_name, metric in columns)])
    row_count = _compute_last_phase_row_count(result, "seen users") or 0
    note = f"In phase {last_phase}. Seen users, who had events in the training phases, have {row_count:,.0f} rows."
    headers = ["", *(f"{slice_name}, {DRIFT_METRIC_LABELS[metric]}" for slice_name, metric in columns)]
    yield Table("users", "Seen and unseen users", note, headers, rows)


def _build_drift_cost_table(result: Result) -> Iterator[Table]:
    format_specs = {"rows": ",.0f", "training_seconds": ".1f", "seconds_per_row": ".2g"}
    rows = []
    for model_name in result["models"]:
        runs = _get_model_runs(result, model_name, result["phases"][-1])
        cells = [format(fmean(run[key] for run in runs), spec) for key, spec in format_specs.items()]
        rows.append([model_name, *cells])
    note = (
        "Training steps and forward passes only. "
        "The time to fit BinLLM's codes, or to train the model that another starts from, is excluded."
    )
    yield Table("cost", "Time", note, ["", "training rows", "training (s)", "scoring (s/row)"], rows)
