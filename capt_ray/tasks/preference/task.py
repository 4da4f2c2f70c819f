"""The preference task and its model. The loss is the cross-entropy of the user's label over the tokens Yes and No."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from transformers import PreTrainedTokenizerBase

from capt_ray.config.options import EngineOptions, TrainingOptions
from capt_ray.data.catalogue import ITEMS_FILE_NAME, Catalogue, get_titles_by_id
from capt_ray.data.columns import normalize_ids
from capt_ray.data.events import (
    EVENT_COLUMNS,
    RESIDUAL_SCALE,
    History,
    compute_like_rate,
    find_event_columns,
    hash_ids,
    is_complete_event,
    parse_events,
    read_event_table,
)
from capt_ray.data.rows import Rows
from capt_ray.data.titles import normalize_title
from capt_ray.engine.architectures import is_causal
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import Batch
from capt_ray.errors import InputError, format_first_values
from capt_ray.storage.artifacts import ArtifactInput
from capt_ray.tasks.base import HeadOutputs, RowValues, Task, TaskModel
from capt_ray.tasks.examples import Example, resolve_max_length
from capt_ray.tasks.metrics import compute_preference_metrics
from capt_ray.tasks.preference.baselines import COUNT_BASELINES
from capt_ray.tasks.preference.encoder import (
    HashCodes,
    HistoryCounts,
    PreferenceEncoder,
    PromptEncoder,
    StreamEncoder,
    StreamOptions,
    is_preference_model,
    resolve_layout,
)
from capt_ray.tasks.recommend.item_table import is_recommender

WEIGHTS_FILE = "recommender.preference.safetensors"
TITLES_SCHEMA = pa.schema([("item_id", pa.string()), ("title", pa.string())])
DEFAULT_MAX_LENGTH = 4096
# The weights of the language model's logit and of each column of `compute_count_features`.
# With these initial values, the counts dominate the predictions of an untrained model.
INITIAL_MIXING_WEIGHTS = (0.25, 1.0, 0.0, 1.0, 0.25, 0.0)
MIXING_LEARNING_RATE_MULTIPLIER = 5
# The regression baseline of an update is fitted to at most this many of the newest rows.
MAX_BASELINE_ROWS = 100_000


def compute_count_features(counts: np.ndarray) -> np.ndarray:
    """Return five features for each row of `counts`, whose columns are the fields of `HistoryCounts`."""
    item_event_counts, item_like_counts, user_event_counts, residual_sums, recent_residual_means = counts.T
    item_rates = compute_like_rate(item_like_counts, item_event_counts)
    item_log_odds = np.log(item_rates / (1 - item_rates))
    item_popularity = np.log1p(item_event_counts) / 3 - 1
    # A user's bias is how much more often they like items than earlier users did. The factor 4 converts a difference of
    # probabilities to a difference of logits. The user's event count is not a feature: it only grows, so later rows
    # would be outside the training range.
    user_bias = 4 * residual_sums / RESIDUAL_SCALE / (user_event_counts + 5)
    recent_user_bias = 4 * recent_residual_means / RESIDUAL_SCALE
    intercept = np.ones(len(counts))
    return np.column_stack([item_log_odds, item_popularity, user_bias, recent_user_bias, intercept]).astype(np.float32)


class PreferenceModel(TaskModel):
    def __init__(self, backbone: Backbone, answer_token_ids: tuple[int, int], has_counts: bool):
        super().__init__(backbone)
        source = backbone.source
        tensors = load_file(source.directory / WEIGHTS_FILE) if WEIGHTS_FILE in source.files else {}
        no_weights, yes_weights = backbone.compute_head_rows(answer_token_ids).detach().cpu().numpy()
        self.direction = backbone.to_tensor(tensors.get("direction", yes_weights - no_weights))
        """The output head's row for Yes minus its row for No. The loss needs no other, so the head is never run."""
        mixing_weights = backbone.to_tensor(tensors.get("mixing", np.array(INITIAL_MIXING_WEIGHTS, np.float32)))
        self.mixing = nn.Parameter(mixing_weights) if has_counts else None

    def compute_losses(self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None) -> Tensor:
        return self.compute_eval_outputs(batch, examples)["loss"]

    def compute_eval_outputs(self, batch: Batch, examples: list[Example]) -> dict[str, Tensor]:
        _, logits = self._compute_states_and_logits(batch, examples)
        labels = self.backbone.to_tensor(np.concatenate([example.labels for example in examples]))
        users = self.backbone.to_tensor(np.concatenate([example.auxiliary[-2:] for example in examples]).view(np.int64))
        return {"loss": softplus(logits * (1 - 2 * labels)), "logit": logits, "label": labels, "user": users}

    def compute_head_outputs(
        self, batch: Batch, examples: list[Example], negatives: np.ndarray | None = None
    ) -> HeadOutputs:
        states, logits = self._compute_states_and_logits(batch, examples)
        return HeadOutputs(states, lambda row_slice: pad(logits[row_slice, None], (1, 0)))

    def _compute_states_and_logits(self, batch: Batch, examples: list[Example]) -> tuple[Tensor, Tensor]:
        last_nodes = np.array([path[-1] for path in batch.paths])
        states = self.backbone.compute_node_states(batch, last_nodes[batch.row_path_indices]).float()
        logits = (states * self.direction).sum(1)
        if self.mixing is None:
            return states, logits
        counts = np.array([example.auxiliary[: len(HistoryCounts._fields)] for example in examples])
        features = self.backbone.to_tensor(compute_count_features(counts))
        return states, (torch.column_stack([logits, features]) * self.mixing).sum(1)

    def get_head_parameters(self) -> dict[str, nn.Parameter]:
        return {} if self.mixing is None else {"mixing": self.mixing}

    def get_head_parameter_groups(self, options: TrainingOptions) -> list[dict[str, Any]]:
        learning_rate = MIXING_LEARNING_RATE_MULTIPLIER * options.item_learning_rate
        return [{"params": list(self.get_head_parameters().values()), "lr": learning_rate}]

    def save_weights(self, trained_weights: dict[str, Tensor], directory: Path) -> None:
        super().save_weights(trained_weights, directory)
        head_weights = {name: trained_weights[name] for name in self.get_head_parameters()}
        save_file({"direction": self.direction.cpu()} | head_weights, directory / WEIGHTS_FILE)


