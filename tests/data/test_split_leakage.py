"""No audio or speaker is on both sides of a split, and splits depend on the set of clips alone."""

import itertools
import shutil

import numpy as np
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from raytrainer import InputError
from raytrainer.config import load_config
from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.audit import audit_splits
from raytrainer.data.splits.groups import merge_overlapping_groups
from raytrainer.data.splits.loading import load_splits, select_fold
from raytrainer.data.splits.overlap import find_overlapping_clips
from raytrainer.data.splits.speakers import normalize_speaker
from tests.data.audio_support import write_noise
from tests.support import write_csv


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Return the paths of 72 different recordings of one second."""
    directory = tmp_path_factory.mktemp("recordings")
    return [write_noise(directory / f"{seed}.wav", seed, 16000) for seed in range(72)]


@pytest.fixture
def create_config(tmp_path):
    """Return a factory of configs. Its `data` options take lists of rows as well."""

    def create_config(seed=0, **data):
        for name in data.keys() & {"train", "valid", "test"}:
            data[name] = write_csv(tmp_path / f"{name}.csv", data[name])
        return load_config({"seed": seed, "data": data})

    return create_config


def load(config):
    return load_splits(config, background=None, on_progress=None)


def make_rows(paths, **columns):
    """Return a row for each path with alternating labels, and the cycled values of `columns`."""
    columns = {"label": "ab"} | columns
    return [
        {"path": path} | {name: values[index % len(values)] for name, values in columns.items()}
        for index, path in enumerate(paths)
    ]


def collect_values(splits, column):
    return {name: set(corpus.table[column].to_pylist()) for name, corpus in splits.corpora.items()}


def assert_disjoint(splits, column):
    for first, second in itertools.combinations(collect_values(splits, column).values(), 2):
        assert first.isdisjoint(second)


segments = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30), st.integers(1, 9)), min_size=1)


def create_segment_corpus(triples):
    hashes, starts, durations = np.array(triples).T
    columns = {"samples_hash": hashes, "start": starts / 10, "duration": durations / 10}
    return Corpus(pa.table(columns | {"is_silent": [False] * len(triples)}))


def is_overlap(first, second):
    return first[0] == second[0] and -second[2] < second[1] - first[1] < first[2]


@given(queries=segments, targets=segments)
def test_overlap_search_matches_pairwise_comparison(queries, targets):
    matches = find_overlapping_clips(create_segment_corpus(queries), create_segment_corpus(targets))
    for query, match in zip(queries, matches, strict=True):
        expected = [index for index, target in enumerate(targets) if is_overlap(query, target)]
        assert match in (expected or [-1])


@given(clips=segments, group_count=st.integers(1, 20))
def test_merged_groups_are_the_transitive_closure(clips, group_count):
    group_ids = np.arange(len(clips)) % group_count
    expected = np.array([[is_overlap(first, second) for first in clips] for second in clips])
    expected |= group_ids[:, None] == group_ids
    for _ in clips:
        expected = expected @ expected
    merged_ids = merge_overlapping_groups(create_segment_corpus(clips), group_ids)
    assert np.array_equal(merged_ids[:, None] == merged_ids, expected)


def test_speaker_spellings_are_merged_across_splits(create_config, files):
    train = make_rows(files[:6], speaker=["Anna", "Anna", "01", "01", "Zo\u00eb", "Zo\u00eb"])
    valid = make_rows(files[6:10], speaker=["anna", "1", "Zoe\u0308", "10"])
    splits = load(create_config(train=train, valid=valid))
    assert collect_values(splits, "speaker")["valid"] == {"Anna", "01", "Zo\u00eb", "10"}
    assert "'1' as '01'" in splits.warnings[0]
    assert len(set(map(normalize_speaker, ["S01", "s1", " \uff33001", "s1.0"]))) == 1
    assert len(set(map(normalize_speaker, ["0", "1", "10", "1.1", "1.01", "s1", "1s"]))) == 7


def test_copied_and_overlapping_clips_leave_train(create_config, files, tmp_path):
    copy = shutil.copy(files[0], tmp_path / "copy.wav")
    test = make_rows(files[:2], start=[0.25], end=[0.5])
    train = [
        *make_rows([copy], start=[""], end=[""]),
        *make_rows([files[1]] * 3, start=[0.26, 0.5, 0], end=[0.51, 1, 0.255]),  # two are adjacent
        *make_rows(files[2:4], start=[""], end=[""]),
    ]
    data = {"train": train, "valid": make_rows(files[3:5], label="ba"), "test": test}
    report = audit_splits(load(create_config(**data)))
    assert [split["clips"] for split in report["splits"].values()] == [3, 2, 2]
    assert len(report["removed"]) == 3
    assert report["removed"][1] == (
        f"{tmp_path}/train.csv, row 3: {files[1]} [0.26 to 0.51 s] shares audio with "
        f"{tmp_path}/test.csv, row 3: {files[1]} [0.25 to 0.5 s]"
    )
    assert "with test are removed from train (2)" in report["warnings"][0]
    report = audit_splits(load(create_config(**data, allow_overlap=True)))
    assert (report["splits"]["train"]["clips"], report["removed"]) == (6, [])
    assert "The same audio is in train and test (2 clips)" in report["warnings"][1]


def test_valid_loses_test_clips_unless_none_would_remain(create_config, files):
    data = {"train": make_rows(files[:4]), "test": make_rows(files[4:6])}
    splits = load(create_config(**data, valid=make_rows(files[4:8])))
    assert collect_values(splits, "audio")["valid"] == set(files[6:8])
    report = audit_splits(load(create_config(**data, valid=data["test"])))
    assert report["splits"]["valid"]["clips"] == 2
    assert "The same audio is in valid and test" in report["warnings"][0]
    with pytest.raises(InputError, match=r"(?s)Every training clip of 'a'.*data\.allow_overlap"):
        load(create_config(**data, valid=data["train"]))


def test_silence_is_not_shared_audio(create_config, files, tmp_path):
    soundfile.write(silence := tmp_path / "silence.wav", np.zeros(800), 16000)
    train, test = make_rows([files[0], silence, files[1], silence]), make_rows([files[2], silence])
    splits = load(create_config(train=train, test=test))
    assert [len(corpus) for corpus in splits.corpora.values()] == [2, 2, 2]


@pytest.mark.parametrize("split_seed", range(4))
@pytest.mark.parametrize("options", [{"split": [60, 20, 20]}, {"folds": 3, "fold": 1}])
def test_duplicates_of_two_speakers_stay_together(create_config, files, options, split_seed):
    speakers = [f"s{index // 4}" for index in range(72)]
    # Speakers 2k and 2k + 1 have one recording in common.
    paths = [files[index - 4 if index % 8 == 4 else index] for index in range(72)]
    rows = make_rows(paths, speaker=speakers)
    splits = load(create_config(train=rows, split_seed=split_seed, **options))
    assert sum(map(len, splits.corpora.values())) == 72
    assert_disjoint(splits, "audio")
    assert_disjoint(splits, "speaker")


def test_speakers_stay_disjoint_when_duplicates_connect_all(create_config, files):
    rows = make_rows(files[:36], speaker=[f"s{index // 6}" for index in range(36)])
    rows += make_rows([files[40]] * 6, label="a", speaker=[f"s{index}" for index in range(6)])
    splits = load(create_config(train=rows, split=[60, 20, 20]))
    assert_disjoint(splits, "audio")
    assert_disjoint(splits, "speaker")
    assert len(splits.removed) == 4


def test_overlapping_segments_of_a_single_recording_stay_together(create_config, files):
    starts = np.array([0, 0.05, 0.25, 0.3, 0.5, 0.55, 0.75, 0.8])
    rows = make_rows([files[0]] * 8, start=starts, end=starts + 0.15)
    splits = load(create_config(train=rows))
    first, second = sorted(collect_values(splits, "start")["valid"])
    assert (second - first, splits.removed) == (pytest.approx(0.05), [])


def test_each_column_fold_loses_its_test_audio(create_config, files):
    rows = make_rows([*files[:24], files[0]], session=[*[1] * 8, *[2] * 8, *[3] * 9])
    config = create_config(train=rows, fold_column="session")
    pooled = load(config)
    folds = [select_fold(pooled, config, fold) for fold in (1, 2, 3)]
    assert [len(fold.removed) for fold in folds] == [1, 0, 1]
    assert [len(fold.corpora["test"]) for fold in folds] == [8, 8, 9]
    for fold in folds:
        assert_disjoint(fold, "audio")
    assert not any("removed" in warning for warning in pooled.warnings)


@pytest.mark.parametrize("speakers", [[""], [f"s{index // 4}" for index in range(72)]])
@pytest.mark.parametrize("options", [{"split": [80, 10, 10]}, {"folds": 3, "fold": 2}])
def test_splits_follow_split_seed_and_not_seed_or_row_order(
    create_config, files, speakers, options
):
    def get_paths(rows, **values):
        return collect_values(load(create_config(train=rows, **options, **values)), "audio")

    rows = make_rows(files, speaker=speakers)
    expected = get_paths(rows)
    for seed in (1, 2):
        assert get_paths(np.random.default_rng(seed).permutation(rows), seed=seed) == expected
    assert get_paths(rows, split_seed=1)["test"] != expected["test"]


@pytest.mark.parametrize(
    ("speaker_count", "expected"), [(3, [1, 1, 1]), (7, [3, 2, 2]), (18, [14, 2, 2])]
)
def test_two_speakers_are_held_out_if_there_are_enough(
    create_config, files, speaker_count, expected
):
    speakers = [f"s{index // 4}" for index in range(4 * speaker_count)]
    rows = make_rows(files[: len(speakers)], speaker=speakers)
    splits = load(create_config(train=rows, split=[90, 5, 5]))
    assert [len(names) for names in collect_values(splits, "speaker").values()] == expected


def test_copy_with_another_label_leaves_valid_but_never_test(create_config, files):
    train = make_rows(files[:8])  # labelled a, b, a, b, ...
    valid = make_rows([files[0], files[2], *files[10:12]])  # files[2] is now b
    test = make_rows([files[1], *files[20:23]])  # files[1] is now a
    corpora = load(create_config(train=train, valid=valid, test=test)).corpora
    paths = {name: {clip.audio for clip in corpus} for name, corpus in corpora.items()}
    assert paths["train"] == set(map(str, files[2:8]))
    assert paths["valid"] == set(map(str, [files[0], *files[10:12]]))
    assert len(paths["test"]) == 4
