"""Compares the speed of the stream and RecICL layouts, and of batched and sequential candidate ranking.

Both layouts use the default options and the same rows, sampled by user: from the first half of the phases for
training, and from the last phase for scoring. Times exclude startup, and exclude tokenization except in ranking.
"""

import argparse
import statistics
import timeit
from functools import partial
from pathlib import Path

import capt_ray
from benchmarks import harness
from capt_ray.data.events import EVENTS_FILE_NAME
from capt_ray.data.rows import Rows, open_rows
from capt_ray.experiments.drift_study import sample_users

CANDIDATE_COUNT = 100
USER_COUNT = 3


def time_ranking(ranker: capt_ray.Ranker, user_ids: list[str]) -> tuple[float, float]:
    """Return the median seconds per user to rank the candidates in one call, and in one call each."""
    item_ids = sorted(ranker.task.titles)
    candidates = item_ids[:: max(1, len(item_ids) // CANDIDATE_COUNT)][:CANDIDATE_COUNT]

    def rank_batched(user_id: str) -> None:
        ranker.rank(user_id, candidates)

    def rank_sequentially(user_id: str) -> None:
        for item_id in candidates:
            ranker.rank(user_id, [item_id])

    # Warm up the kernels for both input shapes.
    ranker.rank(user_ids[0], candidates)
    ranker.rank(user_ids[0], candidates[:1])
    batched_seconds = [timeit.timeit(partial(rank_batched, user_id), number=1) for user_id in user_ids]
    sequential_seconds = [timeit.timeit(partial(rank_sequentially, user_id), number=1) for user_id in user_ids]
    return statistics.median(batched_seconds), statistics.median(sequential_seconds)


def measure_layouts(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    phase_count = len(list(arguments.data.glob("phase-*")))
    phases = [open_rows(f"{arguments.data}/phase-{index}/*.parquet", "data") for index in range(phase_count)]
    train_rows = sample_users(Rows.from_datasets(phases[: phase_count // 2]), arguments.rows)
    test_rows = sample_users(phases[-1], arguments.rows)
    history = arguments.data / EVENTS_FILE_NAME
    user_ids = test_rows.read_table()["user_id"].unique().to_pylist()[:USER_COUNT]
    for layout in ("stream", "recicl"):
        model_directory = scratch_directory / layout
        training = capt_ray.train(
            arguments.model, train_rows, model_directory, history=history, recommender=layout, epochs=1
        )
        evaluation = capt_ray.evaluate(model_directory, test_rows, history=history, actors=1)
        batched_seconds, sequential_seconds = time_ranking(capt_ray.Ranker(model_directory, history), user_ids)
        yield {
            "layout": layout,
            "rows trained": training["rows"],
            "training, s": training["step_seconds"],
            "rows scored": evaluation["rows"],
            "tokens run": evaluation["tokens_run"],
            "scoring, s": evaluation["model_seconds"],
            f"ranking {CANDIDATE_COUNT}, s": batched_seconds,
            "one at a time, s": sequential_seconds,
        }


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="distilbert/distilgpt2")
    parser.add_argument("--data", type=Path, required=True, help="an output directory of prepare --task preference")
    parser.add_argument(
        "--rows", type=harness.parse_positive_int, default=500, help="minimum rows to train on and to score"
    )
    harness.run_benchmark(parser, measure_layouts)


if __name__ == "__main__":
    main()
