"""Resolves the audio paths in a manifest to paths that can be opened."""

import os
import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.case_folding import fold_case
from raytrainer.storage import StoragePath

# SpeechBrain's placeholders for the corpus root.
_ROOT_PLACEHOLDER_PATTERN = r"^(\$?\{data_(root|folder)\}|\$data_(root|folder)|datafolder/)/*"
_ABSOLUTE_PATH_PATTERN = r"^(/|[a-zA-Z][\w+]+://)"
_S3_PARENT_REFERENCE_PATTERN = r"^s3://[^/]+/.+/\.\./"
_MAX_PATH_DEPTH = 100  # bounds the recursion in `resolve_path_variants`


def get_audio_root(manifest: StoragePath, root: str | None, is_common_voice: bool) -> StoragePath:
    """Return `root` or, if it is None, the directory of `manifest`.

    With `is_common_voice`, the default is that directory's `clips` subdirectory.
    """
    if root:
        return StoragePath.parse(root)
    return manifest.parent / "clips" if is_common_voice else manifest.parent


def resolve_audio_paths(paths: pa.ChunkedArray, base: StoragePath) -> pa.ChunkedArray:
    """Resolve relative `paths` against the directory `base`."""
    paths = pc.replace_substring(paths, "\\", "/")
    paths = pc.replace_substring_regex(paths, _ROOT_PLACEHOLDER_PATTERN + r"|^(\./)+", "")
    paths = pc.replace_substring_regex(paths, "^~/", os.path.expanduser("~/"))
    is_absolute = pc.match_substring_regex(paths, _ABSOLUTE_PATH_PATTERN)
    paths = pc.if_else(is_absolute, paths, pc.binary_join_element_wise((base / "").url, paths, ""))
    if base.is_remote:  # S3 does not resolve `..` in keys
        while pc.any(pc.match_substring_regex(paths, _S3_PARENT_REFERENCE_PATTERN)).as_py():
            paths = pc.replace_substring_regex(paths, r"/[^/]+/\.\./", "/", max_replacements=1)
    return paths


def resolve_path_variants(paths: list[str]) -> list[str]:
    """Map each of `paths`, which do not exist, to the local file it names on Windows or macOS.

    Those systems ignore case and Unicode normalization, and a Windows path may start with a drive
    letter. A path without a unique match is returned unchanged.
    """

    @lru_cache(maxsize=256)
    def index_directory(directory: str) -> dict[str, list[str]]:
        """Return the entry names in `directory` by their case-folded form."""
        names: dict[str, list[str]] = {}
        if os.path.isdir(directory):
            for name in os.listdir(directory):
                names.setdefault(fold_case(name), []).append(name)
        return names

    def find_ignoring_case(path: str) -> str | None:
        if not path or os.path.exists(path):
            return path
        parent, name = os.path.split(path)
        directory = find_ignoring_case(parent) if parent != path else None
        if directory is None:
            return None
        matches = index_directory(directory or ".").get(fold_case(name), [])
        return os.path.join(directory, matches[0]) if len(matches) == 1 else None

    def resolve_path(path: str) -> str:
        if path.count("/") < _MAX_PATH_DEPTH:
            for candidate in _list_candidate_paths(path):
                if match := find_ignoring_case(candidate):
                    return match
        return path

    return [resolve_path(path) for path in paths]


def _list_candidate_paths(path: str) -> list[str]:
    """Return `base/a/b/c.wav` and `base/b/c.wav` for `base/C:/a/b/c.wav`, or else just `path`."""
    match = re.fullmatch(r"(.*/)?[a-zA-Z]:/(.*)", path)
    if not match:
        return [path]
    base, components = match[1] or "", match[2].split("/")
    # The file name alone could match an unrelated file, so try it only if there is no directory.
    candidate_count = max(len(components) - 1, 1)
    return [base + "/".join(components[index:]) for index in range(candidate_count)]
