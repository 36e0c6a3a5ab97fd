"""Measures the cost of checkpointing, and stress-tests frequent checkpoints.

pause:  WavLM-base with and without a checkpoint every 2 steps, compared with `torch.save`.
churn:  2 workers, 500 short epochs, a checkpoint every 0.6 s, TORCH_DISTRIBUTED_DEBUG=DETAIL.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import corpora
from benchmarks.common import (
    RAYTRAINER_COMMAND,
    ResultRow,
    create_parser,
    describe_environment,
    get_run_directory,
    measure_command,
    print_table,
    read_epoch_records,
    write_config,
)
from benchmarks.s3_server import BUCKET, run_s3_server
from raytrainer import demo
from raytrainer.runs.checkpoints import OPTIMIZER_FILE, WEIGHTS_FILE, CheckpointStore
from raytrainer.runs.record_io import read_result
from raytrainer.storage import StoragePath, run_files


def load_latest_tensors(run_directory: Path) -> dict[str, torch.Tensor]:
    """Return in-memory copies of the weights and optimizer state last saved in `run_directory`."""
    store = CheckpointStore(StoragePath(str(run_directory)))
    checkpoint = store.read_checkpoint(store.list_names()[0])
    return {
        name: tensor.clone()
        for file_name in (WEIGHTS_FILE, OPTIMIZER_FILE)
        for name, tensor in store.load_tensors(checkpoint, file_name).items()
    }


def time_torch_save(tensors: dict[str, torch.Tensor], path: Path) -> float:
    start_time = time.monotonic()
    torch.save(tensors, path)
    return time.monotonic() - start_time


def measure_checkpoint_pause(
    directory: Path, step_count: int = 13, every_steps: int = 2
) -> list[ResultRow]:
    """Train for `step_count` steps in `directory`, without and with `checkpoint.every_steps`."""
    manifests = corpora.write_conversational_corpus(None, directory, step_count, batch_size=4)
    demo.write_encoder(directory / "encoder")
    sections = {
        "data": manifests,
        "model": {"encoder": directory / "encoder"},
        "train": {"epochs": 1, "batch_size": 4},
    }
    baseline_config = write_config(directory, "baseline", **sections)
    periodic_config = write_config(
        directory, "periodic", **sections, checkpoint={"every_steps": every_steps}
    )
    for config_path in (baseline_config, periodic_config):
        measure_command([*RAYTRAINER_COMMAND, "train", config_path])
    (baseline_epoch,) = read_epoch_records(baseline_config)
    (periodic_epoch,) = read_epoch_records(periodic_config)

    tensors = load_latest_tensors(get_run_directory(periodic_config))
    state_bytes = sum(tensor.nbytes for tensor in tensors.values())
    save_seconds = min(
        time_torch_save(tensors, directory / f"state-{attempt}.pt") for attempt in range(3)
    )
    checkpoint_count = (step_count - 1) // every_steps
    pause_seconds = periodic_epoch["checkpoint_pause_seconds"] / checkpoint_count
    overhead_seconds = periodic_epoch["train_seconds"] - baseline_epoch["train_seconds"]
    return [
        ("State", f"{state_bytes / 1e9:.2f} GB"),
        ("`torch.save`, best of 3", f"{save_seconds:.2f} s"),
        (
            f"Pause per checkpoint, mean of {checkpoint_count}",
            f"{pause_seconds:.3f} s ({pause_seconds / save_seconds:.3f} of `torch.save`)",
        ),
        (
            "Total slowdown per checkpoint, background work included",
            f"{overhead_seconds / checkpoint_count:.1f} s",
        ),
    ]


def run_checkpoint_stress_test(directory: Path, epoch_count: int = 500) -> list[ResultRow]:
    """Train `epoch_count` epochs into S3, and count the uploads of each file.

    The corpus and the config are written to `directory`.
    """
    demo.write_corpus(directory, {"train": 2, "valid": 1}, clips_per_speaker=3)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    config_path = write_config(
        directory,
        "churn",
        storage=f"s3://{BUCKET}",
        data={"train": directory / "train.csv", "valid": directory / "valid.csv"},
        model={"encoder": directory / "encoder"},
        train={"epochs": epoch_count, "batch_size": 2},
        scaling={"workers": 2, "device": "cpu"},
        checkpoint={"every_minutes": 0.01},
    )
    with run_s3_server() as proxy:
        measure_command(
            [*RAYTRAINER_COMMAND, "train", config_path], {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
        )
        result = read_result(StoragePath(f"s3://{BUCKET}/churn"))
    assert result is not None
    write_counts = Counter(
        key for key in proxy.written_keys if "/step-" in key or f"/{run_files.MODEL}/" in key
    )
    return [
        ("Epochs", result["epochs"]),
        ("Restarts", result["restarts"]),
        ("Checkpoint and model files, as the S3 server saw them", len(write_counts)),
        ("Files written more than once", sum(count > 1 for count in write_counts.values())),
    ]


def main() -> None:
    benchmarks: dict[str, Callable[[Path], list[ResultRow]]] = {
        "pause": measure_checkpoint_pause,
        "churn": run_checkpoint_stress_test,
    }
    parser = create_parser(__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    run_benchmark = benchmarks[parser.parse_args().benchmark]
    print(describe_environment(), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        print_table(["Metric", "Value"], run_benchmark(Path(directory)))


if __name__ == "__main__":
    main()
