"""Packed attention in stock torch: one padded call for each bucket of similar lengths."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

# Padded scores per head that a GPU computes in about the time of another bucket's launches.
_LAUNCH_COST_IN_SCORES = 2**22
# A bucket's gated bias is kept for the backward pass up to this many scores per head.
_MAX_SAVED_SCORES = 2**22
MASK_ALIGNMENT = 16  # the memory-efficient kernel copies a mask whose rows are not aligned
# Not cuDNN's kernel, which compiles a plan for each new length.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class BucketPlan(NamedTuple):
    """`slots` are the rows of all buckets' [sequences, padded length] grids, concatenated."""

    row_of_slot: Tensor  # [slots]; a padding slot repeats its sequence's last row
    slot_of_row: Tensor  # [rows]
    key_masks: list[Tensor]  # per bucket [sequences, 1, 1, padded length]: 0, or -inf for padding


def plan_buckets(
    lengths: np.ndarray, buckets: list[list[int]], alignment: int, dtype: torch.dtype
) -> BucketPlan:
    """`buckets` has indices into `lengths`. Padded lengths are multiples of `alignment`."""
    starts = np.cumsum(lengths) - lengths
    row_grids, valid_grids = [], []
    for bucket in buckets:
        max_length = lengths[bucket].max()
        positions = np.arange(max_length + -max_length % alignment)
        row_grids.append(starts[bucket, None] + np.minimum(positions, lengths[bucket, None] - 1))
        valid_grids.append(positions < lengths[bucket, None])
    row_of_slot, is_valid = np.concatenate(row_grids, None), np.concatenate(valid_grids, None)
    slot_of_row = np.flatnonzero(is_valid)[np.argsort(row_of_slot[is_valid])]
    key_masks = [
        torch.tensor(np.where(valid, 0, -np.inf)[:, None, None], dtype=dtype)
        for valid in valid_grids
    ]
    return BucketPlan(torch.from_numpy(row_of_slot), torch.from_numpy(slot_of_row), key_masks)


def group_by_length(lengths: Sequence[int]) -> list[list[int]]:
    """Indices, longest first. A bucket grows while padding at most doubles its scores."""
    buckets: list[list[int]] = []
    budget = -math.inf
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if buckets:
            budget += 2 * lengths[index] ** 2 - lengths[buckets[-1][0]] ** 2
        if budget < 0:
            buckets.append([])
            budget = lengths[index] ** 2 + _LAUNCH_COST_IN_SCORES
        buckets[-1].append(index)
    return buckets


def attend(
    bucket_attention: Callable[..., Tensor],
    qkv: Tensor,
    plan: BucketPlan,
    gate: Tensor | None,
    biases: Any,
    probability: float,
) -> Tensor:
    """Implement `Ops.attention` with `bucket_attention`, typed like `attend_bucket`.

    `biases` has a [heads, length, length] tensor for each bucket.
    """
    qkv_buckets = _split_into_buckets(qkv, plan)
    gate_buckets = [] if gate is None else _split_into_buckets(gate, plan)
    outputs = []
    for index, (bucket, key_mask) in enumerate(zip(qkv_buckets, plan.key_masks, strict=True)):
        gated_bias = (None, None) if gate is None else (gate_buckets[index], biases[index])
        outputs.append(bucket_attention(bucket, key_mask, *gated_bias, probability))
    slots = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return slots.index_select(0, plan.slot_of_row)


def _split_into_buckets(values: Tensor, plan: BucketPlan) -> list[Tensor]:
    """[rows, ...] to [sequences, padded length, ...] for each bucket."""
    slots = _PadRows.apply(values, plan)
    sizes = [key_mask.numel() for key_mask in plan.key_masks]
    parts = slots.split(sizes) if len(sizes) > 1 else [slots]
    return [
        part.unflatten(0, (len(key_mask), -1))
        for part, key_mask in zip(parts, plan.key_masks, strict=True)
    ]


def attend_bucket(
    qkv: Tensor, key_mask: Tensor, gate: Tensor | None, bias: Tensor | None, probability: float
) -> Tensor:
    """[sequences, length, 3, heads, head_dim] to [sequences * length, heads, head_dim].

    `gate` [sequences, length, heads] times `bias` [heads, length, length] is added to the scores.
    """
    arguments = (qkv, key_mask, gate, bias, probability)
    if gate is not None and len(qkv) * qkv.shape[1] ** 2 > _MAX_SAVED_SCORES:
        return checkpoint(_call_sdpa, *arguments, use_reentrant=False)
    return _call_sdpa(*arguments)


def _call_sdpa(
    qkv: Tensor, key_mask: Tensor, gate: Tensor | None, bias: Tensor | None, probability: float
) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
    mask = key_mask if gate is None else _GatedMask.apply(key_mask, gate.mT[..., None], bias)
    with sdpa_kernel(_BACKENDS):
        output = F.scaled_dot_product_attention(query, key, value, mask, probability)
    return output.transpose(1, 2).flatten(0, 1)


class _PadRows(torch.autograd.Function):
    """Gathers rows into slots. Padding slots get no gradient, so the backward is a gather too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, plan: BucketPlan) -> Tensor:
        ctx.slot_of_row = plan.slot_of_row
        return values.index_select(0, plan.row_of_slot)

    @staticmethod
    def backward(ctx: Any, grad_slots: Tensor) -> tuple[Tensor, None]:
        return grad_slots.index_select(0, ctx.slot_of_row), None


class _GatedMask(torch.autograd.Function):
    """`key_mask + gate * bias` as a contiguous [sequences, heads, length, length] tensor."""

    @staticmethod
    def forward(ctx: Any, key_mask: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
        gate = gate.to(bias.dtype)
        ctx.save_for_backward(gate, bias)
        return torch.addcmul(key_mask, gate, bias, out=bias.new_empty(len(gate), *bias.shape))

    @staticmethod
    def backward(ctx: Any, grad_mask: Tensor) -> tuple[Tensor | None, ...]:
        gate, bias = ctx.saved_tensors
        grad_gate = (grad_mask * bias).sum(-1, keepdim=True, dtype=torch.float32)
        return None, grad_gate, (grad_mask * gate).sum(0) if ctx.needs_input_grad[2] else None
