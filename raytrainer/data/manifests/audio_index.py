"""Finds the audio files that a manifest names without a suffix, a directory or the local prefix."""

import itertools
import operator
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.case_folding import fold_case
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.directory import has_audio_suffix, list_audio_files
from raytrainer.data.manifests.values import SAMPLE_ROW_COUNT, map_values
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_REMOTE_SAMPLE_COUNT = 8
_FOREIGN_PATH_PATTERN = re.compile(r"/|[a-zA-Z]:/")
_UPLOAD_PREFIX_PATTERN = re.compile(r"/data/upload/\d+/(?:[0-9a-f]{8}-)?")  # Label Studio's


class AudioIndex:
    """Looks up relative audio paths by their last components, ignoring case and the suffix."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            name = fold_case(posixpath.basename(path))
            self._paths_by_name[name].append(path)
            self._paths_by_name[posixpath.splitext(name)[0]].append(path)

    def has_name(self, name: str) -> bool:
        return fold_case(name) in self._paths_by_name

    def find_matches(self, written_path: str) -> tuple[list[str], int]:
        """Return the best matches of `written_path`, and how many of its directories they share.

        All directories of a relative path must match, so that a missing `angry/1.wav` does not
        become `calm/1.wav`. An absolute path is from another machine, so only its end must match.
        """
        *directories, name = fold_case(written_path).split("/")
        min_count = 0 if _FOREIGN_PATH_PATTERN.match(written_path) else len(directories)
        paths_by_rank = defaultdict(list)
        for path in self._paths_by_name.get(name, ()):
            other_directories = fold_case(path).split("/")[:-1]
            are_equal = map(operator.eq, reversed(directories), reversed(other_directories))
            count = sum(itertools.takewhile(bool, are_equal))
            if count >= min_count:
                paths_by_rank[count, count == len(other_directories)].append(path)
        if not paths_by_rank:
            return [], 0
        best_rank = max(paths_by_rank)
        return paths_by_rank[best_rank], best_rank[0]


def locate_audio_files(
    paths: pa.ChunkedArray, root: StoragePath, manifest: StoragePath, context: ReadContext
) -> pa.ChunkedArray:
    """Replace each of `paths` that does not exist with its unique match under `root`, if any.

    `root` is listed only if a sample of `paths` has a missing file. Validation reports the rest.
    """
    prefix = (root / "").url
    sample_count = _REMOTE_SAMPLE_COUNT if root.is_remote else SAMPLE_ROW_COUNT
    sample = paths.take(pa.arange(0, len(paths), max(len(paths) // sample_count, 1)))
    if not any(_needs_lookup(path, root) for path in sample.drop_null().to_pylist()):
        return paths
    audio_files = list_audio_files(root, context)
    if not audio_files:
        return paths
    index, existing_paths = AudioIndex(audio_files), {prefix + path for path in audio_files}
    listed_paths = set()
    found_paths: dict[str, str] = {}
    # For each file, how many directories each absolute path that leads to it shares with it.
    counts_by_file: dict[str, dict[str, int]] = defaultdict(dict)
    for path in paths.unique().drop_null().to_pylist():
        if path in existing_paths:
            listed_paths.add(path)
            continue
        written_path = _UPLOAD_PREFIX_PATTERN.sub("", path.removeprefix(prefix))
        matches, shared_count = index.find_matches(written_path)
        if not matches or not (root.is_remote or _needs_lookup(path, root)):
            continue
        if len(matches) > 1:
            raise InputError(
                f"{manifest}: '{written_path}' matches several files under {root.url or '.'}: "
                f"{format_names(matches, 3)}. Set data.root to the directory that contains the "
                "correct file, or write more of its path."
            )
        found_paths[path] = prefix + matches[0]
        if _FOREIGN_PATH_PATTERN.match(written_path):
            counts_by_file[prefix + matches[0]][path] = shared_count
    for file, counts in counts_by_file.items():  # different paths must not become one file
        best_count = max(counts.values())
        is_unique = file not in listed_paths and list(counts.values()).count(best_count) == 1
        for path, count in counts.items():
            if count < best_count or not is_unique:
                del found_paths[path]
    if not found_paths:
        return paths
    context.report.add_line(manifest, f"audio files are found by name under {root.url or '.'}")
    return pc.coalesce(map_values(paths, found_paths, pa.string()), paths)


def _needs_lookup(path: str, root: StoragePath) -> bool:
    """Return whether `path` is missing, and is not just a deleted file of an existing directory."""
    if "://" in path:
        return root.is_remote and path.startswith(root.url) and not StoragePath(path).stat()
    if os.path.isfile(path):
        return False
    directory = posixpath.dirname(path)
    return directory == root.url or not has_audio_suffix(path) or not os.path.isdir(directory)
