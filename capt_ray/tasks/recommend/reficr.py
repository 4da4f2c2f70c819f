"""ReFICR (Yang and Chen, 2024): one model embeds with bidirectional attention and generates with causal attention."""

import numpy as np
import torch
from torch import Tensor

from capt_ray.config.parsing import BaseOptions, NonNegativeInt, PositiveInt
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.packing import Batch, Packing, Tokens, make_batches, make_single_pack
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.encoder import RecommendEncoder, Wording
from capt_ray.tasks.recommend.generative import GenerativeRecommender, PrefixTreeStates, concatenate_tokens

TEMPERATURE = 0.02
MAX_TITLE_TOKENS = 32


def _format_reply(title: str, response: str) -> str:
    return f" {title}\n{response}"


class Reficr(GenerativeRecommender):
    class Options(BaseOptions):
        negatives: PositiveInt = 64
        reranked: NonNegativeInt = 10

    wording = Wording("Find an item for this conversation:\n", "\nItem:", "Describe this item:\n", _format_reply)

    def build(self) -> None:
        super().build()
        self.backbone.extra_tokens_per_row += self.encoder.max_length  # bidirectional attention cannot share prefixes
        self.item_cache = self.text_vector, self.text_vector.new_zeros(len(self.catalogue))

    @classmethod
    def embed_item_texts(cls, backbone: Backbone, encoder: RecommendEncoder, texts: list[str]) -> np.ndarray:
        """Embed `texts` with the adapter enabled. All items are therefore embedded again after training."""
        states = np.empty((len(texts), backbone.source.config.hidden_size), np.float32)
        text_span = encoder.get_text_span("item")
        for pack in make_batches(encoder.tokenize_items(texts), Packing.SEGMENTS, backbone.hardware.pack_tokens):
            states[pack.rows] = backbone.mean_states(pack, text_span).cpu().numpy()[pack.row_path_indices]
        return states

    @torch.no_grad()
    def update_item_cache(self) -> tuple[Tensor, Tensor]:
        states = self.embed_item_texts(self.backbone, self.encoder, self.catalogue.items["text"].to_pylist())
        self.text_vector = self.direction(self.backbone.to_tensor(states))
        self.item_cache = self.text_vector, self.text_vector.new_zeros(len(states))
        return self.item_cache

    def queries(self, batch: Batch) -> Tensor:
        return self._embed_sequences(batch.sequences, self.encoder.get_text_span("context")) / TEMPERATURE

    def item_vectors(self, items: np.ndarray) -> tuple[Tensor, Tensor]:
        sequences = self.encoder.tokenize_items(self.catalogue.items["text"].take(items).to_pylist())
        return self._embed_sequences(sequences, self.encoder.get_text_span("item")), self.centre.new_zeros(len(items))

    def read(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None) -> tuple[Tensor, Tensor]:
        """Return the queries, and the generation loss of each row's reply."""
        sequences = [concatenate_tokens(example.tokens, example.auxiliary) for example in examples]
        tree = PrefixTreeStates(self.backbone, sequences)
        return self.queries(batch), tree.compute_suffix_losses([len(example.auxiliary) for example in examples], "mean")

    def rerank(self, contexts: list[Tokens], items: np.ndarray, logits: Tensor) -> Tensor:
        """Add to `logits` the log-probability of generating each item's title after the context."""
        titles, _ = self.build_reply_prefixes(items.ravel())
        sequences = [concatenate_tokens(contexts[index // items.shape[1]], title) for index, title in enumerate(titles)]
        title_losses = PrefixTreeStates(self.backbone, sequences).compute_suffix_losses(list(map(len, titles)), "sum")
        return logits - title_losses.view(logits.shape)

    def build_reply_prefixes(self, items: np.ndarray) -> tuple[list[Tokens], None]:
        titles = self.catalogue.items["title"].take(items).to_pylist()
        return self.encoder.tokenize_plain_texts([_format_reply(title, "") for title in titles], MAX_TITLE_TOKENS), None

    def _embed_sequences(self, sequences: list[Tokens], text_span: slice) -> Tensor:
        pack = make_single_pack(sequences, causal=False)
        return self.at(self.direction(self.backbone.mean_states(pack, text_span)), pack.sequence_path_indices)
