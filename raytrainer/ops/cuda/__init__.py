"""The fused operations: Triton kernels, with transformer layers replayed as CUDA graphs.

On a CPU they run in Triton's interpreter, which needs TRITON_INTERPRET=1 before Python starts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.ops.cuda import attention
from raytrainer.ops.cuda.dropout import FusedDropout
from raytrainer.ops.cuda.gate import FusedGate
from raytrainer.ops.cuda.graphs import GraphLayerRunner
from raytrainer.ops.cuda.norm import FusedNorm
from raytrainer.ops.interface import (
    Activation,
    BiasTable,
    Dropout,
    Gate,
    LayerFunction,
    LayerRunner,
    Norm,
)
from raytrainer.ops.reference import ReferenceOps
from raytrainer.ops.weight_cache import WeightCache

_ROW_COUNTS_PER_OCTAVE = 8  # padding then adds at most an eighth
_MIN_ROW_STEP = 128


class FusedOps(ReferenceOps):
    """Implements `Ops`. An activation other than `F.gelu` runs as a separate operator."""

    name = "fused"

    def round_up_rows(self, row_count: int) -> int:
        step = max(2 ** (row_count.bit_length() - 1) // _ROW_COUNTS_PER_OCTAVE, _MIN_ROW_STEP)
        return row_count + -row_count % step

    def plan_attention(self, lengths: np.ndarray, row_count: int) -> Any:
        return attention.plan_tiles(lengths, row_count)

    def prepare_position_bias(self, get_table: BiasTable, max_distance: int, plan: Any) -> Any:
        return get_table(attention.get_table_radius(max_distance))

    def attention(
        self, qkv: Tensor, plan: Any, gate: Tensor | None, bias: Any, dropout: Dropout | None
    ) -> Tensor:
        return attention.FusedAttention.apply(qkv, plan, gate, bias, dropout)

    def compute_gate(self, hidden_states: Tensor, gate: Gate) -> Tensor:
        return FusedGate.apply(hidden_states, *gate)

    def layer_norm(
        self, values: Tensor, norm: Norm, dtype: torch.dtype, activation: Activation | None = None
    ) -> Tensor:
        has_gelu = activation is F.gelu
        _, normalized = FusedNorm.apply(values, None, None, *norm, has_gelu, dtype)
        return activation(normalized) if activation and not has_gelu else normalized

    def dropout(
        self, values: Tensor, dropout: Dropout | None, activation: Activation | None = None
    ) -> Tensor:
        has_gelu = activation is F.gelu
        values = activation(values) if activation and not has_gelu else values
        return (
            FusedDropout.apply(values, None, dropout, has_gelu) if dropout or has_gelu else values
        )

    def add_dropout(self, residual: Tensor, branch: Tensor, dropout: Dropout | None) -> Tensor:
        return FusedDropout.apply(branch, residual, dropout, False)

    def add_dropout_norm(
        self,
        residual: Tensor,
        branch: Tensor,
        dropout: Dropout | None,
        norm: Norm,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        return FusedNorm.apply(residual, branch, dropout, *norm, False, dtype)

    def create_layer_runner(
        self, layer: LayerFunction, weights: Sequence[WeightCache], recompute: bool
    ) -> LayerRunner:
        return GraphLayerRunner(layer, weights, recompute, self.round_up_rows)
