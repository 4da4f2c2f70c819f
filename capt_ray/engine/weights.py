"""Prepares a backbone's weights for training and saves them, with or without a LoRA adapter."""

import copy
import re
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import PreTrainedModel

from capt_ray.engine.architectures import get_auto_class, get_layers, get_text_tower, is_causal, select_packing
from capt_ray.engine.checkpoint import load_base_model
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.stored_adapter import load_adapter, merge_adapter, save_adapter, upcast_adapter
from capt_ray.errors import InputError, get_first_line

DEFAULT_LORA_RANK = 16
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
type Model = PreTrainedModel | PeftModel


def resolve_lora_rank(source: ModelSource, requested_rank: int | None) -> int:
    """Return the LoRA rank for training `source`, where 0 means full fine-tuning.

    By default, training continues with the method that produced `source`, so no output depends on its predecessors.
    """
    if not source.base:
        if requested_rank is not None:
            return requested_rank
        is_fully_fine_tuned = source.manifest and source.manifest["stage"] == "train"
        return 0 if is_fully_fine_tuned else DEFAULT_LORA_RANK
    adapter_rank = int(LoraConfig.from_pretrained(source.directory).r)
    if requested_rank and requested_rank != adapter_rank:
        raise InputError(
            f"lora_rank={requested_rank}, but training continues the adapter {source.name}, "
            f"which has rank {adapter_rank}"
        )
    return adapter_rank if requested_rank is None else requested_rank


def make_trainable(model: Model, lora_rank: int) -> Model:
    """Return `model` with its existing or a new adapter trainable. `lora_rank=0` makes all weights trainable."""
    if lora_rank == 0:
        return (merge_adapter(model) if isinstance(model, PeftModel) else model).requires_grad_(True)
    if not isinstance(model, PeftModel):
        return _add_adapter(model, lora_rank)
    upcast_adapter(model)
    return model


def _add_adapter(model: PreTrainedModel, lora_rank: int) -> PeftModel:
    task_type = "CAUSAL_LM" if is_causal(model.config) else "FEATURE_EXTRACTION"
    config = LoraConfig(
        r=lora_rank,
        lora_alpha=2 * lora_rank,
        target_modules="all-linear",
        exclude_modules=_build_exclusion_pattern(model),
        task_type=task_type,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(
            f"LoRA cannot adapt the architecture {model.config.model_type!r} ({get_first_line(error)}); set lora_rank=0"
        ) from None


def _build_exclusion_pattern(model: PreTrainedModel) -> str | None:
    """Return a regex for the modules outside the text tower and the linear layers that peft cannot adapt."""
    tower = get_text_tower(model)
    patterns = []
    for name, module in model.named_modules():
        class_name = type(module).__name__
        if module is tower and module is not model:
            # peft shortens a target such as visual.mlp.0 to "0", which also matches a whole decoder layer.
            patterns += [rf"(?!{re.escape(name)}\.).*", r".*\.layers\.\d+"]
        elif re.search("Mamba|Mixer", class_name) and hasattr(module, "out_proj"):
            patterns.append(re.escape(f"{name}.out_proj"))  # fused kernels read its weight directly
        elif name == "pooler.dense" or (isinstance(module, nn.Linear) and re.search("Router|Grouped", class_name)):
            patterns.append(re.escape(name))
    return "|".join(patterns) or None


def freeze_lower_layers(model: Model, trainable_fraction: float) -> None:
    """Freeze all but the top `trainable_fraction` of the layers, so that the backward pass stops there."""
    layers = get_layers(model)
    if trainable_fraction < 1 and layers:
        trainable_parameters = set(layers[-max(1, round(trainable_fraction * len(layers))) :].parameters())
        for parameter in set(model.parameters()) - trainable_parameters:
            parameter.requires_grad_(False)


def save_weights(
    model: Model, source: ModelSource, trained_parameters: dict[str, torch.Tensor], directory: Path
) -> None:
    """Save `trained_parameters`, the unsharded trainable tensors, in the format of peft or transformers."""
    if isinstance(model, PeftModel):
        save_adapter(model, source, trained_parameters, directory)
    else:
        model.save_pretrained(directory, state_dict={**model.state_dict(), **trained_parameters}, max_shard_size="4GB")
    save_preprocessing(source, directory)


def save_preprocessing(source: ModelSource, directory: Path) -> None:
    """Save the tokenizer, and the processor configs that the other towers of a multimodal model need."""
    source.load_tokenizer().save_pretrained(directory)
    for model in (source.full_weights, source):
        for name in model.files.intersection(PROCESSOR_FILES):
            shutil.copyfile(model.directory / name, directory / name)


@torch.no_grad()
def load_merged_model(source: ModelSource, dtype: torch.dtype, needs_head: bool) -> PreTrainedModel:
    """Return a plain transformers model, with any adapter merged into its weights."""
    model = load_base_model(source, select_packing(source.config, allow_packing=False), dtype, needs_head)
    return merge_adapter(load_adapter(model, source)) if source.base else model


def count_parameters(source: ModelSource) -> int:
    with torch.device("meta"):
        return int(get_auto_class(source.config).from_config(copy.deepcopy(source.config)).num_parameters())
