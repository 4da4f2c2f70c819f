"""Jobs and drivers on a cluster from cluster/local.sh."""

import json
import os
import shutil
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pyarrow.parquet as pq
import pytest

from benchmarks.cluster import LOCAL_SCRIPT, build_submit_command, find_free_ports, start_local_cluster
from capt_ray.config.commands import COMMANDS
from capt_ray.errors import CaptRayError
from capt_ray.experiments.search_space import create_trial_config
from capt_ray.runtime import address
from capt_ray.runtime.connection import connect_to_ray
from capt_ray.storage.config_files import read_yaml
from tests import tiny
from tests.fake_hub import COMMIT, serve_fake_hub

REPOSITORY_ROOT = Path(__file__).parent.parent
DEFAULT_AGENT_PORT = 52365
# Connects once for each argument, as RAY_ADDRESS, and prints the niceness of a worker or the error.
DRIVER_SCRIPT = """
import logging, os, sys, ray
from capt_ray.errors import CaptRayError
from capt_ray.runtime.connection import connect_to_ray

logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("capt_ray").setLevel(logging.INFO)
for os.environ["RAY_ADDRESS"] in sys.argv[1:]:
    try:
        with connect_to_ray():
            print("niceness", ray.get(ray.remote(lambda: os.nice(0)).remote()))
    except CaptRayError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def hub():
    with serve_fake_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def head(hub, tmp_path_factory):
    """A cluster without a Hugging Face token, started while the default port of Ray's dashboard agent is in use."""
    home = tmp_path_factory.mktemp("home")
    excluded = ("RAY_AUTH", "RAY_worker_niceness", "PYTHONPATH", "HF_", "XDG_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded)}
    environment |= {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(home / "cache"), "no_proxy": "127.0.0.1"}
    with ExitStack() as stack:
        with suppress(OSError):  # another Ray instance has already bound it
            stack.enter_context(socket.create_server(("127.0.0.1", DEFAULT_AGENT_PORT)))
        # Not under `home`, since the paths of Ray's sockets must be short.
        environment["RAY_TMPDIR"] = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        dashboard = stack.enter_context(start_local_cluster(home / "cluster.log", environment))
        (ray_directory,) = Path(environment["RAY_TMPDIR"]).glob("ray-*")
        # Other tests run clusters too, among which RAY_ADDRESS=auto prefers the one in this directory.
        ray_directory.with_name("ray").symlink_to(ray_directory)
        yield SimpleNamespace(
            address=(ray_directory / "ray_current_cluster").read_text(),
            dashboard=dashboard,
            environment=environment,
            log_directory=ray_directory / "session_latest/logs",
        )


@pytest.fixture(scope="module")
def submit_job(head):
    """A function that runs the documented `ray job submit` command."""

    def run_submit_command(*arguments, working_directory=REPOSITORY_ROOT):
        command = [*build_submit_command(head.dashboard), *arguments]
        return subprocess.run(command, cwd=working_directory, env=head.environment, capture_output=True, text=True)

    return run_submit_command


def run_python(head, *arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=head.environment | variables, capture_output=True, text=True
    )


def run_driver(head, *addresses, preamble="", **variables):
    result = run_python(head, "-c", preamble + DRIVER_SCRIPT, *addresses, **variables)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_a_relative_output_directory_is_rejected(submit_job, llama, tmp_path):
    pq.write_table(tiny.make_text_rows(5), tmp_path / "rows.parquet")
    inputs = [f"target={llama}", f"proxy={llama}", f"data={tmp_path}/rows.parquet"]
    result = submit_job("python", "jobs/score.py", "jobs/score.yaml", *inputs, "out=runs/relative")
    assert result.returncode != 0
    assert "pass an absolute path" in result.stdout


@pytest.mark.slow
def test_adapt_as_a_ray_job(submit_job, llama, tmp_path):
    tiny.write_phase(tmp_path / "data")
    pq.write_table(tiny.make_items(), tmp_path / "items.parquet")
    inputs = [f"model={llama}", f"data={tmp_path}/data", f"items={tmp_path}/items.parquet"]
    result = submit_job("python", "jobs/adapt.py", "jobs/adapt.yaml", *inputs, f"out={tmp_path}/out")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Selected 12 of 40 rows" in result.stdout
    assert "started a local Ray" not in result.stdout
    assert json.loads((tmp_path / "out/metrics.json").read_text())["metrics"]["test"]["adapted"]["rows"] == 40


@pytest.mark.slow
def test_the_scoring_benchmark_as_a_ray_job(submit_job, llama, tmp_path):
    options = ["--no-peers", "--workloads=unrelated-texts", "--scale=0.1", "--repeats=1", f"--json={tmp_path}/out.json"]
    result = submit_job("python", "jobs/benchmark.py", "@jobs/benchmark.args", f"--model={llama}", *options)
    assert result.returncode == 0, result.stdout + result.stderr
    measurements = json.loads((tmp_path / "out.json").read_text())["results"]
    assert {measurement["order"] for measurement in measurements} == {"file", "shuffled"}


def test_the_local_cluster_requires_its_token(head):
    with pytest.raises(HTTPError, match="401"):
        build_opener(ProxyHandler({})).open(f"{head.dashboard}/api/jobs/")


def test_a_job_runs_on_its_cluster_although_another_was_started_later(head, submit_job, tmp_path):
    with start_local_cluster(tmp_path / "cluster.log", head.environment):
        result = submit_job("python", "-c", "import os; print('address', os.environ['RAY_ADDRESS'])")
    assert f"address {head.address}" in result.stdout.splitlines()


def test_pitfall_14_only_code_and_configs_are_uploaded(submit_job, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("capt_ray", "benchmarks", "jobs"):
        shutil.copytree(REPOSITORY_ROOT / name, checkout / name)
    for name in ("rows.parquet", "datasets/a.csv", "checkpoints/model.safetensors", "env/lib/a.so", ".git/objects/a"):
        (checkout / name).parent.mkdir(exist_ok=True, parents=True)
        with (checkout / name).open("w") as file:
            file.truncate(2**30)
    listing_script = "import os, capt_ray.cli; print(sorted(os.listdir()), capt_ray.__file__.startswith(os.getcwd()))"
    result = submit_job("python", "-c", listing_script, working_directory=checkout)
    assert "['benchmarks', 'capt_ray', 'jobs'] True" in result.stdout.splitlines(), result.stdout + result.stderr


def test_the_local_cluster_listens_on_no_fixed_port(head):
    (script_process,) = [
        child
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE
        and "--head" in child.cmdline()
        and child.environ().get("RAY_TMPDIR") == head.environment["RAY_TMPDIR"]
    ]
    ports = set()
    for process in script_process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            ports |= {server.laddr.port for server in process.net_connections() if server.status == psutil.CONN_LISTEN}
    assert int(head.address.partition(":")[2]) in ports
    assert ports.isdisjoint({DEFAULT_AGENT_PORT, 44217, 44227, *range(10001, 10100)})


@pytest.mark.parametrize("option", ["--port", "--dashboard-port"])
def test_the_local_cluster_fails_if_a_required_port_is_in_use(head, option):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        command = [LOCAL_SCRIPT, "--port=0", "--dashboard-port=0", option, str(port)]
        result = subprocess.run(command, env=head.environment, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"port {port}" in message and "Address already in use" in message and f"{option}=PORT" in message


def test_a_driver_connects_to_the_local_cluster_and_workers_keep_their_niceness(head):
    localhost = head.address.replace("127.0.0.1", "localhost")
    expected = []
    for resolved_address in (head.address, localhost, head.address):
        expected += [f"connecting to the Ray cluster at {resolved_address}", f"niceness {os.nice(0)}"]
    assert run_driver(head, head.address, localhost, "auto") == expected


@pytest.mark.parametrize("increment", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_workers_of_a_local_ray_instance_have_niceness_0_by_default(head, increment):
    variables = {"RAY_worker_niceness": str(increment)} if increment else {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        output = run_driver(head, "", RAY_TMPDIR=temporary_directory, **variables)
    assert output[-1] == f"niceness {min(19, os.nice(0) + increment)}"


def test_a_driver_reports_a_missing_or_incorrect_token(head, tmp_path):
    (missing_token_message,) = run_driver(head, head.address, HOME=str(tmp_path))
    assert missing_token_message.startswith(f"RAY_ADDRESS={head.address}: no authentication token found")
    (incorrect_token_message,) = run_driver(head, head.address, RAY_AUTH_TOKEN="incorrect")
    assert incorrect_token_message.startswith(
        f"RAY_ADDRESS={head.address}: the cluster rejected the authentication token"
    )


def test_a_driver_reports_a_version_mismatch(head):
    _, message = run_driver(head, head.address, preamble="import ray; ray.__version__ = '2.0.0'")
    assert message.startswith(f"RAY_ADDRESS={head.address}: Version mismatch") and "Ray: 2.0.0" in message


class RedisHandler(socketserver.StreamRequestHandler):
    def handle(self):
        if self.rfile.readline():
            self.wfile.write(b"-ERR unknown command 'PRI'\r\n")


def test_a_driver_reports_a_server_that_is_not_a_ray_head(head):
    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), RedisHandler) as redis,
        socket.create_server(("127.0.0.1", 0)) as unresponsive,
    ):
        threading.Thread(target=redis.serve_forever, daemon=True).start()
        expected = {
            head.dashboard.removeprefix("http://"): "is not a Ray head",
            f"127.0.0.1:{redis.server_address[1]}": "is not a Ray head",
            f"127.0.0.1:{unresponsive.getsockname()[1]}": f"did not respond within {address.TIMEOUT_SECONDS} s",
            f"127.0.0.1:{find_free_ports(1)[0]}": "Connection refused",
        }
        messages = run_driver(head, *expected)
        redis.shutdown()
    for message, (ray_address, cause) in zip(messages, expected.items(), strict=True):
        assert message.startswith(f"RAY_ADDRESS={ray_address}: ") and cause in message


@pytest.mark.parametrize(
    ("ray_address", "cause"),
    [
        ("http://127.0.0.1:8265", "a URL is for `ray job submit --address`"),
        ("ray://127.0.0.1:10001", "Ray Client is not supported"),
        *(
            (ray_address, "malformed address")
            for ray_address in ("127.0.0.1", ":6379", "localhost:port", "localhost:65536", "[:1")
        ),
    ],
)
def test_an_invalid_ray_address_is_rejected(monkeypatch, ray_address, cause):
    monkeypatch.setenv("RAY_ADDRESS", ray_address)
    with pytest.raises(CaptRayError) as raised, connect_to_ray():
        pass
    assert str(raised.value).startswith(f"RAY_ADDRESS={ray_address}: {cause}")


@pytest.fixture
def gated_hub(hub, head, tmp_path):
    """A hub with a model, an adapter and rows, none of which is in the cluster's cache."""
    shutil.rmtree(head.environment["HF_HOME"], ignore_errors=True)
    base, adapter = tmp_path / "models/base", Path(tiny.make_adapter_pair(tmp_path / "models")[0])
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "gated/base"}))
    tiny.write_phase(tmp_path / "data")
    pq.write_table(tiny.make_items(), tmp_path / "items.parquet")
    hub.repositories = {"gated/base": base, "gated/adapter": adapter, "gated/rows": tmp_path / "data"}
    hub.public_suffixes, hub.denied_paths = (), []
    return hub


