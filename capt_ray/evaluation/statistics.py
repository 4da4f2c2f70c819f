"""Paired statistics: a cluster bootstrap that compares models, and t-tests over seeds that compare a study's arms."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Self

import numpy as np

BOOTSTRAP_RESAMPLE_COUNT = 2000
# With fewer groups, percentile bootstrap intervals are far too narrow.
MIN_GROUP_COUNT = 10
# Beyond this count, groups share buckets, which bounds the cost of the bootstrap.
BUCKET_COUNT = 4096

FULL_METHOD = "full"
STALE_METHOD = "stale"
RANDOM_METHOD = "random"
# The budgets, as fractions of the rows, at which the pilot study measures inclusion.
PILOT_BUDGETS = tuple(step / 20 for step in range(21))
LOSS_PERCENTILES = (5, 25, 50, 75, 95)

Interval = dict[str, float | None]
Record = dict[str, Any]


def is_higher_better(metric: str) -> bool:
    return metric not in ("loss", "log_rank")


def get_metric_sign(metric: str) -> int:
    """Return the factor, 1 or -1, that makes higher values of `metric` better."""
    return 1 if is_higher_better(metric) else -1


class GroupedMetricSums:
    """One model's metrics on one set of rows, summed per bucket of groups. A group is a conversation or a user."""

    def __init__(self) -> None:
        self.bucket_sizes = np.zeros(BUCKET_COUNT, np.int64)
        self.metric_sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(BUCKET_COUNT))
        self._group_indices: set[int] = set()

    @classmethod
    def from_parts(cls, parts: Iterable[Self]) -> Self:
        """Return the sums over all the rows of `parts`."""
        merged = cls()
        for part in parts:
            merged.bucket_sizes += part.bucket_sizes
            merged._group_indices |= part._group_indices
            for metric, sums in part.metric_sums.items():
                merged.metric_sums[metric] += sums
        return merged

    @property
    def row_count(self) -> int:
        return int(self.bucket_sizes.sum())

    @property
    def group_count(self) -> int:
        """The number of distinct conversations or users."""
        return len(self._group_indices)

    @property
    def bucket_count(self) -> int:
        """The number of non-empty buckets, which are the units of the bootstrap."""
        return int(np.count_nonzero(self.bucket_sizes))

    def add(self, group_indices: np.ndarray, metrics: Mapping[str, np.ndarray]) -> None:
        """Accumulate rows. `group_indices` and each array in `metrics` have one element per row."""
        self._group_indices.update(group_indices.tolist())
        buckets = group_indices % BUCKET_COUNT
        self.bucket_sizes += np.bincount(buckets, minlength=BUCKET_COUNT)
        for metric, values in metrics.items():
            self.metric_sums[metric] += np.bincount(buckets, values, BUCKET_COUNT)

    def compute_means(self) -> dict[str, float]:
        """Return each metric's mean per row, and the row count as "rows"."""
        means = {metric: float(sums.sum() / self.row_count) for metric, sums in self.metric_sums.items()}
        return {"rows": self.row_count, **means}

    def compute_paired_difference(self, other: Self) -> dict[str, Interval]:
        """Return, for each metric, this model's mean minus that of `other`, with its 95% confidence interval."""
        return {
            metric: compute_paired_interval(sums - other.metric_sums[metric], self.bucket_sizes)
            for metric, sums in self.metric_sums.items()
        }

    def compute_confidence(self, other: Self, metric: str, margin: float = 0) -> float:
        """Return the confidence that this model is better than `other` on `metric`, even after losing `margin` of it.

        The bootstrap standard error is converted with Student's t distribution, which accounts for few groups.
        """
        from scipy import stats

        improvements = ((1 - margin) * self.metric_sums[metric] - other.metric_sums[metric]) * get_metric_sign(metric)
        if self.bucket_count < 2 or not improvements.any():
            return 0.5
        degrees_of_freedom = self.bucket_count - 1
        bessel_correction = np.sqrt(self.bucket_count / degrees_of_freedom)
        standard_error = _compute_bootstrap_means(improvements, self.bucket_sizes).std() * bessel_correction
        t_statistic = improvements.sum() / self.row_count / max(standard_error, 1e-12)
        return float(stats.t.cdf(t_statistic, degrees_of_freedom))


def compute_paired_interval(difference_sums: np.ndarray, group_sizes: np.ndarray) -> Interval:
    """Return the mean difference per row and its 95% confidence interval. Both arguments have one element per group.

    "low" and "high" are None if fewer than `MIN_GROUP_COUNT` groups have rows.
    """
    low = high = None
    if np.count_nonzero(group_sizes) >= MIN_GROUP_COUNT:
        low, high = np.quantile(_compute_bootstrap_means(difference_sums, group_sizes), [0.025, 0.975]).tolist()
    return {"difference": float(difference_sums.sum() / group_sizes.sum()), "low": low, "high": high}


def classify_interval(metric: str, interval: Interval) -> str:
    """Return "better" or "worse" if `interval` excludes 0, and "unclear" otherwise."""
    low, high = interval["low"], interval["high"]
    if low is None or high is None or low <= 0 <= high:
        return "unclear"
    return "better" if (low > 0) == is_higher_better(metric) else "worse"


