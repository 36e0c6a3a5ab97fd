"""Validates the deployment files in `cluster/` with their schemas and linters."""

import shlex
import subprocess

import pytest
import yaml

from raytrainer.config import load_config, parse_overrides
from tests.support import REPOSITORY_ROOT

CLUSTER_DIRECTORY = REPOSITORY_ROOT / "cluster"


def test_scripts_pass_shellcheck(require_tool):
    scripts = [
        CLUSTER_DIRECTORY / "start.sh",
        CLUSTER_DIRECTORY / "slurm.sbatch",
        REPOSITORY_ROOT / ".ci/run",
    ]
    completed = subprocess.run(
        [require_tool("shellcheck"), *scripts], capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout) == (0, "")


def test_dockerfile_passes_lint_and_copies_existing_paths(require_tool):
    dockerfile = CLUSTER_DIRECTORY / "Dockerfile"
    completed = subprocess.run(
        [require_tool("dockerfile-utils"), "lint", dockerfile], capture_output=True, text=True
    )
    assert (completed.returncode, completed.stdout) == (0, "")
    copy_lines = [line for line in dockerfile.read_text().splitlines() if line.startswith("COPY")]
    source_paths = [path for line in copy_lines for path in line.split()[1:-1]]
    assert source_paths and all((REPOSITORY_ROOT / path).exists() for path in source_paths)


def test_autoscaler_config_matches_ray_schema():
    util = pytest.importorskip("ray.autoscaler._private.util")
    config = yaml.safe_load((CLUSTER_DIRECTORY / "aws.yaml").read_text())
    util.validate_config(config)
    with pytest.raises(Exception, match="max_wrokers"):
        util.validate_config(config | {"max_wrokers": 1})


def test_runtime_env_matches_ray_schema():
    runtime_env = pytest.importorskip("ray.runtime_env")
    fields = yaml.safe_load((CLUSTER_DIRECTORY / "runtime-env.yaml").read_text())
    packages = runtime_env.RuntimeEnv(**fields).pip_config()["packages"]
    assert packages[0].endswith("/requirements.txt")


def test_rayjob_has_valid_pods_cluster_spec_and_entrypoint():
    kuberay = pytest.importorskip("ray.autoscaler._private.kuberay.autoscaling_config")
    from kubernetes_validate import utils, validate

    service_account, job = yaml.safe_load_all((CLUSTER_DIRECTORY / "rayjob.yaml").read_text())
    cluster_spec = job["spec"]["rayClusterSpec"]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        for group in (cluster_spec["headGroupSpec"], *cluster_spec["workerGroupSpecs"])
    ]
    for resource in (service_account, *pods):
        validate(resource, utils.latest_version(), strict=True)

    autoscaling_config = kuberay._derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "ray", "namespace": "default"}, "spec": cluster_spec}
    )
    gpu_node_type = autoscaling_config["available_node_types"]["gpu"]
    gpu_count = gpu_node_type["resources"]["GPU"] * gpu_node_type["max_workers"]
    _, _, config_path, *overrides = shlex.split(job["spec"]["entrypoint"])
    config_path = config_path.replace("/opt/raytrainer", str(REPOSITORY_ROOT))
    config = load_config(config_path, parse_overrides(overrides))
    assert config.scaling.workers[1] == gpu_count
    assert cluster_spec["rayVersion"] == pytest.importorskip("ray").__version__
