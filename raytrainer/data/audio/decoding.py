"""Streaming decoding and resampling of audio files."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from raytrainer.data.audio.errors import AudioDecodeError
from raytrainer.data.audio.ffmpeg import decode_with_ffmpeg

# What directories and globs were searched for before format 3.
LEGACY_AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".nist", ".aif", ".aiff", ".au"),
    *(".m4a", ".mp4", ".aac", ".webm"),
)
# A file that a manifest names is decoded regardless of its suffix.
AUDIO_SUFFIXES = (
    *LEGACY_AUDIO_SUFFIXES,
    *(".wave", ".bwf", ".w64", ".rf64", ".caf", ".aifc", ".snd", ".voc", ".wv", ".ape", ".tta"),
    *(".tak", ".shn", ".wma", ".m4b", ".mka", ".weba", ".mp2", ".mpga", ".mpc", ".spx", ".ra"),
    *(".amr", ".awb", ".3ga", ".gsm", ".g722", ".ac3", ".eac3", ".dts", ".dss"),
    *(".mov", ".qt", ".m4v", ".mkv", ".avi", ".wmv", ".asf", ".flv", ".f4v", ".ogv", ".3gp"),
    *(".3gpp", ".3g2", ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv", ".nut"),
    *(".rm", ".rmvb"),
)
_BLOCK_SAMPLES = 2**18
_MAX_VORBIS_PAGE_SAMPLES = 255 * 4096

AudioBlock = tuple[int, np.ndarray]  # (sample rate, float32 samples)


class _SequentialSoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        return False  # otherwise soundfile seeks after every read, which resets the decoder


def decode_audio(
    file: BinaryIO, start: float = 0, end: float | None = None, is_legacy: bool = False
) -> Iterator[AudioBlock]:
    """Yield [samples, channels] of `file` from `start` to `end` seconds, at its native rate.

    If `end` is None, decode to the end of the data, regardless of the length in the header.
    `is_legacy` is as in `decode_with_ffmpeg`.
    """
    sound_file = _open_with_soundfile(file)
    if sound_file is None:
        blocks = decode_with_ffmpeg(file, start, is_legacy)
    else:
        blocks = _decode_with_soundfile(sound_file, start, end)
    if end is None:
        yield from blocks
        return
    decoded_count = 0
    for sample_rate, samples in blocks:
        remaining_count = round(end * sample_rate) - round(start * sample_rate) - decoded_count
        yield sample_rate, samples[:remaining_count]
        if remaining_count <= len(samples):
            return
        decoded_count += len(samples)


def resample_blocks(blocks: Iterable[AudioBlock], target_rate: int) -> Iterator[np.ndarray]:
    """Yield the mono `blocks`, resampled to `target_rate` Hz as one continuous stream."""
    resampler = None
    for source_rate, samples in blocks:
        if source_rate != target_rate:
            resampler = resampler or soxr.ResampleStream(source_rate, target_rate, 1)
            samples = resampler.resample_chunk(np.ascontiguousarray(samples))
        yield samples
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _open_with_soundfile(file: BinaryIO) -> soundfile.SoundFile | None:
    """Open `file` with libsndfile, or return None if FFmpeg must decode it.

    FFmpeg handles the formats that libsndfile lacks, and two whose length libsndfile gets wrong:
    it stops at an MP3's declared length, and reads no frames from a WAV written to a pipe.
    """
    magic_bytes = file.read(3)
    file.seek(0)
    if magic_bytes == b"ID3" or magic_bytes.startswith(b"\xff"):
        return None
    try:
        # Given a file name, libsndfile reads without calling back into Python.
        sound_file = _SequentialSoundFile(getattr(file, "name", file))
    except (soundfile.LibsndfileError, TypeError):  # TypeError: the name ends in .raw
        return None
    if sound_file.frames > 0:
        return sound_file
    sound_file.close()
    return None


def _decode_with_soundfile(
    sound_file: soundfile.SoundFile, start: float, end: float | None
) -> Iterator[AudioBlock]:
    sample_rate, total_samples = sound_file.samplerate, sound_file.frames
    start_sample = min(round(start * sample_rate), total_samples)
    end_sample = total_samples if end is None else min(round(end * sample_rate), total_samples)
    remaining_count = end_sample - start_sample
    with sound_file:
        try:
            _seek_to_sample(sound_file, start_sample)
            while remaining_count > 0:
                block_length = min(remaining_count, _BLOCK_SAMPLES)
                samples = sound_file.read(block_length, dtype="float32", always_2d=True)
                if len(samples) == 0:
                    break
                remaining_count -= len(samples)
                yield sample_rate, samples
        except soundfile.LibsndfileError as error:
            raise AudioDecodeError(f"is corrupt ({error.error_string.rstrip('.')})") from None


def _seek_to_sample(sound_file: soundfile.SoundFile, sample_index: int) -> None:
    max_seek_index = sound_file.frames
    if sound_file.subtype == "VORBIS":
        # libsndfile seeks inaccurately in the last Vorbis page, so seek before it and read forward.
        max_seek_index -= _MAX_VORBIS_PAGE_SAMPLES
    seek_index = max(min(sample_index, max_seek_index), 0)
    if seek_index > 0:
        sound_file.seek(seek_index)
    if sample_index > seek_index:
        sound_file.read(sample_index - seek_index, dtype="float32")
