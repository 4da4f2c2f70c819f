"""Finds the rows that share a forward pass, and the rows that repeat others. It needs no tokenizer."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from capt_ray.data.columns import get_text_values
from capt_ray.data.splits import compute_row_keys, get_prompt_texts

# A larger group is sampled in parts of this size, so that one frequent context is not selected all or nothing.
MAX_GROUP_SIZE = 32
# Multiples of this number are spread evenly over [0, 1), modulo 1.
GOLDEN_RATIO = (5**0.5 - 1) / 2
SCALAR_COLUMNS = ("context", "conversation_id", "user_id")


class GroupKeys[T](NamedTuple):
    """Per row: keys as bytes, or their hashes as uniform values in [0, 1)."""

    row: T
    context: T
    conversation: T
    content: T
    """The context together with the label."""


def compute_group_keys(table: pa.Table, row_keys: list[bytes]) -> GroupKeys[list[bytes]]:
    """A row without a context is a group by itself, and one without a conversation_id is grouped by its context."""
    # A text row may have metadata of any type under these names.
    table = table.select(
        [field.name for field in table.schema if not (field.name in SCALAR_COLUMNS and pa.types.is_nested(field.type))]
    )
    is_recommendation = "item_id" in table.column_names and {"prompt", "instruction"}.isdisjoint(table.column_names)
    columns = (
        get_prompt_texts(table),
        get_text_values(table, "conversation_id"),
        get_text_values(table, "user_id"),
        compute_row_keys(table, {"item_id"} if is_recommendation else set()),
    )
    keys = GroupKeys[list[bytes]](row_keys, [], [], [])
    for row_key, text, conversation_id, user_id, content_key in zip(row_keys, *columns, strict=True):
        context_key = text.encode(errors="surrogatepass") or row_key
        keys.context.append(context_key)
        # Conversation ids may restart for each user.
        keys.conversation.append(f"{conversation_id}\0{user_id}".encode() if conversation_id else context_key)
        keys.content.append(content_key if text and content_key else row_key)
    return keys


def compute_group_values(group_hashes: np.ndarray, hashes: GroupKeys[np.ndarray]) -> np.ndarray:
    """Return a uniform value per row that the rows of a group share. Equal contexts are adjacent in a large group."""
    ranks, _ = _rank_within_groups(group_hashes, hashes)
    return (group_hashes + GOLDEN_RATIO * (ranks // MAX_GROUP_SIZE)) % 1


def flag_redundant_rows(hashes: GroupKeys[np.ndarray]) -> np.ndarray:
    """Of n rows with equal content, flag all but the square root of n, so that frequent rows stay frequent."""
    ranks, group_sizes = _rank_within_groups(hashes.content, hashes)
    return ranks >= np.sqrt(group_sizes)


def _rank_within_groups(group_hashes: np.ndarray, hashes: GroupKeys[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's pseudo-random rank among the rows of its group, and the size of that group."""
    _, group_indices, group_sizes = np.unique(group_hashes, return_inverse=True, return_counts=True)
    positions = np.argsort(np.lexsort((hashes.row, hashes.context, group_indices)))
    group_starts = group_sizes.cumsum() - group_sizes
    return positions - group_starts[group_indices], group_sizes[group_indices]
