"""Models for the benchmarks. Speed does not depend on weight values, so random noise replaces training."""

from pathlib import Path

import pyarrow as pa
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.workloads import WORDS, Workload
from capt_ray.config.options import EngineOptions
from capt_ray.config.recipes import RECIPES
from capt_ray.data.rows import open_rows
from capt_ray.engine.model_source import find_model
from capt_ray.engine.weights import DEFAULT_LORA_RANK, freeze_lower_layers, make_trainable
from capt_ray.stages.inputs import open_input_catalogue
from capt_ray.tasks.base import Task, TaskModel
from capt_ray.tasks.forward import load_model, resolve_hardware
from capt_ray.tasks.registry import resolve_task

SMALL_VOCABULARY_SIZE = 1024


def write_tokenizer(directory: Path, model_name: str | None = None) -> None:
    """Write the tokenizer of `model_name`, or else one that is trained offline and suits only the generated rows."""
    if model_name:
        AutoTokenizer.from_pretrained(model_name).save_pretrained(directory)
        return
    tokenizer = ByteLevelBPETokenizer()
    corpus = [" " + " ".join(WORDS)]
    tokenizer.train_from_iterator(corpus, SMALL_VOCABULARY_SIZE, 1, show_progress=False, special_tokens=["</s>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="</s>").save_pretrained(directory)


def create_task(model_names: list[str], rows: pa.Table, items: pa.Table | None, options: EngineOptions) -> Task:
    return resolve_task(
        open_rows(rows, "rows"), [find_model(name) for name in model_names], open_input_catalogue(items), options
    )


def write_initial_model(backbone: str, workload: Workload, options: EngineOptions, directory: Path) -> None:
    """Write an untrained adapter with the encoded catalogue."""
    model = _create_lora_model(backbone, workload, options)
    _perturb_and_save(model, get_trainable_parameters(model), 0, directory)


def write_models(
    backbone: str, workload: Workload, options: EngineOptions, directory: Path, include_unrelated: bool = False
) -> None:
    """Write `target` and `proxy`, which share their lower layers as in a default `adapt`.

    With `include_unrelated`, also write `unrelated`, which shares no weights with them.
    """
    model = _create_lora_model(backbone, workload, options)
    saved_parameters = get_trainable_parameters(model)
    _perturb_and_save(model, saved_parameters, 5e-3, directory / "target")
    freeze_lower_layers(model.backbone.model, RECIPES["default"].max_proxy_layer_fraction)
    # The noise is large enough for the benchmark to detect that one model's layers ran instead of the other's.
    _perturb_and_save(model, saved_parameters, 5e-2, directory / "proxy")
    if include_unrelated:
        model.backbone.model = make_trainable(model.backbone.model, lora_rank=0)
        _perturb_and_save(model, get_trainable_parameters(model), 1e-3, directory / "unrelated")


def get_trainable_parameters(model: TaskModel) -> dict[str, torch.Tensor]:
    named_parameters = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named_parameters if parameter.requires_grad}


def _create_lora_model(backbone: str, workload: Workload, options: EngineOptions) -> TaskModel:
    task = create_task([backbone], *workload, options)
    hardware = resolve_hardware(task, options)
    model = load_model(task, task.sources[0], hardware, hardware.dtype)
    torch.manual_seed(0)
    model.backbone.model = make_trainable(model.backbone.model, DEFAULT_LORA_RANK)
    return model


@torch.no_grad()
def _perturb_and_save(
    model: TaskModel, saved_parameters: dict[str, torch.Tensor], noise_std: float, directory: Path
) -> None:
    for parameter in model.backbone.parameters():
        if parameter.requires_grad:
            parameter += noise_std * torch.randn_like(parameter)
    model.save_weights({name: parameter.detach().cpu() for name, parameter in saved_parameters.items()}, directory)
