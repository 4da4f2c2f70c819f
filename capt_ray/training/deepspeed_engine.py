"""Creates the DeepSpeed engine, reads and writes tensors that ZeRO shards, and explains out-of-memory errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from capt_ray.config.options import TrainingOptions
from capt_ray.errors import TrainingConfigurationError
from capt_ray.tasks.base import TaskModel

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


@contextmanager
def restore_linear_function() -> Iterator[None]:
    """ZeRO-3 replaces `torch.nn.functional.linear` for the whole process, which breaks later quantized inference."""
    original_function = nn.functional.linear
    try:
        yield
    finally:
        nn.functional.linear = original_function


def create_engine(model: TaskModel, options: TrainingOptions) -> Any:
    hardware = model.backbone.hardware
    os.environ["DS_ACCELERATOR"] = hardware.device.type  # read once, on import
    if hardware.device.type == "cuda":
        # DeepSpeed uses LOCAL_RANK as the device index. Ray Train sets it to the rank within the node, which can differ
        # from the index of the assigned GPU with 11 or more GPUs, or with two nodes on one address.
        os.environ["LOCAL_RANK"] = str(hardware.device.index)
    import deepspeed

    # Otherwise each run spends seconds probing compilers, and each new node half a minute on compiling a CPU
    # collective that only inference uses.
    deepspeed.ops.__compatible_ops__ = {}

    backbone_group: dict[str, Any] = {"params": model.backbone.parameters(), "lr": options.learning_rate}
    groups = []
    for group in (backbone_group, *model.get_head_parameter_groups(options)):
        if trainable_parameters := [parameter for parameter in group["params"] if parameter.requires_grad]:
            groups.append(group | {"params": trainable_parameters})
    if options.optimizer == "sgd":
        optimizer: torch.optim.Optimizer = torch.optim.SGD(groups)
    else:
        optimizer = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=_build_config(options, hardware.dtype_name)
    )
    return engine


def _build_config(options: TrainingOptions, dtype: str) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": options.zero_stage, "reduce_bucket_size": 2**24}
    if options.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if options.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    return {
        "zero_optimization": zero,
        # The number of micro-batches varies by step, so the training loop ends each step and scales the loss itself.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": options.max_grad_norm,
        "torch_autocast": {"enabled": dtype != "float32", "dtype": dtype, "lower_precision_safe_modules": []},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def gather_parameter(parameter: nn.Parameter) -> Tensor:
    """Return the unsharded value. Every rank must call each `gather_` function, since they are collectives."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(parameter):
        return parameter.detach().clone()


def gather_optimizer_state(engine: Any, parameter: nn.Parameter, kind: str) -> Tensor | None:
    from deepspeed.utils import safe_get_full_optimizer_state

    if not engine.zero_optimization():
        return engine.optimizer.state.get(parameter, {}).get(kind)
    if not isinstance(engine.basic_optimizer, torch.optim.AdamW):
        return None
    return safe_get_full_optimizer_state(parameter, kind)


def gather_parameters(model: TaskModel, names: set[str], should_keep: bool) -> dict[str, Tensor]:
    """Return CPU copies of the parameters in `names`. A rank without `should_keep` only takes part in the gathers."""
    values = ((parameter, gather_parameter(parameter)) for name, parameter in model.named_parameters() if name in names)
    copies = {id(parameter): value.cpu() for parameter, value in values if should_keep}
    # Tied weights have two names, and must stay one tensor to be saved as tied.
    named_parameters = model.named_parameters(remove_duplicate=False)
    return {name: copies[id(parameter)] for name, parameter in named_parameters if id(parameter) in copies}


def set_optimizer_state(engine: Any, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
    from deepspeed.utils import (
        safe_get_local_optimizer_state,
        safe_set_full_optimizer_state,
        safe_set_local_optimizer_state,
    )

    if engine.zero_optimization_stage() == 3:
        # DeepSpeed's setter for an unsharded tensor fails if the number of ranks does not divide its size.
        size, rank = safe_get_local_optimizer_state(parameter, kind).numel(), dist.get_rank()
        shard = value.flatten()[rank * size : (rank + 1) * size]
        safe_set_local_optimizer_state(parameter, nn.functional.pad(shard, (0, size - len(shard))), kind)
    elif engine.zero_optimization():
        safe_set_full_optimizer_state(parameter, value, kind)
    elif state := engine.optimizer.state.get(parameter):  # a parameter that no loss reaches has none
        state[kind].copy_(value)


def set_step_count(engine: Any, step_count: int) -> None:
    """Set the step count that Adam's bias correction uses."""
    for state in engine.basic_optimizer.state.values():
        if "step" in state:
            state["step"].fill_(step_count)


def link_optimizer_state(engine: Any) -> None:
    """Call before accessing optimizer state. ZeRO 1 and 2 link only the first group's state to its parameters."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()


type TrainingPhase = Literal["loading the model", "allocating optimizer state", "running the model"]


@contextmanager
def explain_out_of_memory(phase: TrainingPhase, options: TrainingOptions, worker_count: int) -> Iterator[None]:
    """Convert `torch.OutOfMemoryError` into a `TrainingConfigurationError` that lists remedies for `phase`."""
    try:
        yield
    except torch.OutOfMemoryError:
        remedies = "; ".join([*list_remedies(phase, options, worker_count), "use a GPU with more memory"])
        raise TrainingConfigurationError(f"training ran out of GPU memory while {phase}. Options: {remedies}") from None


def list_remedies(phase: TrainingPhase, options: TrainingOptions, worker_count: int) -> list[str]:
    """Return the option changes that lower peak memory in `phase`, omitting those already applied."""
    remedies = []
    if phase == "running the model":
        remedies.append("lower pack_tokens or max_length")
        if not options.gradient_checkpointing:
            remedies.append("set gradient_checkpointing=true")
    # Each worker loads the unsharded model first, so ZeRO and offloading cannot make it fit.
    if phase != "loading the model":
        if options.zero_stage < 3 and worker_count > 1:
            remedies.append("set zero_stage=3")
        if options.offload != "all":
            remedies.append("set offload=all with zero_stage=3")
        remedies.append("lower tuned_layers")
    if options.lora_rank == 0:
        remedies.append("set lora_rank=16, since lora_rank=0 trains all weights in float32")
    elif options.dtype == "float32":
        remedies.append("set dtype=bfloat16")
    if options.kl:
        remedies.append("set kl=0, which removes the unsharded reference model")
    return remedies
