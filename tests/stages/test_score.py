import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from tests import tiny

pytestmark = pytest.mark.usefixtures("local_executor")


def run_score(target, proxy, rows, output_directory, **options):
    """Return the result of `score` and the scored rows, sorted by id."""
    result = capt_ray.score(target, proxy, rows, output_directory, **{"dtype": "float32"} | options)
    return result, pq.read_table(output_directory / "rows").sort_by("id")


def make_float16_overflow_model(directory):
    def scale_activations(model):
        model.model.layers[0].mlp.up_proj.weight.mul_(3e4)

    return tiny.make_model(directory / "large-activations", edit_weights=scale_activations)


def assert_float16_overflow_message(model, rows, output_directory):
    with pytest.raises(capt_ray.CaptRayError, match=rf"^\S*{Path(model).name} .* not finite in float16"):
        capt_ray.score(model, model, rows, output_directory, dtype="float16")


def assert_dictionary_columns_are_preserved(model, directory):
    """Score three files whose dictionaries have more values in total than their int8 indices can address."""
    (directory / "rows").mkdir()
    rows, expected = tiny.make_text_rows(300, max_word_count=3), [f"shop {index}" for index in range(300)]
    for start in (0, 100, 200):
        shops = pa.DictionaryArray.from_arrays(pa.array(range(100), pa.int8()), expected[start : start + 100])
        nested_shops = pa.ListArray.from_arrays(range(101), pa.StructArray.from_arrays([shops], ["shop"]))
        shard = rows[start : start + 100].append_column("shop", shops).append_column("visits", nested_shops)
        pq.write_table(shard, directory / f"rows/{start}.parquet")
    _, scores = run_score(model, model, directory / "rows", directory / "out")
    assert scores["shop"].to_pylist() == [visits[0]["shop"] for visits in scores["visits"].to_pylist()] == expected


def test_score_preserves_columns_appends_both_losses_and_is_cached(llama, other_llama, tmp_path):
    rows = tiny.make_text_rows(50)
    rows = rows.append_column("timestamp", pa.array(range(50), pa.timestamp("ms", "UTC")))
    rows = rows.append_column("tags", pa.array([[{"n": index}] * (index % 3) for index in range(50)]))
    pq.write_table(rows, tmp_path / "rows.parquet")
    result, scores = run_score(llama, other_llama, tmp_path / "rows.parquet", tmp_path / "out")
    assert scores.column_names == [*rows.column_names, "loss_target", "loss_proxy", "importance"]
    assert scores.select(rows.column_names) == rows
    target_losses = tiny.compute_losses_in_process(llama, rows, attention="padded")
    proxy_losses = tiny.compute_losses_in_process(other_llama, rows, attention="padded")
    np.testing.assert_allclose(scores["loss_target"], target_losses, rtol=1e-5)
    np.testing.assert_allclose(scores["importance"], target_losses / (proxy_losses + 0.01), rtol=1e-5)
    assert result["tokens_run"] < result["tokens"] / 1.5
    assert run_score(llama, other_llama, tmp_path / "rows.parquet", tmp_path / "out")[0]["reused"]


def test_pitfalls_2_and_4_invalid_rows_are_skipped_with_a_reason(llama, tmp_path):
    nan_token_id = tiny.make_tokenizer().convert_tokens_to_ids("#")
    proxy = tiny.make_model(
        tmp_path / "proxy", edit_weights=lambda model: model.model.embed_tokens.weight[nan_token_id].fill_(np.nan)
    )
    texts_by_id = {
        "long prompt": (" red" * 100, " blue"),
        "long response": (" red", " blue" * 100),
        "no response": (" red", None),
        "not finite": (" red #", " blue"),
        "valid": (" red", " war"),
    }
    prompts, responses = zip(*texts_by_id.values(), strict=True)
    rows = pa.table({"id": list(texts_by_id), "prompt": prompts, "response": responses})
    result, scores = run_score(llama, proxy, rows, tmp_path / "out", max_length=32)
    assert scores["id"].to_pylist() == ["long prompt", "valid"]
    assert (scores["importance"].to_numpy() > 0).all()
    assert (result["rows"], result["set_aside"], result["truncated"]) == (2, 3, 1)
    skip_reasons = pq.read_table(tmp_path / "out/set_aside").sort_by("id")["set_aside_reason"].to_pylist()
    for reason, expected_text in zip(skip_reasons, ("max_length=32", "empty", "not finite"), strict=True):
        assert expected_text in reason
    assert json.loads((tmp_path / "out/manifest.json").read_text())["result"]["set_aside"] == 3


def test_pitfall_2_the_error_names_max_length_if_no_row_is_valid(llama, tmp_path):
    rows = pa.table({"prompt": [" red"] * 3, "response": [" blue" * 100] * 3})
    with pytest.raises(capt_ray.InputError, match=r"no valid row.*max_length=32"):
        capt_ray.score(llama, llama, rows, tmp_path, max_length=32)
    assert not list(tmp_path.iterdir())


def test_pitfall_3_float16_is_never_the_default_and_its_overflow_is_reported(tmp_path, monkeypatch):
    model, rows = make_float16_overflow_model(tmp_path), tiny.make_text_rows(5)
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    assert np.isfinite(tiny.compute_losses_in_process(model, rows, dtype="auto")).all()
    assert tiny.create_task([model], rows, dtype="auto")[1].dtype_name == "float32"
    assert_float16_overflow_message(model, rows, tmp_path / "out")


def test_dictionary_columns_of_several_files_may_overflow_their_index_type(llama, tmp_path):
    assert_dictionary_columns_are_preserved(llama, tmp_path)
