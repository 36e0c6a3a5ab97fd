"""Loads the inputs of prediction and evaluation."""

import itertools
import logging
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raytrainer.config import ReadingConfig
from raytrainer.data.audio.probe import ProgressCallback
from raytrainer.data.corpus import Corpus, set_columns
from raytrainer.data.labels import require_known_labels, unify_labels
from raytrainer.data.manifests import read_rows, select_split
from raytrainer.data.manifests.directory import build_audio_rows, has_audio_suffix
from raytrainer.data.splits.speakers import unify_speakers
from raytrainer.data.validation import RowError, make_clip_error, validate_rows
from raytrainer.storage import StoragePath

log = logging.getLogger(__name__)


def load_unlabelled_corpus(
    sources: Sequence[Any],
    options: ReadingConfig,
    one_clip_per_file: bool,
    on_progress: ProgressCallback | None,
) -> Corpus:
    """Read `sources` as `read_unlabelled_rows` does, and validate their audio."""
    rows = read_unlabelled_rows(sources, options, one_clip_per_file)
    corpus, errors = validate_rows(rows, labelled=False, background=None, on_progress=on_progress)
    return filter_valid_clips(corpus, errors, options.skip_bad)


def read_unlabelled_rows(
    sources: Sequence[Any], options: ReadingConfig, one_clip_per_file: bool
) -> pa.Table:
    """Return the rows of `sources`, in order.

    With `one_clip_per_file`, a manifest's start and end times are event times, not clip bounds:
    they are discarded, and each channel of a file has one row.
    """
    tables = []
    for are_audio_files, group in itertools.groupby(sources, _is_local_audio_file):
        if are_audio_files:
            # One table for the group: building one per file is slower than inference on a GPU.
            paths = [StoragePath.parse(source).url for source in group]
            tables.append(build_audio_rows(paths, labels=[None] * len(paths)))
        else:
            tables += (_read_unlabelled_source(s, options, one_clip_per_file) for s in group)
    return pa.concat_tables(tables)


def _is_local_audio_file(source: Any) -> bool:
    """Return False also for a name that is not valid UTF-8, so that `read_rows` reports it."""
    is_audio_name = isinstance(source, str) and source.isprintable() and has_audio_suffix(source)
    return is_audio_name and os.path.isfile(source)


def _read_unlabelled_source(
    source: Any, options: ReadingConfig, one_clip_per_file: bool
) -> pa.Table:
    rows = read_rows(source, options, labelled=False)
    if one_clip_per_file or pc.any(rows["is_event"]).as_py():
        channels = pc.fill_null(rows["channel"].cast(pa.string()), "")
        keys = pc.binary_join_element_wise(rows["audio"], channels, " ").combine_chunks()
        rows = rows.take(pc.index_in(keys.unique(), keys))
        nulls = pa.nulls(len(rows), pa.float64())
        rows = set_columns(rows, start=nulls, end=nulls)
    return rows


def read_labelled_rows(
    source: Any, options: ReadingConfig, labels: list[str], background: str | None
) -> pa.Table:
    """Return the rows of `source`, or of its test split if it has splits, for evaluation.

    Args:
        labels: The model's classes. Any other label in `source` raises `InputError`.
        background: The label of unannotated time if rows are timed events, and otherwise None.
    """
    rows = read_rows(source, options, labelled=True, has_events=background is not None)
    rows = select_split(rows, "test", source)
    tables, warnings = unify_labels({"test": rows}, options.label_map, {"test": background}, labels)
    tables, speaker_warnings = unify_speakers(tables)
    for warning in (*warnings, *speaker_warnings):
        log.warning("%s", warning)
    rows = tables["test"]
    require_model_labels(rows["label"], rows, labels)
    if background is not None and rows["start"].null_count < len(rows):
        # Set on every row, so that a shard whose files have no events is still read as events.
        rows = set_columns(rows, is_event=pa.repeat(True, len(rows)))
    return rows


def require_model_labels(
    used_labels: pa.ChunkedArray, rows: pa.Table, model_labels: list[str]
) -> None:
    """Raise `InputError`, citing `rows`, if any of `used_labels` is not in `model_labels`."""
    heading = "These labels are not among the model's classes"
    require_known_labels(used_labels, rows, model_labels, heading)


def filter_valid_clips(corpus: Corpus, errors: list[RowError], skip_bad: bool) -> Corpus:
    """Return `corpus`, the valid clips. Log `errors` if `skip_bad`, and otherwise raise them."""
    if errors and not skip_bad:
        raise make_clip_error(errors, no_valid_clips=len(corpus) == 0)
    for error in errors:
        log.warning("Skipped %s.", error.message)
    return corpus
