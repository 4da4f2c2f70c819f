"""Tokenized examples, their compact Arrow representation, and the length limits that all encoders apply."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from transformers import PreTrainedTokenizerBase

from capt_ray.data.columns import InvalidRowError
from capt_ray.engine.architectures import get_context_length
from capt_ray.engine.model_source import ModelSource
from capt_ray.errors import InputError

MAX_CHARACTERS = 1_000_000
# The tokenizer's `Encoding` objects use far more memory than the examples built from them.
TOKENIZER_BATCH_SIZE = 512
EMPTY_ARRAY = np.empty(0, np.int32)
ARRAY_FIELDS = ("tokens", "scored_positions", "labels", "auxiliary")
# Arrays are stored as bytes, not lists, because Arrow can sort bytes, which makes rows with a common prefix adjacent.
ENCODED_TYPE = pa.struct(
    [*((name, pa.large_binary()) for name in ARRAY_FIELDS), ("truncated", pa.bool_()), ("reason", pa.string())]
)


class Example(NamedTuple):
    """A tokenized row."""

    tokens: np.ndarray
    scored_positions: np.ndarray
    """The positions whose next token is scored. Empty if the task pools all positions."""
    labels: np.ndarray
    """The prediction targets: one token per scored position, one item index, or 1 for a like and 0 for a dislike."""
    truncated: bool = False
    auxiliary: np.ndarray = EMPTY_ARRAY
    """Task-specific inputs: the reply tokens that a recommender should generate, or a preference row's counts."""


class Encoder(Protocol):
    """Converts rows to examples, on CPUs and without weights. An example never depends on other rows of the table."""

    def __call__(self, rows: pa.Table) -> Sequence[Example | InvalidRowError]: ...


def to_arrow(examples: Sequence[Example | InvalidRowError]) -> pa.StructArray:
    """Return a column of `ENCODED_TYPE`. An invalid row has empty arrays, and its error message in `reason`."""
    return pa.array([_serialize_example(example) for example in examples], ENCODED_TYPE)


def _serialize_example(example: Example | InvalidRowError) -> tuple[object, ...]:
    if not isinstance(example, Example):
        return (*[b""] * len(ARRAY_FIELDS), False, str(example))
    arrays = example.tokens, example.scored_positions, example.labels, example.auxiliary
    return (*(array.astype(np.int32, copy=False).tobytes() for array in arrays), example.truncated, None)


def from_arrow(encoded: pa.Table | pa.ChunkedArray) -> list[Example]:
    """Return the examples in a column of `ENCODED_TYPE`, or in a table of its fields. All rows must be valid."""
    return [
        Example(
            np.frombuffer(row["tokens"], np.int32),
            np.frombuffer(row["scored_positions"], np.int32),
            np.frombuffer(row["labels"], np.int32),
            row["truncated"],
            np.frombuffer(row["auxiliary"], np.int32),
        )
        for row in encoded.to_pylist()
    ]


def compute_token_statistics(encoded: pa.Table) -> dict[str, int]:
    """Return the number of tokens and the number of truncated rows in `encoded`."""
    byte_count = pc.sum(pc.binary_length(encoded["tokens"])).as_py()
    return {"tokens": byte_count // np.dtype(np.int32).itemsize, "truncated": pc.sum(encoded["truncated"]).as_py()}


def gather_labels(encoded: pa.Table, row_indices: np.ndarray) -> np.ndarray:
    """Return the concatenated labels of the rows at `row_indices`."""
    return np.frombuffer(b"".join(encoded["labels"].take(row_indices).to_pylist()), np.int32)


def validate_text_length(text: str) -> str:
    """Return `text`, or raise `InvalidRowError` if it is longer than `MAX_CHARACTERS`."""
    if len(text) > MAX_CHARACTERS:
        raise InvalidRowError(f"the row has more than {MAX_CHARACTERS:,} characters")
    return text


def resolve_max_length(sources: Sequence[ModelSource], requested_length: int | None, default_length: int) -> int:
    """Return one `max_length` for all `sources`, so that their losses are comparable.

    Precedence: `requested_length`, then the smallest training length or `default_length`, capped by model limits.
    """
    limits = {source.name: limit for source in sources if (limit := get_context_length(source.config))}
    for model_name, limit in limits.items():
        if requested_length and requested_length > limit:
            raise InputError(
                f"max_length={requested_length} exceeds the context length of {model_name} ({limit} tokens)"
            )
    training_lengths = [source.manifest["max_length"] for source in sources if source.manifest]
    return requested_length or min([*(training_lengths or [default_length]), *limits.values()])


def count_tokens_to_drop(length: int, available_tokens: int, is_strided: bool) -> int:
    """Return how many leading tokens to drop so that a sequence of `length` tokens fits in `available_tokens`.

    With `is_strided`, the count is rounded up to a multiple of half the window, so adjacent rows share a prefix.
    """
    excess = max(0, length - available_tokens)
    stride = max(1, available_tokens // 2) if is_strided else 1
    return math.ceil(excess / stride) * stride


def get_special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """Return the ids of the special tokens that `tokenizer` adds before and after a text."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    token_ids = encoding["input_ids"]
    special_mask = encoding["special_tokens_mask"]
    text_start = special_mask.index(0)
    text_end = len(token_ids) - special_mask[::-1].index(0)
    return token_ids[:text_start], token_ids[text_end:]
