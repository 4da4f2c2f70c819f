"""A workload's minimum FLOP count, the hardware's matmul throughput, and a process's peak memory."""

import re
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from transformers import AutoModel

from capt_ray.engine.architectures import get_layers, is_causal
from capt_ray.engine.hardware import Hardware
from capt_ray.engine.optimization import apply_linear
from capt_ray.engine.packing import Packing, make_batches
from capt_ray.tasks.base import Task
from capt_ray.tasks.examples import Example


def count_minimum_flops(task: Task, examples: list[Example], shared_layer_count: int) -> float:
    """Return the FLOPs that scoring `examples` with both models requires.

    Each distinct prefix passes once through each distinct layer, and the head runs only at the scored positions.
    """
    config = task.sources[0].config
    with torch.device("meta"):
        layers = get_layers(AutoModel.from_config(config))
    packing = Packing.TREE if is_causal(config) else Packing.SEGMENTS
    (pack,) = make_batches([example.tokens for example in examples], packing, pack_tokens=2**40)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attention_flops = 4 * config.num_attention_heads * head_dim * (pack.ends - pack.starts).sum()
    layer_flops = 2 * _count_matrix_parameters(layers[0]) * len(pack.tokens) + attention_flops
    if task.needs_head:
        scored_positions = [
            pack.paths[path_index][examples[row_index].scored_positions]
            for row_index, path_index in zip(pack.rows, pack.row_path_indices, strict=True)
        ]
        scored_position_count = len(np.unique(np.concatenate(scored_positions)))
        # The last layer's MLP is needed only at the scored positions too.
        skipped_mlp_flops = 2 * _count_matrix_parameters(layers[-1].mlp) * (len(pack.tokens) - scored_position_count)
        head_flops = 2 * config.hidden_size * config.vocab_size * scored_position_count - skipped_mlp_flops
    else:
        head_flops = 2 * config.hidden_size * len(task.catalogue) * len(pack.paths)
    return float((2 * len(layers) - shared_layer_count) * layer_flops + 2 * head_flops)


def _count_matrix_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.ndim == 2)


@torch.inference_mode()
def measure_matmul_throughput(hardware: Hardware) -> float:
    """Return the FLOP/s of a large square matmul: the best of several runs of torch's kernel and the engine's."""
    size = 2048 if hardware.device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=hardware.device).to(hardware.dtype)
    durations = []
    for matmul in [nn.functional.linear, apply_linear] * 5:
        start_time = time.perf_counter()
        float(matmul(matrix, matrix)[0, 0])  # reading an element synchronizes the GPU
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def read_peak_rss_bytes(pid: int | str) -> int:
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(match[1]) if match else 0  # a zombie process has no VmHWM
