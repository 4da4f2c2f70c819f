import numpy as np
import pytest
import torch

from capt_ray.engine.attention import round_up
from capt_ray.engine.flex import BLOCK_SIZE, build_block_mask, get_static_length
from capt_ray.engine.packing import Packing, make_batches
from capt_ray.training.segments import compute_prefix_groups, shuffle_into_steps

SEEDS = range(20)


def make_sequences(seed, sequence_count=40, max_suffix_length=30):
    """Return random sequences, each of which extends a prefix of an earlier one."""
    random_generator = np.random.default_rng(seed)
    sequences = []
    for _ in range(sequence_count):
        parent = sequences[random_generator.integers(len(sequences))] if sequences else np.empty(0, np.int32)
        prefix = parent[: random_generator.integers(len(parent) + 20)]
        suffix_length = random_generator.integers(0 if len(prefix) else 1, max_suffix_length)
        sequences.append(np.concatenate([prefix, random_generator.integers(3, size=suffix_length, dtype=np.int32)]))
    return sequences


def build_reference_mask(pack, window=None):
    """Return the dense [query node, key node] attention mask, computed only from `pack.paths`."""
    mask = np.zeros((len(pack.tokens),) * 2, bool)
    for path in pack.paths:
        distance = np.arange(len(path))[:, None] - np.arange(len(path))
        mask[np.ix_(path, path)] |= ((distance >= 0) | (not pack.is_causal)) & (abs(distance) < (window or len(path)))
    return mask


@pytest.mark.parametrize("packing", Packing)
def test_each_sequence_is_in_exactly_one_batch_with_its_tokens(packing):
    for seed in SEEDS:
        sequences = make_sequences(seed)
        batched_rows = []
        for batch in make_batches(sequences, packing, pack_tokens=100):
            for row, path in zip(batch.rows, batch.row_path_indices, strict=True):
                assert batch.tokens.ravel()[batch.paths[path]].tolist() == sequences[row].tolist()
                batched_rows.append(row)
        assert sorted(batched_rows) == list(range(len(sequences)))


def test_a_tree_has_one_node_per_distinct_prefix():
    for seed in SEEDS:
        sequences = make_sequences(seed)
        (pack,) = make_batches(sequences, Packing.TREE, pack_tokens=10**6)
        assert len(pack.tokens) == len(
            {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
        )


@pytest.mark.parametrize("packing", [Packing.TREE, Packing.SEGMENTS])
def test_starts_and_ends_encode_the_attention_mask(packing):
    for seed in SEEDS:
        for pack in make_batches(make_sequences(seed), packing, pack_tokens=200):
            query = np.arange(len(pack.tokens))[:, None]
            assert np.array_equal((pack.starts <= query) & (query < pack.ends), build_reference_mask(pack))
            assert all(pack.positions[path].tolist() == list(range(len(path))) for path in pack.paths)


@pytest.mark.parametrize("packing", Packing)
def test_batches_do_not_depend_on_row_order(packing):
    sequences = make_sequences(0)
    first, second = (
        [batch.tokens.tolist() for batch in make_batches(ordering, packing, 100)]
        for ordering in (sequences, sequences[::-1])
    )
    assert first == second


def test_a_prefix_longer_than_a_pack_is_not_run_once_per_row():
    prefix = np.zeros(1000, np.int32)
    sequences = [np.concatenate([prefix, np.full(10, row + 1, np.int32)]) for row in range(2000)]
    sizes = [len(pack.tokens) for pack in make_batches(sequences, Packing.TREE, pack_tokens=256)]
    assert max(sizes) <= 4000
    assert sum(sizes) <= 1.4 * (1000 + 2000 * 10)


@pytest.mark.parametrize(
    ("packing", "window"),
    [(Packing.TREE, None), (Packing.TREE, 300), (Packing.SEGMENTS, None), (Packing.SEGMENTS, 300)],
)
def test_flex_block_mask_equals_the_reference_mask(packing, window):
    full_block_count = 0
    for seed in range(5):
        pack = next(make_batches(make_sequences(seed, 12, max_suffix_length=500), packing, pack_tokens=2000))
        node_count = len(pack.tokens)
        length = get_static_length(node_count) if seed % 2 else node_count
        mask = build_block_mask(pack, window, torch.device("cpu"), length)
        indices = torch.arange(round_up(length, BLOCK_SIZE))
        assert mask.shape[-2:] == (length, length)
        elementwise_mask = mask.mask_mod(0, 0, indices[:, None], indices).numpy()
        # The kernel skips unlisted blocks, applies `mask_mod` in partial blocks, and masks nothing in full blocks.
        effective_mask = np.zeros_like(elementwise_mask)
        for row in range(len(indices) // BLOCK_SIZE):
            for column in mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]]:
                block = np.s_[
                    row * BLOCK_SIZE : (row + 1) * BLOCK_SIZE, column * BLOCK_SIZE : (column + 1) * BLOCK_SIZE
                ]
                effective_mask[block] = elementwise_mask[block]
            for column in mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]:
                effective_mask[
                    row * BLOCK_SIZE : (row + 1) * BLOCK_SIZE, column * BLOCK_SIZE : (column + 1) * BLOCK_SIZE
                ] = True
                full_block_count += 1
        assert np.array_equal(effective_mask[:node_count, :node_count], build_reference_mask(pack, window))
        assert not effective_mask[:node_count, node_count:].any()
        assert effective_mask.any(1).all(), "a fully masked padding node would produce NaN"
    assert full_block_count


@pytest.mark.parametrize("causal", [True, False])
def test_epoch_has_each_row_once_in_balanced_steps_with_bounded_groups(causal):
    for seed in SEEDS:
        sequences = sorted(make_sequences(seed, sequence_count=101), key=np.ndarray.tobytes)
        groups = compute_prefix_groups(sequences, causal, max_group_size=4)
        steps = shuffle_into_steps(groups, 32, np.random.default_rng(seed))
        assert sorted(np.concatenate(steps)) == list(range(101))
        assert [len(step) for step in steps] == [26, 25, 25, 25]
        assert np.bincount(groups).max() <= 4
        assert not causal or groups[-1] < 100, "related rows were not grouped"
