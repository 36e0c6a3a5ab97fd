import json
from pathlib import Path

import pytest

import raytrainer
from raytrainer.report.page import render_report
from raytrainer.report.summaries import format_comparison, format_result, format_scores
from raytrainer.result import Result
from raytrainer.runs.record_io import read_history
from raytrainer.storage import StoragePath
from raytrainer.tasks.caveats import UNKNOWN_SPEAKERS
from tests.support import REPOSITORY_ROOT, read_csv_rows, train_in_process, write_csv


def format_run_outputs(result):
    return [
        format_result(result),
        Path(result.model_path, "README.md").read_text(),
        format_comparison(raytrainer.compare(result.path, result.path)),
    ]


def write_with_speaker(manifest, output_path, speaker):
    return write_csv(output_path, [row | {"speaker": speaker} for row in read_csv_rows(manifest)])


def test_unknown_speakers_are_reported_wherever_scores_are(train, make_config, corpus, tmp_path):
    manifest = write_with_speaker(corpus / "test.csv", tmp_path / "test.csv", "")
    result = train(make_config({"data.test": manifest, "train.max_steps": 1}))
    for text in (
        *format_run_outputs(result),
        format_scores(raytrainer.load(result.path).evaluate(manifest)),
        Path(result.path, "report.html").read_text(),
    ):
        assert text.count(UNKNOWN_SPEAKERS) == 1


def test_shared_and_too_few_speakers_are_reported_without_names(make_config, corpus, tmp_path):
    manifest = write_with_speaker(corpus / "test.csv", tmp_path / "test.csv", "train0")
    result = train_in_process(make_config({"data.test": manifest, "train.max_steps": 1}))
    for text in format_run_outputs(result):
        assert "train and test splits share speakers" in text
        assert "too few speakers: 1," in text
        assert not [part for part in ("95%", "train0", UNKNOWN_SPEAKERS) if part in text]


@pytest.mark.parametrize(("unit", "has_caveat"), [("clips", True), ("speakers", False)])
def test_intervals_of_format_2_are_displayed(unit, has_caveat):
    run_path = StoragePath.parse(REPOSITORY_ROOT / "tests/fixtures/format-2/runs/stored")
    metrics = json.loads((run_path / "result.json").read_bytes())
    intervals = dict.fromkeys(("uar", "accuracy", "macro_f1"), (0.5, 1))
    metrics["test"] = metrics["valid"] | {"intervals": intervals, "resampled": unit}
    metrics["warnings"] = ["Speakers are unknown, so held-out clips may share speakers."]
    settings = {"name": "stored", "task": "utterance", "model.encoder": "encoder"}
    page = render_report(run_path, settings, read_history(run_path), metrics).decode()
    for text in (page, format_result(Result(metrics, run_path.url, run_path.url))):
        assert "95%: 0.500 to 1.000" in text
        assert text.count("Speakers are unknown") == 1
        assert ("may be too narrow" in text) == has_caveat
