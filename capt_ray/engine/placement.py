"""Assigns a model's weights to devices, and deduplicates the weights that several models have in common."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from capt_ray.engine.architectures import get_layers

# Maps a parameter name to the distinct values of that parameter that are already on a device.
ParameterCache = dict[str, list[nn.Parameter]]


def assign_devices(model: nn.Module, devices: Sequence[torch.device], parameter_cache: ParameterCache) -> None:
    """Split the layers of `model` across `devices` in order, reusing equal parameters from `parameter_cache`.

    All other modules go to `devices[0]`, where a forward pass starts and ends.
    """
    layers = get_layers(model)
    layer_devices = [devices[index * len(devices) // len(layers)] for index in range(len(layers))]
    module_devices = {
        module: device for layer, device in zip(layers, layer_devices, strict=True) for module in layer.modules()
    }
    assigned_parameters: dict[Tensor, nn.Parameter] = {}
    for path, module in model.named_modules():
        device = module_devices.get(module, devices[0])
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if parameter not in assigned_parameters:  # tied weights remain a single parameter
                cached_parameters = parameter_cache.setdefault(f"{path.removesuffix('.base_layer')}.{name}", [])
                assigned_parameters[parameter] = _deduplicate_parameter(
                    nn.Parameter(parameter.data.to(device), parameter.requires_grad), cached_parameters
                )
            setattr(module, name, assigned_parameters[parameter])
    if layers and len(devices) > 1:
        for layer, device in zip(layers, layer_devices, strict=True):
            layer.register_forward_pre_hook(partial(_move_layer_inputs, device), with_kwargs=True)
        layers[-1].register_forward_hook(lambda _, __, output: _move_tensors(output, devices[0]))


def _deduplicate_parameter(parameter: nn.Parameter, cached_parameters: list[nn.Parameter]) -> nn.Parameter:
    for candidate in cached_parameters:
        if (candidate.device, candidate.dtype) == (parameter.device, parameter.dtype) and torch.equal(
            candidate, parameter
        ):
            return candidate
    cached_parameters.append(parameter)
    return parameter


def _move_layer_inputs(device: torch.device, layer: nn.Module, arguments: Any, keyword_arguments: Any) -> Any:
    return _move_tensors((arguments, keyword_arguments), device)


def _move_tensors(values: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), values)
