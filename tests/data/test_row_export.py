import csv
import json

import pytest

import capt_ray
from capt_ray.data.rows import open_rows

TOOL_CALL = {"type": "function", "function": {"name": "search", "arguments": {"limit": 2}}}


def export_rows(directory, rows, file_name):
    (directory / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    capt_ray.select(directory / "rows.jsonl", directory / "selected", criterion="random", budget=1.0)
    capt_ray.export(directory / "selected", directory / file_name)
    with (directory / file_name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file) if file_name.endswith(".csv") else map(json.loads, file))


def test_csv_has_the_last_scored_turn_with_its_tool_calls(tmp_path):
    messages = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "reasoning_content": "why", "tool_calls": [TOOL_CALL]},
        {"role": "tool", "content": {"count": 3}},
        {"role": "assistant", "content": "bad", "weight": 0},
    ]
    (row,) = export_rows(tmp_path, [{"messages": messages}], "out.csv")
    assert row["prompt"] == "User: q\nAssistant: "
    assert row["completion"] == '<think>why</think>\n{"name": "search", "arguments": {"limit": 2}}'


def test_a_text_column_that_is_not_read_is_kept_under_a_prefix(tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (row,) = export_rows(
        tmp_path, [{"prompt": "p", "response": "old", "completion": "new", "messages": messages}], "out.jsonl"
    )
    assert (row["completion"], row["original_completion"], row["original_messages"]) == ("old", "new", messages)


def test_a_shard_without_its_header_is_rejected(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\np,r\n")
    (tmp_path / "b.csv").write_text("first,second\nthird,fourth\n")
    with pytest.raises(capt_ray.InputError, match=r"b\.csv shares no column"):
        open_rows(str(tmp_path), "data")
