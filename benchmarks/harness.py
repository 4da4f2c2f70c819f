"""Shared benchmark code: command-line options, the Ray session, a scratch directory, and JSON and table output."""

import argparse
import json
import os
import platform
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tabulate import tabulate

from capt_ray.config.commands import COMMANDS
from capt_ray.errors import CaptRayError, InputError
from capt_ray.runtime.connection import connect_to_ray
from capt_ray.storage.location import Location

REPORTED_PACKAGES = ("torch", "transformers", "ray", "sentence-transformers", "lm_eval", "llama_cpp_python", "torchao")
# Maximum relative difference between two implementations' losses, by precision: (mean over rows, any single row).
TOLERANCES = {"float32": (1e-3, 1e-2), "bfloat16": (0.01, 0.05), "8 bits": (0.05, 0.25)}
Results = Iterable[dict[str, object]]


def create_parser(description: str, default_model: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter, fromfile_prefix_chars="@"
    )
    if default_model:
        parser.add_argument("--model", default=default_model, help="a Hugging Face model id or directory")
    parser.add_argument("--json", type=Path, help="also write the results, with every timing, to this file")
    parser.add_argument("--scratch", type=Path, help="a directory for temporary files, accessible from every node")
    return parser


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be greater than 0")
    return float(text)


def parse_positive_int(text: str) -> int:
    parse_positive_float(text)
    return int(text)


def run_benchmark(
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace, Path], Results],
    use_ray: bool = True,
    heading: str | None = None,
) -> None:
    """Call `measure` with the parsed arguments and a scratch directory, and print its results as a table.

    The `details` of a result appear only in the JSON file. `heading` replaces the model name in the output.
    """
    arguments = parser.parse_args()
    if arguments.json and (
        not arguments.json.parent.is_dir() or Location.from_path(arguments.json).is_in_job_working_directory
    ):
        parser.error("--json requires an existing directory, and an absolute path in a Ray job")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    report: dict[str, Any] = {"model": heading or arguments.model, "versions": _get_package_versions(), "results": []}
    try:
        with (
            tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch_directory,
            connect_to_ray() if use_ray else nullcontext(),
        ):
            report["machine"] = _describe_worker_hardware() if use_ray else _describe_hardware()
            for result in measure(arguments, Path(scratch_directory).resolve()):
                report["results"].append(result)
                if arguments.json:  # written after each result, so that an interrupted run keeps its measurements
                    arguments.json.write_text(json.dumps(report, indent=2))
    except CaptRayError as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")
    print(f"{report['model']} on {report['machine']}")
    rows = [{name: value for name, value in result.items() if name != "details"} for result in report["results"]]
    print(tabulate(rows, "keys", floatfmt=".3g", intfmt=","))


def verify_losses(name: str, losses: np.ndarray, expected: np.ndarray, precision: str) -> float:
    """Return the maximum relative error of `losses`, or exit if they are outside the tolerances of `precision`.

    Both arrays have the shape (2 models, row count).
    """
    errors = np.abs(losses / expected - 1)
    mean_tolerance, row_tolerance = TOLERANCES[precision]
    if not (errors.mean() <= mean_tolerance and errors.max() <= row_tolerance):
        raise SystemExit(f"{name}: losses differ by {errors.mean():.2%} on average and {errors.max():.2%} at most")
    if np.abs(losses[1] - expected[1]).mean() * 2 > np.abs(losses[1] - expected[0]).mean():
        raise SystemExit(f"{name}: the second model's losses are indistinguishable from the first model's")
    return float(errors.max())


def format_option(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag}={value}"


def build_python_arguments(command: str, options: dict[str, object]) -> list[str]:
    """Return the arguments of `python` that run the capt-ray `command` with `options`."""
    positional_names = COMMANDS[command].positional_options if command in COMMANDS else ()
    flags = [format_option(name, value) for name, value in options.items() if name not in positional_names]
    return ["-m", "capt_ray", command, *(str(options[name]) for name in positional_names), *flags]


def get_colocation_options() -> dict[str, object]:
    """Return Ray options that schedule every actor on the same node and, with fractional requests, the same GPU."""
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def get_sort_key(node_id: str) -> tuple[float, float, str]:
        return resources[node_id].get("GPU", 0), resources[node_id].get("CPU", 0), node_id

    largest_node_id = max(resources, key=get_sort_key)
    return {
        "scheduling_strategy": NodeAffinitySchedulingStrategy(largest_node_id, soft=False),
        "num_gpus": 0.1 if resources[largest_node_id].get("GPU") else 0,
    }


def _describe_worker_hardware() -> str:
    return ray.get(ray.remote(_describe_hardware).options(num_cpus=0, **get_colocation_options()).remote())


def _describe_hardware() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu_name = match[1] if match else platform.machine()
    gpu_suffix = f" and {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return f"{len(os.sched_getaffinity(0))} cores of {cpu_name}{gpu_suffix}"


def _get_package_versions() -> dict[str, str]:
    return {package.name: package.version for package in metadata.distributions() if package.name in REPORTED_PACKAGES}
