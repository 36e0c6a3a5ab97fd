# An autoscaling cluster with spot GPU workers. It has not been run on AWS.
# Deploy cluster/aws-roles.yaml, replace 123456789012 and us-west-2 with your account and region,
# and then: ray up cluster/aws.yaml
cluster_name: raytrainer
max_workers: 4
idle_timeout_minutes: 10
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: 123456789012.dkr.ecr.us-west-2.amazonaws.com/raytrainer:0.2.0  # from cluster/Dockerfile
  container_name: raytrainer
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: ["--gpus all"]  # Docker would reject it on the head, which has no GPU

# Runs on each host, before Ray pulls the image.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin 123456789012.dkr.ecr.us-west-2.amazonaws.com

# Copied to every node; `ray get-auth-token --generate` creates it.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
cluster_synced_files: []

head_node_type: head
available_node_types:
  head:  # on demand, since it runs the driver
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # AWS's current Deep Learning Base AMI, with Docker and the NVIDIA driver. The driver of
      # Ray's default AMI is too old for torch, which needs 580 or later.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # Ray's default role lacks iam:PassRole, so it cannot launch workers that have a role.
      IamInstanceProfile: {Name: raytrainer-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ami
      IamInstanceProfile: {Name: raytrainer-worker}
      BlockDeviceMappings: *disk

setup_commands: []  # the image includes all dependencies
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
