"""Extracts columns from audio file names, with the named groups of `data.filename_pattern`."""

import re

import pyarrow as pa

from raytrainer.data.manifests.context import MissingColumnError, ReadContext, format_names
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath


def extract_filename_columns(
    paths: list[str | None], is_required: bool, source: StoragePath, context: ReadContext
) -> dict[str, pa.Array]:
    """Return a column for each group of the pattern, or none if it matches none of `paths`.

    Unless `is_required`, it is enough that the pattern matches in another source.
    """
    pattern = re.compile(context.options.filename_pattern or "")
    columns: dict[str, list[str | None]] = {name: [] for name in pattern.groupindex}
    unmatched_names = []
    for path in paths:
        name = (path or "").rpartition("/")[2]
        match = pattern.search(name)
        if not match and "/" in pattern.pattern:
            match = pattern.search(path or "")
        if not match:
            unmatched_names.append(name)
        for group, values in columns.items():
            values.append(match[group] if match else None)
    message = (
        f"{source}: data.filename_pattern '{pattern.pattern}' does not match the file names "
        f"{format_names(unmatched_names, 3)}."
    )
    if len(unmatched_names) == len(paths):
        if context.labelled and is_required:
            raise MissingColumnError(message, "filename_pattern")
        if context.labelled:
            context.report.errors_by_unused_key.setdefault("filename_pattern", message)
        return {}
    if unmatched_names and context.labelled and not context.options.skip_bad:
        raise InputError(
            f"{message} Change the pattern, or set data.skip_bad=true to skip the files that "
            "have no label."
        )
    context.report.used_keys.add("filename_pattern")
    return {group: pa.array(values, pa.string()) for group, values in columns.items()}
