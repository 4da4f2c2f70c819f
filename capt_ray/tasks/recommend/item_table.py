"""The item tensors that a recommender stores with its backbone, and their migration to a changed catalogue."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

from capt_ray.data.catalogue import ITEMS_FILE_NAME, Catalogue
from capt_ray.engine.model_source import ModelSource

ITEM_TENSORS_FILE = "items.safetensors"
# Every other tensor has one row per item.
GLOBAL_TENSOR_NAMES = ("centre", "damping", "log_scale")
# The limit on a dimension's norm, relative to the median. Without it, 4 of GPT-2's 768 hold most of the variance.
MAX_DIMENSION_NORM_RATIO = 4
INITIAL_SCALE = 10.0
# The target number of anchor items, on which user-supplied vectors are aligned with the model's text vectors.
ANCHOR_COUNT = 8192


@dataclass(frozen=True)
class ItemTable:
    """The tensors of a catalogue's items, in catalogue order."""

    catalogue: Catalogue
    tensors: dict[str, np.ndarray]

    @classmethod
    def from_source(cls, source: ModelSource, catalogue: Catalogue, item_states: np.ndarray | None) -> Self:
        """Migrate the stored tensors of `source` to `catalogue`, or initialize them if it has none.

        `item_states` has the pooled hidden states of `find_items_to_embed`, or is None if there are no such items.
        """
        stored_items = load_stored_items(source)
        if stored_items is None:
            assert item_states is not None
            tensors = _initialize_tensors(item_states, len(catalogue))
        else:
            tensors = _load_tensors(source, stored_items, catalogue)
        tensors.setdefault("offset", np.zeros(len(catalogue), np.float32))
        text_vectors = tensors["text_vector"]
        new_items = _find_new_items(source, catalogue)
        if item_states is not None:
            text_vectors[find_items_to_embed(source, catalogue)] = compute_directions(
                item_states, tensors["centre"], tensors["damping"]
            )
        # Alignment centres the anchors, so it needs at least two.
        if catalogue.vectors is not None and len(anchors := _select_anchors(catalogue, new_items)) > 1:
            supplied_items = new_items[catalogue.has_vector[new_items]]
            text_vectors[supplied_items] = align_vectors(
                catalogue.vectors[supplied_items], catalogue.vectors[anchors], text_vectors[anchors]
            )
        return cls(catalogue, tensors)

    def save(self, source: ModelSource, directory: Path) -> None:
        """Write the table. Items of `source` that are not in the catalogue keep their tensors, as inactive items."""
        items = self.catalogue.items
        tensors = dict(self.tensors)
        is_active = np.ones(len(items), bool)
        if stored_items := load_stored_items(source):
            is_removed = ~pc.is_in(stored_items["item_id"], items["item_id"]).to_numpy()
            stored_tensors = load_file(source.directory / ITEM_TENSORS_FILE)
            for name in tensors.keys() - GLOBAL_TENSOR_NAMES:
                if name not in stored_tensors:  # a plugin added this parameter after `source` was saved
                    shape = (len(stored_items), *tensors[name].shape[1:])
                    stored_tensors[name] = np.broadcast_to(tensors[name].mean(0), shape)
                tensors[name] = np.concatenate([tensors[name], stored_tensors[name][is_removed]])
            items = pa.concat_tables([items, stored_items.drop_columns("active").filter(is_removed)])
            is_active = np.concatenate([is_active, np.zeros(is_removed.sum(), bool)])
        pq.write_table(items.append_column("active", pa.array(is_active)), directory / ITEMS_FILE_NAME)
        save_file(tensors, directory / ITEM_TENSORS_FILE)


def is_recommender(source: ModelSource) -> bool:
    return ITEM_TENSORS_FILE in source.files


def load_stored_items(source: ModelSource) -> pa.Table | None:
    """Return the columns item_id, title, text and active. Row i describes row i of each per-item tensor."""
    return pq.read_table(source.directory / ITEMS_FILE_NAME) if is_recommender(source) else None


