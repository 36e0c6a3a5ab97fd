"""Runs `cluster/aws.yaml` through Ray's cluster launcher, with boto3 and the processes stubbed.

The stubbed Docker reports the environment that `cluster/Dockerfile` defines.
"""

import json
import re
import shlex
import sys
from unittest.mock import MagicMock

import pytest
import yaml

from tests.support import REPOSITORY_ROOT

pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore:datetime.datetime.utcnow")  # in Ray's LogTimer

CLUSTER_DIRECTORY = REPOSITORY_ROOT / "cluster"
RESOURCES = yaml.safe_load((CLUSTER_DIRECTORY / "aws-roles.yaml").read_text())["Resources"]


def read_dockerfile_words(instruction):
    """Return the arguments of every `instruction` in the Dockerfile, as one list of words."""
    text = (CLUSTER_DIRECTORY / "Dockerfile").read_text().replace("\\\n", " ")
    return shlex.split(" ".join(re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)))


IMAGE_ENVIRONMENT = dict(word.split("=", 1) for word in read_dockerfile_words("ENV"))


class FakeProcessRunner:
    """Replaces `subprocess` in Ray's command runner. It records each command and runs none."""

    def __init__(self):
        self.commands = []

    def check_output(self, arguments, **_):
        command = shlex.split(arguments[-1])[0]
        self.commands.append(command)
        outputs = {
            "command -v docker": "/usr/bin/docker",
            ".Config.Env": json.dumps(["=".join(item) for item in IMAGE_ENVIRONMENT.items()]),
            "printenv HOME": "/home/ray",  # Docker takes it from /etc/passwd if the image sets none
            "/proc/meminfo": "MemAvailable: 1000000 kB",
        }
        return next((output for key, output in outputs.items() if key in command), "").encode()

    check_call = check_output

    def find_index(self, text):
        return next(index for index, command in enumerate(self.commands) if text in command)

    def find_command(self, text):
        return self.commands[self.find_index(text)]


@pytest.fixture
def config(monkeypatch, tmp_path):
    """Return aws.yaml after Ray's validation and AWS bootstrap, as `ray up` launches it."""
    for name in ("boto3", "boto3.exceptions", "boto3.resources", "boto3.resources.base"):
        monkeypatch.setitem(sys.modules, name, MagicMock(__version__="1.45.0"))
    from ray.autoscaler._private import util
    from ray.autoscaler._private.aws import config as aws_config

    ec2 = MagicMock()
    subnet = MagicMock(state="available", subnet_id="subnet-1", vpc_id="vpc-1")
    ec2.subnets.all.return_value = ec2.subnets.filter.return_value = [subnet]
    group = MagicMock(id="sg-1", vpc_id="vpc-1", group_name="ray-autoscaler-raytrainer")
    ec2.security_groups.filter.return_value = [group]
    ec2.key_pairs.filter.return_value = []
    ec2.create_key_pair.return_value.key_material = "not a key"
    monkeypatch.setattr(aws_config, "_resource", lambda *_: ec2)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("token")

    config = util.prepare_config(yaml.safe_load((CLUSTER_DIRECTORY / "aws.yaml").read_text()))
    util.validate_config(config)
    return aws_config.bootstrap_aws(config)


def set_up_node(config, node_kind):
    """Run Ray's setup of a `head` or `worker` node. Return its updater and process runner."""
    from ray.autoscaler._private.updater import NodeUpdater
    from ray.autoscaler.node_provider import NodeProvider

    provider = MagicMock(spec=NodeProvider, provider_config={})
    provider.get_command_runner = lambda *args: NodeProvider.get_command_runner(provider, *args)
    provider.external_ip.return_value = "127.0.0.1"
    provider.is_terminated.return_value = False
    provider.node_tags.return_value = {}
    runner = FakeProcessRunner()
    updater = NodeUpdater(
        node_id="node",
        provider_config=config["provider"],
        provider=provider,
        auth_config=config["auth"],
        cluster_name=config["cluster_name"],
        file_mounts=config["file_mounts"],
        initialization_commands=config["initialization_commands"],
        setup_commands=config[f"{node_kind}_setup_commands"],
        ray_start_commands=config[f"{node_kind}_start_ray_commands"],
        runtime_hash="hash",
        file_mounts_contents_hash="hash",
        is_head_node=node_kind == "head",
        process_runner=runner,
        docker_config=config["docker"],
        auth_mode=config["auth_mode"],
    )
    updater.do_update()
    return updater, runner


