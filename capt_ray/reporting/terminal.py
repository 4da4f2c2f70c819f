"""Terminal summaries of the commands' results."""

from collections.abc import Callable

from tabulate import tabulate

from capt_ray.data.columns import INFLUENCE_COLUMNS
from capt_ray.reporting.formatting import (
    STAGE_LABELS,
    build_metrics_table,
    count_new_training_rows,
    describe_better_baselines,
    describe_overlap,
    describe_sample,
    describe_test_metrics,
    describe_tied_trials,
    format_duration,
    format_row_count,
    format_row_warnings,
    format_stage_warnings,
)
from capt_ray.reporting.study_tables import build_study_tables
from capt_ray.storage.artifacts import Result


def format_summary(command: str, result: Result) -> str:
    return "\n".join(_FORMATTERS[command](result))


def _format_demo(result: Result) -> list[str]:
    rows = [
        (class_name, counts["rows"], counts["kept"], counts["kept"] / counts["rows"])
        for class_name, counts in result["planted"].items()
    ]
    return [
        "The data is synthetic: generated films and conversations with a preference shift. It is not real data.",
        "",
        tabulate(rows, ("generated as", "rows", "selected", "fraction"), floatfmt=".0%", intfmt=","),
        "The default criterion samples rows, so it selects some of each class; --criterion capt selects the top k.",
        "The classes below are inferred from the losses alone, so they differ from the generated classes.",
        "",
        *_format_adapt(result["adapt"]),
    ]


def _format_prepare(result: Result) -> list[str]:
    totals = f"{result['rows']:,} {result['task']} rows"
    if result["items"]:
        totals += f", {result['items']:,} items"
    phases = [{"phase": index, **split_sizes} for index, split_sizes in enumerate(result["phases"])]
    return [
        *result["notes"],
        totals,
        *(f"{count:,} dropped: {reason}" for reason, count in result["left_out"].items()),
        tabulate(phases, "keys", intfmt=","),
        _format_output_line(result),
    ]


def _format_train(result: Result) -> list[str]:
    weighting = "weighted" if result["weighted"] else "unweighted"
    headline = f"Trained on {result['rows']:,} {weighting} rows in {result['steps']:,} steps"
    if result["steps"]:
        headline += f"; loss in the last epoch {result['loss']:.4f}"
    return [
        f"{headline} ({_format_hardware(result, 'workers')})",
        *format_row_warnings(result),
        _format_output_line(result),
    ]


def _format_score(result: Result) -> list[str]:
    lines = [
        f"Scored {result['rows']:,} rows, computing {result['tokens_run']:,} of their {result['tokens']:,} tokens "
        f"({_format_hardware(result, 'actors')})"
    ]
    if cached_count := result.get("rows_resumed"):
        lines.append(f"Reused the cached losses of {format_row_count(cached_count)}")
    if result["shared_layers"]:
        lines.append(f"{result['shared_layers']} of {result['layers']} layers ran once for both models")
    return [*lines, *format_row_warnings(result), _format_output_line(result)]


def _format_select(result: Result) -> list[str]:
    return [
        f"Selected {result['rows']:,} of {result['candidates']:,} rows with criterion={result['criterion']!r}; "
        f"weights {result['min_weight']:.3g} to {result['max_weight']:.3g}",
        *_format_class_table(result, examples={}),
        *format_row_warnings(result),
        _format_output_line(result),
    ]


def _format_evaluate(result: Result) -> list[str]:
    metrics = [
        (name, f"{value:.4f}")
        for name, value in result.items()
        if name in ("loss", "log_rank", "auc", "uauc") or "@" in name
    ]
    return [
        tabulate([("rows", f"{result['rows']:,}"), *metrics], tablefmt="plain", disable_numparse=True),
        *format_row_warnings(result),
    ]


def _format_predict(result: Result) -> list[str]:
    if "recommendations" not in result:
        return [
            f"Computed predictions for {result['rows']:,} rows ({_format_hardware(result, 'actors')})",
            *format_row_warnings(result),
            _format_output_line(result),
        ]
    rows = [(item["item_id"], item["title"], item["probability"]) for item in result["recommendations"]]
    lines = [tabulate(rows, ("item_id", "title", "probability"), floatfmt=".4f", disable_numparse=[0, 1])]
    if "rated" in result:
        rated = result["rated"] or "none; the user id is not in the interaction history"
        lines += ["", f"Items that the user has rated: {rated}"]
    elif "reply" in result:
        lines += ["", f"Reply: {result['reply']}"]
    return lines


