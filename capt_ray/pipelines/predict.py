"""The `predict` command: one conversation or user in process, or a set of rows on Ray Data."""

from functools import partial

import pyarrow as pa

from capt_ray.config.commands import PredictConfig
from capt_ray.config.options import InferenceOptions, PredictionOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.columns import PROBABILITY_COLUMN, RECOMMENDATIONS_COLUMN, REPLY_COLUMN
from capt_ray.data.events import History
from capt_ray.data.rows import Rows
from capt_ray.engine.model_source import ModelSource, find_model
from capt_ray.errors import InputError, format_first_values
from capt_ray.inference.ranker import Ranker, compute_like_probabilities
from capt_ray.inference.recommender import Recommender, build_recommendations, create_top_k_readout, decode_replies
from capt_ray.stages.inputs import open_input_catalogue, open_input_rows, open_unique_rows
from capt_ray.stages.predict import Columns, predict_rows
from capt_ray.storage.artifacts import Result
from capt_ray.tasks.forward import read_eval_outputs
from capt_ray.tasks.preference.task import PreferenceTask
from capt_ray.tasks.recommend.task import RecommendTask
from capt_ray.tasks.registry import detect_task_class
from capt_ray.tasks.text.task import TextTask


def run_predict(config: PredictConfig) -> Result:
    catalogue = open_input_catalogue(config.items)
    source = find_model(config.model)
    rows = None if config.data is None else open_unique_rows(config.data, "data")
    history = None if config.history is None else open_input_rows(config.history, "history")
    if config.user is not None:
        return _rank_for_user(config, source, catalogue, history)
    task_class = detect_task_class([source], catalogue, rows)
    if task_class is TextTask:
        raise InputError(
            f"predict ranks items, but {source.name} has no catalogue: set option 'items', or use a model that was "
            "trained with one.\nTo generate text, export the model and load it in transformers."
        )
    if task_class is PreferenceTask and rows:
        return _predict_preferences(config, source, catalogue, rows, history)
    # `RecommendTask` rejects a preference model, for which `config.context` is not a valid input.
    return _recommend_items(config, source, catalogue, rows)


def _predict_preferences(
    config: PredictConfig, source: ModelSource, catalogue: Catalogue | None, rows: Rows, history_rows: Rows | None
) -> Result:
    _validate_options_unset(config, "preference rows", *PredictionOptions.model_fields, "reply")
    history = History.from_datasets([rows], history_rows)
    if not history.timeline.initial_event_count:
        raise InputError(
            f"option 'history' is required: {rows.name} has no labelled events to use as interaction history"
        )
    task = PreferenceTask([source], catalogue, history, config, needs_labels=False)
    return predict_rows(config, rows, task, read_eval_outputs, {PROBABILITY_COLUMN: compute_like_probabilities})


def _recommend_items(
    config: PredictConfig, source: ModelSource, catalogue: Catalogue | None, rows: Rows | None
) -> Result:
    """Recommend items for each of `rows`, or for `config.context` if there are no rows."""
    task = RecommendTask([source], catalogue, config, label_mode="seen" if config.exclude_seen else "none")
    _validate_options_unset(config, "conversations", "history")
    _, unknown_ids = task.catalogue.get_item_indices(config.exclude)
    task.catalogue.validate_ids_exist(pa.chunked_array([unknown_ids], pa.string()), "option 'exclude'")
    readout = create_top_k_readout(task, config.top, config.exclude, config.reply)
    if rows:
        columns: Columns = {RECOMMENDATIONS_COLUMN: partial(build_recommendations, catalogue=task.catalogue)}
        if config.reply:
            columns[REPLY_COLUMN] = partial(decode_replies, task=task)
        return predict_rows(config, rows, task, readout, columns)
    assert config.context is not None
    recommender = Recommender(config.model, catalogue, **config.get_values(InferenceOptions))
    result: Result = {
        RECOMMENDATIONS_COLUMN: recommender.recommend(config.context, **config.get_values(PredictionOptions))
    }
    if config.reply:
        result[REPLY_COLUMN] = recommender.reply(
            config.context, exclude=config.exclude, exclude_seen=config.exclude_seen
        )
    return result


def _rank_for_user(
    config: PredictConfig, source: ModelSource, catalogue: Catalogue | None, history: Rows | None
) -> Result:
    assert config.user is not None
    if detect_task_class([source]) is RecommendTask:
        raise InputError(
            f"option 'user' requires a preference model; with {source.name}, use option 'context' or 'data'"
        )
    if not history:
        raise InputError(
            "option 'user' requires option 'history': earlier events, such as the events.parquet of prepare"
        )
    if not {"user_id", "item_id"} <= set(history.columns):
        raise InputError(
            "option 'user' requires a preference model, and a history with the columns user_id, item_id, time and "
            f"label; {history.name} has {format_first_values(history.columns, 12)}"
        )
    _validate_options_unset(config, "predictions for a user", "reply")
    if config.candidates:
        _validate_options_unset(config, "predictions for a user", "exclude_seen")
    ranker = Ranker(config.model, history, catalogue, **config.get_values(InferenceOptions))
    ranker_catalogue = ranker.task.catalogue

    def resolve_item_ids(option_name: str) -> list[str]:
        indices, unknown_ids = ranker_catalogue.get_item_indices(getattr(config, option_name))
        validate = ranker_catalogue.validate_id_format if option_name == "candidates" else ranker.task.validate_titles
        validate(pa.chunked_array([unknown_ids], pa.string()), f"option {option_name!r}")
        known_ids = [ranker_catalogue.items["item_id"][index].as_py() for index in indices]
        return [*known_ids, *filter(None, unknown_ids)]

    excluded_ids = set(resolve_item_ids("exclude"))
    ranked_items = ranker.rank(config.user, resolve_item_ids("candidates") or None)
    top_k = None if config.candidates and "top" not in config.model_fields_set else config.top
    return {
        RECOMMENDATIONS_COLUMN: [item for item in ranked_items if item["item_id"] not in excluded_ids][:top_k],
        "rated": ranker.rated(config.user),
    }


def _validate_options_unset(config: PredictConfig, input_description: str, *option_names: str) -> None:
    """Raise `InputError` if any of `option_names` differs from its default."""
    for name in option_names:
        value = getattr(config, name)
        default = PredictConfig.model_fields[name].default
        if value is not None and (default is None or value != default):
            raise InputError(f"option {name!r} has no effect on {input_description}")
