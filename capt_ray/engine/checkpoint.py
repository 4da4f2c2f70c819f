"""Loads full weights through transformers, and validates that the checkpoint's tensors match the model's."""

import copy
import re
from collections.abc import Collection
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from transformers import AttentionInterface, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from capt_ray.engine.architectures import get_auto_class, is_multimodal, list_configs, list_quantization_configs
from capt_ray.engine.attention import compute_packed_attention
from capt_ray.engine.model_source import ModelSource, format_token_hint
from capt_ray.engine.packing import Packing
from capt_ray.engine.stored_adapter import is_multimodal_adapter
from capt_ray.errors import InputError, format_first_values, get_first_line

# Older versions of transformers stored these buffers in checkpoints; newer versions compute them.
CONSTANT_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.(inv_freq|position_ids)$")

AttentionInterface.register("capt_ray", compute_packed_attention)


def load_base_model(source: ModelSource, packing: Packing, dtype: torch.dtype, needs_head: bool) -> PreTrainedModel:
    """Load the full weights of `source`, or those of its base model if `source` is an adapter."""
    base = source.full_weights
    auto_class = AutoModelForImageTextToText if is_multimodal_adapter(source) else get_auto_class(base.config)
    attention: str | None
    if packing in (Packing.TREE, Packing.SEGMENTS):
        attention = "capt_ray"
    else:
        # transformers' SDPA implementation ignores `attn_logit_softcapping`.
        attention = "eager" if getattr(base.config.get_text_config(), "attn_logit_softcapping", None) else None
    try:
        model, loading_info = auto_class.from_pretrained(
            base.pretrained_name_or_path,
            config=_build_loading_config(base.config),
            revision=base.commit or "main",
            token=base.token,
            dtype=dtype,
            # Both override config.json, where they can name a kernel on the Hub.
            attn_implementation=attention,
            experts_implementation=None,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would download code from the Hub and run it
            ignore_mismatched_sizes=True,  # shape mismatches are reported below, by tensor name
            output_loading_info=True,
        )
    except OSError as error:
        hint = "" if base.location else format_token_hint(base.token)  # transformers reports a denied file as missing
        raise InputError(f"model {base.name} cannot be loaded: {get_first_line(error)}{hint}") from None
    if mismatched := sorted(name for name, *_ in loading_info["mismatched_keys"]):
        raise InputError(
            f"model {base.name} has tensors whose shapes differ from config.json: {format_first_values(mismatched)}"
        )
    head_prefix = next(
        (f"{name}." for name, module in model.named_modules() if module is model.get_output_embeddings()), ""
    )
    unused_prefixes = ("pooler.", head_prefix) if head_prefix and not needs_head else ("pooler.",)
    if missing := sorted(name for name in loading_info["missing_keys"] if not name.startswith(unused_prefixes)):
        raise InputError(
            f"model {base.name} is missing weights, which would be randomly initialized: {format_first_values(missing)}"
        )
    if unconsumed := _list_unconsumed_tensors(loading_info["unexpected_keys"], model, base.config, needs_head):
        raise InputError(
            f"model {base.name} has tensors that {type(model).__name__} does not use: {format_first_values(unconsumed)}"
        )
    if list_quantization_configs(base.config) and (unscaled := _list_unscaled_tensors(base.directory)):
        raise InputError(f"model {base.name} has FP8 tensors without their scales: {format_first_values(unscaled)}")
    return model


def _list_unscaled_tensors(directory: Path) -> list[str]:
    """Return the names of the FP8 tensors in `directory` that have no scale tensor.

    When dequantizing, transformers casts such a tensor and does not report the scale as missing.
    """
    dtypes: dict[str, str] = {}
    for path in directory.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            dtypes |= {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    return sorted(
        key
        for key, dtype in dtypes.items()
        if dtype in ("F8_E4M3", "F8_E5M2") and dtypes.keys().isdisjoint(_list_scale_names(key))
    )


def _list_scale_names(weight_name: str) -> list[str]:
    module_name = weight_name.rpartition(".")[0]
    return [f"{weight_name}_scale_inv", f"{module_name}.scale", f"{module_name}.qscale_weight"]


def _build_loading_config(stored_config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(stored_config)
    for quantization in list_quantization_configs(config):
        quantization["dequantize"] = True
    # A row's loss must not depend on its batch, and rows that share a node would share its dropout mask.
    for nested_config in list_configs(config):
        for name, value in list(vars(nested_config).items()):
            if ("drop" in name or "jitter_noise" in name) and isinstance(value, float):
                setattr(nested_config, name, 0.0)
    return config


def _list_unconsumed_tensors(
    unexpected_keys: Collection[str], model: PreTrainedModel, config: PreTrainedConfig, needs_head: bool
) -> list[str]:
    """Return the `unexpected_keys` that indicate a mismatch between the checkpoint and `model`.

    The towers of other modalities are exempt, and so is the task head unless `needs_head` is true.
    """
    model_modules = {name for parent in (model, model.base_model) for name, _ in parent.named_children()}
    keys = [key for key in unexpected_keys if not CONSTANT_BUFFER.search(key)]
    top_level_modules = {key: key.removeprefix(f"{model.base_model_prefix}.").partition(".")[0] for key in keys}
    unknown_modules = set(top_level_modules.values()) - model_modules
    if is_multimodal(config) and not is_multimodal(model.config):
        exempt_modules = unknown_modules - {"language_model", "text_model"}
    else:
        exempt_modules = unknown_modules & _list_head_modules(config) if unknown_modules and not needs_head else set()
    return sorted(key for key, module_name in top_level_modules.items() if module_name not in exempt_modules)


def _list_head_modules(config: PreTrainedConfig) -> set[str]:
    """Return the top-level module and parameter names that the checkpoint's class adds to its base model."""
    names = set[str]()
    for class_name in config.architectures or [MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(config.model_type, "")]:
        if stored_class := getattr(transformers, class_name, None):
            with torch.device("meta"):
                stored_model = stored_class(copy.deepcopy(config))
            names |= {key.partition(".")[0] for key in stored_model.state_dict()} - {stored_model.base_model_prefix}
    return names