def _format_adapt(result: Result) -> list[str]:
    if result.get("dry_run"):
        return _format_dry_run(result)
    stages = result["stages"]
    lines = [_format_test_table(result), ""]
    if plan := result["plan"]:
        lines += [describe_sample(plan["sample"]), plan["reason"]]
    if "selected" in stages and stages["adapted"]["epochs"]:
        lines += _format_class_table(stages["selected"], result.get("examples", {}))
    stage_times = [
        f"{STAGE_LABELS[name]} reused" if stage["reused"] else f"{STAGE_LABELS[name]} {stage['seconds']:.1f} s"
        for name, stage in stages.items()
    ]
    return [
        *lines,
        _format_training_data(stages),
        f"Time: {', '.join(stage_times)}; total {result['seconds']:.1f} s, including worker startup",
        *format_stage_warnings(result),
        *_format_model_selection(result),
        *_format_report(result),
    ]


def _format_dry_run(result: Result) -> list[str]:
    plan = result["plan"]
    estimates = result["expected_seconds"]
    stage_times = [f"{STAGE_LABELS[name]} {format_duration(seconds)}" for name, seconds in estimates["stages"].items()]
    time_line = f"Estimated time: {format_duration(estimates['update'])} ({', '.join(stage_times)})."
    if plan["criterion"] in INFLUENCE_COLUMNS:
        time_line += " The estimate excludes the gradient computation."
    lines = [
        describe_sample(plan["sample"]),
        plan["reason"],
        time_line,
        f"That is {estimates['update'] / estimates['full']:.0%} of the {format_duration(estimates['full'])} "
        f"of full fine-tuning on {format_row_count(result['rows'])}.",
    ]
    if estimates["update"] > estimates["full"]:
        lines.append("With so few rows, --recipe full is faster.")
    return [*lines, "Nothing was written."]


def _format_sweep(result: Result) -> list[str]:
    trials = result["trials"]
    best_trial = result["best"]
    metric = result["metric"]

    lines = [_format_trial_table(result)]
    if duplicate_count := sum(len(trial["same_as"]) for trial in trials):
        lines.append(f"{duplicate_count} more combinations were skipped as duplicates of these trials; see trials.csv")
    lines += dict.fromkeys(f"Failed: {trial['failure']}" for trial in trials if trial["failure"])

    smallest_trial = result["smallest_budget"]
    smallest_description = "the same trial" if smallest_trial == best_trial else _describe_trial(smallest_trial, metric)
    tie_description = describe_tied_trials(result)
    holdout_row_count = result["metrics"]["check"]["adapted"]["rows"]
    training_seconds = sum(trial["seconds"] for trial in trials if not trial["reused"]) / result["concurrency"]
    time_line = f"Time: {result['seconds']:.0f} s, of which {training_seconds:.0f} s in the trials' training steps"
    if reused_count := sum(trial["reused"] for trial in trials):
        time_line += f"; reused {reused_count} of {len(trials)} trials"
    return [
        *lines,
        "",
        _format_test_table(result),
        "",
        *format_stage_warnings(result),
        *filter(None, [tie_description]),
        f"{'Top' if tie_description else 'Best'} trial on the holdout set ({holdout_row_count:,} rows): "
        f"{_describe_trial(best_trial, metric)}",
        f"Smallest budget within {result['tolerance'] * 100:g}% of it: {smallest_description}",
        time_line,
        f"Best configuration: {result['best_config']}",
        *_format_model_selection(result),
        *_format_report(result),
    ]


def _format_study(result: Result) -> list[str]:
    tables = [
        f"{table.title}\n{tabulate(table.rows, table.headers, disable_numparse=True)}\n"
        for table in build_study_tables(result)
    ]
    if "models" in result:
        totals = f"Models: {len(result['models'])}"
    else:
        totals = f"Updates: {result['updates']}"
        if result["runs_reused"]:
            totals += f", {result['runs_reused']} of them reused"
    return [*tables, f"{totals}, in {result['seconds']:.0f} s", *_format_report(result)]


def _format_report(result: Result) -> list[str]:
    return [f"Report: {result['report']}"]


def _format_export(result: Result) -> list[str]:
    if "rows" in result:
        columns = ", ".join(result["columns"])
        lines = [f"Wrote {format_row_count(result['rows'])} to {result['out']}, with the columns {columns}"]
        if dropped_count := result["left_out"]:
            lines.append(
                f"Dropped {format_row_count(dropped_count)} with no text, no response to train on, or a malformed chat"
            )
        return lines
    contents = f"Merged weights in {result['dtype']}"
    if "recommender" in result:
        contents += f", and the weights of the {result['recommender']} recommender"
    else:
        if "items" in result:
            contents += f", and {result['items']:,} item vectors of dimension {result['dimensions']}"
        if "memory_rows" in result:
            contents += f", and a retrieval memory of {format_row_count(result['memory_rows'])}"
        contents += "; see README.md for usage"
    return [contents, _format_output_line(result)]


def _format_forget(result: Result) -> list[str]:
    return [
        f"Removed {format_row_count(result['removed_rows'])} from the retrieval memory, "
        f"which now holds {result['memory_rows']:,}",
        f"Wrote {result['out']}",
    ]


