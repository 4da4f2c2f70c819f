"""Builds tiny, randomly initialized models and synthetic rows, and runs them through the production code."""

import random
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from capt_ray.config.options import EngineOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.rows import open_rows
from capt_ray.engine.architectures import get_auto_class, get_layers, is_causal
from capt_ray.engine.model_source import find_model
from capt_ray.tasks.forward import load_model, read_losses, resolve_hardware, run_models
from capt_ray.tasks.registry import resolve_task

WORDS = "red green blue film night scary funny old new slow fast space love war crime ghost".split()  # noqa: SIM905
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
slow_param = partial(pytest.param, marks=pytest.mark.slow)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEVICES = ["cpu", pytest.param("cuda", marks=requires_gpu)]
SLIDING_WINDOW = 8
BASE_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that a wrong mask changes the outputs
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED_QUERY_CONFIG = {"num_key_value_heads": 1, "head_dim": 16}
SLIDING_WINDOW_CONFIG = {"sliding_window": SLIDING_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURE_CONFIGS = {
    "gemma": GROUPED_QUERY_CONFIG,
    "gemma2": GROUPED_QUERY_CONFIG
    | SLIDING_WINDOW_CONFIG
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GROUPED_QUERY_CONFIG | SLIDING_WINDOW_CONFIG,
    "gemma4_text": GROUPED_QUERY_CONFIG
    | SLIDING_WINDOW_CONFIG
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 340}
    | {"final_logit_softcapping": 2.0},
    "llama4_text": GROUPED_QUERY_CONFIG
    | {"attention_chunk_size": SLIDING_WINDOW, "floor_scale": 5, "attn_scale": 0.5, "no_rope_layer_interval": 2}
    | {"intermediate_size_mlp": 48, "num_local_experts": 2, "interleave_moe_layer_step": 2},
    "ministral3": GROUPED_QUERY_CONFIG
    | {"sliding_window": SLIDING_WINDOW}
    | {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "llama_4_scaling_beta": 0.5,
            "original_max_position_embeddings": 16,
        }
    },
    "modernbert": {
        "local_attention": 2 * SLIDING_WINDOW,
        "cls_token_id": 1,
        "sep_token_id": 2,
        "initializer_range": 0.5,
    },
    "olmo3": {"num_key_value_heads": 1} | SLIDING_WINDOW_CONFIG,
    "phi3": {"sliding_window": SLIDING_WINDOW},
    "qwen3_moe": GROUPED_QUERY_CONFIG
    | {"sliding_window": SLIDING_WINDOW, "use_sliding_window": True}
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"num_key_value_heads": 1, "use_sliding_window": True, "no_rope_layer_interval": 2}
    | SLIDING_WINDOW_CONFIG,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "llama": GROUPED_QUERY_CONFIG,
    "mistral": GROUPED_QUERY_CONFIG | {"sliding_window": SLIDING_WINDOW},
    "qwen2": GROUPED_QUERY_CONFIG | SLIDING_WINDOW_CONFIG | {"use_sliding_window": True},
    "qwen3": GROUPED_QUERY_CONFIG | SLIDING_WINDOW_CONFIG | {"use_sliding_window": True},
    "granite": {"logits_scaling": 4.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "distilbert": {"hidden_dim": 48},
}


def make_tokenizer(vocabulary_size=340, template=None, add_special_tokens=False, padding_side="right"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special_tokens = ["<pad>", "<s>", "</s>", "<|start|>", "<|end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocabulary_size, special_tokens=special_tokens, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([" " + " ".join(WORDS)], trainer)
    if add_special_tokens:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    named_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, padding_side=padding_side, **named_tokens
    )


def make_model(directory, architecture="llama", seed=0, tokenizer=None, edit_weights=None, **config_overrides):
    config_values = BASE_CONFIG | {"vocab_size": 340} | ARCHITECTURE_CONFIGS.get(architecture, {}) | config_overrides
    config = AutoConfig.for_model(architecture, **config_values)
    torch.manual_seed(seed)
    model = get_auto_class(config).from_config(config)
    if edit_weights:
        with torch.no_grad():
            edit_weights(model)
    model.save_pretrained(directory)
    (tokenizer or make_tokenizer(add_special_tokens=not is_causal(config))).save_pretrained(directory)
    return str(directory)


def make_adapter_pair(directory, architecture="llama"):
    """Save two adapters on a four-layer base model that differ in the top two layers, and return their paths."""
    config_overrides = {}
    if "layer_types" in ARCHITECTURE_CONFIGS.get(architecture, {}):
        config_overrides["layer_types"] = SLIDING_WINDOW_CONFIG["layer_types"] * 2
    base = make_model(directory / "base", architecture, num_hidden_layers=4, **config_overrides)
    config = LoraConfig(
        r=2, lora_alpha=1, target_modules="all-linear", exclude_modules=["router"], init_lora_weights=False
    )
    model = get_peft_model(get_auto_class(find_model(base).config).from_pretrained(base), config)
    model.save_pretrained(directory / "target")
    for parameter in get_layers(model)[2:].parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory / "proxy")
    return [str(directory / "target"), str(directory / "proxy")]


