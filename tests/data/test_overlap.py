import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from capt_ray.data.rows import append_column, open_rows
from capt_ray.data.splits import compute_group_indices, remove_overlap
from capt_ray.errors import InputError
from capt_ray.evaluation.statistics import BUCKET_COUNT, GroupedMetricSums


def write_shards(table, directory, rng):
    directory.mkdir()
    for index, indices in enumerate(np.array_split(np.arange(len(table)), rng.integers(1, 5))):
        pq.write_table(table.take(indices), directory / f"{index}.parquet", row_group_size=7)
    return open_rows(str(directory), "train")


@pytest.mark.parametrize("seed", range(5))
def test_only_rows_in_an_evaluation_set_are_removed(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table = pa.table(
        {"id": range(60), "context": [f"chat {index}" for index in range(60)], "item_id": rng.choice(["x", "y"], 60)}
    )
    overlap_indices = rng.choice(60, 10, replace=False)
    rows = write_shards(table.append_column("source", [["train"] * 60]), tmp_path / "train", rng)
    pyarrow.csv.write_csv(table.take(overlap_indices[:5]), tmp_path / "val.csv")
    same_ids = table.set_column(1, "context", [["c"] * 60])
    test = open_rows(pa.concat_tables([table.take(overlap_indices[5:]), same_ids]), "test")

    remaining, removed_count = remove_overlap(rows, [open_rows(str(tmp_path / "val.csv"), "val"), test])
    assert (removed_count, remaining.count) == (10, 50)
    assert remaining.read_table()["id"].to_pylist() == sorted(set(range(60)) - set(overlap_indices))
    assert remaining.fingerprint != rows.fingerprint
    assert remove_overlap(rows, [open_rows(same_ids, "test")]) == (rows, 0)
    with pytest.raises(InputError, match="none remains"):
        remove_overlap(rows, [open_rows(table, "test")])


def test_a_renumbered_copy_of_an_event_is_removed_and_a_repeated_event_is_kept():
    train = pa.table({"id": [0, 1], "time": [10, 11], "context": ["a", "a"], "item_id": ["x", "x"]})
    test = pa.table({"id": [0], "time": [11], "context": ["a"], "item_id": ["x"]})
    assert remove_overlap(open_rows(train, "train"), [open_rows(test, "test")])[0].read_table() == train[:1]


def test_text_rows_overlap_by_their_text_in_any_format_and_never_by_metadata():
    train = pa.table({"id": ["a", "b", "c"], "prompt": ["p", "q", "r"], "response": ["x", "y", ""], "lang": ["en"] * 3})
    chats = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": text}] for text in ("y", "z")]
    test = pa.table({"id": ["z", "a", "c"], "messages": [*chats, []], "lang": ["de", "en", "en"]})
    remaining, _ = remove_overlap(open_rows(train, "train"), [open_rows(test, "test")])
    assert remaining.read_table()["id"].to_pylist() == ["a", "c"]


def test_groups_without_ids_span_files(tmp_path):
    contexts = [f"chat {chat}:" + " more" * turn for turn in range(3) for chat in range(20)]
    rows = write_shards(pa.table({"context": contexts}), tmp_path / "rows", np.random.default_rng(0))
    assert len(rows.parts) > 1
    groups = append_column(rows, "group", compute_group_indices(rows)).read_table()["group"].to_numpy().reshape(3, 20)
    assert (groups == groups[0]).all() and len(set(groups[0])) == 20


@pytest.mark.parametrize("conversation_count", [1000, BUCKET_COUNT + 1000])
def test_group_count_equals_conversation_count(conversation_count):
    rows = open_rows(pa.table({"conversation_id": np.arange(2 * conversation_count) // 2}), "rows")
    sums = GroupedMetricSums()
    sums.add(compute_group_indices(rows), {"loss": np.ones(rows.count)})
    assert (sums.group_count, sums.compute_means()["loss"]) == (conversation_count, 1)
