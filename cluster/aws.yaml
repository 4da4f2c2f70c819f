# An on-demand head and up to 8 spot GPU workers on EC2. Replace ACCOUNT_ID; see docs/launching.md.
cluster_name: capt-ray
auth_mode: token  # `ray up` copies ~/.ray/auth_token to the nodes over SSH, and generates it if it is missing
max_workers: 8
upscaling_speed: 8  # training needs all its workers at once
idle_timeout_minutes: 10  # longer than the gaps between a job's stages

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false  # stopped instances' disks are billed
auth:
  ssh_user: ubuntu

docker:
  image: ACCOUNT_ID.dkr.ecr.us-west-2.amazonaws.com/capt-ray:latest
  container_name: capt-ray
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env AWS_DEFAULT_REGION=us-west-2
  worker_run_options:
    - --gpus all

head_node_type: head
available_node_types:
  head:  # runs no tasks, only the driver and about 1 GB per running sweep trial
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge  # 32 GB
      # Has Docker, NVIDIA's driver and its container toolkit.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: capt-ray-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge  # one 24 GB L4, 64 GB
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ami
      IamInstanceProfile: {Name: capt-ray-worker}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}  # the image, cached models and spilled objects

initialization_commands:
  # The container reads the token as this user.
  - >-
    test "$(id -u)" = 1000 ||
    { echo "Build the image with --build-arg UID=$(id -u), and put that id in this check." >&2; exit 1; }
  - >-
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin ACCOUNT_ID.dkr.ecr.us-west-2.amazonaws.com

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