class PreferenceTask(Task):
    name = "preference"
    needs_head = True
    metrics = ("loss", "auc", "uauc")
    unused_options = ("tau", "negatives")
    has_pairwise_metrics = True
    encoders: Sequence[PreferenceEncoder]
    history: History

    def __init__(
        self,
        sources: Sequence[ModelSource],
        catalogue: Catalogue | None,
        history: History,
        options: EngineOptions,
        is_training: bool = False,
        needs_labels: bool = True,
    ):
        for source in sources:
            if is_recommender(source):
                raise InputError(f"preference rows need a language model, but {source.name} is an item recommender")
            if not is_causal(source.config):
                raise InputError(f"preference rows need a causal language model; {source.name} is not one")
        self.sources = sources
        self.history = history
        self._input_catalogue = catalogue
        self._needs_labels = needs_labels
        self.layout = resolve_layout(sources, options)
        self.max_length = resolve_max_length(sources, options.max_length, DEFAULT_MAX_LENGTH)
        if isinstance(self.layout.options, StreamOptions):
            self.min_groups_per_step = 2  # all rows of a window cost little more than its last row alone

        self._codes = [HashCodes.from_source(source) for source in sources]
        for source, codes in zip(sources, self._codes, strict=True):
            if self.layout.has_codes and not (codes.users or is_training):
                raise InputError(f"model {source.name} has no codes; train it with codes first")

        self.titles: dict[str, str] = {}
        self._titles_by_key: dict[int, str] = {}
        self._normalized_titles: dict[int, str] = {}
        for source in sources:
            if is_preference_model(source):
                self.add_titles(get_titles_by_id(pq.read_table(source.directory / ITEMS_FILE_NAME)))
        self.add_titles(history.titles | (get_titles_by_id(catalogue.items) if catalogue else {}))
        self.encoders = self._create_encoders()

    def add_titles(self, titles: Mapping[str, str]) -> None:
        self.titles |= titles
        new_titles = index_titles_by_key(titles)
        self._titles_by_key |= new_titles
        self._normalized_titles |= {key: normalize_title(title) for key, title in new_titles.items()}

    def fit_encoders(self, rows: Rows, seed: int) -> None:
        """Train hash codes on all events up to the newest of `rows`, if the layout needs codes and none are stored."""
        if not self.layout.has_codes or self._codes[0].users:
            return
        times = self.read_complete_events(rows)["time"]
        if len(times):
            self._codes[0] = HashCodes.from_timeline(self.history.timeline, times.max(), seed)
            self.encoders = self._create_encoders()

    def _create_encoders(self) -> list[PreferenceEncoder]:
        """Return one encoder per model. Models with the same tokenizer and hash codes share one object."""
        signatures = []
        encoders: list[PreferenceEncoder] = []
        for source, codes in zip(self.sources, self._codes, strict=True):
            tokenizer = source.load_tokenizer()
            signature = tokenizer.backend_tokenizer.to_str(), codes if self.layout.has_codes else None
            signatures.append(signature)
            first_index = signatures.index(signature)
            if first_index < len(encoders):
                encoders.append(encoders[first_index])
            else:
                encoders.append(self._create_encoder(tokenizer, codes))
        return encoders

    def _create_encoder(self, tokenizer: PreTrainedTokenizerBase, codes: HashCodes) -> PreferenceEncoder:
        base_arguments = (
            tokenizer,
            self.max_length,
            self.history,
            self._titles_by_key,
            self._normalized_titles,
            self._needs_labels,
        )
        if isinstance(self.layout.options, StreamOptions):
            return StreamEncoder(self.layout.options, *base_arguments)
        return PromptEncoder(self.layout.options, codes, *base_arguments)

    @property
    def inputs(self) -> dict[str, ArtifactInput]:
        inputs: dict[str, ArtifactInput] = {**super().inputs, "history": self.history}
        if self._input_catalogue:
            inputs["items"] = self._input_catalogue
        return inputs

    @property
    def output_size(self) -> int:
        return 2

    @property
    def catalogue(self) -> Catalogue:
        """The catalogue of all items that have a title."""
        item_ids = sorted(self.titles)
        titles = [self.titles[item_id] for item_id in item_ids]
        return Catalogue("of titles", pa.table({"item_id": item_ids, "title": titles}, TITLES_SCHEMA))

    def validate_rows(self, rows: Rows) -> None:
        column_names = find_event_columns(rows.columns)
        if self._needs_labels and "label" not in column_names and {"user_id", "item_id"} <= column_names.keys():
            raise InputError(
                f"{rows.name} has the columns {format_first_values(rows.columns, 12)}.\n"
                "Preference rows need a label, which prepare --task preference derives from a rating; "
                "recommend rows need a context or messages."
            )
        required_columns = EVENT_COLUMNS if self._needs_labels else EVENT_COLUMNS[:2]
        rows.validate_columns_present(*(column_names.get(name, name) for name in required_columns))
        rows.validate_scalar_columns(*column_names.values())
        item_ids = pa.chunked_array([normalize_ids(rows.read_table(["item_id"])["item_id"]).unique()])
        # An item without a title is valid in prediction, but not in labelled rows.
        if self._needs_labels:
            self.validate_titles(item_ids, rows.name)
        else:
            self.catalogue.validate_id_format(item_ids, rows.name)

    def validate_titles(self, item_ids: pa.ChunkedArray, source_name: str) -> None:
        """Raise `InputError` if any of `item_ids` has no title."""
        untitled_ids = [item_id for item_id in item_ids.drop_null().to_pylist() if item_id not in self.titles]
        if untitled_ids:
            self.catalogue.validate_id_format(item_ids, source_name)
            raise InputError(
                f"{source_name}: item_id {format_first_values(untitled_ids)} has no title; "
                "pass --items, or add a column 'title'"
            )

    def create_model(self, backbone: Backbone) -> PreferenceModel:
        source_index = [source.name for source in self.sources].index(backbone.source.name)
        return PreferenceModel(backbone, self.encoders[source_index].answer_token_ids, self.layout.has_counts)

    def save_metadata(self, directory: Path) -> None:
        self.layout.save(directory)
        self._codes[0].save(directory)
        pq.write_table(self.catalogue.items, directory / ITEMS_FILE_NAME)

    def read_events(self, rows: Rows | pa.Table) -> np.ndarray:
        table = read_event_table(rows) if isinstance(rows, Rows) else rows
        return parse_events(table, self.history.time_parser, self.history.name)

    def read_complete_events(self, *row_sets: Rows) -> np.ndarray:
        """Return the events in `row_sets` that have a user, an item, a time and a label."""
        events = np.concatenate([self.read_events(rows) for rows in row_sets])
        return np.asarray(events[is_complete_event(events)])

    def compute_row_metrics(self, eval_outputs: RowValues) -> RowValues:
        return compute_preference_metrics(eval_outputs["logit"], eval_outputs["label"], eval_outputs["user"])

    def get_available_metrics(self, rows: Rows) -> tuple[str, ...]:
        events = self.read_complete_events(rows)
        return tuple(compute_preference_metrics(np.zeros(len(events)), events["label"], events["user"]))

    def evaluate_baselines(self, train: Rows, validation: Rows, test: Rows) -> dict[str, dict[str, float]]:
        train_events = np.sort(self.read_complete_events(train, validation), order="time")[-MAX_BASELINE_ROWS:]
        test_events = self.read_complete_events(test)
        results = {}
        for name, fit_baseline in COUNT_BASELINES.items():
            scorer = fit_baseline(train_events, self.history.timeline, 0)
            metrics = compute_preference_metrics(scorer(test_events), test_events["label"], test_events["user"])
            results[name] = {metric: float(values.mean()) for metric, values in metrics.items()}
        return results

    def compute_slices(self, test: pa.Table, training_sets: Sequence[Rows]) -> dict[str, np.ndarray]:
        is_seen = np.isin(hash_ids(test["user_id"]), self.read_complete_events(*training_sets)["user"])
        return {"seen users": is_seen, "unseen users": ~is_seen}


def index_titles_by_key(titles: Mapping[str, str]) -> dict[int, str]:
    """Return `titles` by 64-bit item key, with whitespace collapsed: a line break would read as another event."""
    single_line_titles = (" ".join(title.split()) for title in titles.values())
    return dict(zip(hash_ids(list(titles)).tolist(), single_line_titles, strict=True))
