"""Models that share weights and layers for inference give the same losses as separate transformers models."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM

from capt_ray.engine.adapters import round_stochastically
from capt_ray.engine.architectures import SEGMENT_MODELS, TREE_MODELS, get_layers
from capt_ray.engine.compiled import is_compilation_amortized
from capt_ray.engine.model_source import find_model
from capt_ray.engine.optimization import PrepackedLinear, count_shared_layers
from capt_ray.errors import CaptRayError
from capt_ray.tasks.forward import read_losses, run_models
from tests import tiny
from tests.engine.test_against_transformers import compute_reference_losses

ROWS = tiny.make_text_rows(40, max_word_count=60)


def load_optimized_models(model_paths, rows=ROWS, catalogue=None, compiled=False, **options):
    """Return the models, optimized together for inference, and the tokenized `rows`."""
    task, hardware = tiny.create_task(model_paths, rows, catalogue, **{"pack_tokens": 300} | options)
    return task.load_inference_models(hardware, should_compile=compiled), task.encoders[0](rows)


def compute_losses(models, examples, readout=read_losses):
    outputs, _ = run_models(models, [examples] * len(models), readout)
    return np.array([model_outputs["loss"] for model_outputs in outputs])


def get_shared_layer_counts(models):
    return [count_shared_layers(model) for model in models]


def count_weight_bytes(models):
    modules = [module for model in models for module in model.modules()]
    parameters = {weight.data_ptr(): weight for module in modules for weight in module.parameters(recurse=False)}
    prepacked_weights = [module.prepacked_weight for module in modules if isinstance(module, PrepackedLinear)]
    unique_weights = parameters | {id(weight): weight for weight in prepacked_weights}
    return sum(weight.numel() * weight.element_size() for weight in unique_weights.values())


@pytest.mark.parametrize("architecture", [*TREE_MODELS, *SEGMENT_MODELS])
def test_shared_layers_run_once_and_preserve_losses(tmp_path, architecture):
    model_paths = tiny.make_adapter_pair(tmp_path, architecture)
    rows, catalogue = (
        (ROWS, None) if architecture in TREE_MODELS else (tiny.make_recommendation_rows(40), tiny.make_items())
    )
    models, examples = load_optimized_models(model_paths, rows, catalogue)
    assert get_shared_layer_counts(models) == [2, 2]
    called_layers = []
    for layer in (get_layers(models[1].backbone.transformer)[1].layer, get_layers(models[1].backbone.transformer)[2]):
        layer.register_forward_hook(lambda layer, *_: called_layers.append(layer))
    actual = compute_losses(models, examples)
    assert called_layers.count(called_layers[0]) == called_layers.count(called_layers[1]) > 1

    expected = [tiny.compute_losses_in_process(path, rows, catalogue, attention="padded") for path in model_paths]
    assert np.abs(expected[0] - expected[1]).mean() > 0.01
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    np.testing.assert_allclose(compute_losses(models[::-1], examples)[::-1], expected, rtol=1e-4)
    np.testing.assert_allclose(compute_losses(models[1:], examples[:5])[0], expected[1][:5], rtol=1e-4)


def test_only_equal_layers_are_shared(tmp_path):
    def save_model(name, edit_weights=None, **config_overrides):
        return tiny.make_model(tmp_path / name, edit_weights=edit_weights, num_hidden_layers=4, **config_overrides)

    base = save_model("base")
    expected_counts = {
        save_model("third-layer", lambda model: model.model.layers[2].input_layernorm.weight.mul_(2)): 2,
        save_model("embeddings", lambda model: model.model.embed_tokens.weight.add_(0.1)): 0,
        save_model("activation", hidden_act="relu"): 0,
        save_model("head", lambda model: model.lm_head.weight.mul_(2)): 3,
    }
    for other_path, shared_count in expected_counts.items():
        models, examples = load_optimized_models([base, other_path])
        assert get_shared_layer_counts(models) == [shared_count, shared_count]
        np.testing.assert_allclose(
            compute_losses(models, examples)[1], tiny.compute_losses_in_process(other_path, ROWS), rtol=1e-4
        )
    models, examples = load_optimized_models([base, *expected_counts])
    assert get_shared_layer_counts(models) == [2, 2, 0, 0, 2]
    np.testing.assert_allclose(
        compute_losses(models, examples),
        [tiny.compute_losses_in_process(path, ROWS) for path in (base, *expected_counts)],
        rtol=1e-4,
    )


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}], ids=str)
def test_adapters_that_differ_only_in_scale_share_their_base_but_no_layer(llama, tmp_path, variant):
    for alpha in (2, 8):
        torch.manual_seed(0)
        config = LoraConfig(r=1, lora_alpha=alpha, target_modules="all-linear", init_lora_weights=False, **variant)
        get_peft_model(AutoModelForCausalLM.from_pretrained(llama), config).save_pretrained(tmp_path / str(alpha))
    model_paths = [llama, tmp_path / "2", tmp_path / "8"]
    models, examples = load_optimized_models(model_paths)
    assert get_shared_layer_counts(load_optimized_models(model_paths[1:])[0]) == [0, 0]
    assert count_weight_bytes(models) < 1.2 * count_weight_bytes(load_optimized_models([llama])[0])
    np.testing.assert_allclose(
        compute_losses(models, examples), [tiny.compute_losses_in_process(path, ROWS) for path in model_paths], 1e-4
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("lora_options", [{"bias": "all"}, {"init_lora_weights": "olora"}, {}], ids=str)
def test_adapter_that_overwrites_base_weights_does_not_affect_other_models(tmp_path, lora_options):
    base = tiny.make_model(tmp_path / "base", "qwen2")
    adapter = tmp_path / "adapter"
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear", **lora_options)
    )
    for parameter in model.parameters() if lora_options else model.get_input_embeddings().parameters():
        if parameter.requires_grad or not lora_options:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(adapter, save_embedding_layers=not lora_options)
    models, examples = load_optimized_models([base, adapter])
    with torch.no_grad():
        expected = [
            compute_reference_losses(reference, examples)
            for reference in (AutoModelForCausalLM.from_pretrained(base), model)
        ]
    np.testing.assert_allclose(compute_losses(models, examples), expected, rtol=1e-4)
    np.testing.assert_allclose(compute_losses(*load_optimized_models([adapter, base])), expected[::-1], rtol=1e-4)


def test_stochastic_rounding_preserves_an_update_below_bfloat16_resolution():
    torch.manual_seed(0)
    weight = (1 + torch.rand(400, 400)).bfloat16() * torch.randn(400, 400).sign().bfloat16()
    update = 1e-3 * torch.randn(400, 1).sign() * torch.randn(1, 400).sign()
    assert torch.equal((weight + update).bfloat16(), weight)
    merged = round_stochastically(weight + update, torch.bfloat16)
    assert ((merged - weight) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.03)
    assert (merged - weight).abs().max() <= 2**-7
    assert torch.equal(merged, round_stochastically(weight + update, torch.bfloat16))
    assert torch.equal(round_stochastically(weight.float(), torch.bfloat16), weight)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_bfloat16_is_close_to_float32(tmp_path, architecture):
    model_paths = tiny.make_adapter_pair(tmp_path, architecture)
    np.testing.assert_allclose(
        compute_losses(*load_optimized_models(model_paths, dtype="bfloat16")),
        compute_losses(*load_optimized_models(model_paths)),
        rtol=0.03,
    )


@pytest.mark.parametrize("device", tiny.DEVICES)
@pytest.mark.parametrize("attention", ["blocks", "flex"])
def test_compiled_layers_agree_and_are_not_compiled_again_for_each_pack(tmp_path, attention, device):
    model_paths = tiny.make_adapter_pair(tmp_path, "mistral")
    torch._dynamo.reset()
    counters.clear()
    models, examples = load_optimized_models(model_paths, compiled=True, attention=attention, device=device)
    np.testing.assert_allclose(
        compute_losses(models, examples), compute_losses(*load_optimized_models(model_paths)), rtol=1e-4
    )
    graph_count = counters["stats"]["unique_graphs"]
    assert graph_count >= 3
    assert counters["aot_autograd"]["ok"] == counters["aot_autograd"]["total"], "a failed compilation was suppressed"
    for example_count in (3, 11, 25):
        compute_losses(models, examples[:example_count])
    assert counters["stats"]["unique_graphs"] == graph_count


def test_only_a_long_job_is_compiled(llama):
    config = find_model(llama).config
    config.hidden_size = 576
    config.num_hidden_layers = 30
    assert [is_compilation_amortized(config, row_count, "cpu") for row_count in (1000, 100_000)] == [False, True]


def test_out_of_memory_error_halves_pack_tokens_and_preserves_losses(tmp_path):
    rows = tiny.make_text_rows(60)
    rows = rows.set_column(1, "prompt", [[" red" * 90 + prompt for prompt in rows["prompt"].to_pylist()]])
    models, examples = load_optimized_models(tiny.make_adapter_pair(tmp_path), rows, pack_tokens=4000)
    expected = compute_losses(models, examples)
    batch_sizes = []
    max_batch_tokens = max(len(example.tokens) for example in examples) + 20

    def read_losses_with_memory_limit(model, batch, examples):
        if model is models[1]:
            batch_sizes.append(batch.tokens.size)
            if batch.tokens.size > max_batch_tokens:
                raise torch.OutOfMemoryError
        return read_losses(model, batch, examples)

    np.testing.assert_allclose(compute_losses(models, examples, read_losses_with_memory_limit), expected, rtol=1e-4)
    assert batch_sizes[0] > 2 * max_batch_tokens
    assert sum(size > max_batch_tokens for size in batch_sizes) <= np.ceil(np.log2(4000 / max_batch_tokens))
    batch_sizes.clear()
    compute_losses(models, examples, read_losses_with_memory_limit)
    assert max(batch_sizes) <= max_batch_tokens, "the reduced pack_tokens did not persist to the next call"
    max_batch_tokens = 50
    with pytest.raises(CaptRayError, match=r"one row of \d+ tokens does not fit.*max_length"):
        compute_losses(models, examples, read_losses_with_memory_limit)
