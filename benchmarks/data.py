"""Measures data loading on large manifests, many files and long recordings.

manifest:  read 100,000 and 1,000,000 rows, and sample the first epoch's batches.
audit:     run `raytrainer check` on the same row counts, including imports and model loading.
scan:      validate audio files with a cold and a warm cache (--corpus DIRECTORY).
s3:        train with the audio on the local disk and in S3 (--corpus DIRECTORY).
long:      predict a six-minute and a one-hour recording.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from benchmarks.common import (
    RAYTRAINER_COMMAND,
    ResultRow,
    create_parser,
    describe_environment,
    get_run_directory,
    measure_command,
    print_table,
    read_epoch_records,
    resolve_path,
    write_config,
)
from benchmarks.s3_server import run_s3_server, upload_corpus
from raytrainer import demo
from raytrainer.config import ReadingConfig
from raytrainer.data.inputs import load_unlabelled_corpus
from raytrainer.storage import StoragePath

ROW_COUNTS = (100_000, 1_000_000)


def generate_manifest_entries(row_count: int) -> Iterator[dict[str, Any]]:
    """Yield `row_count` entries with 997 speakers, 50 labels and durations of 1 to 10 s."""
    for index in range(row_count):
        yield {
            "path": f"audio/{index % 997:04d}/clip-{index:08d}.flac",
            "duration": 1 + index % 900 / 100,
            "label": f"class{index % 50}",
            "speaker": f"s{index % 997}",
        }


def write_synthetic_manifest(path: Path, row_count: int) -> None:
    """Write `row_count` rows to `path`, as CSV or JSON Lines according to its suffix."""
    entries = generate_manifest_entries(row_count)
    with path.open("w") as file:
        if path.suffix == ".csv":
            file.write("path,duration,label,speaker\n")
            file.writelines(",".join(map(str, entry.values())) + "\n" for entry in entries)
        else:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)


def measure_manifest_loading(directory: Path) -> Iterator[ResultRow]:
    """Measure `benchmarks.sample_epoch` on manifests that are written to `directory`."""
    for file_format, row_count in itertools.product(("csv", "jsonl"), ROW_COUNTS):
        manifest = directory / f"clips.{file_format}"
        write_synthetic_manifest(manifest, row_count)
        measurement = measure_command([sys.executable, "-m", "benchmarks.sample_epoch", manifest])
        yield f"{row_count:,} rows of {file_format}", measurement.format_time_and_memory()


def measure_check_command(directory: Path) -> Iterator[ResultRow]:
    """Measure `raytrainer check` on manifests in `directory` that repeat the same 300 files."""
    demo.write_corpus(directory, {"train": 10}, clips_per_speaker=30)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    header, *lines = (directory / "train.csv").read_text().splitlines(keepends=True)
    manifest = directory / "all.csv"
    config_path = write_config(
        directory, "audit", data={"train": manifest}, model={"encoder": directory / "encoder"}
    )
    for row_count in ROW_COUNTS:
        with manifest.open("w") as file:
            file.write(header)
            file.writelines(itertools.islice(itertools.cycle(lines), row_count))
        measurement = measure_command([*RAYTRAINER_COMMAND, "check", config_path])
        yield (
            f"`check` of {row_count:,} rows over {len(lines)} files",
            measurement.format_time_and_memory(),
        )


def measure_audio_validation(cache_directory: Path, corpus_directory: Path) -> Iterator[ResultRow]:
    """Validate the audio in `corpus_directory` twice, starting with an empty `cache_directory`."""
    os.environ["XDG_CACHE_HOME"] = str(cache_directory)
    for row_name in ("First check", "Checked before"):
        start_time = time.monotonic()
        corpus = load_unlabelled_corpus([str(corpus_directory)], ReadingConfig(), False, None)
        files_per_second = len(corpus) / (time.monotonic() - start_time)
        yield (
            f"{row_name}: {len(corpus)} files of {corpus.durations.mean():.1f} s",
            f"{files_per_second:,.0f} files/s",
        )


def measure_s3_throughput(directory: Path, corpus_directory: Path) -> Iterator[ResultRow]:
    """Train one epoch in `directory` on `corpus_directory`, and one on a copy of it in S3."""
    demo.write_encoder(directory / "encoder", num_hidden_layers=2)
    with run_s3_server():
        corpus_paths = {
            "disk": StoragePath(str(corpus_directory)),
            "s3": upload_corpus(corpus_directory),
        }
        throughputs = {}
        for source, corpus_path in corpus_paths.items():
            config_path = write_config(
                directory,
                source,
                data={"train": corpus_path / "train.csv", "valid": corpus_path / "valid.csv"},
                model={"encoder": directory / "encoder"},
                train={"epochs": 1},
            )
            measure_command([*RAYTRAINER_COMMAND, "train", config_path])
            throughputs[source] = read_epoch_records(config_path)[0]["audio_seconds_per_second"]
            relative_throughput = throughputs[source] / throughputs["disk"]
            yield (
                f"First epoch from {source}",
                f"{throughputs[source]:.1f} audio s/s ({relative_throughput:.0%})",
            )


def measure_long_prediction(directory: Path) -> Iterator[ResultRow]:
    """Train a small frame classifier in `directory`, and measure `predict` on long recordings."""
    demo.write_corpus(directory, {"train": 2, "valid": 1}, clips_per_speaker=3)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    config_path = write_config(
        directory,
        "frames",
        task="frame",
        data={
            "train": directory / "train.csv",
            "valid": directory / "valid.csv",
            "background": "ah",
        },
        model={"encoder": directory / "encoder"},
        train={"epochs": 1},
    )
    measure_command([*RAYTRAINER_COMMAND, "train", config_path])
    one_minute_waveform = demo.synthesize_vowel("ee", 200, 60, np.random.default_rng(0))
    for minutes in (6, 60):
        audio_path = directory / f"{minutes}.flac"
        with soundfile.SoundFile(audio_path, "w", demo.SAMPLE_RATE, channels=1) as file:
            for _ in range(minutes):
                file.write(one_minute_waveform)
        measurement = measure_command(
            [*RAYTRAINER_COMMAND, "predict", get_run_directory(config_path), audio_path, "--json"]
        )
        yield f"{minutes} minutes", measurement.format_time_and_memory()


def main() -> None:
    benchmarks: dict[str, Callable[[Path], Iterator[ResultRow]]] = {
        "manifest": measure_manifest_loading,
        "audit": measure_check_command,
        "scan": lambda directory: measure_audio_validation(directory, options.corpus),
        "s3": lambda directory: measure_s3_throughput(directory, options.corpus),
        "long": measure_long_prediction,
    }
    parser = create_parser(__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--corpus", type=resolve_path)
    options = parser.parse_args()
    if options.benchmark in ("scan", "s3") and not options.corpus:
        parser.error(f"{options.benchmark} requires --corpus")
    with tempfile.TemporaryDirectory() as directory:
        print_table(["Workload", "Result"], benchmarks[options.benchmark](Path(directory)))
    # This imports torch, so it runs last: a subprocess's peak memory starts at its parent's.
    print(describe_environment())


if __name__ == "__main__":
    main()
