"""The `data` keys that control how a corpus is read. Attribute docstrings become docs/config.md."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from raytrainer.config.section import OFF, Section
from raytrainer.config.types import CaseInsensitive, PathString

TimeUnit = Literal["seconds", "milliseconds", "samples"]
SplitName = CaseInsensitive[Literal["train", "valid", "test"]]

# In another corpus, these could select the wrong files, audio or rows without an error.
_UNEXPORTED_KEYS = {"root", "skip_bad", "first_channel"}


class ReadingConfig(Section):
    """Options for reading a corpus. `predict` and `evaluate` accept them too."""

    root: PathString | None = None
    """The base directory of audio paths and `{data_root}`. Default: the manifest's directory."""
    audio_column: str | None = None
    """The manifest column with the audio. Default: detected by name."""
    label_column: str | None = None
    """The column with the label, or `directory` for class directories. Default: detected."""
    speaker_column: str | None = None
    """The column with the speaker, or `off`. Default: detected by name."""
    split_column: str | None = None
    """The column with the split, or `off` to ignore all splits. Default: detected by content."""
    start_column: str | None = None
    """The column with the start time, or `off` to read entire files. Default: detected by name."""
    end_column: str | None = None
    """The column with the end time, or `off`. Default: detected by name."""
    channel_column: str | None = None
    """The column with the audio channel, or `off`. Default: detected by name."""
    first_channel: Annotated[int, Field(ge=0, le=1)] | None = None
    """The number of the first channel in that column, 0 or 1. Default: inferred from its values."""
    time_unit: CaseInsensitive[TimeUnit | None] = None
    """The unit of start and end times. Default: from the column names, or else seconds."""
    split_map: dict[str, SplitName | None] = Field(default_factory=dict)
    """Maps split names to `train`, `valid` or `test`, as in `{Test1: test}`. `null` drops one."""
    column_names: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the columns of a table that has no header row."""
    filename_pattern: str | None = None
    """A regular expression that is searched in each file name. Named groups become columns."""
    label_map: dict[str, str | None] = Field(default_factory=dict)
    """Renames or merges classes, as in `{exc: happy}`. A class mapped to `null` is dropped."""
    background: Annotated[str, Field(min_length=1)] = "neutral"
    """With `task: frame`, the label of frames that no event covers."""
    skip_bad: bool = False
    """Skip invalid clips, and list them in `skipped.txt` in the run directory."""
    _is_legacy: bool = PrivateAttr(False)

    @field_validator("filename_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groupindex:
                raise ValueError("should have a named group, as in (?P<label>[a-z]+)")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a valid regular expression: {error}") from None
        return pattern

    @field_validator("column_names", mode="before")
    @classmethod
    def _split_column_names(cls, names: Any) -> Any:
        return names.split(",") if isinstance(names, str) else names

    @property
    def is_legacy(self) -> bool:
        """Whether to read and split as before format 3, to resume a run that started then."""
        return self._is_legacy

    def as_legacy(self) -> Self:
        legacy = self.model_copy()
        legacy._is_legacy = True
        return legacy

    def dump_exported_settings(self) -> dict[str, Any]:
        """Return the settings that an exported model applies to the corpora that it reads.

        `off` is omitted, and so is a `time_unit` that is not tied to a named column: neither has
        a column whose absence would show that the setting does not fit another corpus.
        """
        keys = ReadingConfig.model_fields.keys() - _UNEXPORTED_KEYS
        if self.start_column in (None, OFF):
            keys -= {"time_unit"}
        values = self.model_dump(include=keys, exclude_none=True)
        return {
            key: value
            for key, value in values.items()
            if not (key.endswith("_column") and value == OFF)
        }
