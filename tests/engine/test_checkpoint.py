"""Full checkpoints: unconsumed tensors, quantized weights, and the text tower of a multimodal model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BertForMaskedLM

import capt_ray
from capt_ray.engine.architectures import get_layers
from capt_ray.engine.model_source import find_model
from capt_ray.engine.weights import load_merged_model
from tests import tiny
from tests.engine.in_process import compute_losses, compute_reference_losses, train_one_step
from tests.engine.tiny_configs import build_tiny_config

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def update_checkpoint(directory, tensors=(), removed_keys=(), **config_overrides):
    weights_file = Path(directory, "model.safetensors")
    config_file = Path(directory, "config.json")
    remaining_tensors = {
        key: tensor.clone() for key, tensor in load_file(weights_file).items() if key not in removed_keys
    }
    save_file(remaining_tensors | dict(tensors), weights_file, metadata={"format": "pt"})
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config_overrides))


@pytest.mark.parametrize(
    ("architecture", "key"),
    [
        ("llama", "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", "model.layers.2.mlp.up_proj.weight"),
        ("llama", "score.weight"),
        ("bert", "encoder.layer.0.output.gate.weight"),
        ("bert", "linear.weight"),
    ],
)
def test_unconsumed_tensor_is_an_error(tmp_path, architecture, key):
    directory = tiny.make_model(tmp_path, architecture)
    update_checkpoint(directory, {key: torch.ones(2)})
    with pytest.raises(capt_ray.InputError, match=f"does not use: '{key}'"):
        load_merged_model(find_model(directory), torch.float32, needs_head=architecture == "llama")


def test_stored_attention_mask_buffer_is_ignored(tmp_path):
    directory = tiny.make_model(tmp_path, "gpt2")
    expected = compute_losses(directory)
    update_checkpoint(directory, {"transformer.h.0.attn.masked_bias": torch.tensor(-1e4)})
    np.testing.assert_array_equal(compute_losses(directory), expected)


def test_tensor_of_another_shape_is_an_error(tmp_path):
    directory = tiny.make_model(tmp_path)
    update_checkpoint(directory, vocab_size=350)
    with pytest.raises(capt_ray.InputError, match=r"shapes differ from config.json: 'lm_head.weight'"):
        load_merged_model(find_model(directory), torch.float32, needs_head=True)


def test_task_head_of_an_encoder_is_not_needed(tmp_path):
    stored_model = BertForMaskedLM(AutoConfig.for_model("bert", **tiny.BASE_CONFIG, vocab_size=340))
    stored_model.save_pretrained(tmp_path)
    loaded_model = load_merged_model(find_model(str(tmp_path)), torch.float32, needs_head=False)
    torch.testing.assert_close(loaded_model.encoder.state_dict(), stored_model.bert.encoder.state_dict())


def quantize_fp8(model):
    """Return the tensors and config of an FP8 checkpoint with 16 x 16 blocks, and set `model` to their values."""
    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scales = 0.002 + 0.002 * torch.rand(weight.shape[0] // 16, weight.shape[1] // 16)
            expanded = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
            tensors |= {name: (weight.data / expanded).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            weight.data = tensors[name].float() * expanded
    return tensors, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}


def quantize_mxfp4(model):
    """Return the tensors and config of random MXFP4 experts, and set `model` to their values.

    MXFP4 stores two codes per byte and one exponent per 32 codes.
    """
    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            expert_count, input_size, output_size = weight.shape
            codes = torch.randint(16, (expert_count, output_size, input_size // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(122, 125, codes.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": exponents}
            weight.data = (FP4_VALUES[codes.long()] * 2 ** (exponents[..., None] - 127.0)).flatten(2).mT.contiguous()
    return tensors, {"quant_method": "mxfp4"}


@pytest.mark.parametrize(("architecture", "quantize"), [("qwen3", quantize_fp8), ("gpt_oss", quantize_mxfp4)])
def test_quantized_checkpoint_is_dequantized_without_a_kernel(tmp_path, monkeypatch, architecture, quantize):
    for module in ("hub_kernels", "mxfp4"):
        monkeypatch.setattr(f"transformers.integrations.{module}.get_kernel", pytest.fail, raising=False)
    torch.manual_seed(0)
    reference = AutoModelForCausalLM.from_config(build_tiny_config(architecture)).eval()
    directory = tmp_path / "quantized"
    reference.save_pretrained(directory)
    tiny.make_tokenizer().save_pretrained(directory)
    tensors, quantization = quantize(reference)
    removed_keys = [key.removesuffix("_blocks") for key in tensors]
    update_checkpoint(directory, tensors, removed_keys, quantization_config=quantization)
    expected = compute_reference_losses(reference)
    np.testing.assert_allclose(compute_losses(directory), expected, atol=1e-4)
    capt_ray.export(directory, tmp_path / "exported")
    assert "quantization_config" not in (tmp_path / "exported/config.json").read_text()
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    np.testing.assert_allclose(compute_reference_losses(exported), expected, atol=1e-4)


def test_fp8_tensor_without_its_scale_is_rejected(tmp_path):
    directory = Path(tiny.make_model(tmp_path, "qwen3"))
    tensors, quantization = quantize_fp8(AutoModelForCausalLM.from_pretrained(directory))
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    update_checkpoint(directory, tensors, [], quantization_config=quantization)
    with pytest.raises(capt_ray.InputError, match=r"without their scales: 'model.layers.1.mlp.up_proj.weight'$"):
        compute_losses(directory)


@pytest.mark.parametrize("method", ["awq", "bitsandbytes", "compressed-tensors", "gptq"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_other_quantization_is_rejected_by_name(tmp_path, method, is_nested):
    config = build_tiny_config("mistral3")
    (config.text_config if is_nested else config).quantization_config = {"quant_method": method}
    config.save_pretrained(tmp_path)
    with pytest.raises(capt_ray.InputError, match=f"quant_method='{method}'"):
        find_model(str(tmp_path))


def test_config_cannot_name_a_kernel(tmp_path):
    directory = tmp_path / "model"
    reference = AutoModelForCausalLM.from_config(build_tiny_config("mixtral")).eval()
    reference.save_pretrained(directory)
    update_checkpoint(directory, attn_implementation="absent/attention", experts_implementation="sonicmoe")
    np.testing.assert_allclose(compute_losses(directory), compute_reference_losses(reference), atol=1e-4)


@pytest.mark.parametrize("architecture", ["gemma3", "llama4", "mistral3", "qwen3_vl"])
def test_multimodal_model_trains_and_exports_its_text_tower(tmp_path, architecture):
    config = build_tiny_config(architecture)
    config.text_config.attention_dropout = 0.5
    torch.manual_seed(0)
    stored_model = AutoModelForImageTextToText.from_config(config).eval()
    stored_model.save_pretrained(tmp_path / "base")
    tiny.make_tokenizer().save_pretrained(tmp_path / "base")

    losses, model = train_one_step(tmp_path / "base", tmp_path / "trained", lora_rank=2, learning_rate=0.1)
    np.testing.assert_allclose(losses, compute_reference_losses(stored_model), atol=1e-4)
    trainable = {weight for weight in model.parameters() if weight.requires_grad}
    assert trainable <= set(get_layers(model.backbone.transformer).parameters())
    assert all(weight.grad is not None for weight in trainable)

    auto_class = AutoModelForCausalLM if architecture == "llama4" else AutoModelForImageTextToText
    adapter = PeftModel.from_pretrained(auto_class.from_pretrained(tmp_path / "base"), tmp_path / "trained")
    expected = compute_reference_losses(adapter)
    assert expected.mean() < losses.mean()
    np.testing.assert_allclose(compute_losses(tmp_path / "trained"), expected, atol=1e-4)
    capt_ray.export(tmp_path / "trained", tmp_path / "exported")
    exported = auto_class.from_pretrained(tmp_path / "exported")
    np.testing.assert_allclose(compute_reference_losses(exported), expected, atol=1e-3)


@pytest.mark.parametrize("architecture", ["llama4", "qwen3_5"])
def test_adapter_of_a_complete_multimodal_model_matches_peft(tmp_path, architecture):
    AutoModelForImageTextToText.from_config(build_tiny_config(architecture)).save_pretrained(tmp_path / "base")
    config = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    reference = get_peft_model(AutoModelForImageTextToText.from_pretrained(tmp_path / "base"), config)
    reference.save_pretrained(tmp_path / "adapter")
    np.testing.assert_allclose(compute_losses(tmp_path / "adapter"), compute_reference_losses(reference), atol=1e-4)
