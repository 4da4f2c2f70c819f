"""Loads, saves and merges a LoRA adapter through peft, with the base tensors and added tokens that it stores."""

import copy
from collections import Counter
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from capt_ray.engine.adapters import merge_adapters, replace_lora_layers
from capt_ray.engine.architectures import get_auto_class, is_causal, list_configs
from capt_ray.engine.model_source import ADAPTER_WEIGHTS_FILE, ModelSource, format_token_hint
from capt_ray.errors import InputError, format_first_values, get_first_line


def load_adapter(base: PreTrainedModel, source: ModelSource) -> PeftModel:
    config = LoraConfig.from_pretrained(source.directory)
    config.lora_dropout = 0.0
    config.inference_mode = False
    config.base_model_name_or_path = None
    weights_file = _get_weights_file(source)
    added_ids = _resize_embeddings(base, get_vocabulary_size(source))
    try:
        model = get_peft_model(base, config)
        load_result = _load_weights(model, weights_file)
    except (KeyError, RuntimeError, ValueError) as error:  # a missing tensor, a wrong shape, a missing module
        detail = " ".join(str(error).split())[:300]
        raise InputError(f"adapter {source.name} does not match its base model: {detail}") from None
    # peft only warns when an adapter's tensors match nothing, so the base model would be scored without the adapter.
    if unmatched_keys := load_result.missing_keys or _list_unconsumed_tensors(
        model, weights_file, load_result.unexpected_keys
    ):
        raise InputError(f"adapter {source.name} does not match its base model: {format_first_values(unmatched_keys)}")
    if added_ids:
        _validate_added_embeddings(model, source, added_ids)
    for layer in model.modules():
        # peft's disable_input_dtype_casting reads this attribute of every tuner layer; trainable tokens lack it.
        if isinstance(layer, BaseTunerLayer) and not hasattr(layer, "cast_input_dtype_enabled"):
            layer.cast_input_dtype_enabled = True
    model.weights_file = weights_file
    return model


def upcast_adapter(model: PeftModel) -> None:
    """Cast every trainable parameter to float32. peft keeps `modules_to_save` and biases in the base dtype."""
    low_precision_parameters = [
        weight for weight in model.parameters() if weight.requires_grad and weight.dtype != torch.float32
    ]
    for parameter in low_precision_parameters:
        parameter.data = parameter.data.float()
    if low_precision_parameters:
        _load_weights(model, model.weights_file)


def save_adapter(model: PeftModel, source: ModelSource, trained_parameters: dict[str, Tensor], directory: Path) -> None:
    config = model.peft_config["default"]
    config.base_model_name_or_path = source.full_weights.name
    config.revision = source.full_weights.commit
    model.save_pretrained(directory, state_dict=trained_parameters, save_embedding_layers=False)
    (directory / "README.md").unlink(missing_ok=True)  # peft's model card is an unfilled template
    if source.base:
        # Frozen tensors are copied from the source, since the model may hold them rounded or sharded.
        stored_tensors = load_file(_get_weights_file(source))
        if frozen_tensors := {key: tensor for key, tensor in stored_tensors.items() if _is_base_tensor(key, config)}:
            weights_file = directory / ADAPTER_WEIGHTS_FILE
            saved_tensors = {key: tensor.clone() for key, tensor in load_file(weights_file).items()}
            save_file(frozen_tensors | saved_tensors, weights_file, metadata={"format": "pt"})


