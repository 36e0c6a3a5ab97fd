"""One corpus, written in each supported format, produces the same clips and first-step loss."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from raytrainer import InputError
from raytrainer.data.splits.loading import load_splits
from raytrainer.storage import StoragePath
from tests.support import read_csv_rows, read_epoch_records, train_in_process, write_csv

LABELS = ["ah", "ee", "oo"]


class AudioFiles(NamedTuple):
    root: Path
    rows: list[dict]  # `path` is relative to `root`; `start` and `stop` are samples in long.wav


@pytest.fixture(scope="module")
def audio_files(corpus, tmp_path_factory):
    """Write the training clips as `clips/LABEL/NAME.wav`, and concatenated as `long.wav`."""
    root, rows, waveforms = tmp_path_factory.mktemp("formats"), [], []
    source_rows = read_csv_rows(corpus / "train.csv")
    for row in sorted(source_rows, key=lambda row: (row["label"], row["path"])):
        path = f"clips/{row['label']}/{Path(row['path']).name}"
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(row["path"], root / path)
        start = sum(map(len, waveforms))
        waveforms.append(soundfile.read(row["path"], dtype="int16")[0])
        stop = start + len(waveforms[-1])
        rows.append(row | {"path": path, "id": Path(path).stem, "start": start, "stop": stop})
    soundfile.write(root / "long.wav", np.concatenate(waveforms), 16000)
    for ignored_file in (".DS_Store", "ah/._x.wav", "__MACOSX/ah/y.wav", "ah/notes.txt"):
        StoragePath(str(root / "clips" / ignored_file)).write_bytes(b"not audio")
    return AudioFiles(root, rows)


def write_lines(path, lines):
    StoragePath(str(path)).write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def build_absolute_rows(root, rows):
    return [{"path": str(root / row["path"]), "label": row["label"]} for row in rows]


def build_huggingface_table(root, rows):
    """Return a table with embedded audio, `ClassLabel` indices, and an extra unlabelled row."""
    class_names = LABELS[::-1]
    audio = [{"bytes": (root / row["path"]).read_bytes(), "path": "x.wav"} for row in rows]
    class_indices = [class_names.index(row["label"]) for row in rows]
    table = pa.table({"audio": [*audio, audio[0]], "label": [*class_indices, -1]})
    metadata = {"info": {"features": {"label": {"_type": "ClassLabel", "names": class_names}}}}
    return table.replace_schema_metadata({"huggingface": json.dumps(metadata)})


def write_parquet_shards(root, rows):
    (root / "hub/data").mkdir(parents=True, exist_ok=True)
    table = build_huggingface_table(root, rows)
    for index, shard in enumerate((table[:5], table[5:])):
        path = root / f"hub/data/train-{index:05d}-of-00002.parquet"
        pq.write_table(shard, path, row_group_size=3)
    return root / "hub"


def write_parquet_with_paths(root, rows):
    audio_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    audio = pa.array([{"path": row["path"]} for row in rows], audio_type)
    table = pa.table({"audio": audio, "emotion": [row["label"] for row in rows]})
    pq.write_table(table, root / "paths.parquet")
    return root / "paths.parquet"


def write_kaldi(root, rows):
    write_lines(root / "kaldi/wav.scp", ["rec ../long.wav"])
    ends = [row["stop"] / 16000 for row in rows[:-1]] + [-1]
    segments = [
        f"{row['id']} rec {row['start'] / 16000} {end}" for row, end in zip(rows, ends, strict=True)
    ]
    write_lines(root / "kaldi/segments", segments)
    for file_name, key in (("utt2spk", "speaker"), ("utt2lang", "label"), ("utt2dur", "stop")):
        write_lines(root / "kaldi" / file_name, [f"{row['id']} {row[key]}" for row in rows])
    return root / "kaldi"


def write_metadata_directory(root, rows):
    lines = [f"../{row['path']},{row['label']}" for row in rows]
    return write_lines(root / "meta/metadata.csv", ["file_name,label", *lines]).parent


def write_tsv(root, rows):
    lines = [f"{row['path']}\t{row['label']}" for row in rows]
    return write_lines(root / "a.tsv", ["Audio\tClass", *lines])


def write_two_csv_files(root, rows):
    rows = build_absolute_rows(root, rows)
    return [write_csv(root / "part0.csv", rows[:6]), write_csv(root / "part1.csv", rows[6:])]


def write_speechbrain_csv(root, rows):
    entries = [
        {
            "ID": row["id"],
            "duration": 99,
            "wav": "$data_root/long.wav",
            "start": row["start"],
            "stop": row["stop"],
            "spk_id": row["speaker"],
            "command": row["label"],
        }
        for row in rows
    ]
    return write_csv(root / "speechbrain.csv", entries)


def write_speechbrain_json(root, rows):
    entries = {
        row["id"]: {
            "wav": {"file": "{data_root}/long.wav", "start": row["start"], "stop": row["stop"]},
            "length": 1,
            "emo": row["label"],
        }
        for row in rows
    }
    return write_lines(root / "speechbrain.json", [json.dumps(entries, indent=1)])


def write_nemo(root, rows):
    entries = [
        {
            "audio_filepath": "long.wav",
            "offset": row["start"] / 16000,
            "duration": (row["stop"] - row["start"]) / 16000,
            "label": row["label"],
        }
        for row in rows
    ]
    return write_lines(root / "nemo.json", map(json.dumps, entries))


def write_json_list(root, rows):
    return write_lines(root / "list.json", [json.dumps(build_absolute_rows(root, rows))])


def write_common_voice(root, rows):
    lines = ["client_id\tpath\tsentence\tgender", 'x\tmissing.mp3\t"Unlabelled\t']
    for row in rows:
        lines.append(f'{row["speaker"]}\t{row["path"].removeprefix("clips/")}\t"Hi\t{row["label"]}')
    return write_lines(root / "common_voice.tsv", lines)


# Each function takes the fields of `AudioFiles`, and returns a value for data.train.
SOURCE_FACTORIES = {
    "directory": lambda root, rows: root / "clips",
    "file_glob": lambda root, rows: root / "clips/[aeo]*/*.wav",
    "directory_glob": lambda root, rows: root / "clips/*",
    "tsv": write_tsv,
    "two_csv_files": write_two_csv_files,
    "metadata": write_metadata_directory,
    "speechbrain_csv": write_speechbrain_csv,
    "speechbrain_json": write_speechbrain_json,
    "nemo": write_nemo,
    "json_list": write_json_list,
    "common_voice": write_common_voice,
    "kaldi": write_kaldi,
    "parquet": write_parquet_shards,
    "parquet_glob": lambda root, rows: write_parquet_shards(root, rows) / "data/train-*.parquet",
    "parquet_with_paths": write_parquet_with_paths,
    "arrow": build_huggingface_table,
    "pandas": lambda root, rows: pandas.DataFrame(build_absolute_rows(root, rows)),
}


def train_one_step(make_config, source, run_name):
    """Return each clip's (sample count, label), and the loss of one step on all the clips."""
    config = make_config(
        {
            "name": run_name,
            "data": {"train": source, "test": None},
            "train": {"max_steps": 1, "batch_size": 12},
        }
    )
    corpus = load_splits(config, background=None, on_progress=None).corpora["train"]
    train_in_process(config)
    clips = [(round(clip.duration * 16000), clip.label) for clip in corpus]
    return clips, read_epoch_records(config)[0]["train_loss"]


