#!/usr/bin/env bash
# sbatch [--nodes=N] cluster/slurm.sbatch COMMAND ...
# Starts Ray on every node of the allocation, runs COMMAND on the first, and stops Ray.
# CAPT_IMAGE: an Apptainer image to use instead of the active environment. CAPT_HEAD_IP: the first node's address.
#SBATCH --job-name=capt-ray
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Exclusive nodes, because Ray uses fixed ports and assumes that every core is available.
#SBATCH --exclusive
# A pre-empted job runs its command again, which resumes it.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

fail() {
    echo "slurm.sbatch: $1" >&2
    exit 1
}

[[ $# -gt 0 && -n ${SLURM_JOB_ID:-} ]] || fail "usage: sbatch cluster/slurm.sbatch COMMAND ..."

hostnames=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
mapfile -t nodes <<< "$hostnames"
head_ip=${CAPT_HEAD_IP:-$(getent ahostsv4 "${nodes[0]}" | awk '$1 !~ /^127\./ && !n++ { print $1 }' || true)}
[[ -n $head_ip ]] || fail "found no network address for ${nodes[0]}; set CAPT_HEAD_IP"

command_prefix=(env)
[[ -z ${CAPT_IMAGE:-} ]] || command_prefix=(apptainer exec --nv "$CAPT_IMAGE")

# A token for this allocation only. It is passed in the environment, which other users cannot read.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_ADDRESS=$head_ip:6379
export RAY_worker_niceness=${RAY_worker_niceness:-0}  # at Ray's default of 15, any other process starves the workers
temp_directory=/tmp/capt-ray-$SLURM_JOB_ID  # short, because Ray puts sockets in it
child_pids=()

clean_up() {
    local status=$?
    # Not `ray stop`, which stops every Ray instance of this user on a node.
    kill "${child_pids[@]}" 2> /dev/null || true
    wait
    if ((status == 0)); then
        srun --overlap --ntasks="${#nodes[@]}" --ntasks-per-node=1 rm -rf "$temp_directory" || true
    else
        echo "slurm.sbatch: Ray's logs are in $temp_directory on each node" >&2
    fi
    exit "$status"
}
trap clean_up EXIT
trap 'exit 143' TERM

start_ray() {
    srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" --cpu-bind=none --export=ALL \
        "${command_prefix[@]}" ray start --block --disable-usage-stats "${@:2}" &
    child_pids+=($!)
}

wait_until() {
    local deadline=$((SECONDS + 300)) pid
    until "${command_prefix[@]}" "${@:2}" &> /dev/null; do
        for pid in "${child_pids[@]}"; do
            kill -0 "$pid" 2> /dev/null || fail "Ray stopped on a node before $1"
        done
        ((SECONDS < deadline)) || fail "the 300 s timeout expired before $1"
        sleep 2
    done
}

start_ray "${nodes[0]}" --head --node-ip-address="$head_ip" --port=6379 --dashboard-host=127.0.0.1 --temp-dir="$temp_directory"
wait_until "the head responded" ray health-check --address="$RAY_ADDRESS"
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$RAY_ADDRESS"
done
wait_until "every node joined" python -c \
    "import ray; ray.init(); raise SystemExit(sum(node['Alive'] for node in ray.nodes()) < ${#nodes[@]})"

# In the background, because bash defers a signal until a foreground command ends.
"${command_prefix[@]}" "$@" &
child_pids+=($!)
wait $!
