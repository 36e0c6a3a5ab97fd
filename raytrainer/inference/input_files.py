"""Determines whether an existing file is an input of `predict` or `evaluate`, under any name."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from raytrainer.config import ReadingConfig
from raytrainer.data.audio.reader import get_container_path
from raytrainer.data.manifests import read_rows
from raytrainer.errors import InputError
from raytrainer.inference import prediction_io
from raytrainer.storage import StoragePath, run_files

_RUN_TABLE_NAMES = (run_files.METRICS, run_files.PREDICTIONS_CSV, run_files.PREDICTIONS_PARQUET)


@dataclass(frozen=True)
class InputFiles:
    """The inputs of one call.

    Attributes:
        model: The model's directory. It does not exist if the model is on the Hub.
        sources: The files, directories, globs, tables and arrays that the user passed.
        tables: The manifest rows that were read from `sources`.
        config: The options that they were read with.
    """

    model: StoragePath
    sources: Sequence[Any]
    tables: Sequence[pa.Table]
    config: ReadingConfig

    def list_audio_paths(self) -> list[str]:
        return self._list_unique_values("audio")

    def find_read_file(self, file: StoragePath) -> StoragePath | None:
        """Return the source, manifest, shard or audio file that is the same file as `file`."""
        urls = [source.url for source in self._parse_sources()]
        urls += self._list_unique_values("manifest")
        urls += set(map(get_container_path, self.list_audio_paths()))
        return next(_filter_same_file(map(StoragePath, urls), file), None)

    def find_corpus_manifest(self, file: StoragePath) -> StoragePath | None:
        """Return the manifest in a source directory or glob that is the same file as `file`.

        It may contribute no row: `evaluate` drops the train split, and `predict` needs no labels.
        """
        for candidate in _filter_same_file(self._iter_corpus_files(), file):
            try:
                read_rows(candidate.url, self.config, labelled=False)
            except InputError:
                continue
            return candidate
        return None

    def find_model_file(self, file: StoragePath) -> StoragePath | None:
        """Return the file of the model, or of its run, that is the same file as `file`."""
        directory = self.model
        if directory.name == run_files.MODEL and (directory.parent / run_files.METADATA).stat():
            directory = directory.parent
        files = (directory / name for name in directory.list_files())
        return next(_filter_same_file(filter(_belongs_to_model, files), file), None)

    def _parse_sources(self) -> list[StoragePath]:
        return [StoragePath.parse(source) for source in self.sources if isinstance(source, str)]

    def _list_unique_values(self, column: str) -> list[str]:
        columns = (table[column].unique().drop_null() for table in self.tables)
        return [value for values in columns for value in values.to_pylist()]

    def _iter_corpus_files(self) -> Iterator[StoragePath]:
        for source in self._parse_sources():
            if source.stat():
                continue
            for match in [source] if source.list_directory() else source.glob():
                yield match
                yield from (match / name for name in match.list_files())


def _belongs_to_model(file: StoragePath) -> bool:
    """Return False for a table that the user keeps in the directory of a model or a run."""
    return (
        prediction_io.get_suffix(file) not in prediction_io.SUFFIXES
        or file.name in _RUN_TABLE_NAMES
        or file.parent.name == run_files.SPLITS
    )


def _filter_same_file(paths: Iterator[StoragePath], file: StoragePath) -> Iterator[StoragePath]:
    file_id = _get_file_id(file)
    return (
        path for path in paths if path.is_remote == file.is_remote and _get_file_id(path) == file_id
    )


def _get_file_id(path: StoragePath) -> object:
    """Return a value that all links to a file, and all spellings of its path, have in common."""
    if path.is_remote:
        return posixpath.normpath(path.url)  # some S3 servers resolve `//` and `..` in keys
    try:
        status = os.stat(path.url)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
