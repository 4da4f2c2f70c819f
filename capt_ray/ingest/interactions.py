"""`InteractionLog`, the common result of every input format, and its rows from conversations, histories and ratings."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.options import PreparationOptions
from capt_ray.data.chats import create_message
from capt_ray.data.columns import factorize_values, get_text_values, normalize_ids, parse_numeric_column, set_column
from capt_ray.data.events import MISSING_LABEL, parse_labels
from capt_ray.data.rows import Rows
from capt_ray.data.titles import create_label_finder, normalize_title
from capt_ray.errors import InputError, format_first_values

MAX_HISTORY_LENGTH = 10
# Old titles are dropped from a history this many at a time, so that a user's consecutive rows share a prefix.
HISTORY_STRIDE = 5
# Every row stores its context, so without a limit the total size of a conversation's rows would grow quadratically.
MAX_CONTEXT_CHARACTERS = 32_768
# Added to the length of each message, to account for its role and its storage.
MESSAGE_OVERHEAD_CHARACTERS = 16
TIMESTAMP_TYPE = pa.timestamp("s", "UTC")

# Keys of `InteractionLog.drop_counts`. Every such key is stored in the result, under "left_out".
NO_CONTEXT_REASON = "no context yet"
REPEATED_ITEM_REASON = "item already named"
DUPLICATE_EVENT_REASON = "event is there twice"
MISSING_TITLE_REASON = (
    "the row needs the title of an inactive item that has none (list it in --items, with active=false)"
)
TRUNCATED_CONTEXT_REASON = f"the start of a context of more than {MAX_CONTEXT_CHARACTERS:,} characters"

logger = logging.getLogger(__name__)
Row = dict[str, Any]


@dataclass(frozen=True)
class InteractionLog:
    rows: pa.Table
    """The rows, with a `time` column of timestamps, or of numbers that define only an order."""
    items: pa.Table | None
    """The catalogue, or None for the text task."""
    drop_counts: dict[str, int] = field(default_factory=dict)
    """The number of dropped events, by reason."""
    notes: list[str] = field(default_factory=list)
    """Messages that tell the user how the input was interpreted."""
    is_preference: bool = False

    def format_drop_counts(self) -> str:
        return "; ".join(f"{reason} ({count:,})" for reason, count in self.drop_counts.items())


class Turn(NamedTuple):
    role: str
    text: str
    item_ids: Sequence[str] = ()


def build_table(rows: Iterable[Row], time_type: pa.DataType) -> pa.Table:
    """Return `rows` as a table whose `time` column has `time_type`."""
    table = pa.Table.from_pylist(list(rows))
    return set_column(table, "time", table["time"].cast(time_type)) if table else table


def read_text_tuples(rows: Rows, *columns: str) -> list[tuple[str, ...]]:
    """Return the values of `columns` in each of `rows`, as strings without surrounding whitespace."""
    table = rows.read_columns_ignoring_case(*columns)
    column_values = [map(str.strip, get_text_values(table, column)) for column in columns]
    return list(zip(*column_values, strict=True))


def build_conversation_rows(
    common_fields: Row,
    turns: Sequence[Turn],
    titles: Mapping[str, str],
    options: PreparationOptions,
    drop_counts: Counter[str],
    start_index: int = 0,
    id_prefix: str | None = None,
) -> Iterator[Row]:
    """Yield a row for each item recommended in `turns[start_index:]`, or for the text task one row with all turns.

    `common_fields` are copied to every row, and include `conversation_id` and `time`. Row ids start with `id_prefix`,
    which defaults to the `conversation_id`.
    """
    if options.task == "preference":
        raise InputError("task='preference' requires ratings, but this log contains conversations")
    id_prefix = id_prefix or common_fields["conversation_id"]
    messages = [create_message(turn.role, turn.text) for turn in turns]
    if options.task == "text":
        if any(message["role"] == "assistant" for message in messages):
            yield {"id": id_prefix, **common_fields, "messages": messages}
        else:
            drop_counts["no speaker is named assistant, agent or bot"] += 1
        return
    label_ids = list(dict.fromkeys(item_id for turn in turns[start_index:] for item_id in turn.item_ids))
    # Items are compared by normalized title, since one item can have two ids.
    item_keys = {item_id: normalize_title(titles[item_id]) or item_id for turn in turns for item_id in turn.item_ids}
    find_labels = create_label_finder([titles[item_id] for item_id in label_ids])
    offsets = list(accumulate((len(turn.text) + MESSAGE_OVERHEAD_CHARACTERS for turn in turns), initial=0))
    mentioned_keys: set[str] = set()
    for index, turn in enumerate(turns):
        candidate_ids = turn.item_ids if index >= start_index else ()
        for item_id in candidate_ids:
            if messages[index]["role"] == "user":
                drop_counts["item named by the user"] += 1
            elif index == 0:
                drop_counts[NO_CONTEXT_REASON] += 1
            elif item_keys[item_id] in mentioned_keys and not options.keep_repeats:
                drop_counts[REPEATED_ITEM_REASON] += 1
            else:
                context_start = _find_context_start(offsets, index)
                if context_start > 0:
                    drop_counts[TRUNCATED_CONTEXT_REASON] += 1
                example = {"messages": messages[context_start:index], "item_id": item_id, "response": turn.text}
                yield {"id": f"{id_prefix}-{index}-{item_id}", **common_fields, **example}
        mentioned_keys.update(item_keys[item_id] for item_id in turn.item_ids)
        if label_ids and not options.keep_repeats:
            mentioned_keys.update(item_keys[label_ids[label_index]] for label_index in find_labels(turn.text))


def _find_context_start(offsets: Sequence[int], index: int) -> int:
    """Return the index of the first context message of message `index`. `offsets` are the messages' character offsets.

    Old messages are dropped in strides of half of `MAX_CONTEXT_CHARACTERS`, so that consecutive rows share a prefix.
    The newest message is never dropped.
    """
    excess_length = max(0, offsets[index] - MAX_CONTEXT_CHARACTERS)
    min_offset = _round_up(excess_length, MAX_CONTEXT_CHARACTERS // 2)
    return min(bisect_left(offsets, min_offset), index - 1)


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def build_history_rows(
    events: Iterable[tuple[str, str, float]],
    titles: Mapping[str, str],
    options: PreparationOptions,
    drop_counts: Counter[str],
) -> Iterator[Row]:
    """Yield a row for each (user_id, item_id, time) in `events`, with the user's most recent titles as its context."""
    events_by_user: dict[str, set[tuple[float, str]]] = defaultdict(set)
    for user_id, item_id, time in events:
        if (time, item_id) in events_by_user[user_id]:
            drop_counts[DUPLICATE_EVENT_REASON] += 1
        events_by_user[user_id].add((time, item_id))
    untitled_ids: set[str] = set()
    for user_id, user_events in events_by_user.items():
        sorted_events = sorted(user_events)
        for time, item_id in sorted_events:
            history_end = bisect_left(sorted_events, (time, ""))  # excludes events with the same time
            history_start = _round_up(max(0, history_end - MAX_HISTORY_LENGTH), HISTORY_STRIDE)
            history_ids = [history_id for _, history_id in sorted_events[history_start:history_end]]
            history_keys = [normalize_title(titles[history_id]) for history_id in history_ids]
            if not history_ids:
                drop_counts[NO_CONTEXT_REASON] += 1
            elif not all(history_keys) or (options.task == "text" and not titles[item_id]):
                # A substitute for the title, such as the id, would change the row's text under the same row id.
                drop_counts[MISSING_TITLE_REASON] += 1
                untitled_ids.update(
                    required_id for required_id in (*history_ids, item_id) if not normalize_title(titles[required_id])
                )
            elif normalize_title(titles[item_id]) in history_keys and not options.keep_repeats:
                drop_counts[REPEATED_ITEM_REASON] += 1
            else:
                context = "\n".join(titles[history_id] for history_id in history_ids)
                if options.task == "text":
                    example = {"prompt": f"{context}\n", "response": titles[item_id]}
                else:
                    example = {"context": context, "item_id": item_id}
                yield {"id": f"{user_id}-{item_id}-{time}", "user_id": user_id, "time": time, **example}
    if untitled_ids:
        logger.warning(
            "prepare: %s rows are dropped because items %s have no title. "
            "To keep the rows, list these items in --items with their titles and active=false",
            f"{drop_counts[MISSING_TITLE_REASON]:,}",
            format_first_values(sorted(untitled_ids)),
        )


