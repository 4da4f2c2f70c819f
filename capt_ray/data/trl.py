"""Converts rows to the formats of TRL's SFTTrainer: `prompt` and `completion`, or `messages`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from capt_ray.data.catalogue import Catalogue
from capt_ray.data.chats import (
    TEXT_FIELD_COLUMNS,
    Message,
    TextPair,
    create_message,
    detect_text_fields,
    find_text_columns,
    format_output,
    format_transcript,
    has_recommendation_columns,
    is_scored,
    normalize_tool_calls,
    parse_cell,
    parse_messages,
    parse_text_row,
    read_field_cells,
    read_text_cells,
    to_chat,
)
from capt_ray.data.column_mapping import get_unique_column_name
from capt_ray.data.columns import (
    InvalidRowError,
    catch_invalid_row,
    get_text_values,
    normalize_column_name,
    unify_schemas,
)
from capt_ray.data.files import Part
from capt_ray.data.json_values import build_array, infer_field, is_from_json
from capt_ray.data.rows import Rows, read_part
from capt_ray.errors import InputError

# TRL would interpret these columns as another dataset format, or as the training text.
RESERVED_COLUMNS = (
    *("prompt", "completion", "messages", "conversations", "text"),
    *("chosen", "rejected", "input_ids", "labels", "label", "image", "images"),
)


def convert_to_trl(rows: Rows, catalogue: Catalogue | None, flatten_chats: bool) -> Rows:
    """Return `rows` with TRL's columns instead of their text columns.

    If any row is a chat, every row becomes one, unless `flatten_chats` is set.
    """
    text_types = {type(text) for table in rows.iterate_tables() for text in _parse_rows(table, catalogue)}
    if text_types == {InvalidRowError}:
        raise InputError(
            f"{rows.name} has no row that can be exported: {_parse_rows(next(rows.iterate_tables()), catalogue)[0]}"
        )
    as_chats = list in text_types and not flatten_chats
    parts: list[Part] = [partial(_read_converted, part, rows, catalogue, as_chats) for part in rows.parts]
    return Rows(rows.name, unify_schemas(table.schema for part in parts for table in part([])), parts)


def _read_converted(
    part: Part, rows: Rows, catalogue: Catalogue | None, as_chats: bool, _: list[str]
) -> Iterator[pa.Table]:
    """Yield the converted tables of `part`, without invalid rows, which a random selection may contain."""
    for source_table in read_part(part, rows.schema, rows.name):
        results = _parse_rows(source_table, catalogue)
        if not as_chats:
            results = [catch_invalid_row(_flatten_chat, text) for text in results]
        table = source_table.filter([not isinstance(text, InvalidRowError) for text in results])
        if not (texts := [text for text in results if not isinstance(text, InvalidRowError)]):
            continue
        columns: dict[str, list[Any]]
        if as_chats:
            columns = {"messages": list(map(_restore_messages, _read_json_chats(table), texts))}
        else:
            pairs = list(map(_flatten_chat, texts))
            columns = {"prompt": [pair.prompt for pair in pairs], "completion": [pair.response for pair in pairs]}
        fields = [infer_field(name, values) for name, values in columns.items()]
        arrays = [build_array(columns[field.name], field.type) for field in fields]
        replaced_names = set(_list_replaced_columns(table.column_names)) - _list_shadowed_columns(table)
        for field in (column for column in table.schema if column.name not in replaced_names):
            used_names = [*table.column_names, *(added_field.name for added_field in fields)]
            fields.append(
                field.with_name(get_unique_column_name(field.name, used_names))
                if field.name in RESERVED_COLUMNS
                else field
            )
            arrays.append(table[field.name])
        yield pa.table(arrays, schema=pa.schema(fields))


def _read_json_chats(table: pa.Table) -> list[Any]:
    """Return each row's `messages` if they were read from JSON. In other files, a null key may be only padding."""
    if "messages" not in table.column_names or not is_from_json(table.schema.field("messages")):
        return [None] * len(table)
    return [catch_invalid_row(parse_cell, cell, "messages") for cell in table["messages"].to_pylist()]


