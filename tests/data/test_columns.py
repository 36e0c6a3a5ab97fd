"""Each column of a manifest is used, is reported as ignored, or stops reading."""

import json
import logging
import random
import re
import shlex
from datetime import timedelta
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrainer import InputError
from raytrainer.config import ReadingConfig, parse_overrides
from raytrainer.data.inputs import read_labelled_rows, read_unlabelled_rows
from raytrainer.data.labels import unify_labels
from raytrainer.data.manifests import ReadContext, read_rows, read_source
from raytrainer.inference.formats import FORMATS
from tests.data.reading_support import read_fields, write_files


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_csv(text, fields, **options):
    """Read the CSV `text`, whose rows are separated by ` / `."""
    write_files({"a.csv": text.replace(" / ", "\n")})
    return read_fields("a.csv", fields, **options)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("tmin,tmax", "1,2.5"),
        ("start_ms,end_ms", '"1,000",2500'),
        ("start_ms,end_ms", "1.000,2500.000"),
        ("Begin Time (s),End Time (s)", "1,2.5"),
        ("startTime,stopTime", "00:01,00:00:02.5"),
        ("onset_ms,offset_ms", "1000,2500"),
        ("offset_ms,duration_ms", "1000,1500"),
        ("start,end", "0 days 00:00:01,0 days 00:00:02.500000"),
    ],
)
def test_time_columns_are_converted_to_seconds(header, cells):
    assert read_csv(f"path,label,{header} / a.wav,x,{cells}", "start end") == [(1, 2.5)]


def test_time_options_override_detection():
    text = "path,label,start,end / a.wav,x,1000,2000"
    assert read_csv(text, "start end", time_unit="milliseconds") == [(1, 2)]
    assert read_csv(text, "start in_samples", time_unit="samples") == [(1000, True)]
    assert read_csv(text, "start end", start_column=False) == [(None, None)]
    text = "path,label,start,duration / a.wav,x,1000,500"
    assert read_csv(text, "end in_samples", time_unit="samples") == [(1500, True)]


def test_audformat_parquet_durations_are_read():
    times = {"start": [timedelta(seconds=1.5)] * 2, "end": [timedelta(seconds=2), None]}
    pq.write_table(pa.table({"file": ["a", "b"], "emotion": ["x", "y"], **times}), "a.parquet")
    assert read_fields("a.parquet", "start end") == [(1.5, 2), (1.5, None)]


@pytest.mark.parametrize(
    ("text", "name", "field", "expected"),
    [
        ("path,label,a,b / f,x,1,2 / f,y,3,4", "'a' and 'b'", "end", [2, 4]),
        ("path,label,from,to / f,x,0:01,0:02 / g,y,0:03,0:04", "'from'", "start", [1, 3]),
        ("path,label,start,until / f,x,1,2 / g,y,3,4", "'until'", "end", [2, 4]),
        ("path,label,side / f,x,left / g,y,right", "'side'", "channel", [0, 1]),
        ("path,label,who / f,x,P1 / g,y,P1 / h,y,P2", "'who'", "speaker", ["P1", "P1", "P2"]),
        ("path,label,user / f,x,a / g,y,a / h,y,b", "'user'", "speaker", ["a", "a", "b"]),
        ("path,label,Use / f,x,Train / g,y,Test1", "'Test1'", "split", ["train", "test"]),
        (
            "path,label,split / f,x,train / g,y,evaluation",
            "'evaluation'",
            "split",
            ["train", "test"],
        ),
        ("path,label,split / f,x,test / g,y,", "(blank)", "split", ["test", "train"]),
    ],
)
def test_following_the_hint_resolves_an_error(text, name, field, expected):
    with pytest.raises(InputError, match=re.escape(name)) as error:
        read_csv(text, field)
    message = str(error.value)
    arguments = [
        shlex.split(match[0])[0] for match in re.finditer(r"""(['"])data\..*?\1""", message)
    ]
    options = {
        key.removeprefix("data."): value for key, value in parse_overrides(arguments).items()
    }
    assert read_csv(text, field, **options) == expected
    if "path,label,a,b" not in text:  # without its times, that file has two labels
        off_key = re.search(r"data\.(\w+)=off", message)[1]
        assert set(read_csv(text, field, **{off_key: "off"})) == {None}


def test_frame_task_asks_about_any_ordered_pair():
    text = "path,label,a,b / f,x,1,2 / g,y,1,2"
    assert read_csv(text, "start") == [None, None]
    with pytest.raises(InputError, match=r"data\.start_column=a"):
        read_csv(text, "start", has_events=True)