def build_rating_log(
    items: Iterable[tuple[str, ...]],
    ratings: Sequence[tuple[str, ...]],
    catalogue_name: str,
    options: PreparationOptions,
    default_like_threshold: int,
) -> InteractionLog:
    """Return the log of a rating dataset: labelled events for the preference task, and otherwise history rows.

    `items` are (item_id, title, genres separated by "|"). `ratings` are (user_id, item_id, rating, Unix time in
    seconds). `default_like_threshold` applies if `options.like` is None.
    """
    items_by_id = {
        item_id: {"item_id": item_id, "title": title, "description": genres.replace("|", ", ")}
        for item_id, title, genres in items
    }
    events = [
        (user_id, item_id, int(unix_time), rating)
        for user_id, item_id, rating, unix_time in ratings
        if item_id in items_by_id
    ]
    drop_counts: Counter[str] = Counter()
    if unknown_item_count := len(ratings) - len(events):
        drop_counts[f"item is not in {catalogue_name}"] = unknown_item_count
    catalogue = pa.Table.from_pylist(list(items_by_id.values()))
    if options.task == "preference" and events:
        table = pa.table(list(zip(*events, strict=True)), names=["user_id", "item_id", "time", "rating"])
        table = set_column(table, "time", table["time"].cast(TIMESTAMP_TYPE))
        return build_preference_log(table, catalogue, options, default_like_threshold, drop_counts)
    titles = {item_id: item["title"] for item_id, item in items_by_id.items()}
    rows = build_history_rows((event[:3] for event in events), titles, options, drop_counts)
    return InteractionLog(build_table(rows, TIMESTAMP_TYPE), catalogue, dict(drop_counts))


