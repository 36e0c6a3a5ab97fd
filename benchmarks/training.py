"""Compares training throughput with tuned peer trainers, on the same clips, model and batch size.

CPU:  python -m benchmarks.training --data DIRECTORY   (with emodb/, fsdd/ and emodb-timeline/)
GPU:  python -m benchmarks.gpu                         (runs gpu-8 and gpu-32, among other things)
"""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import (
    create_parser,
    describe_environment,
    measure_command,
    print_table,
    resolve_path,
)
from benchmarks.workloads import EMODB_MANIFEST, Variant, Workload, run_workload, write_workload
from raytrainer.training.allocator import ALLOCATOR_ENVIRONMENT


class Peer(NamedTuple):
    """Another trainer, run as `python -m ARGUMENTS CONFIG EPOCH_COUNT`."""

    arguments: list[str]
    environment: dict[str, str]


class Performance(NamedTuple):
    epoch_throughputs: list[float]  # audio seconds per second
    peak_memory_bytes: int


HUGGING_FACE_MODULE = "benchmarks.peers.hugging_face"
TORCHRUN_ARGUMENTS = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
PEERS = {
    "Trainer": Peer([HUGGING_FACE_MODULE], {}),
    "Trainer under DDP": Peer(
        [*TORCHRUN_ARGUMENTS, "-m", HUGGING_FACE_MODULE], {"OMP_NUM_THREADS": "1"}
    ),
    "SpeechBrain": Peer(["benchmarks.peers.speech_brain"], {}),
}
WORKLOADS = {
    "emodb": Workload(EMODB_MANIFEST, batch_count=20),
    "speechbrain": Workload(EMODB_MANIFEST, batch_count=20, peers=("SpeechBrain",)),
    "short": Workload("fsdd/train.csv", batch_count=60),
    "conversational": Workload(manifest=None, batch_count=8),
    "large": Workload(EMODB_MANIFEST, batch_count=6, model_size="large"),
    "frames": Workload(
        "emodb-timeline/train.json", batch_count=8, batch_size=4, config_values={"task": "frame"}
    ),
    "noise": Workload(
        EMODB_MANIFEST, batch_count=10, config_values={"augment": {"noise": {"probability": 1}}}
    ),
    "two-workers": Workload(
        EMODB_MANIFEST,
        batch_count=6,
        batch_size=16,
        config_values={"scaling": {"workers": 2}},
        peers=("Trainer under DDP",),
        variants={
            "one worker on one core, 8 clips a step": Variant(
                ["scaling.workers=1", "train.batch_size=8"], core_count=1
            ),
        },
    ),
    "frozen": Workload(
        EMODB_MANIFEST,
        batch_count=20,
        epoch_count=20,
        config_values={"model": {"freeze": "encoder"}, "train": {"fit_head": True}},
    ),
    "gpu-8": Workload(manifest=None, batch_count=384, model_size="large"),
    "gpu-32": Workload(
        manifest=None,
        batch_count=128,
        batch_size=32,
        model_size="large",
        config_values={"train": {"max_batch_seconds": 300}},
    ),
}
DEFAULT_WORKLOADS = [name for name in WORKLOADS if not name.startswith(("gpu", "speechbrain"))]
EPOCH_SUMMARY_FORMAT = (
    "Epoch {epoch}, {kernels} kernels: {train_seconds:.1f} s, of which {data_wait_seconds:.1f} s "
    "waiting for data and {checkpoint_pause_seconds:.1f} s for checkpoints"
)


def measure_raytrainer(
    config_path: Path, overrides: Sequence[str] = (), core_count: int | None = None
) -> Performance:
    """Call `run_workload` with these arguments, and print a summary of each epoch to stderr."""
    history = run_workload(config_path, overrides, core_count).history
    for record in history:
        print(EPOCH_SUMMARY_FORMAT.format_map(record), file=sys.stderr)
    throughputs = [record["audio_seconds_per_second"] for record in history]
    return Performance(throughputs, history[-1]["peak_memory_bytes"])


def measure_peer(peer: Peer, config_path: Path, epoch_count: int) -> Performance:
    """Train `config_path` with `peer` for two epochs, and extrapolate to `epoch_count`.

    For a peer, every epoch after the first has the same cost.
    """
    # On a CPU, peers get the same allocator settings as raytrainer.
    allocator_environment = {} if torch.cuda.is_available() else ALLOCATOR_ENVIRONMENT
    command = [sys.executable, "-m", *peer.arguments, config_path, 2]
    stdout = measure_command(command, allocator_environment | peer.environment).stdout
    metrics = json.loads(stdout.splitlines()[-1])
    first_throughput, second_throughput = metrics["throughput"]
    throughputs = [first_throughput] + [second_throughput] * (epoch_count - 1)
    return Performance(throughputs, metrics["memory"])


def compute_mean_throughputs(performance: Performance) -> np.ndarray:
    """Return the throughput over the first epoch, the later epochs and all epochs, shape [3]."""
    throughputs = performance.epoch_throughputs
    epoch_ranges = (throughputs[:1], throughputs[1:], throughputs)
    return np.array([statistics.harmonic_mean(values) for values in epoch_ranges])


def format_performance(performance: Performance, baseline: Performance | None = None) -> list[str]:
    """Return the table cells for throughput, memory, and the speedup of `baseline`."""
    throughputs = compute_mean_throughputs(performance)
    speedups = compute_mean_throughputs(baseline) / throughputs if baseline else []
    return [
        " / ".join(f"{throughput:.2f}" for throughput in throughputs),
        f"{performance.peak_memory_bytes / 1e9:.1f} GB",
        " / ".join(f"{speedup:.2f}x" for speedup in speedups),
    ]


def compare_trainers(
    workload_names: Sequence[str], data_directory: Path | None, scale: float
) -> Iterator[list[str]]:
    """Yield a table row for raytrainer, each peer and each variant, for each of `workload_names`.

    `data_directory` and `scale` are passed to `write_workload`.
    """
    with tempfile.TemporaryDirectory() as directory:
        for workload_name in workload_names:
            workload = WORKLOADS[workload_name]
            config_path = write_workload(workload, data_directory, Path(directory), scale)
            baseline = measure_raytrainer(config_path)
            yield [workload_name, "raytrainer", *format_performance(baseline)]
            for peer_name in workload.peers:
                performance = measure_peer(PEERS[peer_name], config_path, workload.epoch_count)
                yield ["", peer_name, *format_performance(performance, baseline)]
            for variant_name, variant in workload.variants.items():
                performance = measure_raytrainer(config_path, variant.overrides, variant.core_count)
                cells = format_performance(performance, baseline)
                yield ["", f"raytrainer, {variant_name}", *cells]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT_WORKLOADS,
        help=f"any of {', '.join(WORKLOADS)}; default: all except speechbrain and gpu-*",
    )
    parser.add_argument("--data", type=resolve_path, help="the directory that contains the corpora")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of batches")
    options = parser.parse_args()
    print(describe_environment())
    print_table(
        [
            "Workload",
            "Trainer",
            "Audio s/s: first / later / all epochs",
            "Memory",
            "raytrainer's speedup",
        ],
        compare_trainers(options.workloads, options.data, options.scale),
    )


if __name__ == "__main__":
    main()
