"""Estimation of uniform label noise.

Labels are modelled as a mixture of three distributions: the model's predictions, the items that are frequent in the
new rows, and the uniform distribution over the catalogue. Correct labels of rare items also look uniform, so the
weight of the uniform component is only an upper bound on the noise rate.
"""

import math

import numpy as np

EM_ITERATION_COUNT = 100
# Estimates are fitted on a sample of at most this many rows.
MAX_SAMPLE_SIZE = 100_000
# Below this noise rate, no row is flagged.
MIN_NOISE_RATE = 0.08
# Above this noise rate, it is more likely that the proxy has learned nothing.
MAX_NOISE_RATE = 0.7
# The uniform component must raise the log-likelihood of the labels by this many nats.
MIN_LOG_LIKELIHOOD_RATIO = 4
# The mean item rarity of the new rows must exceed that of the trusted rows by this many standard errors.
MIN_RARITY_Z_SCORE = 2.5
# The maximum expected noise rate among the rows that are not flagged.
MAX_RESIDUAL_NOISE_RATE = 0.04


def estimate_label_noise(
    loss_target: np.ndarray,
    loss_proxy: np.ndarray,
    item_codes: np.ndarray,
    catalogue_size: int,
    prior_noise_rate: float,
) -> tuple[float, np.ndarray] | None:
    """Return the noise rate and each row's probability of a noisy label, or None if the proxy is uninformative.

    `item_codes` are integers from 0. Up to the upper bound, the rate is the larger of `prior_noise_rate` and
    the noise that neither a long tail of items nor the errors of a single model can explain.
    """
    upper_bound, noise_probabilities = _estimate_uniform_component(loss_proxy, item_codes, catalogue_size)
    if upper_bound > MAX_NOISE_RATE:
        return None
    target_upper_bound, _ = _estimate_uniform_component(loss_target, item_codes, catalogue_size)
    singleton_fraction = (np.bincount(item_codes) == 1).sum() / len(item_codes)
    unexplained_rate = min(upper_bound, target_upper_bound) - singleton_fraction
    return float(min(upper_bound, max(prior_noise_rate, unexplained_rate))), noise_probabilities


def estimate_noise_rate_from_rarity(
    item_codes: np.ndarray, group_codes: np.ndarray, is_trusted: np.ndarray, catalogue_size: int
) -> float:
    """Return the rate of uniform noise that explains how much rarer the new rows' items are than the trusted rows'.

    The rate is 0 unless the difference is significant. An item counts once per group (conversation or user).
    `item_codes` and `group_codes` are integers from 0.
    """
    _, first_indices = np.unique(group_codes.astype(np.int64) * catalogue_size + item_codes, return_index=True)
    item_codes = item_codes[first_indices]
    group_codes = group_codes[first_indices]
    is_trusted = is_trusted[first_indices]
    item_counts = np.bincount(item_codes, minlength=catalogue_size)

    def compute_rarity(mask: np.ndarray) -> tuple[float, float]:
        """Return the mean item rarity of the rows in `mask`, and the variance of that mean, clustered by group."""
        rarities = item_counts[item_codes[mask]] ** -2.0
        group_residuals = np.bincount(group_codes[mask], rarities - rarities.mean())
        return rarities.mean(), np.square(group_residuals).sum() / len(rarities) ** 2

    if is_trusted.all() or not is_trusted.any():
        return 0.0
    new_rarity, new_variance = compute_rarity(~is_trusted)
    trusted_rarity, trusted_variance = compute_rarity(is_trusted)
    uniform_rarity = ((item_counts + 1) ** -2.0).mean()
    excess_rarity = new_rarity - trusted_rarity
    standard_error = np.sqrt(new_variance + trusted_variance)
    if excess_rarity <= MIN_RARITY_Z_SCORE * standard_error or uniform_rarity <= trusted_rarity:
        return 0.0
    return float(min(1, excess_rarity / (uniform_rarity - trusted_rarity)))


def flag_noisy_labels(noise_rate: float, noise_probabilities: np.ndarray) -> np.ndarray:
    """Return a mask of the fewest rows to exclude for an expected noise rate of at most `MAX_RESIDUAL_NOISE_RATE`.

    No row is flagged if `noise_rate` is below `MIN_NOISE_RATE`.
    """
    if noise_rate < MIN_NOISE_RATE:
        return np.zeros(len(noise_probabilities), bool)
    ascending = np.sort(noise_probabilities)
    is_within_limit = ascending.cumsum() <= MAX_RESIDUAL_NOISE_RATE * np.arange(1, len(ascending) + 1)
    threshold = ascending[max(0, int(is_within_limit.sum()) - 1)]
    return noise_probabilities > threshold


def _estimate_uniform_component(
    losses: np.ndarray, item_codes: np.ndarray, catalogue_size: int
) -> tuple[float, np.ndarray]:
    """Return the mixture weight of the uniform component, and its posterior probability for each row."""
    row_count = len(item_codes)
    uniform_likelihoods = np.full(row_count, 1 / catalogue_size)
    model_likelihoods = np.exp(-np.nan_to_num(losses, nan=np.inf).clip(min=0))
    # Each item's leave-one-out count, less the count that uniform labels could produce (mean + 2 standard deviations).
    mean_count = row_count / catalogue_size
    excess_counts = (np.bincount(item_codes) - 1 - mean_count - 2 * np.sqrt(mean_count)).clip(min=0)
    frequency_likelihoods = excess_counts[item_codes] / max(1, excess_counts.sum())

    likelihoods = np.stack([uniform_likelihoods, model_likelihoods, frequency_likelihoods])
    weights = _fit_mixture_weights(likelihoods)
    mixture_likelihoods = weights @ likelihoods
    # A weak model is itself nearly uniform, so test against the mixture without the uniform component.
    null_likelihoods = (_fit_mixture_weights(likelihoods[1:]) @ likelihoods[1:]).clip(min=1e-300)
    if np.log(mixture_likelihoods / null_likelihoods).sum() < MIN_LOG_LIKELIHOOD_RATIO:
        return 0.0, np.zeros(row_count)
    # With the frequency component, a long tail looks uniform. Without it, so do popular items that the model misses.
    uniform_weight = min(weights[0], _fit_mixture_weights(likelihoods[:2])[0])
    return float(uniform_weight), weights[0] * uniform_likelihoods / mixture_likelihoods


def _fit_mixture_weights(likelihoods: np.ndarray) -> np.ndarray:
    """Fit the weights by expectation maximization. `likelihoods` has the shape (component_count, row_count).

    The rows are sorted before subsampling, so the result does not depend on their order.
    """
    component_count, row_count = likelihoods.shape
    stride = math.ceil(row_count / MAX_SAMPLE_SIZE)
    sample = likelihoods[:, np.lexsort(likelihoods)[::stride]]
    weights = np.full(component_count, 1 / component_count)
    for _ in range(EM_ITERATION_COUNT):
        weights *= (sample / (weights @ sample).clip(min=1e-300)).mean(1)
    return weights
