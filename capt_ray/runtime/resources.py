"""Allocates the cluster's CPUs and GPUs to training workers, inference actors and concurrent trials."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import ray
import torch

from capt_ray.config.commands import StudyConfig, SweepConfig
from capt_ray.config.options import EngineOptions, InferenceOptions, TrainingOptions
from capt_ray.engine.architectures import estimate_layer_parameter_count
from capt_ray.engine.hardware import detect_hardware
from capt_ray.engine.optimization import validate_torchao_installed
from capt_ray.engine.weights import count_parameters
from capt_ray.errors import InputError
from capt_ray.runtime.executor import WorkerAllocation
from capt_ray.runtime.nodes import get_live_nodes, wait_for_resources
from capt_ray.tasks.base import Task

CORES_PER_ACTOR = 4
# Rows times parameters above which starting more actors is amortized: about a minute of work on two cores.
LONG_JOB_THRESHOLD = 4e11
# The fraction of a GPU's memory for weights. Activations need the rest.
WEIGHT_MEMORY_FRACTION = 0.8
# Models with fewer parameters fit on any GPU, so its memory need not be queried.
SMALL_MODEL_PARAMETER_COUNT = 10**9
# Ray's smallest useful reservation. It never keeps a one-CPU task from being scheduled.
MIN_RESERVED_CPUS = 0.01

_jobs_with_gpus: set[tuple[str, str]] = set()


class TrialResources(NamedTuple):
    concurrency: int
    max_worker_count: int
    """The workers of each trial, unless option `workers` is set."""
    device: str


class GpuProperties(NamedTuple):
    memory_bytes: int
    dtype: torch.dtype


def query_gpu_properties(options: EngineOptions) -> GpuProperties:
    """Return the properties of the calling process's GPU."""
    hardware = detect_hardware(options, 1)
    return GpuProperties(torch.cuda.get_device_properties(hardware.device).total_memory, hardware.dtype)


def allocate_workers(options: TrainingOptions, trial_resources: TrialResources | None = None) -> WorkerAllocation:
    concurrency, max_worker_count, device = trial_resources or TrialResources(1, options.batch_size, options.device)
    options = options.model_copy(update={"device": device})
    _wait_for_capacity(options, options.workers or 1)
    max_worker_count = min(max_worker_count, options.batch_size)
    one_group = _allocate(options, "workers", options.workers, max_worker_count, cores_per_worker=math.inf)
    all_groups = _allocate(options, "workers", None, one_group.worker_count * concurrency, cores_per_worker=1)
    allocation = replace(all_groups, worker_count=one_group.worker_count)
    if allocation.reserved_cpus and ray.cluster_resources()["CPU"] <= 2:
        # A group holds its CPUs while it is idle, so two jobs that reserved one each could never read a row.
        return replace(allocation, reserved_cpus=MIN_RESERVED_CPUS)
    return allocation


def allocate_actors(
    options: InferenceOptions, task: Task, row_count: int, get_gpu_properties: Callable[[], GpuProperties]
) -> WorkerAllocation:
    if options.quantize != "none":
        validate_torchao_installed()
    _wait_for_capacity(options, 1, options.gpus_per_actor or 1)
    if options.quantize == "fp8" and not _has_gpus(options):
        raise InputError("quantize='fp8' requires a GPU; use int8 on CPUs")
    gpus_per_actor = options.gpus_per_actor or _count_gpus_per_actor(task, options, get_gpu_properties)
    _wait_for_capacity(options, options.actors or 1, gpus_per_actor)
    block_count = math.ceil(row_count / options.block_rows)
    cores_per_actor = _count_cores_per_actor(task, row_count)
    return _allocate(options, "actors", options.actors, block_count, cores_per_actor, gpus_per_actor)


