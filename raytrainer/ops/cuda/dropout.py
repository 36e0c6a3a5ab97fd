"""`residual + dropout(gelu(values))` in one pass over memory. Each part is optional."""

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

_MAX_COLUMNS = 256  # a thread then reuses its column salts for several rows


class FusedDropout(torch.autograd.Function):
    """All tensors are [rows, width]. The result has the dtype of `residual`, or of `values`."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, residual: Tensor | None, dropout: Dropout | None, has_gelu: bool
    ) -> Tensor:
        values = values.contiguous()
        residual = None if residual is None else residual.contiguous()
        output = torch.empty_like(values if residual is None else residual)
        shape = get_block_shape(values.shape[1], _MAX_COLUMNS)
        column_blocks = triton.cdiv(values.shape[1], shape["COLUMNS"])
        ctx.grid = (triton.cdiv(len(values), shape["ROWS"]) * column_blocks,)
        ctx.dtype = values.dtype
        ctx.options = {
            "HAS_GELU": has_gelu,
            **get_dropout_arguments(dropout),
            **shape,
        }
        _dropout_forward[ctx.grid](values, residual, output, len(values), **ctx.options)
        ctx.save_for_backward(values if has_gelu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_output = grad_output.contiguous()
        grad_values = torch.empty_like(grad_output, dtype=ctx.dtype)
        _dropout_backward[ctx.grid](
            *ctx.saved_tensors, grad_output, grad_values, len(grad_output), **ctx.options
        )
        return grad_values, grad_output if ctx.needs_input_grad[1] else None, None, None


@triton.jit(do_not_specialize=["row_count", "site", "threshold"])
def _dropout_forward(
    values: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    row_count: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HAS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, offsets, mask = locate_block(tl.program_id(0), row_count, WIDTH, ROWS, COLUMNS)
    block = tl.load(values + offsets, mask).to(tl.float32)
    if HAS_GELU:
        block = compute_gelu(block)
    if seed is not None:
        block *= compute_keep_factors(rows, columns, seed, site, threshold, keep_scale)
    if residual is not None:
        block += tl.load(residual + offsets, mask)
    tl.store(output + offsets, block, mask)


@triton.jit(do_not_specialize=["row_count", "site", "threshold"])
def _dropout_backward(
    values: tl.tensor,
    grad_output: tl.tensor,
    grad_values: tl.tensor,
    row_count: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HAS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, offsets, mask = locate_block(tl.program_id(0), row_count, WIDTH, ROWS, COLUMNS)
    gradient = tl.load(grad_output + offsets, mask).to(tl.float32)
    if seed is not None:
        gradient *= compute_keep_factors(rows, columns, seed, site, threshold, keep_scale)
    if HAS_GELU:
        gradient *= compute_gelu_derivative(tl.load(values + offsets, mask).to(tl.float32))
    tl.store(grad_values + offsets, gradient, mask)
