"""Decodes each audio file once, to validate it and to compute its duration and hashes."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from raytrainer.data.audio.decoding import decode_audio
from raytrainer.data.audio.errors import AudioDecodeError, AudioNotFoundError
from raytrainer.data.audio.probe_cache import (
    CACHED_FIELDS,
    open_probe_cache,
    read_probes,
    write_probes,
)
from raytrainer.data.audio.reader import (
    AudioReader,
    compute_file_hash,
    compute_version_hash,
    get_container_path,
    is_lossless,
    truncate_digest,
)
from raytrainer.data.audio.samples import (
    VALID_SAMPLE_RATES,
    CancellationDetector,
    SilenceDetector,
    convert_to_mono,
)
from raytrainer.data.corpus import Clip
from raytrainer.storage import FileStat, StoragePath

MAX_CLIP_HOURS = 24
_BATCH_SIZE = 2048
# Above this file count, remote directories are listed: one request returns 1,000 entries.
_MAX_REMOTE_STAT_CALLS = 16

ProgressCallback = Callable[[int, int], None]  # (completed count, total count)
_DirectoryListings = dict[str, dict[str, FileStat | None]]  # by directory URL


class Probe(NamedTuple):
    """The properties of one channel, or the mean, of a valid audio file; or else the `error`."""

    # The first fields are `CACHED_FIELDS`.
    sample_rate: int | None = None
    file_duration: float | None = None  # seconds
    samples_hash: int | None = None  # of the decoded samples; identifies duplicate recordings
    portable_hash: int | None = None  # equal on every machine; part of a corpus's fingerprint
    channels_cancel: int = 0  # if 1, the other fields describe the first channel
    silent_ranges: bytes = b""  # [ranges, 2] int64 start and end samples
    error: str | None = None
    is_missing: bool = False


_PROBE_TYPE = pa.struct(
    {
        "sample_rate": pa.int32(),
        "file_duration": pa.float64(),
        "samples_hash": pa.int64(),
        "portable_hash": pa.int64(),
        "channels_cancel": pa.int8(),  # SQLite has no booleans
        "silent_ranges": pa.binary(),
        "error": pa.string(),
        "is_missing": pa.bool_(),
    }
)


def probe_files(
    tracks: pa.Table, on_progress: ProgressCallback | None = None, is_legacy: bool = False
) -> pa.Table:
    """Return the fields of each track's `Probe`, and its file's `version_hash`, as columns.

    Tracks that are in the probe cache are not decoded.

    Args:
        tracks: Distinct pairs of `audio` and `channel`, with the `data` of in-memory files.
        on_progress: Called after each batch of files.
        is_legacy: Decode as before format 3: fewer formats, and the mean even if channels cancel.
    """
    probe_file = partial(_probe_file, AudioReader(), is_legacy=is_legacy)
    listings: _DirectoryListings | None = {} if len(tracks) > _MAX_REMOTE_STAT_CALLS else None
    is_remote = len(tracks) > 0 and StoragePath(tracks["audio"][0].as_py()).is_remote
    thread_count = 16 if is_remote else min(os.cpu_count() or 1, 8)
    batches, version_batches = [], []
    with open_probe_cache() as cache, ThreadPoolExecutor(thread_count) as pool:
        for offset in range(0, len(tracks), _BATCH_SIZE):
            clips = [
                Clip(duration=0, **row) for row in tracks.slice(offset, _BATCH_SIZE).to_pylist()
            ]
            versions = [_get_version_hash(clip, listings) for clip in clips]
            keys = [
                None if version is None else _compute_cache_key(clip, version, is_legacy)
                for clip, version in zip(clips, versions, strict=True)
            ]
            cached = read_probes(cache, keys)
            uncached_clips = [c for c, key in zip(clips, keys, strict=True) if key not in cached]
            new_probes = pool.map(probe_file, uncached_clips)
            probes = [Probe(*cached[key]) if key in cached else next(new_probes) for key in keys]
            new_entries = {
                key: probe[: len(CACHED_FIELDS)]
                for key, probe in zip(keys, probes, strict=True)
                if key and key not in cached and not probe.error
            }
            write_probes(cache, new_entries)
            batches.append(pa.array(probes, _PROBE_TYPE))
            version_batches.append(pa.array(versions, pa.int64()))
            if on_progress:
                on_progress(offset + len(clips), len(tracks))
    table = pa.table(pa.chunked_array(batches, _PROBE_TYPE).flatten(), names=Probe._fields)
    return table.append_column("version_hash", pa.chunked_array(version_batches, pa.int64()))


def _get_version_hash(clip: Clip, listings: _DirectoryListings | None) -> int | None:
    """Return a hash of the file's version, or None if it is in memory or has no stat.

    If `listings` is not None, remote files are looked up in it, and it is filled on demand.
    """
    if clip.data is not None:
        return None
    container = StoragePath(get_container_path(clip.audio))
    if container.is_remote and listings is not None:
        directory = container.parent
        if directory.url not in listings:
            listings[directory.url] = directory.list_directory()
        file_stat = listings[directory.url].get(container.name)
    else:
        try:
            file_stat = container.stat()
        except OSError:
            return None
    return None if file_stat is None else compute_version_hash(file_stat)


def _compute_cache_key(clip: Clip, version_hash: int, is_legacy: bool) -> bytes:
    key = f"{StoragePath(clip.audio).absolute()}\0{version_hash} {clip.channel} {is_legacy}"
    return xxhash.xxh3_128_digest(key.encode(errors="replace"))


def _probe_file(reader: AudioReader, clip: Clip, is_legacy: bool) -> Probe:
    container = StoragePath(get_container_path(clip.audio))
    try:
        if clip.data is None and not container.is_remote:
            # Check the file type before opening: opening a named pipe would block indefinitely.
            file_stat = container.stat()
            if file_stat is None:
                if not os.path.exists(clip.audio):
                    raise AudioNotFoundError
                return Probe(error="is not a file")
        with reader.open_file(clip) as file:
            if not file.read(1):
                return Probe(error="is empty")
            return _probe_samples(file, clip, is_legacy)
    except AudioDecodeError as error:
        return Probe(error=str(error), is_missing=isinstance(error, AudioNotFoundError))
    except OSError as error:
        return Probe(error=f"cannot be read ({error.strerror})")


def _probe_samples(file: BinaryIO, clip: Clip, is_legacy: bool) -> Probe:
    digest, sample_count, sample_rate = xxhash.xxh3_64(), 0, 0
    cancellation, silence = CancellationDetector(), SilenceDetector()
    file.seek(0)
    for sample_rate, samples in decode_audio(file, is_legacy=is_legacy):
        waveform = convert_to_mono(samples, clip.decoded_channel)
        sample_count += len(waveform)
        if sample_rate not in VALID_SAMPLE_RATES:
            return Probe(error=f"has a sample rate of {sample_rate} Hz, outside 1 to 768 kHz")
        if sample_count > MAX_CLIP_HOURS * 3600 * sample_rate:
            return Probe(error=f"is longer than the limit of {MAX_CLIP_HOURS} hours")
        digest.update(np.ascontiguousarray(waveform).data)
        silence.add_block(waveform, sample_rate)
        if clip.decoded_channel is None and not is_legacy:
            cancellation.add_block(samples, waveform)
    if sample_count == 0:
        return Probe(error="is empty")
    if cancellation.channels_cancel:
        return _probe_samples(file, replace(clip, channels_cancel=True), is_legacy)
    samples_hash = truncate_digest(digest)
    return Probe(
        sample_rate,
        sample_count / sample_rate,
        samples_hash,
        portable_hash=samples_hash if is_lossless(clip.audio) else compute_file_hash(file),
        channels_cancel=int(clip.channels_cancel),
        silent_ranges=silence.get_ranges().tobytes(),
    )
