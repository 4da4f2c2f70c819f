"""Ray Data pipelines that read, tokenize and sort rows on the cluster's CPUs."""

import math
import pickle
from collections.abc import Sequence
from functools import partial
from itertools import batched

import pyarrow as pa
import ray
from ray.data import Dataset

from capt_ray.data.external_sort import iterate_merged_ranges
from capt_ray.data.files import CHUNK_ROW_COUNT
from capt_ray.data.rows import Rows
from capt_ray.reporting.progress import Progress
from capt_ray.runtime.data_tasks import (
    SORT_KEY_COLUMN,
    Reader,
    ReaderDatasource,
    read_parts,
    read_sorted_range,
    write_sorted_run,
)
from capt_ray.storage.location import Location
from capt_ray.tasks.examples import Encoder
from capt_ray.tasks.tokenization import get_example_column_name, tokenize_table

# Smaller than Ray's default, so that workers receive a block soon after a large file is opened.
MAX_BLOCK_BYTES = 2**24


def is_small_input(rows: Rows) -> bool:
    """Return whether the driver can tokenize `rows` in less time than a Ray task takes to start."""
    return rows.count <= CHUNK_ROW_COUNT


def create_block_dataset(
    rows: Rows, encoders: Sequence[Encoder], name: str, block_rows: int, scratch_directory: Location | None
) -> Dataset:
    """Return tokenized blocks of at most `block_rows` rows. With a `scratch_directory` they are sorted globally."""
    if scratch_directory and not is_small_input(rows):
        dataset = _create_sorted_dataset(rows, encoders, name, scratch_directory)
    else:
        dataset = create_tokenized_dataset(rows, encoders, name)
    return dataset.repartition(target_num_rows_per_block=block_rows)


def create_tokenized_dataset(rows: Rows, encoders: Sequence[Encoder], name: str) -> Dataset:
    """Return `rows` with a column of examples per encoder, sorted by tokens within each chunk."""
    chunk_count = math.ceil(rows.count / CHUNK_ROW_COUNT)
    part_groups = list(batched(rows.parts, math.ceil(len(rows.parts) / chunk_count)))
    dataset = _create_dataset([partial(read_parts, parts, rows.schema, rows.name) for parts in part_groups], name)
    if chunk_count > 2 * len(part_groups):  # one task reads a large text file, but several can tokenize it
        dataset = dataset.repartition(target_num_rows_per_block=CHUNK_ROW_COUNT)
    # The reference is in a list so that Ray passes it on unresolved.
    encoder_refs = [ray.put(list(encoders))]
    return dataset.map_batches(
        tokenize_block, fn_args=(encoder_refs,), batch_size=CHUNK_ROW_COUNT, batch_format="pyarrow"
    )


def tokenize_block(table: pa.Table, encoder_refs: list[ray.ObjectRef]) -> pa.Table:
    return tokenize_table(table, ray.get(encoder_refs[0]))


def _create_sorted_dataset(rows: Rows, encoders: Sequence[Encoder], name: str, scratch_directory: Location) -> Dataset:
    """Sort externally by tokens. All rows are tokenized into `scratch_directory` before this returns."""
    written_runs = create_tokenized_dataset(rows, encoders, f"{name}: group").map_batches(
        write_sorted_run,
        fn_args=(get_example_column_name(encoders, 0), scratch_directory),
        batch_size=None,
        batch_format="pyarrow",
    )
    runs = []
    with Progress("group by prefix", rows.count, "rows") as progress:
        for record in written_runs.iter_rows():
            runs.append(pickle.loads(record["run"]))
            progress.advance(record["row_count"])
    readers = iterate_merged_ranges(runs, SORT_KEY_COLUMN)
    return _create_dataset([partial(read_sorted_range, read_range) for read_range in readers], name)


def _create_dataset(readers: Sequence[Reader], name: str) -> Dataset:
    dataset = ray.data.read_datasource(ReaderDatasource(readers), override_num_blocks=len(readers))
    dataset.set_name(name)
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    dataset.context.target_max_block_size = MAX_BLOCK_BYTES
    # Reading is faster than any model, and would otherwise fill half of the object store.
    buffer_bytes = MAX_BLOCK_BYTES * (16 + 2 * int(ray.cluster_resources().get("CPU", 0)))
    execution_options = dataset.context.execution_options
    execution_options.resource_limits = execution_options.resource_limits.copy(object_store_memory=buffer_bytes)
    return dataset
