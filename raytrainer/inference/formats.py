"""Text formats for predictions. The CLI imports this module at start-up: keep its imports light.

Each formatter takes prediction rows and yields lines without line terminators.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, Literal

from raytrainer.errors import InputError

Predictions = Iterable[dict[str, Any]]

_FORMULA_PREFIX = re.compile(r"[=+\-@\t\r]")
_PLAIN_NUMBER = re.compile(r"[+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TRAILING_CSV_KEYS = ("reference", "eder", "speaker", "fold")


def format_json_lines(predictions: Predictions) -> Iterator[str]:
    for prediction in predictions:
        # `scores` may be a mapping that is not a dict.
        yield json.dumps(prediction, default=lambda scores: dict(scores.items()))


def format_text(predictions: Predictions) -> Iterator[str]:
    for prediction in _skip_error_rows(predictions):
        clip_name = str(prediction["path"])
        if prediction.get("channel") is not None:
            clip_name += f" [channel {prediction['channel']}]"
        if "segments" in prediction:
            yield clip_name
            for segment in prediction["segments"]:
                yield "  {start:8.2f} {end:8.2f}  {label}".format(**segment)
        else:
            bounds = " [{start:g} to {end:g} s]".format(**prediction) if "end" in prediction else ""
            yield "\t".join([clip_name + bounds, *_format_text_fields(prediction)])


def format_csv(predictions: Predictions) -> Iterator[str]:
    """Yield a header, then a row for each clip or segment of `predictions`.

    If `predictions` is an iterator, its first row determines whether there is a `channel` column.
    """
    has_channel = isinstance(predictions, Sequence) and any("channel" in row for row in predictions)
    for index, prediction in enumerate(_skip_error_rows(predictions)):
        scores, values = prediction.get("scores", {}), prediction.get("values", {})
        trailing_cells = {
            key: prediction[key]
            for key in _TRAILING_CSV_KEYS
            if key in prediction and not isinstance(prediction[key], list)
        }
        if index == 0:
            id_keys = ["path", "channel"] if has_channel or "channel" in prediction else ["path"]
        for segment_index, segment in enumerate(prediction.get("segments", [prediction])):
            cells = {key: prediction.get(key) for key in id_keys}
            cells |= {"start": segment.get("start"), "end": segment.get("end")}
            if "label" in segment:
                cells["label"] = segment["label"]
            elif "labels" in segment:
                cells["labels"] = ";".join(segment["labels"])
            if index == segment_index == 0:
                score_names = (f"score_{label}" for label in scores)
                value_names = (f"value_{name}" for name in values)
                yield _format_csv_row(*cells, *score_names, *value_names, *trailing_cells)
            yield _format_csv_row(
                *cells.values(), *scores.values(), *values.values(), *trailing_cells.values()
            )


def format_rttm(predictions: Predictions) -> Iterator[str]:
    paths_by_file_id: dict[str, str] = {}
    for prediction in _skip_error_rows(predictions):
        path = prediction["path"]
        file_id = re.sub(r"\s", "_", PurePosixPath(path).stem)
        first_path = paths_by_file_id.setdefault(file_id, path)
        if first_path != path:
            raise InputError(
                f"{first_path} and {path} have the same RTTM file ID '{file_id}'. Use --format csv."
            )
        channel = (prediction.get("channel") or 0) + 1  # RTTM numbers channels from 1
        for segment in _get_segments(prediction):
            start, end = round(segment["start"], 4), round(segment["end"], 4)
            label = re.sub(r"\s", "_", segment["label"])
            times = f"{start:.4f} {end - start:.4f}"
            yield f"SPEAKER {file_id} {channel} {times} <NA> <NA> {label} <NA> <NA>"


def format_audacity_labels(predictions: Predictions) -> Iterator[str]:
    for index, prediction in enumerate(_skip_error_rows(predictions)):
        if index > 0:
            raise InputError(
                "--format audacity supports one recording. Pass one audio file at a time."
            )
        for segment in _get_segments(prediction):
            label = " ".join(segment["label"].split())
            yield f"{segment['start']:.6f}\t{segment['end']:.6f}\t{label}"


def count_rows(predictions: Predictions, row_counts: Counter[str]) -> Iterator[dict[str, Any]]:
    """Yield `predictions`, and count each in `row_counts` under `predictions` or `errors`."""
    for prediction in predictions:
        row_counts["errors" if "error" in prediction else "predictions"] += 1
        yield prediction


def unescape_formula(cell: str) -> str:
    """Return the text of a CSV `cell`, without the apostrophe that marks it as not a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PREFIX.match(cell, 1) else cell


def _format_text_fields(prediction: dict[str, Any]) -> list[str]:
    """Return each predicted label and its score or, for regression, each name and its value."""
    if "values" in prediction:
        return [f"{name}\t{value:.4g}" for name, value in prediction["values"].items()]
    labels = prediction["labels"] if "labels" in prediction else [prediction["label"]]
    return [f"{label}\t{prediction['scores'][label]:.2f}" for label in labels]


def _is_formula(text: str) -> bool:
    return bool(_FORMULA_PREFIX.match(text)) and not _PLAIN_NUMBER.fullmatch(text)


def _format_csv_row(*cells: Any) -> str:
    """Escape text `cells` that a spreadsheet would evaluate as a formula (CSV injection)."""
    escaped_cells = [
        f"'{cell}" if isinstance(cell, str) and _is_formula(cell) else cell for cell in cells
    ]
    buffer = io.StringIO()
    csv.writer(buffer).writerow(escaped_cells)
    return buffer.getvalue().removesuffix("\r\n")


def _skip_error_rows(predictions: Predictions) -> Iterator[dict[str, Any]]:
    """Filter `predictions` for a format that cannot represent errors. They are already logged."""
    return (prediction for prediction in predictions if "error" not in prediction)


def _get_segments(prediction: dict[str, Any]) -> list[dict[str, Any]]:
    if "segments" not in prediction:
        raise InputError(
            "This format requires segments, but the model makes one prediction per clip "
            "(task: utterance). Use --format csv."
        )
    return prediction["segments"]


Format = Literal["text", "json", "csv", "rttm", "audacity"]
FORMATS: dict[Format, Callable[[Predictions], Iterator[str]]] = {
    "text": format_text,
    "json": format_json_lines,
    "csv": format_csv,
    "rttm": format_rttm,
    "audacity": format_audacity_labels,
}
