"""The attention interface that transformers calls for a pack, and its implementation in small dense blocks.

`BlockAttention` is the default on CPUs. It supports forward and backward passes on any device.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from capt_ray.engine.hardware import copy_to_device
from capt_ray.engine.packing import Pack

TREE_QUERIES_PER_BLOCK = 64
SEGMENT_QUERIES_PER_BLOCK = 256
# Block sizes are rounded up to these multiples: each new shape compiles a kernel, and equal shapes run in one call.
TREE_ALIGNMENT = 32
SEGMENT_ALIGNMENT = 16
# The maximum number of query-key pairs in a block group, so that its scores fit in the CPU cache.
MAX_GROUP_PAIRS = 2**16
# From this sequence length on, training uses SDPA, which does not store the scores for the backward pass.
MAX_STORED_SCORES_LENGTH = 512


class Attention(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softcap: float | None
    ) -> Tensor:
        """Map inputs of shape [1, heads, nodes, head size] to an output of shape [1, nodes, heads, head size]."""


def compute_packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack_attention: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    llama4_positions: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' `AttentionInterface`.

    `pack_attention` is a keyword argument so that gradient checkpointing passes it again on recomputation.
    """
    if llama4_positions is not None:
        query, sliding_window = _apply_llama4_rules(module, query, llama4_positions)
    # Under autocast the rotary embedding leaves queries and keys in float32.
    return pack_attention(query.to(value.dtype), key.to(value.dtype), value, scaling, sliding_window, softcap), None


