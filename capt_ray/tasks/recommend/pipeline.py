"""Reads and writes the sentence-transformers files that declare a model's prompts, pooling and post-pooling modules.

sentence-transformers is not imported: it depends on scikit-learn, which transformers then imports in every process.
tests/extras/test_sentence_transformers.py compares the results with the library's.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear, normalize

from capt_ray.engine.backbone import Backbone
from capt_ray.engine.model_source import MODULE_LIST_FILE, ModelSource
from capt_ray.engine.packing import Batch
from capt_ray.errors import InputError, format_first_values, get_first_line
from capt_ray.tasks.recommend.item_table import is_recommender

MODEL_CONFIG_FILE = "config_sentence_transformers.json"
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"
# The name prefix of the modules that `export` appends. A recommender applies their equivalent from its item table.
QUERY_MODULE_PREFIX = "capt_ray_"
# The pooling flags of legacy configs, in the order in which their vectors are concatenated.
POOLING_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = {
    f"{activation.__module__}.{activation.__name__}": activation
    for activation in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}
IDENTITY = "torch.nn.modules.linear.Identity"
# Options that are supported only at these values, or unset.
FIXED_OPTIONS: dict[str, object] = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
}


class Dense(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    activation: str = IDENTITY


class Normalize:
    """Scales a vector to unit length."""


class Prompts(NamedTuple):
    """The options that affect the tokenizer's input."""

    query: str = ""
    document: str = ""
    do_lower_case: bool = False


@dataclass(frozen=True)
class EmbeddingPipeline:
    """How a model embeds a text. The defaults apply to a model without sentence-transformers files."""

    prompts: Prompts = Prompts()  # noqa: RUF009
    pooling_modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    modules: tuple[Dense | Normalize, ...] = ()
    max_length: int | None = None

    @property
    def is_plain_mean(self) -> bool:
        return self.pooling_modes == ("mean",) and not self.modules and not any(self.prompts)


def read_pipeline(source: ModelSource) -> EmbeddingPipeline:
    """Return the pipeline of `source`. An adapter inherits that of its base model, unless it is a recommender."""
    if MODULE_LIST_FILE not in source.files:
        return read_pipeline(source.base) if source.base and not is_recommender(source) else EmbeddingPipeline()
    if source.base and not is_recommender(source):
        raise InputError(
            f"model {source.name} is a sentence-transformers adapter, which would apply to contexts but not to items; "
            "merge it with peft first"
        )
    try:
        return _parse_pipeline(source)
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {get_first_line(error)}"
        raise InputError(f"model {source.name} has invalid sentence-transformers files ({reason})") from None


def _parse_pipeline(source: ModelSource) -> EmbeddingPipeline:
    entries = json.loads((source.directory / MODULE_LIST_FILE).read_bytes())
    if is_recommender(source):
        entries = [entry for entry in entries if not entry["name"].startswith(QUERY_MODULE_PREFIX)]
    module_types = [
        entry["type"].rpartition(".")[2] if entry["type"].startswith("sentence_transformers.") else entry["type"]
        for entry in entries
    ]
    if module_types[:2] != ["Transformer", "Pooling"] or not {*module_types[2:]} <= {"Dense", "Normalize"}:
        raise InputError(
            f"model {source.name} has the sentence-transformers modules {format_first_values(module_types, 8)}; "
            "expected Transformer, Pooling, then only Dense and Normalize"
        )
    model_config = _read_config(
        source, MODEL_CONFIG_FILE, "prompts", "default_prompt_name", "similarity_fn_name", "__version__"
    )
    transformer_config = _read_config(
        source, TRANSFORMER_CONFIG_FILE, "max_seq_length", "do_lower_case", "unpad_inputs", "module_output_name"
    )
    query, document = ((model_config.get("prompts") or {}).get(name) or "" for name in ("query", "document"))
    pooling_modes, include_prompt = _read_pooling(source, entries[1]["path"])
    return EmbeddingPipeline(
        Prompts(query, document, bool(transformer_config.get("do_lower_case"))),
        pooling_modes,
        include_prompt,
        tuple(
            _read_dense(source, entry["path"]) if module_type == "Dense" else _read_normalize(source, entry["path"])
            for entry, module_type in zip(entries[2:], module_types[2:], strict=True)
        ),
        transformer_config.get("max_seq_length") or _read_json(source, "tokenizer_config.json").get("model_max_length"),
    )


