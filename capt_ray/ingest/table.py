"""The `table` format: conversion of a user's log that has one row per example, per message or per event.

A `mapping` is a dict from standard column name to the name of the source column. `titles` maps item ids to titles.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.commands import PrepareConfig
from capt_ray.config.options import CATALOGUE_COLUMNS, LOG_COLUMNS, RATING_COLUMNS, PreparationOptions
from capt_ray.data.catalogue import Catalogue, get_titles_by_id
from capt_ray.data.chats import create_message, detect_text_fields, parse_messages, parse_text_row, read_text_cells
from capt_ray.data.column_mapping import (
    add_path_columns,
    apply_column_mapping,
    get_unique_column_name,
    resolve_source_columns,
    validate_column_mapping,
)
from capt_ray.data.columns import InvalidRowError, find_column_name, get_text_values, normalize_ids, set_column
from capt_ray.data.json_lines import build_text_column
from capt_ray.data.rows import Rows
from capt_ray.data.timestamps import parse_times, to_numeric_times
from capt_ray.data.titles import create_label_finder, normalize_title
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import (
    InteractionLog,
    Row,
    Turn,
    add_omitted_items,
    build_conversation_rows,
    build_history_rows,
    build_preference_log,
    build_table,
)
from capt_ray.ingest.schema_detection import (
    ITEM_COLUMNS,
    NULL_MARKERS,
    detect_schema,
    parse_id_column,
    resolve_rating_columns,
)

# Keys of `InteractionLog.drop_counts`.
LEAKED_LABEL_REASON = "item already named (--keep-repeats keeps such rows)"
AMBIGUOUS_USER_REASON = "several users share the conversation_id, and a reply has none of their user_ids"
# If at most this fraction of consecutive messages have equal times, the times determine the order of the log.
MAX_TIE_FRACTION = 0.1
MAX_SAMPLE_CHARACTERS = 40
MAX_LISTED_SPEAKERS = 8
VALIDATED_ROW_COUNT = 1000


def convert_table(rows: Rows, items: Rows | None, config: PrepareConfig) -> InteractionLog:
    """Convert the log `rows` and its optional catalogue `items`. Raise `InputError` if no row remains."""
    requested_item_mapping = config.items_columns or config.columns
    rows = add_path_columns(rows, config.columns.values())
    if items:
        items = add_path_columns(items, requested_item_mapping.values())
        validate_column_mapping(config.items_columns, [items])
    validate_column_mapping(config.columns, [rows, items] if items and not config.items_columns else [rows])
    convert_rows = _convert_ratings if config.task == "preference" else _convert_interactions
    log, mapping = convert_rows(rows, items, config)
    if not len(log.rows):
        lines = [
            f"{rows.name} produces no rows: {log.format_drop_counts() or 'it is empty'}.",
            f"Log: {_describe_mapping(rows, mapping)}.",
        ]
        if items:
            item_mapping = _resolve_item_columns(items, requested_item_mapping)
            lines.append(f"Catalogue: {_describe_mapping(items, item_mapping)}.")
            lines.append("--columns maps the log's columns, and --items-columns the catalogue's.")
        raise InputError("\n".join(lines))
    return log


def _convert_ratings(rows: Rows, items: Rows | None, config: PrepareConfig) -> tuple[InteractionLog, dict[str, str]]:
    """Return the log for the preference task, and the column mapping of `rows`."""
    drop_counts: Counter[str] = Counter()
    mapping = resolve_rating_columns(rows, config)
    table, catalogue = _read_log(rows, items, config, mapping, "events", drop_counts)
    events = _drop_incomplete_rows(table, ("time", "user_id", "item_id"), drop_counts)
    log = build_preference_log(events, catalogue, config, None, drop_counts)
    return replace(log, notes=[*_build_notes(table, "events", mapping), *log.notes]), mapping


def _convert_interactions(
    rows: Rows, items: Rows | None, config: PrepareConfig
) -> tuple[InteractionLog, dict[str, str]]:
    """Return the log for the recommend or text task, and the column mapping of `rows`."""
    drop_counts: Counter[str] = Counter()
    mapping, row_type, task = detect_schema(rows, config)
    table, catalogue = _read_log(rows, items, config, mapping, row_type, drop_counts)
    titles = get_titles_by_id(catalogue) if catalogue else {}

    options = PreparationOptions.parse(config.get_values(PreparationOptions) | {"task": task})
    time_type = table["time"].type
    notes = _build_notes(table, row_type, mapping)
    if row_type == "messages":
        table = _drop_incomplete_rows(table, ("conversation_id", "role"), drop_counts)
        table = build_table(_build_message_rows(table, titles, options, drop_counts), time_type)
    elif row_type == "events":
        table = _drop_incomplete_rows(table, ("time", "user_id", "item_id"), drop_counts)
        events = zip(
            get_text_values(table, "user_id"),
            get_text_values(table, "item_id"),
            to_numeric_times(table["time"]),
            strict=True,
        )
        table = build_table(build_history_rows(events, titles, options, drop_counts), time_type)
    else:
        required_columns = ("time", "context", "item_id") if task == "recommend" else ("time",)
        table = _drop_incomplete_rows(table, required_columns, drop_counts)
        if task == "text":
            table = _convert_to_text_examples(table, titles)
        elif not config.keep_repeats:
            table = remove_leaked_labels(table, titles, drop_counts)
        _validate_examples(table, task, rows, mapping)
        _validate_unique_ids(table, rows.name, mapping)
    return InteractionLog(table, catalogue if task == "recommend" else None, dict(+drop_counts), notes), mapping


def _read_log(
    rows: Rows,
    items: Rows | None,
    config: PrepareConfig,
    mapping: dict[str, str],
    row_type: str,
    drop_counts: Counter[str],
) -> tuple[pa.Table, pa.Table | None]:
    """Return `rows` with standard column names and parsed values, and the catalogue, or None without an item column."""
    standard_columns = (*LOG_COLUMNS, *RATING_COLUMNS) if config.task == "preference" else LOG_COLUMNS
    table = apply_column_mapping(rows.read_table(), mapping, standard_columns)
    table = set_column(table, "time", parse_times(table["time"], config.date_order, f"{rows.name} ({mapping['time']})"))
    for name in {"conversation_id", "user_id", "item_id", "title"} & mapping.keys():
        table = set_column(table, name, parse_id_column(table[name], name, f"{rows.name} ({mapping[name]})"))
    for name in mapping.keys() & RATING_COLUMNS:
        is_null_marker = pc.is_in(normalize_ids(table[name]), NULL_MARKERS)
        table = set_column(table, name, pc.if_else(is_null_marker, None, table[name]))
    if not mapping.keys() & ITEM_COLUMNS:
        return table, None
    if items:
        return _join_catalogue(table, items, config.items_columns or config.columns, row_type, drop_counts)
    return _derive_catalogue(table)


def _drop_incomplete_rows(table: pa.Table, required_columns: tuple[str, ...], drop_counts: Counter[str]) -> pa.Table:
    """Drop the rows with an empty value in any of the `required_columns` that `table` has."""
    for name in required_columns:
        if name in table.column_names:
            values = table[name] if name == "time" else normalize_ids(table[name])
            complete_rows = table.filter(values.is_valid())
            drop_counts[f"{name} is empty"] += len(table) - len(complete_rows)
            table = complete_rows
    return table


# Catalogues


def _derive_catalogue(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return `table` with an `item_id` column, and a catalogue with each item's most recent title and description.

    Without an `item_id` column, an item's id is the earliest spelling of its title, so appended rows do not change it.
    """
    if "item_id" not in table.column_names:
        ids_by_key: dict[str, str | None] = {}
        sorted_titles = table.select(["time", "title"]).sort_by([("time", "ascending"), ("title", "ascending")])
        for title in dict.fromkeys(get_text_values(sorted_titles, "title")):
            ids_by_key.setdefault(normalize_title(title), " ".join(title.split()) or None)
        item_ids = pa.array(
            [ids_by_key[normalize_title(title)] for title in get_text_values(table, "title")], pa.string()
        )
        table = table.append_column("item_id", item_ids).drop_columns("title")
    attribute_names = [name for name in ("title", "description") if name in table.column_names]
    item_rows = pa.table({name: normalize_ids(table[name]) for name in ("item_id", *attribute_names)})
    item_rows = item_rows.take(pc.sort_indices(table["time"])).filter(pc.field("item_id").is_valid())
    items = item_rows.group_by("item_id", use_threads=False).aggregate([(name, "last") for name in attribute_names])
    items = items.rename_columns([name.removesuffix("_last") for name in items.column_names]).sort_by("item_id")
    titles = pc.coalesce(items["title"], items["item_id"]) if "title" in attribute_names else items["item_id"]
    return table, set_column(items, "title", titles)


