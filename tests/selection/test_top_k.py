import numpy as np
import pytest

from capt_ray import InputError
from capt_ray.config.options import SelectionOptions
from capt_ray.selection.criteria import compute_importance, compute_top_k_mask, resolve_budget


def test_top_k_mask_matches_a_full_sort_with_ties_broken_by_key():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        values = rng.choice([0.0, 0.5, 1.0, 2.0, np.nan, np.inf, rng.random()], size=30)
        keys = np.array([bytes([key, 0]) for key in rng.permutation(30)], dtype=object)
        ranking = sorted((-value, key) for value, key in zip(values, keys, strict=True) if np.isfinite(value))
        k = rng.integers(1, len(ranking) + 1)
        assert set(keys[compute_top_k_mask(values, k, keys.__getitem__)]) == {key for _, key in ranking[:k]}


def test_importance_is_the_loss_ratio_from_the_paper():
    loss_target = np.float32([2, 0, 1, 1, np.nan, -1])
    loss_proxy = np.float32([0.99, 0, 0, np.inf, 1, 1])
    expected = [2, 0, 100, np.nan, np.nan, np.nan]
    np.testing.assert_allclose(compute_importance(loss_target, loss_proxy, 0.01), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("budget", "expected_count"),
    [
        (0.3, 30),
        ("0.3", 30),
        ("30%", 30),
        ("1%", 1),
        (1.0, 100),
        ("100%", 100),
        (0.285, 29),
        (1e-9, 1),
        (2, 2),
        ("100", 100),
    ],
)
def test_budget_resolves_to_a_row_count(budget, expected_count):
    assert resolve_budget(SelectionOptions.parse({"budget": budget}).budget, 100) == expected_count


@pytest.mark.parametrize("budget", [1, "1", 0, 0.0, -0.3, 1.5, 30.0, "101%", "a third", float("nan"), True, 101])
def test_invalid_budget_raises_input_error(budget):
    with pytest.raises(InputError, match=r"'budget'|\bbudget="):
        resolve_budget(SelectionOptions.parse({"budget": budget}).budget, 100)
