"""The reports' figures, as SVG text. Import this module lazily: matplotlib takes half a second to load."""

import io
import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from capt_ray.evaluation.statistics import PILOT_BUDGETS, STALE_METHOD, is_higher_better
from capt_ray.reporting.study_tables import compute_phase_means, get_loss_percentiles, group_arms_by_method
from capt_ray.storage.artifacts import Result

ACCENT_COLOR = "#0b6bcb"
DROPPED_COLOR = "#c2741a"
FOREGROUND_COLOR = "#1c2430"
MARKERS = "osD^vPX"
RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "capt-ray",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a94a3",
}
DIMENSION_LABELS = {"budget": "k, selected rows", "tau": "τ", "delta": "δ"}


@mpl.rc_context(RC_PARAMS)
def plot_loss_density(loss_target: np.ndarray, loss_proxy: np.ndarray, is_selected: np.ndarray) -> str:
    """Plot a 2D histogram of the losses, so that the file size does not depend on the row count.

    A bin's color shows its fraction of selected rows, and its opacity shows its row count.
    """
    bin_count = int(np.clip(np.sqrt(len(is_selected)), 40, 120))
    low = min(loss_target.min(), loss_proxy.min())
    high = max(np.quantile(loss_target, 0.999), np.quantile(loss_proxy, 0.999), low + 1e-3)

    def compute_bin_indices(losses: np.ndarray) -> np.ndarray:
        return ((losses - low) * (bin_count / (high - low))).astype(np.int32).clip(0, bin_count - 1)

    flat_indices = compute_bin_indices(loss_target) * bin_count + compute_bin_indices(loss_proxy)
    # The last axis contains the counts of dropped and of selected rows.
    counts = np.bincount(flat_indices * 2 + is_selected, minlength=2 * bin_count**2).reshape(bin_count, bin_count, 2)
    totals = counts.sum(2, keepdims=True)
    colors = counts @ np.array([to_rgb(DROPPED_COLOR), to_rgb(ACCENT_COLOR)]) / totals.clip(1)
    opacities = np.where(totals > 0, 0.35 + 0.65 * np.log(totals.clip(1)) / np.log(totals.max() + 1), 0)

    figure = Figure((4.2, 4.2), layout="constrained")
    axes = figure.subplots()
    image = np.concatenate([colors, opacities], 2).clip(0, 1)
    axes.imshow(image, origin="lower", extent=(low, high, low, high), interpolation="none")
    axes.plot([low, high], [low, high], color=FOREGROUND_COLOR, linewidth=0.6, linestyle=":")
    axes.set(xlabel="L_p, proxy loss", ylabel="L_t, stale model loss")
    handles = [Patch(color=ACCENT_COLOR, label="selected"), Patch(color=DROPPED_COLOR, label="dropped")]
    axes.legend(handles=handles, loc="lower right")
    return _render_svg(figure)


@mpl.rc_context(RC_PARAMS)
def plot_search_dimension(dimension: str, trials: Sequence[Result], metric: str, best_trial: Result) -> str:
    """Plot each trial's holdout `metric` against `dimension`, with a line through the best trial at each value."""

    def get_x_value(trial: Result) -> Any:
        return trial["rows"] if dimension == "budget" else trial["settings"][dimension]

    x_values = [get_x_value(trial) for trial in trials]
    y_values = [trial["check"][metric] for trial in trials]
    best_x = get_x_value(best_trial)
    is_numeric = all(isinstance(x, int | float) for x in x_values)
    if not is_numeric:
        x_values = [str(x) for x in x_values]
        best_x = str(best_x)
    choose_best = max if is_higher_better(metric) else min
    best_y_by_x: dict[Any, float] = {}
    for x, y in zip(x_values, y_values, strict=True):
        best_y_by_x[x] = choose_best(y, best_y_by_x.get(x, y))

    figure = Figure((3.4, 2.7), layout="constrained")
    axes = figure.subplots()
    if is_numeric and len(best_y_by_x) <= 12:
        axes.plot(*zip(*sorted(best_y_by_x.items()), strict=True), color=ACCENT_COLOR, linewidth=1)
    axes.scatter(x_values, y_values, s=18, color=ACCENT_COLOR, alpha=0.6, linewidths=0, rasterized=len(trials) > 200)
    axes.scatter([best_x], [best_trial["check"][metric]], s=110, facecolors="none", edgecolors=FOREGROUND_COLOR)
    if is_numeric and 0 < 30 * min(x_values) < max(x_values):
        axes.set_xscale("log")
    if is_numeric and len(best_y_by_x) <= 6:
        axes.set_xticks(list(best_y_by_x), [f"{x:,}" if isinstance(x, int) else f"{x:g}" for x in best_y_by_x])
        axes.minorticks_off()
    axes.margins(0.1)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(xlabel=DIMENSION_LABELS.get(dimension, dimension), ylabel=f"holdout {metric}")
    return _render_svg(figure)


