"""Parsing of manifest dialects, and errors for malformed manifests."""

import csv
import io
import json
import shutil
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import InputError
from raytrainer.config import ReadingConfig
from raytrainer.data.inputs import load_unlabelled_corpus
from raytrainer.data.manifests import read_rows
from tests.support import read_csv_rows

BOM = "\ufeff"
# Labels that a parser could coerce to another type, or that need quoting.
EDGE_CASE_LABELS = [
    *("NA", "007", "10", "1.0", "True", "null"),
    *("fröhlich", "a,b", 'say "x"', "semi;colon", "=1+1"),
]
CSV_VARIATIONS = [
    "bom",
    "preamble",
    "mixed_case_header",
    "padded_fields",
    "blank_rows",
    "decimal_comma",
    "windows_paths",
    "quote_all",
    "trailing_delimiters",
]
FUZZ_TOKENS = [
    *'{}[],:;"\n\t 1\0',
    *("path", "label", '"path"', '"emotion"', '"file"', "start", "null", "SPEAKER"),
]


def add_paths(pairs):
    return [(f"é dir/{index}.wav", label, start) for index, (label, start) in enumerate(pairs)]


START_TIMES = st.integers(0, 99999).map(lambda centiseconds: centiseconds / 100)
# Lists of (path, label, start).
CLIP_LISTS = st.lists(
    st.tuples(st.sampled_from(EDGE_CASE_LABELS), START_TIMES), min_size=1, max_size=6
).map(add_paths)


@pytest.fixture(scope="module")
def parse_manifest(tmp_path_factory):
    """Return a function that writes a manifest, and reads its rows as (path, label, start)."""
    directory = tmp_path_factory.mktemp("manifests")

    def parse_manifest(file_name, content, **options):
        path = directory / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = read_rows(str(path), ReadingConfig(**options), labelled=True).to_pylist()
        return [
            (row["audio"].removeprefix(f"{directory}/"), row["label"], row["start"]) for row in rows
        ]

    return parse_manifest


@given(
    clips=CLIP_LISTS,
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    variations=st.sets(st.sampled_from(CSV_VARIATIONS)),
)
def test_csv_dialects_round_trip(parse_manifest, clips, delimiter, newline, variations):
    rows = [["path", "label", "start"]]
    if "mixed_case_header" in variations:
        rows = [["Path", "LABEL", "Start (s)"]]
    separator = "\\" if "windows_paths" in variations else "/"
    decimal_mark = "," if "decimal_comma" in variations else "."
    for path, label, start in clips:
        rows.append([path.replace("/", separator), label, str(start).replace(".", decimal_mark)])
    if "padded_fields" in variations:
        rows = [[f" {field} " for field in row] for row in rows]
    if "trailing_delimiters" in variations:
        rows = [row + [""] * (index % 3) for index, row in enumerate(rows)]
    if "blank_rows" in variations:
        rows = [line for row in rows for line in ([], ["", "", ""], row)]
    if "preamble" in variations:
        rows = [["Audio"], ["Exported 1 May; version 2, final"], *rows]
    quoting = csv.QUOTE_ALL if "quote_all" in variations else csv.QUOTE_MINIMAL
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(rows)
    prefix = BOM if "bom" in variations else ""
    assert parse_manifest("a.csv", prefix + buffer.getvalue()) == clips


@given(
    clips=CLIP_LISTS,
    layout=st.sampled_from(["lines", "list", "keyed", "wrapped"]),
    indent=st.sampled_from([None, 2]),
    ensure_ascii=st.booleans(),
    use_bom_and_crlf=st.booleans(),
)
def test_json_layouts_round_trip(
    parse_manifest, clips, layout, indent, ensure_ascii, use_bom_and_crlf
):
    entries = [
        {"Path": path, "label": label, "start": start, "extra": {"x": [1]}}
        for path, label, start in clips
    ]
    if layout == "lines":
        text = "\n\n".join(json.dumps(entry, ensure_ascii=ensure_ascii) for entry in entries)
    else:
        documents = {
            "list": entries,
            "keyed": dict(enumerate(entries)),
            "wrapped": {"version": 1, "data": entries},
        }
        text = json.dumps(documents[layout], indent=indent, ensure_ascii=ensure_ascii)
    if use_bom_and_crlf:
        text = BOM + text.replace("\n", "\r\n")
    assert parse_manifest("a.json", text) == clips


