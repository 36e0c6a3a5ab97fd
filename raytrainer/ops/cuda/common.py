"""Triton functions that several kernels use: row blocks, GELU and dropout masks."""

from typing import Any

import triton
import triton.language as tl

from raytrainer.ops.interface import Dropout

_BLOCK_ELEMENTS = 4096
LOG2_E = tl.constexpr(1.4426950408889634)


def get_block_shape(width: int, max_columns: int = 2**30) -> dict[str, int]:
    """The constants for kernels in which a program processes a block of a [rows, width] tensor."""
    columns = min(triton.next_power_of_2(width), max_columns)
    return {"WIDTH": width, "ROWS": max(_BLOCK_ELEMENTS // columns, 1), "COLUMNS": columns}


def get_dropout_arguments(dropout: Dropout | None) -> dict[str, Any]:
    """The kernel arguments for a dropout. One binary serves every probability."""
    probability, seed, site = dropout or (0.0, None, 0)
    threshold = int((probability - 0.5) * (2**32 - 2))  # a draw is a uniform int32
    return {"seed": seed, "site": site, "threshold": threshold, "keep_scale": 1 / (1 - probability)}


@triton.jit
def locate_block(
    index: tl.tensor,
    row_count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return block `index`'s [ROWS, 1] rows, [1, COLUMNS] columns, element offsets and mask."""
    blocks_per_row: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = index // blocks_per_row * ROWS + tl.arange(0, ROWS)[:, None]
    columns = index % blocks_per_row * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets = rows.to(tl.int64) * WIDTH + columns
    return rows, columns, offsets, (rows < row_count) & (columns < WIDTH)


@triton.jit
def compute_salts(
    indices: tl.tensor, seed: tl.tensor, site: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    """Return an odd pseudo-random int32 for each index. `AXIS` selects one of three streams.

    An element's dropout draw is the product of its row's and its column's salt (multiply-shift
    hashing). That costs one instruction, so the backward pass recomputes the mask.
    """
    key = _hash(_hash(tl.load(seed).to(tl.uint32)) + tl.cast(3 * site + AXIS, tl.uint32))
    return (_hash(key + tl.cast(indices, tl.uint32)) | 1).to(tl.int32)


@triton.jit
def compute_keep_factors(
    rows: tl.tensor,
    columns: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
) -> tl.tensor:
    """Return 0 or `keep_scale` for each pair of the broadcast `rows` and `columns` indices."""
    draws = compute_salts(rows, seed, site, 0) * compute_salts(columns, seed, site, 1)
    return tl.where(draws >= threshold, keep_scale, 0.0)


@triton.jit
def _hash(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    return bits ^ (bits >> 15)


@triton.jit
def compute_gelu(values: tl.tensor) -> tl.tensor:
    return values * _compute_normal_distribution(values)[0]


@triton.jit
def compute_gelu_derivative(values: tl.tensor) -> tl.tensor:
    cdf, density = _compute_normal_distribution(values)
    return cdf + values * density


@triton.jit
def _compute_normal_distribution(values: tl.tensor) -> tuple:
    """Return the standard normal CDF and density. The CDF's error is at fp32's rounding level.

    This is formula 26.2.17 of Abramowitz and Stegun (error below 7.5e-8). `tl.erf` needs three
    times as many instructions, which would make the kernels compute-bound.
    """
    density = tl.exp2(values * values * (-0.5 * LOG2_E)) * 0.3989422804014327  # 1 / sqrt(2 pi)
    root = tl.rsqrt(1 + 0.2316419 * tl.abs(values))
    t = root * root
    series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
    tail = density * t * (series + 0.319381530)
    return tl.where(values < 0, tail, 1 - tail), density
