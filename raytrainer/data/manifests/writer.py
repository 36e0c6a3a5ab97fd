"""Serializes clips as a JSON Lines manifest that reads back as the same clips."""

import json
from collections.abc import Iterable
from typing import Any

from raytrainer.data.corpus import Clip


def format_manifest_lines(clips: Iterable[Clip]) -> Iterable[str]:
    """Yield one JSON object for each of `clips`, without a line terminator."""
    return (json.dumps(_clip_to_entry(clip), ensure_ascii=False) for clip in clips)


def _clip_to_entry(clip: Clip) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": clip.audio, "speaker": clip.speaker}
    if clip.channel is not None:
        entry["channel_index"] = clip.channel  # a `channel` column might count from 1
    if clip.events:
        return entry | {"events": [event._asdict() for event in clip.events]}
    entry["label"] = clip.label
    if clip.end is not None:
        entry |= {"start": clip.start, "end": clip.end}
    return entry
