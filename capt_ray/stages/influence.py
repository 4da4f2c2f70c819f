"""Prepares the gradient criteria: a sample of the validation rows, and for LESS a warm-up adapter."""

from dataclasses import dataclass, replace
from functools import partial

from capt_ray.config.options import GradientOptions, InferenceOptions, TrainingOptions, drop_execution_options
from capt_ray.data.rows import Rows
from capt_ray.engine.weights import DEFAULT_LORA_RANK, resolve_lora_rank
from capt_ray.errors import InputError
from capt_ray.selection.ranking import sample_rows
from capt_ray.stages.job import Job
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.location import Location
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example
from capt_ray.tasks.influence import greats, less
from capt_ray.tasks.influence.task import InfluenceTask
from capt_ray.training.checkpoints import find_latest_checkpoint, read_checkpoint_tensors, read_training_state
from capt_ray.training.deepspeed_engine import ADAM_MOMENTS
from capt_ray.training.loop import EPOCHS_DIRECTORY
from capt_ray.training.segments import TrainingSegment

# Disables checkpoints in the warm-up, since a resumed run would lack the earlier epochs' checkpoints.
DISABLED_CHECKPOINT_SECONDS = 1e9
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class InfluenceSpec:
    criterion: str
    """less or greats."""
    validation: Rows
    gradients: GradientOptions
    seed: int
    warm_up: TrainingOptions | None
    """Set for less only."""

    def validate_inputs(self, task: Task, options: InferenceOptions) -> None:
        task.validate_rows(self.validation)
        if self.warm_up and (options.quantize != "none" or (options.gpus_per_actor or 1) > 1):
            raise InputError("criterion='less' computes gradients, so it requires quantize='none' and gpus_per_actor=1")

    def get_recorded_options(self, task: Task) -> dict[str, object]:
        """Return the options that the scores depend on, besides the inference options."""
        options = {
            "criterion": self.criterion,
            "seed": self.seed,
            **self.gradients.model_dump(include={"gradient_rows"}),
        }
        if self.warm_up:
            options |= self.gradients.model_dump(include={"warm_up_share", "projection"})
            options["warm_up"] = drop_execution_options(_resolve_warm_up(self.warm_up, task).model_dump())
        return options


def create_influence_task(
    job: Job,
    rows: Rows,
    model_name: str,
    task: Task,
    spec: InfluenceSpec,
    options: InferenceOptions,
    scratch_directory: Location,
) -> tuple[InfluenceTask, int]:
    """Return the task that scores `rows`, and the bytes that it holds besides the model."""
    validation_sample = sample_rows(spec.validation, spec.gradients.gradient_rows, spec.seed)
    examples = [example for example in task.encoders[0](validation_sample) if isinstance(example, Example)]
    if not examples:
        raise InputError(f"{spec.validation.name} has no valid row")
    if not spec.warm_up:
        hidden_size = task.sources[0].config.get_text_config().hidden_size
        return InfluenceTask(task, examples, greats.load_greats_model), FLOAT32_BYTES * task.output_size * hidden_size

    warm_up_row_count = max(1, round(spec.gradients.warm_up_share * rows.count))
    warm_up_rows = Rows.from_table("data", sample_rows(rows, warm_up_row_count, spec.seed))
    warm_up_options = _resolve_warm_up(spec.warm_up, task)
    warm_up_job = replace(job, history=task.history).fork(warm_up=scratch_directory / "warm-up")
    segments = [TrainingSegment("data", warm_up_rows, warm_up_options.epochs)]
    warm_up = TrainingSpec(segments=segments, options=warm_up_options, saves_each_epoch=True)
    warm_model = train_model(warm_up_job, "warm_up", model_name, warm_up)
    epochs = _load_epochs(Location.from_path(warm_model) / EPOCHS_DIRECTORY)
    load_model = partial(less.load_less_model, epochs, spec.gradients.projection, spec.seed)
    warm_task = warm_up_job.resolve_task(rows, [warm_model], options)
    return InfluenceTask(warm_task, examples, load_model), sum(epoch.nbytes for epoch in epochs)


def _resolve_warm_up(options: TrainingOptions, task: Task) -> TrainingOptions:
    lora_rank = resolve_lora_rank(task.sources[0], options.lora_rank) or DEFAULT_LORA_RANK
    return options.model_copy(update={"lora_rank": lora_rank, "checkpoint_seconds": DISABLED_CHECKPOINT_SECONDS})


def _load_epochs(directory: Location) -> list[less.EpochCheckpoint]:
    checkpoints = list(filter(None, (find_latest_checkpoint(directory / name) for name in directory.list_entries())))
    learning_rates = [read_training_state(checkpoint)["rate"] for checkpoint in checkpoints]
    epochs = []
    for checkpoint, learning_rate in zip(checkpoints, learning_rates, strict=True):
        arrays = {(kind, name): tensor.float().numpy() for kind, name, tensor in read_checkpoint_tensors(checkpoint)}
        weights = {name: array for (kind, name), array in arrays.items() if kind == "value"}
        adapter_names = [
            name for name in weights if name.endswith((".lora_A.default.weight", ".lora_B.default.weight"))
        ]
        moments = {name: (arrays[ADAM_MOMENTS[0], name], arrays[ADAM_MOMENTS[1], name]) for name in adapter_names}
        epochs.append(less.EpochCheckpoint(weights, moments, learning_rate / sum(learning_rates)))
    return epochs
