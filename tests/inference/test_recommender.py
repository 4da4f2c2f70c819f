import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import capt_ray
from capt_ray.data.rows import open_rows
from tests import tiny


def test_seen_and_excluded_items_are_dropped_and_probabilities_are_renormalized(bert):
    recommender = capt_ray.Recommender(bert, tiny.make_items(5), dtype="float32")
    chat = [{"role": "user", "content": "I saw Red red 0, and green red 1"}]
    probability_by_id = {item["item_id"]: item["probability"] for item in recommender.recommend(chat)}
    remaining_items = recommender.recommend(chat, exclude={"0004", "unknown"}, exclude_seen=True)
    expected_ids = [item_id for item_id in probability_by_id if item_id in ("0002", "0003")]
    assert [item["item_id"] for item in remaining_items] == expected_ids
    total = probability_by_id["0002"] + probability_by_id["0003"]
    expected_probabilities = [probability_by_id[item_id] / total for item_id in expected_ids]
    assert [item["probability"] for item in remaining_items] == pytest.approx(expected_probabilities)
    assert recommender.recommend(chat, exclude=["0002", "0003", "0004"], exclude_seen=True) == []
    assert len(recommender.recommend(chat)) == 5
    with pytest.raises(capt_ray.InputError, match="top=0"):
        recommender.recommend(chat, top=0)


@pytest.mark.parametrize("seen", [[["0001", "9"], None], ["0001; 9", ""], ["['0001']", None]])
def test_seen_column_is_per_row_for_rows_with_the_same_context(bert, seen):
    rows = pa.table({"context": ["blue red 2"] * 2, "Seen": seen})
    task, _ = tiny.create_task([bert], rows, tiny.make_items(5))
    encoder = task.encoders[0]
    encoder.label_mode = "seen"
    assert [example.labels.tolist() for example in encoder(rows)] == [[1, 2], [2]]


def test_new_item_with_the_vector_of_a_stored_item_is_initialized_nearest_to_it(stored):
    task, _ = tiny.create_task([stored / "stale"], tiny.make_recommendation_rows(1))
    stored_vectors = task.load_item_table(None).tensors["text_vector"]
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 16)))[0].T
    new_item = pa.table({"item_id": ["new"], "title": ["new"]})
    items = pa.concat_tables([task.catalogue.items.drop_columns("text"), new_item])
    items = items.append_column("vector", [(np.vstack([stored_vectors, stored_vectors[3]]) @ rotation).tolist()])
    extended_task, _ = tiny.create_task([stored / "stale"], tiny.make_recommendation_rows(1), items)
    actual = extended_task.load_item_table(None).tensors["text_vector"]
    np.testing.assert_array_equal(actual[:-1], stored_vectors)
    assert (stored_vectors @ actual[-1]).argmax() == 3


def test_rows_of_an_item_that_the_new_catalogue_omits_are_skipped(stored):
    rows = pa.table({"context": ["red"], "item_id": ["0011"]})
    task, _ = tiny.create_task([stored / "stale"], rows, tiny.make_items(5))
    task.validate_rows(open_rows(rows, "rows"))
    assert str(task.encoders[0](rows)[0]) == "the item is inactive"


def test_prediction_for_one_conversation_does_not_import_ray(stored):
    script = f"import capt_ray, sys; capt_ray.predict('{stored}/stale', context='red'); print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_cluster_options_are_rejected_in_process(stored):
    with pytest.raises(capt_ray.InputError, match="'gpus_per_actor' applies only to batch prediction on Ray"):
        capt_ray.Recommender(stored / "run/model", gpus_per_actor=2)
