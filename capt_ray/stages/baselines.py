"""Evaluates the training-free baselines of an update on its test split."""

from dataclasses import replace

import numpy as np

from capt_ray.config.options import MemoryOptions
from capt_ray.data.recency import compute_ages_or_ties
from capt_ray.data.rows import Rows
from capt_ray.data.splits import get_prompt_texts
from capt_ray.selection.ranking import sample_rows
from capt_ray.stages.embedding import embed_contexts
from capt_ray.stages.memory import encode_new_rows
from capt_ray.stages.phase import AdaptJob
from capt_ray.stages.plan import AdaptPlan
from capt_ray.tasks.examples import Example
from capt_ray.tasks.protocols import SupportsBaselines
from capt_ray.tasks.recommend import baselines
from capt_ray.tasks.recommend.item_table import ItemTable, compute_directions
from capt_ray.tasks.recommend.memory import decode_embeddings
from capt_ray.tasks.recommend.task import RecommendTask

# The driver scores every item for each test row, so a larger test split is sampled.
MAX_TEST_ROW_COUNT = 8192
MAX_SCORE_COUNT = 2**31
# Dense kNN searches the rows that the update embedded for its memory, or else this many of the newest.
KNN_ROWS_PER_SPLIT = 1024


def evaluate_baselines(job: AdaptJob, plan: AdaptPlan, model: str) -> dict[str, dict[str, float]]:
    """Return the metrics by baseline. `model` was written by this update, so it has a vector for every item."""
    data = job.data
    if isinstance(data.task, SupportsBaselines):
        return data.task.evaluate_baselines(data.all_train, data.validation, data.test)
    if not isinstance(data.task, RecommendTask):
        return {}
    catalogue, item_count = data.task.catalogue, len(data.task.catalogue)
    history_rows = Rows.from_datasets([data.all_train, data.validation])
    items = data.task.read_target_items(history_rows)
    ages = compute_ages_or_ties([data.all_train, data.validation])
    is_validation = np.arange(len(items)) >= data.all_train.count
    history = baselines.LabelHistory(*(values[items >= 0] for values in (items, ages, is_validation)))

    # The encoder rejects invalid rows, so the baselines and the models are evaluated on the same rows.
    table = sample_rows(data.test, min(MAX_TEST_ROW_COUNT, MAX_SCORE_COUNT // item_count), seed=0)
    examples = data.task.get_evaluation_encoders(plan.model_selection.exclude_seen)[0](table)
    table = table.filter([isinstance(example, Example) for example in examples])
    labels = [example.labels for example in examples if isinstance(example, Example)]

    scorers = baselines.create_popularity_scorers(history, item_count)
    scorers["BM25"] = baselines.create_bm25_scorer(get_prompt_texts(table), catalogue.items["text"])
    scorers |= _create_dense_scorers(job, plan, model, Rows.from_table(data.test.name, table))
    return baselines.evaluate_scorers(scorers, labels, item_count)


def _create_dense_scorers(job: AdaptJob, plan: AdaptPlan, model: str, test: Rows) -> dict[str, baselines.Scorer]:
    data, options = job.data, plan.inference
    assert isinstance(data.task, RecommendTask)
    tensors = ItemTable.from_source(job.find_model(model), data.task.catalogue, None).tensors
    centre, damping, text_vectors = tensors["centre"], tensors["damping"], tensors["text_vector"]
    queries = np.zeros((test.count, len(centre)), np.float32)
    for index, embedding in embed_contexts(job.executor, data.task, test, np.ones(test.count, bool), options).items():
        queries[index] = embedding
    queries = compute_directions(queries, centre, damping)

    if not (data.uses_memory and plan.memory and plan.memory.memory_embeddings != 0):
        plan = replace(plan, memory=MemoryOptions(memory_rows=KNN_ROWS_PER_SPLIT))
    update = plan.build_memory_update(data)
    assert update
    history = encode_new_rows(job, data.task, update)
    history = history.filter(history["embedding"].is_valid())
    embeddings, key_indices = decode_embeddings(history["embedding"], len(centre))
    keys = compute_directions(embeddings, centre, damping)[key_indices]
    key_items = data.task.catalogue.look_up_ids(history["item_id"]).to_numpy()
    return {
        "zero-shot encoder": lambda rows: queries[rows] @ text_vectors.T,
        "dense kNN": baselines.create_knn_scorer(queries, keys, key_items, len(text_vectors)),
    }
