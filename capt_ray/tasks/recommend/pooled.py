"""The default recommender: logit = scale * normalize(embedding - centre) . (text vector + residual) + bias.

A retrieval memory with fitted weights replaces that logit with a weighted sum of it and the memory's features.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from capt_ray.engine.packing import Batch
from capt_ray.tasks.base import RowValues
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.memory import FittedWeights, RetrievalMemory
from capt_ray.tasks.recommend.memory_features import FEATURE_NAMES, VECTOR_FEATURES, DenseKeys, MemoryIndex
from capt_ray.tasks.recommend.memory_weights import Candidates, fit_weights
from capt_ray.tasks.recommend.model import BIAS_LR_MULTIPLIER, RecommendModel, get_target_items
from capt_ray.tasks.recommend.pipeline import Embedder

FOLD_COUNT = 5
# Bounds the time and memory of a fit, which holds 24 kB per row.
MAX_FIT_ROW_COUNT = 4096


class MemoryFit(NamedTuple):
    fields: dict[str, Any]
    """As `RetrievalMemory.with_fit` takes them."""
    eval_outputs: RowValues
    """Each row's loss and rank, under weights that were fitted without the row's group."""


class Pooled(RecommendModel):
    uses_pipeline = True
    has_item_cache = False
    residual: Tensor
    bias: Tensor
    log_scale: Tensor
    memory: RetrievalMemory
    """Set by the task."""

    def build(self) -> None:
        self.add_item_parameter("residual")
        self.add_item_parameter("bias", rate=BIAS_LR_MULTIPLIER)
        self.add_item_parameter("log_scale")  # a scalar, but stored in the item table
        self._embedder = Embedder(self.backbone, self.encoder.count_prompt_tokens("context"))

    def queries(self, batch: Batch) -> Tensor:
        return self.direction(self._embedder(batch)) * self.log_scale.exp()

    def item_vectors(self, items: np.ndarray) -> tuple[Tensor, Tensor]:
        return self.at(self.text_vector, items) + self.at(self.residual, items), self.at(self.bias, items)

    def get_catalogue_vectors(self) -> tuple[Tensor, Tensor]:
        vectors = self.text_vector + self.residual if hasattr(self, "residual") else self.text_vector
        return vectors, self.bias

    def optimize_for_inference(self) -> None:
        """Merge `residual` into `text_vector`, so that only one [items, width] matrix stays in memory."""
        self.text_vector += self.residual.detach()
        del self.residual

    def compute_eval_outputs(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        """With a memory, `vector_rank` is the target's rank under the item vectors that `export` writes."""
        if not self.memory.vector_weights:
            return super().compute_eval_outputs(batch, examples)
        queries = self.queries(batch)
        with self._use_weights(self.memory.vector_weights):
            vector_ranks = self.rank_targets(batch, examples, queries)["rank"]
        return self.rank_targets(batch, examples, queries) | {"vector_rank": vector_ranks}

    def compute_row_queries(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        return {"query": self.at(self.queries(batch), batch.row_path_indices).float()}

    def fit_memory(self, examples: list[Example], row_queries: np.ndarray, groups: np.ndarray) -> MemoryFit:
        """Fit the memory's weights on rows that are neither in the memory nor were trained on."""
        queries = self.backbone.to_tensor(row_queries)
        query_centre = normalize(queries).mean(0)
        self._memory_index.query_centre = query_centre  # the stored one belongs to the weights that this fit replaces
        sample = slice(None, None, math.ceil(len(examples) / MAX_FIT_ROW_COUNT))
        with torch.autocast(queries.device.type, enabled=False):
            candidates = Candidates.concatenate(list(self._iter_candidates(examples[sample], queries[sample])))
        outputs = _create_empty_outputs(len(examples))
        folds = groups % FOLD_COUNT
        for fold in np.unique(folds):
            with self._use_weights(fit_weights(candidates.filter_rows(folds[sample] != fold), self.memory.weights)):
                self._rank_rows(examples, queries, np.flatnonzero(folds == fold), outputs)
        weights = fit_weights(candidates, self.memory.weights)
        vector_weights = fit_weights(candidates, self.memory.vector_weights, VECTOR_FEATURES)
        return MemoryFit(
            RetrievalMemory(self.memory.rows, weights, vector_weights, query_centre.tolist()).get_fit(), outputs
        )

    def rank_with_stored_memory(self, examples: list[Example], row_queries: np.ndarray) -> RowValues:
        """Return each row's loss and rank under the memory that the model was loaded from, not `self.memory`."""
        memory = self.memory
        self._replace_memory(RetrievalMemory.load(self.backbone.source.directory))
        outputs = _create_empty_outputs(len(examples))
        self._rank_rows(examples, self.backbone.to_tensor(row_queries), np.arange(len(examples)), outputs)
        self._replace_memory(memory)
        return outputs

    @property
    def logit_width(self) -> int:
        return self._memory_index.max_width if self.memory.weights else super().logit_width

    def compute_chunk_logits(
        self, batch: Batch, paths: slice, queries: Tensor, vectors: Tensor, biases: Tensor
    ) -> Tensor:
        if not self.memory.weights:
            return super().compute_chunk_logits(batch, paths, queries, vectors, biases)
        with torch.autocast(queries.device.type, enabled=False):
            return self._memory_index.compute_logits(
                self.memory.weights.values, batch.sequences[paths], queries.float(), vectors, biases + self.offset
            )

    @cached_property
    def _memory_index(self) -> MemoryIndex:
        keys = DenseKeys.from_memory(self.memory, self.catalogue, self.centre.cpu().numpy(), self.damping.cpu().numpy())
        tokenize = self.encoder.tokenize_plain_texts
        return MemoryIndex(self.memory, self.catalogue, keys, tokenize, self.backbone.to_tensor)

    def _replace_memory(self, memory: RetrievalMemory) -> None:
        self.memory = memory
        vars(self).pop("_memory_index", None)

    def _rank_rows(self, examples: list[Example], queries: Tensor, indices: np.ndarray, outputs: RowValues) -> None:
        """Write the loss and rank of the rows `indices` to `outputs`. `queries` has one entry per example."""
        for batch in self.backbone.iter_batches([examples[row].tokens for row in indices]):
            rows = indices[batch.rows]
            path_rows = rows[np.unique(batch.row_path_indices, return_index=True)[1]]
            values = self.rank_targets(batch, [examples[row] for row in rows], self.at(queries, path_rows))
            for name, array in outputs.items():
                array[rows] = values[name].cpu().numpy()

    @contextmanager
    def _use_weights(self, weights: FittedWeights) -> Iterator[None]:
        memory = self.memory
        self.memory = replace(memory, weights=weights)
        try:
            yield
        finally:
            self.memory = memory

    def _iter_candidates(self, examples: list[Example], queries: Tensor) -> Iterator[Candidates]:
        vectors, biases = self.get_catalogue_vectors()
        targets = self.backbone.to_tensor(get_target_items(examples))
        chunk_size = self.backbone.get_max_logit_rows(len(FEATURE_NAMES) * self._memory_index.max_width)
        generator = np.random.default_rng(0)
        for start in range(0, len(examples), chunk_size):
            rows = slice(start, start + chunk_size)
            contexts = [example.tokens for example in examples[rows]]
            features = self._memory_index.iter_features(
                FEATURE_NAMES, contexts, queries[rows], vectors, biases + self.offset
            )
            yield Candidates.sample(dict(features), targets[rows], generator)


def _create_empty_outputs(row_count: int) -> RowValues:
    return {"loss": np.zeros(row_count, np.float32), "rank": np.zeros(row_count, np.int64)}