def build_preference_log(
    events: pa.Table,
    items: pa.Table,
    options: PreparationOptions,
    default_like_threshold: float | None,
    drop_counts: Counter[str],
) -> InteractionLog:
    """Label, deduplicate and filter `events`, which have columns user_id, item_id, time, and label or rating."""

    def filter_events(mask: np.ndarray, drop_reason: str) -> pa.Table:
        drop_counts[drop_reason] += int((~mask).sum())
        return events.filter(mask)

    like_threshold = default_like_threshold if options.like is None else options.like
    labels, label_rule = _compute_labels(events, like_threshold)
    events = set_column(events, "label", pa.array(labels))
    events = filter_events(labels != MISSING_LABEL, "rating or label is empty")

    events = events.sort_by(
        [("time", "ascending"), ("user_id", "ascending"), ("item_id", "ascending"), ("label", "descending")]
    )
    events = filter_events(_flag_first_occurrences(events, ["user_id", "item_id", "time"]), DUPLICATE_EVENT_REASON)
    if not options.keep_repeats:
        is_first_rating = _flag_first_occurrences(events, ["user_id", "item_id"])
        events = filter_events(is_first_rating, "the user had rated the item before")
    event_counts = np.minimum(_count_occurrences(events["user_id"]), _count_occurrences(events["item_id"]))
    events = filter_events(
        event_counts >= options.least_events,
        f"the user or the item has fewer than {options.least_events} events (--least-events)",
    )

    notes = []
    if len(events):
        likes = events["label"].to_numpy()
        if likes.min() == likes.max():
            raise InputError(f"{label_rule}, so {'every' if likes[0] else 'no'} event is a like; see option 'like'")
        notes.append(f"{label_rule}: {likes.mean():.0%} of the events")
    items = items.filter(pc.is_in(items["item_id"], events["item_id"].unique()))
    has_title = normalize_ids(items["title"]).is_valid()
    if untitled_ids := items["item_id"].filter(pc.invert(has_title)).to_pylist():
        notes.append(f"Items without a title have their id as the title: {format_first_values(untitled_ids)}")
        items = set_column(
            items, "title", pc.if_else(has_title, pa.array(get_text_values(items, "title")), items["item_id"])
        )
    return InteractionLog(events, items, dict(+drop_counts), notes, is_preference=True)


