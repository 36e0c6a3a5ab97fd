"""Decoding, resampling, seeking and probing of audio files."""

import io
import os
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from raytrainer import InputError
from raytrainer.data.audio import parquet_audio, probe
from raytrainer.data.audio.reader import AudioReader
from raytrainer.storage import StoragePath
from tests.data.audio_support import encode_chirp, load_corpus, make_chirp


def load_clip(path):
    return load_corpus(path)[0]


def read_waveform(path):
    return AudioReader().read(load_clip(path))


def compute_max_error(actual, expected):
    """Return the maximum absolute difference, excluding the resampler's edge effects."""
    return np.abs(actual - expected)[400:-400].max()


@pytest.mark.parametrize("channel_count", [1, 2, 6])
@pytest.mark.parametrize("sample_rate", [8000, 16000, 22050, 44100, 48000])
def test_audio_is_downmixed_and_resampled(tmp_path, sample_rate, channel_count):
    gains = np.linspace(0.5, 1.5, channel_count) if channel_count > 1 else [1]
    soundfile.write(tmp_path / "a.wav", np.outer(make_chirp(sample_rate), gains), sample_rate)
    assert compute_max_error(read_waveform(tmp_path / "a.wav"), make_chirp(16000)) < 1e-3


@pytest.mark.parametrize("storage", ["disk", "parquet", "s3"])
def test_all_sample_formats_decode_to_the_same_waveform(tmp_path, request, storage):
    wav_subtypes = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")
    formats = [("WAV", subtype) for subtype in wav_subtypes]
    formats += [("FLAC", "PCM_24"), ("NIST", "PCM_16")]
    directory = tmp_path
    if storage == "s3":
        request.getfixturevalue("s3")
        directory = "s3://bucket/sample-formats"
    for container, subtype in formats:
        buffer = io.BytesIO()
        soundfile.write(buffer, make_chirp(16000), 16000, subtype, format=container)
        path = f"{directory}/{container}-{subtype}.wav"
        if storage == "parquet":
            path += ".parquet"
            pq.write_table(pa.table({"audio": [{"bytes": buffer.getvalue(), "path": None}]}), path)
        else:
            StoragePath(path).write_bytes(buffer.getvalue())
        tolerance = 0.02 if subtype in ("PCM_U8", "ULAW") else 1e-4
        assert compute_max_error(read_waveform(path), make_chirp(16000)) < tolerance, subtype


@pytest.mark.parametrize(
    ("file_name", "codec", "sample_rate"),
    [
        ("a.mp3", "libmp3lame", 44100),
        ("a.m4a", "aac", 16000),
        ("a.aac", "aac", 44100),
        ("a.webm", "libopus", 48000),
        ("a.opus", "libopus", 48000),
        ("a.ogg", None, 22050),
        ("a.flac", None, 44100),
        ("a.mov", "aac", 16000),
        ("a.mkv", "flac", 16000),
        ("a.avi", "pcm_s16le", 16000),
        ("a.caf", "alac", 16000),
        ("a.wma", "wmav2", 16000),
        ("a.ts", "mp2", 16000),
    ],
)
def test_seeking_in_compressed_audio_matches_full_decode(tmp_path, file_name, codec, sample_rate):
    path = tmp_path / file_name
    if codec:
        encode_chirp(path, codec, sample_rate, seconds=6)
    else:
        soundfile.write(path, make_chirp(sample_rate, seconds=6), sample_rate)
    clip = load_clip(tmp_path)  # a directory, so that the suffix must be recognized
    waveform = AudioReader().read(clip)
    assert clip.duration == pytest.approx(6, abs=0.1)
    if file_name not in ("a.aac", "a.wma", "a.ts"):  # these do not store the encoder delay
        assert np.corrcoef(waveform[:90000], make_chirp(16000, seconds=6)[:90000])[0, 1] > 0.98
    # WebM timestamps have a resolution of 1 ms, which is 16 samples.
    shifts = range(-16, 17) if file_name == "a.webm" else [0]
    for start in (0.5, 4.2):
        cropped = AudioReader().read(clip.crop(start, 1.0))
        assert len(cropped) == 16000
        offsets = [round(start * 16000) + shift for shift in shifts]
        errors = [compute_max_error(cropped, waveform[offset:][:16000]) for offset in offsets]
        assert min(errors) < 0.06


@pytest.mark.parametrize("declared_size", [0, 2**32 - 1])
def test_wav_with_placeholder_size_is_fully_decoded(tmp_path, declared_size):
    """An encoder that writes to a pipe cannot seek back to fill in the header's sizes."""
    path = tmp_path / "a.wav"
    soundfile.write(path, make_chirp(16000), 16000)
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", declared_size)
    path.write_bytes(content)
    assert compute_max_error(read_waveform(path), make_chirp(16000)) < 1e-4


