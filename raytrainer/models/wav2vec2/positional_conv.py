"""The positional convolution over packed clips, as a product of spectra (overlap-save).

With 128 taps, the direct form costs most of a transformer layer. This form costs a fraction.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.ops import Ops
from raytrainer.ops.weight_cache import cache_if_frozen

_CROP_STEP = 8  # limits the number of distinct transforms


class ConvPlan(NamedTuple):
    """Clips are cut into blocks of half a kernel, so that no transform covers two clips."""

    # [window length, blocks] indices into one copy of the frames per block of a window, each copy
    # followed by a zero row. No frame's index repeats, so a GPU sums gradients in a fixed order.
    window_rows: Tensor
    frame_indices: Tensor  # [frames]: each frame's row among the concatenated blocks
    block_length: int


def plan_windows(frame_counts: np.ndarray, conv: Any) -> ConvPlan:
    # A window has a block and its neighbor on each side.
    block_length, window_blocks, total_frames = conv.kernel_size[0] // 2, 3, frame_counts.sum()
    max_length = int(frame_counts.max() + -frame_counts.max() % _CROP_STEP)
    # A frozen kernel keeps the full length, because its spectra are cached.
    if max_length < block_length and conv.bias.requires_grad:
        # Only the central taps reach a frame. Both neighbors are zero, and the transform is
        # circular, so one block of zeros serves as both.
        block_length, window_blocks = max_length, 2
    block_counts = -(-frame_counts // block_length)
    clip_of_block = np.repeat(np.arange(len(frame_counts)), block_counts)
    first_blocks = (np.cumsum(block_counts) - block_counts)[clip_of_block]
    first_frames = (np.cumsum(frame_counts) - frame_counts)[clip_of_block]
    window = np.arange(window_blocks * block_length)[:, None]
    positions = (np.arange(len(clip_of_block)) - first_blocks - 1) * block_length + window
    is_inside = (positions >= 0) & (positions < frame_counts[clip_of_block])
    rows = np.where(is_inside, first_frames + positions, total_frames)
    rows += window // block_length * (total_frames + 1)
    frame_indices = np.flatnonzero(is_inside[block_length : 2 * block_length].T)
    return ConvPlan(torch.from_numpy(rows), torch.from_numpy(frame_indices), block_length)


def convolve_positions(module: Any, states: Tensor, plan: ConvPlan, ops: Ops) -> Tensor:
    """Apply transformers' `PositionalConvEmbedding` to each clip of [frames, hidden] `states`."""
    conv = module.conv
    # The transform's sums could overflow fp16.
    dtype = torch.float32 if ops.dtype == torch.float16 else ops.dtype
    window_length, block_length = len(plan.window_rows), plan.block_length
    rows = F.pad(states.to(dtype), (0, 0, 0, 1)).repeat(window_length // block_length, 1)
    windows = rows.index_select(0, plan.window_rows.flatten())
    spectra = cache_if_frozen(
        _compute_kernel_spectra, conv, ops, window_length, block_length, dtype
    )
    blocks = _correlate(
        windows.view(*plan.window_rows.shape, conv.groups, -1), spectra, block_length
    )
    return module.activation(blocks.index_select(0, plan.frame_indices) + conv.bias)


def _compute_kernel_spectra(
    conv: Any, ops: Ops, window_length: int, block_length: int, dtype: torch.dtype
) -> Tensor:
    """Return [groups, frequencies * 2, group width ** 2]: real and imaginary parts."""
    magnitude = conv.parametrizations.weight.original0.flatten()
    direction = conv.parametrizations.weight.original1.flatten(0, 1)  # [channel pairs, taps]
    if first_tap := conv.kernel_size[0] // 2 - block_length:
        central_taps = slice(first_tap, first_tap + 2 * block_length)
        magnitude, direction = magnitude[central_taps], direction[:, central_taps]
    weight = ops.weight_norm(direction, magnitude).to(dtype)
    taps = len(magnitude)
    transform, _ = _get_fourier_matrices(window_length, weight.device, dtype)
    return _MatmulTransposed.apply(
        transform[:, :taps].expand(conv.groups, -1, -1), weight.view(conv.groups, -1, taps)
    )


def _correlate(windows: Tensor, kernel_spectra: Tensor, block_length: int) -> Tensor:
    """[window length, blocks, groups, width] to the middle blocks' [rows, groups * width]."""
    window_length, block_count, groups, width = windows.shape
    transform, inverse = _get_fourier_matrices(window_length, windows.device, windows.dtype)
    spectra = torch.bmm(transform.expand(groups, -1, -1), windows.movedim(2, 0).flatten(2))
    # One small product per group and frequency, with real and imaginary parts stacked as rows.
    products = _MatmulTransposed.apply(
        spectra.view(-1, 2 * block_count, width), kernel_spectra.view(-1, 2 * width, width)
    )
    by_part = products.view(-1, 2, block_count, 2, width).unbind(1)
    real, imaginary = (part.unbind(2) for part in by_part)
    times_conjugate = torch.stack([real[0] + imaginary[1], imaginary[0] - real[1]], 1)
    result = torch.bmm(
        inverse[:block_length].expand(groups, -1, -1),
        times_conjugate.view(groups, len(transform), -1),
    )
    result = result.view(groups, block_length, block_count, width).permute(2, 1, 0, 3)
    return result.reshape(-1, groups * width)


class _MatmulTransposed(torch.autograd.Function):
    """`left @ right.mT`. Autograd's own gradient for `right` is transposed, and slow to copy."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right.mT)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        grad_left = grad_output @ right if ctx.needs_input_grad[0] else None
        return grad_left, grad_output.mT @ left if ctx.needs_input_grad[1] else None


@lru_cache
@torch.inference_mode(False)
def _get_fourier_matrices(
    size: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The real Fourier transform and its inverse as matrices, faster than an FFT at this size."""
    spectrum = torch.view_as_real(torch.fft.rfft(torch.eye(size, dtype=torch.float64)))
    basis = torch.eye(spectrum[0].numel(), dtype=torch.float64).unflatten(1, (-1, 2))
    inverse = torch.fft.irfft(torch.view_as_complex(basis), size)
    return spectrum.flatten(1).T.to(device, dtype), inverse.T.to(device, dtype)
