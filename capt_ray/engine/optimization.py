"""Jointly optimizes backbones for inference on the same rows.

`optimize_for_inference` shares equal lower layers, merges adapters, and then prepacks or quantizes the linear layers.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain, takewhile
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from capt_ray.engine.adapters import merge_adapters, replace_lora_layers
from capt_ray.engine.architectures import get_headless_model, get_layers, get_text_tower
from capt_ray.engine.backbone import Backbone
from capt_ray.errors import InputError

# Config keys that describe how a model was saved and do not affect its outputs.
METADATA_CONFIG_KEYS = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")


@torch.no_grad()
def optimize_for_inference(backbones: Sequence[Backbone], quantize: str = "none") -> None:
    """Convert `backbones` for inference, in place and irreversibly."""
    hardware = backbones[0].hardware
    models = nn.ModuleList(backbone.transformer for backbone in backbones)
    replace_lora_layers(models)
    # Unpacked architectures may pass more than hidden states between layers, or access layer weights directly.
    if packed_models := [backbone.transformer for backbone in backbones if backbone.is_packed]:
        share_lower_layers(packed_models)
    merge_adapters(models)
    for parameter in models.requires_grad_(False).parameters():  # buffers keep rotary frequencies exact
        parameter.data = parameter.data.to(hardware.dtype)
    if quantize == "none":
        prepack_weights(nn.ModuleList(packed_models), hardware.pack_tokens)
    else:
        quantize_layers(nn.ModuleList(map(get_layers, models)), quantize, hardware.device)


class _OutputCache:
    """The output of the last shared layer, and the attention object of the pack that produced it."""

    pack_attention: object = None
    states: Tensor


class SharedLayer(nn.Module):
    """A layer that several models share. The first model runs it on a pack; the others get the cached output."""

    def __init__(self, layer: nn.Module, output_cache: _OutputCache, is_last: bool):
        super().__init__()
        self.layer = layer
        self._output_cache = output_cache
        self._is_last = is_last

    @property
    def attention_type(self) -> Any:
        """ModernBERT reads this from each layer, to choose its rotary embedding."""
        return self.layer.attention_type

    def forward(self, *arguments: Any, pack_attention: object, **keyword_arguments: Any) -> Tensor:
        if self._output_cache.pack_attention is pack_attention:
            return self._output_cache.states
        states: Tensor = self.layer(*arguments, pack_attention=pack_attention, **keyword_arguments)
        if self._is_last:
            self._output_cache.pack_attention = pack_attention
            self._output_cache.states = states
        return states


def share_lower_layers(models: Sequence[PreTrainedModel]) -> None:
    """Share the lower layers of `models[0]` with each other model whose lower layers are equal."""
    first_model, *other_models = models
    equal_counts = {model: count for model in other_models if (count := _count_equal_layers(first_model, model))}
    shared_count = min(equal_counts.values(), default=0)
    output_cache = _OutputCache()
    for index in range(shared_count):
        layer = SharedLayer(get_layers(first_model)[index], output_cache, is_last=index == shared_count - 1)
        for model in (first_model, *equal_counts):
            get_layers(model)[index] = layer


def count_shared_layers(model: nn.Module) -> int:
    return sum(isinstance(module, SharedLayer) for module in model.modules())


def _count_equal_layers(first: PreTrainedModel, second: PreTrainedModel) -> int:
    configs = [
        {key: value for key, value in model.config.to_dict().items() if key not in METADATA_CONFIG_KEYS}
        for model in (first, second)
    ]
    if configs[0] != configs[1] or not _has_equal_state(_get_non_layer_modules(first), _get_non_layer_modules(second)):
        return 0
    # The last layer is never shared, because its MLP may run only at the requested nodes.
    pairs = zip(get_layers(first)[:-1], get_layers(second)[:-1], strict=True)
    return len(list(takewhile(lambda pair: not _exports_keys(pair[0]) and _has_equal_state(*pair), pairs)))


def _exports_keys(layer: nn.Module) -> bool:
    """Return whether later layers read this layer's keys and values, as in Gemma 4, so that each model must run it."""
    return any(getattr(module, "store_full_length_kv", False) for module in layer.modules())


def _get_non_layer_modules(model: PreTrainedModel) -> nn.Module:
    """Return the embeddings and any final normalization of `model`."""
    layers = get_layers(model)
    tower = get_headless_model(get_text_tower(model))
    children = {name: child for name, child in tower.named_children() if name != "pooler"}
    return nn.ModuleDict({name: child for name, child in children.items() if layers not in set(child.modules())})


