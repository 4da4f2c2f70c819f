"""How jobs request and release GPUs. Ray's GPUs are only counters, so the models can stay on the CPU."""

from functools import partial

import psutil
import pytest
import ray
import torch
from ray.train.torch import TorchConfig

import capt_ray
from capt_ray.config.commands import SweepConfig
from capt_ray.config.options import InferenceOptions, TrainingOptions
from capt_ray.engine.model_source import find_model
from capt_ray.engine.weights import count_parameters
from capt_ray.experiments.tuning import open_trial_executors
from capt_ray.runtime.compatibility import create_trainer, has_dashboard
from capt_ray.runtime.connection import start_local_ray
from capt_ray.runtime.ray_executor import RayExecutor
from capt_ray.runtime.resources import (
    GpuProperties,
    TrialResources,
    allocate_trials,
    allocate_workers,
    fits_in_cluster,
)
from capt_ray.storage.location import Location
from tests import tiny


@pytest.fixture(scope="module", autouse=True)
def two_gpus():
    start_local_ray(num_gpus=2, runtime_env={"worker_process_setup_hook": "tests.on_cpu.keep_models_on_the_cpu"})
    yield
    ray.shutdown()


def create_sweep_config(**options):
    return SweepConfig(model="m", data="d", out="o", search={"seed": [0]}, **options)


@pytest.mark.slow
def test_every_stage_of_adapt_uses_every_gpu(llama, tmp_path, monkeypatch):
    create_gloo_trainer = partial(create_trainer, torch_config=TorchConfig("gloo"))
    monkeypatch.setattr("capt_ray.runtime.worker_group.create_trainer", create_gloo_trainer)
    tiny.write_phase(tmp_path / "data")
    result = capt_ray.adapt(
        model=llama, data=tmp_path / "data", items=tiny.make_items(), out=tmp_path / "out", block_rows=8
    )
    for name, count_key in {
        "proxy": "workers",
        "scores": "actors",
        "adapted": "workers",
        "evaluation": "actors",
    }.items():
        assert (result["stages"][name]["device"], result["stages"][name][count_key]) == ("cuda", 2)


def test_a_local_ray_instance_has_no_dashboard_process():
    """That process would query cloud metadata servers."""
    commands = " ".join(" ".join(child.as_dict(["cmdline"])["cmdline"] or []) for child in psutil.Process().children())
    assert "gcs_server" in commands
    assert "dashboard/dashboard.py" not in commands
    assert not has_dashboard()


@pytest.mark.parametrize("training", [None, TrainingOptions(device="cpu")])
def test_a_long_job_on_a_small_cpu_cluster_gets_one_actor_per_core(llama, monkeypatch, training):
    task = tiny.create_task([llama, llama], tiny.make_text_rows(2))[0]
    core_count = int(ray.cluster_resources()["CPU"])
    monkeypatch.setattr("capt_ray.runtime.resources.CORES_PER_ACTOR", core_count)
    allocate_actors = partial(RayExecutor(training, None).allocate_actors, InferenceOptions(device="cpu"), task)
    assert [allocate_actors(row_count).worker_count for row_count in (10**5, 10**9)] == [1, core_count]


@pytest.mark.parametrize(
    ("options", "uses_group"),
    [({}, True), ({"actors": 2}, True), ({"actors": 1}, False), ({"gpus_per_actor": 2}, False)],
    ids=str,
)
def test_inference_uses_the_worker_group_unless_it_needs_other_resources(llama, options, uses_group):
    task = tiny.create_task([llama, llama], tiny.make_text_rows(2))[0]
    allocation = RayExecutor(TrainingOptions(), None).allocate_actors(InferenceOptions(**options), task, 100)
    assert (allocation == allocate_workers(TrainingOptions())) == uses_group


def test_an_actor_gets_as_many_gpus_as_its_models_need(llama, other_llama, tmp_path, monkeypatch):
    rows = tiny.make_text_rows(20)
    model_bytes = 2 * count_parameters(find_model(llama))
    monkeypatch.setattr("capt_ray.runtime.resources.SMALL_MODEL_PARAMETER_COUNT", 0)
    monkeypatch.setattr(RayExecutor, "_get_gpu_properties", lambda *_: GpuProperties(1.5 * model_bytes, torch.bfloat16))
    task = tiny.create_task([llama, llama], rows)[0]
    assert RayExecutor(None, None).allocate_actors(InferenceOptions(block_rows=5), task, len(rows)).worker_count == 2
    result = capt_ray.score(llama, other_llama, rows, tmp_path / "out", block_rows=5)
    assert (result["actors"], result["gpus_per_actor"]) == (1, 2)
    with pytest.raises(capt_ray.InputError, match="actors=2 requires 4 GPUs"):
        capt_ray.score(llama, other_llama, rows, tmp_path / "out", actors=2)
    with pytest.raises(capt_ray.InputError, match=r"gpus_per_actor=4 requires.*no node has more than 2"):
        capt_ray.score(llama, other_llama, rows, tmp_path / "out", gpus_per_actor=4)


@pytest.mark.parametrize(
    ("trial_count", "options", "expected"),
    [(12, {}, (2, 1)), (1, {}, (1, 2)), (12, {"workers": 2}, (1, 2)), (12, {"concurrency": 1}, (1, 1))],
    ids=str,
)
def test_each_trial_gets_one_gpu_unless_some_would_be_idle(trial_count, options, expected, tmp_path):
    config = create_sweep_config(**options)
    resources = allocate_trials(config, trial_count)
    directory = Location.from_path(tmp_path)
    with open_trial_executors(RayExecutor(config, directory), config, resources, directory) as executors:
        assert (len(executors), executors[0].allocate_workers(config).worker_count) == expected


def test_trials_shrink_with_the_cluster_unless_concurrency_is_explicit():
    assert allocate_workers(TrainingOptions(), TrialResources(1, 8, "cuda")).worker_count == 2
    with pytest.raises(capt_ray.InputError, match="concurrency=3 requires"):
        allocate_trials(create_sweep_config(concurrency=3), 12)


def test_a_job_that_loses_its_gpus_waits_for_others_and_does_not_move_to_cpus(monkeypatch):
    allocation = allocate_workers(TrainingOptions())
    assert fits_in_cluster(allocation)
    nodes = [node | {"Resources": {"CPU": 2}} for node in ray.nodes()]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 2})
    assert not fits_in_cluster(allocation)
    earlier_group_ids = set(ray.util.placement_group_table())
    with pytest.raises(capt_ray.InputError, match="requires a GPU"):
        allocate_workers(TrainingOptions(wait=1))
    (group,) = (
        group for group_id, group in ray.util.placement_group_table().items() if group_id not in earlier_group_ids
    )
    assert (group["bundles"], group["state"]) == ({0: {"GPU": 1}}, "REMOVED")
