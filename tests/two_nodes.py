"""An S3 server on loopback, and a second node for cluster/local.sh with a private filesystem mount."""

import json
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest
from pyarrow import fs

from benchmarks.cluster import find_free_ports

BUCKET = "runs"
UNSHARE_COMMAND = ["unshare", "--mount", "--map-root-user"]


def wrap_with_private_tmpfs(directory, command, size="64m"):
    """Return `command` wrapped to run in a mount namespace with an empty tmpfs of `size` at `directory`."""
    if subprocess.run([*UNSHARE_COMMAND, "true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    mount = shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", str(directory)])
    return [*UNSHARE_COMMAND, "sh", "-c", f'{mount} && exec "$@"', "sh", *map(str, command)]


@contextmanager
def start_process(command, log_path, **popen_options):
    """Yield the process of `command`, and kill it and its descendants on exit."""
    with log_path.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=file, **popen_options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for started_process in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    started_process.kill()
        process.wait()


@contextmanager
def start_s3_server(directory):
    """Yield the environment variables with the endpoint and credentials of the server."""
    key, secret = f"key{uuid.uuid4().hex}", f"secret/{uuid.uuid4().hex}"
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("s3", "master", "volume", "filer")
    port_options = [f"{service}.port{suffix}" for service in services for suffix in ("", ".grpc")]
    ports = dict(zip(port_options, find_free_ports(len(port_options)), strict=True))
    command = ["weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory}/s3.json", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += ["-master.raftHashicorp", *(f"-{name}={port}" for name, port in ports.items())]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with start_process(command, directory / "weed.log", cwd=directory) as server:
        filesystem = fs.S3FileSystem(
            access_key=key,
            secret_key=secret,
            endpoint_override=endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )
        while True:
            assert server.poll() is None, (directory / "weed.log").read_text()
            with suppress(OSError):
                filesystem.create_dir(BUCKET)
                with filesystem.open_output_stream(f"{BUCKET}/ready") as file:
                    file.write(b"x" * 10_000)
                break
            time.sleep(0.5)
        credentials = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        yield credentials | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def start_second_node(head_address, directory, hidden_directory, environment):
    """Start a node that cannot read `hidden_directory`, with separate working, temporary and cache directories."""
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HOME": str(directory / "cache"),
    }
    # Not under `directory`, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        command = wrap_with_private_tmpfs(
            hidden_directory, [sys.executable, __file__, head_address, temporary_directory]
        )
        log_path = directory / "node.log"
        with start_process(command, log_path, cwd=directory, env=environment | variables) as node:
            while "joined" not in log_path.read_text():
                assert node.poll() is None, log_path.read_text()
                time.sleep(0.5)
            yield


if __name__ == "__main__":
    # `ray start` joins only a cluster that listens beyond loopback.
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    ports = {"dashboard_agent_listen_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    resources = {"num_cpus": 2, "object_store_memory": 5 * 10**8, "labels": {"spot": "yes"}}
    Node(RayParams(gcs_address=sys.argv[1], temp_dir=sys.argv[2], **ports, **resources), head=False)
    print("joined", flush=True)
    signal.pause()
