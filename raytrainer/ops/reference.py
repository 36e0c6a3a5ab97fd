"""The operations in stock torch, batched for a GPU. Other implementations are tested against it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.ops.bucketed_attention import (
    MASK_ALIGNMENT,
    attend,
    attend_bucket,
    group_by_length,
    plan_buckets,
)
from raytrainer.ops.interface import (
    Activation,
    BiasTable,
    Dropout,
    Gate,
    LayerFunction,
    LayerRunner,
    Norm,
)
from raytrainer.ops.layer_runner import EagerLayerRunner
from raytrainer.ops.weight_cache import WeightCache


class ReferenceOps:
    """Implements `Ops`, where the methods are documented."""

    name = "reference"
    is_launch_bound = True
    conv_chunk_frames = 4096  # the first conv layer's output then takes about 1 GB in fp32

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def manage_threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def round_up_rows(self, row_count: int) -> int:
        return row_count

    def plan_attention(self, lengths: np.ndarray, row_count: int) -> Any:
        buckets = group_by_length(lengths.tolist())
        return plan_buckets(lengths, buckets, MASK_ALIGNMENT, self.dtype)

    def prepare_position_bias(self, get_table: BiasTable, max_distance: int, plan: Any) -> Any:
        lengths = [key_mask.shape[-1] for key_mask in plan.key_masks]
        radius = max(lengths) - 1
        table, dtype = get_table(radius), plan.key_masks[0].dtype
        return [  # [heads, length, length] for each bucket
            table[:, radius - length + 1 : radius + length].unfold(1, length, 1).flip(1).to(dtype)
            for length in lengths
        ]

    def attention(
        self, qkv: Tensor, plan: Any, gate: Tensor | None, bias: Any, dropout: Dropout | None
    ) -> Tensor:
        return attend(attend_bucket, qkv, plan, gate, bias, get_probability(dropout))

    def compute_gate(self, hidden_states: Tensor, gate: Gate) -> Tensor:
        projected = F.linear(hidden_states, gate.weight, gate.bias)  # [rows, heads, 8]
        return _Gate.apply(projected.unflatten(-1, (2, 4)), gate.scale.view(-1))

    def layer_norm(
        self, values: Tensor, norm: Norm, dtype: torch.dtype, activation: Activation | None = None
    ) -> Tensor:
        normalized = F.layer_norm(values.float(), norm.weight.shape, *norm).to(dtype)
        return activation(normalized) if activation else normalized

    def weight_norm(self, direction: Tensor, magnitude: Tensor) -> Tensor:
        # torch's own GPU kernel launches one block for each column, and takes 1.5 ms a step.
        return direction * (magnitude * direction.square().sum(0).rsqrt())

    def dropout(
        self, values: Tensor, dropout: Dropout | None, activation: Activation | None = None
    ) -> Tensor:
        values = activation(values) if activation else values
        return self._apply_dropout(values, dropout.probability) if dropout else values

    def add_dropout(self, residual: Tensor, branch: Tensor, dropout: Dropout | None) -> Tensor:
        return residual + self.dropout(branch, dropout)

    def add_dropout_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        dropout: Dropout | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total = self.add_dropout(residual, branch, dropout)
        return total, self.layer_norm(total, norm, dtype)

    def create_layer_runner(
        self, layer: LayerFunction, weights: Sequence[WeightCache], recompute: bool
    ) -> LayerRunner:
        return EagerLayerRunner(layer, weights, recompute)

    def _apply_dropout(self, values: Tensor, probability: float) -> Tensor:
        return F.dropout(values, probability)


def get_probability(dropout: Dropout | None) -> float:
    return dropout.probability if dropout else 0.0


class _Gate(torch.autograd.Function):
    """`first * (second * scale - 1) + 2`, in fewer launches than autograd would make.

    `first` and `second` are the sigmoids of the two sums of [rows, heads, 2, 4] `projected`.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, scale: Tensor) -> Tensor:
        sigmoids = projected.sum(-1, dtype=torch.float32).sigmoid_()
        first, second = sigmoids.unbind(-1)
        product, ctx.dtype = first * second, projected.dtype
        ctx.save_for_backward(sigmoids, product, scale)
        return torch.addcmul(2 - first, product, scale)

    @staticmethod
    def backward(ctx: Any, grad_gate: Tensor) -> tuple[Tensor, Tensor]:
        sigmoids, product, scale = ctx.saved_tensors
        grad_scale = grad_gate * product
        # Each sigmoid times its gradient. The factor (1 - sigmoid) then gives its input's.
        weighted = torch.empty_like(sigmoids)
        torch.mul(grad_scale, scale, out=weighted[..., 1])
        torch.addcmul(weighted[..., 1], grad_gate, sigmoids[..., 0], value=-1, out=weighted[..., 0])
        grad_projected = sigmoids.new_empty(*sigmoids.shape, 4, dtype=ctx.dtype)
        weighted = weighted[..., None].expand_as(grad_projected)
        torch.addcmul(weighted, weighted, sigmoids[..., None], value=-1, out=grad_projected)
        return grad_projected, grad_scale.sum(0)
