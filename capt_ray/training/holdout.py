"""Evaluates the model on the holdout set between training steps, and fits the retrieval memory's weights on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from capt_ray.data.rows import Rows, append_column
from capt_ray.data.splits import compute_group_indices
from capt_ray.errors import InputError
from capt_ray.tasks.base import RowValues, Task
from capt_ray.tasks.examples import ARRAY_FIELDS, Encoder, from_arrow
from capt_ray.tasks.tokenization import GROUP_COLUMN, get_example_column_name, split_valid_rows
from capt_ray.training.segments import Tokenizer
from capt_ray.training.steps import compute_row_outputs


@dataclass(frozen=True)
class TokenizedHoldout:
    examples: pa.Table
    groups: np.ndarray
    fits_memory: bool
    is_monitored: bool
    """Whether it is also evaluated during training, and not only at the end."""

    @classmethod
    def from_rows(
        cls, rows: Rows, encoders: Sequence[Encoder], tokenize: Tokenizer, fits_memory: bool, is_monitored: bool
    ) -> Self:
        tables, skip_reasons = [], []
        for block in tokenize(append_column(rows, GROUP_COLUMN, compute_group_indices(rows)), encoders):
            valid_rows, _, block_reasons = split_valid_rows(block)
            skip_reasons += block_reasons
            if len(valid_rows):
                examples = pa.Table.from_struct_array(valid_rows[get_example_column_name(encoders, 0)])
                tables.append(examples.append_column(GROUP_COLUMN, valid_rows[GROUP_COLUMN]))
        if not tables:
            raise InputError(f"{rows.name} has no valid row: {skip_reasons[0]}")
        sort_keys = [(name, "ascending") for name in (*ARRAY_FIELDS, GROUP_COLUMN)]
        table = pa.concat_tables(tables).sort_by(sort_keys).combine_chunks()
        return cls(table.drop_columns(GROUP_COLUMN), table[GROUP_COLUMN].to_numpy(), fits_memory, is_monitored)


class HoldoutResult(NamedTuple):
    row_metrics: RowValues
    memory_weights: dict[str, Any]
    """The fitted fields of the retrieval memory, if it has any."""
    stale_row_metrics: RowValues | None = None
    """Those of the model before its memory was refreshed, if its weights are unchanged."""

    def compute_means(self) -> dict[str, float]:
        return {name: float(values.mean(dtype=np.float64)) for name, values in self.row_metrics.items()}


@torch.no_grad()
def evaluate_holdout(engine: Any, task: Task, holdout: TokenizedHoldout, is_fine_tuned: bool) -> HoldoutResult:
    examples = from_arrow(holdout.examples)
    if not holdout.fits_memory:
        return HoldoutResult(
            task.compute_row_metrics(compute_row_outputs(engine, examples, "compute_eval_outputs")), {}
        )
    queries = compute_row_outputs(engine, examples, "compute_row_queries")["query"]
    if not np.isfinite(queries).all():
        return HoldoutResult({"loss": np.full(len(examples), np.nan)}, {})
    stale_row_metrics = None
    if not is_fine_tuned:  # the stale model has the same queries, so model selection needs no pass for it
        stale_row_metrics = task.compute_row_metrics(engine(examples, queries, method="rank_with_stored_memory"))
    fit = engine(examples, queries, holdout.groups, method="fit_memory")
    engine.empty_partition_cache()
    return HoldoutResult(task.compute_row_metrics(fit.eval_outputs), fit.fields, stale_row_metrics)
