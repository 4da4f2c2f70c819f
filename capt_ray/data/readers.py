"""Reads Parquet files and the Arrow streams of Hugging Face's `save_to_disk`, and lists the interpreted columns."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from capt_ray.config.options import CATALOGUE_COLUMNS, RATING_COLUMNS
from capt_ray.data.chats import COMPANION_COLUMNS, TEMPLATE_COLUMNS, TEXT_FIELD_COLUMNS
from capt_ray.data.columns import (
    CANONICAL_COLUMNS,
    GENERATED_COLUMNS,
    canonicalize_names,
    normalize_column_name,
    rename_fields,
)
from capt_ray.data.files import CHUNK_ROW_COUNT, OpenedFile, ReadOptions, iterate_chunks, open_bytes, wrap_read_errors
from capt_ray.data.json_values import make_exact
from capt_ray.storage.location import Location

# The columns whose values some command reads. Other columns are only copied to the output.
INTERPRETED_COLUMNS = {"time", "seen"}.union(
    CANONICAL_COLUMNS,
    GENERATED_COLUMNS,
    CATALOGUE_COLUMNS,
    RATING_COLUMNS,
    TEMPLATE_COLUMNS,
    *TEXT_FIELD_COLUMNS.values(),
    COMPANION_COLUMNS,
    *COMPANION_COLUMNS.values(),
)


def open_parquet(file: Location, options: ReadOptions) -> OpenedFile:
    with wrap_read_errors(file), pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
        file_schema = parquet.schema_arrow
        partitions: list[list[int]] = []
        row_count = CHUNK_ROW_COUNT
        for row_group in range(parquet.num_row_groups):
            if row_count >= CHUNK_ROW_COUNT:
                partitions.append([])
                row_count = 0
            partitions[-1].append(row_group)
            row_count += parquet.metadata.row_group(row_group).num_rows
    source_names = dict(zip(canonicalize_names(file_schema.names, str(file)), file_schema.names, strict=True))
    return rename_fields(file_schema, source_names), [
        partial(_read_parquet, file, source_names, row_groups) for row_groups in partitions
    ]


def _read_parquet(
    file: Location, source_names: dict[str, str], row_groups: list[int], columns: list[str]
) -> Iterator[pa.Table]:
    selected_names = [name for name in columns if name in source_names] or list(source_names)[:1]
    with wrap_read_errors(file), pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
        for batch in parquet.iter_batches(CHUNK_ROW_COUNT, row_groups, [source_names[name] for name in selected_names]):
            yield pa.Table.from_batches([batch.select([source_names[name] for name in selected_names])]).rename_columns(
                selected_names
            )


def open_arrow(file: Location, options: ReadOptions) -> OpenedFile:
    with wrap_read_errors(file), open_bytes(file) as stream:
        file_schema = pa.ipc.open_stream(stream).schema
    names = canonicalize_names(file_schema.names, str(file))
    return rename_fields(file_schema, names), [partial(_read_arrow, file, names)]


def _read_arrow(file: Location, names: list[str], columns: list[str]) -> Iterator[pa.Table]:
    with wrap_read_errors(file), open_bytes(file) as stream:
        for batches in iterate_chunks(pa.ipc.open_stream(stream), 16):  # `save_to_disk` writes batches of 1,000 rows
            yield pa.Table.from_batches(batches).rename_columns(names)


def make_uninterpreted_exact(field: pa.Field, options: ReadOptions) -> pa.Field:
    """Return `field` with a lossless type if no command interprets its values."""
    is_interpreted = options.reads_any_column or normalize_column_name(field.name) in INTERPRETED_COLUMNS
    return field if is_interpreted else make_exact(field)
