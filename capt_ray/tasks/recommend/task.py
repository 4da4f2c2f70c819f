"""The recommend task, with loss -log p(item | context) over the catalogue, and the lookup of recommender classes."""

from collections.abc import Sequence
from inspect import isabstract
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from capt_ray.config.options import EngineOptions, RecommenderOptions
from capt_ray.config.parsing import BaseOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.chats import has_context_column
from capt_ray.data.recency import compute_row_ages
from capt_ray.data.rows import Rows
from capt_ray.engine.architectures import accepts_input_vectors, get_context_length, is_causal, select_packing
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import Packing
from capt_ray.errors import InputError, format_first_values
from capt_ray.plugins import fingerprint_code, import_object, is_import_path
from capt_ray.storage.artifacts import ArtifactInput, FileInput
from capt_ray.tasks.base import RowValues, Task, read_recommender_config, write_recommender_config
from capt_ray.tasks.examples import Example, resolve_max_length
from capt_ray.tasks.forward import load_model, resolve_hardware
from capt_ray.tasks.metrics import compute_ranking_metrics, resolve_top_k
from capt_ray.tasks.preference.encoder import is_preference_model
from capt_ray.tasks.recommend.calibration import compute_decayed_counts
from capt_ray.tasks.recommend.encoder import MAX_REPLY_TOKENS, LabelMode, RecommendEncoder
from capt_ray.tasks.recommend.generative import GenerativeRecommender
from capt_ray.tasks.recommend.item_table import (
    ItemTable,
    find_items_to_embed,
    is_recommender,
    load_stored_catalogue,
    load_stored_items,
)
from capt_ray.tasks.recommend.memory import RetrievalMemory
from capt_ray.tasks.recommend.model import RecommendModel
from capt_ray.tasks.recommend.pecrs import Pecrs
from capt_ray.tasks.recommend.pipeline import EmbeddingPipeline, read_pipeline, write_pipeline
from capt_ray.tasks.recommend.pooled import Pooled
from capt_ray.tasks.recommend.reficr import Reficr
from capt_ray.tasks.recommend.rta import Rta

RECOMMENDERS: dict[str, type[RecommendModel]] = {"pooled": Pooled, "pecrs": Pecrs, "reficr": Reficr, "rta": Rta}
DEFAULT_RECOMMENDER = "pooled"
# Stores the name and options of any recommender but the default.
METADATA_FILE = "recommender.json"
DEFAULT_METADATA: dict[str, Any] = {"name": DEFAULT_RECOMMENDER, "settings": {}}
DEFAULT_MAX_LENGTH = 256
# The number of items that `compute_item_shift` reports in each direction.
MAX_SHIFTED_ITEMS = 10
# Among items that occur in training, those at or above this frequency quantile form the "head" slice.
HEAD_QUANTILE = 0.8


class RecommenderSpec(NamedTuple):
    """A recommender class and its options."""

    name: str
    model_class: type[RecommendModel]
    option_values: dict[str, Any]
    """The resolved `recommender_settings`, as JSON values."""

    @property
    def options(self) -> BaseOptions:
        return self.model_class.Options.parse(self.option_values)

    @property
    def inputs(self) -> dict[str, ArtifactInput]:
        """The source code of a plugin, on which cached results depend."""
        if not is_import_path(self.name):
            return {}
        return {"recommender": FileInput(self.name, None, fingerprint_code(self.model_class))}

    def save(self, directory: Path) -> None:
        if self.name != DEFAULT_RECOMMENDER:
            write_recommender_config(directory / METADATA_FILE, self.name, self.option_values)


