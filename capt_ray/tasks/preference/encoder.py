"""Tokenizes a preference row: the user's interaction history, followed by a question about the row's item.

A layout is the format of that text: a stream of events, or the published prompt of RecICL, TALLRec or BinLLM. BinLLM's
prompt also contains the hash codes of the user and the item.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field
from transformers import PreTrainedTokenizerBase

from capt_ray.config.options import RecommenderOptions
from capt_ray.config.parsing import BaseOptions, NonNegativeInt, PositiveInt
from capt_ray.data.columns import InvalidRowError, catch_invalid_row
from capt_ray.data.events import MISSING_KEY, MISSING_LABEL, History, Timeline, UserHistory, parse_events
from capt_ray.engine.model_source import ModelSource
from capt_ray.engine.packing import get_common_prefix_length
from capt_ray.errors import InputError
from capt_ray.tasks.base import read_recommender_config, write_recommender_config
from capt_ray.tasks.examples import EMPTY_ARRAY, Example, count_tokens_to_drop, get_special_tokens
from capt_ray.tasks.preference.baselines import HashGnn, train_collaborative_model

CONFIG_FILE = "recommender.preference.json"
DEFAULT_CONFIG: dict[str, Any] = {"name": "stream", "settings": {}}

CODES_FILE = "recommender.codes.parquet"
CODES_SCHEMA = pa.schema([("side", pa.string()), ("key", pa.uint64()), ("code", pa.uint32())])

MAX_TITLE_TOKENS = 32
MAX_TEXT_CHARACTERS = 1000
# A server receives an unbounded number of new titles, so the least recently used are evicted.
MAX_CACHED_TEXTS = 2**17
DEFAULT_TITLE = "an item"
# The weights of a user's events, newest first.
RECENCY_WEIGHTS = 0.5 ** (np.arange(16) / 2)


class StreamOptions(BaseOptions):
    window: Annotated[NonNegativeInt, Field(le=1024)] = 16
    """The maximum number of recent events in a row's input. The oldest are dropped half a window at a time."""
    counts: bool = True
    """Whether features from the running counts of the item and the user are added to the logit."""


class PromptOptions(BaseOptions):
    demonstrations: Annotated[NonNegativeInt, Field(le=128)] = 4
    pick: Literal["recent", "random"] = "recent"
    titles: Annotated[PositiveInt, Field(le=128)] = 10
    """The maximum number of liked titles in each question."""
    codes: Literal["none", "binary", "decimal"] = "none"


LAYOUTS: dict[str, StreamOptions | PromptOptions] = {
    "stream": StreamOptions(),
    "recicl": PromptOptions(),
    "tallrec": PromptOptions(demonstrations=0),
    "binllm": PromptOptions(demonstrations=0, codes="binary"),
}


class Layout(NamedTuple):
    name: str
    options: StreamOptions | PromptOptions

    @property
    def has_counts(self) -> bool:
        return isinstance(self.options, StreamOptions) and self.options.counts

    @property
    def has_codes(self) -> bool:
        return isinstance(self.options, PromptOptions) and self.options.codes != "none"

    def save(self, directory: Path) -> None:
        write_recommender_config(directory / CONFIG_FILE, self.name, dict(self.options))


def is_preference_model(source: ModelSource) -> bool:
    return CONFIG_FILE in source.files


def resolve_layout(sources: Sequence[ModelSource], options: RecommenderOptions) -> Layout:
    """Return one layout for all `sources`, so that their losses are comparable.

    `options` take precedence over the layout stored with the last preference model in `sources`, so a model can be run
    with another layout than it was trained on.
    """
    stored_configs = (
        read_recommender_config(source, CONFIG_FILE) for source in reversed(sources) if is_preference_model(source)
    )
    stored_config = next(stored_configs, DEFAULT_CONFIG)
    name = options.recommender or stored_config["name"]
    stored_options = stored_config["settings"] if name == stored_config["name"] else {}
    return parse_layout(name, stored_options | options.recommender_settings)


