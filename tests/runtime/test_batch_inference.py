"""Inference on Ray Data: several actors, large inputs, Ray datasets as input, and errors from an actor."""

import json
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import capt_ray
from capt_ray.config.options import InferenceOptions
from capt_ray.data.files import CHUNK_ROW_COUNT
from capt_ray.data.rows import open_rows
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.selection.criteria import compute_importance
from capt_ray.stages.inference import InferenceRun
from tests import tiny
from tests.faults import wait_until
from tests.stages.test_score import (
    assert_dictionary_columns_are_preserved,
    assert_float16_overflow_message,
    make_float16_overflow_model,
    run_score,
)

pytestmark = pytest.mark.usefixtures("cluster")


def select_row_ids(scores_directory, output_directory):
    capt_ray.select(scores_directory, output_directory)
    return set(pq.read_table(output_directory / "rows")["id"].to_pylist())


def test_pitfall_7_scores_are_independent_of_actor_count_row_order_and_block_size(bert, llama, tmp_path):
    rows, items = tiny.make_recommendation_rows(200), tiny.make_items()
    _, expected = run_score(bert, llama, rows, tmp_path / "one-actor", items=items, actors=1)
    dataset = ray.data.from_arrow(rows).random_shuffle(seed=0).repartition(3)
    options = {"items": items.to_pandas(), "actors": 2, "block_rows": 16}
    result, scores = run_score(bert, llama, dataset, tmp_path / "two-actors", **options)
    assert result["actors"] == 2
    assert scores["id"] == expected["id"]
    for column in ("loss_target", "loss_proxy"):
        np.testing.assert_allclose(scores[column], expected[column], rtol=1e-4)
    expected_ids = select_row_ids(tmp_path / "one-actor", tmp_path / "one-actor-selected")
    assert select_row_ids(tmp_path / "two-actors", tmp_path / "two-actors-selected") == expected_ids


def test_pitfall_6_losses_stay_aligned_with_rows_when_blocks_finish_out_of_order(llama, other_llama, tmp_path):
    rows = tiny.make_text_rows(30)
    delay_lock, finished_marker = tmp_path / "delay-lock", tmp_path / "finished"

    def read_losses_with_delay(model, batch, examples):
        """Delay the proxy's first batch until the other actor has run a later one."""
        if model.backbone.source.name == other_llama:
            try:
                delay_lock.mkdir()
            except FileExistsError:
                finished_marker.touch()
            else:
                wait_until(finished_marker.exists)
                time.sleep(2)
        return {"loss": model(batch, examples)}

    task, _ = tiny.create_task([llama, other_llama], rows)
    options = InferenceOptions(dtype="float32", actors=2, block_rows=5)
    with open_executor() as executor:
        blocks = list(InferenceRun(executor, "score", open_rows(rows, "rows"), task, options, read_losses_with_delay))
    assert len(blocks) == 6
    ids = np.concatenate([block["id"].cast(pa.int64()) for block, _ in blocks])
    losses = [
        np.concatenate([values[model_index]["loss"] for _, values in blocks])[np.argsort(ids)] for model_index in (0, 1)
    ]
    expected = [tiny.compute_losses_in_process(model, rows) for model in (llama, other_llama)]
    assert sorted(ids) == list(range(30))
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    expected_ranking = np.argsort(compute_importance(*expected, 0.01)).tolist()
    assert np.argsort(compute_importance(*losses, 0.01)).tolist() == expected_ranking


@pytest.mark.timeout(30)
def test_pitfall_7_a_request_that_exceeds_the_cluster_is_rejected_immediately(llama, tmp_path):
    cpu_count, gpu_count = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
    message = f"requires {cpu_count + 1} CPUs, but the cluster has {cpu_count} CPUs"
    with pytest.raises(capt_ray.InputError, match=message):
        capt_ray.score(llama, llama, tiny.make_text_rows(5), tmp_path, actors=cpu_count + 1, device="cpu")
    if not gpu_count:
        with pytest.raises(capt_ray.InputError, match=r"requires a GPU, but the cluster has .* 0 GPUs"):
            capt_ray.score(llama, llama, tiny.make_text_rows(5), tmp_path, device="cuda")


def test_an_actor_error_reaches_the_driver_unwrapped(tmp_path):
    assert_float16_overflow_message(make_float16_overflow_model(tmp_path), tiny.make_text_rows(5), tmp_path / "out")


@pytest.mark.parametrize("input_format", [tiny.slow_param("table"), "jsonl"])
def test_rows_in_different_chunks_share_their_common_prefix(llama, tmp_path, input_format):
    contexts = tiny.make_contexts(3000, max_word_count=8)
    row_count = 2 * CHUNK_ROW_COUNT + 500
    indices = np.arange(row_count)
    rows = tiny.make_recommendation_rows(100).take(indices % 100).set_column(0, "id", pa.array(indices))
    rows = rows.set_column(1, "context", pa.array(contexts).take(indices % 3000))
    rows = rows.append_column("tags", pa.array([[{"n": index}] * (index % 3) for index in range(row_count)]))
    source = rows
    if input_format == "jsonl":
        source = tmp_path / "rows.jsonl"
        source.write_text("\n".join(map(json.dumps, rows.to_pylist())))

    result, scores = run_score(llama, llama, source, tmp_path / "out", items=tiny.make_items())
    assert scores.select(rows.column_names) == rows
    expected_losses = tiny.compute_losses_in_process(llama, rows, tiny.make_items())
    np.testing.assert_allclose(scores["loss_proxy"], expected_losses, rtol=1e-4)
    sequences = tiny.make_tokenizer()(sorted({context.strip() for context in contexts}))["input_ids"]
    prefixes = {tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))}
    assert len(prefixes) <= result["tokens_run"] < 1.1 * len(prefixes)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["losses", "manifest.json", "rows"]


def test_ray_data_batches_dictionary_columns_that_overflow_their_index_type(llama, tmp_path):
    assert_dictionary_columns_are_preserved(llama, tmp_path)
