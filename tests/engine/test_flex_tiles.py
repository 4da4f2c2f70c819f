"""The attention kernels, compiled without a GPU, fit the shared memory of each architecture."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from capt_ray.engine.flex import select_kernel_options

TOOL = Path(__file__).parents[2] / "tools" / "compile_attention.py"
KERNELS = {"inference", "forward", "backward"}
requires_triton = pytest.mark.skipif(
    find_spec("triton") is None or torch.version.cuda is None, reason="requires Triton and a CUDA build of torch"
)


def compile_kernels(arguments, expected_status=0, command=(TOOL,)):
    """Run the tool and return the rows of its table."""
    process = subprocess.run([sys.executable, *command, *arguments.split()], capture_output=True, text=True)
    assert process.returncode == expected_status, process.stdout + process.stderr
    header, *rows = (line.split() for line in process.stdout.splitlines())
    assert rows, process.stderr
    return [
        {name: int(cell) if cell.isdigit() else cell for name, cell in zip(header, row, strict=True)} for row in rows
    ]


@pytest.mark.parametrize("head_size", [64, 128])
def test_h100_keeps_default_tiles_for_bfloat16(head_size):
    assert select_kernel_options(227 * 1024, head_size, torch.bfloat16) == {}


@requires_triton
def test_selected_tiles_fit_where_bfloat16_defaults_overflow():
    rows = compile_kernels("--architectures 86 89 90 --dtypes bfloat16 --head-sizes 128 256")
    assert len(rows) == 3 * 2 * len(KERNELS)
    assert all(0 < row["selected"] <= row["limit"] for row in rows)
    overflows = {
        (row["architecture"], row["head_size"], row["kernel"]) for row in rows if row["default"] > row["limit"]
    }
    assert overflows == {(architecture, 256, kernel) for architecture in ("sm_86", "sm_89") for kernel in KERNELS}


@requires_triton
def test_selected_tiles_fit_where_float32_defaults_overflow():
    rows = compile_kernels("--architectures 89 90 --dtypes float32 --head-sizes 160 --kernels inference")
    assert [row["selected"] <= row["limit"] < row["default"] for row in rows] == [True, True]


@requires_triton
def test_tool_fails_if_selected_tiles_overflow():
    script = (
        "import runpy; from capt_ray.engine import flex; flex.select_kernel_options = lambda *_: {};"
        f"runpy.run_path({str(TOOL)!r}, run_name='__main__')"
    )
    arguments = "--architectures 89 --dtypes bfloat16 --head-sizes 256 --kernels inference"
    (row,) = compile_kernels(arguments, expected_status=1, command=("-c", script))
    assert row["selected"] > row["limit"]


@pytest.mark.slow
@requires_triton
def test_full_compilation_reports_same_shared_memory():
    arguments = "--architectures 86 89 90 --dtypes bfloat16 --head-sizes 256 --skip-defaults"
    assert compile_kernels(f"{arguments} --assemble") == compile_kernels(arguments)


@pytest.mark.slow
@requires_triton
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90])
def test_selected_tiles_fit_for_all_head_sizes(architecture, dtype):
    arguments = f"--architectures {architecture} --dtypes {dtype} --skip-defaults"
    if (architecture, dtype) == (75, "bfloat16"):
        pytest.skip("sm_75 has no bfloat16 instructions")
    if (architecture, dtype) == (75, "float32"):
        arguments += " --head-sizes 16 64 96 128"  # Above 128, even the smallest backward tiles exceed 64 KiB.
    assert all(0 < row["selected"] <= row["limit"] for row in compile_kernels(arguments))
