"""The exceptions for expected failures. Their messages are shown to the user."""

from collections.abc import Sequence


class RaytrainerError(Exception):
    """The base class of raytrainer's exceptions."""


class InputError(RaytrainerError):
    """The user-specified config, data, model or storage path is invalid (exit status 2)."""


class MissingFileError(InputError):
    """A data source or an audio file does not exist."""


class StorageError(RaytrainerError):
    """Storage is full, denies access or is unreachable."""


class TrainingError(RaytrainerError):
    """Training failed with an error that a retry would not fix."""


class NonFiniteError(TrainingError):
    """The loss, the gradient or the weights contain NaN or Inf."""


class Interrupted(RaytrainerError):
    """Training stopped on request. Repeating the call resumes it."""

    def __str__(self) -> str:
        return super().__str__() or "Stopped. The same command resumes from the last checkpoint."


def format_error_list(heading: str, errors: Sequence[str], max_listed: int = 50) -> str:
    """Format `heading` and the first `max_listed` of `errors` as one message, one error per line.

    Reporting errors together lets the user fix them all before the next attempt.
    """
    lines = [f"{heading}:", *(f"  {error}" for error in errors[:max_listed])]
    if len(errors) > max_listed:
        lines.append(f"  ... and {len(errors) - max_listed} more")
    return "\n".join(lines)
