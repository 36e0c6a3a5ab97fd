"""Checks that an output path is writable, and that it outlives the Ray job or trial."""

import os
import re
import tempfile

from raytrainer.errors import InputError, StorageError
from raytrainer.storage.path import StoragePath, generate_partial_name

# Matches a Ray job's unpacked --working-dir and a Ray Tune trial's working directory.
_RAY_SCRATCH_PATTERN = re.compile(r"/session_[^/]+/(runtime_resources|artifacts)/")


def is_in_ray_scratch_directory(path: StoragePath) -> bool:
    """Return whether `path` is inside a temporary working directory that Ray deletes."""
    return not path.is_remote and bool(_RAY_SCRATCH_PATTERN.search(os.path.abspath(path.url)))


def require_persistent_path(path: StoragePath, key: str) -> None:
    """Raise `InputError` if Ray would delete `path`, the value of the setting `key`."""
    if is_in_ray_scratch_directory(path):
        raise InputError(
            f"{key} resolves to {path.absolute()}, in a temporary working directory that Ray "
            f"deletes. Set {key} to s3://bucket/prefix, or to an absolute path on a file system "
            "that all nodes mount."
        )


def require_writable(path: StoragePath, key: str) -> None:
    """Raise `InputError` unless files can be written under `path`, the value of the setting `key`.

    It creates no directory. A local probe file has no name, so that a kill cannot leave it behind.
    """
    path = path.absolute()
    if path.is_remote:
        probe_file = path / generate_partial_name()
        try:
            probe_file.write_bytes(b"\n")
            probe_file.remove()
        except StorageError as error:
            raise InputError(f"{key}: {str(error).replace(probe_file.url, path.url)}") from None
        return
    ancestor = path
    while not os.path.exists(ancestor.url):
        ancestor = ancestor.parent
    try:
        with tempfile.TemporaryFile(buffering=0, dir=ancestor.url) as file:
            file.write(b"\n")
    except OSError as error:
        raise InputError(f"{key}: Cannot write {path}: {error.strerror}.") from None
