import re
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.config.options import SelectionOptions
from capt_ray.data.rows import open_rows
from capt_ray.selection.diagnostics import ROW_CLASSES, ClassThresholds
from capt_ray.selection.ranking import compute_ranking_values
from capt_ray.training.segments import is_weighted
from tests import tiny
from tests.manual import read_example_file


def select_rows(rows, output_directory, **options):
    return pq.read_table(capt_ray.select(rows, output_directory, **options)["out"] + "/rows")


def create_scored_rows(row_count=200):
    loss_target, loss_proxy = np.random.default_rng(0).gamma(4, size=(2, row_count))
    rows = tiny.make_recommendation_rows(row_count)
    return rows.append_column("loss_target", [loss_target]).append_column("loss_proxy", [loss_proxy])


@pytest.mark.parametrize("columns", [["id", "context"], ["context", "item_id"]])
def test_random_criterion_needs_no_scores_and_depends_on_the_seed_but_not_the_row_order(tmp_path, columns):
    rows = tiny.make_recommendation_rows(400).select(columns)
    shuffled_rows = rows.take(np.random.default_rng(0).permutation(400))

    def select_randomly(table, seed):
        return sorted(map(str, select_rows(table, tmp_path, criterion="random", seed=seed).to_pylist()))

    assert select_randomly(rows, 1) == select_randomly(shuffled_rows, 1) != select_randomly(rows, 2)
    assert len(select_randomly(rows, 1)) == 120
    overlap_count = (Counter(select_randomly(rows, 1)) & Counter(select_randomly(rows, 2))).total()
    assert 20 < overlap_count < 55  # The expected overlap of independent samples is 36.


def make_conversation_rows():
    """100 conversations of 2 contexts, each with 3 items."""
    indices = range(600)
    columns = {
        "conversation_id": [index // 6 for index in indices],
        "context": [f"turn {index // 3}" for index in indices],
        "item_id": [f"item {index % 3}" for index in indices],
    }
    return pa.table(columns)


@pytest.mark.parametrize(
    ("criterion", "column", "size"), [("contexts", "context", 3), ("conversations", "conversation_id", 6)]
)
def test_group_criteria_select_whole_groups_by_the_seed_but_not_the_row_order(tmp_path, criterion, column, size):
    def count_selected_rows(table, seed):
        return Counter(select_rows(table, tmp_path, criterion=criterion, seed=seed)[column].to_pylist())

    rows = make_conversation_rows()
    counts = count_selected_rows(rows, 1)
    assert list(counts.values()) == [size] * (180 // size)
    assert counts == count_selected_rows(rows[::-1], 1) != count_selected_rows(rows, 2)


@pytest.mark.parametrize("seed", range(3))
def test_a_frequent_context_is_sampled_in_proportion(tmp_path, seed):
    contexts = ["anything"] * 1000 + [f"turn {index}" for index in range(1000)]
    rows = pa.table({"context": contexts, "item_id": list(range(2000))})
    selected = select_rows(rows, tmp_path, criterion="contexts", seed=seed)
    assert selected["context"].to_pylist().count("anything") == pytest.approx(300, abs=64)


@pytest.mark.parametrize("columns", [("context", "item_id"), ("prompt", "response")])
@pytest.mark.parametrize("criterion", ["contexts", "conversations", "drawn"])
def test_surplus_copies_are_selected_last(tmp_path, criterion, columns):
    texts = ["retried"] * 100 + [f"turn {index}" for index in range(50)]
    rows = pa.table(
        {"id": range(150), **dict.fromkeys(columns, texts), "loss_target": [2.0] * 150, "loss_proxy": [1.0] * 150}
    )
    selected = select_rows(rows, tmp_path, criterion=criterion, budget=60)
    assert selected[columns[0]].to_pylist().count("retried") == 10


def test_conversation_ids_may_restart_for_each_user(tmp_path):
    rows = make_conversation_rows().rename_columns({"conversation_id": "user_id"})
    selected = select_rows(rows.append_column("conversation_id", [[1] * 600]), tmp_path, criterion="conversations")
    assert list(Counter(selected["user_id"].to_pylist()).values()) == [6] * 30


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt": ["same"] * 100, "response": list(map(str, range(100))), "item_id": [1] * 100},
        {"prompt": list(map(str, range(100))), "response": ["a"] * 100, "context": [["passage"]] * 100},
        {"prompt": list(map(str, range(100))), "response": ["a"] * 100, "conversation_id": [[1]] * 100},
        {"messages": [f'[{{"role": "user", "content": "\\ud83d {index}"}}]' for index in range(100)]},
        {"user_id": range(100), "item_id": [1] * 100, "label": [1] * 100},
    ],
)
def test_distinct_rows_are_not_redundant_whatever_their_metadata(columns):
    options = SelectionOptions(criterion="conversations")
    assert compute_ranking_values(open_rows(pa.table(columns), "rows"), options).min() >= 0