def parse_layout(name: str, overrides: dict[str, Any]) -> Layout:
    """Return the layout `name`, with `overrides` applied to its default options."""
    if not (defaults := LAYOUTS.get(name)):
        raise InputError(f"recommender={name!r} is invalid for preference rows; expected one of {', '.join(LAYOUTS)}")
    try:
        return Layout(name, defaults.parse(dict(defaults) | overrides))
    except InputError as error:
        raise InputError(f"option 'recommender_settings': {error} ({name} has {', '.join(dict(defaults))})") from None


class HashCodes(NamedTuple):
    """The 32-bit codes of BinLLM, by user key and by item key."""

    users: dict[int, int]
    items: dict[int, int]

    @classmethod
    def from_source(cls, source: ModelSource) -> Self:
        """Load the codes stored with a model. They are empty if it has none."""
        records = pq.read_table(source.directory / CODES_FILE).to_pylist() if CODES_FILE in source.files else []
        return cls(
            users={record["key"]: record["code"] for record in records if record["side"] == "user"},
            items={record["key"]: record["code"] for record in records if record["side"] == "item"},
        )

    @classmethod
    def from_timeline(cls, timeline: Timeline, max_time: float, seed: int) -> Self:
        """Train codes on the events of `timeline` up to and including `max_time`."""
        events = timeline.get_initial_events()
        train_events = events[events["time"] <= max_time]
        model = train_collaborative_model(partial(HashGnn, layer_count=0), train_events, timeline, seed)
        codes_by_key = []
        for keys, signs in zip(model.keys.values(), model.compute_codes(), strict=True):
            bits = signs.detach().numpy()[1:] > 0  # index 0 is the embedding for unknown keys
            codes = np.packbits(bits, axis=1).view(">u4").ravel()
            codes_by_key.append(dict(zip(keys.tolist(), codes.tolist(), strict=True)))
        return cls(*codes_by_key)

    def save(self, directory: Path) -> None:
        records = [("user", key, code) for key, code in self.users.items()]
        records += [("item", key, code) for key, code in self.items.items()]
        if records:
            pq.write_table(pa.table(list(zip(*records, strict=True)), schema=CODES_SCHEMA), directory / CODES_FILE)


class PreferenceRow(NamedTuple):
    user: int
    item: int
    time: float
    label: int


class HistoryCounts(NamedTuple):
    """Statistics of the events before a row. `Example.auxiliary` contains them, then the user key as two int32 values.

    The residual of an event is its label minus the item's like rate at that time, in fixed point.
    """

    item_event_count: int
    item_like_count: int
    user_event_count: int
    user_residual_sum: int
    recent_residual_mean: int
    """The mean of the user's residuals, weighted by `RECENCY_WEIGHTS`."""


def compute_history_counts(user_history: UserHistory) -> HistoryCounts:
    residuals = user_history.other_item_events["residual"]
    recent_residuals = residuals[::-1][: len(RECENCY_WEIGHTS)]
    weights = RECENCY_WEIGHTS[: len(recent_residuals)]
    return HistoryCounts(
        item_event_count=user_history.item_event_count,
        item_like_count=user_history.item_like_count,
        user_event_count=len(residuals),
        user_residual_sum=int(residuals.sum()),
        recent_residual_mean=round(weights @ recent_residuals / (weights.sum() + 2)),
    )


