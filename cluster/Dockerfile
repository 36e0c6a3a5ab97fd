# From the repository root: docker build --file cluster/Dockerfile --tag raytrainer:0.2.0 .
# torch's wheel includes the CUDA libraries. The host needs NVIDIA driver 580 or later, and NVIDIA's
# container toolkit.
FROM python:3.14-slim-trixie

# KubeRay's health probes call wget, and Ray's autoscaler copies files with rsync over ssh.
# `ray exec --tmux` runs tmux. Triton compiles its launcher with gcc at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev openssh-client rsync tmux wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/raytrainer
COPY requirements.txt constraints.txt ./
# boto3 is for the autoscaler on AWS.
RUN pip install --no-cache-dir --requirement requirements.txt --constraint constraints.txt boto3
COPY pyproject.toml README.md ./
COPY raytrainer raytrainer
COPY configs configs
RUN pip install --no-cache-dir --no-deps .

# The UID is that of the SSH user on EC2, who owns the files that Ray mounts. Docker would create
# ~/.ray as root to mount the auth token.
RUN useradd --create-home --shell /bin/bash --uid 1000 ray \
    && mkdir /home/ray/.ray \
    && echo '{}' >/home/ray/ray_bootstrap_config.yaml \
    && chown --recursive ray:ray /home/ray

USER 1000
WORKDIR /home/ray
# Ray's autoscaler expands `~` in mounts with the image's HOME, and with /root if there is none.
ENV HOME=/home/ray
# GKE mounts the NVIDIA driver's libraries here, and does not add them to the linker's cache.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
