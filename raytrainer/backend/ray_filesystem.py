"""A write-only, best-effort filesystem for Ray Train's metadata, so that it cannot fail a run.

Ray fails a run if it cannot write its checkpoint manager snapshot, or cannot parse an old one.
raytrainer's checkpoints carry checksums and do not depend on that snapshot, so write errors are
ignored and the snapshot is never read.
"""

import contextlib
import io
from typing import Any

import fsspec
import pyarrow as pa
from pyarrow import fs

from raytrainer.backend import ray_compat
from raytrainer.errors import RaytrainerError
from raytrainer.storage import StoragePath


def create_ray_filesystem(directory: StoragePath) -> tuple[fs.FileSystem, str]:
    """Return a filesystem to pass to Ray Train, and the path of `directory` in it."""
    scheme = "s3://" if directory.is_remote else ""
    return fs.PyFileSystem(_BestEffortHandler(scheme)), directory.url.removeprefix(scheme)


class _BestEffortHandler(fs.FSSpecHandler):
    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    @property
    def fs(self) -> Any:
        return fsspec.filesystem("s3" if self._scheme else "file")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BestEffortHandler) and other._scheme == self._scheme

    def __ne__(self, other: object) -> bool:
        return not self == other

    def get_type_name(self) -> str:
        return "raytrainer"

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def get_file_info(self, paths: list[str]) -> list[Any]:
        """Report that, of `paths`, only Ray's storage marker exists.

        The driver has already validated the storage, and each launch is a new Ray Train run.
        """
        file_infos = []
        for path in paths:
            is_marker = path.endswith(ray_compat.STORAGE_MARKER_FILENAME)
            file_type = fs.FileType.File if is_marker else fs.FileType.NotFound
            file_infos.append(fs.FileInfo(path, file_type))
        return file_infos

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pa.PythonFile(_BestEffortFile(StoragePath(self._scheme + path)), mode="w")


class _BestEffortFile(io.BytesIO):
    """Buffers its content, writes it to `path` on close, and ignores storage errors."""

    def __init__(self, path: StoragePath) -> None:
        super().__init__()
        self._path = path

    def close(self) -> None:
        if not self.closed and self.getvalue():
            with contextlib.suppress(RaytrainerError):
                self._path.write_bytes(self.getvalue())
        super().close()