def _resolve_item_columns(items: Rows, requested_mapping: Mapping[str, str]) -> dict[str, str]:
    """Return the column mapping of the catalogue `items`. `item_id` defaults to the `id` column, then to the title."""
    mapping = resolve_source_columns(("id", *CATALOGUE_COLUMNS), items.columns, requested_mapping)
    id_column = mapping.pop("id", None)
    if "title" not in mapping:
        return mapping
    return {"item_id": id_column or mapping["title"]} | mapping


def _join_catalogue(
    table: pa.Table, items: Rows, requested_mapping: Mapping[str, str], row_type: str, drop_counts: Counter[str]
) -> tuple[pa.Table, pa.Table]:
    """Look up the item of each row in `items`, by id or else by title. Return the matched rows and the catalogue."""
    item_table = apply_column_mapping(
        items.read_table(), _resolve_item_columns(items, requested_mapping), CATALOGUE_COLUMNS
    )
    catalogue = Catalogue.from_rows(Rows.from_table(items.name, item_table))
    if "item_id" in table.column_names:
        catalogue.validate_id_format(table["item_id"], "the log")
    item_table = add_omitted_items(set_column(item_table, "item_id", normalize_ids(item_table["item_id"])), table)
    ambiguous_count = 0
    if "item_id" in table.column_names:
        references = table["item_id"]
        item_ids = pc.if_else(pc.is_in(references, item_table["item_id"]), references, None)
    else:
        references = normalize_ids(table["title"])
        ids_by_title = defaultdict(list)
        for title, item_id in zip(
            get_text_values(item_table, "title"), get_text_values(item_table, "item_id"), strict=True
        ):
            ids_by_title[normalize_title(title)].append(item_id)
        row_matches = [
            ids_by_title[normalize_title(title)] if title.strip() else [] for title in get_text_values(table, "title")
        ]
        item_ids = pa.array([matches[0] if len(matches) == 1 else None for matches in row_matches], pa.string())
        ambiguous_count = sum(len(matches) > 1 for matches in row_matches)
        drop_counts["several items have the title"] += ambiguous_count
    drop_counts["item is not in the catalogue"] += item_ids.null_count - references.null_count - ambiguous_count
    table = set_column(table, "item_id", item_ids)
    # A message with an unmatched item is not dropped, because it is context for later messages.
    if row_type != "messages":
        table = table.filter(pc.or_(item_ids.is_valid(), references.is_null()))
    return table, item_table


