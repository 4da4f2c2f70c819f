"""PECRS (Ravaut et al., 2024): one causal model retrieves, reranks and replies, with items as input embeddings."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from capt_ray.config.parsing import BaseOptions, NonNegativeInt, PositiveInt
from capt_ray.engine.packing import Batch, Tokens
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.encoder import Wording
from capt_ray.tasks.recommend.generative import GenerativeRecommender, PrefixTreeStates, concatenate_tokens
from capt_ray.tasks.recommend.item_table import INITIAL_SCALE
from capt_ray.tasks.recommend.model import MASKED_LOGIT, get_target_items

GENERATION_LOSS_WEIGHT = 0.15
RERANK_TEMPERATURE = 1.2
# The number of token embeddings whose mean norm sets the norm of an item's input embedding.
NORM_SAMPLE_SIZE = 256


def _format_reply(title: str, response: str) -> str:
    return f" {response or title}"


class Pecrs(GenerativeRecommender):
    class Options(BaseOptions):
        negatives: PositiveInt = 149
        candidates: PositiveInt = 149
        """The number of negatives that the reranking loss also uses."""
        reranked: NonNegativeInt = 700

    wording = Wording(after_context="\nAssistant:", reply=_format_reply)
    retrieval_loss_weight = 0.8

    def build(self) -> None:
        super().build()
        width = self.width
        self.item_mlp = nn.Sequential(nn.Linear(width, width // 2), nn.ReLU(), nn.Linear(width // 2, width))
        self.item_map = nn.Linear(width, width, bias=False)
        self.query_map = nn.Linear(width, width, bias=False)
        self.rerank_head = nn.Linear(width, 1, bias=False)
        # At initialization, retrieval is text similarity and reranking is the identity.
        nn.init.eye_(self.item_map.weight)
        nn.init.eye_(self.query_map.weight)
        for parameter in (*self.item_mlp[2].parameters(), self.rerank_head.weight):
            nn.init.zeros_(parameter)
        with torch.no_grad():
            token_embeddings = self.backbone.embed_inputs(self.backbone.to_tensor(np.arange(NORM_SAMPLE_SIZE)))
        self._embedding_norm = float(token_embeddings.float().norm(dim=1).mean())

    def queries(self, batch: Batch) -> Tensor:
        return self._project_queries(self.backbone.last_states(batch))

    def item_vectors(self, items: np.ndarray) -> tuple[Tensor, Tensor]:
        text_vectors = self.at(self.text_vector, items)
        return self.item_map(text_vectors + self.item_mlp(text_vectors)).float(), text_vectors.new_zeros(len(items))

    def read(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """Return the queries, and the sum of the reranking and generation losses, from one prefix tree.

        Each context has a branch per row (its target item, then its reply) and a branch per negative candidate.
        """
        contexts = batch.sequences
        row_count = len(examples)
        candidates = self._sample_negative_candidates(negatives)
        items = np.concatenate([get_target_items(examples), candidates])
        vectors, _ = self.item_vectors(items)
        sequences = [
            concatenate_tokens(example.tokens, [~row], example.auxiliary) for row, example in enumerate(examples)
        ]
        for context in contexts:
            sequences += [concatenate_tokens(context, [~index]) for index in range(row_count, len(items))]
        tree = PrefixTreeStates(self.backbone, sequences, self._to_input_embeddings(vectors))

        candidate_branches = range(row_count, len(sequences))
        # The last token of a context is at position -2 of its first candidate branch.
        context_states = tree.select_states(candidate_branches[:: len(candidates)], [-2] * len(contexts))
        queries = self._project_queries(context_states)
        item_positions = [len(example.tokens) for example in examples] + [-1] * len(candidate_branches)
        deltas = self._compute_rerank_deltas(tree.select_states(range(len(sequences)), item_positions))
        with torch.no_grad(), torch.autocast(queries.device.type, enabled=False):
            row_queries = self.at(queries, batch.row_path_indices)
            offsets = self.at(self.offset, items)
            target_logits = (row_queries * vectors[:row_count]).sum(1) + offsets[:row_count]
            candidate_logits = row_queries @ vectors[row_count:].T + offsets[row_count:]
        candidate_logits = candidate_logits + self.at(
            deltas[row_count:].view(len(contexts), -1), batch.row_path_indices
        )
        is_target = self.backbone.to_tensor(items[:row_count, None] == candidates)
        candidate_logits = candidate_logits.masked_fill(is_target, MASKED_LOGIT)
        rerank_losses = softplus(candidate_logits.logsumexp(1) - target_logits - deltas[:row_count])
        generation_losses = tree.compute_suffix_losses([len(example.auxiliary) for example in examples], "mean")
        return queries, rerank_losses + GENERATION_LOSS_WEIGHT * generation_losses

    def rerank(self, contexts: list[Tokens], items: np.ndarray, logits: Tensor) -> Tensor:
        unique_items, inverse = np.unique(items, return_inverse=True)
        sequences = [
            concatenate_tokens(context, [~index])
            for context, indices in zip(contexts, inverse, strict=True)
            for index in indices
        ]
        vectors, _ = self.get_catalogue_vectors()
        tree = PrefixTreeStates(self.backbone, sequences, self._to_input_embeddings(self.at(vectors, unique_items)))
        item_states = tree.select_states(range(len(sequences)), [-1] * len(sequences))
        return logits + self._compute_rerank_deltas(item_states).view(logits.shape)

    def build_reply_prefixes(self, items: np.ndarray) -> tuple[list[Tokens], Tensor]:
        vectors, _ = self.item_vectors(items)
        return [np.array([~index]) for index in range(len(items))], self._to_input_embeddings(vectors)

    def _project_queries(self, states: Tensor) -> Tensor:
        return INITIAL_SCALE * self.query_map(self.direction(states)).float()

    def _sample_negative_candidates(self, negatives: np.ndarray | None) -> np.ndarray:
        """Return evenly spaced `negatives` in training; otherwise a sample that is the same for all rows and models."""
        if negatives is None:
            item_count = len(self.catalogue)
            return np.random.default_rng(0).choice(item_count, min(item_count, self.options.candidates), replace=False)
        return negatives[np.linspace(0, len(negatives) - 1, min(len(negatives), self.options.candidates)).astype(int)]

    def _to_input_embeddings(self, vectors: Tensor) -> Tensor:
        """Scale item `vectors` to the norm of a token embedding."""
        return self._embedding_norm * normalize(vectors, dim=1)

    def _compute_rerank_deltas(self, states: Tensor) -> Tensor:
        """Return the term that reranking adds to a retrieval logit, from the hidden state at the item's position."""
        return INITIAL_SCALE * self.rerank_head(self.direction(states))[:, 0].float() / RERANK_TEMPERATURE
