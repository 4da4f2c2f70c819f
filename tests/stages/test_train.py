import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import capt_ray
from capt_ray.engine.optimization import count_shared_layers
from tests import tiny

pytestmark = pytest.mark.usefixtures("local_executor")

# SGD without clipping, because Adam's update is invariant to an error in the gradient's scale.
SGD_OPTIONS = {
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "item_learning_rate": 0.01,
    "max_grad_norm": 0,
    "dtype": "float32",
}
ROW_WEIGHTS = np.array([5, 1, 0.5, 2, 0, 1, 3, 0.25])


def make_imbalanced_rows(rows, text_column):
    """Add `ROW_WEIGHTS`, and make the first row longer than several packs, so that the ranks' workloads differ."""
    texts = [" ghost war" * 100, *rows[text_column].to_pylist()[1:]]
    return (
        rows.set_column(1, text_column, pa.array(texts))
        .append_column("importance", [ROW_WEIGHTS])
        .append_column("weight", [ROW_WEIGHTS])
    )


def read_step_losses(model_directory):
    return json.loads((model_directory / "training.json").read_text())["losses"][0]


def compute_reference_losses(model, tokenizer_directory, rows):
    """Return each row's loss from transformers, one row at a time."""
    tokenizer, losses = AutoTokenizer.from_pretrained(tokenizer_directory), []
    for row in rows.to_pylist():
        prompt, response = (tokenizer(text)["input_ids"] for text in (row["prompt"], row["response"] + "</s>"))
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
        losses.append(cross_entropy(logits, torch.tensor(response)))
    return torch.stack(losses)


def train_recommender(base_model, output_directory, row_order=slice(None), **options):
    """Return the trained adapter and item tensors by name."""
    rows = make_imbalanced_rows(tiny.make_recommendation_rows(8, max_word_count=6), "context")[row_order]
    options = {"epochs": 2, "batch_size": 8, "negatives": 10} | SGD_OPTIONS | options
    capt_ray.train(base_model, rows, output_directory, items=tiny.make_items(), **options)
    adapter_tensors = load_file(output_directory / "adapter_model.safetensors")
    return adapter_tensors | load_file(output_directory / "items.safetensors")


def assert_step_equals_pytorch(directory, **execution_options):
    """Compare the loss and the gradient of one weighted SGD step with those of transformers and autograd."""
    base_model = tiny.make_model(directory / "base", tie_word_embeddings=True, vocab_size=20_000)
    rows = make_imbalanced_rows(tiny.make_text_rows(8, max_word_count=6), "prompt")
    options = SGD_OPTIONS | execution_options
    capt_ray.train(base_model, rows, directory / "out", epochs=1, batch_size=8, lora_rank=0, **options)

    reference = AutoModelForCausalLM.from_pretrained(base_model)
    loss = compute_reference_losses(reference, base_model, rows) @ torch.tensor(ROW_WEIGHTS / ROW_WEIGHTS.sum()).float()
    loss.backward()
    assert read_step_losses(directory / "out") == pytest.approx([loss.item()], rel=1e-5)
    trained_parameters = dict(AutoModelForCausalLM.from_pretrained(directory / "out").named_parameters())
    gradients = {
        name: (parameter - trained_parameters[name]) / SGD_OPTIONS["learning_rate"]
        for name, parameter in reference.named_parameters()
    }
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-5)


def assert_mixed_precision_training(model, output_directory, **execution_options):
    """Assert that training in bfloat16 lowers the loss and saves float32 weights."""
    rows, items = tiny.make_recommendation_rows(16, max_word_count=6), tiny.make_items()
    options = {"dtype": "bfloat16", "learning_rate": 0.01, "epochs": 8} | execution_options
    capt_ray.train(model, rows, output_directory, items=items, **options)
    adapter_tensors = load_file(output_directory / "adapter_model.safetensors")
    assert {tensor.dtype for tensor in adapter_tensors.values()} == {torch.float32}
    initial_loss = tiny.compute_losses_in_process(model, rows, items).mean()
    assert tiny.compute_losses_in_process(output_directory, rows).mean() < 0.7 * initial_loss


