"""The conditions under which a study alters its training rows."""

import re
from collections import Counter

import pyarrow as pa
import pytest

from capt_ray.data.rows import open_rows
from capt_ray.data.splits import get_prompt_texts
from capt_ray.errors import InputError
from capt_ray.experiments.conditions import CONDITIONS, TEMPLATE_COUNT, apply_condition

TASK_COLUMNS = [("context", "item_id"), ("prompt", "response")]


def make_rows(first_index, text_column="context", label_column="item_id"):
    indices = range(first_index, first_index + 200)
    columns = {
        "id": list(indices),
        "time": list(indices),
        "user_id": [index // 2 for index in indices],
        text_column: [f"text {index}" for index in indices],
        label_column: [f"label {index}" for index in indices],
    }
    return open_rows(pa.table(columns), "train")


def list_altered_rows(condition, columns, first_index=1000):
    """Return the time, text and label of each row."""
    rows = apply_condition(condition, 0.6, make_rows(first_index, *columns), [make_rows(0, *columns)]).read_table()
    assert len(rows) == len(rows["id"].unique()) == 200
    return list(zip(*(rows[name].to_pylist() for name in ("time", *columns)), strict=True))


@pytest.mark.parametrize("columns", TASK_COLUMNS)
@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_condition_is_deterministic_and_stays_within_the_phase(condition, columns):
    rows = list_altered_rows(condition, columns)
    assert rows == list_altered_rows(condition, columns)
    assert all(1000 <= time < 1200 for time, _, _ in rows)
    assert len({row for row in rows if row[1:] == (f"text {row[0]}", f"label {row[0]}")}) == pytest.approx(80, abs=2)


@pytest.mark.parametrize("columns", TASK_COLUMNS)
def test_each_condition_replaces_rows_as_documented(columns):
    assert sum(count for _, count in Counter(list_altered_rows("duplicates", columns)).most_common(2)) == 122

    earlier_rows = {(f"text {index}", f"label {index}") for index in range(200)}
    assert len({row[1:] for row in list_altered_rows("known", columns)} & earlier_rows) == 120

    mislabelled_rows = list_altered_rows("wrong_labels", columns)
    assert sorted(text for _, text, _ in mislabelled_rows) == [f"text {index}" for index in range(1000, 1200)]

    templates_by_phase = [
        {(text.split(" (request")[0], label) for _, text, label in rows if "(request" in text}
        for rows in (list_altered_rows("templated", columns, first_index) for first_index in (1000, 2000))
    ]
    assert templates_by_phase[0] == templates_by_phase[1] < earlier_rows
    assert len(templates_by_phase[0]) == TEMPLATE_COUNT


def test_a_conversation_in_messages_becomes_a_templated_context():
    rows = open_rows(
        pa.table({"messages": [[{"role": "user", "content": "a western"}]] * 4, "item_id": [1] * 4}), "train"
    )
    texts = get_prompt_texts(apply_condition("templated", 0.5, rows, [rows]).read_table())
    assert [re.sub(r"\d+", "N", text) for text in texts] == ["User: a western"] * 2 + [
        "User: a western (request N)"
    ] * 2


@pytest.mark.parametrize(
    ("condition", "rate", "columns", "message"),
    [
        ("known", 0.5, TASK_COLUMNS[0], "earlier phases"),
        ("duplicates", 0.999, TASK_COLUMNS[0], "leaves none of the 200 rows"),
        ("wrong_labels", 0.5, ("instruction", "output"), "requires a column 'item_id'"),
    ],
)
def test_a_condition_that_cannot_apply_is_rejected(condition, rate, columns, message):
    with pytest.raises(InputError, match=message):
        apply_condition(condition, rate, make_rows(0, *columns), [])
