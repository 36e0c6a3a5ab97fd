"""Kills this process before, during or after one storage operation."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from raytrainer.storage import StoragePath
from raytrainer.storage.path import generate_partial_name
from raytrainer.storage.s3 import get_s3_filesystem

CRASH_EXIT_CODE = 86
_WRITES = ("write_bytes", "upload_file", "create_exclusive")
_DELETIONS = ("remove", "remove_if_empty", "remove_partial_writes")
_READS = ("stat", "list_directory", "list_files", "read_bytes", "open", "iter_chunks")

type Phase = Literal["before", "during", "after"]


class Operation(NamedTuple):
    method: str  # of `StoragePath`
    path: str  # relative to the storage root

    def get_phases(self) -> tuple[Phase, ...]:
        """A read changes nothing, so a crash during or after it equals one before it."""
        if self.method in _WRITES:
            return ("before", "during", "after")
        return ("before", "after") if self.method in _DELETIONS else ("before",)


class CrashPoint(NamedTuple):
    operation_index: int
    phase: Phase


def instrument_storage(root_url: str, crash_point: CrashPoint | None) -> list[Operation]:
    """Patch `StoragePath` for the rest of this process's life, to exit at `crash_point`.

    Returns a list to which each later operation under `root_url` is appended.
    """
    operations: list[Operation] = []
    thread_state = threading.local()

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(path: StoragePath, *arguments: Any, **options: Any) -> Any:
            is_nested = getattr(thread_state, "is_in_operation", False)
            if is_nested or not path.url.startswith(root_url):
                return method(path, *arguments, **options)
            is_target = crash_point and crash_point.operation_index == len(operations)
            phase = crash_point.phase if crash_point and is_target else None
            operations.append(Operation(method.__name__, path.url.removeprefix(root_url)))
            if phase == "during":
                _leave_partial_write(path)
            if phase in ("before", "during"):
                os._exit(CRASH_EXIT_CODE)
            thread_state.is_in_operation = True
            try:
                return method(path, *arguments, **options)
            finally:
                thread_state.is_in_operation = False
                if phase == "after":
                    os._exit(CRASH_EXIT_CODE)

        return call

    for name in (*_WRITES, *_DELETIONS, *_READS):
        setattr(StoragePath, name, wrap_method(getattr(StoragePath, name)))
    return operations


def _leave_partial_write(path: StoragePath) -> None:
    """Simulate a killed write by creating a temporary file, or an open multipart upload.

    In S3, only tensor files can be large enough for that. Any other write is one atomic request.
    """
    if not path.is_remote:
        os.makedirs(path.parent.url, exist_ok=True)
        Path(path.parent.url, generate_partial_name()).write_bytes(b"truncated")
    elif path.name.endswith(".safetensors"):
        bucket, _, key = path.url.removeprefix("s3://").partition("/")
        get_s3_filesystem().call_s3("create_multipart_upload", Bucket=bucket, Key=key)