def test_weighting_false_selects_the_same_rows_with_unit_weights(tmp_path):
    weighted = select_rows(create_scored_rows(), tmp_path, weighting=True)
    unweighted = select_rows(create_scored_rows(), tmp_path, weighting=False)
    assert weighted["id"] == unweighted["id"]
    assert set(unweighted["weight"].to_pylist()) == {1} != set(weighted["weight"].to_pylist())


def test_three_examples_from_the_paper_are_classified_correctly():
    thresholds = ClassThresholds.from_proxy_losses(np.linspace(0, 10, 101))
    assert thresholds == pytest.approx((3.5, 6.5))
    class_indices = thresholds.classify_rows(np.array([1, 9, 9, 5, 1, 12]), np.array([1.1, 1, 9.2, 5, 9, 9]))
    expected = ["familiar", "valuable", "outlier", "none", "none", "none"]
    assert [ROW_CLASSES[index] for index in class_indices] == expected


@pytest.mark.parametrize("scale", [0.01, 1, 50])
def test_classes_do_not_depend_on_the_scale_of_the_losses(scale):
    loss_target, loss_proxy = np.random.default_rng(0).gamma(4, size=(2, 500))
    expected = ClassThresholds.from_proxy_losses(loss_proxy).classify_rows(loss_target, loss_proxy)
    assert set(expected) == {0, 1, 2, 3}
    scaled_thresholds = ClassThresholds.from_proxy_losses(scale * loss_proxy)
    assert (scaled_thresholds.classify_rows(scale * loss_target, scale * loss_proxy) == expected).all()


def test_select_labels_and_counts_the_classes(tmp_path):
    all_counts = Counter(select_rows(create_scored_rows(), tmp_path / "all", budget="100%")["row_class"].to_pylist())
    result = capt_ray.select(create_scored_rows(), tmp_path / "subset")
    selected_counts = Counter(pq.read_table(tmp_path / "subset/rows")["row_class"].to_pylist())
    expected = {name: {"rows": all_counts[name], "kept": selected_counts[name]} for name in ROW_CLASSES}
    assert result["classes"] == expected
    assert selected_counts["valuable"] > 0 == selected_counts["outlier"]
    assert re.search(rf"outlier +{all_counts['outlier']} +0", result.summary)


def test_documented_plugin_ranks_rows_and_editing_it_invalidates_the_cache(tmp_path, monkeypatch):
    source_code = read_example_file("my_criteria.py")
    (tmp_path / "My_criteria.py").write_text(source_code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    rows = create_scored_rows()
    options = {"criterion": "My_criteria:learnable", "budget": 20}
    loss_target = rows["loss_target"].to_numpy()
    loss_proxy = rows["loss_proxy"].to_numpy()
    expected_values = np.where(loss_proxy <= np.quantile(loss_proxy, 0.8), loss_target / (loss_proxy + 0.01), 0)
    expected_ids = rows["id"].take(np.argsort(-expected_values)[:20]).to_pylist()
    assert set(select_rows(rows, "out", **options)["id"].to_pylist()) == set(expected_ids)
    assert capt_ray.select(rows, "out", **options)["reused"]
    (tmp_path / "My_criteria.py").write_text(source_code + "\n# changed\n")
    assert not capt_ray.select(rows, "out", **options)["reused"]


def rank_by_importance(importance):
    return importance


def test_plugin_receives_the_importance_for_the_requested_delta(tmp_path):
    rows = create_scored_rows()
    rows = rows.append_column("importance", [rows["loss_target"].to_numpy() / rows["loss_proxy"].to_numpy()])
    options = {"budget": 20, "delta": 50}
    plugin_rows = select_rows(rows, tmp_path / "plugin", criterion=f"{__name__}:rank_by_importance", **options)
    assert plugin_rows["id"] == select_rows(rows, tmp_path / "capt", **options)["id"]


def return_scalar(loss_target):
    return 1.0


def raise_key_error(loss_target):
    return {}["key"]


def rank_by_upvotes(upvotes):
    return upvotes


@pytest.mark.parametrize(
    ("criterion", "expected_message"),
    [
        ("less", "score --criterion less"),
        (f"{__name__}:return_scalar", "one number per row"),
        (f"{__name__}:raise_key_error", "raised KeyError"),
        (f"{__name__}:rank_by_upvotes", "no column 'upvotes'"),
        ("math:pi", "must be a function"),
    ],
)
def test_invalid_criterion_raises_input_error_with_the_cause(tmp_path, criterion, expected_message):
    with pytest.raises(capt_ray.InputError, match=expected_message):
        capt_ray.select(create_scored_rows(), tmp_path, criterion=criterion)


def test_plugin_can_rank_by_a_custom_column(tmp_path):
    rows = pa.table({"id": list("abcd"), "upvotes": [3, 9, None, 5]})
    selected = select_rows(rows, tmp_path, criterion=f"{__name__}:rank_by_upvotes", budget=2)
    assert selected["id"].to_pylist() == ["b", "d"]


def test_randomly_selected_rows_are_treated_as_weighted_in_training(tmp_path):
    capt_ray.select(tiny.make_recommendation_rows(20), tmp_path, criterion="random")
    assert is_weighted(open_rows(str(tmp_path), "data"))
