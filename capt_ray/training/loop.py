"""The training loop that every rank runs.

Every rank derives the same steps from the seed and processes its part of each. The update therefore depends on neither
the number of ranks nor the micro-batch size, and a resumed run takes the same steps as an uninterrupted one.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
import torch.distributed as dist
from peft.helpers import disable_input_dtype_casting

from capt_ray.config.options import TrainingOptions
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.weights import freeze_lower_layers, make_trainable
from capt_ray.errors import CaptRayError, TrainingConfigurationError
from capt_ray.evaluation.holdout_metrics import STALE_HOLDOUT_FILE, write_holdout_metrics
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task, TaskModel
from capt_ray.tasks.forward import format_non_finite_reason, load_model
from capt_ray.training.checkpoints import (
    find_latest_checkpoint,
    read_training_state,
    restore_optimizer,
    restore_weights,
    save_checkpoint,
)
from capt_ray.training.deepspeed_engine import (
    create_engine,
    explain_out_of_memory,
    gather_parameters,
    restore_linear_function,
)
from capt_ray.training.holdout import HoldoutResult, TokenizedHoldout, evaluate_holdout
from capt_ray.training.segments import TokenizedSegment, shuffle_into_steps
from capt_ray.training.steps import (
    ReferenceModel,
    accumulate_gradients,
    calibrate_model,
    update_model_cache,
)

LOG_FILE = "training.json"
EPOCHS_DIRECTORY = "epochs"
WARMUP_FRACTION = 0.1
# Progress through the first segment at which the holdout set is evaluated. Including the final fine-tuning would
# favour whichever trial had reached it.
EVALUATION_PERCENTAGES = (25, 50, 75)
# Checkpoints are spaced so that they take at most this fraction of the time.
MAX_CHECKPOINT_TIME_FRACTION = 0.05


@dataclass(frozen=True)
class TrainRequest:
    segments: list[TokenizedSegment]
    options: TrainingOptions
    output_directory: Location
    checkpoint_directory: Location
    holdout: TokenizedHoldout | None = None
    """Evaluated at the end and, if it is monitored, at `EVALUATION_PERCENTAGES`."""
    label_counts: np.ndarray | None = None
    """For item-prior calibration at the end."""
    trains_head_only: bool = False
    """Whether to freeze the backbone and the item table."""
    saves_each_epoch: bool = False
    """Whether to write a checkpoint to `EPOCHS_DIRECTORY` after each epoch."""


class StepMetrics(TypedDict):
    step: int
    loss: float
    seconds: float
    holdout: NotRequired[dict[str, float]]
    percentages: NotRequired[list[int]]
    """The entries of `EVALUATION_PERCENTAGES` that this step reached."""


class TrainingCallback:
    def on_step_end(self, metrics: StepMetrics) -> bool:
        """Return whether training should continue. Only rank 0 calls this."""
        return True

    def on_progress_saved(self, step_count: int, loss: float) -> None:
        """Every rank calls this after a checkpoint, and after the model is saved."""


class TrainingStep(NamedTuple):
    segment: TokenizedSegment
    row_indices: np.ndarray
    negatives: np.ndarray | None
    learning_rate_scale: float
    evaluation_percentages: list[int]


def run_training_loop(task: Task, request: TrainRequest, hardware: Hardware, callback: TrainingCallback) -> bool:
    """Train and save the model. Return False, without saving it, if `callback` stopped training early."""
    with restore_linear_function():
        with explain_out_of_memory("loading the model", request.options, dist.get_world_size()):
            trainer = _Trainer(task, request, hardware, callback)
        with (
            explain_out_of_memory("running the model", request.options, dist.get_world_size()),
            # peft would cast each adapter input to float32, which autocast then casts back.
            disable_input_dtype_casting(trainer.model),
        ):
            is_complete = trainer.train_model()
        trainer.engine.destroy()
    return is_complete


class _Trainer:
    def __init__(self, task: Task, request: TrainRequest, hardware: Hardware, callback: TrainingCallback):
        self.task = task
        self.request = request
        self.options = request.options
        self.callback = callback
        self.is_rank_zero = dist.get_rank() == 0
        self.model = _load_trainable_model(task, self.options, hardware)
        # Listed before the lower layers are frozen, because those are saved too.
        named_parameters = self.model.named_parameters(remove_duplicate=False)
        self.saved_parameter_names = {name for name, parameter in named_parameters if parameter.requires_grad}
        freeze_lower_layers(self.model.backbone.model, self.options.tuned_layers)
        if request.trains_head_only:
            for parameter in set(self.model.parameters()) - set(self.model.get_head_parameters().values()):
                parameter.requires_grad_(False)
        self.reference = _load_reference_model(task, self.model, self.options.kl) if self.options.kl else None
        self.checkpoint = find_latest_checkpoint(request.checkpoint_directory)
        if self.checkpoint:
            restore_weights(self.model, self.checkpoint)
        with explain_out_of_memory("allocating optimizer state", self.options, dist.get_world_size()):
            self.engine = create_engine(self.model, self.options)
        self.peak_learning_rates = [group["lr"] for group in self.engine.optimizer.param_groups]
        self.state = read_training_state(self.checkpoint)
        self.next_checkpoint_time = time.monotonic() + self.options.checkpoint_seconds

    def train_model(self) -> bool:
        request, losses = self.request, self.state["losses"]
        steps = _generate_steps(request.segments, self.model, self.options)
        if self.checkpoint:
            # Only a step allocates the optimizer's state, so the last checkpointed one is repeated with no effect.
            last_step = next(islice(steps, len(losses) - 1, None))
            self._run_step(last_step._replace(learning_rate_scale=0))
            restore_optimizer(self.engine, self.checkpoint)

        step_durations: list[float] = []
        epoch_scales: list[float] = []
        for step in steps:
            start_time = time.perf_counter()
            losses.append(self._run_step(step))
            step_durations.append(time.perf_counter() - start_time)
            self.state["seconds"] += step_durations[-1]
            metrics = StepMetrics(step=len(losses), loss=losses[-1], seconds=self.state["seconds"])
            epoch_scales.append(step.learning_rate_scale)
            if request.saves_each_epoch and len(epoch_scales) == step.segment.step_count // step.segment.epoch_count:
                directory = request.output_directory / EPOCHS_DIRECTORY / f"{len(losses):010}"
                save_checkpoint(self.engine, self.state | {"rate": float(np.mean(epoch_scales))}, directory)
                epoch_scales.clear()
            if request.holdout and request.holdout.is_monitored and step.evaluation_percentages:
                update_model_cache(self.engine)
                metrics["holdout"] = self._evaluate_holdout(request.holdout).compute_means()
                metrics["percentages"] = step.evaluation_percentages
            if not self._finish_step(metrics):
                return False

        update_model_cache(self.engine)
        if request.label_counts is not None:
            calibrate_model(self.engine, request.label_counts, request.segments[-1].examples)
        log: dict[str, Any] = {"median_step_seconds": float(np.median(step_durations or [0]))}
        if request.holdout:
            result = self._evaluate_holdout(request.holdout)
            log |= {"check": result.compute_means(), "memory": result.memory_weights}
            if self.is_rank_zero:
                write_holdout_metrics(request.output_directory, request.holdout.groups, result.row_metrics)
                if result.stale_row_metrics:
                    write_holdout_metrics(
                        request.output_directory, request.holdout.groups, result.stale_row_metrics, STALE_HOLDOUT_FILE
                    )
        self._save_model(log)
        if losses:
            self.callback.on_progress_saved(len(losses), losses[-1])
        return True

    def _run_step(self, step: TrainingStep) -> float:
        for group, peak_learning_rate in zip(self.engine.optimizer.param_groups, self.peak_learning_rates, strict=True):
            group["lr"] = peak_learning_rate * step.learning_rate_scale
        rows = step.segment.examples.take(step.row_indices)
        weights = step.segment.weights[step.row_indices]
        loss = accumulate_gradients(
            self.engine, rows, weights, step.negatives, self.options.accumulation, self.reference
        )
        self._validate_loss(loss)
        with explain_out_of_memory("allocating optimizer state", self.options, dist.get_world_size()):
            self.engine.step()
        return loss

    def _evaluate_holdout(self, holdout: TokenizedHoldout) -> HoldoutResult:
        result = evaluate_holdout(self.engine, self.task, holdout, is_fine_tuned=bool(self.state["losses"]))
        self._validate_loss(result.compute_means()["loss"])
        return result

    def _validate_loss(self, loss: float) -> None:
        if math.isfinite(loss):
            return
        if not (step_count := len(self.state["losses"])):
            raise CaptRayError(format_non_finite_reason(self.model))
        dtype = self.model.backbone.hardware.dtype_name
        raise TrainingConfigurationError(
            f"the loss is not finite after {step_count} steps in {dtype}; try lower learning rates"
        )

    def _finish_step(self, metrics: StepMetrics) -> bool:
        """Checkpoint if one is due, and return whether to continue. Rank 0 decides both for all ranks."""
        decisions = [False, False]
        if self.is_rank_zero:
            decisions = [self.callback.on_step_end(metrics), time.monotonic() >= self.next_checkpoint_time]
        decision_tensor = torch.tensor(decisions, dtype=torch.int32, device=self.engine.device)
        dist.broadcast(decision_tensor, 0)
        should_continue, is_checkpoint_due = decision_tensor.tolist()
        if is_checkpoint_due:
            start_time = time.monotonic()
            save_checkpoint(self.engine, self.state, self.request.checkpoint_directory)
            min_interval = (time.monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION
            self.callback.on_progress_saved(metrics["step"], metrics["loss"])
            self.next_checkpoint_time = time.monotonic() + max(self.options.checkpoint_seconds, min_interval)
        return bool(should_continue)

    def _save_model(self, log: dict[str, Any]) -> None:
        parameters = gather_parameters(self.model, self.saved_parameter_names, should_keep=self.is_rank_zero)
        if not self.is_rank_zero:
            return
        with self.request.output_directory.open_local_directory() as directory:
            self.model.save_weights(parameters, directory)
            self.task.save_metadata(directory)
        losses = iter(self.state["losses"])
        (self.request.output_directory / LOG_FILE).write_json(
            {
                "dtype": self.model.backbone.hardware.dtype_name,
                "seconds": round(self.state["seconds"], 2),
                "losses": [list(islice(losses, segment.step_count)) for segment in self.request.segments],
                **log,
            }
        )


def _load_trainable_model(task: Task, options: TrainingOptions, hardware: Hardware) -> TaskModel:
    torch.manual_seed(options.seed)
    # Trained weights stay in float32, under autocast. A frozen base needs only the working precision.
    model = load_model(task, task.sources[0], hardware, hardware.dtype if options.lora_rank else torch.float32)
    model.backbone.model = make_trainable(model.backbone.model, options.lora_rank or 0)
    if options.gradient_checkpointing:
        model.backbone.transformer.activation_checkpointing_enable({"use_reentrant": False})
    return model.train()


def _load_reference_model(task: Task, model: TaskModel, kl_weight: float) -> ReferenceModel:
    backbone = model.backbone
    if task.name == "text":  # the KL penalty holds the logits of a whole pack in memory
        vocabulary_size = backbone.source.config.get_text_config().vocab_size
        backbone.pack_tokens = min(backbone.pack_tokens, backbone.get_max_logit_rows(vocabulary_size))
    return ReferenceModel(load_model(task, backbone.source, backbone.hardware, backbone.transformer.dtype), kl_weight)


def _generate_steps(
    segments: list[TokenizedSegment], model: TaskModel, options: TrainingOptions
) -> Iterator[TrainingStep]:
    """Each segment has a linear warmup of the learning rate, then a linear decay."""
    generator = np.random.default_rng(options.seed)
    for segment in segments:
        step_count = segment.step_count
        warmup_step_count = math.ceil(WARMUP_FRACTION * step_count)
        percentages = EVALUATION_PERCENTAGES if segment is segments[0] else ()
        batches = (
            row_indices
            for _ in range(segment.epoch_count)
            for row_indices in shuffle_into_steps(segment.prefix_groups, options.batch_size, generator)
        )
        for step, row_indices in enumerate(batches, 1):
            negatives = model.sample_negatives(options.negatives, segment.tau, segment.examples, generator)
            scale = min(step / warmup_step_count, (step_count - step + 1) / (step_count - warmup_step_count + 1))
            reached = [percentage for percentage in percentages if math.ceil(percentage * step_count / 100) == step]
            yield TrainingStep(segment, row_indices, negatives, scale, reached)
