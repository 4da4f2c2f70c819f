"""Times one epoch on conversations: `train` against transformers' Trainer, with the test metrics of each.

All start from the same model and have the same loss, adapter, optimizer, schedule, precision and threads.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import ray
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback, TrainingArguments

import capt_ray
from benchmarks import harness
from benchmarks.models import create_task, get_trainable_parameters, write_initial_model
from benchmarks.workloads import Workload, generate_conversations, load_redial
from capt_ray.config.options import InferenceOptions, TrainingOptions
from capt_ray.data.rows import open_rows
from capt_ray.engine.hardware import configure_process
from capt_ray.engine.packing import Batch
from capt_ray.runtime.executor import WorkerAllocation
from capt_ray.runtime.ray_executor import open_executor
from capt_ray.runtime.resources import allocate_workers
from capt_ray.stages.evaluate import run_evaluation
from capt_ray.stages.train import resolve_training_defaults
from capt_ray.tasks.base import TaskModel
from capt_ray.tasks.examples import Example
from capt_ray.tasks.forward import load_model, resolve_hardware
from capt_ray.training.loop import WARMUP_FRACTION


class PaddedLoss(nn.Module):
    """The task's loss on a padded batch, with transformers' attention implementation."""

    def __init__(self, model: TaskModel):
        super().__init__()
        self.model = model

    def forward(self, examples: list[Example]) -> dict[str, Tensor]:
        tokens = pad_sequence([torch.tensor(example.tokens) for example in examples], batch_first=True).long().numpy()
        paths = [index * tokens.shape[1] + np.arange(len(example.tokens)) for index, example in enumerate(examples)]
        batch = Batch(np.arange(len(examples)), np.arange(len(examples)), paths, tokens)
        # With the default options, unweighted rows use every item of a catalogue this small as a negative.
        return {"loss": self.model(batch, examples, np.arange(len(self.model.catalogue))).mean()}


class PassthroughTrainer(Trainer):
    def _prepare_inputs(self, inputs: dict[str, object]) -> dict[str, object]:
        return inputs  # PaddedLoss creates the tensors on the device


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.end_times.append(time.perf_counter())


def time_transformers_trainer(
    initial_model: Path,
    rows: pa.Table,
    output_directory: Path,
    sampling_strategy: str,
    allocation: WorkerAllocation,
    epoch_count: int = 1,
) -> dict[str, float]:
    """Return `step_seconds` and `median_step_seconds`, as `capt_ray.train` does."""
    task = create_task([str(initial_model)], rows, None, TrainingOptions())
    options = resolve_training_defaults(TrainingOptions(attention="padded"), task)
    configure_process(allocation.thread_count)
    hardware = resolve_hardware(task, options, allocation.gpus_per_worker)
    model = load_model(task, task.sources[0], hardware, hardware.dtype)
    adapter_parameters = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    parameter_groups = [
        {"params": adapter_parameters, "lr": options.learning_rate},
        *model.get_head_parameter_groups(options),
    ]
    arguments = TrainingArguments(
        output_dir=str(output_directory / "trainer"),
        num_train_epochs=epoch_count,
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy=sampling_strategy,
        warmup_steps=WARMUP_FRACTION,
        max_grad_norm=options.max_grad_norm,
        bf16=hardware.dtype == torch.bfloat16,
        use_cpu=not allocation.gpus_per_worker,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
    )
    timer = StepTimer()
    trainer = PassthroughTrainer(
        PaddedLoss(model),
        arguments,
        data_collator=lambda batch: {"examples": [row["example"] for row in batch]},
        train_dataset=[{"input_ids": example.tokens, "example": example} for example in task.encoders[0](rows)],
        optimizers=(torch.optim.AdamW(parameter_groups, weight_decay=0.0, fused=True), None),
        callbacks=[timer],
    )
    start_time = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start_time
    model.save_weights(
        {name: parameter.detach() for name, parameter in get_trainable_parameters(model).items()}, output_directory
    )
    return {"step_seconds": seconds, "median_step_seconds": float(np.median(np.diff([start_time, *timer.end_times])))}


def run_on_worker[T](allocation: WorkerAllocation, function: Callable[..., T], *arguments: object) -> T:
    return ray.get(
        ray.remote(num_cpus=0, num_gpus=allocation.gpus_per_worker, max_calls=1)(lambda: function(*arguments)).remote()
    )


def load_workload(arguments: argparse.Namespace) -> Workload:
    row_count = arguments.rows + arguments.test_rows
    if not arguments.redial:
        return generate_conversations(np.random.default_rng(0), row_count)
    workload = load_redial(arguments.redial)
    if row_count > len(workload.rows):
        raise SystemExit(f"{arguments.redial} has only {len(workload.rows):,} rows")
    return workload


def measure_training(arguments: argparse.Namespace, scratch_directory: Path) -> harness.Results:
    workload = load_workload(arguments)
    rows = workload.rows[: arguments.rows]
    test_rows = workload.rows[-arguments.test_rows :]
    initial_model = scratch_directory / "start"
    allocation = allocate_workers(TrainingOptions(workers=1))
    run_on_worker(allocation, write_initial_model, arguments.model, workload, TrainingOptions(), initial_model)

    def is_included(name: str) -> bool:
        return name == "capt-ray" or not any(substring in name for substring in arguments.without)

    timings = {}
    for name, options in (("capt-ray", {}), ("capt-ray, tuned_layers 0.33", {"tuned_layers": 0.33})):
        if is_included(name):
            timings[name] = capt_ray.train(
                initial_model, rows, scratch_directory / name, epochs=1, workers=1, **options
            )
    for name, sampling_strategy in (("Trainer", "random"), ("Trainer, grouped by length", "group_by_length")):
        if is_included(name):
            timings[name] = run_on_worker(
                allocation,
                time_transformers_trainer,
                initial_model,
                rows,
                scratch_directory / name,
                sampling_strategy,
                allocation,
            )

    names = ["start", *timings]
    task = create_task([str(scratch_directory / name) for name in names], test_rows, None, InferenceOptions())
    with open_executor() as executor:
        evaluations, _ = run_evaluation(executor, task, {"test": open_rows(test_rows, "test")}, InferenceOptions())
    for name, evaluation in zip(names, evaluations, strict=True):
        metrics = evaluation["test"].compute_means()
        result = {"model": name, **{metric: metrics[metric] for metric in ("loss", "recall@10", "recall@50")}}
        if timing := timings.get(name):
            # On a GPU the total includes compiling the attention kernels, and the median step does not.
            speedup = timing["step_seconds"] / timings["capt-ray"]["step_seconds"]
            result |= {"seconds": timing["step_seconds"], "capt-ray is": speedup}
            result["median step"] = timing["median_step_seconds"]
        yield result


def main() -> None:
    parser = harness.create_parser(__doc__, default_model="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--redial", type=Path, help="the directory of ReDial's files; without it, rows are generated")
    parser.add_argument(
        "--without", nargs="+", default=[], help="exclude implementations whose name contains one of these"
    )
    parser.add_argument(
        "--rows", type=harness.parse_positive_int, default=960, help="training rows, from the start of the data"
    )
    parser.add_argument(
        "--test-rows", type=harness.parse_positive_int, default=500, help="test rows, from the end of the data"
    )
    harness.run_benchmark(parser, measure_training)


if __name__ == "__main__":
    main()
