"""Lists the audio files in a directory."""

import posixpath
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from raytrainer.data.audio.decoding import AUDIO_SUFFIXES
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.schema import build_rows
from raytrainer.storage import StoragePath


def is_hidden(path: str) -> bool:
    """Return whether a component of `path` is a dotfile or macOS archive metadata."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.split("/"))


def has_audio_suffix(path: str, suffixes: tuple[str, ...] = AUDIO_SUFFIXES) -> bool:
    return path.lower().endswith(suffixes)


def list_files(directory: StoragePath, context: ReadContext) -> tuple[list[str], list[str]]:
    """Return the relative paths of the non-hidden audio files, and those of the other files."""
    audio_paths: list[str] = []
    other_paths: list[str] = []
    for path in directory.list_files():
        if not is_hidden(path):
            is_audio = has_audio_suffix(path, context.audio_suffixes)
            (audio_paths if is_audio else other_paths).append(path)
    return audio_paths, other_paths


def list_audio_files(directory: StoragePath, context: ReadContext) -> list[str]:
    return list_files(directory, context)[0]


def report_ignored_files(
    directory: StoragePath, paths: Sequence[str], kind: str, context: ReadContext
) -> None:
    """Report `paths`, with the first example of each suffix. `kind` describes the files."""
    suffixes = [posixpath.splitext(path)[1].lower() for path in paths]
    examples = dict(zip(reversed(suffixes), reversed(paths), strict=True))
    groups = [
        examples[suffix] + (f" (+{count - 1:,} {suffix})" if count > 1 else "")
        for suffix, count in Counter(suffixes).most_common()
    ]
    if groups:
        description = f"{kind} ({len(paths):,}): {format_names(groups, quote='')}"
        context.report.add_ignored(directory, description)


def build_audio_rows(paths: Sequence[str], labels: Sequence[str | None]) -> pa.Table:
    """Return a row of `ROW_SCHEMA` for each of `paths` and its label in `labels`."""
    return build_rows(len(paths), audio=paths, label=labels)