def _compute_bootstrap_means(difference_sums: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
    """Return the mean difference per row in each resample. Groups are resampled, not rows."""
    is_nonempty = group_sizes > 0
    difference_sums = difference_sums[is_nonempty]
    group_sizes = group_sizes[is_nonempty]
    group_count = len(group_sizes)
    indices = np.random.default_rng(0).integers(
        group_count, size=(BOOTSTRAP_RESAMPLE_COUNT, group_count), dtype=np.int32
    )
    return difference_sums[indices].sum(1) / group_sizes[indices].sum(1)


def compare_arms(runs: Sequence[Record], metric: str) -> list[Record]:
    """Return one record per arm, which is a (method, budget) pair. A seed's value is its mean over the phases."""
    runs_by_arm = defaultdict(list)
    for run in runs:
        runs_by_arm[run["method"], run["budget"]].append(run)
    seed_means = {arm: _compute_seed_means(arm_runs, metric) for arm, arm_runs in runs_by_arm.items()}
    full_means = next((means for (method, _), means in seed_means.items() if method.lower() == FULL_METHOD), None)
    random_means_by_budget = {
        budget: means for (method, budget), means in seed_means.items() if method.lower() == RANDOM_METHOD
    }
    arms = []
    for (method, budget), arm_runs in runs_by_arm.items():
        means = seed_means[method, budget]
        arm = {"method": method, "budget": budget, "mean": fmean(means), "margin": _compute_margin_of_error(means)}
        if method != STALE_METHOD:
            arm["against_full"] = _run_paired_t_test(means, full_means)
            arm["against_random"] = _run_paired_t_test(means, random_means_by_budget.get(budget))
            for key in ("share", "scoring_seconds", "training_seconds", "held_bytes"):
                arm[key] = fmean(run[key] for run in arm_runs)
        arm["metrics"] = _average_metrics([run["metrics"] for run in arm_runs])
        arms.append(arm)
    return arms


def find_smallest_matching_arm(arms: Sequence[Record], full_arm: Record, metric: str) -> Record | None:
    """Return the arm with the smallest budget whose mean `metric` is at least as good as that of `full_arm`."""
    sign = get_metric_sign(metric)
    full_mean = full_arm["metrics"]["test"][metric]
    matching_arms = (arm for arm in arms if sign * arm["metrics"]["test"][metric] >= sign * full_mean)
    return min(matching_arms, key=lambda arm: arm["share"], default=None)


def compute_inclusion_curve(ranking_values: np.ndarray, is_tracked: np.ndarray) -> list[float]:
    """Return the fraction of the tracked rows that is selected at each budget in `PILOT_BUDGETS`."""
    cumulative_counts = np.r_[0, is_tracked[np.argsort(-ranking_values, kind="stable")].cumsum()]
    selected_counts = (np.array(PILOT_BUDGETS) * len(ranking_values)).round().astype(int)
    return (cumulative_counts[selected_counts] / max(1, cumulative_counts[-1])).tolist()


def compute_loss_percentiles(losses: np.ndarray) -> list[float]:
    return np.percentile(losses, LOSS_PERCENTILES).tolist()


def _compute_seed_means(runs: Sequence[Record], metric: str) -> list[float]:
    seeds = dict.fromkeys(run["seed"] for run in runs)
    return [fmean(run["metrics"]["test"][metric] for run in runs if run["seed"] == seed) for seed in seeds]


def _average_metrics(metrics_per_run: Sequence[Record]) -> Record:
    """Return the mean of each metric on each slice of the rows, over the runs that have it."""
    slices = {name: metrics for run_metrics in metrics_per_run for name, metrics in run_metrics.items()}

    def compute_mean(slice_name: str, metric: str) -> float:
        slice_metrics = (run_metrics.get(slice_name, {}) for run_metrics in metrics_per_run)
        return fmean(metrics[metric] for metrics in slice_metrics if metric in metrics)

    return {name: {metric: compute_mean(name, metric) for metric in metrics} for name, metrics in slices.items()}


def _compute_margin_of_error(values: Sequence[float]) -> float | None:
    """Return the half-width of the 95% Student's t interval for the mean, or None for a single value."""
    from scipy import stats

    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None


def _run_paired_t_test(values: Sequence[float], baseline_values: Sequence[float] | None) -> Record | None:
    """Return the mean difference, its margin of error and the p-value, or None if there is no separate baseline."""
    from scipy import stats

    if baseline_values is None or values is baseline_values:
        return None
    with warnings.catch_warnings(action="ignore"):
        p_value = float(stats.ttest_rel(values, baseline_values).pvalue)
    differences = np.subtract(values, baseline_values)
    # Identical differences, which are common with hit counts, give no variance estimate.
    has_variance = np.ptp(differences) > 1e-12
    return {
        "difference": fmean(values) - fmean(baseline_values),
        "margin": _compute_margin_of_error(differences.tolist()),
        "p": p_value if has_variance else None,
    }