def test_decoded_duration_overrides_mp3_header_and_manifest(tmp_path):
    mp3 = encode_chirp(tmp_path / "a.mp3", "libmp3lame", 16000).read_bytes()
    for content, expected_seconds in ((mp3 * 2, 6), (mp3[: len(mp3) // 2], 1.5)):
        (tmp_path / "a.mp3").write_bytes(content)
        (tmp_path / "a.csv").write_text("path,duration\na.mp3,99\n")
        seconds = len(read_waveform(tmp_path / "a.csv")) / 16000
        assert seconds == pytest.approx(expected_seconds, abs=0.25)


def test_one_error_lists_all_invalid_files_with_row_numbers(tmp_path):
    soundfile.write(tmp_path / "valid.flac", make_chirp(16000), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "no_samples.wav", np.zeros(0), 16000)
    os.mkfifo(tmp_path / "pipe.wav")
    (tmp_path / "empty.wav").write_bytes(b"")
    (tmp_path / "text.wav").write_bytes(b"hello")
    (tmp_path / "truncated.flac").write_bytes((tmp_path / "valid.flac").read_bytes()[:9000])
    (tmp_path / "playlist.m4a").write_bytes(b"ffconcat version 1.0\nfile valid.flac\n")
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nvalid.flac\n#EXT-X-ENDLIST\n"
    (tmp_path / "playlist.m3u8").write_text(playlist)
    (tmp_path / "headerless.sw").write_bytes(bytes(range(256)) * 99)
    expected_errors = {
        "missing.wav": "does not exist",
        "empty.wav": "is empty",
        "no_samples.wav": "is empty",
        "text.wav": "is corrupt",
        "truncated.flac": "is corrupt",
        "playlist.m4a": "is corrupt",
        "playlist.m3u8": "is corrupt",
        "headerless.sw": "is corrupt",
        "nan.wav": "contains NaN or Inf samples",
        "pipe.wav": "is not a file",
    }
    (tmp_path / "a.csv").write_text("\n".join(["path", "valid.flac", *expected_errors]))
    with pytest.raises(InputError) as error:
        load_clip(tmp_path / "a.csv")
    for row_number, (name, reason) in enumerate(expected_errors.items(), 3):
        assert f"a.csv, row {row_number}: {tmp_path}/{name} {reason}" in str(error.value)


def test_probe_is_cached_until_the_file_changes(tmp_path, monkeypatch):
    probed_clips, original_probe_file = [], probe._probe_file

    def record_probe(reader, clip, is_legacy):
        probed_clips.append(clip)
        return original_probe_file(reader, clip, is_legacy)

    monkeypatch.setattr(probe, "_probe_file", record_probe)
    path = tmp_path / "a.wav"
    soundfile.write(path, make_chirp(8000), 8000)
    assert load_clip(path).duration == load_clip(path).duration == 3
    assert len(probed_clips) == 1
    # Change the content, but keep the size and the modification time.
    original_stat = os.stat(path)
    soundfile.write(path, make_chirp(8000), 16000)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_clip(path).duration == 1.5


def test_fingerprint_differs_for_different_audio_of_equal_length(tmp_path):
    fingerprints = set()
    for sign in (1, -1):
        soundfile.write(tmp_path / "a.ogg", sign * make_chirp(8000), 8000)
        fingerprints.add(load_corpus(tmp_path / "a.ogg").compute_fingerprint())
    assert len(fingerprints) == 2


def test_clip_over_the_duration_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "MAX_CLIP_HOURS", 1 / 3600)
    soundfile.write(tmp_path / "a.wav", make_chirp(8000), 8000)
    with pytest.raises(InputError, match="longer than the limit"):
        load_clip(tmp_path / "a.wav")


def test_parquet_scratch_file_size_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_audio, "_MAX_SCRATCH_BYTES", 1000)
    shard = StoragePath(str(tmp_path / "a.parquet"))
    audio = [{"bytes": bytes([row_index]) * 300, "path": ""} for row_index in range(50)]
    pq.write_table(pa.table({"audio": audio}), shard.url, row_group_size=4)
    reader = parquet_audio.ParquetAudioReader()
    for row_index in np.random.default_rng(0).permutation(50).tolist():
        assert reader.read_row(shard, row_index) == audio[row_index]["bytes"]
        assert reader._scratch_file.seek(0, os.SEEK_END) <= 1000 + 4 * 300  # plus one row group
