"""Checks of the files in cluster/ that do not require a running cluster."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parent.parent
CLUSTER = ROOT / "cluster"
FILES = ["Dockerfile", "aws.yaml", "gcp.yaml", "rayjob.yaml", "slurm.sbatch"]

# Stubs of the commands that slurm.sbatch calls. `ray start` logs its pid and environment, and then blocks.
COMMAND_STUBS = {
    "scontrol": "printf '%s\\n' first second third",
    "srun": 'echo "$*" >> srun.log; while [[ $1 == --* ]]; do shift; done; [[ $1 == rm ]] || exec "$@"',
    "ray": """
        [[ $1 == start ]] || exec test -s nodes.log
        [[ -z $BROKEN ]] || exit 1
        echo "$$ $RAY_AUTH_MODE $RAY_AUTH_TOKEN $RAY_USAGE_STATS_ENABLED $RAY_worker_niceness" >> nodes.log
        exec /bin/sleep 20""",
    "python": "[[ $(wc -l < nodes.log) -eq 3 ]]",
    "sleep": "exec /bin/sleep 0.02",
}


@pytest.fixture(params=["aws", "gcp"])
def cloud_config(request):
    """The autoscaler config with Ray's defaults applied, since those defaults would expose the dashboard."""
    return prepare_config(yaml.safe_load((CLUSTER / f"{request.param}.yaml").read_text()))


@pytest.fixture
def kubernetes_specs():
    return {
        resource["kind"]: resource["spec"]
        for resource in yaml.safe_load_all(read_without_comments("rayjob.yaml"))
        if "spec" in resource
    }


@pytest.fixture
def run_sbatch(tmp_path):
    for name, body in COMMAND_STUBS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm_variables = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "nodes", "CAPT_HEAD_IP": "127.0.0.1"}

    def run_script(*command, **variables):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **slurm_variables, **variables}
        script = ["bash", CLUSTER / "slurm.sbatch", *command]
        return subprocess.run(script, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=15)

    return run_script


def read_without_comments(name):
    return re.sub(r"(?m)(^|\s)#.*", "", (CLUSTER / name).read_text())


@pytest.mark.parametrize("name", FILES)
def test_no_file_contains_a_secret_or_disables_authentication(name):
    assert not re.search(
        r"RAY_AUTH_TOKEN(?!=\$\(| RAY_)|(?i:secret_access_key|private.key)|[0-9a-f]{32}", read_without_comments(name)
    )
    assert set(re.findall(r"RAY_AUTH_MODE\W+(?:value\W+)?(\w+)", read_without_comments(name))) <= {"token"}


def test_cloud_config_matches_the_ray_schema_and_its_commands_parse(cloud_config):
    validate_config(cloud_config)
    commands = [command for key, value in cloud_config.items() if key.endswith("_commands") for command in value]
    subprocess.run(["bash", "-n"], input="\n".join(commands), text=True, check=True)
    assert not any("pip install" in command for command in commands)


def test_cloud_requires_a_token_and_keeps_the_dashboard_on_loopback(cloud_config):
    assert cloud_config["auth_mode"] == "token"
    assert {"--env RAY_AUTH_MODE=token", "--env RAY_USAGE_STATS_ENABLED=0"} <= set(
        cloud_config["docker"]["run_options"]
    )
    head = " ".join(cloud_config["head_start_ray_commands"])
    assert re.findall(r"--dashboard-host[= ](\S+)", head) == ["127.0.0.1"]
    assert "--disable-usage-stats" in head


def test_cloud_has_an_on_demand_head_without_tasks_and_spot_workers_from_zero(cloud_config):
    head, gpu = (cloud_config["available_node_types"][name] for name in (cloud_config["head_node_type"], "gpu"))
    assert head["resources"] == {"CPU": 0}
    assert "--num-cpus=0" in cloud_config["head_start_ray_commands"][-1]
    assert gpu["min_workers"] == 0 and gpu["resources"]["GPU"] > 0
    assert ["spot" in str(node["node_config"]).lower() for node in (head, gpu)] == [False, True]
    assert all({"IamInstanceProfile", "serviceAccounts"} & set(node["node_config"]) for node in (head, gpu))


