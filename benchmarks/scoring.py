"""Measures the peak memory of scoring many clips of many classes, with a tiny model.

python -m benchmarks.scoring [--clips 100000] [--classes 1000] [--only WORD]

The default size needs 6 GB of temporary disk. `train` runs one step without Ray, and then scores
the clips as its test split, saves the predictions and writes the report.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.common import (
    RAYTRAINER_COMMAND,
    ResultRow,
    create_parser,
    get_run_directory,
    measure_command,
    print_table,
    write_config,
)
from raytrainer import demo

_CLIP_SAMPLES = 800
_CLIPS_PER_FILE = 100
_SPEAKER_COUNT = 200
_TRAIN_SOURCE = """
import sys, raytrainer.api, benchmarks.without_ray
raytrainer.api._open_ray_cluster = benchmarks.without_ray.open_in_process_cluster
raytrainer.api.train(sys.argv[1])
"""
_WRITE_MODEL_SOURCE = """
import sys, benchmarks.scoring as scoring
scoring.write_classifier(sys.argv[1], scoring.make_labels(int(sys.argv[2])))
"""


def make_labels(class_count: int) -> list[str]:
    return [f"class{index:04d}" for index in range(class_count)]


def write_classifier(
    directory: str | Path, labels: list[str], head: str = "SequenceClassification"
) -> None:
    """Save a tiny, randomly initialized `WavLMFor<head>` with the classes `labels`."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.WavLMConfig(
        **demo.SMALL_ENCODER_CONFIG | {"num_hidden_layers": 1}, id2label=dict(enumerate(labels))
    )
    getattr(transformers, f"WavLMFor{head}")(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)


def write_manifest(directory: Path, split: str, clip_count: int, labels: list[str]) -> Path:
    """Write `directory/SPLIT.csv`, whose `clip_count` clips are segments of noise recordings."""
    rng = np.random.default_rng(list(split.encode()))
    manifest, clip_seconds = directory / f"{split}.csv", _CLIP_SAMPLES / demo.SAMPLE_RATE
    with manifest.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "start", "end", "label", "speaker"])
        for index in range(clip_count):
            file_index, segment_index = divmod(index, _CLIPS_PER_FILE)
            name = f"{split}-{file_index}.wav"
            if segment_index == 0:
                noise = rng.uniform(-0.5, 0.5, _CLIP_SAMPLES * _CLIPS_PER_FILE)
                soundfile.write(directory / name, noise, demo.SAMPLE_RATE)
            start, end = (round((segment_index + side) * clip_seconds, 3) for side in (0, 1))
            speaker = f"{split}{file_index % _SPEAKER_COUNT}"
            writer.writerow([name, start, end, labels[index % len(labels)], speaker])
    return manifest


def measure_commands(
    directory: Path, clip_count: int, class_count: int, name_filter: str
) -> Iterator[ResultRow]:
    """Measure each command whose name contains `name_filter`, on a corpus in `directory`."""
    model, labels = directory / "model", make_labels(class_count)
    # In a subprocess, because a child's peak memory includes its parent's at the fork.
    measure_command([sys.executable, "-c", _WRITE_MODEL_SOURCE, model, class_count])
    clip_counts = {"train": class_count, "valid": class_count, "test": clip_count}
    manifests = {
        split: write_manifest(directory, split, count, labels)
        for split, count in clip_counts.items()
    }
    config_path = write_config(
        directory,
        "scoring",
        data=manifests,
        model={"encoder": model, "time_mask": 0},
        train={"max_steps": 1, "fit_head": False},
    )
    run_directory = get_run_directory(config_path)
    commands: dict[str, list[object]] = {
        "evaluate": [*RAYTRAINER_COMMAND, "evaluate", model, manifests["test"]]
    }
    for command in ("evaluate", "predict"):
        for suffix in (".parquet", ".csv", ".jsonl"):
            commands[f"{command} --output {suffix}"] = [
                *(*RAYTRAINER_COMMAND, command, model, manifests["test"]),
                *("--output", directory / f"output{suffix}"),
            ]
    commands["run: train"] = [sys.executable, "-c", _TRAIN_SOURCE, config_path]
    commands["run: compare"] = [*RAYTRAINER_COMMAND, "compare", run_directory, run_directory]
    for name, arguments in commands.items():
        if name_filter in name:
            measurement = measure_command(arguments, {"XDG_CACHE_HOME": str(directory / "cache")})
            yield name, measurement.format_time_and_memory()
            for output in directory.glob("output.*"):
                output.unlink()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--clips", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--only", default="", help="such as evaluate, predict, .csv or run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raytrainer-scoring-") as directory:
        print_table(
            [f"{arguments.clips:,} clips of {arguments.classes:,} classes", "Time, peak memory"],
            measure_commands(Path(directory), arguments.clips, arguments.classes, arguments.only),
        )


if __name__ == "__main__":
    main()
