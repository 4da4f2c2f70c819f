"""Attention over a pack as one block-sparse `flex_attention` kernel. The default on GPUs."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from capt_ray.engine.attention import BlockAttention, round_up
from capt_ray.engine.dynamo import compile_function
from capt_ray.engine.hardware import copy_to_device
from capt_ray.engine.packing import Pack

BLOCK_SIZE = 128
# Triton's matrix multiplications need at least this inner dimension.
MIN_HEAD_SIZE = 16
# torch's tiles for a larger head, such as Gemma 4's 512, can exceed a GPU's shared memory.
MAX_HEAD_SIZE = 256

_FORWARD_OPTIONS = ("fwd_BLOCK_M", "fwd_BLOCK_N", "fwd_num_stages", "fwd_num_warps")
_BACKWARD_OPTIONS = ("bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2", "bwd_num_stages", "bwd_num_warps")

# KiB of shared memory per block -> (bytes per element, head size rounded up to a power of two) -> option values.
_FORWARD_TILES = {
    64: {(2, 256): (32, 16, 1, 4), (4, 128): (64, 32, 1, 4), (4, 256): (32, 16, 1, 4)},  # T4
    99: {(2, 256): (64, 32, 2, 4), (4, 128): (64, 32, 2, 4), (4, 256): (32, 32, 1, 4)},  # A10G, L4, L40S
    163: {(2, 256): (128, 32, 2, 8), (4, 128): (128, 32, 3, 4), (4, 256): (64, 16, 3, 4)},  # A100
    227: {(4, 256): (32, 32, 3, 4)},  # H100, H200
}
# For float32, and on a T4, torch's backward tiles already have the minimum size of 16.
_BACKWARD_TILES = {99: {(2, 256): (32, 32, 32, 32, 2, 4)}}


def select_kernel_options(shared_memory_bytes: int, head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """Return the `kernel_options` of `flex_attention`, which are empty where torch's default tiles fit.

    `shared_memory_bytes` is the device's `shared_memory_per_block_optin`.
    With 64 KiB, no backward tiles fit for float32 and a `head_size` above 128.
    """
    capacity_kib = max((kib for kib in _FORWARD_TILES if kib * 1024 <= shared_memory_bytes), default=64)
    rounded_head_size = 1 << (head_size - 1).bit_length()
    if capacity_kib >= 163 and head_size == rounded_head_size:
        return {}  # torch has tuned tiles for these devices and head sizes.
    key = (dtype.itemsize, rounded_head_size)
    options: dict[str, int] = {}
    if forward := _FORWARD_TILES[capacity_kib].get(key):
        options.update(zip(_FORWARD_OPTIONS, forward, strict=True))
    if backward := _BACKWARD_TILES.get(capacity_kib, {}).get(key):
        options.update(zip(_BACKWARD_OPTIONS, backward, strict=True))
    return options


class FlexAttention:
    def __init__(self, pack: Pack):
        self._pack = pack
        self._masks: dict[tuple[int | None, torch.device, int], BlockMask] = {}
        self._block_attention = BlockAttention(pack)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softcap: float | None
    ) -> Tensor:
        if query.shape[3] > MAX_HEAD_SIZE:
            return self._block_attention(query, key, value, scale, window, softcap)
        node_count = query.shape[2]
        is_dynamic = query.is_cuda and not torch.is_grad_enabled()
        # Padding copies query, key and value, which costs a tenth of a scoring pass.
        padded_length = max(node_count, 2 * BLOCK_SIZE) if is_dynamic else get_static_length(node_count)
        if (cache_key := (window, query.device, padded_length)) not in self._masks:
            self._masks[cache_key] = build_block_mask(self._pack, *cache_key)
        head_size = query.shape[3]
        padding = (0, max(0, MIN_HEAD_SIZE - head_size), 0, padded_length - node_count)
        if any(padding):
            query, key, value = (pad(states, padding) for states in (query, key, value))
        score_mod = _get_softcap_score_mod(softcap) if softcap else None
        output = _compile_kernel(is_dynamic)(
            query,
            key,
            value,
            score_mod,
            self._masks[cache_key],
            scale or head_size**-0.5,
            enable_gqa=True,
            kernel_options=_get_kernel_options(query.device, query.shape[3], query.dtype),
        )
        return output[:, :, :node_count, :head_size].transpose(1, 2)


@cache
def _get_kernel_options(device: torch.device, head_size: int, dtype: torch.dtype) -> dict[str, int] | None:
    if device.type != "cuda":
        return None
    shared_memory_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
    return select_kernel_options(shared_memory_bytes, head_size, dtype) or None


def get_static_length(node_count: int) -> int:
    """Return `node_count` rounded up to one of a few lengths, because each length compiles a kernel.

    Only attention receives the padding, and it skips the padded blocks.
    """
    padded_length = 4 * BLOCK_SIZE
    while padded_length < node_count:
        padded_length *= 4
    return padded_length


def build_block_mask(pack: Pack, window: int | None, device: torch.device, length: int) -> BlockMask:
    """Build the mask on the host from per-block minima and maxima, without a dense node-by-node matrix."""
    padded_length = round_up(length, BLOCK_SIZE)
    padding_nodes = np.arange(len(pack.tokens), padded_length)
    starts = np.concatenate([pack.starts, padding_nodes])
    ends = np.concatenate([pack.ends, padding_nodes + 1])
    positions = np.concatenate([pack.positions, np.zeros_like(padding_nodes)])

    first_query = np.arange(0, padded_length, BLOCK_SIZE)[:, None]
    key_starts, key_ends, block_positions = (array.reshape(-1, BLOCK_SIZE) for array in (starts, ends, positions))
    is_nonempty = (key_starts.min(1) < first_query + BLOCK_SIZE) & (key_ends.max(1) > first_query)
    is_full = (key_starts.max(1) <= first_query) & (key_ends.min(1) >= first_query + BLOCK_SIZE)
    if window:
        is_nonempty &= block_positions.min(1)[:, None] - block_positions.max(1) < window
        distances = block_positions.max(1)[:, None] - block_positions.min(1)
        is_full &= (distances if pack.is_causal else np.maximum(distances, distances.T)) < window

    def to_tensor(array: np.ndarray) -> Tensor:
        return copy_to_device(array.astype(np.int32), device)

    def to_block_list(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the count and the indices of the true key blocks of each query block."""
        return to_tensor(blocks.sum(1))[None, None], to_tensor(np.argsort(~blocks, 1, kind="stable"))[None, None]

    start, end, position = map(to_tensor, (starts, ends, positions))
    # Capturing the integer `window` in the closure would add a symbolic variable to the dynamic-shape kernel.
    window_end = to_tensor(positions + window) if window else None

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_in_range = (start[key] <= query) & (query < end[key])
        if window_end is None:
            return is_in_range
        return is_in_range & (position[query] < window_end[key]) & (position[key] < window_end[query])

    blocks = *to_block_list(is_nonempty & ~is_full), *to_block_list(is_full)
    return BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=BLOCK_SIZE, mask_mod=is_visible, seq_lengths=(length, length))


@cache
def _get_softcap_score_mod(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *_: softcap * torch.tanh(score / softcap)


@cache
def _compile_kernel(is_dynamic: bool) -> Callable[..., Tensor]:
    # After a suppressed error, torch would fall back to a dense score matrix.
    with_strict_config = torch._dynamo.config.patch(suppress_errors=False, specialize_float=True)
    return with_strict_config(compile_function(flex_attention, dynamic=is_dynamic))
