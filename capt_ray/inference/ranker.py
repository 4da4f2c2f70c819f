"""In-process inference with a preference model, without Ray."""

import copy
import math
import os
import threading
from collections import ChainMap
from collections.abc import Iterable, Mapping
from numbers import Real
from time import time_ns
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import torch

from capt_ray.config.commands import RecommenderConfig
from capt_ray.config.options import PredictionOptions
from capt_ray.data.catalogue import open_catalogue
from capt_ray.data.columns import InvalidRowError
from capt_ray.data.events import MISSING_LABEL, History, hash_ids, parse_labels
from capt_ray.data.rows import open_rows
from capt_ray.engine.compiled import should_compile
from capt_ray.engine.model_source import find_model
from capt_ray.errors import CaptRayError, InputError
from capt_ray.tasks.base import RowValues
from capt_ray.tasks.forward import (
    compute_finite_mask,
    format_non_finite_reason,
    read_eval_outputs,
    resolve_hardware,
    run_models,
)
from capt_ray.tasks.preference.encoder import PreferenceRow
from capt_ray.tasks.preference.task import PreferenceTask, index_titles_by_key

Id = str | int


class Ranker:
    """Loads a preference model once, and ranks items in this process. Feedback takes effect without retraining.

    >>> ranker = capt_ray.Ranker("runs/base", history="data/ratings/events.parquet")
    >>> ranker.observe("u7", "0068646", liked=True)
    >>> ranker.rank("u7", ["0071562", "0099674"])

    `history` has the interaction history, `items` has additional titles, and `options` are those of `predict`, such as
    `device`. Events added by `observe` are stored in memory only.
    """

    def __init__(self, model: str | os.PathLike[str], history: object = None, items: object = None, **options: Any):
        config = RecommenderConfig.from_in_process_options(
            {"model": model, "history": history, "items": items} | options
        )
        self._history = History.from_datasets([], None if history is None else open_rows(config.history, "history"))
        source = find_model(config.model)
        self.task = PreferenceTask([source], open_catalogue(config.items), self._history, config, needs_labels=False)
        hardware = resolve_hardware(self.task, config)
        use_compilation = should_compile(config, [source.config], 1, hardware.device.type)
        (self._model,) = self.task.load_inference_models(hardware, config.quantize, use_compilation)
        self._lock = threading.Lock()  # a forward pass stores state in the model

    def observe(self, user_id: Id, item_id: Id, liked: bool, *, time: object = None, title: str | None = None) -> None:
        """Add an event to the user's history, and set the item's `title` if one is given.

        `time` defaults to now. An event without a `time` is ignored if it repeats the user's last label for the item.
        """
        user_id = _normalize_id(user_id, "user_id")
        item_id = _normalize_id(item_id, "item_id")
        (label,) = parse_labels(pa.chunked_array([[str(liked)]]), "liked").tolist()
        if label == MISSING_LABEL:
            raise InputError(f"liked={liked!r} must be True or False")
        user_key, item_key = hash_ids([user_id, item_id]).tolist()
        with self._lock:
            timeline = self._history.timeline
            titles = self._extract_titles({item_id: title})
            if time is not None:
                timeline.add_event(user_key, item_key, self._parse_time(time), label)
            elif timeline.get_latest_labels(user_key).get(item_key) != label:
                now = time_ns() // 1000 if self._history.time_parser.has_dates else 0
                timeline.add_event(user_key, item_key, max(timeline.latest_time + 1, now), label)
            self.task.add_titles(titles)

    def rank(
        self,
        user_id: Id,
        candidates: Iterable[Id] | Mapping[Id, str] | None = None,
        *,
        top: int | None = None,
        time: object = None,
    ) -> list[dict[str, Any]]:
        """Return the item_id, title and probability of a like of the `top` candidates, in descending probability.

        `candidates` are ids, or a mapping of ids to titles. The default is every item with a title that the user has
        not rated. If `time` is given, only earlier events are used. The call does not change the ranker's state.
        """
        if top is not None:
            top = PredictionOptions.parse({"top": top}).top
        user_key = _compute_user_key(user_id)
        with self._lock:
            timestamp = math.inf if time is None else self._parse_time(time)
            title_by_candidate = self._resolve_candidates(user_key, candidates)
            item_ids = sorted(title_by_candidate)
            titles = self._extract_titles(title_by_candidate)
            encoder = copy.copy(self.task.encoders[0])
            encoder.titles = ChainMap(index_titles_by_key(titles), encoder.titles)
            rows = [
                PreferenceRow(user_key, item_key, timestamp, MISSING_LABEL) for item_key in hash_ids(item_ids).tolist()
            ]
            try:
                examples = [encoder.encode_row(row) for row in rows]
            except InvalidRowError as error:
                raise InputError(str(error)) from None
            if not examples:
                return []
            (outputs,), _ = run_models([self._model], [examples], read_eval_outputs)
        if not compute_finite_mask(outputs).all():
            raise CaptRayError(format_non_finite_reason(self._model))
        probabilities = compute_like_probabilities(outputs).tolist()
        all_titles = ChainMap(titles, self.task.titles)
        return [
            {"item_id": item_ids[index], "title": all_titles.get(item_ids[index]), "probability": probabilities[index]}
            for index in np.argsort(-outputs["logit"], kind="stable")[:top]
        ]

    def rated(self, user_id: Id) -> int:
        """Return the number of items that the user has rated."""
        return len(self._history.timeline.get_latest_labels(_compute_user_key(user_id)))

    def _resolve_candidates(self, user_key: int, candidates: Iterable[Id] | None) -> dict[str, object]:
        """Return a mapping of each candidate's id to the title that the caller supplied, or to None."""
        if candidates is None:
            item_ids = list(self.task.titles)
            rated_keys = self._history.timeline.get_latest_labels(user_key)
            pairs = zip(item_ids, hash_ids(item_ids).tolist(), strict=True)
            return {item_id: None for item_id, item_key in pairs if item_key not in rated_keys}
        if getattr(candidates, "ndim", 1) != 1:
            raise InputError("candidates must be ids, or a mapping of ids to titles, not a table")
        if isinstance(candidates, Id):
            candidates = [candidates]
        title_by_id = candidates if isinstance(candidates, Mapping) else dict.fromkeys(candidates)
        return {_normalize_id(item_id, "candidates"): title for item_id, title in title_by_id.items()}

    def _extract_titles(self, title_by_id: Mapping[str, object]) -> dict[str, str]:
        """Return the entries that have a title, and reject an unknown id that looks like a misspelt catalogue id."""
        # pandas represents a missing title as NaN.
        titles = {item_id: title for item_id, title in title_by_id.items() if isinstance(title, str) and title.strip()}
        untitled_ids = [item_id for item_id in title_by_id if item_id not in titles and item_id not in self.task.titles]
        if untitled_ids:
            self.task.catalogue.validate_id_format(pa.chunked_array([untitled_ids]), "the ranker")
        return titles

    def _parse_time(self, time: object) -> float:
        """Return `time` as a number on the history's time scale."""
        clock = self._history.time_parser
        try:
            timestamp = float(clock.parse_column(pa.chunked_array([[time]]))[0])
        except (InputError, pa.ArrowException):
            timestamp = math.nan
        if math.isnan(timestamp):
            expected = "a date, such as 2024-03-05 14:30" if clock.has_dates else "a number, as in the history"
            raise InputError(f"time={time!r} must be {expected}")
        return timestamp


def compute_like_probabilities(outputs: RowValues) -> np.ndarray:
    return torch.from_numpy(outputs["logit"]).sigmoid().numpy()


def _compute_user_key(user_id: Id) -> int:
    return int(hash_ids([_normalize_id(user_id, "user_id")]).item())


def _normalize_id(value: object, parameter_name: str) -> str:
    # pandas converts an integer column to float if any value is missing.
    if isinstance(value, Real) and float(value).is_integer():
        return str(value).removesuffix(".0")
    if not isinstance(value, str | UUID) or not str(value).strip():
        raise InputError(f"{parameter_name}: {value!r:.60} is not an id")
    return str(value).strip()
