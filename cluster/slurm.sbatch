#!/usr/bin/env bash
# Starts a Ray cluster for one run. From the repository root, with raytrainer installed:
#   sbatch --nodes=2 cluster/slurm.sbatch configs/emotion.yaml data.train=corpus/train.csv
# The repository must be on a shared file system. The data and `storage` may be there or in S3.
# The GPU nodes need NVIDIA driver 580 or later.
#SBATCH --job-name=raytrainer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@180
set -euo pipefail

config_path=${1:?usage: sbatch cluster/slurm.sbatch CONFIG [KEY=VALUE...]}
gpus_per_node=${SLURM_GPUS_ON_NODE:-0}
head_host=$(hostname)
# Other jobs may share these nodes, so the port, token and temporary directory are per job.
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_TMPDIR="/tmp/ray-$SLURM_JOB_ID"
node_options=(
  --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus_per_node"
  --min-worker-port=0 --max-worker-port=0
)

cluster/start.sh --head --port="$port" --include-dashboard=false "${node_options[@]}"
if ((SLURM_JOB_NUM_NODES > 1)); then
  worker_node_count=$((SLURM_JOB_NUM_NODES - 1))
  srun --nodes="$worker_node_count" --ntasks="$worker_node_count" --exclude="$SLURMD_NODENAME" \
    --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    cluster/start.sh --address="$head_host:$port" --block "${node_options[@]}" &
fi

# With `exec`, raytrainer receives the SIGTERM before the time limit and saves a checkpoint.
# Resubmit the job to resume.
export RAY_ADDRESS="$head_host:$port"
exec raytrainer train "$config_path" scaling.wait_seconds=600 \
  scaling.workers=$((SLURM_JOB_NUM_NODES * (gpus_per_node > 0 ? gpus_per_node : 1))) "${@:2}"