def _has_equal_state(first: nn.Module, second: nn.Module) -> bool:
    # The output of a peft layer also depends on attributes outside its state dict. For a `ParamWrapper`, which adapts
    # the experts of a mixture, that is only its scaling.
    peft_layers = [
        [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)] for model in (first, second)
    ]
    if any(type(layer) is not ParamWrapper for layer in chain(*peft_layers)):
        return False
    first_scalings, second_scalings = ([layer.scaling for layer in layers] for layers in peft_layers)
    if first_scalings != second_scalings:
        return False
    first_state = first.state_dict(keep_vars=True)
    second_state = second.state_dict(keep_vars=True)
    return first_state.keys() == second_state.keys() and all(
        first_state[name] is second_state[name] or torch.equal(first_state[name], second_state[name])
        for name in first_state
    )


def should_use_onednn(weight: Tensor) -> bool:
    """Return whether to use oneDNN. On AMD CPUs it has twice the float32 throughput of MKL, torch's default."""
    if weight.device.type != "cpu" or torch.is_grad_enabled() or not torch.backends.mkldnn.is_available():
        return False
    return weight.dtype == torch.float32 or (
        weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (
        _apply_onednn_linear(inputs, weight, bias)
        if should_use_onednn(weight)
        else nn.functional.linear(inputs, weight, bias)
    )


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


# The compiler accepts the oneDNN operator only with a constant weight, so it would compile each layer separately.
_opaque_linear = torch.library.custom_op("capt_ray::linear", _apply_onednn_linear, mutates_args=())
_opaque_linear.register_fake(lambda inputs, weight, bias: inputs.new_empty(*inputs.shape[:-1], weight.shape[0]))


class PrepackedLinear(nn.Module):
    """A linear layer with its weight in oneDNN's blocked layout, which avoids a reorder in every call."""

    def __init__(self, prepacked_weight: Tensor, bias: Tensor | None):
        super().__init__()
        self.prepacked_weight = prepacked_weight
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        apply_operator = _opaque_linear if torch.compiler.is_compiling() else _apply_onednn_linear
        return apply_operator(inputs, self.prepacked_weight, self.bias)


def _group_linear_layers(models: nn.Module, *layer_types: type[nn.Module]) -> list[list[tuple[nn.Module, str]]]:
    """Return `(parent, name)` of each replaceable layer of `layer_types`, grouped by shared weight."""
    peft_layers = (module for module in models.modules() if isinstance(module, BaseTunerLayer))
    peft_weight_pointers = {parameter.data_ptr() for layer in peft_layers for parameter in layer.parameters()}
    locations: dict[int, list[tuple[nn.Module, str]]] = {}
    for parent in models.modules():
        for name, layer in parent.named_children():
            if type(layer) in layer_types:
                locations.setdefault(layer.get_parameter("weight").data_ptr(), []).append((parent, name))
    return [group for pointer, group in locations.items() if pointer not in peft_weight_pointers]


def prepack_weights(models: nn.Module, pack_tokens: int) -> None:
    for locations in _group_linear_layers(models, nn.Linear, Conv1D):
        layer = getattr(*locations[0])
        if should_use_onednn(layer.weight):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            prepacked_weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), pack_tokens)
            for parent, name in locations:
                setattr(parent, name, PrepackedLinear(prepacked_weight, getattr(parent, name).bias))


def validate_torchao_installed() -> None:
    if not find_spec("torchao"):
        raise InputError("option 'quantize' requires torchao; in the checkout, run: pip install '.[quantize]'")


def quantize_layers(layers: nn.Module, quantization_type: str, device: torch.device) -> None:
    """Quantize with per-token and per-output-channel scales, so that a row's loss is independent of its batch."""
    validate_torchao_installed()
    from torchao import quantization

    if quantization_type == "fp8" and (device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)):
        raise InputError("quantize='fp8' requires a GPU with compute capability 8.9 or higher; try quantize='int8'")
    config = (
        quantization.Float8DynamicActivationFloat8WeightConfig(quantization.PerRow(), set_inductor_config=False)
        if quantization_type == "fp8"
        else quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    )
    if not (groups := _group_linear_layers(layers, nn.Linear)):
        raise InputError("option 'quantize' has no effect on this architecture")
    for locations in groups:
        first_layer, *tied_layers = (getattr(*location) for location in locations)
        quantization.quantize_(first_layer, config)
        for layer in tied_layers:
            layer.weight = first_layer.weight
