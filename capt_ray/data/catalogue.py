"""The catalogue of items that can be recommended."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.options import CATALOGUE_COLUMNS
from capt_ray.data.chats import parse_cell
from capt_ray.data.column_mapping import resolve_source_columns
from capt_ray.data.columns import InvalidRowError, get_text_values, normalize_ids
from capt_ray.data.rows import Rows, open_rows
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.location import Location, fingerprint_values

# The catalogue's file in a prepared directory and in a recommender's model directory.
ITEMS_FILE_NAME = "items.parquet"
MAX_ID_SEGMENTS = 8  # comma-separated segments in one item id
# Values of the column `active`.
TRUE_VALUES = ("", "true", "t", "yes", "y", "1", "1.0")
FALSE_VALUES = ("false", "f", "no", "n", "0", "0.0")


@dataclass(frozen=True)
class Catalogue:
    name: str
    items: pa.Table
    """The columns item_id, title and text, sorted by id to be independent of the row order in the file."""
    location: Location | None = None
    inactive_ids: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    """Ids of inactive items, which are not in `items` but which rows may still reference."""
    vectors: np.ndarray | None = None
    """User-provided embeddings, one row per item. The row of an item without a vector is NaN."""

    @classmethod
    def from_rows(cls, rows: Rows) -> Self:
        source_columns = resolve_source_columns(CATALOGUE_COLUMNS, rows.columns, {})
        rows.validate_columns_present(*(source_columns.get(name, name) for name in ("item_id", "title")))
        rows.validate_scalar_columns(*(source_name for name, source_name in source_columns.items() if name != "vector"))
        rows.validate_unique_column(source_columns["item_id"])
        table = rows.read_table(list(source_columns.values())).rename_columns(list(source_columns))
        ids = normalize_ids(table["item_id"])
        if ids.null_count:
            raise InputError(f"{rows.name}: column 'item_id' is empty in {ids.null_count:,} of its rows")

        order = pc.sort_indices(ids)
        table = table.take(order)
        ids = ids.take(order).combine_chunks()
        is_active = _parse_active_flags(table, rows.name)
        inactive_ids = ids.filter(~is_active)
        table = table.filter(is_active)
        ids = ids.filter(is_active)

        titles = [title.strip() for title in get_text_values(table, "title")]
        if untitled_ids := [item_id for item_id, title in zip(ids.to_pylist(), titles, strict=True) if not title]:
            raise InputError(f"{rows.name}: column 'title' is empty for item {format_first_values(untitled_ids)}")
        if len(table) < 2:
            raise InputError(f"{rows.name} must contain at least two active items")
        descriptions = get_text_values(table, "description")
        texts = [
            f"{title}\n{description.strip()}".strip() for title, description in zip(titles, descriptions, strict=True)
        ]
        items = pa.table({"item_id": ids, "title": titles, "text": texts})
        vectors = _parse_vectors(table["vector"], ids, rows.name) if "vector" in source_columns else None
        return cls(rows.name, items, rows.location, inactive_ids, vectors)

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def fingerprint(self) -> str:
        vector_digests = [] if self.vectors is None else [hashlib.sha256(self.vectors.data).hexdigest()]
        return fingerprint_values(self.items.to_pydict(), *vector_digests)

    @cached_property
    def has_vector(self) -> np.ndarray:
        return np.zeros(len(self), bool) if self.vectors is None else ~np.isnan(self.vectors[:, 0])

    def mark_missing_ids_inactive(self, previous_ids: pa.ChunkedArray) -> Self:
        """Return a copy in which each of `previous_ids` that is no longer in `items` is inactive."""
        missing_ids = previous_ids.filter(self.look_up_ids(previous_ids).is_null())
        return replace(self, inactive_ids=pa.chunked_array([self.inactive_ids, *missing_ids.chunks]).unique())

    def look_up_ids(self, ids: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the index in `items` of each of `ids`, or null for an empty, inactive or unknown id."""
        return pc.index_in(normalize_ids(ids), self.items["item_id"])

    def get_item_indices(self, id_lists: Iterable[str]) -> tuple[list[int], list[str]]:
        """Return the item indices and the unknown ids in the comma-separated `id_lists`.

        An id may itself contain commas; the longest match is used.
        """
        indices = []
        unknown_ids = []
        for id_list in id_lists:
            segments = id_list.split(",")
            while segments:
                for segment_count in range(min(len(segments), MAX_ID_SEGMENTS), 0, -1):
                    item_id = ",".join(segments[:segment_count]).strip()
                    if item_id in self._index_by_id:
                        indices.append(self._index_by_id[item_id])
                        segments = segments[segment_count:]
                        break
                else:
                    unknown_ids.append(segments.pop(0).strip())
        return indices, unknown_ids

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {item_id: index for index, item_id in enumerate(self.items["item_id"].to_pylist())}

    def validate_ids_exist(self, ids: pa.ChunkedArray, source: str) -> None:
        """Raise `InputError` if one of `ids` is neither an active nor an inactive item."""
        if unknown_ids := self._find_unknown_ids(ids):
            self.validate_id_format(ids, source)
            raise InputError(
                f"{source}: item_id {format_first_values(unknown_ids)} is not in the catalogue {self.name}; "
                "pass a catalogue that contains it with --items"
            )

    def validate_id_format(self, ids: pa.ChunkedArray, source: str) -> None:
        """Raise `InputError` if an unknown id differs from a catalogue id only by leading zeros or a trailing `.0`."""
        id_by_unpadded_id = {item_id.lstrip("0"): item_id for item_id in self.items["item_id"].to_pylist()}
        for item_id in self._find_unknown_ids(ids):
            if catalogue_id := id_by_unpadded_id.get(item_id.removesuffix(".0").lstrip("0")):
                raise InputError(
                    f"{source}: item_id {item_id!r} is not in the catalogue {self.name}, which has {catalogue_id!r}: "
                    "ids are compared as strings, including their zeros"
                )

    def _find_unknown_ids(self, ids: pa.ChunkedArray) -> list[str]:
        missing_ids = normalize_ids(ids).filter(self.look_up_ids(ids).is_null()).drop_null().unique()
        return list(missing_ids.filter(pc.invert(pc.is_in(missing_ids, self.inactive_ids))).to_pylist())


