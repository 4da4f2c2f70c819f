"""Determines the task from a model's files, the catalogue and the columns of the rows."""

from collections.abc import Sequence

from capt_ray.config.options import EngineOptions
from capt_ray.data.catalogue import Catalogue
from capt_ray.data.chats import detect_text_fields, has_recommendation_columns
from capt_ray.data.events import History, has_event_columns
from capt_ray.data.rows import Rows
from capt_ray.engine.model_source import ModelSource
from capt_ray.errors import InputError, format_first_values
from capt_ray.tasks.base import Task
from capt_ray.tasks.preference.encoder import is_preference_model
from capt_ray.tasks.preference.task import PreferenceTask
from capt_ray.tasks.recommend.item_table import is_recommender
from capt_ray.tasks.recommend.task import RecommendTask
from capt_ray.tasks.text.task import TextTask


def detect_task_class(
    sources: Sequence[ModelSource], catalogue: Catalogue | None = None, rows: Rows | None = None
) -> type[Task]:
    """Return the task for which `sources` can make predictions, without requiring label columns in `rows`.

    Precedence: preference (event rows or a preference model), recommend (a catalogue or a recommender), then text.
    """
    if (rows and has_event_columns(rows.columns)) or any(map(is_preference_model, sources)):
        return PreferenceTask
    if catalogue or any(map(is_recommender, sources)):
        return RecommendTask
    return TextTask


def resolve_task(
    rows: Rows,
    sources: Sequence[ModelSource],
    catalogue: Catalogue | None,
    options: EngineOptions,
    training: bool = False,
    history: History | Rows | None = None,
    other_row_sets: Sequence[Rows] = (),
) -> Task:
    """Return the task that trains or evaluates `sources` on the labelled `rows` and on `other_row_sets`."""
    task_class = detect_task_class(sources, catalogue, rows)
    if task_class is PreferenceTask:
        return PreferenceTask(
            sources, catalogue, History.from_datasets([rows, *other_row_sets], history), options, training
        )
    if history:
        raise InputError(
            f"option 'history' applies only to preference rows, but {rows.name} has the columns "
            f"{format_first_values(rows.columns, 12)}"
        )
    # Without a catalogue, `RecommendTask` raises an error that names option 'items'.
    if task_class is RecommendTask or options.recommender or has_recommendation_columns(rows.columns):
        return RecommendTask(sources, catalogue, options)
    if detect_text_fields(rows.columns):
        return TextTask(sources, options, training)
    raise InputError(
        f"{rows.name} has the columns {format_first_values(rows.columns, 12)}.\n"
        "Required: item_id with context or messages (recommend); user_id, item_id, time and label (preference); "
        "prompt and response, or messages (text). To map other column names, use `capt-ray prepare table`."
    )


def resolve_model_task(source: ModelSource, catalogue: Catalogue | None, options: EngineOptions) -> Task:
    """Return the task of `source` when there are no rows, as in an export."""
    task_class = detect_task_class([source], catalogue)
    if task_class is PreferenceTask:
        return PreferenceTask([source], catalogue, History.from_datasets([], None), options)
    if task_class is RecommendTask:
        return RecommendTask([source], catalogue, options)
    return TextTask([source], EngineOptions(), is_training=False)