def _format_output_line(result: Result) -> str:
    return f"Reused {result['out']}" if result["reused"] else f"Wrote {result['out']} in {result['seconds']:.1f} s"


def _format_hardware(result: Result, process_count_key: str) -> str:
    """Describe the hardware that ran a stage. `process_count_key` is "workers" or "actors"."""
    parts = [f"{process_count_key}: {result[process_count_key]}", result["device"], result["dtype"]]
    if result.get("quantize", "none") != "none":
        parts.append(result["quantize"])
    if result.get("compiled"):
        parts.append("compiled")
    return ", ".join(parts)


def _format_test_table(result: Result) -> str:
    return tabulate(*build_metrics_table(result), floatfmt=".4f")


def _format_class_table(select_result: Result, examples: Result) -> list[str]:
    """Return the row counts per class, with a column of `examples` if there are any."""
    if "classes" not in select_result:
        return []
    headers = [f"class (loss threshold ε = {select_result['epsilon']:.2f})", "rows", "selected"]
    if examples:
        headers.append("example (L_t, L_p)")
    rows = []
    for class_name, counts in select_result["classes"].items():
        row = [class_name, counts["rows"], counts["kept"]]
        if examples:
            row.append(_format_example(examples[class_name]) if class_name in examples else "")
        rows.append(row)
    return ["", tabulate(rows, headers, intfmt=","), ""]


def _format_example(example: Result) -> str:
    text = f"{example['context']} -> {example['answer']} ({example['loss_target']:.1f}, {example['loss_proxy']:.1f})"
    return "".join(character if character.isprintable() else " " for character in text)


def _format_training_data(stages: Result) -> str:
    """Describe the rows that the adapted model was trained on."""

    def format_ratio(count: int, total: int, unit: str) -> str:
        return f"{count:,} of {total:,} {unit} ({count / total:.0%})"

    train_result = stages["adapted"]
    if not train_result["epochs"]:
        line = "No fine-tuning on the new rows"
    elif select_result := stages.get("selected"):
        line = f"Selected {format_ratio(select_result['rows'], select_result['candidates'], 'rows')}"
        if "scores" in stages and "replayed" not in stages:
            line += f" and {format_ratio(train_result['tokens'], stages['scores']['tokens'], 'tokens')}"
    else:
        line = f"Trained on all {count_new_training_rows(stages):,} rows ({train_result['tokens']:,} tokens)"
    if "replayed" in stages:
        line += f", with {format_row_count(stages['replayed']['rows'])} replayed"
    for segment in train_result["then"]:
        line += f"; final fine-tuning on {segment['rows']:,} validation rows"
    if "memory" in train_result:
        line += f"; the retrieval memory holds {format_row_count(train_result['memory']['rows'])}"
    return line


def _format_model_selection(result: Result) -> list[str]:
    decision = result["verdict"]
    label = "stale, with a refreshed memory" if decision["model"] == "memory" else decision["model"]
    if decision["model"] == "stale":
        label += ", with the new catalogue" if decision["updated"] else ", unchanged"
    return [
        "",
        *describe_overlap(result.get("overlap", {})),
        decision["reason"],
        describe_test_metrics(result),
        *describe_better_baselines(result),
        f"Selected model ({label}): {result['model']}",
    ]


def _format_trial_table(result: Result) -> str:
    metrics = list(dict.fromkeys([result["metric"], "loss"]))
    tied_trials = result.get("tied_trials", ())
    rows = []
    for trial in result["trials"]:
        if trial == result["best"]:
            status = "top" if tied_trials else "best"
        elif trial["trial"] in tied_trials:
            status = "tied"
        elif trial["status"] == "stopped":
            status = f"stopped at {trial['percent_done']}%"
        else:
            status = trial["status"]
        metric_cells = [f"{trial['check'][metric]:.4f}" if trial["check"] else "" for metric in metrics]
        rows.append(
            [*trial["settings"].values(), f"{trial['rows']:,}", *metric_cells, f"{trial['seconds']:.1f}", status]
        )
    headers = [*result["best"]["settings"], "rows", *(f"holdout {metric}" for metric in metrics), "seconds", "status"]
    return tabulate(rows, headers, disable_numparse=True)


def _describe_trial(trial: Result, metric: str) -> str:
    hyperparameters = ", ".join(f"{name}={value}" for name, value in trial["settings"].items())
    return f"{hyperparameters} ({format_row_count(trial['rows'])}, {metric} {trial['check'][metric]:.4f})"


_FORMATTERS: dict[str, Callable[[Result], list[str]]] = {
    "demo": _format_demo,
    "prepare": _format_prepare,
    "train": _format_train,
    "score": _format_score,
    "select": _format_select,
    "evaluate": _format_evaluate,
    "predict": _format_predict,
    "adapt": _format_adapt,
    "sweep": _format_sweep,
    "study": _format_study,
    "report": _format_report,
    "export": _format_export,
    "forget": _format_forget,
}
