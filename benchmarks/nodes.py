"""Injects node failures into a Ray cluster of one head node and two worker nodes.

Each node is a `ray start` in separate network, PID and mount namespaces. One run kills rank 0's
node. Another adds a node and then disconnects it. The data and the checkpoints are in S3.
Requires Linux with iproute2; no packet leaves the namespaces.
"""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import (
    RAYTRAINER_COMMAND,
    TRAIN_WITHOUT_RAY_COMMAND,
    create_parser,
    describe_environment,
    get_run_directory,
    print_table,
    read_epoch_records,
    write_config,
)
from benchmarks.s3_proxy import S3Proxy
from benchmarks.s3_server import run_s3_server, upload_corpus
from benchmarks.training_process import STORAGE_URL, TrainingProcess
from raytrainer import demo
from raytrainer.records import EpochRecord

SUBNET_PREFIX = "10.77.0"
HEAD_IP = f"{SUBNET_PREFIX}.1"
RAY_ADDRESS = f"{HEAD_IP}:6379"
BRIDGE_NAME = "switch"
LOSS_TOLERANCE = 1e-3
RAY_START_COMMAND = [
    str(Path(__file__).parents[1] / "cluster/start.sh"),
    "--object-store-memory=100000000",
]
UNSHARE_COMMAND = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
# Arguments: the host name, the IP address, the gateway, and the command to execute. The script
# prints a line once its namespaces exist, and configures eth0 after its stdin is closed.
NODE_INIT_SCRIPT = """
echo; read -r _
mount -t tmpfs scratch "$TMPDIR" && cd "$TMPDIR" && hostname "$1" && ip link set lo up
ip address add "$2/24" dev eth0 && ip link set eth0 up && ip route add default via "$3"
exec "${@:4}" >log 2>&1
"""


class ScenarioResult(NamedTuple):
    recovery_seconds: float  # from the failure to the next launch's first checkpoint
    max_loss_difference: float  # from the fault-free run, over all epochs


