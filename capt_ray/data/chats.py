"""Parses chats, instructions and tool calls in the OpenAI, ShareGPT, Alpaca and TRL formats."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import pyarrow as pa

from capt_ray.data.columns import InvalidRowError, get_text_values, normalize_column_name
from capt_ray.data.json_values import DECODER, dump_json, is_from_json

Message = dict[str, Any]
ToolCall = dict[str, Any]
ROLE_ALIASES = {
    **dict.fromkeys(
        ("human", "customer", "client", "visitor", "seeker", "guest", "end-user", "end_user", "end user"), "user"
    ),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", "bot", "agent", "recommender"), "assistant"),
    "function_call": "assistant",
    "observation": "tool",
    "developer": "system",
}
# Each field of a text row and the columns that can provide it, in order of precedence.
TEXT_FIELD_COLUMNS = {
    "messages": ("messages", "conversations"),
    "prompt": ("prompt",),
    "response": ("response", "completion"),
    "instruction": ("instruction",),
}
# Columns with generic names, which are read only if the column that is their key is present.
COMPANION_COLUMNS = {"instruction": ("input", "context", "output", "system", "history"), "conversations": ("system",)}
# Message keys that can contain reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
MESSAGE_KEYS = "|".join(["role", "content", "from", "value", "tool_calls", *REASONING_KEYS])
SERIALIZED_CHAT = re.compile(rf"""\s*\[\s*\{{\s*["']({MESSAGE_KEYS})["']""")
INVALID_MESSAGES_REASON = "messages is not a list of {role, content} with text content"
TEMPLATE_COLUMNS = ("tools", "chat_template_kwargs")
SERIALIZED_OBJECTS = re.compile(r"""\s*(\[\s*["']?\s*)?\{""")


class TextPair(NamedTuple):
    prompt: str
    response: str


def detect_text_fields(columns: Collection[str]) -> set[str]:
    """Return the keys of `TEXT_FIELD_COLUMNS` that `columns` provide."""
    names = set(map(normalize_column_name, columns))
    fields = {field for field, candidates in TEXT_FIELD_COLUMNS.items() if names & set(candidates)}
    return fields | {"response"} if {"instruction", "output"} <= names else fields


def has_context_column(columns: Collection[str]) -> bool:
    return "context" in columns or "messages" in detect_text_fields(columns)


def has_recommendation_columns(columns: Collection[str]) -> bool:
    return "item_id" in columns and has_context_column(columns)


def find_text_columns(columns: Collection[str]) -> list[str]:
    """Return the `columns` that `parse_text_row` may read."""
    names = set(map(normalize_column_name, columns))
    column_groups = [
        *TEXT_FIELD_COLUMNS.values(),
        *(companions for name, companions in COMPANION_COLUMNS.items() if name in names),
    ]
    return [name for name in columns if any(normalize_column_name(name) in group for group in column_groups)]


def _read_cells(table: pa.Table, name: str) -> list[Any]:
    return list(table[name].to_pylist() if pa.types.is_nested(table[name].type) else get_text_values(table, name))


def read_field_cells(table: pa.Table, field: str) -> list[Any]:
    """Return each row's first non-empty cell among the columns of `field`, since shards may differ in format."""
    cells = [None] * len(table)
    for candidate in TEXT_FIELD_COLUMNS[field]:
        for name in table.column_names:
            if normalize_column_name(name) == candidate:
                cells = [cell or fallback for cell, fallback in zip(cells, _read_cells(table, name), strict=True)]
    return cells


def read_text_cells(table: pa.Table) -> list[dict[str, Any]]:
    """Return each row's non-empty text cells by normalized column name, as `parse_text_row` expects them."""
    return _collect_rows({name: _read_cells(table, name) for name in find_text_columns(table.column_names)}, len(table))


def read_cells_to_render(table: pa.Table, other_columns: Collection[str]) -> list[dict[str, Any]]:
    """Return `read_text_cells` plus `other_columns`, without the null fields that Arrow adds to a struct."""
    names = [*find_text_columns(table.column_names), *(name for name in other_columns if name in table.column_names)]
    columns = {name: _read_cells(table, name) for name in names}
    for name in names:
        if "struct<" in str(table[name].type) and not is_from_json(table.schema.field(name)):
            columns[name] = _drop_null_fields(columns[name])
    return _collect_rows(columns, len(table))


def _collect_rows(columns: dict[str, list[Any]], row_count: int) -> list[dict[str, Any]]:
    normalized_columns = [(normalize_column_name(name), cells) for name, cells in columns.items()]
    return [{name: cells[index] for name, cells in normalized_columns if cells[index]} for index in range(row_count)]


def _drop_null_fields(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _drop_null_fields(field) for key, field in value.items() if field is not None}
    return [_drop_null_fields(element) for element in value] if isinstance(value, list) else value


def parse_text_row(cells: dict[str, Any]) -> TextPair | list[Message]:
    """Return a row's prompt and response, or its chat. Raise `InvalidRowError` if `cells` contain neither."""
    prompt = cells.get("prompt", "")
    response = cells.get("response") or cells.get("completion", "")
    if "instruction" in cells and not prompt:
        user_text = "\n\n".join(
            _validate_text(cells[name]) for name in ("instruction", "input", "context") if name in cells
        )
        prompt = [*_parse_alpaca_history(cells.get("history")), create_message("user", user_text)]
        response = response or cells.get("output", "")
    chat = cells.get("messages") or cells.get("conversations")
    if chat and not (_is_non_empty(prompt) and _is_non_empty(response)):
        chat = parse_messages(chat)
    elif not _is_non_empty(response):
        raise InvalidRowError("the response is empty")
    elif is_chat(prompt) or is_chat(response):
        chat = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in _parse_turns(prompt, "user")]
        chat += _parse_turns(response, "assistant")
    else:
        return TextPair(_validate_text(prompt), _validate_text(response))
    should_add_system = "system" in cells and cells.keys() & COMPANION_COLUMNS and chat[0]["role"] != "system"
    return [create_message("system", _validate_text(cells["system"])), *chat] if should_add_system else chat


def to_chat(text: TextPair | list[Message]) -> list[Message]:
    return (
        [create_message("user", text.prompt), create_message("assistant", text.response)]
        if isinstance(text, TextPair)
        else text
    )


def is_chat(cell: object) -> bool:
    """Return whether `cell` is a chat. A string must parse as valid messages, since a response may be other JSON."""
    if not isinstance(cell, str):
        return isinstance(cell, list)
    try:
        chat = parse_messages(cell) if SERIALIZED_CHAT.match(cell) else []
    except InvalidRowError:
        return False
    return any(_has_output(message) and message["role"] in ("user", "assistant") for message in chat)


def _is_non_empty(cell: object) -> bool:
    return bool(cell.strip() if isinstance(cell, str) else cell)


def _validate_text(cell: object) -> str:
    if not isinstance(cell, str):
        raise InvalidRowError("a cell that must be text contains a list or an object")
    return cell


def _parse_turns(cell: object, role: str) -> list[Message]:
    return parse_messages(cell) if is_chat(cell) else [create_message(role, _validate_text(cell))]


def _parse_alpaca_history(cell: object) -> list[Message]:
    pairs = parse_cell(cell, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InvalidRowError("history is not a list of [instruction, response]")
    return [
        create_message(role, _validate_text(text))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def create_message(role: str, content: str) -> Message:
    role = role.strip().lower()
    return {"role": ROLE_ALIASES.get(role, role), "content": content}


def parse_cell(cell: object, name: str) -> Any:
    """Decode a string `cell` as JSON, or as the Python literal that pandas writes to CSV. Return other cells as is."""
    if not isinstance(cell, str) or not cell.strip():
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # invalid escape sequences
            return ast.literal_eval(cell.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise InvalidRowError(f"{name} is not valid JSON") from None


def parse_messages(cell: object) -> list[Message]:
    """Return `cell` as messages in the OpenAI format, with string content."""
    chat = parse_cell(cell, "messages")
    if not _is_non_empty(chat):
        raise InvalidRowError("messages is empty")
    if not isinstance(chat, list):
        raise InvalidRowError(INVALID_MESSAGES_REASON)
    return [_normalize_message(message) for message in chat]


def _normalize_message(raw: Any) -> Message:
    is_normalized = isinstance(raw, dict) and len(raw) == 2 and raw.get("role") in ("user", "assistant")
    if is_normalized and isinstance(raw.get("content"), str):
        return dict(raw)
    # Arrow pads every message with the keys of the others, and chat templates test for a key's presence.
    message = {key: value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
    role = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", ""))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    elif role == "tool" and not isinstance(content, str):
        content = dump_json(content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InvalidRowError(INVALID_MESSAGES_REASON)
    return message | create_message(role, content)


def _get_reasoning(message: Message) -> str:
    texts = (message.get(key) for key in REASONING_KEYS)
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def _has_output(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or _get_reasoning(message))


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0 and _has_output(message)


def resolve_context(context: str, messages: object) -> str:
    """Return `context`, or the transcript of `messages` if `context` is blank."""
    if context.strip() or not messages:
        return context
    return format_transcript(message for message in parse_messages(messages) if message["content"].strip())


def format_transcript(messages: Iterable[Message]) -> str:
    """Return `messages` as plain text, in which a conversation is a prefix of its continuation."""
    return "\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)


def parse_template_arguments(cells: dict[str, Any]) -> dict[str, Any]:
    """Return the variables that a row's `TEMPLATE_COLUMNS` pass to the chat template."""
    arguments = parse_cell(cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(arguments, dict):
        raise InvalidRowError("chat_template_kwargs is not an object")
    tools = _parse_tools(cells.get("tools"))
    return ({"tools": tools} if tools else {}) | arguments


def _parse_tools(cell: object) -> list[dict[str, Any]]:
    """Return the tool schemas in `cell`. A cell without objects, such as a list of tool names, has none."""

    def parse_objects(value: object) -> Any:
        return parse_cell(value, "tools") if isinstance(value, str) and SERIALIZED_OBJECTS.match(value) else value

    value = parse_objects(cell)
    tools = [parse_objects(tool) for tool in (value if isinstance(value, list) else [value])]
    schemas = [tool for tool in tools if isinstance(tool, dict)]
    if schemas and len(schemas) < len(tools):
        raise InvalidRowError("tools is not a list of JSON schemas")
    return schemas


def normalize_tool_calls(message: Message) -> Message:
    """Return `message` with `tool_calls` as a list of calls with a name and arguments.

    An empty `tool_calls` is removed, because chat templates test for the key's presence.
    """
    if "tool_calls" not in message:
        return message
    message = dict(message)
    if not (calls := parse_cell(message.pop("tool_calls"), "tool_calls")):
        return message
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(get_function(call).get("name"), str) for call in calls
    ):
        raise InvalidRowError("tool_calls is not a list of {function: {name, arguments}}")
    return convert_arguments(message | {"tool_calls": calls}, lambda value: {} if value is None else value)


def get_function(call: ToolCall) -> dict[str, Any]:
    """Return the object with the name and arguments of `call`, which some logs do not nest under `function`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def replace_function(call: ToolCall, **fields: object) -> ToolCall:
    function = get_function(call)
    return call | (fields if function is call else {"function": function | fields})


def convert_arguments(message: Message, convert: Callable[[object], object]) -> Message:
    calls = [
        replace_function(call, arguments=convert(get_function(call).get("arguments")))
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def parse_arguments(arguments: object) -> object:
    """Decode `arguments` from the JSON string that OpenAI's API returns. Return invalid JSON unchanged."""
    try:
        return DECODER.decode(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def serialize_arguments(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else dump_json(arguments)


def format_output(message: Message) -> str:
    """Return the reasoning, content and tool calls of a normalised assistant message as plain text."""
    reasoning = _get_reasoning(message)
    parts = [(f"<think>{reasoning}</think>" if reasoning else "") + message["content"]]
    for function in map(get_function, message.get("tool_calls", ())):
        parts.append(dump_json({"name": function["name"], "arguments": parse_arguments(function["arguments"])}))
    return "\n".join(filter(None, parts))