def get_role_name(config, node_type):
    """Return the logical ID, in aws-roles.yaml, of the role that `node_type` is launched with."""
    profile = config["available_node_types"][node_type]["node_config"]["IamInstanceProfile"]
    (role_reference,) = next(
        resource["Properties"]["Roles"]
        for resource in RESOURCES.values()
        if resource["Properties"].get("InstanceProfileName") == profile["Name"]
    )
    return role_reference["Ref"]


def get_head_resources_by_action(config):
    (policy,) = RESOURCES[get_role_name(config, "head")]["Properties"]["Policies"]
    return {entry["Action"]: entry["Resource"] for entry in policy["PolicyDocument"]["Statement"]}


@pytest.mark.parametrize("node_kind", ["head", "worker"])
def test_node_logs_in_then_starts_container_with_token_and_gpus(config, node_kind):
    _, runner = set_up_node(config, node_kind)

    registry = config["docker"]["image"].partition("/")[0]
    region = config["provider"]["region"]
    assert registry.endswith(f".ecr.{region}.amazonaws.com")
    login_command = runner.find_command("docker login")
    assert f"--region {region} " in login_command and f" {registry})" in login_command
    assert "docker exec" not in login_command
    assert runner.find_index("docker login") < runner.find_index("docker pull")

    run_command = runner.find_command("docker run")
    assert ":/home/ray/.ray/auth_token " in run_command
    assert ("--gpus all" in run_command) == (node_kind == "worker")
    assert "RAY_AUTH_MODE=token" in runner.find_command("ray start")
    assert not [command for command in runner.commands if "pip install" in command]


def test_nodes_launch_from_current_ami_that_head_can_resolve(config):
    allowed_parameters = get_head_resources_by_action(config)["ssm:GetParameters"]
    allowed_prefix = allowed_parameters.partition(":parameter")[2].removesuffix("*")
    for node_type in config["available_node_types"].values():
        assert node_type["node_config"]["ImageId"].startswith(f"resolve:ssm:{allowed_prefix}")


def test_head_role_can_pass_worker_role(config):
    assert not config["head_node"], "the bootstrap attached Ray's default role"
    worker_role_arn = {"Fn::GetAtt": [get_role_name(config, "gpu"), "Arn"]}
    assert get_head_resources_by_action(config)["iam:PassRole"] == worker_role_arn


def test_every_role_can_pull_image_and_access_bucket(config):
    registry_policy = "arn:aws:iam::aws:policy/AmazonEC2ContainerRegistryReadOnly"
    for node_type in config["available_node_types"]:
        policies = RESOURCES[get_role_name(config, node_type)]["Properties"]["ManagedPolicyArns"]
        assert registry_policy in policies and {"Ref": "BucketPolicy"} in policies


def test_image_installs_tmux_for_ray_exec(config):
    from ray.autoscaler._private.commands import _exec

    updater, runner = set_up_node(config, "head")
    _exec(updater, "raytrainer train", tmux=True)
    assert re.search(r"docker exec .*\(tmux new", runner.commands[-1])
    assert {"tmux", "rsync", "openssh-client", "boto3"} <= set(read_dockerfile_words("RUN"))


def test_image_environment_has_home_and_gke_driver_directory():
    assert IMAGE_ENVIRONMENT["HOME"] == read_dockerfile_words("WORKDIR")[-1]
    assert "/usr/local/nvidia/lib64" in IMAGE_ENVIRONMENT["LD_LIBRARY_PATH"].split(":")
