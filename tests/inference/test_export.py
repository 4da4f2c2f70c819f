import csv
import gzip
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import capt_ray
from tests import tiny


def run_model_card(directory, monkeypatch):
    """Execute the first Python snippet of the model card in `directory`, and return its namespace."""
    monkeypatch.chdir(directory)
    namespace = {}
    exec(re.search("```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1], namespace)
    return namespace


def test_model_card_snippet_reproduces_predictions_without_the_base_model(stored, tmp_path, monkeypatch):
    items = pa.concat_tables(
        [pq.read_table(stored / "data/items.parquet")[1:].cast(tiny.make_items().schema), tiny.make_items()[15:]]
    )
    expected = capt_ray.Recommender(stored / "run/model", items, dtype="float32").recommend("User: Something funny?")
    result = capt_ray.export(stored / "run", tmp_path / "out", items=items)
    shutil.rmtree(stored)
    namespace = run_model_card(tmp_path / "out", monkeypatch)
    assert (result["items"], result["dimensions"]) == (16, 17)
    assert namespace["top_items"] == [item["title"] for item in expected]
    probabilities = [item["probability"] for item in expected]
    np.testing.assert_allclose(namespace["scores"].softmax(0).topk(10).values, probabilities, rtol=1e-4)
    actual = capt_ray.Recommender(".", dtype="float32").recommend("User: Something funny?")
    np.testing.assert_allclose([item["probability"] for item in actual], probabilities, rtol=1e-4)
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert len({file.stat().st_mode for file in files}) == 1
    assert "| adapted " in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("items", [None, "data/items.parquet"])
def test_export_contains_no_local_path(stored, tmp_path, items):
    capt_ray.export(stored / "run", tmp_path / "out", items=items and stored / items)
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert tmp_path / "out/manifest.json" in files
    assert [file.name for file in files if bytes(tmp_path) in file.read_bytes()] == []


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_merged_language_model_equals_base_with_adapter(tmp_path, monkeypatch, architecture):
    adapter, _ = tiny.make_adapter_pair(tmp_path, architecture)
    capt_ray.export(adapter, tmp_path / "out")
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter)
    tokens = torch.arange(5, 25)[None]
    actual = run_model_card(tmp_path / "out", monkeypatch)["model"](tokens).logits
    torch.testing.assert_close(actual, expected(tokens).logits, atol=1e-4, rtol=1e-4)


def test_selected_rows_of_a_run_are_exported_in_each_format(stored, tmp_path):
    selected_rows = pq.read_table(stored / "run/selected/rows").to_pylist()
    for name in ("rows.parquet", "rows.jsonl.gz", "rows.csv"):
        assert capt_ray.export(stored / "run", tmp_path / name)["rows"] == 48
    expected = [(f"{row['context']}\n", row["title"], row["weight"]) for row in selected_rows]
    jsonl_rows = map(json.loads, gzip.decompress((tmp_path / "rows.jsonl.gz").read_bytes()).splitlines())
    for rows in (pq.read_table(tmp_path / "rows.parquet").to_pylist(), jsonl_rows):
        assert [(row["prompt"], row["completion"], row["weight"]) for row in rows] == expected
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == [f"'{prompt}" for prompt, _, _ in expected]
    with pytest.raises(capt_ray.InputError, match="exists"):
        capt_ray.export(stored / "sweep", tmp_path / "rows.csv")
    assert "Wrote" in capt_ray.export(stored / "sweep", tmp_path / "rows.csv", overwrite=True).summary
    assert not list(tmp_path.glob(".draft*"))


def test_extra_columns_are_preserved_after_prompt_and_completion(tmp_path):
    extra_columns = {name: name for name in ("prompt", "history", "output", "text", "original_text")}
    pq.write_table(
        pa.Table.from_pylist([{"context": "a", "item_id": "1", "response": "b", **extra_columns}]),
        tmp_path / "in.parquet",
    )
    (row,) = pq.read_table(capt_ray.export(tmp_path / "in.parquet", tmp_path / "out.parquet")["out"]).to_pylist()
    assert (row.pop("prompt"), row.pop("completion"), list(row.values())) == ("a\n", "b", ["1", *extra_columns])


def test_invalid_rows_are_skipped_and_counted(tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b", "c"], "response": ["", "yes", None]}), tmp_path / "in.parquet")
    result = capt_ray.export(tmp_path / "in.parquet", tmp_path / "out.parquet")
    assert pq.read_table(result["out"]).to_pylist() == [{"prompt": "b", "completion": "yes"}]
    assert "Dropped 2 rows" in result.summary


def test_csv_export_escapes_spreadsheet_formulas(tmp_path):
    cells = ["=1", "+a", "-a", "@a", "\tx", "\rx", " =1", "\uff1d1", "-1+1", "-1.5", "a=1"]
    rows = pa.table({"prompt": cells, "response": cells, "=name": pa.array(cells).dictionary_encode()})
    pq.write_table(rows, tmp_path / "rows.parquet")
    capt_ray.export(tmp_path / "rows.parquet", tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *records = csv.reader(file)
    assert header == ["prompt", "completion", "'=name"]
    assert records == [[cell if cell in ("-1.5", "a=1") else f"'{cell}"] * 3 for cell in cells]


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("run/selected", "directory", "option 'out' must be a file that ends in"),
        ("run/selected", "rows.csv", "pass the catalogue with --items"),
        ("run", "run/selected/rows/more.parquet", "must be a file outside"),
        ("run", "rows.tsv", "rows are written as"),
        ("run", "rows.parquet.gz", "rows are written as"),
        ("full", "rows.csv", "has no selected rows"),
        ("run", "data", "contains the output of prepare"),
    ],
)
def test_invalid_source_or_destination_is_rejected(stored, source, out, message):
    with pytest.raises(capt_ray.InputError, match=message):
        capt_ray.export(stored / source, stored / out)
