"""The Ray Data tasks that read and sort rows.

They may run in a new process, so this module must not import torch or transformers, which takes seconds.
"""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from capt_ray.data.external_sort import write_run
from capt_ray.data.files import Part
from capt_ray.data.rows import read_part
from capt_ray.storage.location import Location

SORT_KEY_COLUMN = "__capt_ray_key"

Reader = Callable[[], Iterable[pa.Table]]


def write_sorted_run(block: pa.Table, example_column: str, scratch_directory: Location) -> pa.Table:
    keyed_block = block.append_column(SORT_KEY_COLUMN, pc.struct_field(block[example_column], "tokens"))
    # The name is random because a retried task must not overwrite a file that has already been counted.
    run = write_run(keyed_block, SORT_KEY_COLUMN, scratch_directory / f"{uuid.uuid4().hex}.arrow")
    return pa.table({"run": [pickle.dumps(run)], "row_count": [len(block)]})


def read_sorted_range(read_range: Callable[[], pa.Table]) -> list[pa.Table]:
    return [read_range().drop_columns(SORT_KEY_COLUMN)]


def read_parts(parts: Sequence[Part], schema: pa.Schema, name: str) -> Iterator[pa.Table]:
    for part in parts:
        yield from read_part(part, schema, name)


class ReaderDatasource(Datasource):
    def __init__(self, readers: Sequence[Reader]):
        super().__init__()
        # The reader of an in-memory table holds that table, and Ray cannot send a large function with its task.
        self._reader_refs = [ray.put(reader) for reader in readers]

    def get_name(self) -> str:
        return "Rows"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ReadTask(lambda ref=ref: ray.get(ref)(), metadata) for ref in self._reader_refs]
