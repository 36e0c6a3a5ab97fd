"""Decodes the first audio track of any self-contained file that FFmpeg can read."""

import itertools
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from raytrainer.data.audio.errors import AudioDecodeError
from raytrainer.data.audio.samples import convert_to_float

_BLOCKED_FORMAT_PATTERN = re.compile(
    # Playlists, scripts and other formats that open the files or URLs that they reference.
    r"concat|hls|dash|webm_dash_manifest|imf|sdp|rtp|rtsp|sap|vobsub|mlv|image2"
    r"|avisynth|vapoursynth|sbg"
    # Headerless PCM, whose sample rate FFmpeg would guess.
    r"|[fsu]\d+([lb]e)?|alaw|mulaw|vidc"
)
_LEGACY_FORMATS = "mov,aac,matroska,mp3,ogg,wav,flac"
_PREROLL_SECONDS = 1.0


class _SeekError(Exception):
    """The container cannot seek to a known position before the requested one."""


def decode_with_ffmpeg(
    file: BinaryIO, start: float, is_legacy: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (sample rate, [samples, channels] float32) from `start` seconds to the end of `file`.

    With `is_legacy`, only the formats that were supported before format 3 are accepted.
    """
    formats = _LEGACY_FORMATS if is_legacy else _list_allowed_formats()
    try:
        yield from _decode_file(file, formats, start, may_seek=True)
    except _SeekError:
        yield from _decode_file(file, formats, start, may_seek=False)


@cache
def _list_allowed_formats() -> str:
    import av

    formats = {name: av.ContainerFormat(name) for name in sorted(av.formats_available)}
    return ",".join(
        name
        for name, container_format in formats.items()
        if container_format.is_input
        and not container_format.no_file  # devices and network sources
        and not _BLOCKED_FORMAT_PATTERN.fullmatch(name)
    )


def _decode_file(
    file: BinaryIO, formats: str, start: float, may_seek: bool
) -> Iterator[tuple[int, np.ndarray]]:
    import av

    # Without protocols, no format can open another file or a URL.
    options = {"format_whitelist": formats, "protocol_whitelist": "none"}
    file.seek(0)
    try:
        with av.open(file, "r", options=options) as container:
            if not container.streams.audio:
                raise AudioDecodeError("has no audio track")
            yield from _decode_first_track(container, start, may_seek)
    except av.FFmpegError:
        raise AudioDecodeError("is corrupt, or is not in a supported audio format") from None


def _decode_first_track(
    container: Any, start: float, may_seek: bool
) -> Iterator[tuple[int, np.ndarray]]:
    track = container.streams.audio[0]
    frames = _decode_frames(container, track)
    first_frame = next(frames, None)
    if first_frame is None:
        return
    sample_index = 0  # of the next frame's first sample
    if may_seek and start > _PREROLL_SECONDS and track.start_time is not None:
        time_origin = first_frame.time or 0.0
        first_frame, frames = _seek_before(container, track, time_origin + start)
        sample_index = round((first_frame.time - time_origin) * first_frame.sample_rate)
    for frame in itertools.chain([first_frame], frames):
        samples = frame.to_ndarray()
        # To [samples, channels].
        samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
        skip_count = max(round(start * frame.sample_rate) - sample_index, 0)
        sample_index += len(samples)
        if skip_count < len(samples):
            yield frame.sample_rate, convert_to_float(samples[skip_count:])


def _seek_before(container: Any, track: Any, time: float) -> tuple[Any, Iterator[Any]]:
    """Seek to before `time` seconds. Return the first frame, and an iterator of the others."""
    import av

    try:
        # A decoder's output depends on earlier packets.
        container.seek(int((time - _PREROLL_SECONDS) / track.time_base), stream=track)
        frames = _decode_frames(container, track)
        frame = next(frames, None)
    except av.FFmpegError:
        raise _SeekError from None
    if frame is None or frame.time is None or frame.time > time:
        raise _SeekError
    return frame, frames


def _decode_frames(container: Any, track: Any) -> Iterator[Any]:
    import av

    for packet in container.demux(track):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Concatenated MP3 files have tags between their frames. Skip them, as players do.
            if container.format.name != "mp3":
                raise