def test_ordinary_columns_are_reported_as_ignored(caplog):
    header = "path,label,age,up_votes,down_votes,transcript,speaker_gender,channel,category,set"
    categories = ["train", "dog", "rain", "dog"]
    rows = [
        f"{i}.wav,{'xy'[i % 2]},3{i},{i + 2},0,test {i},{'mf'[i % 2]},BBC,{categories[i]},read"
        for i in range(4)
    ]
    report = []
    values = read_csv(" / ".join([header, *rows]), "split start channel speaker", report=report)
    assert set(values) == {(None,) * 4}
    assert report[0] == "a.csv: audio 'path', label 'label'"
    assert re.findall(r"'(\w+)'", report[1]) == header.split(",")[2:]
    with caplog.at_level(logging.INFO, "raytrainer"):
        read_unlabelled_rows(["a.csv"], ReadingConfig(), one_clip_per_file=False)
    assert "ignored the columns 'label', 'age'" in caplog.text


def test_evaluation_reads_only_the_mapped_test_split():
    write_files({"a.csv": "path,label,Split_Set\na,x,Train\nb,x,Test1\nc,x,Test2"})
    options = ReadingConfig(split_map={"test1": "Test", "Test2": None})
    assert read_labelled_rows("a.csv", options, ["x"], None)["audio"].to_pylist() == ["b"]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ("0 1", {}, [0, 1]),
        ("1 2", {}, [0, 1]),
        ("B A", {}, [1, 0]),
        ("Left right", {}, [0, 1]),
        ("1 1", {"first_channel": 0}, [1, 1]),
        ("1 2", {"channel_column": False}, [None, None]),
    ],
)
def test_channels_are_zero_based(values, options, expected):
    text = "path,label,channel / a,x,{} / b,y,{}".format(*values.split())
    assert read_csv(text, "channel", **options) == expected


def test_rttm_and_kaldi_channels():
    line = "SPEAKER a {} 0 1 <NA> <NA> x <NA> <NA>\n"
    write_files({"mono.rttm": line.format(1), "call.rttm": line.format(2) + line.format(1)})
    assert read_fields("mono.rttm", "channel") == [None]
    assert read_fields("call.rttm", "channel") == [1, 0]
    write_files(
        {
            "k/wav.scp": "r1 a.wav\nr2 a.wav\nr3 b.wav",
            "k/utt2lang": "r1 x\nr2 y\nr3 x",
            "k/reco2file_and_channel": "r1 a A\nr2 a B\nr3 b B",
        }
    )
    assert read_fields("k", "channel") == [0, 1, None]


RATINGS = " / ".join(f"{i}.wav,{i / 7:.2f}" for i in range(28))