@mpl.rc_context(RC_PARAMS)
def plot_study(result: Result) -> dict[str, dict[str, str]]:
    """Return a study's figures, keyed by the name of the table that they accompany and then by file stem."""
    figures = {}
    if group_arms_by_method(result):
        figures["quality"] = {
            f"budget-{metric.replace('@', '-')}": _plot_metric_by_budget(result, metric)
            for metric in dict.fromkeys([result["metric"], "loss"])
        }
    if len(result["phases"]) > 1:
        figures["phases"] = {"phases": _plot_metric_by_phase(result)}
    _, percentiles_by_phase = get_loss_percentiles(result)
    if percentiles_by_phase:
        figures["spread"] = {"spread": _plot_loss_percentiles(percentiles_by_phase)}
    if result.get("pilot"):
        figures["pilot"] = {
            f"pilot-{row_class}": _plot_inclusion_curves(result["pilot"], row_class)
            for row_class in ("familiar", "outlier")
        }
    return figures


def _plot_metric_by_budget(result: Result, metric: str) -> str:
    axes = _create_study_axes("fraction of the new rows selected", metric)
    for (method, arms), marker in zip(group_arms_by_method(result).items(), cycle(MARKERS)):
        points = sorted((arm["share"], arm["metrics"]["test"][metric]) for arm in arms)
        axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, linewidth=1.2, label=method)
    for arm in result["comparison"]:
        if not arm["budget"]:
            linestyle = ":" if arm["method"] == STALE_METHOD else "--"
            y = arm["metrics"]["test"][metric]
            axes.axhline(y, color=FOREGROUND_COLOR, linestyle=linestyle, linewidth=1, label=arm["method"])
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    return _render_with_legend(axes)


def _plot_metric_by_phase(result: Result) -> str:
    axes = _create_study_axes("phase", result["metric"])
    for (arm_name, means), marker in zip(compute_phase_means(result).items(), cycle(MARKERS)):
        axes.plot(result["phases"], means, marker=marker, markersize=4, linewidth=1.2, label=arm_name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_with_legend(axes)


def _plot_loss_percentiles(percentiles_by_phase: dict[int, list[float]]) -> str:
    axes = _create_study_axes("phase", "L_t")
    box_keys = ("whislo", "q1", "med", "q3", "whishi")
    boxes = [
        dict(zip(box_keys, percentiles, strict=True)) | {"label": phase}
        for phase, percentiles in percentiles_by_phase.items()
    ]
    axes.bxp(boxes, showfliers=False, medianprops={"color": ACCENT_COLOR})
    return _render_with_legend(axes)


def _plot_inclusion_curves(pilot: Result, row_class: str) -> str:
    axes = _create_study_axes("budget", f"{row_class} rows selected")
    for criterion, curves in pilot.items():
        axes.plot(PILOT_BUDGETS, curves[row_class], linewidth=1.2, label=criterion)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return _render_with_legend(axes)


def _create_study_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((4.6, 3.8), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _render_with_legend(axes: Axes) -> str:
    """Render the figure of `axes`, with a legend below it if any line has a label."""
    figure = axes.figure
    assert isinstance(figure, Figure)
    _, labels = axes.get_legend_handles_labels()
    if labels:
        column_count = max(1, 42 // (4 + max(map(len, labels))))
        figure.set_figheight(3.2 + 0.22 * math.ceil(len(labels) / column_count))
        figure.legend(loc="outside lower center", ncols=column_count, frameon=False, fontsize=9)
    return _render_svg(figure)


def _render_svg(figure: Figure) -> str:
    """Return the <svg> element of `figure`, without the XML prolog or metadata."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", dpi=200, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