def _compute_labels(events: pa.Table, like_threshold: float | None) -> tuple[np.ndarray, str]:
    """Return the binary label of each event, or `MISSING_LABEL`, and a description of the labelling rule."""
    if "label" in events.column_names and like_threshold is None:
        return parse_labels(events["label"], "the log"), "Likes are read from the label column"
    if "rating" not in events.column_names:
        raise InputError("option 'like' requires a rating column; map one, as in --columns rating=Stars")
    ratings = parse_numeric_column(events, "rating", "the log")
    is_rated = np.isfinite(ratings)
    if like_threshold is None:
        message = "option 'like' is required: the lowest rating that counts as a like"
        if is_rated.any():
            message += f"; the ratings range from {ratings[is_rated].min():g} to {ratings[is_rated].max():g}"
        raise InputError(message)
    labels = np.where(is_rated, ratings >= like_threshold, MISSING_LABEL)
    return labels.astype(np.int8), f"A like is a rating of {like_threshold:g} or more"


def _flag_first_occurrences(events: pa.Table, key_columns: list[str]) -> np.ndarray:
    """Return a mask of the first event with each combination of values in `key_columns`."""
    indices = np.arange(len(events))
    groups = events.select(key_columns).append_column("index", [indices]).group_by(key_columns)
    first_indices = groups.aggregate([("index", "min")])["index_min"]
    return np.isin(indices, first_indices.to_numpy())


def _count_occurrences(ids: pa.ChunkedArray) -> np.ndarray:
    """Return, for each element of `ids`, the number of elements that equal it."""
    codes = factorize_values(ids)
    return np.bincount(codes)[codes]


def add_omitted_items(items: pa.Table, log: pa.Table) -> pa.Table:
    """Return `items` with an inactive row for each item of `log` that it lacks, with the log's title if it has one.

    If `log` references none of `items`, nothing is added: that indicates a wrong catalogue or column mapping.
    """
    titles = _find_omitted_titles(items, log.take(pc.sort_indices(log["time"])))
    if not titles:
        return items
    logger.warning(
        "prepare: the catalogue omits %s of the log's items, which are marked inactive: %s",
        f"{len(titles):,}",
        format_first_values(list(titles)),
    )
    items = set_column(items, "title", pa.array(get_text_values(items, "title"), pa.string()))
    if "active" not in items.column_names:
        items = items.append_column("active", pa.repeat(True, len(items)))
    elif not pa.types.is_boolean(items["active"].type):
        items = set_column(items, "active", pa.array(get_text_values(items, "active"), pa.string()))
    omitted_items = {
        "item_id": list(titles),
        "title": pa.array([title or None for title in titles.values()], pa.string()),
        "active": pa.repeat(False, len(titles)).cast(items["active"].type),
    }
    return pa.concat_tables([items, pa.table(omitted_items)], promote_options="permissive")


def _find_omitted_titles(items: pa.Table, log: pa.Table) -> dict[str, str]:
    """Return the title of each omitted item by id. As without a catalogue, a title's first spelling is its id."""
    known_ids = set(get_text_values(items, "item_id"))
    log_titles = [" ".join(title.split()) for title in get_text_values(log, "title")]
    if "item_id" in log.column_names:
        log_ids = get_text_values(log, "item_id")
        titles = dict.fromkeys(log_ids, "") | {
            item_id: title for item_id, title in zip(log_ids, log_titles, strict=True) if title
        }
        has_known_item = not known_ids.isdisjoint(titles)
    else:
        known_keys = set(map(normalize_title, get_text_values(items, "title"))) - {""}
        spellings = {normalize_title(title): title for title in reversed(dict.fromkeys(log_titles))}
        titles = {title: title for key, title in spellings.items() if key not in known_keys}
        has_known_item = not known_keys.isdisjoint(spellings)
    omitted_ids = sorted(titles.keys() - known_ids - {""}) if has_known_item else []
    return {item_id: titles[item_id] for item_id in omitted_ids}
