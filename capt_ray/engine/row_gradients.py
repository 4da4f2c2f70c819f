"""Per-row gradients of linear layers, from a single backward pass over a batch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from capt_ray.engine.hardware import copy_to_device
from capt_ray.engine.packing import Batch


def compute_row_gradients(
    layers: Mapping[str, nn.Module], batch: Batch, compute_losses: Callable[[], Tensor]
) -> dict[str, Tensor]:
    """Return the weight gradients of shape [rows, output features, input features], by layer name.

    The rows of `batch` must not share nodes. If `batch` has a single row, `compute_losses` may run additional passes.
    """
    gradients: dict[str, Tensor] = {}
    max_length = max(map(len, batch.paths))
    nodes = np.stack([path.take(np.arange(max_length), mode="clip") for path in batch.paths])
    is_token = np.arange(max_length) < np.array([[len(path)] for path in batch.paths])

    def accumulate_gradient(name: str, inputs: Tensor, output_gradient: Tensor) -> None:
        inputs = inputs.flatten(0, -2).to(output_gradient.dtype)
        output_gradient = output_gradient.flatten(0, -2)
        if len(nodes) == 1:
            gradient = (output_gradient.T @ inputs)[None]
        else:
            indices, mask = (copy_to_device(array, inputs.device) for array in (nodes.ravel(), is_token[..., None]))
            left, right = (
                factor.index_select(0, indices).view(*nodes.shape, -1) for factor in (output_gradient, inputs)
            )
            # Zeroing the padding in one factor is sufficient, so mask the smaller one.
            min(left, right, key=torch.numel).mul_(mask)
            gradient = left.mT @ right
        gradients[name] = gradients[name] + gradient if name in gradients else gradient.float()

    def register_gradient_hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # The weights do not require gradients, because the sum over rows is not needed.
        if torch.is_grad_enabled():
            output.requires_grad_().register_hook(partial(accumulate_gradient, name, inputs[0].detach()))

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(register_gradient_hook, name)))
        compute_losses().sum().backward()
    return gradients
