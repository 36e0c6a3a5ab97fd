"""Layouts that a reader could misread without an error."""

import json

import pytest

from raytrainer.data.labels import normalize_label
from raytrainer.errors import InputError
from tests.data.reading_support import read_fields, write_files

CLIPS = ["c/angry/p1_a.wav", "c/sad/p1_b.wav", "c/angry/p2_c.wav", "c/sad/p2_d.wav"]


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(header, *cells):
    """Write `m.csv` with a path and a label, followed by `header` and one of `cells` per row."""
    rows = [f"clip{index}.wav,class{index % 2},{cell}" for index, cell in enumerate(cells)]
    write_files({"m.csv": "\n".join([f"path,label,{header}", *rows])})
    write_files([f"clip{index}.wav" for index in range(len(cells))])


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("is_test", ["0", "1"], ["train", "test"]),
        ("in_dev", ["", "x"], ["train", "valid"]),
        ("is_dev,is_test", ["0,0", "1,0", "0,1"], ["train", "valid", "test"]),
        ("part", ["Training Set", "testset"], ["train", "test"]),
        ("split,valid", ["train,1", "test,0"], ["train", "test"]),
        (",", ["train,", "test,"], ["train", "test"]),
    ],
)
def test_split_columns_are_read(header, cells, expected):
    write_manifest(header, *cells)
    assert read_fields("m.csv", "split") == expected


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("is_train", ["1", "1", "0"], "'1': train, '0': test"),
        ("is_valid", ["0", "0", "1"], "'0': train, '1': valid"),
        ("holdout", ["no", "no", "yes"], "'no': train, 'yes': test"),
        ("subset", ["tr", "tr", "tt"], "'tr': train, 'tt': test"),
        ("set", ["1", "1", "3"], "split_map"),
        ("conjunto", ["entrenamiento", "prueba", "prueba"], "'prueba': test"),
        ("split,split", ["train,train", "test,test"], "several columns"),
        ("t0,t1", ["1,2", "3,4"], "start_column=t0"),
        ("Anfang,Ende", ["1,2", "3,4"], "start_column=Anfang"),
        ("a,b", ["00:01,00:02", "00:03,00:04"], "start_column=a"),
        ("clip_start,duration", ["1,2", "3,4"], "start_column=clip_start"),
        ("when", ["0.5-1.5", "2.0-3.5"], "time ranges"),
        ("Sprecher", ["a", "a", "b"], "speaker_column=Sprecher"),
        ("Kanal", ["0", "1"], "channel_column=Kanal"),
    ],
)
def test_column_with_a_possible_role_is_an_error(header, cells, message):
    write_manifest(header, *cells)
    with pytest.raises(InputError, match=message):
        read_fields("m.csv", "label")


def test_attributes_are_not_times():
    write_manifest("age_range,f0_min,f0_max,dc_offset,duration", "20-30,80.5,200.5,0.1,2")
    assert read_fields("m.csv", "start") == [None]


def test_placeholder_speaker_is_blank():
    write_manifest("speaker", "NA", "Unknown")
    assert read_fields("m.csv", "speaker") == ["NA", None]
    assert read_fields("m.csv", "speaker", is_legacy=True) == ["NA", "Unknown"]


@pytest.mark.parametrize("placeholder", ["?", "nan"])
def test_placeholder_label_needs_label_map(placeholder):
    write_manifest("y", "0", "1", placeholder)
    with pytest.raises(InputError, match="missing label"):
        read_fields("m.csv", "label", label_column="y")
    assert len(read_fields("m.csv", "label", label_column="y", label_map={placeholder: "x"})) == 3


def test_float_spelling_is_the_same_label():
    assert normalize_label("1.0") == "1"
    assert normalize_label("1.0", is_legacy=True) == "1.0"


