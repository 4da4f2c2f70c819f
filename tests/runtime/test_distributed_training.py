"""Training on a Ray Train worker group: several ranks, errors from a worker, and sweeps that use the group."""

import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM

import capt_ray
from capt_ray.config.options import TrainingOptions
from capt_ray.runtime.local_executor import LocalExecutor
from capt_ray.runtime.ray_executor import open_executor, use_executor
from capt_ray.storage.location import Location
from tests import tiny
from tests.stages import test_methods, test_preference
from tests.stages.test_train import (
    SGD_OPTIONS,
    assert_lower_layers_are_frozen,
    assert_mixed_precision_training,
    assert_step_equals_pytorch,
    compute_reference_losses,
    read_step_losses,
    train_recommender,
)
from tests.tiny import slow_param
from tests.training.test_memory import assert_out_of_memory_message

# Prints the mean hidden state of the adapter in argv[1], loaded with peft alone.
PEFT_SCRIPT = """
import json, sys
import torch
from peft import AutoPeftModelForCausalLM
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
assert "deepspeed" not in sys.modules and "capt_ray" not in sys.modules
print(json.dumps(model(torch.tensor([[5, 6, 7]]), output_hidden_states=True).hidden_states[-1][0].mean(0).tolist()))
"""


@pytest.fixture(scope="module", autouse=True)
def shared_worker_group(cluster, tmp_path_factory):
    """All tests use one executor, so workers restart only after an error or when their number changes."""
    with open_executor(TrainingOptions(workers=2), Location.from_path(tmp_path_factory.mktemp("group"))):
        yield


@pytest.fixture(scope="module")
def single_worker_run(llama, tmp_path_factory):
    """The output directory and the tensors of `train_recommender` on one worker without ZeRO."""
    directory = tmp_path_factory.mktemp("one-worker")
    with use_executor(LocalExecutor()):
        return directory, train_recommender(llama, directory, zero_stage=0)


@pytest.mark.parametrize(
    "options",
    [{"zero_stage": 0, "accumulation": 2}, {"zero_stage": 3, "pack_tokens": 8, "gradient_checkpointing": True}],
    ids=str,
)
def test_pitfall_10_a_step_on_two_ranks_equals_pytorch(tmp_path, options):
    assert_step_equals_pytorch(tmp_path, workers=2, **options)


@pytest.mark.parametrize(
    "options",
    [
        slow_param({"zero_stage": 0}),
        slow_param({"zero_stage": 1, "gradient_checkpointing": True}),
        {"zero_stage": 2, "accumulation": 3},
        {"zero_stage": 3, "pack_tokens": 8, "gradient_checkpointing": True},
        slow_param({"zero_stage": 3, "offload": "all"}),
    ],
    ids=str,
)
def test_pitfall_11_two_workers_save_the_same_unsharded_adapter_at_each_zero_stage(
    llama, single_worker_run, tmp_path, options
):
    expected_directory, expected_tensors = single_worker_run
    tensors = train_recommender(llama, tmp_path, row_order=slice(None, None, -1), workers=2, **options)
    torch.testing.assert_close(tensors, expected_tensors, rtol=1e-3, atol=1e-5)
    assert read_step_losses(tmp_path) == pytest.approx(read_step_losses(expected_directory), rel=1e-4)
    b_matrices = [tensor for name, tensor in tensors.items() if "lora_B" in name]
    assert len(b_matrices) == 14
    for tensor in (*b_matrices, tensors["residual"][:, :16]):
        assert tensor.shape[1] == 16
        assert tensor.abs().max() > 1e-4

    process = subprocess.run([sys.executable, "-c", PEFT_SCRIPT, tmp_path], capture_output=True, text=True, check=True)
    task, hardware = tiny.create_task([expected_directory], tiny.make_recommendation_rows(1))
    backbone = task.load_inference_models(hardware)[0].backbone
    expected_states = backbone.mean_states(next(backbone.iter_batches([np.int32([5, 6, 7])])))[0]
    np.testing.assert_allclose(json.loads(process.stdout), expected_states, atol=1e-3)


def test_adam_with_clipping_is_independent_of_worker_count_and_zero_stage(llama, tmp_path):
    adam_options = {"optimizer": "adamw", "learning_rate": 1e-3, "max_grad_norm": 0.1}
    with use_executor(LocalExecutor()):
        expected = train_recommender(llama, tmp_path / "one-worker", zero_stage=0, **adam_options)
    for zero_stage in (2, 3):
        tensors = train_recommender(llama, tmp_path / str(zero_stage), workers=2, zero_stage=zero_stage, **adam_options)
        # Adam's epsilon is large for the item tensors, so their update depends on the scale of the clipped gradient.
        torch.testing.assert_close(tensors["bias"], expected["bias"], rtol=1e-3, atol=1e-6)
        torch.testing.assert_close(tensors, expected, rtol=1e-2, atol=2e-4)


