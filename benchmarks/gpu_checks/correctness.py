"""Group `tests`: the GPU code matches reference results. Each check is a pytest process."""

import os
from argparse import Namespace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.gpu_checks.runner import Check, VerificationError
from benchmarks.gpu_checks.shapes import get_device
from capt_ray.engine.architectures import SEGMENT_MODELS, TREE_MODELS

GPU_TESTS = "tests/engine/test_gpu.py"


def get_concurrency() -> int:
    return max(2, len(os.sched_getaffinity(0)) * 3 // 4)


def prepare_inputs(arguments: Namespace, checks: list[Check]) -> None:
    """Do nothing: each test writes its inputs itself."""


def list_checks(arguments: Namespace) -> list[Check]:
    """Return the checks, longest first."""
    device = get_device()
    compiled_test = (
        "tests/engine/test_inference.py::test_compiled_layers_agree_and_are_not_compiled_again_for_each_pack"
    )
    tests = {
        "quantized-selection": ["tests/extras/test_quantize.py::test_quantization_preserves_the_selection"],
        "compiled-layers": [f"{compiled_test}[flex-{device}]"],
        "recommenders": [f"{GPU_TESTS}::test_recommenders_agree_with_the_cpu"],
        "pack-splitting": [f"{GPU_TESTS}::test_a_pack_that_does_not_fit_is_split"],
        "checkpoints": ["tests/training/test_checkpoints.py"],
        "dynamic-shapes": [f"{GPU_TESTS}::test_packs_of_any_size_share_a_few_kernels"],
    }
    for case in ("bfloat16-8", "bfloat16-256", "float32-96", "float32-256"):
        tests[f"tiles-{case}"] = [f"{GPU_TESTS}::test_attention_with_small_shared_memory[{case}]"]
    for architecture in (*TREE_MODELS, *SEGMENT_MODELS):
        tests[f"packed-{architecture}"] = [f"{GPU_TESTS}::test_packed_equals_padded[{architecture}]"]
    if torch.cuda.device_count() > 1:
        tests["two-gpus"] = [f"{GPU_TESTS}::test_layers_on_two_gpus"]

    checks = []
    for name, node_ids in tests.items():
        report_path = arguments.out / "tests" / f"{name}.xml"
        options = ["-q", "-rP", "--show-capture=stdout", "-p", "no:cacheprovider", f"--junit-xml={report_path}"]
        options.append(f"--basetemp={report_path.with_suffix('')}")
        checks.append(
            Check(name, ["-m", "pytest", *options, *node_ids], verify=partial(verify_nothing_skipped, report_path))
        )
    return checks


def verify_nothing_skipped(report_path: Path) -> None:
    """Raise `VerificationError` if a test was skipped, since pytest exits with 0 even if it skips every test."""
    if (skipped := ElementTree.parse(report_path).find(".//skipped")) is not None:
        raise VerificationError(f"a test was skipped: {skipped.get('message')}")