def test_rayjob_requires_a_token_and_uses_the_pinned_ray_version(kubernetes_specs):
    cluster = kubernetes_specs["RayJob"]["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_rayjob_gives_the_head_an_optional_hub_token(kubernetes_specs):
    (container,) = kubernetes_specs["RayJob"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    reference = {"secretKeyRef": {"name": "huggingface", "key": "token", "optional": True}}
    assert {"name": "HF_TOKEN", "valueFrom": reference} in container["env"]


def test_rayjob_allows_ingress_only_from_its_pods_and_the_operator(kubernetes_specs):
    job = kubernetes_specs["RayJob"]
    policy = kubernetes_specs["NetworkPolicy"]
    head = job["rayClusterSpec"]["headGroupSpec"]
    workers = job["rayClusterSpec"]["workerGroupSpecs"]
    assert head["serviceType"] == "ClusterIP" and not head["enableIngress"]
    for pod in [job["submitterPodTemplate"], *(group["template"] for group in [head, *workers])]:
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        assert not pod["spec"].get("hostNetwork")
        assert {"name": "RAY_USAGE_STATS_ENABLED", "value": "0"} in pod["spec"]["containers"][0]["env"]
    internal_rule, operator_rule = policy["ingress"]
    assert policy["policyTypes"] == ["Ingress"]
    assert internal_rule == {"from": [{"podSelector": policy["podSelector"]}]}
    (peer,) = operator_rule["from"]  # as two peers, either selector alone would admit a pod
    assert peer["namespaceSelector"]["matchLabels"] and peer["podSelector"]["matchLabels"]
    assert operator_rule["ports"] == [{"protocol": "TCP", "port": 8265}]


def test_image_is_not_root_requires_a_token_and_copies_only_allowlisted_paths():
    dockerfile = read_without_comments("Dockerfile")
    assert re.findall(r"(?m)^(?:ARG UID=|USER )(\S+)", dockerfile) == ["1000", "$UID"]
    assert {"RAY_AUTH_MODE=token", "RAY_USAGE_STATS_ENABLED=0"} <= set(dockerfile.split())
    copied_paths = {source for line in re.findall(r"(?m)^COPY (.*)", dockerfile) for source in line.split()[:-1]}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules and copied_paths == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / source).exists() for source in copied_paths)


def test_slurm_script_parses():
    subprocess.run(["bash", "-n", CLUSTER / "slurm.sbatch"], check=True)


@pytest.mark.parametrize("status", [0, 3])
def test_slurm_runs_the_command_on_an_authenticated_cluster_and_stops_it(run_sbatch, tmp_path, status):
    process = run_sbatch("bash", "-c", f'echo "$RAY_ADDRESS $RAY_AUTH_TOKEN $1"; exit {status}', "-", "two words")
    address, token, argument = process.stdout.strip().split(maxsplit=2)
    assert (process.returncode, address, len(token), argument) == (status, "127.0.0.1:6379", 64, "two words")

    nodes = [line.split() for line in (tmp_path / "nodes.log").read_text().splitlines()]
    assert [node[1:] for node in nodes] == [["token", token, "0", "0"]] * 3
    for pid, *_ in nodes:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)

    srun_log = (tmp_path / "srun.log").read_text()
    assert token not in srun_log + process.stderr
    assert re.findall(r"--dashboard-host[= ](\S+)", srun_log) == ["127.0.0.1"]
    assert ("rm -rf /tmp/capt-ray-7" in srun_log) == (status == 0)


def test_slurm_keeps_the_users_worker_niceness(run_sbatch, tmp_path):
    assert run_sbatch("true", RAY_worker_niceness="7").returncode == 0
    assert [line.split()[-1] for line in (tmp_path / "nodes.log").read_text().splitlines()] == ["7"] * 3


def test_slurm_stops_the_command_when_cancelled(run_sbatch):
    assert run_sbatch("bash", "-c", "/bin/sleep 0.1; kill $PPID; exec /bin/sleep 20").returncode == 143


def test_slurm_runs_nothing_if_ray_does_not_start(run_sbatch):
    process = run_sbatch("echo", "ran", BROKEN="1")
    assert (process.returncode, process.stdout) == (1, "")
    assert "Ray stopped on a node" in process.stderr
