"""The retrieval memory's storage, features and weights."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from capt_ray.data.catalogue import Catalogue
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.tasks.recommend import memory_features
from capt_ray.tasks.recommend.item_table import normalize_rows
from capt_ray.tasks.recommend.memory import ROWS_FILE, SCHEMA, FittedWeights, RetrievalMemory, compute_user_keys
from capt_ray.tasks.recommend.memory_features import FEATURE_NAMES, DenseKeys, MemoryIndex
from capt_ray.tasks.recommend.memory_weights import Candidates, fit_weights, relax_model_weights
from tests import tiny

EMPTY_MEMORY = RetrievalMemory(SCHEMA.empty_table())


def add_rows(memory, contexts, items=None, users=None, first_key=0, max_row_count=1000, embeddings=None):
    """Add one row per context, oldest first. By default each row has a different user."""
    row_count = len(contexts)
    users = np.arange(row_count) if users is None else np.array(users)
    columns = {
        "context": [np.array(tokens, np.int32).tobytes() for tokens in contexts],
        "embedding": [values and np.float16(values).tobytes() for values in embeddings or [None] * row_count],
        "item_id": [f"{item:04}" for item in (range(row_count) if items is None else items)],
        "age": np.arange(row_count, dtype=float)[::-1],
        "user_key": compute_user_keys(map(str, users)),
        "row_key": np.arange(first_key, first_key + row_count, dtype=np.uint64),
        "group": users,
    }
    return memory.add_rows(pa.table(columns), max_row_count)


def list_contexts(memory):
    contexts, indices = memory.get_contexts()
    return [contexts[index].tolist() for index in indices]


def build_index(memory, tokenize):
    """The catalogue has 6 items, and a vector has 6 dimensions."""
    catalogue = Catalogue.from_rows(open_rows(tiny.make_items(6), "items"))
    keys = DenseKeys.from_memory(memory, catalogue, np.zeros(6, np.float32), np.ones(6, np.float32))
    return MemoryIndex(memory, catalogue, keys, tokenize, torch.tensor)


def compute_features(memory, contexts, queries=None):
    """Item i has the title tokens [100 + 2i, 101 + 2i]."""
    index = build_index(memory, lambda _: list(np.arange(100, 112).reshape(-1, 2)))
    queries = torch.zeros(len(contexts), 6) if queries is None else torch.tensor(queries, dtype=torch.float32)
    vectors = torch.eye(6)
    features = index.iter_features(FEATURE_NAMES, list(map(np.array, contexts)), queries, vectors, vectors[0])
    return {name: values.numpy() for name, values in features}


def test_a_context_is_stored_without_token_order_or_tokens_of_a_single_user():
    memory = add_rows(EMPTY_MEMORY, [[9, 3, 3, 7], [7, 9, 5], [5, 9, 7], [3, 9]], users=[0, 1, 1, 2])
    assert list_contexts(memory) == [[3, 9], [7, 9], [7, 9], [3, 7, 9]]
    assert len(memory.get_contexts()[0]) == 3
    assert list_contexts(add_rows(memory, [[3, 5]], first_key=4))[0] == [3]


def test_the_memory_keeps_the_newest_rows_and_each_row_once():
    memory = add_rows(EMPTY_MEMORY, [[1]] * 4, max_row_count=5)
    memory = add_rows(memory, [[1]] * 3, items=[3, 4, 5], first_key=3, max_row_count=5)
    assert memory.rows["item_id"].to_pylist() == ["0005", "0004", "0003", "0002", "0001"]


def test_a_saved_memory_loads_unchanged_and_a_truncated_one_is_rejected(tmp_path):
    assert not len(RetrievalMemory.load(tmp_path).rows)
    memory = RetrievalMemory(
        add_rows(EMPTY_MEMORY, [[1, 2], [2], []]).rows,
        *(FittedWeights({"model": value}, [[2.0]]) for value in (0.5, 1.0)),
        [0.1],
    )
    memory.save(tmp_path)
    assert RetrievalMemory.load(tmp_path) == memory
    (tmp_path / ROWS_FILE).write_bytes(b"PAR1")
    with pytest.raises(InputError, match="memory is corrupt"):
        RetrievalMemory.load(tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_votes_equal_a_dense_computation_whatever_the_batch(seed, monkeypatch):
    monkeypatch.setattr(memory_features, "NEIGHBOUR_COUNT", 5)
    rng = np.random.default_rng(seed)
    contexts, items, queries = rng.integers(12, size=(40, 3)), rng.integers(8, size=40), rng.integers(14, size=(7, 4))
    memory = add_rows(EMPTY_MEMORY, contexts, items)  # items 6 and 7 are not in the catalogue

    def build_indicators(documents):
        return np.array([np.isin(range(12), tokens) for tokens in documents], float)

    keys, key_indices = np.unique(build_indicators(contexts), axis=0, return_inverse=True)
    idf = np.log((len(keys) + 1) / keys.sum(0))
    unit_keys, unit_queries = (
        rows * idf / np.linalg.norm(rows * idf, axis=1, keepdims=True) for rows in (keys, build_indicators(queries))
    )
    weights = (unit_queries @ unit_keys.T) ** 2
    weights *= (10 * (weights / np.sort(weights)[:, -6, None] - 1)).clip(0, 1)
    expected_votes = weights[:, key_indices] @ np.eye(8)[items, :6]

    features = compute_features(memory, queries)
    np.testing.assert_allclose(features["neighbour_votes"], np.log1p(expected_votes / 0.03), atol=1e-4)
    for name, values in compute_features(memory, queries[3:4]).items():
        np.testing.assert_allclose(values, features[name][3:4] if values.ndim == 2 else features[name], atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_embedding_features_equal_a_row_by_row_computation_and_skip_rows_without_an_embedding(seed):
    rng = np.random.default_rng(seed)
    embeddings, queries, query_centre = np.float16(rng.normal(size=(5, 6))), rng.normal(size=(3, 6)), rng.random(6) / 9
    key_indices, items = np.arange(24) % 6, rng.integers(8, size=24)  # the key index 5 stands for no embedding
    row_embeddings = [embeddings[index].tolist() if index < 5 else None for index in key_indices]
    memory = add_rows(EMPTY_MEMORY, [[1]] * 24, items, embeddings=row_embeddings)
    features = compute_features(replace(memory, query_centre=query_centre.tolist()), [[1]] * 3, queries)

    keys = normalize_rows(embeddings.astype(float))
    similarities = (normalize_rows(queries) - query_centre) @ normalize_rows(keys - keys.sum(0) / 6).T
    weights = (similarities / similarities.max(1, keepdims=True)).clip(min=0) ** 2
    for item in range(6):
        indices = key_indices[(items == item) & (key_indices < 5)]
        expected_centroid = 10 * similarities[:, indices].sum(1) / (len(indices) + 2)
        np.testing.assert_allclose(features["centroid"][:, item], expected_centroid, atol=1e-4)
        expected_votes = np.log1p(weights[:, indices].sum(1) / 0.3)
        np.testing.assert_allclose(features["embedding_votes"][:, item], expected_votes, atol=1e-4)


def test_title_features_separate_a_named_item_from_a_partial_match():
    features = compute_features(EMPTY_MEMORY, [[7, 100, 101, 102, 105, 104]])
    np.testing.assert_allclose(features["title_overlap"][0], [4, 4 / 3, 8 / 3, 0, 0, 0], rtol=1e-5)
    np.testing.assert_allclose(features["title_match"][0], [4, 4 / 81, 64 / 81, 0, 0, 0], rtol=1e-5)
    assert not features["neighbour_votes"].any()


@pytest.mark.parametrize("context", ["I saw red red 0 today", "green\nred red 0"])
def test_a_byte_level_tokenizer_matches_a_title_after_a_space_and_at_the_start_of_a_line(context):
    tokenizer = tiny.make_tokenizer()
    index = build_index(EMPTY_MEMORY, lambda texts: list(map(np.array, tokenizer(texts).input_ids)))
    tokens, vectors = np.array(tokenizer(context).input_ids), torch.eye(6)
    features = dict(index.iter_features(FEATURE_NAMES, [tokens], vectors[:1], vectors, vectors[0]))
    assert features["title_match"][0, 0] == pytest.approx(4)


def test_popularity_decays_with_the_number_of_newer_rows():
    features = compute_features(add_rows(EMPTY_MEMORY, [[1]] * 401, items=[0] + [1] * 400), [[1]])
    assert features["popularity_400"][0] == pytest.approx(np.log1p(0.5 / 0.3))
    assert features["popularity_inf"][:3] == pytest.approx(np.log1p(np.array([1, 400, 0]) / 0.3))


GENERATING_WEIGHTS = dict.fromkeys(FEATURE_NAMES, 0.0) | {"model": 0.6, "neighbour_votes": 1.2, "title_match": -0.5}


def sample_candidates(weights, row_count, item_count=50, seed=0):
    torch.manual_seed(seed)
    features = {name: torch.randn(row_count, item_count) for name in FEATURE_NAMES}
    logits = sum(weight * features[name] for name, weight in weights.items())
    targets = torch.multinomial(logits.softmax(1), 1)[:, 0]
    return Candidates.sample(features, targets, np.random.default_rng(0))


@pytest.mark.parametrize("item_count", [50, 1000])
def test_the_fit_recovers_the_weights_that_generated_the_labels(item_count):
    weights = fit_weights(sample_candidates(GENERATING_WEIGHTS, 1000, item_count))
    assert weights.values == pytest.approx(GENERATING_WEIGHTS, abs=0.13)


def test_a_fit_on_few_rows_continues_from_the_previous_one_unless_the_data_changed():
    previous = fit_weights(sample_candidates(GENERATING_WEIGHTS, 1000))
    few_rows = sample_candidates(GENERATING_WEIGHTS, 60, seed=1)
    assert fit_weights(few_rows, previous).values == pytest.approx(GENERATING_WEIGHTS, abs=0.13)
    assert fit_weights(few_rows).values != pytest.approx(GENERATING_WEIGHTS, abs=0.13)
    changed_rows = sample_candidates({"centroid": 2.0}, 60, seed=1)
    assert fit_weights(changed_rows, previous) == fit_weights(changed_rows)


def test_fine_tuning_lets_only_the_weight_of_the_model_change_quickly():
    memory = replace(EMPTY_MEMORY, weights=fit_weights(sample_candidates(GENERATING_WEIGHTS, 1000)))
    expected_weights = GENERATING_WEIGHTS | {"model": 1.1}
    rows = sample_candidates(expected_weights, 200, seed=1)
    assert fit_weights(rows, memory.weights).values["model"] < 0.8
    assert fit_weights(rows, relax_model_weights(memory).weights).values == pytest.approx(expected_weights, abs=0.15)
