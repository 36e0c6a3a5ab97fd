"""Injects process kills and S3 outages at random times, and compares with a fault-free run.

Each run is `raytrainer train` on 2 workers, on a local Ray cluster, with its checkpoints in S3.
"""

import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil

from benchmarks.common import create_parser, describe_environment, print_table, write_config
from benchmarks.s3_proxy import S3Proxy
from benchmarks.s3_server import run_s3_server
from benchmarks.training_process import STORAGE_URL, RunOutputs, TrainingProcess
from raytrainer import demo

ANY_WORKER = "worker"
UPLOADING_WORKER = "rank 0 during an upload"
DRIVER = "driver"
CLUSTER = "cluster"
KILL_TARGETS = (ANY_WORKER, UPLOADING_WORKER, DRIVER, CLUSTER)
UPLOAD_TIMEOUT_SECONDS = 60

type Fault = str | float
"""One of `KILL_TARGETS`, or the duration of an S3 outage in seconds."""


def count_listening_sockets(process: psutil.Process) -> int:
    return sum(connection.status == psutil.CONN_LISTEN for connection in process.net_connections())


def is_live_ray_worker(process: psutil.Process) -> bool:
    is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return is_alive and "ray::" in process.name()


def kill_rank_zero_during_upload(training: TrainingProcess) -> None:
    """Block until rank 0 of `training` starts to upload a tensor file, and kill it then."""
    # Rank 0 listens on one more port than rank 1, which connects to it.
    rank_zero = max(training.find_workers(), key=count_listening_sockets)
    killed = threading.Event()

    def kill_on_tensor_upload(key: str) -> None:
        if key.endswith(".safetensors") and not killed.is_set():
            rank_zero.kill()
            killed.set()

    training.proxy.on_write = kill_on_tensor_upload
    assert killed.wait(UPLOAD_TIMEOUT_SECONDS), training.read_log()
    training.proxy.on_write = None


def restart_driver(training: TrainingProcess, also_kill: Iterable[psutil.Process]) -> None:
    """Kill the driver of `training` and the processes in `also_kill`, then start a new driver."""
    for process in [training.driver, *also_kill]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    training.driver.wait()
    training.start_driver()


def kill_and_verify_recovery(training: TrainingProcess, target: str, rng: random.Random) -> float:
    """Kill `target`, and assert that `training` resumes without losing a committed checkpoint.

    `rng` selects the worker for `ANY_WORKER`. Returns the seconds until a new launch commits.
    """
    descendants = training.driver.children(recursive=True)
    launch = training.get_latest_commit().launch
    committed_step = training.read_committed_step()
    if target == ANY_WORKER:
        rng.choice(training.find_workers()).kill()
    elif target == UPLOADING_WORKER:
        kill_rank_zero_during_upload(training)
    else:
        restart_driver(training, also_kill=descendants if target == CLUSTER else ())
    recovery_seconds = training.wait_for_relaunch(launch)
    resumed_step = training.read_resumed_step()
    assert resumed_step >= committed_step, (
        f"Training resumed from step {resumed_step}, but step {committed_step} was committed."
    )
    if target in (DRIVER, CLUSTER):
        orphans = [process for process in descendants if is_live_ray_worker(process)]
        assert not orphans, f"These Ray workers outlived the killed driver: {orphans}"
    return recovery_seconds


def run_schedule(
    training: TrainingProcess, schedule: Sequence[Fault], rng: random.Random
) -> tuple[RunOutputs, list[float]]:
    """Inject each fault of `schedule` into `training`, after a checkpoint and a delay from `rng`.

    Returns the finished run's outputs, and the recovery time in seconds of each worker kill.
    """
    recovery_times = []
    for fault in schedule:
        training.wait_for_checkpoint()
        time.sleep(rng.uniform(0, 0.3))
        if isinstance(fault, str):
            recovery_seconds = kill_and_verify_recovery(training, fault, rng)
            if fault in (ANY_WORKER, UPLOADING_WORKER):
                recovery_times.append(recovery_seconds)
        else:
            with training.proxy.simulate_outage():
                time.sleep(fault)
    outputs = training.wait_for_outputs()
    kill_count = sum(fault in KILL_TARGETS for fault in schedule)
    assert training.read_restart_count() == kill_count, training.read_log()
    return outputs, recovery_times


