"""Runs a stack of transformer layers one operator at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrainer.ops.interface import LayerFunction, LayerInputs
from raytrainer.ops.weight_cache import WeightCache, refresh_weights


class EagerLayerRunner:
    """Implements `LayerRunner`."""

    def __init__(
        self, layer: LayerFunction, weights: Sequence[WeightCache], recompute: bool
    ) -> None:
        self._layer, self._weights, self._recompute = layer, weights, recompute

    def __call__(
        self, hidden_states: Tensor, inputs: LayerInputs, dropped_layers: frozenset[int]
    ) -> list[Tensor]:
        refresh_weights(self._weights, dropped_layers)
        states = [hidden_states]
        for index in range(len(self._weights)):
            is_dropped = index in dropped_layers
            states.append(states[-1] if is_dropped else self._run_layer(index, states[-1], inputs))
        return states

    def _run_layer(self, index: int, hidden_states: Tensor, inputs: LayerInputs) -> Tensor:
        arguments = (index, self._weights[index].attach(), hidden_states, inputs)
        if self._recompute and torch.is_grad_enabled():
            return checkpoint(self._layer, *arguments, use_reentrant=False)
        return self._layer(*arguments)
