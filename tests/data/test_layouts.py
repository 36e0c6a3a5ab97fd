"""Each directory level and file of a corpus is used, is reported as ignored, or stops reading."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

from raytrainer import InputError, plain_yaml
from raytrainer.config import load_config
from raytrainer.data.splits.loading import load_splits
from raytrainer.inference.prediction_io import save_predictions
from raytrainer.storage import StoragePath
from tests.data.reading_support import read_fields, write_files
from tests.support import REPOSITORY_ROOT, train_in_process

CLASS_FILES = ["c/angry/a1.wav", "c/angry/a2.wav", "c/calm/c1.wav", "c/calm/c2.wav"]
LABELS = ["angry", "angry", "calm", "calm"]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def expand_paths(*levels):
    return ["/".join(parts) for parts in itertools.product(*map(str.split, levels))]


@pytest.mark.parametrize("source", ["c", "c/*", "c/*/*.wav"])
def test_documents_beside_class_directories_are_reported(source):
    documents = {
        "c/README.txt": "a1.wav is angry\na2.wav is angry",
        "c/md5.txt": "1f a1.wav\n2e a2.wav\n3d c1.wav",
        "c/lengths.csv": "file,seconds,rate\na1.wav,1.5,8000\na2.wav,1.5,8000",
        "c/same.csv": "path,label\nangry/a1.wav,angry\ncalm/c1.wav,calm",
        "c/LICENSE": "",
    }
    write_files(dict.fromkeys(CLASS_FILES, "") | documents)
    report = []
    assert read_fields(source, "label", report=report) == LABELS
    assert "not audio (5): README.txt (+1 .txt), lengths.csv (+1 .csv), LICENSE" in report[-1]


@pytest.mark.parametrize("source", ["c", "c/*", "c/*/*.wav"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("votes.csv", "FileName,label\na1,x\nc1,y"),
        ("key.txt", "a1 x\na2 y\nc1 x\nc2 y"),
        ("map.json", '{"a1.wav": "x", "a2.wav": "y", "c1.wav": "x"}'),
        ("test.csv", "path,label\nangry/a1.wav,angry\ncalm/c1.wav,calm"),
    ],
)
def test_label_sheet_beside_directories_is_named(source, name, text):
    write_files(dict.fromkeys(CLASS_FILES, "") | {f"c/{name}": text})
    with pytest.raises(InputError, match=name):
        read_fields(source, "label")
    if name != "test.csv":
        assert read_fields(source, "label", label_column="directory") == LABELS


@pytest.mark.parametrize(
    ("paths", "expected_message"),
    [
        (expand_paths("c", "fold1 fold2", "a.wav"), "'fold1'"),
        (expand_paths("c", "Actor_01 Actor_02", "a.wav"), "'Actor_01'.*filename_pattern"),
        (["c/AudioWAV/a.wav", "c/AudioMP3/a.mp3"], "different formats"),
        (expand_paths("c", "p1 p2", "x y", "a.wav"), "label_column=directory_2"),
        (expand_paths("c", "train evaluation", "x y", "a.wav"), "'evaluation'.*split_map"),
        (expand_paths("c", "train blind", "x y", "a.wav"), "'blind'.*split_map"),
        (expand_paths("c", "train test extra", "x y", "a.wav"), "'extra'.*split_map"),
        (["c/a.wav", "c/b.wav"], "one subdirectory per class"),
        (["c/toy_train.jsonl", "c/toy_test.jsonl"], "toy_train.jsonl"),
    ],
)
def test_directories_that_are_not_classes_are_named(paths, expected_message):
    write_files(paths)
    with pytest.raises(InputError, match=expected_message):
        read_fields("c", "label")


@pytest.mark.parametrize(
    ("source", "levels", "options", "expected"),
    [
        ("c", ["x y", "train test"], {}, "x-test x-train y-test y-train"),
        ("c", ["wav", "train test", "x"], {}, "x-test x-train"),
        ("c", ["train A B", "x"], {"split_map": {"A": "test", "B": None}}, "x-test x-train"),
        ("c", ["train test", "x y"], {"split_column": "off"}, "x-None y-None"),
        ("c", ["train car"], {}, "car-None train-None"),
        ("c", ["speaker1 speaker2"], {}, "speaker1-None speaker2-None"),
        ("c", ["p1 p2", "x y"], {"label_column": "directory_2"}, "x-None y-None"),
        ("c/*/*", ["p1 p2", "x y", "line1 line2"], {}, "x-None y-None"),
        ("c/*", ["train test", "x y"], {}, "x-test x-train y-test y-train"),
    ],
)
def test_directory_levels_get_their_roles(source, levels, options, expected):
    write_files(expand_paths("c", *levels, "a.wav"))
    rows = read_fields(source, "label split", **options)
    assert sorted({f"{label}-{split}" for label, split in rows}) == expected.split()


def test_manifest_takes_splits_from_paths_unless_named_after_one():
    text = "path,label\nwav/train/a.wav,x\nwav/test/b.wav,x"
    write_files({"all.csv": text, "my_train.csv": text})
    assert read_fields("all.csv", "split") == ["train", "test"]
    assert read_fields("my_train.csv", "split") == [None, None]


@pytest.mark.parametrize("source", ["c", "c/*.csv"])
def test_manifest_with_unknown_split_name_is_named(source):
    write_files({f"c/{name}.csv": f"path,label\n{name},x" for name in ("train", "evaluation")})
    with pytest.raises(InputError, match=r"'evaluation'.*split_map"):
        read_fields(source, "split")
    assert read_fields(source, "split", split_map={"evaluation": "test"}) == ["test", "train"]


def test_split_lists_are_used_or_named():
    write_files(dict.fromkeys(CLASS_FILES, "") | {"c/test_list.txt": "angry\\a2.wav\r\nc1\r\n"})
    assert read_fields("c", "split") == ["train", "test", "test", "train"]
    assert read_fields("c", "split", split_column="off") == [None] * 4
    write_files({"c/val_list.txt": "c1.wav"})
    with pytest.raises(InputError, match=r"both test_list\.txt and val_list\.txt"):
        read_fields("c", "split")
    write_files({"d/all.csv": "path,label,speaker\na,x,ann\nb,x,bob", "d/test_speakers.txt": "bob"})
    with pytest.raises(InputError, match=r"test_speakers\.txt assigns speakers"):
        read_fields("d/all.csv", "split")


@pytest.mark.parametrize("source", ["c", "c/*"])
@pytest.mark.parametrize("name", ["predictions.parquet", "out.csv", "test.csv", "metadata.jsonl"])
def test_prediction_table_is_read_only_if_named(source, name):
    write_files(CLASS_FILES)
    rows = [{"path": path, "label": "x", "scores": {"x": 1.0}} for path in CLASS_FILES]
    save_predictions(rows, StoragePath(f"c/{name}"))
    assert read_fields(source, "label") == LABELS
    assert read_fields(f"c/{name}", "label") == ["x"] * 4


@pytest.mark.parametrize(
    "written_path",
    ["a1", "a1.wav", "angry/a1", "/home/me/c/angry/a1.wav", "/old/clips/a1.wav", "D:\\x\\A1.WAV"],
)
def test_unique_audio_name_is_resolved(written_path):
    write_files(dict.fromkeys(CLASS_FILES, "") | {"a.csv": f"path,label\n{written_path},x"})
    assert read_fields("a.csv", "audio") == ["c/angry/a1.wav"]


def test_missing_or_ambiguous_audio_is_not_replaced():
    paths = ["z/1.wav", "/old/x/2.wav", "/old/z/2.wav"]
    write_files(["x/1.wav", "y/1.wav", "x/2.wav"])
    write_files({"a.csv": "path,label\n" + ",x\n".join([*paths, ""]), "b.csv": "path,label\n1,x"})
    assert read_fields("a.csv", "audio") == ["z/1.wav", "x/2.wav", "/old/z/2.wav"]
    with pytest.raises(InputError, match=r"'x/1\.wav', 'y/1\.wav'.*data\.root"):
        read_fields("b.csv", "audio")


def test_legacy_directory_has_the_rows_of_version_0_2():
    paths = expand_paths("c", "_background_noise_ evaluation fold1 train", "a.wav")
    write_files(dict.fromkeys(paths, "") | {"c/testing_list.txt": "fold1/a.wav", "c/a.xlsx": ""})
    expected = [(path, path.split("/")[1], None) for path in paths]
    assert read_fields("c", "audio label split", is_legacy=True) == expected
    write_files(expand_paths("d", "train test extra", "x", "a.wav"))
    assert read_fields("d", "label split", is_legacy=True) == [("x", "test"), ("x", "train")]


def build_public_corpus(name):
    """Return the audio paths and the lines of each table, for 6 speakers and 2 classes."""
    audio, tables = [], {}

    def add_row(path, header, line):
        tables.setdefault(path, [header] if header else []).append(line)

    for index, (speaker, label) in enumerate(itertools.product(range(1, 7), range(2))):
        split = max(speaker - 4, 0)  # 0 is train, 1 is valid, 2 is test
        if name == "RAVDESS":
            audio.append(f"RAVDESS/Actor_0{speaker}/03-01-0{label + 4}-01-02-01-0{speaker}.wav")
        elif name == "CREMA-D":
            audio.append(f"CREMA-D/AudioWAV/100{speaker}_DFA_{['ANG', 'SAD'][label]}_XX.wav")
        elif name == "MSP-Podcast":
            path, header = (
                "MSP-Podcast/Labels/labels_consensus.csv",
                "FileName,EmoClass,EmoAct,EmoVal,EmoDom,SpkrID,Gender,Split_Set",
            )
            split_name = ["Train", "Development", "Test1"][split]
            audio.append(f"MSP-Podcast/Audios/MSP-PODCAST_0001_{index:04}.wav")
            cells = f"2.2,4.0,2.6,{speaker},Male"
            add_row(path, header, f"{Path(audio[-1]).name},{'AN'[label]},{cells},{split_name}")
            add_row(
                path,
                header,
                f"{index}.wav,{'AXO'[index % 3]},{cells},{'Train' if index % 3 else 'Test2'}",
            )
        elif name == "Speech Commands":
            path = f"{['yes', 'no'][label]}/0a7c2a8{speaker}_nohash_0.wav"
            audio += [f"speech_commands/{path}", "speech_commands/_background_noise_/white.wav"]
            if split:
                add_row(
                    f"speech_commands/{['validation', 'testing'][split - 1]}_list.txt", "", path
                )
        elif name == "UrbanSound8K":
            header = "slice_file_name,fsID,start,end,salience,fold,classID,class"
            file_name, fold = f"10{speaker}-{label}-0-0.wav", speaker % 3 + 1
            audio.append(f"UrbanSound8K/audio/fold{fold}/{file_name}")
            cells = f"10{speaker},58.5,62.5,1,{fold},{label},{['siren', 'dog_bark'][label]}"
            add_row("UrbanSound8K/metadata/UrbanSound8K.csv", header, f"{file_name},{cells}")
        elif name == "ASVspoof":
            part = ["train.trn", "dev.trl", "eval.trl"][split]
            audio.append(f"LA/ASVspoof2019_LA_{part[:-4]}/flac/LA_T_{index:07}.flac")
            line = f"LA_00{speaker} LA_T_{index:07} - {['- bonafide', 'A01 spoof'][label]}"
            add_row(f"LA/ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm.{part}.txt", "", line)
        else:
            path = f"wav/0{speaker}a01{'FW'[label]}a.wav"
            audio.append(f"emodb/{path}")
            table = f"emodb/db.emotion.categories.{'test' if split else 'train'}.gold_standard.csv"
            cells = ["NaT,happiness", "0 days 00:00:00.200000,anger"][label]
            line = f"{path},0 days,{cells},0.9"
            add_row(table, "file,start,end,emotion,emotion.confidence", line)
    return audio, tables


@pytest.mark.parametrize(
    ("name", "labels", "given_clip_counts", "speaker_count"),
    [
        ("RAVDESS", "angry sad", {}, 6),
        ("CREMA-D", "ANG SAD", {}, 6),
        ("MSP-Podcast", "A N", {"train": 8, "valid": 2, "test": 2}, 6),
        ("Speech Commands", "no yes", {"train": 8, "valid": 2, "test": 2}, 6),
        ("UrbanSound8K", "dog_bark siren", {"train": 12}, 0),
        ("ASVspoof", "bonafide spoof", {"train": 8, "valid": 2, "test": 2}, 6),
        ("audformat", "anger happiness", {"test": 4}, 6),
    ],
)
def test_documented_config_trains_on_public_layout(
    make_config, name, labels, given_clip_counts, speaker_count
):
    audio_paths, tables = build_public_corpus(name)
    write_files(
        dict.fromkeys(audio_paths, "") | {path: "\n".join(lines) for path, lines in tables.items()}
    )
    rng = np.random.default_rng(0)
    for path in audio_paths:
        soundfile.write(path, rng.uniform(-0.5, 0.5, 4000), 16000)
    page = (REPOSITORY_ROOT / "docs/data.md").read_text()
    text = re.search(rf"### {name}\n.*?```yaml\n(.*?)```", page, re.DOTALL)[1]
    data = {"valid": None, "test": None} | plain_yaml.parse_yaml(text, name)["data"]
    config = make_config({"data": data, "train.max_steps": 1, "tracking.tensorboard": False})
    splits = load_splits(config, background=None, on_progress=None)
    assert splits.labels == labels.split()
    assert sum(map(len, splits.corpora.values())) == 12
    assert {split: len(splits.corpora[split]) for split in given_clip_counts} == given_clip_counts
    speakers = {clip.speaker for corpus in splits.corpora.values() for clip in corpus}
    assert len(speakers - {None}) == speaker_count
    result = train_in_process(
        load_config(config, {"data.fold": 1} if "fold_column" in data else {})
    )
    assert 0 <= result.metrics["valid"]["accuracy"] <= 1
