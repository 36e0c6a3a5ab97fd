import shutil
from pathlib import Path

import pytest

import raytrainer
from raytrainer import demo
from raytrainer.report.summaries import format_comparison
from tests.support import REPOSITORY_ROOT, train_in_process


def test_significance_test_requires_the_same_test_set(make_config, tmp_path):
    speaker_counts = {"train": 4, "valid": 1, "test": 8}
    demo.write_corpus(tmp_path / "corpus", speaker_counts, clips_per_speaker=6)
    test_data = {f"data.{split}": tmp_path / f"corpus/{split}.csv" for split in speaker_counts}
    untrained_settings = {"name": "untrained", "train": {"lr": 0, "head_lr": 0, "max_steps": 1}}
    probe_settings = {"name": "probe", "model.freeze": "encoder"}
    untrained = train_in_process(make_config(test_data | untrained_settings))
    probe = train_in_process(make_config(test_data | probe_settings))
    other_split = train_in_process(make_config({"name": "other_split", "train.max_steps": 1}))

    comparison = raytrainer.compare(
        untrained.path, probe.model_path, other_split.path, untrained.path
    )
    assert comparison["settings"]["train.lr"] == [0, 1e-3, 1e-3, 0]
    assert "seed" not in comparison["settings"]
    significant, untested, identical = comparison["gaps"]
    expected_difference = probe.metrics["test"]["uar"] - untrained.metrics["test"]["uar"]
    assert significant["gap"] == pytest.approx(expected_difference)
    assert significant["better"] == "other"
    assert "share a test set" in untested["untested"]
    assert (identical["gap"], identical["p"]) == (0, 1)

    text = format_comparison(comparison)
    for expected in ("probe is significantly better", "the same errors", "model.freeze"):
        assert expected in text
    low, high = probe.metrics["test"]["intervals"]["uar"]
    assert f"({low:.3f} to {high:.3f})" in Path(probe.model_path, "README.md").read_text()

    one_speaker = format_comparison(raytrainer.compare(other_split.path, other_split.path))
    assert "no significance test, since the test set has too few speakers: 1," in one_speaker


def test_compare_accepts_format_1_and_rejects_unfinished_or_missing_runs(tmp_path):
    run_path = shutil.copytree(
        REPOSITORY_ROOT / "tests/fixtures/format-1/runs/stored", tmp_path / "stored"
    )
    assert "valid UAR" in format_comparison(raytrainer.compare(run_path, run_path))
    (run_path / "result.json").unlink()
    for path, expected_message in ((run_path, "not finished"), (tmp_path, "not a run")):
        with pytest.raises(raytrainer.InputError, match=expected_message):
            raytrainer.compare(path)