@given(
    file_name=st.sampled_from(["a.csv", "a.json", "a.rttm", "a.parquet"]),
    tokens=st.lists(st.sampled_from(FUZZ_TOKENS), max_size=30),
)
def test_fuzzed_manifest_parses_or_raises_input_error(parse_manifest, file_name, tokens):
    try:
        assert parse_manifest(file_name, "".join(tokens))
    except InputError as error:
        assert file_name in str(error)


def test_json_labels_keep_their_source_text(parse_manifest):
    clips = parse_manifest("a.jsonl", '{"wav":"a","emo":1.50}\n{"wav":"b","emo":true}')
    assert [label for _, label, _ in clips] == ["1.50", "true"]


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        (
            "a.csv",
            "path,emotion,language\na.wav,x,y",
            "'emotion', 'language'. Set data.label_column",
        ),
        ("a.csv", "path,label,label\na.wav,x,y", "'label', 'label'"),
        ("a.csv", "sound,mood\na.wav,x", "Set data.audio_column to one of 'sound', 'mood'"),
        ("a.csv", "path,label,start\na.wav,x,1,5", "row 2 has 4 fields, but the header has 3"),
        ("a.csv", 'path,label\na.wav,"x\nb.wav,y\n', "row 2 has an unclosed quote"),
        ("a.csv", "path;label;start\na.wav;x;1.5\nb.wav;y;1,234", "row 3: 'start' is '1,234'"),
        ("a.csv", "path,label\né.wav,x".encode("latin-1"), "not valid UTF-8"),
        ("a.csv", "path,label\n", "contains no clips"),
        ("a.csv", "path,sentiment,gender\na.wav,x,f", "Set data.label_column"),
        ("a.csv", "path,label,split\na,x,train\nb,x,test\nc,x,Test1", "'Test1' is not train"),
        ("a.json", '{"a": {"wav": "a"}, "a": {"wav": "b"}}', "'a' appears twice"),
        ("a.jsonl", '{"wav": "a"}\n{"wav": "b",}', "line 2 is not valid JSON"),
        ("a.json", "[" * 100000, "nested too deeply"),
        ("a.xlsx", "x", "cannot be read as a spreadsheet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_manifest_error_messages(parse_manifest, file_name, content, expected_message):
    with pytest.raises(InputError) as error:
        parse_manifest(file_name, content)
    assert expected_message in str(error.value)


def test_times_are_seconds_unless_all_speechbrain_columns_are_present(parse_manifest):
    clips = parse_manifest("a.csv", "wav;start;stop;label\na.wav;1.200,5;1300;x")
    assert clips == [("a.wav", "x", 1200.5)]


def test_in_memory_table_paths_are_relative_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = read_rows(pa.table({"path": ["a.wav"], "label": [7]}), ReadingConfig(), labelled=True)
    assert rows.select(["audio", "label"]).to_pylist() == [
        {"audio": f"{tmp_path}/a.wav", "label": "7"}
    ]


def test_configured_column_names_override_aliases(parse_manifest):
    content = "Sound;Mood;label\na.wav;x;y"
    clips = parse_manifest("a.csv", content, audio_column="sound", label_column="mood")
    assert clips == [("a.wav", "x", None)]


def test_windows_and_macos_paths_are_resolved(corpus, tmp_path):
    (tmp_path / "audio").mkdir()
    expected_path = tmp_path / "audio/café.wav"
    shutil.copy(read_csv_rows(corpus / "test.csv")[0]["path"], expected_path)
    path_variants = [
        "C:\\Users\\me\\corpus\\audio\\café.wav",
        "Audio\\CAFÉ.WAV",
        unicodedata.normalize("NFD", "./audio/café.wav"),
    ]
    manifest = tmp_path / "a.csv"
    manifest.write_text("\n".join(["path", *path_variants]))
    clips = load_unlabelled_corpus(
        [str(manifest)], ReadingConfig(), one_clip_per_file=False, on_progress=None
    )
    assert [clip.audio for clip in clips] == [str(expected_path)] * 3
