import numpy as np
import pyarrow as pa
import pytest

from capt_ray.data.catalogue import open_catalogue
from capt_ray.evaluation.statistics import (
    PILOT_BUDGETS,
    compare_arms,
    compute_inclusion_curve,
    compute_paired_interval,
    find_smallest_matching_arm,
)
from capt_ray.experiments.pilot import PILOT_CLASS_COLUMN, inject_synthetic_outliers
from tests import tiny

RUN_COST = {"scoring_seconds": 1, "training_seconds": 1, "held_bytes": 0}


def create_runs(method, budget, seed_means):
    """Return two phases per seed, whose recall@10 averages to that seed's value in `seed_means`."""
    arm_fields = {"method": method, "budget": budget, "share": budget or 1, **RUN_COST}
    return [
        arm_fields | {"seed": seed, "metrics": {"test": {"recall@10": mean + offset, "loss": 1 - mean}}}
        for offset in (-0.05, 0.05)
        for seed, mean in enumerate(seed_means)
    ]


def test_intervals_have_nominal_coverage_when_rows_in_a_group_are_correlated():
    rng = np.random.default_rng(0)
    group_sizes = rng.integers(1, 20, 80)
    intervals = [compute_paired_interval(rng.normal(size=80) * group_sizes, group_sizes) for _ in range(300)]
    assert 0.9 < np.mean([interval["low"] <= 0 <= interval["high"] for interval in intervals]) < 0.98


def test_interval_has_no_bounds_with_too_few_groups():
    assert compute_paired_interval(np.ones(9), np.ones(9)) == {"difference": 1, "low": None, "high": None}


def test_means_intervals_and_paired_tests_are_over_seeds():
    runs = [
        *create_runs("full", None, [0.1, 0.2, 0.3]),
        *create_runs("random", 0.1, [0.1, 0.1, 0.1]),
        *create_runs("capt", 0.1, [0.05, 0.15, 0.25]),
        *create_runs("capt", 0.3, [0.11, 0.22, 0.33]),
    ]
    full_arm, _, small_arm, large_arm = compare_arms(runs, "recall@10")
    # With two degrees of freedom, the critical value of t at 95% is 4.303, and p = 1 - t / sqrt(t² + 2).
    assert (full_arm["mean"], full_arm["margin"]) == pytest.approx((0.2, 4.303 * 0.1 / 3**0.5), rel=1e-3)
    assert large_arm["against_full"] == pytest.approx(
        {"difference": 0.02, "margin": 4.302653 * 0.02 / 12**0.5, "p": 1 - (12 / 14) ** 0.5}
    )
    assert small_arm["against_full"] == {"difference": pytest.approx(-0.05), "margin": pytest.approx(0), "p": None}
    assert small_arm["against_random"]["difference"] == pytest.approx(0.05)
    assert large_arm["against_random"] is None
    for metric in ("recall@10", "loss"):
        assert find_smallest_matching_arm([large_arm, small_arm], full_arm, metric) is large_arm
        assert find_smallest_matching_arm([small_arm], full_arm, metric) is None


def test_inclusion_curve_counts_tracked_rows_in_descending_order():
    curve = compute_inclusion_curve(np.arange(100.0), np.isin(np.arange(100), [99, 85, 50, 0]))
    fraction_by_budget = dict(zip(PILOT_BUDGETS, curve, strict=True))
    assert [fraction_by_budget[budget] for budget in (0, 0.05, 0.2, 0.5, 0.95, 1)] == [0, 0.25, 0.5, 0.75, 0.75, 1]


def test_pilot_marks_rows_similar_to_earlier_rows_and_injects_outliers_with_rare_items():
    earlier_rows = tiny.make_recommendation_rows(40, 0, item_indices=range(10))
    new_rows = tiny.make_recommendation_rows(40, 1, item_indices=range(10))
    rows = pa.concat_tables([earlier_rows[:5], new_rows])
    pilot_rows = inject_synthetic_outliers(rows, earlier_rows, open_catalogue(tiny.make_items(20)), 5, 0).to_pylist()
    assert [row[PILOT_CLASS_COLUMN] for row in pilot_rows[:5]] == ["familiar"] * 5
    relabeled_rows = [
        row for row, original in zip(pilot_rows, rows.to_pylist(), strict=True) if row["item_id"] != original["item_id"]
    ]
    assert [(row[PILOT_CLASS_COLUMN], int(row["item_id"]) >= 10) for row in relabeled_rows] == [("outlier", True)] * 5