# Logs with one row per example


def remove_leaked_labels(table: pa.Table, titles: dict[str, str], drop_counts: Counter[str]) -> pa.Table:
    """Truncate each context before the first message that mentions the row's item, so that the label cannot be copied.

    Logs often store the complete conversation. A row is dropped if that message is the first one, or is the user's.
    """
    column = "context" if "context" in table.column_names else "messages"
    contexts = table[column].to_pylist()
    label_finders = {}
    mask = [True] * len(table)
    truncated_count = 0
    for row_index, item_id in enumerate(get_text_values(table, "item_id")):
        if item_id not in label_finders:
            label_finders[item_id] = create_label_finder([titles[item_id]])
        find_label = label_finders[item_id]
        context = contexts[row_index]
        try:
            messages = parse_messages(context) if column == "messages" else _parse_transcript(str(context))
        except InvalidRowError:  # the command that reads the row skips it
            continue
        mention_index = next((index for index, message in enumerate(messages) if find_label(message["content"])), None)
        if mention_index is None:
            continue
        if mention_index == 0 or messages[mention_index]["role"] == "user":
            mask[row_index] = False
            continue
        prefix = messages[:mention_index]
        contexts[row_index] = prefix if column == "messages" else "\n".join(message["content"] for message in prefix)
        truncated_count += 1
    drop_counts[LEAKED_LABEL_REASON] += mask.count(False)
    drop_counts["the end of a conversation, from the reply that names its item"] += truncated_count
    if truncated_count:
        table = set_column(table, column, build_text_column(contexts))
    return table.filter(pa.array(mask, pa.bool_()))


