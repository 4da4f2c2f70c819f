"""Reads CSV and other delimited text, detecting the delimiter and the header. Every column has the string type."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from capt_ray.data.columns import HEADER_COLUMNS, canonicalize_names, normalize_column_name
from capt_ray.data.files import MAX_LINE_LENGTH, OpenedFile, ReadOptions, iterate_chunks, iterate_lines, open_text
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.location import Location

HEADER_SEARCH_LINE_COUNT = 30
DELIMITERS = (",", ";", "\t", "|")
# Patterns for metadata lines above the header. `TITLE_VALUE` distinguishes `Title,Sales of May` from a header.
METADATA_KEY = re.compile(r"#.*|.*:")
TITLE_KEY = re.compile(r"title|report|export(ed)?|generated|created", re.IGNORECASE)
TITLE_VALUE = re.compile(r"\d{4}|\S\s+\S+\s+\S")
QUOTING_HINT = 'A cell that contains the delimiter, a line break or a quote must be "quoted", with quotes doubled.'


class Record(NamedTuple):
    cells: list[str]
    delimiter: str
    first_line: int
    last_line: int


def open_csv(file: Location, options: ReadOptions) -> OpenedFile:
    delimiters = [options.delimiter] if options.delimiter else DELIMITERS
    samples = {delimiter: _sample_records(file, options.encoding, delimiter) for delimiter in delimiters}
    if not any(samples.values()):
        return pa.schema([]), []
    if options.column_names:
        header = _create_header(samples, list(options.column_names), file)
    else:
        header = _find_header(samples, HEADER_COLUMNS | set(map(normalize_column_name, options.expected_columns)))
    header_names = [cell.strip() or f"column_{column_number}" for column_number, cell in enumerate(header.cells, 1)]
    names = canonicalize_names(header_names, str(file))
    return pa.schema([(name, pa.string()) for name in names]), [
        partial(_read_csv, file, options.encoding, header, names)
    ]


def _parse_records(lines: Iterable[str], delimiter: str, strict: bool, is_padded: bool) -> Iterator[Record]:
    """Yield the records in `lines`, numbered from 1. A multi-character `delimiter`, such as `::`, has no quoting."""
    if len(delimiter) > 1:
        for line_number, line in enumerate(lines, 1):
            yield Record(line.removesuffix("\n").split(delimiter), delimiter, line_number, line_number)
        return
    csv.field_size_limit(MAX_LINE_LENGTH)
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=is_padded)
    last_line = 0
    for cells in reader:
        yield Record(cells, delimiter, last_line + 1, reader.line_num)
        last_line = reader.line_num


def _sample_records(file: Location, encoding: str | None, delimiter: str) -> list[Record]:
    """Return the non-empty records that start in the first `HEADER_SEARCH_LINE_COUNT` lines."""
    records: list[Record] = []
    with open_text(file, encoding) as text, suppress(csv.Error):  # `_read_records` reports a real syntax error
        for record in _parse_records(iterate_lines(text, file), delimiter, strict=False, is_padded=delimiter != " "):
            if record.first_line > HEADER_SEARCH_LINE_COUNT and records:
                break
            if "".join(record.cells).strip():
                records.append(record)
    return records


def _create_header(samples: dict[str, list[Record]], names: list[str], file: Location) -> Record:
    """Return a header with `names` for a file that has none. Columns beyond `names` are unnamed."""
    candidates = [records for records in samples.values() if records and len(records[0].cells) >= len(names)]
    if len(candidates) > 1:
        candidates = [records for records in candidates if _count_same_width(records[0], records) == len(records) - 1]
    if len(candidates) != 1:
        first_record = next(records[0] for records in samples.values() if records)
        raise InputError(
            f"{file}, line {first_record.first_line}: expected {len(names)} or more cells, "
            f"for {format_first_values(names, 12)}, in {first_record.delimiter.join(first_record.cells)!r:.80}.\n"
            "Specify the file's delimiter with --delimiter or --items-delimiter."
        )
    first_record = candidates[0][0]
    return Record(names + [""] * (len(first_record.cells) - len(names)), first_record.delimiter, 0, 0)


def _count_same_width(header: Record, records: list[Record]) -> int:
    return sum(record.first_line > header.last_line and len(record.cells) == len(header.cells) for record in records)


def _find_header(samples: dict[str, list[Record]], expected_names: set[str]) -> Record:
    """Return the first record below any one-cell titles if the rest is rectangular; otherwise the best match."""

    def count_expected_names(record: Record) -> int:
        return sum(normalize_column_name(cell) in expected_names for cell in record.cells)

    def count_data_records(record: Record) -> int:
        return _count_same_width(record, samples[record.delimiter]) if _has_several_values(record) else 0

    def is_header_candidate(record: Record) -> bool:
        has_index_and_one_column = len(record.cells) == 2 and not record.cells[0]
        return _has_several_values(record) or has_index_and_one_column or count_expected_names(record) > 0

    candidates = sorted(
        (record for records in samples.values() for record in records), key=lambda record: record.first_line
    )
    start_line = next((record.first_line for record in candidates if is_header_candidate(record)), 0)
    below_titles = ([record for record in records if record.first_line >= start_line] for records in samples.values())
    if rectangular_samples := list(filter(_is_rectangular, below_titles)):
        records = max(rectangular_samples, key=lambda table: (count_expected_names(table[0]), len(table[0].cells)))
        best_match = max(records, key=count_expected_names)
        # A title line can be as wide as the table below it.
        is_below_titles = all(map(_is_title, records[: records.index(best_match)]))
        if is_below_titles and count_expected_names(records[0]) < 2 <= count_expected_names(best_match):
            return best_match
        return records[0]
    # A line inside a quoted cell cannot be the header, whichever delimiter is used.
    multiline_records = [
        record for record in candidates if record.last_line > record.first_line and len(record.cells) > 1
    ]
    candidates = [
        record
        for record in candidates
        if not any(span.first_line < record.first_line <= span.last_line for span in multiline_records)
    ]
    return max(
        candidates, key=count_expected_names if any(map(count_expected_names, candidates)) else count_data_records
    )


def _has_several_values(record: Record) -> bool:
    return sum(bool(cell.strip()) for cell in record.cells) > 1


def _is_title(record: Record) -> bool:
    key, *values = filter(None, map(str.strip, record.cells))
    if not values or METADATA_KEY.fullmatch(key):
        return True
    return len(values) == 1 and bool(TITLE_KEY.fullmatch(key) and TITLE_VALUE.search(values[0]))


def _is_rectangular(records: list[Record]) -> bool:
    """Return whether `records` have equal widths and a complete header. pandas leaves the index column unnamed."""
    if not records or len(cells := records[0].cells) < 2 or not all(map(str.strip, cells[1:])):
        return False
    return all(len(record.cells) == len(cells) for record in records)


def _read_csv(
    file: Location, encoding: str | None, header: Record, names: list[str], columns: list[str]
) -> Iterator[pa.Table]:
    for records in iterate_chunks(_read_records(file, encoding, header)):
        yield pa.table([pa.array(cells, pa.string()) for cells in zip(*records, strict=True)], names)


def _read_records(file: Location, encoding: str | None, header: Record) -> Iterator[list[str]]:
    column_count = len(header.cells)
    delimiter = header.delimiter
    line_number = 0

    def count_lines(lines: Iterable[str]) -> Iterator[str]:
        nonlocal line_number
        for line in lines:
            line_number += 1
            yield line

    with open_text(file, encoding) as text:
        lines = count_lines(iterate_lines(text, file))
        leading_lines = list(islice(lines, header.last_line))
        is_padded = bool(leading_lines) and f"{delimiter} " in leading_lines[-1]
        try:
            for cells, *_ in _parse_records(lines, delimiter, strict=True, is_padded=is_padded):
                if "".join(cells[column_count:]).strip():
                    raise csv.Error(f"{len(cells)} cells under a header of {column_count}")
                if delimiter == "\t" and any(_contains_tsv_records(cell, column_count) for cell in cells):
                    raise csv.Error("a cell begins with a quote, and spans complete records up to the next quote")
                if cells != header.cells and "".join(cells).strip():  # concatenated files repeat their header
                    yield cells[:column_count] + [""] * (column_count - len(cells))
        except csv.Error as error:
            raise InputError(f"{file}, line {line_number}: {error}\n{QUOTING_HINT}") from None


def _contains_tsv_records(cell: str, column_count: int) -> bool:
    """Return whether `cell` has one record's number of tabs per line break, which indicates an unescaped quote."""
    return 0 < cell.count("\n") * (column_count - 1) == cell.count("\t")
