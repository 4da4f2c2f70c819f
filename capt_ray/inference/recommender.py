"""In-process inference with a recommender, without Ray, and the readout that batch prediction shares with it."""

import os
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from capt_ray.config.commands import RecommenderConfig, RecommendRequest
from capt_ray.config.options import PredictionOptions
from capt_ray.data.catalogue import Catalogue, open_catalogue
from capt_ray.data.chats import is_chat
from capt_ray.data.columns import InvalidRowError
from capt_ray.data.json_lines import build_text_column
from capt_ray.engine.compiled import should_compile
from capt_ray.engine.model_source import find_model
from capt_ray.errors import CaptRayError, InputError
from capt_ray.tasks.base import RowValues
from capt_ray.tasks.forward import Readout, compute_finite_mask, format_non_finite_reason, resolve_hardware, run_models
from capt_ray.tasks.recommend.generative import GenerativeRecommender
from capt_ray.tasks.recommend.task import RecommendTask


class Recommender:
    """Loads a recommender once, and makes predictions in this process.

    >>> recommender = capt_ray.Recommender("runs/phase-1/model")
    >>> recommender.recommend("User: A western, please", top=5)

    `items` replaces the model's catalogue, and `options` are those of `predict`, such as `device`.
    """

    def __init__(self, model: str | os.PathLike[str], items: object = None, **options: Any):
        config = RecommenderConfig.from_in_process_options({"model": model, "items": items} | options)
        if config.history is not None:
            raise InputError("option 'history' applies only to a preference model; use capt_ray.Ranker")
        source = find_model(config.model)
        self._task = RecommendTask([source], open_catalogue(config.items), config, label_mode="none")
        self._encoder = self._task.encoders[0]
        self._seen_encoder = self._encoder.with_label_mode("seen")
        hardware = resolve_hardware(self._task, config)
        # Compiled layers do not support generation.
        use_compilation = not self._task.needs_head and should_compile(config, [source.config], 1, hardware.device.type)
        (self._model,) = self._task.load_inference_models(hardware, config.quantize, use_compilation)
        self._lock = threading.Lock()  # a forward pass stores state in the model

    def recommend(
        self,
        context: str | list[dict[str, Any]],
        *,
        top: int = PredictionOptions().top,
        exclude: Iterable[str] | None = None,
        exclude_seen: bool = False,
    ) -> list[dict[str, Any]]:
        """Return the item_id, title and probability of the `top` items for `context`, a text or a list of messages.

        `exclude` lists item ids to exclude; unknown ids are ignored. `exclude_seen` also excludes the items whose
        titles occur in `context`.
        """
        request = RecommendRequest.parse(
            {"context": context, "top": top, "exclude": exclude, "exclude_seen": exclude_seen}
        )
        outputs = self._run_model(request, with_reply=False)
        return list(build_recommendations(outputs, self._task.catalogue)[0].as_py())

    def reply(
        self, context: str | list[dict[str, Any]], *, exclude: Iterable[str] | None = None, exclude_seen: bool = False
    ) -> str:
        """Generate a reply that recommends the top item. Requires a pecrs or reficr model."""
        request = RecommendRequest.parse(
            {"context": context, "top": 1, "exclude": exclude, "exclude_seen": exclude_seen}
        )
        return decode_replies(self._run_model(request, with_reply=True), self._task)[0]

    def _run_model(self, request: RecommendRequest, with_reply: bool) -> RowValues:
        readout = create_top_k_readout(self._task, request.top, request.exclude, with_reply)
        row = pa.table({"messages" if is_chat(request.context) else "context": build_text_column([request.context])})
        encoder = self._seen_encoder if request.exclude_seen else self._encoder
        with self._lock:
            (example,) = encoder(row)
            if isinstance(example, InvalidRowError):
                raise InputError(f"option 'context': {example}")
            (outputs,), _ = run_models([self._model], [[example]], readout)
        if not compute_finite_mask(outputs).all():
            raise CaptRayError(format_non_finite_reason(self._model))
        return outputs


def create_top_k_readout(task: RecommendTask, top_k: int, excluded_ids: Sequence[str], with_reply: bool) -> Readout:
    """Return a readout of each row's `top_k` items outside `excluded_ids`, and of its reply if `with_reply`."""
    model_class = task.recommender.model_class
    predict: Any = model_class.predict_top_items
    if with_reply:
        if not issubclass(model_class, GenerativeRecommender):
            raise InputError(
                f"a reply requires a pecrs or reficr model, but the recommender is {task.recommender.name}"
            )
        predict = model_class.predict_with_reply
    excluded_indices, _ = task.catalogue.get_item_indices(excluded_ids)
    excluded_items = np.unique(np.array(excluded_indices, np.int64))
    remaining_count = len(task.catalogue) - len(excluded_items)
    if not remaining_count:
        raise InputError("option 'exclude' leaves no item to recommend")
    return partial(predict, top_k=min(top_k, remaining_count), excluded_items=excluded_items)


def build_recommendations(outputs: RowValues, catalogue: Catalogue) -> pa.ListArray:
    """Return, for each row, a list of (item_id, title, probability) structs in descending probability."""
    is_valid = outputs["items"] >= 0
    items = catalogue.items.select(["item_id", "title"]).take(outputs["items"][is_valid])
    structs = items.append_column("probability", pa.array(outputs["probabilities"][is_valid])).to_struct_array()
    return pa.ListArray.from_arrays(np.r_[0, is_valid.sum(1).cumsum()], structs.combine_chunks())


def decode_replies(outputs: RowValues, task: RecommendTask) -> list[str]:
    texts = task.encoders[0].tokenizer.batch_decode(outputs["reply"], skip_special_tokens=True)
    return [text.strip() for text in texts]
