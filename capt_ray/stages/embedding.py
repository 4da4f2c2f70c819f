"""Embeds the contexts of some rows with a recommender's base model."""

import numpy as np

from capt_ray.config.options import InferenceOptions
from capt_ray.data.rows import Rows, append_column, filter_rows
from capt_ray.runtime.executor import Executor, retry_on_node_loss
from capt_ray.stages.inference import InferenceRun
from capt_ray.tasks.recommend.embedding import ContextEmbedder, EmbeddingTask
from capt_ray.tasks.recommend.task import RecommendTask

ROW_INDEX_COLUMN = "__embedded_row"


@retry_on_node_loss
def embed_contexts(
    executor: Executor, task: RecommendTask, rows: Rows, mask: np.ndarray, options: InferenceOptions
) -> dict[int, np.ndarray]:
    """Return the float16 embedding of each valid row at which `mask` is true, by its index in `rows`."""
    embeddings: dict[int, np.ndarray] = {}
    if not mask.any():
        return embeddings
    rows = filter_rows(append_column(rows, ROW_INDEX_COLUMN, np.arange(rows.count)), mask)
    options = options.model_copy(update={"compile": False, "quantize": "none"})
    run = InferenceRun(executor, "embed", rows, EmbeddingTask(task), options, ContextEmbedder.read_embeddings)
    for block, (values,) in run:
        embeddings.update(zip(block[ROW_INDEX_COLUMN].to_pylist(), values["embedding"], strict=True))
    return embeddings
