"""Jobs on two nodes whose only shared storage is a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import capt_ray
from benchmarks.cluster import build_submit_command, find_free_ports, start_local_cluster
from capt_ray.engine.model_source import find_model
from capt_ray.storage.artifacts import ArtifactWriter
from capt_ray.storage.config_files import read_yaml
from capt_ray.storage.location import Location
from tests import faults, tiny
from tests.two_nodes import BUCKET, start_s3_server, start_second_node

pytestmark = [pytest.mark.skipif(not shutil.which("weed"), reason="needs make s3-server"), pytest.mark.timeout(300)]
REPOSITORY_ROOT = Path(__file__).parent.parent
BUCKET_URI = f"s3://{BUCKET}"


def upload_directory(directory, uri):
    for name in Location.from_path(directory).list_files():
        (Location.from_path(directory) / name).copy_to(Location.from_path(uri) / name)


@pytest.fixture(scope="module")
def s3_environment(tmp_path_factory, llama, other_llama):
    directory = tmp_path_factory.mktemp("s3")
    cache_patch = mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", str(directory / "cache"))
    with start_s3_server(directory) as environment, mock.patch.dict(os.environ, environment), cache_patch:
        input_directory = tmp_path_factory.mktemp("inputs")
        tiny.write_phase(input_directory / "phase 1")
        pq.write_table(tiny.make_items(), input_directory / "items.parquet")
        pq.write_table(faults.make_distinct_rows(2000), input_directory / "texts.parquet")
        for source, name in ((input_directory, "data"), (llama, "llama"), (other_llama, "other")):
            upload_directory(source, f"{BUCKET_URI}/{name}")
        yield environment


@pytest.fixture(scope="module")
def nodes(s3_environment, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    head_only_directory = tmp_path_factory.mktemp("head-only")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    environment |= {"HOME": str(home), "HF_HOME": str(home / "cache")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    (port,) = find_free_ports(1)

    def submit_job(*arguments):
        command = [*build_submit_command(dashboard), "python", *map(str, arguments)]
        return subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)

    with (
        start_local_cluster(home / "cluster.log", environment, f"--port={port}", "--num-cpus=2") as dashboard,
        start_second_node(f"127.0.0.1:{port}", tmp_path_factory.mktemp("node"), head_only_directory, environment),
    ):
        yield SimpleNamespace(submit_job=submit_job, head_only_directory=head_only_directory)


@pytest.mark.slow
def test_a_sweep_runs_on_both_nodes_from_s3_to_s3_and_writes_no_credential(s3_environment, nodes):
    paths = [
        f"model={BUCKET_URI}/llama",
        f"data={BUCKET_URI}/data/phase 1",
        f"items={BUCKET_URI}/data/items.parquet",
        f"out={BUCKET_URI}/sweep",
    ]
    options = ["search={criterion: [capt, maxloss]}", "concurrency=2", "proxy_settings.workers=2", "block_rows=10"]
    process = nodes.submit_job("jobs/sweep.py", "jobs/sweep.yaml", *paths, *options, "actors=2", "dtype=float32")
    assert process.returncode == 0, process.stdout + process.stderr
    out = Location.from_path(f"{BUCKET_URI}/sweep")
    result = (out / "metrics.json").read_json()
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * 2
    assert result["best"]["check"]["loss"] == pytest.approx(result["metrics"]["check"]["adapted"]["loss"], rel=1e-4)
    assert result["model"] == f"{BUCKET_URI}/sweep/model"
    assert read_yaml(result["best_config"])["data"] == f"{BUCKET_URI}/data/phase 1"
    assert len(capt_ray.predict(result["model"], context="red film")["recommendations"]) == 10

    output_files = {name: (out / name).read_bytes() for name in out.list_files()}
    assert any("tfevents" in name for name in output_files)
    assert not [name for name in output_files if ".capt-ray-partial" in name]
    for secret in (s3_environment["AWS_ACCESS_KEY_ID"], s3_environment["AWS_SECRET_ACCESS_KEY"]):
        assert secret not in process.stdout + process.stderr
        assert not [name for name, content in output_files.items() if secret.encode() in content]


def test_a_path_that_a_node_cannot_access_is_rejected(nodes):
    models = [f"target={BUCKET_URI}/llama", f"proxy={BUCKET_URI}/other", f"data={BUCKET_URI}/data/texts.parquet"]
    process = nodes.submit_job("jobs/score.py", "jobs/score.yaml", *models, f"out={nodes.head_only_directory}/out")
    assert process.returncode != 0
    assert f"{nodes.head_only_directory}/out is local to the driver's node" in process.stdout
    assert "Traceback" not in process.stdout


def test_every_row_is_scored_once_after_permanent_node_loss(nodes, llama, tmp_path):
    paths = [f"{BUCKET_URI}/llama", f"{BUCKET_URI}/other", f"{BUCKET_URI}/data/texts.parquet", f"{BUCKET_URI}/scores"]
    process = nodes.submit_job("-m", "tests.faults", tmp_path, *paths, "node", 400, 2)
    assert process.returncode == 0, process.stdout + process.stderr
    assert (tmp_path / "killed").exists()
    assert faults.count_processed_rows(tmp_path) <= 2200
    out = Location.from_path(paths[-1])
    rows = faults.make_distinct_rows(2000)
    scores = faults.read_scores(out.path, out.filesystem)
    assert scores["id"] == rows["id"]
    np.testing.assert_allclose(scores["loss_target"], tiny.compute_losses_in_process(llama, rows), rtol=1e-4)


def test_two_runs_cannot_write_one_prefix(s3_environment):
    first_writer, second_writer = (
        ArtifactWriter(f"{BUCKET_URI}/contested", "score", {}, {"run": run_index}) for run_index in (1, 2)
    )
    with first_writer.open_staging_directory() as staging_directory:
        (staging_directory / "rows/a.json").write_json(1)
        with pytest.raises(capt_ray.InputError, match="another run"), second_writer.open_staging_directory():
            pass
        first_writer.commit({})
    assert list(Location.from_path(f"{BUCKET_URI}/contested").list_files()) == ["manifest.json", "rows/a.json"]


def test_replacing_a_remote_model_invalidates_its_cached_copy(s3_environment, llama, other_llama, tmp_path):
    upload_directory(llama, f"{BUCKET_URI}/changing")
    assert find_model(f"{BUCKET_URI}/changing").fingerprint == find_model(llama).fingerprint
    upload_directory(tiny.make_model(tmp_path, seed=1, num_hidden_layers=3), f"{BUCKET_URI}/changing")
    assert find_model(f"{BUCKET_URI}/changing").fingerprint == find_model(str(tmp_path)).fingerprint


def test_a_file_too_large_for_one_copy_request_is_still_moved(s3_environment, monkeypatch):
    monkeypatch.setattr("capt_ray.storage.location.MAX_REMOTE_MOVE_BYTES", 3)
    source, target = Location.from_path(f"{BUCKET_URI}/large/a"), Location.from_path(f"{BUCKET_URI}/large/b")
    source.write_json("more than three bytes")
    source.move_to(target)
    assert (json.loads(target.read_bytes()), source.is_file()) == ("more than three bytes", False)


def test_an_access_denied_error_is_one_line(s3_environment):
    command = [
        sys.executable,
        "-m",
        "capt_ray",
        "select",
        f"{BUCKET_URI}/data/texts.parquet",
        "--out",
        f"{BUCKET_URI}/selected",
    ]
    process = subprocess.run(
        command, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, capture_output=True, text=True
    )
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert "ACCESS_DENIED" in process.stderr
