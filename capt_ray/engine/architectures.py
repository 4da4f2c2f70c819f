"""Properties of model architectures, read from configs and modules, and validation of the supported ones."""

from importlib.util import find_spec
from typing import Any

from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from capt_ray.engine.packing import Packing
from capt_ray.errors import InputError

# List an architecture only with a test against transformers' attention on sequences longer than its sliding window:
# custom attention receives no mask, so any constraint that a model encodes only in the mask is silently ignored.
TREE_MODELS = (
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "llama", "llama4_text", "ministral3"),
    *("mistral", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)  # fmt: skip
# Their text tower runs on a tree if it is one of `TREE_MODELS`.
MULTIMODAL_TREE_MODELS = ("gemma3", "gemma4", "llama4", "mistral3")
SEGMENT_MODELS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
# Padding changes the outputs of these architectures, even though it is masked.
UNPADDED_MODELS = ("convbert", "fnet", "funnel", "kolibri1_1", "nystromformer")
LANGUAGE_MODELS = {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
ENCODER_MODELS = {*MODEL_FOR_MASKED_LM_MAPPING_NAMES, *MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES}
ENCODER_MODELS |= {"embedding_gemma2", "embedding_gemma2_text", "splinter"}  # in neither of those mappings
# transformers dequantizes these formats while loading, without a kernel from the Hub.
DEQUANTIZED_METHODS = ("fp8", "mxfp4")
# Rejected values of `model_type`, by reason. tests/engine/test_conformance.py compares all others with transformers.
REJECTED_ARCHITECTURES: dict[str, tuple[str, ...]] = {
    "downloads and runs a kernel from the Hub on GPUs": ("mra", "rwkv", "yoso"),
    "attends to later tokens, so it has no next-token loss": ("cpmant", "diffusion_gemma", "paligemma", "xlnet"),
    "has logits that depend on the length of the batch": ("prophetnet",),
    "uses randomized hashing in its attention": ("reformer",),
    "has a checkpoint layout that AutoModelForCausalLM does not load": ("emu3",),
    "requires an input other than token ids": (
        *("blip", "blip-2", "evolla", "gemma4_assistant", "gemma4_unified_assistant", "idefics", "instructblip"),
        *("instructblipvideo", "kosmos-2", "kosmos-2.5", "molmo2", "perceiver", "pi0", "pi05", "shieldgemma2"),
    ),
}
TIMM_MODELS = ("gemma3n_vision", "timm_wrapper")
# The first two take effect only in `PeftModel.forward`, and the last changes the number of layers.
REJECTED_ADAPTER_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication")


def is_causal(config: PreTrainedConfig) -> bool:
    text_config = config.get_text_config()
    # Gemma 4 also accepts use_bidirectional_attention="vision", under which text attention is causal.
    if getattr(text_config, "use_bidirectional_attention", False) in (True, "all") or not getattr(
        text_config, "is_causal", True
    ):
        return False
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or config.model_type == "bert-generation":
        is_decoder = getattr(config, "is_decoder", False) and getattr(config, "causal", True)  # XLM has both
        return config.model_type in LANGUAGE_MODELS and bool(is_decoder)
    return config.model_type in LANGUAGE_MODELS


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def is_text_encoder(config: PreTrainedConfig) -> bool:
    """Return whether `AutoModel` maps token ids to hidden states. `config` must be of a non-causal model."""
    is_bidirectional_decoder = config.model_type in LANGUAGE_MODELS and not is_multimodal(config)
    return config.model_type in MODEL_MAPPING_NAMES and (
        config.model_type in ENCODER_MODELS or is_bidirectional_decoder
    )


def get_auto_class(config: PreTrainedConfig) -> type[AutoModel | AutoModelForCausalLM | AutoModelForImageTextToText]:
    if not is_causal(config):
        return AutoModel
    has_causal_class = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if has_causal_class else AutoModelForImageTextToText


def list_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return `config` and all its nested configs."""
    children = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    return [config, *(nested for child in children for nested in list_configs(child))]


def get_headless_model(model: PreTrainedModel) -> nn.Module:
    """Return the submodule that maps tokens to hidden states."""
    if model.base_model is not model or not model.can_generate():
        return model.base_model
    # The `base_model_prefix` of Llama 4, among others, does not name a child module.
    embeddings = model.get_input_embeddings()
    child = next(child for child in model.children() if embeddings in child.modules())
    return get_headless_model(child) if isinstance(child, PreTrainedModel) else child


def get_text_tower(model: PreTrainedModel) -> nn.Module:
    """Return the decoder of a multimodal model, and any other model unchanged."""
    return model.get_decoder() if is_multimodal(model.config) else model


def select_packing(config: PreTrainedConfig, allow_packing: bool) -> Packing:
    rope_parameters = getattr(config.get_text_config(), "rope_parameters", "")
    if "longrope" in str(rope_parameters) or config.model_type in UNPADDED_MODELS:
        return Packing.EQUAL_LENGTHS
    tree_config = config.get_text_config() if config.model_type in MULTIMODAL_TREE_MODELS else config
    if allow_packing and is_causal(config) and tree_config.model_type in TREE_MODELS:
        return Packing.TREE
    if allow_packing and not is_causal(config) and config.model_type in SEGMENT_MODELS:
        return Packing.SEGMENTS
    return Packing.PADDED


def accepts_input_vectors(config: PreTrainedConfig) -> bool:
    """Return whether a pack's inputs may be vectors. Gemma 4 also looks each token up in every layer."""
    return config.model_type in TREE_MODELS and config.model_type != "gemma4_text"


def get_logit_softcap(config: PreTrainedConfig) -> float | None:
    # Unlike its text-only class, the multimodal class of Gemma 3 ignores this option.
    return None if config.model_type == "gemma3" else getattr(config.get_text_config(), "final_logit_softcapping", None)


def get_position_offset(config: PreTrainedConfig) -> int:
    """Return the position id of the first token."""
    return config.pad_token_id + 1 if config.model_type in ("mpnet", "roberta", "xlm-roberta") else 0


def get_context_length(config: PreTrainedConfig) -> int | None:
    """Return the maximum sequence length in tokens, or None if `config` states no limit."""
    position_count = getattr(config.get_text_config(), "max_position_embeddings", None)
    return position_count - get_position_offset(config) if position_count and position_count > 0 else None


def estimate_layer_parameter_count(config: PreTrainedConfig) -> int:
    """Return the approximate total parameter count of the transformer layers."""
    text_config = config.get_text_config()
    return int(12 * getattr(text_config, "num_hidden_layers", 0) * text_config.hidden_size**2)


def get_layers(model: nn.Module) -> nn.ModuleList:
    """Return the transformer layers in execution order.

    The list is empty for a model such as ALBERT, which applies a single layer repeatedly.
    """
    config: PreTrainedConfig = model.config
    layer_count = getattr(config.get_text_config(), "num_hidden_layers", None)
    modules = get_text_tower(model).modules()
    module_lists = (module for module in modules if isinstance(module, nn.ModuleList) and len(module) == layer_count)
    return next(module_lists, nn.ModuleList())


def validate_model_config(name: str, config: PreTrainedConfig) -> None:
    if reason := _get_rejection_reason(config):
        raise InputError(f"model {name} has the architecture {config.model_type!r}, which {reason}")
    for quantization in list_quantization_configs(config):
        if (method := quantization.get("quant_method", "unknown")) not in DEQUANTIZED_METHODS:
            raise InputError(
                f"model {name} has quant_method={method!r}, but only {' and '.join(DEQUANTIZED_METHODS)} "
                "can be loaded; use the unquantized checkpoint"
            )


def validate_adapter_config(name: str, adapter_config: dict[str, Any]) -> None:
    for option in REJECTED_ADAPTER_OPTIONS:
        if adapter_config.get(option):
            raise InputError(f"adapter {name} sets {option!r} in adapter_config.json, which is not supported")
    if (task_type := adapter_config.get("task_type")) not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise InputError(f"adapter {name} has task_type={task_type!r}; expected 'CAUSAL_LM' or 'FEATURE_EXTRACTION'")


def list_quantization_configs(config: PreTrainedConfig) -> list[dict[str, Any]]:
    candidates = (getattr(nested_config, "quantization_config", None) for nested_config in list_configs(config))
    return [quantization for quantization in candidates if quantization]


def _get_rejection_reason(config: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "is an encoder-decoder; use a causal language model or an encoder"
    for reason, model_types in REJECTED_ARCHITECTURES.items():
        if config.model_type in model_types:
            return reason
    if not find_spec("timm") and any(nested_config.model_type in TIMM_MODELS for nested_config in list_configs(config)):
        return "requires the package timm for its vision tower"
    if not is_causal(config) and not is_text_encoder(config):
        return "is neither a causal language model nor a text encoder"
    return None
