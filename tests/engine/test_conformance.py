"""Every language model and text encoder in transformers either matches its reference or is rejected by name."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from capt_ray.config.options import EngineOptions
from capt_ray.engine.architectures import REJECTED_ARCHITECTURES
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.hardware import detect_hardware
from capt_ray.engine.model_source import find_model
from capt_ray.engine.optimization import optimize_for_inference
from capt_ray.engine.weights import make_trainable
from capt_ray.errors import InputError
from capt_ray.tasks.examples import Example
from capt_ray.tasks.forward import run_models
from capt_ray.tasks.text.task import TextModel
from tests.engine.tiny_configs import VOCABULARY_SIZE, build_tiny_config

MASKED_MODELS = set(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES)
CAUSAL_MODELS = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MULTIMODAL_MODELS = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
ENCODERS = {*MASKED_MODELS, "bert-generation", "embedding_gemma2", "embedding_gemma2_text", "splinter"}
ENCODERS |= set(modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES) - CAUSAL_MODELS
# Causal only with `is_decoder`, such as BERT and the decoder of BART.
OPTIONAL_DECODERS = CAUSAL_MODELS & (ENCODERS | {*modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES})
REJECTED_MODELS = {model_type for model_types in REJECTED_ARCHITECTURES.values() for model_type in model_types}
TIMM_MODELS = {"fast_vlm", "gemma3n", "perception_lm"}
MAX_PARAMETER_COUNT = 30_000_000


def build_sequences():
    """Return three sequences of different lengths. Two share a prefix and exceed the sliding window."""
    tokens = np.random.default_rng(0).integers(5, VOCABULARY_SIZE - 20, 40, dtype=np.int32)
    return [tokens[:22], np.concatenate([tokens[:10], tokens[22:31]]), tokens[33:]]


def save_random_model(auto_class, config, directory):
    with torch.device("meta"):
        assert auto_class.from_config(config).num_parameters() < MAX_PARAMETER_COUNT, "extend tiny_configs.py"
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    model.save_pretrained(directory)
    return model


def run_reference(model, tokens, is_encoder):
    """Return the mean hidden state and the mean next-token loss of one unpadded sequence."""
    input_ids = torch.tensor(tokens)[None].long()
    if is_encoder:
        return model(input_ids=input_ids).last_hidden_state[0].mean(0), None
    outputs = model(input_ids=input_ids, output_hidden_states=True, use_cache=False)
    states = outputs.hidden_states[-1]
    if states.ndim == 4:  # Gemma 3n reports several streams, which its decoder then merges
        states = model.model(input_ids=input_ids, use_cache=False).last_hidden_state
    return states[0].mean(0), cross_entropy(outputs.logits[0, :-1], input_ids[0, 1:])


def assert_new_adapter_trains(backbone, expected_state):
    """Assert that training mode gives `expected_state`, so dropout is disabled, and a nonzero gradient."""
    if backbone.source.config.model_type in ("ibert", "squeezebert"):  # they have no nn.Linear
        with pytest.raises(InputError, match="set lora_rank=0"):
            make_trainable(backbone.model, lora_rank=2)
        return
    backbone.model = make_trainable(backbone.model, lora_rank=2)
    (state,) = backbone.train().mean_states(next(backbone.iter_batches(build_sequences()[:1])))
    torch.testing.assert_close(state, expected_state, rtol=1e-3, atol=1e-4)
    state[0].backward()
    assert any(weight.grad.any() for weight in backbone.parameters() if weight.grad is not None)


@torch.no_grad()
def assert_equal_outputs(auto_class, config, directory):
    reference = save_random_model(auto_class, config, directory)
    sequences = build_sequences()
    is_encoder = auto_class is AutoModel
    states, losses = zip(*(run_reference(reference, tokens, is_encoder) for tokens in sequences), strict=True)
    hardware = detect_hardware(EngineOptions.parse({"dtype": "float32", "device": "cpu"}))
    backbone = Backbone(find_model(str(directory)), hardware, torch.float32, needs_head=not is_encoder)
    assert backbone.is_causal != is_encoder
    optimize_for_inference([backbone])
    for batch in backbone.iter_batches(sequences):
        expected = torch.stack([states[row] for row in batch.rows])
        torch.testing.assert_close(backbone.mean_states(batch)[batch.row_path_indices], expected, rtol=1e-3, atol=1e-4)
    if not is_encoder:
        examples = [Example(tokens[:-1], np.arange(len(tokens) - 1), tokens[1:]) for tokens in sequences]
        (values,), _ = run_models([TextModel(backbone)], [examples])
        np.testing.assert_allclose(values["loss"], losses, rtol=2e-5)
    with torch.enable_grad():
        assert_new_adapter_trains(Backbone(backbone.source, hardware, torch.float32, not is_encoder), states[0])


def assert_rejected_by_name(model_type, directory):
    # The default text config of gemma4_assistant fails its own validation.
    text_config = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    arguments = {"text_config": text_config} if model_type == "gemma4_assistant" else {}
    (directory / "config.json").write_text(json.dumps({"model_type": model_type, **arguments}))
    with pytest.raises(InputError, match=f"has the architecture '{model_type}'"):
        find_model(str(directory))


@pytest.mark.parametrize("model_type", sorted(ENCODERS | CAUSAL_MODELS | MULTIMODAL_MODELS))
def test_architecture_matches_transformers_or_is_rejected(tmp_path, model_type):
    if model_type in TIMM_MODELS and find_spec("timm"):
        pytest.skip("timm has no tiny vision tower")
    if model_type in REJECTED_MODELS | TIMM_MODELS or (config := build_tiny_config(model_type)).is_encoder_decoder:
        assert_rejected_by_name(model_type, tmp_path)
    elif model_type in ENCODERS:
        assert_equal_outputs(AutoModel, config, tmp_path)
    else:
        auto_class = AutoModelForImageTextToText if model_type in MULTIMODAL_MODELS else AutoModelForCausalLM
        assert_equal_outputs(auto_class, config, tmp_path)


@pytest.mark.parametrize("model_type", sorted(OPTIONAL_DECODERS - REJECTED_MODELS - MULTIMODAL_MODELS))
def test_optional_decoder_matches_transformers(tmp_path, model_type):
    config = build_tiny_config(model_type, is_decoder=True, is_encoder_decoder=False)
    assert_equal_outputs(AutoModelForCausalLM, config, tmp_path)


@pytest.mark.parametrize("model_type", ["clip", "vit", "wav2vec2"])
def test_model_of_another_modality_is_rejected(tmp_path, model_type):
    assert_rejected_by_name(model_type, tmp_path)


def test_documentation_lists_every_rejected_architecture():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert [model_type for model_type in sorted(REJECTED_MODELS | TIMM_MODELS) if f"`{model_type}`" not in page] == []