def get_titles_by_id(items: pa.Table) -> dict[str, str]:
    return dict(zip(get_text_values(items, "item_id"), get_text_values(items, "title"), strict=True))


def open_catalogue(source: object) -> Catalogue | None:
    return source if isinstance(source, Catalogue | None) else Catalogue.from_rows(open_rows(source, "items"))


def _parse_active_flags(table: pa.Table, source: str) -> np.ndarray:
    values = [value.strip().lower() for value in get_text_values(table, "active")]
    if invalid_values := set(values) - {*TRUE_VALUES, *FALSE_VALUES}:
        raise InputError(
            f"{source}: column 'active' must contain true or false, not {format_first_values(sorted(invalid_values))}"
        )
    return np.array([value in TRUE_VALUES for value in values], bool)


def _parse_vectors(column: pa.ChunkedArray, ids: pa.Array, source: str) -> np.ndarray | None:
    """Return `column` as a float32 matrix with NaN rows for empty cells, or None if every cell is empty."""
    try:
        if not pa.types.is_nested(column.type):
            column = pa.chunked_array([[parse_cell(cell, "vector") for cell in normalize_ids(column).to_pylist()]])
        lists = column.cast(pa.large_list(pa.float32())).combine_chunks()
    except (InvalidRowError, pa.ArrowException):
        raise InputError(f"{source}: column 'vector' must contain lists of numbers, such as [0.1, -0.2]") from None
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    has_vector = lengths > 0
    if not has_vector.any():
        return None
    if has_vector.sum() == 1:
        raise InputError(
            f"{source}: only one item has a vector, which is too few to align with the model's embeddings; "
            "provide vectors for the other items"
        )
    dimension = int(np.median(lengths[has_vector]))
    is_invalid = has_vector & (lengths != dimension)
    if not is_invalid.any():
        vectors = np.full((len(ids), dimension), np.nan, np.float32)
        vectors[has_vector] = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, dimension)
        is_invalid = has_vector & ~np.isfinite(vectors).all(1)
        if not is_invalid.any():
            return vectors
    invalid_ids = format_first_values(ids.filter(is_invalid)[:4].to_pylist())
    raise InputError(f"{source}: the vector of item {invalid_ids} must be {dimension} finite numbers, like the others")
