import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray


def run_select(scores, output_directory, **options):
    """Return the result of `select` and the selected rows."""
    result = capt_ray.select(scores, output_directory, **options)
    return result, pq.read_table(output_directory / "rows")


@pytest.mark.parametrize("key_column", ["id", "context"])
def test_tie_breaking_is_independent_of_row_order_and_sharding(tmp_path, key_column):
    random_generator = np.random.default_rng(0)
    losses = random_generator.choice([1.0, 2.0, 3.0], size=40_000)
    scores = pa.table(
        {key_column: [f"{index:05}" for index in range(40_000)], "loss_target": losses, "loss_proxy": np.ones(40_000)}
    )
    _, expected = run_select(scores, tmp_path / "unsharded", budget="50%")
    (tmp_path / "shards").mkdir()
    for shard_index, row_indices in enumerate(np.array_split(random_generator.permutation(40_000), 3)):
        pq.write_table(scores.take(row_indices), tmp_path / f"shards/{shard_index}.parquet")
    _, selected = run_select(tmp_path / "shards", tmp_path / "shuffled", budget=20_000)
    assert selected.sort_by(key_column) == expected.sort_by(key_column)
    assert np.sort(selected["loss_target"]).tolist() == np.sort(losses)[20_000:].tolist()


def test_duplicate_rows_are_selected_separately_and_delta_is_applied(tmp_path):
    scores = pa.table(
        {"context": ["a", "a", "a", "b"], "loss_target": [6.0, 6.0, 6.0, 0.5], "loss_proxy": [2.0, 2.0, 2.0, 0.0]}
    )
    assert run_select(scores, tmp_path, budget=2)[1]["context"].to_pylist() == ["a", "b"]
    _, rows = run_select(scores, tmp_path, budget=2, delta=1)
    assert (
        rows.select(["context", "importance", "weight"]).to_pylist()
        == [{"context": "a", "importance": 2, "weight": 2}] * 2
    )


def test_pitfall_4_rows_with_non_finite_importance_are_skipped_and_reported(tmp_path):
    target_losses, proxy_losses = np.arange(1.0, 21.0), np.ones(20)
    target_losses[3], target_losses[18], proxy_losses[7] = np.nan, np.inf, 0
    scores = pa.table({"id": list(range(20)), "loss_target": target_losses, "loss_proxy": proxy_losses})
    result, rows = run_select(scores, tmp_path, budget=3, delta=0)
    assert rows["weight"].to_pylist() == [17, 18, 20]
    assert (result["candidates"], result["set_aside"], result["max_weight"]) == (17, 3, 20)
    assert result["set_aside_reasons"][0]["first_ids"] == ["3", "7", "18"]
    assert pq.read_table(tmp_path / "set_aside")["id"].to_pylist() == [3, 7, 18]
    with pytest.raises(capt_ray.InputError, match="no valid row"):
        capt_ray.select(scores.take([3, 18]), tmp_path)


@pytest.mark.parametrize(
    ("criterion", "expected_id"), [("capt", "ratio"), ("rho", "difference"), ("maxloss", "largest")]
)
def test_each_criterion_selects_a_different_row_and_only_capt_weights_it(tmp_path, criterion, expected_id):
    ids, losses = ["ratio", "difference", "largest", "worse"], [[1, 6, 9, 1], [0.09, 2, 8, 7]]
    scores = pa.table({"id": ids, "loss_target": losses[0], "loss_proxy": losses[1]})
    capt_ray.select(scores, tmp_path, budget="25%", criterion=criterion)
    (row,) = pq.read_table(tmp_path / "rows").to_pylist()
    assert (row["id"], row["weight"]) == (expected_id, pytest.approx(10 if criterion == "capt" else 1))
