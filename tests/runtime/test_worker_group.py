"""One Ray Train worker group serves a whole job."""

from dataclasses import replace

import numpy as np
import pytest
import ray
import torch
from safetensors.torch import load_file

import capt_ray
from capt_ray.config.options import InferenceOptions, MemoryOptions, TrainingOptions
from capt_ray.data.rows import open_rows
from capt_ray.runtime.compatibility import create_trainer
from capt_ray.runtime.local_executor import LocalExecutor
from capt_ray.runtime.ray_executor import open_executor, use_executor
from capt_ray.stages.inputs import open_input_catalogue
from capt_ray.stages.job import Job
from capt_ray.stages.memory import MemoryUpdate
from capt_ray.stages.train import TrainingSpec, train_model
from capt_ray.storage.location import Location
from capt_ray.training.segments import TrainingSegment
from tests import faults, tiny

pytestmark = pytest.mark.usefixtures("cluster")


def list_actor_classes():
    return [actor["ActorClassName"] for actor in ray._private.state.actors().values()]


def count_model_processes():
    return sum(name == "RayTrainWorker" or "ModelActor" in name for name in list_actor_classes())


def assert_resources_released():
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}


@pytest.mark.parametrize("zero_stage", [tiny.slow_param(2), 3])
def test_two_ranks_train_score_and_train_again_with_the_results_of_one_process(llama, tmp_path, zero_stage):
    tiny.write_phase(tmp_path / "data")
    options = {"model": llama, "data": tmp_path / "data", "items": tiny.make_items(), "criterion": "capt"}
    options |= {"dtype": "float32", "optimizer": "sgd", "learning_rate": 0.01, "batch_size": 8, "block_rows": 8}
    with use_executor(LocalExecutor()):
        expected = capt_ray.adapt(**options, out=tmp_path / "local", zero_stage=0)
    process_count = count_model_processes()
    result = capt_ray.adapt(**options, out=tmp_path / "group", workers=2, zero_stage=zero_stage)
    assert count_model_processes() == process_count + 2
    assert_resources_released()
    assert not list((tmp_path / "group").rglob(".capt-ray-partial"))

    for name in ("proxy/adapter_model", "adapted/adapter_model", "adapted/items"):
        tensors, expected_tensors = (load_file(tmp_path / run / f"{name}.safetensors") for run in ("group", "local"))
        torch.testing.assert_close(tensors, expected_tensors, rtol=1e-3, atol=1e-4)
    assert result["metrics"]["test"]["adapted"] == pytest.approx(expected["metrics"]["test"]["adapted"], rel=1e-3)

    capt_ray.adapt(**options, out=tmp_path / "group", workers=2, zero_stage=zero_stage)
    assert count_model_processes() == process_count + 2, "a fully cached job starts no worker"


def test_the_group_scores_blocks_from_ray_data_and_reports_a_readout_error(llama, other_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.runtime.datasets.CHUNK_ROW_COUNT", 64)
    monkeypatch.setattr("capt_ray.runtime.ray_executor.MAX_DRIVER_TOKENIZED_ROWS", 64)
    monkeypatch.setattr("capt_ray.runtime.ray_executor.run_actor_pool", None)
    rows = faults.make_distinct_rows(200)
    with open_executor(TrainingOptions(), Location.from_path(tmp_path)):
        capt_ray.score(llama, other_llama, rows, tmp_path / "scores", block_rows=16, dtype="float32")
        monkeypatch.setattr("capt_ray.stages.score.read_losses", lambda *_: 1 / 0)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            capt_ray.score(llama, other_llama, rows[:40], tmp_path / "failed", block_rows=4)
    assert_resources_released()
    scores = faults.read_scores(tmp_path / "scores")
    assert scores["id"] == rows["id"]
    np.testing.assert_allclose(scores["loss_proxy"], tiny.compute_losses_in_process(other_llama, rows), rtol=1e-4)


@pytest.mark.slow
def test_two_ranks_evaluate_and_save_under_zero_3_with_no_persistent_parameters(llama, tmp_path, monkeypatch):
    """DeepSpeed keeps small parameters unsharded, so this makes it treat a tiny model like a large one."""

    def create_patched_trainer(train_function, **trainer_options):
        def train_with_patched_config():
            from capt_ray.training import deepspeed_engine

            build_config = deepspeed_engine._build_config
            zero_config = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
            deepspeed_engine._build_config = lambda *arguments: (
                build_config(*arguments) | {"zero_optimization": zero_config}
            )
            train_function()

        return create_trainer(train_with_patched_config, **trainer_options)

    monkeypatch.setattr("capt_ray.runtime.worker_group.create_trainer", create_patched_trainer)
    rows, holdout = tiny.make_recommendation_rows(24), tiny.make_recommendation_rows(9, seed=1)
    options = TrainingOptions(workers=2, zero_stage=3, batch_size=4, dtype="float32", checkpoint_seconds=0)
    step_metrics = []
    directory = Location.from_path(tmp_path)
    with open_executor(options, directory) as executor:
        catalogue = open_input_catalogue(tiny.make_items())
        job = Job(executor=executor, output_directory=directory, reuse=True, catalogue=catalogue, history=None)
        segments = [TrainingSegment("data", open_rows(rows, "data"), options.epochs)]
        label_counts = np.tile(np.arange(20.0), (2, 1))
        spec = TrainingSpec(
            segments=segments,
            options=options,
            label_counts=label_counts,
            holdout=open_rows(holdout, "holdout"),
            monitors_holdout=True,
        )
        model = train_model(job, "model", llama, spec, lambda metrics: step_metrics.append(metrics) or True)
        # The memory's weights are fitted on sharded weights too, with the same result as on one worker.
        memory_spec = replace(
            spec,
            label_counts=None,
            memory=MemoryUpdate([segments[0].rows], MemoryOptions(), InferenceOptions(dtype="float32"), True),
        )
        train_model(job, "sharded", llama, memory_spec)
    train_model(
        replace(job, executor=LocalExecutor()),
        "unsharded",
        llama,
        replace(memory_spec, options=options.model_copy(update={"zero_stage": 0})),
    )
    expected_weights = job.results["unsharded"]["memory"]["weights"]
    assert job.results["sharded"]["memory"]["weights"] == pytest.approx(expected_weights, abs=0.01)
    evaluations = [(metrics["step"], metrics["percentages"]) for metrics in step_metrics if "holdout" in metrics]
    assert evaluations == [(3, [25]), (6, [50]), (9, [75])]
    expected_loss = tiny.compute_losses_in_process(model, holdout).mean()
    assert job.results["model"]["check"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
