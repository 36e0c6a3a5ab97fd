"""Helpers for tests of the readers, which never open audio, so that empty files suffice."""

import os
from pathlib import Path

from raytrainer.config import ReadingConfig
from raytrainer.data.manifests import read_rows


def write_files(files):
    """Write `files`, a dict of text by path or a list of paths, under the working directory."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def read_fields(source, fields, has_events=False, is_legacy=False, report=None, **options):
    """Return the space-separated `fields` of each row: a tuple, or a value if there is one."""
    config = ReadingConfig.parse_values(options)
    config = config.as_legacy() if is_legacy else config
    rows = read_rows(os.fspath(source), config, True, report, has_events)
    values = [tuple(row.values()) for row in rows.select(fields.split()).to_pylist()]
    return values if " " in fields else [value for (value,) in values]