def resolve_recommender(sources: Sequence[ModelSource], options: RecommenderOptions) -> RecommenderSpec:
    """Return one recommender for all `sources`, so that their losses are comparable.

    Precedence: `options`, then the metadata of the last source that is a recommender, then the default.
    """
    metadata_by_model = {source.name: _load_metadata(source) for source in sources if is_recommender(source)}
    latest_metadata = next(reversed(metadata_by_model.values()), DEFAULT_METADATA)
    name = options.recommender or latest_metadata["name"]
    if is_import_path(name) and not options.recommender:
        raise InputError(
            f"model {next(reversed(metadata_by_model))} requires the plugin {name}, and loading a model never imports "
            f"code implicitly; if you trust the plugin, pass --recommender {name}"
        )
    model_class = _load_recommender_class(name)
    for model_name, metadata in metadata_by_model.items():
        if metadata["name"] != name:
            raise InputError(
                f"model {model_name} is a {metadata['name']} recommender, not {name}; start from a base model"
            )
    try:
        recommender_options = model_class.Options.parse(latest_metadata["settings"] | options.recommender_settings)
    except InputError as error:
        valid_keys = ", ".join(model_class.Options.model_fields) or "none"
        raise InputError(f"option 'recommender_settings': {error} (valid keys for {name}: {valid_keys})") from None
    return RecommenderSpec(name, model_class, recommender_options.model_dump(mode="json"))


def _load_metadata(source: ModelSource) -> dict[str, Any]:
    return read_recommender_config(source, METADATA_FILE) if METADATA_FILE in source.files else DEFAULT_METADATA


def _load_recommender_class(name: str) -> type[RecommendModel]:
    model_class = import_object(name, "recommender") if is_import_path(name) else RECOMMENDERS.get(name)
    if not (isinstance(model_class, type) and issubclass(model_class, RecommendModel)) or isabstract(model_class):
        raise InputError(
            f"recommender={name!r} must be one of {', '.join(RECOMMENDERS)}, or the module:Class path of "
            "a capt_ray.RecommendModel that implements build, queries and item_vectors"
        )
    return model_class