@pytest.mark.parametrize(
    ("text", "options", "expected_message"),
    [
        (f"path,label / {RATINGS}", {}, "28 different numbers.*regression.*not supported yet"),
        ("path,age / " + " / ".join(f"{i},{i}" for i in range(20, 48)), {}, "regression"),
        ('path,label / a,talk / b,"talk,laugh"', {}, "'talk,laugh'.*multilabel"),
        ('path,label / a,"{""x"": 1}"', {}, "JSON object.*multilabel"),
        ('path,label / a,1 / b,2 / c,"1,2"', {}, "'1,2'.*multilabel"),
        ("path,label,split,use / a,x,train,dev / b,x,train,test", {}, "data.split_column"),
        ("path,label / a,x / a,y / a,x", {}, "row 2: a has several rows.*distribution"),
        ("path,label,rater / a,x,1 / a,x,2", {}, "'rater'.*distribution"),
        ("path,label,channel / a,x,1", {}, "data.first_channel"),
        ("path,label,start_ms,end / a,x,1,2", {}, "data.time_unit"),
        ("path,label,is_train / a,x,0 / b,x,1", {}, "'is_train'.*data.split_map"),
        ("path,mood,language / a,x,cy / b,y,cy / c,y,cy", {}, "'mood'.*data.label_column"),
        ("path,label / a,x", {"start_column": "t0"}, "no column 't0'"),
        ("path,label / a,x", {"split_map": {"A": "test"}}, "data.split_map has 'A'"),
        ("a.wav,x / b.wav,y", {}, "no header row.*data.column_names"),
        ("a1,x / a2,y", {"audio_column": "a1", "label_column": "x"}, "data.column_names"),
        ("S1 T_01 - spoof / S1 T_02 - bonafide", {}, "column_names to the names of its 4"),
        ("a.wav,x", {"column_names": ["path", "speaker", "label"]}, "3 names.*2 fields"),
        ("path / x-1.wav / 2.wav", {"filename_pattern": "(?P<label>.)-"}, "not match.*'2.wav'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_error_names_the_cause(text, options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_csv(text, "label", **options)


@pytest.mark.parametrize(
    "labels",
    [[str(i) for i in range(300)], ["0.5", "1"], ['"Male speech, man speaking"', "[noise]"]],
)
def test_ids_and_punctuated_names_are_classes(labels):
    rows = [f"{index}.wav,{label}" for index, label in enumerate(labels)]
    assert read_csv(" / ".join(["path,label", *rows]), "label") == [x.strip('"') for x in labels]


def test_list_label_is_named_in_json_and_parquet():
    write_files({"a.json": json.dumps([{"path": "a", "labels": ["x", "y"]}])})
    pq.write_table(pa.table({"path": ["a"], "labels": [["x", "y"]]}), "a.parquet")
    for name in ("a.json", "a.parquet"):
        with pytest.raises(InputError, match=r"'labels'.*multilabel"):
            read_fields(name, "label")


def test_labels_are_compared_after_nfkc_and_label_map_is_checked():
    full_width = "\uff53\uff41\uff44"
    table = pa.table({"path": list("abcd"), "label": [full_width, full_width, "sad", "excited"]})

    def unify(label_map, is_legacy=False):
        tables = {"train": read_rows(table, ReadingConfig(), labelled=True)}
        tables, warnings = unify_labels(tables, label_map, {"train": None}, [], is_legacy)
        return set(tables["train"]["label"].to_pylist()), warnings

    assert unify({})[0] == {"sad", "excited"}
    assert unify({"exited": "happy"}, is_legacy=True)[0] == {full_width, "sad", "excited"}
    with pytest.raises(InputError, match="match no label: 'exited'"):
        unify({"exited": "happy", "sad": "low"})
    assert "match no label: 'fear'" in unify({"excited": "happy", "fear": None})[1][0]


def test_headerless_tables_keep_their_first_row():
    options = {"column_names": ["path", "label"]}
    assert read_csv("a.wav;x / b.wav;y", "audio row_number", **options) == [
        ("a.wav", 1),
        ("b.wav", 2),
    ]
    assert read_csv("label,path / x,a.wav", "audio", **options) == ["a.wav"]
    assert read_csv("x-1.wav / y-2.wav", "label", filename_pattern="(?P<label>.)-") == ["x", "y"]


def test_column_option_must_match_in_one_of_the_sources():
    write_files({"a.csv": "path,label\na,x", "b.csv": "path,label,who\nb,x,ann"})
    context = ReadContext(ReadingConfig(speaker_column="who"), labelled=True)
    read_source("a.csv", context)
    with pytest.raises(InputError, match="no column 'who'"):
        context.report.require_used_keys()
    assert read_source("b.csv", context)["speaker"].to_pylist() == ["ann"]
    context.report.require_used_keys()


def test_spreadsheet_sheets_are_read():
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the corpus"])
    for name in ("Train", "Test"):
        sheet = workbook.create_sheet(name)
        for row in (["Title"], [], ["path", "label", "start"], [f"{name}.wav", 3, 1.5]):
            sheet.append(row)
    workbook.save("a.xlsx")
    assert read_fields("a.xlsx", "audio label start split row_number") == [
        ("Train.wav", "3", 1.5, "train", 4),
        ("Test.wav", "3", 1.5, "test", 4),
    ]
    workbook["Test"]["XFD1048576"] = 1
    workbook.save("a.xlsx")
    with pytest.raises(InputError, match="limit"):
        read_fields("a.xlsx", "audio")


def test_label_studio_exports_are_events():
    region = {"start": 1, "end": 2, "channel": 0, "labels": ["sad"]}
    data = {"audio": "/data/upload/3/0a1b2c3d-a.wav"}
    tasks = [
        {"id": 1, "data": data, "annotations": [{"result": [{"value": region}]}]},
        {"id": 2, "data": {"audio": "b.wav"}, "annotations": []},
    ]
    minimal_tasks = [data | {"label": [region], "annotator": 1, "annotation_id": 1}]
    write_files(
        {"full.json": json.dumps(tasks), "min.json": json.dumps(minimal_tasks), "w/a.wav": ""}
    )
    for name in ("full.json", "min.json"):
        assert read_fields(name, "audio start end label is_event") == [
            ("w/a.wav", 1, 2, "sad", True)
        ]


@pytest.mark.parametrize("output_format", ["csv", "rttm", "json"])
def test_own_output_is_read_back(output_format):
    labels = ["-1", "+1", "very sad"]
    segments = [{"start": i, "end": i + 1, "label": label} for i, label in enumerate(labels)]
    lines = FORMATS[output_format]([{"path": "my take.wav", "segments": segments}])
    write_files({f"a.{output_format}": "\n".join(lines), "my take.wav": ""})
    rows = read_labelled_rows(f"a.{output_format}", ReadingConfig(), labels, background="-1")
    assert rows.select(["start", "end", "label"]).to_pylist() == segments
    assert rows["audio"].unique().to_pylist() == ["my take.wav"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.rttm", "a.xlsx"])
def test_one_line_of_three_gibibytes_is_refused(name):
    with open(name, "wb") as file:
        file.truncate(3 * 2**30)  # sparse
    with pytest.raises(InputError, match="limit"):
        read_fields(name, "audio")
    Path(name).unlink()


def test_legacy_manifest_has_the_rows_of_version_0_2():
    text = (
        "path,label,tmin,tmax,patient_id,channel,Split_Set,split / "
        'a,\'-1,1,2,p1,1,Train,train / a,"x,y",3,4,p2,2,Test,evaluation / b,x,3,4,p2,2,Test,'
    )
    write_files(["wav/a.wav"])
    rows = read_csv(
        text, "audio label start speaker channel split", is_legacy=True, speaker_column="off"
    )
    assert rows == [(*pair, *[None] * 4) for pair in [("a", "'-1"), ("a", "x,y"), ("b", "x")]]


COLUMN_NAMES = {
    "path": ["path", "FileName", "audio_filepath", "sound"],
    "label": ["label", "Emotion", "mood"],
    "speaker": ["speaker", "patient_id", "SpkrID", "who", "person_code"],
    "start": ["start", "tmin", "Begin Time (s)", "from", "t0"],
    "end": ["end", "tmax", "stop_time", "to", "t1"],
    "split": ["split", "Split_Set", "usage", "c7"],
    "channel": ["channel", "Chan", "side", "c8"],
}
SPLIT_NAMES = {
    "train": ["train", "Training", "TRAIN", "learn"],
    "valid": ["valid", "dev", "Development", "tune"],
    "test": ["test", "eval", "evaluation", "Test1", ""],
}
EXTRA_COLUMNS = {"age": "3{}", "transcript": "sentence {}", "up_votes": "{}", "duration": "9.{}"}


@pytest.mark.parametrize("seed", range(100))
def test_changed_corpus_gives_the_same_table_or_an_error_that_names_the_change(seed):
    rng = random.Random(seed)
    records = [
        {
            "path": f"wav/{i // 2}.wav",
            "label": "xy"[i % 2],
            "speaker": f"p{i // 4}",
            "start": i % 2 * 2 + i / 10,
            "end": i % 2 * 2 + i / 10 + 1,
            "split": list(SPLIT_NAMES)[i // 4],
            "channel": ["left", "right"][i % 2],
        }
        for i in range(12)
    ]
    write_files([record["path"] for record in records])
    write_files(rng.sample(["README.txt", "LICENSE", "wav/0.txt", "old/notes.csv"], 2))

    def read_corpus(names, splits, columns):
        lines = [[names.get(column, column) for column in columns]]
        for index, record in enumerate(records):
            cells = {name: text.format(index) for name, text in EXTRA_COLUMNS.items()} | record
            cells["split"] = splits.get(record["split"], record["split"])
            lines.append([str(cells[column]) for column in columns])
        text = " / ".join(map(",".join, lines))
        return read_csv(text, "audio label speaker start end split channel")

    expected = read_corpus({}, {}, list(COLUMN_NAMES))
    names = {name: rng.choice(COLUMN_NAMES[name]) for name in rng.sample(list(COLUMN_NAMES), 3)}
    splits = {name: rng.choice(SPLIT_NAMES[name]) for name in rng.sample(list(SPLIT_NAMES), 1)}
    columns = [*COLUMN_NAMES, *rng.sample(list(EXTRA_COLUMNS), rng.randint(0, 4))]
    rng.shuffle(columns)
    try:
        assert read_corpus(names, splits, columns) == expected
    except InputError as error:
        changes = [new or "(blank)" for old, new in (names | splits).items() if new != old]
        assert any(f"'{change}'" in str(error) for change in changes)
