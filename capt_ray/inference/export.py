"""Exports a model for other tools: merged weights, item vectors for a vector index, and a model card."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.numpy import save_file
from tabulate import tabulate

from capt_ray.config.commands import ExportConfig
from capt_ray.config.options import EngineOptions, RecommenderOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.weights import load_merged_model, save_preprocessing
from capt_ray.evaluation.model_selection import VECTOR_METRICS_NAME
from capt_ray.reporting.formatting import build_metrics_table, describe_model_selection
from capt_ray.storage.artifacts import ArtifactInput, Result
from capt_ray.tasks.preference import task as preference
from capt_ray.tasks.preference.task import PreferenceTask
from capt_ray.tasks.recommend.item_table import ItemTable
from capt_ray.tasks.recommend.memory import RetrievalMemory
from capt_ray.tasks.recommend.memory_features import DenseKeys, compute_popularity_features
from capt_ray.tasks.recommend.model import HEAD_WEIGHTS_FILE
from capt_ray.tasks.recommend.pipeline import Dense, EmbeddingPipeline, Normalize, write_pipeline
from capt_ray.tasks.recommend.task import DEFAULT_RECOMMENDER, RecommendTask
from capt_ray.tasks.registry import resolve_model_task
from capt_ray.version import VERSION

ITEM_VECTORS_FILE = "item_vectors.parquet"
QUERY_TENSORS_FILE = "query.safetensors"


class ModelExporter:
    def __init__(self, source: ModelSource, catalogue: Catalogue | None, config: ExportConfig):
        self._source = source
        self._includes_memory = config.memory
        self._dtype = getattr(torch, config.dtype, None) or source.config.dtype or torch.float32
        self._dtype_name = str(self._dtype).removeprefix("torch.")
        self._task = resolve_model_task(source, catalogue, EngineOptions(**config.get_values(RecommenderOptions)))
        self.inputs: dict[str, ArtifactInput] = {"model": source, **self._task.inputs}
        self.max_length = self._task.max_length

    def write(self, directory: Path, run_result: Result | None) -> Result:
        """Write the model to `directory`. `run_result` is the result of the run that produced it, if known."""
        result: Result = {"task": self._task.name, "dtype": self._dtype_name}
        if isinstance(self._task, PreferenceTask):
            result |= self._write_preference_head(self._task, directory)
        elif isinstance(self._task, RecommendTask):
            result |= self._write_recommender_head(self._task, directory)
        load_merged_model(self._source, self._dtype, self._task.needs_head).save_pretrained(
            directory, max_shard_size="4GB"
        )
        save_preprocessing(self._source, directory)
        if "dimensions" in result:
            self._write_query_tokenizer(directory)
        model_card = self._render_model_card(result, run_result, (directory / QUERY_TENSORS_FILE).is_file())
        (directory / "README.md").write_text(model_card, encoding="utf-8")
        return result

    def _write_preference_head(self, task: PreferenceTask, directory: Path) -> Result:
        task.save_metadata(directory)
        shutil.copyfile(self._source.directory / preference.WEIGHTS_FILE, directory / preference.WEIGHTS_FILE)
        return {"recommender": task.layout.name}

    def _write_recommender_head(self, task: RecommendTask, directory: Path) -> Result:
        table = task.load_item_table(EngineOptions.parse({"dtype": self._dtype_name}))
        memory = RetrievalMemory.load(self._source.directory)
        vector_table = _merge_vector_features(table, memory)
        # Without weights, a memory has no effect on the ranking.
        has_memory = self._includes_memory and memory.weights is not None
        (table if has_memory else vector_table).save(self._source, directory)
        if HEAD_WEIGHTS_FILE in self._source.files:
            shutil.copyfile(self._source.directory / HEAD_WEIGHTS_FILE, directory / HEAD_WEIGHTS_FILE)
        # Only the default recommender reduces to an inner product of a backbone embedding and fixed item vectors.
        if task.recommender.name != DEFAULT_RECOMMENDER:
            task.save_metadata(directory)
            return {"recommender": task.recommender.name}
        result = self._write_item_vectors(vector_table, directory)
        if has_memory:
            memory.save(directory)
            result["memory_rows"] = len(memory.rows)
        self._write_query_modules(task.pipelines[0], table, directory)
        return result

    def _write_item_vectors(self, table: ItemTable, directory: Path) -> Result:
        """Write vectors whose last dimension is the bias, so that an inner product equals the model's logit."""
        tensors = table.tensors
        scaled_vectors = (tensors["text_vector"] + tensors["residual"]) * np.exp(tensors["log_scale"])
        vectors = np.column_stack([scaled_vectors, tensors["bias"] + tensors["offset"]])
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        items = table.catalogue.items.select(["item_id", "title"]).append_column("vector", column)
        pq.write_table(items, directory / ITEM_VECTORS_FILE)
        return {"items": len(vectors), "dimensions": vectors.shape[1]}

    def _write_query_modules(self, pipeline: EmbeddingPipeline, table: ItemTable, directory: Path) -> None:
        """Write `pipeline`, then modules that centre, damp, normalize, and append the 1 that multiplies the bias."""
        centre = table.tensors["centre"]
        damping = table.tensors["damping"]
        identity = np.eye(len(centre) + 1, dtype=np.float32)
        centring_layer = Dense(np.diag(damping), -centre * damping)
        append_one_layer = Dense(identity[:, :-1].copy(), identity[-1])
        query_modules = (centring_layer, Normalize(), append_one_layer)
        hidden_size = self._source.config.get_text_config().hidden_size
        write_pipeline(pipeline, directory, hidden_size, self.max_length, query_modules)
        if pipeline.is_plain_mean:  # with any other pipeline, these tensors do not apply to a mean-pooled state
            save_file({"centre": centre, "damping": damping}, directory / QUERY_TENSORS_FILE)

    def _write_query_tokenizer(self, directory: Path) -> None:
        """Set padding and truncation in the tokenizer's config, from which sentence-transformers reads them."""
        config_file = directory / "tokenizer_config.json"
        tokenizer = self._source.load_tokenizer()
        config = json.loads(config_file.read_bytes()) | {"padding_side": "right", "truncation_side": "left"}
        config["pad_token"] = tokenizer.pad_token or tokenizer.eos_token
        config_file.write_text(json.dumps(config, indent=2), encoding="utf-8")

    def _render_model_card(self, result: Result, run_result: Result | None, is_plain_mean: bool) -> str:
        base_model = self._source.full_weights
        manifest = self._source.manifest or {}
        environment = Environment(
            loader=PackageLoader("capt_ray.inference", "."),
            undefined=StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        return environment.get_template("model_card.md").render(
            result,
            # A path is meaningless on another host, and may be private.
            base_model=None if base_model.location else base_model.name,
            has_vector_metrics=run_result and VECTOR_METRICS_NAME in run_result["metrics"]["test"],
            selected_name=run_result and run_result["verdict"]["model"],
            training=manifest["result"] if manifest.get("stage") == "train" else None,
            metrics=run_result and tabulate(*build_metrics_table(run_result), "github", floatfmt=".4f"),
            decision=run_result and describe_model_selection(run_result),
            is_causal=is_causal(self._source.config),
            is_plain_mean=is_plain_mean,
            max_length=self.max_length,
            version=VERSION,
        )


def _merge_vector_features(table: ItemTable, memory: RetrievalMemory) -> ItemTable:
    """Return a table whose logits, without a memory, are those of `table` under the memory's `vector_weights`."""
    if not memory.vector_weights:
        return table
    weights = memory.vector_weights.values
    tensors = dict(table.tensors)
    vectors = tensors["text_vector"] + tensors["residual"]
    keys = DenseKeys.from_memory(memory, table.catalogue, tensors["centre"], tensors["damping"])
    centroids = weights["centroid"] * keys.compute_centroid_scales()[:, None] * (keys.row_counts @ keys.keys)
    tensors["residual"] = weights["model"] * vectors + centroids / np.exp(tensors["log_scale"]) - tensors["text_vector"]
    biases = tensors["bias"] + tensors["offset"]
    popularity = compute_popularity_features(memory, table.catalogue)
    merged_biases = weights["model_bias"] * biases + sum(weights[name] * values for name, values in popularity.items())
    tensors["offset"] = merged_biases - centroids @ np.array(memory.query_centre, np.float32) - tensors["bias"]
    return ItemTable(table.catalogue, tensors)
