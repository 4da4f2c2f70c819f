"""DeepSpeed in the test process, with one rank, on a GPU if there is one."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

from capt_ray.config.options import TrainingOptions
from capt_ray.engine.weights import make_trainable
from capt_ray.storage.location import Location
from capt_ray.tasks.examples import to_arrow
from capt_ray.tasks.forward import load_model
from capt_ray.training.checkpoints import find_latest_checkpoint, restore_optimizer, restore_weights, save_checkpoint
from capt_ray.training.deepspeed_engine import create_engine, gather_parameter
from capt_ray.training.steps import accumulate_gradients
from tests import tiny

ROWS = tiny.make_text_rows(8, max_word_count=6)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    with pytest.MonkeyPatch.context() as monkeypatch:
        # LOCAL_RANK differs from the GPU's index, as it can under Ray Train.
        local_rank = "11" if tiny.DEVICE == "cuda" else "0"
        for name, value in {"LOCAL_RANK": local_rank, "DS_ACCELERATOR": tiny.DEVICE}.items():
            monkeypatch.setenv(name, value)
        # ZeRO-3 replaces this function for the whole process, and never restores it.
        monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)
        if dist.is_initialized():
            yield
            return
        # DeepSpeed caches a clone of the process group, which later modules must not use after it is destroyed.
        monkeypatch.setattr("deepspeed.utils.groups._WORLD_GROUP", None)
        backend = "nccl" if tiny.DEVICE == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


def train_steps(model_directory, zero_stage, step_count, checkpoint=None):
    """Return the engine after `step_count` steps on `ROWS`, starting from `checkpoint` if given."""
    task, hardware = tiny.create_task([model_directory], ROWS, device=tiny.DEVICE)
    torch.manual_seed(0)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    model.backbone.model = make_trainable(model.backbone.model, 2)
    if checkpoint:
        restore_weights(model, checkpoint)
    engine = create_engine(model.train(), TrainingOptions(zero_stage=zero_stage, learning_rate=0.01))
    assert engine.device.type == hardware.device.type and (engine.device.index or 0) == (hardware.device.index or 0)
    examples = pa.Table.from_struct_array(to_arrow(task.encoders[0](ROWS)))

    def run_step(learning_rate):
        engine.optimizer.param_groups[0]["lr"] = learning_rate
        accumulate_gradients(engine, examples, np.ones(len(ROWS), np.float32), None, 1, None)
        engine.step()

    if checkpoint:
        run_step(0)  # allocates the optimizer's state
        restore_optimizer(engine, checkpoint)
    for _ in range(step_count):
        run_step(0.01)
    return engine


def get_trained_weights(engine):
    return {name: gather_parameter(weight) for name, weight in engine.module.named_parameters() if weight.requires_grad}


def write_checkpoint(model_directory, zero_stage, directory):
    save_checkpoint(train_steps(model_directory, zero_stage, 2), {"losses": [0, 0]}, Location.from_path(directory))
    return find_latest_checkpoint(Location.from_path(directory))


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_resuming_reads_each_file_once_and_equals_uninterrupted_training(llama, tmp_path, monkeypatch, zero_stage):
    checkpoint, read_counts = write_checkpoint(llama, zero_stage, tmp_path), Counter()
    read_bytes = Location.read_bytes
    monkeypatch.setattr(Location, "read_bytes", lambda file: read_counts.update([file.name]) or read_bytes(file))
    resumed_weights = get_trained_weights(train_steps(llama, zero_stage, 2, checkpoint))
    assert [read_counts[file.name] for file in tmp_path.glob("*/*.safetensors")] == [1, 1]
    expected_weights = get_trained_weights(train_steps(llama, zero_stage, 4))
    torch.testing.assert_close(resumed_weights, expected_weights, rtol=1e-3, atol=1e-4)
