"""Which changes to the config or the data still allow a run to resume."""

import json
import shutil

import pytest
import soundfile

from raytrainer import InputError, Interrupted
from raytrainer.config import load_config
from tests.support import (
    assert_runs_equal,
    get_run_directory,
    read_csv_rows,
    train_baseline,
    train_in_process,
    train_until_interrupted,
    train_with_launcher,
    write_csv,
)


def test_resume_allows_deleted_encoder_and_moved_data(make_config, corpus, tmp_path):
    encoder = shutil.copytree(corpus / "encoder", tmp_path / "encoder")
    train_until_interrupted(make_config({"model.encoder": encoder}), 2)
    shutil.rmtree(encoder)
    moved_corpus = shutil.copytree(corpus, tmp_path / "moved")
    config = make_config(
        {"model.encoder": encoder, "data.train": moved_corpus / "train.csv", "checkpoint.keep": 2}
    )
    train_in_process(config)
    assert_runs_equal(config, train_baseline(make_config))


@pytest.mark.parametrize(
    ("overrides", "difference"),
    [
        ({"train.lr": 0.5}, r"train\.lr: .*0\.001.*0\.5"),
        ({"model.layers": 2}, r"model\.layers"),
        ({"model.encoder": "microsoft/wavlm-large"}, r"model\.encoder"),
        ({"train.epochs": 1}, r"train\.epochs: \D*2\D*1"),
        ({"augment.noise": {}}, r"augment\.noise"),
        ({"data.test": None}, r"data\.test: \D*6\D*0"),
        ({"data.label_map": {"ah": "aa"}}, r"labels: .*'ah'.*'aa'"),
    ],
)
def test_resume_rejects_changed_settings_and_lists_them(make_config, overrides, difference):
    train_until_interrupted(make_config(), 2)
    with pytest.raises(InputError, match="`name`") as error_info:
        train_in_process(make_config(overrides))
    error_info.match(difference)


def test_resume_rejects_changed_audio_or_labels(make_config, corpus, tmp_path):
    manifest = shutil.copytree(corpus, tmp_path / "copy") / "train.csv"
    config, rows = make_config({"data.train": manifest}), read_csv_rows(manifest)
    message = r"data\.train: .*audio, labels"
    train_in_process(config)

    write_csv(manifest, [rows[0] | {"label": "oo"}, *rows[1:]])
    with pytest.raises(InputError, match=message):
        train_in_process(config)

    write_csv(manifest, rows)
    assert train_in_process(config).metrics["restarts"] == 0

    waveform, sample_rate = soundfile.read(rows[0]["path"])
    soundfile.write(rows[0]["path"], waveform[::-1], sample_rate)
    with pytest.raises(InputError, match=message):
        train_in_process(config)


@pytest.mark.parametrize("shorter_length", [{"train.epochs": 1}, {"train.max_steps": 4}])
def test_extended_run_matches_uninterrupted_run(make_config, shorter_length):
    settings = {"train": {"schedule": "constant", "warmup": 0, "epochs": 3}}
    baseline = make_config(settings | {"name": "baseline"})
    train_in_process(baseline)
    shorter = make_config(settings | shorter_length)
    result = train_in_process(shorter)
    assert train_with_launcher(shorter, lambda _: pytest.fail("launched a finished run")) == result
    extended = make_config(settings)
    assert train_in_process(extended).metrics["restarts"] == 0
    assert_runs_equal(extended, baseline)


def test_run_without_training_progress_accepts_new_settings(make_config):
    with pytest.raises(Interrupted):
        train_with_launcher(make_config(), lambda _: None)
    assert train_in_process(make_config({"train.batch_size": 2})).metrics["steps"] == 12


@pytest.mark.parametrize(("key", "non_default_value"), [("train.warmup", 0.3), ("seed", 1)])
def test_key_missing_from_stored_run_takes_its_default(make_config, key, non_default_value):
    config = make_config()
    train_until_interrupted(config, 2)
    metadata_file = get_run_directory(config) / "run.json"
    metadata = json.loads(metadata_file.read_text())
    default_value = metadata["settings"].pop(key)
    metadata_file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=rf"{key}: \D*{default_value}\D*{non_default_value}"):
        train_in_process(make_config({key: non_default_value}))
    with pytest.raises(InputError, match=r"augment\.noise\.probability: .*null.*0\.5"):
        train_in_process(make_config({"augment.noise": {}}))
    assert train_in_process(config).metrics["restarts"] == 1


def test_saved_config_and_splits_reproduce_the_run(make_config):
    class_weights = {"train.class_weights": {"ee": 2}}
    config = make_config(
        {"data": {"valid": None, "test": None, "split": [2, 1, 1]}} | class_weights
    )
    result, run_directory = train_in_process(config), get_run_directory(config)
    assert train_in_process(load_config(run_directory / "config.yaml")) == result
    splits = {name: run_directory / f"splits/{name}.jsonl" for name in ("train", "valid", "test")}
    rerun = train_in_process(make_config({"name": "rerun", "data": splits} | class_weights))
    assert rerun.metrics["test"] == json.loads((run_directory / "result.json").read_text())["test"]
