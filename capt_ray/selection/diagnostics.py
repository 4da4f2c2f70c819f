"""Diagnostics from the stale model's loss (L_t) and the proxy's loss (L_p).

They are the statistics of a scored sample, which determine the default criterion and budget; the row classes;
and the example rows that a report shows.
"""

from typing import NamedTuple, Self

import numpy as np

from capt_ray.selection.label_noise import MIN_NOISE_RATE

# A row is low-loss if L_t is below this value, in nats.
LOW_LOSS_THRESHOLD = 0.5
# Any other row is shifted if L_t / L_p is at least this ratio.
SHIFTED_LOSS_RATIO = 1.1
# With a smaller fraction of low-loss rows, the scoring time is better spent on training on more random rows.
MIN_LOW_LOSS_FRACTION = 0.4
# If the proxy lowers the mean loss by a smaller fraction, and few rows are shifted, a retrieval memory suffices.
MIN_PROXY_GAIN = 0.01
MIN_SHIFTED_FRACTION = 0.2
MIN_AUTO_BUDGET = 0.1
MAX_AUTO_BUDGET = 0.3

ROW_CLASSES = ("familiar", "valuable", "outlier", "none")
# The minimum L_t / L_p of a valuable row.
VALUABLE_LOSS_RATIO = 1.2

EXAMPLES_PER_CATEGORY = 4
MAX_EXAMPLE_CANDIDATES = 1000


class SampleStatistics(NamedTuple):
    """Statistics of a scored sample of the new rows. The field names are the JSON keys of `plan.sample`."""

    rows: int
    """The sample size."""
    loss_target: float
    loss_proxy: float
    shifted: float
    """The fraction of shifted rows."""
    known: float
    """The fraction of low-loss rows."""
    wrong_labels: float | None
    """The estimated label noise rate, or None if it cannot be estimated."""

    @classmethod
    def from_losses(cls, loss_target: np.ndarray, loss_proxy: np.ndarray, noise_rate: float | None) -> Self:
        is_low_loss = loss_target < LOW_LOSS_THRESHOLD
        is_shifted = (loss_target >= SHIFTED_LOSS_RATIO * loss_proxy) & ~is_low_loss
        return cls(
            rows=len(loss_target),
            loss_target=float(loss_target.mean()),
            loss_proxy=float(loss_proxy.mean()),
            shifted=float(is_shifted.mean()),
            known=float(is_low_loss.mean()),
            wrong_labels=noise_rate,
        )

    @property
    def budget(self) -> float:
        """The fraction of the rows that `budget='auto'` selects."""
        return float(np.clip(round(self.shifted, 2), MIN_AUTO_BUDGET, MAX_AUTO_BUDGET))

    @property
    def is_fine_tuning_useful(self) -> bool:
        """Whether the proxy shows that gradient steps on recent rows improve the predictions for other new rows."""
        return self.loss_proxy <= (1 - MIN_PROXY_GAIN) * self.loss_target or self.shifted >= MIN_SHIFTED_FRACTION

    def choose_criterion(
        self, is_fully_scored: bool, has_binary_labels: bool = False, shares_prefixes: bool = False
    ) -> tuple[str, str]:
        """Return the name that `criterion='auto'` resolves to, and the reason.

        `is_fully_scored` is true if the sample contains all the new rows. `shares_prefixes` is true if the model runs
        a conversation's common prefix once, and false if it shares only equal contexts.
        """
        if has_binary_labels:
            return "random", "with binary labels, selecting rows by loss would oversample the less likely label"
        if (self.wrong_labels or 0) >= MIN_NOISE_RATE:
            return "drawn", "scoring filters out the rows flagged as label noise"
        if self.known >= MIN_LOW_LOSS_FRACTION:
            return "drawn", "scoring filters out the low-loss rows, which the stale model already predicts"
        if is_fully_scored:
            return (
                "drawn",
                "all rows are already scored, so each is sampled with a probability that grows with importance",
            )
        reason = (
            "too few rows are noisy or low-loss to amortize scoring, so rows that share tokens are sampled together"
        )
        return "conversations" if shares_prefixes else "contexts", reason


class ClassThresholds(NamedTuple):
    """The two losses that divide the range from the 5th to the 95th percentile of L_p into thirds.

    The field names are JSON keys in the result of `select`.
    """

    epsilon: float
    high: float

    @classmethod
    def from_proxy_losses(cls, loss_proxy: np.ndarray) -> Self:
        valid_losses = loss_proxy[np.isfinite(loss_proxy) & (loss_proxy >= 0)]
        if not len(valid_losses):
            return cls(0.0, 0.0)
        low, high = np.quantile(valid_losses, [0.05, 0.95], overwrite_input=True).tolist()
        return cls(low + (high - low) / 3, low + 2 * (high - low) / 3)

    def classify_rows(self, loss_target: np.ndarray, loss_proxy: np.ndarray) -> np.ndarray:
        """Return each row's index into `ROW_CLASSES`."""
        is_familiar = np.maximum(loss_target, loss_proxy) <= self.epsilon
        has_high_ratio = loss_target >= VALUABLE_LOSS_RATIO * loss_proxy
        is_valuable = has_high_ratio & (loss_proxy <= self.high)
        is_outlier = (np.minimum(loss_target, loss_proxy) > self.high) & ~has_high_ratio
        return np.select([is_familiar, is_valuable, is_outlier], range(3), default=3).astype(np.int8)


def select_example_rows(
    loss_target: np.ndarray,
    loss_proxy: np.ndarray,
    ranking_values: np.ndarray,
    is_selected: np.ndarray,
    class_indices: np.ndarray,
) -> dict[str, list[int]]:
    """Return the indices of example rows by category. A row is in at most one category, and none is empty.

    The categories are the most typical rows of each class, and the highest-ranked ("first") and lowest-ranked
    ("last") selected rows.
    """
    is_rankable = np.isfinite(ranking_values)
    class_masks = {name: is_rankable & (class_indices == index) for index, name in enumerate(ROW_CLASSES)}
    masks_and_sort_keys = {
        "valuable": (class_masks["valuable"], loss_proxy - loss_target),
        "familiar": (class_masks["familiar"], np.maximum(loss_target, loss_proxy)),
        "outlier": (class_masks["outlier"], -np.minimum(loss_target, loss_proxy)),
        "first": (is_selected, -ranking_values),
        "last": (is_selected, ranking_values),
    }
    examples: dict[str, list[int]] = {}
    used_indices: set[int] = set()
    for category, (mask, sort_keys) in masks_and_sort_keys.items():
        indices = np.flatnonzero(mask)
        candidate_count = min(len(indices), MAX_EXAMPLE_CANDIDATES)
        indices = indices[np.argpartition(sort_keys[indices], candidate_count - 1)[:candidate_count]]
        # Duplicate rows have equal losses, so `np.unique` both sorts and deduplicates them.
        distinct_indices = indices[np.unique(sort_keys[indices], return_index=True)[1]].tolist()
        examples[category] = [index for index in distinct_indices if index not in used_indices][:EXAMPLES_PER_CATEGORY]
        used_indices.update(examples[category])
    return {category: indices for category, indices in examples.items() if indices}
