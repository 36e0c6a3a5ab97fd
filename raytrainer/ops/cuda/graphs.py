"""Transformer layers replayed as CUDA graphs: a forward and a backward graph for each layer.

A layer is the unit, so that LayerDrop can skip it and DDP can reduce its gradients while earlier
layers still compute. Graphs are captured once for each padded row count. All of them share one
memory pool and one set of static buffers, sized for the largest row count.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrainer.ops.cuda.capture import GraphRecorder
from raytrainer.ops.cuda.captured_layer import CapturedLayer, LayerBuffers
from raytrainer.ops.interface import LayerFunction, LayerInputs
from raytrainer.ops.layer_runner import EagerLayerRunner
from raytrainer.ops.weight_cache import WeightCache, refresh_weights

_CAPACITY_HEADROOM = 1.25  # growing discards all graphs, so grow by more than is needed


class _CapturedStack(NamedTuple):
    """All layers' graphs for one row count."""

    inputs: LayerInputs  # static
    layers: list[CapturedLayer]


class GraphLayerRunner:
    """Implements `LayerRunner`. Each forward pass invalidates the outputs of the previous one.

    Without gradients, layers run eagerly: inference batches are large enough to hide launches.
    """

    def __init__(
        self,
        layer: LayerFunction,
        weights: Sequence[WeightCache],
        recompute: bool,
        round_up_rows: Callable[[int], int],
    ) -> None:
        self._eager = EagerLayerRunner(layer, weights, recompute=False)
        if recompute:  # the fused dropout does not use torch's generator
            layer = partial(checkpoint, layer, use_reentrant=False, preserve_rng_state=False)
        self._layer, self._weights, self._round_up_rows = layer, weights, round_up_rows
        self._recorder = GraphRecorder()
        self._weight_gradients: list[tuple[list[Tensor], dict[str, Tensor]]] = []
        # Layer i reads buffer i and writes buffer i + 1. The last buffer is for their gradients.
        self._state_buffers: list[Tensor] = []
        self._stacks: dict[tuple[Any, ...], _CapturedStack] = {}
        self.capacity = 0  # rows
        self.capture_count = 0  # of whole stacks
        self.pass_count = 0

    def __call__(
        self, hidden_states: Tensor, inputs: LayerInputs, dropped_layers: frozenset[int]
    ) -> list[Tensor]:
        if not torch.is_grad_enabled():
            return self._eager(hidden_states, inputs, dropped_layers)
        refresh_weights(self._weights, dropped_layers)
        if len(hidden_states) > self.capacity:
            self._grow_buffers(hidden_states, inputs)
        stack = self._get_stack(len(hidden_states), hidden_states.requires_grad, inputs)
        for static, current in zip(stack.inputs, inputs, strict=True):
            if static is not None and current is not None:
                static.data.copy_(current.data)
        self.pass_count += 1
        states, bias = [hidden_states], inputs.position_bias
        for index, layer in enumerate(stack.layers):
            if index in dropped_layers:
                states.append(states[-1])
            else:
                states.append(_ReplayLayer.apply(self, layer, states[-1], bias, *layer.parameters))
        return states

    def _grow_buffers(self, hidden_states: Tensor, inputs: LayerInputs) -> None:
        """Start again with larger buffers. Smaller graphs reuse the memory of the first capture."""
        self._stacks, self._state_buffers = {}, []
        self._recorder.reset(hidden_states.device)
        self._weight_gradients = self._weight_gradients or [
            cache.allocate_gradients() for cache in self._weights
        ]
        self.capacity = self._round_up_rows(round(len(hidden_states) * _CAPACITY_HEADROOM))
        shape = (self.capacity, hidden_states.shape[1])
        self._state_buffers = [
            hidden_states.new_zeros(shape) for _ in range(len(self._weights) + 2)
        ]
        self._get_stack(self.capacity, hidden_states.requires_grad, inputs)

    def _get_stack(
        self, row_count: int, input_needs_grad: bool, inputs: LayerInputs
    ) -> _CapturedStack:
        signature = (None if tensor is None else tensor.requires_grad for tensor in inputs)
        key = (row_count, input_needs_grad, *signature)
        if key not in self._stacks:
            stack = self._build_stack(row_count, input_needs_grad, inputs)
            self._capture(stack.layers)
            self._stacks[key] = stack
        return self._stacks[key]

    def _build_stack(
        self, row_count: int, input_needs_grad: bool, example: LayerInputs
    ) -> _CapturedStack:
        plan, bias, seed = example
        inputs = LayerInputs(
            plan.new_zeros(1 + row_count, *plan.shape[1:]),  # see `plan_tiles`
            None if bias is None else torch.zeros_like(bias).requires_grad_(bias.requires_grad),
            None if seed is None else torch.zeros_like(seed),
        )
        *states, grad_states = (buffer[:row_count] for buffer in self._state_buffers)
        layers = []
        for index, cache in enumerate(self._weights):
            buffers = LayerBuffers(
                states[index],
                states[index + 1],
                grad_states,
                inputs,
                *self._weight_gradients[index],
            )
            layers.append(
                CapturedLayer(partial(self._layer, index), cache, buffers, input_needs_grad)
            )
            input_needs_grad = bool(layers[-1].gradients)
        return _CapturedStack(inputs, layers)

    def _capture(self, layers: list[CapturedLayer]) -> None:
        with self._recorder.use_capture_stream():
            # Compiling a kernel or allocating a cuBLAS workspace is not possible in a capture.
            for layer in {tuple(layer.gradients): layer for layer in layers}.values():
                layer.warm_up()
            # In the order of execution, so that the pool reuses memory only after its last use.
            for layer in layers:
                layer.forward_graph = self._recorder.capture(layer.run_forward)
            for layer in reversed(layers):
                if layer.gradients:
                    layer.backward_graph = self._recorder.capture(layer.run_backward)
        self.capture_count += 1


class _ReplayLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, runner: GraphLayerRunner, layer: CapturedLayer, hidden_states: Tensor, *_: Any
    ) -> Tensor:
        ctx.runner, ctx.layer, ctx.pass_count = runner, layer, runner.pass_count
        return layer.replay_forward(hidden_states)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pass_count != ctx.runner.pass_count:
            raise RuntimeError(
                "With model.kernels=fused, call backward before the next forward pass, "
                "which overwrites the saved activations."
            )
        return None, None, *ctx.layer.replay_backward(grad_output)
