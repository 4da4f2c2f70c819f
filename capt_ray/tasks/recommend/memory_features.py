"""The features whose weighted sum is an item's logit in a recommender with a retrieval memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from capt_ray.data.catalogue import Catalogue
from capt_ray.engine.optimization import apply_linear
from capt_ray.engine.packing import Tokens
from capt_ray.tasks.recommend.item_table import compute_directions, normalize_rows
from capt_ray.tasks.recommend.memory import FeatureWeights, RetrievalMemory, decode_embeddings

# Each feature is log(1 + count / smoothing), where a row's weight in the count halves after `half_life` newer rows.
# A large smoothing makes a feature zero except for the most popular items, whose trends are the most predictable.
POPULARITY_FEATURES = {
    f"{prefix}_{half_life:g}": (half_life, smoothing)
    for prefix, smoothing in (("popularity", 0.3), ("head_popularity", 4.0))
    for half_life in (400, 1600, 12800, np.inf)
}
# The features that are an inner product of the query with a fixed vector per item.
VECTOR_FEATURES = ("model", "model_bias", "centroid", *POPULARITY_FEATURES)
NEIGHBOUR_FEATURES = ("embedding_votes", "neighbour_votes", "neighbour_items")
TITLE_FEATURES = ("title_overlap", "title_match")
FEATURE_NAMES = (*VECTOR_FEATURES, *NEIGHBOUR_FEATURES, *TITLE_FEATURES)

NEIGHBOUR_COUNT = 400
# Weights within this fraction above the first excluded one taper to zero, so that ties and rounding do not matter.
TAPER_WIDTH = 0.1
VOTE_SMOOTHING = 0.03
EMBEDDING_VOTE_SMOOTHING = 0.3
# An item's centroid is shrunk as if it had this many more rows, with the mean key.
CENTROID_PSEUDO_COUNT = 2
CENTROID_SCALE = 10.0
# Gives the features in [-1, 1] a spread like that of the others, so that one penalty suits all weights.
UNIT_FEATURE_SCALE = 4.0
# In a larger catalogue, only this many of the memory's most frequent items have title features.
MAX_TITLE_COUNT = 200_000

ToTensor = Callable[[np.ndarray], Tensor]


def compute_popularity_features(memory: RetrievalMemory, catalogue: Catalogue) -> dict[str, np.ndarray]:
    items = _look_up_items(memory, catalogue)
    is_active = items >= 0
    ages = np.flatnonzero(is_active)
    features = {}
    for name, (half_life, smoothing) in POPULARITY_FEATURES.items():
        counts = np.bincount(items[is_active], 0.5 ** (ages / half_life), len(catalogue))
        features[name] = np.log1p(counts / smoothing).astype(np.float32)
    return features


def _look_up_items(memory: RetrievalMemory, catalogue: Catalogue) -> np.ndarray:
    """Return the catalogue index of each row's item, or -1 if it is inactive."""
    return catalogue.look_up_ids(memory.rows["item_id"]).fill_null(-1).to_numpy()


