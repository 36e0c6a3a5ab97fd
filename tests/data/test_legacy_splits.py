"""A stored run resumes with the splits, folds and fingerprints that 0.2.0 computed."""

import numpy as np
import pytest
import soundfile

from raytrainer.config import load_config
from raytrainer.data.splits.loading import load_splits
from raytrainer.runs.identity import apply_versioned_defaults
from tests.data.audio_support import encode_chirp, make_noise, write_noise
from tests.support import write_csv

CONFIGS = {
    "speakers": {"data.split": [70, 15, 15]},
    "one speaker": {"data.split": [95, 5, 0]},
    "recordings": {"data.speaker_column": "blank"},
    "speakers as classes": {"data.speaker_column": "label"},
    "overlapping test": {"data.test": "clips.csv"},
    "folds": {"data.folds": 3},
    "fold 2": {"data.folds": 3, "data.fold": 2},
    "fold column": {"data.fold_column": "session", "data.fold": 1},
    "frames": {"task": "frame", "data.background": "a"},
    "noise": {"augment.noise.folder": "noise"},
}
# The results of `summarize_splits` with the code of 0.2.0.
EXPECTED_SUMMARIES = {
    "speakers": "30:1bf2de5f069e 7:7898c3000200 7:317ea6cddd79",
    "one speaker": "40:688008ddc1ec 4:9b9826fa1a3a",
    "recordings": "40:ae156893db21 4:770d8c4aaaa9",
    "speakers as classes": "40:99c5d7523de2 4:489b88dadac0",
    "overlapping test": "40:688008ddc1ec 4:9b9826fa1a3a 44:fc048f722a0c",
    "folds": "44:fc048f722a0c int64 12313232121331212323132123132321213312123231",
    "fold 2": "25:1a5b16358b22 4:62e36e78fe89 15:f2ad22ef224f",
    "fold column": "26:fa2f3ece868e 3:0752c2a85227 15:f1d1f13cc32b",
    "frames": "40:688008ddc1ec 4:9b9826fa1a3a",
    "noise": "40:688008ddc1ec 4:9b9826fa1a3a 2:29820318ad6d",
}


def write_corpus(directory):
    """Write a corpus that has each input that new runs treat differently."""
    speakers = ["Anna", "anna", "01", "1", "b", "c", "d", "e", "f"]
    for index in range(40):
        write_noise(directory / f"{index}.wav", seed=index % 35)  # five duplicates
    soundfile.write(directory / "40.wav", np.stack([make_noise(40), -make_noise(40)], 1), 16000)
    soundfile.write(directory / "41.wav", make_noise(41, sample_count=1), 48000)
    for index in (42, 43):
        soundfile.write(directory / f"{index}.wav", np.zeros(800), 16000)
    encode_chirp(directory / "44.avi", "pcm_s16le", 16000, seconds=0.1)  # was skipped as corrupt
    rows = [
        {
            "path": f"{index}.{'avi' if index == 44 else 'wav'}",
            "label": "ab"[index % 2],
            "speaker": speakers[index * index % 23 % 9],
            "session": index % 3,
            "blank": "",
        }
        for index in range(45)
    ]
    write_csv(directory / "clips.csv", rows)
    (directory / "noise").mkdir()
    for name in ("40.wav", "41.wav"):
        (directory / "noise" / name).write_bytes((directory / name).read_bytes())


def make_stored_config(name):
    return load_config({"seed": 5, "data": {"train": "clips.csv", "skip_bad": True}}, CONFIGS[name])


def summarize_splits(config):
    splits = load_splits(config, "a" if config.task == "frame" else None, on_progress=None)
    corpora = [*splits.corpora.values(), *([splits.noise] if splits.noise else [])]
    summary = [f"{len(corpus)}:{corpus.compute_fingerprint()[:12]}" for corpus in corpora]
    if splits.folds is not None:
        summary += [splits.folds.dtype.name, "".join(map(str, splits.folds))]
    return " ".join(summary)


@pytest.mark.parametrize("name", CONFIGS)
def test_stored_run_keeps_its_splits_and_fingerprints(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path)
    config = apply_versioned_defaults(2, make_stored_config(name))
    assert summarize_splits(config) == EXPECTED_SUMMARIES[name]
