"""Preference events (user, item, time, label): parsing, and point-in-time queries of interaction history."""

import hashlib
import logging
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.data.chats import detect_text_fields, has_context_column
from capt_ray.data.column_mapping import resolve_source_columns
from capt_ray.data.columns import factorize_values, normalize_ids
from capt_ray.data.rows import Rows, open_rows
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.artifacts import read_manifest
from capt_ray.storage.location import Location, fingerprint_values

# Users and items are identified by 64-bit keys, so that workers can share NumPy arrays.
EVENT_DTYPE = np.dtype([("user", "u8"), ("item", "u8"), ("time", "f8"), ("label", "i1")])
# `residual` is the label minus the item's like rate before the event. It is stored as an integer in units of
# 1 / `RESIDUAL_SCALE`, so that its sums are exact.
USER_EVENT_DTYPE = np.dtype([("time", "f8"), ("item", "u8"), ("label", "i1"), ("residual", "i2")])
# `likes` is the item's cumulative like count, including the event.
ITEM_EVENT_DTYPE = np.dtype([("time", "f8"), ("likes", "i4")])
RESIDUAL_SCALE = 1000
# The maximum number of a user's events that a row's prompt and count features use.
MAX_HISTORY_LENGTH = 2048
EVENT_COLUMNS = ("user_id", "item_id", "time", "label")
LIKE_VALUES = pa.array(["1", "1.0", "true", "t", "yes", "y", "like", "liked"])
DISLIKE_VALUES = pa.array(["0", "0.0", "false", "f", "no", "n", "dislike", "disliked"])
# Sentinels for an empty label cell, and for an empty user_id or item_id cell.
MISSING_LABEL = -1
MISSING_KEY = 0
# The file of all events in a prepared directory.
EVENTS_FILE_NAME = "events.parquet"

logger = logging.getLogger(__name__)


class UserHistory(NamedTuple):
    """The events strictly before a row's time. The item counts exclude the events of the row's user."""

    events: np.ndarray
    """`USER_EVENT_DTYPE`, oldest first. Includes the row's item, so that the window is the same for every item."""
    other_item_events: np.ndarray
    """`events` without those of the row's item."""
    truncated_count: int
    """The number of the user's events that precede `events`."""
    item_event_count: int
    item_like_count: int


def compute_like_rate(like_count: np.ndarray | int, event_count: np.ndarray | int) -> np.ndarray:
    """Return the like rate, smoothed with a prior of two likes and two dislikes."""
    return np.divide(np.add(like_count, 2), np.add(event_count, 4))


