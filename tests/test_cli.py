import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.cluster import find_free_ports
from capt_ray.cli import parse_command_line, run_command
from capt_ray.config.commands import COMMANDS, SweepConfig
from tests import faults, tiny
from tests.two_nodes import wrap_with_private_tmpfs

SCORE = "score --target llama --proxy llama --out out --data"
ADAPT = "adapt run.yaml"
SWEEP = "sweep run.yaml"


@pytest.fixture
def workspace(tmp_path, monkeypatch, llama, bert):
    monkeypatch.chdir(tmp_path)
    for name, model in (
        ("llama", llama),
        ("bert", bert),
        ("pickled", llama),
        ("no-tokenizer", llama),
        ("truncated", llama),
    ):
        shutil.copytree(model, name)
    (tmp_path / "pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    os.truncate("truncated/model.safetensors", 5000)
    for file in (tmp_path / "no-tokenizer").glob("tokenizer*"):
        file.unlink()
    rows = tiny.make_recommendation_rows(10)
    (tmp_path / "phase").mkdir()
    (tmp_path / "texts").mkdir()
    tables = {
        "items": tiny.make_items(),
        "few-items": tiny.make_items(2),
        "rows": rows,
        "text": tiny.make_text_rows(10),
        "no-item": rows.drop_columns("item_id"),
        "no-response": tiny.make_text_rows(10).drop_columns("response"),
        "empty": rows[:0],
        "duplicate-id": pa.concat_tables([rows, rows[3:4]]),
        "existing-weight": rows.append_column("weight", pa.array([-1.0] * 10)),
        "bad-weight": rows.append_column("importance", [[1] * 10]).append_column("weight", [[-1] * 10]),
        **{
            f"phase/{split}": tiny.make_recommendation_rows(10, seed)
            for seed, split in enumerate(("train", "val", "test"))
        },
        **{f"texts/{split}": tiny.make_text_rows(10, seed) for seed, split in enumerate(("train", "val", "test"))},
    }
    for name, table in tables.items():
        pq.write_table(table, f"{name}.parquet")
    (tmp_path / "run.yaml").write_text("model: llama\ndata: phase\nitems: items.parquet\nout: out\n")
    (tmp_path / "duplicate-key.yaml").write_text("search:\n  tau: [0, 1]\n  tau: [0.5]\n")
    (tmp_path / "broken.yaml").write_text("model: [llama\n")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (f"{SCORE} no-item.parquet --items items.parquet", "no-item.parquet has no column 'item_id'"),
        (f"{SCORE} no-response.parquet", "no column 'response'"),
        (f"{SCORE} items.parquet", "Required: item_id with context"),
        (f"{SCORE} empty.parquet", "empty.parquet contains no rows"),
        (f"{SCORE} absent.parquet", "absent.parquet: no such file"),
        (f"{SCORE} rows.parquet", "'items' is required"),
        (f"{SCORE} rows.parquet --items few-items.parquet", "is not in the catalogue"),
        (f"{SCORE} duplicate-id.parquet", "column 'id' contains '003' more than once"),
        (f"{SCORE} existing-weight.parquet", "already has column 'weight'"),
        (f"{SCORE} text.parquet --out phase", "contains files that capt-ray did not write"),
        (f"{SCORE} text.parquet --max-length 9999", "(512 tokens)"),
        (f"{SCORE} text.parquet --proxy bert", "need a causal language model"),
        (f"{SCORE} text.parquet --proxy phase/typo", "typo: no such directory"),
        (f"{SCORE} text.parquet --proxy pickled", "safetensors only"),
        (f"{SCORE} text.parquet --proxy no-tokenizer", "no valid tokenizer"),
        (f"{SCORE} text.parquet --proxy truncated", "model.safetensors is corrupt"),
        ("predict --model llama --context caf\udce9", "is not UTF-8"),
        (f"{SCORE} text.parquet --actor 2", "unknown option 'actor'; did you mean 'actors'?"),
        ("score --target llama", "is required"),
        ("train --model llama", "--out"),
        (
            "train --model llama --data bad-weight.parquet --items items.parquet --out out",
            "column 'weight' must hold",
        ),
        ("train --model llama --data text.parquet --out llama", "overlaps model"),
        ("select rows.parquet --out out", "no column 'loss_target'"),
        ("predict --model llama --items items.parquet", "either 'context', or 'user', or 'data' and 'out'"),
        ("predict --model llama --items items.parquet --context red --exclude 0001,x", "'x' is not in the catalogue"),
        ("prepare netflix phase --out out", "the formats are table, redial"),
        ("prepare redial phase --out out", "lacks movies_with_mentions.csv"),
        ("prepare table rows.parquet text.parquet --out out", "put a glob in quotes"),
        ("prepare table rows.parquet --out out", "has no column 'time'"),
        ("export llama --out phase", "contains files that capt-ray did not write"),
        ("report llama", "must be the output directory of adapt, sweep or study"),
        (f"{ADAPT} bugdet=0.3", "unknown option 'bugdet'; did you mean 'budget'?"),
        (f"{ADAPT} budget=1", "ambiguous"),
        (f"{ADAPT} --budget 11", "exceeds the number of candidate rows"),
        (f"{ADAPT} tau=2", "tau='2'"),
        (f"{ADAPT} criterion=best", "criterion='best'"),
        (f"{ADAPT} offload=all", "requires zero_stage=3"),
        (f"{ADAPT} data=llama", "one set of train rows"),
        (f"{ADAPT} proxy_settings={{epoch:2}}", "unknown option"),
        (f"{ADAPT} out=s3://key:sec/ret@bucket/out", "the s3:// URI contains a password"),
        (f"{ADAPT} data=s3://bucket/data?secret_key=1", "the s3:// URI contains a password or query parameters"),
        ("adapt s3://key:12/secret@bucket/run.yaml", "the s3:// URI contains a password"),
        (SWEEP, "'search' is required"),
        (f"{SWEEP} search.bugdet=[2,3]", "did you mean 'budget'?"),
        (f"{SWEEP} search.budget=[2,11]", "exceeds the number of candidate rows"),
        (f"{SWEEP} search.tau=[0,2]", "tau=2"),
        (f"{SWEEP} search.tau=[]", "must be a list of values, or a range"),
        (f"{SWEEP} search.tau=null", "has no search dimensions"),
        (f"{SWEEP} --search tau=[0,1]", "must be a YAML mapping"),
        (f"{SWEEP} --search.tau [0,1]", "write --search.tau=VALUE"),
        (f"{SWEEP} search.trials=3", "belongs beside 'search'"),
        (f"{SWEEP} search.seed=[yes,no]", "must be a number"),
        (f"{SWEEP} search.tau.low=1 search.tau.high=0", "low must be less than high"),
        ("sweep duplicate-key.yaml", "key 'tau' occurs 2 times"),
        (f'{SWEEP} search.tau={{"low":0,"high":1,"log":true}}', "log: true requires a low above 0"),
        (f'{SWEEP} search.tau={{"low":0,"high":1}} searcher=grid', "takes only lists"),
        (f"{SWEEP} search.criterion=[capt,best]", "criterion='best'"),
        (f"{SWEEP} search.tau=[0,1] metric=auc", "the holdout set supports loss, recall@1"),
        (f"{SWEEP} search.max_length=[16,32]", "would change the losses"),
        (f"{SWEEP} search.zero_stage=[2,3]", "'zero_stage' can have no effect"),
        (f"{SWEEP} search.delta=[0,1] criterion=rho", "rho does not use δ"),
        (f"{SWEEP} search.budget=[2,3] recipe=full", "the full recipe selects nothing"),
        ("sweep model=llama data=texts out=out search.tau=[0,1]", "the text task has no negatives"),
        ("adapt broken.yaml", "broken.yaml is not valid YAML"),
        ("adapt model=llama", "is required"),
    ],
)
def test_invalid_input_is_rejected_in_two_lines_before_ray_or_model_loading(
    workspace, monkeypatch, capsys, command, expected_message
):
    for function_path in ("ray.init", "capt_ray.engine.backbone.load_base_model"):
        monkeypatch.setattr(function_path, lambda *_, **__: pytest.fail("Ray or a model was started before validation"))
    assert run_command(command.split()) == 2
    captured = capsys.readouterr()
    assert expected_message in captured.err
    assert len(captured.err.splitlines()) <= 2
    assert not captured.out
    assert not (workspace / "out").exists()


