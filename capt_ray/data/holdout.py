"""Splits off the holdout set, on which model selection compares the candidates."""

import hashlib
from typing import NamedTuple

import numpy as np

from capt_ray.data.recency import compute_ages_or_ties
from capt_ray.data.rows import Rows, filter_rows
from capt_ray.data.splits import compute_conversation_indices, get_group_ids
from capt_ray.errors import InputError

# By default the holdout set has this fraction of the validation split's groups, or more to reach TARGET_GROUP_COUNT.
HOLDOUT_FRACTION = 0.2
TARGET_GROUP_COUNT = 30
# With fewer groups, a comparison has little statistical power, so the newest training rows are added.
MIN_GROUP_COUNT = 10
# Without a retrieval memory, the model never learns from the added rows, so fewer are added, and less often.
MIN_GROUP_COUNT_WITHOUT_MEMORY = 5
MAX_TRAIN_FRACTION = 0.3
# With a retrieval memory, the default holdout set stops growing at this size, since more rows add little evidence.
MAX_DEFAULT_ROW_COUNT = 4096


class HoldoutSplit(NamedTuple):
    train: Rows
    """The training rows that are not in `holdout`."""
    recent: Rows
    """The validation rows for the proxy and the final fine-tuning."""
    holdout: Rows
    """Disjoint from `train` and `recent`."""
    full_holdout: Rows
    """For a candidate that does not depend on `recent`. With a retrieval memory, it includes `recent` by default."""


def split_holdout(train: Rows, validation: Rows, fraction: float | None, uses_memory: bool) -> HoldoutSplit:
    """Hold out `fraction` of the validation split's users or conversations, independently of row order."""
    table = validation.read_table()
    hashes = [hashlib.sha256(group_id.encode()).hexdigest()[:16] for group_id in get_group_ids(table)]
    _, group_ranks, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    group_count, full_group_count = _count_holdout_groups(group_sizes, fraction, uses_memory)

    is_added = np.zeros(train.count, bool)
    if full_group_count < (MIN_GROUP_COUNT if uses_memory else MIN_GROUP_COUNT_WITHOUT_MEMORY):
        group_ids = set(get_group_ids(table.filter(group_ranks < full_group_count)))
        target_count = TARGET_GROUP_COUNT if uses_memory else MIN_GROUP_COUNT
        is_added = _select_newest_rows(train, validation, group_ids, target_count)
    combined = Rows.from_datasets([validation, filter_rows(train, is_added)]).read_table() if is_added.any() else table
    combined_ranks = np.r_[group_ranks, np.full(is_added.sum(), -1)]
    holdout, full_holdout = (combined.filter(combined_ranks < count) for count in (group_count, full_group_count))
    if (holdout_group_count := len(set(get_group_ids(full_holdout)))) < 2:
        raise InputError(
            f"model selection needs at least 2 users or conversations in the holdout set, but {validation.name} and "
            f"the newest {MAX_TRAIN_FRACTION:.0%} of {train.name} give {holdout_group_count}; "
            "add rows, or check the columns user_id and conversation_id"
        )
    return HoldoutSplit(
        filter_rows(train, ~is_added) if is_added.any() else train,
        Rows.from_table(f"{validation.name} (recent)", table.filter(group_ranks >= group_count)),
        Rows.from_table(f"{validation.name} (holdout)", holdout),
        Rows.from_table(f"{validation.name} (holdout)", full_holdout),
    )


def _count_holdout_groups(group_sizes: np.ndarray, fraction: float | None, uses_memory: bool) -> tuple[int, int]:
    """Return the numbers of validation groups in `holdout` and in `full_holdout`."""
    total_count = len(group_sizes)
    if fraction is not None:
        count = min(max(round(fraction * total_count), MIN_GROUP_COUNT), total_count - 1)
    elif uses_memory:
        full_count = max(TARGET_GROUP_COUNT, int((group_sizes.cumsum() <= MAX_DEFAULT_ROW_COUNT).sum()))
        return min(full_count, total_count // 2), min(full_count, total_count)
    else:
        count = max(round(HOLDOUT_FRACTION * total_count), min(TARGET_GROUP_COUNT, total_count // 2))
    return count, count


def _select_newest_rows(train: Rows, validation: Rows, holdout_group_ids: set[str], target_count: int) -> np.ndarray:
    """Return a mask of the newest conversations of `train` that raise the group count toward `target_count`."""
    ages = compute_ages_or_ties([train, validation])[: train.count]
    conversations = compute_conversation_indices(train)
    # A conversation is as recent as its last row, and is never split.
    conversation_ages = np.ones(conversations.max() + 1)
    np.minimum.at(conversation_ages, conversations, ages)
    ranks = np.argsort(np.argsort(conversation_ages, kind="stable"))[conversations]
    rank_limit = (np.bincount(ranks).cumsum() <= MAX_TRAIN_FRACTION * train.count).sum()
    is_eligible = ranks < rank_limit
    if not is_eligible.any():
        return is_eligible

    group_ids = get_group_ids(filter_rows(train, is_eligible).read_table())
    seen_ids = set(holdout_group_ids)
    last_rank = -1
    for rank, group_id in sorted(zip(ranks[is_eligible].tolist(), group_ids, strict=True)):
        if len(seen_ids) < target_count and group_id not in seen_ids:
            seen_ids.add(group_id)
            last_rank = rank
    return ranks <= last_rank
