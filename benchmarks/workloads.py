"""Describes a training workload, writes its config, and trains it with raytrainer."""

import importlib.util
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import corpora
from benchmarks.common import (
    RAYTRAINER_COMMAND,
    TRAIN_WITHOUT_RAY_COMMAND,
    get_run_directory,
    measure_command,
    read_epoch_records,
    write_config,
)
from raytrainer.records import EpochRecord
from raytrainer.training.allocator import ALLOCATOR_ENVIRONMENT

EMODB_MANIFEST = "emodb/train.csv"


class Variant(NamedTuple):
    """An additional raytrainer run of a workload. The fields are arguments of `run_workload`."""

    overrides: Sequence[str]
    core_count: int | None


@dataclass
class Workload:
    """The data, model and config of one training benchmark.

    Attributes:
        manifest: A path relative to the data directory, or None for synthetic clips with
            conversational durations.
        model_size: A key of `corpora.ENCODER_CONFIGS`.
        config_values: Config sections and top-level keys, merged into the generated config.
        peers: The names of the other trainers to compare with.
        variants: Additional raytrainer runs, by display name.
    """

    manifest: str | None
    batch_count: int
    batch_size: int = 8
    model_size: str = "base"
    epoch_count: int = 3
    config_values: dict[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = ("Trainer",)
    variants: dict[str, Variant] = field(default_factory=dict)


class WorkloadResult(NamedTuple):
    history: list[EpochRecord]
    command_seconds: float


def write_workload(
    workload: Workload, data_directory: Path | None, output_directory: Path, scale: float = 1
) -> Path:
    """Write the manifests, encoder and config of `workload`, and return the config's path.

    Args:
        data_directory: Contains the corpora. It may be None if `workload.manifest` is None.
        output_directory: Receives the files, and later the run directory.
        scale: Multiplies `workload.batch_count`.
    """
    batch_count = round(workload.batch_count * scale)
    if workload.manifest is None:
        manifests = corpora.write_conversational_corpus(
            data_directory, output_directory, batch_count, workload.batch_size
        )
    elif data_directory is None:
        raise SystemExit(f"Pass --data with the directory that contains {workload.manifest}.")
    else:
        manifests = corpora.write_subset_manifests(
            data_directory / workload.manifest,
            output_directory,
            batch_count,
            workload.batch_size,
            has_events=workload.config_values.get("task") == "frame",
        )
    sections: dict[str, Any] = {
        "data": manifests,
        "model": {"encoder": corpora.get_or_create_encoder(output_directory, workload.model_size)},
        "train": {
            "epochs": workload.epoch_count,
            "batch_size": workload.batch_size,
            "fit_head": False,
        },
        "scaling": {"workers": 1},
    }
    for key, value in workload.config_values.items():
        sections[key] = sections[key] | value if key in sections else value
    return write_config(output_directory, "workload", **sections)


def run_workload(
    config_path: Path, overrides: Sequence[str] = (), core_count: int | None = None
) -> WorkloadResult:
    """Train `config_path` in a subprocess, on a local Ray cluster if Ray is installed.

    The run directory is deleted afterwards, so the next call does not resume from it.

    Args:
        overrides: `KEY=VALUE` arguments for the command.
        core_count: If set, pins the process to this many cores. It then trains without Ray, whose
            processes would compete for them.
    """
    environment = {"RAY_ADDRESS": "local"}
    if core_count:
        command = ["taskset", "--cpu-list", f"0-{core_count - 1}", *TRAIN_WITHOUT_RAY_COMMAND]
        environment |= ALLOCATOR_ENVIRONMENT
    elif importlib.util.find_spec("ray"):
        command = [*RAYTRAINER_COMMAND, "train"]
    else:
        command = TRAIN_WITHOUT_RAY_COMMAND
    measurement = measure_command([*command, config_path, *overrides], environment)
    history = read_epoch_records(config_path)
    shutil.rmtree(get_run_directory(config_path))
    return WorkloadResult(history, measurement.seconds)
