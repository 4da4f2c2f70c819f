import argparse
import importlib
import pkgutil

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

import benchmarks
from benchmarks import harness
from benchmarks.flops import count_minimum_flops
from benchmarks.implementations import StandaloneEngine
from benchmarks.models import create_task, write_models
from benchmarks.scoring import ENGINE, get_implementation_factories
from benchmarks.workloads import Workload
from capt_ray.config.options import InferenceOptions
from capt_ray.tasks.forward import resolve_hardware
from tests import tiny

OPTIONS = InferenceOptions(dtype="float32", device="cpu")


def add_outlier_dimension(model):
    """Scale up one dimension of the last hidden state. Real models have such outliers, which the recommender damps."""
    *_, last_norm = (module for module in model.modules() if "Norm" in type(module).__name__)
    last_norm.weight[0] = 10


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("architecture", "is_text", "expected_peers"),
    [
        ("llama", True, {"lm-eval", "transformers, reused cache", "padded loop"}),
        ("llama", False, {"sentence-transformers", "transformers, reused cache", "padded loop"}),
        ("bert", False, {"sentence-transformers", "padded loop"}),
    ],
)
def test_every_peer_matches_the_engine_losses_at_every_batch_size(tmp_path, architecture, is_text, expected_peers):
    workload = (
        Workload(tiny.make_text_rows(30, max_word_count=9))
        if is_text
        else Workload(tiny.make_recommendation_rows(30, max_word_count=9), tiny.make_items())
    )
    write_models(
        tiny.make_model(tmp_path / "base", architecture, edit_weights=add_outlier_dimension),
        workload,
        OPTIONS,
        tmp_path,
    )
    task = create_task([f"{tmp_path}/target", f"{tmp_path}/proxy"], workload.rows, None, OPTIONS)
    hardware = resolve_hardware(task, OPTIONS)
    expected = StandaloneEngine(task, hardware).prepare_run(workload.rows)(None)
    assert np.abs(expected[0] - expected[1]).mean() > 2e-3
    factories = get_implementation_factories(
        task, argparse.Namespace(quantize=None, no_peers=False, without=[]), gpu_count=0
    )
    assert {name for name in factories if not name.startswith(ENGINE)} - {"llama.cpp"} == expected_peers
    for name in expected_peers | (factories.keys() & {"llama.cpp"}):
        implementation = factories[name](task, hardware)
        for batch_size in implementation.batch_sizes[:3]:
            with torch.inference_mode():
                losses = implementation.prepare_run(workload.rows)(batch_size)
            # llama.cpp stores its KV cache in float16.
            np.testing.assert_allclose(losses, expected, atol=0.01 if name == "llama.cpp" else 1e-4, err_msg=name)


def test_verify_losses_rejects_an_outlier_a_bias_nan_and_a_duplicated_model():
    expected = np.array([[5.0], [5.08]]).repeat(100, 1)
    with_outlier = expected.copy()
    with_outlier[1, 7] = 5.5
    assert harness.verify_losses("peer", expected * 1.005, expected, "bfloat16") == pytest.approx(0.005)
    for losses in (with_outlier, expected * 1.02, expected * np.nan):
        with pytest.raises(SystemExit, match="peer: losses differ"):
            harness.verify_losses("peer", losses, expected, "bfloat16")
    with pytest.raises(SystemExit, match="indistinguishable from"):
        harness.verify_losses("peer", expected[[0, 0]], expected, "bfloat16")


def test_minimum_flops_equal_the_torch_count_minus_avoidable_work(llama):
    rows = tiny.make_text_rows(1)
    task = create_task([llama, llama], rows, None, OPTIONS)
    (example,) = task.encoders[0](rows)
    length = len(example.tokens)
    fully_scored_example = example._replace(scored_positions=np.arange(length))
    with FlopCounterMode(display=False) as counter:
        AutoModelForCausalLM.from_pretrained(llama, attn_implementation="eager")(
            torch.tensor(example.tokens)[None].long()
        )
    masked_pair_count = length * (length - 1) // 2
    expected = 2 * (counter.get_total_flops() - 2 * 4 * 32 * masked_pair_count)
    assert count_minimum_flops(task, [fully_scored_example] * 3, shared_layer_count=0) == pytest.approx(
        expected, rel=1e-3
    )
    assert (
        count_minimum_flops(task, [example], shared_layer_count=1)
        < count_minimum_flops(task, [example], shared_layer_count=0)
        < expected
    )


def test_every_benchmark_imports():
    names = {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - {"llama_cpp_peer"}
    assert all(importlib.import_module(f"benchmarks.{name}").__doc__ for name in names)
