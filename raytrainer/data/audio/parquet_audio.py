"""Random access to audio that is embedded in Parquet shards, as files or as decoded arrays.

Parquet cannot seek to a row, so each row group is extracted once to a scratch file of bounded size.
"""

import os
import shutil
import struct
import tempfile
import threading
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.audio.errors import AudioDecodeError
from raytrainer.data.audio.samples import normalize_array
from raytrainer.storage import StoragePath

_MAX_SCRATCH_BYTES = 32 * 2**30
# Sun AU: magic, header size, data size, encoding, sample rate and channel count.
_AU_HEADER = struct.Struct(">4s5I")
_AU_FLOAT32_ENCODING = 6


def find_embedded_audio_column(schema: pa.Schema, is_legacy: bool = False) -> str | None:
    """Return the name of the column that has one of Hugging Face's audio types, if any.

    They are `struct<bytes, path>` and, unless `is_legacy`, `struct<array, sampling_rate>`.
    """
    structs = [field for field in schema if pa.types.is_struct(field.type)]
    names = [field.name for field in structs if "bytes" in field.type.names]
    if not names and not is_legacy:
        names = [field.name for field in structs if has_decoded_arrays(field.type)]
    return "audio" if "audio" in names else next(iter(names), None)


def has_decoded_arrays(audio_type: pa.StructType) -> bool:
    """Return whether a column of `audio_type` has samples instead of encoded files."""
    return {"array", "sampling_rate"} <= set(audio_type.names) and "bytes" not in audio_type.names


def get_audio_bytes(audio: pa.StructScalar) -> bytes:
    """Return the encoded file in the cell `audio`, or else its array as a lossless file."""
    if not audio.is_valid:
        return b""
    if not has_decoded_arrays(audio.type):
        return audio["bytes"].as_py() or b""
    if not audio["array"].is_valid:
        return b""
    if not isinstance(audio["array"], pa.ListScalar):
        raise AudioDecodeError(f"has an array of type {audio['array'].type}; expected a list")
    array = audio["array"].values.to_numpy(zero_copy_only=False)
    if len(array) == 0:
        return b""
    if isinstance(array[0], np.ndarray):
        if len({np.shape(row) for row in array}) > 1:
            raise AudioDecodeError("has an array whose rows differ in length")
        array = np.stack(array)
    sample_rate = audio["sampling_rate"].as_py()
    samples = normalize_array(array, sample_rate)
    # soundfile's float WAV has a timestamp, so equal arrays would get different hashes.
    fields = (2**32 - 1, _AU_FLOAT32_ENCODING, int(sample_rate), samples.shape[1])  # size unknown
    return _AU_HEADER.pack(b".snd", _AU_HEADER.size, *fields) + samples.astype(">f4").tobytes()


class ParquetAudioReader:
    """Reads the encoded audio of single rows. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scratch_file: IO[bytes] | None = None
        self._scratch_limit_bytes = 0
        # By shard URL: the first row index of each row group, followed by the row count.
        self._row_group_bounds: dict[str, np.ndarray] = {}
        # By (shard URL, row group): each row's offset in the scratch file, followed by the end.
        self._byte_offsets: dict[tuple[str, int], list[int]] = {}
        # By (shard URL, row index): why the row's array is invalid.
        self._errors: dict[tuple[str, int], str] = {}

    def read_row(self, shard: StoragePath, row_index: int) -> bytes:
        """Return the audio file in row `row_index` of `shard`, or raise `FileNotFoundError`."""
        with self._lock:
            try:
                bounds = self._get_row_group_bounds(shard)
                if row_index >= bounds[-1]:
                    raise FileNotFoundError
                row_group = int(np.searchsorted(bounds, row_index, side="right")) - 1
                key = (shard.url, row_group)
                if key not in self._byte_offsets:
                    self._byte_offsets[key] = self._extract_row_group(shard, row_group)
            except pa.ArrowException as error:
                raise OSError(str(error)) from error
            if message := self._errors.get((shard.url, row_index)):
                raise AudioDecodeError(message)
            assert self._scratch_file
            index_in_group = row_index - bounds[row_group]
            start, end = self._byte_offsets[key][index_in_group : index_in_group + 2]
            self._scratch_file.seek(start)
            return self._scratch_file.read(end - start)

    def _get_row_group_bounds(self, shard: StoragePath) -> np.ndarray:
        if shard.url not in self._row_group_bounds:
            with shard.open() as file:
                metadata = pq.read_metadata(file)
            row_counts = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
            self._row_group_bounds[shard.url] = np.cumsum([0, *row_counts])
        return self._row_group_bounds[shard.url]

    def _extract_row_group(self, shard: StoragePath, row_group: int) -> list[int]:
        """Append the audio in `row_group` to the scratch file, and return its byte offsets."""
        if self._scratch_file is None:
            # The file is unlinked, so its space is freed even if the process is killed.
            self._scratch_file = tempfile.TemporaryFile()  # noqa: SIM115
            free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
            self._scratch_limit_bytes = min(free_bytes // 16, _MAX_SCRATCH_BYTES)
        if self._scratch_file.seek(0, os.SEEK_END) > self._scratch_limit_bytes:
            self._byte_offsets.clear()
            self._scratch_file.truncate(0)
        offsets = [self._scratch_file.seek(0, os.SEEK_END)]
        with shard.open() as file:
            parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            column = find_embedded_audio_column(parquet.schema_arrow)
            batches = parquet.iter_batches(16, [row_group], [column], use_threads=False)
            cells = (audio for batch in batches for audio in batch.column(0))
            first_row_index = int(self._row_group_bounds[shard.url][row_group])
            for row_index, audio in enumerate(cells, first_row_index):
                try:
                    self._scratch_file.write(get_audio_bytes(audio))
                except AudioDecodeError as error:
                    self._errors[shard.url, row_index] = str(error)
                offsets.append(self._scratch_file.tell())
        return offsets
