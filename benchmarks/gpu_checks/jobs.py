"""Group `jobs`: each command, training option, recommender, criterion and task runs through `ray job submit`."""

import json
import os
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks.combinations import TASKS, write_inputs
from benchmarks.gpu_checks.runner import Check, VerificationError
from benchmarks.gpu_checks.shapes import get_device, write_model
from benchmarks.harness import build_python_arguments
from benchmarks.models import write_models
from benchmarks.workloads import Workload
from capt_ray.config.options import EngineOptions

# The jobs share one GPU, so their model has the width and vocabulary of its shape but few layers.
LAYER_COUNT = 4
GPU_BYTES_PER_JOB = 9 * 2**30
ROW_COUNT = 64
# These options change how a step is computed and not its result, so the losses must equal those of `train`.
EXECUTION_VARIANTS: dict[str, dict[str, object]] = {
    "zero-0": {"zero_stage": 0},
    "zero-1": {"zero_stage": 1},
    "zero-3": {"zero_stage": 3},
    "offload-optimizer": {"offload": "optimizer"},
    "offload-all": {"zero_stage": 3, "offload": "all"},
    "gradient-checkpointing": {"gradient_checkpointing": True},
}
# The largest difference from the losses of `train`, as a fraction of their decrease during training.
LOSS_TOLERANCE = 0.1


def get_concurrency() -> int:
    cpu_limit = max(2, len(os.sched_getaffinity(0)) // 2)
    if not torch.cuda.is_available():
        return cpu_limit
    return max(1, min(cpu_limit, torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_JOB))


def prepare_inputs(arguments: Namespace, checks: list[Check]) -> None:
    directory = arguments.out / "jobs"
    write_model(arguments.shapes[0], arguments.tokenizer, directory / "model", LAYER_COUNT)
    for task in TASKS:
        write_inputs(directory / task, task, ROW_COUNT)
    workload = Workload(pq.read_table(directory / "text/phase/train.parquet"))
    write_models(str(directory / "model"), workload, EngineOptions(device="cpu"), directory)


def list_checks(arguments: Namespace) -> list[Check]:
    """Return the checks, longest first."""
    directory = arguments.out / "jobs"
    model = directory / "model"
    items = directory / "recommend/items.parquet"
    text_rows, validation_rows = (directory / f"text/phase/{split}.parquet" for split in ("train", "val"))
    training = {"model": model, "batch_size": 8, "epochs": 2}
    text = training | {"data": text_rows, "learning_rate": 1e-3, "checkpoint_seconds": 0}
    recommend = training | {"data": directory / "recommend/phase/train.parquet", "items": items, "epochs": 1}
    update = recommend | {"data": directory / "recommend/phase", "val_epochs": 1, "criterion": "capt"}
    influence = {"target": model, "data": text_rows, "val": validation_rows}
    jobs = {
        "sweep": ("sweep", update | {"search": "{budget: [0.2, 0.4]}"}),
        "adapt": ("adapt", update),
        "less": ("score", influence | {"criterion": "less", "warm_up_settings": "{epochs: 1}"}),
        "train": ("train", text),
        **{name: ("train", recommend | {"recommender": name}) for name in ("pecrs", "reficr", "rta")},
        "preference": ("train", recommend | {"data": directory / "preference/phase/train.parquet"}),
        "full-fine-tuning": ("train", training | {"data": text_rows, "lora_rank": 0}),
        "kl": ("train", text | {"kl": 0.1}),
        **{name: ("train", text | options) for name, options in EXECUTION_VARIANTS.items()},
        "score": ("score", {"target": directory / "target", "proxy": directory / "proxy", "data": text_rows}),
        "greats": ("score", influence | {"criterion": "greats"}),
    }
    checks = []
    for name, (command, options) in jobs.items():
        output_directory = directory / "outputs" / name
        python_arguments = build_python_arguments(command, options | {"out": output_directory})
        requires = ["train"] if name in EXECUTION_VARIANTS else []
        checks.append(
            Check(
                name, python_arguments, is_ray_job=True, requires=requires, verify=partial(verify_job, output_directory)
            )
        )
    return checks


def verify_job(output_directory: Path) -> None:
    """Raise `VerificationError` unless each stage ran on the expected device, and a variant agrees with `train`."""
    results = [json.loads(path.read_text())["result"] for path in output_directory.rglob("manifest.json")]
    devices = {result["device"] for result in results if "device" in result}
    if devices != {get_device()}:
        raise VerificationError(f"expected device={get_device()!r}, but the stages ran on {sorted(devices)}")
    reference_directory = output_directory.with_name("train")
    if output_directory.name in EXECUTION_VARIANTS:
        if not (reference_directory / "training.json").exists():
            raise VerificationError("its losses are compared with those of the check `train`, which has no output")
        losses = load_losses(output_directory)
        expected = load_losses(reference_directory)
        first_epoch, last_epoch = np.split(expected, 2)
        difference = np.abs(losses - expected).max()
        decrease = first_epoch.mean() - last_epoch.mean()
        if not difference <= LOSS_TOLERANCE * decrease:
            raise VerificationError(f"losses differ by {difference:.4f} from train's, which decrease by {decrease:.4f}")


def load_losses(output_directory: Path) -> np.ndarray:
    return np.array(json.loads((output_directory / "training.json").read_text())["losses"][0])
