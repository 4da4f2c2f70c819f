"""LoRA adapters for inference: merged into the base weight, or kept separate if another model shares it."""

from collections import Counter

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


class FusedLoraLinear(nn.Module):
    """A LoRA layer that adds its update with one `addmm_`.

    peft makes two more passes over each output, to scale and to add the update.
    """

    def __init__(self, layer: lora.Linear):
        super().__init__()
        self.base = layer.base_layer
        self.down = nn.Parameter(layer.lora_A["default"].weight.T.contiguous())
        self.up = nn.Parameter((layer.lora_B["default"].weight.T * layer.scaling["default"]).contiguous())

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.base(inputs)
        outputs.view(-1, outputs.shape[-1]).addmm_(inputs.reshape(-1, inputs.shape[-1]) @ self.down, self.up)
        return outputs


def replace_lora_layers(model: nn.Module) -> None:
    """Replace peft's LoRA layers with `FusedLoraLinear`, or with the base layer if `lora_B` is all zeros."""
    for name, layer in list(model.named_modules()):
        # Variants such as DoRA compute a different function, so they keep peft's implementation.
        if type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None:
            is_trained = layer.lora_B["default"].weight.any()
            model.set_submodule(name, FusedLoraLinear(layer) if is_trained else layer.base_layer)


def merge_adapters(models: nn.Module) -> None:
    """Merge each adapter whose base weight no other layer uses, so that no weight is duplicated in memory."""
    use_counts = Counter(
        parameter.data_ptr() for module in models.modules() for parameter in module.parameters(recurse=False)
    )
    for parent in list(models.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, FusedLoraLinear) and use_counts[layer.base.weight.data_ptr()] == 1:
                weight = layer.base.weight
                update = layer.down.float() @ layer.up.float()
                if not isinstance(layer.base, Conv1D):
                    update = update.T
                weight.data = round_stochastically(weight + update, weight.dtype)
                setattr(parent, name, layer.base)


def round_stochastically(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` in `dtype` with unbiased, seeded rounding. Rounding to nearest would erase small updates."""
    if values.dtype == dtype:
        return values
    nearest = values.to(dtype)
    neighbor = nearest.nextafter(torch.where(values > nearest, torch.inf, -torch.inf).to(dtype))
    uniform = torch.rand(values.shape, generator=torch.Generator(values.device).manual_seed(0), device=values.device)
    return torch.where(uniform * (neighbor - nearest).abs() < (values - nearest).abs(), neighbor, nearest)
