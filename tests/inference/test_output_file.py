import json
import os
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrainer
from benchmarks.scoring import write_classifier
from raytrainer import InputError
from raytrainer.inference import provenance
from raytrainer.inference.predictor import Predictor
from raytrainer.storage import StoragePath
from tests.support import read_csv_rows, write_csv

SUFFIXES = [".csv", ".jsonl", ".parquet"]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    write_classifier(directory, ["ah", "ee", "oo"])
    return directory


@pytest.fixture(scope="module")
def classifier(model_directory):
    return raytrainer.load(model_directory, "fp32")


@pytest.fixture
def rows(corpus):
    return read_csv_rows(corpus / "test.csv")[:3]


@pytest.fixture
def manifest(rows, tmp_path):
    (tmp_path / "corpus").mkdir()
    return write_csv(tmp_path / "corpus/test.csv", rows)


@pytest.fixture
def assert_refused(monkeypatch):
    """Return a function that asserts that a call fails before inference, and keeps `output`."""

    def assert_refused(method, source, output, expected_message, **options):
        path = StoragePath.parse(output)
        content = path.read_bytes()
        with monkeypatch.context() as patch, pytest.raises(InputError, match=expected_message):
            patch.setattr(Predictor, "predict", None)
            method(source, output=output, **options)
        assert path.read_bytes() == content

    return assert_refused


@pytest.fixture
def clear_cache(monkeypatch, tmp_path_factory):
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def edit_predictions(path, edit):
    """Apply `edit` to a data frame of the file, and save it in the same format."""
    if path.suffix == ".parquet":
        edit(pd.read_parquet(path)).to_parquet(path)
    elif path.suffix == ".csv":
        edit(pd.read_csv(path, dtype=str)).to_csv(path, index=False)
    else:
        frame = edit(pd.DataFrame(map(json.loads, path.read_text().splitlines())))
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))


@pytest.mark.parametrize("method_name", ["predict", "evaluate"])
def test_input_is_never_replaced(classifier, manifest, rows, tmp_path, assert_refused, method_name):
    corpus = manifest.parent
    train_manifest = write_csv(corpus / "train.csv", rows)
    (tmp_path / "symlink.csv").symlink_to(manifest)
    os.link(manifest, tmp_path / "hard-link.csv")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/corpus").symlink_to(corpus)
    for source, output in [
        (manifest, manifest),
        (corpus, manifest),
        (corpus, train_manifest),
        (corpus / "*.csv", train_manifest),
        (tmp_path / "cor*", train_manifest),
        (tmp_path / "symlink.csv", manifest),
        (manifest, tmp_path / "symlink.csv"),
        (corpus, tmp_path / "hard-link.csv"),
        (tmp_path / "links/corpus", manifest),
        (manifest, f"{tmp_path}/links/corpus/../corpus//./test.csv"),
    ]:
        method = getattr(classifier, method_name)
        assert_refused(method, source, output, "also an input", overwrite=True)


def test_manifest_beside_input_audio_is_an_input(classifier, rows, tmp_path, assert_refused):
    shutil.copy(rows[0]["path"], tmp_path / "a.wav")
    manifest = write_csv(tmp_path / "metadata.csv", [{"file_name": "a.wav", "label": "ah"}])
    assert_refused(classifier.predict, tmp_path, manifest, "also an input", overwrite=True)
    (tmp_path / "notes.csv").write_text("task,done\nrecord,yes\n")
    for overwrite in (True, False):
        classifier.predict(tmp_path, output=tmp_path / "notes.csv", overwrite=overwrite)
    assert len(read_csv_rows(tmp_path / "notes.csv")) == 1


def test_audio_shard_is_an_input(classifier, rows, tmp_path, assert_refused):
    shard = tmp_path / "shard.parquet"
    audio = {"bytes": StoragePath(rows[0]["path"]).read_bytes(), "path": "a.wav"}
    pq.write_table(pa.table({"audio": [audio], "label": ["ah"]}), shard)
    references = [{"path": f"{shard}#0", "label": "ah"}]
    manifest = write_csv(tmp_path / "clips.csv", references)
    for source in (tmp_path / "*.parquet", manifest, pd.DataFrame(references)):
        assert_refused(classifier.evaluate, source, shard, "also an input", overwrite=True)


def test_model_and_run_files_are_inputs(model_directory, manifest, tmp_path, assert_refused):
    run = tmp_path / "run"
    shutil.copytree(model_directory, run / "model")
    (run / "splits").mkdir()
    for name in ("run.json", "metrics.jsonl", "predictions.csv", "splits/valid.jsonl"):
        (run / name).write_text("{}")
    (tmp_path / "link.csv").symlink_to(run / "model/config.json")
    classifier = raytrainer.load(run / "model")
    for name in ("metrics.jsonl", "predictions.csv", "splits/valid.jsonl", "../link.csv"):
        assert_refused(classifier.predict, manifest, run / name, "also an input", overwrite=True)
    for _ in range(2):
        assert len(classifier.predict(manifest, output=run / "new.csv")) == 3


