import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

import raytrainer
from raytrainer import InputError
from raytrainer.config import ReadingConfig, load_config
from raytrainer.data.corpus import Event
from raytrainer.data.inputs import read_labelled_rows
from raytrainer.inference.formats import FORMATS
from raytrainer.inference.sharding import shard_rows
from raytrainer.inference.windows import split_windows
from raytrainer.models.frame_spec import FrameSpec
from raytrainer.tasks.metrics import compute_eder
from tests.support import read_csv_rows, train_in_process, write_csv


@pytest.fixture(scope="module")
def classifiers(corpus, tmp_path_factory):
    """A trained `Classifier` for each task name."""
    values = {
        "storage": tmp_path_factory.mktemp("runs"),
        "data": {
            "train": corpus / "train.csv",
            "valid": corpus / "train.csv",
            "allow_overlap": True,
            "background": "ah",
        },
        "model": {"encoder": corpus / "encoder", "window_seconds": 2, "dropout": 0, "time_mask": 0},
        "train": {"epochs": 30, "batch_size": 4, "lr": 1e-3, "head_lr": 0.01, "precision": "fp32"},
    }
    results = {
        task: train_in_process(load_config(values, {"task": task, "name": task}))
        for task in ("utterance", "frame")
    }
    return {task: raytrainer.load(result.path, "fp32") for task, result in results.items()}


def get_column(rows, key):
    return [row[key] for row in rows]


@given(st.integers(1, 200_000), st.integers(1000, 90_000), st.floats(1, 4))
def test_windows_output_every_frame_exactly_once(sample_count, block_size, window_seconds):
    frame_spec = FrameSpec(16000, 320, 400)
    waveform = np.arange(sample_count, dtype=np.float32)  # each sample's value is its index
    blocks = np.split(waveform, range(block_size, sample_count, block_size))
    frame_starts = []
    for window, output_frames in split_windows(blocks, frame_spec, window_seconds):
        assert len(window) <= window_seconds * 16000 + 2
        window_frame_starts = window[::320][: frame_spec.count_frames(len(window))]
        frame_starts += window_frame_starts[output_frames].tolist()
    assert frame_starts == [320 * frame for frame in range(frame_spec.count_frames(sample_count))]


def test_all_input_types_produce_the_same_scores_in_input_order(classifiers, corpus, tmp_path):
    classifier = classifiers["utterance"]
    path = read_csv_rows(corpus / "test.csv")[1]["path"]
    waveform = soundfile.read(path, dtype="float32")[0]
    pcm = soundfile.read(path, dtype="int16")[0]
    stereo = np.stack([soxr.resample(waveform, 16000, 44100)] * 2, 1)
    stereo_path = tmp_path / "stereo.flac"
    soundfile.write(stereo_path, stereo, 44100)
    tensor = torch.from_numpy(waveform)

    inputs = [path, waveform, stereo_path, (stereo.T, 44100), (pcm, 16000), tensor, path]
    predictions = classifier.predict(inputs, 16000)
    assert get_column(predictions, "path") == [path, None, str(stereo_path), None, None, None, path]
    for prediction in predictions:
        assert prediction["scores"] == pytest.approx(predictions[0]["scores"], abs=0.03)
    with pytest.raises(InputError, match="sample rate"):
        classifier.predict(waveform)


def test_prediction_covers_all_windows_of_a_long_recording(classifiers, corpus):
    waveforms = {
        row["label"]: soundfile.read(row["path"])[0] for row in read_csv_rows(corpus / "train.csv")
    }
    recording = np.concatenate(
        [np.resize(waveforms["ee"], 6 * 16000), np.resize(waveforms["oo"], 20 * 16000)]
    )
    assert classifiers["utterance"].predict(recording, 16000)[0]["label"] == "oo"
    segments = classifiers["frame"].predict(recording, 16000)[0]["segments"]
    assert (segments[0]["start"], segments[-1]["end"]) == (0, 26)
    reference = [Event(0, 6, "ee"), Event(6, 26, "oo")]
    assert compute_eder(reference, [Event(**segment) for segment in segments]) < 0.2


