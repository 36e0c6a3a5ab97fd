"""Label mapping, validation, the audit and hold-out."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import raytrainer
from raytrainer import InputError
from raytrainer.config import DataConfig
from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.folds import assign_folds
from raytrainer.data.splits.holdout import hold_out_clips
from raytrainer.storage import run_files
from tests.support import read_csv_rows, train_in_process, write_csv


def test_unknown_label_error_cites_its_row(make_config, corpus, tmp_path):
    rows = read_csv_rows(corpus / "test.csv")
    rows[2]["label"] = "uh"
    with pytest.raises(InputError, match=r"(?s)data\.test has labels.*test\.csv, row 4: 'uh'"):
        raytrainer.check(make_config({"data.test": write_csv(tmp_path / "test.csv", rows)}))


def test_labels_are_mapped_and_merged_case_insensitively(make_config, corpus, tmp_path):
    rows = read_csv_rows(corpus / "train.csv")
    for row, label in zip(rows, [" AH", "exc", "other"], strict=False):
        row["label"] = label
    data = {
        "train": write_csv(tmp_path / "train.csv", rows),
        "label_map": {"EXC": "ee", "other": None},
    }
    report = raytrainer.check(make_config({"data": data}))
    assert report["splits"]["train"]["labels"] == {"ah": 4, "ee": 4, "oo": 3}
    assert report["warnings"] == ["The label 'AH' is read as 'ah'."]


def test_audit_reports_leakage_and_missing_classes(make_config, corpus, tmp_path):
    train_row = read_csv_rows(corpus / "train.csv")[0]
    duplicate_path = shutil.copy(train_row["path"], tmp_path / "renamed.wav")
    manifest = write_csv(tmp_path / "test.csv", [train_row | {"path": duplicate_path}])
    report = raytrainer.check(make_config({"data": {"test": manifest, "allow_overlap": True}}))
    class_warning, duplicate_warning, speaker_warning = report["warnings"]
    assert "test has no clip of 'ee', 'oo'" in class_warning
    assert f"{duplicate_path} shares audio with {corpus}/train.csv, row 2" in duplicate_warning
    assert "share the speakers 'train0'" in speaker_warning
    assert not (tmp_path / "runs").exists()


def test_invalid_clips_raise_unless_skip_bad_is_set(make_config, corpus, tmp_path):
    rows = read_csv_rows(corpus / "train.csv")
    invalid_rows = [rows[0] | {"path": "missing.wav"}, rows[0] | {"label": ""}]
    manifest = write_csv(tmp_path / "train.csv", rows + invalid_rows)
    with pytest.raises(InputError, match=r"(?s)row 14.*does not exist.*row 15.*has no label"):
        train_in_process(make_config({"data.train": manifest}))
    result = train_in_process(make_config({"data": {"train": manifest, "skip_bad": True}}))
    assert result.metrics["steps"] == 6
    assert len((tmp_path / "runs/run" / run_files.SKIPPED).read_text().splitlines()) == 2


def create_corpus(labels, speakers):
    columns = {
        "label": labels,
        "speaker": pa.array(speakers, pa.string()),
        "samples_hash": range(len(labels)),
        "start": [0.0] * len(labels),
        "duration": [1.0] * len(labels),
        "is_silent": [False] * len(labels),
    }
    return Corpus(pa.table(columns))


@given(speaker_count=st.integers(2, 30), seed=st.integers(0, 99))
def test_hold_out_has_disjoint_speakers_and_all_classes(speaker_count, seed):
    speakers = [str(index // 6) for index in range(6 * speaker_count)]
    corpus = create_corpus(list("abc") * 2 * speaker_count, speakers)
    parts = hold_out_clips(corpus, 0.2, np.random.default_rng(seed))
    remaining, held_out = (part.table.to_pydict() for part in parts)
    assert set(remaining["speaker"]).isdisjoint(held_out["speaker"])
    assert set(remaining["label"]) == set(held_out["label"]) == set("abc")
    assert sorted(remaining["samples_hash"] + held_out["samples_hash"]) == list(range(len(corpus)))
    min_speaker_count = 2 if speaker_count >= 5 else 1
    assert abs(len(held_out["label"]) / 6 - max(0.2 * speaker_count, min_speaker_count)) < 1


@pytest.mark.parametrize("speaker_mode", ["unknown", "equal_to_labels"])
def test_hold_out_is_stratified_when_speakers_cannot_be_separated(speaker_mode):
    labels = ["a"] * 80 + ["b"] * 20
    speakers = labels if speaker_mode == "equal_to_labels" else [None] * 100
    _, held_out = hold_out_clips(create_corpus(labels, speakers), 0.1, np.random.default_rng(0))
    assert Counter(held_out.table["label"].to_pylist()) == {"a": 8, "b": 2}


def test_many_groups_are_split_with_the_requested_class_proportions():
    corpus = create_corpus(["a"] * 30_000 + ["b"] * 20, [None] * 30_020)
    _, held_out = hold_out_clips(corpus, 0.1, np.random.default_rng(0))
    assert Counter(held_out.table["label"].to_pylist()) == {"a": 3000, "b": 2}
    folds = assign_folds(corpus, DataConfig(train=["unused"], folds=5))
    assert np.bincount(folds[:30_000])[1:] == pytest.approx([6000] * 5, rel=0.05)
    assert np.bincount(folds[30_000:])[1:].tolist() == [4] * 5