@pytest.mark.timeout(120)
def test_pitfall_9_unequal_shards_give_all_ranks_the_same_step_count_and_drop_no_row(llama, tmp_path):
    rows = tiny.make_text_rows(37, max_word_count=6)
    (tmp_path / "rows").mkdir()
    for start, end in ((0, 1), (1, 3), (3, 37)):
        pq.write_table(rows[start:end], tmp_path / f"rows/{start}.parquet")
    options = SGD_OPTIONS | {"learning_rate": 1e-12}
    result = capt_ray.train(llama, tmp_path / "rows", tmp_path / "out", workers=2, batch_size=2, epochs=2, **options)
    assert (result["rows"], result["steps"]) == (37, 38)
    # The last step of each epoch has one row, so one rank has no rows in it.
    losses = np.reshape(read_step_losses(tmp_path / "out"), (2, 19))
    expected_sum = compute_reference_losses(AutoModelForCausalLM.from_pretrained(llama), llama, rows).sum().item()
    assert losses @ np.array([2] * 18 + [1]) == pytest.approx([expected_sum] * 2, rel=1e-5)
    assert losses[0].tolist() != losses[1].tolist()


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_mixed_precision_on_two_workers_lowers_the_loss_and_saves_float32_weights(bert, tmp_path, zero_stage):
    assert_mixed_precision_training(bert, tmp_path, workers=2, zero_stage=zero_stage)


@pytest.mark.parametrize(("lora_rank", "zero_stage"), [(2, 3), (0, 2)])
def test_tuned_layers_freezes_the_lower_layers_on_two_workers(tmp_path, lora_rank, zero_stage):
    assert_lower_layers_are_frozen(tmp_path, lora_rank, workers=2, zero_stage=zero_stage)


@pytest.mark.parametrize("recommender", ["OutOfMemoryInLoading", slow_param("OutOfMemoryInForward")])
def test_an_out_of_memory_error_in_a_worker_reaches_the_driver(llama, tmp_path, recommender):
    assert_out_of_memory_message(llama, tmp_path, recommender)


@pytest.mark.slow
@pytest.mark.parametrize("recommender", ["pecrs", "reficr", "rta"])
def test_two_workers_under_zero_3_train_the_same_recommender_as_one_worker(llama, tmp_path, recommender):
    rows, items = tiny.make_recommendation_rows(24, max_word_count=6), tiny.make_items(20)
    options = {"recommender": recommender, "dtype": "float32", "batch_size": 8, "kl": 0.5, "pack_tokens": 256}
    capt_ray.train(llama, rows, tmp_path / "one-worker", items=items, **options)
    capt_ray.train(llama, rows, tmp_path / "two-workers", items=items, workers=2, zero_stage=3, **options)
    expected = tiny.compute_losses_in_process(tmp_path / "one-worker", rows)
    np.testing.assert_allclose(tiny.compute_losses_in_process(tmp_path / "two-workers", rows), expected, rtol=0.02)
    assert expected.mean() < tiny.compute_losses_in_process(llama, rows, items, recommender=recommender).mean()


@pytest.mark.slow
@pytest.mark.parametrize("criteria", [["greats", "random"], ["random"]])
def test_a_sweep_can_vary_criteria_that_need_at_most_one_scoring_pass(bert, tmp_path, criteria):
    tiny.write_phase(tmp_path / "data")
    pq.write_table(tiny.make_items(20), tmp_path / "items.parquet")
    paths = {"model": bert, "data": tmp_path / "data", "items": tmp_path / "items.parquet", "out": tmp_path / "run"}
    result = capt_ray.sweep(**paths, search={"criterion": criteria}, **test_methods.FAST_OPTIONS)
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * len(criteria)


@pytest.mark.slow
def test_the_holdout_auc_of_a_trial_on_two_workers_equals_that_of_the_final_evaluation(llama, tmp_path):
    data_directory = test_preference.prepare_preference_phases(tmp_path / "data")
    options = {"search": {"budget": [0.5]}, "metric": "auc", "workers": 2, "zero_stage": 3, "criterion": "greats"}
    options |= test_preference.FAST_OPTIONS | test_preference.SHORT_WINDOW_OPTIONS
    result = capt_ray.sweep(model=llama, data=data_directory / "phase-1", out=tmp_path / "run", **options)
    for metric in ("auc", "loss"):
        assert result["best"]["check"][metric] == pytest.approx(result["metrics"]["check"]["adapted"][metric], abs=1e-4)
