"""Synthetic preference events, with a random bias for each user and each item."""

import numpy as np
import pyarrow as pa

from tests import tiny

ITEM_COUNT = 30
ITEMS = tiny.make_items(ITEM_COUNT)


def make_events(event_count, seed=0, user_count=6, timestamp_count=None):
    """Return events in time order. A user may rate an item repeatedly.

    If `timestamp_count` is below `event_count`, many events share a timestamp.
    """
    random_generator = np.random.default_rng(seed)
    biases = np.random.default_rng(0).normal(0, 1.5, ITEM_COUNT + user_count)
    user_indices = random_generator.integers(user_count, size=event_count)
    item_indices = random_generator.integers(ITEM_COUNT, size=event_count)
    hours = np.sort(random_generator.integers(timestamp_count or 10 * event_count, size=event_count))
    logits = random_generator.logistic(biases[item_indices] + biases[ITEM_COUNT + user_indices])
    return pa.table(
        {
            "user_id": [f"u{index}" for index in user_indices],
            "item_id": [f"{index:04}" for index in item_indices],
            "time": 1_600_000_000 + 3600 * hours,
            "label": (logits > 0).astype(int),
        }
    )
