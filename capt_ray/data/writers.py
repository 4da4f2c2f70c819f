"""Writes rows as Parquet shards or as one Parquet, JSON Lines or CSV file, and records skipped rows."""

from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from capt_ray.data.columns import SKIP_REASON_COLUMN, to_json_strings
from capt_ray.data.discovery import get_format_suffix
from capt_ray.data.files import split_codec
from capt_ray.data.json_values import dump_json, restore_records, to_file_schema, to_file_table
from capt_ray.data.rows import Rows
from capt_ray.errors import InputError
from capt_ray.storage.location import Location

SHARD_BYTES = 2**26
MAX_EXAMPLE_IDS = 5  # per skip reason
# Prefixes that a spreadsheet interprets as a formula, including the full-width forms.
FORMULA = r"^(?:[\t\r]|\s*[=+\-@\x{ff1d}\x{ff0b}\x{ff0d}\x{ff20}])"
NUMBER = r"^[+-]?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?$"


def write_table(table: pa.Table, file: Location) -> None:
    with file.create() as sink:
        pq.write_table(to_file_table(table), sink, row_group_size=16_384, compression="zstd")


class RowWriter:
    """Writes tables as Parquet shards of about `SHARD_BYTES`, buffering at most one shard."""

    def __init__(self, directory: Location):
        self.row_count = 0
        self._directory = directory
        self._buffered_tables: list[pa.Table] = []
        self._buffered_bytes = 0
        self._shard_count = 0

    def write(self, table: pa.Table) -> None:
        if len(table):
            self.row_count += len(table)
            self._buffered_tables.append(table)
            self._buffered_bytes += table.nbytes
        if self._buffered_bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._buffered_tables:
            write_table(
                pa.concat_tables(self._buffered_tables, promote_options="permissive"),
                self._directory / f"part-{self._shard_count:05}.parquet",
            )
            self._buffered_tables = []
            self._buffered_bytes = 0
            self._shard_count += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:
            self.flush()


class SkippedRowWriter:
    """Counts skipped rows by reason, and writes them to `directory` if one is specified."""

    def __init__(self, directory: Location | None = None):
        self._writer = directory and RowWriter(directory)
        self._reason_counts: Counter[str] = Counter()
        self._example_ids: dict[str, list[str]] = {}

    def add_rows(self, rows: pa.Table, reasons: list[str]) -> None:
        self._reason_counts.update(reasons)
        if "id" in rows.column_names:
            for row_id, reason in zip(rows["id"].to_pylist(), reasons, strict=True):
                if len(self._example_ids.setdefault(reason, [])) < MAX_EXAMPLE_IDS:
                    self._example_ids[reason].append(str(row_id))
        if self._writer:
            self._writer.write(rows.append_column(SKIP_REASON_COLUMN, pa.array(reasons, pa.string())))

    def close(self, valid_row_count: int, source: str) -> dict[str, Any]:
        """Flush and return the statistics for a command's result. Raise `InputError` if `valid_row_count` is 0."""
        if not valid_row_count:
            reasons = "; ".join(f"{reason} ({count:,})" for reason, count in self._reason_counts.most_common(3))
            raise InputError(f"{source} has no valid row: {reasons}")
        if self._writer:
            self._writer.flush()
        reason_summaries = [
            {"reason": reason, "rows": count, "first_ids": self._example_ids.get(reason, [])}
            for reason, count in self._reason_counts.most_common()
        ]
        return {"set_aside": self._reason_counts.total(), "set_aside_reasons": reason_summaries}


def write_rows(rows: Rows, file: Location) -> int:
    """Write `rows` in the format that the suffix of `file` selects, and return the row count."""
    if split_codec(file.name)[1] and not file.name.endswith((".gz", ".bz2", ".zst")):
        raise InputError(f"out={str(file)!r}: the compression suffix must be .gz, .bz2 or .zst, in lower case")
    with file.create_atomically() as sink:
        return WRITERS[get_format_suffix(file.name)](rows, sink)


def _write_parquet(rows: Rows, sink: pa.NativeFile) -> int:
    row_count = 0
    with pq.ParquetWriter(sink, to_file_schema(rows.schema), compression="zstd") as writer:
        for table in rows.iterate_tables():
            writer.write_table(to_file_table(table))
            row_count += len(table)
    return row_count


def _write_json_lines(rows: Rows, sink: pa.NativeFile) -> int:
    row_count = 0
    for table in rows.iterate_tables():
        sink.write("".join(f"{dump_json(record)}\n" for record in restore_records(table)).encode())
        row_count += len(table)
    return row_count


def _write_csv(rows: Rows, sink: pa.NativeFile) -> int:
    sink.write("\ufeff".encode())  # without a byte order mark, spreadsheets guess another encoding
    names = _to_csv_cells(pa.chunked_array([rows.columns])).to_pylist()
    row_count = 0
    for table in rows.iterate_tables():
        options = pyarrow.csv.WriteOptions(include_header=not row_count)
        pyarrow.csv.write_csv(pa.table(list(map(_to_csv_cells, table.columns)), names), sink, options)
        row_count += len(table)
    return row_count


def _to_csv_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as CSV cells. Text that a spreadsheet would evaluate is prefixed with an apostrophe."""
    data_type = column.type
    if pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_temporal(data_type):
        return column
    text = column if pa.types.is_string(data_type) else to_json_strings(column.to_pylist())
    is_formula = pc.and_not(pc.match_substring_regex(text, FORMULA), pc.match_substring_regex(text, NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


WRITERS: dict[str, Callable[[Rows, pa.NativeFile], int]] = {
    ".parquet": _write_parquet,
    ".jsonl": _write_json_lines,
    ".csv": _write_csv,
}
