"""One transformer layer at one row count, as functions between static tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from raytrainer.ops.cuda.capture import Replay
from raytrainer.ops.interface import LayerInputs
from raytrainer.ops.weight_cache import WeightCache, copy_tensors

_INPUT, _BIAS = "input", "position_bias"  # differentiated besides the weights


class LayerBuffers(NamedTuple):
    input: Tensor  # [rows, hidden]
    output: Tensor  # [rows, hidden]
    grad_states: Tensor  # [rows, hidden]: the output's gradient, replaced by the input's
    shared_inputs: LayerInputs
    parameter_gradients: list[Tensor]  # the parameters' `.grad` are aliases of these
    weight_gradients: dict[str, Tensor]  # views of `parameter_gradients`


class CapturedLayer:
    """`run_forward` and `run_backward` are captured as CUDA graphs."""

    forward_graph: Replay
    backward_graph: Replay

    def __init__(
        self,
        layer: Callable[[dict[str, Tensor], Tensor, LayerInputs], Tensor],
        cache: WeightCache,
        buffers: LayerBuffers,
        input_needs_grad: bool,
    ) -> None:
        self._layer, self._weights, self._buffers = layer, cache.tensors, buffers
        self.parameters = [flat.parameter for flat in cache.trainable]
        # The static destination of each gradient that the backward graph computes.
        self.gradients = dict(buffers.weight_gradients)
        if input_needs_grad:
            self.gradients[_INPUT] = buffers.grad_states
        bias = buffers.shared_inputs.position_bias
        if bias is not None and bias.requires_grad:
            self.gradients[_BIAS] = torch.empty_like(bias)
        self._autograd_graph: tuple[Tensor, list[Tensor]] | None = None

    def warm_up(self) -> None:
        """Launch every kernel once, without writing to a static tensor."""
        self._compute_output()
        if self.gradients:
            self._compute_gradients()

    def run_forward(self) -> None:
        self._buffers.output.copy_(self._compute_output())

    def run_backward(self) -> None:
        copy_tensors(zip(self.gradients.values(), self._compute_gradients(), strict=True))

    def replay_forward(self, hidden_states: Tensor) -> Tensor:
        _copy_unless_aliased(self._buffers.input, hidden_states)
        self.forward_graph()
        return self._buffers.output.data

    def replay_backward(self, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input, the position bias and each of `self.parameters`."""
        _copy_unless_aliased(self._buffers.grad_states, grad_output)
        static_gradients = self._buffers.parameter_gradients
        # Gradient accumulation: the replay overwrites what earlier microbatches left in `.grad`.
        accumulated = [None if p.grad is None else p.grad.clone() for p in self.parameters]
        self.backward_graph()
        for parameter, static, gradient in zip(
            self.parameters, static_gradients, accumulated, strict=True
        ):
            if gradient is not None:
                static += gradient
                parameter.grad = None
        results = (self.gradients.get(_INPUT), self.gradients.get(_BIAS), *static_gradients)
        # Autograd adopts a fresh alias as `.grad`, and would copy a tensor that has other owners.
        return tuple(None if result is None else result.data for result in results)

    @torch.enable_grad()
    def _compute_output(self) -> Tensor:
        shared = self._buffers.shared_inputs
        sources = {**self._weights, _INPUT: self._buffers.input, _BIAS: shared.position_bias}
        leaves = {name: sources[name].data.requires_grad_() for name in self.gradients}
        tensors = sources | leaves
        shared = shared._replace(position_bias=tensors.pop(_BIAS))
        output = self._layer(tensors, tensors.pop(_INPUT), shared)
        self._autograd_graph = (output, list(leaves.values())) if leaves else None
        return output.detach()

    def _compute_gradients(self) -> tuple[Tensor, ...]:
        assert self._autograd_graph
        (output, leaves), self._autograd_graph = self._autograd_graph, None
        return torch.autograd.grad(output, leaves, self._buffers.grad_states)


def _copy_unless_aliased(destination: Tensor, source: Tensor) -> None:
    if destination.data_ptr() != source.data_ptr():
        destination.copy_(source)
