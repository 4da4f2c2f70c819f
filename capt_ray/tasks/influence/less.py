"""LESS (Xia et al., 2024): the projected Adam update for a row's LoRA gradient, at each epoch of a warm-up run."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor
from torch.nn.functional import normalize, pad

from capt_ray.engine.hardware import Hardware
from capt_ray.engine.packing import Batch, make_unshared_batches
from capt_ray.engine.row_gradients import compute_row_gradients
from capt_ray.engine.weights import make_trainable
from capt_ray.tasks.base import Task, TaskModel
from capt_ray.tasks.examples import Example
from capt_ray.tasks.forward import load_model
from capt_ray.tasks.influence.task import InfluenceModel

# The maximum total number of elements in the per-row gradients of one backward pass.
MAX_GRADIENT_ELEMENTS = 2**28


class EpochCheckpoint(NamedTuple):
    """The state of the warm-up run at the end of an epoch."""

    parameters: dict[str, np.ndarray]
    """The value of each trained parameter."""
    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    """Adam's first and second moments for each adapter weight."""
    learning_rate_fraction: float
    """The epoch's mean learning rate, divided by the sum over all epochs."""

    @property
    def nbytes(self) -> int:
        parameter_bytes = sum(array.nbytes for array in self.parameters.values())
        moment_bytes = sum(2 * first_moment.nbytes for first_moment, _ in self.moments.values())
        return parameter_bytes + moment_bytes


class RandomProjection:
    """A seeded sparse matrix of ±1, with one entry per weight. It preserves inner products in expectation."""

    def __init__(self, sizes: dict[str, int], dimension: int, seed: int, device: torch.device):
        rng = np.random.default_rng(seed)
        self._dimension = dimension
        self._signs = {
            name: torch.tensor(rng.choice([-1, 1], size), dtype=torch.int8, device=device)
            for name, size in sorted(sizes.items())
        }
        self._offsets = {name: int(rng.integers(dimension)) for name in sorted(sizes)}

    def __call__(self, name: str, gradients: Tensor) -> Tensor:
        """Return the contribution of the weight matrix `name` to the projection. `gradients` is overwritten."""
        signed_gradients = gradients.flatten(1).mul_(self._signs[name])
        if padding := -signed_gradients.shape[1] % self._dimension:
            signed_gradients = pad(signed_gradients, (0, padding))
        return signed_gradients.view(len(gradients), -1, self._dimension).sum(1).roll(self._offsets[name], 1)


class LessModel(InfluenceModel):
    def __init__(self, model: TaskModel, checkpoints: list[EpochCheckpoint], dimension: int, seed: int):
        super().__init__(model.requires_grad_(False))
        to_tensor = self.backbone.to_tensor
        fractions = [checkpoint.learning_rate_fraction for checkpoint in checkpoints]
        self._epoch_weights = to_tensor(np.array(fractions, np.float32))
        self._epoch_parameters = [
            {name: to_tensor(array) for name, array in checkpoint.parameters.items()} for checkpoint in checkpoints
        ]
        self._decayed_moments = [
            {
                name: (to_tensor(0.9 * first_moment), to_tensor(0.999 * second_moment + 1e-8))
                for name, (first_moment, second_moment) in checkpoint.moments.items()
            }
            for checkpoint in checkpoints
        ]
        self._item_caches: dict[int, Any] = {}
        sizes = {name: first_moment.size for name, (first_moment, _) in checkpoints[0].moments.items()}
        self._adapter_layers = {name: model.get_submodule(name.removesuffix(".weight")) for name in sizes}
        self._projection = RandomProjection(sizes, dimension, seed, self.backbone.hardware.device)
        self._dimension = dimension
        self._max_batch_rows = (
            1 if model.has_extra_forward_passes else max(1, MAX_GRADIENT_ELEMENTS // sum(sizes.values()))
        )

    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        unit_updates = self._compute_unit_gradients(examples, use_adam=True)
        return torch.einsum("erd,ed,e->r", unit_updates, self.validation_gradient, self._epoch_weights)

    def sum_unit_gradients(self, batch: Batch, examples: list[Example]) -> Tensor:
        return self._compute_unit_gradients(examples, use_adam=False).sum(1)

    @torch.inference_mode(False)
    def _compute_unit_gradients(self, examples: list[Example], use_adam: bool) -> Tensor:
        """Return normalized projections, of shape [epochs, rows, dimension]. Each gradient is freed once projected.

        With `use_adam`, the Adam update for a gradient is projected instead of the gradient.
        """
        hardware = self.backbone.hardware
        projections = torch.zeros(len(self._epoch_parameters), len(examples), self._dimension, device=hardware.device)
        batches = list(self._iterate_batches(examples))
        for epoch, moments in enumerate(self._decayed_moments):
            with hardware.autocast():
                self._load_epoch(epoch)
            for row_indices, batch in batches:
                batch_examples = [examples[index] for index in row_indices]
                loss_function = hardware.autocast()(partial(self.model, batch, batch_examples))
                with torch.enable_grad(), disable_input_dtype_casting(self.model):
                    gradients = compute_row_gradients(self._adapter_layers, batch, loss_function)
                total = torch.zeros(len(row_indices), self._dimension, device=hardware.device)
                while gradients:
                    name, gradient = gradients.popitem()
                    if use_adam:
                        gradient = _compute_adam_update(gradient, *moments[name])
                    total += self._projection(name, gradient)
                projections[epoch, self.backbone.to_tensor(row_indices)] = total
        return normalize(projections, dim=2)

    def _iterate_batches(self, examples: list[Example]) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield batches without prefix sharing, each with the indices of its rows in `examples`."""
        for start in range(0, len(examples), self._max_batch_rows):
            sequences = [example.tokens for example in examples[start : start + self._max_batch_rows]]
            for batch in make_unshared_batches(sequences, self.backbone.packing, self.backbone.pack_tokens):
                yield start + batch.rows, batch

    def _load_epoch(self, epoch: int) -> None:
        for name, value in self._epoch_parameters[epoch].items():
            self.model.get_parameter(name).data = value
        if self.model.has_item_cache:
            self._item_caches[epoch] = self._item_caches.get(epoch) or self.model.update_item_cache()
            self.model.item_cache = self._item_caches[epoch]


def _compute_adam_update(gradients: Tensor, first_moment: Tensor, second_moment: Tensor) -> Tensor:
    """Return each row's Adam update. The moments are already decayed, and are not updated between rows."""
    scale = torch.addcmul(second_moment, gradients, gradients, value=0.001).rsqrt_()
    return torch.add(first_moment, gradients, alpha=0.1).mul_(scale)


def load_less_model(
    checkpoints: list[EpochCheckpoint], dimension: int, seed: int, task: Task, hardware: Hardware, *_: object
) -> LessModel:
    """Load the model of `task`, which is the result of the warm-up run and therefore already has an adapter."""
    model = load_model(task, task.sources[0], hardware, hardware.dtype)
    model.backbone.model = make_trainable(model.backbone.model, lora_rank=1)
    return LessModel(model, checkpoints, dimension, seed)
