"""A killed actor, worker or driver changes no result."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import capt_ray
from capt_ray.config.options import TrainingOptions
from capt_ray.runtime.local_executor import LocalExecutor
from capt_ray.runtime.ray_executor import open_executor, use_executor
from capt_ray.storage.location import Location
from tests import faults, tiny

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.timeout(300)]
ROWS = faults.make_distinct_rows(1000)
CHECKPOINT_PATTERN = ".capt-ray-partial/resume-*/*/state.json"


def assert_each_row_scored_once(out, models, rows=ROWS):
    scores = faults.read_scores(out)
    assert scores["id"] == rows["id"]
    for name, model in zip(("loss_target", "loss_proxy"), models, strict=True):
        np.testing.assert_allclose(scores[name], tiny.compute_losses_in_process(model, rows), rtol=1e-4)


def score_with_killed_process(llama, other_llama, tmp_path):
    log_directory, out = tmp_path / "log", tmp_path / "out"
    faults.run_scoring(log_directory, llama, other_llama, ROWS, out, fault="actor", min_row_count=800, actors=1)
    assert (log_directory / "killed").exists()
    assert faults.count_processed_rows(log_directory) <= 1100
    assert_each_row_scored_once(out, [llama, other_llama])


def test_pitfall_8_every_row_is_scored_once_if_the_only_actor_is_killed(llama, other_llama, tmp_path):
    score_with_killed_process(llama, other_llama, tmp_path)


def test_every_row_is_scored_once_if_a_worker_of_the_group_is_killed(llama, other_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.runtime.ray_executor.run_actor_pool", None)
    with open_executor(TrainingOptions(), Location.from_path(tmp_path)):
        score_with_killed_process(llama, other_llama, tmp_path)


def test_pitfall_8_the_job_fails_with_the_cause_if_the_only_actor_exits(llama, tmp_path):
    with pytest.raises(capt_ray.CaptRayError, match="exit code 0"):
        faults.run_scoring(
            tmp_path / "log", llama, llama, ROWS, tmp_path / "out", fault="exit", min_row_count=100, actors=1
        )
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".capt-ray-partial"]


def test_a_block_that_always_kills_its_actor_fails_the_job(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.runtime.actor_pool.STALL_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("capt_ray.runtime.actor_pool.MAX_ACTOR_RESTARTS", 1)
    monkeypatch.setattr("capt_ray.stages.score.read_losses", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(capt_ray.CaptRayError, match="keeps dying"):
        capt_ray.score(llama, llama, ROWS[:5], tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_block_that_always_kills_its_worker_fails_the_job(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("capt_ray.runtime.ray_executor.MAX_FAILURES", 2)
    monkeypatch.setattr("capt_ray.stages.score.read_losses", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with (
        pytest.raises(capt_ray.CaptRayError, match=r"(?s)score failed 2 times in a row.*lower pack_tokens"),
        open_executor(TrainingOptions(), Location.from_path(tmp_path)),
    ):
        capt_ray.score(llama, llama, ROWS[:5], tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_rerun_scores_only_unfinished_new_or_edited_rows_unless_a_model_changed(llama, tmp_path):
    proxy = tiny.make_model(tmp_path / "proxy", seed=1)
    data, out, log_directory = tmp_path / "data", tmp_path / "out", tmp_path / "log"
    data.mkdir()
    pq.write_table(ROWS, data / "a.parquet")
    command = [sys.executable, "-m", "tests.faults", log_directory, llama, proxy, data, out, "driver", "800", "1"]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    with pytest.raises(capt_ray.InputError, match="no file"):
        capt_ray.select(out, tmp_path / "selected")
    result = faults.run_scoring(log_directory, llama, proxy, data, out, block_rows=50)
    assert 1000 <= faults.count_processed_rows(log_directory) <= 1100
    assert result["rows_resumed"] >= 700
    assert_each_row_scored_once(out, [llama, proxy])
    assert sorted(path.name for path in out.iterdir()) == ["losses", "manifest.json", "rows"]

    # These runs test the loss cache only, so they need no new processes.
    with use_executor(LocalExecutor()):
        edited_rows = ROWS.set_column(2, "response", pa.array([" ghost" * 9, *ROWS["response"].to_pylist()[1:]]))
        added_rows = faults.make_distinct_rows(30, seed=1)
        pq.write_table(edited_rows[::-1], data / "a.parquet")
        pq.write_table(added_rows, data / "b.parquet")
        faults.run_scoring(tmp_path / "appended", llama, proxy, data, out)
        assert faults.count_processed_rows(tmp_path / "appended") == 31
        assert_each_row_scored_once(out, [llama, proxy], pa.concat_tables([edited_rows, added_rows]))

        tiny.make_model(proxy, seed=2)
        (data / "a.parquet").unlink()
        assert faults.run_scoring(tmp_path / "changed", llama, proxy, data, out)["rows_resumed"] == 0
        assert_each_row_scored_once(out, [llama, proxy], added_rows)


def train_recommender(model, out, **options):
    """The catalogue has an odd size, which two workers cannot split evenly."""
    options |= {"epochs": 8, "batch_size": 4, "dtype": "float32", "learning_rate": 1e-3, "negatives": 10}
    rows, items = tiny.make_recommendation_rows(40, max_word_count=6), tiny.make_items(21)
    return capt_ray.train(model, rows, out, items=items, checkpoint_seconds=0, max_grad_norm=0.1, **options)


def load_trained_tensors(out):
    tensors = load_file(out / "adapter_model.safetensors") | load_file(out / "items.safetensors")
    return tensors | {"losses": torch.tensor(json.loads((out / "training.json").read_text())["losses"])}


@pytest.fixture(scope="module")
def uninterrupted_tensors(cluster, llama, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    train_recommender(llama, out)
    return load_trained_tensors(out)


def get_checkpoint_step(out):
    return max((int(file.parent.name.removeprefix("step-")) for file in out.glob(CHECKPOINT_PATTERN)), default=0)


def kill_worker_after_checkpoint(out, min_step=3):
    def wait_and_kill():
        while get_checkpoint_step(out) <= min_step:
            time.sleep(0.01)
        for process in psutil.Process().children(recursive=True):
            if "RayTrainWorker" in "".join(process.as_dict(["cmdline"])["cmdline"] or []):
                process.kill()
                return

    threading.Thread(target=wait_and_kill, daemon=True).start()


def test_training_resumes_from_a_checkpoint_if_a_worker_is_killed(llama, uninterrupted_tensors, tmp_path):
    kill_worker_after_checkpoint(tmp_path)
    assert 3 < train_recommender(llama, tmp_path)["steps_resumed"] < 80
    torch.testing.assert_close(load_trained_tensors(tmp_path), uninterrupted_tensors, rtol=1e-5, atol=1e-6)
    assert not (tmp_path / ".capt-ray-partial").exists()


def test_pitfall_12_a_checkpoint_resumes_with_other_worker_counts_and_zero_stages(
    llama, uninterrupted_tensors, tmp_path, monkeypatch
):
    monkeypatch.setattr("capt_ray.runtime.ray_executor.MAX_FAILURES", 1)
    kill_worker_after_checkpoint(tmp_path)
    with pytest.raises(capt_ray.CaptRayError, match="training failed"):
        train_recommender(llama, tmp_path, workers=2, zero_stage=2)
    first_step = get_checkpoint_step(tmp_path)
    kill_worker_after_checkpoint(tmp_path, min_step=first_step)
    with pytest.raises(capt_ray.CaptRayError, match="training failed"):
        train_recommender(llama, tmp_path, workers=2, zero_stage=3)
    assert first_step < train_recommender(llama, tmp_path, workers=1, zero_stage=0)["steps_resumed"] < 80
    torch.testing.assert_close(load_trained_tensors(tmp_path), uninterrupted_tensors, rtol=1e-3, atol=1e-4)