class PreferenceEncoder(ABC):
    """Tokenizes each text separately, so that a title is tokenized once and has the same tokens at every position."""

    instruction: str

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        history: History,
        titles: MutableMapping[int, str],
        normalized_titles: Mapping[int, str],
        needs_labels: bool,
    ):
        self.history = history
        self.titles = titles
        self.needs_labels = needs_labels
        self._normalized_titles = normalized_titles
        self._tokenizer = tokenizer
        self._max_length = max_length
        self._token_cache: OrderedDict[str, np.ndarray] = OrderedDict()
        self._prefix_tokens = np.array(
            [*get_special_tokens(tokenizer)[0], *self._tokenize_text(self.instruction)], np.int32
        )
        no_tokens = self._tokenize_text(" No")
        yes_tokens = self._tokenize_text(" Yes")
        common_length = get_common_prefix_length(no_tokens, yes_tokens)
        if common_length == min(len(no_tokens), len(yes_tokens)):
            raise InputError(f"the tokenizer of {tokenizer.name_or_path} does not distinguish 'Yes' from 'No'")
        self._answer_prefix = yes_tokens[:common_length]
        self.answer_token_ids = int(no_tokens[common_length]), int(yes_tokens[common_length])
        """The first tokens in which " No" and " Yes" differ."""

    def __call__(self, rows: pa.Table) -> list[Example | InvalidRowError]:
        events = parse_events(rows, self.history.time_parser, "rows")
        return [catch_invalid_row(self.encode_row, PreferenceRow(*event)) for event in events.tolist()]

    def encode_row(self, row: PreferenceRow) -> Example:
        self._validate_row(row)
        user_history = self.history.timeline.get_user_history(row.user, row.item, row.time)
        *segments, question = self._encode_segments(row, user_history)
        available_tokens = self._max_length - len(self._prefix_tokens) - len(question) - len(self._answer_prefix)
        if available_tokens < 0:
            raise InvalidRowError(f"the question does not fit in max_length={self._max_length} tokens")

        # Drop the oldest events until the rest fit.
        cumulative_lengths = np.cumsum([len(segment) for segment in reversed(segments)])
        dropped_count = len(segments) - int(np.searchsorted(cumulative_lengths, available_tokens, side="right"))
        tokens = np.concatenate([self._prefix_tokens, *segments[dropped_count:], question, self._answer_prefix])
        labels = np.array([max(0, row.label)], np.int32)
        counts = np.array(compute_history_counts(user_history), np.int32)
        user_key = np.array([row.user], np.uint64).view(np.int32)
        return Example(tokens, EMPTY_ARRAY, labels, dropped_count > 0, np.append(counts, user_key))

    def _validate_row(self, row: PreferenceRow) -> None:
        if row.user == MISSING_KEY:
            raise InvalidRowError("user_id is empty")
        if row.item == MISSING_KEY:
            raise InvalidRowError("item_id is empty")
        if np.isnan(row.time):
            raise InvalidRowError("time is empty")
        if self.needs_labels and row.label == MISSING_LABEL:
            raise InvalidRowError("label is empty")

    @abstractmethod
    def _encode_segments(self, row: PreferenceRow, user_history: UserHistory) -> list[np.ndarray]:
        """Return the tokens of each earlier event with its answer, oldest first, then those of the row's question."""

    def _is_different_item(self, row: PreferenceRow, item: int) -> bool:
        """Return whether `item` differs from `row.item` in both key and title, because one item can have two ids."""
        titles = self._normalized_titles
        return item != row.item and (item not in titles or titles[item] != titles.get(row.item))

    def _encode_answer(self, label: int) -> np.ndarray:
        return self._tokenize_text(" Yes\n" if label else " No\n")

    def _encode_title(self, item: int, template: str = "{}") -> np.ndarray:
        return self._tokenize_text(template.format(self.titles.get(item, DEFAULT_TITLE)))[:MAX_TITLE_TOKENS]

    def _tokenize_text(self, text: str) -> np.ndarray:
        text = text[:MAX_TEXT_CHARACTERS]
        cache = self._token_cache
        if text in cache:
            cache.move_to_end(text)
            return cache[text]
        # A special token inside a title is tokenized as plain text.
        encoding = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        tokens = cache[text] = np.array(encoding["input_ids"], np.int32)
        if len(cache) > MAX_CACHED_TEXTS:
            cache.popitem(last=False)
        return tokens


