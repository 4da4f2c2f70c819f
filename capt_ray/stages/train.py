"""The training stage: validates and tokenizes rows on the driver, and has the executor's workers fine-tune a model."""

import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from capt_ray.config.options import EngineOptions, InferenceOptions, MemoryOptions, TrainingOptions
from capt_ray.data.columns import GENERATED_COLUMNS, set_column
from capt_ray.data.rows import Rows
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.weights import resolve_lora_rank
from capt_ray.errors import InputError
from capt_ray.reporting.progress import Progress
from capt_ray.runtime.executor import Executor, StepListener, TrainingOutcome
from capt_ray.stages.inference import InferenceRun, log_packing
from capt_ray.stages.job import Job
from capt_ray.stages.memory import MemoryUpdate, prepare_memory
from capt_ray.storage.artifacts import ArtifactInput, ArtifactWriter, Result
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.protocols import SupportsEncoderFitting
from capt_ray.tasks.recommend.rta import Rta
from capt_ray.tasks.recommend.task import RecommendTask
from capt_ray.training.holdout import TokenizedHoldout
from capt_ray.training.loop import LOG_FILE, StepMetrics, TrainRequest
from capt_ray.training.segments import TrainingSegment, is_weighted, tokenize_segment, validate_weights

# The usual learning rates assume this hidden size. Narrower models need higher ones.
REFERENCE_HIDDEN_SIZE = 4096
LORA_LEARNING_RATE = 2e-4
FULL_LEARNING_RATE = 2e-5
REINDEX_BLOCK_ROWS = 64

# Fitting encoders seeds and draws from torch's global generator, which concurrent trials share.
_random_state_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class TrainingSpec:
    """What to train on, and what else the stage does."""

    segments: Sequence[TrainingSegment]
    options: TrainingOptions
    label_counts: np.ndarray | None = None
    """If set, training ends with item-prior calibration."""
    memory: MemoryUpdate | None = None
    holdout: Rows | None = None
    """Evaluated at the end."""
    monitors_holdout: bool = False
    """Whether `holdout` is also evaluated during training."""
    exclude_seen: bool = False
    """For the ranking metrics on `holdout`."""
    reindex: bool = False
    saves_each_epoch: bool = False

    @property
    def row_sets(self) -> dict[str, Rows]:
        return {name: rows for segment in self.segments for name, rows in segment.row_sets.items()}

    @property
    def inputs(self) -> dict[str, Rows]:
        inputs = self.row_sets | (self.memory.inputs if self.memory else {})
        return inputs | {"check": self.holdout} if self.holdout else inputs

    def get_recorded_options(self) -> dict[str, Any]:
        options = self.options.model_dump()
        options |= {f"{segment.name}_epochs": segment.epoch_count for segment in self.segments[1:]}
        if self.label_counts is not None:
            options["counts"] = hashlib.sha256(self.label_counts.tobytes()).hexdigest()
        if self.memory:
            options |= self.memory.options.get_values(MemoryOptions)
        return options | {name: True for name in ("exclude_seen", "reindex") if getattr(self, name)}


def train_model(
    job: Job, stage_name: str, model_name: str, spec: TrainingSpec, listener: StepListener | None = None
) -> str:
    """Fine-tune `model_name`, and return the trained model's path. A `listener` replaces the progress bar."""
    result = job.run_stage(stage_name, lambda directory: _write_model(job, directory, model_name, spec, listener))
    return str(result["out"])


def _write_model(
    job: Job, directory: Location, model_name: str, spec: TrainingSpec, listener: StepListener | None
) -> Result:
    first_segment = spec.segments[0]
    task = job.resolve_task(first_segment.rows, [model_name], spec.options, is_training=True)
    for rows in spec.row_sets.values():
        task.validate_rows(rows)
        validate_weights(rows)
    if spec.reindex:
        _validate_reindexing(task)
    options = resolve_training_defaults(spec.options, task)
    if "tau" in task.unused_options or not any(is_weighted(segment.rows) for segment in spec.segments):
        options = options.model_copy(update={"tau": 0.0})  # the manifest records the value that training uses
    spec = replace(spec, options=options, memory=spec.memory if task.supports_memory else None)

    inputs: dict[str, ArtifactInput] = {"model": task.sources[0], **spec.inputs, **task.inputs}
    output = ArtifactWriter(directory, "train", inputs, spec.get_recorded_options())
    if cached_result := job.load_cached_result(output):
        return cached_result

    with output.open_staging_directory() as staging:
        job.executor.allocate_workers(options)
        job.executor.validate_storage(task, spec.row_sets.values(), staging)
        log_packing(task, options)
        if isinstance(task, SupportsEncoderFitting):
            with _random_state_lock:
                task.fit_encoders(first_segment.rows, options.seed)
        if spec.reindex:
            relabelled_rows = _relabel_with_generated_titles(job.executor, first_segment.rows, task, options)
            spec = replace(spec, segments=[replace(first_segment, rows=relabelled_rows), *spec.segments[1:]])
        result = _tokenize_and_train(job, task, spec, output, listener)
        base_weights = task.sources[0].full_weights.weights_fingerprint if options.lora_rank else None
        return output.commit(result, max_length=task.max_length, base_weights=base_weights)


