import csv
import json
import re
import statistics
from pathlib import Path

import pytest

import raytrainer
from raytrainer.config import load_config
from raytrainer.errors import InputError
from raytrainer.report.summaries import format_comparison, format_result
from tests.support import read_csv_rows, train_in_process, train_until_interrupted, write_csv


def read_split(run_directory, split):
    lines = (run_directory / f"splits/{split}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_folds_have_disjoint_speakers_test_each_clip_once_and_resume(make_config):
    config = make_config({"data.folds": 4})
    train_until_interrupted(config, 2)
    result = train_in_process(config)
    run_directory, folds = Path(result.path), result.metrics["folds"]
    assert [fold["restarts"] for fold in folds] == [1, 0, 0, 0]

    test_paths = []
    for fold in folds:
        splits = {
            split: read_split(run_directory / fold["name"], split)
            for split in ("train", "valid", "test")
        }
        speakers_by_split = [{clip["speaker"] for clip in clips} for clips in splits.values()]
        assert sum(map(len, speakers_by_split)) == len(set.union(*speakers_by_split)) == 4
        test_paths += [clip["path"] for clip in splits["test"]]
    predictions = csv.DictReader((run_directory / "predictions.csv").read_text().splitlines())
    assert [row["path"] for row in predictions] == test_paths
    assert len(set(test_paths)) == 24

    scores = [fold["test"]["uar"] for fold in folds]
    assert result.metrics["mean"]["uar"] == pytest.approx(statistics.mean(scores))
    assert result.metrics["std"]["uar"] == pytest.approx(statistics.stdev(scores))

    valid_uar = statistics.mean(fold["valid"]["uar"] for fold in folds)
    assert result.metrics["valid"]["uar"] == pytest.approx(valid_uar)
    assert f"validation scores, for tuning: UAR {valid_uar:.3f}" in format_result(result)
    comparison = format_comparison(raytrainer.compare(result.path))
    assert re.search(rf"valid UAR +{valid_uar:.3f}", comparison)
    # Each fold tests one speaker, so only the pooled scores have intervals.
    assert "intervals" not in folds[0]["test"]
    assert re.search(r"pooled +24 clips: UAR \S+ \(95%", format_result(result))

    best_fold_classifier = raytrainer.load(result.model_path)
    assert best_fold_classifier.labels == ["ah", "ee", "oo"]
    manifest = f"{run_directory}/fold-1/splits/test.jsonl"
    assert raytrainer.load(result.path).predict(manifest) == best_fold_classifier.predict(manifest)

    # Deleted outputs are regenerated.
    (run_directory / "fold-1/predictions.parquet").unlink()
    (run_directory / "result.json").unlink()
    assert train_in_process(config).metrics["test"] == result.metrics["test"]

    # Each saved config returns its stored result, without starting Ray.
    for config_file, expected in {
        "config.yaml": result.metrics,
        "fold-2/config.yaml": folds[1],
    }.items():
        assert raytrainer.train(load_config(run_directory / config_file)).metrics == expected

    for overrides, changed_key in [
        ({"data.folds": 3}, r"data\.folds"),
        ({}, r"data\.folds"),
        ({"data.folds": 4, "train.lr": 0.5}, r"train\.lr"),
    ]:
        with pytest.raises(InputError, match=rf"(?s){changed_key}.*`name`"):
            train_in_process(make_config(overrides))


def test_fold_column_defines_folds_in_natural_sort_order(make_config, corpus, tmp_path):
    def check_folds(manifest):
        data = {"train": manifest, "valid": None, "test": None, "fold_column": "session"}
        return raytrainer.check(make_config({"data": data}))["folds"]

    rows = read_csv_rows(corpus / "train.csv") + read_csv_rows(corpus / "valid.csv")
    sessions = ["S10"] * 6 + ["s1"] * 6 + ["s2"] * 5 + [""]
    rows = [row | {"Session": session} for row, session in zip(rows, sessions, strict=True)]
    folds = check_folds(write_csv(tmp_path / "complete.csv", rows[:-1]))
    assert [fold["test"]["clips"] for fold in folds] == [6, 5, 6]
    with pytest.raises(InputError, match=r"'session'.*\n.*row 19"):
        check_folds(write_csv(tmp_path / "incomplete.csv", rows))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"folds": 5}, "4 speakers"),
        ({"folds": 2, "fold": 3}, "2 folds"),
        ({"fold_column": "session"}, "no column 'session'"),
        ({"folds": 2, "label_column": "speaker"}, "every clip of"),
        ({"folds": 2, "fold_column": "speaker"}, "not both"),
    ],
)
def test_invalid_fold_settings_are_rejected(make_config, data, message):
    with pytest.raises(InputError, match=message):
        raytrainer.check(make_config({"data": data}))


def test_finished_cross_validation_refuses_another_split_seed(make_config):
    settings = {"data": {"fold_column": "speaker"}, "train": {"max_steps": 1, "fit_head": False}}
    train_in_process(make_config(settings))
    with pytest.raises(InputError, match=r"data\.split_seed: was 0, now 1"):
        train_in_process(make_config(settings | {"data.split_seed": 1}))
