"""Flash attention over packed sequences, with dropout and WavLM's gated position bias.

No stock kernel has all three. Each sequence is cut into tiles of `TILE` frames, and a program
takes one head of some tiles. Every sum has a fixed order, so results are reproducible.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from raytrainer.ops.cuda.common import LOG2_E, compute_salts, get_dropout_arguments
from raytrainer.ops.interface import Dropout

_TILE_FRAMES = 64
TILE = tl.constexpr(_TILE_FRAMES)
_EXTRA_PROGRAMS = 16  # for the sequences' last tiles, which are partly filled
_RUNTIME_INTEGERS = ["site", "threshold"]


def plan_tiles(lengths: np.ndarray, row_count: int) -> Tensor:
    """Return an int32 [1 + row_count, 3] tensor, whose shape does not depend on `lengths`.

    Element [0, 0] is the number of tiles. Each later row has a tile's sequence start, the
    sequence length, and the tile's offset in it. Padding rows form sequences of one tile.
    """
    padding = np.diff([*range(lengths.sum(), row_count, _TILE_FRAMES), row_count])
    lengths = np.concatenate([lengths, padding])
    starts = np.cumsum(lengths) - lengths
    tiles = [
        (starts[index], lengths[index], offset)
        for index in np.argsort(-lengths, kind="stable")  # the slowest tiles start first
        for offset in range(0, lengths[index], _TILE_FRAMES)
    ]
    plan = np.zeros((1 + row_count, 3), np.int32)
    plan[0, 0], plan[1 : 1 + len(tiles)] = len(tiles), tiles
    return torch.from_numpy(plan)


def get_table_radius(max_distance: int) -> int:
    """Return a table radius whose outermost tile pairs lie entirely beyond `max_distance`."""
    return (triton.cdiv(max_distance, _TILE_FRAMES) + 2) * _TILE_FRAMES


class FusedAttention(torch.autograd.Function):
    """See `Ops.attention`. `table` is the fp32 [heads, 2 * radius + 1] bias by distance."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        tiles: Tensor,
        gate: Tensor | None,
        table: Tensor | None,
        dropout: Dropout | None,
    ) -> Tensor:
        row_count, _, head_count, head_dim = qkv.shape
        output = qkv.new_empty(row_count, head_count, head_dim)
        logsumexp = qkv.new_empty(row_count, head_count, dtype=torch.float32)
        ctx.grid = (head_count, row_count // _TILE_FRAMES + _EXTRA_PROGRAMS)
        ctx.options = get_dropout_arguments(dropout) | {
            "HEADS": head_count,
            "HEAD_DIM": head_dim,
            "COLUMNS": max(triton.next_power_of_2(head_dim), 16),
            "RADIUS": 0 if table is None else table.shape[1] // 2,
            "num_stages": 2 if qkv.element_size() == 2 and head_dim <= 64 else 1,
        }
        skewed_table = None if table is None else _build_skewed_table(table, qkv.dtype)
        tensors = (qkv.contiguous(), tiles, gate, skewed_table, logsumexp, output)
        _attention_forward[ctx.grid](*tensors, **ctx.options)
        ctx.save_for_backward(*tensors)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, output = ctx.saved_tensors
        qkv, _, gate, _, logsumexp = inputs
        grad_qkv, delta = torch.empty_like(qkv), torch.empty_like(logsumexp)
        grad_gate = None if gate is None else torch.empty_like(gate)
        table_sums = None
        if ctx.needs_input_grad[3]:
            table_sums = delta.new_zeros(ctx.grid[1], ctx.grid[0], 2 * ctx.options["RADIUS"] + 1)
        inputs += [grad_output.contiguous(), delta, grad_qkv]
        _attention_backward_query[ctx.grid](*inputs, output, grad_gate, table_sums, **ctx.options)
        _attention_backward_key_value[ctx.grid](*inputs, **ctx.options)
        return grad_qkv, None, grad_gate, None if table_sums is None else table_sums.sum(0), None


def _build_skewed_table(table: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [heads, TILE, 2 * radius], in which the bias of any pair of tiles is an aligned block.

    Element [head, query, column] is `table[head, column - query]`, from column TILE on.
    """
    skewed = table.new_empty(len(table), _TILE_FRAMES, table.shape[1] - 1, dtype=dtype)
    _skew_table[len(table), skewed.shape[2] // _TILE_FRAMES](table, skewed, skewed.shape[2] // 2)
    return skewed


@triton.jit
def _skew_table(table: tl.tensor, skewed: tl.tensor, RADIUS: tl.constexpr) -> None:
    queries = tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    table += tl.program_id(0) * (2 * RADIUS + 1)
    block = tl.load(table + columns - queries, columns >= queries, 0)
    tl.store(skewed + (tl.program_id(0) * TILE + queries) * 2 * RADIUS + columns, block)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _attention_forward(
    qkv: tl.tensor,
    tiles: tl.tensor,
    gate: tl.tensor,
    skewed_table: tl.tensor,
    logsumexp: tl.tensor,
    output: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    """A tile of queries iterates over its sequence's keys, with an online softmax in base 2."""
    positions = tl.arange(0, TILE)
    salts = _compute_position_salts(seed, site)
    for tile in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        start, length, offset = _load_tile(tiles, tile)
        queries = offset + positions
        slots, is_valid = (start + queries) * HEADS + tl.program_id(0), queries < length
        query = _load_head(qkv, start, queries, length, 0, 3, HEADS, HEAD_DIM, COLUMNS)
        factor = _load_gate(gate, slots, is_valid)
        maximum = tl.full([TILE], -float("inf"), tl.float32)
        denominator = tl.zeros([TILE], tl.float32)
        numerator = tl.zeros([TILE, COLUMNS], tl.float32)
        for key_offset in range(0, length, TILE):
            keys = key_offset + positions
            key = _load_head(qkv, start, keys, length, 1, 3, HEADS, HEAD_DIM, COLUMNS)
            value = _load_head(qkv, start, keys, length, 2, 3, HEADS, HEAD_DIM, COLUMNS)
            scores = _dot(query, tl.trans(key)) * (HEAD_DIM**-0.5 * LOG2_E)
            if gate is not None:
                scores += factor * _load_bias(skewed_table, key_offset - offset, RADIUS)
            scores = tl.where(positions[None, :] < length - key_offset, scores, -float("inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            weights = tl.exp2(scores - new_maximum[:, None])
            rescale = tl.exp2(maximum - new_maximum)
            maximum, denominator = new_maximum, denominator * rescale + tl.sum(weights, 1)
            if seed is not None:
                draws = _generate_dropout_draws(
                    salts, start + offset, key_offset, seed, site, HEADS
                )
                weights = tl.where(draws >= threshold, weights, 0.0)
            numerator = _dot(weights.to(value.dtype), value, numerator * rescale[:, None])
        result = numerator * (keep_scale / denominator)[:, None]
        _store_head(output, result, start, queries, length, 0, 1, HEADS, HEAD_DIM, COLUMNS)
        tl.store(logsumexp + slots, maximum + tl.log2(denominator), is_valid)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _attention_backward_query(
    qkv: tl.tensor,
    tiles: tl.tensor,
    gate: tl.tensor,
    skewed_table: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_qkv: tl.tensor,
    output: tl.tensor,
    grad_gate: tl.tensor,
    table_sums: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    """Writes the gradients of the queries, gate and table, and `delta`: output . grad_output.

    Both backward kernels leave the factor `keep_scale` out of `delta` and `grad_scores`.
    """
    positions = tl.arange(0, TILE)
    salts = _compute_position_salts(seed, site)
    for tile in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        start, length, offset = _load_tile(tiles, tile)
        queries = offset + positions
        slots, is_valid = (start + queries) * HEADS + tl.program_id(0), queries < length
        query = _load_head(qkv, start, queries, length, 0, 3, HEADS, HEAD_DIM, COLUMNS)
        upstream = _load_head(grad_output, start, queries, length, 0, 1, HEADS, HEAD_DIM, COLUMNS)
        result = _load_head(output, start, queries, length, 0, 1, HEADS, HEAD_DIM, COLUMNS)
        row_delta = tl.sum(upstream.to(tl.float32) * result.to(tl.float32), 1) / keep_scale
        tl.store(delta + slots, row_delta, is_valid)
        normalizer = tl.load(logsumexp + slots, is_valid, 0)[:, None]
        factor = _load_gate(gate, slots, is_valid)
        grad_query = tl.zeros([TILE, COLUMNS], tl.float32)
        grad_factor = tl.zeros([TILE], tl.float32)
        for key_offset in range(0, length, TILE):
            keys = key_offset + positions
            key = _load_head(qkv, start, keys, length, 1, 3, HEADS, HEAD_DIM, COLUMNS)
            value = _load_head(qkv, start, keys, length, 2, 3, HEADS, HEAD_DIM, COLUMNS)
            scores = _dot(query, tl.trans(key)) * (HEAD_DIM**-0.5 * LOG2_E) - normalizer
            if gate is not None:
                bias = _load_bias(skewed_table, key_offset - offset, RADIUS)
                scores += factor * bias
            weights = tl.where(positions[None, :] < length - key_offset, tl.exp2(scores), 0.0)
            grad_weights = _dot(upstream, tl.trans(value))
            if seed is not None:
                draws = _generate_dropout_draws(
                    salts, start + offset, key_offset, seed, site, HEADS
                )
                grad_weights = tl.where(draws >= threshold, grad_weights, 0.0)
            grad_scores = weights * (grad_weights - row_delta[:, None])
            grad_query = _dot(grad_scores.to(key.dtype), key, grad_query)
            if gate is not None:
                grad_factor += tl.sum(grad_scores * bias, 1)
            if table_sums is not None:
                own_row = tl.program_id(1) * HEADS + tl.program_id(0)
                column = _locate_diagonal(key_offset - offset, RADIUS)
                grad_bias = grad_scores * (factor * (keep_scale / LOG2_E))
                _add_diagonal_sums(
                    table_sums + own_row * (2 * RADIUS + 1) + column, grad_bias.to(key.dtype)
                )
        grad_query *= keep_scale * HEAD_DIM**-0.5
        _store_head(grad_qkv, grad_query, start, queries, length, 0, 3, HEADS, HEAD_DIM, COLUMNS)
        if gate is not None:
            tl.store(grad_gate + slots, grad_factor * keep_scale, is_valid)


@triton.jit(do_not_specialize=_RUNTIME_INTEGERS)
def _attention_backward_key_value(
    qkv: tl.tensor,
    tiles: tl.tensor,
    gate: tl.tensor,
    skewed_table: tl.tensor,
    logsumexp: tl.tensor,
    grad_output: tl.tensor,
    delta: tl.tensor,
    grad_qkv: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    """A tile of keys iterates over its sequence's queries."""
    positions = tl.arange(0, TILE)
    salts = _compute_position_salts(seed, site)
    for tile in range(tl.program_id(1), tl.load(tiles), tl.num_programs(1)):
        start, length, offset = _load_tile(tiles, tile)
        keys = offset + positions
        key = _load_head(qkv, start, keys, length, 1, 3, HEADS, HEAD_DIM, COLUMNS)
        value = _load_head(qkv, start, keys, length, 2, 3, HEADS, HEAD_DIM, COLUMNS)
        # Transposed, so that the loop transposes loaded blocks instead of computed ones.
        grad_key = tl.zeros([COLUMNS, TILE], tl.float32)
        grad_value = tl.zeros([COLUMNS, TILE], tl.float32)
        for query_offset in range(0, length, TILE):
            queries = query_offset + positions
            slots, is_valid = (start + queries) * HEADS + tl.program_id(0), queries < length
            query = _load_head(qkv, start, queries, length, 0, 3, HEADS, HEAD_DIM, COLUMNS)
            upstream = _load_head(
                grad_output, start, queries, length, 0, 1, HEADS, HEAD_DIM, COLUMNS
            )
            bias = None  # as the product's addend: otherwise Triton computes `weights` twice
            if gate is not None:
                factor = _load_gate(gate, slots, is_valid) * (HEAD_DIM**0.5 / LOG2_E)
                bias = factor * _load_bias(skewed_table, offset - query_offset, RADIUS)
            scores = _dot(query, tl.trans(key), bias) * (HEAD_DIM**-0.5 * LOG2_E)
            scores -= tl.load(logsumexp + slots, is_valid, 0)[:, None]
            # Keys past the sequence's end need no mask: their results are not stored.
            weights = tl.exp2(scores)
            kept = weights
            if seed is not None:
                draws = _generate_dropout_draws(
                    salts, start + query_offset, offset, seed, site, HEADS
                )
                kept = tl.where(draws >= threshold, weights, 0.0)
            grad_scores = kept * _dot(upstream, tl.trans(value))
            grad_scores -= weights * tl.load(delta + slots, is_valid, 0)[:, None]
            grad_value = _dot(tl.trans(upstream), kept.to(value.dtype), grad_value)
            grad_key = _dot(tl.trans(query), grad_scores.to(query.dtype), grad_key)
        grad_key = tl.trans(grad_key) * (keep_scale * HEAD_DIM**-0.5)
        grad_value = tl.trans(grad_value) * keep_scale
        _store_head(grad_qkv, grad_key, start, keys, length, 1, 3, HEADS, HEAD_DIM, COLUMNS)
        _store_head(grad_qkv, grad_value, start, keys, length, 2, 3, HEADS, HEAD_DIM, COLUMNS)


@triton.jit
def _load_tile(tiles: tl.tensor, index: tl.tensor) -> tuple:
    entry = tiles + 3 * (index + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _locate_head(
    tensor: tl.tensor,
    start: tl.tensor,
    frames: tl.tensor,
    length: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Pointers and mask of `tensor[start + frames, PART, head]`, in [rows, PARTS, HEADS, dim]."""
    tensor += ((start.to(tl.int64) * PARTS + PART) * HEADS + tl.program_id(0)) * HEAD_DIM
    columns = tl.arange(0, COLUMNS)[None, :]
    pointers = tensor + (frames[:, None] * (PARTS * HEADS * HEAD_DIM) + columns)
    return pointers, (frames[:, None] < length) & (columns < HEAD_DIM)


@triton.jit
def _load_head(
    tensor: tl.tensor,
    start: tl.tensor,
    frames: tl.tensor,
    length: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    pointers, mask = _locate_head(
        tensor, start, frames, length, PART, PARTS, HEADS, HEAD_DIM, COLUMNS
    )
    return tl.load(pointers, mask, 0)


@triton.jit
def _store_head(
    tensor: tl.tensor,
    block: tl.tensor,
    start: tl.tensor,
    frames: tl.tensor,
    length: tl.tensor,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pointers, mask = _locate_head(
        tensor, start, frames, length, PART, PARTS, HEADS, HEAD_DIM, COLUMNS
    )
    tl.store(pointers, block, mask)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    return tl.dot(left, right, addend, input_precision="ieee")  # fp32 is not rounded to TF32


@triton.jit
def _load_gate(gate: tl.tensor, slots: tl.tensor, is_valid: tl.tensor) -> tl.tensor:
    """Return the [TILE, 1] factor on the bias, for scores in base 2."""
    factor = 0.0
    if gate is not None:
        factor = tl.load(gate + slots, is_valid, 0)[:, None] * LOG2_E
    return factor


@triton.jit
def _locate_diagonal(distance: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    """Return the table column for the `distance` from a query tile to a key tile."""
    return tl.multiple_of(tl.minimum(tl.maximum(RADIUS + distance, TILE), 2 * RADIUS - TILE), TILE)


@triton.jit
def _load_bias(skewed_table: tl.tensor, distance: tl.tensor, RADIUS: tl.constexpr) -> tl.tensor:
    positions = tl.arange(0, TILE)
    block = skewed_table + tl.program_id(0) * TILE * 2 * RADIUS + _locate_diagonal(distance, RADIUS)
    return tl.load(block + (positions[:, None] * 2 * RADIUS + positions[None, :])).to(tl.float32)


@triton.jit
def _compute_position_salts(seed: tl.tensor, site: tl.tensor) -> tuple:
    """Return the salts of a tile's query positions and of its key positions."""
    queries, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    if seed is not None:
        queries, keys = compute_salts(queries, seed, site, 0), compute_salts(keys, seed, site, 1)
    return queries, keys


@triton.jit
def _generate_dropout_draws(
    salts: tl.tuple,
    query_row: tl.tensor,
    key_offset: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    """Return [TILE, TILE] dropout draws, with a third salt for this head and pair of tiles."""
    tile_pair = (query_row * HEADS + tl.program_id(0)) * 256 + key_offset // TILE
    return salts[0] * compute_salts(tile_pair, seed, site, 2) * salts[1]


@triton.jit
def _add_diagonal_sums(destination: tl.tensor, block: tl.tensor) -> None:
    """Add each `block[query, key]` to `destination[key - query]`, private to this program."""
    positions = tl.arange(0, TILE)
    keys = positions[:, None] + positions[None, :]
    # Column c gets the diagonals c and c - TILE.
    rotated = tl.gather(block, keys % TILE, 1).to(tl.float32)
    upper = tl.sum(tl.where(keys < TILE, rotated, 0.0), 0)
    lower = tl.sum(rotated, 0) - upper
    tl.atomic_add(destination + positions, upper, sem="relaxed")
    tl.atomic_add(destination + positions - TILE, lower, sem="relaxed")
