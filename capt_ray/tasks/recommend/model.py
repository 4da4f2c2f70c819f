"""The base class of all recommenders: logit(context, item) = query . item vector + item bias.

A subclass defines the queries and the item vectors. This module implements the loss, ranking, calibration and storage.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import normalize, pad, softplus

from capt_ray.config.options import TrainingOptions
from capt_ray.config.parsing import BaseOptions
from capt_ray.engine.backbone import Backbone, run_batches
from capt_ray.engine.optimization import apply_linear
from capt_ray.engine.packing import Batch, Tokens
from capt_ray.errors import InputError, format_first_values
from capt_ray.tasks.base import HeadOutputs, TaskModel
from capt_ray.tasks.examples import Example, gather_labels
from capt_ray.tasks.metrics import get_miss_rank, resolve_top_k
from capt_ray.tasks.recommend.calibration import compute_logit_offsets
from capt_ray.tasks.recommend.encoder import RecommendEncoder, TextType, Wording
from capt_ray.tasks.recommend.item_table import ItemTable
from capt_ray.tasks.recommend.pipeline import Embedder

HEAD_WEIGHTS_FILE = "recommender.safetensors"
# Multipliers of option 'item_learning_rate'.
BIAS_LR_MULTIPLIER = 100
HEAD_LR_MULTIPLIER = 0.1
ITEM_CHUNK_SIZE = 4096
# Finite, so that a row whose negatives all equal its target item has a gradient of zero instead of NaN.
MASKED_LOGIT = -1e30

# Returns the vectors and biases of the items with the given catalogue indices.
VectorLookup = Callable[[np.ndarray], tuple[Tensor, Tensor]]


class LogitChunk(NamedTuple):
    """The logits over the full catalogue of some consecutive distinct contexts of a batch."""

    rows: slice
    """The rows of the batch that have these contexts."""
    context_indices: Tensor
    """For each of `rows`, the index of its context in `logits`."""
    logits: Tensor
    """Shape [contexts, items]."""

    def compute_losses(self, batch_targets: Tensor) -> Tensor:
        """Return the cross-entropy of each of `rows`. `batch_targets` has the target item of every row of the batch."""
        target_logits = self.logits[self.context_indices, batch_targets[self.rows]]
        return self.logits.logsumexp(1)[self.context_indices] - target_logits


class RecommendModel(TaskModel):
    Options: ClassVar[type[BaseOptions]] = BaseOptions
    """The schema of `recommender_settings`. Field `negatives` caps negatives per step; `reranked` enables `rerank`."""
    wording: ClassVar[Wording] = Wording()
    retrieval_loss_weight: ClassVar[float] = 1.0
    uses_pipeline: ClassVar[bool] = False
    """Whether texts are embedded with the backbone's sentence-transformers prompts and modules."""
    has_item_cache = True

    def __init__(self, backbone: Backbone, table: ItemTable, encoder: RecommendEncoder, options: Any):
        super().__init__(backbone)
        self.catalogue = table.catalogue
        self.encoder = encoder
        self.options = options
        self.centre = backbone.to_tensor(table.tensors["centre"])
        self.damping = backbone.to_tensor(table.tensors["damping"])
        self.text_vector = backbone.to_tensor(table.tensors["text_vector"])
        self.offset = backbone.to_tensor(table.tensors["offset"])
        """The cumulative logit offset of each item from item-prior calibration."""
        self.width = len(self.centre)
        self.item_cache: tuple[Tensor, Tensor] | None = None
        """The cached `item_vectors` of the full catalogue, valid until the weights change."""
        self._stored_tensors = table.tensors
        self._item_lr_multipliers: dict[str, float] = {}
        with torch.random.fork_rng(devices=[]):  # every process must initialize the same weights
            torch.default_generator.manual_seed(0)
            self.build()
        del self._stored_tensors
        self._prepare_head_modules()
        self._load_head_parameters()

    @abstractmethod
    def build(self) -> None:
        """Create the modules and parameters of the head. They are trained, saved and loaded automatically."""

    @abstractmethod
    def queries(self, batch: Batch) -> Tensor:
        """Return the query vectors, of shape [distinct contexts, width]."""

    @abstractmethod
    def item_vectors(self, items: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the vectors and biases of the items with the catalogue indices `items`."""

    def read(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None
    ) -> tuple[Tensor, Tensor | float]:
        """Return the queries, and each row's auxiliary loss, which is added to its retrieval loss."""
        return self.queries(batch), 0.0

    def rerank(self, contexts: list[Tokens], items: np.ndarray, logits: Tensor) -> Tensor:
        """Return new scores for the top `items` of each context, whose retrieval scores are `logits`."""
        return logits

    @classmethod
    def embed_item_texts(cls, backbone: Backbone, encoder: RecommendEncoder, texts: list[str]) -> np.ndarray:
        """Return the pooled hidden state of each item text, from which `text_vector` is computed once per item."""
        embed = cls.create_embedder(backbone, encoder, "item")

        def embed_batch(batch: Batch, _: np.ndarray) -> np.ndarray:
            return embed(batch).cpu().numpy()[batch.row_path_indices]

        # The adapter changes in each phase and the base model does not, so items of all phases share one encoder.
        with backbone.disable_adapter():
            row_indices, states = zip(*run_batches([backbone], encoder.tokenize_items(texts), embed_batch), strict=True)
        return np.concatenate(states)[np.argsort(np.concatenate(row_indices))]

    @classmethod
    def create_embedder(
        cls, backbone: Backbone, encoder: RecommendEncoder, text_type: TextType
    ) -> Callable[[Batch], Tensor]:
        return Embedder(backbone, encoder.count_prompt_tokens(text_type)) if cls.uses_pipeline else backbone.mean_states

    def add_item_parameter(self, name: str, start: float = 0.0, rate: float = 1.0) -> None:
        """Register a trainable value per item, which is matched by `item_id` when the catalogue changes.

        `start` is its initial value, and `rate` multiplies option 'item_learning_rate'.
        """
        values = self._stored_tensors.get(name, np.full(len(self.catalogue), start, np.float32))
        self.register_parameter(name, nn.Parameter(self.backbone.to_tensor(values)))
        self._item_lr_multipliers[name] = rate

    def direction(self, states: Tensor) -> Tensor:
        """Return `states` as unit vectors, after subtracting the mean item state and damping outlier dimensions."""
        return normalize((states.float() - self.centre) * self.damping, dim=1)

    def at(self, values: Tensor, indices: np.ndarray) -> Tensor:
        """Return `values[indices]`."""
        return values.index_select(0, self.backbone.to_tensor(indices))

    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        """Return -log p(item) over the full catalogue or, if `negatives` are given, against those (InfoNCE)."""
        queries, auxiliary_losses = self.read(batch, examples, negatives)
        if negatives is None:
            targets = self.backbone.to_tensor(get_target_items(examples))
            chunks = self._iter_logit_chunks(batch, queries)
            retrieval_losses = torch.cat([chunk.compute_losses(targets) for chunk in chunks])
        else:
            retrieval_losses = self._compute_sampled_losses(batch, queries, examples, negatives, self.item_vectors)
        return self.retrieval_loss_weight * retrieval_losses + auxiliary_losses

    def compute_seeded_losses(self, batch: Batch, examples: list[Example], count: int, seed: int) -> Tensor:
        """Return the training loss at inference, against `count` uniform negatives that depend only on `seed`."""
        count = min(count, getattr(self.options, "negatives", count), len(self.catalogue))
        negatives = np.random.default_rng(seed).choice(len(self.catalogue), count, replace=False)
        queries, auxiliary_losses = self.read(batch, examples, None)
        vectors, biases = self.get_catalogue_vectors()
        retrieval_losses = self._compute_sampled_losses(
            batch, queries, examples, negatives, lambda items: (self.at(vectors, items), self.at(biases, items))
        )
        return self.retrieval_loss_weight * retrieval_losses + auxiliary_losses

    def compute_head_outputs(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None
    ) -> HeadOutputs:
        """Treat the matrix of item vectors as the output layer, with the biases as its last column."""
        queries = self.at(self.queries(batch), batch.row_path_indices).float()

        def compute_logits(rows: slice) -> Tensor:
            if negatives is None:
                return self._compute_catalogue_logits(queries[rows], *self.get_catalogue_vectors())
            return torch.column_stack(
                self._compute_sampled_logits(queries[rows], examples[rows], negatives, self.item_vectors)
            )

        return HeadOutputs(pad(queries, (0, 1), value=1.0), compute_logits)

    def compute_eval_outputs(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        """Return each row's loss, the rank of its target item, and its top items."""
        queries, auxiliary_losses = self.read(batch, examples, None)
        outputs = self.rank_targets(batch, examples, queries)
        return outputs | {"loss": self.retrieval_loss_weight * outputs["loss"] + auxiliary_losses}

    def rank_targets(self, batch: Batch, examples: list[Example], queries: Tensor) -> dict[str, Tensor]:
        """Labels after the first are seen items. They are excluded from the ranking, but not from the loss."""
        targets = self.backbone.to_tensor(get_target_items(examples))
        losses, ranks, top_items = [], [], []
        for chunk, reranked_logits in self._iter_reranked_chunks(batch, queries):
            losses.append(chunk.compute_losses(targets))
            seen_items = [example.labels[1:] for example in examples[chunk.rows]]
            for rows, row_logits in self._iter_row_logits(chunk, reranked_logits, seen_items):
                target_logits = row_logits.gather(1, targets[chunk.rows][rows, None])
                # With >=, the target item ranks last among items with an equal logit.
                row_ranks = (row_logits >= target_logits).sum(1)
                ranks.append(row_ranks.masked_fill(target_logits[:, 0].isneginf(), get_miss_rank(len(self.catalogue))))
                top_items.append(row_logits.topk(resolve_top_k(len(self.catalogue))).indices)
        return {"loss": torch.cat(losses), "rank": torch.cat(ranks), "best": torch.cat(top_items)}

    def predict_top_items(
        self, batch: Batch, examples: list[Example], top_k: int, excluded_items: np.ndarray
    ) -> dict[str, Tensor]:
        """Return each row's `top_k` items and their probabilities, without `excluded_items` and the row's labels.

        If fewer than `top_k` items remain, the result is padded with item -1 and probability 0.
        """
        items, probabilities = [], []
        for chunk, logits in self._iter_reranked_chunks(batch, self.queries(batch)):
            logits.index_fill_(1, self.backbone.to_tensor(excluded_items), -torch.inf)
            seen_items = [example.labels for example in examples[chunk.rows]]
            for _, row_logits in self._iter_row_logits(chunk, logits, seen_items):
                top_logits, top_items = row_logits.topk(top_k)
                is_padding = top_logits == -torch.inf
                items.append(top_items.masked_fill(is_padding, -1))
                top_probabilities = (top_logits - row_logits.logsumexp(1, keepdim=True)).exp()
                probabilities.append(top_probabilities.masked_fill(is_padding, 0))
        return {"items": torch.cat(items), "probabilities": torch.cat(probabilities)}

    def sum_item_probabilities(self, batch: Batch) -> Tensor:
        """Return sums over the distinct contexts: one per item of its probability, then one of all their squares."""
        sums = []
        for chunk in self._iter_logit_chunks(batch, self.queries(batch)):
            probabilities = chunk.logits.softmax(1)
            sums.append(torch.cat([probabilities.sum(0), probabilities.square().sum()[None]]))
        return torch.stack(sums).sum(0)

    def calibrate_item_prior(self, counts: np.ndarray, probability_sums: np.ndarray, context_count: int) -> None:
        """Update `offset` from label `counts` and from `sum_item_probabilities` over `context_count` contexts."""
        mean_probabilities = probability_sums[:-1] / context_count
        noise_floor = probability_sums[-1] / context_count**2
        offsets = compute_logit_offsets(counts, mean_probabilities, noise_floor)
        self.offset = self.offset + self.backbone.to_tensor(offsets.astype(np.float32))

    def get_catalogue_vectors(self) -> tuple[Tensor, Tensor]:
        """Return the vectors and biases of all items, from `item_cache` if it is set."""
        return self.item_cache or self.update_item_cache()

    @torch.no_grad()
    def update_item_cache(self) -> tuple[Tensor, Tensor]:
        chunk_count = -(-len(self.catalogue) // ITEM_CHUNK_SIZE)
        item_chunks = np.array_split(np.arange(len(self.catalogue)), chunk_count)
        vectors, biases = zip(*map(self.item_vectors, item_chunks), strict=True)
        self.item_cache = torch.cat(vectors).float(), torch.cat(biases).float()
        return self.item_cache

    def _compute_sampled_losses(
        self, batch: Batch, queries: Tensor, examples: list[Example], negatives: np.ndarray, get_vectors: VectorLookup
    ) -> Tensor:
        row_queries = self.at(queries, batch.row_path_indices)
        target_logits, negative_logits = self._compute_sampled_logits(row_queries, examples, negatives, get_vectors)
        return softplus(negative_logits.logsumexp(1) - target_logits)

    def _compute_sampled_logits(
        self, queries: Tensor, examples: list[Example], negatives: np.ndarray, get_vectors: VectorLookup
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of the target items, [rows], and of `negatives`, [rows, negatives]."""
        row_count = len(examples)
        items = np.concatenate([get_target_items(examples), negatives])
        queries, vectors, biases = (tensor.float() for tensor in (queries, *get_vectors(items)))
        biases = biases + self.at(self.offset, items)
        with torch.autocast(queries.device.type, enabled=False):
            target_logits = (queries * vectors[:row_count]).sum(1) + biases[:row_count]
            negative_logits = torch.addmm(biases[row_count:], queries, vectors[row_count:].T)
        item_indices = self.backbone.to_tensor(items)
        is_target = item_indices[:row_count, None] == item_indices[row_count:]
        return target_logits, negative_logits.masked_fill(is_target, MASKED_LOGIT)

    def _compute_catalogue_logits(self, queries: Tensor, vectors: Tensor, biases: Tensor) -> Tensor:
        with torch.autocast(queries.device.type, enabled=False):
            return apply_linear(queries.float(), vectors, biases + self.offset)

    @property
    def logit_width(self) -> int:
        """The number of values per context that `compute_chunk_logits` holds in one tensor."""
        return len(self.catalogue)

    def compute_chunk_logits(
        self, batch: Batch, paths: slice, queries: Tensor, vectors: Tensor, biases: Tensor
    ) -> Tensor:
        """Return the logits over the full catalogue of `queries`, whose contexts are `batch.paths[paths]`."""
        return self._compute_catalogue_logits(queries, vectors, biases)

    def _iter_row_logits(
        self, chunk: LogitChunk, logits: Tensor, seen_items: list[np.ndarray]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the chunk's rows, with a copy of `logits` per row in which its `seen_items` are -inf."""
        to_tensor = self.backbone.to_tensor
        split_size = self.backbone.get_max_logit_rows(logits.shape[1])
        for start in range(0, len(seen_items), split_size):
            rows = slice(start, start + split_size)
            row_logits = logits[chunk.context_indices[rows]]
            row_indices = np.repeat(np.arange(len(row_logits)), list(map(len, seen_items[rows])))
            item_indices = np.concatenate(seen_items[rows]).astype(np.int64)
            row_logits[to_tensor(row_indices), to_tensor(item_indices)] = -torch.inf
            yield rows, row_logits

    def _iter_logit_chunks(self, batch: Batch, queries: Tensor) -> Iterator[LogitChunk]:
        """Yield the logits of `queries` over the full catalogue, in chunks of bounded memory."""
        vectors, biases = self.get_catalogue_vectors()
        chunk_size = self.backbone.get_max_logit_rows(self.logit_width)
        for chunk_index, chunk_queries in enumerate(queries.split(chunk_size)):
            start = chunk_index * chunk_size
            rows = slice(*np.searchsorted(batch.row_path_indices, [start, start + len(chunk_queries)]))
            context_indices = self.backbone.to_tensor(batch.row_path_indices[rows] - start)
            paths = slice(start, start + chunk_size)
            yield LogitChunk(
                rows, context_indices, self.compute_chunk_logits(batch, paths, chunk_queries, vectors, biases)
            )

    def _iter_reranked_chunks(self, batch: Batch, queries: Tensor) -> Iterator[tuple[LogitChunk, Tensor]]:
        """Yield each `LogitChunk` with a copy of its logits in which the top ones are permuted into `rerank` order."""
        rerank_count = min(getattr(self.options, "reranked", 0), len(self.catalogue))
        if not rerank_count:
            yield from ((chunk, chunk.logits) for chunk in self._iter_logit_chunks(batch, queries))
            return
        top_per_chunk = [chunk.logits.topk(rerank_count) for chunk in self._iter_logit_chunks(batch, queries)]
        top_logits = torch.cat([top.values for top in top_per_chunk])
        top_items = torch.cat([top.indices for top in top_per_chunk])
        scores = self._rerank_in_packs(batch.sequences, top_items.cpu().numpy(), top_logits)
        order = scores.argsort(dim=1, descending=True, stable=True)
        items_per_chunk = top_items.gather(1, order).split(len(top_per_chunk[0].values))
        chunks = self._iter_logit_chunks(batch, queries)
        for chunk, top, reordered_items in zip(chunks, top_per_chunk, items_per_chunk, strict=True):
            yield chunk, chunk.logits.scatter(1, reordered_items, top.values)

    def _rerank_in_packs(self, contexts: list[Tokens], items: np.ndarray, logits: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            pack_size = max(1, self.backbone.hardware.pack_tokens // items.shape[1])
        else:  # all training workers must run the same number of forward passes
            pack_size = len(items)
        packs = (slice(start, start + pack_size) for start in range(0, len(items), pack_size))
        return torch.cat([self.rerank(contexts[pack], items[pack], logits[pack]) for pack in packs])

    def sample_negatives(self, count: int, tau: float, examples: pa.Table, rng: np.random.Generator) -> np.ndarray:
        """Sample a fraction `tau` from the labels of `examples`, and the rest uniformly without replacement."""
        item_count = len(self.catalogue)
        count = min(count, getattr(self.options, "negatives", count))
        if tau < 1:
            count = min(count, round(item_count / (1 - tau)))
        uniform_count = min(item_count, round((1 - tau) * count))
        sampled_labels = gather_labels(examples, rng.choice(len(examples), count - uniform_count))
        return np.concatenate([sampled_labels, rng.choice(item_count, uniform_count, replace=False)])

    def get_head_parameters(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for name, parameter in self.named_parameters()
            if not name.startswith("backbone.") and name not in self._item_lr_multipliers
        }

    def get_head_parameter_groups(self, options: TrainingOptions) -> list[dict[str, Any]]:
        head_parameters = list(self.get_head_parameters().values())
        groups = [{"params": head_parameters, "lr": HEAD_LR_MULTIPLIER * options.item_learning_rate}]
        for name, lr_multiplier in self._item_lr_multipliers.items():
            parameter = self.get_parameter(name)
            group = {"params": [parameter], "lr": lr_multiplier * options.item_learning_rate}
            if len(parameter) > 1:
                # With Adam's default epsilon, an item that occurs once gets as large an update as one that occurs in
                # every step, which fits noise. An epsilon near one row's gradient scales updates with frequency.
                group["eps"] = 1 / options.batch_size / (3 if parameter.ndim == 1 else 1)
            groups.append(group)
        return groups

    def _prepare_head_modules(self) -> None:
        """Reject modules with buffers, and disable dropout so that a row's loss is deterministic."""
        for child in set(self.children()) - {self.backbone}:
            for module in child.modules():
                if next(module.buffers(), None) is not None:
                    raise InputError(
                        f"option 'recommender': module {type(module).__name__} has buffers, which are not saved"
                    )
                if isinstance(module, nn.Dropout):
                    module.p = 0.0

    def _load_head_parameters(self) -> None:
        source = self.backbone.source
        parameters = self.get_head_parameters()
        stored = load_file(source.directory / HEAD_WEIGHTS_FILE) if HEAD_WEIGHTS_FILE in source.files else parameters
        expected_shapes = {(name, parameter.shape) for name, parameter in parameters.items()}
        stored_shapes = {(name, tensor.shape) for name, tensor in stored.items()}
        if mismatched_names := sorted(name for name, _ in expected_shapes ^ stored_shapes):
            raise InputError(
                f"the tensors of model {source.name} do not match its recommender class: "
                f"{format_first_values(mismatched_names)}"
            )
        for name, parameter in parameters.items():
            parameter.data = stored[name].data.to(self.centre.device)

    def save_weights(self, trained_weights: dict[str, Tensor], directory: Path) -> None:
        super().save_weights(trained_weights, directory)
        tensors = {name: getattr(self, name) for name in ("centre", "damping", "text_vector", "offset")}
        tensors |= {name: trained_weights[name] for name in self._item_lr_multipliers}
        table = ItemTable(self.catalogue, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})
        table.save(self.backbone.source, directory)
        if head_parameters := self.get_head_parameters():
            head_weights = {name: trained_weights[name].contiguous() for name in head_parameters}
            save_file(head_weights, directory / HEAD_WEIGHTS_FILE)


def get_target_items(examples: list[Example]) -> np.ndarray:
    """Return the catalogue index of each example's target item."""
    return np.array([example.labels[0] for example in examples], np.int64)