def _read_pooling(source: ModelSource, path: str) -> tuple[tuple[str, ...], bool]:
    keys = ("pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *POOLING_MODES)
    config = _read_config(source, _validate_file_exists(source, f"{path}/config.json"), *keys)
    legacy_modes = [mode for flag, mode in POOLING_MODES.items() if config.get(flag)]
    modes = config.get("pooling_mode") or legacy_modes or "mean"
    modes = (modes,) if isinstance(modes, str) else tuple(modes)
    if unsupported_modes := [mode for mode in modes if mode not in POOLING_MODES.values()]:
        raise InputError(
            f"model {source.name} has the pooling_mode {format_first_values(unsupported_modes)}, which is not supported"
        )
    return modes, config.get("include_prompt", True)


def _read_dense(source: ModelSource, path: str) -> Dense:
    keys = ("in_features", "out_features", "bias", "activation_function")
    config = _read_config(source, _validate_file_exists(source, f"{path}/config.json"), *keys)
    activation = config.get("activation_function", "torch.nn.modules.activation.Tanh")
    if activation not in ACTIVATIONS:
        raise InputError(f"model {source.name}: {path} has the unsupported activation_function {activation!r}")
    tensors = load_file(source.directory / _validate_file_exists(source, f"{path}/model.safetensors"))
    expected_keys = {"linear.weight", "linear.bias"} if config.get("bias", True) else {"linear.weight"}
    if mismatched_keys := sorted(tensors.keys() ^ expected_keys):
        raise InputError(
            f"model {source.name}: the tensors {format_first_values(mismatched_keys)} do not match {path}/config.json"
        )
    weight = tensors["linear.weight"].float()
    bias = tensors.get("linear.bias", weight.new_zeros(len(weight))).float()
    return Dense(weight.numpy(), bias.numpy(), activation)


def _read_normalize(source: ModelSource, path: str) -> Normalize:
    _read_config(source, f"{path}/config.json")
    return Normalize()


def _validate_file_exists(source: ModelSource, file: str) -> str:
    if file not in source.files:
        raise InputError(f"model {source.name} has no {file}, which its {MODULE_LIST_FILE} requires")
    return file


def _read_json(source: ModelSource, file: str) -> dict[str, Any]:
    return dict(json.loads((source.directory / file).read_bytes())) if file in source.files else {}


def _read_config(source: ModelSource, file: str, *supported_options: str) -> dict[str, Any]:
    """Return the config in `file`. Reject unsupported options, because ignoring one could change the embeddings."""
    config = _read_json(source, file)
    fixed_values = FIXED_OPTIONS | {"module_output_name": "sentence_embedding"}
    for option, value in config.items():
        if value and option not in supported_options and value != fixed_values.get(option):
            raise InputError(f"model {source.name}: {file} sets {option!r} to {value!r}, which is not supported")
    return config


def write_pipeline(
    pipeline: EmbeddingPipeline,
    directory: Path,
    hidden_size: int,
    max_length: int,
    query_modules: tuple[Dense | Normalize, ...] = (),
) -> None:
    """Write the sentence-transformers files of `pipeline` to `directory`.

    sentence-transformers applies `query_modules` after `pipeline.modules`; `read_pipeline` skips them.
    """
    entries: list[dict[str, Any]] = []

    def add_module(module_type: str, name_prefix: str = "") -> Path:
        index = len(entries)
        path = f"{index}_{module_type}" if index else ""
        qualified_type = f"sentence_transformers.models.{module_type}"
        entries.append({"idx": index, "name": f"{name_prefix}{index}", "path": path, "type": qualified_type})
        return directory / path

    prompts = pipeline.prompts
    modes = pipeline.pooling_modes
    transformer_config = {"max_seq_length": max_length, "do_lower_case": prompts.do_lower_case}
    _write_json(add_module("Transformer") / TRANSFORMER_CONFIG_FILE, transformer_config)
    pooling = {"pooling_mode": modes if len(modes) > 1 else modes[0], "include_prompt": pipeline.include_prompt}
    _write_json(add_module("Pooling") / "config.json", {"word_embedding_dimension": hidden_size, **pooling})
    for name_prefix, modules in (("", pipeline.modules), (QUERY_MODULE_PREFIX, query_modules)):
        for module in modules:
            module_directory = add_module(type(module).__name__, name_prefix)
            if isinstance(module, Dense):
                _write_dense(module, module_directory)
    _write_json(directory / MODULE_LIST_FILE, entries)
    config = {"prompts": {"query": prompts.query, "document": prompts.document}}
    query_config = {"default_prompt_name": "query", "similarity_fn_name": "dot"} if query_modules else {}
    _write_json(directory / MODEL_CONFIG_FILE, {**config, **query_config})


def _write_dense(module: Dense, directory: Path) -> None:
    sizes = {"in_features": module.weight.shape[1], "out_features": module.weight.shape[0]}
    _write_json(directory / "config.json", {**sizes, "bias": True, "activation_function": module.activation})
    save_file({"linear.weight": module.weight, "linear.bias": module.bias}, directory / "model.safetensors")


def _write_json(file: Path, value: object) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(value, indent=2), encoding="utf-8")


