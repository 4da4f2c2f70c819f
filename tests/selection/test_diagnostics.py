import numpy as np
import pytest

from capt_ray.selection.criteria import compute_sampling_keys
from capt_ray.selection.diagnostics import SampleStatistics, select_example_rows
from capt_ray.selection.label_noise import estimate_label_noise, estimate_noise_rate_from_rarity, flag_noisy_labels

ROW_COUNT = 3000
ITEM_COUNT = 500


def generate_labels(noise_rate, trending_rate, seed, logit_scale=3):
    """Return (losses, labels, is_noisy, is_trending).

    Labels are sampled from the proxy's distribution, except that a fraction `noise_rate` is uniform, and a fraction
    `trending_rate` comes from five trending items that the proxy does not predict.
    """
    rng = np.random.default_rng(seed)
    logits = logit_scale * rng.normal(size=(ROW_COUNT, ITEM_COUNT))
    clean_labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    uniform_values = rng.random(ROW_COUNT)
    is_noisy = uniform_values < noise_rate
    is_trending = uniform_values > 1 - trending_rate
    noisy_labels = rng.integers(ITEM_COUNT, size=ROW_COUNT)
    trending_labels = rng.integers(5, size=ROW_COUNT)
    labels = np.select([is_noisy, is_trending], [noisy_labels, trending_labels], clean_labels)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(ROW_COUNT), labels]
    return losses, labels, is_noisy, is_trending


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("noise_rate", "trending_rate"), [(0, 0), (0, 0.3), (0.2, 0), (0.2, 0.3), (0.5, 0)])
def test_noisy_labels_are_estimated_and_flagged_but_trending_items_are_not(noise_rate, trending_rate, seed):
    losses, labels, is_noisy, is_trending = generate_labels(noise_rate, trending_rate, seed)
    estimated_rate, noise_probabilities = estimate_label_noise(losses, losses, labels, ITEM_COUNT, 0)
    is_flagged = flag_noisy_labels(estimated_rate, noise_probabilities)
    assert estimated_rate == pytest.approx(noise_rate, abs=0.04)
    assert is_flagged.any() == bool(noise_rate)
    assert is_noisy[~is_flagged].mean() < 0.06
    assert not is_flagged[is_trending].any()
    reversed_estimate = estimate_label_noise(losses[::-1], losses[::-1], labels[::-1], ITEM_COUNT, 0)
    assert (flag_noisy_labels(*reversed_estimate)[::-1] == is_flagged).all()


@pytest.mark.parametrize("logit_scale", [0.1, 0.3, 1])
def test_weak_proxy_flags_no_rows(logit_scale):
    for seed in range(3):
        losses, labels, *_ = generate_labels(0, 0, seed, logit_scale)
        assert not flag_noisy_labels(*estimate_label_noise(losses, losses, labels, ITEM_COUNT, 1)).any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise_rate", [0, 0.25])
def test_unpredictable_long_tail_is_not_estimated_as_label_noise(noise_rate, seed):
    rng = np.random.default_rng(seed)
    catalogue_size = 20_000
    is_trusted = np.arange(6000) >= 5000
    head_probabilities = 1 / np.arange(1, 201) / (1 / np.arange(1, 201)).sum()
    is_uniform = rng.random(6000) < np.where(is_trusted, 0.2, 0.2 + 0.8 * noise_rate)
    labels = np.where(is_uniform, rng.integers(catalogue_size, size=6000), rng.choice(200, 6000, p=head_probabilities))
    losses = -np.log(np.r_[head_probabilities, np.full(catalogue_size - 200, 1e-7)][labels])
    prior_rate = estimate_noise_rate_from_rarity(labels, np.arange(6000) // 3, is_trusted, catalogue_size)
    estimated_rate, _ = estimate_label_noise(losses[:5000], losses[:5000], labels[:5000], catalogue_size, prior_rate)
    assert estimated_rate == pytest.approx(noise_rate, abs=0.06)


def test_confidently_wrong_proxy_gives_no_estimate():
    losses, labels, *_ = generate_labels(1, 0, 0)
    assert estimate_label_noise(losses, losses, labels, ITEM_COUNT, 0) is None


def test_one_large_trusted_group_does_not_raise_the_noise_estimate():
    is_trusted = np.arange(6000) >= 5000
    labels = np.where(np.arange(6000) < 5500, np.random.default_rng(0).zipf(1.2, 6000) % 9000, 1)
    group_codes = np.arange(6000).clip(max=5500)
    assert estimate_noise_rate_from_rarity(labels, group_codes, is_trusted, 9000) == 0


def test_sampling_is_uniform_at_equal_importance_and_avoids_low_loss_and_noisy_rows():
    high_loss, medium_loss, important, low_loss, noisy = range(5)
    categories = np.arange(5000) % 5
    loss_target = np.array([7, 2, 7, 0.01, 7])[categories]
    loss_proxy = np.array([7, 2, 4, 0.01, 4])[categories]
    random_values = np.random.default_rng(0).random(5000)
    keys = compute_sampling_keys(
        loss_target, loss_proxy, 0.01, random_values, categories == noisy, np.zeros(5000, bool)
    )
    selected_counts = np.bincount(categories[np.argsort(-keys)[:1000]], minlength=5)
    assert selected_counts[medium_loss] == pytest.approx(selected_counts[high_loss], rel=0.3)
    assert selected_counts[important] > 4 * selected_counts[high_loss] > 400
    assert selected_counts[low_loss] <= 2
    assert selected_counts[noisy] == 0


@pytest.mark.parametrize(
    ("low_loss_fraction", "noise_rate", "is_fully_scored", "expected_criterion"),
    [(0.1, 0.02, False, "contexts"), (0.1, None, True, "drawn"), (0.6, None, False, "drawn"), (0, 0.2, False, "drawn")],
)
def test_rows_are_scored_only_if_the_cost_is_amortized(
    low_loss_fraction, noise_rate, is_fully_scored, expected_criterion
):
    losses = np.where(np.arange(100) < 100 * low_loss_fraction, 0.1, 7)
    criterion, _ = SampleStatistics.from_losses(losses, losses, noise_rate).choose_criterion(is_fully_scored)
    assert criterion == expected_criterion


@pytest.mark.parametrize(("shifted_count", "expected_budget"), [(0, 0.1), (17, 0.17), (80, 0.3)])
def test_budget_is_the_clipped_fraction_of_shifted_rows(shifted_count, expected_budget):
    loss_target = np.where(np.arange(100) < shifted_count, 9.0, 7)
    assert SampleStatistics.from_losses(loss_target, np.full(100, 7.0), None).budget == expected_budget


def test_example_rows_are_the_extremes_without_duplicates():
    loss_target = np.array([9, 9, 4, 1, 8, 0.0])
    loss_proxy = np.array([1, 1, 2, 1, 8, 0.0])
    values = np.array([9, 9, 2, 1, 1, np.nan])
    examples = select_example_rows(loss_target, loss_proxy, values, values > 1, np.array([3, 3, 3, 0, 2, 0]))
    assert examples == {"familiar": [3], "outlier": [4], "first": [0, 2]}
    examples = select_example_rows(loss_target[:3], loss_proxy[:3], values[:3], np.ones(3, bool), np.full(3, 3))
    assert list(examples) == ["first"]
