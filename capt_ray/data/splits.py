"""Chronological phases, row groups, and the removal of overlap with evaluation sets."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import batched, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.data.chats import (
    find_text_columns,
    is_chat,
    parse_text_row,
    read_field_cells,
    read_text_cells,
    resolve_context,
    to_chat,
)
from capt_ray.data.columns import InvalidRowError, catch_invalid_row, get_text_values, normalize_ids, unify_schemas
from capt_ray.data.discovery import SPLITS
from capt_ray.data.rows import Rows, filter_rows, read_part
from capt_ray.errors import InputError

# The fraction of a phase's rows at which each of `SPLITS` starts.
SPLIT_START_FRACTIONS = np.array([0.0, 0.8, 0.9])
# A calendar period with fewer rows, such as the first days of a month, is merged with an adjacent period.
MIN_PERIOD_ROW_COUNT = 20
# A text with more distinct continuations is a common opening, such as a greeting, and identifies no conversation.
MAX_CONTINUATIONS = 4
# The label, and the columns that distinguish a repeated event from a copy of one.
KEY_COLUMNS = ("item_id", "label", "time", "user_id", "conversation_id")


def split_into_phases(rows: pa.Table, phases: int | str | list[str]) -> list[dict[str, pa.Table]]:
    """Split `rows` into chronological phases, and each phase 8:1:1 into train, val and test.

    `phases` is a number of equal phases, a calendar period, or a list of boundary dates. Rows with the same time or
    conversation stay in one split.
    """
    times = _get_conversation_end_times(rows)
    order = np.argsort(times, kind="stable")
    rows = rows.take(order)
    times = times[order]
    group_start_indices = np.flatnonzero(np.r_[True, times[1:] != times[:-1]])
    min_phase_count = phases if isinstance(phases, int) else 1
    if min_phase_count * len(SPLITS) > len(group_start_indices):
        raise InputError(
            f"phases={phases!r}: {len(rows):,} rows at {len(group_start_indices):,} distinct times are too few to fill "
            "train, val and test in every phase"
        )
    if isinstance(phases, int):
        targets = (len(rows) * (np.arange(phases)[:, None] + SPLIT_START_FRACTIONS) / phases).astype(int)
        boundaries = _snap_boundaries(group_start_indices, targets.ravel())
    else:
        boundaries = []
        for start, end in pairwise([*_find_period_starts(times, group_start_indices, phases), len(rows)]):
            candidates = group_start_indices[(start <= group_start_indices) & (group_start_indices < end)]
            boundaries += _snap_boundaries(candidates, start + (end - start) * SPLIT_START_FRACTIONS)
    slices = [rows.slice(start, end - start) for start, end in pairwise([*boundaries, len(rows)])]
    splits_by_phase = [dict(zip(SPLITS, tables, strict=True)) for tables in batched(slices, len(SPLITS))]
    for phase_index, splits in enumerate(splits_by_phase):
        # One large group can leave train with less than half the rows of val or test.
        if 2 * len(splits["train"]) < max(map(len, splits.values())):
            phase_row_count = sum(map(len, splits.values()))
            max_group_size = np.diff([*group_start_indices, len(rows)]).max()
            raise InputError(
                f"phase {phase_index} would have {len(splits['train']):,} training rows, of {phase_row_count:,}: "
                f"{max_group_size:,} rows have the same time or conversation_id, and cannot be split"
            )
    return splits_by_phase


def _get_conversation_end_times(rows: pa.Table) -> np.ndarray:
    """Return the end time of each row's conversation, so that no split has a row later than the next split."""
    times = rows["time"]
    if "conversation_id" in rows.column_names:
        keys = _build_conversation_keys(rows)
        end_times = (
            pa.table({"key": keys, "time": times}).filter(keys.is_valid()).group_by("key").aggregate([("time", "max")])
        )
        times = pc.coalesce(end_times["time_max"].take(pc.index_in(keys, end_times["key"])), times)
    return times.to_numpy()


def _build_conversation_keys(rows: pa.Table) -> pa.ChunkedArray:
    """Return each row's conversation_id, joined with its user_id if several users have that conversation_id."""
    conversation_ids = normalize_ids(rows["conversation_id"])
    if "user_id" not in rows.column_names:
        return conversation_ids
    ids = pa.table({"conversation": conversation_ids, "user": normalize_ids(rows["user_id"])})
    counts = ids.group_by("conversation").aggregate([("user", "count_distinct")])
    is_shared = pc.is_in(conversation_ids, counts.filter(pc.field("user_count_distinct") > 1)["conversation"])
    joined = pc.binary_join_element_wise(conversation_ids, ids["user"].fill_null(""), "\0")
    return pc.if_else(is_shared, joined, conversation_ids)