def test_segment_formats_round_trip(classifiers, corpus, tmp_path):
    classifier = classifiers["frame"]
    waveforms = [soundfile.read(row["path"])[0] for row in read_csv_rows(corpus / "train.csv")]
    soundfile.write(tmp_path / "recording.wav", np.concatenate(waveforms), 16000)
    predictions = classifier.predict(tmp_path / "recording.wav")
    for format_name in ("rttm", "csv"):
        manifest = tmp_path / f"recording.{format_name}"
        manifest.write_text("\n".join(FORMATS[format_name](predictions)))
        assert classifier.evaluate(manifest)["eder"] == pytest.approx(0, abs=1e-4)
    audacity_rows = [line.split("\t") for line in FORMATS["audacity"](predictions)]
    assert [(float(end), label) for _, end, label in audacity_rows] == [
        (pytest.approx(segment["end"]), segment["label"]) for segment in predictions[0]["segments"]
    ]


def test_evaluate_uses_saved_columns_and_falls_back_to_defaults(make_config, corpus, tmp_path):
    rows = [
        row | {"vowel": row["label"] * 2, "label": "x"}
        for row in read_csv_rows(corpus / "test.csv")
    ]
    manifest = write_csv(tmp_path / "a.csv", rows)
    splits = dict.fromkeys(("train", "valid", "test"), manifest) | {"allow_overlap": True}
    label_map = {label * 2: label for label in ("ah", "ee", "oo")}
    result = train_in_process(
        make_config({"data": splits | {"label_column": "vowel", "label_map": label_map}})
    )
    for source in (manifest, corpus / "test.csv"):
        scores = raytrainer.load(result.path, "fp32").evaluate(source)
        assert scores["confusion"] == result.metrics["test"]["confusion"]


def test_evaluate_rejects_unknown_labels_unless_mapped(classifiers, corpus, tmp_path):
    classifier = classifiers["utterance"]
    rows = [row | {"label": "uh"} for row in read_csv_rows(corpus / "test.csv")]
    manifest = write_csv(tmp_path / "a.csv", rows)
    with pytest.raises(InputError, match=r"a\.csv, row 2: 'uh'"):
        classifier.evaluate(manifest)
    scores = classifier.evaluate(manifest, label_map={"uh": "AH"})
    assert scores["per_class"]["ah"]["support"] == 6


def test_load_rejects_an_encoder_without_a_head(corpus):
    with pytest.raises(InputError, match="not a trained classifier"):
        raytrainer.load(corpus / "encoder")


@pytest.mark.parametrize("task", ["utterance", "frame"])
def test_shards_with_missing_files_yield_one_row_per_clip(classifiers, corpus, tmp_path, task):
    rows = [row | {"start": 0.1, "end": 0.3} for row in read_csv_rows(corpus / "test.csv")]
    for index in (0, 3):
        rows[index]["path"] = str(tmp_path / f"missing{index}.wav")
    predictor = classifiers[task]._predictor
    has_events = task == "frame"
    background = "ah" if has_events else None
    if has_events:
        # Three files get a second event in a non-adjacent row, and one file has no events.
        rows += [row | {"start": 0.3, "end": 0.4} for row in rows[:3]]
        rows[4] |= {"start": "", "end": "", "label": ""}
    manifest = str(write_csv(tmp_path / "clips.csv", rows))
    table = read_labelled_rows(manifest, ReadingConfig(), predictor.task.labels, background)

    predictions = []
    for shard in shard_rows(table, 6, by_file=has_events):
        predictions += predictor.predict_with_error_rows(shard, True, background)

    paths, expected_paths = get_column(predictions, "path"), get_column(rows, "path")
    assert sorted(paths) == sorted(set(expected_paths))
    if not has_events:
        assert paths == expected_paths
    assert ["error" in row for row in predictions] == ["missing" in path for path in paths]


def test_output_is_saved_in_each_format(classifiers, corpus, tmp_path):
    classifier, manifest = classifiers["utterance"], corpus / "test.csv"
    for suffix, read_table in (("parquet", pd.read_parquet), ("CSV", pd.read_csv)):
        output = tmp_path / f"out.{suffix}"
        predictions = classifier.predict(manifest, output=output)
        assert read_table(output)["label"].tolist() == get_column(predictions, "label")
    classifier.evaluate(manifest, output=tmp_path / "out.jsonl")
    table = pd.read_json(tmp_path / "out.jsonl", lines=True)
    assert table["reference"].tolist() == get_column(read_csv_rows(manifest), "label")
