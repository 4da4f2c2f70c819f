"""Maps a user's columns, including dotted paths into nested columns, to canonical column names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from capt_ray.data.columns import (
    GENERATED_COLUMNS,
    PREDICTION_COLUMNS,
    decode_scalars,
    find_column_name,
    normalize_column_name,
    unify_schemas,
)
from capt_ray.data.files import Part
from capt_ray.data.json_values import build_array, infer_field, is_json
from capt_ray.data.rows import Rows, read_part
from capt_ray.errors import InputError, format_first_values


def validate_column_mapping(mapping: Mapping[str, str], datasets: Collection[Rows]) -> None:
    """Raise `InputError` if a source column in `mapping` is in none of `datasets`."""
    names = [name for rows in datasets for name in rows.columns]
    for canonical_name, source_name in mapping.items():
        if source_name and not find_column_name(source_name, names):
            dataset_names = " or ".join(rows.name for rows in datasets)
            raise InputError(
                f"{dataset_names} has no column {source_name!r} to read {canonical_name} from; "
                f"it has {format_first_values(names, 20)}"
            )


def resolve_source_columns(
    target_names: Collection[str], columns: Collection[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Return the source column, among `columns`, of each of `target_names` that has one.

    `mapping` takes precedence, and disables a name that it maps to "". The default is the column with the same name,
    unless `mapping` uses that column for another name.
    """
    explicit = {
        name: column
        for name, source_name in mapping.items()
        if name in target_names and (column := find_column_name(source_name, columns))
    }
    defaults = {
        name: column for name in target_names if mapping.get(name) != "" and (column := find_column_name(name, columns))
    }
    return {name: column for name, column in defaults.items() if column not in explicit.values()} | explicit


def apply_column_mapping(
    table: pa.Table, source_columns: Mapping[str, str], reserved_names: Collection[str]
) -> pa.Table:
    """Return `table` with `source_columns` renamed to their keys, followed by the other columns.

    A column in `reserved_names`, or one that a later command writes, gets the prefix `original_`.
    """
    old_names = dict(source_columns)
    for name in table.column_names:
        if name not in source_columns.values():
            is_reserved = normalize_column_name(name) in {*reserved_names, *GENERATED_COLUMNS, *PREDICTION_COLUMNS}
            new_name = get_unique_column_name(name, [*table.column_names, *old_names]) if is_reserved else name
            old_names[new_name] = name
    fields = []
    columns = []
    for name, old_name in old_names.items():
        column = table[old_name]
        columns.append(decode_scalars(column) if name in source_columns and is_json(column.type) else column)
        fields.append(table.schema.field(old_name).with_name(name).with_type(columns[-1].type))
    return pa.table(columns, schema=pa.schema(fields))


def get_unique_column_name(name: str, used_names: Collection[str]) -> str:
    """Prefix `name` with `original_` until it is not in `used_names`."""
    return get_unique_column_name(f"original_{name}", used_names) if name in used_names else name


def add_path_columns(rows: Rows, paths: Iterable[str]) -> Rows:
    """Add a column, named by its path, for each of `paths` that is not a column and has a value in some row."""
    for path in dict.fromkeys(paths):
        if find_column_name(path, rows.columns) or not (split := _split_path(path, rows)):
            continue
        root, keys = split
        fields = [infer_field(path, _extract_values(table[root], keys)) for table in rows.iterate_tables([root])]
        field = unify_schemas(pa.schema([chunk_field]) for chunk_field in fields).field(0)
        if not pa.types.is_null(field.type):
            parts = [partial(_read_with_path, part, rows.schema, rows.name, root, keys, field) for part in rows.parts]
            rows = replace(rows, schema=rows.schema.append(field), parts=parts)
    return rows


def _split_path(path: str, rows: Rows) -> tuple[str, list[str]] | None:
    """Return the nested column that `path` starts with, whose name may contain dots, and the remaining keys."""
    keys = path.split(".")
    for length in range(len(keys) - 1, 0, -1):
        if root := find_column_name(".".join(keys[:length]), rows.columns):
            data_type = rows.schema.field(root).type
            if pa.types.is_nested(data_type) or is_json(data_type):
                return root, keys[length:]
    return None


def _extract_values(column: pa.ChunkedArray, keys: list[str]) -> list[Any]:
    values = list(column.to_pylist())
    for key in keys:
        values = [_get_child(value, key) for value in values]
    return values


def _get_child(value: object, key: str) -> Any:
    if isinstance(value, dict):
        return value.get(find_column_name(key, value.keys()))
    if isinstance(value, list) and key.removeprefix("-").isdecimal() and -len(value) <= int(key) < len(value):
        return value[int(key)]
    return None


def _read_with_path(
    part: Part, schema: pa.Schema, name: str, root: str, keys: list[str], field: pa.Field, columns: list[str]
) -> Iterator[pa.Table]:
    for table in read_part(part, pa.schema(column for column in schema if column.name in (root, *columns)), name):
        yield table.append_column(field, build_array(_extract_values(table[root], keys), field.type))
