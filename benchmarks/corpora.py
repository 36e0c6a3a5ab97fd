"""Writes the corpora and encoders that the speed benchmarks use."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from raytrainer import demo
from raytrainer.config import load_config
from raytrainer.data.splits.loading import load_splits

# Arguments of `transformers.WavLMConfig`, by model size.
ENCODER_CONFIGS: dict[str, dict[str, Any]] = {
    "small": demo.SMALL_ENCODER_CONFIG,
    "base": {},
    "large": {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "feat_extract_norm": "layer",
        "do_stable_layer_norm": True,
    },
}


def get_or_create_encoder(parent_directory: Path, model_size: str) -> Path:
    """Return `parent_directory/model_size`. If it is missing, save a random WavLM there."""
    encoder_directory = parent_directory / model_size
    if not encoder_directory.exists():
        demo.write_encoder(encoder_directory, **ENCODER_CONFIGS[model_size])
    return encoder_directory


def select_batches(durations: np.ndarray, batch_count: int, batch_size: int) -> np.ndarray:
    """Return indices into `durations` for `batch_count` batches at evenly spaced quantiles.

    Each batch has `batch_size` clips that are adjacent in order of duration. A peer that groups by
    length therefore pads this subset as little as it would pad the full corpus.
    """
    sorted_indices = np.argsort(durations, kind="stable")
    centers = (np.arange(batch_count) + 0.5) * len(sorted_indices) / batch_count
    starts = (centers - batch_size / 2).astype(int).clip(min=0)
    return np.concatenate([sorted_indices[start : start + batch_size] for start in starts])


def write_subset_manifests(
    manifest: Path,
    output_directory: Path,
    batch_count: int,
    batch_size: int,
    has_events: bool = False,
) -> dict[str, Any]:
    """Write manifests to `output_directory` for the `select_batches` subset of `manifest`.

    With `has_events`, each clip has timed events instead of one label. Returns the config's `data`
    section.
    """
    config = load_config({"data": {"train": manifest, "valid": manifest}})
    background_label = "neutral" if has_events else None
    corpus = load_splits(config, background_label, None).corpora["train"]
    subset = corpus.take(select_batches(corpus.durations, batch_count, batch_size))
    entries: list[dict[str, Any]]
    if has_events:
        entries = [
            {"path": clip.audio, "events": [event._asdict() for event in clip.events]}
            for clip in subset
        ]
    else:
        entries = [{"path": clip.audio, "label": clip.label} for clip in subset]
    return _write_manifests(output_directory, entries)


def get_conversational_durations(data_directory: Path | None) -> np.ndarray:
    """Return IEMOCAP's clip durations in seconds, limited to 30.

    If `data_directory` lacks them, sample a log-normal distribution that was fitted to them.
    """
    if data_directory and (path := data_directory / "iemocap-durations.txt").exists():
        durations = np.loadtxt(path)
    else:
        durations = np.random.default_rng(0).lognormal(mean=1.28, sigma=0.68, size=5531)
    return durations.clip(max=30)


def write_conversational_corpus(
    data_directory: Path | None, output_directory: Path, batch_count: int, batch_size: int
) -> dict[str, Any]:
    """Write `batch_count * batch_size` synthetic vowels and their manifests to `output_directory`.

    The durations come from `get_conversational_durations(data_directory)`. Returns the config's
    `data` section.
    """
    rng = np.random.default_rng(0)
    all_durations = get_conversational_durations(data_directory)
    durations = all_durations[select_batches(all_durations, batch_count, batch_size)]
    labels = list(demo.FORMANTS)
    # Each clip is a slice of at most 30 s that starts in the first 10 s of a 40 s vowel.
    vowels = {label: demo.synthesize_vowel(label, 200, 40, rng) for label in labels}
    entries = []
    for index, seconds in enumerate(durations):
        label = labels[index % len(labels)]
        path = output_directory / f"{index}.wav"
        start = rng.integers(10 * demo.SAMPLE_RATE)
        waveform = vowels[label][start : start + round(seconds * demo.SAMPLE_RATE)]
        soundfile.write(path, waveform, demo.SAMPLE_RATE)
        entries.append({"path": str(path), "label": label})
    return _write_manifests(output_directory, entries)


def _write_manifests(output_directory: Path, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Write a training manifest with all `entries`, and a validation manifest with the first."""
    manifests: dict[str, Any] = {"allow_overlap": True}  # the `data` section of a config
    for split, split_entries in (("train", entries), ("valid", entries[:1])):
        manifests[split] = output_directory / f"{split}.jsonl"
        manifests[split].write_text("".join(json.dumps(entry) + "\n" for entry in split_entries))
    return manifests
