#!/usr/bin/env bash
# Starts a single-node Ray cluster for job submission, on loopback and with token authentication. Ctrl-C stops it.
# Arguments are passed to `ray start`.
set -euo pipefail

if ! command -v ray > /dev/null; then
    echo "local.sh: ray is not on PATH; run \`source .venv/bin/activate\` first" >&2
    exit 1
fi

# Fails if --port or --dashboard-port is in use. Prints free ports for the three servers that cannot be given port 0.
free_ports=$(python3 - "$@" << 'PYTHON'
import argparse, itertools, random, socket, sys

def get_bind_error(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        return str(error).partition(" (while")[0]

defaults = {"--port": 6379, "--dashboard-port": 8265}
parser = argparse.ArgumentParser("local.sh", add_help=False, allow_abbrev=False)
for option, default in defaults.items():
    parser.add_argument(option, dest=option, type=int, default=default)
requested_ports = vars(parser.parse_known_args()[0])
for option, port in requested_ports.items():
    if error := get_bind_error(port):
        sys.exit(f"local.sh: cannot listen on port {port}: {error}. Free it, or pass another with {option}=PORT"
                 " (a second cluster needs both --port and --dashboard-port)")

# Below the ephemeral range, so that the kernel assigns none of them to another socket before Ray binds it.
candidates = [port for port in random.sample(range(20000, 26000), 100) if port not in requested_ports.values()]
print(*itertools.islice(itertools.filterfalse(get_bind_error, candidates), 3))
PYTHON
)
read -r client_server_port DASHBOARD_METRIC_PORT AUTOSCALER_METRIC_PORT <<< "$free_ports"
export DASHBOARD_METRIC_PORT AUTOSCALER_METRIC_PORT

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # despite the name, on any system: listen on loopback only
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0  # there is no other node to migrate work to
export RAY_worker_niceness="${RAY_worker_niceness:-0}"  # at Ray's default of 15, any other process starves the workers
RAY_AUTH_TOKEN="$(ray get-auth-token --generate)"
export RAY_AUTH_TOKEN

# Even with usage reporting off, Ray's dashboard queries cloud metadata servers unless it finds this file in its
# home directory. So it gets a separate HOME, and keeps the user's Hugging Face cache and token.
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"
export PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}"
export HOME="${XDG_STATE_HOME:-$HOME/.local/state}/capt-ray/local-cluster"
mkdir -p "$HOME"
[[ -s $HOME/ray_bootstrap_config.yaml ]] || echo "{}" > "$HOME/ray_bootstrap_config.yaml"

# Ray connects a submitted job to the cluster that was last started in its temporary directory, so use a unique one.
temp_directory=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXX")
echo "Ray's logs are in $temp_directory/session_latest/logs"
echo "For commands outside jobs, set RAY_ADDRESS to the address below. Stop with Ctrl-C: \`ray stop\` stops every Ray instance."

# With --include-dashboard, a dashboard that fails to start is an error.
exec ray start --head --block --include-dashboard=true --dashboard-host 127.0.0.1 --disable-usage-stats \
    --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0 \
    --ray-client-server-port="$client_server_port" --temp-dir="$temp_directory" "$@"
