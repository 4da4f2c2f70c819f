"""A cache of computed losses, keyed by a hash of each row's tokens.

For fixed models a loss depends only on the tokens, so entries stay valid if rows are resharded or reordered.
"""

import hashlib
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capt_ray.data.writers import RowWriter, write_table
from capt_ray.errors import CaptRayError
from capt_ray.storage.location import Location

KEY_BYTES = 16
KEY_DTYPE = f"S{KEY_BYTES}"
# Limits on the results that a killed run loses, in addition to the blocks in flight.
MAX_UNSAVED_FRACTION = 0.01
SAVE_INTERVAL_SECONDS = 30


def compute_token_keys(columns: Sequence[pa.ChunkedArray]) -> np.ndarray:
    """Return one cache key per row of the binary `columns`."""
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    serialized_rows = (b"".join(len(cell).to_bytes(8) + cell for cell in row) for row in rows)
    return np.array([hashlib.sha256(row).digest()[:KEY_BYTES] for row in serialized_rows], KEY_DTYPE)


class LossCache(NamedTuple):
    keys: np.ndarray
    """Unique, in ascending order."""
    losses: np.ndarray
    """Shape [model_count, key_count]."""

    @classmethod
    def from_files(cls, files: Iterable[Location], columns: Sequence[str]) -> Self:
        keys = [np.empty(0, KEY_DTYPE)]
        losses = [np.empty((len(columns), 0), np.float32)]
        for table in _read_complete_files(files):
            column = table["key"].combine_chunks()
            keys.append(np.frombuffer(column.buffers()[1], KEY_DTYPE, len(column)))
            losses.append(np.array([table[name].to_numpy() for name in columns]))
        unique_keys, first_indices = np.unique(np.concatenate(keys), return_index=True)
        return cls(unique_keys, np.concatenate(losses, axis=1)[:, first_indices])

    def get_losses(self, keys: np.ndarray) -> np.ndarray:
        """Return the losses of `keys`, with NaN for a cache miss."""
        if not len(self.keys):
            return np.full((len(self.losses), len(keys)), np.nan, np.float32)
        indices = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indices] == keys, self.losses[:, indices], np.float32("nan"))


def _read_complete_files(files: Iterable[Location]) -> Iterator[pa.Table]:
    for file in files:
        with suppress(pa.ArrowInvalid):  # a file truncated by a kill or a full disk has no footer
            yield pq.read_table(pa.py_buffer(file.read_bytes()))


class LossCacheWriter:
    """Writes every row's losses to `output_directory`, and new losses to `journal_directory`.

    The former is for later runs, and the latter for resuming this one.
    """

    def __init__(
        self,
        previous_files: Iterable[Location],
        journal_directory: Location,
        output_directory: Location,
        row_count: int,
        columns: Sequence[str],
    ):
        for file in previous_files:  # the output will replace them, and a kill at that point must not lose them
            file.copy_to(journal_directory / file.name)
        self.cache = LossCache.from_files(
            (journal_directory / name for name in journal_directory.list_files()), columns
        )
        self._columns = columns
        self._journal_directory = journal_directory
        self._output_writer = RowWriter(output_directory)
        self._row_count = row_count
        self._unsaved_tables: list[pa.Table] = []
        self._last_save_time = time.monotonic()

    def add_losses(self, keys: np.ndarray, losses: Sequence[np.ndarray], is_new: np.ndarray) -> None:
        column = pa.Array.from_buffers(pa.binary(KEY_BYTES), len(keys), [None, pa.py_buffer(keys.tobytes())])
        table = pa.table({"key": column, **dict(zip(self._columns, losses, strict=True))})
        self._output_writer.write(table)
        if is_new.any():
            self._unsaved_tables.append(table.filter(is_new))
        has_interval_elapsed = time.monotonic() - self._last_save_time > SAVE_INTERVAL_SECONDS
        if has_interval_elapsed or sum(map(len, self._unsaved_tables)) >= MAX_UNSAVED_FRACTION * self._row_count:
            self._flush_journal()

    def _flush_journal(self) -> None:
        if self._unsaved_tables:
            write_table(pa.concat_tables(self._unsaved_tables), self._journal_directory / f"{uuid.uuid4().hex}.parquet")
        self._unsaved_tables = []
        self._last_save_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with suppress(CaptRayError):  # a write error must not mask the exception that ended the run
            self._flush_journal()
        if not error_type:
            self._output_writer.flush()