def write_corpus_and_config(directory: Path, epoch_count: int) -> Path:
    """Write a corpus of 9 steps per epoch to `directory`, and return the path of its config."""
    demo.write_corpus(directory, {"train": 6, "valid": 1}, clips_per_speaker=6)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    return write_config(
        directory,
        "faults",
        storage=STORAGE_URL,
        data={"train": directory / "train.csv", "valid": directory / "valid.csv"},
        model={
            "encoder": directory / "encoder",
            "dropout": 0.1,
            "layerdrop": 0.3,
            "time_mask": 0.2,
        },
        train={"epochs": epoch_count, "batch_size": 4, "lr": 1e-3},
        augment={name: {} for name in ("noise", "drop_freq", "drop_chunk", "speed")},
        scaling={"workers": 2, "device": "cpu"},
        checkpoint={"every_steps": 2},
    )


def run_fault_schedules(
    directory: Path, proxy: S3Proxy, schedules: Sequence[Sequence[Fault]], seed: int = 0
) -> tuple[list[bool], list[float]]:
    """Train one fault-free run, and then one run for each of `schedules`.

    Args:
        directory: Receives the corpus, the config and the logs.
        proxy: The proxy that `s3_server` yields.
        schedules: The faults of each run, in order.
        seed: Seeds the timing of the faults and the choice of workers.

    Returns:
        For each schedule, whether the outputs equal the fault-free run's; and for each worker
        kill, the recovery time in seconds.
    """
    rng = random.Random(seed)
    config_path = write_corpus_and_config(directory, 8 + 2 * max(map(len, schedules)))
    all_outputs, all_recovery_times = [], []
    for run_index, schedule in enumerate([[], *schedules]):
        training = TrainingProcess(config_path, f"seed{seed}-run{run_index}", proxy)
        try:
            outputs, recovery_times = run_schedule(training, schedule, rng)
        finally:
            training.kill_process_tree()
        all_outputs.append(outputs)
        all_recovery_times += recovery_times
        is_equal = outputs == all_outputs[0]
        print(f"run {run_index}: {schedule}: equal={is_equal} {recovery_times}", flush=True)
    expected_outputs, *outputs_with_faults = all_outputs
    return [outputs == expected_outputs for outputs in outputs_with_faults], all_recovery_times


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--kills", type=int, default=52, help="the total number of kills")
    parser.add_argument(
        "--outages", type=float, nargs="*", default=[2, 10, 30, 60], help="durations in seconds"
    )
    parser.add_argument("--runs", type=int, default=4, help="the number of runs with faults")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kills = [KILL_TARGETS[index % len(KILL_TARGETS)] for index in range(options.kills)]
    faults = kills + options.outages
    random.Random(options.seed).shuffle(faults)
    schedules = [faults[run_index :: options.runs] for run_index in range(options.runs)]
    print(describe_environment(), flush=True)
    with tempfile.TemporaryDirectory() as directory, run_s3_server() as proxy:
        is_equal, recovery_times = run_fault_schedules(
            Path(directory), proxy, schedules, options.seed
        )
    median_seconds = statistics.median_high(recovery_times)
    print_table(
        ["Metric", "Value"],
        [
            *((f"Kills: {target}", count) for target, count in Counter(kills).items()),
            ("Outages, in seconds", options.outages),
            ("Runs bit-equal to the fault-free one", f"{sum(is_equal)} of {len(is_equal)}"),
            (
                "From a worker's death to a new checkpoint",
                f"median {median_seconds:.1f} s, maximum {max(recovery_times):.1f} s",
            ),
        ],
    )
    raise SystemExit(0 if all(is_equal) else 1)


if __name__ == "__main__":
    main()
