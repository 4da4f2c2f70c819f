"""Types, limits and I/O helpers that the file readers share."""

import csv
import io
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import IO

import pyarrow as pa

from capt_ray.errors import InputError, get_first_line
from capt_ray.storage.location import Location

CHUNK_ROW_COUNT = 16_384
MAX_LINE_LENGTH = 2**24
MAX_NESTING_DEPTH = 32
TOO_DEEP_MESSAGE = f"nests lists and objects more than {MAX_NESTING_DEPTH} deep"
TOO_LONG_MESSAGE = f"longer than the limit of {MAX_LINE_LENGTH:,} characters"
CODECS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}


@dataclass(frozen=True)
class ReadOptions:
    """User-specified options for reading a text file."""

    expected_columns: Collection[str] = ()
    """Names that help to find the header of a CSV file."""
    column_names: Sequence[str] = ()
    """The names of the leading columns of a file that has no header."""
    delimiter: str | None = None
    encoding: str | None = None
    reads_any_column: bool = False
    """Whether a column of any name may be interpreted, so that every column needs its native type."""

    @property
    def is_delimited(self) -> bool:
        return bool(self.column_names or self.delimiter)


# A picklable function that streams one partition of a dataset. It may omit columns that are not in its argument.
Part = Callable[[list[str]], Iterator[pa.Table]]
OpenedFile = tuple[pa.Schema, list[Part]]
Reader = Callable[[Location, ReadOptions], OpenedFile]


def split_codec(name: str) -> tuple[str, str | None]:
    """Return `name` without its compression suffix, in any letter case, and the codec of that suffix."""
    stem, suffix = posixpath.splitext(name)
    return (stem, CODECS[suffix.lower()]) if suffix.lower() in CODECS else (name, None)


def open_bytes(file: Location) -> pa.NativeFile:
    return file.filesystem.open_input_stream(file.path, compression=split_codec(file.name)[1])


@contextmanager
def open_text(file: Location, encoding: str | None = None) -> Iterator[IO[str]]:
    with wrap_read_errors(file, encoding), io.TextIOWrapper(open_bytes(file), encoding=encoding or "utf-8-sig") as text:
        yield text


def iterate_lines(text: IO[str], file: Location) -> Iterator[str]:
    """Yield the lines of `text`, and raise `InputError` for one that exceeds `MAX_LINE_LENGTH`."""
    for line_number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise InputError(f"{file}, line {line_number}: {TOO_LONG_MESSAGE}")
        yield line


@contextmanager
def wrap_read_errors(file: Location, encoding: str | None = None) -> Iterator[None]:
    """Convert decoding and I/O errors to an `InputError` that names `file`."""
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{file} is not {encoding or 'UTF-8'} text; save it as UTF-8, or pass its encoding to prepare table "
            "with --encoding or --items-encoding"
        ) from None
    except FileNotFoundError:
        raise InputError(f"{file}: no such file") from None
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise InputError(f"{file} cannot be read: {get_first_line(error)}") from None


def iterate_chunks[T](values: Iterable[T], chunk_size: int = CHUNK_ROW_COUNT) -> Iterator[list[T]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, chunk_size)):
        yield chunk
