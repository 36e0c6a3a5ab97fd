"""Classification heads over the parameters of transformers' classifiers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raytrainer.models.batch import PackedBatch


class Head(ABC):
    """Mixes the encoder's layers, pools frames into outputs, and classifies each output."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def mix_layers(self, states: Sequence[Tensor]) -> Tensor:
        """The layers' [rows, hidden] states to their learned weighted mean."""
        if not self._network.config.use_weighted_layer_sum:
            return states[0]
        stacked = torch.stack(list(states))
        return torch.tensordot(self._network.layer_weights.softmax(0), stacked, 1)

    @abstractmethod
    def count_outputs(self, frame_count: int) -> int:
        """Return how many rows of logits a clip with `frame_count` output frames has."""

    @abstractmethod
    def pool(self, states: Tensor, batch: PackedBatch) -> Tensor:
        """[rows, ...] to [outputs, ...]. It is linear, so it commutes with `mix_layers`."""

    @abstractmethod
    def classify(self, pooled: Tensor) -> Tensor:
        """[outputs, hidden] to [outputs, labels] logits."""


class UtteranceHead(Head):
    """transformers' `ForSequenceClassification`: one output per clip, from the mean frame."""

    def count_outputs(self, frame_count: int) -> int:
        return 1

    def pool(self, states: Tensor, batch: PackedBatch) -> Tensor:
        # Every second segment is a gap between clips. `unsafe` skips a synchronizing check.
        return torch.segment_reduce(
            states, "mean", offsets=batch.output_bounds, unsafe=True, initial=0
        )[::2]

    def classify(self, pooled: Tensor) -> Tensor:
        return self._network.classifier(self._network.projector(pooled))


class FrameHead(Head):
    """transformers' `ForAudioFrameClassification`: one output per frame."""

    def count_outputs(self, frame_count: int) -> int:
        return frame_count

    def pool(self, states: Tensor, batch: PackedBatch) -> Tensor:
        starts, stops = batch.output_ranges.T
        if (starts[1:] == stops[:-1]).all():
            return states[starts[0] : stops[-1]]
        return torch.cat([states[start:stop] for start, stop in batch.output_ranges])

    def classify(self, pooled: Tensor) -> Tensor:
        return self._network.classifier(pooled)


def create_head(network: Any) -> Head:
    return UtteranceHead(network) if hasattr(network, "projector") else FrameHead(network)
