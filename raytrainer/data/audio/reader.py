"""Reads a clip's samples from a local file, S3, a Parquet column or memory."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import xxhash

from raytrainer.data.audio.decoding import AudioBlock, decode_audio, resample_blocks
from raytrainer.data.audio.errors import AudioDecodeError, AudioNotFoundError
from raytrainer.data.audio.parquet_audio import ParquetAudioReader
from raytrainer.data.audio.samples import ENCODER_SAMPLE_RATE, convert_to_mono
from raytrainer.data.corpus import Clip
from raytrainer.errors import InputError
from raytrainer.storage import FileStat, StoragePath

_PARQUET_ROW_PATTERN = re.compile(r"(.*\.parquet)#(\d+)", re.IGNORECASE)
_DURATION_TOLERANCE_SECONDS = 0.05
_LOSSLESS_SUFFIXES = (".wav", ".flac", ".sph", ".nist", ".aif", ".aiff", ".au")  # in fingerprints
_MAX_VERIFIED_VERSIONS = 2_000_000


def get_container_path(audio: str) -> str:
    """Return the path of the file that contains `audio`.

    That is `shard.parquet` for `shard.parquet#7`, which references row 7, and otherwise `audio`.
    """
    match = _PARQUET_ROW_PATTERN.fullmatch(audio) if "#" in audio else None
    return match[1] if match else audio


def is_lossless(audio: str) -> bool:
    """Return whether the `portable_hash` of `audio` is that of its samples, not of its file.

    The output of lossy decoders differs between machines in the low bits.
    """
    return audio.lower().endswith(_LOSSLESS_SUFFIXES)


def compute_file_hash(file: BinaryIO) -> int:
    """Return the hash of the bytes of `file`."""
    file.seek(0)
    return truncate_digest(hashlib.file_digest(file, xxhash.xxh3_64))  # type: ignore[call-overload]


def compute_version_hash(file_stat: FileStat) -> int:
    """Return the hash of the size and the timestamps or ETag in `file_stat`."""
    return truncate_digest(xxhash.xxh3_64(file_stat.version.encode()))


def truncate_digest(digest: xxhash.xxh3_64) -> int:
    """Return the upper 63 bits of `digest`, which fit in an int64."""
    return digest.intdigest() >> 1


class AudioReader:
    """Reads clips as mono float32 samples at `sample_rate` Hz. Thread-safe."""

    def __init__(
        self, sample_rate: int = ENCODER_SAMPLE_RATE, retry_on_outage: bool = False
    ) -> None:
        self.sample_rate = sample_rate
        self._retry_on_outage = retry_on_outage
        self._parquet_reader = ParquetAudioReader()
        self._verified_versions: set[int] = set()

    def read(self, clip: Clip) -> np.ndarray:
        """Return the waveform of `clip`, [samples]."""
        return np.concatenate([np.zeros(0, np.float32), *self.stream(clip)])

    def stream(self, clip: Clip) -> Iterator[np.ndarray]:
        """Yield the waveform of `clip` in blocks of [samples].

        Raises `InputError` if decoding fails, or if the audio has changed since validation.
        """
        sample_count = 0
        try:
            for samples in resample_blocks(self._decode_blocks(clip), self.sample_rate):
                sample_count += len(samples)
                yield samples
        except AudioDecodeError as error:
            raise InputError(f"{clip} {error}.") from None
        duration = sample_count / self.sample_rate
        if abs(duration - clip.duration) > _DURATION_TOLERANCE_SECONDS:
            raise InputError(
                f"{clip} has changed since it was validated: "
                f"decoded {duration:.2f} s, expected {clip.duration:.2f} s."
            )
        if sample_count == 0:  # an empty waveform would make the logits NaN
            yield np.zeros(1, np.float32)

    @contextmanager
    def open_file(self, clip: Clip) -> Iterator[BinaryIO]:
        """Yield the encoded file that `clip` is read from, or raise `AudioDecodeError`."""
        container = StoragePath(get_container_path(clip.audio), self._retry_on_outage)
        try:
            if clip.data is not None:
                yield io.BytesIO(clip.data)
            elif container.url != clip.audio:
                row_index = int(clip.audio.rpartition("#")[2])
                yield io.BytesIO(self._parquet_reader.read_row(container, row_index))
            else:
                with container.open() as file:
                    yield file
        except FileNotFoundError:
            raise AudioNotFoundError from None
        except OSError as error:
            raise AudioDecodeError(f"cannot be read ({error.strerror or error})") from None

    def _decode_blocks(self, clip: Clip) -> Iterator[AudioBlock]:
        """Yield the waveform of `clip` in blocks of [samples], at the file's native sample rate."""
        if isinstance(clip.data, tuple):
            yield clip.data
            return
        with self.open_file(clip) as file:
            if clip.data is None and clip.portable_hash is not None:
                self._require_unchanged(clip, file)
            for sample_rate, samples in decode_audio(file, clip.start, clip.end):
                yield sample_rate, convert_to_mono(samples, clip.decoded_channel)

    def _require_unchanged(self, clip: Clip, file: BinaryIO) -> None:
        """Raise `AudioDecodeError` unless `file` still has the `portable_hash` of `clip`.

        The hash is recomputed once for each version of the file that was not validated, such as a
        touched file or another node's copy.
        """
        if isinstance(file, io.BytesIO):  # a Parquet row or a small S3 object: saves a request
            version = compute_file_hash(file)
        elif file_stat := StoragePath(clip.audio, self._retry_on_outage).stat():
            version = compute_version_hash(file_stat)
        else:
            raise AudioNotFoundError
        key = hash((clip.audio, clip.portable_hash, version))
        is_verified = version in (clip.version_hash, clip.portable_hash)
        if not is_verified and key not in self._verified_versions:
            if _compute_portable_hash(clip, file) != clip.portable_hash:
                raise AudioDecodeError("has changed since it was validated: its audio differs")
            if len(self._verified_versions) >= _MAX_VERIFIED_VERSIONS:
                self._verified_versions.clear()
            self._verified_versions.add(key)
        file.seek(0)


def _compute_portable_hash(clip: Clip, file: BinaryIO) -> int:
    if not is_lossless(clip.audio):
        return compute_file_hash(file)
    digest = xxhash.xxh3_64()
    file.seek(0)
    for _, samples in decode_audio(file):
        digest.update(np.ascontiguousarray(convert_to_mono(samples, clip.decoded_channel)).data)
    return truncate_digest(digest)
