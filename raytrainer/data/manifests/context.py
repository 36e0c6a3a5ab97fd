"""The state that all readers share: the options, and the report of how the sources were read."""

from collections.abc import Collection
from dataclasses import dataclass, field

from raytrainer.config import ReadingConfig
from raytrainer.data.audio.decoding import AUDIO_SUFFIXES, LEGACY_AUDIO_SUFFIXES
from raytrainer.errors import InputError

_MAX_LISTED_NAMES = 8


class MissingColumnError(InputError):
    """A manifest lacks a required column, or nothing in it matches the option `key`."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


@dataclass
class ReadingReport:
    """What was used and ignored, over all the sources of one command."""

    subjects_by_message: dict[str, list[str]] = field(default_factory=dict)
    has_ignored_input: bool = False
    # An option that names a column must match in some source, but not in all of them.
    used_keys: set[str] = field(default_factory=set)
    errors_by_unused_key: dict[str, str] = field(default_factory=dict)
    split_origin: str = ""  # what the latest source's split names were read from
    first_channel: int | None = None  # the numbering that an earlier manifest's values imply

    def add_line(self, subject: object, message: str) -> None:
        self.subjects_by_message.setdefault(message, []).append(str(subject))

    def add_ignored(self, subject: object, description: str) -> None:
        self.has_ignored_input = True
        self.add_line(subject, f"ignored {description}")

    def format_lines(self) -> list[str]:
        """Return one line per message, so that a thousand shards do not take a thousand lines."""
        return [
            f"{format_names(dict.fromkeys(subjects), limit=3, quote='')}: {message}"
            for message, subjects in self.subjects_by_message.items()
        ]

    def require_used_keys(self) -> None:
        """Raise `MissingColumnError` for an option that matched in none of the sources."""
        for key, message in self.errors_by_unused_key.items():
            if key not in self.used_keys:
                raise MissingColumnError(message, key)


@dataclass(frozen=True)
class ReadContext:
    """The arguments of `read_rows`, which every reader needs."""

    options: ReadingConfig
    labelled: bool
    has_events: bool = False
    report: ReadingReport = field(default_factory=ReadingReport)

    @property
    def is_legacy(self) -> bool:
        """Whether to produce the rows of version 0.2.0, which a stored run's hash covers."""
        return self.options.is_legacy

    @property
    def audio_suffixes(self) -> tuple[str, ...]:
        return LEGACY_AUDIO_SUFFIXES if self.is_legacy else AUDIO_SUFFIXES


def format_names(names: Collection[str], limit: int = _MAX_LISTED_NAMES, quote: str = "'") -> str:
    """Return the first `limit` of `names` for a message, and the number of the others."""
    text = ", ".join(f"{quote}{name[:200]}{quote}" for name in list(names)[:limit])
    return f"{text} and {len(names) - limit:,} more" if len(names) > limit else text
