import numpy as np
import pyarrow as pa
import pytest

from capt_ray.tasks.recommend import baselines


def test_bm25_matches_its_formula_and_ignores_case_and_punctuation():
    scorer = baselines.create_bm25_scorer(
        ["A WESTERN, please", "nothing"], pa.chunked_array([["western western", "é", "the western one"]])
    )
    idf = np.log1p(1.5 / 2.5)
    expected_scores = [idf * 2 * 2.2 / (2 + 1.2), 0, idf * 2.2 / (1 + 1.2 * (0.25 + 0.75 * 1.5))]
    np.testing.assert_allclose(scorer(slice(0, 2)), [expected_scores, [0, 0, 0]])


def test_popularity_counts_both_splits_or_the_validation_split_with_ties_broken_by_the_training_split():
    history = baselines.LabelHistory(np.array([1, 1, 1, 2, 2, 3, 3]), np.zeros(7), np.arange(7) >= 4)
    labels = list(np.array([[3], [3], [3], [1]]))
    metrics = baselines.evaluate_scorers(baselines.create_popularity_scorers(history, 20), labels, 20)
    assert metrics["most popular"]["mrr@10"] == pytest.approx((3 * 1 / 3 + 1) / 4)
    assert metrics["most popular in val"]["mrr@10"] == pytest.approx((3 * 1 + 1 / 3) / 4)


def test_recent_popularity_follows_a_trend_that_the_total_count_misses():
    items = np.array([0] * 70 + [1] * 30)
    history = baselines.LabelHistory(items, np.linspace(1, 0, 100), np.arange(100) >= 90)
    scorers = baselines.create_popularity_scorers(history, 3)
    assert (scorers["most popular"](None).argmax(), scorers["recent popularity"](None).argmax()) == (0, 1)


def test_dense_knn_votes_for_the_items_of_similar_rows():
    keys = np.array([[5, 1.0], [5, 1.0], [5, -2.0]])
    votes = baselines.create_knn_scorer(np.array([[5, 3.0], [5, -1.0]]), keys, np.array([2, 2, 0]), 3)(slice(0, 2))
    np.testing.assert_allclose(votes, [[0, 0, 2], [1, 0, 0]])


@pytest.mark.parametrize(("labels", "expected_rank"), [([1], 3), ([1, 0], 2), ([1, 0, 2], 1), ([0, 0], 51)])
def test_ranks_are_pessimistic_and_skip_seen_items(labels, expected_rank):
    ranks = baselines.compute_baseline_ranks(lambda _: np.array([9, 5, 5, 1]), [np.array(labels)], 4)
    assert ranks.tolist() == [expected_rank]
