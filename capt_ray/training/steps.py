"""One training step, evaluation or calibration, split across the ranks.

Under ZeRO every forward pass is a collective, so a rank with fewer micro-batches adds some with zero weight.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from capt_ray.engine.packing import Batch
from capt_ray.tasks.base import RowValues, TaskModel
from capt_ray.tasks.examples import Example, from_arrow
from capt_ray.tasks.forward import concatenate_outputs

MAX_CALIBRATION_CONTEXTS = 2048


class MicroBatch(NamedTuple):
    batch: Batch
    examples: list[Example]
    weights: np.ndarray


class ReferenceModel(NamedTuple):
    """The model before training, for the KL penalty."""

    model: TaskModel
    kl_weight: float

    @torch.no_grad()
    def compute_logits(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None) -> torch.Tensor:
        with self.model.backbone.hardware.autocast():
            return self.model.compute_head_outputs(batch, examples, negatives).compute_logits(slice(None))


def accumulate_gradients(
    engine: Any,
    rows: pa.Table,
    weights: np.ndarray,
    negatives: np.ndarray | None,
    min_micro_batch_count: int,
    reference: ReferenceModel | None,
) -> float:
    """Backpropagate this rank's part of a step, and return the loss of the whole step."""
    total_loss = torch.zeros((), device=engine.device)

    def backpropagate(row_losses: torch.Tensor, row_weights: np.ndarray) -> None:
        loss = row_losses @ engine.module.backbone.to_tensor(row_weights)
        engine.backward(loss * dist.get_world_size())  # DeepSpeed averages gradients over ranks
        total_loss.add_(loss.detach())

    # Column 0 weights the task loss, and column 1 the KL penalty.
    weight_pairs = np.column_stack([weights, np.ones_like(weights)]) / len(rows)
    for batch, examples, batch_weights in _create_micro_batches(
        engine, from_arrow(rows), weight_pairs, min_micro_batch_count
    ):
        backpropagate(engine(batch, examples, negatives), batch_weights[:, 0])
        if reference:
            reference_logits = reference.compute_logits(batch, examples, negatives)
            divergences = engine(batch, examples, negatives, reference_logits, method="compute_kl_divergences")
            backpropagate(divergences, reference.kl_weight * batch_weights[:, 1])
    dist.all_reduce(total_loss)
    return float(total_loss)


@torch.no_grad()
def update_model_cache(engine: Any) -> None:
    """Recompute the values that the model caches from its weights, such as item vectors."""
    if engine.module.has_item_cache:
        engine(method="update_item_cache")
        engine.empty_partition_cache()


@torch.no_grad()
def compute_row_outputs(engine: Any, examples: list[Example], method: str) -> RowValues:
    """Return the outputs of the model's `method` for all `examples`, in their order, on every rank."""
    rank_outputs = []
    # Rows are numbered from 1, because padding has the weight 0.
    for batch, batch_examples, row_numbers in _create_micro_batches(engine, examples, np.arange(len(examples)) + 1):
        outputs = {name: tensor.cpu().numpy() for name, tensor in engine(batch, batch_examples, method=method).items()}
        rank_outputs.append(outputs | {"row_number": row_numbers})
    engine.empty_partition_cache()  # ZeRO-3 has prefetched weights for a backward pass, and would reject a gather
    all_outputs: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(all_outputs, concatenate_outputs(rank_outputs))
    outputs = concatenate_outputs(all_outputs)
    order = np.argsort(outputs.pop("row_number"))[-len(examples) :]
    return {name: values[order] for name, values in outputs.items()}


@torch.no_grad()
def calibrate_model(engine: Any, label_counts: np.ndarray, rows: pa.Table) -> None:
    """Calibrate the item prior against the model's mean prediction on a sample of the contexts in `rows`."""
    distinct_examples = list({example.tokens.tobytes(): example for example in from_arrow(rows)}.values())
    sample = distinct_examples[:: math.ceil(len(distinct_examples) / MAX_CALIBRATION_CONTEXTS)]
    micro_batches = _create_micro_batches(engine, sample, np.ones(len(sample)))
    batch_sums = [
        engine(batch, method="sum_item_probabilities") * float(weights[0]) for batch, _, weights in micro_batches
    ]
    probability_sums = torch.stack(batch_sums).sum(0)
    engine.empty_partition_cache()
    dist.all_reduce(probability_sums)
    engine.module.calibrate_item_prior(label_counts, probability_sums.double().cpu().numpy(), len(sample))


def _create_micro_batches(
    engine: Any, examples: list[Example], weights: np.ndarray, min_count: int = 1
) -> list[MicroBatch]:
    """Return this rank's micro-batches, padded with zero-weight ones to the largest count of any rank."""
    model: TaskModel = engine.module
    micro_batches = [
        MicroBatch(batch, [examples[index] for index in indices[batch.rows]], weights[indices[batch.rows]])
        for indices in np.array_split(_get_rank_indices(examples), min_count)
        for batch in model.backbone.iter_batches([examples[index].tokens for index in indices])
    ]
    max_count = torch.tensor(len(micro_batches), device=engine.device)
    dist.all_reduce(max_count, dist.ReduceOp.MAX)
    shortest = min(examples, key=lambda example: len(example.tokens))
    padding = MicroBatch(next(model.backbone.iter_batches([shortest.tokens])), [shortest], np.zeros_like(weights[:1]))
    return micro_batches + [padding] * (int(max_count) - len(micro_batches))


def _get_rank_indices(examples: list[Example]) -> np.ndarray:
    """Return a contiguous range, which keeps shared prefixes together, with about equal tokens on each rank."""
    lengths = np.array([len(example.tokens) for example in examples])
    midpoints = (lengths.cumsum() - lengths / 2) / lengths.sum()
    return np.flatnonzero((midpoints * dist.get_world_size()).astype(int) == dist.get_rank())
