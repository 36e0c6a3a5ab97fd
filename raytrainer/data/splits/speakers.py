"""Merges speaker names that differ only in case, whitespace, Unicode form or zero padding."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.corpus import set_columns
from raytrainer.data.splits.messages import format_first_items

# A name's only number, at its end. Spreadsheets drop leading zeros, and pandas may append ".0".
_NUMBERED_NAME_PATTERN = re.compile(r"(\D*)(\d+)(?:\.0+)?")


def normalize_speaker(speaker: str) -> str:
    """Return a key that is equal for all spellings of `speaker`, such as `S01` and `s1`."""
    key = " ".join(unicodedata.normalize("NFKC", speaker).casefold().split())
    match = _NUMBERED_NAME_PATTERN.fullmatch(key)
    return match[1] + (match[2].lstrip("0") or "0") if match else key


def unify_speakers(tables: dict[str, pa.Table]) -> tuple[dict[str, pa.Table], list[str]]:
    """Give each speaker their most frequent spelling in all `tables`, which are by split name.

    Returns the new tables, and a warning if a name changed.
    """
    all_rows = pa.concat_tables(rows.select(["speaker"]) for rows in tables.values())
    counts = pc.value_counts(all_rows["speaker"].drop_null())
    names = counts.sort(by="values").sort("descending", by="counts").field("values")
    keys = pa.array([normalize_speaker(name) for name in names.to_pylist()], pa.string())
    canonical_names = names.take(pc.index_in(keys, keys))
    is_variant = pc.not_equal(names, canonical_names)
    if not pc.any(is_variant).as_py():
        return tables, []
    unified_tables = {
        split: set_columns(
            rows, speaker=pc.take(canonical_names, pc.index_in(rows["speaker"], names))
        )
        for split, rows in tables.items()
    }
    pairs = zip(names.filter(is_variant), canonical_names.filter(is_variant), strict=True)
    changes = format_first_items([f"'{old}' as '{new}'" for old, new in pairs])
    return unified_tables, [f"Speaker names that differ only in spelling are merged: {changes}."]
