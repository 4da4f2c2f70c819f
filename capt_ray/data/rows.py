"""Rows from files or memory, read as a stream of Arrow tables with one schema."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from capt_ray.data.chats import find_text_columns
from capt_ray.data.columns import (
    HEADER_COLUMNS,
    canonicalize_names,
    find_column_name,
    normalize_column_name,
    normalize_ids,
    to_json_strings,
    unify_schemas,
)
from capt_ray.data.discovery import find_data_files, find_splits, select_reader
from capt_ray.data.files import CHUNK_ROW_COUNT, MAX_NESTING_DEPTH, TOO_DEEP_MESSAGE, OpenedFile, Part, ReadOptions
from capt_ray.data.json_values import (
    DECODER,
    JSON,
    build_array,
    build_column,
    cast_json,
    contains_json,
    infer_field,
    is_json,
    is_verbatim,
    mark_absent,
    restore_records,
)
from capt_ray.data.readers import make_uninterpreted_exact
from capt_ray.errors import InputError, format_first_values, get_first_line
from capt_ray.storage.location import Location, fingerprint_files, fingerprint_values

type Transform = Callable[[pa.Table, np.ndarray], pa.Table]


@dataclass(frozen=True)
class Rows:
    """A lazily read dataset: a schema, and partitions that can be read independently."""

    name: str
    schema: pa.Schema
    parts: Sequence[Part]
    location: Location | None = None
    files: Sequence[Location] = ()

    @classmethod
    def from_tables(cls, name: str, getters: Sequence[Callable[[], pa.Table]]) -> Self:
        """Create rows with one partition per function in `getters`, which returns a local or remote in-memory table."""
        parts = [partial(_read_memory, name, getter) for getter in getters]
        return cls(name, _merge_schemas(table.schema for part in parts for table in part([])), parts)

    @classmethod
    def from_table(cls, name: str, table: pa.Table) -> Self:
        # `take` copies, so that a part sent to a worker does not reference the whole table's buffers.
        starts = range(0, len(table), CHUNK_ROW_COUNT)
        chunks = [table.take(np.arange(start, min(start + CHUNK_ROW_COUNT, len(table)))) for start in starts]
        return cls.from_tables(name, [partial(pa.table, chunk) for chunk in chunks])

    @classmethod
    def from_labelled_datasets(cls, datasets: Mapping[str, "Rows"], label_column: str) -> Self:
        """Concatenate `datasets`, with each row's key in `datasets` as the column `label_column`."""
        schemas = [rows.schema for rows in datasets.values()]
        schema = _merge_schemas([*schemas, pa.schema([(label_column, pa.string())])])
        parts = [
            partial(_read_with_constant_column, part, label_column, label)
            for label, rows in datasets.items()
            for part in rows.parts
        ]
        files = [file for rows in datasets.values() for file in rows.files]
        return cls(" and ".join(rows.name for rows in datasets.values()), schema, parts, files=files)

    @classmethod
    def from_datasets(cls, datasets: Sequence["Rows"]) -> Self:
        name = " and ".join(rows.name for rows in datasets)
        schema = _merge_schemas(rows.schema for rows in datasets)
        parts = [part for rows in datasets for part in rows.parts]
        files = [file for rows in datasets for file in rows.files]
        return cls(name, schema, parts, files=files)

    @property
    def columns(self) -> list[str]:
        return list(self.schema.names)

    def iterate_tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        schema = pa.schema([self.schema.field(name) for name in columns or self.columns])
        for part in self.parts:
            yield from read_part(part, schema, self.name)

    def read_table(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.concat_tables(self.iterate_tables(columns))

    def read_columns_ignoring_case(self, *columns: str) -> pa.Table:
        """Read `columns`, matching their names as `find_column_name` does."""
        source_names = [find_column_name(name, self.columns) or name for name in columns]
        self.validate_columns_present(*source_names)
        return self.read_table(source_names).rename_columns(columns)

    def take(self, indices: Sequence[int]) -> list[pa.Table]:
        """Return a one-row table for each of a few `indices`. Only one column of the other partitions is read."""
        row_by_index: dict[int, pa.Table] = {}
        # A float column is cheap to read for counting rows.
        count_field = next((field for field in self.schema if pa.types.is_floating(field.type)), self.schema.field(0))
        start = 0
        for part in self.parts:
            end = start + sum(map(len, read_part(part, pa.schema([count_field]), self.name)))
            if any(start <= index < end for index in indices):
                for table in read_part(part, self.schema, self.name):
                    for index in indices:
                        if start <= index < start + len(table):
                            row_by_index[index] = table.take([index - start])
                    start += len(table)
            start = end
        return [row_by_index[index] for index in indices]

    @cached_property
    def count(self) -> int:
        return sum(len(table) for table in self.iterate_tables(self.columns[:1]))

    @cached_property
    def fingerprint(self) -> str:
        if self.files:
            # Directory names may contain a partition column's values.
            directories = [
                file.parent.path.removeprefix(self.location.path)
                for file in self.files
                if self.location and file != self.location
            ]
            return fingerprint_values(fingerprint_files(self.files), directories)
        return fingerprint_values(
            self.columns,
            [hashlib.sha256(b"".join(compute_row_hashes(table))).hexdigest() for table in self.iterate_tables()],
        )

    def validate_columns_present(self, *columns: str) -> None:
        if missing_columns := [name for name in columns if name not in self.columns]:
            raise InputError(
                f"{self.name} has no column {format_first_values(missing_columns)}; "
                f"it has {format_first_values(self.columns, 12)}"
            )

    def validate_scalar_columns(self, *columns: str) -> None:
        """Raise `InputError` if one of `columns` contains lists or objects. Missing columns are ignored."""
        for name in columns:
            if name not in self.columns:
                continue
            if pa.types.is_nested(data_type := self.schema.field(name).type):
                raise InputError(f"{self.name}: column {name!r} must contain text, not {data_type!s:.60}")
            cells = next(self.iterate_tables([name]))[name].drop_null().to_pylist() if is_json(data_type) else []
            if cells and all(isinstance(cell, list | dict) for cell in cells):
                raise InputError(f"{self.name}: column {name!r} must contain text, not {cells[0]!r:.60}")

    def validate_columns_absent(self, *columns: str) -> None:
        if conflicts := [name for name in columns if name in self.columns]:
            raise InputError(
                f"{self.name} already has column {format_first_values(conflicts)}, "
                "which would be overwritten; rename it"
            )

    def validate_unique_column(self, column: str) -> None:
        """Raise `InputError` if `column` has a duplicate.

        Uses 8 bytes of memory per row: only values with equal hashes are compared as strings.
        """

        def iterate_ids() -> Iterator[str]:
            for table in self.iterate_tables([column]):
                yield from normalize_ids(table[column]).drop_null().to_pylist()

        hashes = np.fromiter(map(hash, iterate_ids()), np.int64)
        hashes.sort()
        duplicate_hashes = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        if not duplicate_hashes:
            return
        seen_values = set()
        for value in iterate_ids():
            if value in seen_values:
                raise InputError(f"{self.name}: column {column!r} contains {value!r} more than once")
            if hash(value) in duplicate_hashes:
                seen_values.add(value)


def _merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return the union of `schemas`. A text column of mixed types is a string column, whose JSON the tasks parse."""
    schema = unify_schemas(schemas)
    text_names = {"item_id", *find_text_columns(schema.names)} - {"tools"}
    return pa.schema(
        field.with_type(pa.string()) if field.name in text_names and is_json(field.type) else field for field in schema
    )


def read_part(part: Part, schema: pa.Schema, name: str) -> Iterator[pa.Table]:
    """Yield the non-empty tables of `part`, converted to `schema`. `name` identifies the dataset in errors."""
    for table in part(schema.names):
        if len(table):
            yield pa.table([_convert_column(table, field, name) for field in schema], schema=schema)


def _convert_column(table: pa.Table, field: pa.Field, name: str) -> pa.Array | pa.ChunkedArray:
    if field.name not in table.column_names:
        return pa.nulls(len(table), field.type)
    if is_json(field.type) and _should_encode_json(table.schema.field(field.name), field):
        return build_column(restore_records(table.select([field.name])), field.name, field)
    column = cast_json(table[field.name], JSON)
    if column.type == field.type:
        return column
    if contains_json(field.type):
        return build_array(column.to_pylist(), field.type)
    if pa.types.is_string(field.type) and (pa.types.is_nested(column.type) or is_json(column.type)):
        return to_json_strings(column.to_pylist())
    try:
        return column.cast(field.type)
    except pa.ArrowException as error:
        raise InputError(f"{name}: column {field.name!r} mixes types ({get_first_line(error)})") from None


def _should_encode_json(source: pa.Field, json_field: pa.Field) -> bool:
    return not is_json(source.type) or (is_verbatim(json_field) and bool(source.metadata) and not is_verbatim(source))


def _read_memory(name: str, getter: Callable[[], pa.Table], columns: list[str]) -> Iterator[pa.Table]:
    table = getter()
    table = table.rename_columns(canonicalize_names(table.column_names, name))
    for start in range(0, len(table), CHUNK_ROW_COUNT):
        yield table.slice(start, CHUNK_ROW_COUNT)


def _read_with_constant_column(part: Part, column: str, label: str | None, columns: list[str]) -> Iterator[pa.Table]:
    for table in part(columns):
        yield table.append_column(column, pa.repeat(pa.scalar(label, pa.string()), len(table)))


def compute_row_hashes(table: pa.Table) -> list[bytes]:
    """Return a hash of each row's content."""
    return [hashlib.sha256(repr(row).encode()).digest() for row in table.select(sorted(table.column_names)).to_pylist()]


def open_rows(
    source: object, option_name: str, expected_columns: Collection[str] = (), options: ReadOptions | None = None
) -> Rows:
    """Open a path or an in-memory dataset.

    `option_name` identifies `source` in errors. `expected_columns` help to find the header of a CSV file.
    """
    if options and (options.is_delimited or options.encoding) and not isinstance(source, str | Location):
        raise InputError(f"column names, a delimiter and an encoding apply to files, but {option_name} is not a path")
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")
    if pandas and isinstance(source, pandas.DataFrame):
        try:
            source = _convert_frame(source)
        except (pa.ArrowException, ValueError, RecursionError) as error:
            raise InputError(f"{option_name} cannot be converted to an Arrow table: {get_first_line(error)}") from None
    elif datasets and isinstance(source, datasets.Dataset | datasets.IterableDataset):
        batches = list(source.with_format("arrow").iter(CHUNK_ROW_COUNT))
        source = Rows.from_tables(
            option_name, [partial(pa.table, batch.take(np.arange(len(batch)))) for batch in batches]
        )
    if isinstance(source, Rows):
        rows = source
    elif isinstance(source, pa.Table):
        rows = Rows.from_table(option_name, source)
    elif isinstance(source, str | Location):
        options = replace(options or ReadOptions(), expected_columns=expected_columns)
        rows = _open_files(Location.from_path(source) if isinstance(source, str) else source, option_name, options)
    else:
        raise InputError(
            f"{option_name} must be a path, an Arrow table, a pandas DataFrame, a Ray dataset or one split of a "
            f"Hugging Face dataset, not {type(source).__name__}"
        )
    if too_deep_columns := [field.name for field in rows.schema if _exceeds_depth(field.type, MAX_NESTING_DEPTH)]:
        raise InputError(f"{rows.name}: column {too_deep_columns[0]!r} {TOO_DEEP_MESSAGE}")
    if not rows.columns or next(rows.iterate_tables(rows.columns[:1]), None) is None:
        raise InputError(f"{rows.name} contains no rows")
    return rows


def _convert_frame(frame: Any) -> pa.Table:
    """Convert a DataFrame. Lists and objects are typed as in a JSON file, since pyarrow would unify their keys."""
    json_columns = {}
    for index, (_, column) in enumerate(frame.items()):
        if column.dtype == object and any(isinstance(cell, list | dict) for cell in column):
            with suppress(TypeError):  # other Python objects are left to pyarrow
                json_columns[index] = DECODER.decode(json.dumps(column.where(column.notna(), None).tolist()))
    frame = frame.copy(deep=False)
    for index in json_columns:
        frame.isetitem(index, None)
    table = pa.Table.from_pandas(frame, preserve_index=None if any(frame.index.names) else False)
    for index, values in json_columns.items():
        field = infer_field(table.column_names[index], values)
        table = table.set_column(index, field, build_array(values, field.type))
    return table


def _exceeds_depth(data_type: pa.DataType, max_depth: int) -> bool:
    return any(
        not max_depth or _exceeds_depth(data_type.field(index).type, max_depth - 1)
        for index in range(data_type.num_fields)
    )


def _open_files(location: Location, option_name: str, options: ReadOptions) -> Rows:
    directory, files = find_data_files(location, option_name, options.is_delimited)
    opened_files = [
        _add_partition_columns(select_reader(file, options)(file, options), file, directory) for file in files
    ]
    _validate_shared_columns(files, [schema for schema, _ in opened_files], directory)
    name_by_normalized_name = {
        normalize_column_name(name): name for schema, _ in reversed(opened_files) for name in reversed(schema.names)
    }
    opened_files = [_unify_column_names(opened_file, name_by_normalized_name) for opened_file in opened_files]
    parts = [part for _, file_parts in opened_files for part in file_parts]
    schemas = [schema for schema, _ in opened_files if schema.names]
    shared_names = set.intersection(*(set(schema.names) for schema in schemas)) if schemas else set()
    fields = (field if field.name in shared_names else mark_absent(field) for field in _merge_schemas(schemas))
    schema = pa.schema(make_uninterpreted_exact(field, options) for field in fields)
    return Rows(str(location), schema, parts, location, files)


def _validate_shared_columns(files: Sequence[Location], schemas: list[pa.Schema], directory: Location) -> None:
    """Raise `InputError` for a file with no known column and none of another file's, such as one without a header."""
    names_by_file = [set(map(normalize_column_name, schema.names)) for schema in schemas]
    file_counts = Counter(name for names in names_by_file for name in names)
    recognised_names = set(map(normalize_column_name, HEADER_COLUMNS)) | {
        name for name, count in file_counts.items() if count > 1
    }
    for file, names in zip(files, names_by_file, strict=True):
        if len(files) > 1 and names and names.isdisjoint(recognised_names):
            raise InputError(
                f"{file} shares no column with the other files in {directory}; "
                f"its columns are {format_first_values(sorted(names))}. Is its header missing?"
            )


def _unify_column_names(opened_file: OpenedFile, name_by_normalized_name: dict[str, str]) -> OpenedFile:
    """Rename the columns of `opened_file` to their spelling in the first file that has them."""
    schema, parts = opened_file
    new_names = {
        name: new_name
        for name in schema.names
        if (new_name := name_by_normalized_name[normalize_column_name(name)]) not in schema.names
    }
    if len(set(new_names.values())) != len(new_names) or not new_names:
        return opened_file
    new_schema = pa.schema(field.with_name(new_names.get(field.name, field.name)) for field in schema)
    return new_schema, [partial(_read_renamed, part, new_names) for part in parts]


def _read_renamed(part: Part, new_names: dict[str, str], columns: list[str]) -> Iterator[pa.Table]:
    for table in part([*columns, *new_names]):
        yield table.rename_columns([new_names.get(name, name) for name in table.column_names])


def _add_partition_columns(opened_file: OpenedFile, file: Location, directory: Location) -> OpenedFile:
    """Add the Hive partition columns that Spark, pandas and Ray encode in directory names such as `day=2024-05-01`."""
    schema, parts = opened_file
    for segment in file.path.removeprefix(directory.path).split("/")[:-1]:
        name, separator, value = map(unquote, segment.partition("="))
        if separator and (name := canonicalize_names([name], str(file))[0]) not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
            constant = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            parts = [partial(_read_with_constant_column, part, name, constant) for part in parts]
    return schema, parts


def open_splits(directory: str) -> dict[str, Rows]:
    return {split: open_rows(location, split) for split, location in find_splits(Location.from_path(directory)).items()}


@dataclass(frozen=True)
class RowsView(Rows):
    view_fingerprint: str = ""
    """Distinguishes the view from the files that it reads."""

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_values(super().fingerprint, self.view_fingerprint)


def filter_rows(rows: Rows, mask: np.ndarray) -> Rows:
    """Return the rows at which `mask` is true."""
    return _create_view(rows, rows.schema, mask, _filter_table)


def append_column(rows: Rows, name: str, values: np.ndarray) -> Rows:
    schema = rows.schema.append(pa.field(name, pa.from_numpy_dtype(values.dtype)))
    return _create_view(rows, schema, values, partial(_append_to_table, name))


def _create_view(rows: Rows, schema: pa.Schema, values: np.ndarray, transform: Transform) -> Rows:
    first_column = pa.schema([rows.schema.field(0)])
    part_ends = np.cumsum([sum(map(len, read_part(part, first_column, rows.name))) for part in rows.parts])
    parts = [
        partial(_read_transformed, part, part_values, transform)
        for part, part_values in zip(rows.parts, np.split(values, part_ends[:-1]), strict=True)
    ]
    view_fingerprint = hashlib.sha256(values.data).hexdigest()
    if isinstance(rows, RowsView):
        view_fingerprint = fingerprint_values(rows.view_fingerprint, view_fingerprint)
    return RowsView(rows.name, schema, parts, rows.location, rows.files, view_fingerprint)


def _read_transformed(part: Part, values: np.ndarray, transform: Transform, columns: list[str]) -> Iterator[pa.Table]:
    offset = 0
    for table in part(columns):
        yield transform(table, values[offset : offset + len(table)])
        offset += len(table)


def _filter_table(table: pa.Table, mask: np.ndarray) -> pa.Table:
    return table.filter(mask)


def _append_to_table(name: str, table: pa.Table, values: np.ndarray) -> pa.Table:
    return table.append_column(name, pa.array(values))
