"""Files on a local disk or in S3."""

from raytrainer.storage.path import FileStat, StoragePath, get_cache_directory

__all__ = ["FileStat", "StoragePath", "get_cache_directory"]
