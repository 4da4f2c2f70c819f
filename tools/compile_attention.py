"""Compile the engine's attention kernels for several GPU architectures, without a GPU, and check their shared memory.

Traces the `flex_attention` call of `capt_ray.engine.flex` on meta tensors, lets Inductor generate the Triton source
for a substituted CUDA device, and compiles that source with Triton. Prints bytes of shared memory per block with
torch's default tiles and with those of `select_kernel_options`. Exits with status 1 if the latter exceed a limit.

Relies on private interfaces of the torch and Triton versions in constraints.txt.
"""

import argparse
import itertools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
from torch._inductor import config as inductor_config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.compile_fx import compile_fx, record_original_output_strides
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.utils import Placeholder
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.nn.attention.flex_attention import flex_attention
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend

from capt_ray.engine import flex
from capt_ray.engine.flex import select_kernel_options
from capt_ray.engine.packing import make_single_pack

# `shared_memory_per_block_optin` by compute capability, from the CUDA C++ Programming Guide.
SHARED_MEMORY_LIMITS = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}
DTYPES = ["bfloat16", "float16", "float32"]
HEAD_SIZES = [16, 32, 48, 64, 80, 96, 128, 160, 192, 256]
# "forward" and "backward" are the kernels for training, with static shapes. "inference" has dynamic shapes.
KERNELS = ["inference", "forward", "backward"]
QUERY_HEAD_COUNT = 8
KEY_HEAD_COUNT = 2
TOKEN_COUNT = 300
CUDA_DEVICE = torch.device("cuda", 0)


@dataclass(frozen=True)
class Case:
    architecture: int
    dtype: torch.dtype
    head_size: int
    window: int | None
    softcap: float | None


class TracingComplete(BaseException):
    """Stops `torch.compile` before it runs a graph. Dynamo would wrap a subclass of `Exception`."""


@contextmanager
def replace_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Temporarily set the attribute `name`, which the module or class `owner` must define, to `value`."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def stub_function(dotted_name: str, return_value: Any) -> AbstractContextManager[None]:
    """Return a context in which the function `dotted_name` ignores its arguments and returns `return_value`."""
    owner_name, _, name = dotted_name.rpartition(".")
    return replace_attribute(pkgutil.resolve_name(owner_name), name, lambda *_, **__: return_value)


@contextmanager
def substitute_device(architecture: int) -> Iterator[None]:
    """Make Inductor generate code for a CUDA device with the compute capability `architecture`."""
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        name=f"sm_{architecture}",
        major=major,
        minor=minor,
        shared_memory_per_block_optin=SHARED_MEMORY_LIMITS[architecture],
        # The attention kernels do not depend on the remaining values.
        multi_processor_count=80,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=1536,
        total_memory=2**34,
        warp_size=32,
    )
    inductor_properties = DeviceProperties("cuda", 0, 80, architecture, major, 65536, 1536, 1024, 32)
    return_values = {
        "torch.cuda._lazy_init": None,
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_capability": (major, minor),
        "torch.cuda.get_device_properties": properties,
        "torch._inductor.runtime.hints.DeviceProperties.create": inductor_properties,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": properties.name,
    }
    with ExitStack() as stack:
        for target, value in return_values.items():
            stack.enter_context(stub_function(target, value))
        yield


