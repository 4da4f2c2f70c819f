import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import capt_ray
from capt_ray.config.options import DEFAULT_DELTA
from capt_ray.selection.criteria import compute_importance
from tests import tiny

ROWS = tiny.make_text_rows(40)


@pytest.mark.usefixtures("cluster")
def test_int8_is_close_to_float32_and_independent_of_the_batch(tmp_path):
    model_paths = tiny.make_adapter_pair(tmp_path)
    result = capt_ray.score(*model_paths, ROWS, tmp_path / "out", quantize="int8", dtype="float32")
    assert result["compiled"]
    actual = pq.read_table(tmp_path / "out/rows").sort_by("id")["loss_proxy"].to_numpy()
    relative_errors = np.abs(actual / tiny.compute_losses_in_process(model_paths[1], ROWS) - 1)
    assert 1e-4 < relative_errors.mean() < 0.02
    task, hardware = tiny.create_task(model_paths, ROWS)
    examples = task.encoders[0](ROWS)[:3]
    (_, small_batch_outputs), _ = tiny.run_models(task.load_inference_models(hardware, "int8"), [examples] * 2)
    assert np.abs(small_batch_outputs["loss"] / actual[:3] - 1).mean() < relative_errors.mean() / 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may have fp8")
@pytest.mark.usefixtures("cluster")
def test_fp8_without_a_gpu_is_rejected(llama, tmp_path):
    with pytest.raises(capt_ray.InputError, match="requires a GPU"):
        capt_ray.score(llama, llama, ROWS, tmp_path, quantize="fp8")


def generate_texts(text_count, shifted_fraction, random_generator):
    """Return Markov chains over `tiny.WORDS`, in which `shifted_fraction` of the transitions use a second rule."""
    is_shifted = random_generator.random((text_count, 24)) < np.reshape(shifted_fraction, (-1, 1))
    steps = np.where(is_shifted, 7, 1) + random_generator.integers(2, size=(text_count, 24))
    indices = (random_generator.integers(16, size=(text_count, 1)) + steps.cumsum(1)) % 16
    return ["".join(f" {tiny.WORDS[index]}" for index in row) for row in indices]


def train_on_texts(model, tokenizer, shifted_fraction, output_directory, random_generator):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(60):
        batch = tokenizer(generate_texts(16, shifted_fraction, random_generator), padding=True, return_tensors="pt")
        model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return output_directory


@pytest.mark.gpu_check
def test_quantization_preserves_the_selection(tmp_path):
    """Compare bfloat16 with fp8 if the device supports it, else with int8.

    The models are trained, because random models give no meaningful ranking.
    """
    has_fp8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    quantization = "fp8" if has_fp8 else "int8"
    random_generator = np.random.default_rng(0)
    base = tiny.make_model(
        tmp_path / "base", hidden_size=128, intermediate_size=256, head_dim=64, initializer_range=0.02
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(base)
    target = train_on_texts(model, tokenizer, 0.05, tmp_path / "target", random_generator)
    proxy = train_on_texts(model, tokenizer, 0.5, tmp_path / "proxy", random_generator)
    rows = pa.table(
        {"prompt": [" red"] * 1000, "response": generate_texts(1000, random_generator.random(1000), random_generator)}
    )
    task, hardware = tiny.create_task([target, proxy], rows, device=tiny.DEVICE, dtype="bfloat16")

    def score_rows(quantize):
        models = task.load_inference_models(hardware, quantize, should_compile=has_fp8 and quantize != "none")
        values, _ = tiny.run_models(models, [task.encoders[0](rows)] * 2)
        return compute_importance(values[0]["loss"], values[1]["loss"], DEFAULT_DELTA)

    expected = score_rows("none")
    actual = score_rows(quantization)
    overlap = len(np.intersect1d(np.argsort(expected)[-300:], np.argsort(actual)[-300:])) / 300
    print(f"{quantization} selects {overlap:.1%} of the 300 rows that bfloat16 selects")
    assert not np.array_equal(actual, expected), "quantization had no effect"
    assert overlap >= 0.95
