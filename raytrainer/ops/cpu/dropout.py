"""Dropout from one random byte per element. torch's CPU kernel draws a double for each."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BYTE_VALUES = 256
_CHUNK_SIZE = 2**21


def sample_keep_mask(shape: torch.Size, probability: float) -> Tensor:
    """Return a uint8 tensor that is 0 with `probability`, and otherwise 1."""
    draws, pool = torch.empty(shape, dtype=torch.uint8), _get_random_pool()
    # The XOR of two slices of the pool is much faster than a generator. torch picks the offsets,
    # so manual_seed and gradient checkpointing reproduce a mask.
    for chunk in draws.view(-1).split(_CHUNK_SIZE):
        offset, gap = torch.randint(1, _CHUNK_SIZE, (2,)).tolist()
        first, second = (pool[start : start + len(chunk)] for start in (offset, offset + gap))
        torch.bitwise_xor(first, second, out=chunk)
    # Each column's threshold is rounded up or down at random, which keeps the probability exact.
    thresholds = probability * _BYTE_VALUES + torch.rand(shape[-1])
    return torch.ge(draws, thresholds.clamp(max=_BYTE_VALUES - 1).byte(), out=draws)


def apply_keep_mask(values: Tensor, keep_mask: Tensor, probability: float) -> Tensor:
    result, scale = keep_mask.to(values.dtype), 1 / (1 - probability)
    # addcmul multiplies three factors in one pass over memory, and scales in full precision.
    return torch.addcmul(values.new_zeros(()), values, result, value=scale, out=result)


@cache
def _get_random_pool() -> Tensor:
    return torch.from_numpy(np.random.SFC64(0).random_raw(3 * _CHUNK_SIZE // 8).view(np.uint8))


class ByteDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, probability: float) -> Tensor:
        keep_mask, ctx.probability = sample_keep_mask(values.shape, probability), probability
        ctx.save_for_backward(keep_mask)
        return apply_keep_mask(values, keep_mask, probability)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return apply_keep_mask(grad_output, ctx.saved_tensors[0], ctx.probability), None
