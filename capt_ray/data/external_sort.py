"""External merge sort: sorted runs are written to storage, then merged one key range at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.data.files import CHUNK_ROW_COUNT
from capt_ray.storage.location import Location

PAGE_ROW_COUNT = 128
# Each range reads a page or more of every run, so the cost would be quadratic without a limit.
MAX_FAN_IN = 1024

# A row's key, run index and row index in the run. It is unique, so equal keys can be split across ranges.
SortKey = tuple[bytes, int, int]


class SortedRun(NamedTuple):
    file: Location
    first_keys: list[bytes]
    """The first key of each page."""


def write_run(table: pa.Table, key_column: str, file: Location) -> SortedRun:
    """Write `table` to `file`, sorted by the binary column `key_column`."""
    table = table.take(pc.sort_indices(table[key_column]))
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with file.create() as sink, pa.ipc.new_file(sink, table.schema, options=options) as writer:
        for start in range(0, len(table), PAGE_ROW_COUNT):
            writer.write_batch(pa.concat_batches(table.slice(start, PAGE_ROW_COUNT).to_batches()))
    return SortedRun(file, table[key_column][::PAGE_ROW_COUNT].to_pylist())


def iterate_merged_ranges(runs: Sequence[SortedRun], key_column: str) -> Iterator[Callable[[], pa.Table]]:
    """Yield picklable functions that each read about `CHUNK_ROW_COUNT` sorted rows. Every row is in exactly one."""
    pages_per_range = max(1, CHUNK_ROW_COUNT // PAGE_ROW_COUNT)
    for offset in range(0, len(runs), MAX_FAN_IN):
        merged_runs = runs[offset : offset + MAX_FAN_IN]
        page_starts_by_run = [
            [(key, run_index, page_index * PAGE_ROW_COUNT) for page_index, key in enumerate(run.first_keys)]
            for run_index, run in enumerate(merged_runs)
        ]
        range_starts = sorted(chain.from_iterable(page_starts_by_run))[::pages_per_range]
        for start, end in zip(range_starts, [*range_starts[1:], None], strict=True):
            pages = [
                (run.file, _find_pages(page_starts, start, end))
                for run, page_starts in zip(merged_runs, page_starts_by_run, strict=True)
            ]
            yield partial(_read_range, pages, key_column, start, end)


def _find_pages(page_starts: list[SortKey], start: SortKey, end: SortKey | None) -> range:
    """Return the indices of the pages that may contain rows in [`start`, `end`)."""
    first_page = max(0, bisect_right(page_starts, start) - 1)
    return range(first_page, bisect_left(page_starts, end) if end else len(page_starts))


def _read_range(pages: list[tuple[Location, range]], key_column: str, start: SortKey, end: SortKey | None) -> pa.Table:
    slices = []
    for run_index, (file, page_indices) in enumerate(pages):
        if page_indices:
            with file.filesystem.open_input_file(file.path) as source:
                table = pa.Table.from_batches(map(pa.ipc.open_file(source).get_batch, page_indices))
            keys = table[key_column].to_pylist()
            first_row = page_indices.start * PAGE_ROW_COUNT
            sort_keys = [(key, run_index, row_index) for row_index, key in enumerate(keys, first_row)]
            slices.append(table[bisect_left(sort_keys, start) : bisect_left(sort_keys, end) if end else None])
    table = pa.concat_tables(slices)
    return table.take(pc.sort_indices(table[key_column]))
