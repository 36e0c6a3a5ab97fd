"""Formats the lists of clips and names in the audit."""

from collections.abc import Sequence

import numpy as np

from raytrainer.data.corpus import Corpus

_MAX_ITEMS_IN_MESSAGE = 5
_MAX_LISTED_CLIPS = 10_000


def format_first_items(
    items: Sequence[str], total_count: int | None = None, separator: str = ", "
) -> str:
    """Join the first few `items`, and count the others of `total_count`, by default all `items`."""
    text = separator.join(items[:_MAX_ITEMS_IN_MESSAGE])
    omitted_count = (total_count or len(items)) - _MAX_ITEMS_IN_MESSAGE
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def format_clips(corpus: Corpus, indices: np.ndarray) -> list[str]:
    """Return a description of the clips at the first `_MAX_LISTED_CLIPS` of `indices`."""
    return [clip.format_with_bounds() for clip in corpus.take(indices[:_MAX_LISTED_CLIPS])]
