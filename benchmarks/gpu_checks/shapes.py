"""Randomly initialised Llama models. Speed and memory do not depend on the values of the weights."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.models import SMALL_VOCABULARY_SIZE, write_tokenizer

SHAPES = {
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": SMALL_VOCABULARY_SIZE,
    },
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
        "tie_word_embeddings": True,
    },
    "8b": {
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128_256,
    },
}


def get_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def write_model(shape: str, tokenizer_name: str | None, directory: Path, max_layer_count: int | None = None) -> None:
    """Write a bfloat16 model of `shape` to `directory`, with at most `max_layer_count` layers."""
    write_tokenizer(directory, tokenizer_name)
    config = LlamaConfig(max_position_embeddings=8192, bos_token_id=0, eos_token_id=0, **SHAPES[shape])
    config.num_hidden_layers = min(config.num_hidden_layers, max_layer_count or config.num_hidden_layers)
    torch.manual_seed(0)
    with torch.device(get_device()):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    torch.cuda.empty_cache()