@pytest.mark.parametrize(
    "content",
    [b"path,start,end,label\n{path},0.0,0.4,ah\n", b"notes", b"\xff\x00", b"[1]\n", b"PAR1"],
)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_users_file_requires_overwrite(classifier, rows, tmp_path, assert_refused, suffix, content):
    audio, output = rows[0]["path"], tmp_path / f"labels{suffix}"
    output.write_bytes(content.replace(b"{path}", audio.encode()))
    assert_refused(classifier.predict, audio, output, "--overwrite")
    classifier.predict(audio, output=output, overwrite=True)
    assert b"scores" in output.read_bytes() or b"score_ah" in output.read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_own_output_is_replaced_until_edited(
    classifier, manifest, tmp_path, assert_refused, suffix
):
    output = tmp_path / f"out{suffix}"
    output.touch()
    classifier.predict(manifest, output=output)
    classifier.evaluate(manifest, output=output)
    assert b"reference" in output.read_bytes()
    edit_predictions(output, lambda frame: frame.assign(reference="oo"))
    assert_refused(classifier.evaluate, manifest, output, "was modified")
    assert sorted(os.listdir(tmp_path)) == ["corpus", output.name]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_unrecorded_output_is_replaced_only_if_unedited(
    classifier, manifest, tmp_path, assert_refused, clear_cache, suffix
):
    output = tmp_path / f"out{suffix}"
    for _ in range(2):
        classifier.evaluate(manifest, output=output)
        clear_cache()
    original = output.read_bytes()
    for edit in (lambda frame: frame[1:], lambda frame: frame.assign(label=["ah", "ee", "oo"])):
        edit_predictions(output, edit)
        assert_refused(classifier.evaluate, manifest, output, "--overwrite")
        output.write_bytes(original)

    edit_predictions(output, lambda frame: frame.assign(reference="oo"))
    edited = output.read_bytes()
    with pytest.raises(InputError, match="was not replaced"):
        classifier.evaluate(manifest, output=output)
    assert output.read_bytes() == edited


@pytest.mark.parametrize(
    ("score", "expected"),
    [("0.12345679999999", True), ("0.12445678901234", False), ("0.1234568", False)],
)
def test_only_floating_point_error_counts_as_equal(tmp_path, score, expected):
    first, second = StoragePath(f"{tmp_path}/a.csv"), StoragePath(f"{tmp_path}/b.csv")
    first.write_lines(["a.wav,0.12345678901234"])
    second.write_lines([f"a.wav,{score}"])
    assert provenance.have_same_predictions(first, second) == expected


@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_file_written_during_inference_is_kept(
    classifier, manifest, tmp_path, monkeypatch, has_earlier_output
):
    output, original_predict = tmp_path / "out.csv", Predictor.predict
    if has_earlier_output:
        classifier.predict(manifest, output=output)

    def predict_and_edit(*arguments):
        yield from original_predict(*arguments)
        output.write_text("my notes")

    monkeypatch.setattr(Predictor, "predict", predict_and_edit)
    with pytest.raises(InputError, match="was not replaced") as error_info:
        classifier.predict_to_file(manifest, output=output)
    (fallback_path,) = tmp_path.glob("out.*.csv")
    assert str(fallback_path) in str(error_info.value)
    assert (output.read_text(), len(read_csv_rows(fallback_path))) == ("my notes", 3)


def test_repeated_call_works_without_a_writable_cache(classifier, manifest, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(manifest))  # a file, not a directory
    for _ in range(2):
        counts = classifier.predict_to_file(manifest, output=tmp_path / "out.csv")
        assert counts == {"predictions": 3, "errors": 0}


def test_unusable_output_paths_are_rejected(classifier, manifest, tmp_path):
    (tmp_path / "directory.csv").mkdir()
    for name, expected_message in (("a.xlsx", "should end in"), ("directory.csv", "regular file")):
        with pytest.raises(InputError, match=expected_message):
            classifier.predict(manifest, output=tmp_path / name, overwrite=True)


def test_s3_objects_are_protected(classifier, manifest, s3, assert_refused):
    prefix = StoragePath("s3://bucket/output-file")
    for name in ("corpus/train.csv", "corpus/test.csv", "other.csv"):
        (prefix / name).write_bytes(manifest.read_bytes())
    corpus, output = f"{prefix}/corpus", f"{prefix}/other.csv"
    for name in ("train.csv", "test.csv"):
        assert_refused(classifier.evaluate, corpus, f"{corpus}/{name}", "an input", overwrite=True)
    assert_refused(classifier.evaluate, corpus, output, "--overwrite")
    classifier.evaluate(corpus, output=output, overwrite=True)
    classifier.predict(corpus, output=output)
    lines = StoragePath(output).read_bytes().decode().splitlines()
    assert len(lines) == 7
    StoragePath(output).write_lines(lines[:-1])
    assert_refused(classifier.predict, corpus, output, "was modified")
