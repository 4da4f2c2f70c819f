"""Training-free recommenders that a report shows beside the models."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from capt_ray.tasks.metrics import compute_popularity_ranks, compute_ranking_metrics, get_miss_rank
from capt_ray.tasks.recommend.item_table import normalize_rows

# As fractions of the rows. The one that best predicts the validation split from the training split is used.
HALF_LIVES = (0.02, 0.05, 0.15, 0.5)
BM25_K1 = 1.2
BM25_B = 0.75
NEIGHBOUR_COUNT = 400
MAX_SCORES_PER_CHUNK = 2**24

# Returns scores of shape [test rows in the slice, items], or [items] if they are equal for all rows.
Scorer = Callable[[slice], np.ndarray]


class LabelHistory(NamedTuple):
    """The rows of the training and validation splits."""

    items: np.ndarray
    ages: np.ndarray
    is_validation: np.ndarray


def create_popularity_scorers(history: LabelHistory, item_count: int) -> dict[str, Scorer]:
    is_train = ~history.is_validation
    train_counts = np.bincount(history.items[is_train], minlength=item_count)
    validation_counts = np.bincount(history.items[history.is_validation], minlength=item_count)

    def compute_decayed_counts(half_life: float, mask: np.ndarray | slice) -> np.ndarray:
        return np.bincount(history.items[mask], 0.5 ** (history.ages[mask] / half_life), item_count)

    def compute_validation_ndcg(half_life: float) -> float:
        counts = compute_decayed_counts(half_life, is_train)
        ranks = compute_popularity_ranks(counts, history.items[history.is_validation])
        return float(compute_ranking_metrics(ranks)["ndcg@10"].sum())

    recent_counts = compute_decayed_counts(max(HALF_LIVES, key=compute_validation_ndcg), slice(None))
    return {
        "most popular": lambda _: train_counts + validation_counts,
        # `train_counts` breaks ties.
        "most popular in val": lambda _: validation_counts * (train_counts.max() + 1) + train_counts,
        "recent popularity": lambda _: recent_counts,
    }


def create_bm25_scorer(contexts: Sequence[str], item_texts: pa.ChunkedArray) -> Scorer:
    """Each context is a query, and each item's title and description is a document."""
    counts = count_words(
        pa.chunked_array([pa.array(contexts, pa.large_string()), *item_texts.cast(pa.large_string()).chunks])
    )
    queries, documents = counts[: len(contexts)].sign(), counts[len(contexts) :].tocoo()
    document_counts = documents.sign().sum(0)
    idf = np.log1p((len(item_texts) - document_counts + 0.5) / (document_counts + 0.5))
    lengths = documents.sum(1)
    length_norms = BM25_K1 * (1 - BM25_B + BM25_B * lengths / max(lengths.mean(), 1))
    items, words = documents.coords
    values = idf[words] * documents.data * (BM25_K1 + 1) / (documents.data + length_norms[items])
    weights = sparse.csr_array((values, (words, items)), documents.shape[::-1])
    return lambda rows: (queries[rows] @ weights).toarray()


def count_words(texts: pa.ChunkedArray) -> sparse.csr_array:
    """Return the number of times that each text has each word, ignoring letter case."""
    word_lists = pc.split_pattern_regex(pc.utf8_lower(texts.combine_chunks()), r"[^\pL\pN\pM]+")
    words = word_lists.flatten()
    is_word = pc.not_equal(words, "")
    text_indices = pc.list_parent_indices(word_lists).filter(is_word).to_numpy()
    encoded = words.filter(is_word).dictionary_encode()
    shape = (len(texts), len(encoded.dictionary))
    return sparse.csr_array((np.ones(len(encoded)), (text_indices, encoded.indices.to_numpy())), shape)


def create_knn_scorer(queries: np.ndarray, keys: np.ndarray, key_items: np.ndarray, item_count: int) -> Scorer:
    """Each of the nearest `keys` votes for its item with its squared cosine, after centring."""
    centre = keys.mean(0)
    queries, keys = normalize_rows(queries - centre), normalize_rows(keys - centre)
    key_to_item = sparse.csr_array((np.ones(len(keys)), (np.arange(len(keys)), key_items)), (len(keys), item_count))

    def compute_votes(rows: slice) -> np.ndarray:
        cosines = queries[rows] @ keys.T
        thresholds = np.sort(cosines)[:, -min(NEIGHBOUR_COUNT, len(keys)), None]
        return np.where(cosines >= thresholds, cosines.clip(min=0) ** 2, 0) @ key_to_item

    return compute_votes


def compute_baseline_ranks(scorer: Scorer, labels: Sequence[np.ndarray], item_count: int) -> np.ndarray:
    """Return the rank of each row's first label, last among its ties. Its other labels are excluded items."""
    ranks = []
    chunk_size = max(1, MAX_SCORES_PER_CHUNK // item_count)
    for start in range(0, len(labels), chunk_size):
        rows = slice(start, start + chunk_size)
        scores = np.broadcast_to(scorer(rows), (len(labels[rows]), item_count)).astype(np.float64)
        for row_scores, row_labels in zip(scores, labels[rows], strict=True):
            row_scores[row_labels[1:]] = -np.inf
            target_score = row_scores[row_labels[0]]
            ranks.append(
                np.count_nonzero(row_scores >= target_score) if target_score > -np.inf else get_miss_rank(item_count)
            )
    return np.array(ranks)


def evaluate_scorers(
    scorers: Mapping[str, Scorer], labels: Sequence[np.ndarray], item_count: int
) -> dict[str, dict[str, float]]:
    results = {}
    for name, scorer in scorers.items():
        row_metrics = compute_ranking_metrics(compute_baseline_ranks(scorer, labels, item_count))
        results[name] = {metric: float(values.mean()) for metric, values in row_metrics.items()}
    return results
