# An on-demand head and up to 8 spot GPU workers on Compute Engine. Replace PROJECT_ID; see docs/launching.md.
cluster_name: capt-ray
auth_mode: token  # `ray up` copies ~/.ray/auth_token to the nodes over SSH, and generates it if it is missing
max_workers: 8
upscaling_speed: 8  # training needs all its workers at once
idle_timeout_minutes: 10  # longer than the gaps between a job's stages

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: PROJECT_ID
auth:
  ssh_user: ubuntu

docker:
  image: us-central1-docker.pkg.dev/PROJECT_ID/capt-ray/capt-ray:latest
  container_name: capt-ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
  worker_run_options:
    - --gpus all

head_node_type: head
available_node_types:
  head:  # runs no tasks, only the driver and about 1 GB per running sweep trial
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8  # 32 GB
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300  # the image, cached models and spilled objects
            diskType: zones/us-central1-a/diskTypes/pd-balanced  # G2 machines cannot use the default
            sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
      serviceAccounts:
        - email: capt-ray-head@PROJECT_ID.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]  # the account's roles set the limits
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      machineType: g2-standard-16  # one 24 GB L4, 64 GB
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      disks: *disks
      serviceAccounts:
        - email: capt-ray-worker@PROJECT_ID.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]

initialization_commands:
  # The container reads the token as this user.
  - >-
    test "$(id -u)" = 1000 ||
    { echo "Build the image with --build-arg UID=$(id -u), and put that id in this check." >&2; exit 1; }
  # Not every release of the machine image has Docker and NVIDIA's container toolkit.
  - >-
    command -v docker ||
    { sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install --yes docker.io; }
  - >-
    command -v nvidia-ctk || {
    repo=https://nvidia.github.io/libnvidia-container key=/usr/share/keyrings/libnvidia-container.asc &&
    sudo curl -fsSL -o $key $repo/gpgkey &&
    echo "deb [signed-by=$key] $repo/stable/deb/amd64 /" | sudo tee /etc/apt/sources.list.d/libnvidia-container.list &&
    sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install --yes nvidia-container-toolkit &&
    sudo systemctl restart docker; }
  # New group membership does not apply to the SSH connection that Ray already has open.
  - sudo usermod --append --groups docker ubuntu && sudo chown ubuntu /var/run/docker.sock
  - gcloud auth configure-docker --quiet us-central1-docker.pkg.dev

# The image contains all dependencies. If omitted, these would default to installing other versions.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