def _snap_boundaries(candidates: np.ndarray, targets: np.ndarray) -> list[int]:
    """Return the last of `candidates` at or before each of `targets`, shifted so that no split is empty."""
    # Subtracting the offsets turns strictly increasing indices into non-decreasing ones, which a running maximum gives.
    offsets = np.arange(len(targets))
    indices = np.maximum.accumulate(np.searchsorted(candidates, targets, side="right") - 1 - offsets)
    return list(candidates[np.minimum(indices, len(candidates) - len(targets)) + offsets])


def _find_period_starts(times: np.ndarray, group_start_indices: np.ndarray, period: str | list[str]) -> list[int]:
    """Return the first row index of each phase, for a calendar `period` or a list of boundary dates."""
    if times.dtype.kind != "M":
        raise InputError(
            f"phases={period!r} needs dates, but times such as {times[0]:g} are counters; specify a number of phases"
        )
    if isinstance(period, list):
        boundaries = [0, *times.searchsorted(np.array(period, times.dtype)).tolist(), len(times)]
        if min(np.diff(np.searchsorted(group_start_indices, boundaries))) < len(SPLITS):
            date_range = " to ".join(np.datetime_as_string(times[[0, -1]], "D"))
            raise InputError(
                f"option 'phases': these dates leave a phase with too few rows; the rows span {date_range}"
            )
        return boundaries[:-1]
    periods = pc.floor_temporal(pa.array(times), unit=period).to_numpy()
    period_starts = [0]
    for start in (np.flatnonzero(periods[1:] != periods[:-1]) + 1).tolist():
        boundaries = [period_starts[-1], start, len(times)]
        row_counts = np.diff(boundaries)
        distinct_time_counts = np.diff(np.searchsorted(group_start_indices, boundaries))
        if min(row_counts) >= MIN_PERIOD_ROW_COUNT and min(distinct_time_counts) >= len(SPLITS):
            period_starts.append(start)
    return period_starts


def get_explicit_group_ids(table: pa.Table) -> list[str | None]:
    """Return each row's user_id, else its conversation_id, else None."""
    group_ids: list[str | None] = [None] * len(table)
    for column in ("user_id", "conversation_id"):
        if column in table.column_names:
            group_ids = [
                group_id or fallback_id
                for group_id, fallback_id in zip(group_ids, normalize_ids(table[column]).to_pylist(), strict=True)
            ]
    return group_ids


def get_group_ids(table: pa.Table) -> list[str]:
    """Return each row's user_id or conversation_id. A row with neither is grouped with the rows that it continues."""
    group_ids = get_explicit_group_ids(table)
    root_texts = [""] * len(table) if all(group_ids) else _find_root_texts(table)
    return [group_id or root_text for group_id, root_text in zip(group_ids, root_texts, strict=True)]


def compute_group_indices(rows: Rows) -> np.ndarray:
    """Return each row's conversation or user as an index from 0, independently of row order and block size."""
    id_columns = [name for name in ("user_id", "conversation_id") if name in rows.columns]
    group_ids = get_group_ids(rows.read_table(id_columns)) if id_columns else []
    if not group_ids or not all(group_ids):  # rows without an id are grouped by their text
        group_ids = get_group_ids(rows.read_table())
    return _convert_to_indices(group_ids)


def compute_conversation_indices(rows: Rows) -> np.ndarray:
    """Like `compute_group_indices`, but the conversations of one user have different indices."""
    table = rows.read_table()
    if "conversation_id" in table.column_names:
        table = table.drop_columns("conversation_id").append_column("conversation_id", _build_conversation_keys(table))
    return _convert_to_indices(get_group_ids(table.select([name for name in table.column_names if name != "user_id"])))


def _convert_to_indices(group_ids: list[str]) -> np.ndarray:
    index_by_id = {group_id: index for index, group_id in enumerate(sorted(set(group_ids)))}
    return np.array([index_by_id[group_id] for group_id in group_ids], np.int64)


def get_prompt_texts(table: pa.Table) -> list[str]:
    """Return each row's context or prompt, or "" if it has no valid one."""
    columns = (
        get_text_values(table, "context"),
        *(read_field_cells(table, field) for field in ("prompt", "instruction", "messages")),
    )
    return [_format_prompt(next(filter(None, cells), "")) for cells in zip(*columns, strict=True)]


