"""The pilot experiment's rows: familiar rows and synthetic outliers, to trace through each criterion's ranking."""

import re
from collections import defaultdict

import numpy as np
import pyarrow as pa

from capt_ray.data.catalogue import Catalogue
from capt_ray.data.columns import normalize_ids, set_column
from capt_ray.data.splits import get_prompt_texts
from capt_ray.errors import InputError
from capt_ray.experiments.study_design import StudyDesign
from capt_ray.tasks.recommend.task import RecommendTask

PILOT_CLASS_COLUMN = "pilot_kind"
PILOT_CLASSES = ("familiar", "outlier")
# A row is compared with at most this many earlier rows of its item.
MAX_COMPARED_ROWS = 50
OUTLIER_CANDIDATE_COUNT = 20


def create_pilot_rows(design: StudyDesign, row_count: int) -> pa.Table:
    data, earlier_row_sets = design.first_data, design.phases[0].earlier_row_sets
    if not isinstance(data.task, RecommendTask) or not earlier_row_sets:
        raise InputError("option 'pilot' requires recommend rows, and an earlier phase in which to find familiar rows")
    earlier_rows = earlier_row_sets[-1].read_table()
    return inject_synthetic_outliers(
        data.train.read_table(), earlier_rows, data.task.catalogue, row_count, design.seeds[0]
    )


def inject_synthetic_outliers(
    rows: pa.Table, earlier_rows: pa.Table, catalogue: Catalogue, row_count: int, seed: int
) -> pa.Table:
    """Return `rows` with `row_count` rows of each of `PILOT_CLASSES`, labelled in `PILOT_CLASS_COLUMN`.

    Familiar rows have an earlier row's item and the highest word overlap with its context. Outliers are other rows,
    relabelled with one of the rarest items, if possible one whose title shares no word with the context.
    """
    item_ids = normalize_ids(rows["item_id"]).to_pylist()
    context_words = list(map(_extract_words, get_prompt_texts(rows)))
    similarities = _compute_similarities(item_ids, context_words, earlier_rows)
    if row_count > (max_count := min(int(np.count_nonzero(similarities)), len(rows) // 2)):
        raise InputError(f"pilot={row_count} is too large: the first phase has rows for {max_count:,} at most")
    classes = np.full(len(rows), None)
    order = np.argsort(-similarities, kind="stable")
    classes[order[:row_count]] = "familiar"

    generator = np.random.default_rng(seed)
    all_item_ids = pa.chunked_array(
        [normalize_ids(table["item_id"]).combine_chunks() for table in (rows, earlier_rows)]
    )
    item_counts = np.bincount(catalogue.look_up_ids(all_item_ids).drop_null().to_numpy(), minlength=len(catalogue))
    rare_indices = np.flatnonzero(item_counts <= max(np.quantile(item_counts, 0.25), np.partition(item_counts, 1)[1]))
    for index in generator.choice(order[row_count:], row_count, replace=False):
        candidate_indices = generator.choice(
            rare_indices, min(len(rare_indices), OUTLIER_CANDIDATE_COUNT), replace=False
        )
        unrelated_item = min(
            catalogue.items.take(candidate_indices).to_pylist(),
            key=lambda item: (
                item["item_id"] == item_ids[index],
                bool(_extract_words(item["title"]) & context_words[index]),
            ),
        )
        item_ids[index] = unrelated_item["item_id"]
        classes[index] = "outlier"
    rows = set_column(rows, "item_id", pa.array(item_ids, pa.string()))
    return set_column(rows, PILOT_CLASS_COLUMN, pa.array(classes, pa.string()))


def _compute_similarities(item_ids: list[str], context_words: list[set[str]], earlier_rows: pa.Table) -> np.ndarray:
    """Return each row's highest Jaccard similarity to an earlier context with the same item."""
    earlier_words: dict[str, list[set[str]]] = defaultdict(list)
    for item_id, text in zip(
        normalize_ids(earlier_rows["item_id"]).to_pylist(), get_prompt_texts(earlier_rows), strict=True
    ):
        if len(earlier_words[item_id]) < MAX_COMPARED_ROWS:
            earlier_words[item_id].append(_extract_words(text))
    return np.array(
        [
            max((len(words & other) / max(1, len(words | other)) for other in earlier_words[item_id]), default=0)
            for item_id, words in zip(item_ids, context_words, strict=True)
        ]
    )


def _extract_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
