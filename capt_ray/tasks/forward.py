"""Loads task models and runs inference on examples, returning per-row values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from capt_ray.config.options import EngineOptions
from capt_ray.engine.backbone import Backbone, run_batches
from capt_ray.engine.hardware import Hardware, detect_hardware
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import Batch
from capt_ray.engine.precision import is_bfloat16_accurate
from capt_ray.tasks.base import RowValues, Task, TaskModel
from capt_ray.tasks.examples import Example

# Computes per-row values from a model, a batch and the batch's examples.
Readout = Callable[[Any, Batch, list[Example]], dict[str, Tensor]]


def resolve_hardware(task: Task, options: EngineOptions, gpu_count: int | None = None) -> Hardware:
    """Resolve `dtype: auto` to bfloat16 only if the device supports it and every model is accurate in it."""
    hardware = detect_hardware(options, gpu_count)
    is_auto_bfloat16 = options.dtype == "auto" and hardware.dtype == torch.bfloat16
    if is_auto_bfloat16 and not all(
        is_bfloat16_accurate(source, hardware, task.needs_head) for source in task.base_models
    ):
        return replace(hardware, dtype=torch.float32)
    return hardware


def load_model(task: Task, source: ModelSource, hardware: Hardware, weights_dtype: torch.dtype) -> TaskModel:
    return task.create_model(Backbone(source, hardware, weights_dtype, task.needs_head))


def read_losses(model: TaskModel, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
    return {"loss": model(batch, examples)}


def read_eval_outputs(model: TaskModel, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
    return model.compute_eval_outputs(batch, examples)


@torch.inference_mode()
def run_models(
    models: Sequence[TaskModel], model_examples: Sequence[list[Example]], readout: Readout = read_losses
) -> tuple[list[RowValues], int]:
    """Run each model on its list in `model_examples`.

    Return each model's values, in the order of its examples, and the number of tokens that the first model processed.
    """
    # Models with identical batches process each batch consecutively, so that they can share computation on it.
    groups: dict[object, tuple[list[TaskModel], list[Example]]] = {}
    for model, examples in zip(models, model_examples, strict=True):
        group_models, _ = groups.setdefault((id(examples), model.backbone.packing), ([], examples))
        group_models.append(model)

    values_by_model: dict[TaskModel, RowValues] = {}
    group_token_counts = []
    for group_models, examples in groups.values():
        group_values, token_count = _run_model_group(group_models, examples, readout)
        values_by_model |= zip(group_models, group_values, strict=True)
        group_token_counts.append(token_count)

    for model, examples in zip(models, model_examples, strict=True):
        # A NaN propagates through the attention mask (0 * NaN), so each non-finite row is run again in isolation.
        for row_index in np.flatnonzero(~compute_finite_mask(values_by_model[model])):
            (isolated_values,), _ = _run_model_group([model], [examples[row_index]], readout)
            for name, array in values_by_model[model].items():
                array[row_index] = isolated_values[name][0]
    return [values_by_model[model] for model in models], group_token_counts[0]


def _run_model_group(
    models: Sequence[TaskModel], examples: list[Example], readout: Readout
) -> tuple[list[RowValues], int]:
    """Run `models` on the same batches of `examples`. The result has the same form as that of `run_models`."""
    backbones = [model.backbone for model in models]

    def run_batch(batch: Batch, row_indices: np.ndarray) -> tuple[int, list[dict[str, Tensor]]]:
        initial_token_count = backbones[0].processed_token_count
        outputs = [readout(model, batch, [examples[index] for index in row_indices]) for model in models]
        return backbones[0].processed_token_count - initial_token_count, outputs

    batch_results = list(run_batches(backbones, [example.tokens for example in examples], run_batch))
    example_order = np.argsort(np.concatenate([row_indices for row_indices, _ in batch_results]))
    batch_token_counts, batch_outputs = zip(*(result for _, result in batch_results), strict=True)
    model_values = []
    for model_outputs in zip(*batch_outputs, strict=True):
        tensors = {name: torch.cat([outputs[name] for outputs in model_outputs]) for name in model_outputs[0]}
        model_values.append({name: tensor.cpu().numpy()[example_order] for name, tensor in tensors.items()})
    return model_values, sum(batch_token_counts)


def concatenate_outputs(blocks: Sequence[RowValues]) -> RowValues:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def compute_finite_mask(values: RowValues) -> np.ndarray:
    """Return a mask of the rows whose floating-point values are all finite."""
    float_arrays = (array for array in values.values() if array.dtype.kind == "f")
    return np.all([np.isfinite(array.reshape(len(array), -1)).all(1) for array in float_arrays], axis=0)


def format_non_finite_reason(model: TaskModel) -> str:
    hardware = model.backbone.hardware
    hint = "; use bfloat16 or float32" if hardware.dtype == torch.float16 else ""
    return f"{model.backbone.source.name} produces a loss that is not finite in {hardware.dtype_name}{hint}"