def test_nested_overrides_edit_the_search_space_and_choices_are_case_insensitive(workspace):
    with (workspace / "run.yaml").open("a") as file:
        file.write("batch-size: 4\nsearch: {budget: [0.1, 0.2], tau: [0, 1], seed: [0, 1]}\n")
    overrides = "search.budget=null search.tau=0.5 search.delta.low=0.1 search.delta.high=1 scheduler=ASHA tolerance=2%"
    config = SweepConfig.parse(parse_command_line([*SWEEP.split(), *overrides.split(), "--metric", "NDCG@10"])[2])
    assert config.search == {"tau": [0.5], "seed": [0, 1], "delta": {"low": 0.1, "high": 1}}
    assert (config.batch_size, config.scheduler, config.metric, config.tolerance) == (4, "asha", "ndcg@10", 0.02)


def test_repeated_list_option_is_concatenated():
    assert parse_command_line(["predict", "--model=m", "--exclude=a,b", "--exclude=c"])[2]["exclude"] == "a,b,c"
    assert (
        parse_command_line(["prepare", "table", "f", "--out=o", "--columns=time=a", "--columns=title=b"])[2]["columns"]
        == "time=a,title=b"
    )


def run_cli(*arguments):
    return subprocess.run([sys.executable, "-m", "capt_ray", *arguments], capture_output=True, text=True, check=True)