class RecommendTask(Task):
    name = "recommend"
    metrics = ("loss", *compute_ranking_metrics(np.ones(0)))
    # Robust to label noise: a noisy label has a random rank under any model, but a lower loss under a less
    # confident one.
    selection_metric = "log_rank"
    encoders: Sequence[RecommendEncoder]

    def __init__(
        self,
        sources: Sequence[ModelSource],
        catalogue: Catalogue | None,
        options: EngineOptions,
        label_mode: LabelMode = "item",
    ):
        for source in sources:
            if is_preference_model(source):
                raise InputError(f"{source.name} is a preference model: use predict --user, or capt_ray.Ranker")
        # The last model is the newest, so its catalogue is the default.
        catalogue = catalogue or next(filter(None, map(load_stored_catalogue, reversed(sources))), None)
        if catalogue is None:
            raise InputError(f"option 'items' is required: {sources[-1].name} was not trained with a catalogue")
        for stored_items in filter(None, map(load_stored_items, sources)):
            catalogue = catalogue.mark_missing_ids_inactive(stored_items["item_id"])
        self.sources = sources
        self.catalogue = catalogue
        self.recommender = resolve_recommender(sources, options)
        model_class = self.recommender.model_class
        self.needs_head = issubclass(model_class, GenerativeRecommender)
        self.pipelines = [
            read_pipeline(source) if model_class.uses_pipeline else EmbeddingPipeline() for source in sources
        ]
        pipeline_lengths = [pipeline.max_length for pipeline in self.pipelines if pipeline.max_length]
        self.max_length = resolve_max_length(sources, options.max_length, min([DEFAULT_MAX_LENGTH, *pipeline_lengths]))
        max_context_length = self._resolve_generative_length(options) if self.needs_head else self.max_length
        self.encoders = self._create_encoders(max_context_length, label_mode)
        self.supports_memory = model_class is Pooled
        self.memory: RetrievalMemory | None = None
        """If set, it replaces the memory that the model stores."""
        self._item_states_by_model: dict[str, np.ndarray | None] = {}

    def _resolve_generative_length(self, options: EngineOptions) -> int:
        """Validate that the models can generate, and return a context length that reserves tokens for the reply."""
        for source in self.sources:
            uses_prefix_tree = (
                select_packing(source.config, allow_packing=options.attention != "padded") is Packing.TREE
            )
            if (
                not (uses_prefix_tree and accepts_input_vectors(source.config))
                or source.load_tokenizer().eos_token_id is None
            ):
                raise InputError(
                    f"recommender={self.recommender.name!r} requires a causal language model with an EOS token, "
                    f"a packed text-only architecture other than Gemma 4, and option 'attention' other than 'padded'; "
                    f"{source.name} has the model type {source.config.model_type}"
                )
        limits = filter(None, (get_context_length(source.config) for source in self.sources))
        return min([self.max_length, *(limit - 2 * MAX_REPLY_TOKENS for limit in limits)])

    def _create_encoders(self, max_length: int, label_mode: LabelMode) -> list[RecommendEncoder]:
        """Return one encoder per model. Models that tokenize identically share the same object."""
        wording = self.recommender.model_class.wording
        encoder_by_key: dict[object, RecommendEncoder] = {}
        encoders = []
        for source, pipeline in zip(self.sources, self.pipelines, strict=True):
            tokenizer = source.load_tokenizer()
            is_causal_model = is_causal(source.config)
            encoder = RecommendEncoder(
                tokenizer, is_causal_model, max_length, self.catalogue, label_mode, wording, pipeline.prompts
            )
            key = (tokenizer.backend_tokenizer.to_str(), is_causal_model, pipeline.prompts)
            encoders.append(encoder_by_key.setdefault(key, encoder))
        return encoders

    @property
    def inputs(self) -> dict[str, ArtifactInput]:
        return {**super().inputs, "items": self.catalogue, **self.recommender.inputs}

    @property
    def class_count(self) -> int | None:
        model_class = self.recommender.model_class
        is_plain_cross_entropy = model_class.read is RecommendModel.read and model_class.retrieval_loss_weight == 1
        return len(self.catalogue) if is_plain_cross_entropy else None

    @property
    def output_size(self) -> int:
        return len(self.catalogue)

    def count_labels(self, row_sets: Sequence[Rows]) -> np.ndarray:
        items = np.concatenate([self.read_target_items(rows) for rows in row_sets])
        is_active = items >= 0
        return compute_decayed_counts(items[is_active], compute_row_ages(row_sets)[is_active], len(self.catalogue))

    def save_metadata(self, directory: Path) -> None:
        self.recommender.save(directory)
        if not self.pipelines[0].is_plain_mean:
            hidden_size = self.sources[0].config.get_text_config().hidden_size
            write_pipeline(self.pipelines[0], directory, hidden_size, self.max_length)

    def validate_rows(self, rows: Rows) -> None:
        if not has_context_column(rows.columns):
            raise InputError(
                f"{rows.name} has no column 'context' or 'messages'; it has {format_first_values(rows.columns, 12)}"
            )
        rows.validate_scalar_columns("context", "item_id")
        if self.needs_head:
            rows.validate_scalar_columns("response")
        if self.encoders[0].has_targets:
            rows.validate_columns_present("item_id")
            for table in rows.iterate_tables(["item_id"]):
                self.catalogue.validate_ids_exist(table["item_id"], rows.name)

    def create_model(self, backbone: Backbone) -> RecommendModel:
        model_name = backbone.source.name
        encoder = self.encoders[[source.name for source in self.sources].index(model_name)]
        if model_name not in self._item_states_by_model:
            self._item_states_by_model[model_name] = self._embed_new_items(backbone, encoder)
        table = ItemTable.from_source(backbone.source, self.catalogue, self._item_states_by_model[model_name])
        model = self.recommender.model_class(backbone, table, encoder, self.recommender.options)
        if isinstance(model, Pooled):
            model.memory = self.memory or RetrievalMemory.load(backbone.source.directory)
        return model

    def get_evaluation_encoders(self, exclude_seen: bool) -> Sequence[RecommendEncoder]:
        if not exclude_seen:
            return self.encoders
        copies = {encoder: encoder.with_label_mode("item_and_seen") for encoder in self.encoders}
        return [copies[encoder] for encoder in self.encoders]

    def load_item_table(self, options: EngineOptions) -> ItemTable:
        """Return the item table of the first model. Weights are loaded only if there are new items to embed."""
        if self.needs_precomputation:
            self.precompute_shared_state(resolve_hardware(self, options))
        return ItemTable.from_source(
            self.sources[0], self.catalogue, self._item_states_by_model.get(self.sources[0].name)
        )

    @property
    def needs_precomputation(self) -> bool:
        return any(len(find_items_to_embed(source, self.catalogue)) for source in self.sources)

    def precompute_shared_state(self, hardware: Hardware) -> Self:
        for source in self.sources:
            if len(find_items_to_embed(source, self.catalogue)):
                load_model(self, source, hardware, hardware.dtype)  # fills `_item_states_by_model`
        return self

    @torch.no_grad()
    def _embed_new_items(self, backbone: Backbone, encoder: RecommendEncoder) -> np.ndarray | None:
        texts = self.catalogue.items["text"].take(find_items_to_embed(backbone.source, self.catalogue)).to_pylist()
        return self.recommender.model_class.embed_item_texts(backbone, encoder, texts) if texts else None

    def compute_row_metrics(self, eval_outputs: RowValues) -> RowValues:
        return {"loss": eval_outputs["loss"], **compute_ranking_metrics(eval_outputs["rank"])}

    def count_recommendations(self, eval_outputs: RowValues) -> np.ndarray:
        """Return, for each item, the number of rows that have it among their top items."""
        return np.bincount(eval_outputs["best"].ravel(), minlength=len(self.catalogue))

    def compute_item_shift(
        self, stale_counts: np.ndarray, adapted_counts: np.ndarray, row_count: int
    ) -> dict[str, Any]:
        def describe_largest(differences: np.ndarray) -> list[dict[str, Any]]:
            indices = np.argsort(-differences, kind="stable")[:MAX_SHIFTED_ITEMS]
            indices = indices[differences[indices] > 0]
            items = self.catalogue.items.select(["item_id", "title"]).take(indices).to_pylist()
            for item, index in zip(items, indices, strict=True):
                item["stale"] = float(stale_counts[index] / row_count)
                item["adapted"] = float(adapted_counts[index] / row_count)
            return list(items)

        return {
            "top": resolve_top_k(len(self.catalogue)),
            "rising": describe_largest(adapted_counts - stale_counts),
            "fading": describe_largest(stale_counts - adapted_counts),
        }

    def compute_slices(self, test: pa.Table, training_sets: Sequence[Rows]) -> dict[str, np.ndarray]:
        """Slice `test` by the frequency of the target item in `training_sets`, and by whether the row has seen it."""
        counts = np.sum([self._count_target_items(rows) for rows in training_sets], axis=0)
        is_head = counts >= np.quantile(counts[counts > 0], HEAD_QUANTILE)
        targets = self.catalogue.look_up_ids(test["item_id"]).fill_null(0).to_numpy()
        seen_encoder = self.encoders[0].with_label_mode("seen")
        seen_per_row = (example.labels if isinstance(example, Example) else () for example in seen_encoder(test))
        is_repeated = np.array([target in seen_items for target, seen_items in zip(targets, seen_per_row, strict=True)])
        return {"head": is_head[targets], "tail": ~is_head[targets], "not repeated": ~is_repeated}

    def read_target_items(self, rows: Rows) -> np.ndarray:
        """Return the catalogue index of each row's item, or -1 if the item is not in the catalogue."""
        return self.catalogue.look_up_ids(rows.read_table(["item_id"])["item_id"]).fill_null(-1).to_numpy()

    def _count_target_items(self, rows: Rows) -> np.ndarray:
        items = self.read_target_items(rows)
        return np.bincount(items[items >= 0], minlength=len(self.catalogue))