def _find_root_texts(table: pa.Table) -> list[str]:
    """Return the text that starts each row's conversation. A text's parent is its longest prefix among the rows."""
    texts = get_prompt_texts(table)
    parent_by_text: dict[str, str | None] = {}
    prefix_stack: list[str] = []
    for text in sorted(set(texts) - {""}):
        while prefix_stack and not text.startswith(prefix_stack[-1]):
            prefix_stack.pop()
        parent_by_text[text] = prefix_stack[-1] if prefix_stack else None
        prefix_stack.append(text)
    continuation_counts = Counter(parent_by_text.values())
    root_by_text = {"": ""}
    for text, parent in parent_by_text.items():
        if parent and continuation_counts[parent] <= MAX_CONTINUATIONS:
            root_by_text[text] = root_by_text[parent]
        else:
            root_by_text[text] = text
    return [root_by_text[text] for text in texts]


def _format_prompt(cell: object) -> str:
    try:
        return (resolve_context("", cell) if is_chat(cell) else str(cell)).strip()
    except InvalidRowError:
        return ""


def remove_overlap(rows: Rows, evaluation_sets: Sequence[Rows]) -> tuple[Rows, int]:
    """Return `rows` without those that are in one of `evaluation_sets`, and the number removed."""
    is_overlap = np.logical_or.reduce([find_overlap(rows, evaluation_set) for evaluation_set in evaluation_sets])
    if is_overlap.all():
        names = " or ".join(evaluation_set.name for evaluation_set in evaluation_sets)
        raise InputError(f"every row of {rows.name} is also in {names}, so none remains; the splits must not overlap")
    return (filter_rows(rows, ~is_overlap) if is_overlap.any() else rows), int(is_overlap.sum())


def find_overlap(rows: Rows, other_rows: Rows) -> np.ndarray:
    """Return a mask of the `rows` whose text and `KEY_COLUMNS` equal those of one of `other_rows`.

    Other columns are ignored: ids and metadata often differ between copies of a row, and restart in each file.
    """
    shared_names = set(KEY_COLUMNS) & set(rows.columns) & set(other_rows.columns)
    key_fields = [field for field in unify_schemas([rows.schema, other_rows.schema]) if field.name in shared_names]
    other_keys: set[bytes | None] = set()
    for table in _read_tables(other_rows, key_fields):
        other_keys.update(compute_row_keys(table, shared_names))
    other_keys.discard(None)
    # Arrow compares the key columns first, so that few rows are hashed in Python.
    other_values = {
        field.name: other_rows.read_table([field.name])[0].cast(field.type).unique()
        for field in key_fields
        if pa.types.is_primitive(field.type) or field.type == pa.string()
    }
    masks = []
    for table in _read_tables(rows, key_fields):
        mask = np.ones(len(table), bool)
        for name, values in other_values.items():
            mask &= pc.is_in(table[name], values).to_numpy()
        if mask.any():
            mask[mask.nonzero()] = [key in other_keys for key in compute_row_keys(table.filter(mask), shared_names)]
        masks.append(mask)
    return np.concatenate(masks)


def _read_tables(rows: Rows, key_fields: list[pa.Field]) -> Iterator[pa.Table]:
    """Yield the text columns, and the key columns in the types of `key_fields`."""
    text_names = [name for name in rows.columns if name == "context" or name in find_text_columns(rows.columns)]
    schema = pa.schema([*key_fields, *map(rows.schema.field, text_names)])
    for part in rows.parts:
        yield from read_part(part, schema, rows.name)


def compute_row_keys(table: pa.Table, key_names: set[str]) -> list[bytes | None]:
    """Return a hash for each row, equal for the same text in any row format, or None for an invalid text row."""
    if "item_id" in key_names:
        texts: Sequence[object] = get_prompt_texts(table)
    else:
        texts = [catch_invalid_row(_normalize_chat, cells) for cells in read_text_cells(table)]
    key_columns = [table[name].to_pylist() for name in sorted(key_names)]
    return [
        None if isinstance(text, InvalidRowError) else hashlib.sha256(repr((text, values)).encode()).digest()
        for text, *values in zip(texts, *key_columns, strict=True)
    ]


def _normalize_chat(cells: dict[str, Any]) -> str:
    return json.dumps(to_chat(parse_text_row(cells)), sort_keys=True, default=str)
