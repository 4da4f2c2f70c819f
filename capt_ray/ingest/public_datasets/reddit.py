"""Reddit-Movie (He et al., 2023): a row for each film that a reply mentions, with its ancestors as the context."""

import ast
import html
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa

from capt_ray.config.options import PreparationOptions
from capt_ray.data.files import wrap_read_errors
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import TIMESTAMP_TYPE, InteractionLog, Row, Turn, build_conversation_rows, build_table
from capt_ray.storage.location import Location

FILE_PATTERNS = ("id2name.json|entity2id.json", "train.csv|valid.csv|test.csv")
COLUMNS = ("conv_id", "turn_id", "utc_time", "processed", "raw", "context_processed", "context_raw")
IMDB_ID_PATTERN = re.compile(r"tt\d+")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    titles = _read_titles(next(file for name, file in files.items() if name.endswith(".json")))
    csv_files = [file for name, file in files.items() if name.endswith(".csv")]
    drop_counts: Counter[str] = Counter()
    rows: list[Row] = []
    seen_turn_ids = set()
    for file in csv_files:
        records = open_rows(file, "path", COLUMNS).read_columns_ignoring_case(*COLUMNS).to_pylist()
        for row_number, record in enumerate(records, 1):
            if record["turn_id"] in seen_turn_ids:  # a turn is repeated for each thread path that contains it
                continue
            seen_turn_ids.add(record["turn_id"])
            try:
                rows += _build_reply_rows(record, titles, options, drop_counts)
            except (ValueError, TypeError, SyntaxError) as error:
                raise InputError(
                    f"{file}, row {row_number:,} is not in Reddit-Movie's format: {error!r:.100}"
                ) from None
    items = pa.table({"item_id": list(titles), "title": list(titles.values())})
    return InteractionLog(build_table(rows, TIMESTAMP_TYPE), items, dict(+drop_counts))


def _read_titles(file: Location) -> dict[str, str]:
    """Return the titles by IMDb id. `file` may map ids to titles, or titles to ids."""
    try:
        with wrap_read_errors(file):
            pairs = [pair if IMDB_ID_PATTERN.fullmatch(pair[0]) else pair[::-1] for pair in file.read_json().items()]
        return {film_id: _repair_text(title) or film_id for film_id, title in pairs}
    except (json.JSONDecodeError, AttributeError, TypeError):
        raise InputError(f"{file} must be one JSON object of IMDb ids and titles") from None


def _build_reply_rows(
    record: Row, titles: dict[str, str], options: PreparationOptions, drop_counts: Counter[str]
) -> Iterator[Row]:
    """Yield the rows for the last turn of `record`, if the recommender wrote it."""
    annotated_turns = _parse_turns(record, "processed")
    raw_turns = _parse_turns(record, "raw")
    if raw_turns[-1][0] != "SYSTEM":
        return
    turns = []
    for (_, annotated_text), (speaker, text) in zip(annotated_turns, raw_turns, strict=True):
        film_ids = list(dict.fromkeys(IMDB_ID_PATTERN.findall(annotated_text)))
        role = "assistant" if speaker == "SYSTEM" else "user"
        turns.append(Turn(role, _repair_text(text), [film_id for film_id in film_ids if film_id in titles]))
    if options.task != "text":
        drop_counts["film has no title"] += len(film_ids) - len(turns[-1].item_ids)
    common_fields = {"conversation_id": record["conv_id"].rpartition("_")[0], "time": int(float(record["utc_time"]))}
    for row in build_conversation_rows(common_fields, turns, titles, options, drop_counts, start_index=len(turns) - 1):
        yield row | {"id": "-".join(filter(None, [record["turn_id"], row.get("item_id")]))}


def _parse_turns(record: Row, column: str) -> list[list[str]]:
    """Return the [speaker, text] of each context turn of `record`, followed by that of the turn in `column`."""
    return [*ast.literal_eval(record[f"context_{column}"]), ast.literal_eval(record[column])]


@lru_cache(1024)
def _repair_text(text: str) -> str:
    """Undo two defects of many turns: UTF-8 that was decoded as Latin-1, and HTML entities."""
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return " ".join(html.unescape(text).split())
