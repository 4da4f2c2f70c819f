"""INSPIRED (Hayati et al., 2020): a row for each film that the recommender mentions. A film's title is its id."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime

import pyarrow as pa

from capt_ray.config.options import PreparationOptions
from capt_ray.data.rows import open_rows
from capt_ray.errors import InputError
from capt_ray.ingest.interactions import TIMESTAMP_TYPE, InteractionLog, Row, Turn, build_conversation_rows, build_table
from capt_ray.storage.location import Location

FILE_PATTERNS = ("train.tsv|dev.tsv|test.tsv",)
COLUMNS = ("dialog_id", "utt_id", "speaker", "text", "movies")


def convert_dataset(files: Mapping[str, Location], options: PreparationOptions) -> InteractionLog:
    # Maps (dialogue id, start time) to the dialogue's turns by utterance index.
    dialogues: dict[tuple[str, datetime], dict[int, Turn]] = defaultdict(dict)
    for file in files.values():
        records = open_rows(file, "path", COLUMNS).read_columns_ignoring_case(*COLUMNS).to_pylist()
        for row_number, record in enumerate(records, 1):
            try:
                start_time = datetime.strptime(record["dialog_id"][:15], "%Y%m%d-%H%M%S")
                turn_index = int(record["utt_id"])
            except ValueError as error:
                raise InputError(f"{file}, row {row_number:,} is not in INSPIRED's format: {error}") from None
            film_ids = dict.fromkeys(" ".join(title.split()) for title in record["movies"].split(";") if title.strip())
            text = record["text"].replace("QUOTATION_MARK", '"').strip()
            dialogues[record["dialog_id"], start_time][turn_index] = Turn(record["speaker"], text, list(film_ids))

    item_ids = sorted({item_id for turns in dialogues.values() for turn in turns.values() for item_id in turn.item_ids})
    titles = {item_id: item_id for item_id in item_ids}
    drop_counts: Counter[str] = Counter()
    rows: list[Row] = []
    for (dialogue_id, start_time), turns in dialogues.items():
        sorted_turns = [turns[turn_index] for turn_index in sorted(turns)]
        common_fields = {"conversation_id": dialogue_id, "time": start_time}
        rows += build_conversation_rows(common_fields, sorted_turns, titles, options, drop_counts)
    items = pa.table({"item_id": item_ids, "title": item_ids})
    return InteractionLog(build_table(rows, TIMESTAMP_TYPE), items, dict(drop_counts))