def _apply_llama4_rules(module: Any, query: Tensor, positions: Tensor) -> tuple[Tensor, int | None]:
    """Return the query and the window of a Llama 4 layer. The pack must have gone through `separate_chunks`."""
    if module.attn_temperature_tuning and not module.use_rope:
        # transformers has scaled each query by its index in the pack, instead of by its position.
        indices = torch.stack([positions[0], torch.arange(query.shape[2], device=positions.device)])
        expected_scales, applied_scales = ((indices + 1) // module.floor_scale).log1p() * module.attn_scale + 1
        query = query * (expected_scales / applied_scales)[:, None]
    is_chunked = module.config.layer_types[module.layer_idx] == "chunked_attention"
    return query, module.config.attention_chunk_size if is_chunked else None


def separate_chunks(pack: Pack, chunk_size: int) -> Pack:
    """Insert a gap between the positions of consecutive chunks, so that a window of `chunk_size` spans only one."""
    return replace(pack, positions=pack.positions + pack.positions // chunk_size * chunk_size)


class BlockGroup(NamedTuple):
    """Attention blocks of equal shape, which run in one batched call."""

    queries: np.ndarray
    """Node indices of shape [blocks, queries]. A short block is padded by repeating its last node."""
    keys: np.ndarray
    """Node indices of shape [blocks, keys]."""
    mask: np.ndarray
    """Shape [blocks, queries, trailing keys]; true where a query attends to a key. Earlier keys are never masked."""


class _ExecutionPlan(NamedTuple):
    """Indices into states that are flattened to one row per node and key head."""

    groups: list[tuple[Tensor, Tensor, Tensor]]
    """For each block group: the query rows, the key rows, and the additive mask of the trailing keys."""
    output_indices: Tensor
    """The index of each row in the concatenated outputs of the groups."""


class BlockAttention:
    def __init__(self, pack: Pack):
        self._pack = pack
        self._plans: dict[tuple[object, ...], _ExecutionPlan] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softcap: float | None
    ) -> Tensor:
        _, head_count, node_count, head_size = key.shape
        input_dtype = value.dtype
        use_matmul = self._should_use_matmul(value) and not softcap
        if use_matmul:
            # Softmax is invariant to an offset common to all keys. A large offset would dominate bfloat16 scores.
            key = key - key.mean(2, keepdim=True)
        # On CPUs, SDPA is no faster in half precision.
        dtype = input_dtype if use_matmul or value.device.type != "cpu" else torch.float32
        # The query heads of one key head are contiguous, and become additional queries of their block.
        query, key, value = (
            states[0].transpose(0, 1).reshape(node_count * head_count, -1).to(dtype) for states in (query, key, value)
        )
        if (cache_key := (window, head_count, dtype, value.device)) not in self._plans:
            self._plans[cache_key] = self._build_plan(node_count, *cache_key)
        plan = self._plans[cache_key]
        attend: Callable[..., Tensor] = (
            partial(_attend_with_matmul, softcap=softcap) if use_matmul or softcap else _attend_with_sdpa
        )
        outputs = []
        for query_rows, key_rows, mask in plan.groups:
            queries, keys, values = (
                states.index_select(0, rows).view(len(mask), head_count, -1, head_size)
                for states, rows in ((query, query_rows), (key, key_rows), (value, key_rows))
            )
            with torch.autocast("cpu", enabled=False):  # autocast would undo the cast to float32
                outputs.append(
                    attend(queries, keys, values, mask, scale or head_size**-0.5).reshape(-1, query.shape[1])
                )
        output = torch.cat(outputs).index_select(0, plan.output_indices)
        return output.view(1, node_count, -1, head_size).to(input_dtype)

    def _should_use_matmul(self, value: Tensor) -> bool:
        """Return whether to use explicit matrix multiplications instead of SDPA.

        In bfloat16 on CPUs they are twice as fast, but they store all scores for the backward pass.
        """
        is_short = self._pack.positions.max() < MAX_STORED_SCORES_LENGTH
        return (
            value.device.type == "cpu" and value.dtype == torch.bfloat16 and (is_short or not torch.is_grad_enabled())
        )

    def _build_plan(
        self, node_count: int, window: int | None, head_count: int, dtype: torch.dtype, device: torch.device
    ) -> _ExecutionPlan:
        def get_row_indices(nodes: np.ndarray) -> np.ndarray:
            return (nodes[:, None] * head_count + np.arange(head_count)[:, None]).ravel()

        to_tensor = partial(copy_to_device, device=device)
        groups = []
        offset = 0
        output_indices = np.zeros(node_count * head_count, np.int64)  # padding nodes are unread and copy output 0
        for group in iter_block_groups(self._pack, window):
            query_rows = get_row_indices(group.queries)
            output_indices[query_rows] = np.arange(offset, offset + len(query_rows))
            offset += len(query_rows)
            mask = to_tensor(np.where(group.mask, np.float32(0), np.float32("-inf"))[:, None, :, None]).to(dtype)
            groups.append((to_tensor(query_rows), to_tensor(get_row_indices(group.keys)), mask))
        return _ExecutionPlan(groups, to_tensor(output_indices))


def _attend_with_matmul(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    scores = torch.baddbmm(queries.new_empty(()), queries.flatten(0, 1), keys.flatten(0, 1).mT, beta=0, alpha=scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    block_count, _, query_count, _, masked_key_count = mask.shape
    key_count = keys.shape[2]
    # Adding a constant does not change the gradient, so the mask is applied outside autograd.
    block_scores = scores.detach().view(block_count, keys.shape[1], query_count, -1, key_count)
    block_scores[..., key_count - masked_key_count :].add_(mask)
    return torch.softmax(scores, -1, out=None if scores.requires_grad else scores) @ values.flatten(0, 1)


def _attend_with_sdpa(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    _, _, query_count, _, masked_key_count = mask.shape
    full_mask = pad(mask, (keys.shape[2] - masked_key_count, 0))
    full_mask = full_mask.expand(-1, -1, -1, queries.shape[2] // query_count, -1).flatten(2, 3)
    return scaled_dot_product_attention(queries, keys, values, full_mask, scale=scale)


def iter_block_groups(pack: Pack, window: int | None) -> Iterator[BlockGroup]:
    """Yield groups in which each node is a query of exactly one block, which has all the keys that it attends to."""
    alignment = TREE_ALIGNMENT if pack.is_causal else SEGMENT_ALIGNMENT
    blocks_by_shape: dict[tuple[int, int], list[tuple[np.ndarray, np.ndarray]]] = {}
    for queries, keys in _iter_tree_blocks(pack) if pack.is_causal else _iter_segment_blocks(pack):
        if window:
            key_positions, query_positions = pack.positions[keys], pack.positions[queries]
            keys = keys[
                (query_positions.min() - window < key_positions) & (key_positions < query_positions.max() + window)
            ]
        shape = (round_up(len(queries), alignment), round_up(len(keys), alignment))
        blocks_by_shape.setdefault(shape, []).append((queries, keys))
    for (query_count, key_count), blocks in blocks_by_shape.items():
        max_block_count = max(1, MAX_GROUP_PAIRS // (query_count * key_count))
        for start in range(0, len(blocks), max_block_count):
            yield _build_block_group(pack, blocks[start : start + max_block_count], query_count, key_count, window)


def _iter_tree_blocks(pack: Pack) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (queries, keys): consecutive nodes, and those nodes preceded by the ancestors of the first."""
    keys = np.empty(0, np.int64)
    for start in range(0, len(pack.ends), TREE_QUERIES_PER_BLOCK):
        queries = np.arange(start, min(start + TREE_QUERIES_PER_BLOCK, len(pack.ends)))
        keys = np.concatenate([keys[pack.ends[keys] > start], queries])
        yield queries, keys


def _iter_segment_blocks(pack: Pack) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for path in pack.paths:
        for start in range(0, len(path), SEGMENT_QUERIES_PER_BLOCK):
            yield path[start : start + SEGMENT_QUERIES_PER_BLOCK], path


def _build_block_group(
    pack: Pack, blocks: list[tuple[np.ndarray, np.ndarray]], query_count: int, key_count: int, window: int | None
) -> BlockGroup:
    queries = np.stack([block_queries.take(np.arange(query_count), mode="clip") for block_queries, _ in blocks])
    keys = np.stack([block_keys.take(np.arange(key_count), mode="clip") for _, block_keys in blocks])
    is_valid_key = np.arange(key_count) < np.array([[len(block_keys)] for _, block_keys in blocks])
    is_visible_to_all = is_valid_key & (pack.starts[keys] <= queries[:, :1]) & (queries[:, -1:] < pack.ends[keys])
    leading_visible_count = 0 if window else int(is_visible_to_all.all(0).cumprod().sum())
    unmasked_count = leading_visible_count // TREE_ALIGNMENT * TREE_ALIGNMENT
    query_nodes = queries[:, :, None]
    trailing_keys = keys[:, None, unmasked_count:]
    mask = (
        is_valid_key[:, None, unmasked_count:]
        & (pack.starts[trailing_keys] <= query_nodes)
        & (query_nodes < pack.ends[trailing_keys])
    )
    if window:
        mask &= abs(pack.positions[query_nodes] - pack.positions[trailing_keys]) < window
    return BlockGroup(queries, keys, mask)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
