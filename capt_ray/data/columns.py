"""Column names, schema unification, and the conversion of cells to ids, numbers and text."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.data.json_values import (
    JSON,
    cast_json,
    dump_json,
    is_from_json,
    is_json,
    map_leaves,
    merge_fields,
    replace_json_type,
)
from capt_ray.errors import InputError, format_first_values

SCORE_COLUMNS = ("loss_target", "loss_proxy", "importance")
LOSS_COLUMNS = SCORE_COLUMNS[:2]
INFLUENCE_COLUMNS = {"less": "influence_less", "greats": "influence_greats"}
WEIGHT_COLUMN = "weight"
ROW_CLASS_COLUMN = "row_class"
SKIP_REASON_COLUMN = "set_aside_reason"
# The columns that `score` and `select` add to a user's rows.
GENERATED_COLUMNS = (*SCORE_COLUMNS, *INFLUENCE_COLUMNS.values(), WEIGHT_COLUMN, ROW_CLASS_COLUMN, SKIP_REASON_COLUMN)
RECOMMENDATIONS_COLUMN = "recommendations"
REPLY_COLUMN = "reply"
PROBABILITY_COLUMN = "probability"
# The columns that `predict` adds.
PREDICTION_COLUMNS = (RECOMMENDATIONS_COLUMN, REPLY_COLUMN, PROBABILITY_COLUMN)
# The columns whose names are normalized when a file is read.
CANONICAL_COLUMNS = {
    "id",
    "context",
    "messages",
    "item_id",
    "prompt",
    "response",
    "conversation_id",
    "user_id",
    *LOSS_COLUMNS,
}
# The names that distinguish the header of a CSV file from the lines around it.
HEADER_COLUMNS = {
    *CANONICAL_COLUMNS,
    "title",
    "description",
    "time",
    "conversations",
    "completion",
    "instruction",
    "output",
}


class InvalidRowError(Exception):
    """Raised for a row that must be skipped. The message is recorded as the reason."""


def catch_invalid_row[T](function: Callable[..., T], *arguments: object) -> T | InvalidRowError:
    """Return `function(*arguments)`, or the `InvalidRowError` that it raises."""
    try:
        return function(*arguments)
    except InvalidRowError as error:
        return error


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_column_name(name: str, columns: Collection[str]) -> str | None:
    """Return the element of `columns` that matches `name`, ignoring letter case and the type of word separator."""
    if name in columns:
        return name
    return next((column for column in columns if normalize_column_name(column) == normalize_column_name(name)), None)


def canonicalize_names(names: Sequence[str], source: str) -> list[str]:
    """Normalize the `names` that match `CANONICAL_COLUMNS`: `Item ID` becomes `item_id`, unless that also exists."""
    new_names = []
    for name in names:
        normalized = normalize_column_name(name)
        new_names.append(normalized if normalized in CANONICAL_COLUMNS and normalized not in names else name)
    if duplicates := [name for name, count in Counter(new_names).items() if count > 1]:
        raise InputError(f"{source} has more than one column named {format_first_values(duplicates)}")
    return new_names


def rename_fields(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    return pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))


def unify_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the union of `schemas`.

    A column with incompatible types gets the type `JSON` if it was read from JSON, and the string type otherwise.
    """
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for source_field in schema:
            field = pa.field(
                source_field.name, replace_json_type(source_field.type, JSON), metadata=source_field.metadata
            )
            fields[field.name] = _unify_fields(fields[field.name], field) if field.name in fields else field
    return pa.schema(field.with_type(map_leaves(field.type, _widen_dictionary_indices)) for field in fields.values())


def _unify_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    if is_from_json(first) or is_from_json(second):
        return merge_fields(first, second)
    try:
        return pa.unify_schemas([pa.schema([first]), pa.schema([second])], promote_options="permissive").field(0)
    except pa.ArrowException:
        return pa.field(first.name, pa.string())


def _widen_dictionary_indices(data_type: pa.DataType) -> pa.DataType:
    """Use int32 dictionary indices: the categories of all files together may overflow the index type of one file."""
    return (
        pa.dictionary(pa.int32(), data_type.value_type, data_type.ordered)
        if pa.types.is_dictionary(data_type)
        else data_type
    )


def decode_scalars(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a `JSON` column as text, with its strings unquoted, and a float column with null for NaN."""
    if is_json(column.type):
        return pa.chunked_array([to_json_strings(cast_json(column, JSON).to_pylist())])
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


def normalize_ids(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as trimmed strings, with null for an empty cell."""
    column = decode_scalars(column)
    data_type = getattr(column.type, "storage_type", column.type)
    if pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_fixed_size_binary(data_type):
        column = pa.chunked_array(
            [[_decode_binary_id(cell) for cell in column.cast(data_type).to_pylist()]], pa.string()
        )
    elif pa.types.is_floating(data_type):  # pandas stores integers as floats if a value is missing
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), pa.scalar(None, pa.string()), text)


def _decode_binary_id(cell: bytes | None) -> str | None:
    """Return `cell` as text if it is printable ASCII, and in hexadecimal otherwise."""
    return cell.decode() if cell and cell.isascii() and cell.decode().isprintable() else (cell or b"").hex()


def parse_numeric_column(table: pa.Table, name: str, source: str) -> np.ndarray:
    """Return column `name` as float64, with NaN for an empty cell."""
    column = decode_scalars(table[name])
    try:
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = normalize_ids(column)
            if not pc.any(pc.match_substring(column, ".")).as_py():  # a comma may be the decimal separator
                column = pc.replace_substring(column, ",", ".")
        return column.cast(pa.float64()).to_numpy()
    except pa.ArrowException as error:
        raise InputError(f"{source}: column {name!r} must contain numbers ({error})") from None


def to_json_strings(values: list[Any]) -> pa.Array:
    """Return a string array for `values` of mixed types, with the non-strings serialized as JSON."""
    return pa.array([value if isinstance(value, str | None) else dump_json(value) for value in values], pa.string())


def set_column(table: pa.Table, name: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return `table` with column `name` replaced or appended."""
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, column)
    return table.append_column(name, column)


def get_text_values(table: pa.Table, name: str) -> list[str]:
    """Return column `name` as strings, with "" for a null cell or a missing column."""
    if name not in table.column_names:
        return [""] * len(table)
    return [text or "" for text in decode_scalars(table[name]).cast(pa.large_string()).to_pylist()]


def factorize_values(values: pa.ChunkedArray) -> np.ndarray:
    """Return the index of each of `values` among the unique values, in order of first occurrence."""
    return pc.index_in(values, values.unique()).to_numpy()
