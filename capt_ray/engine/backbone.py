"""A language model that maps batches to hidden states or token losses, and a batch loop that recovers from OOM."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, embedding_bag
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from capt_ray.engine.architectures import (
    get_headless_model,
    get_layers,
    get_logit_softcap,
    get_position_offset,
    is_causal,
    select_packing,
)
from capt_ray.engine.attention import Attention, BlockAttention, round_up, separate_chunks
from capt_ray.engine.checkpoint import load_base_model
from capt_ray.engine.flex import FlexAttention
from capt_ray.engine.hardware import Hardware, copy_to_device
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import Batch, Pack, Packing, Tokens, make_batches
from capt_ray.engine.placement import ParameterCache, assign_devices
from capt_ray.engine.stored_adapter import load_adapter
from capt_ray.errors import CaptRayError

# A pack is padded to a multiple of this size, because each new matrix shape compiles a kernel on CPUs.
PACK_ALIGNMENT = 32
# The number of logits in memory at a time, per token of `pack_tokens`: 64 MiB in float32 at the CPU default.
LOGITS_PER_PACK_TOKEN = 8192
# On CPUs, the maximum number of logit rows per chunk, so that a chunk fits in the cache.
MAX_CPU_LOGIT_ROWS = 96
MIN_PACK_TOKENS = 32

logger = logging.getLogger(__name__)


class Backbone(nn.Module):
    def __init__(
        self,
        source: ModelSource,
        hardware: Hardware,
        weights_dtype: torch.dtype,
        needs_head: bool,
        parameter_cache: ParameterCache | None = None,
    ):
        """Load `source`. Backbones with the same `parameter_cache` share equal weights and must not be trained."""
        super().__init__()
        self.source = source
        self.hardware = hardware
        self.is_causal = is_causal(source.config)
        self.packing = select_packing(source.config, allow_packing=hardware.attention != "padded")
        base = load_base_model(source, self.packing, weights_dtype, needs_head)
        # Loading an adapter may modify the base weights, so they are deduplicated afterwards.
        self.model = (load_adapter(base, source) if source.base else base).eval()
        assign_devices(self.transformer, hardware.devices, {} if parameter_cache is None else parameter_cache)
        self.loss_function: Callable[..., Tensor] = compute_label_losses
        self._allow_pack_growth = True
        self.processed_token_count = 0
        self.extra_tokens_per_row = 0
        """Tokens that a task runs per row outside the batch. Their total is limited to `2 * hardware.pack_tokens`."""
        self.pack_tokens = hardware.pack_tokens
        if needs_head and self.packing is not Packing.TREE:
            # Without tree packing, the model computes the logits of every token of a batch at once.
            self.pack_tokens = min(self.pack_tokens, self.get_max_logit_rows(base.config.get_text_config().vocab_size))

    @property
    def transformer(self) -> PreTrainedModel:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    @property
    def is_packed(self) -> bool:
        return self.packing in (Packing.TREE, Packing.SEGMENTS)

    def iter_batches(self, sequences: Sequence[Tokens]) -> Iterator[Batch]:
        for batch in make_batches(sequences, self.packing, self.pack_tokens, self._allow_pack_growth):
            split_count = -(-len(batch.rows) * self.extra_tokens_per_row // (2 * self.hardware.pack_tokens))
            if split_count <= 1:
                yield batch
                continue
            for rows in np.array_split(batch.rows, min(split_count, len(batch.rows))):
                for sub_batch in make_batches([sequences[row] for row in rows], self.packing, self.pack_tokens):
                    yield replace(sub_batch, rows=rows[sub_batch.rows])

    def limit_pack_tokens(self, max_tokens: int) -> None:
        """Limit later batches to `max_tokens`, unless they have a single sequence. Logit chunks shrink accordingly."""
        self.pack_tokens = max_tokens
        self._allow_pack_growth = False
        self.hardware = replace(self.hardware, pack_tokens=min(self.hardware.pack_tokens, max_tokens))

    def get_max_logit_rows(self, class_count: int) -> int:
        """Return the maximum number of rows of `class_count` logits to hold in memory at a time."""
        return max(1, self.hardware.pack_tokens * LOGITS_PER_PACK_TOKEN // class_count)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.hardware.device)

    def disable_adapter(self) -> AbstractContextManager[Any]:
        return self.model.disable_adapter() if isinstance(self.model, PeftModel) else nullcontext()

    def mean_states(self, batch: Batch, token_slice: slice = slice(None)) -> Tensor:
        """Return the float32 mean of the final hidden states over `token_slice` of each path."""
        paths = [path[token_slice] for path in batch.paths]
        offsets = np.cumsum([0] + [len(path) for path in paths[:-1]])
        nodes = self.to_tensor(np.concatenate(paths))
        return embedding_bag(nodes, self.compute_hidden_states(batch).float(), self.to_tensor(offsets), mode="mean")

    def last_states(self, batch: Batch) -> Tensor:
        """Return the float32 final hidden state of the last token of each path."""
        return (
            self.compute_hidden_states(batch)
            .index_select(0, self.to_tensor(np.array([path[-1] for path in batch.paths])))
            .float()
        )

    def compute_token_losses(self, batch: Batch, nodes: np.ndarray, labels: np.ndarray) -> Tensor:
        """Return the float32 negative log-likelihood of `labels`, the tokens that follow `nodes`."""
        targets = self.to_tensor(labels).long()
        if not isinstance(batch, Pack):
            # Logit scaling and soft-capping are architecture-specific, so run the complete model.
            logits = self.transformer(**self._build_inputs(batch)).logits.flatten(0, 1)
            return compute_label_losses(logits[self.to_tensor(nodes)], targets, softcap=None)
        return self.compute_head_losses(self.compute_node_states(batch, nodes), targets)

    def compute_node_states(self, batch: Batch, nodes: np.ndarray) -> Tensor:
        """Return the final hidden states at `nodes`."""
        with self._restrict_last_mlp(nodes) if isinstance(batch, Pack) else nullcontext():
            return self.compute_hidden_states(batch).index_select(0, self.to_tensor(nodes))

    def compute_token_outputs(self, batch: Batch, nodes: np.ndarray) -> tuple[Tensor, Callable[[slice], Tensor]]:
        """Return the output head's inputs at `nodes`, and a function from a slice of `nodes` to its logits."""
        head = self.transformer.get_output_embeddings()
        indices = self.to_tensor(nodes)
        if isinstance(batch, Pack):
            states = self.compute_hidden_states(batch).index_select(0, indices)
            softcap = get_logit_softcap(self.source.config)
            return states, lambda row_slice: _apply_softcap(head(states[row_slice]), softcap)
        head_inputs: list[Tensor] = []
        with head.register_forward_pre_hook(lambda _, arguments: head_inputs.append(arguments[0])):
            logits = self.transformer(**self._build_inputs(batch)).logits.flatten(0, 1)
        return head_inputs[0].flatten(0, 1)[indices], lambda row_slice: logits[indices[row_slice]].float()

    @torch.no_grad()
    def compute_head_rows(self, token_ids: Sequence[int]) -> Tensor:
        """Return the rows `token_ids` of the output head's weight, including any LoRA update of the head."""
        head = self.transformer.get_output_embeddings()
        if not isinstance(head, BaseTunerLayer):
            return head.weight[list(token_ids)].float()
        identity = torch.eye(head.weight.shape[1], dtype=head.weight.dtype, device=head.weight.device)
        chunks = identity.split(self.get_max_logit_rows(len(head.weight)))
        outputs = torch.cat([head(chunk)[:, list(token_ids)] for chunk in chunks]).float()
        return (outputs - head(0 * identity[:1])[:, list(token_ids)]).T

    def compute_head_losses(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood of `targets` given `states`. Valid only for packed architectures."""
        head = self.transformer.get_output_embeddings()
        # The chunks run inside one call of the head: ZeRO-3 needs the same calls on every rank.
        with _replace_forward(head, partial(self._compute_chunked_losses, head.forward)):
            return head(states, targets)

    def _compute_chunked_losses(self, head: Any, states: Tensor, targets: Tensor) -> Tensor:
        config = self.transformer.config

        def compute_chunk_losses(states: Tensor, targets: Tensor) -> Tensor:
            return self.loss_function(head(states), targets, get_logit_softcap(config))

        chunk_size = self.get_max_logit_rows(config.get_text_config().vocab_size)
        if states.device.type == "cpu" and not torch.is_grad_enabled():
            chunk_size = min(chunk_size, MAX_CPU_LOGIT_ROWS)
        run_chunk: Callable[..., Tensor] = compute_chunk_losses
        if torch.is_grad_enabled():
            # Without recomputation, the logits of every chunk would be stored for the backward pass.
            run_chunk = partial(checkpoint, compute_chunk_losses, use_reentrant=False)
        chunks = zip(states.split(chunk_size), targets.split(chunk_size), strict=True)
        return torch.cat([run_chunk(*chunk) for chunk in chunks])

    def compute_hidden_states(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """Return the final hidden state of every node. A negative token id `~i` is embedded as `vectors[i]`."""
        inputs = self._build_inputs(batch)
        if vectors is not None:
            inputs["inputs_embeds"] = self.embed_inputs(inputs.pop("input_ids"), vectors)
        return get_headless_model(self.transformer)(**inputs).last_hidden_state.flatten(0, 1)[: batch.tokens.size]

    def embed_inputs(self, tokens: Tensor, vectors: Tensor | None = None) -> Tensor:
        token_embeddings = self.transformer.get_input_embeddings()(tokens.clamp(min=0))
        if vectors is None:
            return token_embeddings
        vector_embeddings = embedding((~tokens).clamp(min=0), vectors.to(token_embeddings.dtype))
        return torch.where(tokens[..., None] < 0, vector_embeddings, token_embeddings)

    def _build_inputs(self, batch: Batch) -> dict[str, Any]:
        self.processed_token_count += batch.tokens.size
        inputs: dict[str, Any] = {"use_cache": False} if self.is_causal else {}
        if isinstance(batch, Pack):
            padding = (0, round_up(len(batch.tokens), PACK_ALIGNMENT) - len(batch.tokens))
            positions = np.pad(batch.positions, padding) + get_position_offset(self.source.config)
            inputs["input_ids"] = self.to_tensor(np.pad(batch.tokens, padding, "edge"))[None]
            inputs["position_ids"] = self.to_tensor(positions)[None]
            text_config = self.source.config.get_text_config()
            chunk_size = None
            if text_config.model_type == "llama4_text":
                inputs["llama4_positions"], chunk_size = inputs["position_ids"], text_config.attention_chunk_size
            is_inference = torch.is_inference_mode_enabled()
            inputs["pack_attention"] = _get_attention(batch, self.hardware.attention, chunk_size, is_inference)
        else:
            lengths = np.array([len(path) for path in batch.paths])
            inputs["input_ids"] = self.to_tensor(batch.tokens)
            inputs["attention_mask"] = self.to_tensor(np.arange(batch.tokens.shape[1]) < lengths[:, None]).long()
        return inputs

    def _restrict_last_mlp(self, nodes: np.ndarray) -> AbstractContextManager[None]:
        """Return a context in which the last layer's MLP runs only at `nodes`. Its other outputs are never read."""
        mlp = getattr(get_layers(self.transformer)[-1], "mlp", None)
        # With gradients, checkpointing would recompute the layer outside this context.
        if mlp is None or torch.is_grad_enabled():
            return nullcontext()
        original_forward = mlp.forward
        unique_nodes = self.to_tensor(np.unique(nodes))

        def forward_at_nodes(states: Tensor) -> Tensor:
            indices = unique_nodes.to(states.device)
            outputs = original_forward(states.index_select(1, indices))
            return outputs.new_zeros(states.shape).index_copy_(1, indices, outputs)

        return _replace_forward(mlp, forward_at_nodes)


def compute_label_losses(logits: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
    return cross_entropy(_apply_softcap(logits, softcap), labels, reduction="none")


def _apply_softcap(logits: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(logits.float() / softcap) if softcap else logits.float()


@lru_cache(maxsize=1)
def _get_attention(pack: Pack, implementation: str, chunk_size: int | None, is_inference: bool) -> Attention:
    """Return the attention for `pack`, cached so that consecutive models reuse its masks.

    `is_inference` is part of the cache key, because inference-mode tensors cannot be used in a backward pass.
    """
    if chunk_size:
        pack = separate_chunks(pack, chunk_size)
    return FlexAttention(pack) if implementation == "flex" else BlockAttention(pack)


@contextmanager
def _replace_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def run_batches[T](
    backbones: Sequence[Backbone], sequences: Sequence[Tokens], run_batch: Callable[[Batch, np.ndarray], T]
) -> Iterator[tuple[np.ndarray, T]]:
    """Yield `(rows, run_batch(batch, rows))` for each batch, where `rows` are indices into `sequences`.

    On an out-of-memory error, the pending rows are retried with half the pack size.
    All `backbones` must have the same packing.
    """
    is_pending = np.ones(len(sequences), bool)
    while len(pending_rows := np.flatnonzero(is_pending)):
        limiting_backbone = min(backbones, key=lambda backbone: backbone.pack_tokens)
        for batch in limiting_backbone.iter_batches([sequences[row] for row in pending_rows.tolist()]):
            rows = pending_rows[batch.rows]
            try:
                result = run_batch(batch, rows)
            except torch.OutOfMemoryError:
                _halve_pack_tokens(backbones, limiting_backbone.pack_tokens, batch)
                break
            is_pending[rows] = False
            yield rows, result


def _halve_pack_tokens(backbones: Sequence[Backbone], pack_tokens: int, failed_batch: Batch) -> None:
    # A smaller `pack_tokens` saves memory even for a single row, because it also limits the logit chunks.
    if len(failed_batch.paths) == 1 and pack_tokens <= MIN_PACK_TOKENS:
        raise CaptRayError(
            f"one row of {failed_batch.tokens.size:,} tokens does not fit in GPU memory together with the models; "
            "decrease option 'max_length' or increase option 'gpus_per_actor'"
        ) from None
    logger.warning("out of GPU memory; continuing with pack_tokens=%d", pack_tokens // 2)
    for backbone in backbones:
        backbone.limit_pack_tokens(pack_tokens // 2)
