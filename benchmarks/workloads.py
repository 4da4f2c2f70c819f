"""Benchmark workloads: two public datasets in their original formats, and seeded synthetic data of fixed shapes."""

import ast
import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from capt_ray.config.options import PreparationOptions
from capt_ray.ingest.public_datasets import redial
from capt_ray.ingest.sources import find_dataset_files
from capt_ray.storage.location import Location

WORDS = np.array(
    """about after again animal answer around before between black book bring change city close country dark early
    earth family father film find friend green group happy heart house idea island king large learn letter light
    listen money morning mother music night north number ocean often open paper people picture place plant question
    quiet river school short small sound space story street summer table think travel watch water winter world young
    """.split()  # noqa: SIM905
)
ITEM_COUNT = 5000


class Workload(NamedTuple):
    rows: pa.Table
    """The rows, in file order."""
    items: pa.Table | None = None
    """The item catalogue, or None for the text task."""


def load_redial(directory: Path) -> Workload:
    """Return one row per recommended movie. The contexts of a conversation are prefixes of one another."""
    log = redial.convert_dataset(
        find_dataset_files(Location.from_path(directory), redial.FILE_PATTERNS, "redial"), PreparationOptions()
    )
    return Workload(log.rows.select(["messages", "item_id"]), log.items)


def load_reddit(path: Path) -> Workload:
    """Return one row per movie in a reply, with IMDb ids as titles. All replies to a request share its context."""
    csv.field_size_limit(2**31 - 1)
    rows = []
    seen_turn_ids = set()
    with path.open(encoding="utf-8", newline="") as file:
        for turn in csv.DictReader(file):
            speaker, reply = ast.literal_eval(turn["processed"])
            if speaker == "SYSTEM" and turn["turn_id"] not in seen_turn_ids:
                seen_turn_ids.add(turn["turn_id"])
                context = "\n".join(f"{role}: {text}" for role, text in ast.literal_eval(turn["context_raw"]))
                reply_item_ids = dict.fromkeys(re.findall(r"tt\d+", reply))
                rows += [{"context": context, "item_id": item_id} for item_id in reply_item_ids]
    item_ids = sorted({row["item_id"] for row in rows})
    return Workload(pa.Table.from_pylist(rows), pa.table({"item_id": item_ids, "title": item_ids}))


def generate_system_prompt_chats(rng: np.random.Generator, row_count: int) -> Workload:
    """Return short chats that share one system prompt of 500 words."""
    system_prompt = _generate_text(rng, 500)
    pairs = []
    for _ in range(row_count):
        prompt = f"{system_prompt}\nUser:{_generate_text(rng, 10, 50)}\nAssistant:"
        pairs.append((prompt, _generate_text(rng, 20, 60)))
    return _create_text_workload(pairs)


def generate_repeated_prompts(rng: np.random.Generator, row_count: int) -> Workload:
    """Return four responses per prompt."""
    prompts = [_generate_text(rng, 100, 300) for _ in range(0, row_count, 4)]
    return _create_text_workload([(prompts[index // 4], _generate_text(rng, 20, 60)) for index in range(row_count)])


def generate_unrelated_texts(rng: np.random.Generator, row_count: int) -> Workload:
    pairs = [(_generate_text(rng, 40, 120), _generate_text(rng, 20, 60)) for _ in range(row_count)]
    return _create_text_workload(pairs)


def generate_unrelated_contexts(rng: np.random.Generator, row_count: int) -> Workload:
    item_ids = np.arange(ITEM_COUNT).astype(str)
    contexts = [_generate_text(rng, 40, 200) for _ in range(row_count)]
    rows = pa.table({"context": contexts, "item_id": rng.choice(item_ids, row_count)})
    return Workload(rows, pa.table({"item_id": item_ids, "title": [_generate_text(rng, 3) for _ in item_ids]}))


def generate_repeated_contexts(rng: np.random.Generator, row_count: int) -> Workload:
    """Return four consecutive rows per context."""
    rows, items = generate_unrelated_contexts(rng, row_count)
    return Workload(rows.set_column(0, "context", rows["context"].take(np.arange(row_count) // 4)), items)


def generate_conversations(rng: np.random.Generator, row_count: int) -> Workload:
    """Return conversations of four turns, with a row for each turn. Item popularity follows Zipf's law."""
    contexts: list[str] = []
    for index in range(row_count):
        previous_turns = contexts[-1] if index % 4 else ""
        contexts.append(previous_turns + _generate_text(rng, 20, 60))
    item_ids = np.arange(ITEM_COUNT).astype(str)
    labels = item_ids[rng.zipf(1.2, row_count) % ITEM_COUNT]
    rows = pa.table({"conversation_id": np.arange(row_count) // 4, "context": contexts, "item_id": labels})
    return Workload(rows, pa.table({"item_id": item_ids, "title": [_generate_text(rng, 3) for _ in item_ids]}))


def generate_variable_length_texts(rng: np.random.Generator, row_count: int) -> Workload:
    """Return unrelated rows with log-uniform lengths between 8 and 1,500 words."""
    lengths = np.exp(rng.uniform(np.log(8), np.log(1500), row_count)).astype(int)
    pairs = [(_generate_text(rng, length - length // 4), _generate_text(rng, length // 4)) for length in lengths]
    return _create_text_workload(pairs)


def _generate_text(rng: np.random.Generator, min_word_count: int, max_word_count: int | None = None) -> str:
    word_count = rng.integers(min_word_count, (max_word_count or min_word_count) + 1)
    return "".join(" " + word for word in rng.choice(WORDS, word_count))


def _create_text_workload(pairs: list[tuple[str, str]]) -> Workload:
    return Workload(pa.Table.from_pylist([{"prompt": prompt, "response": response} for prompt, response in pairs]))


GENERATORS: dict[str, Callable[[np.random.Generator, int], Workload]] = {
    "system-prompt": generate_system_prompt_chats,
    "several-responses": generate_repeated_prompts,
    "unrelated-texts": generate_unrelated_texts,
    "unrelated-contexts": generate_unrelated_contexts,
    "uneven-lengths": generate_variable_length_texts,
}
