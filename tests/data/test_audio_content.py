"""Channels, silence, clips without samples, decoded arrays and files that change in a run."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import raytrainer
from raytrainer import InputError
from raytrainer.data.audio import reader as reader_module
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.audio.samples import SilenceDetector
from raytrainer.data.manifests.schema import build_rows
from raytrainer.data.manifests.writer import format_manifest_lines
from raytrainer.data.validation import make_clip_error, validate_rows
from raytrainer.inference.arrays import make_clip_from_array
from raytrainer.storage import StoragePath
from tests.data.audio_support import load_corpus, make_chirp, make_noise, write_noise
from tests.support import read_csv_rows, train_in_process, write_csv

LEFT, RIGHT = (make_noise(seed, 16000) / np.float32(32768) for seed in (1, 2))


def validate(path, background=None, **columns):
    row_count = len(next(iter(columns.values())))
    rows = build_rows(row_count, audio=str(path), **columns)
    return validate_rows(rows, labelled=False, background=background)


@pytest.fixture
def stereo_file(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([LEFT, RIGHT], 1), 16000, "FLOAT")
    return tmp_path / "a.wav"


def test_channel_selects_samples_and_identifies_clip(stereo_file):
    for _ in range(2):  # the second pass reads the probe cache
        corpus, errors = validate(stereo_file, channel=[0, 1, None, 2, -1])
        for clip, expected in zip(corpus, (LEFT, RIGHT, (LEFT + RIGHT) / 2), strict=True):
            assert np.array_equal(AudioReader().read(clip), expected)
            assert np.array_equal(AudioReader().read(clip.crop(0.5, 0.25)), expected[8000:12000])
        assert len(corpus.table["samples_hash"].unique()) == 3
        assert [error.row_index for error in errors] == [3, 4]
        assert "has no channel 2 (counting from 0): its channel count is 2" in errors[0].message
    entries = [json.loads(line) for line in format_manifest_lines(corpus)]
    assert [entry.get("channel_index", "absent") for entry in entries] == [0, 1, "absent"]
    assert [clip.id_fields.get("channel", "absent") for clip in corpus] == [0, 1, "absent"]


def test_fingerprint_of_lossy_file_depends_on_channel(tmp_path):
    soundfile.write(tmp_path / "a.ogg", np.stack([LEFT, RIGHT], 1), 16000)
    corpora = [validate(tmp_path / "a.ogg", channel=[channel])[0] for channel in (0, 1, None)]
    assert len({corpus.compute_fingerprint() for corpus in corpora}) == 3


def test_each_channel_has_its_own_timeline(stereo_file):
    columns = {"channel": [1, 0, 1], "start": [0, 0, 0.75], "end": [0.5, 0.5, 1]}
    corpus, errors = validate(stereo_file, "n", label=["a", "b", "a"], **columns)
    assert errors == []
    assert [(clip.channel, clip.events) for clip in corpus] == [
        (1, ((0, 0.5, "a"), (0.5, 0.75, "n"), (0.75, 1, "a"))),
        (0, ((0, 0.5, "b"), (0.5, 1, "n"))),
    ]


@pytest.mark.parametrize(("gain", "cancels"), [(-1, True), (-0.8, True), (0, False), (1, False)])
def test_first_channel_is_read_where_channels_cancel(tmp_path, gain, cancels):
    samples = np.stack([LEFT, gain * LEFT], 1)
    samples[:160, 1] = RIGHT[:160]  # a crop of this range does not cancel by itself
    soundfile.write(tmp_path / "a.wav", samples, 16000, "FLOAT")
    expected, reader = LEFT if cancels else samples.mean(1), AudioReader()
    for _ in range(2):  # the second pass reads the probe cache
        clip = load_corpus(tmp_path / "a.wav")[0]
        assert np.array_equal(reader.read(clip), expected)
        assert np.array_equal(reader.read(clip.crop(0, 0.01)), expected[:160])
    assert np.array_equal(reader.read(make_clip_from_array(samples.T, 16000)), expected)


@given(
    lengths=st.lists(st.integers(1, 250), min_size=1, max_size=9), block_size=st.integers(9, 400)
)
def test_silent_ranges_do_not_depend_on_block_size(lengths, block_size):
    waveform = np.repeat(np.arange(len(lengths)) % 2, lengths).astype(np.float32)
    detector = SilenceDetector()
    for start in range(0, len(waveform), block_size):
        detector.add_block(waveform[start : start + block_size], sample_rate=1000)
    bounds = np.cumsum([0, *lengths]).tolist()
    silences = [bounds[index : index + 2] for index in range(0, len(lengths), 2)]
    expected = [[start, end] for start, end in silences if end - start >= min(100, len(waveform))]
    assert detector.get_ranges().tolist() == expected


def test_audit_names_silent_files_and_segments(make_config, corpus, tmp_path):
    soundfile.write(tmp_path / "zeros.wav", np.zeros(800), 16000)
    soundfile.write(tmp_path / "gap.wav", np.concatenate([LEFT, 0 * LEFT, RIGHT]), 16000)
    rows = [row | {"start": "", "end": ""} for row in read_csv_rows(corpus / "train.csv")]
    rows += [rows[0] | {"path": "zeros.wav"}]
    rows += [rows[0] | {"path": "gap.wav", "start": s, "end": s + 1} for s in (0.5, 1, 1.5)]
    manifest = write_csv(tmp_path / "train.csv", rows)
    report = raytrainer.check(make_config({"data.train": manifest}))
    assert report["silent"] == [
        f"{manifest}, row 14: {tmp_path}/zeros.wav",
        f"{manifest}, row 16: {tmp_path}/gap.wav [1 to 2 s]",
    ]
    assert report["warnings"] == [f"Some clips are silent (2): {'; '.join(report['silent'])}."]


def test_clip_without_a_resampled_sample_is_empty(make_config, tmp_path, stereo_file):
    _, errors = validate(stereo_file, start=[0.5, 0.5], end=[0.50001, 0.51])
    assert [(error.row_index, "is empty" in error.message) for error in errors] == [(0, True)]
    for sample_count in (1, 3):
        soundfile.write(tmp_path / f"{sample_count}.wav", LEFT[:sample_count], 48000)
    classifier = raytrainer.load(train_in_process(make_config({"train.max_steps": 1})).model_path)
    paths = [str(tmp_path / name) for name in ("1.wav", "3.wav", "a.wav")]
    with pytest.raises(InputError, match=r"1\.wav is empty"):
        classifier.predict(paths)
    assert [row["path"] for row in classifier.predict(paths, skip_bad=True)] == paths[1:]
    with pytest.raises(InputError, match="is empty"):
        classifier.predict(LEFT[:1], 48000)


@pytest.mark.parametrize("storage", ["parquet", "memory"])
@pytest.mark.parametrize(
    "array",
    [LEFT, LEFT.tolist(), make_noise(1, 16000), make_noise(1, 16000).tolist(), [LEFT, -LEFT]],
    ids=["float32", "float64", "int16", "int64", "channels"],
)
def test_decoded_arrays_are_read(tmp_path, storage, array):
    source = pa.table({"speech": [{"array": array, "sampling_rate": r} for r in (16000, 8000)]})
    if storage == "parquet":
        pq.write_table(source, source := tmp_path / "a.parquet")
    corpus = load_corpus(source)
    assert corpus.durations.tolist() == [1, 2]
    assert np.array_equal(AudioReader().read(corpus[0].crop(0.5, 0.5)), LEFT[8000:])


def test_invalid_decoded_arrays_are_named_by_row(tmp_path):
    cells = [([0.5], 16000), ([0.5], None), ([], 16000), (None, 16000), ([0.5, None], 16000)]
    table = pa.table({"audio": [{"array": array, "sampling_rate": rate} for array, rate in cells]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    pattern = "(?s)#1 has a sample rate of None.*#2 is empty.*#3 is empty.*#4 contains NaN"
    with pytest.raises(InputError, match=pattern):
        load_corpus(tmp_path / "a.parquet")
    with pytest.raises(InputError, match="row 2: 'audio' has a sample rate of None"):
        load_corpus(table)


@pytest.mark.parametrize("name", ["a.wav", "a.ogg", "a.parquet", "s3"])
def test_replaced_audio_is_named_as_changed(tmp_path, request, name):
    path = StoragePath(str(tmp_path / name))
    if name == "s3":
        request.getfixturevalue("s3")
        path = StoragePath("s3://bucket/replaced/a.wav")

    def write_audio(samples):
        file = tmp_path / ("source.ogg" if name == "a.ogg" else "source.wav")
        soundfile.write(file, samples, 16000)
        if name == "a.parquet":
            pq.write_table(pa.table({"audio": [{"bytes": file.read_bytes()}]}), file)
        path.write_bytes(file.read_bytes())

    write_audio(make_chirp(16000))
    crop = load_corpus(path)[0].crop(0, 1)
    path.write_bytes(path.read_bytes())  # a copy with other timestamps
    assert len(AudioReader().read(crop)) == 16000
    write_audio(-make_chirp(16000))
    with pytest.raises(InputError, match=r"a\.\w+(#0)? has changed since it was validated"):
        AudioReader().read(crop)


def test_only_touched_files_are_hashed_again_and_only_once(tmp_path, monkeypatch):
    hashed_clips, compute_hash = [], reader_module._compute_portable_hash

    def record_hash(clip, file):
        hashed_clips.append(clip)
        return compute_hash(clip, file)

    monkeypatch.setattr(reader_module, "_compute_portable_hash", record_hash)
    clip, reader = load_corpus(write_noise(tmp_path / "a.wav", seed=0))[0], AudioReader()
    expected = reader.read(clip)
    assert hashed_clips == []
    os.utime(clip.audio, (0, 0))
    assert all(np.array_equal(reader.read(clip), expected) for _ in range(2))
    assert hashed_clips == [clip]


@pytest.mark.parametrize("exists", [False, True])
def test_root_is_suggested_only_for_missing_files(tmp_path, exists):
    if exists:
        (tmp_path / "a.wav").write_text("not audio")
    _, errors = validate(tmp_path / "a.wav", label=["a"])
    assert ("data.root" in str(make_clip_error(errors, no_valid_clips=True))) != exists
