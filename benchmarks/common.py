"""Helpers for running, measuring and reporting benchmarks. Importing this does not import torch."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raytrainer.records import EpochRecord
from raytrainer.runs.record_io import read_history
from raytrainer.storage import StoragePath

RAYTRAINER_COMMAND = [sys.executable, "-m", "raytrainer"]
TRAIN_WITHOUT_RAY_COMMAND = [sys.executable, "-m", "benchmarks.without_ray"]
TOOLS_DIRECTORY = Path(__file__).parents[1] / ".tools"

type ResultRow = tuple[str, object]
"""A row of a two-column results table: its name and its value."""


class CommandMeasurement(NamedTuple):
    stdout: str
    seconds: float
    peak_memory_bytes: int

    def format_time_and_memory(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_memory_bytes / 1e9:.2f} GB"


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser whose help preserves the line breaks in `description`."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def resolve_path(path: str) -> Path:
    return Path(path).resolve()


def find_tool(name: str) -> str | None:
    """Return the path of the executable `name` on `PATH` or in `.tools`, or None."""
    search_path = f"{TOOLS_DIRECTORY}/bin:{TOOLS_DIRECTORY}/lint/node_modules/.bin"
    return shutil.which(name) or shutil.which(name, path=search_path)


def describe_environment() -> str:
    """Return one line with the GPU or CPU model, and the versions of torch and transformers."""
    import torch
    import transformers

    from raytrainer.ops.precision import resolve_precision

    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        # Older versions of torch have no `get_capabilities`.
        capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        cpu_name = capabilities.get("cpu_name", platform.processor())
        precision = resolve_precision("auto", torch.device("cpu"))
        instruction_set = torch.backends.cpu.get_cpu_capability()
        device = f"{os.cpu_count()} cores of {cpu_name}, {instruction_set}, {precision}"
    return f"{device}; torch {torch.__version__}, transformers {transformers.__version__}"


def write_config(directory: Path, run_name: str, **sections: Any) -> Path:
    """Write `sections` to `directory/RUN_NAME.yaml`, and return that path.

    The run directory is `get_run_directory` of that path, unless `sections` sets `storage`.
    """
    config_path = directory / f"{run_name}.yaml"
    values = {"storage": get_run_directory(config_path).parent, **sections}
    config_path.write_text(json.dumps(values, default=str))  # JSON is valid YAML
    return config_path


def get_run_directory(config_path: Path) -> Path:
    """Return the default run directory of a config that `write_config` wrote to `config_path`."""
    return config_path.parent / "runs" / config_path.stem


def read_epoch_records(config_path: Path) -> list[EpochRecord]:
    """Return the epoch records in the default run directory of `config_path`."""
    return read_history(StoragePath(str(get_run_directory(config_path))))


def measure_command(
    command: Sequence[object], extra_environment: Mapping[str, str] | None = None
) -> CommandMeasurement:
    """Run `command` with `extra_environment` added to this process's. Exit if it fails."""
    arguments = [str(argument) for argument in command]
    environment = {**os.environ, **(extra_environment or {})}
    start_time = time.monotonic()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout is not None
        stdout = process.stdout.read()
        _, wait_status, resource_usage = os.wait4(process.pid, 0)
    if exit_code := os.waitstatus_to_exitcode(wait_status):
        raise SystemExit(f"`{' '.join(arguments)}` failed with exit code {exit_code}.")
    peak_memory_bytes = resource_usage.ru_maxrss * 1024
    return CommandMeasurement(stdout, time.monotonic() - start_time, peak_memory_bytes)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each of `rows` is printed as soon as it is produced."""
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