def _parse_transcript(text: str) -> list[dict[str, str]]:
    """Return each line of `text` as a message whose role is the text before the first colon."""
    return [create_message(line.partition(":")[0], line) for line in text.split("\n")]


def _convert_to_text_examples(table: pa.Table, titles: dict[str, str]) -> pa.Table:
    """Use the context as the prompt if there is none, and then the item's title as the response if there is none."""
    new_names = (
        {"item_id": get_unique_column_name("item_id", table.column_names)} if "item_id" in table.column_names else {}
    )
    if not detect_text_fields(table.column_names) & {"prompt", "instruction"}:
        if "response" not in detect_text_fields(table.column_names) and titles:
            table = table.append_column(
                "response", [[titles.get(item_id) for item_id in get_text_values(table, "item_id")]]
            )
        if "response" in detect_text_fields(table.column_names):
            new_names |= {name: "prompt" for name in ("messages", "context") if name in table.column_names}
    return table.rename_columns(new_names)


def _validate_examples(table: pa.Table, task: str, rows: Rows, mapping: dict[str, str]) -> None:
    """Raise `InputError` if the first `VALIDATED_ROW_COUNT` rows are all invalid. Later commands skip invalid rows."""
    if task != "text" and "context" in table.column_names:
        return
    last_error = None
    for record in read_text_cells(table[:VALIDATED_ROW_COUNT]):
        try:
            if task == "text":
                parse_text_row(record)
            else:
                parse_messages(record.get("messages"))
            return
        except InvalidRowError as error:
            last_error = error
    if last_error:
        raise InputError(f"{rows.name} has no valid row: {last_error}.\nLog: {_describe_mapping(rows, mapping)}.")


def _validate_unique_ids(table: pa.Table, source_name: str, mapping: dict[str, str]) -> None:
    if "id" in mapping and len(table):
        try:
            Rows.from_table(source_name, table.select(["id"])).validate_unique_column("id")
        except InputError as error:
            raise InputError(
                f"{error}.\nAdd conversation_id={mapping['id']} to --columns if that column identifies the "
                "conversation; otherwise add id= to unmap it"
            ) from None


# Logs with one row per message