@pytest.mark.parametrize("format_name", SOURCE_FACTORIES)
def test_format_matches_csv_clips_and_loss(make_config, audio_files, format_name):
    reference = write_csv(audio_files.root / "reference.csv", build_absolute_rows(*audio_files))
    actual = train_one_step(make_config, SOURCE_FACTORIES[format_name](*audio_files), "actual")
    assert actual == train_one_step(make_config, reference, "expected")


@pytest.mark.parametrize(
    "format_name", ["directory", "file_glob", "nemo", "kaldi", "parquet", "common_voice"]
)
def test_s3_source_matches_local_source(make_config, audio_files, s3, format_name):
    root, local_source = audio_files.root, SOURCE_FACTORIES[format_name](*audio_files)
    for path in StoragePath(str(root)).list_files():
        StoragePath(f"s3://bucket/formats/{path}").write_bytes((root / path).read_bytes())
    remote_source = f"s3://bucket/formats/{local_source.relative_to(root)}"
    actual = train_one_step(make_config, remote_source, "remote")
    assert actual == train_one_step(make_config, local_source, "local")


@pytest.mark.parametrize("layout", ["directory", "glob", "metadata", "extra_manifest"])
def test_splits_are_inferred_from_directory_names(make_config, audio_files, tmp_path, layout):
    expected_directories = {"train": "Train", "valid": "dev", "test": "test"}
    lines = ["file_name,label"]
    for directory in expected_directories.values():
        shutil.copytree(audio_files.root / "clips", tmp_path / "corpus" / directory)
        for row in audio_files.rows:
            lines.append(f"{directory}/{row['path'].removeprefix('clips/')},{row['label']}")
    if manifest_name := {"metadata": "metadata.csv", "extra_manifest": "test.csv"}.get(layout):
        write_lines(tmp_path / "corpus" / manifest_name, lines)
    source = tmp_path / ("corpus/*/[aeo]*/*.wav" if layout == "glob" else "corpus")
    data = {"train": source, "valid": None, "test": None, "allow_overlap": True}
    config = make_config({"data": data})
    splits = load_splits(config, background=None, on_progress=None)
    assert splits.labels == LABELS
    directories = {name: Path(clips[0].audio).parts[-3] for name, clips in splits.corpora.items()}
    assert directories == expected_directories