def resolve_training_defaults(options: TrainingOptions, task: Task) -> TrainingOptions:
    """Return `options` with the defaults that depend on the model filled in."""
    lora_rank = resolve_lora_rank(task.sources[0], options.lora_rank)
    width_scale = math.sqrt(REFERENCE_HIDDEN_SIZE / task.sources[0].config.get_text_config().hidden_size)
    learning_rate = options.learning_rate or (LORA_LEARNING_RATE if lora_rank else FULL_LEARNING_RATE) * width_scale
    resolved_values = {"lora_rank": lora_rank, "learning_rate": learning_rate, "max_length": task.max_length}
    return TrainingOptions.parse(options.get_values(TrainingOptions) | resolved_values)


def _tokenize_and_train(
    job: Job, task: Task, spec: TrainingSpec, output: ArtifactWriter, listener: StepListener | None
) -> Result:
    executor = job.executor
    directory, tokenize = output.staging_directory, executor.tokenize_rows
    tokenized = [tokenize_segment(segment, task, spec.options, tokenize, directory) for segment in spec.segments]
    holdout = memory = None
    if spec.holdout:
        encoders = task.get_evaluation_encoders(spec.exclude_seen)
        fits_memory = bool(spec.memory and spec.memory.fits_weights)
        holdout = TokenizedHoldout.from_rows(spec.holdout, encoders, tokenize, fits_memory, spec.monitors_holdout)
    if isinstance(task, RecommendTask) and task.supports_memory:
        is_fine_tuned = any(segment.epoch_count for segment in spec.segments)
        memory = prepare_memory(job, task, spec.memory, spec.holdout, is_fine_tuned)
    request = TrainRequest(
        segments=[segment for segment, _ in tokenized],
        options=spec.options,
        output_directory=directory,
        checkpoint_directory=output.resume_directory,
        holdout=holdout,
        label_counts=spec.label_counts,
        trains_head_only=spec.reindex,
        saves_each_epoch=spec.saves_each_epoch,
    )

    if listener:
        outcome = executor.run_training(task, request, listener)
    else:
        with Progress("train", sum(segment.step_count for segment in request.segments), "steps") as progress:
            outcome = executor.run_training(task, request, partial(_show_progress, progress))
    log = (directory / LOG_FILE).read_json()
    result = _build_result(task, request, outcome, [statistics for _, statistics in tokenized], log)
    if memory and len(memory.rows):
        if log.get("memory"):
            memory = memory.with_fit(log["memory"])
        with directory.open_local_directory() as local_directory:
            memory.save(local_directory)
        result["memory"] = {"rows": len(memory.rows), "weights": memory.weights and memory.weights.values}
    return result


def _show_progress(progress: Progress, metrics: StepMetrics) -> bool:
    progress.set_completed_count(metrics["step"], f"loss {metrics['loss']:.3f}")
    return True


def _build_result(
    task: Task, request: TrainRequest, outcome: TrainingOutcome, segment_results: list[Result], log: dict[str, Any]
) -> Result:
    for segment_result, losses in zip(segment_results, log["losses"], strict=True):
        last_epoch_losses = losses[-len(losses) // segment_result["epochs"] :] if losses else []
        segment_result["loss"] = float(np.mean(last_epoch_losses)) if last_epoch_losses else None
    result = {
        "task": task.name,
        **segment_results[0],
        "then": segment_results[1:],
        "workers": outcome.allocation.worker_count,
        "device": outcome.allocation.device,
        "dtype": log["dtype"],
        "step_seconds": log["seconds"],
        "median_step_seconds": log["median_step_seconds"],
        "recounted": request.label_counts is not None,
        "steps_resumed": outcome.resumed_step_count,
    }
    if "check" in log:
        result["check"] = log["check"]
    return result


def _validate_reindexing(task: Task) -> None:
    source = task.sources[0]
    is_rta = isinstance(task, RecommendTask) and issubclass(task.recommender.model_class, Rta)
    if not is_rta or not is_causal(source.config) or source.load_tokenizer().eos_token_id is None:
        raise InputError("option 'reindex' requires recommender='rta' on a causal language model")


def _relabel_with_generated_titles(executor: Executor, rows: Rows, task: Task, options: EngineOptions) -> Rows:
    """Return one row per item that the language model generates for a context. RTA's reindex step trains on these."""
    assert isinstance(task, RecommendTask)
    inference_options = InferenceOptions.parse(
        options.get_values(EngineOptions) | {"compile": False, "block_rows": REINDEX_BLOCK_ROWS}
    )
    tables = []
    for block, (values,) in InferenceRun(executor, "reindex", rows, task, inference_options, Rta.generate_items):
        row_indices, ranks = np.nonzero(values["items"] >= 0)
        contexts = block.select([name for name in block.column_names if name not in ("id", *GENERATED_COLUMNS)]).take(
            row_indices
        )
        item_ids = task.catalogue.items["item_id"].take(values["items"][row_indices, ranks])
        tables.append(set_column(contexts, "item_id", item_ids))
    if not any(map(len, tables)):
        raise InputError(f"cannot reindex: {task.sources[0].name} generates no title that is close to the catalogue's")
    return Rows.from_table(f"{rows.name} (reindexed)", pa.concat_tables(tables))
