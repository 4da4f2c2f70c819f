"""Generated inputs, options and runners for every combination of task, command and interface."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import capt_ray
from benchmarks.cluster import build_submit_command, start_local_cluster
from benchmarks.harness import build_python_arguments
from benchmarks.models import SMALL_VOCABULARY_SIZE, write_tokenizer
from benchmarks.workloads import WORDS
from capt_ray.data.writers import write_table
from capt_ray.runtime.connection import connect_to_ray
from capt_ray.storage.location import Location

TASKS = ("recommend", "preference", "text")
INTERFACES = ("cli", "python", "job")
# The (case, task) pairs that are unsupported, with a fragment of the error message.
EXPECTED_ERRORS = {
    ("predict-rows", "text"): "predict ranks items",
    ("predict-context", "text"): "predict ranks items",
    ("predict-context", "preference"): "is a preference model: use predict --user",
    ("predict-user", "text"): "option 'user' requires a preference model",
    ("predict-user", "recommend"): "option 'user' requires a preference model",
    ("forget", "text"): "has no retrieval memory",
    ("forget", "preference"): "has no retrieval memory",
    ("study-models", "text"): "option 'models' is for preference rows",
    ("study-models", "recommend"): "option 'models' is for preference rows",
}
EVENTS_PER_USER = 40
OptionValues = dict[str, object]


class CommandResult(NamedTuple):
    is_success: bool
    output: str
    """The summary, or the error message."""


def write_inputs(
    directory: Path, task: str, row_count: int, item_count: int = 100, vocabulary_size: int = SMALL_VOCABULARY_SIZE
) -> None:
    """Write a model of negligible cost, a catalogue, a phase with `row_count` training rows, and those as a CSV log."""
    write_tokenizer(directory / "model")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary_size, **sizes)).save_pretrained(directory / "model")
    rng = np.random.default_rng(0)
    item_ids = np.arange(item_count).astype(str)

    def generate_texts(size: int) -> pa.Array:
        return pa.array(" ".join(WORDS[indices]) for indices in rng.integers(len(WORDS), size=(size, 30)))

    def generate_rows(size: int, first_id: int) -> pa.Table:
        row_ids = first_id + np.arange(size)
        columns = {"id": row_ids, "time": pa.array(10**9 + 600 * row_ids, pa.timestamp("s"))}
        if task == "text":
            return pa.table(columns | {"prompt": generate_texts(size), "response": generate_texts(size)})
        columns["item_id"] = rng.choice(item_ids, size)
        if task == "recommend":
            return pa.table(columns | {"context": generate_texts(size)})
        user_ids = rng.integers(max(10, row_count // EVENTS_PER_USER), size=size)
        return pa.table(columns | {"user_id": user_ids, "label": rng.integers(2, size=size)})

    evaluation_row_count = max(20, row_count // 8)
    splits = {
        "train": generate_rows(row_count, 0),
        "val": generate_rows(evaluation_row_count, row_count),
        "test": generate_rows(evaluation_row_count, row_count + evaluation_row_count),
    }
    for split, table in splits.items():
        write_table(table, Location.from_path(directory / f"phase/{split}.parquet"))
    write_table(pa.table({"item_id": item_ids, "title": item_ids}), Location.from_path(directory / "items.parquet"))
    log = splits["train"]
    pyarrow.csv.write_csv(log.set_column(1, "Date", pc.strftime(log["time"], "%d %b %Y %H:%M")), directory / "log.csv")


def build_cases(directory: Path, task: str) -> dict[str, tuple[str, OptionValues]]:
    """Return (command, options) by case name, in dependency order."""
    model = directory / "model"
    phase = directory / "phase"
    catalogue_options: OptionValues = {} if task == "text" else {"items": directory / "items.parquet"}
    data_options = {"data": phase / "train.parquet", **catalogue_options}
    update_options = {"model": model, "data": phase, **catalogue_options, "epochs": 1, "val_epochs": 1}
    prepare_options = {"format": "table", "path": directory / "log.csv", "columns": "time=Date", "task": task}
    if task == "preference":
        prepare_options["least_events"] = 1
    drift_options = {"data": directory / "prepared", "models": "stream", "epochs": 1}
    return {
        "prepare": ("prepare", prepare_options | {"out": directory / "prepared"}),
        "train": ("train", {"model": model, **data_options, "epochs": 1, "out": directory / "trained"}),
        "score": ("score", {"target": model, "proxy": model, **data_options, "out": directory / "scores"}),
        "select": ("select", {"scores": directory / "scores", "out": directory / "selected"}),
        "evaluate": ("evaluate", {"model": model, **data_options}),
        "predict-rows": ("predict", {"model": model, **data_options, "out": directory / "predictions"}),
        "predict-context": ("predict", {"model": directory / "trained", "context": "A dark winter story"}),
        "predict-user": ("predict", {"model": directory / "trained", "user": "1", "history": data_options["data"]}),
        "adapt": ("adapt", update_options | {"out": directory / "run"}),
        "report": ("report", {"run": directory / "run"}),
        "export-model": ("export", {"source": directory / "run", "out": directory / "exported"}),
        "export-rows": ("export", {"source": directory / "run", "out": directory / "selected.jsonl"}),
        "forget": ("forget", {"model": directory / "trained", "users": "nobody", "out": directory / "redacted"}),
        "sweep": ("sweep", update_options | {"search": "{budget: [0.1, 0.3]}", "out": directory / "sweep"}),
        "study-methods": ("study", update_options | {"methods": "random", "seeds": 0, "out": directory / "study"}),
        "study-models": ("study", {"model": model, **catalogue_options, **drift_options, "out": directory / "drift"}),
    }


@contextmanager
def open_runner(
    interface: str, scratch_directory: Path, environment: Mapping[str, str] | None = None
) -> Iterator[Callable[[str, OptionValues], CommandResult]]:
    """Yield a function that runs a command through `interface`.

    With `python` all commands share one Ray session, and with `job` one local cluster, which is started in advance.
    """
    if interface == "python":
        with connect_to_ray():
            yield _run_function
    elif interface == "job":
        with start_local_cluster(scratch_directory / "cluster.log", environment) as address:
            yield partial(_run_process, [*build_submit_command(address), "python"], environment)
    else:
        yield partial(_run_process, [sys.executable], environment)


def _run_function(command: str, options: OptionValues) -> CommandResult:
    try:
        return CommandResult(True, getattr(capt_ray, command)(**options).summary)
    except capt_ray.InputError as error:
        return CommandResult(False, str(error))


def _run_process(
    python_command: list[str], environment: Mapping[str, str] | None, command: str, options: OptionValues
) -> CommandResult:
    arguments = [*python_command, *build_python_arguments(command, options)]
    repository_root = Path(__file__).parent.parent
    process = subprocess.run(arguments, cwd=repository_root, env=environment, capture_output=True, text=True)
    if process.returncode:
        return CommandResult(False, process.stdout + process.stderr)
    return CommandResult(True, process.stdout)
