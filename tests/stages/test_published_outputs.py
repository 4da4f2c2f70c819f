"""The result of `adapt`, and the contents of the model directory that it publishes."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.storage.location import Location
from tests import tiny

PRIVATE_EMAIL = "person@example.com"


@pytest.fixture(scope="module")
def update(local_executor, bert, tmp_path_factory):
    """The output directory and result of an update that is rejected because it requires too high a confidence."""
    directory = tmp_path_factory.mktemp("update")
    options = {"dtype": "float32", "epochs": 1}
    capt_ray.train(
        bert,
        tiny.make_recommendation_rows(8, max_word_count=6),
        directory / "stale",
        items=tiny.make_items(20),
        **options,
    )
    rows = tiny.make_recommendation_rows(60, max_word_count=6, item_indices=range(1, 20))
    rows = rows.append_column("user_id", [["a", "b"] * 30]).append_column("email", [[PRIVATE_EMAIL] * 60])
    rows = rows.set_column(1, "context", pa.array(["", *rows["context"].to_pylist()[1:]]))
    (directory / "data").mkdir()
    for split, table in {"train": rows[:45], "val": rows[40:52], "test": rows[50:]}.items():
        pq.write_table(table, directory / f"data/{split}.parquet")
    options |= {"items": tiny.make_items(25)[1:], "recipe": "full", "min_confidence": 0.999999}
    return directory / "run", capt_ray.adapt(
        model=directory / "stale", data=directory / "data", out=directory / "run", **options
    )


def test_rows_that_are_also_in_a_later_split_are_dropped_and_counted(update):
    _, result = update
    assert result["overlap"] == {"train": 5, "val": 2}
    training = result["stages"]["adapted"]
    assert (training["rows"], training["set_aside"], result["verdict"]["rows"]) == (39, 1, 10)
    assert "Removed 5 rows from train" in result.summary


def test_a_changed_catalogue_counts_as_an_update_even_if_the_stale_model_is_selected(update):
    directory, result = update
    decision = result["verdict"]
    assert (decision["model"], decision["updated"]) == ("stale", True)
    assert decision["catalogue"] == {"added": 5, "retired": 1, "edited": 0}
    assert "unchanged" not in result.summary
    assert "Ship it for its catalogue" in (directory / "report.html").read_text()


def test_a_model_directory_records_skipped_rows_by_id_only(update):
    directory = update[0] / "adapted"
    assert pq.read_table(directory / "set_aside/data").to_pydict() == {
        "id": ["000"],
        "set_aside_reason": ["the context is empty"],
    }
    assert not [
        name
        for name in Location.from_path(directory).list_files()
        if PRIVATE_EMAIL.encode() in (directory / name).read_bytes()
    ]


def test_manifests_record_the_tau_that_training_used(update):
    directory = update[0]
    for output_directory in (directory, directory / "adapted", directory.parent / "stale"):
        assert json.loads((output_directory / "manifest.json").read_text())["settings"]["tau"] == 0
