"""Checkpoints of unsharded tensors by name, from which any number of workers can resume at any ZeRO stage.

DeepSpeed's checkpoints are one shard per worker on a shared disk, and load only into the same number of workers.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor, nn

from capt_ray.storage.location import Location
from capt_ray.training.deepspeed_engine import (
    ADAM_MOMENTS,
    gather_optimizer_state,
    gather_parameter,
    link_optimizer_state,
    set_optimizer_state,
    set_step_count,
)

STATE_FILE = "state.json"
# Weights are restored before DeepSpeed wraps the model, and moments after. Separate files let each be read once.
WEIGHTS_PREFIX, OPTIMIZER_PREFIX = "weights-", "optimizer-"
# Bounds the host memory that saving needs, whatever the model's size.
MAX_FILE_BYTES = 2**29


def find_latest_checkpoint(directory: Location) -> Location | None:
    """A checkpoint is complete once it has `STATE_FILE`, which is written last and atomically."""
    checkpoints = (directory / name for name in reversed(directory.list_entries()))
    return next((checkpoint for checkpoint in checkpoints if (checkpoint / STATE_FILE).is_file()), None)


def count_checkpointed_steps(directory: Location) -> int:
    return len(read_training_state(find_latest_checkpoint(directory))["losses"])


def read_training_state(checkpoint: Location | None) -> dict[str, Any]:
    """Return the loss of each step so far, and their total duration in seconds."""
    return (checkpoint / STATE_FILE).read_json() if checkpoint else {"losses": [], "seconds": 0.0}


def save_checkpoint(engine: Any, state: dict[str, Any], directory: Location) -> None:
    """Every rank must call this."""
    checkpoint = directory / f"step-{len(state['losses']):010}"
    for prefix, gather in ((WEIGHTS_PREFIX, _gather_weights), (OPTIMIZER_PREFIX, _gather_moments)):
        for index, tensors in enumerate(_split_into_files(gather(engine))):
            if dist.get_rank() == 0:
                with (checkpoint / f"{prefix}{index:05}.safetensors").create() as file:
                    file.write(save(tensors))
    if dist.get_rank() == 0:
        (checkpoint / STATE_FILE).write_json_atomically(state)
        for older_name in set(directory.list_entries()) - {checkpoint.name}:
            (directory / older_name).delete()


def _gather_weights(engine: Any) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            yield f"value/{name}", gather_parameter(parameter)


def _gather_moments(engine: Any) -> Iterator[tuple[str, Tensor]]:
    link_optimizer_state(engine)
    for name, parameter in engine.module.named_parameters():
        for kind in ADAM_MOMENTS:
            if parameter.requires_grad and (moment := gather_optimizer_state(engine, parameter, kind)) is not None:
                yield f"{kind}/{name}", moment


def _split_into_files(named_tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield CPU copies of `named_tensors` in groups of about `MAX_FILE_BYTES`."""
    tensors: dict[str, Tensor] = {}
    byte_count = 0
    for key, tensor in named_tensors:
        tensors[key] = tensor.to("cpu", copy=True).contiguous()
        byte_count += tensor.nbytes
        if byte_count >= MAX_FILE_BYTES:
            yield tensors
            tensors, byte_count = {}, 0
    if tensors:
        yield tensors


@torch.no_grad()
def restore_weights(model: nn.Module, checkpoint: Location) -> None:
    """Call this before DeepSpeed wraps `model`."""
    for _, name, tensor in read_checkpoint_tensors(checkpoint, WEIGHTS_PREFIX):
        model.get_parameter(name).copy_(tensor)


@torch.no_grad()
def restore_optimizer(engine: Any, checkpoint: Location) -> None:
    """The optimizer must have taken a step, since only that allocates its state."""
    link_optimizer_state(engine)
    for kind, name, tensor in read_checkpoint_tensors(checkpoint, OPTIMIZER_PREFIX):
        set_optimizer_state(engine, engine.module.get_parameter(name), kind, tensor)
    set_step_count(engine, len(read_training_state(checkpoint)["losses"]))


def read_checkpoint_tensors(checkpoint: Location, prefix: str = "") -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor with its kind (`value` or one of `ADAM_MOMENTS`) and its parameter's name.

    Only files whose names start with `prefix` are read.
    """
    for file in checkpoint.list_files():
        if file.endswith(".safetensors") and file.startswith(prefix):
            for key, tensor in load((checkpoint / file).read_bytes()).items():
                kind, _, name = key.partition("/")
                yield kind, name, tensor
