"""Ends `adapt` or `sweep` by publishing the selected model and a report."""

from collections.abc import Mapping

import pyarrow.parquet as pq

from capt_ray.data.catalogue import ITEMS_FILE_NAME
from capt_ray.evaluation.model_selection import apply_catalogue_changes
from capt_ray.reporting.run_report import render_run_report
from capt_ray.reporting.selection_summary import load_selection_summary
from capt_ray.selection.diagnostics import ROW_CLASSES
from capt_ray.stages.phase import AdaptJob
from capt_ray.stages.plan import AdaptPlan, disable_training
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.artifacts import REPORT_FILE, ArtifactWriter, Result, copy_artifact
from capt_ray.storage.location import Location
from capt_ray.training.segments import TrainingSegment


def publish_model(
    job: AdaptJob,
    plan: AdaptPlan,
    models: Mapping[str, str],
    evaluation: Result,
    output: ArtifactWriter,
    show_text: bool,
    **extra_fields: object,
) -> Result:
    """Write the selected model, `metrics.json` and the report, and commit `output`."""
    data, evaluation = job.data, dict(evaluation)
    result: Result = {"recipe": plan.recipe_name, "plan": plan.explanation, "overlap": data.overlap}
    result |= {name: evaluation.pop(name) for name in ("verdict", "metrics", "comparison", "shift")}
    result |= {"stages": {**job.results, "evaluation": evaluation}, **extra_fields}

    model_directory = _write_selected_model(job, plan, models, result["verdict"]["model"])
    changes = count_catalogue_changes(Location.from_path(data.task.sources[0].directory), model_directory)
    result["verdict"] = apply_catalogue_changes(result["verdict"], changes)
    result |= {
        "model": str(model_directory),
        "report": str(output.output_directory / REPORT_FILE),
        "seconds": output.elapsed_seconds,
    }
    summary = load_selection_summary(output.output_directory, result, show_text)
    if summary and show_text:
        result["examples"] = {
            name: quotes[0].to_short_dict() for name, quotes in summary.examples.items() if name in ROW_CLASSES
        }
    (output.staging_directory / "metrics.json").write_json(result)
    (output.staging_directory / REPORT_FILE).write_text(
        render_run_report(output.output_directory.name, result, summary, None, show_text)
    )
    return output.commit(result)


def _write_selected_model(job: AdaptJob, plan: AdaptPlan, models: Mapping[str, str], selected_name: str) -> Location:
    directory = job.output_directory / "model"
    if selected_name == "stale":
        # Zero epochs of training save it, since it may be a Hugging Face id or lack the catalogue's new items.
        assert plan.training
        segments = [TrainingSegment("data", job.data.recent, 0)]
        spec = TrainingSpec(segments=segments, options=disable_training(plan.training))
        train_model(job.fork(), "model", job.stale_model, spec)
    else:
        copy_artifact(Location.from_path(models[selected_name]), directory)
    return directory


def count_catalogue_changes(previous_model_directory: Location, model_directory: Location) -> dict[str, int]:
    """Return the numbers of active items that were `added`, `retired` or `edited`."""
    previous, current = _load_active_items(previous_model_directory), _load_active_items(model_directory)
    return {
        "added": len(current.keys() - previous.keys()),
        "retired": len(previous.keys() - current.keys()),
        "edited": sum(previous[item_id] != current[item_id] for item_id in previous.keys() & current.keys()),
    }


def _load_active_items(model_directory: Location) -> dict[str, tuple[str, str | None]]:
    """Return the title and text by item id. A text model and an untrained model have no items."""
    file = model_directory / ITEMS_FILE_NAME
    if not file.is_file():
        return {}
    items = pq.read_table(file.path, filesystem=file.filesystem).to_pylist()
    return {item["item_id"]: (item["title"], item.get("text")) for item in items if item.get("active", True)}
