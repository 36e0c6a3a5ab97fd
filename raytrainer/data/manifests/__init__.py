"""Readers that convert each supported corpus format to rows of one schema. None opens audio.

Every column, split name, directory level and file is used, or is reported as ignored. Where
ignoring it could change the result, reading stops with the config key that decides.
"""

from raytrainer.data.manifests.context import MissingColumnError, ReadContext
from raytrainer.data.manifests.paths import resolve_path_variants
from raytrainer.data.manifests.sources import read_rows, read_source
from raytrainer.data.manifests.split_names import has_splits, select_split

__all__ = [
    "MissingColumnError",
    "ReadContext",
    "has_splits",
    "read_rows",
    "read_source",
    "resolve_path_variants",
    "select_split",
]
