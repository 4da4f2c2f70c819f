"""Item-prior calibration: matches a model's mean probability of each item to the item's frequency in the rows.

Counting labels needs no forward pass, so it uses every row, and a selected subset cannot skew the item distribution.
"""

import numpy as np

# One per calibration pass, as a fraction of the rows. The first pass weights all rows equally, which estimates rare
# items best. The second weights recent rows more, which estimates current popularity.
HALF_LIVES = (np.inf, 0.05)
# One per calibration pass: the pseudo-count that shrinks an item's offset toward zero.
PSEUDO_COUNTS = (3.0, 2.0)
MAX_OFFSET_PER_PASS = 2.0


def compute_decayed_counts(item_indices: np.ndarray, ages: np.ndarray, item_count: int) -> np.ndarray:
    """Return label counts of shape [len(HALF_LIVES), item_count], with weights that decay exponentially with `ages`.

    The counts of each half-life sum to the effective sample size of its weights.
    """
    order = np.argsort(ages, kind="stable")  # makes floating-point sums independent of the row order
    counts = []
    for half_life in HALF_LIVES:
        weights = 0.5 ** (ages[order] / half_life)
        counts.append(np.bincount(item_indices[order], weights * weights.sum() / (weights @ weights), item_count))
    return np.stack(counts)


def compute_logit_offsets(counts: np.ndarray, mean_probabilities: np.ndarray, noise_floor: float) -> np.ndarray:
    """Return the offset to add to each item's logit so that its probability approaches its frequency in `counts`.

    `mean_probabilities` are the model's item probabilities, averaged over a sample of contexts. `noise_floor`
    approximates one context's contribution to that mean; smaller means are sampling noise.
    """
    offsets = np.zeros(len(mean_probabilities))
    for observed, pseudo_count in zip(counts, PSEUDO_COUNTS, strict=True):
        adjusted = mean_probabilities * np.exp(offsets)
        expected = observed.sum() * adjusted / adjusted.sum()
        smoothing = pseudo_count + noise_floor * observed.sum()
        log_ratios = np.log((observed + smoothing) / (expected + smoothing))
        offsets += log_ratios.clip(-MAX_OFFSET_PER_PASS, MAX_OFFSET_PER_PASS)
    return offsets
