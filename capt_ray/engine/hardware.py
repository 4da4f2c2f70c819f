"""Resolves the `auto` hardware options on the current node, and configures the process that runs a model."""

import ctypes
import platform
from dataclasses import dataclass

import numpy as np
import torch

from capt_ray.config.options import EngineOptions, InferenceOptions
from capt_ray.errors import InputError

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3
MAX_PINNED_BYTES = 2**24


@dataclass(frozen=True)
class Hardware:
    devices: tuple[torch.device, ...]
    dtype: torch.dtype
    attention: str
    pack_tokens: int

    @property
    def device(self) -> torch.device:
        """The device that holds a model's inputs and outputs."""
        return self.devices[0]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def autocast(self) -> torch.autocast:
        """Return an autocast context, for float32 weights on a base model in `dtype` outside DeepSpeed."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)


def detect_hardware(options: EngineOptions, gpu_count: int | None = None) -> Hardware:
    """Resolve the `auto` values of `options`. `gpu_count` is the scheduler's allocation, or None without one."""
    if gpu_count is None:
        gpu_count = int(options.device == "cuda" or (options.device == "auto" and torch.cuda.is_available()))
    if gpu_count and not torch.cuda.is_available():
        raise InputError(f"a GPU was requested, but torch {torch.__version__} detects none; set device='cpu'")
    if gpu_count:
        first_index = torch.cuda.current_device()
        devices = tuple(torch.device("cuda", first_index + offset) for offset in range(gpu_count))
    else:
        devices = (torch.device("cpu"),)
    dtype = options.dtype
    if dtype == "auto":
        # float16 is never the default: models that were trained in bfloat16 overflow it.
        dtype = "bfloat16" if has_bfloat16(devices[0]) else "float32"
    attention = options.attention
    if attention == "auto":
        attention = "flex" if gpu_count else "blocks"
    # With smaller packs a GPU idles while it waits for the host. Training stores activations, so its packs are smaller.
    default_pack_tokens = 2048
    if gpu_count:
        default_pack_tokens = 16_384 if isinstance(options, InferenceOptions) else 8192
    return Hardware(devices, getattr(torch, dtype), attention, options.pack_tokens or default_pack_tokens)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy `array` to `device` asynchronously. A copy from unpinned memory blocks until all queued GPU work ends."""
    tensor = torch.tensor(array)
    if device.type == "cuda" and array.nbytes < MAX_PINNED_BYTES:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def configure_process(thread_count: int) -> None:
    """Set torch's thread count and tune the allocator, for a process that only runs models."""
    torch.set_num_threads(thread_count)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc returns freed activations to the OS, so every layer incurs their page faults again.
        for option, size in ((M_TRIM_THRESHOLD, 2**28), (M_TOP_PAD, 2**26), (M_MMAP_THRESHOLD, 2**25)):
            ctypes.CDLL(None).mallopt(option, size)
