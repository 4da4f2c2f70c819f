"""Loading of a run's row selection for its report: the losses, the selection mask and example rows."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capt_ray.config.options import SelectionOptions
from capt_ray.data.catalogue import ITEMS_FILE_NAME, get_titles_by_id
from capt_ray.data.chats import (
    TextPair,
    format_transcript,
    parse_text_row,
    read_field_cells,
    read_text_cells,
    resolve_context,
)
from capt_ray.data.columns import INFLUENCE_COLUMNS, LOSS_COLUMNS, get_text_values, normalize_ids
from capt_ray.data.events import find_event_columns, has_event_columns, parse_labels
from capt_ray.data.rows import Rows, open_rows
from capt_ray.errors import InputError
from capt_ray.plugins import is_import_path
from capt_ray.reporting.formatting import truncate_left
from capt_ray.selection.criteria import compute_importance
from capt_ray.selection.diagnostics import ClassThresholds, select_example_rows
from capt_ray.selection.ranking import compute_selection_mask, extract_losses, read_identity_keys
from capt_ray.storage.artifacts import Result, read_complete_manifest
from capt_ray.storage.location import Location


class ExampleRow(NamedTuple):
    context: str
    label: str
    loss_target: float
    loss_proxy: float
    importance: float

    def to_short_dict(self) -> dict[str, object]:
        """Return an entry of a result's `examples`, with the texts shortened to fit on one terminal line."""
        return {
            "context": truncate_left(" ".join(self.context.split()), 60),
            "answer": " ".join(self.label.split())[:40],
            "loss_target": float(self.loss_target),
            "loss_proxy": float(self.loss_proxy),
        }


class SelectionSummary(NamedTuple):
    options: SelectionOptions
    loss_target: np.ndarray
    loss_proxy: np.ndarray
    is_selected: np.ndarray
    examples: dict[str, list[ExampleRow]]
    """Example rows, by the categories of `select_example_rows`."""
    top_item_fractions: tuple[float, float] | None
    """The fraction of the selected rows, and of all rows, whose item is one of the three most often selected."""


def load_selection_summary(run_directory: Location, result: Result, show_text: bool) -> SelectionSummary | None:
    """Return None unless the run scored its rows by loss. If `show_text` is false, no example rows are loaded."""
    stages = result["stages"]
    if "scores" not in stages or stages["scores"].get("criterion") in INFLUENCE_COLUMNS:
        return None
    manifest = read_complete_manifest(run_directory / "selected")
    if not manifest:
        raise InputError(f"the subdirectory 'selected' of {run_directory} is missing or incomplete; repeat the run")
    options = SelectionOptions.parse({name: value for name, value in manifest["settings"].items() if name != "code"})
    scores = open_rows(run_directory / "scores", "scores")
    loss_target, loss_proxy = extract_losses(scores, scores.read_table(LOSS_COLUMNS))
    if is_import_path(options.criterion):
        # Reading a run directory must never execute code that it names, so the plugin is not imported.
        ranking_values = compute_importance(loss_target, loss_proxy, options.delta)
        selected_rows = open_rows(run_directory / "selected", "selected")
        is_selected = np.isin(_read_all_keys(scores), _read_all_keys(selected_rows))
    else:
        ranking_values, is_selected = compute_selection_mask(scores, options)

    indices_by_category = {}
    if show_text:
        thresholds = ClassThresholds(*(manifest["result"][field] for field in ClassThresholds._fields))
        class_indices = thresholds.classify_rows(loss_target, loss_proxy)
        indices_by_category = select_example_rows(loss_target, loss_proxy, ranking_values, is_selected, class_indices)
    example_indices = [index for indices in indices_by_category.values() for index in indices]
    importances = compute_importance(loss_target[example_indices], loss_proxy[example_indices], options.delta)
    titles = _load_titles(run_directory / "model" / ITEMS_FILE_NAME)
    examples_by_index = {
        index: ExampleRow(*get_input_and_label(row, titles), loss_target[index], loss_proxy[index], row_importance)
        for index, row, row_importance in zip(example_indices, scores.take(example_indices), importances, strict=True)
    }
    examples = {
        category: [examples_by_index[index] for index in indices] for category, indices in indices_by_category.items()
    }
    top_item_fractions = _compute_top_item_fractions(scores, is_selected) if titles else None
    return SelectionSummary(options, loss_target, loss_proxy, is_selected, examples, top_item_fractions)


def get_input_and_label(row: pa.Table, titles: dict[str, str] | None) -> tuple[str, str]:
    """Return the model input and the label of a one-row table as text. `titles` is None for the text task."""
    if titles:
        item_id = normalize_ids(row["item_id"])[0].as_py()
        title = titles.get(item_id, item_id)
        if has_event_columns(row.column_names):
            is_liked = parse_labels(row[find_event_columns(row.column_names)["label"]], "scores")[0]
            return f"User {get_text_values(row, 'user_id')[0]}: {title}", "Yes" if is_liked else "No"
        return resolve_context(get_text_values(row, "context")[0], read_field_cells(row, "messages")[0]), title
    text = parse_text_row(read_text_cells(row)[0])
    if isinstance(text, TextPair):
        return text
    return format_transcript(text[:-1]), text[-1]["content"]


def _read_all_keys(rows: Rows) -> np.ndarray:
    return np.array(read_identity_keys(rows, np.ones(rows.count, bool)))


def _compute_top_item_fractions(scores: Rows, is_selected: np.ndarray) -> tuple[float, float]:
    item_ids = scores.read_table(["item_id"])["item_id"]
    item_counts = pa.Table.from_struct_array(item_ids.filter(is_selected).value_counts())
    top_item_ids = item_counts.sort_by([("counts", "descending")])[:3]["values"]
    is_top_item = pc.is_in(item_ids, top_item_ids).to_numpy()
    return float(is_top_item[is_selected].mean()), float(is_top_item.mean())


def _load_titles(items_file: Location) -> dict[str, str] | None:
    if not items_file.is_file():
        return None
    return get_titles_by_id(open_rows(items_file, "items").read_table(["item_id", "title"]))
