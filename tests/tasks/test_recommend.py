from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from capt_ray.config.options import EngineOptions
from capt_ray.data.rows import open_rows
from capt_ray.data.titles import TitleFinder
from capt_ray.tasks.forward import load_model, read_eval_outputs
from capt_ray.tasks.metrics import compute_popularity_ranks, compute_ranking_metrics
from capt_ray.tasks.recommend.item_table import align_vectors, normalize_rows
from capt_ray.tasks.recommend.model import RecommendModel
from tests import tiny

TITLES = [
    "Toy Story (1995)",
    "Toy Story 2",
    "Up",
    "Heat (1995)",
    "Heat (1986)",
    "?",
    "Matrix, The (1999)",
    "User",
    "7",
]


def compute_reference_logits(model_directory, rows, items):
    """Return the logits of an untrained pooled recommender, computed with transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModel.from_pretrained(model_directory)

    def embed_texts(texts):
        sequences = [torch.tensor([tokenizer(text.strip())["input_ids"]]) for text in texts.to_pylist()]
        return torch.stack([model(tokens).last_hidden_state[0].mean(0) for tokens in sequences]).detach()

    vectors = embed_texts(items["title"])
    queries = embed_texts(rows["context"])
    return 10 * normalize(queries - vectors.mean(0)) @ normalize(vectors - vectors.mean(0)).T


def load_model_and_batch(model_directory, rows, items):
    task, hardware = tiny.create_task([model_directory], rows, items)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    examples = task.encoders[0](rows)
    (batch,) = model.backbone.iter_batches([example.tokens for example in examples])
    return model, batch, [examples[row] for row in batch.rows]


@pytest.mark.parametrize("backbone", ["bert", "llama"])
@pytest.mark.parametrize("pack_tokens", [1, 2048])
def test_losses_ranks_and_top_items_use_the_full_catalogue(request, backbone, pack_tokens):
    model_directory = request.getfixturevalue(backbone)
    items = tiny.make_items(20)
    rows = tiny.make_recommendation_rows(30, max_word_count=10)
    logits = compute_reference_logits(model_directory, rows, items)
    labels = torch.tensor([int(item_id) for item_id in rows["item_id"].to_pylist()])
    target_logits = logits[range(30), labels]
    shuffled_items = items.take(np.random.default_rng(0).permutation(20))
    outputs = tiny.compute_outputs_in_process(
        model_directory, rows, shuffled_items, read_eval_outputs, pack_tokens=pack_tokens
    )
    np.testing.assert_allclose(outputs["loss"], logits.logsumexp(1) - target_logits, rtol=1e-4, atol=1e-4)
    assert outputs["rank"].tolist() == (logits >= target_logits[:, None]).sum(1).tolist()
    assert outputs["best"].tolist() == logits.topk(5).indices.tolist()

    readout = partial(RecommendModel.predict_top_items, top_k=3, excluded_items=np.array([0, 1]))
    predictions = tiny.compute_outputs_in_process(model_directory, rows, items, readout)
    logits[range(30), labels] = -torch.inf  # a row's labels are excluded from its predictions
    assert predictions["items"].tolist() == (logits[:, 2:].topk(3).indices + 2).tolist()


def test_chunked_logits_give_the_same_losses_and_ranks(bert, monkeypatch):
    rows = tiny.make_recommendation_rows(30)
    items = tiny.make_items(20)
    expected = tiny.compute_outputs_in_process(bert, rows, items, read_eval_outputs)
    monkeypatch.setattr("capt_ray.engine.backbone.Backbone.get_max_logit_rows", lambda *_: 3)
    actual = tiny.compute_outputs_in_process(bert, rows, items, read_eval_outputs)
    np.testing.assert_allclose(actual["loss"], expected["loss"], rtol=1e-5)
    assert actual["rank"].tolist() == expected["rank"].tolist()


def test_target_item_ranks_last_among_ties(bert):
    items = pa.table({"item_id": [f"{index:04}" for index in range(20)], "title": ["red"] * 20})
    assert set(
        tiny.compute_outputs_in_process(bert, tiny.make_recommendation_rows(10), items, read_eval_outputs)["rank"]
    ) == {20}
    assert compute_popularity_ranks(np.array([5, 2, 2, 0]), np.array([0, 1, 2, 3])).tolist() == [1, 3, 3, 4]


def test_metrics_from_ranks():
    metrics = compute_ranking_metrics(np.array([1, 3, 10, 11, 51]))
    assert metrics["recall@1"].tolist() == [1, 0, 0, 0, 0]
    assert metrics["recall@50"].tolist() == [1, 1, 1, 1, 0]
    assert metrics["ndcg@10"] == pytest.approx([1, 0.5, 0.28906, 0, 0], abs=1e-5)
    assert metrics["mrr@10"] == pytest.approx([1, 1 / 3, 0.1, 0, 0])


def test_target_item_is_masked_among_the_negatives(bert):
    rows = tiny.make_recommendation_rows(12, max_word_count=10, item_indices=range(4))
    items = tiny.make_items(20)
    negatives = np.array([0, 0, 1, 7])
    model, batch, examples = load_model_and_batch(bert, rows, items)
    logits = compute_reference_logits(bert, rows, items)[batch.rows]
    for loss, row_logits, example in zip(model(batch, examples, negatives), logits, examples, strict=True):
        candidates = [example.labels[0], *negatives[negatives != example.labels[0]]]
        assert loss.item() == pytest.approx(-row_logits[candidates].log_softmax(0)[0].item(), abs=1e-4)


def test_gradient_is_finite_if_all_negatives_are_masked(bert):
    model, batch, examples = load_model_and_batch(
        bert, tiny.make_recommendation_rows(2, item_indices=[3]), tiny.make_items()
    )
    loss = model(batch, examples, np.array([3, 3])).sum()
    loss.backward()
    assert loss == 0
    assert model.residual.grad.isfinite().all()


@pytest.mark.parametrize("tau", [0, 0.2, 1])
def test_fraction_tau_of_negatives_is_sampled_from_selected_rows(bert, tau):
    model, *_ = load_model_and_batch(bert, tiny.make_recommendation_rows(2), tiny.make_items(200))
    examples = pa.table({"labels": [np.int32(item).tobytes() for item in (4, 4, 4, 9)]})
    rng = np.random.default_rng(0)
    for count in (50, 10_000):
        samples = [model.sample_negatives(count, tau, examples, rng) for _ in range(200)]
        assert np.mean(np.array(samples) == 4) == pytest.approx(0.75 * tau + (1 - tau) / 200, abs=0.015)
        assert len(samples[0]) == min(count, {0: 200, 0.2: 250, 1: count}[tau])
    assert len(set(samples[0])) == (2 if tau == 1 else 200)


@pytest.mark.parametrize("backbone", ["bert", "llama"])
def test_long_context_is_truncated_on_the_left(request, backbone):
    model_directory = request.getfixturevalue(backbone)
    rows = pa.table({"context": [" red" * 100 + " blue war"], "item_id": ["0001"]})
    task, _ = tiny.create_task([model_directory], rows, tiny.make_items(), max_length=16)
    (example,) = task.encoders[0](rows)
    text = AutoTokenizer.from_pretrained(model_directory).decode(example.tokens)
    assert example.truncated
    assert 8 <= len(example.tokens) <= 16
    assert text.removesuffix("</s>").endswith("red blue war")
    assert text.startswith("<s>") == (backbone == "bert")


def test_context_and_messages_in_one_table_give_the_same_tokens(bert):
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "blue"}]
    rows = pa.table(
        {"context": ["User: red\r\nAssistant: blue", None], "messages": [None, chat], "item_id": ["0001"] * 2}
    )
    task, _ = tiny.create_task([bert], rows, tiny.make_items())
    text_example, chat_example = task.encoders[0](rows)
    assert text_example.tokens.tolist() == chat_example.tokens.tolist()


def test_inactive_item_is_not_a_candidate_and_its_rows_are_skipped(bert):
    items = tiny.make_items(4).append_column("Active", [["TRUE", "no", "", "1"]])
    rows = pa.table({"context": ["red", "red"], "item_id": ["0001", "0002"]})
    task, _ = tiny.create_task([bert], rows, items)
    task.validate_rows(open_rows(rows, "rows"))
    error, example = task.encoders[0](rows)
    assert str(error) == "the item is inactive"
    assert example.labels.tolist() == [1]
    assert len(task.catalogue) == 3


@pytest.mark.parametrize("width", [5, 32])
def test_user_supplied_vectors_preserve_their_similarities(bert, width):
    def load_text_vectors(items):
        task, _ = tiny.create_task([bert], tiny.make_recommendation_rows(1), items)
        return task.load_item_table(EngineOptions(dtype="float32")).tensors["text_vector"]

    supplied_vectors = np.random.default_rng(0).normal(size=(40, width))
    actual = load_text_vectors(
        tiny.make_items(41).append_column("vector", [[*map(str, supplied_vectors.tolist()), ""]])
    )
    centred_vectors = normalize_rows(supplied_vectors - supplied_vectors.mean(0))
    np.testing.assert_allclose(actual[:40] @ actual[:40].T, centred_vectors @ centred_vectors.T, atol=1e-4)
    np.testing.assert_allclose(actual[40], load_text_vectors(tiny.make_items(41))[40], atol=1e-5)


def test_alignment_inverts_a_rotation_and_translation():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(50, 8))
    rotation = np.linalg.qr(rng.normal(size=(20, 8)))[0].T
    vectors -= vectors[:40].mean(0)
    transformed = vectors @ rotation + 3
    actual = align_vectors(transformed[40:], transformed[:40], normalize_rows(vectors[:40]))
    np.testing.assert_allclose(actual, normalize_rows(vectors[40:]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("loved toy story 2!", [1]),
        ("Toy Story (1995), then Up", [0, 2]),
        ("cheer me up; a toy storyline", []),
        ("Heat (1995) or Heat", [3, 3, 4]),
        ("User: Up to you. I saw the matrix in 7 parts", [6]),
    ],
)
def test_titles_match_at_word_boundaries(text, expected):
    assert TitleFinder(TITLES)(text) == expected


def test_outlier_dimension_does_not_dominate_the_text_vectors(tmp_path):
    def add_outlier_dimension(model):
        model.model.norm.weight[0] = 300

    model_directory = tiny.make_model(tmp_path, edit_weights=add_outlier_dimension)
    task, hardware = tiny.create_task([model_directory], tiny.make_recommendation_rows(1), tiny.make_items())
    assert task.load_inference_models(hardware)[0].text_vector.square().mean(0).max() < 0.5