class _GroupedRecords:
    """Records grouped by sorted key. Groups are copy-on-write, so the initial array may be read-only and shared."""

    def __init__(self, keys: np.ndarray, records: np.ndarray):
        self._keys, starts = np.unique(keys, return_index=True)
        self._offsets = np.append(starts, len(keys))
        self._records = records
        self._modified_groups: dict[int, np.ndarray] = {}

    def get_initial_records(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the `keys` and `records` that were passed to the constructor."""
        return self._keys.repeat(np.diff(self._offsets)), self._records

    def __getitem__(self, key: int) -> np.ndarray:
        if key in self._modified_groups:
            return self._modified_groups[key]
        index = int(self._keys.searchsorted(np.uint64(key)))
        if index < len(self._keys) and self._keys[index] == key:
            return self._records[self._offsets[index] : self._offsets[index + 1]]
        return self._records[:0]

    def __setitem__(self, key: int, records: np.ndarray) -> None:
        self._modified_groups[key] = records


class Timeline:
    """Events indexed by user and by item, for point-in-time queries."""

    def __init__(self, events: np.ndarray):
        """Index `events` (`EVENT_DTYPE`, in any order), deduplicated by user, item and time in favour of a like."""
        events = events[np.lexsort((-events["label"], events["user"], events["time"], events["item"]))]
        events = events[_find_run_starts(events, "item", "time", "user")]

        # For each event, the index of the first event with the same item, and with the same item and time.
        indices = np.arange(len(events))
        item_starts = np.maximum.accumulate(np.where(_find_run_starts(events, "item"), indices, 0))
        time_starts = np.maximum.accumulate(np.where(_find_run_starts(events, "item", "time"), indices, 0))
        cumulative_likes = np.append(0, events["label"].cumsum(dtype=np.int64))
        prior_like_counts = cumulative_likes[time_starts] - cumulative_likes[item_starts]
        residuals = _compute_residual(events["label"], prior_like_counts, time_starts - item_starts)

        item_records = _build_records(
            ITEM_EVENT_DTYPE, events["time"], cumulative_likes[1:] - cumulative_likes[item_starts]
        )
        self._events_by_item = _GroupedRecords(events["item"], item_records)
        order = np.lexsort((events["item"], events["time"], events["user"]))
        user_records = _build_records(USER_EVENT_DTYPE, events["time"], events["item"], events["label"], residuals)
        self._events_by_user = _GroupedRecords(events["user"][order], user_records[order])
        self.initial_event_count = len(events)
        self.latest_time = float(events["time"].max(initial=0))

    def get_user_history(self, user: int, item: int, time: float) -> UserHistory:
        events = self._events_by_user[user]
        events = events[: _count_before(events, time)]
        is_same_item = events["item"] == np.uint64(item)
        same_item_labels = events["label"][is_same_item]
        event_count, like_count = self._count_item_events(item, time)
        truncated_count = max(0, len(events) - MAX_HISTORY_LENGTH)
        recent_events = events[truncated_count:]
        other_item_events = recent_events[~is_same_item[truncated_count:]] if len(same_item_labels) else recent_events
        return UserHistory(
            recent_events,
            other_item_events,
            truncated_count,
            event_count - len(same_item_labels),
            like_count - int(same_item_labels.sum()),
        )

    def get_initial_events(self) -> np.ndarray:
        """Return the constructor's events, deduplicated and in a deterministic order."""
        users, records = self._events_by_user.get_initial_records()
        return _build_records(EVENT_DTYPE, users, records["item"], records["time"], records["label"])

    def get_latest_labels(self, user: int) -> dict[int, int]:
        """Return the latest label of `user` for each item."""
        return dict(self._events_by_user[user][["item", "label"]].tolist())

    def add_event(self, user: int, item: int, time: float, label: int) -> None:
        """Insert an event, unless its user, item and time exist. The residuals of later events are not updated."""
        user_events = self._events_by_user[user]
        start = _count_before(user_events, time)
        simultaneous_items = user_events[start:][user_events["time"][start:] == time]["item"]
        if np.uint64(item) in simultaneous_items:
            return
        event_count, like_count = self._count_item_events(item, time)
        record = np.array((time, item, label, _compute_residual(label, like_count, event_count)), USER_EVENT_DTYPE)
        index = start + int(simultaneous_items.searchsorted(np.uint64(item)))
        self._events_by_user[user] = np.insert(user_events, index, record)
        item_events = np.insert(self._events_by_item[item], event_count, np.array((time, like_count), ITEM_EVENT_DTYPE))
        item_events["likes"][event_count:] += label
        self._events_by_item[item] = item_events
        self.latest_time = max(self.latest_time, time)

    def _count_item_events(self, item: int, time: float) -> tuple[int, int]:
        """Return the event count and the like count of `item` before `time`."""
        events = self._events_by_item[item]
        event_count = _count_before(events, time)
        like_count = int(events["likes"][event_count - 1]) if event_count else 0
        return event_count, like_count


def _count_before(records: np.ndarray, time: float) -> int:
    # `np.searchsorted` would first copy the non-contiguous column.
    return bisect_left(records["time"], time)


def _compute_residual(
    label: np.ndarray | int, like_count: np.ndarray | int, event_count: np.ndarray | int
) -> np.ndarray:
    return np.round(RESIDUAL_SCALE * (label - compute_like_rate(like_count, event_count)))


def _find_run_starts(events: np.ndarray, *field_names: str) -> np.ndarray:
    """Return a mask of the `events` that start a run of equal values in `field_names`."""
    is_start = np.arange(len(events)) == 0
    for name in field_names:
        is_start[1:] |= events[name][1:] != events[name][:-1]
    return is_start


def _build_records(dtype: np.dtype, *columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.rec.fromarrays(columns, dtype=dtype)).view(dtype)


def find_event_columns(names: Collection[str]) -> dict[str, str]:
    """Return the source column, among `names`, of each event column and of `title`."""
    return resolve_source_columns((*EVENT_COLUMNS, "title"), names, {})


def has_event_columns(names: Collection[str]) -> bool:
    return {"user_id", "item_id"} <= set(names) and not (
        has_context_column(names) or detect_text_fields(names) >= {"prompt", "response"}
    )


def read_event_table(rows: Rows) -> pa.Table:
    """Return the event and title columns of `rows`, with canonical names."""
    source_columns = find_event_columns(rows.columns)
    rows.validate_columns_present(*EVENT_COLUMNS[:2])
    rows.validate_scalar_columns(*source_columns.values())
    return rows.read_table(list(source_columns.values())).rename_columns(list(source_columns))


def hash_ids(ids: pa.ChunkedArray | Sequence[str]) -> np.ndarray:
    """Return a 64-bit hash of each of `ids`. Saved models also identify users and items by these keys."""
    texts = normalize_ids(ids if isinstance(ids, pa.ChunkedArray) else pa.chunked_array([ids], pa.string()))
    unique_ids = texts.unique().to_pylist()
    digests = (blake2b(text.encode(), digest_size=8).digest() if text else bytes(8) for text in unique_ids)
    return np.frombuffer(b"".join(digests), "<u8")[factorize_values(texts)]


def parse_labels(column: pa.ChunkedArray, source: str) -> np.ndarray:
    """Return 1 for a like, 0 for a dislike and `MISSING_LABEL` for an empty cell."""
    values = pc.utf8_lower(normalize_ids(column))
    is_like, is_dislike = (pc.is_in(values, value_set).to_numpy() for value_set in (LIKE_VALUES, DISLIKE_VALUES))
    if invalid_values := values.filter(~(is_like | is_dislike)).drop_null().unique()[:4].to_pylist():
        raise InputError(
            f"{source}: column 'label' must contain 1 or 0, true or false, or yes or no, "
            f"not {format_first_values(invalid_values)}.\n"
            "prepare --task preference converts ratings to labels."
        )
    return np.select([is_like, is_dislike], [1, 0], MISSING_LABEL).astype(np.int8)


class TimeParser:
    """Converts time columns to numbers.

    The constructor parses all text columns together, because one date can determine the date order of another.
    """

    def __init__(self, columns: Sequence[pa.ChunkedArray], source: str):
        self._source = source
        self._cached_keys = np.zeros(0, np.uint64)
        self._cached_times = np.zeros(0)
        self._has_dates = any(pa.types.is_temporal(column.type) for column in columns)
        self._has_counters = False
        if text_columns := [normalize_ids(column) for column in columns if not pa.types.is_temporal(column.type)]:
            texts = pa.chunked_array([chunk for column in text_columns for chunk in column.chunks], pa.string())
            times = self._parse_and_validate(texts)
            self._cached_keys, first_indices = np.unique(hash_ids(texts), return_index=True)
            self._cached_times = _to_float_times(times)[first_indices]

    @property
    def has_dates(self) -> bool:
        """Whether times are dates rather than counters. True if no time has been parsed."""
        return not self._has_counters

    def parse_column(self, column: pa.ChunkedArray) -> np.ndarray:
        """Return dates as microseconds since the Unix epoch, counters unchanged, and NaN for an empty cell."""
        if len(self._cached_keys) and not pa.types.is_temporal(column.type):
            keys = hash_ids(column)
            indices = self._cached_keys.searchsorted(keys).clip(max=len(self._cached_keys) - 1)
            if (self._cached_keys[indices] == keys).all():
                return np.asarray(self._cached_times[indices])
        if self._has_counters and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            return _to_float_times(column)  # a large counter must not be parsed as a Unix timestamp
        return _to_float_times(self._parse_and_validate(column))

    def _parse_and_validate(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Parse `column`, and raise `InputError` if this parser has then seen both dates and counters."""
        from capt_ray.data.timestamps import parse_times

        times = parse_times(column, "auto", self._source, date_order_flag="prepare --date-order")
        if times.null_count < len(times):
            is_date = pa.types.is_timestamp(times.type)
            is_mixed = self._has_counters if is_date else self._has_dates
            if is_mixed:
                raise InputError(
                    f"{self._source}: some times are dates and others are counters, so they cannot be ordered"
                )
            self._has_dates = is_date
            self._has_counters = not is_date
        return times


def _to_float_times(times: pa.ChunkedArray) -> np.ndarray:
    numbers = times.cast(pa.int64()) if pa.types.is_timestamp(times.type) else times
    return np.asarray(numbers.cast(pa.float64(), safe=False).to_numpy())


def parse_events(table: pa.Table, time_parser: TimeParser, source: str) -> np.ndarray:
    """Return one `EVENT_DTYPE` record per row. Without a time column, every time is infinite."""
    columns = find_event_columns(table.column_names)
    events = np.zeros(len(table), EVENT_DTYPE)
    events["user"] = hash_ids(table["user_id"])
    events["item"] = hash_ids(table["item_id"])
    events["time"] = time_parser.parse_column(table[columns["time"]]) if "time" in columns else np.inf
    events["label"] = parse_labels(table[columns["label"]], source) if "label" in columns else MISSING_LABEL
    return events


def is_complete_event(events: np.ndarray) -> np.ndarray:
    """Return a mask of the `events` that have a user, an item, a finite time and a label."""
    has_ids = (events["user"] != MISSING_KEY) & (events["item"] != MISSING_KEY)
    return has_ids & np.isfinite(events["time"]) & (events["label"] != MISSING_LABEL)


@dataclass(frozen=True)
class History:
    """All events that a job can use as interaction history."""

    name: str
    location: Location | None
    fingerprint: str
    timeline: Timeline
    time_parser: TimeParser
    titles: dict[str, str]
    """The title of each item id, from the inputs that have a title column."""

    @classmethod
    def from_datasets(cls, datasets: Sequence[Rows], history: Self | Rows | None) -> Self:
        """Combine the events of `datasets` and `history`, which defaults to those of their prepared directory."""
        if not isinstance(history, Rows | None):  # a `History` already includes the events of `datasets`
            return history
        history = history or next(filter(None, map(_open_prepared_events, datasets)), None)
        if history:
            source_columns = find_event_columns(history.columns)
            history.validate_columns_present(*(source_columns.get(column, column) for column in EVENT_COLUMNS))
            datasets = [history, *datasets]
        elif selected := next(filter(_is_select_output, datasets), None):
            raise InputError(f"option 'history' is required: {selected.name} contains only some of its users' events")

        name = " and ".join(rows.name for rows in datasets) or "history"
        tables = list(map(read_event_table, datasets))
        time_parser = TimeParser([table["time"] for table in tables if "time" in table.column_names], name)
        event_arrays = [
            parse_events(table, time_parser, rows.name) for table, rows in zip(tables, datasets, strict=True)
        ]
        events = np.concatenate([np.zeros(0, EVENT_DTYPE), *event_arrays])
        timeline = Timeline(events[is_complete_event(events)])
        titles = _collect_titles(tables)
        if timeline.initial_event_count:
            source = history.name if history else "the input rows only"
            logger.info("history: %s events, from %s", f"{timeline.initial_event_count:,}", source)
        digest = hashlib.sha256(timeline.get_initial_events().tobytes()).hexdigest()
        fingerprint = fingerprint_values(digest, sorted(titles.items()))
        return cls(name, history.location if history else None, fingerprint, timeline, time_parser, titles)


def _open_prepared_events(rows: Rows) -> Rows | None:
    """Open the events file of the prepared directory that contains `rows`, if there is one."""
    if not rows.files or not rows.files[0].parent.name.startswith("phase-"):
        return None
    directory = rows.files[0].parent.parent
    manifest = read_manifest(directory) or {}
    return open_rows(directory / EVENTS_FILE_NAME, "history") if EVENTS_FILE_NAME in manifest.get("files", ()) else None


def _is_select_output(rows: Rows) -> bool:
    return bool(rows.files and (read_manifest(rows.files[0].parent.parent) or {}).get("stage") == "select")


def _collect_titles(tables: Sequence[pa.Table]) -> dict[str, str]:
    """Return the title of each item id. Within a table the lexicographic minimum is used, whatever the row order."""
    titles: dict[str, str] = {}
    for table in tables:
        if "title" in table.column_names:
            pairs = pa.table({name: normalize_ids(table[name]) for name in ("item_id", "title")}).drop_null()
            grouped = pairs.group_by("item_id").aggregate([("title", "min")])
            titles.update(zip(grouped["item_id"].to_pylist(), grouped["title_min"].to_pylist(), strict=True))
    return titles
