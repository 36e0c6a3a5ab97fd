"""The errors of reading one audio file."""


class AudioDecodeError(Exception):
    """Audio cannot be decoded. Callers prefix the message, such as "is empty", with the path."""


class AudioNotFoundError(AudioDecodeError):
    """The audio file, or its row in a Parquet shard, does not exist."""

    def __init__(self, message: str = "does not exist") -> None:
        super().__init__(message)
