"""ReDial (Li et al., 2018): a row for each film that the recommender mentions."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from capt_ray.config.options import PreparationOptions
from capt_ray.data.json_lines import read_json_records
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import InteractionLog, Row, Turn, build_conversation_rows, build_table
from capt_ray.storage.location import Location

FILE_PATTERNS = ("movies_with_mentions.csv", "train_data.jsonl", "test_data.jsonl")
MENTION_PATTERN = re.compile(r"@(\d+)")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    films_file, *dialogue_files = (files[pattern] for pattern in FILE_PATTERNS)
    titles = _read_titles(films_file)
    rows: list[Row] = []
    drop_counts: Counter[str] = Counter()
    seen_conversation_ids = set()
    for file in dialogue_files:
        for dialogue_number, dialogue in enumerate(read_json_records(file), 1):
            try:
                conversation_id = str(dialogue["conversationId"])
                if conversation_id in seen_conversation_ids:
                    drop_counts["dialogue is there twice"] += 1
                    continue
                seen_conversation_ids.add(conversation_id)
                # ReDial has no timestamps, but its ids increase with time.
                common_fields = {"conversation_id": conversation_id, "time": int(conversation_id)}
                turns = [
                    _parse_turn(message, dialogue["respondentWorkerId"], titles) for message in dialogue["messages"]
                ]
            except (KeyError, TypeError, ValueError) as error:
                raise InputError(f"{file}, dialogue {dialogue_number} is not in ReDial's format: {error!r}") from None
            rows += build_conversation_rows(common_fields, turns, titles, options, drop_counts)
    items = pa.table({"item_id": list(titles), "title": list(titles.values())})
    return InteractionLog(build_table(rows, pa.int64()), items, dict(drop_counts))


def _read_titles(file: Location) -> dict[str, str]:
    films = open_rows(file, "path", ("movieId", "movieName")).read_columns_ignoring_case("movieId", "movieName")
    return {film["movieId"].strip(): " ".join(film["movieName"].split()) for film in films.to_pylist()}


def _parse_turn(message: dict[str, Any], recommender_id: object, titles: dict[str, str]) -> Turn:
    """Return `message` as a turn, with each known @id replaced by the film's title."""
    film_ids = [film_id for film_id in dict.fromkeys(MENTION_PATTERN.findall(message["text"])) if film_id in titles]
    text = MENTION_PATTERN.sub(lambda mention: titles.get(mention[1], mention[0]), message["text"])
    role = "assistant" if message["senderWorkerId"] == recommender_id else "user"
    return Turn(role, " ".join(text.split()), film_ids)