def test_command_starts_a_local_ray_instance_and_prints_only_the_result_on_stdout(workspace):
    process = run_cli(*SCORE.split(), "text.parquet", "--json")
    assert json.loads(process.stdout)["rows"] == 10
    assert [line.split()[0] for line in process.stderr.splitlines()] == ["started", "llama", "score:"]
    assert "llama runs on a prefix tree" in process.stderr
    assert run_cli("select", "out", "--budget", "40%", "--out", "selected").stdout.startswith("Selected 4 of 10 rows")


@pytest.mark.parametrize(
    ("command", "signal_number", "exit_code", "message"),
    [
        ("train --model llama --data text.parquet --out out", signal.SIGINT, 130, "interrupted"),
        tiny.slow_param("train --model llama --data text.parquet --out out", signal.SIGTERM, 143, "terminated"),
        tiny.slow_param(f"{SWEEP} recipe=full search.seed=[0,1]", signal.SIGINT, 130, "interrupted"),
    ],
)
def test_signal_during_training_is_reported_and_leaves_no_process_or_complete_output(
    workspace, command, signal_number, exit_code, message
):
    arguments = [sys.executable, "-m", "capt_ray", *command.split(), "epochs=1000000", "checkpoint_seconds=0"]
    # A process started by a background shell ignores SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint) as process:
        try:
            while not list(workspace.glob("out/**/state.json")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.2)
            children = process.children(recursive=True)
            process.send_signal(signal_number)
            assert process.wait(60) == exit_code
            stderr = process.stderr.read()
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
    assert stderr.splitlines()[-1] == f"capt-ray: {message}"
    assert "Traceback" not in stderr
    _, surviving_children = psutil.wait_procs(children, timeout=10)
    assert not [child for child in surviving_children if child.status() != psutil.STATUS_ZOMBIE]
    assert not [path for path in workspace.glob("out/**/manifest.json") if json.loads(path.read_text())["complete"]]
    assert not list(workspace.glob("out/**/lease@*"))


@pytest.mark.parametrize(
    "command", [f"{SCORE} many.parquet", tiny.slow_param("train --model llama --data text.parquet --out out")]
)
def test_full_disk_is_reported_and_leaves_no_partial_output(workspace, command):
    pq.write_table(faults.make_distinct_rows(1000), "many.parquet")
    (workspace / "out").mkdir()
    script = ["sh", "-c", '"$@"; status=$?; ls out; exit $status', "sh", sys.executable, "-m", "capt_ray"]
    process = subprocess.run(
        wrap_with_private_tmpfs("out", [*script, *command.split()], size="40k"), capture_output=True, text=True
    )
    assert (process.returncode, process.stdout) == (1, "")
    assert "No space left on device" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


def load_documented_options(command):
    """Return the options in the tables of docs/settings.md whose heading contains `command`."""
    sections = (Path(__file__).parent.parent / "docs/settings.md").read_text().split("\n## ")[1:]
    tables = (section for section in sections if command in section.partition("\n")[0].split(", "))
    return {name for table in tables for name in re.findall(r"(?m)^\| `(\w+)` \|", table)}


def parse_help(command, capsys):
    """Return the names that `capt-ray COMMAND --help` lists, by heading."""
    with pytest.raises(SystemExit, match="0"):
        run_command([command, "--help"])
    sections = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out)
    return {heading: re.findall(r"(?m)^  (?:--)?(\w[\w-]*)", body) for heading, body in sections}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_documented_option_once_in_short_groups(command, capsys):
    groups = parse_help(command, capsys)
    options = [name.replace("-", "_") for names in groups.values() for name in names if name not in ("json", "config")]
    assert sorted(options) == sorted(load_documented_options(command)) == sorted(COMMANDS[command].model_fields)
    assert max(map(len, groups.values())) <= 12


def test_help_groups_options_by_topic(capsys):
    groups = parse_help("adapt", capsys)
    assert groups["inputs and outputs"][:3] == ["model", "data", "out"]
    assert {"criterion", "budget", "delta"} <= set(groups["row selection"])
    assert {"workers", "zero-stage", "offload"} <= set(groups["distributed training"])


def test_help_imports_no_slow_dependencies():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "capt_ray", "--help"], capture_output=True, text=True
    )
    assert "adapt" in process.stdout
    assert not {"torch", "ray", "pyarrow", "numpy"} & set(process.stderr.split())


def test_unreachable_hub_is_reported_in_one_line(tmp_path):
    hub_environment = {"HF_ENDPOINT": f"http://127.0.0.1:{find_free_ports(1)[0]}", "HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-m", "capt_ray", "select", "hf://datasets/a/b/rows.parquet", "--out", tmp_path]
    process = subprocess.run(command, env=os.environ | hub_environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "Hugging Face cannot be reached" in process.stderr
