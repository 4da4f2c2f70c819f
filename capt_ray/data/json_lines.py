"""Reads JSON Lines files, and JSON files that contain one array of objects."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import pyarrow as pa

from capt_ray.data.columns import canonicalize_names, to_json_strings
from capt_ray.data.files import (
    MAX_LINE_LENGTH,
    MAX_NESTING_DEPTH,
    TOO_DEEP_MESSAGE,
    TOO_LONG_MESSAGE,
    OpenedFile,
    ReadOptions,
    iterate_chunks,
    iterate_lines,
    open_text,
    wrap_read_errors,
)
from capt_ray.data.json_values import (
    DECODER,
    build_array,
    build_column,
    infer_field,
    infer_type,
    is_json,
    mark_absent,
    merge_fields,
    replace_surrogates,
)
from capt_ray.data.readers import make_uninterpreted_exact
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.location import Location

FORMAT_MESSAGE = "must be one JSON object per line, or one array of objects"
WHITESPACE = re.compile(r"[ \t\r\n]*")
# Every top-level key is a column in every row. Beyond this many, at least MIN_DENSITY of the cells must be present.
MAX_SPARSE_COLUMNS = 1000
MIN_DENSITY = 0.1
# The decoder reports a truncated literal or escape sequence at its start, at most this far from the truncation.
MAX_TOKEN_LENGTH = 16


def read_json_records(file: Location, encoding: str | None = None) -> Iterator[dict[str, Any]]:
    with open_text(file, encoding) as text:
        is_array = text.read(1024).lstrip().startswith("[")
    with open_text(file, encoding) as text:
        yield from _ArrayReader(text, file) if is_array else _read_lines(text, file)


def _read_lines(text: IO[str], file: Location) -> Iterator[dict[str, Any]]:
    for line_number, line in enumerate(iterate_lines(text, file), 1):
        if not line.strip():
            continue
        try:
            record = DECODER.decode(line)
        except RecursionError:
            raise InputError(f"{file}, line {line_number}: {TOO_DEEP_MESSAGE}") from None
        except ValueError as error:
            reason = "one object spans several lines" if line.strip() == "{" else getattr(error, "msg", error)
            raise InputError(f"{file}, line {line_number}: {FORMAT_MESSAGE} ({reason})") from None
        if message := _get_record_error(record, line):
            raise InputError(f"{file}, line {line_number}: {message}")
        yield record


class _ArrayReader:
    """Streams the elements of a JSON array, with at most twice the row limit in memory."""

    def __init__(self, text: IO[str], file: Location):
        self._text = text
        self._file = file
        self._buffer = ""
        self._offset = 0
        self._discarded_line_count = 0
        self._is_exhausted = False

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._consume("[")
        if not self._consume("]"):
            yield self._decode_record()
            while self._consume(","):
                yield self._decode_record()
            if not self._consume("]"):
                raise self._create_error(f"{FORMAT_MESSAGE} (Expecting ',' or ']')", self._offset)
        self._skip_whitespace()
        if self._offset < len(self._buffer):
            raise self._create_error(f"{FORMAT_MESSAGE} (Extra data)", self._offset)

    def _skip_whitespace(self) -> None:
        """Skip whitespace, and buffer more than `MAX_LINE_LENGTH` unread characters or the rest of the file."""
        while True:
            self._offset = WHITESPACE.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._is_exhausted or len(self._buffer) - self._offset > MAX_LINE_LENGTH:
                return
            self._discarded_line_count += self._buffer.count("\n", 0, self._offset)
            block = self._text.read(MAX_LINE_LENGTH)
            self._buffer = self._buffer[self._offset :] + block
            self._offset = 0
            self._is_exhausted = not block

    def _consume(self, token: str) -> bool:
        self._skip_whitespace()
        if not self._buffer.startswith(token, self._offset):
            return False
        self._offset += len(token)
        return True

    def _decode_record(self) -> dict[str, Any]:
        self._skip_whitespace()
        start = self._offset
        try:
            record, self._offset = DECODER.raw_decode(self._buffer, start)
        except RecursionError:
            raise self._create_error(TOO_DEEP_MESSAGE, start) from None
        except json.JSONDecodeError as error:
            is_truncated = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - MAX_TOKEN_LENGTH
            if is_truncated and not self._is_exhausted:
                raise self._create_error(f"a row is {TOO_LONG_MESSAGE}", start) from None
            raise self._create_error(f"{FORMAT_MESSAGE} ({error.msg})", error.pos) from None
        except ValueError as error:
            raise self._create_error(f"{FORMAT_MESSAGE} ({error})", start) from None
        if self._offset - start > MAX_LINE_LENGTH:
            raise self._create_error(f"a row is {TOO_LONG_MESSAGE}", start)
        if message := _get_record_error(record, self._buffer[start : self._offset]):
            raise self._create_error(message, start)
        return dict(record)

    def _create_error(self, message: str, offset: int) -> InputError:
        line_number = self._discarded_line_count + self._buffer.count("\n", 0, offset) + 1
        return InputError(f"{self._file}, line {line_number}: {message}")


def _get_record_error(record: object, text: str) -> str | None:
    if (
        text.count("[") + text.count("{") > MAX_NESTING_DEPTH
        and isinstance(record, dict | list)
        and _is_too_deep(record)
    ):
        return TOO_DEEP_MESSAGE
    return None if isinstance(record, dict) else FORMAT_MESSAGE


def _is_too_deep(record: dict[str, Any] | list[Any]) -> bool:
    containers: list[Any] = [record]
    for _ in range(MAX_NESTING_DEPTH + 1):
        children = (
            child for parent in containers for child in (parent.values() if isinstance(parent, dict) else parent)
        )
        if not (containers := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def open_json(file: Location, options: ReadOptions) -> OpenedFile:
    # pyarrow's JSON reader would convert date-like strings to timestamps and unify the keys of objects.
    fields: dict[str, pa.Field] = {}
    row_count = 0
    key_counts = Counter[str]()
    for records in iterate_chunks(read_json_records(file, options.encoding)):
        columns = defaultdict(list)
        for record in records:
            for key, value in record.items():
                columns[key].append(value)
        row_count += len(records)
        key_counts.update({key: len(values) for key, values in columns.items()})
        _validate_density(list(key_counts), row_count, key_counts.total(), file)
        for key, values in columns.items():
            field = infer_field(replace_surrogates(key), values)
            fields[key] = merge_fields(fields[key], field) if key in fields else field
    for key, field in fields.items():
        fields[key] = make_uninterpreted_exact(mark_absent(field) if key_counts[key] < row_count else field, options)
    names = canonicalize_names([field.name for field in fields.values()], str(file))
    fields = {key: field.with_name(name) for (key, field), name in zip(fields.items(), names, strict=True)}
    return pa.schema(fields.values()), [partial(_read_json, file, options.encoding, fields)]


def _validate_density(keys: list[str], row_count: int, cell_count: int, file: Location) -> None:
    if len(keys) > MAX_SPARSE_COLUMNS and cell_count < MIN_DENSITY * len(keys) * row_count:
        raise InputError(
            f"{file} has {len(keys):,} distinct top-level keys that most rows lack, "
            f"such as {format_first_values(keys[-2:])}; each would be a column, so nest them under one key"
        )


def _read_json(
    file: Location, encoding: str | None, fields: dict[str, pa.Field], columns: list[str]
) -> Iterator[pa.Table]:
    selected = {key: field for key, field in fields.items() if field.name in columns}
    if not selected:  # one column is needed to preserve the row count
        selected = dict(list(fields.items())[:1])
    for records in iterate_chunks(read_json_records(file, encoding)):
        with wrap_read_errors(file):
            arrays = [build_column(records, key, field) for key, field in selected.items()]
        yield pa.table(arrays, schema=pa.schema(selected.values()))


def build_text_column(values: list[Any]) -> pa.Array:
    """Return chats or texts as a column that a task reads. If both occur, the chats are JSON text."""
    data_type = infer_type(values)
    return to_json_strings(replace_surrogates(values)) if is_json(data_type) else build_array(values, data_type)
