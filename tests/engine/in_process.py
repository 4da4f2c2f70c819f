"""Scores and trains a language model on one fixed sequence, as the workers do but without Ray."""

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch.nn.functional import cross_entropy

from capt_ray.config.options import EngineOptions
from capt_ray.engine.backbone import Backbone
from capt_ray.engine.hardware import detect_hardware
from capt_ray.engine.model_source import find_model
from capt_ray.engine.optimization import optimize_for_inference
from capt_ray.engine.weights import make_trainable
from capt_ray.tasks.text.task import TextModel

TOKEN_IDS = (1, 30, 41, 50, 200, 30, 7, 90, 12, 77, 100, 9)


def load_backbone(directory, dtype="float32"):
    hardware = detect_hardware(EngineOptions.parse({"dtype": dtype, "device": "cpu"}))
    return Backbone(find_model(str(directory)), hardware, hardware.dtype, needs_head=True)


def run_backbone(backbone, token_ids):
    tokens = np.array(token_ids, np.int32)
    batch = next(backbone.iter_batches([tokens[:-1]]))
    return backbone.compute_token_losses(batch, batch.paths[0], tokens[1:])


@torch.no_grad()
def compute_losses(directory, token_ids=TOKEN_IDS):
    backbone = load_backbone(directory)
    optimize_for_inference([backbone])
    return run_backbone(backbone, token_ids).numpy()


@torch.no_grad()
def compute_reference_losses(model, token_ids=TOKEN_IDS):
    tokens = torch.tensor(token_ids)
    return cross_entropy(model.eval()(input_ids=tokens[None]).logits[0, :-1], tokens[1:], reduction="none").numpy()


def train_one_step(directory, output_directory, lora_rank, learning_rate, token_ids=TOKEN_IDS, dtype="float32"):
    """Save the model after one SGD step. Return the losses before that step, and the model."""
    model = TextModel(load_backbone(directory, dtype))
    with model.backbone.disable_adapter():  # as a recommender encodes its items
        assert run_backbone(model.backbone, token_ids).isfinite().all()
    model.backbone.model = make_trainable(model.backbone.model, lora_rank)
    with model.backbone.hardware.autocast(), disable_input_dtype_casting(model):
        losses = run_backbone(model.train().backbone, token_ids)
    losses.mean().backward()
    trainable = {
        name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad
    }
    torch.optim.SGD(list(dict.fromkeys(trainable.values())), learning_rate).step()
    model.save_weights({name: weight.detach() for name, weight in trainable.items()}, output_directory)
    return losses.detach().numpy(), model
