"""Compares the engine with plain transformers, which runs one row at a time with eager attention in float32."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from capt_ray.config.options import EngineOptions
from capt_ray.engine.adapters import replace_lora_layers
from capt_ray.engine.architectures import MULTIMODAL_TREE_MODELS, SEGMENT_MODELS, TREE_MODELS, get_layers
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.hardware import detect_hardware
from capt_ray.engine.model_source import find_model
from capt_ray.engine.optimization import count_shared_layers, optimize_for_inference
from capt_ray.engine.packing import Packing
from capt_ray.tasks.examples import Example
from capt_ray.tasks.forward import run_models
from capt_ray.tasks.text.task import TextModel
from tests import tiny
from tests.engine.tiny_configs import build_tiny_config

LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
        "original_max_position_embeddings": 32,
    },
}


def make_examples(seed, example_count=14):
    """Return examples with shared prefixes, including duplicates and sequences longer than an attention block."""
    random_generator = np.random.default_rng(seed)
    sequences = []
    for index in range(example_count):
        parent = sequences[random_generator.integers(len(sequences))] if index % 5 else np.empty(0, np.int32)
        suffix_length = random_generator.choice([0, 2, 20, 140]) if len(parent) else 12
        suffix = random_generator.integers(5, 340, size=suffix_length, dtype=np.int32)
        prefix = parent[: random_generator.integers(3, len(parent) + 10)]
        sequences.append(np.concatenate([prefix, suffix])[:400])
    examples = []
    for tokens in sequences:
        positions = np.sort(random_generator.choice(len(tokens) - 1, min(5, len(tokens) - 1), replace=False))
        examples.append(Example(tokens[:-1], positions, tokens[positions + 1]))
    return examples


def load_backbone(directory, needs_head, **options):
    hardware = detect_hardware(EngineOptions.parse({"dtype": "float32", "device": "cpu", "pack_tokens": 300} | options))
    return Backbone(find_model(directory), hardware, torch.float32, needs_head)


def compute_reference_losses(model, examples: list[Example]):
    losses = []
    for example in examples:
        logits = model(torch.tensor(example.tokens)[None].long()).logits[0, example.scored_positions]
        losses.append(cross_entropy(logits, torch.tensor(example.labels).long()))
    return torch.stack(losses)


def run_in_row_order(backbone, examples, run_batch):
    batches = list(backbone.iter_batches([example.tokens for example in examples]))
    values = torch.cat([run_batch(batch, [examples[row] for row in batch.rows]) for batch in batches])
    return values[np.argsort(np.concatenate([batch.rows for batch in batches]))].cpu()


def assert_same_values_and_gradients(actual, model, expected, reference):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    weights = torch.rand(actual.shape, generator=torch.Generator().manual_seed(0))
    for values in (actual, expected):
        (values * weights).mean().backward()
    actual_gradients = {
        name: parameter.grad.cpu() for name, parameter in model.named_parameters() if parameter.grad is not None
    }
    expected_gradients = {
        name: parameter.grad for name, parameter in reference.named_parameters() if parameter.grad is not None
    }
    assert max(gradient.abs().max() for gradient in expected_gradients.values()) > 0.01
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("architecture", "config_overrides", "packing"),
    [
        *((name, {}, Packing.TREE) for name in TREE_MODELS),
        ("opt", {}, Packing.PADDED),
        ("granite", {}, Packing.PADDED),
        ("phi3", LONGROPE, Packing.EQUAL_LENGTHS),
    ],
)
def test_token_losses_and_gradients_match_transformers(tmp_path, architecture, config_overrides, packing, device):
    directory = tiny.make_model(tmp_path, architecture, **config_overrides)
    for seed in range(3):
        examples = make_examples(seed)
        model = TextModel(load_backbone(directory, needs_head=True, device=device)).train()
        assert model.backbone.packing is packing
        assert not model.backbone.transformer.use_kernels, "on a GPU, use_kernels downloads kernels from the Hub"
        if seed == 2:
            model.backbone.transformer.activation_checkpointing_enable({"use_reentrant": False})
        reference = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()
        expected = compute_reference_losses(reference, examples)
        assert_same_values_and_gradients(
            run_in_row_order(model.backbone, examples, model), model.backbone.model, expected, reference
        )
        (outputs,), _ = run_models([model], [examples])  # without gradients, the last MLP skips unread nodes
        np.testing.assert_allclose(outputs["loss"], expected.detach(), rtol=1e-4)


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize(
    ("architecture", "packing"),
    [*((name, Packing.SEGMENTS) for name in SEGMENT_MODELS), ("mpnet", Packing.PADDED), ("llama", Packing.TREE)],
)
def test_pooled_states_and_gradients_match_transformers(tmp_path, architecture, packing, device):
    directory = tiny.make_model(tmp_path, architecture, pad_token_id=1)
    for seed in range(3):
        examples = make_examples(seed)
        backbone = load_backbone(directory, needs_head=False, device=device).train()
        assert backbone.packing is packing
        actual = run_in_row_order(
            backbone, examples, lambda batch, _, backbone=backbone: backbone.mean_states(batch)[batch.row_path_indices]
        )
        reference = AutoModel.from_pretrained(directory, attn_implementation="eager").eval()
        states = [reference(torch.tensor(example.tokens)[None].long()).last_hidden_state[0] for example in examples]
        expected = torch.stack([sequence_states.mean(0) for sequence_states in states])
        assert_same_values_and_gradients(actual, backbone.model.base_model, expected, reference)


def save_deep_model(directory, model_type, edit_weights=None):
    """Save a multimodal model whose text tower has 6 layers. In Gemma 4, the last 2 reuse earlier keys and values."""
    config = build_tiny_config(model_type)
    text_values = config.text_config.to_dict() | {"num_hidden_layers": 6, "final_logit_softcapping": None}
    if model_type.startswith("gemma"):
        text_values["final_logit_softcapping"] = 2.0
    for name in text_values.keys() & {"layer_types", "no_rope_layers"}:
        text_values[name] = text_values[name][:2] * 3
    for name in ("per_layer_config", "moe_layers", "kv_sharing_modes"):  # derived from the other values
        text_values.pop(name, None)
    if model_type == "gemma4":
        text_values["num_kv_shared_layers"] = 2
    config = type(config)(**config.to_dict() | {"text_config": text_values})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    if edit_weights:
        with torch.no_grad():
            edit_weights(model)
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize("model_type", MULTIMODAL_TREE_MODELS)
def test_multimodal_models_run_on_a_tree_and_share_only_equal_layers(tmp_path, model_type):
    edits = {
        "base": None,
        "last layer": lambda model: get_layers(model)[-1].self_attn.o_proj.weight.mul_(2),
        "embeddings": lambda model: model.get_input_embeddings().weight.add_(0.1),
    }
    references = [save_deep_model(tmp_path / name, model_type, edit) for name, edit in edits.items()]
    models = [TextModel(load_backbone(str(tmp_path / name), needs_head=True)) for name in edits]
    assert models[0].backbone.packing is Packing.TREE
    optimize_for_inference([model.backbone for model in models])
    shared_count = 2 if model_type == "gemma4" else 5
    assert [count_shared_layers(model) for model in models] == [shared_count, shared_count, 0]
    examples = make_examples(0)
    outputs, _ = run_models(models, [examples] * 3)
    for values, reference in zip(outputs, references, strict=True):
        np.testing.assert_allclose(values["loss"], compute_reference_losses(reference, examples).detach(), rtol=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_padded_attention_matches_transformers(tmp_path, architecture):
    directory = tiny.make_model(tmp_path, architecture)
    examples = make_examples(0)
    (actual,), _ = run_models([TextModel(load_backbone(directory, needs_head=True, attention="padded"))], [examples])
    reference = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    np.testing.assert_allclose(actual["loss"], compute_reference_losses(reference, examples).detach(), rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("variant", [{}, {"use_rslora": True}, {"use_dora": True}], ids=str)
def test_merged_and_fused_adapters_match_peft(tmp_path, architecture, variant):
    base = tiny.make_model(tmp_path / "base", architecture)
    examples = make_examples(0)
    config = LoraConfig(target_modules="all-linear", lora_alpha=4, lora_dropout=0.5, init_lora_weights=False, **variant)
    reference = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    reference.save_pretrained(tmp_path / "adapter")
    for optimize in (lambda backbone: optimize_for_inference([backbone]), replace_lora_layers):
        backbone = load_backbone(str(tmp_path / "adapter"), needs_head=True)
        optimize(backbone)
        (actual,), _ = run_models([TextModel(backbone)], [examples])
        np.testing.assert_allclose(actual["loss"], compute_reference_losses(reference, examples).detach(), rtol=1e-4)


def test_flex_attention_on_the_cpu_matches_transformers(tmp_path):
    """Test only the forward pass, because flex_attention has no backward pass on CPUs.

    Gemma 2 covers a sliding window, soft-capping and grouped-query attention.
    """
    directory = tiny.make_model(tmp_path, "gemma2")
    examples = make_examples(0)
    (actual,), _ = run_models(
        [TextModel(load_backbone(directory, needs_head=True, attention="flex", pack_tokens=128))], [examples]
    )
    reference = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")
    np.testing.assert_allclose(actual["loss"], compute_reference_losses(reference, examples).detach(), rtol=1e-4)
