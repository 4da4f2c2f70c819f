"""The selection stage: writes the top k scored rows with their weights. It needs neither Ray nor torch."""

import numpy as np
import pyarrow as pa

from capt_ray.config.options import SelectionOptions
from capt_ray.data.columns import GENERATED_COLUMNS, ROW_CLASS_COLUMN, SKIP_REASON_COLUMN, WEIGHT_COLUMN
from capt_ray.data.rows import Rows, open_rows
from capt_ray.data.writers import RowWriter, SkippedRowWriter
from capt_ray.errors import InputError
from capt_ray.selection.criteria import Criterion, compute_importance, get_criterion
from capt_ray.selection.diagnostics import ROW_CLASSES
from capt_ray.selection.ranking import (
    compute_class_thresholds,
    compute_selection_mask,
    extract_losses,
    has_losses,
    iterate_batches,
)
from capt_ray.stages.job import Job
from capt_ray.storage.artifacts import ArtifactWriter, Result
from capt_ray.storage.location import Location

INVALID_LOSS_REASON = "a loss is missing, negative or not finite, or L_p + δ is zero"
INVALID_PLUGIN_VALUE_REASON = "the criterion returned no finite number"


def select_rows(job: Job, stage_name: str, scores: Rows, options: SelectionOptions) -> Rows:
    result = job.run_stage(stage_name, lambda directory: write_selection(scores, options, directory, job.reuse))
    return open_rows(result["out"], stage_name)


def write_selection(scores: Rows, options: SelectionOptions, output_directory: Location, reuse: bool) -> Result:
    criterion = get_criterion(options.criterion)
    _validate_score_columns(scores, criterion, options.criterion)
    scores.validate_columns_absent(WEIGHT_COLUMN, ROW_CLASS_COLUMN, SKIP_REASON_COLUMN)
    recorded_options = options.get_values(SelectionOptions)
    if criterion.source_fingerprint:
        recorded_options["code"] = criterion.source_fingerprint
    output = ArtifactWriter(output_directory, "select", {"scores": scores}, recorded_options)
    if reuse and (cached_result := output.load_cached_result()):
        return cached_result

    thresholds = compute_class_thresholds(scores) if has_losses(scores) else None
    values, is_selected = compute_selection_mask(scores, options)
    is_candidate = np.isfinite(values)
    weights = values if criterion.is_weight and options.weighting else np.broadcast_to(1.0, len(values))
    skip_reason = INVALID_PLUGIN_VALUE_REASON if criterion.source_fingerprint else INVALID_LOSS_REASON
    candidate_counts = np.zeros(len(ROW_CLASSES), np.int64)
    selected_counts = np.zeros(len(ROW_CLASSES), np.int64)

    with output.open_staging_directory() as staging:
        skipped_rows = SkippedRowWriter(staging / "set_aside")
        with RowWriter(staging / "rows") as writer:
            for table, span in iterate_batches(scores):
                invalid_rows = table.filter(~is_candidate[span])
                skipped_rows.add_rows(invalid_rows, [skip_reason] * len(invalid_rows))
                selected_rows = table.filter(is_selected[span])
                if thresholds:
                    classes = thresholds.classify_rows(*extract_losses(scores, table))
                    candidate_counts += np.bincount(classes[is_candidate[span]], minlength=len(ROW_CLASSES))
                    selected_counts += np.bincount(classes[is_selected[span]], minlength=len(ROW_CLASSES))
                    importances = compute_importance(*extract_losses(scores, selected_rows), options.delta)
                    selected_rows = _add_importance_and_class(selected_rows, importances, classes[is_selected[span]])
                writer.write(selected_rows.append_column(WEIGHT_COLUMN, pa.array(weights[span][is_selected[span]])))
        candidate_count = int(is_candidate.sum())
        skip_statistics = skipped_rows.close(candidate_count, scores.name)
        result: Result = {
            "criterion": options.criterion,
            "rows": writer.row_count,
            "candidates": candidate_count,
            "min_weight": float(weights[is_selected].min()),
            "max_weight": float(weights[is_selected].max()),
        }
        if thresholds:
            result["classes"] = {
                name: {"rows": int(candidate_counts[index]), "kept": int(selected_counts[index])}
                for index, name in enumerate(ROW_CLASSES)
            }
            result |= thresholds._asdict()
        return output.commit(result | skip_statistics)


def _validate_score_columns(scores: Rows, criterion: Criterion, criterion_name: str) -> None:
    """Raise `InputError` if `scores` lacks a column that `criterion` reads."""
    try:
        scores.validate_columns_present(*criterion.columns)
    except InputError as error:
        if set(criterion.columns) - set(scores.columns) <= set(GENERATED_COLUMNS):
            hint = f"criterion={criterion_name!r} ranks the output of `capt-ray score --criterion {criterion.scoring}`."
            raise InputError(f"{error}\n{hint}") from None
        raise


def _add_importance_and_class(rows: pa.Table, importances: np.ndarray, classes: np.ndarray) -> pa.Table:
    rows = rows.select([name for name in rows.column_names if name != "importance"])
    return rows.append_column("importance", pa.array(importances)).append_column(
        ROW_CLASS_COLUMN, pa.array(ROW_CLASSES).take(classes)
    )
