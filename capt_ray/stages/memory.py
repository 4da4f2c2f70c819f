"""Encodes new rows, and adds them to a model's retrieval memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.options import InferenceOptions, MemoryOptions
from capt_ray.data.columns import normalize_ids, set_column
from capt_ray.data.recency import compute_ages_or_ties
from capt_ray.data.rows import Rows, append_column, filter_rows
from capt_ray.data.splits import KEY_COLUMNS, compute_group_indices, compute_row_keys, get_explicit_group_ids
from capt_ray.selection.criteria import compute_top_k_mask
from capt_ray.selection.ranking import read_identity_keys
from capt_ray.stages.embedding import embed_contexts
from capt_ray.stages.job import Job
from capt_ray.tasks.base import Task
from capt_ray.tasks.recommend.memory import SCHEMA, RetrievalMemory, compute_user_keys, truncate_digests
from capt_ray.tasks.recommend.memory_weights import relax_model_weights
from capt_ray.tasks.recommend.task import RecommendTask
from capt_ray.tasks.tokenization import GROUP_COLUMN, get_example_column_name, split_valid_rows

ROW_INDEX_COLUMN = "__index"
# The fingerprint of the row set that a row came from.
SOURCE_COLUMN = "__source"
# The default of option `memory_embeddings`: this fraction of a row set's distinct contexts, and at least this many.
EMBEDDED_FRACTION = 0.25
MIN_EMBEDDED_COUNT = 4096


@dataclass(frozen=True)
class MemoryUpdate:
    row_sets: Sequence[Rows]
    """The rows that the saved model's memory gains, oldest set first."""
    options: MemoryOptions
    inference: InferenceOptions
    fits_weights: bool = False
    """Whether the weights are fitted on the holdout set, with only the first set's other rows added to the memory."""

    @property
    def inputs(self) -> dict[str, Rows]:
        return {f"memory rows {number}": rows for number, rows in enumerate(self.row_sets, 1)}


def prepare_memory(
    job: Job, task: RecommendTask, update: MemoryUpdate | None, holdout: Rows | None, is_fine_tuned: bool
) -> RetrievalMemory:
    """Give `task` the memory to train with, and return the one to save. Without an `update`, neither changes."""
    memory = RetrievalMemory.load(task.sources[0].directory)
    if not update:
        return memory
    if not (max_row_count := update.options.memory_rows):
        task.memory = RetrievalMemory(SCHEMA.empty_table())
        return task.memory
    if memory.weights and not update.fits_weights:
        # New rows would change the ranking with no validation, and selected rows would bias the popularity.
        return replace(memory, rows=memory.rows[:max_row_count])
    new_rows = encode_new_rows(job, task, update)
    if is_fine_tuned:
        memory = relax_model_weights(memory)
    if holdout and update.fits_weights:
        # The holdout set may have training rows, and a stale memory has it all if it was updated on this phase before.
        labelled_holdout = Rows.from_labelled_datasets(
            {rows.fingerprint: holdout for rows in update.row_sets}, SOURCE_COLUMN
        )
        holdout_keys = np.concatenate(list(map(_compute_memory_keys, labelled_holdout.iterate_tables())))
        earlier_memory = memory.add_rows(new_rows.filter(pc.field("row_set") == 0), max_row_count)
        task.memory = earlier_memory.remove_rows("row_key", holdout_keys)
    return memory.add_rows(new_rows, max_row_count)


def encode_new_rows(job: Job, task: RecommendTask, update: MemoryUpdate) -> pa.Table:
    """Return the newest valid rows of each row set, as `RetrievalMemory.add_rows` takes them, and their `row_set`."""
    cache_key = (
        task.sources[0].full_weights.weights_fingerprint,
        *(rows.fingerprint for rows in update.row_sets),
        *update.options.get_values(MemoryOptions).values(),
    )
    if cache_key not in job.encoded_memory_rows:
        rows, ages, set_indices = _select_newest_rows(update)
        table = _tokenize_rows(job, task, rows)
        row_indices = table["index"].to_numpy()
        table = table.append_column("age", [ages[row_indices]]).append_column("row_set", [set_indices[row_indices]])
        table = _drop_copies(table.sort_by([("age", "ascending"), ("row_key", "ascending")]))
        embeddings = _embed_newest_contexts(job, task, update, rows, table)
        job.encoded_memory_rows[cache_key] = table.append_column("embedding", embeddings)
    return job.encoded_memory_rows[cache_key]


