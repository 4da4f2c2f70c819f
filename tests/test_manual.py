"""Test the examples and links in the README and docs/, with synthetic input files and tiny models."""

import json
import re
import shutil
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import capt_ray
from capt_ray.cli import parse_command_line
from capt_ray.config.commands import COMMANDS
from tests import tiny
from tests.likes import make_events
from tests.manual import ROOT, find_code_blocks, parse_commands, read_example_file, run_examples

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# These pages run in this order, in one directory. Pages that need a cluster or public data are only parsed.
WALKTHROUGH_PAGES = [
    "README.md",
    "docs/data.md",
    "docs/commands.md",
    "docs/outputs.md",
    "docs/serving.md",
    "docs/memory.md",
]


def write_walkthrough_inputs():
    """Write the input files that `WALKTHROUGH_PAGES` refer to into the working directory."""
    dates = [date(2024, 1, 1) + timedelta(days=index) for index in range(200)]
    titles = [f"{tiny.WORDS[index % 7]} film" for index in range(200)]
    chats = pd.DataFrame(
        {
            "Date": [f"{day:%d/%m/%Y}" for day in dates],
            "Chat": [f"{title[:3]} {index}" for index, title in enumerate(titles)],
            "Film": titles,
        }
    )
    chats.to_csv("chats.csv", index=False)

    user_messages = chats.assign(From="User", Film="")
    assistant_messages = chats.assign(From="Bot")
    messages = pd.concat([user_messages, assistant_messages]).rename(columns={"Chat": "Message"})
    messages.to_csv("messages.csv", index_label="Thread")

    Path("ratings").mkdir()
    ratings = pd.DataFrame(
        [(index % 40, index % 7, 10**9 + index) for index in range(200)], columns=["userId", "movieId", "timestamp"]
    )
    ratings.to_csv("ratings/2001.csv.gz", index=False)
    pd.DataFrame({"movieId": range(7), "title": titles[:7], "genres": "war"}).to_csv("films.csv", index=False)

    instructions = [json.dumps({"instruction": "red", "output": title}) for title in titles[:20]]
    Path("chats.jsonl").write_text("\n".join(instructions))


def get_heading_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def plugin_files(tmp_path, monkeypatch):
    """Change to a directory that contains the plugins of docs/extending.md and their input, `access.log`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    for file_name in ("access_log.py", "two_towers.py", "my_criteria.py"):
        Path(file_name).write_text(read_example_file(file_name))
    dates = (date(2024, 1, 1) + timedelta(days=index) for index in range(220))
    lines = [
        f"[{day} 14:30] u{index % 20} GET /films/{tiny.WORDS[index % 13]} film\n" for index, day in enumerate(dates)
    ]
    Path("access.log").write_text("".join([*lines, "[2025-01-01 00:00] u1 GET /health\n"]))


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_preference_examples_run(tmp_path, monkeypatch, bert, llama):
    monkeypatch.chdir(tmp_path)
    ratings = make_events(3000, user_count=30).to_pandas().set_axis(["User", "Film", "Date", "Stars"], axis=1)
    ratings.assign(Stars=2 + 3 * ratings["Stars"]).to_csv("stars.csv", index=False)
    run_examples(["docs/preference.md"], bert, llama)
    assert pq.read_table("runs/probabilities/rows")["probability"].to_numpy().std() > 0.05


@pytest.mark.usefixtures("plugin_files")
def test_custom_format_reads_files_and_archives_and_reports_errors():
    assert capt_ray.prepare("access_log:read", "access.log", "data")["rows"] == 200
    first_row = pq.read_table("data/phase-0/train.parquet").to_pylist()[0]
    assert (first_row["user_id"], first_row["context"], first_row["item_id"]) == ("u0", "red film", "old film")
    shutil.make_archive("logs", "zip", ".", "access.log")
    assert capt_ray.prepare("access_log:read", "logs.zip", "data")["rows"] == 200
    expected_errors = {
        "access_log:read": r"FileNotFoundError.*in access_log.py, line 7",
        "builtins:len": "not int",
        "access_log.py:read": "omit .py",
    }
    for reader, expected_error in expected_errors.items():
        with pytest.raises(capt_ray.InputError, match=expected_error):
            capt_ray.prepare(reader, "missing.log", "other")


@pytest.mark.slow
@pytest.mark.usefixtures("plugin_files")
def test_plugin_examples_run():
    """Use a subprocess, so that its local Ray instance starts in the directory that contains the plugins."""
    encoder_path = tiny.make_model(Path("bert").absolute(), "bert")
    script = f"from tests.manual import run_examples; run_examples(['docs/extending.md'], {encoder_path!r}, '')"
    subprocess.run([sys.executable, "-c", script], check=True)
    selection = json.loads(Path("runs/towers-update/metrics.json").read_text())["stages"]["selected"]
    assert (selection["criterion"], selection["rows"]) == ("my_criteria:learnable", 24)
    assert json.loads(Path("runs/towers-update/model/recommender.json").read_text())["name"] == "two_towers:TwoTowers"


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_walkthrough_examples_run_in_order(tmp_path, monkeypatch, bert, llama):
    monkeypatch.chdir(tmp_path)
    write_walkthrough_inputs()
    run_examples(WALKTHROUGH_PAGES, bert, llama)
    assert "full fine-tuning took" in Path("runs/update/report.html").read_text()
    assert "Which hyperparameters were best?" in Path("runs/sweep/report.html").read_text()
    assert len(pq.read_table("selected.parquet")) == 24
    assert len(Path("selected.jsonl").read_text().splitlines()) == 6


def test_readme_introduction_shows_commands_that_the_walkthrough_runs():
    commands = {"shell": [], "sh": [], "python": []}
    for language, code in find_code_blocks((ROOT / "README.md").read_text()):
        commands[language] += parse_commands(code)
    assert commands["shell"]
    assert [arguments for arguments in commands["shell"] if arguments not in commands["sh"]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_commands_use_existing_options(page):
    for language, code in find_code_blocks(page.read_text()):
        if language == "python":
            continue
        for arguments in parse_commands(code):
            command, _, options = parse_command_line(
                [argument for argument in arguments if not argument.endswith(".yaml")]
            )
            assert options.keys() <= COMMANDS[command].model_fields.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text()):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        if anchor:
            assert anchor in get_heading_anchors(target), link
