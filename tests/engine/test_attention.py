import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from capt_ray.engine.attention import BlockAttention, iter_block_groups
from capt_ray.engine.packing import Packing, make_batches
from tests.engine.test_packing import build_reference_mask, make_sequences

PACKINGS_AND_WINDOWS = [(Packing.TREE, None), (Packing.TREE, 40), (Packing.SEGMENTS, None), (Packing.SEGMENTS, 40)]


@pytest.mark.parametrize(("packing", "window"), PACKINGS_AND_WINDOWS)
def test_block_groups_contain_each_unmasked_pair_once(packing, window):
    for seed in range(10):
        pack = next(make_batches(make_sequences(seed, 12, max_suffix_length=300), packing, pack_tokens=1500))
        pair_counts = np.zeros((len(pack.tokens),) * 2, int)
        for group in iter_block_groups(pack, window):
            for queries, keys, trailing_mask in zip(*group, strict=True):
                full_mask = np.pad(
                    trailing_mask, ((0, 0), (len(keys) - trailing_mask.shape[1], 0)), constant_values=True
                )
                unique_queries, first_indices = np.unique(queries, return_index=True)
                assert full_mask.any(1).all()
                np.add.at(pair_counts, np.ix_(unique_queries, keys), full_mask[first_indices])
        assert np.array_equal(pair_counts, build_reference_mask(pack, window))


@pytest.mark.parametrize("key_bias", [0, 100])
@pytest.mark.parametrize(("packing", "window"), PACKINGS_AND_WINDOWS)
def test_bfloat16_outputs_and_gradients_are_accurate_with_a_large_key_bias(packing, window, key_bias):
    """Qwen 2's keys have such a bias. Uncentered, it would round away their differences in bfloat16 scores."""
    pack = next(make_batches(make_sequences(0, 12, max_suffix_length=100), packing, pack_tokens=600))
    torch.manual_seed(0)
    query, key, value, output_gradient = (torch.randn(1, heads, len(pack.tokens), 16) for heads in (4, 2, 2, 4))
    bfloat16_inputs = [tensor.bfloat16().requires_grad_() for tensor in (query, key + key_bias, value)]
    float32_inputs = [tensor.detach().float().requires_grad_() for tensor in bfloat16_inputs]
    actual = BlockAttention(pack)(*bfloat16_inputs, None, window, None).transpose(1, 2)
    expected = scaled_dot_product_attention(
        *float32_inputs, torch.from_numpy(build_reference_mask(pack, window)), enable_gqa=True
    )
    for output in (actual, expected):
        (output * output_gradient).sum().backward()
    actual_tensors = [actual, *(tensor.grad for tensor in bfloat16_inputs)]
    expected_tensors = [expected, *(tensor.grad for tensor in float32_inputs)]
    for actual_tensor, expected_tensor in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual_tensor - expected_tensor).norm() / expected_tensor.norm() < 0.02
