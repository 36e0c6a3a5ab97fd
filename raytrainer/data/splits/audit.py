"""The data report of `check`: each split's size and class balance, and leakage between splits."""

import itertools
from typing import Any

from raytrainer.data.corpus import Corpus
from raytrainer.data.splits.loading import Splits
from raytrainer.data.splits.messages import format_first_items
from raytrainer.data.splits.overlap import find_overlapping_clips, format_overlaps


def audit_splits(splits: Splits) -> dict[str, Any]:
    """Return the report on `splits`. Its keys are those that `raytrainer.check` returns."""
    summaries = {name: _summarize_corpus(corpus) for name, corpus in splits.corpora.items()}
    warnings = list(splits.warnings)
    for name, summary in summaries.items():
        if missing_labels := [label for label in splits.labels if label not in summary["labels"]]:
            warnings.append(
                f"{name} has no clip of {_format_names(missing_labels)}; "
                "its UAR averages the other classes."
            )
    for first_name, second_name in itertools.combinations(splits.corpora, 2):
        warnings += _find_leakage(splits.corpora, first_name, second_name)
    return {
        "labels": splits.labels,
        "splits": summaries,
        "held_out": splits.held_out,
        "warnings": warnings,
        "skipped": splits.skipped,
        "removed": splits.removed,
        "silent": splits.silent,
        "reading": splits.reading,
    }


def _summarize_corpus(corpus: Corpus) -> dict[str, Any]:
    class_totals = (
        corpus.get_label_durations()
        .group_by("label", use_threads=False)
        .aggregate([("seconds", "count"), ("seconds", "sum")])
        .sort_by("label")
        .to_pylist()
    )
    return {
        "clips": len(corpus),
        "seconds": round(float(corpus.durations.sum()), 3),
        "speakers": len(_get_speakers(corpus)),
        "labels": {row["label"]: row["seconds_count"] for row in class_totals},
        "label_seconds": {row["label"]: round(row["seconds_sum"], 3) for row in class_totals},
    }


def _find_leakage(corpora: dict[str, Corpus], first_name: str, second_name: str) -> list[str]:
    """Return warnings about the audio and the speakers that are in both named splits."""
    first, second = corpora[first_name], corpora[second_name]
    warnings = []
    matches = find_overlapping_clips(second, first)
    if overlap_count := int((matches >= 0).sum()):
        pairs = format_first_items(format_overlaps(second, first, matches), overlap_count, "; ")
        warnings.append(
            f"The same audio is in {first_name} and {second_name} ({overlap_count:,} clips), "
            f"which inflates the {second_name} scores: {pairs}."
        )
    if common_speakers := sorted(_get_speakers(first) & _get_speakers(second)):
        warnings.append(
            f"{first_name} and {second_name} share the speakers {_format_names(common_speakers)}, "
            "so scores may not generalize to unseen speakers."
        )
    return warnings


def _get_speakers(corpus: Corpus) -> set[str]:
    return set(corpus.table["speaker"].unique().drop_null().to_pylist())


def _format_names(names: list[str]) -> str:
    return format_first_items([f"'{name}'" for name in names])
