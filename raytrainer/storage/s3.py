"""S3 requests, listings and downloads, and a seekable reader built on range requests."""

import errno
import glob
import io
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from raytrainer.errors import StorageError
from raytrainer.storage.concurrency import map_concurrently
from raytrainer.storage.s3_errors import S3Error, call_with_retries

PART_BYTES = 8 * 2**20  # small enough that copying one holds the GIL for only milliseconds
CONCURRENT_PART_COUNT = 8
_READ_BUFFER_BYTES = 2**20

type Response = dict[str, Any]
"""botocore's parsed response."""


class ObjectInfo(NamedTuple):
    size: int
    etag: str | None


def get_s3_filesystem() -> Any:
    """Return s3fs's cached file system, with its own and botocore's retries disabled.

    Credentials, the region and `AWS_ENDPOINT_URL` come from the default AWS provider chain.
    """
    import s3fs

    client_config = {
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 32,
        "read_timeout": 60,  # includes the time for which a part waits in the socket's buffer
        "s3": {"payload_signing_enabled": False},  # each upload has a cheaper, signed checksum
    }
    filesystem = s3fs.S3FileSystem(use_listings_cache=False, config_kwargs=client_config)
    filesystem.retries = 1
    return filesystem


@dataclass(frozen=True)
class S3Client:
    """The requests for one object or prefix. Each is retried on its own, even a listing's pages.

    Attributes:
        url: The `s3://` URI of the object or prefix.
        outage_timeout_seconds: If set, how long to retry. Otherwise, retries take seconds.
        cancelled: Retries stop once it is set.
        filesystem: The s3fs file system, which sends the requests.
    """

    url: str
    outage_timeout_seconds: float | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    filesystem: Any = field(default_factory=get_s3_filesystem)

    @property
    def bucket(self) -> str:
        return self.filesystem.split_path(self.url)[0]

    @property
    def key(self) -> str:
        return self.filesystem.split_path(self.url)[1]

    @property
    def prefix(self) -> str:
        """The start of each key under `url`."""
        return f"{self.key.rstrip('/')}/" if self.key else ""

    def call(self, operation: str, **parameters: Any) -> Response:
        """Call the botocore method `operation` on this bucket."""
        return self._retry(
            lambda: self.filesystem.call_s3(operation, Bucket=self.bucket, **parameters)
        )

    def get_client_metadata(self) -> Any:
        """Return botocore's resolved settings, which have `endpoint_url` and `config`."""
        return self._retry(lambda: self.filesystem.s3.meta)

    def fetch_headers(self) -> Response | None:
        """Return the response to a HEAD request, or None if there is no such object."""

        def send_head_request() -> Response:
            try:
                return self.filesystem.call_s3("head_object", Bucket=self.bucket, Key=self.key)
            except OSError:
                # The response has no body, so only a GET can raise an error with the reason.
                self._get_range(0, 1)
                raise

        try:
            return self._retry(send_head_request)
        except FileNotFoundError:
            return None

    def get_info(self) -> ObjectInfo | None:
        """Return the object's metadata, or None if `url` is not an object."""
        try:
            headers = self.fetch_headers() if self.key else None
        except S3Error as error:
            # A policy for the keys under a prefix denies access to the prefix itself.
            if error.code == "AccessDenied" and self._has_descendants():
                return None
            raise
        return ObjectInfo(headers["ContentLength"], headers.get("ETag")) if headers else None

    def list_directory(self) -> dict[str, ObjectInfo | None]:
        """Return the metadata of the entries directly under `url`, by name. A prefix has None."""
        prefix = self.prefix
        entries = {
            key.removeprefix(prefix).rstrip("/"): info
            for key, info in self._iter_entries(prefix, Delimiter="/")
        }
        return {name: entries[name] for name in sorted(entries) if name}

    def list_files(self) -> list[str]:
        """Return the relative paths of all objects under `url`, except directory markers."""
        prefix = self.prefix
        return [key.removeprefix(prefix) for key, info in self._iter_entries(prefix) if info]

    def glob(self) -> list[str]:
        """Return the URIs of the objects and prefixes that match `url` as a glob pattern."""
        from fsspec.utils import glob_translate

        if not glob.has_magic(self.key):
            return [self.url] if self.get_info() or self._has_descendants() else []
        try:
            pattern = re.compile(glob_translate(self.key))
        except ValueError as error:
            raise StorageError(f"Cannot use {self.url}: {error}") from error
        literal_prefix = re.split(r"[*?[]", self.key)[0]
        if "**" in self.key:
            keys = {key for key, _ in self._iter_entries(literal_prefix)}
            keys |= {str(parent) for key in keys for parent in PurePosixPath(key).parents[:-1]}
        else:  # list one level at a time, and no deeper than the pattern
            prefixes = {literal_prefix}
            for _ in self.key.removeprefix(literal_prefix).split("/"):
                keys = {
                    key
                    for prefix in prefixes
                    for key, info in self._iter_entries(prefix, Delimiter="/")
                    if info or key != prefix
                }
                prefixes = {key for key in keys if key.endswith("/")}
        names = {key.rstrip("/") for key in keys}
        return [f"s3://{self.bucket}/{name}" for name in filter(pattern.match, names)]

    def read_bytes(self) -> bytes:
        return self._retry(lambda: self.filesystem.cat_file(self.url, max_concurrency=1))

    def read_range(self, start: int, end: int) -> bytes:
        """Return the bytes from offset `start` up to, but excluding, `end`."""
        return self._retry(lambda: self._get_range(start, end))

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield the object's content in parts, which are downloaded concurrently."""
        first_part = self.read_range(0, PART_BYTES)
        if first_part:
            yield first_part
        if len(first_part) == PART_BYTES:
            client = replace(self, cancelled=threading.Event())
            yield from map_concurrently(
                lambda start: client.read_range(start, start + PART_BYTES),
                range(PART_BYTES, self._get_size(), PART_BYTES),
                CONCURRENT_PART_COUNT,
                client.cancelled,
            )

    def open(self) -> BinaryIO:
        """Open the object as a seekable file. An object under 1 MiB takes a single request."""
        first_block = self.read_range(0, _READ_BUFFER_BYTES)
        if len(first_block) < _READ_BUFFER_BYTES:
            return io.BytesIO(first_block)
        return io.BufferedReader(_RangeReader(self, self._get_size()), _READ_BUFFER_BYTES)

    def remove(self) -> None:
        self.call("delete_object", Key=self.key)

    def _retry[T](self, send_request: Callable[[], T]) -> T:
        return call_with_retries(
            send_request, self.url, self.outage_timeout_seconds, self.cancelled
        )

    def _get_range(self, start: int, end: int) -> bytes:
        try:
            return self.filesystem.cat_file(self.url, start=start, end=end)
        except OSError as error:
            if "(InvalidRange)" not in str(error.__cause__):  # as any range of an empty object is
                raise
            return b""

    def _get_size(self) -> int:
        if (info := self.get_info()) is None:
            raise FileNotFoundError(errno.ENOENT, "No such file", self.url)
        return info.size

    def _has_descendants(self) -> bool:
        return any(self._iter_entries(self.prefix, MaxKeys=1))

    def _iter_entries(
        self, prefix: str, **parameters: Any
    ) -> Iterator[tuple[str, ObjectInfo | None]]:
        """Yield the keys that start with `prefix`. A directory ends with `/`, and has no info."""
        while True:
            page = self.call("list_objects_v2", Prefix=prefix, **parameters)
            for entry in page.get("CommonPrefixes", []):
                yield entry["Prefix"], None
            for entry in page.get("Contents", []):
                info = ObjectInfo(entry["Size"], entry.get("ETag"))
                yield entry["Key"], None if entry["Key"].endswith("/") else info
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]


class _RangeReader(io.RawIOBase):
    """A seekable object reader. Unlike s3fs's file class, it uses the retries of `S3Client`."""

    def __init__(self, client: S3Client, size: int) -> None:
        self._client = client
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._client.read_range(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