class StreamEncoder(PreferenceEncoder):
    """Writes one line per event. A user's rows share prefixes, so the engine processes each event about twice."""

    instruction = "Did the user like it?\n"

    def __init__(self, options: StreamOptions, *base_arguments: Any):
        super().__init__(*base_arguments)
        self.options = options

    def _encode_segments(self, row: PreferenceRow, user_history: UserHistory) -> list[np.ndarray]:
        event_count = user_history.truncated_count + len(user_history.events)
        dropped_count = count_tokens_to_drop(event_count, self.options.window, is_strided=True)
        events = user_history.events[dropped_count - user_history.truncated_count :][["item", "label"]].tolist()
        segments = [self._encode_event(item, label) for item, label in events if self._is_different_item(row, item)]
        return [*segments, np.concatenate([self._encode_title(row.item), self._tokenize_text(":")])]

    def _encode_event(self, item: int, label: int) -> np.ndarray:
        return np.concatenate([self._encode_title(item), self._tokenize_text(":"), self._encode_answer(label)])


class PromptEncoder(PreferenceEncoder):
    """Writes RecICL's prompt. Each demonstration is a complete question, with the titles that were liked before it."""

    instruction = "From the titles that a user liked, say whether the user will like another. Answer Yes or No.\n"

    def __init__(self, options: PromptOptions, codes: HashCodes, *base_arguments: Any):
        super().__init__(*base_arguments)
        self.options = options
        self.codes = codes

    def _encode_segments(self, row: PreferenceRow, user_history: UserHistory) -> list[np.ndarray]:
        times, items, labels = (user_history.other_item_events[name] for name in ("time", "item", "label"))
        like_indices = np.flatnonzero(labels)

        def select_events(indices: np.ndarray, max_count: int) -> list[int]:
            """Return the first `max_count` of `indices` whose item differs from the row's."""
            eligible_indices = (index for index in indices if self._is_different_item(row, int(items[index])))
            return list(islice(eligible_indices, max_count))

        def build_question(item: int, time: float) -> np.ndarray:
            earlier_like_indices = like_indices[: times[like_indices].searchsorted(time)]
            newest_first = select_events(earlier_like_indices[::-1], self.options.titles)
            return self._encode_question(row.user, items[newest_first[::-1]].tolist(), item)

        candidate_indices = np.arange(len(times))[::-1]
        if self.options.pick == "random":
            candidate_indices = np.random.default_rng([row.user, row.item]).permutation(candidate_indices)
        demonstrations = [
            np.append(build_question(int(items[index]), times[index]), self._encode_answer(labels[index]))
            for index in sorted(select_events(candidate_indices, self.options.demonstrations))
        ]
        return [*demonstrations, build_question(row.item, row.time)]

    def _encode_question(self, user: int, liked_items: list[int], item: int) -> np.ndarray:
        liked_titles = [self._encode_title(liked_item, ' "{}",') for liked_item in liked_items]
        if not liked_titles:
            liked_titles = [self._tokenize_text(" nothing yet,")]
        return np.concatenate(
            [
                self._tokenize_text("Question: The user liked"),
                *liked_titles,
                *self._encode_hash_code(self.codes.users, user),
                self._tokenize_text(" so will the user like"),
                self._encode_title(item, ' "{}"'),
                *self._encode_hash_code(self.codes.items, item),
                self._tokenize_text("? Answer:"),
            ]
        )

    def _encode_hash_code(self, codes: Mapping[int, int], key: int) -> list[np.ndarray]:
        if self.options.codes == "none":
            return []
        if (code := codes.get(key)) is None:
            return [self._tokenize_text(" (no code)")]
        text = f"{code:032b}" if self.options.codes == "binary" else ".".join(map(str, code.to_bytes(4)))
        return [self._tokenize_text(f" (code {text})")]
