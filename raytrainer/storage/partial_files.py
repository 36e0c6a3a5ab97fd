"""The `Content` type and the temporary file names that local and S3 writes share."""

import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

PARTIAL_SUFFIX = ".raytrainer-partial"
# A write starts again if a concurrent `remove_partial_writes` has deleted its temporary data.
MAX_WRITE_ATTEMPTS = 3


class Content(NamedTuple):
    """The bytes to write, which can be read more than once and in bounded memory."""

    size: int
    read_range: Callable[[int, int], bytes | memoryview]  # takes an offset and a byte count

    @classmethod
    def from_buffer(cls, data: bytes | bytearray) -> "Content":
        return cls(len(data), lambda start, count: memoryview(data)[start : start + count])

    def iter_chunks(self, chunk_bytes: int) -> Iterator[bytes | memoryview]:
        """Yield chunks of up to `chunk_bytes`. Empty content has one empty chunk."""
        for start in range(0, max(self.size, 1), chunk_bytes):
            yield self.read_range(start, min(chunk_bytes, self.size - start))


def generate_partial_name() -> str:
    """Return a random temporary file name that `remove_partial_writes` recognizes."""
    return f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
