"""Runs a task's models on blocks of tokenized rows."""

import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from capt_ray.config.options import InferenceOptions
from capt_ray.data.loss_cache import LossCache, compute_token_keys
from capt_ray.engine.architectures import get_layers
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.optimization import count_shared_layers
from capt_ray.errors import CaptRayError
from capt_ray.tasks.base import RowValues, Task
from capt_ray.tasks.examples import ARRAY_FIELDS, compute_token_statistics, from_arrow
from capt_ray.tasks.forward import Readout, compute_finite_mask, format_non_finite_reason, run_models
from capt_ray.tasks.tokenization import drop_private_columns, get_example_column_name, split_valid_rows


@dataclass(frozen=True)
class InferenceRequest:
    options: InferenceOptions
    """With `compile` resolved."""
    readout: Readout
    loss_cache: LossCache | None = None
    """Losses that need not be computed again."""


@dataclass(frozen=True)
class BlockResult:
    rows: pa.Table
    values: list[RowValues]
    """One entry per model, aligned with `rows`. With a loss cache, the first also has `key` and `is_new`."""
    skipped_rows: pa.Table
    skip_reasons: list[str]
    counters: dict[str, float]
    engine_info: dict[str, object]


class BlockRunner:
    """Holds the loaded models for one `InferenceRequest`."""

    def __init__(self, task: Task, request: InferenceRequest, hardware: Hardware):
        self._task = task
        self._request = request
        self._hardware = hardware
        self._example_columns = [get_example_column_name(task.encoders, index) for index in range(len(task.sources))]
        is_compiled = bool(request.options.compile)
        try:
            self._models = task.load_inference_models(hardware, request.options.quantize, is_compiled)
        except torch.OutOfMemoryError:
            raise CaptRayError(f"the models do not fit in {len(hardware.devices)} GPUs; raise gpus_per_actor") from None
        transformer = self._models[0].backbone.transformer
        self._engine_info: dict[str, object] = {
            "dtype": hardware.dtype_name,
            "packing": self._models[0].backbone.packing.value,
            "layers": len(get_layers(transformer)),
            "shared_layers": count_shared_layers(transformer),
            "compiled": is_compiled and any(model.backbone.is_packed for model in self._models),
        }

    def infer_block(self, block: pa.Table) -> BlockResult:
        start_time = time.perf_counter()
        rows, skipped_rows, skip_reasons = split_valid_rows(block)
        if not len(rows):
            return BlockResult(drop_private_columns(rows), [], skipped_rows, skip_reasons, {}, self._engine_info)
        loss_cache = self._request.loss_cache
        values, token_count = (
            self._run_models(rows) if loss_cache is None else self._run_uncached_rows(rows, loss_cache)
        )

        is_finite = np.ones(len(rows), bool)
        for model, model_values in zip(self._models, values, strict=True):
            is_failed = is_finite & ~compute_finite_mask(model_values)
            if is_failed.any():
                reason = format_non_finite_reason(model)
                if self._hardware.dtype_name == "float16":
                    raise CaptRayError(reason)
                skipped_rows = pa.concat_tables([skipped_rows, drop_private_columns(rows.filter(is_failed))])
                skip_reasons += [reason] * int(is_failed.sum())
                is_finite &= ~is_failed
        counters = {
            **compute_token_statistics(pa.Table.from_struct_array(rows[self._example_columns[0]])),
            "tokens_run": token_count,
            "model_seconds": time.perf_counter() - start_time,
        }
        finite_values = [{name: array[is_finite] for name, array in model_values.items()} for model_values in values]
        result_rows = drop_private_columns(rows.filter(is_finite))
        return BlockResult(result_rows, finite_values, skipped_rows, skip_reasons, counters, self._engine_info)

    def _run_models(self, rows: pa.Table) -> tuple[list[RowValues], int]:
        examples_by_column = {column: from_arrow(rows[column]) for column in set(self._example_columns)}
        examples = [examples_by_column[column] for column in self._example_columns]
        values, token_count = run_models(self._models, examples, self._request.readout)
        self._task.rescale_losses(values, examples)
        return values, token_count

    def _run_uncached_rows(self, rows: pa.Table, loss_cache: LossCache) -> tuple[list[RowValues], int]:
        distinct_columns = dict.fromkeys(self._example_columns)
        keys = compute_token_keys(
            [pc.struct_field(rows[column], name) for column in distinct_columns for name in ARRAY_FIELDS]
        )
        losses = loss_cache.get_losses(keys)
        is_new = np.isnan(losses[0])
        token_count = 0
        if is_new.any():
            new_values, token_count = self._run_models(rows.filter(is_new))
            losses[:, is_new] = [model_values["loss"] for model_values in new_values]
        values = [{"loss": model_losses} for model_losses in losses]
        values[0] |= {"key": keys, "is_new": is_new}
        return values, token_count
