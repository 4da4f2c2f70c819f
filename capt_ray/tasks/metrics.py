"""Ranking metrics of the recommend task and AUC metrics of the preference task.

Each metric is an array of per-row values whose mean is the metric.
"""

import numpy as np

CUTOFFS = (1, 10, 50)


def resolve_top_k(item_count: int) -> int:
    """Return how many top-ranked items count as recommended: 10, or fewer if that would cover a small catalogue."""
    return min(10, max(1, item_count // 4))


def get_miss_rank(item_count: int) -> int:
    """Return the rank of an excluded item, which is beyond every cutoff even in a small catalogue."""
    return max(item_count, max(CUTOFFS) + 1)


def compute_ranking_metrics(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Return per-row metrics from `ranks`, the 1-based rank of each row's true item."""
    gains = {"recall": np.ones(len(ranks)), "ndcg": 1 / np.log2(ranks + 1.0), "mrr": 1 / ranks}
    metrics = {f"{name}@{cutoff}": gain * (ranks <= cutoff) for name, gain in gains.items() for cutoff in CUTOFFS}
    return metrics | {"log_rank": np.log(ranks)}


def compute_popularity_ranks(label_counts: np.ndarray, item_indices: np.ndarray) -> np.ndarray:
    """Return the ranks of `item_indices` by descending `label_counts`. An item ranks last among its ties."""
    return len(label_counts) - np.searchsorted(np.sort(label_counts), label_counts[item_indices])


def compute_preference_metrics(logits: np.ndarray, labels: np.ndarray, users: np.ndarray) -> dict[str, np.ndarray]:
    """Return per-row values of `loss`, `auc` and `uauc`, the mean per-user AUC.

    `auc` is omitted if all rows have the same label, and `uauc` if no user has both labels.
    """
    row_count = len(logits)
    is_like = labels > 0
    metrics = {"loss": np.logaddexp(0, np.where(is_like, -logits, logits).astype(np.float64))}
    if is_like.all() or not is_like.any():
        return metrics

    concordances = _compute_concordances(logits, is_like, np.zeros(row_count, np.int64))
    auc = concordances[is_like].mean()
    class_fractions = np.where(is_like, is_like.mean(), 1 - is_like.mean())
    metrics["auc"] = auc + (concordances - auc) / class_fractions

    user_indices = np.unique(users, return_inverse=True)[1]
    user_row_counts = np.bincount(user_indices)
    user_like_counts = np.bincount(user_indices, is_like)
    has_both_labels = (user_like_counts > 0) & (user_like_counts < user_row_counts)
    if has_both_labels.any():
        user_concordances = _compute_concordances(logits, is_like, user_indices)
        user_aucs = np.bincount(user_indices, user_concordances * is_like) / user_like_counts.clip(min=1)
        mean_auc = user_aucs[has_both_labels].mean()
        deviations = (user_aucs - mean_auc) * has_both_labels * row_count / has_both_labels.sum() / user_row_counts
        metrics["uauc"] = mean_auc + deviations[user_indices]
    return metrics


def _compute_concordances(logits: np.ndarray, is_like: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """Return, for each row, the fraction of its group's opposite-label rows that it is correctly ordered against.

    These are DeLong's placement values. A tie counts as one half.
    """
    row_count = len(logits)
    group_offsets = group_indices * row_count
    sort_keys = group_offsets + np.unique(logits, return_inverse=True)[1]
    lower_fractions = np.zeros(row_count)
    for mask in (is_like, ~is_like):
        keys = sort_keys[mask]
        opposite_keys = np.sort(sort_keys[~mask])
        group_starts = opposite_keys.searchsorted(group_offsets[mask])
        group_ends = opposite_keys.searchsorted(group_offsets[mask] + row_count)
        lower_counts = (opposite_keys.searchsorted(keys) + opposite_keys.searchsorted(keys, "right")) / 2 - group_starts
        lower_fractions[mask] = lower_counts / (group_ends - group_starts).clip(min=1)
    return np.where(is_like, lower_fractions, 1 - lower_fractions)
