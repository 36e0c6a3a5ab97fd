"""An SQLite cache of successful audio probes. Database errors are treated as cache misses."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator, Mapping, Sequence

from raytrainer.storage import get_cache_directory

log = logging.getLogger(__name__)

_MAX_ENTRIES = 5_000_000
# The file name and the columns are a stored format: increment the number when they change.
_FILE_NAME = "audio-2.sqlite"
# Fields of `Probe`.
CACHED_FIELDS = (
    "sample_rate",
    "file_duration",
    "samples_hash",
    "portable_hash",
    "channels_cancel",
    "silent_ranges",
)
_CREATE_TABLE = f"CREATE TABLE IF NOT EXISTS probes (key BLOB UNIQUE, {', '.join(CACHED_FIELDS)})"
_INSERT_ROW = f"INSERT OR REPLACE INTO probes VALUES (?{', ?' * len(CACHED_FIELDS)})"


@contextlib.contextmanager
def open_probe_cache() -> Iterator[sqlite3.Connection]:
    """Yield a connection to the cache, or to an empty database if the cache cannot be opened."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(directory / _FILE_NAME)
        connection.execute(_CREATE_TABLE)
    except (OSError, sqlite3.Error) as error:
        log.debug("Audio probes will not be cached in %s: %s", directory, error)
        connection = sqlite3.connect(":memory:")
    with contextlib.closing(connection):
        yield connection


def read_probes(cache: sqlite3.Connection, keys: Sequence[bytes | None]) -> dict[bytes, list]:
    """Return the column values for each of `keys` that is in `cache`."""
    placeholders = ",".join("?" * len(keys))
    try:
        rows = cache.execute(f"SELECT * FROM probes WHERE key IN ({placeholders})", keys)
        return {key: values for key, *values in rows}
    except sqlite3.Error:
        return {}


def write_probes(cache: sqlite3.Connection, entries: Mapping[bytes, Sequence[object]]) -> None:
    """Store `entries`, column values by key, and evict the oldest beyond `_MAX_ENTRIES`."""
    if not entries:
        return
    rows = [(key, *values) for key, values in entries.items()]
    with contextlib.suppress(sqlite3.Error), cache:
        cache.executemany(_INSERT_ROW, rows)
        cache.execute(
            f"DELETE FROM probes WHERE rowid <= (SELECT MAX(rowid) FROM probes) - {_MAX_ENTRIES}"
        )
