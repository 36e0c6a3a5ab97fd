"""The training loop on one worker."""

import math

import numpy as np
import pytest
import soundfile
import torch

import raytrainer
from raytrainer import InputError, TrainingError
from raytrainer.models.wav2vec2 import Wav2Vec2Encoder
from raytrainer.ops.reference import ReferenceOps
from raytrainer.training import worker
from tests.support import (
    assert_close,
    load_last_weights,
    read_csv_rows,
    read_epoch_records,
    train_in_process,
    write_csv,
)

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.mark.parametrize("device", DEVICES)
def test_model_overfits_and_result_scores_best_checkpoint(make_config, corpus, device):
    precision = "fp32" if device == "cpu" else "auto"
    config = make_config(
        {
            "data.valid": corpus / "train.csv",
            "data.allow_overlap": True,
            "train.calibrate": False,
            "model": {"dropout": 0, "time_mask": 0},
            "train": {"epochs": 30, "head_lr": 0.01, "precision": precision},
            "scaling.device": device,
        }
    )
    metrics = train_in_process(config).metrics
    assert metrics["valid"]["accuracy"] == 1
    scores_by_epoch = [record["valid"] for record in read_epoch_records(config)]
    best_loss = scores_by_epoch[metrics["best_epoch"] - 1]["loss"]
    assert best_loss == pytest.approx(metrics["valid"]["loss"])
    assert best_loss == min(scores["loss"] for scores in scores_by_epoch if scores["uar"] == 1)


@pytest.mark.parametrize("freeze", ["conv", "encoder"])
def test_deferred_metric_sync_matches_eager_losses(make_config, monkeypatch, freeze):
    settings = {
        "model": {"dropout": 0, "freeze": freeze},
        "train.lr": 1e-4,
        "checkpoint.every_steps": 2,
    }
    eager, deferred = (make_config(settings | {"name": name}) for name in ("eager", "deferred"))
    train_in_process(eager)
    # With `ReferenceOps`, the loop reads each step's metrics one step later, as on a GPU.
    monkeypatch.setattr(worker, "create_ops", lambda device, dtype, _: ReferenceOps(device, dtype))
    train_in_process(deferred)
    for actual, expected in zip(
        read_epoch_records(deferred), read_epoch_records(eager), strict=True
    ):
        assert_close(actual["losses"], expected["losses"], 1e-3)


def test_early_stopping_after_epochs_without_improvement(make_config):
    config = make_config({"train": {"epochs": 20, "patience": 2, "lr": 0, "head_lr": 0}})
    metrics = train_in_process(config).metrics
    assert (metrics["epochs"], metrics["best_epoch"]) == (3, 1)


def test_balanced_class_weights_are_inverse_frequencies(make_config, corpus, tmp_path):
    rows = read_csv_rows(corpus / "train.csv")
    majority_rows = [row for row in rows if row["label"] == "ee"]
    manifest = write_csv(tmp_path / "imbalanced.csv", rows + majority_rows * 2)

    def compute_final_loss(name, weights):
        config = make_config({"name": name, "data.train": manifest, "train.class_weights": weights})
        train_in_process(config)
        return read_epoch_records(config)[-1]["train_loss"]

    expected = pytest.approx(compute_final_loss("explicit", {"AH": 3, "oo": 3}), abs=1e-5)
    assert compute_final_loss("balanced", "balanced") == expected
    assert compute_final_loss("unweighted", None) != expected


def test_divergence_fails_the_run_and_last_checkpoint_stays_finite(make_config):
    config = make_config({"train": {"lr": 1e30, "head_lr": 1e30}})
    with pytest.raises(TrainingError, match=r"(finite|NaN).*train\.lr"):
        train_in_process(config)
    assert all(value.isfinite().all() for value in load_last_weights(config).values())


@pytest.mark.parametrize("task", ["utterance", "frame"])
def test_short_silent_and_long_clips_train_within_window_size(
    make_config, corpus, tmp_path, monkeypatch, task
):
    rows = read_csv_rows(corpus / "valid.csv")
    waveforms = {
        "short": np.ones(3) / 2,
        "silent": np.zeros(9000),
        "long": np.sin(np.arange(600 * 16000) / 9) / 2,
    }
    for name, waveform in waveforms.items():
        soundfile.write(tmp_path / f"{name}.wav", waveform, 16000)
        rows.append({"path": f"{name}.wav", "label": "ah", "speaker": name})
    manifest = write_csv(tmp_path / "edge_cases.csv", rows)
    frame_counts, compute_features = [], Wav2Vec2Encoder.compute_features

    def record_frame_counts(encoder, batch):
        frame_counts.extend(batch.frame_counts)
        return compute_features(encoder, batch)

    monkeypatch.setattr(Wav2Vec2Encoder, "compute_features", record_frame_counts)
    config = make_config(
        {
            "task": task,
            "data": {
                "train": manifest,
                "valid": manifest,
                "allow_overlap": True,
                "test": None,
                "background": "ah",
            },
            "model.window_seconds": 4,
            "train": {"epochs": 1, "batch_size": 32},
        }
    )
    result = train_in_process(config)
    assert math.isfinite(result.metrics["valid"]["loss"])
    assert result.metrics["skipped_steps"] == 0
    assert len(raytrainer.load(result.path).predict(manifest)) == 9
    assert max(frame_counts) == 199  # one window of 4 s
    if task == "frame":
        assert np.sum(result.metrics["valid"]["confusion"]) > 600 * 50


def test_audio_truncated_after_preflight_is_reported_with_its_row(
    make_config, corpus, tmp_path, monkeypatch
):
    rows, audio_file = read_csv_rows(corpus / "train.csv"), tmp_path / "truncated.wav"
    soundfile.write(audio_file, np.zeros(16000), 16000)
    manifest = write_csv(tmp_path / "train.csv", [*rows, rows[0] | {"path": audio_file.name}])
    train = worker.Worker.train

    def truncate_audio_and_train(*arguments):
        audio_file.write_bytes(audio_file.read_bytes()[:4000])
        return train(*arguments)

    monkeypatch.setattr(worker.Worker, "train", truncate_audio_and_train)
    with pytest.raises(InputError, match=r"train\.csv, row 14: .*truncated\.wav.* changed"):
        train_in_process(make_config({"data.train": manifest}))
