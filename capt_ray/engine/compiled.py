"""Fuses the elementwise operations of an inference backbone with `torch.compile`.

Layers have the same structure, so one compiled graph serves many layers.
"""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from capt_ray.config.options import InferenceOptions
from capt_ray.engine.architectures import estimate_layer_parameter_count, get_layers
from capt_ray.engine.attention import Attention, BlockAttention
from capt_ray.engine.backbone import Backbone, compute_label_losses
from capt_ray.engine.dynamo import compile_function
from capt_ray.engine.optimization import SharedLayer

# Rows times parameters above which compilation amortizes its cost: about five minutes on a CPU, and one on a GPU.
MIN_COMPILE_WORK = {"cpu": 2e12, "cuda": 1.5e14}


_thread_state = threading.local()


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softcap: float | None
) -> Tensor:
    return _thread_state.attention(query, key, value, scale, window, softcap).contiguous()


# Two ways to make attention opaque to the compiler, which would otherwise compile one graph per pack. A custom operator
# keeps the layer in a single graph, which is faster, but flex_attention cannot run inside a custom operator.
_attend_as_operator = torch.library.custom_op("capt_ray::attend", _attend, mutates_args=())
_attend_as_operator.register_fake(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))
_attend_with_graph_break = torch.compiler.disable(_attend)


def _run_layer(
    compiled_function: Callable[..., Tensor], *arguments: Any, pack_attention: Attention, **keyword_arguments: Any
) -> Tensor:
    _thread_state.attention = pack_attention
    opaque_attention = _attend_as_operator if isinstance(pack_attention, BlockAttention) else _attend_with_graph_break
    return compiled_function(*arguments, pack_attention=opaque_attention, **keyword_arguments)


def should_compile(
    options: InferenceOptions, configs: Iterable[PreTrainedConfig], row_count: float, device_type: str
) -> bool:
    if options.compile is not None:
        return options.compile
    # Without compilation, torchao's quantized matrix multiplications are slower than unquantized ones.
    return options.quantize != "none" or any(
        is_compilation_amortized(config, row_count, device_type) for config in configs
    )


def is_compilation_amortized(config: PreTrainedConfig, row_count: float, device_type: str) -> bool:
    """Return whether `row_count` rows are enough work to amortize compilation.

    The result depends on sizes and not on timings: compilation changes rounding, and a rerun must be reproducible.
    """
    return row_count * estimate_layer_parameter_count(config) > MIN_COMPILE_WORK[device_type]


def compile_backbone(backbone: Backbone) -> None:
    """Wrap the layers and the loss function of a packed `backbone`. They compile during the next forward pass."""
    if not backbone.is_packed:
        return
    # The last layer is excluded: its MLP is patched in each forward pass to run only at the requested nodes.
    for layer in get_layers(backbone.transformer)[:-1]:
        module = layer.layer if isinstance(layer, SharedLayer) else layer
        if "forward" not in vars(module):  # a shared layer is visited once per model
            # Replace `forward` instead of wrapping the module, whose hooks move inputs between GPUs and must still run.
            module.forward = partial(_run_layer, _compile_with_dynamic_dimension(module.forward, dynamic_dimension=1))
    backbone.loss_function = _compile_with_dynamic_dimension(compute_label_losses, dynamic_dimension=0)


def _compile_with_dynamic_dimension(function: Callable[..., Tensor], dynamic_dimension: int) -> Callable[..., Tensor]:
    """Return `function` compiled for any size of `dynamic_dimension` in its tensor arguments."""
    compiled_function = compile_function(function)

    # On a node without a C++ compiler the function runs in eager mode, and torch logs a warning.
    @torch._dynamo.config.patch(suppress_errors=True)
    def run_compiled(*arguments: Any, **keyword_arguments: Any) -> Tensor:
        tree_map_only(
            Tensor,
            lambda tensor: torch._dynamo.maybe_mark_dynamic(tensor, dynamic_dimension),
            (arguments, keyword_arguments),
        )
        return compiled_function(*arguments, **keyword_arguments)

    return run_compiled
