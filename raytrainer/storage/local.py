"""Atomic writes, streaming reads and recursive listings on a local or mounted file system."""

import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from raytrainer.storage.partial_files import (
    MAX_WRITE_ATTEMPTS,
    PARTIAL_SUFFIX,
    Content,
    generate_partial_name,
)

_READ_CHUNK_BYTES = 2**20
_WRITE_CHUNK_BYTES = 32 * 2**20
_NO_HARD_LINK_ERRNOS = {errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def write_file(path: Path, content: Content) -> None:
    """Atomically replace `path` with `content`."""
    _write_and_publish(path, content, os.replace)


def create_exclusive(path: Path, data: bytes) -> bool:
    """Atomically create `path` with `data` unless it exists, and return whether it was created."""
    path.parent.mkdir(parents=True, exist_ok=True)  # its FileExistsError is not a conflict
    try:
        _write_and_publish(path, Content.from_buffer(data), _link_or_copy)
    except FileExistsError:
        return False
    return True


def remove_partial_writes(root: str) -> None:
    """Delete the temporary files under `root`. Symlinks are not followed out of it."""
    for directory, _, file_names in os.walk(root):
        for name in file_names:
            if name.endswith(PARTIAL_SUFFIX):
                Path(directory, name).unlink(missing_ok=True)


def iter_files(root: str) -> Iterator[str]:
    """Yield the relative paths of the files under `root`.

    Unlike fsspec's `find`, this follows symlinks to directories.
    """
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        real_directory = os.path.realpath(directory) + "/"
        # Skip symlinks to this directory or an ancestor, which would recurse indefinitely.
        subdirectories[:] = [
            name
            for name in subdirectories
            if not real_directory.startswith(os.path.realpath(os.path.join(directory, name)) + "/")
        ]
        relative_directory = os.path.relpath(directory, root)
        for name in file_names:
            yield name if relative_directory == "." else f"{relative_directory}/{name}"


def iter_chunks(path: Path, drop_page_cache: bool) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            yield chunk
            if drop_page_cache:
                _drop_page_cache(file, file.tell())


def _drop_page_cache(file: BinaryIO, byte_count: int = 0) -> None:
    """Evict the first `byte_count` bytes of `file` from the page cache; 0 means the entire file."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, byte_count, os.POSIX_FADV_DONTNEED)


def _write_and_publish(path: Path, content: Content, publish: Callable[[Path, Path], None]) -> None:
    """Write `content` to a temporary file, and call `publish` with that file and `path`."""
    for attempt in range(1, MAX_WRITE_ATTEMPTS + 1):
        partial_path = path.parent / generate_partial_name()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_and_sync(partial_path, content)
            publish(partial_path, path)
            break
        except OSError as error:
            # NFS reports a file that another machine has deleted as stale.
            if error.errno not in (errno.ENOENT, errno.ESTALE) or attempt == MAX_WRITE_ATTEMPTS:
                raise
        finally:
            partial_path.unlink(missing_ok=True)
    # Sync the new name, or a power failure could lose this file but keep one written after it.
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)


def _write_and_sync(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        for chunk in content.iter_chunks(_WRITE_CHUNK_BYTES):
            file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
            _drop_page_cache(file)  # checkpoint verification must read from the disk


def _link_or_copy(source: Path, destination: Path) -> None:
    """Create `destination` with the content of `source`, or raise `FileExistsError`."""
    try:
        os.link(source, destination)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK_ERRNOS:
            raise
        # exFAT and many FUSE mounts have no hard links. This is exclusive, but not atomic.
        data = source.read_bytes()
        with destination.open("xb") as file:
            file.write(data)