def run_ip_command(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


class WorkerNode:
    """Starts worker node `node_number`, counted from 1, without S3 credentials."""

    def __init__(self, node_number: int) -> None:
        self.ip_address = f"{SUBNET_PREFIX}.{node_number + 1}"
        self._name = f"node{node_number}"  # of the host, and of its interface on the bridge
        ray_command = [*RAY_START_COMMAND, f"--address={RAY_ADDRESS}", "--num-cpus=1", "--block"]
        script_arguments = [self._name, self.ip_address, HEAD_IP, *ray_command]
        self._process = subprocess.Popen(
            [*UNSHARE_COMMAND, "bash", "-c", NODE_INIT_SCRIPT, "-", *script_arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name},
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdout.readline()
        run_ip_command(f"link add {self._name} type veth peer name eth0 netns {self._process.pid}")
        run_ip_command(f"link set {self._name} master {BRIDGE_NAME} up")
        self._process.stdin.close()

    def kill(self) -> None:
        self._process.kill()

    def disconnect(self) -> None:
        run_ip_command(f"link set {self._name} down")


def start_head_node() -> None:
    options = [
        "--head",
        f"--node-ip-address={HEAD_IP}",
        "--num-cpus=0",
        "--include-dashboard=false",
    ]
    subprocess.run([*RAY_START_COMMAND, *options], check=True, stdout=subprocess.DEVNULL)


def write_corpus_and_config(directory: Path) -> Path:
    """Write a corpus to `directory/corpus` and to S3. Return the path of a config that uses S3."""
    demo.write_corpus(directory / "corpus", {"train": 8, "valid": 1}, clips_per_speaker=6)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    corpus_path = upload_corpus(directory / "corpus")
    return write_config(
        directory,
        "nodes",
        storage=STORAGE_URL,
        data={"train": corpus_path / "train.csv", "valid": corpus_path / "valid.csv"},
        model={"encoder": directory / "encoder", "dropout": 0, "layerdrop": 0.2},
        train={"epochs": 30, "batch_size": 4, "precision": "fp32"},
        scaling={"workers": [1, 2], "wait_seconds": 120},
        checkpoint={"every_steps": 4},
    )


def train_without_faults(config_path: Path) -> list[EpochRecord]:
    """Train `config_path` in one process with local storage, and return its epoch records."""
    storage = get_run_directory(config_path).parent
    subprocess.run([*TRAIN_WITHOUT_RAY_COMMAND, config_path, f"storage={storage}"], check=True)
    return read_epoch_records(config_path)


def assert_local_paths_are_rejected(config_path: Path, head_directory: Path) -> None:
    """Assert that `train` rejects paths in `head_directory`, which workers cannot read."""
    command = [*RAYTRAINER_COMMAND, "train", str(config_path), "name=rejected", "scaling.workers=2"]
    for override in (f"storage={head_directory}", f"data.train={head_directory}/corpus/train.csv"):
        process = subprocess.run([*command, override], capture_output=True, text=True)
        print(process.stderr, file=sys.stderr)
        assert process.returncode == 2 and "which the driver can" in process.stderr


def wait_for_workers(training: TrainingProcess, worker_count: int) -> None:
    """Block until `training` runs on `worker_count` workers and commits a checkpoint."""
    while f"on {worker_count} workers" not in training.read_log():
        training.wait_for_checkpoint()
    training.wait_for_checkpoint()


def measure_recovery(
    training: TrainingProcess, expected_history: list[EpochRecord]
) -> ScenarioResult:
    """Wait until `training` recovers and finishes. Compare its losses with `expected_history`."""
    recovery_seconds = training.wait_for_relaunch(training.get_latest_commit().launch)
    epoch_metrics = training.wait_for_outputs().epoch_metrics
    print(training.read_log(), file=sys.stderr)
    max_loss_difference = max(
        abs(actual["train_loss"] - expected["train_loss"])
        for actual, expected in zip(epoch_metrics, expected_history, strict=True)
    )
    return ScenarioResult(recovery_seconds, max_loss_difference)


def run_scenarios(directory: Path, proxy: S3Proxy) -> dict[str, ScenarioResult]:
    """Start the cluster, and run both failure scenarios with `directory` as the head's disk."""
    config_path = write_corpus_and_config(directory)
    expected_history = train_without_faults(config_path)
    start_head_node()
    nodes = [WorkerNode(1), WorkerNode(2)]
    assert_local_paths_are_rejected(config_path, directory)
    results = {}

    training = TrainingProcess(config_path, "killed", proxy)
    wait_for_workers(training, 2)
    rank_zero_node = next(node for node in nodes if node.ip_address == proxy.last_tensor_upload_ip)
    rank_zero_node.kill()
    results["Rank 0's node is killed"] = measure_recovery(training, expected_history)

    training = TrainingProcess(config_path, "disconnected", proxy)
    training.wait_for_checkpoint()
    added_node = WorkerNode(3)
    wait_for_workers(training, 2)
    log = training.read_log()
    assert "to scale up from 1 to 2" in log and "Restarting" not in log, log
    added_node.disconnect()
    results["A node joins, and is later cut off"] = measure_recovery(training, expected_history)
    assert training.read_restart_count() == 1
    return results


def rerun_in_namespaces() -> int:
    """Run this module as the head node, in namespaces that end with it. Return its exit code."""
    user_options = [] if os.getuid() == 0 else ["--map-root-user"]
    with tempfile.TemporaryDirectory(prefix="rt-", dir="/tmp") as scratch_directory:
        command = [sys.executable, "-m", "benchmarks.nodes", "--scratch", scratch_directory]
        return subprocess.call([*UNSHARE_COMMAND, *user_options, *command])


def configure_head_node(scratch_directory: Path) -> None:
    """Mount a tmpfs on `scratch_directory`, create the bridge, and set Ray's environment."""
    subprocess.run(["mount", "-t", "tmpfs", "scratch", scratch_directory], check=True)
    for arguments in (
        "link set lo up",
        f"link add {BRIDGE_NAME} type bridge",
        f"address add {HEAD_IP}/24 dev {BRIDGE_NAME}",
        # Without a fixed MAC address, the bridge's would change when a node is removed.
        f"link set {BRIDGE_NAME} address 02:00:00:00:00:01 up",
        f"route add default dev {BRIDGE_NAME}",
    ):
        run_ip_command(arguments)
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update(
        dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(scratch_directory)),
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ADDRESS=RAY_ADDRESS,
    )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    scratch_directory = parser.parse_args().scratch
    if not scratch_directory:
        raise SystemExit(rerun_in_namespaces())
    configure_head_node(scratch_directory)
    print(describe_environment(), flush=True)
    with run_s3_server(HEAD_IP) as proxy:
        results = run_scenarios(scratch_directory, proxy)
    print_table(
        ["Event", "Recovery time", "Maximum loss difference from a fault-free run"],
        [
            (name, f"{result.recovery_seconds:.1f} s", f"{result.max_loss_difference:.1g}")
            for name, result in results.items()
        ],
    )
    has_diverged = any(result.max_loss_difference > LOSS_TOLERANCE for result in results.values())
    raise SystemExit(1 if has_diverged else 0)


if __name__ == "__main__":
    main()
