import csv
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrainer
from benchmarks.scoring import make_labels, write_classifier
from raytrainer.inference import prediction_io
from raytrainer.inference.formats import FORMATS
from raytrainer.storage import StoragePath
from raytrainer.tasks.class_scores import ClassScores, to_plain_row
from tests.support import read_csv_rows

REGRESSION_ROWS = [{"path": "a.wav", "values": {"arousal": -0.25, "valence": 3.0}}]
MULTI_LABEL_ROWS = [
    {"path": "a.wav", "labels": [], "scores": {"talk": 0.25, "laugh": 0.125}},
    {"path": "b.wav", "labels": ["talk", "laugh"], "scores": {"talk": 0.75, "laugh": 1.0}},
]


def make_rows(row_count, class_count):
    labels = make_labels(class_count)
    label_to_index = {label: index for index, label in enumerate(labels)}
    return [
        {"path": f"{index}.wav", "label": labels[0], "scores": ClassScores(label_to_index, array)}
        for index, array in enumerate(np.random.default_rng(0).random((row_count, class_count)))
    ]


@pytest.mark.parametrize(
    ("rows", "expected_text", "expected_csv"),
    [
        (
            REGRESSION_ROWS,
            ["a.wav\tarousal\t-0.25\tvalence\t3"],
            ["path,start,end,value_arousal,value_valence", "a.wav,,,-0.25,3.0"],
        ),
        (
            MULTI_LABEL_ROWS,
            ["a.wav", "b.wav\ttalk\t0.75\tlaugh\t1.00"],
            [
                "path,start,end,labels,score_talk,score_laugh",
                "a.wav,,,,0.25,0.125",
                "b.wav,,,talk;laugh,0.75,1.0",
            ],
        ),
    ],
)
def test_rows_without_a_label_in_each_format(tmp_path, rows, expected_text, expected_csv):
    assert list(FORMATS["text"](rows)) == expected_text
    assert list(FORMATS["csv"](rows)) == expected_csv
    assert [json.loads(line) for line in FORMATS["json"](rows)] == rows
    path = StoragePath(f"{tmp_path}/a.parquet")
    prediction_io.save_predictions(rows, path)
    assert pq.read_table(path.url).to_pylist() == prediction_io.read_predictions(path) == rows


def test_csv_and_rttm_keep_the_channel():
    segments = [{"start": 0.0, "end": 1.5, "label": "sad"}]
    rows = [{"path": "my a.wav", "segments": segments}]
    rows.append(rows[0] | {"channel": 1})
    assert list(FORMATS["csv"](rows)) == [
        "path,channel,start,end,label",
        "my a.wav,,0.0,1.5,sad",
        "my a.wav,1,0.0,1.5,sad",
    ]
    assert list(FORMATS["rttm"](rows)) == [
        f"SPEAKER my_a {channel} 0.0000 1.5000 <NA> <NA> sad <NA> <NA>" for channel in (1, 2)
    ]


@pytest.mark.parametrize("text", ["=cmd,x", "@a", "-1+1", "+1e3*A1", "-", "\t1", "-1\n=A1", "-inf"])
def test_csv_format_escapes_spreadsheet_formulas(text):
    rows = list(csv.reader(FORMATS["csv"]([{"path": text, "label": text, "scores": {text: 1.0}}])))
    assert rows[1] == [f"'{text}", "", "", f"'{text}", "1.0"]


def test_csv_with_signed_number_labels_reads_back(corpus, tmp_path):
    write_classifier(tmp_path / "model", ["-1", "+1", "-0.5"])
    classifier = raytrainer.load(tmp_path / "model", "fp32")
    paths = [row["path"] for row in read_csv_rows(corpus / "test.csv")]
    predictions = classifier.predict(paths, output=tmp_path / "out.csv")
    assert classifier.evaluate(tmp_path / "out.csv")["accuracy"] == 1
    assert json.loads(json.dumps(predictions)) == predictions == list(classifier.stream(paths))
    assert type(next(classifier.stream(paths))["scores"]) is dict


def test_parquet_row_groups_equal_a_table_of_plain_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction_io, "_BATCH_SIZE", 4)
    monkeypatch.setattr(prediction_io, "_MAX_SCORES_PER_ROW_GROUP", 9)
    rows = pickle.loads(pickle.dumps(make_rows(10, 3)))  # as they arrive from a worker
    rows[1] = {"path": "1.wav", "error": "corrupt"}
    rows[9] |= {"channel": 1, "start": 0.5, "end": 1.0}
    expected = pa.Table.from_struct_array(pa.array([to_plain_row(row) for row in rows]))
    path = StoragePath(f"{tmp_path}/a.parquet")
    prediction_io.save_predictions(iter(rows), path)
    assert pq.read_metadata(path.url).num_row_groups == 4
    assert pq.read_table(path.url).equals(expected)
    assert prediction_io.read_predictions(path) == expected.to_pylist()
    rows_without_scores = prediction_io.read_predictions(path, include_scores=False)
    assert rows_without_scores == expected.drop_columns("scores").to_pylist()


def test_saving_and_reading_create_no_python_object_per_score(tmp_path):
    rows, path = make_rows(500, 1000), StoragePath(f"{tmp_path}/a.parquet")
    prediction_io.save_predictions(rows[:1], path)  # pyarrow imports modules on first use
    tracemalloc.start()
    try:
        prediction_io.save_predictions(rows, path)
        loaded_rows = prediction_io.read_predictions(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert loaded_rows[-1] == rows[-1]
    assert peak_bytes < 20 * 500 * 1000  # dicts take over 50 bytes per score
