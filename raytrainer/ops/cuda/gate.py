"""WavLM's gate on the position bias, in one kernel for each direction.

With `first, second = sigmoid(sums of four outputs of a linear layer)`, the gate is
`first * (second * scale - 1) + 2`. Summing the layer's weights in fours gives the same sums.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 64


class FusedGate(torch.autograd.Function):
    """See `Ops.compute_gate`. The result is fp32."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensor:
        row_count, head_count, head_dim = states.shape
        inputs = (states.contiguous(), weight, bias, scale)
        gate = scale.new_empty(row_count, head_count)
        ctx.grid = (triton.cdiv(row_count, _ROWS), head_count)
        ctx.constants = (row_count, head_count, head_dim, triton.next_power_of_2(head_dim), _ROWS)
        _gate_forward[ctx.grid](*inputs, gate, *ctx.constants)
        ctx.save_for_backward(*inputs)
        return gate

    @staticmethod
    def backward(ctx: Any, grad_gate: Tensor) -> tuple[Tensor, ...]:
        states, weight, _, scale = inputs = ctx.saved_tensors
        grad_states, head_dim = torch.empty_like(states), states.shape[2]
        # For each of the two sums: the gradients of its weights, its bias, and `scale`.
        partial_sums = scale.new_empty(*ctx.grid, 2, head_dim + 2)
        _gate_backward[ctx.grid](
            *inputs, grad_gate.contiguous(), grad_states, partial_sums, *ctx.constants
        )
        by_head = partial_sums.sum(0)
        by_output = by_head.sum(0)[:, None].expand(-1, 4, -1).to(weight.dtype).flatten(0, 1)
        grad_weight, grad_bias = by_output[:, :head_dim], by_output[:, head_dim]
        grad_scale = by_head[:, 0, -1].contiguous().view(scale.shape)
        return grad_states, grad_weight.contiguous(), grad_bias.contiguous(), grad_scale


@triton.jit(do_not_specialize=["row_count"])
def _gate_forward(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    gate: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slots, is_valid, offsets, mask = _locate_head(row_count, HEADS, HEAD_DIM, COLUMNS, ROWS)
    block = tl.load(states + offsets, mask, 0).to(tl.float32)
    first, _ = _compute_sigmoid(block, weight, bias, 0, HEAD_DIM, COLUMNS)
    second, _ = _compute_sigmoid(block, weight, bias, 1, HEAD_DIM, COLUMNS)
    tl.store(gate + slots, first * (second * tl.load(scale + tl.program_id(1)) - 1) + 2, is_valid)


@triton.jit(do_not_specialize=["row_count"])
def _gate_backward(
    states: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    grad_gate: tl.tensor,
    grad_states: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    slots, is_valid, offsets, mask = _locate_head(row_count, HEADS, HEAD_DIM, COLUMNS, ROWS)
    block = tl.load(states + offsets, mask, 0).to(tl.float32)
    first, first_weight = _compute_sigmoid(block, weight, bias, 0, HEAD_DIM, COLUMNS)
    second, second_weight = _compute_sigmoid(block, weight, bias, 1, HEAD_DIM, COLUMNS)
    head_scale = tl.load(scale + tl.program_id(1))
    gradient = tl.load(grad_gate + slots, is_valid, 0) * first
    grad_first = (gradient * (1 - first) * (second * head_scale - 1))[:, None]
    grad_second = (gradient * second * (1 - second) * head_scale)[:, None]
    tl.store(grad_states + offsets, grad_first * first_weight + grad_second * second_weight, mask)
    columns = tl.arange(0, COLUMNS)
    partial_sums += (tl.program_id(0) * HEADS + tl.program_id(1)) * 2 * (HEAD_DIM + 2)
    for index in tl.static_range(2):
        grad_sum = grad_second if index else grad_first
        destination = partial_sums + index * (HEAD_DIM + 2)
        tl.store(destination + columns, tl.sum(grad_sum * block, 0), columns < HEAD_DIM)
        tl.store(destination + HEAD_DIM, tl.sum(grad_sum))
        tl.store(destination + HEAD_DIM + 1, tl.sum(gradient * second))


@triton.jit
def _locate_head(
    row_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple:
    """Return this program's offsets and masks, in a [rows, heads] tensor and in the states."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    slots, is_valid = rows.to(tl.int64) * HEADS + tl.program_id(1), rows < row_count
    offsets = slots[:, None] * HEAD_DIM + columns
    return slots, is_valid, offsets, is_valid[:, None] & (columns < HEAD_DIM)


@triton.jit
def _compute_sigmoid(
    block: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    INDEX: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return the [ROWS] sigmoid of sum `INDEX`, and that sum's [1, COLUMNS] weights."""
    outputs, columns = 4 * INDEX + tl.arange(0, 4), tl.arange(0, COLUMNS)[None, :]
    weights = tl.load(weight + outputs[:, None] * HEAD_DIM + columns, columns < HEAD_DIM, 0)
    summed_weights = tl.sum(weights.to(tl.float32), 0)[None, :]
    summed_bias = tl.sum(tl.load(bias + outputs).to(tl.float32))
    return tl.sigmoid(tl.sum(block * summed_weights, 1) + summed_bias), summed_weights
