"""Fine-tune WavLM, wav2vec2 and HuBERT to classify speech, from a laptop to a Ray cluster."""

# This module imports nothing until it is used, so that the command line can handle Ctrl-C first.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from raytrainer.api import check, compare, doctor, load, train
    from raytrainer.config import Config
    from raytrainer.errors import (
        InputError,
        Interrupted,
        RaytrainerError,
        StorageError,
        TrainingError,
    )
    from raytrainer.result import Result

__version__ = "0.2.0"
__all__ = [
    "Config",
    "InputError",
    "Interrupted",
    "RaytrainerError",
    "Result",
    "StorageError",
    "TrainingError",
    "check",
    "compare",
    "doctor",
    "load",
    "train",
]


def __getattr__(name: str) -> object:
    """Import the public object `name` on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from raytrainer import api, errors

    return getattr(errors if hasattr(errors, name) else api, name)  # `api` imports the rest


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