def assert_lower_layers_are_frozen(directory, lora_rank, **execution_options):
    """Assert that `tuned_layers=0.25` changes only the last of four layers."""
    adapter, rows = tiny.make_adapter_pair(directory)[0], tiny.make_text_rows(8, max_word_count=6)
    initial_model = adapter if lora_rank else str(directory / "base")
    options = SGD_OPTIONS | execution_options
    capt_ray.train(initial_model, rows, directory / "out", tuned_layers=0.25, lora_rank=lora_rank, **options)
    file_name = "adapter_model.safetensors" if lora_rank else "model.safetensors"
    initial_tensors = load_file(f"{initial_model}/{file_name}")
    trained_tensors = load_file(directory / "out" / file_name)
    assert initial_tensors.keys() == trained_tensors.keys()
    changed_names = {name for name, tensor in initial_tensors.items() if not torch.equal(tensor, trained_tensors[name])}
    assert changed_names == {name for name in initial_tensors if "layers.3." in name}
    task, hardware = tiny.create_task([initial_model, directory / "out"], rows)
    assert count_shared_layers(task.load_inference_models(hardware)[1]) == 3


@pytest.mark.parametrize(
    "options", [{"zero_stage": 0}, {"zero_stage": 2, "accumulation": 2, "offload": "optimizer"}], ids=str
)
def test_pitfall_10_a_step_on_one_rank_equals_pytorch(tmp_path, options):
    assert_step_equals_pytorch(tmp_path, **options)


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_mixed_precision_lowers_the_loss_and_saves_float32_weights(bert, tmp_path, zero_stage):
    assert_mixed_precision_training(bert, tmp_path, zero_stage=zero_stage)


@pytest.mark.parametrize(("lora_rank", "zero_stage"), [(2, 3), (0, 2)])
def test_tuned_layers_freezes_the_lower_layers(tmp_path, lora_rank, zero_stage):
    assert_lower_layers_are_frozen(tmp_path, lora_rank, zero_stage=zero_stage)


def test_the_base_model_of_an_adapter_cannot_be_overwritten_or_replaced(tmp_path):
    base_model = tiny.make_model(tmp_path / "base")
    rows = tiny.make_text_rows(4).append_column("weight", [[-1, 0, 0, 0]])
    result = capt_ray.train(base_model, rows, tmp_path / "adapter")
    assert not result["weighted"], "a weight column that select did not write must be ignored"
    with pytest.raises(capt_ray.InputError, match="overlaps base model"):
        capt_ray.train(tmp_path / "adapter", rows, base_model)
    tiny.make_model(tmp_path / "base", seed=1)
    with pytest.raises(capt_ray.InputError, match="trained on other weights"):
        capt_ray.evaluate(tmp_path / "adapter", rows)


def test_training_continues_an_adapter_after_the_catalogue_changes(llama, tmp_path):
    first_model, second_model = tmp_path / "first", tmp_path / "second"
    first_tensors = train_recommender(llama, first_model, zero_stage=0)
    items, rows = tiny.make_items(25)[5:], tiny.make_recommendation_rows(8, item_indices=range(5, 25))
    options = SGD_OPTIONS | {"learning_rate": 1e-12, "item_learning_rate": 1e-12}
    capt_ray.train(first_model, rows, second_model, items=items, **options)
    assert json.loads((second_model / "adapter_config.json").read_text())["base_model_name_or_path"] == llama
    np.testing.assert_allclose(
        tiny.compute_losses_in_process(second_model, rows),
        tiny.compute_losses_in_process(first_model, rows, items),
        rtol=1e-4,
    )

    saved_items = pq.read_table(second_model / "items.parquet").to_pylist()
    assert [item["item_id"] for item in saved_items if not item["active"]] == [f"{index:04}" for index in range(5)]
    saved_ids = [item["item_id"] for item in saved_items]
    item_indices = [saved_ids.index(f"{index:04}") for index in range(20)]
    residuals = load_file(second_model / "items.safetensors")["residual"]
    torch.testing.assert_close(residuals[item_indices], first_tensors["residual"])
    recommendations = capt_ray.predict(second_model, context="red film", top=100)["recommendations"]
    assert {item["item_id"] for item in recommendations} == set(items["item_id"].to_pylist())
