"""The base class of recommenders that also generate replies, and the prefix-tree forward pass that they use."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from capt_ray.engine.backbone import Backbone
from capt_ray.engine.generation import generate_tokens
from capt_ray.engine.packing import Batch, Tokens, make_single_pack
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.encoder import MAX_REPLY_TOKENS
from capt_ray.tasks.recommend.model import RecommendModel


class PrefixTreeStates:
    """The hidden states of `sequences` from one causal forward pass, in which each shared prefix is computed once.

    A negative token id `~i` stands for the input embedding `input_vectors[i]`.
    """

    def __init__(self, backbone: Backbone, sequences: Sequence[Tokens], input_vectors: Tensor | None = None):
        pack = make_single_pack(sequences, causal=True)
        self._backbone = backbone
        self._sequences = sequences
        self._paths = [pack.paths[path_index] for path_index in pack.sequence_path_indices]
        self._states = backbone.compute_hidden_states(pack, input_vectors)

    def select_states(self, sequence_indices: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Return the hidden state at `positions[i]` of sequence `sequence_indices[i]`, for each i."""
        pairs = zip(sequence_indices, positions, strict=True)
        nodes = np.array([self._paths[sequence_index][position] for sequence_index, position in pairs])
        return self._states.index_select(0, self._backbone.to_tensor(nodes)).float()

    def compute_suffix_losses(self, lengths: Sequence[int], reduction: str) -> Tensor:
        """Return -log p of the last `lengths[i]` tokens of sequence i, for the first `len(lengths)` sequences."""
        nodes = np.concatenate([path[-length - 1 : -1] for path, length in zip(self._paths, lengths, strict=False)])
        labels = np.concatenate([tokens[-length:] for tokens, length in zip(self._sequences, lengths, strict=False)])
        to_tensor = self._backbone.to_tensor
        losses = self._backbone.compute_head_losses(
            self._states.index_select(0, to_tensor(nodes)), to_tensor(labels).long()
        )
        return torch.segment_reduce(losses, reduction, lengths=to_tensor(np.array(lengths)), unsafe=True)


class GenerativeRecommender(RecommendModel):
    has_extra_forward_passes = True

    def build(self) -> None:
        self.backbone.extra_tokens_per_row = MAX_REPLY_TOKENS + getattr(self.options, "candidates", 0)

    @abstractmethod
    def build_reply_prefixes(self, items: np.ndarray) -> tuple[list[Tokens], Tensor | None]:
        """Return, per item, the tokens between a context and its reply, and any input vectors that they refer to."""

    def predict_with_reply(
        self, batch: Batch, examples: list[Example], top_k: int, excluded_items: np.ndarray
    ) -> dict[str, Tensor]:
        """Return the result of `predict_top_items`, and the tokens of a reply that recommends each row's top item."""
        predictions = self.predict_top_items(batch, examples, top_k, excluded_items)
        top_items = predictions["items"][:, 0]
        prefixes, input_vectors = self.build_reply_prefixes(top_items.clamp(min=0).cpu().numpy())
        prompts = [
            concatenate_tokens(example.tokens, prefix) for example, prefix in zip(examples, prefixes, strict=True)
        ]
        eos_token_id = self.encoder.eos_token_id
        replies = generate_tokens(self.backbone, prompts, MAX_REPLY_TOKENS, eos_token_id, input_vectors)
        return predictions | {"reply": replies.masked_fill(top_items[:, None] < 0, eos_token_id)}


def concatenate_tokens(*parts: Tokens | list[int]) -> Tokens:
    return np.concatenate(parts, dtype=np.int32)
