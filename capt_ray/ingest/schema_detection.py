"""Detection of the column mapping, the row type and the task of a user's log.

A column mapping is a dict from standard column name to the name of the source column in the log.
"""

import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.commands import PrepareConfig
from capt_ray.config.options import LOG_COLUMNS, RATING_COLUMNS
from capt_ray.data.chats import detect_text_fields, is_chat
from capt_ray.data.column_mapping import resolve_source_columns
from capt_ray.data.columns import normalize_ids
from capt_ray.data.rows import Rows
from capt_ray.errors import InputError, format_first_values

REQUIRED_COLUMNS_HINT = (
    "Map them with --columns: context and title or item_id (examples); conversation_id, role and text (messages); "
    "user_id and title or item_id (events); or prompt and response."
)
# Strings that databases and data frames export for null. "NA" is excluded because it can be an id.
NULL_MARKERS = pa.array(["NULL", "null", r"\N", "N/A", "#N/A", "nan", "NaN", "-"])
ITEM_COLUMNS = frozenset({"item_id", "title"})
CONTEXT_COLUMNS = ("context", "messages")


def detect_schema(rows: Rows, config: PrepareConfig) -> tuple[dict[str, str], str, str]:
    """Return the column mapping, the row type ("examples", "messages" or "events") and the task of `rows`."""
    mapping = _resolve_log_columns(rows, config)
    row_type = _detect_row_type(rows, mapping)
    has_items = bool(mapping.keys() & ITEM_COLUMNS)
    has_context = row_type != "examples" or bool(mapping.keys() & CONTEXT_COLUMNS)
    task = config.task
    if task == "auto":
        task = "recommend" if has_items else "text"
    if task == "recommend" and not (has_items and has_context):
        raise InputError(
            f"{rows.name} has no column for the context or the item, only {format_first_values(rows.columns, 20)}.\n"
            f"{REQUIRED_COLUMNS_HINT}"
        )
    return mapping, row_type, task


def resolve_rating_columns(rows: Rows, config: PrepareConfig) -> dict[str, str]:
    """Return the column mapping of a log of ratings or labels."""
    standard_columns = ("user_id", "item_id", "title", "description", "time", *RATING_COLUMNS)
    mapping = resolve_source_columns(standard_columns, rows.columns, config.columns)
    for alternatives in (["user_id"], ["item_id", "title"], ["time"], RATING_COLUMNS):
        if not mapping.keys() & alternatives:
            raise InputError(
                f"{rows.name} has no column {' or '.join(alternatives)}; "
                f"it has {format_first_values(rows.columns, 20)}.\n"
                "Map your columns, as in --columns user_id=User,title=Film,rating=Stars,time=Date"
            )
    rows.validate_scalar_columns(*mapping.values())
    return mapping


def parse_id_column(column: pa.ChunkedArray, standard_name: str, source_name: str) -> pa.ChunkedArray:
    """Return the ids or titles in `column` as strings, with null for `NULL_MARKERS`.

    Raise `InputError`, naming `source_name`, if a value is a serialized list.
    """
    ids = normalize_ids(column)
    ids = pc.if_else(pc.is_in(ids, NULL_MARKERS), None, ids)
    list_values = ids.filter(pc.match_substring_regex(ids, r"""^\[\s*(['"].*|[\d, ]+)\]$"""))
    if len(list_values):
        raise InputError(f"{source_name}: {list_values[0].as_py()!r:.60} is a list; put each value in a separate row")
    # pandas writes the integers of a column that has a missing value as floats, such as 1.0.
    is_integer_column = standard_name != "title" and pc.all(pc.match_substring_regex(ids, r"^\d+(\.0)?$")).as_py()
    return pc.replace_substring(ids, ".0", "") if is_integer_column else ids


def _resolve_log_columns(rows: Rows, config: PrepareConfig) -> dict[str, str]:
    """Return the column mapping of a log for the recommend or text task."""
    mapping = resolve_source_columns(LOG_COLUMNS, rows.columns, config.columns)
    if "messages" not in mapping:
        mapping |= resolve_source_columns(["messages"], rows.columns, {"messages": "conversations"})
    if "time" not in mapping:
        raise InputError(
            f"{rows.name} has no column 'time'; it has {format_first_values(rows.columns, 20)}.\n"
            "Map your columns, as in --columns time=Date,context=Chat,title=Film"
        )
    # A column's values, not its name, determine whether it is `context` or `messages`.
    mapped_names = [name for name in CONTEXT_COLUMNS if name in mapping]
    context_names = [name for name in mapped_names if name in config.columns] or mapped_names
    if len(context_names) == 1:
        context_column = mapping[context_names[0]]
        sample_values = next(rows.iterate_tables([context_column]))[context_column][:100].to_pylist()
        mapping = {name: source for name, source in mapping.items() if name not in CONTEXT_COLUMNS}
        mapping["messages" if any(map(is_chat, sample_values)) else "context"] = context_column
    if "title" in mapping and _is_conversation_title(rows, mapping, config):
        del mapping["title"]
    if mapping.keys() & ITEM_COLUMNS and not mapping.keys() & CONTEXT_COLUMNS and config.task != "text":
        mapping = {"context" if name == "prompt" else name: source for name, source in mapping.items()}
    scalar_columns = [source for name, source in mapping.items() if name not in ("messages", "prompt", "response")]
    rows.validate_scalar_columns(*scalar_columns)
    return mapping


def _is_conversation_title(rows: Rows, mapping: dict[str, str], config: PrepareConfig) -> bool:
    """Return whether the `title` column names the conversation rather than an item.

    Chat exports often have a conversation title in every row, whereas only a minority of messages mention an item.
    """
    expects_items = (
        "title" in config.columns or "item_id" in mapping or config.items is not None or config.task == "recommend"
    )
    if expects_items:
        return False
    if not (mapping.keys() & {"messages", "prompt", "role"} or "instruction" in detect_text_fields(rows.columns)):
        return False
    first_batch = next(rows.iterate_tables([mapping["title"]]))
    titles = parse_id_column(first_batch[0], "title", rows.name)
    return "role" not in mapping or bool(titles.null_count < len(titles) / 3)


def _detect_row_type(rows: Rows, mapping: dict[str, str]) -> str:
    unmapped_columns = [name for name in rows.columns if name not in mapping.values()]
    text_fields = detect_text_fields([*mapping, *unmapped_columns])
    has_items = bool(mapping.keys() & ITEM_COLUMNS)
    if {"conversation_id", "role", "text"} <= mapping.keys():
        return "messages"
    if "messages" in text_fields or (has_items and "context" in mapping):
        return "examples"
    if "response" in text_fields and (text_fields & {"prompt", "instruction"} or "context" in mapping):
        return "examples"
    if has_items and "user_id" in mapping and not mapping.keys() & {"role", "text"}:
        return "events"
    raise InputError(
        f"{rows.name} lacks required columns; it has {format_first_values(rows.columns, 20)}.\n{REQUIRED_COLUMNS_HINT}"
    )