def test_splits_in_file_names():
    write_files(["c/a/train_1.wav", "c/b/devel_1.wav"])
    write_files({"m.csv": "path,label\nc/a/train_1.wav,a\nc/b/devel_1.wav,b"})
    assert read_fields("m.csv", "split") == read_fields("c", "split") == ["train", "valid"]
    write_files(["c/b/car_1.wav"])
    assert read_fields("c", "split") == [None] * 3


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("anna/angry anna/sad ben/angry ben/sad", "label_column=directory_2"),
        ("OAF_angry OAF_sad YAF_angry YAF_sad", "filename_pattern"),
        ("DC JE", "initials"),
        ("20200413 20200414", "sessions"),
    ],
)
def test_directories_that_are_not_classes(directories, message):
    write_files([f"c/{name}/{stem}.wav" for name in directories.split() for stem in ("a1", "sa1")])
    with pytest.raises(InputError, match=message):
        read_fields("c", "label")
    assert len(set(read_fields("c", "label", label_column="directory"))) > 1


def test_container_and_speaker_directories():
    write_files(["c/genres/jazz/a.wav", "c/genres/rock/b.wav", "d/x/spk1/a.wav", "d/y/spk2/b.wav"])
    assert read_fields("c", "label") == ["jazz", "rock"]
    assert read_fields("d", "label speaker") == [("x", "spk1"), ("y", "spk2")]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("speakers.csv", "speaker,set\np1,train\np2,test", {"split_column": "off"}),
        ("test_speakers.txt", "p2\n", {"split_column": "off"}),
        ("people.csv", "participant,diagnosis\nangry,0\nsad,1", {"label_column": "directory"}),
        ("sad/p1_b.txt", "0.5\t1.5\tsob\n", {"label_column": "directory"}),
        ("sad/p1_b.TextGrid", "", {"label_column": "directory"}),
        (
            "iden_split.txt",
            "1 angry/p1_a.wav\n1 sad/p1_b.wav\n3 angry/p2_c.wav\n3 sad/p2_d.wav",
            {"label_column": "directory", "split_column": "off"},
        ),
    ],
)
def test_file_beside_class_directories(name, text, options):
    write_files(dict.fromkeys(CLIPS, "") | {f"c/{name}": text})
    with pytest.raises(InputError, match=name):
        read_fields("c", "label", has_events=True)
    assert len(read_fields("c", "label", has_events=True, **options)) == len(CLIPS)


def test_split_table_beside_manifest():
    write_manifest("note", "", "")
    write_files({"sets.csv": "path,split\nclip0.wav,train\nclip1.wav,test"})
    with pytest.raises(InputError, match=r"sets\.csv"):
        read_fields("m.csv", "split")
    assert read_fields("m.csv", "split", split_column="off") == [None, None]


@pytest.mark.parametrize(
    ("document", "splits"),
    [
        ({"a.wav": "x", "b.wav": "y"}, [None, None]),
        ({"path": {"0": "a.wav", "1": "b.wav"}, "label": {"0": "x", "1": "y"}}, [None, None]),
        (
            {"train": [{"wav": "a.wav", "label": "x"}], "test": [{"wav": "b.wav", "label": "y"}]},
            ["train", "test"],
        ),
    ],
)
def test_json_documents(document, splits):
    write_files({"m.json": json.dumps(document), "a.wav": "", "b.wav": ""})
    assert read_fields("m.json", "label split") == list(zip("xy", splits, strict=True))


def test_nested_times_in_json():
    entry = {"path": "a.wav", "label": "x", "spans": [{"start": 1, "end": 2, "label": "y"}]}
    write_files({"m.json": json.dumps([entry]), "a.wav": ""})
    assert read_fields("m.json", "label start end", has_events=True) == [("y", 1, 2)]
    for fields in (
        {"audio": {"path": "a.wav", "start": 1, "end": 2}},
        {"wav": "a.wav", "time": [1, 2]},
    ):
        write_files({"m.json": json.dumps([fields | {"label": "x"}])})
        with pytest.raises(InputError, match="start_column=off"):
            read_fields("m.json", "label")
