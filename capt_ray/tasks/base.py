"""The `Task` and `TaskModel` interfaces, which scoring, training, evaluation and prediction all use."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from capt_ray.config.options import TrainingOptions
from capt_ray.data.events import History
from capt_ray.data.rows import Rows
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.compiled import compile_backbone
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.optimization import optimize_for_inference
from capt_ray.engine.packing import Batch
from capt_ray.engine.placement import ParameterCache
from capt_ray.engine.stored_adapter import get_vocabulary_size
from capt_ray.engine.weights import save_weights
from capt_ray.errors import InputError
from capt_ray.storage.artifacts import ArtifactInput
from capt_ray.tasks.examples import Encoder, Example

# Arrays with one entry per row, by name.
RowValues = dict[str, np.ndarray]


class HeadOutputs(NamedTuple):
    """The inputs and logits of the output head for a batch, with one entry per label, in row order."""

    inputs: Tensor
    compute_logits: Callable[[slice], Tensor]
    """Compute the float32 logits of a slice of the entries."""


class TaskModel(nn.Module, ABC):
    """A backbone with the head and the loss of a task."""

    has_extra_forward_passes = False
    """Whether the loss runs the backbone on other sequences besides the input batch."""
    has_item_cache = False
    """Whether `update_item_cache` must be called after the weights change."""

    def __init__(self, backbone: Backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, *arguments: Any, method: str = "compute_losses") -> Any:
        """Call the method named `method`. DeepSpeed gathers sharded weights only around `forward`."""
        return getattr(self, method)(*arguments)

    @abstractmethod
    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        """Return the float32 loss of each row. `examples` correspond to `batch.rows`, in the same order."""

    @abstractmethod
    def compute_head_outputs(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None
    ) -> HeadOutputs: ...

    def compute_kl_divergences(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None, reference_logits: Tensor
    ) -> Tensor:
        """Return KL(this model || reference model) for each row, averaged over the row's labels."""
        log_probabilities = (
            self.compute_head_outputs(batch, examples, negatives).compute_logits(slice(None)).log_softmax(1)
        )
        log_ratios = log_probabilities - reference_logits.log_softmax(1)
        return self.reduce_by_row((log_probabilities.exp() * log_ratios).sum(1), examples)

    def reduce_by_row(self, label_values: Tensor, examples: list[Example], reduction: str = "mean") -> Tensor:
        """Reduce `label_values`, which has one entry per label, to one entry per row."""
        label_counts = self.backbone.to_tensor(np.array([len(example.labels) for example in examples]))
        return torch.segment_reduce(label_values, reduction, lengths=label_counts, unsafe=True)

    def update_item_cache(self) -> object:
        """Recompute and return the item vectors cached from the current weights, if `has_item_cache`."""
        return None

    def optimize_for_inference(self) -> None:
        """Optimize the task's head for inference."""

    def compute_eval_outputs(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        """Return the loss of each row and any other values that `Task.compute_row_metrics` needs."""
        return {"loss": self.compute_losses(batch, examples)}

    def sample_negatives(
        self, count: int, tau: float, examples: pa.Table, rng: np.random.Generator
    ) -> np.ndarray | None:
        """Return the negative candidates that all rows of a training step share, or None if the task uses none."""
        return None

    def get_head_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters outside the backbone, excluding per-item parameters."""
        return {}

    def get_head_parameter_groups(self, options: TrainingOptions) -> list[dict[str, Any]]:
        """Return the optimizer parameter groups for all parameters outside the backbone."""
        return []

    def save_weights(self, trained_weights: dict[str, Tensor], directory: Path) -> None:
        """Write the model. `trained_weights` has every trainable parameter unsharded, unlike a ZeRO-3 module."""
        prefix = "backbone.model."
        backbone_weights = {
            name.removeprefix(prefix): tensor for name, tensor in trained_weights.items() if name.startswith(prefix)
        }
        save_weights(self.backbone.model, self.backbone.source, backbone_weights, directory)


class Task(ABC):
    """A task bound to its models. It contains no weights, so it is cheap to validate and to send to workers."""

    name: str
    needs_head: bool
    """Whether the loss uses the language model's output head."""
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    selection_metric: ClassVar[str] = "loss"
    """The metric by which model selection accepts or rejects an update."""
    unused_options: ClassVar[tuple[str, ...]] = ()
    """Training options that have no effect on this task."""
    has_pairwise_metrics: ClassVar[bool] = False
    """Whether metrics compare rows, as AUC does, so that `compute_row_metrics` needs a full dataset in one call."""
    min_groups_per_step = 8
    """The minimum number of prefix groups in a training step. Rows that share a prefix have correlated gradients."""
    supports_memory = False
    """Whether the model has a retrieval memory."""
    history: History | None = None
    sources: Sequence[ModelSource]
    encoders: Sequence[Encoder]
    """One encoder per model. Models that read the same tokens share one object."""
    max_length: int

    @property
    def inputs(self) -> dict[str, ArtifactInput]:
        """The inputs that results depend on, besides the models and the rows."""
        return {f"base model {number}": source.base for number, source in enumerate(self.sources, 1) if source.base}

    @property
    def base_models(self) -> list[ModelSource]:
        """The distinct sources of full weights: an adapter's base model, or else the model itself."""
        return list({source.full_weights.name: source.full_weights for source in self.sources}.values())

    @property
    def class_count(self) -> int | None:
        """The number of classes, if the loss is plain cross-entropy and a noisy label could be any class."""
        return None

    @property
    def output_size(self) -> int:
        """The number of logits that the output head produces."""
        return get_vocabulary_size(self.sources[0])

    def get_available_metrics(self, rows: Rows) -> tuple[str, ...]:
        """Return the names of the metrics that can be computed on `rows`."""
        return self.metrics

    def get_evaluation_encoders(self, exclude_seen: bool) -> Sequence[Encoder]:
        """With `exclude_seen`, return encoders whose examples also list the items to exclude from the ranking."""
        if exclude_seen:
            raise InputError(f"option 'exclude_seen' has no effect on the {self.name} task")
        return self.encoders

    @abstractmethod
    def validate_rows(self, rows: Rows) -> None:
        """Raise `InputError` if this task cannot process `rows`."""

    @abstractmethod
    def create_model(self, backbone: Backbone) -> TaskModel: ...

    def save_metadata(self, directory: Path) -> None:
        """Write the files that a trained model needs besides its weights."""
        return

    def rescale_losses(self, model_values: Sequence[RowValues], model_examples: Sequence[list[Example]]) -> None:
        """Rescale losses in place so that they are comparable between models that read different tokens."""
        return

    def compute_row_metrics(self, eval_outputs: RowValues) -> RowValues:
        """Return per-row values whose means are the metrics."""
        return eval_outputs

    def load_inference_models(
        self, hardware: Hardware, quantize: str = "none", should_compile: bool = False
    ) -> list[TaskModel]:
        """Load one model per source, optimized for inference."""
        shared_weights: ParameterCache = {}
        models = [
            self.create_model(Backbone(source, hardware, hardware.dtype, self.needs_head, shared_weights))
            for source in self.sources
        ]
        shared_weights.clear()  # release the references to weights that the optimization replaces
        optimize_for_inference([model.backbone for model in models], quantize)
        for model in models:
            model.optimize_for_inference()
            if should_compile:
                compile_backbone(model.backbone)
        return models


def write_recommender_config(path: Path, name: str, options: dict[str, Any]) -> None:
    """Write the `name` and `options` of a model's recommender as JSON."""
    path.write_text(json.dumps({"name": name, "settings": options}), encoding="utf-8")


def read_recommender_config(source: ModelSource, file_name: str) -> dict[str, Any]:
    """Return the recommender's name and options from `file_name`, under the keys "name" and "settings"."""
    try:
        config = json.loads((source.directory / file_name).read_bytes())
        return {"name": str(config["name"]), "settings": dict(config["settings"])}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"model {source.name}: {file_name} is corrupt") from None