def generate_kernel_source(graph_module: GraphModule, architecture: int, is_backward: bool) -> str:
    """Lower a graph that was traced on meta tensors for CUDA, and return the source of its attention kernel."""
    fake_mode = V.fake_mode
    kernel_sources = []

    def record_kernel(_: TritonScheduling, source: str, *__: Any, **___: Any) -> str:
        kernel_sources.append(source)
        return "kernel"

    def move_to_cuda(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            with fake_mode:
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=CUDA_DEVICE)
        return CUDA_DEVICE if isinstance(value, torch.device) else value

    with substitute_device(architecture), torch.no_grad():
        for module in graph_module.modules():
            for node in module.graph.nodes:
                node.kwargs = {name: move_to_cuda(value) for name, value in node.kwargs.items()}
                if "val" in node.meta:
                    node.meta["val"] = torch.utils._pytree.tree_map(move_to_cuda, node.meta["val"])
        inputs = [node.meta["val"] for node in graph_module.graph.find_nodes(op="placeholder")]
        record_original_output_strides(graph_module)
        graph = GraphLowering(graph_module, inputs, shape_env=fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(graph), V.set_debug_handler(DebugContext()):
            graph.run(*inputs)
            with replace_attribute(TritonScheduling, "define_kernel", record_kernel):
                graph.codegen()
    (source,) = (source for source in kernel_sources if "heuristics.template(" in source)
    return source.replace(str(Placeholder.KERNEL_NAME), "kernel").replace(str(Placeholder.DESCRIPTIVE_NAME), "kernel")


def trace_attention(case: Case, kernel_options: dict[str, int], training: bool) -> list[str]:
    """Return the Triton source of the forward kernel and, if `training`, that of the backward kernel."""
    sources = []

    def lower_graph(graph_module: GraphModule, _: Any, is_backward: bool = False, **__: Any) -> Callable[..., Any]:
        sources.append(generate_kernel_source(graph_module, case.architecture, is_backward))
        if is_backward or not training:
            raise TracingComplete
        return torch._functorch.aot_autograd.make_boxed_func(graph_module)

    length = flex.get_static_length(TOKEN_COUNT) if training else TOKEN_COUNT
    pack = make_single_pack([np.arange(TOKEN_COUNT, dtype=np.int32)], causal=True)
    mask = flex.build_block_mask(pack, case.window, torch.device("meta"), length)
    query, key, value = (
        torch.empty(1, length, head_count, case.head_size, dtype=case.dtype, device="meta")
        .transpose(1, 2)
        .requires_grad_(training)
        for head_count in (QUERY_HEAD_COUNT, KEY_HEAD_COUNT, KEY_HEAD_COUNT)
    )
    torch.compiler.reset()
    attention = torch.compile(
        flex_attention, backend=lambda *graph: compile_fx(*graph, inner_compile=lower_graph), dynamic=not training
    )
    with (
        stub_function("torch.nn.attention.flex_attention._validate_device", None),
        torch._dynamo.config.patch(specialize_float=True),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
        # The joint graph passes would remove all computation on meta tensors.
        inductor_config.patch(fx_graph_cache=False, compile_threads=1, use_joint_graph_passes=False),
        torch.set_grad_enabled(training),
        suppress(TracingComplete),
    ):
        score_mod = flex._get_softcap_score_mod(case.softcap) if case.softcap else None
        attention(
            query, key, value, score_mod, mask, case.head_size**-0.5, enable_gqa=True, kernel_options=kernel_options
        )
    return sources


@cache
def measure_shared_memory(source: str, architecture: int, assemble: bool) -> int:
    """Compile Inductor's `source` and return its bytes of shared memory. With `assemble`, run LLVM and ptxas too."""
    with substitute_device(architecture):
        kernel = PyCodeCache.load(source).kernel
    (config,) = kernel.configs
    metadata = kernel._create_compile_meta(config)
    options = kernel._create_compile_options(config, metadata)
    triton_source = ASTSource(kernel.fn, metadata["signature"], metadata["constants"], metadata["configs"][0])
    target = GPUTarget("cuda", architecture, 32)
    if assemble:
        return triton.compile(triton_source, target, options).metadata.shared

    backend = make_backend(target)
    options = backend.parse_options(options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    code_generators = backend.get_codegen_implementation(options)
    module = triton_source.make_ir(target, options, code_generators, backend.get_module_map(), context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, architecture), {}, options, architecture)
    # The passes of `backend.make_llir` up to the allocation of shared memory.
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager, False)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    ptx_version = get_ptx_version_from_options(options, architecture)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, architecture, ptx_version)
    manager.run(module, "allocate_shared_memory")
    return module.get_int_attr("ttg.shared")


def measure_kernels(case: Case, kernel_options: dict[str, int], kernels: list[str], assemble: bool) -> dict[str, int]:
    """Return the bytes of shared memory of each of `kernels`."""
    sources = {}
    if "inference" in kernels:
        (sources["inference"],) = trace_attention(case, kernel_options, training=False)
    if "forward" in kernels or "backward" in kernels:
        sources["forward"], sources["backward"] = trace_attention(case, kernel_options, training=True)
    return {kernel: measure_shared_memory(sources[kernel], case.architecture, assemble) for kernel in kernels}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architectures", nargs="+", type=int, choices=SHARED_MEMORY_LIMITS, default=[80, 86, 89, 90])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--head-sizes", nargs="+", type=int, default=HEAD_SIZES)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--window", type=int, default=200, help="sliding window in tokens, or 0 for none")
    parser.add_argument("--softcap", type=float, default=50.0, help="limit of the scores, or 0 for none")
    parser.add_argument("--skip-defaults", action="store_true", help="compile only with the selected tiles")
    parser.add_argument("--assemble", action="store_true", help="also run LLVM and ptxas, which is slower")
    arguments = parser.parse_args()
    if min(arguments.head_sizes) < flex.MIN_HEAD_SIZE:
        parser.error(f"--head-sizes must be at least {flex.MIN_HEAD_SIZE}, got {min(arguments.head_sizes)}")
    return arguments


def print_row(*cells: object) -> None:
    print(*(f"{cell:>12}" for cell in cells), flush=True)


def main() -> int:
    arguments = parse_arguments()
    overflow_count = 0
    print_row("architecture", "dtype", "head_size", "kernel", "limit", "default", "selected", "overflow")
    for architecture, dtype, head_size in itertools.product(
        arguments.architectures, arguments.dtypes, arguments.head_sizes
    ):
        case = Case(architecture, getattr(torch, dtype), head_size, arguments.window or None, arguments.softcap or None)
        limit = SHARED_MEMORY_LIMITS[architecture]
        kernel_options = select_kernel_options(limit, head_size, case.dtype)
        selected = measure_kernels(case, kernel_options, arguments.kernels, arguments.assemble)
        if not kernel_options:
            default = selected
        elif arguments.skip_defaults:
            default = {}
        else:
            default = measure_kernels(case, {}, arguments.kernels, arguments.assemble)
        for kernel, selected_bytes in selected.items():
            usage = {"default": default.get(kernel, 0), "selected": selected_bytes}
            overflow = ",".join(name for name, byte_count in usage.items() if byte_count > limit) or "-"
            print_row(
                f"sm_{architecture}",
                dtype,
                head_size,
                kernel,
                limit,
                default.get(kernel, "-"),
                selected_bytes,
                overflow,
            )
            overflow_count += selected_bytes > limit
    if overflow_count:
        print(f"With the selected tiles, {overflow_count} kernels exceed the shared memory limit.", file=sys.stderr)
    return 1 if overflow_count else 0


if __name__ == "__main__":
    sys.exit(main())
