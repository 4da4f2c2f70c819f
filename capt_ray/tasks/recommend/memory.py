"""The retrieval memory as a model stores it: the newest rows, and the weights with which they enter the logits."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from capt_ray.errors import InputError, get_first_line

ROWS_FILE = "recommender.memory.parquet"
WEIGHTS_FILE = "recommender.memory.json"
SCHEMA = pa.schema(
    [
        ("context", pa.large_binary()),  # distinct token ids in ascending order, as int32
        ("embedding", pa.large_binary()),  # of the context by the base model, as float16; null if not embedded
        ("item_id", pa.string()),
        ("user_key", pa.uint64()),
        ("row_key", pa.uint64()),
    ]
)
# A token that fewer users or conversations have used is not stored, since it may identify them.
MIN_GROUPS_PER_TOKEN = 2

FeatureWeights = dict[str, float]


@dataclass(frozen=True)
class FittedWeights:
    """A Gaussian estimate of the features' weights, which is the prior of the next update's fit."""

    values: FeatureWeights
    precision: list[list[float]]
    """The inverse covariance, in the order of `values`."""


@dataclass(frozen=True)
class RetrievalMemory:
    rows: pa.Table
    """Of `SCHEMA`, newest first, so that a row's index is its age."""
    weights: FittedWeights | None = None
    """None until an update fits them. Without weights, the memory does not affect the logits."""
    vector_weights: FittedWeights | None = None
    """Weights fitted for only the features that an inner product with item vectors can express."""
    query_centre: list[float] | None = None
    """The mean unit query of the rows that the weights were fitted on. Fine-tuning shifts it from the keys' mean."""

    @classmethod
    def load(cls, directory: Path, includes_rows: bool = True) -> Self:
        """Return the memory of the model in `directory`, which is empty if the model has none."""
        if not (directory / ROWS_FILE).is_file():
            return cls(SCHEMA.empty_table())
        try:
            rows = pq.read_table(directory / ROWS_FILE).cast(SCHEMA) if includes_rows else SCHEMA.empty_table()
            return cls(rows).with_fit(json.loads((directory / WEIGHTS_FILE).read_bytes()))
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise InputError(f"model {directory}: the retrieval memory is corrupt ({get_first_line(error)})") from None

    def save(self, directory: Path) -> None:
        # With a dictionary page of unlimited size, the file stores each distinct context once.
        pq.write_table(self.rows, directory / ROWS_FILE, dictionary_pagesize_limit=2**30, write_statistics=False)
        (directory / WEIGHTS_FILE).write_text(json.dumps(self.get_fit(), indent=2), encoding="utf-8")

    def get_fit(self) -> dict[str, Any]:
        """Return the fitted fields as JSON values."""
        return {
            "weights": self.weights and asdict(self.weights),
            "vector_weights": self.vector_weights and asdict(self.vector_weights),
            "query_centre": self.query_centre,
        }

    def with_fit(self, fit: dict[str, Any]) -> Self:
        """Return the memory with the fields that `get_fit` returned."""
        weights, vector_weights = (fit[name] and FittedWeights(**fit[name]) for name in ("weights", "vector_weights"))
        return replace(self, weights=weights, vector_weights=vector_weights, query_centre=fit["query_centre"])

    def get_contexts(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the token ids of each distinct context, and each row's index among them."""
        encoded = self.rows["context"].combine_chunks().dictionary_encode()
        contexts = [np.frombuffer(tokens, np.int32) for tokens in encoded.dictionary.to_pylist()]
        return contexts, encoded.indices.to_numpy()

    def add_rows(self, rows: pa.Table, max_row_count: int) -> Self:
        """Return the newest `max_row_count` rows after adding `rows`, which replace stored rows with the same key.

        `rows` has the columns of `SCHEMA`, with each `context` a whole token sequence, a `group` index and an `age`.
        """
        if not len(rows):
            return self
        stored_rows = self.remove_rows("row_key", rows["row_key"].to_numpy()).rows
        new_rows = rows.drop_columns("context").append_column("context", self._reduce_to_token_sets(rows))
        # The key is a hash, so rows of equal age get a pseudo-random order.
        new_rows = new_rows.sort_by([("age", "ascending"), ("row_key", "ascending")]).select(SCHEMA.names).cast(SCHEMA)
        return replace(self, rows=pa.concat_tables([new_rows, stored_rows])[:max_row_count])

    def remove_rows(self, key_column: str, keys: np.ndarray) -> Self:
        """Return the memory without the rows whose `key_column`, user_key or row_key, is among `keys`."""
        return replace(self, rows=self.rows.filter(~np.isin(self.rows[key_column].to_numpy(), keys)))

    def _reduce_to_token_sets(self, rows: pa.Table) -> pa.Array:
        """Discard the order and the counts of each context's tokens, and the tokens that too few groups have used."""
        token_sets = [np.unique(np.frombuffer(tokens, np.int32)) for tokens in rows["context"].to_pylist()]
        groups = np.repeat(rows["group"].to_numpy(), list(map(len, token_sets)))
        group_token_pairs = np.unique(groups << 32 | np.concatenate(token_sets))
        is_stored = np.bincount(group_token_pairs & 0xFFFFFFFF) >= MIN_GROUPS_PER_TOKEN
        known_tokens = np.frombuffer(b"".join(self.rows["context"].unique().to_pylist()), np.int32)
        is_stored[known_tokens[known_tokens < len(is_stored)]] = True
        return pa.array([tokens[is_stored[tokens]].tobytes() for tokens in token_sets], pa.large_binary())


def decode_embeddings(column: pa.ChunkedArray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct embeddings in `column`, and each row's index among them, or -1 if it has none."""
    encoded = column.combine_chunks().dictionary_encode()
    embeddings = np.frombuffer(b"".join(encoded.dictionary.to_pylist()), np.float16).reshape(-1, width)
    return embeddings.astype(np.float32), encoded.indices.fill_null(-1).to_numpy()


def compute_user_keys(user_ids: Iterable[str | None]) -> np.ndarray:
    return truncate_digests(hashlib.sha256((user_id or "").encode()).digest() for user_id in user_ids)


def truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u8")
