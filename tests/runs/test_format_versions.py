"""Compatibility with run directories of earlier and later format versions."""

import json
import shutil
from pathlib import Path

import pytest

import raytrainer
from raytrainer import InputError
from raytrainer.config import load_config
from tests.support import (
    REPOSITORY_ROOT,
    get_checkpoint_store,
    get_run_directory,
    read_last_checkpoint,
    train_in_process,
    train_until_interrupted,
)

FIXTURE_DIRECTORIES = sorted((REPOSITORY_ROOT / "tests/fixtures").glob("format-*"))


@pytest.mark.parametrize("fixture_directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_stored_run_of_each_format_loads_and_resumes(fixture_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fixture_directory, tmp_path / "stored"))
    assert len(raytrainer.load("runs/stored").predict("clips.csv")) == 4
    warnings = raytrainer.check("runs/stored/config.yaml")["warnings"]
    assert not [text for text in warnings if "has no effect" in text]
    metrics_file = Path("runs/stored/metrics.jsonl")
    metrics_before = metrics_file.read_text()
    config = load_config("stored.yaml", {"train.epochs": 3})
    assert train_in_process(config).metrics["steps"] == 6
    assert metrics_file.read_text().startswith(metrics_before)
    store = get_checkpoint_store(config)
    optimizer_state = store.load_tensors(read_last_checkpoint(config), "optimizer.safetensors")
    assert optimizer_state["classifier.weight/step"] == 6
    assert train_in_process(load_config("stored.yaml", {"train.epochs": 4})).metrics["steps"] == 8


def test_later_format_is_rejected_and_not_deleted_as_corrupt(make_config):
    config = make_config()
    train_until_interrupted(config, 2)
    checkpoint = get_run_directory(config) / "checkpoints/launch-0001/step-00000002"
    commit_file = checkpoint / "checkpoint.json"
    commit_file.write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        train_in_process(config)
    assert commit_file.exists()
