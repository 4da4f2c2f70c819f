"""Turns rows into the tokenized segments that training workers read, and splits each epoch into steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from capt_ray.config.options import TrainingOptions
from capt_ray.data.columns import WEIGHT_COLUMN, parse_numeric_column
from capt_ray.data.rows import Rows
from capt_ray.data.writers import SkippedRowWriter
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.packing import Tokens, get_common_prefix_length
from capt_ray.errors import InputError
from capt_ray.storage.artifacts import Result, read_manifest
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import ARRAY_FIELDS, Encoder, compute_token_statistics
from capt_ray.tasks.tokenization import get_example_column_name, split_valid_rows

Tokenizer = Callable[[Rows, Sequence[Encoder]], Iterable[pa.Table]]


@dataclass(frozen=True)
class TrainingSegment:
    """Some epochs over one set of rows, with a separate learning-rate schedule."""

    name: str
    rows: Rows
    epoch_count: int
    replay_rows: Rows | None = None
    """Rows of earlier phases, which are shuffled together with `rows`."""

    @property
    def row_sets(self) -> dict[str, Rows]:
        return {self.name: self.rows, "replayed": self.replay_rows} if self.replay_rows else {self.name: self.rows}


@dataclass(frozen=True)
class TokenizedSegment:
    """The workers of a node share one copy, in Ray's object store."""

    examples: pa.Table
    """Sorted by tokens, so that training does not depend on the input order."""
    weights: np.ndarray
    """Normalized to a mean of 1: the loss is the paper's E[I * L], at the scale that the learning rate assumes."""
    prefix_groups: np.ndarray
    epoch_count: int
    step_count: int
    tau: float


def is_weighted(rows: Rows) -> bool:
    """Return whether `rows` come from `select`. A `weight` column from another source could mean anything."""
    if WEIGHT_COLUMN not in rows.columns:
        return False
    if "importance" in rows.columns:
        return True
    manifest = read_manifest(rows.location) if rows.location else None
    return manifest is not None and manifest.get("stage") == "select"


def validate_weights(rows: Rows) -> None:
    if is_weighted(rows):
        weights = parse_numeric_column(rows.read_table([WEIGHT_COLUMN]), WEIGHT_COLUMN, rows.name)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError(f"{rows.name}: column {WEIGHT_COLUMN!r} must hold finite, non-negative numbers, not all 0")


def tokenize_segment(
    segment: TrainingSegment, task: Task, options: TrainingOptions, tokenize: Tokenizer, output_directory: Location
) -> tuple[TokenizedSegment, Result]:
    """Return the tokenized segment and its statistics. Skipped rows are recorded in `output_directory`."""
    skipped_rows = SkippedRowWriter(output_directory / "set_aside" / segment.name)
    tables = [
        table
        for rows in segment.row_sets.values()
        for table in _tokenize_with_weights(rows, task, tokenize, skipped_rows)
    ]
    skip_statistics = skipped_rows.close(sum(map(len, tables)), segment.rows.name)

    table = (
        pa.concat_tables(tables)
        .sort_by([(name, "ascending") for name in (*ARRAY_FIELDS, WEIGHT_COLUMN)])
        .combine_chunks()
    )
    sequences = (np.frombuffer(tokens.as_buffer(), np.int32) for tokens in table["tokens"])
    max_group_size = max(1, options.batch_size // task.min_groups_per_step)
    has_weights = is_weighted(segment.rows)
    tokenized = TokenizedSegment(
        examples=table.drop_columns(WEIGHT_COLUMN),
        weights=table[WEIGHT_COLUMN].to_numpy().astype(np.float32),
        prefix_groups=compute_prefix_groups(sequences, is_causal(task.sources[0].config), max_group_size),
        epoch_count=segment.epoch_count,
        step_count=segment.epoch_count * math.ceil(len(table) / options.batch_size),
        # τ samples negatives from the selected rows' items, and rows without weights were not selected.
        tau=options.tau if has_weights else 0.0,
    )
    return tokenized, {
        "rows": len(table),
        **compute_token_statistics(table),
        "max_length": task.max_length,
        "weighted": has_weights,
        "tau": tokenized.tau,
        "epochs": segment.epoch_count,
        "steps": tokenized.step_count,
        **skip_statistics,
    }


def _tokenize_with_weights(
    rows: Rows, task: Task, tokenize: Tokenizer, skipped_rows: SkippedRowWriter
) -> list[pa.Table]:
    """Weights are normalized within `rows`, since another row set may have weights from another criterion."""
    has_weights = is_weighted(rows)
    example_tables, weight_arrays = [], []
    for block in tokenize(rows, task.encoders):
        valid_rows, invalid_rows, skip_reasons = split_valid_rows(block)
        # The model directory gets deployed, so it records skipped rows by id only.
        skipped_rows.add_rows(invalid_rows.select(["id"] if "id" in invalid_rows.column_names else []), skip_reasons)
        if len(valid_rows):
            weight_arrays.append(
                parse_numeric_column(valid_rows, WEIGHT_COLUMN, rows.name) if has_weights else np.ones(len(valid_rows))
            )
            example_tables.append(pa.Table.from_struct_array(valid_rows[get_example_column_name(task.encoders, 0)]))
    if not example_tables:
        return []
    mean_weight = math.fsum(np.concatenate(weight_arrays)) / sum(map(len, weight_arrays))
    return [
        table.append_column(WEIGHT_COLUMN, pa.array(weights / mean_weight))
        for table, weights in zip(example_tables, weight_arrays, strict=True)
    ]


def compute_prefix_groups(sorted_sequences: Iterable[Tokens], is_causal_model: bool, max_group_size: int) -> np.ndarray:
    """Return a group index per sequence. Neighbours are grouped if the engine can share half of their tokens."""
    group_indices: list[int] = []
    previous_tokens = np.empty(0)
    group_index, group_size = -1, max_group_size
    for tokens in sorted_sequences:
        if is_causal_model:
            is_shared = 2 * get_common_prefix_length(previous_tokens, tokens) >= min(len(previous_tokens), len(tokens))
        else:
            is_shared = np.array_equal(previous_tokens, tokens)
        if not is_shared or group_size == max_group_size:
            group_index += 1
            group_size = 0
        group_indices.append(group_index)
        group_size += 1
        previous_tokens = tokens
    return np.array(group_indices)


def shuffle_into_steps(prefix_groups: np.ndarray, batch_size: int, generator: np.random.Generator) -> list[np.ndarray]:
    """Return the row indices of each step of one epoch. Step sizes differ by at most one row."""
    order = np.argsort(generator.permutation(prefix_groups[-1] + 1)[prefix_groups], kind="stable")
    return [np.sort(step) for step in np.array_split(order, math.ceil(len(prefix_groups) / batch_size))]
