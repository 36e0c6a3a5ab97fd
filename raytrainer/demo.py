"""Synthetic vowels and a small, randomly initialized WavLM, to try raytrainer without downloads.

`python -m raytrainer.demo [DIRECTORY]` writes the corpus and encoder for `configs/demo.yaml`.
"""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

SAMPLE_RATE = 16000
# The first three formant frequencies of each vowel, in Hz.
FORMANTS = {"ah": (750, 1200, 2600), "ee": (290, 2300, 3000), "oo": (310, 800, 2300)}
SMALL_ENCODER_CONFIG: dict[str, Any] = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "conv_dim": [32] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
    "classifier_proj_size": 32,
}
_MAX_HARMONIC_HZ = 3800
_FORMANT_HALF_WIDTH_HZ = 90


def synthesize_vowel(
    label: str, pitch: float, seconds: float, rng: np.random.Generator
) -> np.ndarray:
    """Synthesize `seconds` of the vowel `label` as a float32 waveform of shape (samples,).

    The waveform is a sum of harmonics of `pitch` (Hz) with vibrato, weighted by their distance from
    the vowel's formants, plus white noise. All random parameters are drawn from `rng`.
    """
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    vibrato_hz, vibrato_phase = rng.uniform(2, 6), rng.uniform(0, 6)
    pitch_contour = pitch * (1 + 0.04 * np.sin(2 * np.pi * vibrato_hz * times + vibrato_phase))
    phases = 2 * np.pi * np.cumsum(pitch_contour) / SAMPLE_RATE

    harmonics = np.arange(1, int(_MAX_HARMONIC_HZ / pitch))
    formants = np.array(FORMANTS[label]) * rng.uniform(0.95, 1.05)
    offsets_hz = harmonics[:, None] * pitch - formants  # (harmonics, formants)
    amplitudes = (1 / (1 + (offsets_hz / _FORMANT_HALF_WIDTH_HZ) ** 2)).sum(1)

    waveform = np.sin(np.outer(phases, harmonics)) @ amplitudes
    noise = 0.01 * rng.standard_normal(len(times))
    waveform = waveform / max(np.abs(waveform).max(), 1e-6) + noise
    gain = rng.uniform(0.2, 0.7)
    return (waveform * gain).astype(np.float32)


def write_corpus(directory: Path, speaker_counts: dict[str, int], clips_per_speaker: int) -> None:
    """Write `audio/*.wav` and one `<split>.csv` manifest per split to `directory`.

    `speaker_counts` maps each split name to its number of speakers. Each speaker has
    `clips_per_speaker` clips, which cycle through the vowels.
    """
    rng = np.random.default_rng(0)
    labels = list(FORMANTS)
    (directory / "audio").mkdir(parents=True, exist_ok=True)
    for split, speaker_count in speaker_counts.items():
        rows = [("path", "label", "speaker")]
        for speaker_index in range(speaker_count):
            speaker = f"{split}{speaker_index}"
            speaker_pitch = rng.uniform(100, 220)
            for clip_index in range(clips_per_speaker):
                label = labels[clip_index % len(labels)]
                path = f"audio/{speaker}-{clip_index}-{label}.wav"
                pitch = speaker_pitch * rng.uniform(0.9, 1.1)
                seconds = rng.uniform(0.4, 1.5)
                soundfile.write(
                    directory / path, synthesize_vowel(label, pitch, seconds, rng), SAMPLE_RATE
                )
                rows.append((path, label, speaker))
        with (directory / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)


def write_encoder(
    directory: Path, family: str = "WavLM", normalize: bool = True, **config_values: Any
) -> None:
    """Save a randomly initialized transformers encoder. This sets torch's global seed to 0.

    Args:
        directory: The output directory.
        family: The prefix of the transformers class names: `WavLM`, `Wav2Vec2` or `Hubert`.
        normalize: The feature extractor's `do_normalize`.
        config_values: Arguments for the transformers config class.
    """
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**config_values)
    getattr(transformers, f"{family}Model")(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize).save_pretrained(directory)


def main() -> None:
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/demo-data")
    write_corpus(directory, {"train": 12, "valid": 3, "test": 4}, clips_per_speaker=12)
    # Layer norm, as in WavLM-large: group norm over time would flatten a steady vowel's spectrum.
    write_encoder(
        directory / "encoder",
        **SMALL_ENCODER_CONFIG,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )


if __name__ == "__main__":
    main()
