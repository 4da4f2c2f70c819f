"""GREATS (Wang et al., 2024), on the last layer, with the cosine of CAPT's Eq. 1.

A row's last-layer gradient is the sum over its labels of the outer product of the error, p - onehot, and the input.
Inner products of gradients therefore factor into inner products of errors and of inputs (the paper's "ghost" inner
products), and need neither a backward pass nor the materialized gradients.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from capt_ray.engine.hardware import Hardware
from capt_ray.engine.optimization import apply_linear
from capt_ray.engine.packing import Batch
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example
from capt_ray.tasks.influence.task import InfluenceModel

# The approximate number of labels in a chunk. All pairs in a chunk are multiplied, including those of different rows.
LABEL_CHUNK_SIZE = 128


class GreatsModel(InfluenceModel):
    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        products = [
            (errors * apply_linear(inputs, self.validation_gradient)).sum(1)
            for errors, inputs in self._iterate_gradient_factors(batch, examples)
        ]
        return self.reduce_by_row(torch.cat(products), examples, "sum")

    def sum_unit_gradients(self, batch: Batch, examples: list[Example]) -> Tensor:
        factors = self._iterate_gradient_factors(batch, examples)
        errors, inputs = next(factors)
        total = errors.T @ inputs
        for errors, inputs in factors:
            total.addmm_(errors.T, inputs)
        return total

    def _iterate_gradient_factors(self, batch: Batch, examples: list[Example]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (errors, inputs) for chunks of complete rows, scaled so that each row's gradient has unit length."""
        outputs = self.compute_head_outputs(batch, examples)
        to_tensor = self.backbone.to_tensor
        labels = np.concatenate([example.labels for example in examples]).astype(np.int64)
        row_offsets = np.cumsum([0] + [len(example.labels) for example in examples])
        row_indices = np.repeat(np.arange(len(examples)), np.diff(row_offsets))
        chunk_first_rows = np.unique(row_offsets[:-1] // LABEL_CHUNK_SIZE, return_index=True)[1]
        for start, end in pairwise([*row_offsets[chunk_first_rows].tolist(), len(labels)]):
            chunk = slice(start, end)
            inputs = outputs.inputs[chunk].float()
            errors = outputs.compute_logits(chunk).softmax(1)
            errors[to_tensor(np.arange(len(errors))), to_tensor(labels[chunk])] -= 1
            same_row_mask = to_tensor(row_indices[chunk, None] == row_indices[chunk]).float()
            squared_norms = same_row_mask @ (
                apply_linear(errors, errors) * apply_linear(inputs, inputs) * same_row_mask
            ).sum(1)
            yield errors, inputs * squared_norms.clamp(min=1e-24).rsqrt()[:, None]


def load_greats_model(task: Task, hardware: Hardware, quantize: str, should_compile: bool) -> GreatsModel:
    return GreatsModel(*task.load_inference_models(hardware, quantize, should_compile))