def _count_rows(items: np.ndarray, key_indices: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """Return the number of rows with each item and key. A row with the index -1 for either is ignored."""
    is_valid = (items >= 0) & (key_indices >= 0)
    return sparse.csr_array((np.ones(is_valid.sum(), np.float32), (items[is_valid], key_indices[is_valid])), shape)


class DenseKeys(NamedTuple):
    """The memory's distinct embeddings, as centred unit vectors in the space of the model's queries."""

    keys: np.ndarray
    row_counts: sparse.csr_array
    """Shape [items, keys]."""

    @classmethod
    def from_memory(
        cls, memory: RetrievalMemory, catalogue: Catalogue, centre: np.ndarray, damping: np.ndarray
    ) -> Self:
        embeddings, key_indices = decode_embeddings(memory.rows["embedding"], len(centre))
        keys = compute_directions(embeddings, centre, damping)
        keys = normalize_rows(keys - keys.sum(0) / (len(keys) + 1))  # the 1 keeps a single key from becoming zero
        return cls(keys, _count_rows(_look_up_items(memory, catalogue), key_indices, (len(catalogue), len(keys))))

    def compute_centroid_scales(self) -> np.ndarray:
        """Return the factor that turns the sum of each item's keys into its vector for the feature `centroid`."""
        return (CENTROID_SCALE / (self.row_counts.sum(1) + CENTROID_PSEUDO_COUNT)).astype(np.float32)


class MemoryIndex:
    """Computes a memory's features on the model's device. A context's features do not depend on its batch."""

    def __init__(
        self,
        memory: RetrievalMemory,
        catalogue: Catalogue,
        dense_keys: DenseKeys,
        tokenize: Callable[[Sequence[str]], list[np.ndarray]],
        to_tensor: ToTensor,
    ):
        popularity = compute_popularity_features(memory, catalogue)
        self._popularity = {name: to_tensor(values) for name, values in popularity.items()}

        contexts, context_indices = memory.get_contexts()
        self._contexts = _TermMatrix(contexts, to_tensor)
        row_counts = _count_rows(_look_up_items(memory, catalogue), context_indices, (len(catalogue), len(contexts)))
        self._row_counts = _SparseMatrix(row_counts, to_tensor)
        self._item_frequencies = to_tensor((row_counts.sum(1) / max(1, row_counts.sum())).astype(np.float32))

        self._keys = to_tensor(dense_keys.keys)
        self._key_row_counts = _SparseMatrix(dense_keys.row_counts, to_tensor)
        self._centroid_scales = to_tensor(dense_keys.compute_centroid_scales())
        self.query_centre = to_tensor(np.array(memory.query_centre or [0], np.float32))

        title_items = np.sort(np.argsort(-popularity["popularity_inf"], kind="stable")[:MAX_TITLE_COUNT])
        titles = catalogue.items["title"].take(title_items).to_pylist()
        self._title_items = to_tensor(title_items)
        # A byte-level tokenizer gives a title other tokens at the start of a line than after a space.
        tokenizations = [tokenize([prefix + title for title in titles]) for prefix in ("", " ")]
        if all(map(np.array_equal, *tokenizations)):
            tokenizations.pop()
        self._titles = [
            _TermMatrix(list(map(_list_unigrams_and_bigrams, tokens)), to_tensor) for tokens in tokenizations
        ]
        self.max_width = max(
            len(catalogue),
            len(contexts),
            len(self._keys),
            *(terms.term_count for terms in (self._contexts, *self._titles)),
        )
        """The most values per context that any intermediate tensor has."""

    def compute_logits(
        self, weights: FeatureWeights, contexts: list[Tokens], queries: Tensor, vectors: Tensor, biases: Tensor
    ) -> Tensor:
        logits = queries.new_zeros(len(queries), len(vectors))
        item_logits = torch.zeros_like(biases)
        for name, values in self.iter_features(weights, contexts, queries, vectors, biases):
            (item_logits if values.ndim == 1 else logits).add_(values, alpha=weights[name])
        return logits.add_(item_logits)

    def iter_features(
        self, names: Collection[str], contexts: list[Tokens], queries: Tensor, vectors: Tensor, biases: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield features of shape [contexts, items] or [items], skipping the costly ones that are not in `names`."""
        yield "model", apply_linear(queries, vectors)
        yield "model_bias", biases
        yield from self._popularity.items()
        similarities = (normalize(queries) - self.query_centre) @ self._keys.T
        yield "centroid", self._key_row_counts.multiply(similarities) * self._centroid_scales
        if "embedding_votes" in names:
            # Relative to the nearest key, since the range of the cosines depends on the backbone.
            similarities = normalize(similarities.clamp(min=0), torch.inf) if len(self._keys) else similarities
            votes = self._key_row_counts.multiply(_compute_neighbour_weights(similarities))
            yield "embedding_votes", (votes / EMBEDDING_VOTE_SMOOTHING).log1p()
        if "neighbour_votes" in names:
            votes = self._row_counts.multiply(_compute_neighbour_weights(self._contexts.compute_cosines(contexts)))
            yield "neighbour_votes", (votes / VOTE_SMOOTHING).log1p()
            # Items that resemble the neighbours' items, which generalizes to items with few rows.
            vote_totals = votes.sum(1, keepdim=True)
            fractions = (votes - vote_totals * self._item_frequencies) / (vote_totals + VOTE_SMOOTHING)
            yield "neighbour_items", apply_linear(UNIT_FEATURE_SCALE * fractions @ vectors, vectors)
        if "title_overlap" in names:
            overlap = queries.new_zeros(len(queries), len(vectors))
            terms = list(map(_list_unigrams_and_bigrams, contexts))
            overlap[:, self._title_items] = reduce(
                torch.maximum, (titles.compute_coverage(terms) for titles in self._titles)
            )
            # A partial match suggests a sequel, and a full match an item that the context already names.
            yield "title_overlap", UNIT_FEATURE_SCALE * overlap
            yield "title_match", UNIT_FEATURE_SCALE * overlap.square().square()


def _compute_neighbour_weights(similarities: Tensor) -> Tensor:
    """Return the squares of each row's `NEIGHBOUR_COUNT` largest `similarities`, and zero for the others."""
    weights = similarities.square()
    if weights.shape[1] <= NEIGHBOUR_COUNT:
        return weights
    thresholds = weights.topk(NEIGHBOUR_COUNT + 1, sorted=False).values.amin(1, keepdim=True)
    return weights * ((weights - thresholds) / (TAPER_WIDTH * thresholds + 1e-12)).clamp(0, 1)


class _SparseMatrix:
    def __init__(self, matrix: sparse.csr_array, to_tensor: ToTensor):
        self._columns = to_tensor(matrix.indices.astype(np.int64))
        self._row_starts = to_tensor(matrix.indptr[:-1].astype(np.int64))
        self._values = to_tensor(matrix.data.astype(np.float32))

    def multiply(self, dense: Tensor) -> Tensor:
        """Return `dense @ matrix.T`."""
        if not len(self._values):
            return dense.new_zeros(len(dense), len(self._row_starts))
        columns = dense.T.contiguous()
        product = embedding_bag(self._columns, columns, self._row_starts, mode="sum", per_sample_weights=self._values)
        return product.T.contiguous()


class _TermMatrix:
    """Documents as sets of integer terms, weighted by inverse document frequency and normalized to unit length."""

    def __init__(self, documents: Sequence[np.ndarray], to_tensor: ToTensor):
        self._to_tensor = to_tensor
        self._terms = np.unique(np.concatenate([np.empty(0, np.int64), *documents]))
        self.term_count = len(self._terms)
        indicators = self._build_indicators(documents)
        self._idf = np.log((len(documents) + 1) / indicators.sum(0))
        self._unit_rows = self._normalize(indicators)

    def compute_cosines(self, queries: Sequence[np.ndarray]) -> Tensor:
        return self._weights.multiply(self._densify(self._normalize(self._build_indicators(queries))))

    def compute_coverage(self, queries: Sequence[np.ndarray]) -> Tensor:
        """Return the fraction of each document's squared weights that is in terms of each query."""
        return self._squared_weights.multiply(self._densify(self._build_indicators(queries)))

    @cached_property
    def _weights(self) -> _SparseMatrix:
        return _SparseMatrix(self._unit_rows, self._to_tensor)

    @cached_property
    def _squared_weights(self) -> _SparseMatrix:
        return _SparseMatrix(self._unit_rows.power(2), self._to_tensor)

    def _build_indicators(self, documents: Sequence[np.ndarray]) -> sparse.csr_array:
        terms = np.concatenate([np.empty(0, np.int64), *documents])
        rows = np.repeat(np.arange(len(documents)), list(map(len, documents)))
        columns = self._terms.searchsorted(terms)
        is_known = columns < self._terms.searchsorted(terms, "right")
        shape = (len(documents), self.term_count)
        return sparse.csr_array((np.ones(is_known.sum()), (rows[is_known], columns[is_known])), shape).sign()

    def _normalize(self, indicators: sparse.csr_array) -> sparse.csr_array:
        weights = indicators.multiply(self._idf)
        norms = np.sqrt(weights.power(2).sum(1)).clip(min=1e-12)
        return weights.multiply(1 / norms[:, None]).tocsr()

    def _densify(self, matrix: sparse.csr_array) -> Tensor:
        """Copy only the non-zero values to the device."""
        entries = matrix.tocoo()
        values = self._to_tensor(entries.data.astype(np.float32))
        rows, columns = (self._to_tensor(indices.astype(np.int64)) for indices in entries.coords)
        return values.new_zeros(matrix.shape).index_put_((rows, columns), values)


def _list_unigrams_and_bigrams(tokens: Tokens) -> np.ndarray:
    unigrams = tokens.astype(np.int64)
    return np.concatenate([unigrams, (unigrams[:-1] + 1) << 32 | unigrams[1:]])
