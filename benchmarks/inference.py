"""Compares prediction throughput with transformers at several batch sizes, and times start-up.

cpu:  WavLM-base on 128 clips of emodb/test.csv in the --data directory, and start-up times
gpu:  WavLM-large on 2,048 clips with conversational durations
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import soundfile
import torch
import transformers

import raytrainer
from benchmarks import corpora
from benchmarks.common import (
    RAYTRAINER_COMMAND,
    create_parser,
    describe_environment,
    print_table,
    resolve_path,
    write_config,
)
from raytrainer.ops.precision import resolve_precision


class PeerTrial(NamedTuple):
    """Settings with which to measure transformers."""

    dtype: torch.dtype
    audio_paths: list[str]  # sorted by duration
    batch_sizes: Sequence[int]


def get_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.monotonic()
    function(*arguments)
    return time.monotonic() - start_time


def time_until_output(arguments: Sequence[object], expected_text: str) -> float:
    """Return the seconds until `raytrainer ARGUMENTS` prints `expected_text`, then terminate it."""
    command = [*RAYTRAINER_COMMAND, *map(str, arguments)]
    start_time = time.monotonic()
    with subprocess.Popen(
        command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout is not None
        if not any(expected_text in line for line in process.stdout):
            raise SystemExit(f"`{' '.join(command)}` exited without printing {expected_text!r}.")
        seconds = time.monotonic() - start_time
        process.terminate()
        process.stdout.read()
    return seconds


def sum_durations(audio_paths: Sequence[str]) -> float:
    return sum(soundfile.info(path).duration for path in audio_paths)


def read_paths_and_labels(manifest: Path) -> tuple[list[str], list[str]]:
    """Return the audio paths in the JSON Lines `manifest`, and its sorted distinct labels."""
    entries = [json.loads(line) for line in manifest.read_text().splitlines()]
    return [entry["path"] for entry in entries], sorted({entry["label"] for entry in entries})


def save_classifier(encoder_directory: Path, labels: list[str], output_directory: Path) -> None:
    """Save the model in `encoder_directory` to `output_directory`, with a new head for `labels`."""
    model = transformers.AutoModelForAudioClassification.from_pretrained(
        encoder_directory, id2label=dict(enumerate(labels)), use_weighted_layer_sum=True
    )
    model.save_pretrained(output_directory)
    preprocessor = transformers.AutoFeatureExtractor.from_pretrained(encoder_directory)
    preprocessor.save_pretrained(output_directory)


@torch.inference_mode()
def measure_transformers(model_directory: Path, trial: PeerTrial) -> dict[int, float]:
    """Return audio seconds per second of `model_directory` for each of `trial.batch_sizes`."""
    device = get_device()
    model = transformers.AutoModelForAudioClassification.from_pretrained(
        model_directory, dtype=trial.dtype
    )
    model.to(device).eval()
    preprocessor = transformers.AutoFeatureExtractor.from_pretrained(model_directory)

    def predict_files(audio_paths: list[str], batch_size: int) -> None:
        for start in range(0, len(audio_paths), batch_size):
            batch_paths = audio_paths[start : start + batch_size]
            batch = preprocessor(
                [soundfile.read(path, dtype="float32")[0] for path in batch_paths],
                sampling_rate=16000,
                padding=True,
                return_attention_mask=batch_size > 1,
                return_tensors="pt",
            )
            model(**batch.to(device=device, dtype=trial.dtype)).logits.cpu()

    predict_files(trial.audio_paths[:1], 1)  # warm-up
    audio_seconds = sum_durations(trial.audio_paths)
    return {
        batch_size: audio_seconds / time_call(predict_files, trial.audio_paths, batch_size)
        for batch_size in trial.batch_sizes
    }


def compare_prediction(
    model_directory: Path, manifest: Path, audio_paths: list[str], peer_trials: list[PeerTrial]
) -> None:
    """Print the throughput of raytrainer, and of transformers in each of `peer_trials`.

    Both load `model_directory`. raytrainer predicts `audio_paths` and evaluates `manifest`, which
    lists the same files.
    """
    classifier = raytrainer.load(model_directory)
    audio_seconds = sum_durations(audio_paths)
    classifier.predict(audio_paths[:1])  # warm-up
    # The first call also validates each file. Later calls read that result from the cache.
    throughputs = {
        "raytrainer, predict": audio_seconds / time_call(classifier.predict, audio_paths),
        "raytrainer, predict again": audio_seconds / time_call(classifier.predict, audio_paths),
        "raytrainer, evaluate": audio_seconds / time_call(classifier.evaluate, manifest),
    }
    for trial in peer_trials:
        for batch_size, throughput in measure_transformers(model_directory, trial).items():
            throughputs[f"transformers, {trial.dtype}, batches of {batch_size}"] = throughput
    baseline = throughputs["raytrainer, predict"]
    print_table(
        ["Prediction", "Audio s/s", "raytrainer's speedup"],
        [
            (name, f"{throughput:.2f}", f"{baseline / throughput:.2f}x")
            for name, throughput in throughputs.items()
        ],
    )


def measure_startup(config_path: Path, model_directory: Path, audio_path: str) -> None:
    """Print each command's latency from process start to its first relevant output.

    `train` runs `config_path`, and `predict` runs `model_directory` on `audio_path`.
    """
    latencies = {
        "--help": time_until_output(["--help"], "Usage"),
        "A config error": time_until_output(["train", config_path, "train.epoch=1"], "Error"),
        "A base model's first prediction": time_until_output(
            ["predict", model_directory, audio_path], audio_path
        ),
        "The end of a cold train's first step": time_until_output(
            ["train", config_path, "train.fit_head=false"], "step 1/"
        ),
    }
    print_table(
        ["Start-up", "Seconds"], [(name, f"{seconds:.2f}") for name, seconds in latencies.items()]
    )


def run_cpu_benchmark(data_directory: Path, output_directory: Path) -> None:
    manifests = corpora.write_subset_manifests(
        data_directory / "emodb/test.csv", output_directory, batch_count=16, batch_size=8
    )
    audio_paths, labels = read_paths_and_labels(manifests["train"])
    encoder_directory = corpora.get_or_create_encoder(output_directory, "base")
    model_directory = output_directory / "model"
    save_classifier(encoder_directory, labels, model_directory)
    # Emulated bf16 is slow, so it is measured on one batch only.
    is_bf16_emulated = resolve_precision("auto", get_device()) == "fp32"
    bf16_paths = audio_paths[16:24] if is_bf16_emulated else audio_paths
    batch_sizes = (1, 2, 4, 8)
    peer_trials = [
        PeerTrial(torch.float32, audio_paths, batch_sizes),
        PeerTrial(torch.bfloat16, bf16_paths, batch_sizes),
    ]
    compare_prediction(model_directory, manifests["train"], audio_paths, peer_trials)
    config_path = write_config(
        output_directory, "startup", data=manifests, model={"encoder": encoder_directory}
    )
    measure_startup(config_path, model_directory, audio_paths[20])


def run_gpu_benchmark(data_directory: Path | None, output_directory: Path) -> None:
    manifests = corpora.write_conversational_corpus(
        data_directory, output_directory, batch_count=64, batch_size=32
    )
    audio_paths, labels = read_paths_and_labels(manifests["train"])
    encoder_directory = corpora.get_or_create_encoder(output_directory, "large")
    model_directory = output_directory / "model"
    save_classifier(encoder_directory, labels, model_directory)
    peer_trials = [PeerTrial(torch.bfloat16, audio_paths, batch_sizes=(16, 32, 64))]
    compare_prediction(model_directory, manifests["train"], audio_paths, peer_trials)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("workload", choices=["cpu", "gpu"])
    parser.add_argument("--data", type=resolve_path, help="the directory that contains the corpora")
    options = parser.parse_args()
    if options.workload == "cpu" and not options.data:
        parser.error("cpu requires --data")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(describe_environment(), flush=True)
    run_benchmark = run_gpu_benchmark if options.workload == "gpu" else run_cpu_benchmark
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(options.data, Path(directory))


if __name__ == "__main__":
    main()