def test_split_column_assigns_rows_to_splits(make_config, audio_files):
    rows = [
        row | {"split": ("train", "train", "val", "test")[index % 4]}
        for index, row in enumerate(build_absolute_rows(*audio_files))
    ]
    manifest = write_csv(audio_files.root / "all.csv", rows)
    config = make_config({"data": {"train": manifest, "valid": None, "test": None}})
    splits = load_splits(config, background=None, on_progress=None)
    assert [len(corpus) for corpus in splits.corpora.values()] == [6, 3, 3]


def test_kaldi_shell_command_is_rejected_and_not_executed(make_config, tmp_path):
    write_lines(tmp_path / "kaldi/wav.scp", [f"a touch {tmp_path}/executed |"])
    config = make_config({"data.train": tmp_path / "kaldi"})
    with pytest.raises(InputError, match=r"wav\.scp, row 1 is a shell command"):
        load_splits(config, background=None, on_progress=None)
    assert not (tmp_path / "executed").exists()


EVENTS = [(1.0, 2.5, "angry"), (4.0, 4.5, "sad"), (4.5, 6.0, "angry")]
ZED_EVENTS = [{"emo": label, "start": start, "end": end} for start, end, label in EVENTS]
# The content of each manifest, by file name.
EVENT_MANIFESTS = {
    "zed.json": json.dumps(
        {"a": {"wav": "datafolder/long.wav", "duration": 9, "emotion": ZED_EVENTS}}
    ),
    "events.csv": "path,start,end,label\n"
    + "".join(f"long.wav,{start},{end},{label}\n" for start, end, label in reversed(EVENTS)),
    "onsets.csv": "filename;onset;offset;label\n"
    + "".join(
        "long.wav;" + f"{start};{end};{label}\n".replace(".", ",") for start, end, label in EVENTS
    ),
    "a.rttm": ";; comment\n"
    + "".join(
        f"SPEAKER long 1 {start} {end - start} <NA> <NA> {label} <NA> <NA>\n"
        for start, end, label in EVENTS
    ),
}


def load_event_corpus(make_config, manifest, content):
    write_lines(manifest, [content])
    data = {"train": manifest, "valid": manifest, "test": None, "allow_overlap": True}
    config = make_config({"task": "frame", "data": data})
    return load_splits(config, background="neutral", on_progress=None).corpora["train"]


@pytest.mark.parametrize("file_name", EVENT_MANIFESTS)
def test_event_formats_produce_the_same_timeline(make_config, audio_files, file_name):
    manifest = audio_files.root / file_name
    (clip,) = load_event_corpus(make_config, manifest, EVENT_MANIFESTS[file_name])
    assert clip.events == (
        (0, 1, "neutral"),
        EVENTS[0],
        (2.5, 4, "neutral"),
        *EVENTS[1:],
        (6, clip.duration, "neutral"),
    )


@pytest.mark.parametrize(
    ("event", "expected_message"),
    [
        ("3,2.8,sad", "not after its start"),
        ("7,99,sad", "out of range"),
        ("-1,0.5,sad", "out of range"),
        ("2,3,sad", "is both 'sad' and 'angry' at 2 s"),
        ("7,8,", "has no label"),
        ("x,8,sad", "number of seconds"),
    ],
)
def test_invalid_event_error_cites_its_row(make_config, audio_files, event, expected_message):
    content = f"{EVENT_MANIFESTS['events.csv']}long.wav,{event}"
    with pytest.raises(InputError, match=f"invalid.csv, row 5: .*{expected_message}"):
        load_event_corpus(make_config, audio_files.root / "invalid.csv", content)


def test_label_mapped_to_null_relabels_events_and_drops_clips(make_config, audio_files):
    clip_path = build_absolute_rows(*audio_files)[0]["path"]
    content = f"{EVENT_MANIFESTS['events.csv']}{clip_path},,,sad"
    manifest = write_lines(audio_files.root / "mixed.csv", [content])
    data = {
        "train": manifest,
        "valid": manifest,
        "test": None,
        "allow_overlap": True,
        "label_map": {"sad": None},
    }
    splits = load_splits(make_config({"data": data}), background="neutral", on_progress=None)
    (clip,) = splits.corpora["train"]
    assert clip.events[2] == (2.5, 4.5, "neutral")


def test_event_manifest_requires_frame_task(make_config, audio_files):
    manifest = write_lines(audio_files.root / "zed.json", [EVENT_MANIFESTS["zed.json"]])
    with pytest.raises(InputError, match="task: frame"):
        load_splits(make_config({"data.train": manifest}), background=None, on_progress=None)
