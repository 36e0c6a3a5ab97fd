"""The reference operations, with the forms that are faster on a CPU."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.ops.bucketed_attention import attend, plan_buckets
from raytrainer.ops.cpu.attention import attend_bucket, group_by_length
from raytrainer.ops.cpu.dropout import ByteDropout
from raytrainer.ops.cpu.spin_control import limit_spinning_under_contention
from raytrainer.ops.interface import Activation, Dropout, Norm
from raytrainer.ops.reference import ReferenceOps, get_probability


class CpuOps(ReferenceOps):
    """Operator overhead is low and padded rows cost as much as real ones, so it pads little."""

    is_launch_bound = False
    conv_chunk_frames = 256  # smaller chunks make the matrix products less efficient

    def manage_threads(self) -> AbstractContextManager[None]:
        return limit_spinning_under_contention()

    def round_up_rows(self, row_count: int) -> int:
        return row_count + -row_count % self._alignment

    def plan_attention(self, lengths: np.ndarray, row_count: int) -> Any:
        if padding := row_count - lengths.sum():
            lengths = np.append(lengths, padding)
        buckets = group_by_length(lengths.tolist())
        return plan_buckets(lengths, buckets, self._alignment, torch.float32)

    def attention(
        self, qkv: Tensor, plan: Any, gate: Tensor | None, bias: Any, dropout: Dropout | None
    ) -> Tensor:
        return attend(attend_bucket, qkv, plan, gate, bias, get_probability(dropout))

    def layer_norm(
        self, values: Tensor, norm: Norm, dtype: torch.dtype, activation: Activation | None = None
    ) -> Tensor:
        # The CPU kernel reads half-precision values directly, and computes in fp32.
        normalized = F.layer_norm(values, norm.weight.shape, *norm).to(dtype)
        return activation(normalized) if activation else normalized

    def weight_norm(self, direction: Tensor, magnitude: Tensor) -> Tensor:
        return torch._weight_norm(direction.contiguous(), magnitude[None], 1)

    @property
    def _alignment(self) -> int:
        """oneDNN compiles half-precision matrix products for each shape, so limit their shapes."""
        return 1 if self.dtype == torch.float32 else 16

    def _apply_dropout(self, values: Tensor, probability: float) -> Tensor:
        return ByteDropout.apply(values, probability)
