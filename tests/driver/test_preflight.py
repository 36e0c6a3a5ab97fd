"""Errors that the driver reports before it launches a worker."""

import pytest
import s3fs

import raytrainer
from raytrainer import InputError
from tests.support import get_run_directory, train_in_process


def test_directory_that_is_not_a_run_is_not_overwritten(make_config):
    config = make_config()
    user_file = get_run_directory(config) / "config.yaml"
    user_file.parent.mkdir(parents=True)
    user_file.write_text("user data")
    with pytest.raises(InputError, match=r"not a run.*config\.yaml"):
        train_in_process(config)
    assert user_file.read_text() == "user data"


def test_storage_that_is_a_file_is_rejected(make_config, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="storage: Cannot write"):
        raytrainer.check(make_config({"storage": tmp_path / "file"}))


def test_unreachable_s3_storage_is_rejected(make_config, s3):
    with s3.simulate_outage(), pytest.raises(InputError, match="Cannot reach s3://bucket/x"):
        raytrainer.check(make_config({"storage": "s3://bucket/x"}))


def test_read_only_s3_storage_is_rejected(make_config, s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        with pytest.raises(InputError, match="access to s3://bucket/x"):
            raytrainer.check(make_config({"storage": "s3://bucket/x"}))
    finally:
        s3fs.S3FileSystem.clear_instance_cache()


def test_class_weight_for_unknown_label_is_rejected(make_config):
    with pytest.raises(InputError, match=r"class_weights.*'angry'"):
        train_in_process(make_config({"train.class_weights": {"angry": 2}}))


@pytest.mark.parametrize(
    "foreign_files",
    [
        {"run.json": '{"owner": "another tool"}'},
        {"run.json": '{"format": 1}'},
        {"run.json": "[1, 2]"},
        {"launches/0001.json": '{"rocket": 1}'},
        {"launches/notes.txt": ""},
    ],
)
def test_directory_with_foreign_run_files_is_refused_and_unchanged(make_config, foreign_files):
    config = make_config()
    directory = get_run_directory(config)
    files = foreign_files | {"config.yaml": "user data"}
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    with pytest.raises(InputError, match="is not a run"):
        train_in_process(config)
    paths = [path for path in directory.rglob("*") if path.is_file()]
    assert {str(path.relative_to(directory)): path.read_text() for path in paths} == files


@pytest.mark.parametrize(
    ("overrides", "expected_keys"),
    [
        ({}, []),
        ({"model.freeze": "encoder", "model.layerdrop": 0.2}, ["train.lr", "model.layerdrop"]),
        ({"model.freeze": "encoder", "train.lr": 1e-4}, ["train.lr"]),  # the default, but given
        ({"train.max_steps": 3, "train.newbob.factor": 0.5}, ["train.newbob", "train.epochs"]),
        ({"data.split_seed": 1}, ["data.split_seed"]),
        ({"data.split_seed": 1, "data.valid": None}, []),
    ],
)
def test_check_names_given_keys_that_have_no_effect(make_config, overrides, expected_keys):
    warnings = raytrainer.check(make_config(overrides))["warnings"]
    assert [text.split()[0] for text in warnings if "has no effect" in text] == expected_keys