def make_sentence(random_generator, word_count):
    return "".join(" " + random_generator.choice(WORDS) for _ in range(word_count))


def make_contexts(row_count, seed=0, max_word_count=30):
    """Return texts of varying length, many of which repeat or extend an earlier text."""
    random_generator = random.Random(seed)
    texts = []
    for _ in range(row_count):
        prefix = random_generator.choice(texts) if texts and random_generator.random() < 0.6 else ""
        word_counts = [1, 3, max_word_count, 0] if prefix else [1, 3, max_word_count]
        texts.append(prefix + make_sentence(random_generator, random_generator.choice(word_counts)))
    return texts


def make_text_rows(row_count, seed=0, max_word_count=30):
    random_generator = random.Random(seed)
    responses = [make_sentence(random_generator, random_generator.randint(1, 6)) for _ in range(row_count)]
    ids = [f"{index:03}" for index in range(row_count)]
    return pa.table({"id": ids, "prompt": make_contexts(row_count, seed, max_word_count), "response": responses})


def make_items(item_count=20):
    titles = [f"{WORDS[index % 16]} {WORDS[index // 16 % 16]} {index}" for index in range(item_count)]
    return pa.table({"item_id": [f"{index:04}" for index in range(item_count)], "title": titles})


def make_recommendation_rows(row_count, seed=0, max_word_count=30, item_indices=range(20)):
    random_generator = random.Random(seed)
    item_ids = [f"{random_generator.choice(item_indices):04}" for _ in range(row_count)]
    ids = [f"{index:03}" for index in range(row_count)]
    return pa.table({"id": ids, "context": make_contexts(row_count, seed, max_word_count), "item_id": item_ids})


def write_phase(directory):
    """Write the train, val and test splits of one phase for `adapt`, with 40 rows each."""
    directory.mkdir()
    for seed, split in enumerate(("train", "val", "test")):
        pq.write_table(make_recommendation_rows(40, seed, max_word_count=6), directory / f"{split}.parquet")


def create_task(models, rows, catalogue=None, training=False, **options):
    """Return a task and its hardware, in float32 on the CPU unless `options` override these."""
    engine_options = EngineOptions.parse({"dtype": "float32", "device": "cpu"} | options)
    catalogue = catalogue and Catalogue.from_rows(open_rows(catalogue, "items"))
    sources = [find_model(str(model)) for model in models]
    task = resolve_task(open_rows(rows, "rows"), sources, catalogue, engine_options, training)
    return task, resolve_hardware(task, engine_options)


def compute_outputs_in_process(model, rows, catalogue=None, readout=read_losses, **options):
    task, hardware = create_task([model], rows, catalogue, **options)
    (values,), _ = run_models(task.load_inference_models(hardware), [task.encoders[0](rows)], readout)
    return values


def compute_losses_in_process(model, rows, catalogue=None, **options):
    return compute_outputs_in_process(model, rows, catalogue, **options)["loss"]


def compute_losses_and_gradient(model, rows, **options):
    """Return the row losses and the flattened gradient of all weights, which are float32 as in training."""
    task, hardware = create_task([model], rows, **options)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    examples = task.encoders[0](rows)
    losses = torch.zeros(len(rows))
    for batch in model.backbone.iter_batches([example.tokens for example in examples]):
        with torch.autocast(hardware.device.type, hardware.dtype, enabled=hardware.dtype != torch.float32):
            batch_losses = model(batch, [examples[row] for row in batch.rows])
        batch_losses.sum().backward()
        losses[batch.rows] = batch_losses.detach().cpu()
    return losses, torch.cat(
        [parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.grad is not None]
    )
