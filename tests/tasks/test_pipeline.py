"""sentence-transformers files, tested without that library. tests/extras compares the embeddings with the library's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

import capt_ray
from capt_ray.engine.model_source import compute_model_version, find_model, get_local_copy
from capt_ray.engine.weights import make_trainable
from capt_ray.storage.location import Location
from capt_ray.tasks.forward import load_model
from capt_ray.tasks.recommend.pipeline import read_pipeline
from tests import tiny

CONTEXT = "a scary film"
DENSE_WEIGHT = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


def write_files(directory, files):
    for name, value in files.items():
        Path(directory, name).parent.mkdir(exist_ok=True)
        Path(directory, name).write_text(json.dumps(value))


def list_modules(*types):
    return [
        {"name": str(index), "path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(types)
    ]


def add_pipeline(directory):
    """Write a pipeline with prompts, CLS pooling, a Dense layer with tanh, and normalization."""
    files = {
        "modules.json": list_modules("Transformer", "Pooling", "Dense", "Normalize"),
        "config_sentence_transformers.json": {"prompts": {"query": "new: ", "document": "old: "}},
        "sentence_bert_config.json": {"max_seq_length": 40},
        "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "2_Dense/config.json": {"in_features": 32, "out_features": 8, "bias": False},
    }
    write_files(directory, files)
    save_file({"linear.weight": 0.1 * DENSE_WEIGHT}, Path(directory, "2_Dense/model.safetensors"))
    return directory


@pytest.fixture
def embedding_model(bert, tmp_path):
    return add_pipeline(shutil.copytree(bert, tmp_path / "embedding-model"))


def compute_probabilities(model, items=None, **options):
    predictions = capt_ray.Recommender(model, items, dtype="float32", **options).recommend(CONTEXT, top=20)
    return [item["probability"] for item in sorted(predictions, key=lambda item: item["item_id"])]


def save_recommender(backbone, directory, lora_rank):
    """Write the model that `train` would write after zero steps."""
    task, hardware = tiny.create_task([backbone], tiny.make_recommendation_rows(1), tiny.make_items())
    model = load_model(task, task.sources[0], hardware, torch.float32)
    model.backbone.model = make_trainable(model.backbone.model, lora_rank)
    model.save_weights(
        {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}, directory
    )
    task.save_metadata(directory)
    return directory


@torch.no_grad()
def test_prompts_pooling_dense_and_normalization_are_applied(embedding_model):
    model = AutoModel.from_pretrained(embedding_model)
    tokenizer = AutoTokenizer.from_pretrained(embedding_model)

    def embed_text(text):
        state = model(tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state[0, 0]
        return torch.nn.functional.normalize(torch.tanh(0.1 * DENSE_WEIGHT @ state), dim=0)

    task, hardware = tiny.create_task([embedding_model], tiny.make_recommendation_rows(1), tiny.make_items())
    (recommender,) = task.load_inference_models(hardware)
    item_states = torch.stack([embed_text(f"old: {text}") for text in task.catalogue.items["text"].to_pylist()])
    torch.testing.assert_close(recommender.centre, item_states.mean(0))
    logits = 10 * recommender.direction(item_states) @ recommender.direction(embed_text(f"new: {CONTEXT}")[None])[0]
    np.testing.assert_allclose(compute_probabilities(embedding_model, tiny.make_items()), logits.softmax(0), rtol=1e-3)


def test_truncation_preserves_the_prompt_and_the_end_of_the_context(embedding_model):
    task, _ = tiny.create_task([embedding_model], tiny.make_recommendation_rows(1), tiny.make_items())
    encoder = task.encoders[0]
    example, error = encoder(pa.table({"context": ["red " * 60 + "ghost", " "], "item_id": ["0001"] * 2}))
    text = encoder.tokenizer.decode(example.tokens)
    assert (len(example.tokens), text[:7], text[-13:]) == (40, "<s>new:", "red ghost</s>")
    assert str(error) == "the context is empty"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_trained_and_exported_models_preserve_their_pipeline(embedding_model, tmp_path, lora_rank):
    expected = compute_probabilities(embedding_model, tiny.make_items())
    trained_model = save_recommender(embedding_model, tmp_path / "trained", lora_rank)
    np.testing.assert_allclose(compute_probabilities(trained_model), expected, rtol=1e-3)
    for source, name in ((trained_model, "exported"), (tmp_path / "exported", "exported-again")):
        capt_ray.export(source, tmp_path / name)
        np.testing.assert_allclose(compute_probabilities(tmp_path / name), expected, rtol=1e-3)
        assert not (tmp_path / name / "query.safetensors").exists()


def test_recommender_trained_with_mean_pooling_ignores_the_pipeline_of_its_base(bert, tmp_path):
    base = shutil.copytree(bert, tmp_path / "base")
    trained_model = save_recommender(base, tmp_path / "trained", lora_rank=2)
    expected = compute_probabilities(trained_model, tiny.make_items(24))
    add_pipeline(base)
    assert compute_probabilities(trained_model, tiny.make_items(24)) == expected


def test_other_recommenders_ignore_the_pipeline(bert, embedding_model):
    expected = compute_probabilities(bert, tiny.make_items(), recommender="rta")
    assert compute_probabilities(embedding_model, tiny.make_items(), recommender="rta") == expected


def test_module_files_are_part_of_the_fingerprint_and_of_a_local_copy(embedding_model, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.engine.model_source.cached_assets_path", lambda *_: tmp_path / "cache")
    location = Location.from_path(embedding_model)
    fingerprint = find_model(str(embedding_model)).fingerprint
    version = compute_model_version(location)
    assert (get_local_copy(location, version, bool) / "2_Dense/model.safetensors").is_file()
    write_files(embedding_model, {"1_Pooling/config.json": {"pooling_mode": "max"}})
    assert find_model(str(embedding_model)).fingerprint != fingerprint
    assert compute_model_version(location) != version


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": list_modules("Transformer", "Pooling", "Router")}, "'Router'"),
        ({"modules.json": list_modules("Transformer", "Dense")}, "expected Transformer, Pooling"),
        ({"modules.json": list_modules("Transformer", "Pooling", "Normalize", "Dense")}, "no 3_Dense/config.json"),
        ({"modules.json": {"0": 1}}, "invalid sentence-transformers files"),
        ({"1_Pooling/config.json": {"pooling_mode": "attention"}}, "pooling_mode 'attention'"),
        ({"2_Dense/config.json": {"bias": True}}, "'linear.bias'"),
        ({"2_Dense/config.json": {"activation_function": "custom.Swish"}}, "custom.Swish"),
        ({"2_Dense/config.json": {"use_residual": True}}, "'use_residual'"),
        ({"sentence_bert_config.json": {"modality_config": {"message": {}}}}, "'modality_config'"),
        ({"config_sentence_transformers.json": {"truncate_dim": 4}}, "'truncate_dim'"),
    ],
)
def test_unsupported_pipeline_is_rejected_by_name(embedding_model, files, message):
    write_files(embedding_model, files)
    with pytest.raises(capt_ray.InputError, match=message):
        tiny.create_task([embedding_model], tiny.make_recommendation_rows(1), tiny.make_items())


@pytest.mark.slow
def test_adapt_preserves_the_pipeline(cluster, embedding_model, tmp_path):
    tiny.write_phase(tmp_path / "phase")
    stale_model = save_recommender(embedding_model, tmp_path / "stale", lora_rank=2)
    capt_ray.adapt(model=stale_model, data=tmp_path / "phase", out=tmp_path / "run", criterion="capt", dtype="float32")
    pipeline = read_pipeline(find_model(str(tmp_path / "run/model")))
    assert (pipeline.prompts.query, pipeline.pooling_modes, len(pipeline.modules)) == ("new: ", ("cls",), 2)
    assert capt_ray.export(tmp_path / "run", tmp_path / "exported")["dimensions"] == 9


def test_sentence_transformers_adapter_is_rejected(tmp_path):
    adapter = add_pipeline(tiny.make_adapter_pair(tmp_path, "bert")[0])
    with pytest.raises(capt_ray.InputError, match="merge it with peft first"):
        read_pipeline(find_model(adapter))
