"""`gelu(layer_norm(values + dropout(branch)))` in one pass over memory, computed in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from raytrainer.ops.cuda.common import (
    compute_gelu,
    compute_gelu_derivative,
    compute_keep_factors,
    get_block_shape,
    get_dropout_arguments,
    locate_block,
)
from raytrainer.ops.interface import Dropout

_MAX_BACKWARD_PROGRAMS = 256  # each keeps partial sums of the weight and bias gradients


class FusedNorm(torch.autograd.Function):
    """Returns the [rows, width] sum, which is None without `branch`, and the normalized sum."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        branch: Tensor | None,
        dropout: Dropout | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        has_gelu: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor | None, Tensor]:
        values, total = values.contiguous(), None
        if branch is not None:
            branch, total = branch.contiguous(), torch.empty_like(values)
        output = torch.empty_like(values, dtype=dtype)
        shape = get_block_shape(values.shape[1])
        ctx.block_count = triton.cdiv(len(values), shape["ROWS"])
        ctx.branch_dtype = None if branch is None else branch.dtype
        ctx.options = {"EPS": eps, "HAS_GELU": has_gelu, "num_warps": 8}
        ctx.options |= get_dropout_arguments(dropout) | shape
        _norm_forward[ctx.block_count,](
            values, branch, weight, bias, total, output, len(values), **ctx.options
        )
        ctx.save_for_backward(values if total is None else total, weight, bias)
        ctx.set_materialize_grads(False)
        return total, output

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_output: Tensor) -> tuple[Any, ...]:
        total, weight, bias = ctx.saved_tensors
        program_count = min(ctx.block_count, _MAX_BACKWARD_PROGRAMS)
        grad_values = torch.empty_like(total)
        grad_branch = ctx.branch_dtype and torch.empty_like(total, dtype=ctx.branch_dtype)
        partial_sums = weight.new_empty(program_count, 2, len(weight))
        _norm_backward[program_count,](
            *(total, weight, bias),
            None if grad_total is None else grad_total.contiguous(),
            grad_output.contiguous(),
            *(grad_values, grad_branch, partial_sums, len(total)),
            **ctx.options,
        )
        return grad_values, grad_branch, None, *partial_sums.sum(0), None, None, None


@triton.jit(do_not_specialize=["row_count", "site", "threshold"])
def _norm_forward(
    values: tl.tensor,
    branch: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    EPS: tl.constexpr,
    HAS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, offsets, mask = locate_block(tl.program_id(0), row_count, WIDTH, ROWS, COLUMNS)
    block = tl.load(values + offsets, mask, 0).to(tl.float32)
    if branch is not None:
        addend = tl.load(branch + offsets, mask, 0).to(tl.float32)
        if seed is not None:
            addend *= compute_keep_factors(rows, columns, seed, site, threshold, keep_scale)
        block += addend
        tl.store(total + offsets, block, mask)
    standardized, _ = _standardize(block, mask, EPS, WIDTH)
    block = standardized * tl.load(weight + columns, columns < WIDTH, 0)
    block += tl.load(bias + columns, columns < WIDTH, 0)
    if HAS_GELU:
        block = compute_gelu(block)
    tl.store(output + offsets, block, mask)


@triton.jit(do_not_specialize=["row_count", "site", "threshold"])
def _norm_backward(
    total: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    grad_total: tl.tensor,
    grad_output: tl.tensor,
    grad_values: tl.tensor,
    grad_branch: tl.tensor,
    partial_sums: tl.tensor,
    row_count: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    EPS: tl.constexpr,
    HAS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    features = tl.arange(0, COLUMNS)
    gain = tl.load(weight + features, features < WIDTH, 0)[None, :]
    grad_weight = tl.zeros([ROWS, COLUMNS], tl.float32)
    grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for index in range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0)):
        rows, columns, offsets, mask = locate_block(
            tl.cast(index, tl.int32), row_count, WIDTH, ROWS, COLUMNS
        )
        block = tl.load(total + offsets, mask, 0).to(tl.float32)
        gradient = tl.load(grad_output + offsets, mask, 0).to(tl.float32)
        standardized, inverse_std = _standardize(block, mask, EPS, WIDTH)
        if HAS_GELU:
            shift = tl.load(bias + columns, columns < WIDTH, 0)
            gradient *= compute_gelu_derivative(standardized * gain + shift)
        grad_weight += gradient * standardized
        grad_bias += gradient
        gradient *= gain
        projection = tl.sum(gradient, 1)[:, None]
        projection += tl.sum(gradient * standardized, 1)[:, None] * standardized
        gradient = (gradient - projection / WIDTH) * inverse_std
        if grad_total is not None:
            gradient += tl.load(grad_total + offsets, mask, 0)
        tl.store(grad_values + offsets, gradient, mask)
        if grad_branch is not None:
            if seed is not None:
                gradient *= compute_keep_factors(rows, columns, seed, site, threshold, keep_scale)
            tl.store(grad_branch + offsets, gradient, mask)
    destination = partial_sums + tl.program_id(0) * 2 * WIDTH + features
    tl.store(destination, tl.sum(grad_weight, 0), features < WIDTH)
    tl.store(destination + WIDTH, tl.sum(grad_bias, 0), features < WIDTH)


@triton.jit
def _standardize(
    block: tl.tensor, mask: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """Return rows with zero mean and unit variance, and their [ROWS, 1] inverse deviations."""
    centered = tl.where(mask, block - tl.sum(block, 1)[:, None] / WIDTH, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / WIDTH + EPS)
    return centered * inverse_std, inverse_std