def _build_message_rows(
    table: pa.Table, titles: dict[str, str], options: PreparationOptions, drop_counts: Counter[str]
) -> Iterator[Row]:
    """Group the messages in `table` into conversations, sort each conversation, and yield its rows."""
    roles, texts, item_ids, user_ids = (get_text_values(table, name) for name in ("role", "text", "item_id", "user_id"))
    times = to_numeric_times(table["time"])
    sort_keys = (
        to_numeric_times(parse_times(table["turn"], "auto", "column turn")) if "turn" in table.column_names else times
    )
    indices_by_conversation = defaultdict(list)
    for index, conversation_id in enumerate(get_text_values(table, "conversation_id")):
        indices_by_conversation[conversation_id].append(index)
    role_mapping = {role: create_message(role, "")["role"] for role in set(roles)}
    standard_roles = [role_mapping[role] for role in roles]
    known_user_ids = {user_id for user_id, role in zip(user_ids, standard_roles, strict=True) if role == "user"}
    groups_by_conversation = {
        conversation_id: _group_by_owner(indices, standard_roles, user_ids, known_user_ids)
        for conversation_id, indices in indices_by_conversation.items()
    }
    is_newest_first = options.newest_first
    if is_newest_first is None:
        all_groups = (indices for groups in groups_by_conversation.values() for indices in groups.values())
        is_newest_first = _is_newest_first(all_groups, sort_keys, texts)

    conversations: list[tuple[str, str, list[int]]] = []
    for conversation_id, indices_by_owner in groups_by_conversation.items():
        if len(indices_by_owner) > 1 and "" in indices_by_owner:
            sorted_indices = _sort_messages(indices_by_conversation[conversation_id], times, is_newest_first)
            indices_by_owner = _attribute_replies(sorted_indices, indices_by_owner)
            drop_counts[AMBIGUOUS_USER_REASON] += 0 if indices_by_owner else len(sorted_indices)
        conversations += [(conversation_id, owner_id, indices) for owner_id, indices in indices_by_owner.items()]

    for conversation_id, owner_id, indices in conversations:
        valid_times = [times[index] for index in indices if times[index] is not None]
        if not valid_times:
            drop_counts["time is empty"] += len(indices)
            continue
        turns = _build_turns(_sort_messages(indices, sort_keys, is_newest_first), roles, texts, item_ids)
        common_fields: Row = {"conversation_id": conversation_id}
        if "user_id" in table.column_names:
            common_fields["user_id"] = owner_id or next((user_ids[index] for index in indices if user_ids[index]), None)
        common_fields["time"] = max(valid_times)
        id_prefix = f"{conversation_id}/{owner_id}" if owner_id else conversation_id
        yield from build_conversation_rows(common_fields, turns, titles, options, drop_counts, id_prefix=id_prefix)


def _build_turns(sorted_indices: list[int], roles: list[str], texts: list[str], item_ids: list[str]) -> list[Turn]:
    """Return the turns of one conversation. A message that mentions several items has one row per item, merged here."""
    turns: list[Turn] = []
    for index in sorted_indices:
        role = roles[index]
        text = texts[index].strip()
        turn_item_ids = [item_ids[index]] if item_ids[index] else []
        if turn_item_ids and turns and (turns[-1].role, turns[-1].text) == (role, text):
            turn_item_ids = [*turns.pop().item_ids, *turn_item_ids]
        turns.append(Turn(role, text, list(dict.fromkeys(turn_item_ids))))
    return turns


def _group_by_owner(
    indices: list[int], roles: list[str], user_ids: list[str], known_user_ids: set[str]
) -> dict[str, list[int]]:
    """Group the row `indices` of one conversation_id by owner, the user whose conversation a message belongs to.

    The key "" has the messages without an owner, or all messages if there are fewer than two owners.

    A user_id that occurs with only one non-user role identifies that speaker, such as an agent, and is not an owner
    unless it is in `known_user_ids`. Non-standard roles count as user roles if the conversation has an assistant;
    otherwise only the role of its first message does.
    """
    roles_by_user = defaultdict(set)
    for user_id, role in {(user_ids[index], roles[index]) for index in indices if user_ids[index]}:
        roles_by_user[user_id].add(role)
    all_roles = {roles[index] for index in indices}
    candidate_roles = all_roles if "assistant" in all_roles else {roles[indices[0]]}
    user_roles = candidate_roles - {"assistant", "system", "tool"}
    owner_ids = {
        user_id
        for user_id, used_roles in roles_by_user.items()
        if user_id in known_user_ids or len(used_roles) > 1 or used_roles & user_roles
    }
    if len(owner_ids) < 2:
        return {"": indices}
    indices_by_owner = defaultdict(list)
    for index in indices:
        owner_id = user_ids[index] if user_ids[index] in owner_ids else ""
        indices_by_owner[owner_id].append(index)
    return indices_by_owner


def _attribute_replies(sorted_indices: list[int], indices_by_owner: dict[str, list[int]]) -> dict[str, list[int]]:
    """Assign each message without an owner to the owner of the previous one. Return {} if that is ambiguous."""
    owner_by_index = {index: owner_id for owner_id, indices in indices_by_owner.items() for index in indices}
    owner_ids = [owner_by_index[index] for index in sorted_indices]
    has_concurrent_users = any(first and second and first != second for first, second in pairwise(owner_ids))
    if has_concurrent_users or not owner_ids[0]:
        return {}
    groups = defaultdict(list)
    last_owner_id = ""
    for index in sorted_indices:
        last_owner_id = owner_by_index[index] or last_owner_id
        groups[last_owner_id].append(index)
    return {owner_id: sorted(indices) for owner_id, indices in groups.items()}


