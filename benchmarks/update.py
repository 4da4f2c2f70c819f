"""Compares the duration of the default update with full fine-tuning by capt-ray and by transformers' Trainer.

capt-ray's times include each stage's startup and exclude evaluation. Trainer's time covers only its steps, on rows
grouped by length. The column `foretold` is the duration that a dry run estimated.
"""

import argparse
from pathlib import Path

import capt_ray
from benchmarks import harness
from benchmarks.training import run_on_worker, time_transformers_trainer
from capt_ray.config.options import TrainingOptions
from capt_ray.data.rows import Rows, open_splits
from capt_ray.reporting.run_report import compute_cost
from capt_ray.runtime.resources import allocate_workers

METRICS = ("loss", "recall@10", "ndcg@10")


def measure_updates(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    options = {"model": arguments.model, "data": arguments.data, "epochs": arguments.epochs}
    estimates = capt_ray.adapt(**options, out=scratch_directory / "dry", dry_run=True)["expected_seconds"]
    for recipe, estimated_seconds in (("default", estimates["update"]), ("full", estimates["full"])):
        result = capt_ray.adapt(**options, out=scratch_directory / recipe, recipe=recipe)
        test_metrics = result["metrics"]["test"][result["verdict"]["model"]]
        cost = compute_cost(result)
        yield {
            "update": recipe,
            "seconds": cost.total_seconds,
            "foretold": estimated_seconds,
            **{name: test_metrics[name] for name in METRICS},
            "details": {
                "stages": cost.stage_seconds,
                **{name: result[name] for name in ("plan", "verdict", "metrics")},
            },
        }
    splits = open_splits(arguments.data)
    allocation = allocate_workers(TrainingOptions(workers=1))
    rows = Rows.from_datasets([splits["train"], splits["val"]]).read_table()
    initial_model = Path(arguments.model).resolve()
    output_directory = scratch_directory / "trainer"
    trainer_arguments = (initial_model, rows, output_directory, "group_by_length", allocation, arguments.epochs)
    timing = run_on_worker(allocation, time_transformers_trainer, *trainer_arguments)
    test_metrics = capt_ray.evaluate(output_directory, splits["test"])
    yield {"update": "Trainer", "seconds": timing["step_seconds"], **{name: test_metrics[name] for name in METRICS}}


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="runs/base")
    parser.add_argument("--data", required=True, help="a directory with train, val and test splits")
    parser.add_argument("--epochs", type=harness.parse_positive_int, default=TrainingOptions().epochs)
    harness.run_benchmark(parser, measure_updates)


if __name__ == "__main__":
    main()
