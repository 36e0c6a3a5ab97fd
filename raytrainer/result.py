"""The return type of `raytrainer.train`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    """The metrics and output paths of a finished run."""

    metrics: dict[str, Any]
    """The content of `result.json`."""
    path: str
    """The run directory."""
    model_path: str
    """The transformers directory of the best model.

    For a cross-validation, it is the model of the fold with the best validation score.
    """
