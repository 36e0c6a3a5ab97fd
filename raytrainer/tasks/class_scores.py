"""The `scores` of a prediction row, in a tenth of the memory of a dict."""

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np


class ClassScores(Mapping[str, float]):
    """A read-only mapping from each label to its score.

    Attributes:
        label_to_index: Each label's index in `array`. All rows of a model share one instance.
        array: [labels] scores.
    """

    __slots__ = ("array", "label_to_index")

    def __init__(self, label_to_index: Mapping[str, int], array: np.ndarray) -> None:
        self.label_to_index = label_to_index
        self.array = array

    def __getitem__(self, label: str) -> float:
        return float(self.array[self.label_to_index[label]])

    def __iter__(self) -> Iterator[str]:
        return iter(self.label_to_index)

    def __len__(self) -> int:
        return len(self.label_to_index)

    def __repr__(self) -> str:
        return f"ClassScores({self.to_dict()})"

    # The inherited `items` and `values` convert one NumPy scalar at a time, which is slower.
    def items(self) -> ItemsView[str, float]:
        return self.to_dict().items()

    def values(self) -> ValuesView[float]:
        return self.to_dict().values()

    def to_dict(self) -> dict[str, float]:
        scores = self.array.tolist()
        return {label: scores[index] for label, index in self.label_to_index.items()}


def to_plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return the prediction `row` with only JSON-serializable values, for the public API."""
    return {
        key: value.to_dict() if isinstance(value, ClassScores) else value
        for key, value in row.items()
    }