def load_stored_catalogue(source: ModelSource) -> Catalogue | None:
    """Return the active items of `source`, or None if it is not a recommender."""
    items = load_stored_items(source)
    return items and Catalogue(f"of {source.name}", items.filter(items["active"]).drop_columns("active"))


def find_items_to_embed(source: ModelSource, catalogue: Catalogue) -> np.ndarray:
    """Return the catalogue indices of the new items that have no user-supplied vector or that are anchors."""
    new_items = _find_new_items(source, catalogue)
    new_anchors = np.intersect1d(_select_anchors(catalogue, new_items), new_items)
    return np.union1d(new_items[~catalogue.has_vector[new_items]], new_anchors)


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def compute_directions(states: np.ndarray, centre: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """The numpy equivalent of `RecommendModel.direction`."""
    return normalize_rows((states - centre) * damping)


def align_vectors(vectors: np.ndarray, anchors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Centre `vectors`, apply the rotation that best maps `anchors` to `targets`, and normalize the result.

    The rotation is the orthogonal Procrustes solution, so it preserves the similarities among `vectors`.
    """
    centre = anchors.mean(0)
    left, _, right = np.linalg.svd(normalize_rows(anchors - centre).T @ targets, full_matrices=False)
    return normalize_rows((vectors - centre) @ left @ right)


def _initialize_tensors(item_states: np.ndarray, item_count: int) -> dict[str, np.ndarray]:
    shape = (item_count, item_states.shape[1])
    dimension_norms = np.linalg.norm(item_states, axis=0).clip(1e-12)
    return {
        "text_vector": np.zeros(shape, np.float32),
        "residual": np.zeros(shape, np.float32),
        "bias": np.zeros(item_count, np.float32),
        # Hidden states are anisotropic: they share a mean direction that carries no information about an item.
        "centre": item_states.mean(0),
        "damping": (MAX_DIMENSION_NORM_RATIO * np.median(dimension_norms) / dimension_norms).clip(max=1),
        "log_scale": np.log([INITIAL_SCALE], dtype=np.float32),
    }


def _load_tensors(source: ModelSource, stored_items: pa.Table, catalogue: Catalogue) -> dict[str, np.ndarray]:
    """Return the stored tensors in the order of `catalogue`, with the mean row for each unknown item."""
    tensors = load_file(source.directory / ITEM_TENSORS_FILE)
    stored_indices = pc.index_in(catalogue.items["item_id"], stored_items["item_id"]).fill_null(-1).to_numpy()
    for name in tensors.keys() - GLOBAL_TENSOR_NAMES:
        # Softmax is invariant to a shift common to all items, so the neutral value is the mean, not zero.
        mean = tensors[name].mean(0)
        tensors[name] = tensors[name][stored_indices]
        tensors[name][stored_indices < 0] = mean
    return tensors


def _find_new_items(source: ModelSource, catalogue: Catalogue) -> np.ndarray:
    """Return the catalogue indices of the items that `source` does not store, or stores with a different text."""
    stored_items = load_stored_items(source)
    if stored_items is None:
        return np.arange(len(catalogue))
    stored_texts = stored_items["text"].take(pc.index_in(catalogue.items["item_id"], stored_items["item_id"]))
    return np.flatnonzero(pc.not_equal(stored_texts, catalogue.items["text"]).fill_null(True).to_numpy())


def _select_anchors(catalogue: Catalogue, new_items: np.ndarray) -> np.ndarray:
    """Return a subsample of the items with a user-supplied vector, without `new_items` if enough others remain."""
    supplied_items = np.flatnonzero(catalogue.has_vector)
    known_items = np.setdiff1d(supplied_items, new_items)
    anchors = known_items if len(known_items) >= min(ANCHOR_COUNT, len(supplied_items) / 2) else supplied_items
    return anchors[:: max(1, len(anchors) // ANCHOR_COUNT)]
