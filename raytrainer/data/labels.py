"""Applies `data.label_map`, and merges labels that differ only in case, spacing or width."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.data.case_folding import fold_case
from raytrainer.data.corpus import format_origin, set_columns
from raytrainer.errors import InputError, format_error_list

_MAX_LISTED_LABELS = 50


def normalize_label(label: str, is_legacy: bool = False) -> str:
    """Return `label` in NFKC, case-folded and with its whitespace collapsed, for comparison.

    `1.0` becomes `1`, because pandas writes integers as floats in a column that has a blank.
    Version 0.2.0, which `is_legacy` selects, applied neither that nor NFKC.
    """
    if not is_legacy:
        label = re.sub(r"^(-?\d+)\.0$", r"\1", unicodedata.normalize("NFKC", label))
    return " ".join(fold_case(label).split())


def unify_labels(
    tables: dict[str, pa.Table],
    label_map: dict[str, str | None],
    backgrounds: dict[str, str | None],
    preferred_labels: list[str],
    is_legacy: bool = False,
) -> tuple[dict[str, pa.Table], list[str]]:
    """Apply `label_map` to `tables`, and give each class one spelling across all of them.

    Args:
        tables: Manifest rows by split name.
        backgrounds: By split name, the background label if rows are timed events, or else None.
        preferred_labels: Spellings that take precedence over the most frequent one.
        is_legacy: Whether to compare labels as version 0.2.0 did.

    Returns:
        The new tables, and warnings that describe the changes.
    """
    mapped_tables, warnings = {}, []
    if "train" in tables and not is_legacy:  # a test corpus may lack any of a model's classes
        warnings += _check_label_map(label_map, tables.values())
    for split, rows in tables.items():
        if backgrounds[split] is None:
            _require_no_events(rows)
            is_unlabelled = pc.and_(rows["is_label_optional"], pc.is_null(rows["label"]))
            if unlabelled_count := pc.sum(is_unlabelled).as_py():
                warnings.append(f"{split}: {unlabelled_count} clips have no label and are skipped.")
                rows = rows.filter(pc.invert(is_unlabelled))
        mapped_tables[split] = apply_label_map(rows, label_map, backgrounds[split], is_legacy)
        if len(mapped_tables[split]) == 0:
            raise InputError(f"No labelled clip remains in {split}. Check data.label_map.")
    variants = _find_spelling_variants(mapped_tables.values(), preferred_labels, is_legacy)
    warnings += [f"The label '{old}' is read as '{new}'." for old, new in variants.items()]
    unified_tables = {
        split: apply_label_map(rows, variants, None, is_legacy)
        for split, rows in mapped_tables.items()
    }
    return unified_tables, warnings


def _check_label_map(label_map: Mapping[str, str | None], tables: Iterable[pa.Table]) -> list[str]:
    """Return a warning for keys that match no label, or raise `InputError` if they seem wrong.

    A subset of a corpus may lack some classes, so an unused key alone is not an error.
    """
    if not label_map:
        return []
    labels = {label for rows in tables for label in rows["label"].unique().drop_null().to_pylist()}
    normalized_labels = set(map(normalize_label, labels))
    unused_keys = [key for key in label_map if normalize_label(key) not in normalized_labels]
    if not unused_keys:
        return []
    message = (
        f"data.label_map has keys that match no label: {', '.join(map(repr, unused_keys))}. "
        f"The labels are: {', '.join(sorted(labels)[:_MAX_LISTED_LABELS])}."
    )
    mentioned_labels = {
        normalize_label(name) for pair in label_map.items() for name in pair if name
    }
    other_labels = normalized_labels - mentioned_labels
    is_misspelled = any(
        difflib.get_close_matches(key, other_labels, cutoff=0.7)
        or any(
            len(key) > 2 and (key.startswith(label) or label.startswith(key))
            for label in other_labels
        )
        for key in map(normalize_label, unused_keys)
    )
    if is_misspelled or len(unused_keys) == len(label_map):
        raise InputError(f"{message} Correct or remove those keys.")
    return [message]


def _require_no_events(rows: pa.Table) -> None:
    if pc.any(rows["is_event"]).as_py():
        manifest = rows.filter(rows["is_event"])["manifest"][0]
        raise InputError(
            f"{manifest} lists timed events. They require `task: frame`, "
            "and cannot be used as training clips with augment.splice."
        )


def apply_label_map(
    rows: pa.Table,
    label_map: Mapping[str, str | None],
    background: str | None,
    is_legacy: bool = False,
) -> pa.Table:
    """Rename labels. For a label mapped to None, drop clips and relabel events as `background`."""
    if not label_map:
        return rows
    normalized_map = {normalize_label(old, is_legacy): new for old, new in label_map.items()}

    def map_label(label: str) -> str | None:
        if label in label_map:  # an exact match takes precedence
            return label_map[label] or None
        return normalized_map.get(normalize_label(label, is_legacy), label) or None

    old_labels = rows["label"].unique().drop_null()
    new_labels = pa.array([map_label(label) for label in old_labels.to_pylist()], pa.string())
    labels = pc.take(new_labels, pc.index_in(rows["label"], old_labels))
    is_dropped = pc.and_(pc.is_null(labels), pc.is_valid(rows["label"]))
    if background is not None:
        labels = pc.if_else(is_dropped, background, labels)
        is_dropped = pc.and_(is_dropped, pc.is_null(rows["start"]))
    return set_columns(rows, label=labels).filter(pc.invert(is_dropped))


def _find_spelling_variants(
    tables: Iterable[pa.Table], preferred_labels: Sequence[str], is_legacy: bool
) -> dict[str, str]:
    """Map each non-canonical label to its class's preferred, or else most frequent, spelling."""
    counts: Counter[str] = Counter()
    for rows in tables:
        for entry in pc.value_counts(rows["label"].drop_null()).to_pylist():
            counts[entry["values"]] += entry["counts"]
    canonical_labels = {normalize_label(label, is_legacy): label for label in preferred_labels}
    labels = [label for label, _ in counts.most_common()]
    if not is_legacy:
        for key, label in list(canonical_labels.items()):  # RTTM has underscores for spaces
            canonical_labels.setdefault(key.replace(" ", "_"), label)
        labels.sort(key=lambda label: not unicodedata.is_normalized("NFKC", label))
    for label in labels:
        canonical_labels.setdefault(normalize_label(label, is_legacy), label)
    spellings = {label: canonical_labels[normalize_label(label, is_legacy)] for label in counts}
    return {label: canonical for label, canonical in spellings.items() if canonical != label}


def require_known_labels(
    used_labels: pa.ChunkedArray, rows: pa.Table, known_labels: list[str], heading: str
) -> None:
    """Raise `InputError` if any of `used_labels` is not in `known_labels`.

    The message starts with `heading`, and cites the first of `rows` that has each unknown label.
    """
    unknown_labels = sorted(set(used_labels.unique().drop_null().to_pylist()) - set(known_labels))
    if not unknown_labels:
        return
    row_counts = Counter(rows["label"].to_pylist())
    messages = []
    for label in unknown_labels:
        if row_counts[label] == 0:
            messages.append(f"'{label}', the background label of unannotated time")
            continue
        first_row = rows.slice(pc.index(rows["label"], label).as_py(), 1).to_pylist()[0]
        suffix = f" (and {row_counts[label] - 1} more rows)" if row_counts[label] > 1 else ""
        messages.append(f"{format_origin(first_row) or first_row['audio']}: '{label}'{suffix}")
    raise InputError(
        f"{format_error_list(heading, messages)}\n"
        f"The known labels are: {', '.join(known_labels[:_MAX_LISTED_LABELS])}. "
        "To rename or drop a class, add 'data.label_map={old: new, other: null}'."
    )