def allocate_trials(config: SweepConfig | StudyConfig, trial_count: int) -> TrialResources:
    """Return resources such that all concurrent trials fit in the cluster together."""
    workers_per_trial = config.workers or 1
    requested_count = config.concurrency and config.concurrency * workers_per_trial
    _wait_for_capacity(config, requested_count or workers_per_trial)
    allocate_workers(config)  # validates option `workers`
    total = _allocate(config, "concurrency", requested_count, 2**31, CORES_PER_ACTOR)
    concurrency = min(trial_count, config.concurrency or max(1, total.worker_count // workers_per_trial))
    # One GPU per trial has the highest throughput, so a trial gets several only if they would otherwise be idle.
    return TrialResources(concurrency, total.worker_count // concurrency, total.device)


def fits_in_cluster(allocation: WorkerAllocation) -> bool:
    """Return whether the live nodes can hold `allocation`, with one CPU left for reading rows."""
    nodes = [node["Resources"] for node in get_live_nodes().values()]
    if allocation.gpus_per_worker:
        capacity = sum(node.get("GPU", 0) // allocation.gpus_per_worker for node in nodes)
        if capacity < allocation.worker_count:
            return False
    return sum(node.get("CPU", 0) for node in nodes) >= allocation.worker_count * allocation.reserved_cpus + 1


def is_long_job(task: Task, row_count: int) -> bool:
    return row_count * _count_layer_parameters(task) > LONG_JOB_THRESHOLD


def _count_layer_parameters(task: Task) -> int:
    return sum(estimate_layer_parameter_count(base.config) for base in task.base_models)


def _count_cores_per_actor(task: Task, row_count: int) -> int:
    """On a small cluster, Ray's overhead on one core stalls all threads of an actor, so long jobs use one each."""
    is_small_cluster = ray.cluster_resources().get("CPU", 0) <= CORES_PER_ACTOR
    is_small_model = _count_layer_parameters(task) < SMALL_MODEL_PARAMETER_COUNT / CORES_PER_ACTOR
    return 1 if is_small_cluster and is_small_model and is_long_job(task, row_count) else CORES_PER_ACTOR


def _count_gpus_per_actor(
    task: Task, options: InferenceOptions, get_gpu_properties: Callable[[], GpuProperties]
) -> int:
    if not _has_gpus(options):
        return 1
    # An upper bound: two sets of full weights may have layers in common.
    total_parameter_count = sum(map(count_parameters, task.base_models))
    if total_parameter_count < SMALL_MODEL_PARAMETER_COUNT:
        return 1
    memory_bytes, dtype = get_gpu_properties()
    required_count = math.ceil(total_parameter_count * dtype.itemsize / (WEIGHT_MEMORY_FRACTION * memory_bytes))
    return min(required_count, max(int(node["Resources"].get("GPU", 0)) for node in get_live_nodes().values()))


def _wait_for_capacity(options: EngineOptions, worker_count: int, gpus_per_worker: int = 1) -> None:
    if _should_use_gpus(options):
        wait_for_resources("GPU", gpus_per_worker, worker_count, options.wait)
    else:
        wait_for_resources("CPU", 1, worker_count, options.wait)


def _should_use_gpus(options: EngineOptions) -> bool:
    """With `device='auto'`, a job that has seen a GPU does not move to CPUs when the last GPU is preempted."""
    context = ray.get_runtime_context()
    job_key = context.get_node_id(), context.get_job_id()
    if ray.cluster_resources().get("GPU"):
        _jobs_with_gpus.add(job_key)
    return options.device == "cuda" or (options.device == "auto" and job_key in _jobs_with_gpus)


def _has_gpus(options: EngineOptions) -> bool:
    return _should_use_gpus(options) and bool(ray.cluster_resources().get("GPU"))


def _allocate(
    options: EngineOptions,
    option_name: str,
    requested_count: int | None,
    max_default_count: int,
    cores_per_worker: float,
    gpus_per_worker: int = 1,
) -> WorkerAllocation:
    """Allocate `requested_count` workers, or by default as many as the cluster holds, up to `max_default_count`."""
    nodes = [node["Resources"] for node in get_live_nodes().values()]
    core_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    gpu_counts = [int(node.get("GPU", 0)) for node in nodes]
    cluster_size = f"the cluster has {sum(core_counts)} CPUs and {sum(gpu_counts)} GPUs"
    uses_gpus = _has_gpus(options)
    if _should_use_gpus(options) and not uses_gpus:
        raise InputError(
            f"device={options.device!r} requires a GPU, but {cluster_size}; if it autoscales, set option 'wait'"
        )
    if not core_counts:
        raise InputError(f"reading rows requires a CPU, but {cluster_size}; if it autoscales, set option 'wait'")
    if gpus_per_worker > (max(gpu_counts) if uses_gpus else 1):
        limit = f"no node has more than {max(gpu_counts)}" if uses_gpus else "this job has none"
        raise InputError(f"gpus_per_actor={gpus_per_worker} requires that many GPUs on one node, but {limit}")

    if uses_gpus:
        capacity = default_count = sum(count // gpus_per_worker for count in gpu_counts)
    else:
        capacity = sum(core_counts)
        default_count = max(1, int(capacity / cores_per_worker))
    if requested_count and requested_count > capacity:
        required = f"{requested_count * gpus_per_worker} GPUs" if uses_gpus else f"{requested_count} CPUs"
        raise InputError(f"{option_name}={getattr(options, option_name)} requires {required}, but {cluster_size}")
    worker_count = requested_count or min(max_default_count, default_count)
    workers_per_node = math.ceil(worker_count / len(core_counts))
    thread_count = max(1, min(core_counts) // workers_per_node)
    if uses_gpus:
        return WorkerAllocation(worker_count, gpus_per_worker, thread_count, reserved_cpus=0)
    return WorkerAllocation(worker_count, 0, thread_count, _compute_reserved_cpus(core_counts, workers_per_node))


def _compute_reserved_cpus(core_counts: list[int], workers_per_node: int) -> float:
    """Return each worker's logical CPUs, leaving one per node for Ray Data's tasks."""
    cpu_count = (min(core_counts) - 1) / workers_per_node
    # Ray accepts a fractional reservation only below 1.
    return math.floor(cpu_count) if cpu_count >= 1 else math.floor(cpu_count * 100) / 100
