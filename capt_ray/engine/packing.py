"""Groups token sequences into batches, one per forward pass.

A pack is a prefix tree in depth-first order: each shared token is one node, and there is no padding.
Node i attends to node j if and only if `starts[j] <= i < ends[j]`.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

Tokens = np.ndarray


class Packing(Enum):
    TREE = "tree"
    """Causal models: sequences share the nodes of their common prefix."""
    SEGMENTS = "segments"
    """Bidirectional models: only equal sequences share nodes."""
    PADDED = "padded"
    """Any model: a matrix of tokens, padded on the right."""
    EQUAL_LENGTHS = "equal lengths"
    """Models whose position encoding depends on the longest sequence in the batch."""


@dataclass(frozen=True, eq=False)
class Batch:
    """The input of one forward pass. Equal sequences run once, so several rows may share a path."""

    rows: np.ndarray
    """Indices into the `sequences` argument of `make_batches`."""
    row_path_indices: np.ndarray
    """For each of `rows`, its index in `paths`."""
    paths: list[np.ndarray]
    """For each distinct sequence, the node indices of its tokens."""
    tokens: np.ndarray

    @property
    def sequences(self) -> list[Tokens]:
        """The tokens of each path."""
        return [self.tokens.ravel()[path].astype(np.int32) for path in self.paths]

    @property
    def sequence_path_indices(self) -> np.ndarray:
        """The index in `paths` of each input sequence, in input order. The batch must contain all sequences."""
        return self.row_path_indices[np.argsort(self.rows)]


@dataclass(frozen=True, eq=False)
class Pack(Batch):
    positions: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    is_causal: bool


@dataclass(frozen=True)
class _UniqueSequence:
    tokens: Tokens
    rows: list[int]


def make_batches(
    sequences: Sequence[Tokens], packing: Packing, pack_tokens: int, allow_growth: bool = True
) -> Iterator[Batch]:
    """Assign each sequence to exactly one batch. The batches do not depend on the order of `sequences`.

    A batch exceeds `pack_tokens` only to fit a single sequence or, if `allow_growth` is true, to reuse a long prefix.
    """
    rows_by_key: dict[bytes, list[int]] = {}
    for row, tokens in enumerate(sequences):
        rows_by_key.setdefault(tokens.tobytes(), []).append(row)
    # Any lexicographic order is a depth-first order of the prefix tree.
    unique_sequences = [_UniqueSequence(sequences[rows[0]], rows) for _, rows in sorted(rows_by_key.items())]
    if packing is not Packing.TREE:
        unique_sequences.sort(key=lambda sequence: len(sequence.tokens))
    if packing in (Packing.TREE, Packing.SEGMENTS):
        return _iter_packs(unique_sequences, packing is Packing.TREE, pack_tokens, allow_growth)
    return _iter_padded_batches(unique_sequences, packing is Packing.EQUAL_LENGTHS, pack_tokens)


def make_unshared_batches(sequences: Sequence[Tokens], packing: Packing, pack_tokens: int) -> Iterator[Batch]:
    """Yield batches in which no rows share a node, so that the gradient at each node belongs to one row."""
    members = [_UniqueSequence(tokens, [row]) for row, tokens in enumerate(sequences)]
    members.sort(key=lambda sequence: len(sequence.tokens))
    if packing not in (Packing.TREE, Packing.SEGMENTS):
        yield from _iter_padded_batches(members, packing is Packing.EQUAL_LENGTHS, pack_tokens)
        return
    for pack in _iter_packs(members, causal=False, pack_tokens=pack_tokens, allow_growth=False):
        yield replace(pack, starts=np.arange(len(pack.tokens)), is_causal=True) if packing is Packing.TREE else pack


def make_single_pack(sequences: Sequence[Tokens], causal: bool) -> Pack:
    """Return one pack of unlimited size. Under ZeRO-3, every worker must run the same number of passes."""
    (pack,) = make_batches(sequences, Packing.TREE if causal else Packing.SEGMENTS, sys.maxsize)
    assert isinstance(pack, Pack)
    return pack


def get_common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def _iter_packs(
    unique_sequences: list[_UniqueSequence], causal: bool, pack_tokens: int, allow_growth: bool
) -> Iterator[Pack]:
    members: list[_UniqueSequence] = []
    prefix_lengths: list[int] = []
    node_count = 0
    for sequence in unique_sequences:
        prefix_length = get_common_prefix_length(members[-1].tokens, sequence.tokens) if members and causal else 0
        # A new pack recomputes the prefix, so a long prefix raises the capacity: at most a quarter is then recomputed.
        capacity = max(pack_tokens, 4 * prefix_length) if allow_growth else pack_tokens
        is_full = node_count + len(sequence.tokens) - prefix_length > capacity
        # A nearly full pack is split early where the shared prefix is short, such as between two conversations.
        is_cheap_split = causal and 4 * prefix_length < min(node_count, pack_tokens) - 0.75 * pack_tokens
        if members and (is_full or is_cheap_split):
            yield _build_pack(members, prefix_lengths, node_count, causal)
            members = []
            prefix_lengths = []
            node_count = 0
            prefix_length = 0
        members.append(sequence)
        prefix_lengths.append(prefix_length)
        node_count += len(sequence.tokens) - prefix_length
    if members:
        yield _build_pack(members, prefix_lengths, node_count, causal)


def _build_pack(members: list[_UniqueSequence], prefix_lengths: list[int], node_count: int, causal: bool) -> Pack:
    tokens = np.empty(node_count, np.int64)
    positions = np.empty(node_count, np.int64)
    starts = np.arange(node_count)
    ends = np.full(node_count, node_count)
    paths = []
    path = np.empty(0, np.int64)
    next_node = 0
    for sequence, prefix_length in zip(members, prefix_lengths, strict=True):
        ends[path[prefix_length:]] = next_node
        nodes = np.arange(next_node, next_node + len(sequence.tokens) - prefix_length)
        tokens[nodes] = sequence.tokens[prefix_length:]
        positions[nodes] = np.arange(prefix_length, len(sequence.tokens))
        if not causal:
            starts[nodes] = next_node
        path = np.concatenate([path[:prefix_length], nodes])
        paths.append(path)
        next_node += len(nodes)
    return Pack(*_index_rows(members), paths, tokens, positions, starts, ends, causal)


def _iter_padded_batches(
    unique_sequences: list[_UniqueSequence], equal_lengths: bool, pack_tokens: int
) -> Iterator[Batch]:
    members: list[_UniqueSequence] = []
    for sequence in unique_sequences:
        max_length = len(sequence.tokens)
        is_full = (len(members) + 1) * max_length > pack_tokens
        if members and (is_full or (equal_lengths and max_length > len(members[0].tokens))):
            yield _build_padded_batch(members)
            members = []
        members.append(sequence)
    if members:
        yield _build_padded_batch(members)


def _build_padded_batch(members: list[_UniqueSequence]) -> Batch:
    max_length = len(members[-1].tokens)
    tokens = np.zeros((len(members), max_length), np.int64)
    for token_row, sequence in zip(tokens, members, strict=True):
        token_row[: len(sequence.tokens)] = sequence.tokens
    paths = [index * max_length + np.arange(len(sequence.tokens)) for index, sequence in enumerate(members)]
    return Batch(*_index_rows(members), paths, tokens)


def _index_rows(members: list[_UniqueSequence]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of `members` and the path index of each row."""
    rows = np.concatenate([sequence.rows for sequence in members])
    return rows, np.repeat(np.arange(len(members)), [len(sequence.rows) for sequence in members])
