"""Attention on a CPU, where torch's fused kernel has no dropout and no bias gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raytrainer.ops.cpu.dropout import apply_keep_mask, sample_keep_mask

# Scores per head that take about as long as the fixed cost of one more bucket.
_CALL_COST_IN_SCORES = 3000
# A bucket has at most this many scores per head, unless it has one sequence. They then fit a cache.
_MAX_BUCKET_SCORES = 2**15
# Above this many frames, the attention weights are recomputed in the backward pass.
_MAX_SAVED_FRAMES = 600


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Indices, longest first. A sequence joins a bucket if its padding costs less than a call."""
    buckets: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padded_scores = lengths[buckets[-1][0]] ** 2 if buckets else 0
        if (
            not buckets
            or padded_scores - lengths[index] ** 2 > _CALL_COST_IN_SCORES
            or padded_scores * (len(buckets[-1]) + 1) > _MAX_BUCKET_SCORES
        ):
            buckets.append([])
        buckets[-1].append(index)
    return buckets


def attend_bucket(
    qkv: Tensor, key_mask: Tensor, gate: Tensor | None, bias: Tensor | None, probability: float
) -> Tensor:
    """Like `bucketed_attention.attend_bucket`, with an fp32 `key_mask`, `gate` and `bias`."""
    qkv = qkv.permute(2, 0, 3, 1, 4)  # [3, sequences, heads, length, head_dim]
    arguments = (qkv, key_mask, None if gate is None else gate.mT[..., None], bias, probability)
    if gate is None and not qkv.requires_grad and probability == 0:
        output = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], key_mask.to(qkv.dtype))
    elif qkv.shape[3] > _MAX_SAVED_FRAMES:
        output = checkpoint(_Attention.apply, *arguments, use_reentrant=False)
    else:
        output = _Attention.apply(*arguments)
    return output.transpose(1, 2).flatten(0, 1)


class _Attention(torch.autograd.Function):
    """The scores and their softmax are fp32. The other five products have the dtype of `qkv`."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, key_mask: Tensor, gate: Any, bias: Any, probability: float
    ) -> Tensor:
        qkv = qkv.flatten(1, 2)  # copies only if there are several sequences
        query, key = qkv[:2].float()
        scores = query.new_empty(len(key_mask), len(query) // len(key_mask), *2 * [key.shape[1]])
        if gate is None:
            scores.copy_(key_mask)
        else:
            torch.addcmul(key_mask, gate, bias, out=scores)
        ctx.scores_shape, ctx.scale = scores.shape, qkv.shape[-1] ** -0.5
        scores = scores.flatten(0, 1).baddbmm_(query, key.mT, alpha=ctx.scale)
        weights = torch.softmax(scores, -1, out=scores).to(qkv.dtype)
        keep_mask = sample_keep_mask(weights.shape, probability) if probability else None
        ctx.save_for_backward(qkv, weights, keep_mask, gate, bias)
        ctx.probability = probability
        kept = weights if keep_mask is None else apply_keep_mask(weights, keep_mask, probability)
        return torch.bmm(kept, qkv[2]).unflatten(0, ctx.scores_shape[:2])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        qkv, weights, keep_mask, gate, bias = ctx.saved_tensors
        query, key, value = qkv
        grad_output, grad_qkv = grad_output.flatten(0, 1), qkv.new_empty(qkv.shape)
        kept, grad_weights = weights, torch.bmm(grad_output, value.mT)
        if keep_mask is not None:
            kept = apply_keep_mask(weights, keep_mask, ctx.probability)
            grad_weights = apply_keep_mask(grad_weights, keep_mask, ctx.probability)
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        grad_qkv[0].baddbmm_(grad_scores, key, beta=0, alpha=ctx.scale)
        grad_qkv[1].baddbmm_(grad_scores.mT, query, beta=0, alpha=ctx.scale)
        torch.bmm(kept.mT, grad_output, out=grad_qkv[2])
        grad_qkv = grad_qkv.unflatten(1, ctx.scores_shape[:2])
        if gate is None:
            return grad_qkv, None, None, None, None
        grad_scores = grad_scores.view(ctx.scores_shape).float()
        grad_gate = (grad_scores * bias).sum(-1, keepdim=True)
        grad_bias = None
        if ctx.needs_input_grad[3]:
            grad_bias = (
                grad_scores.mul_(gate).sum(0) if len(gate) > 1 else grad_scores.mul_(gate)[0]
            )
        return grad_qkv, None, grad_gate, grad_bias, None
