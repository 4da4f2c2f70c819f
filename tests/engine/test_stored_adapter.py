"""Compares scoring, training and export with peft, for adapters that store more than LoRA matrices."""

import json
from typing import NamedTuple

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import capt_ray
from capt_ray.engine.model_source import find_model
from capt_ray.engine.stored_adapter import get_vocabulary_size
from tests import tiny
from tests.engine.in_process import (
    TOKEN_IDS,
    compute_losses,
    compute_reference_losses,
    load_backbone,
    run_backbone,
    train_one_step,
)

BASE_VOCABULARY_SIZE = 340
ADDED_IDS = [340, 341, 342]


class Case(NamedTuple):
    options: dict = {}
    is_tied: bool = False
    vocabulary_size: int = BASE_VOCABULARY_SIZE
    save_embedding_layers: bool | str = "auto"
    architecture: str = "llama"

    @property
    def token_ids(self):
        return (*TOKEN_IDS, *ADDED_IDS, 8) if self.vocabulary_size > BASE_VOCABULARY_SIZE else TOKEN_IDS


EMBEDDING_MODULES = ["embed_tokens", "lm_head"]
CASES = {
    "saved embeddings": Case(save_embedding_layers=True),
    "saved tied embeddings": Case(is_tied=True, save_embedding_layers=True),
    "added tokens": Case(vocabulary_size=343),
    "added tokens, padded": Case(is_tied=True, vocabulary_size=384),
    "added tokens, modules_to_save": Case({"modules_to_save": EMBEDDING_MODULES}, vocabulary_size=343),
    "added tokens, modules_to_save, tied": Case({"modules_to_save": EMBEDDING_MODULES}, True, 343, False),
    "added tokens, trainable, tied": Case({"trainable_token_indices": ADDED_IDS}, True, 343, False),
    "added tokens, trainable, tied, saved": Case({"trainable_token_indices": ADDED_IDS}, True, 343),
    "added tokens, trainable": Case({"trainable_token_indices": ADDED_IDS}, False, 343),
    "added tokens, LoRA on both": Case({"target_modules": ["q_proj", *EMBEDDING_MODULES]}, False, 343),
    "added tokens, padded path": Case({"modules_to_save": EMBEDDING_MODULES}, True, 343, architecture="granite"),
    "modules_to_save, kept tied": Case({"modules_to_save": EMBEDDING_MODULES[:1], "ensure_weight_tying": True}, True),
    "modules_to_save, head of tied": Case({"modules_to_save": ["lm_head", "input_layernorm"]}, True),
    "LoRA on tied embeddings": Case({"target_modules": ["q_proj", "embed_tokens"]}, True),
    "LoRA on scaled embeddings": Case({"target_modules": EMBEDDING_MODULES[:1]}, True, architecture="gemma3_text"),
    "LoRA on tied head": Case({"target_modules": ["q_proj", "lm_head"]}, True),
    "LoRA on both, kept tied": Case({"target_modules": EMBEDDING_MODULES, "ensure_weight_tying": True}, True),
    "biases": Case({"target_modules": ["q_proj"], "bias": "all"}, architecture="qwen2"),
}


