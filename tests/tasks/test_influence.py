"""Compares LESS and GREATS with gradients that autograd computes one row at a time."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from capt_ray.engine.weights import make_trainable
from capt_ray.tasks.forward import load_model, run_models
from capt_ray.tasks.influence import greats, less
from capt_ray.tasks.influence.task import InfluenceTask
from tests import tiny

CASES = [("llama", "text"), ("opt", "text"), ("bert", "pooled"), ("llama", "pooled"), ("llama", "rta")]


def create_case(tmp_path, architecture, task_kind):
    """Return a task, its hardware and 14 examples: 10 to score, then 4 for validation."""
    model_directory = tiny.make_model(tmp_path, architecture, tie_word_embeddings=False)
    if task_kind == "text":
        rows = tiny.make_text_rows(14, max_word_count=8)
        task, hardware = tiny.create_task([model_directory], rows)
    else:
        rows = tiny.make_recommendation_rows(14, max_word_count=8)
        task, hardware = tiny.create_task([model_directory], rows, tiny.make_items(20), recommender=task_kind)
    return task, hardware, task.encoders[0](rows)


def compute_gradients(model, example, parameters):
    (batch,) = model.backbone.iter_batches([example.tokens])
    return torch.autograd.grad(model(batch, [example]).sum(), parameters)


def compute_influences(task, hardware, examples, model_loader):
    """Return the influence model and the influences of the first 10 examples on the others."""
    (model,) = InfluenceTask(task, examples[10:], model_loader).load_inference_models(hardware)
    (values,), _ = run_models([model], [examples[:10]])
    return model, values["loss"]


@pytest.mark.parametrize(("architecture", "task_kind"), CASES)
def test_greats_is_the_mean_cosine_of_last_layer_gradients(tmp_path, architecture, task_kind, monkeypatch):
    monkeypatch.setattr(greats, "LABEL_CHUNK_SIZE", 7)
    task, hardware, examples = create_case(tmp_path, architecture, task_kind)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    if task_kind == "rta":
        last_layer = [tensor.requires_grad_() for tensor in model.update_item_cache()]
    elif task_kind == "text":
        last_layer = [model.backbone.transformer.lm_head.weight]
    else:
        last_layer = [model.residual, model.bias]
    flat_gradients = [
        torch.cat([gradient.flatten() for gradient in compute_gradients(model, example, last_layer)])
        for example in examples
    ]
    unit_gradients = normalize(torch.stack(flat_gradients))
    expected = (unit_gradients[:10] @ unit_gradients[10:].T).mean(1)
    _, influences = compute_influences(task, hardware, examples, greats.load_greats_model)
    np.testing.assert_allclose(influences, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "task_kind"), [*CASES, ("llama", "pecrs"), ("llama", "reficr")])
def test_less_is_the_mean_cosine_of_projected_adam_updates_over_the_epochs(tmp_path, architecture, task_kind):
    task, hardware, examples = create_case(tmp_path, architecture, task_kind)
    model = load_model(task, task.sources[0], hardware, torch.float32)
    model.backbone.model = make_trainable(model.backbone.model, 1)
    adapter = {name: parameter for name, parameter in model.named_parameters() if ".lora_" in name}
    rng = np.random.default_rng(0)

    def sample_arrays(scale):
        return {name: rng.normal(0, scale, parameter.shape).astype(np.float32) for name, parameter in adapter.items()}

    checkpoints = []
    for learning_rate_fraction in (0.75, 0.25):
        first_moments = sample_arrays(0.01)
        second_moment_roots = sample_arrays(0.1)
        moments = {name: (first_moments[name], second_moment_roots[name] ** 2) for name in adapter}
        checkpoints.append(less.EpochCheckpoint(sample_arrays(0.1), moments, learning_rate_fraction))
    less_model, influences = compute_influences(
        task, hardware, examples, partial(less.load_less_model, checkpoints, 64, 0)
    )

    expected = torch.zeros(10)
    for parameter_values, moments, learning_rate_fraction in checkpoints:
        for name, parameter in adapter.items():
            parameter.data = torch.tensor(parameter_values[name])
        if model.has_item_cache:
            model.update_item_cache()
        projections = torch.zeros(14, 64)
        for row_index, example in enumerate(examples):
            for name, gradient in zip(adapter, compute_gradients(model, example, list(adapter.values())), strict=True):
                update = gradient
                if row_index < 10:  # validation rows use the plain gradient
                    first_moment, second_moment = map(torch.tensor, moments[name])
                    denominator = (0.999 * second_moment + 0.001 * gradient**2 + 1e-8).sqrt()
                    update = (0.9 * first_moment + 0.1 * gradient) / denominator
                projections[row_index] += less_model._projection(name, update[None].clone())[0]
        expected += learning_rate_fraction * (normalize(projections[:10]) @ normalize(projections[10:]).T).mean(1)
    np.testing.assert_allclose(influences, expected, atol=1e-4)


def test_the_projection_preserves_cosines_and_is_determined_by_its_seed():
    torch.manual_seed(0)
    gradients = torch.rand(1, 60_000) + torch.randn(6, 60_000) * torch.arange(6)[:, None] / 3

    def project_gradients(seed):
        projection = less.RandomProjection({"a": 50_000, "b": 10_000}, 8192, seed, torch.device("cpu"))
        total = projection("a", gradients[:, :50_000].clone()) + projection("b", gradients[:, 50_000:].clone())
        return normalize(total)

    unit_gradients = normalize(gradients)
    projections = project_gradients(0)
    torch.testing.assert_close(projections @ projections.T, unit_gradients @ unit_gradients.T, atol=0.04, rtol=0)
    assert torch.equal(projections, project_gradients(0))
    assert not torch.equal(projections, project_gradients(1))
