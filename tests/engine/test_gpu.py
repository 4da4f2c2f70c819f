"""The `tests` group of `make gpu-checks`. Without a GPU these tests run on the CPU, which keeps them runnable."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention

import capt_ray
from capt_ray.config.options import EngineOptions
from capt_ray.engine import flex
from capt_ray.engine.architectures import SEGMENT_MODELS, TREE_MODELS
from capt_ray.engine.flex import select_kernel_options
from capt_ray.engine.hardware import detect_hardware
from capt_ray.engine.packing import Packing, make_batches
from capt_ray.tasks.forward import read_eval_outputs, read_losses
from tests import tiny
from tests.engine.test_inference import ROWS, compute_losses, load_optimized_models
from tests.engine.test_packing import build_reference_mask, make_sequences

pytestmark = pytest.mark.gpu_check
HAS_GPU = tiny.DEVICE == "cuda"
L4_SHARED_MEMORY_BYTES = 101_376


def compute_relative_error(actual, expected):
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize("architecture", [*TREE_MODELS, *SEGMENT_MODELS])
def test_packed_equals_padded(tmp_path, architecture):
    """The reference is the padded path in float32. In bfloat16, the error of the padded path sets the tolerance."""
    model = tiny.make_model(tmp_path, architecture)
    rows, items = (
        (tiny.make_text_rows(40), None)
        if architecture in TREE_MODELS
        else (tiny.make_recommendation_rows(40), tiny.make_items())
    )

    def run_model(dtype, attention):
        options = {"device": tiny.DEVICE, "dtype": dtype, "attention": attention, "pack_tokens": 2048}
        return tiny.compute_losses_and_gradient(model, rows, catalogue=items, **options)

    outputs = [run_model(dtype, attention) for dtype in ("float32", "bfloat16") for attention in ("padded", "auto")]
    for name, (expected, *actual) in zip(("losses", "gradients"), zip(*outputs, strict=True), strict=True):
        float32_error, padded_error, packed_error = (compute_relative_error(values, expected) for values in actual)
        print(f"{name}: float32 {float32_error:.1e}, bfloat16 {packed_error:.1e} (padded: {padded_error:.1e})")
        assert float32_error < 1e-3
        assert packed_error < min(0.15, 3 * padded_error)


@pytest.mark.parametrize(
    ("dtype", "head_size"), [("bfloat16", 8), ("bfloat16", 256), ("float32", 96), ("float32", 256)]
)
def test_attention_with_small_shared_memory(monkeypatch, dtype, head_size):
    """Run each tile choice of an L4, and a padded head, on this device. CPUs have no backward `flex_attention`."""
    dtype = getattr(torch, dtype)
    assert head_size < flex.MIN_HEAD_SIZE or select_kernel_options(L4_SHARED_MEMORY_BYTES, head_size, dtype)
    if HAS_GPU:
        monkeypatch.setattr(
            flex, "select_kernel_options", lambda _, *key: select_kernel_options(L4_SHARED_MEMORY_BYTES, *key)
        )
        flex._get_kernel_options.cache_clear()
    pack = next(make_batches(make_sequences(0, 12, max_suffix_length=100), Packing.TREE, pack_tokens=500))
    torch.manual_seed(0)
    *inputs, output_gradient = (torch.randn(1, heads, len(pack.tokens), head_size) for heads in (4, 2, 2, 4))
    reference_inputs = [tensor.bfloat16().float().requires_grad_() for tensor in inputs]
    expected = scaled_dot_product_attention(
        *reference_inputs, torch.from_numpy(build_reference_mask(pack, 40)), enable_gqa=True
    )
    expected.backward(output_gradient)

    inputs = [tensor.bfloat16().to(tiny.DEVICE, dtype if HAS_GPU else torch.float32) for tensor in inputs]
    inputs = [tensor.requires_grad_(HAS_GPU) for tensor in inputs]
    output = flex.FlexAttention(pack)(*inputs, None, 40, None).transpose(1, 2)
    assert compute_relative_error(output.detach(), expected.detach()) < 0.02
    if HAS_GPU:
        output.backward(output_gradient.to(output))
        for tensor, reference in zip(inputs, reference_inputs, strict=True):
            assert compute_relative_error(tensor.grad, reference.grad) < 0.02


@pytest.mark.parametrize("recommender", ["pooled", "pecrs", "reficr", "rta"])
def test_recommenders_agree_with_the_cpu(llama, monkeypatch, recommender):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # rta's GRU would round to about 1e-3
    arguments = (llama, tiny.make_recommendation_rows(20), tiny.make_items(), read_eval_outputs)
    actual = tiny.compute_outputs_in_process(*arguments, recommender=recommender, device=tiny.DEVICE, pack_tokens=500)
    expected = tiny.compute_outputs_in_process(*arguments, recommender=recommender, device="cpu")
    np.testing.assert_allclose(actual["loss"], expected["loss"], rtol=1e-3)
    np.testing.assert_allclose(actual["rank"], expected["rank"], atol=1)


@contextmanager
def limit_gpu_memory(byte_count):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(byte_count / torch.cuda.get_device_properties(0).total_memory)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def read_losses_or_run_out_of_memory(model, batch, examples):
    if batch.tokens.size > 4096:
        raise torch.OutOfMemoryError
    return read_losses(model, batch, examples)


def test_a_pack_that_does_not_fit_is_split(tmp_path):
    """A CPU has no allocator limit, so there the error is injected."""
    model = tiny.make_model(tmp_path, intermediate_size=32_768 if HAS_GPU else 48)
    models, examples = load_optimized_models(
        [model], tiny.make_text_rows(2000, max_word_count=100), device=tiny.DEVICE, pack_tokens=8192
    )
    expected = compute_losses(models, examples)
    with limit_gpu_memory(2**30) if HAS_GPU else nullcontext():
        actual = compute_losses(models, examples, read_losses if HAS_GPU else read_losses_or_run_out_of_memory)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert models[0].backbone.pack_tokens < 8192


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_packs_of_any_size_share_a_few_kernels(tmp_path, architecture):
    model_paths = tiny.make_adapter_pair(tmp_path, architecture)
    rows = tiny.make_text_rows(300, max_word_count=40)
    models, examples = load_optimized_models(model_paths, rows, device=tiny.DEVICE, pack_tokens=3000)
    expected = compute_losses(*load_optimized_models(model_paths, rows))
    np.testing.assert_allclose(compute_losses(models, examples), expected, rtol=1e-3)
    graph_count = counters["stats"]["unique_graphs"]
    for example_count in (1, 7, 20, 33, 60, 100, 150, 200):
        np.testing.assert_allclose(
            compute_losses(models, examples[:example_count]), expected[:, :example_count], rtol=1e-3
        )
    assert counters["stats"]["unique_graphs"] - graph_count <= 6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("compiled", [False, True])
def test_layers_on_two_gpus(tmp_path, compiled):
    model_paths = tiny.make_adapter_pair(tmp_path)
    task, _ = tiny.create_task(model_paths, ROWS)
    models = task.load_inference_models(
        detect_hardware(EngineOptions(dtype="float32"), gpu_count=2), should_compile=compiled
    )
    assert {parameter.device.index for parameter in models[1].parameters()} == {0, 1}
    np.testing.assert_allclose(
        compute_losses(models, task.encoders[0](ROWS)), compute_losses(*load_optimized_models(model_paths)), rtol=1e-3
    )
    assert capt_ray.score(*model_paths, ROWS, tmp_path / "out", gpus_per_actor=2)["gpus_per_actor"] == 2