def save_adapter(directory, case):
    """Save a base model and an adapter, and return the peft model. All its stored tensors differ from the base."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([f"<filler_{index}>" for index in range(BASE_VOCABULARY_SIZE - len(tokenizer))])
    base = tiny.make_model(directory / "base", case.architecture, tokenizer=tokenizer, tie_word_embeddings=case.is_tied)
    model = AutoModelForCausalLM.from_pretrained(base)
    if case.vocabulary_size > BASE_VOCABULARY_SIZE:
        tokenizer.add_tokens([f"<item_{token_id}>" for token_id in ADDED_IDS])
        model.resize_token_embeddings(case.vocabulary_size, mean_resizing=False)
    if case.save_embedding_layers is True:
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight.data += 0.2 * torch.randn_like(layer.weight)
    options = {"target_modules": ["q_proj", "v_proj"]} | case.options
    model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(directory / "adapter", save_embedding_layers=case.save_embedding_layers)
    tokenizer.save_pretrained(directory / "adapter")
    return model


def load_with_peft(directory, case):
    base = AutoModelForCausalLM.from_pretrained(directory.parent / "base")
    base.resize_token_embeddings(case.vocabulary_size, mean_resizing=False)
    return PeftModel.from_pretrained(base, directory)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_scoring_and_export_equal_peft(tmp_path, case):
    expected = compute_reference_losses(save_adapter(tmp_path, case), case.token_ids)
    assert get_vocabulary_size(find_model(str(tmp_path / "adapter"))) == case.vocabulary_size
    np.testing.assert_allclose(compute_losses(tmp_path / "adapter", case.token_ids), expected, atol=1e-4)
    capt_ray.export(tmp_path / "adapter", tmp_path / "exported")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    np.testing.assert_allclose(compute_reference_losses(exported, case.token_ids), expected, atol=1e-4)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
@torch.no_grad()
def test_scoring_an_adapter_with_its_base_preserves_both_losses(tmp_path, case, dtype, tolerance):
    references = [save_adapter(tmp_path, case), AutoModelForCausalLM.from_pretrained(tmp_path / "base")]
    task, hardware = tiny.create_task([tmp_path / "adapter", tmp_path / "base"], tiny.make_text_rows(1), dtype=dtype)
    for model, reference in zip(task.load_inference_models(hardware), references, strict=True):
        losses = run_backbone(model.backbone, TOKEN_IDS)
        np.testing.assert_allclose(losses, compute_reference_losses(reference), atol=tolerance)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("lora_rank", [2, 0])
def test_training_starts_from_the_adapter_and_saves_all_its_tensors(tmp_path, case, lora_rank):
    expected = compute_reference_losses(save_adapter(tmp_path, case), case.token_ids)
    trained_directory = tmp_path / "trained"
    losses, model = train_one_step(tmp_path / "adapter", trained_directory, lora_rank, 0.01, case.token_ids)
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    with torch.no_grad():
        expected = run_backbone(model.backbone, case.token_ids).numpy()
    assert expected.mean() < losses.mean()
    reloaded = (
        load_with_peft(trained_directory, case)
        if lora_rank
        else AutoModelForCausalLM.from_pretrained(trained_directory)
    )
    np.testing.assert_allclose(compute_reference_losses(reloaded, case.token_ids), expected, atol=1e-4)
    np.testing.assert_allclose(compute_losses(trained_directory, case.token_ids), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["saved embeddings", "added tokens, modules_to_save", "added tokens, trainable", "biases"]
)
def test_training_in_bfloat16_rounds_no_stored_tensor(tmp_path, name):
    save_adapter(tmp_path, CASES[name])
    train_one_step(tmp_path / "adapter", tmp_path / "trained", 2, learning_rate=0.0, dtype="bfloat16")
    before, after = (load_file(tmp_path / model / "adapter_model.safetensors") for model in ("adapter", "trained"))
    # With save_embedding_layers, peft stores a second copy of each of modules_to_save.
    expected = {key: tensor for key, tensor in before.items() if ".modules_to_save." not in key}
    torch.testing.assert_close(after, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["LoRA on tied head", "added tokens, modules_to_save", "added tokens, trainable, tied"]
)
def test_head_rows_include_the_adapter(tmp_path, name):
    head = save_adapter(tmp_path, CASES[name]).get_output_embeddings()
    token_ids = CASES[name].token_ids
    rows = load_backbone(tmp_path / "adapter").compute_head_rows(token_ids)
    torch.testing.assert_close(rows, head(torch.eye(32)).T[list(token_ids)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["added tokens, modules_to_save", "added tokens, trainable, tied"])
def test_train_keeps_added_tokens_under_zero_3(cluster, tmp_path, name):
    case = CASES[name]
    expected = compute_reference_losses(save_adapter(tmp_path, case), case.token_ids)
    options = {"learning_rate": 1e-12, "epochs": 1, "workers": 2, "zero_stage": 3, "dtype": "bfloat16"}
    capt_ray.train(model=tmp_path / "adapter", data=tiny.make_text_rows(8), out=tmp_path / "trained", **options)
    trained_directory = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "trained")
    np.testing.assert_allclose(compute_reference_losses(trained_directory, case.token_ids), expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": ADDED_IDS}], ids=str
)
def test_added_token_without_a_stored_embedding_is_rejected(tmp_path, options):
    save_adapter(tmp_path, Case(options, vocabulary_size=343, save_embedding_layers=False))
    with pytest.raises(capt_ray.InputError, match="adds token id 340"):
        compute_losses(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("score.weight", (2, 32)),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", (3, 32)),
        ("lm_head.weight", (340, 32)),
    ],
    ids=["unknown", "wrong shape", "differs from its tied tensor"],
)
def test_unconsumed_adapter_tensor_is_an_error(tmp_path, key, shape):
    save_adapter(tmp_path, CASES["saved tied embeddings"])
    weights_file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights_file).items()}
    save_file(tensors | {f"base_model.model.{key}": torch.ones(shape)}, weights_file)
    with pytest.raises(capt_ray.InputError, match="does not match its base model"):
        compute_losses(tmp_path / "adapter")


@pytest.mark.parametrize("option", [{"alora_invocation_tokens": [5]}, {"task_type": "SEQ_CLS"}], ids=str)
def test_unsupported_adapter_option_is_rejected_by_name(tmp_path, option):
    save_adapter(tmp_path, Case())
    config_file = tmp_path / "adapter/adapter_config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | option))
    with pytest.raises(capt_ray.InputError, match=next(iter(option))):
        find_model(str(tmp_path / "adapter"))
