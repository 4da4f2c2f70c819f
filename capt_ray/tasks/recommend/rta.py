"""Reindex-Then-Adapt with bias (He et al., 2025): logit = (last hidden state . aggregated title + bias) * scale."""

import re
from difflib import get_close_matches
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from capt_ray.config.parsing import BaseOptions, PositiveInt
from capt_ray.engine.generation import generate_tokens
from capt_ray.engine.packing import Batch
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.encoder import MAX_REPLY_TOKENS, Wording
from capt_ray.tasks.recommend.item_table import INITIAL_SCALE
from capt_ray.tasks.recommend.model import BIAS_LR_MULTIPLIER, RecommendModel

MAX_TITLE_TOKENS = 24
MAX_GENERATED_TITLES = 5


class Rta(RecommendModel):
    class Options(BaseOptions):
        negatives: PositiveInt = 1000

    wording = Wording("A conversation:\n", "\nThe titles to recommend:\n1.")
    bias: Tensor
    scale: Tensor

    def build(self) -> None:
        embedding_size = self.backbone.transformer.get_input_embeddings().embedding_dim
        self.aggregator = nn.GRU(embedding_size, max(1, self.width // 4), batch_first=True, bidirectional=True)
        self.item_map = nn.Linear(2 * self.aggregator.hidden_size, self.width, bias=False)
        self.add_item_parameter("bias", rate=BIAS_LR_MULTIPLIER)
        self.add_item_parameter("scale", start=1.0)

    def queries(self, batch: Batch) -> Tensor:
        return INITIAL_SCALE * self.direction(self.backbone.last_states(batch))

    def item_vectors(self, items: np.ndarray) -> tuple[Tensor, Tensor]:
        tokens, lengths = (array[items] for array in self._tokenized_titles)
        embeddings = self.backbone.embed_inputs(self.backbone.to_tensor(tokens[:, : lengths.max()])).detach().float()
        with torch.autocast(embeddings.device.type, enabled=False):
            # The norm of token embeddings varies by a factor of 100 between models.
            embeddings = nn.functional.layer_norm(embeddings, embeddings.shape[-1:])
            titles = pack_padded_sequence(embeddings, torch.tensor(lengths), batch_first=True, enforce_sorted=False)
            _, final_states = self.aggregator(titles)
            vectors = self.item_map(torch.cat(list(final_states), dim=1))
        scales = self.at(self.scale, items)
        return vectors * scales[:, None], self.at(self.bias, items) * scales

    def generate_items(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        """Return the targets of the reindex step: the items closest to the generated titles, padded with -1."""
        generated_ids = generate_tokens(self.backbone, batch.sequences, MAX_REPLY_TOKENS, self.encoder.eos_token_id)
        items = np.full((len(generated_ids), MAX_GENERATED_TITLES), -1)
        for index, text in enumerate(self.encoder.tokenizer.batch_decode(generated_ids, skip_special_tokens=True)):
            matched_items = self._match_titles(text)
            items[index, : len(matched_items)] = matched_items
        return {"items": torch.tensor(items[batch.row_path_indices])}

    def _match_titles(self, numbered_list: str) -> list[int]:
        """Return the distinct items whose titles fuzzily match the first lines of `numbered_list`."""
        lines = [re.sub(r"^\d+\.\s", "", line).strip(' "*').lower() for line in numbered_list.strip().splitlines()]
        titles = [line for line in lines if line][:MAX_GENERATED_TITLES]
        matches = (get_close_matches(title, self._index_by_title, n=1) for title in titles)
        return list(dict.fromkeys(self._index_by_title[match[0]] for match in matches if match))

    @cached_property
    def _tokenized_titles(self) -> tuple[np.ndarray, np.ndarray]:
        """The padded token ids of all titles, and their lengths."""
        texts = [f" {title}" for title in self.catalogue.items["title"].to_pylist()]
        token_ids = self.encoder.tokenize_plain_texts(texts, MAX_TITLE_TOKENS)
        padded_ids = np.stack([np.pad(ids, (0, MAX_TITLE_TOKENS - len(ids))) for ids in token_ids])
        return padded_ids, np.array(list(map(len, token_ids))).clip(min=1)

    @cached_property
    def _index_by_title(self) -> dict[str, int]:
        return {title.lower(): index for index, title in enumerate(self.catalogue.items["title"].to_pylist())}
