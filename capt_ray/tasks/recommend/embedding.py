"""Embeds contexts with a recommender's base model, which fine-tuning an adapter never changes."""

from typing import Any, NoReturn

from peft import PeftModel
from torch import Tensor

from capt_ray.data.rows import Rows
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.packing import Batch
from capt_ray.tasks.base import Task, TaskModel
from capt_ray.tasks.examples import Example
from capt_ray.tasks.recommend.task import RecommendTask


class EmbeddingTask(Task):
    """Runs the first model of a recommend task without its adapter and its item table."""

    name = "embed"

    def __init__(self, task: RecommendTask):
        self.sources = task.sources[:1]
        self.encoders = [task.encoders[0]]
        self.needs_head = task.needs_head
        self.max_length = task.max_length
        self._encoder = task.encoders[0]
        self._model_class = task.recommender.model_class

    def validate_rows(self, rows: Rows) -> None:
        """The recommend task has validated them."""

    def create_model(self, backbone: Backbone) -> TaskModel:
        if isinstance(backbone.model, PeftModel):
            backbone.model = backbone.model.unload()
        return ContextEmbedder(backbone, self._model_class.create_embedder(backbone, self._encoder, "context"))


class ContextEmbedder(TaskModel):
    def __init__(self, backbone: Backbone, embed: Any):
        super().__init__(backbone)
        self._embed = embed

    def read_embeddings(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        """In float16, as the retrieval memory stores them. A row that overflows is skipped."""
        return {"embedding": self._embed(batch)[self.backbone.to_tensor(batch.row_path_indices)].half()}

    def compute_losses(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("an embedding model has no loss")

    compute_head_outputs = compute_losses