@torch.no_grad()
def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Return a plain model with the same outputs. Tied weights stay tied only if their updates are equal."""
    use_counts = Counter(weight for module in model.modules() for weight in module.parameters(recurse=False))
    for layer in [module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)]:
        if use_counts[getattr(layer, "weight", None)] > 1:
            layer.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    was_tied = getattr(model.get_base_model().config, "tie_word_embeddings", False)
    replace_lora_layers(model)
    merge_adapters(model)
    merged_model = model.merge_and_unload()  # embeddings, trainable tokens and the variants of LoRA
    if was_tied and (head := merged_model.get_output_embeddings()) is not None:
        embeddings = merged_model.get_input_embeddings()
        if is_tied := torch.equal(head.weight, embeddings.weight):
            head.weight = embeddings.weight
        for config in list_configs(merged_model.config):
            if hasattr(config, "tie_word_embeddings"):
                config.tie_word_embeddings = is_tied
    return merged_model


def is_multimodal_adapter(source: ModelSource) -> bool:
    """Return whether `source` is an adapter that was trained on a complete multimodal model.

    `AutoModelForCausalLM` may load only the text tower of such a model.
    """
    config = source.config
    if not (source.base and is_causal(config) and config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        return False
    with safe_open(_get_weights_file(source), "pt") as file:
        return any(".language_model." in key for key in file.keys())  # noqa: SIM118


def get_vocabulary_size(source: ModelSource) -> int:
    """Return the row count of the output head, which an adapter's embeddings or added tokens can change."""
    base_size = int(source.config.get_text_config().vocab_size)
    if not source.base:
        return base_size
    with safe_open(_get_weights_file(source), "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys() if ".lora_" not in key}  # noqa: SIM118
    if shapes:
        with torch.device("meta"):
            model = get_auto_class(source.config).from_config(copy.deepcopy(source.config))
        # transformers may have renamed the parent modules since the adapter was saved.
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
        suffixes = tuple(f".{name}.{wrapper}weight" for name in names for wrapper in ("", "base_layer."))
        if sizes := [shape[0] for key, shape in shapes.items() if key.endswith(suffixes)]:
            return int(min(sizes))
    if "tokenizer_config.json" not in source.files or (token_count := len(source.load_tokenizer())) <= base_size:
        return base_size
    # Some base tokenizers, such as that of Gemma 3 1B, already have tokens without an embedding.
    is_inherited = "tokenizer_config.json" in source.base.files and token_count <= len(source.base.load_tokenizer())
    return base_size if is_inherited else token_count


def _get_weights_file(source: ModelSource) -> Path:
    if source.location:
        return source.directory / ADAPTER_WEIGHTS_FILE
    try:
        return Path(hf_hub_download(source.name, ADAPTER_WEIGHTS_FILE, revision=source.commit, token=source.token))
    except OSError as error:
        hint = format_token_hint(source.token)
        raise InputError(f"adapter {source.name} cannot be loaded: {get_first_line(error)}{hint}") from None


def _load_weights(model: PeftModel, weights_file: Path) -> nn.modules.module._IncompatibleKeys:
    return model.load_adapter(str(weights_file.parent), "default", is_trainable=True, torch_device="cpu")


def _is_base_tensor(key: str, config: LoraConfig) -> bool:
    """Return whether the tensor `key` replaces a base model tensor, as with `save_embedding_layers`."""
    if ".original_module." in key:
        return True
    is_in_saved_module = any(f"{name}." in key for name in config.modules_to_save or ())
    return not is_in_saved_module and not any(marker in key for marker in (".lora_", ".trainable_tokens_"))


def _list_unconsumed_tensors(model: PeftModel, weights_file: Path, unexpected_keys: list[str]) -> list[str]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    config = model.peft_config["default"]
    # With save_embedding_layers, peft writes a second copy of each of modules_to_save, and then does not load it.
    names = {key: key.replace(".modules_to_save.", ".modules_to_save.default.") for key in unexpected_keys}
    # The same applies to the trainable tokens of a head that is tied to the embeddings.
    names = {
        key: f"{name}.default" if name.endswith(".trainable_tokens_delta") else name for key, name in names.items()
    }
    if unknown_keys := [key for key, name in names.items() if name not in parameters]:
        return unknown_keys
    with safe_open(weights_file, "pt") as file:
        # Of two different tensors that are stored for one tied parameter, only the last is loaded.
        names |= {key: key for key in parameters.keys() & file.keys() if _is_base_tensor(key, config)}
        loaded_parameters = {key: parameters[name] for key, name in sorted(names.items())}
        return [
            key for key, weight in loaded_parameters.items() if not torch.equal(file.get_tensor(key).to(weight), weight)
        ]


@torch.no_grad()
def _resize_embeddings(model: PreTrainedModel, vocabulary_size: int) -> range:
    """Resize the embeddings and return the added token ids.

    Their rows are set to NaN, so that a row that the adapter does not supply can be detected.
    """
    base_size = model.config.get_text_config().vocab_size
    if vocabulary_size != base_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight[base_size:] = torch.nan
    return range(base_size, vocabulary_size)


@torch.no_grad()
def _validate_added_embeddings(model: PeftModel, source: ModelSource, added_ids: range) -> None:
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    vectors = embeddings(torch.tensor(added_ids))
    is_stored = vectors.isfinite().all(1)
    if head is not None:
        is_stored &= head(vectors.new_ones(1, head.weight.shape[1]))[0, added_ids.start :].isfinite()
    if not is_stored.all():
        raise InputError(
            f"adapter {source.name} adds token id {added_ids[int(is_stored.int().argmin())]} but lacks its row in the "
            "input embeddings or the output head, which would be randomly initialized; save it with "
            "save_embedding_layers=True, and list an untied head (lm_head) in modules_to_save"
        )
    # Rows that only the adapter supplies are still read while it is disabled.
    for layer in filter(None, (embeddings, head)):
        for weight in layer.parameters():
            if len(weight) == added_ids.stop:
                weight[weight.isnan()] = 0
