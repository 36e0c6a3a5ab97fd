"""Case-insensitive comparison of labels and file names."""

import unicodedata


def fold_case(text: str) -> str:
    """Return `text` case-folded and in Unicode normalization form C."""
    return unicodedata.normalize("NFC", text).casefold()
