"""Converts the tasks of Label Studio's JSON and JSON-MIN exports to ordinary JSON entries."""

from typing import Any
from urllib.parse import unquote

_LOCAL_FILES_PREFIX = "/data/local-files/?d="


def convert_label_studio_task(task: dict[str, Any]) -> list[dict[str, Any]]:
    """Return an entry for each annotation of `task`, or just `task` if it has another format."""
    if isinstance(task.get("data"), dict) and isinstance(task.get("annotations"), list):
        return [
            _decode_paths(task["data"]) | _convert_results(annotation.get("result"))
            for annotation in _filter_objects(task["annotations"])
            if not annotation.get("was_cancelled")
        ]
    for key, value in task.items():
        if type(value) is list and (regions := _convert_regions(value)):
            other_fields = {name: field for name, field in task.items() if name != key}
            return [_decode_paths(other_fields) | {"events": regions}]
    return [_decode_paths(task) if "annotation_id" in task else task]


def _filter_objects(values: Any) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)] if type(values) is list else []


def _convert_results(results: Any) -> dict[str, Any]:
    values = _filter_objects([result.get("value") for result in _filter_objects(results)])
    if regions := _convert_regions(values):
        return {"events": regions}
    choices = [value["choices"] for value in values if type(value.get("choices")) is list]
    labels = [label for choice in choices for label in choice]
    return {"label": _unwrap_single(labels)} if labels else {}


def _convert_regions(values: list[Any]) -> list[dict[str, Any]]:
    """A region's `channel` is omitted: it is the waveform that the annotator clicked."""
    return [
        {"start": value["start"], "end": value["end"], "label": _unwrap_single(value["labels"])}
        for value in _filter_objects(values)
        if {"start", "end", "labels"} <= value.keys()
    ]


def _unwrap_single(labels: Any) -> Any:
    return labels[0] if type(labels) is list and len(labels) == 1 else labels


def _decode_paths(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: "/" + unquote(value.removeprefix(_LOCAL_FILES_PREFIX)).lstrip("/")
        if isinstance(value, str) and value.startswith((_LOCAL_FILES_PREFIX, "/data/upload/"))
        else value
        for key, value in fields.items()
    }
