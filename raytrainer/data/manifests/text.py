"""Decoding and limits that all text manifest formats share."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

MAX_MANIFEST_BYTES = 4 * 2**30
MAX_LINE_LENGTH = 2**24
MAX_COLUMNS = 10_000
ROWS_PER_BATCH = 4096  # rows are converted to Arrow in batches, to bound memory use


@contextmanager
def open_text(manifest: StoragePath) -> Iterator[TextIO]:
    """Open `manifest` as UTF-8 with an optional BOM, without translating line endings."""
    file_stat = manifest.stat()
    if file_stat and file_stat.size > MAX_MANIFEST_BYTES:
        raise InputError(f"{manifest} is larger than 4 GiB, the limit for a manifest. Split it.")
    try:
        with io.TextIOWrapper(manifest.open(), encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{manifest} is not valid UTF-8. Save it with that encoding.") from None


def iter_lines(file: TextIO, manifest: StoragePath) -> Iterator[str]:
    """Yield the lines of `file`, without ever holding more than `MAX_LINE_LENGTH` characters."""
    while line := file.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise InputError(
                f"{manifest} has a line of more than {MAX_LINE_LENGTH:,} characters, the limit "
                "for a manifest. Write one row per line."
            )
        yield line
