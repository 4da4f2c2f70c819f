"""Property test: score, select and export preserve the values of a JSON Lines row."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.data import json_lines
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.chats import read_text_cells
from capt_ray.data.columns import normalize_ids, parse_numeric_column
from capt_ray.data.files import CHUNK_ROW_COUNT, ReadOptions, iterate_chunks
from capt_ray.data.rows import open_rows

KEYS = ["limit", "Limit", "seat", "a.b", "", "名前", "nul\0", "element"]
SCALARS = [
    [None],
    [True, False],
    [0, 2, -7],
    [2**53 + 1, -(2**63)],
    [2**64, 10**30],
    [0.5, -1e-300, 1e22, 2.0, -0.0],
    ["", " ", "007", "2024-01-02", "null", "NaN", '{"a": 1}', '"quoted"', "é\u2028😀\n\0"],
]


def create_sampler(rng, depth=3):
    """Return a sampler of values of one random shape, so that both uniform and mixed columns occur."""
    shape = rng.choice(["scalar", "scalar", "union", "list", "object", "sparse object"]) if depth else "scalar"
    if shape == "scalar":
        values = rng.choice(SCALARS)
        return lambda: rng.choice(values)
    children = {key: create_sampler(rng, depth - 1) for key in rng.sample(KEYS, rng.randint(1, 3))}
    samplers = list(children.values())
    return {
        "union": lambda: rng.choice(samplers)(),
        "list": lambda: [samplers[0]() for _ in range(rng.randrange(3))],
        "object": lambda: {key: sample() for key, sample in children.items()},
        "sparse object": lambda: {
            key: children[key]() for key in rng.sample(list(children), rng.randrange(len(children) + 1))
        },
    }[shape]


def generate_rows(seed, row_count=24, column_count=8):
    rng = random.Random(seed)
    samplers = {f"extra_{index}": create_sampler(rng) for index in range(column_count)}
    optional_columns = set(rng.sample(list(samplers), 2))
    sample_arguments = create_sampler(rng)
    sample_tool = create_sampler(rng)
    rows = []
    for index in range(row_count):
        call = {"type": "function", "function": {"name": "find", "arguments": {"query": sample_arguments()}}}
        messages = [
            {"role": "user", "content": rng.choice(["red film", [{"type": "text", "text": "old film"}]])},
            *rng.choice(
                [[], [{"content": None, "role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]]
            ),
            {"role": "assistant", "content": "night", **rng.choice([{}, {"reasoning_content": "slow"}])},
        ]
        row = {"id": rng.choice([index, f"row-{index}"]), "messages": messages}
        row |= rng.choice(
            [{}, {"tools": [{"type": "function", "function": {"name": "find", "parameters": sample_tool()}}]}]
        )
        rows.append(
            row
            | {
                name: sample()
                for name, sample in samplers.items()
                if name not in optional_columns or rng.random() < 0.7
            }
        )
    return rows


def write_lines(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def export_rows(source, directory, criterion="random"):
    capt_ray.select(source, directory / "selected", criterion=criterion, budget="100%")
    capt_ray.export(directory / "selected", directory / "selected.jsonl")
    with (directory / "selected.jsonl").open() as file:
        return [json.loads(line) for line in file]


def export_rows_again(source):
    with open(capt_ray.export(source, source.with_name("again.jsonl"))["out"]) as file:
        return [json.loads(line) for line in file]


def assert_same_rows(exported, rows):
    """Values are compared as JSON text, which distinguishes 2 from 2.0, 1 from true, and key orders."""
    exported_by_id = {row["id"]: row for row in exported}
    assert len(exported) == len(exported_by_id) == len(rows)
    for name in {name for row in rows for name in row}:
        for row in rows:
            assert json.dumps(exported_by_id[row["id"]].get(name, "absent")) == json.dumps(row.get(name, "absent"))


@pytest.mark.parametrize("first_shard_length", [1, 2, 3])
def test_top_level_integers_floats_nulls_and_absent_keys_stay_distinct(tmp_path, first_shard_length):
    extras = [{"score": 2, "note": None}, {"score": 0.5, "note": "a"}, {"score": 3.0}]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"id": index, "messages": chat, **extra} for index, extra in enumerate(extras)]
    write_lines(tmp_path / "input/a.jsonl", rows[:first_shard_length])
    write_lines(tmp_path / "input/b.jsonl", rows[first_shard_length:])
    assert_same_rows(export_rows(tmp_path / "input", tmp_path), rows)
    assert parse_numeric_column(open_rows(str(tmp_path / "input"), "data").read_table(), "score", "data").tolist() == [
        2,
        0.5,
        3,
    ]


@pytest.mark.parametrize(("name", "options"), [("Time", None), ("sent", ReadOptions(reads_any_column=True))])
def test_an_interpreted_column_keeps_its_native_type(tmp_path, name, options):
    source = write_lines(tmp_path / "rows.jsonl", [{name: 1}, {name: 2.0}, {name: None}, {"id": 1}])
    assert open_rows(str(source), "data", options=options).schema.field(name).type == pa.float64()


@pytest.mark.parametrize("seed", range(30))
def test_random_rows_round_trip_through_select_and_export(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(json_lines, "iterate_chunks", lambda records: iterate_chunks(records, 5))
    rows = generate_rows(seed)
    write_lines(tmp_path / "input/a.jsonl", rows[:2])
    write_lines(tmp_path / "input/b.jsonl", rows[2:13])
    (tmp_path / "input/c.json").write_text(json.dumps(rows[13:], indent=1))
    assert_same_rows(export_rows(tmp_path / "input", tmp_path), rows)
    capt_ray.export(tmp_path / "selected", tmp_path / "selected.parquet")
    assert_same_rows(export_rows_again(tmp_path / "selected.parquet"), rows)


@pytest.mark.parametrize("row_count", [60, pytest.param(2 * CHUNK_ROW_COUNT + 1, marks=pytest.mark.slow)])
def test_random_rows_round_trip_through_score_select_and_export(tmp_path, llama, other_llama, row_count):
    rows = generate_rows(100, row_count, column_count=40 if row_count < CHUNK_ROW_COUNT else 6)
    source = write_lines(tmp_path / "rows.jsonl", rows)
    capt_ray.score(
        llama, other_llama, source, tmp_path / "scores", dtype="float32", actors=1, block_rows=row_count // 3
    )
    assert_same_rows(export_rows(tmp_path / "scores", tmp_path, "capt"), rows)


@pytest.mark.parametrize("is_frame", [False, True])
def test_tasks_receive_messages_and_tools_unchanged(tmp_path, is_frame):
    rows = generate_rows(0)
    source = pd.DataFrame(rows)[["messages", "tools"]] if is_frame else str(write_lines(tmp_path / "rows.jsonl", rows))
    table = open_rows(source, "data").read_table()
    assert json.dumps([cells["messages"] for cells in read_text_cells(table)]) == json.dumps(
        [row["messages"] for row in rows]
    )
    assert json.dumps(table["tools"].to_pylist()) == json.dumps([row.get("tools") for row in rows])


def test_parquet_has_native_types_where_exact_and_standard_json_elsewhere(tmp_path):
    rows = [
        {"prompt": "a", "response": "b", "price": 10, "point": {"x": 1, "tags": ["p"]}, "call": {"limit": 2}},
        {"prompt": "c", "response": "d", "price": 9.5, "point": {"x": 2, "tags": []}, "call": {"seat": "F4"}},
    ]
    assert [repr(row["price"]) for row in export_rows(write_lines(tmp_path / "rows.jsonl", rows), tmp_path)] == [
        "10",
        "9.5",
    ]
    table = pq.read_table(tmp_path / "selected/rows")
    assert (table["price"].to_pylist(), table["point"].to_pylist()) == ([10, 9.5], [row["point"] for row in rows])
    assert (table["call"].type, table["call"].to_pylist()) == (pa.json_(), ['{"limit": 2}', '{"seat": "F4"}'])


def test_the_messages_of_a_recommendation_are_exported_unchanged(tmp_path):
    chat = [
        {"role": "user", "content": [{"type": "text", "text": "A film?"}]},
        {"content": None, "role": "assistant", "tool_calls": [{"name": "find", "arguments": {"year": None}}]},
    ]
    source = write_lines(tmp_path / "rows.jsonl", [{"messages": chat, "item_id": "1", "response": "Up"}])
    (row,) = export_rows(source, tmp_path)
    assert json.dumps(row["messages"]) == json.dumps([*chat, {"role": "assistant", "content": "Up"}])
    with pytest.raises(capt_ray.InputError, match="compression suffix"):
        capt_ray.export(source, tmp_path / "selected.jsonl.zstd")


def test_a_prompt_beside_messages_is_exported_too(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (row,) = export_rows(write_lines(tmp_path / "rows.jsonl", [{"prompt": "Topic", "messages": chat}]), tmp_path)
    assert row == {"messages": chat, "original_prompt": "Topic", "weight": 1}


@pytest.mark.parametrize(
    "create_value",
    [
        lambda index: {f"key_{index}": index},
        lambda index: [{"arguments": {f"key_{index}": index}}],
        lambda index: None if index else {f"a{outer}": dict.fromkeys(map(str, range(40)), 1) for outer in range(40)},
    ],
    ids=["distinct keys", "distinct nested keys", "one wide object"],
)
def test_memory_is_linear_in_the_input(tmp_path, create_value):
    source = write_lines(tmp_path / "rows.jsonl", [{"value": create_value(index)} for index in range(1500)])
    assert open_rows(str(source), "data").read_table().nbytes < 2 * source.stat().st_size


def test_distinct_top_level_keys_are_rejected(tmp_path):
    source = write_lines(tmp_path / "rows.jsonl", [{f"key_{index}": 1} for index in range(1500)])
    with pytest.raises(capt_ray.InputError, match=r"1,500 distinct top-level keys.*'key_1499'"):
        open_rows(str(source), "data")


def test_nan_and_infinity_are_empty_cells(tmp_path):
    rows = [
        {"instruction": "Name a fish", "input": float("nan"), "output": "Cod", "stats": {"max": float("inf")}},
        {"instruction": "Double", "input": "NaN", "output": "NaNNaN", "stats": {"max": 1.5}},
        {"instruction": "Name a bird", "input": "", "output": float("nan"), "stats": None},
    ]
    exported = export_rows(write_lines(tmp_path / "rows.jsonl", rows), tmp_path)
    assert [(row["messages"][0]["content"], row["stats"]) for row in exported] == [
        ("Name a fish", {"max": None}),
        ("Double\n\nNaN", {"max": 1.5}),
    ]


def test_columns_of_mixed_types_are_read_as_ids_numbers_and_vectors(tmp_path):
    rows = [
        {"item_id": 7, "title": 1984, "user_id": 1, "score": "0.5", "vector": [0, 0.5]},
        {"item_id": "a", "title": "Up", "user_id": "u2", "score": 2, "vector": [1, -1]},
    ]
    dataset = open_rows(str(write_lines(tmp_path / "rows.jsonl", rows)), "data")
    assert normalize_ids(dataset.read_table()["user_id"]).to_pylist() == ["1", "u2"]
    assert parse_numeric_column(dataset.read_table(), "score", "data").tolist() == [0.5, 2]
    catalogue = Catalogue.from_rows(dataset)
    assert (catalogue.items["title"].to_pylist(), catalogue.vectors.tolist()) == (["1984", "Up"], [[0, 0.5], [1, -1]])
