"""Stops if the directories that would be the classes seem to be folds, speakers or formats."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence

from raytrainer.data.manifests.columns import DIRECTORY_COLUMN, SPEAKER_WORDS
from raytrainer.data.manifests.context import format_names
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_PARTITION_PATTERN = re.compile(
    r"(fold|session|ses|actor|part|batch|shard|chunk|disc|disk)[_\- ]?\d+"
    r"|(19|20)\d\d[_\-]?[01]\d[_\-]?[0-3]\d",
    re.IGNORECASE,
)
_NUMBERED_PATTERN = re.compile(r"[^\W\d]+[\- ]?\d+")
_SPEAKER_PATTERN = re.compile(rf"(?i:{SPEAKER_WORDS})[_\- ]?\d+")
# Initials or an id, and then a word: `OAF_angry`, `spk1-angry`.
_PREFIXED_PATTERN = re.compile(rf"([A-Z]{{2,3}}|{_SPEAKER_PATTERN.pattern})[_\- ]([A-Za-z][a-z].*)")

type Level = list[str | None]  # [files] the directory name at one depth, if the file is that deep


def get_names(level: Level) -> list[str]:
    return [name for name in dict.fromkeys(level) if name]


def require_class_directories(
    root: StoragePath, paths: Sequence[str], classes: Level, deeper_levels: dict[int, Level]
) -> None:
    """Raise `InputError` unless `classes`, one for each of `paths`, seem to be classes.

    `deeper_levels` has the levels below `classes` that are not splits, by zero-based depth.
    """
    names = get_names(classes)
    child_depth, children = next(iter(deeper_levels.items()), (0, []))
    child_names = get_names(children)
    child_hint = (
        f"If those are the classes, set data.label_column={DIRECTORY_COLUMN}_{child_depth + 1}."
    )
    alternative = "Specify a manifest, or set data.filename_pattern if file names have labels."
    has_named_children = len(child_names) > 1 and not are_numbered(child_names)
    if has_named_children and are_numbered(names):
        reason = f"are numbered, and contain {format_names(child_names, 3)}"
        alternative = child_hint
    elif 2 * sum(bool(_PARTITION_PATTERN.fullmatch(name)) for name in names) > len(names):
        reason = "look like folds, sessions or speakers"
    elif _has_copies_in_other_formats(paths, classes):
        reason = "contain the same recordings in different formats"
    elif has_named_children and _has_shared_children(classes, children):
        reason = f"have the same subdirectories, {format_names(child_names, 3)}"
        alternative = child_hint
    elif _have_speaker_prefixes(names):
        reason = "look like a speaker and a class"
        alternative = (
            "To separate them, set data.filename_pattern to "
            "'(?P<speaker>[^/_ -]+)[_ -](?P<label>[^/]+)/[^/]+$'."
        )
    elif _are_initials(paths, classes):
        reason = "look like speakers' initials, and have the same file names"
    else:
        return
    raise InputError(
        f"{root}: the directories {format_names(names, 3)} {reason}. {alternative} If "
        f"{format_names(names[:1])} is a class, set data.label_column={DIRECTORY_COLUMN}."
    )


def are_speaker_names(names: list[str]) -> bool:
    """Return whether there are several `names`, and all are like `speaker1` or `Actor_01`."""
    return len(names) > 1 and all(map(_SPEAKER_PATTERN.fullmatch, names))


def _has_shared_children(parents: Level, children: Level) -> bool:
    """Return whether most `children` that are not numbers occur in several `parents`."""
    pairs = set(zip(parents, children, strict=True))
    counts = Counter(child for _, child in pairs if child and not child.isdigit())
    return 2 * sum(count > 1 for count in counts.values()) > len(counts)


def _have_speaker_prefixes(names: list[str]) -> bool:
    """Return whether all `names` have a speaker's prefix, and most words after it recur."""
    matches = [match for name in names if (match := _PREFIXED_PATTERN.fullmatch(name))]
    words = {match[2].lower() for match in matches}
    return len(matches) == len(names) and 1 < len(words) <= 0.7 * len(names)


def _are_initials(paths: Sequence[str], classes: Level) -> bool:
    """Return whether two-letter `classes` share file names that have several different words."""
    names = get_names(classes)
    if len(names) < 2 or not all(re.fullmatch("[A-Z]{2}", name) for name in names):
        return False
    file_names = set(map(posixpath.basename, paths))
    words = {re.sub(r"\d+", "", name) for name in file_names}
    return len(words) > 1 and 2 * len(file_names) <= len(paths)


def are_numbered(names: Collection[str]) -> bool:
    """Return whether all `names` are a word and a number, as `person1` is."""
    return all(map(_NUMBERED_PATTERN.fullmatch, names))


def _has_copies_in_other_formats(paths: Sequence[str], classes: Level) -> bool:
    """Return whether most stems recur in another directory with another suffix."""
    first_by_stem: dict[str, tuple[str, str | None]] = {}
    copied_stems = set()
    for path, name in zip(paths, classes, strict=True):
        stem, suffix = posixpath.splitext(posixpath.basename(path).lower())
        first_suffix, first_name = first_by_stem.setdefault(stem, (suffix, name))
        if first_suffix != suffix and first_name != name:
            copied_stems.add(stem)
    formats = {
        (name, posixpath.splitext(path)[1].lower())
        for path, name in zip(paths, classes, strict=True)
    }
    has_one_format_each = len(formats) == len(set(classes))
    return (
        has_one_format_each
        and 2 * len(copied_stems) > len(first_by_stem)
        and any(
            re.search("audio|video|wav|mp3|flac|ogg", name, re.IGNORECASE)
            for name in get_names(classes)
        )
    )
