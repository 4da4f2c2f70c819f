import numpy as np
import pytest

from capt_ray.config.options import ModelSelectionOptions
from capt_ray.evaluation.model_selection import select_model
from capt_ray.evaluation.statistics import GroupedMetricSums
from capt_ray.tasks.metrics import compute_ranking_metrics


def create_sums(group_indices, **metrics):
    sums = GroupedMetricSums()
    sums.add(group_indices, metrics)
    return sums


def simulate_decision(improvements, group_count=40, seed=0, **options):
    """Select among models whose loss is the stale loss, minus `improvements[name]`, plus per-group noise."""
    rng = np.random.default_rng(seed)
    group_indices = np.repeat(np.arange(group_count), rng.integers(1, 8, group_count))
    holdout_sums = {}
    for name, improvement in ({"stale": 0} | improvements).items():
        losses = 7 - improvement + rng.normal(0, 0.3, group_count)[group_indices]
        holdout_sums[name] = create_sums(group_indices, loss=losses)
    return select_model(holdout_sums, "loss", ModelSelectionOptions(**options))


@pytest.mark.parametrize(
    ("improvements", "expected_model", "expected_reason"),
    [
        ({"adapted": 1, "proxy": 0.5}, "adapted", "99% or more"),
        ({"adapted": 1, "proxy": 1}, "adapted", "better than the stale"),
        ({"adapted": 1, "proxy": 2}, "proxy", "clearly outperforms the adapted"),
        ({"adapted": -1, "proxy": 1}, "proxy", "does not meet the acceptance criteria"),
        ({"adapted": -1, "proxy": -1}, "stale", "worse than the stale"),
        ({"adapted": 2, "memory": 1}, "adapted", "better than the stale"),
        ({"adapted": 0.95, "memory": 1}, "memory", "fine-tuning does not improve on it"),
        ({"adapted": -0.05}, "stale", "No update was needed"),
    ],
)
def test_best_model_is_selected(improvements, expected_model, expected_reason):
    decision = simulate_decision(improvements, seed=1)
    assert (decision["model"], decision["updated"]) == (expected_model, expected_model != "stale")
    assert expected_reason in decision["reason"]


@pytest.mark.parametrize("group_count", [3, 10, 60])
def test_acceptance_rate_is_10_percent_for_an_equal_model_and_near_zero_for_a_worse_model(group_count):
    def compute_acceptance_rate(improvement, trial_count):
        decisions = [simulate_decision({"adapted": improvement}, group_count, seed) for seed in range(trial_count)]
        return np.mean([decision["updated"] for decision in decisions])

    assert 0.05 < compute_acceptance_rate(0, trial_count=300) < 0.15
    standard_error = 0.3 * (2 * 1.25 / group_count) ** 0.5
    assert compute_acceptance_rate(-2 * standard_error, trial_count=100) < 0.02


def test_min_confidence_sets_the_threshold():
    confidence = simulate_decision({"adapted": 0.1})["confidence"]
    assert simulate_decision({"adapted": 0.1}, min_confidence=confidence)["updated"]
    assert not simulate_decision({"adapted": 0.1}, min_confidence=confidence + 1e-6)["updated"]


@pytest.mark.parametrize(
    ("options", "expected_model"),
    [
        ({}, "stale"),
        ({"max_regression": "15%"}, "adapted"),
        ({"max_regression": 0.15, "selection_metric": "recall@10"}, "stale"),
    ],
)
def test_the_user_chooses_the_metric_and_the_tolerated_regression(options, expected_model):
    """The adapted model has a better mean log rank, and a 10% lower Recall@10."""
    ranks = {"stale": [5] * 500 + [900] * 500, "adapted": [5] * 450 + [20] * 550}
    holdout_sums = {
        name: create_sums(np.arange(1000), **compute_ranking_metrics(np.array(values)))
        for name, values in ranks.items()
    }
    assert select_model(holdout_sums, "log_rank", ModelSelectionOptions(**options))["model"] == expected_model


def test_a_small_holdout_set_qualifies_the_confidence():
    assert "confidence is approximate" in simulate_decision({"adapted": 5}, group_count=5)["reason"]


def test_one_group_is_too_small_a_holdout_set():
    assert "too small" in simulate_decision({"adapted": 5}, group_count=1)["reason"]


def test_significant_regression_in_a_guardrail_metric_rejects_a_model():
    holdout_sums = {
        "stale": create_sums(np.arange(100), **compute_ranking_metrics(np.tile([5, 5000], 50))),
        "adapted": create_sums(np.arange(100), **compute_ranking_metrics(np.tile([20, 20], 50))),
    }
    decision = select_model(holdout_sums, "log_rank", ModelSelectionOptions())
    assert decision["model"] == "stale"
    assert decision["confidence"] > 0.9
    assert "fails a guardrail metric" in decision["reason"]


def test_noisy_holdout_labels_do_not_favor_a_model_that_only_has_higher_entropy():
    rng = np.random.default_rng(0)
    row_indices = np.arange(2000)
    stale_logits = 3 * rng.normal(size=(2000, 200))
    clean_labels = (stale_logits + rng.gumbel(size=stale_logits.shape)).argmax(1)
    labels = np.where(row_indices % 2, clean_labels, rng.integers(200, size=2000))
    adapted_logits = 0.4 * stale_logits + 0.2 * rng.normal(size=stale_logits.shape)

    def evaluate_logits(logits):
        ranks = (logits >= logits[row_indices, labels, None]).sum(1)
        losses = np.log(np.exp(logits).sum(1)) - logits[row_indices, labels]
        return create_sums(row_indices, loss=losses, **compute_ranking_metrics(ranks))

    holdout_sums = {"stale": evaluate_logits(stale_logits), "adapted": evaluate_logits(adapted_logits)}
    assert holdout_sums["adapted"].compute_confidence(holdout_sums["stale"], "loss") > 0.99
    assert not select_model(holdout_sums, "log_rank", ModelSelectionOptions())["updated"]