def _sort_messages(indices: list[int], sort_keys: Sequence[float | None], is_newest_first: bool) -> list[int]:
    """Sort the row `indices` stably by `sort_keys`, after reversing them if `is_newest_first`.

    A row whose key is None takes the key of the preceding row.
    """
    filled_keys = {}
    last_key = -1e30
    for index in reversed(indices) if is_newest_first else indices:
        if (key := sort_keys[index]) is not None:
            last_key = key
        filled_keys[index] = last_key
    return sorted(filled_keys, key=filled_keys.__getitem__)


def _is_newest_first(conversations: Iterable[list[int]], sort_keys: Sequence[float | None], texts: list[str]) -> bool:
    """Return whether the log is in descending order. Raise `InputError` if it is, but the order of ties is unknown."""

    def count_transitions(indices: Iterable[int]) -> Counter[str]:
        """Count the pairs of consecutive distinct messages whose sort keys are ascending, descending and tied."""
        messages = [(key, texts[index]) for index in indices if (key := sort_keys[index]) is not None]
        counts: Counter[str] = Counter()
        for (key, text), (next_key, next_text) in pairwise(messages):
            if next_key > key:
                counts["ascending"] += 1
            elif next_key < key:
                counts["descending"] += 1
            elif (key, text) != (next_key, next_text):
                counts["tied"] += 1
        return counts

    conversation_counts = sum(map(count_transitions, conversations), Counter())
    if conversation_counts["ascending"] or conversation_counts["descending"]:
        order_counts = conversation_counts
    else:
        order_counts = count_transitions(range(len(sort_keys)))
    is_descending = order_counts["descending"] > 2 * order_counts["ascending"]
    if is_descending and conversation_counts["tied"] > MAX_TIE_FRACTION * conversation_counts.total():
        raise InputError(
            "the log is sorted newest first, and many messages of one conversation have the same time.\n"
            "Add --newest-first if those messages are also in reverse order, and --no-newest-first if not; "
            "or map a column to turn."
        )
    return is_descending


# Notes and error messages


def _build_notes(table: pa.Table, row_type: str, mapping: dict[str, str]) -> list[str]:
    """Return notes on how the log was interpreted, where the user may expect otherwise."""
    notes = ["Columns: " + ", ".join(f"{name}={source}" for name, source in mapping.items())]
    if not pa.types.is_timestamp(table["time"].type):
        notes.append("The times are not dates, so only their order is used")
    ignores_ratings = row_type == "events" and not mapping.keys() & RATING_COLUMNS
    if ignores_ratings and (rating_column := find_column_name("rating", table.column_names)):
        notes.append(
            f"Column {rating_column!r} is ignored, so every event is used regardless of its rating; "
            "see --task preference"
        )
    if row_type == "messages":
        speakers = sorted(set(get_text_values(table, "role")) - {""})
        descriptions = []
        for speaker in speakers[:MAX_LISTED_SPEAKERS]:
            is_user = create_message(speaker, "")["role"] == "user"
            descriptions.append(f"{speaker} as {'user' if is_user else 'a recommender'}")
        if len(speakers) > MAX_LISTED_SPEAKERS:
            descriptions.append("...")
        notes.append(f"Speakers: {', '.join(descriptions)}")
    return notes


def _describe_mapping(rows: Rows, mapping: dict[str, str]) -> str:
    """Return the source column of each standard column in `mapping`, with its first non-empty value in `rows`."""
    descriptions = []
    for name, source in mapping.items():
        values = (value for table in rows.iterate_tables([source]) for value in table[source].to_pylist())
        sample = next((text for value in values if value is not None and (text := str(value)).strip()), None)
        content = "which is empty" if sample is None else f"such as {sample[:MAX_SAMPLE_CHARACTERS]!r}"
        descriptions.append(f"{name} from column {source!r}, {content}")
    return "; ".join(descriptions)