class Embedder:
    """Applies the pooling and the post-pooling modules of a backbone's pipeline.

    It is not an `nn.Module`, so that its frozen Dense layers are neither trained nor sharded across workers.
    """

    def __init__(self, backbone: Backbone, prompt_length: int):
        """`prompt_length` counts the leading tokens that pooling skips if the pipeline excludes its prompt."""
        pipeline = read_pipeline(backbone.source)
        self._backbone = backbone
        self._modes = pipeline.pooling_modes
        self._skipped_count = 0 if pipeline.include_prompt else prompt_length
        self._layers = [self._build_layer(module) for module in pipeline.modules]

    def __call__(self, batch: Batch) -> Tensor:
        """Return float32 embeddings of shape [distinct sequences, width]."""
        states = self._backbone.compute_hidden_states(batch).float()
        # A text can merge with the prompt's last token, so at least one token is kept.
        starts = [min(self._skipped_count, len(path) - 1) for path in batch.paths]
        paths = [path[start:] for path, start in zip(batch.paths, starts, strict=True)]
        with torch.autocast(states.device.type, enabled=False):
            vectors = torch.cat([self._pool_states(states, paths, starts, mode) for mode in self._modes], dim=1)
            for layer in self._layers:
                vectors = layer(vectors)
        return vectors

    def _pool_states(self, states: Tensor, paths: list[np.ndarray], starts: list[int], mode: str) -> Tensor:
        to_tensor = self._backbone.to_tensor
        if mode in ("cls", "lasttoken"):
            return states.index_select(0, to_tensor(np.array([path[0 if mode == "cls" else -1] for path in paths])))
        lengths = np.array([len(path) for path in paths])
        pool = partial(embedding_bag, to_tensor(np.concatenate(paths)), states, to_tensor(lengths.cumsum() - lengths))
        if mode in ("mean", "max"):
            return pool(mode=mode)
        if mode == "mean_sqrt_len_tokens":
            weights = np.repeat(lengths**-0.5, lengths)
        else:  # weightedmean: by position in the full sequence, counted from 1
            positions = [start + 1 + np.arange(length) for start, length in zip(starts, lengths, strict=True)]
            weights = np.concatenate([path_positions / path_positions.sum() for path_positions in positions])
        return pool(mode="sum", per_sample_weights=to_tensor(weights.astype(np.float32)))

    def _build_layer(self, module: Dense | Normalize) -> Callable[[Tensor], Tensor]:
        if isinstance(module, Normalize):
            return normalize
        weight = self._backbone.to_tensor(module.weight)
        bias = self._backbone.to_tensor(module.bias)
        activation = ACTIVATIONS[module.activation]()
        return lambda vectors: activation(linear(vectors, weight, bias))
