"""The scoring stage: both losses and the importance of every row, or its influence."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from torch import Tensor

from capt_ray.config.options import DEFAULT_DELTA, InferenceOptions
from capt_ray.data.columns import GENERATED_COLUMNS, INFLUENCE_COLUMNS, LOSS_COLUMNS
from capt_ray.data.loss_cache import LossCacheWriter
from capt_ray.data.rows import Rows, open_rows
from capt_ray.data.writers import RowWriter
from capt_ray.engine.packing import Batch
from capt_ray.runtime.executor import retry_on_node_loss
from capt_ray.selection.criteria import compute_importance
from capt_ray.stages.inference import InferenceRun
from capt_ray.stages.influence import InfluenceSpec, create_influence_task
from capt_ray.stages.job import Job
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, Result
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example
from capt_ray.tasks.forward import Readout, read_losses
from capt_ray.tasks.recommend.model import RecommendModel
from capt_ray.tasks.recommend.task import RecommendTask

LOSS_CACHE_DIRECTORY = "losses"

logger = logging.getLogger(__name__)


class SeededNegatives(NamedTuple):
    """The negatives of the recommend task's loss, which are the same for every row and for both models."""

    negative_count: int
    seed: int

    def read_losses(self, model: RecommendModel, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        return {"loss": model.compute_seeded_losses(batch, examples, self.negative_count, self.seed)}


@dataclass(frozen=True)
class ScoringSpec:
    options: InferenceOptions
    influence: InfluenceSpec | None = None
    """None to score by the losses of the stale model and the proxy."""
    negatives: SeededNegatives | None = None
    """None for the loss over the full catalogue."""

    @property
    def criterion(self) -> str:
        return self.influence.criterion if self.influence else "capt"


def score_rows(job: Job, stage_name: str, rows: Rows, models: Mapping[str, str], spec: ScoringSpec) -> Rows:
    """Return `rows` with their scores. `models` has the paths of the stale model and, if it is needed, the proxy."""
    result = job.run_stage(stage_name, lambda directory: write_scores(job, directory, rows, models, spec))
    return open_rows(result["out"], "scores")


@retry_on_node_loss
def write_scores(job: Job, directory: Location, rows: Rows, models: Mapping[str, str], spec: ScoringSpec) -> Result:
    options, influence = spec.options, spec.influence
    has_warm_up = bool(influence and influence.warm_up)
    if has_warm_up:
        options = options.model_copy(update={"compile": False})  # LESS needs hooks inside the layers
    rows.validate_columns_absent(*GENERATED_COLUMNS)
    model_names = {"target": models["stale"]} if influence else {"target": models["stale"], "proxy": models["proxy"]}
    other_row_sets = [influence.validation] if influence else []
    task = job.resolve_task(rows, list(model_names.values()), options, other_row_sets=other_row_sets)
    task.validate_rows(rows)

    inputs: dict[str, ArtifactInput] = {
        **dict(zip(model_names, task.sources, strict=True)),
        "data": rows,
        **task.inputs,
    }
    recorded_options = options.get_values(InferenceOptions) | {"max_length": task.max_length}
    negatives = spec.negatives if isinstance(task, RecommendTask) else None
    if negatives:
        recorded_options |= {"negatives": negatives.negative_count, "seed": negatives.seed}
    if influence:
        influence.validate_inputs(task, options)
        inputs["val"] = influence.validation
        recorded_options = influence.get_recorded_options(task) | recorded_options
    # The warm-up trains on a sample of the rows, so added rows would change every score.
    appendable_inputs = [] if has_warm_up else ["data", "history"]
    output = ArtifactWriter(directory, "score", inputs, recorded_options, appendable_inputs)
    if cached_result := job.load_cached_result(output):
        return cached_result

    with output.open_staging_directory():
        if not influence:
            readout = negatives.read_losses if negatives else read_losses
            result = _write_scored_rows(job, rows, task, options, readout, LOSS_COLUMNS, output)
            is_sampled = negatives and negatives.negative_count < task.output_size
            return output.commit(result | {"delta": DEFAULT_DELTA, "choices": None if is_sampled else task.class_count})
        scratch_directory = output.resume_directory.parent / f"{output.resume_directory.name}-models"
        task, held_bytes = create_influence_task(
            job, rows, models["stale"], task, influence, options, scratch_directory
        )
        result = _write_scored_rows(
            job, rows, task, options, read_losses, [INFLUENCE_COLUMNS[influence.criterion]], output
        )
        return output.commit(result | {"criterion": influence.criterion, "held_bytes": held_bytes})


def _write_scored_rows(
    job: Job,
    rows: Rows,
    task: Task,
    options: InferenceOptions,
    readout: Readout,
    column_names: Sequence[str],
    output: ArtifactWriter,
) -> Result:
    """Each of the task's models fills one of `column_names`."""
    cached_files = output.list_reusable_files(LOSS_CACHE_DIRECTORY) if job.reuse else []
    cache_directory = output.staging_directory / LOSS_CACHE_DIRECTORY
    resumed_count = 0
    with (
        LossCacheWriter(
            cached_files, output.resume_directory, cache_directory, rows.count, column_names
        ) as cache_writer,
        RowWriter(output.staging_directory / "rows") as row_writer,
    ):
        loss_cache = cache_writer.cache
        if len(loss_cache.keys):
            logger.info("score: resuming with %s cached losses", f"{len(loss_cache.keys):,}")
        run = InferenceRun(job.executor, "score", rows, task, options, readout, output.staging_directory, loss_cache)
        for block, values in run:
            columns = {name: model_values["loss"] for name, model_values in zip(column_names, values, strict=True)}
            cache_writer.add_losses(values[0]["key"], list(columns.values()), values[0]["is_new"])
            resumed_count += int((~values[0]["is_new"]).sum())
            if column_names == LOSS_COLUMNS:
                columns["importance"] = compute_importance(**columns, delta=DEFAULT_DELTA)
            for name, column in columns.items():
                block = block.append_column(name, pa.array(column))
            row_writer.write(block)
    return {**run.run_statistics, "rows_resumed": resumed_count}