def _restore_messages(original: object, text: TextPair | list[Message]) -> list[Message]:
    """Return `text` as a chat, with those messages of `original` that it was read from and that TRL can read."""
    chat = to_chat(text)
    parsed_chat = catch_invalid_row(parse_messages, original)
    if (
        not isinstance(original, list)
        or isinstance(parsed_chat, InvalidRowError)
        or chat[: len(original)] != parsed_chat
    ):
        return chat
    restored = [
        message if message.get("role") == normalised["role"] and "value" not in message else normalised
        for message, normalised in zip(original, parsed_chat, strict=True)
    ]
    return restored + chat[len(original) :]


def _list_replaced_columns(columns: list[str]) -> list[str]:
    """Return the `columns` that TRL's columns replace."""
    if has_recommendation_columns(columns):
        return [
            name
            for name in columns
            if normalize_column_name(name) in ("context", "response", *TEXT_FIELD_COLUMNS["messages"])
        ]
    fields = detect_text_fields(columns)
    retained_names = {"tools"}
    if "messages" in fields and not ("response" in fields and fields & {"prompt", "instruction"}):
        retained_names = set(map(normalize_column_name, columns)) - {
            *TEXT_FIELD_COLUMNS["messages"],
            "system",
        }  # only the chats are read
    return [name for name in find_text_columns(columns) if normalize_column_name(name) not in retained_names]


def _list_shadowed_columns(table: pa.Table) -> set[str]:
    """Return the text columns that are non-empty in some row, but that `parse_text_row` ignores in favour of others."""
    if has_recommendation_columns(table.column_names):
        return set()
    shadowed: set[str] = set()
    for cells in read_text_cells(table):
        if "response" in cells and "completion" in cells:
            shadowed.add("completion")
        if "prompt" in cells and cells.keys() & TEXT_FIELD_COLUMNS["response"]:
            shadowed |= cells.keys() & TEXT_FIELD_COLUMNS["messages"]
    return {name for name in table.column_names if normalize_column_name(name) in shadowed}


def _parse_rows(table: pa.Table, catalogue: Catalogue | None) -> list[TextPair | list[Message] | InvalidRowError]:
    if not has_recommendation_columns(table.column_names):
        return [catch_invalid_row(parse_text_row, cells) for cells in read_text_cells(table)]
    titles = (
        catalogue.items["title"].take(catalogue.look_up_ids(table["item_id"])) if catalogue else pa.nulls(len(table))
    )
    columns = (
        get_text_values(table, "context"),
        read_field_cells(table, "messages"),
        get_text_values(table, "response"),
        titles.to_pylist(),
    )
    return [catch_invalid_row(_parse_recommendation, *cells) for cells in zip(*columns, strict=True)]


def _parse_recommendation(context: str, messages: object, response: str, title: str | None) -> TextPair | list[Message]:
    if not (completion := response.strip() or title):
        raise InvalidRowError("the row has no response and no item title; pass the catalogue with --items")
    return (
        TextPair(f"{context}\n", completion)
        if context.strip()
        else [*parse_messages(messages), create_message("assistant", completion)]
    )


def _flatten_chat(text: TextPair | list[Message] | InvalidRowError) -> TextPair:
    """Return the last scored turn as the response, with reasoning and tool calls written out."""
    if isinstance(text, InvalidRowError):
        raise text
    if isinstance(text, TextPair):
        return text
    if not (scored_indices := [index for index, message in enumerate(text) if is_scored(message)]):
        raise InvalidRowError("no assistant turn is scored")
    *context, response = (
        create_message("assistant", format_output(normalize_tool_calls(message)))
        if message["role"] == "assistant"
        else message
        for message in text[: scored_indices[-1] + 1]
    )
    return TextPair(format_transcript([*context, create_message("assistant", "")]), response["content"])
