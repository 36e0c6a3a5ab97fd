"""Reads and validates a run's train, valid and test splits, and unifies their labels."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import Config, DataConfig, ReadingConfig
from raytrainer.data.audio.probe import ProgressCallback
from raytrainer.data.corpus import Corpus
from raytrainer.data.inputs import filter_valid_clips, read_unlabelled_rows
from raytrainer.data.labels import require_known_labels, unify_labels
from raytrainer.data.manifests import ReadContext, has_splits, read_source, select_split
from raytrainer.data.splits.folds import assign_folds
from raytrainer.data.splits.holdout import hold_out_clips
from raytrainer.data.splits.messages import format_clips, format_first_items
from raytrainer.data.splits.overlap import find_overlapping_clips, format_overlaps
from raytrainer.data.splits.speakers import unify_speakers
from raytrainer.data.validation import make_clip_error, validate_rows
from raytrainer.errors import InputError
from raytrainer.seeding import Stream, create_rng

_SPLIT_NAMES = ("train", "valid", "test")


@dataclass
class Splits:
    """The data of one run or, if `folds` is set, of a cross-validation."""

    corpora: dict[str, Corpus] = field(default_factory=dict)  # by split name
    labels: list[str] = field(default_factory=list)  # sorted
    held_out: list[str] = field(default_factory=list)  # names of the splits taken from `train`
    skipped: list[str] = field(default_factory=list)  # error messages of the skipped rows
    removed: list[str] = field(default_factory=list)  # clips that share audio with another split
    silent: list[str] = field(default_factory=list)  # silent clips, which are kept
    warnings: list[str] = field(default_factory=list)
    reading: list[str] = field(default_factory=list)  # how each source was read
    noise: Corpus | None = None  # the recordings in augment.noise.folder
    # [clips] fold numbers, while `train` contains all clips. None after `select_fold`.
    folds: np.ndarray | None = None


def load_splits(
    config: Config, background: str | None, on_progress: ProgressCallback | None
) -> Splits:
    """Load the splits in `config.data`, and hold out missing ones or assign folds.

    Args:
        background: If not None, rows are timed events, and unannotated time has this label.
        on_progress: Receives the number of audio files probed, and their total.
    """
    data = config.data
    context = ReadContext(data, labelled=True, has_events=background is not None)
    tables = _read_tables(data, context)
    context.report.require_used_keys()
    reading = context.report.format_lines()
    pooled_names = list(tables) if data.has_folds else []
    if pooled_names:
        tables = {"train": pa.concat_tables(tables.values())}
    backgrounds: dict[str, str | None] = dict.fromkeys(tables, background)
    if config.augment.splice:
        backgrounds["train"] = None  # splicing builds timelines from single-label clips
    preferred_labels = [background] if background else []
    tables, warnings = unify_labels(
        tables, data.label_map, backgrounds, preferred_labels, data.is_legacy
    )
    if not data.is_legacy:
        tables, speaker_warnings = unify_speakers(tables)
        warnings += speaker_warnings
    corpora, skipped = _validate_tables(tables, backgrounds, data, on_progress)
    splits = Splits(corpora, skipped=skipped, warnings=warnings, reading=reading)
    _report_silent_clips(splits)
    if not data.has_folds:
        _complete_splits(splits, data)
    splits.labels = _get_labels(splits.corpora["train"])
    _validate_labels(splits, tables)
    _prepare_augmentation(splits, config, on_progress)
    if data.has_folds:
        splits.folds = assign_folds(splits.corpora["train"], data)
    if len(pooled_names) > 1:
        splits.warnings.append(
            f"Cross-validation pools {' and '.join(pooled_names)}; every clip is assigned a fold."
        )
    if (data.folds or splits.held_out) and _has_unknown_speakers(splits.corpora["train"]):
        splits.warnings.append(
            "Speakers are unknown, so held-out and training clips may share speakers, which "
            "inflates scores. Add a `speaker` column to the manifest to keep speakers disjoint."
        )
    return select_fold(splits, config, data.fold) if data.fold else splits


def select_fold(pooled: Splits, config: Config, fold: int) -> Splits:
    """Return the splits of the one-based `fold` of `pooled`.

    The fold's clips are the test split. The validation split is held out from the other clips.
    """
    assert pooled.folds is not None
    if fold > pooled.folds.max():
        raise InputError(f"data.fold is {fold}, but there are {pooled.folds.max()} folds.")
    corpus, is_test = pooled.corpora["train"], pooled.folds == fold
    splits = replace(
        pooled,
        corpora={"train": corpus.filter(~is_test), "test": corpus.filter(is_test)},
        held_out=["test"],
        removed=[],
        warnings=list(pooled.warnings),
        folds=None,
    )
    _complete_splits(splits, config.data)
    if missing_labels := sorted(set(pooled.labels) - set(_get_labels(splits.corpora["train"]))):
        raise InputError(
            f"Fold {fold} contains every clip of '{missing_labels[0]}', so that class has no "
            "training clips. Drop it with data.label_map, or assign folds with data.fold_column."
        )
    return splits


def _read_tables(config: DataConfig, context: ReadContext) -> dict[str, pa.Table]:
    """Return the manifest rows of each non-empty split.

    If a source in `config.train` has splits, it also supplies those that `config` does not set.
    """
    sources = {"train": config.train, "valid": config.valid, "test": config.test}
    unset_names = [name for name in ("valid", "test") if not sources[name]]
    tables: dict[str, list[pa.Table]] = {name: [] for name in _SPLIT_NAMES}
    for name in _SPLIT_NAMES:
        for source in sources[name] or ():
            try:
                rows = read_source(source, context)
            except InputError as error:
                raise type(error)(f"data.{name}: {error}") from None
            tables[name].append(select_split(rows, name, source))
            if name == "train" and has_splits(rows):
                for unset_name in unset_names:
                    tables[unset_name].append(rows.filter(pc.equal(rows["split"], unset_name)))
    return {name: pa.concat_tables(parts) for name, parts in tables.items() if any(map(len, parts))}


def _validate_tables(
    tables: dict[str, pa.Table],
    backgrounds: dict[str, str | None],
    config: DataConfig,
    on_progress: ProgressCallback | None,
) -> tuple[dict[str, Corpus], list[str]]:
    """Return a corpus for each of `tables`, and the distinct error messages of skipped rows."""
    corpora, errors = {}, []
    for name, rows in tables.items():
        corpora[name], split_errors = validate_rows(
            rows,
            labelled=True,
            background=backgrounds[name],
            on_progress=on_progress,
            is_legacy=config.is_legacy,
        )
        errors += split_errors
    messages = list(dict.fromkeys(error.message for error in errors))
    has_empty_split = any(len(corpus) == 0 for corpus in corpora.values())
    if errors and (has_empty_split or not config.skip_bad):
        raise make_clip_error(errors, no_valid_clips=has_empty_split)
    return corpora, messages


def _validate_labels(splits: Splits, tables: dict[str, pa.Table]) -> None:
    if len(splits.labels) < 2:
        raise InputError(
            f"data.train has only the class '{splits.labels[0]}'; at least two are required."
        )
    for name, rows in tables.items():
        used_labels = splits.corpora[name].get_label_durations()["label"]
        heading = f"data.{name} has labels that are not in data.train"
        require_known_labels(used_labels, rows, splits.labels, heading)


def _get_labels(corpus: Corpus) -> list[str]:
    return sorted(corpus.get_label_durations()["label"].unique().to_pylist())


def _has_unknown_speakers(corpus: Corpus) -> bool:
    return corpus.table["speaker"].null_count > 0


def _report_silent_clips(splits: Splits) -> None:
    silent_count = 0
    for corpus in splits.corpora.values():
        indices = np.flatnonzero(corpus.table["is_silent"].to_numpy())
        splits.silent += format_clips(corpus, indices)
        silent_count += len(indices)
    if silent_count:
        clips = format_first_items(splits.silent, silent_count, "; ")
        splits.warnings.append(f"Some clips are silent ({silent_count:,}): {clips}.")


def _complete_splits(splits: Splits, config: DataConfig) -> None:
    """Hold out the missing splits and, unless `config.allow_overlap`, make all splits disjoint."""
    given_names = [name for name in ("test", "valid") if name in splits.corpora]
    if not config.allow_overlap:
        if len(given_names) == 2:
            _remove_overlap(splits, "valid", "test")
        if "valid" in given_names:
            _remove_contradicted_validation_clips(splits)
        for name in given_names:
            _remove_overlap(splits, "train", name)
    _hold_out_missing_splits(splits, config)
    if not config.allow_overlap:
        # Held-out splits share audio only if that was the one way to keep their speakers disjoint.
        for name, other_name in (("valid", "test"), ("train", "test"), ("train", "valid")):
            if other_name in splits.corpora and other_name not in given_names:
                _remove_overlap(splits, name, other_name)


def _remove_contradicted_validation_clips(splits: Splits) -> None:
    """Remove validation clips that are also training clips with another label.

    One of the two labels is wrong, so such a clip should not select the checkpoint.
    """
    valid, train = splits.corpora["valid"], splits.corpora["train"]
    if valid.has_events or train.has_events:
        return
    matches = find_overlapping_clips(valid, train)
    copies = train.take(matches.clip(min=0))
    has_other_label = pc.not_equal(valid.table["label"], copies.table["label"]).to_numpy()
    is_contradicted = has_other_label & (valid.durations == copies.durations)
    _remove_clips(splits, "valid", "train", np.where(is_contradicted, matches, -1))


def _remove_overlap(splits: Splits, name: str, other_name: str) -> None:
    """Remove the clips of the split `name` that share audio with `other_name`."""
    matches = find_overlapping_clips(splits.corpora[name], splits.corpora[other_name])
    _remove_clips(splits, name, other_name, matches)


def _remove_clips(splits: Splits, name: str, other_name: str, matches: np.ndarray) -> None:
    """Remove the clips of the split `name` that have `matches` in `other_name`, and list them."""
    corpus, other = splits.corpora[name], splits.corpora[other_name]
    removed_count = int((matches >= 0).sum())
    if removed_count == 0 or (name == "valid" and removed_count == len(corpus)):
        return  # some benchmarks validate on their test split, and the audit warns of it
    remaining = corpus.filter(matches < 0)
    overlaps = format_overlaps(corpus, other, matches)
    examples = format_first_items(overlaps, removed_count, "; ")
    lost_labels = sorted(set(_get_labels(corpus)) - set(_get_labels(remaining)))
    if name == "train" and lost_labels:
        raise InputError(
            f"Every training clip of '{lost_labels[0]}' shares audio with the {other_name} split: "
            f"{examples}.\nUse separate audio, or set data.allow_overlap=true to keep these clips."
        )
    splits.corpora[name] = remaining
    splits.removed += overlaps
    splits.warnings.append(
        f"Clips that share audio with {other_name} are removed from {name} ({removed_count:,}): "
        f"{examples}. data.allow_overlap=true keeps them."
    )


def _hold_out_missing_splits(splits: Splits, config: DataConfig) -> None:
    """Move clips from `train` to each missing split that has a nonzero ratio in `data.split`."""
    ratios = dict(zip(_SPLIT_NAMES, config.split, strict=True))
    missing_names = [n for n in ("test", "valid") if n not in splits.corpora and ratios[n]]
    for index, name in enumerate(missing_names):
        # Relative to the clips that are still in `train`.
        fraction = ratios[name] / sum(ratios[other] for other in ("train", *missing_names[index:]))
        rng = create_rng(config.split_seed, Stream.SPLIT, index)
        parts = hold_out_clips(
            splits.corpora["train"], fraction, rng, config.allow_overlap, config.is_legacy
        )
        if parts is None:
            raise InputError(
                f"data.train has too few clips to hold out {name} clips; clips that share audio "
                f"count as one unless data.allow_overlap is true. Set data.{name}."
            )
        splits.corpora["train"], splits.corpora[name] = parts
        splits.held_out.append(name)
    splits.corpora = {name: splits.corpora[name] for name in _SPLIT_NAMES if name in splits.corpora}


def _prepare_augmentation(
    splits: Splits, config: Config, on_progress: ProgressCallback | None
) -> None:
    """Check the requirements of `augment.splice`, and load the noise corpus into `splits`."""
    augment, background = config.augment, config.data.background
    if augment.splice and background not in splits.labels:
        raise InputError(
            f"augment.splice needs clips labelled '{background}', and data.train has none. "
            f"Set data.background to one of: {', '.join(splits.labels)}."
        )
    if augment.splice and _has_unknown_speakers(splits.corpora["train"]):
        splits.warnings.append("augment.splice treats all clips without a speaker as one speaker.")
    if augment.noise and augment.noise.folder:
        is_legacy = config.data.is_legacy
        options = ReadingConfig().as_legacy() if is_legacy else ReadingConfig()
        rows = read_unlabelled_rows([augment.noise.folder], options, one_clip_per_file=False)
        corpus, errors = validate_rows(
            rows, labelled=False, background=None, on_progress=on_progress, is_legacy=is_legacy
        )
        splits.noise = filter_valid_clips(corpus, errors, skip_bad=False)
