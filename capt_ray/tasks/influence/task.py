"""A task that replaces a row's loss with the mean cosine between its gradient and those of the validation rows."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from capt_ray.data.rows import Rows
from capt_ray.engine.backbone import Backbone, run_batches
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.packing import Batch
from capt_ray.tasks.base import HeadOutputs, Task, TaskModel
from capt_ray.tasks.examples import Example


class InfluenceModel(TaskModel):
    """Computes a row's mean cosine as one inner product of its unit gradient with `validation_gradient`."""

    validation_gradient: Tensor
    """The mean of the unit gradients of the validation rows."""

    def __init__(self, model: TaskModel):
        super().__init__(model.backbone)
        self.model = model

    @abstractmethod
    def sum_unit_gradients(self, batch: Batch, examples: list[Example]) -> Tensor:
        """Return the sum of the gradients of `examples`, each normalized to unit length."""

    def compute_head_outputs(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None
    ) -> HeadOutputs:
        return self.model.compute_head_outputs(batch, examples, negatives)

    @torch.no_grad()
    def compute_mean_unit_gradient(self, examples: list[Example]) -> Tensor:
        def sum_batch_gradients(batch: Batch, row_indices: np.ndarray) -> Tensor:
            return self.sum_unit_gradients(batch, [examples[index] for index in row_indices])

        total = torch.zeros(())
        for _, batch_sum in run_batches([self.backbone], [example.tokens for example in examples], sum_batch_gradients):
            total = batch_sum.add_(total)
        return total / len(examples)


class InfluenceTask(Task):
    def __init__(
        self,
        task: Task,
        validation_examples: list[Example],
        model_loader: Callable[[Task, Hardware, str, bool], InfluenceModel],
    ):
        self.name = task.name
        self.needs_head = task.needs_head
        self.max_length = task.max_length
        self.sources = task.sources
        self.encoders = task.encoders
        self._task = task
        self._validation_examples = validation_examples
        self._model_loader = model_loader
        self._validation_gradient: np.ndarray | None = None

    def validate_rows(self, rows: Rows) -> None:
        self._task.validate_rows(rows)

    def create_model(self, backbone: Backbone) -> TaskModel:
        return self._task.create_model(backbone)

    @property
    def needs_precomputation(self) -> bool:
        return True

    def precompute_shared_state(self, hardware: Hardware) -> Self:
        self.load_inference_models(hardware)
        return self

    def load_inference_models(
        self, hardware: Hardware, quantize: str = "none", should_compile: bool = False
    ) -> list[TaskModel]:
        model = self._model_loader(self._task, hardware, quantize, should_compile)
        if self._validation_gradient is None:
            self._validation_gradient = model.compute_mean_unit_gradient(self._validation_examples).cpu().numpy()
        model.validation_gradient = model.backbone.to_tensor(self._validation_gradient)
        return [model]
