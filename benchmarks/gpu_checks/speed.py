"""Group `speed`: scoring and training compared with their peers, and the GPU utilization of `adapt`."""

from argparse import Namespace
from pathlib import Path

from benchmarks.gpu_checks.runner import Check
from benchmarks.gpu_checks.shapes import get_device, write_model

# Sized for the group's timeout. The benchmarks' default row counts are for a small model on two cores.
SCORING_OPTIONS = {
    "tiny": ["--scale=0.2", "--repeats=1", "--workloads=several-responses"],
    "1b": ["--scale=16", "--repeats=2", "--workloads", "several-responses", "unrelated-texts"],
    "8b": ["--scale=4", "--repeats=2", "--workloads=several-responses"],
}
EXCLUDED_IMPLEMENTATIONS = ["--without", "unrelated", "padded"]
TRAINING_ROW_COUNT = {"tiny": 64, "1b": 2048, "8b": 512}
ADAPT_ROW_COUNT = {"tiny": 64, "1b": 8192, "8b": 2048}


def get_concurrency() -> int:
    """Return 1 on a GPU, since timing requires exclusive use of it. Timings on the CPU are discarded."""
    return 1 if get_device() == "cuda" else 3


def get_model_directory(arguments: Namespace, shape: str) -> Path:
    return arguments.out / "speed" / shape


def prepare_inputs(arguments: Namespace, checks: list[Check]) -> None:
    for shape in arguments.shapes:
        directory = get_model_directory(arguments, shape)
        if any(f"--model={directory}" in check.arguments for check in checks):
            write_model(shape, arguments.tokenizer, directory)


def list_checks(arguments: Namespace) -> list[Check]:
    def create_check(benchmark: str, shape: str, options: list[str]) -> Check:
        name = f"{benchmark}-{shape}"
        paths = [f"--model={get_model_directory(arguments, shape)}", f"--json={arguments.out / name}.json"]
        return Check(name, ["-m", f"benchmarks.{benchmark}", *paths, *options], prints_table=True)

    first_shape = arguments.shapes[0]
    training_options = [f"--rows={TRAINING_ROW_COUNT[first_shape]}", "--test-rows=64", "--without", "tuned_layers"]
    first_scoring, *other_scoring = (
        create_check("scoring", shape, [*SCORING_OPTIONS[shape], *EXCLUDED_IMPLEMENTATIONS, *arguments.scoring_options])
        for shape in arguments.shapes
    )
    # Larger shapes come last, so that the group's timeout costs the fewest results.
    return [
        first_scoring,
        create_check("training", first_shape, training_options),
        create_check("utilization", first_shape, [f"--rows={ADAPT_ROW_COUNT[first_shape]}"]),
        *other_scoring,
    ]
