"""One path type for local files and S3 objects, with atomic writes."""

import contextlib
import errno
import glob
import json
import logging
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from raytrainer.errors import InputError, StorageError
from raytrainer.storage import local, s3_writes
from raytrainer.storage.partial_files import PARTIAL_SUFFIX, Content, generate_partial_name
from raytrainer.storage.s3 import ObjectInfo, S3Client

__all__ = [
    "PARTIAL_SUFFIX",
    "FileStat",
    "StoragePath",
    "generate_partial_name",
    "get_cache_directory",
]

log = logging.getLogger(__name__)

OUTAGE_TIMEOUT_SECONDS = 3600


class FileStat(NamedTuple):
    size: int
    version: str  # changes whenever the content changes


@dataclass(frozen=True)
class StoragePath:
    """A local path or an `s3://` URI.

    Attributes:
        url: The path or URI.
        retry_on_outage: Retry transient S3 errors for up to `OUTAGE_TIMEOUT_SECONDS`, instead of
            raising `StorageError` within seconds. Derived paths inherit it.
    """

    url: str
    retry_on_outage: bool = False

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> "StoragePath":
        """Validate and normalize the user-supplied path or URI `text`."""
        url = os.path.expanduser(os.fspath(text))
        if match := re.match(r"([a-zA-Z][\w+]+)://([^/]*)", url):
            scheme, authority = match.groups()
            if "@" in authority:
                raise InputError(
                    "A URI must not contain credentials: use AWS_PROFILE or AWS_* variables."
                )
            if scheme.lower() != "s3" or not authority:
                raise InputError(f"{match[0]} is not supported: use a path or s3://bucket/prefix.")
            url = "s3" + url.removeprefix(scheme)
        return cls(url.rstrip("/") or "/")

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "StoragePath":
        return replace(self, url=posixpath.join(self.url, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def parent(self) -> "StoragePath":
        return replace(self, url=posixpath.dirname(self.url))

    @property
    def is_remote(self) -> bool:
        return self.url.startswith("s3://")

    @property
    def _s3_client(self) -> S3Client:
        return S3Client(self.url, OUTAGE_TIMEOUT_SECONDS if self.retry_on_outage else None)

    def absolute(self) -> "StoragePath":
        return self if self.is_remote else replace(self, url=os.path.abspath(self.url))

    def stat(self) -> FileStat | None:
        """Return the file's size and version, or None if this path is not a regular file."""
        if self.is_remote:
            return _to_file_stat(self._s3_client.get_info())
        try:
            info = os.stat(self.url)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        if not stat.S_ISREG(info.st_mode):
            return None
        return FileStat(info.st_size, f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}")

    def list_directory(self) -> dict[str, FileStat | None]:
        """Return the `stat` of each entry by name, or an empty dict if this is not a directory."""
        try:
            if self.is_remote:
                entries = self._s3_client.list_directory()
                return {name: _to_file_stat(info) for name, info in entries.items()}
            return {name: (self / name).stat() for name in sorted(os.listdir(self.url or "."))}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def list_files(self) -> list[str]:
        """Return the sorted relative paths of all files under this directory."""
        if self.is_remote:
            return sorted(self._s3_client.list_files())
        return sorted(local.iter_files(self.url or "."))

    def glob(self) -> list["StoragePath"]:
        """Return the sorted paths that match this path as a glob pattern."""
        # The standard library's wildcards skip hidden local files; those for S3 match them.
        urls = self._s3_client.glob() if self.is_remote else glob.glob(self.url, recursive=True)
        return [replace(self, url=url) for url in sorted(urls)]

    def read_bytes(self) -> bytes:
        return self._s3_client.read_bytes() if self.is_remote else Path(self.url).read_bytes()

    def read_json(self) -> Any:
        """Return the parsed content, or None if the file is missing or is not JSON."""
        try:
            return json.loads(self.read_bytes())
        except (
            FileNotFoundError,
            NotADirectoryError,
            IsADirectoryError,
            ValueError,
            RecursionError,
        ):
            return None

    def open(self) -> BinaryIO:
        """Open the file for seekable binary reading."""
        return self._s3_client.open() if self.is_remote else open(self.url, "rb")

    def iter_chunks(self, drop_page_cache: bool = False) -> Iterator[bytes]:
        """Yield the file's content in chunks.

        Set `drop_page_cache` for a file that is read only once: growing the page cache is slow.
        """
        chunks = (
            self._s3_client.iter_chunks()
            if self.is_remote
            else local.iter_chunks(Path(self.url), drop_page_cache)
        )
        for chunk in chunks:
            log.debug("Reading %s", self)  # the driver counts log events as heartbeats
            yield chunk

    def compute_hash(self, drop_page_cache: bool = False) -> str:
        """Return the content's 128-bit XXH3 in hex. `drop_page_cache` is as in `iter_chunks`."""
        digest = xxhash.xxh3_128()
        for chunk in self.iter_chunks(drop_page_cache):
            digest.update(chunk)
        return digest.hexdigest()

    @contextlib.contextmanager
    def open_local_directory(self, *file_names: str) -> Iterator[Path]:
        """Yield this directory if it is local, else a temporary one with copies of `file_names`."""
        if not self.is_remote:
            yield Path(self.url)
            return
        with tempfile.TemporaryDirectory(prefix="raytrainer-") as directory:
            for name in file_names:
                chunks = (self / name).iter_chunks()
                first_chunk = next(chunks, b"")  # a missing object is not a write error
                with _translate_write_errors(directory), open(Path(directory, name), "wb") as file:
                    file.write(first_chunk)
                    file.writelines(chunks)
            yield Path(directory)

    def write_bytes(self, data: bytes | bytearray) -> bool:
        """Atomically replace the file's content with `data`, creating parent directories.

        Returns True if an S3 server has confirmed the checksums of exactly these bytes. Otherwise,
        only reading the file can verify it.
        """
        return self._write_content(Content.from_buffer(data))

    def upload_file(self, local_path: Path) -> bool:
        """Like `write_bytes`, but stream the content of `local_path` in bounded memory."""
        with open(local_path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            return self._write_content(
                Content(size, lambda start, count: os.pread(file.fileno(), count, start))
            )

    def write_lines(self, lines: Iterable[str]) -> None:
        """Atomically write `lines` as UTF-8, with a newline after each."""
        self.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))

    def write_json(self, value: Any) -> None:
        """Atomically write `value` as indented JSON."""
        self.write_bytes(json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n")

    def create_exclusive(self, data: bytes) -> bool:
        """Write `data` unless the file exists, and return whether the file now contains `data`.

        Of concurrent callers with different `data`, exactly one gets True.
        """
        with _translate_write_errors(self.url):
            if self.is_remote:
                is_created = s3_writes.create_exclusive(self._s3_client, data)
            else:
                is_created = local.create_exclusive(Path(self.url), data)
            # A retried request can conflict with its own successful first attempt.
            return is_created or self.read_bytes() == data

    def remove(self) -> None:
        """Delete the file if it exists."""
        with _translate_write_errors(self.url), contextlib.suppress(FileNotFoundError):
            if self.is_remote:
                self._s3_client.remove()
            else:
                os.remove(self.url)

    def remove_if_empty(self) -> None:
        """Delete this directory if it is empty. S3 has no directories to delete."""
        if not self.is_remote:
            with contextlib.suppress(OSError):
                os.rmdir(self.url)

    def remove_partial_writes(self) -> None:
        """Delete the temporary files and multipart uploads of killed writers under this path.

        A write that is in progress there, in any process, starts again and still succeeds.
        """
        with _translate_write_errors(self.url):
            if self.is_remote:
                s3_writes.remove_partial_writes(self._s3_client)
            else:
                local.remove_partial_writes(self.url)

    def _write_content(self, content: Content) -> bool:
        with _translate_write_errors(self.url):
            if self.is_remote:
                return s3_writes.upload(self._s3_client, content)
            local.write_file(Path(self.url), content)
            return False


def get_cache_directory() -> Path:
    """Return raytrainer's per-user cache directory. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "raytrainer"


@contextlib.contextmanager
def _translate_write_errors(url: str) -> Iterator[None]:
    """Convert an `OSError` to a `StorageError` that names `url`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"The disk is full: cannot write {url}.") from error
        raise StorageError(f"Cannot write {url}: {error.strerror or error}.") from error


def _to_file_stat(info: ObjectInfo | None) -> FileStat | None:
    if info is None:
        return None
    return FileStat(info.size, f"{info.size}:{info.etag}")
