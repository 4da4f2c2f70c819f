"""Compares embeddings and exported models with the sentence-transformers library."""

import re

import numpy as np
import pyarrow as pa
import pytest
import torch

import capt_ray
from capt_ray.tasks.forward import load_model
from capt_ray.tasks.recommend.pipeline import Embedder
from tests import tiny

pytest.importorskip("sentence_transformers")
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

CONTEXTS = ["a scary film", "a scary film with a Ghost, at night, and an old love", "Funny"]
ALL_MODES = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
PROMPTS = {"query": "Find a film: ", "document": "An item: "}
BIDIRECTIONAL = {"use_bidirectional_attention": True}


def save_model(directory, architecture, modes, include_prompt=True, do_lower_case=False, **config_overrides):
    backbone = tiny.make_model(directory / "backbone", architecture, **config_overrides)
    torch.manual_seed(0)
    modules = [
        Transformer(backbone, do_lower_case=do_lower_case),
        Pooling(32, modes, include_prompt),
        Dense(32 * len(modes), 24),
        Dense(24, 12, bias=False, activation_function=None),
        Normalize(),
    ]
    SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu").save(
        str(directory / "model"), create_model_card=False
    )
    return directory / "model"


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("bert", {"modes": ALL_MODES}),
        ("bert", {"modes": ALL_MODES, "include_prompt": False, "do_lower_case": True}),
        ("qwen3", {"modes": ALL_MODES, "include_prompt": False}),
        ("gemma3_text", {"modes": ("mean",), **BIDIRECTIONAL}),
    ],
    ids=["encoder", "without the prompt", "causal", "bidirectional"],
)
@torch.no_grad()
def test_embeddings_equal_those_of_the_library(tmp_path, architecture, options):
    directory = save_model(tmp_path, architecture, **options)
    reference = SentenceTransformer(str(directory), device="cpu")
    rows = pa.table({"context": CONTEXTS, "item_id": ["0001"] * len(CONTEXTS)})
    task, hardware = tiny.create_task([directory], rows, tiny.make_items())
    model = load_model(task, task.sources[0], hardware, torch.float32)
    encoder = task.encoders[0]

    texts = task.catalogue.items["text"].to_pylist()
    item_states = model.embed_item_texts(model.backbone, encoder, texts)
    np.testing.assert_allclose(item_states, reference.encode_document(texts), atol=1e-5)
    (batch,) = model.backbone.iter_batches([example.tokens for example in encoder(rows)])
    queries = Embedder(model.backbone, encoder.count_prompt_tokens("context"))(batch)[batch.row_path_indices]
    np.testing.assert_allclose(queries, reference.encode_query(CONTEXTS)[batch.rows], atol=1e-5)


@pytest.mark.parametrize("model_variant", ["pipeline", "plain causal", "stored"])
def test_export_loads_in_the_library_and_reproduces_the_probabilities(tmp_path, stored, monkeypatch, model_variant):
    items = None if model_variant == "stored" else tiny.make_items()
    if model_variant == "pipeline":
        model = save_model(tmp_path, "bert", ("cls", "max"), include_prompt=False)
    elif (
        model_variant == "plain causal"
    ):  # with absolute positions, padding on the left and no padding token, like GPT-2
        tokenizer = tiny.make_tokenizer(padding_side="left")
        tokenizer.pad_token = None
        model = tiny.make_model(tmp_path / "model", "gpt2", tokenizer=tokenizer)
    else:
        model = stored / "run/model"
    capt_ray.export(model, tmp_path / "exported", items=items)
    monkeypatch.chdir(tmp_path / "exported")
    snippets = re.findall("```python\n(.*?)```", (tmp_path / "exported/README.md").read_text(), re.DOTALL)
    namespace = {}
    exec(snippets[-1], namespace)

    contexts = ["User: Something funny?", *CONTEXTS]
    queries = SentenceTransformer(".", device="cpu").encode(contexts)
    np.testing.assert_allclose(namespace["query"], queries[0], atol=1e-4)
    recommender = capt_ray.Recommender(model, items, dtype="float32")
    for context, query in zip(contexts, queries, strict=True):
        probabilities = torch.tensor(np.array(namespace["items"]["vector"]) @ query).softmax(0)
        expected = {item["item_id"]: item["probability"] for item in recommender.recommend(context, top=100)}
        item_ids = namespace["items"]["item_id"]
        np.testing.assert_allclose(probabilities, [expected[item_id] for item_id in item_ids], rtol=2e-3)