def run_with_hub_token(head, hub, tmp_path, *arguments):
    """Run a driver with `HF_TOKEN` on a cluster without it, and return the names of the output and log files.

    Asserts that every download used the token, and that no file contains it.
    """
    variables = {"RAY_ADDRESS": head.address, "HF_TOKEN": hub.token, "HF_HOME": str(tmp_path / "driver-cache")}
    result = run_python(head, *arguments, **variables)
    assert result.returncode == 0, result.stderr
    assert hub.denied_paths == []
    assert list(Path(head.environment["HF_HOME"]).glob("hub/models--gated--base/snapshots/*/model.safetensors"))
    assert hub.token not in result.stdout + result.stderr
    files = [file for directory in (tmp_path, head.log_directory) for file in directory.rglob("*") if file.is_file()]
    assert [file for file in files if hub.token.encode() in file.read_bytes()] == []
    return {file.name for file in files}


def test_scoring_downloads_with_the_drivers_hub_token(head, gated_hub, tmp_path):
    inputs = ["target=gated/adapter", "proxy=gated/base", "data=hf://datasets/gated/rows/train.parquet"]
    options = [f"items={tmp_path}/items.parquet", f"out={tmp_path}/out", "actors=2"]
    file_names = run_with_hub_token(head, gated_hub, tmp_path, "jobs/score.py", "jobs/score.yaml", *inputs, *options)
    assert {"manifest.json", "raylet.out"} <= file_names