def _select_newest_rows(update: MemoryUpdate) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Return at most `memory_rows` rows of each row set, with the age and the set index of each."""
    rows = Rows.from_labelled_datasets({rows.fingerprint: rows for rows in update.row_sets}, SOURCE_COLUMN)
    rows = replace(rows, schema=pa.schema(field for field in rows.schema if not _is_nested_key(field)))
    ages = compute_ages_or_ties(update.row_sets)
    set_indices = np.repeat(np.arange(len(update.row_sets)), [rows.count for rows in update.row_sets])
    is_newest = np.zeros(len(ages), bool)
    for index, row_set in enumerate(update.row_sets):
        recency = np.where(set_indices == index, -ages, np.nan)
        count = min(row_set.count, update.options.memory_rows)
        is_newest |= compute_top_k_mask(recency, count, partial(read_identity_keys, rows))
    return (rows if is_newest.all() else filter_rows(rows, is_newest)), ages[is_newest], set_indices[is_newest]


def _tokenize_rows(job: Job, task: Task, rows: Rows) -> pa.Table:
    indexed_rows = append_column(rows, ROW_INDEX_COLUMN, np.arange(rows.count))
    indexed_rows = append_column(indexed_rows, GROUP_COLUMN, compute_group_indices(rows))
    blocks = (split_valid_rows(block)[0] for block in job.executor.tokenize_rows(indexed_rows, task.encoders))
    return pa.concat_tables(
        pa.table(
            {
                "context": pc.struct_field(block[get_example_column_name(task.encoders, 0)], "tokens"),
                "item_id": normalize_ids(block["item_id"]),
                "user_key": compute_user_keys(get_explicit_group_ids(block)),
                "row_key": _compute_memory_keys(block),
                "group": block[GROUP_COLUMN],
                "index": block[ROW_INDEX_COLUMN],
            }
        )
        for block in blocks
    )


def _drop_copies(table: pa.Table) -> pa.Table:
    """Keep one of the rows that repeat a user's event, as a retry logs them. Anonymous rows may be distinct events."""
    is_kept = table["user_key"].to_numpy() == compute_user_keys([None])
    is_kept[np.unique(table["row_key"].to_numpy(), return_index=True)[1]] = True
    return table.filter(is_kept)


def _embed_newest_contexts(
    job: Job, task: RecommendTask, update: MemoryUpdate, rows: Rows, table: pa.Table
) -> pa.Array:
    """Return an embedding or a null for each row of `table`, which is sorted newest first and indexes `rows`."""
    context_indices = table["context"].combine_chunks().dictionary_encode().indices.to_numpy()
    contexts = table.select(["index", "row_set"]).take(np.unique(context_indices, return_index=True)[1])
    is_embedded = np.zeros(rows.count, bool)
    for set_index in range(len(update.row_sets)):
        indices = contexts.filter(pc.field("row_set") == set_index)["index"].to_numpy()
        if (count := update.options.memory_embeddings) is None:
            count = max(MIN_EMBEDDED_COUNT, math.ceil(EMBEDDED_FRACTION * len(indices)))
        is_embedded[indices[:count]] = True
    embeddings = embed_contexts(job.executor, task, rows, is_embedded, update.inference)
    cells = [embeddings[index].tobytes() if index in embeddings else None for index in contexts["index"].to_pylist()]
    return pa.array(cells, pa.large_binary()).take(context_indices)


def _compute_memory_keys(table: pa.Table) -> np.ndarray:
    """Key columns are hashed as text, so that a key does not depend on the type that a file's reader infers."""
    for name in KEY_COLUMNS:
        is_present = name in table.column_names and not _is_nested_key(table.field(name))
        table = set_column(table, name, normalize_ids(table[name]) if is_present else pa.nulls(len(table)))
    # Without a time or a user, equal rows from different files are repeated events, not copies of one event.
    identities = (table[name].cast(pa.string()) for name in ("time", "user_id", "conversation_id", SOURCE_COLUMN))
    table = set_column(table, SOURCE_COLUMN, pc.coalesce(*identities))
    return truncate_digests(filter(None, compute_row_keys(table, {*KEY_COLUMNS, SOURCE_COLUMN})))


def _is_nested_key(field: pa.Field) -> bool:
    return field.name in KEY_COLUMNS and pa.types.is_nested(field.type)
