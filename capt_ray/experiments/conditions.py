"""Alters a study's training rows in the ways in which production logs differ from benchmarks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from capt_ray.data.columns import find_column_name, get_text_values, set_column
from capt_ray.data.events import has_event_columns
from capt_ray.data.rows import Rows
from capt_ray.data.splits import get_prompt_texts
from capt_ray.errors import InputError

# Duplicates are copies of this fraction of the rows.
DUPLICATED_FRACTION = 0.01
TEMPLATE_COUNT = 10
ID_COLUMNS = ("user_id", "conversation_id")


class ConditionInputs(NamedTuple):
    rows: pa.Table
    """The unaltered training rows."""
    is_affected: np.ndarray
    """The rows to replace."""
    earlier_row_sets: Sequence[Rows]
    generator: np.random.Generator


def apply_condition(name: str, rate: float, rows: Rows, earlier_row_sets: Sequence[Rows]) -> Rows:
    """Replace a fraction `rate` of `rows`. The result depends on no seed, so every arm gets the same rows."""
    if has_event_columns(rows.columns):
        raise InputError(f"condition={name!r} does not support the preference task")
    if name in ("templated", "known") and not earlier_row_sets:
        raise InputError(f"condition={name!r} takes rows from earlier phases, but data has none before the first")
    table, generator = rows.read_table(), np.random.default_rng(len(earlier_row_sets))
    is_affected = generator.permutation(len(table)) < rate * len(table)
    if is_affected.all():
        raise InputError(f"condition_rate={rate} leaves none of the {len(table):,} rows of {rows.name} unchanged")
    replacements = CONDITIONS[name](ConditionInputs(table, is_affected, earlier_row_sets, generator))
    parts = [Rows.from_table(rows.name, part) for part in (table.filter(~is_affected), replacements)]
    altered = Rows.from_datasets(parts).read_table()
    # Each copy gets an id. Without one, criterion 'random' would select all copies of a row or none.
    altered = set_column(altered, "id", pa.array(np.arange(len(altered))).cast(pa.string()))
    return Rows.from_table(f"{rows.name} ({name})", altered)


def _create_duplicates(inputs: ConditionInputs) -> pa.Table:
    """Exact copies of a few rows, as retries and bots log them."""
    originals = inputs.generator.choice(
        np.flatnonzero(~inputs.is_affected), max(1, round(DUPLICATED_FRACTION * len(inputs.rows)))
    )
    return inputs.rows.take(inputs.generator.choice(originals, inputs.is_affected.sum()))


def _create_templated_rows(inputs: ConditionInputs) -> pa.Table:
    """Different users send one of a few requests with a varying number. Every phase has the same templates."""
    first_phase = inputs.earlier_row_sets[0].read_table()
    template_indices = np.random.default_rng(0).integers(len(first_phase), size=TEMPLATE_COUNT)
    rows = _take_at_affected_times(first_phase, inputs.generator.choice(template_indices, len(inputs.rows)), inputs)
    numbers = inputs.generator.integers(10**6, size=len(rows))
    if "item_id" in rows.column_names and "messages" in rows.column_names:
        rows = set_column(rows, "context", pa.array(get_prompt_texts(rows), pa.string())).drop_columns("messages")
    column = _find_required_column("templated", ("prompt", "context"), rows)
    texts = [f"{text} (request {number})" for text, number in zip(get_text_values(rows, column), numbers, strict=True)]
    rows = set_column(rows, column, pa.array(texts, pa.string()))
    for name in set(ID_COLUMNS) & set(rows.column_names):
        rows = set_column(rows, name, pa.array([f"templated {number}" for number in numbers], pa.string()))
    return rows


def _create_known_rows(inputs: ConditionInputs) -> pa.Table:
    """Rows of earlier phases occur again."""
    earlier_rows = Rows.from_datasets(inputs.earlier_row_sets).read_table()
    indices = np.resize(inputs.generator.permutation(len(earlier_rows)), len(inputs.rows))
    return _take_at_affected_times(earlier_rows, indices, inputs)


def _create_mislabelled_rows(inputs: ConditionInputs) -> pa.Table:
    """Each label is drawn uniformly from the distinct labels of this and the earlier phases."""
    is_text_task = "prompt" in inputs.rows.column_names
    column = _find_required_column("wrong_labels", ("response",) if is_text_task else ("item_id",), inputs.rows)
    all_rows = Rows.from_datasets([*inputs.earlier_row_sets, Rows.from_table("train", inputs.rows)])
    labels = all_rows.read_table([column])[column].unique()
    rows = inputs.rows.filter(inputs.is_affected)
    return set_column(rows, column, labels.take(inputs.generator.integers(len(labels), size=len(rows))))


def _take_at_affected_times(source: pa.Table, indices: np.ndarray, inputs: ConditionInputs) -> pa.Table:
    """Return a row of `source` for each affected row, with that row's time. `indices` has an entry for every row."""
    rows = source.take(indices[inputs.is_affected])
    if column := find_column_name("time", inputs.rows.column_names):
        return set_column(rows, column, inputs.rows[column].filter(inputs.is_affected))
    return rows


def _find_required_column(condition: str, names: Sequence[str], rows: pa.Table) -> str:
    for name in names:
        if name in rows.column_names:
            return name
    raise InputError(f"condition={condition!r} requires a column {' or '.join(map(repr, names))} in the training rows")


CONDITIONS: dict[str, Callable[[ConditionInputs], pa.Table]] = {
    "duplicates": _create_duplicates,
    "templated": _create_templated_rows,
    "known": _create_known_rows,
    "wrong_labels": _create_mislabelled_rows,
}