@pytest.mark.slow
def test_a_sweep_downloads_with_the_drivers_hub_token(head, gated_hub, tmp_path):
    inputs = ["model=gated/base", f"data={tmp_path}/data", f"items={tmp_path}/items.parquet"]
    options = [f"out={tmp_path}/out", "criterion=random", "search={budget: [0.3, 0.6]}", "concurrency=1"]
    file_names = run_with_hub_token(head, gated_hub, tmp_path, "jobs/sweep.py", "jobs/sweep.yaml", *inputs, *options)
    assert "tuner.pkl" in file_names


def test_a_denied_download_names_hf_token(head, gated_hub, tmp_path):
    script = """
import os, torch
from capt_ray.engine.model_source import find_model
from capt_ray.engine.weights import load_merged_model
from capt_ray.errors import InputError

for name, os.environ["HF_TOKEN"] in [("gated/adapter", ""), ("private/model", ""), ("gated/base", "hf_incorrect")]:
    try:
        source = find_model(name)
        print(source.token in repr(source))
        load_merged_model(source, torch.float32, needs_head=True)
    except InputError as error:
        print(error)
"""
    # Of gated/base, only the weights require the token.
    gated_hub.public_suffixes = ("base/revision/main", f"base/tree/{COMMIT}", "/config.json", "/generation_config.json")
    gated_hub.public_suffixes += tuple(
        f"base/resolve/{COMMIT}/{file.name}" for file in gated_hub.repositories["gated/base"].glob("token*")
    )
    result = run_python(head, "-c", script, HF_HOME=str(tmp_path / "driver-cache"))
    assert result.returncode == 0, result.stderr
    gated_error, private_error, is_token_in_repr, weights_error = result.stdout.splitlines()
    assert "gated or private, set HF_TOKEN" in gated_error and "gated or private, set HF_TOKEN" in private_error
    assert is_token_in_repr == "False"
    assert "cannot be loaded" in weights_error and "check that the token in HF_TOKEN has access" in weights_error


@pytest.mark.parametrize(
    "file",
    [*REPOSITORY_ROOT.glob("jobs/*/**/*.yaml"), *REPOSITORY_ROOT.glob("jobs/[as]*.yaml")],
    ids=lambda path: path.name,
)
def test_each_config_file_has_valid_options(file):
    command = file.stem if file.stem in COMMANDS else file.read_text().split()[2].rstrip(":,")
    config = COMMANDS[command].parse(read_yaml(file))
    for name, dimension in getattr(config, "search", {}).items():
        for value in dimension if isinstance(dimension, list) else (dimension["low"], dimension["high"]):
            assert getattr(create_trial_config(config, {name: value}), name) == value
