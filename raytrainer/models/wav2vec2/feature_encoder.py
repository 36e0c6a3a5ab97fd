"""The convolutional feature encoder, channels-last, with each convolution as a matrix product.

Waveforms are concatenated in blocks of one hop. Frames that span two clips are discarded.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raytrainer.models.frame_spec import FrameSpec
from raytrainer.models.wav2vec2.layer import get_activation
from raytrainer.ops import Norm, Ops
from raytrainer.ops.weight_cache import cache_if_frozen

_NORMALIZATION_EPS = 1e-7  # as in transformers' Wav2Vec2FeatureExtractor


class WaveformPlan(NamedTuple):
    clip_of_block: Tensor  # [blocks]
    block_offsets: Tensor  # [clips + 1]: each clip's first block
    window_counts: Tensor  # [blocks, 1]: the first layer's windows that end inside the clip
    frame_indices: Tensor  # [frames]: the output rows that lie inside one clip


def get_frame_spec(config: Any, sample_rate: int) -> FrameSpec:
    hop = receptive_field = 1
    for kernel_size, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        receptive_field += (kernel_size - 1) * hop
        hop *= stride
    return FrameSpec(sample_rate, hop, receptive_field)


class FeatureEncoder:
    def __init__(self, module: Any, preprocessor: Any, ops: Ops) -> None:
        config = module.config
        self._layers, self._ops = list(module.feature_extractor.conv_layers), ops
        self._activation = get_activation(config.feat_extract_activation)
        self._should_normalize = preprocessor.do_normalize
        self._taps, self._stride = config.conv_kernel[0], config.conv_stride[0]
        self.frame_spec = spec = get_frame_spec(config, preprocessor.sampling_rate)
        self._extra_blocks = (spec.receptive_field - 1) // spec.hop  # that a frame overlaps

    def pack(
        self, waveforms: Sequence[np.ndarray], frame_counts: np.ndarray
    ) -> tuple[Tensor, WaveformPlan]:
        """Normalize and concatenate `waveforms` into [blocks, hop] samples, on the host."""
        hop = self.frame_spec.hop
        sizes = np.maximum([len(wave) for wave in waveforms], self.frame_spec.receptive_field)
        block_counts = -(-sizes // hop)
        row_count = int(block_counts.sum()) - self._extra_blocks
        block_counts[-1] += self._ops.round_up_rows(row_count) - row_count
        offsets = np.concatenate([[0], np.cumsum(block_counts)])
        samples = np.zeros(offsets[-1] * hop, np.float32)
        for wave, offset in zip(waveforms, offsets[:-1] * hop, strict=True):
            destination = samples[offset : offset + len(wave)]
            if self._should_normalize:
                np.subtract(wave, wave.mean(), out=destination)
                destination /= np.sqrt(np.square(destination).mean() + _NORMALIZATION_EPS)
            else:
                destination[:] = wave
        clip_of_block = np.repeat(np.arange(len(waveforms)), block_counts)
        block_in_clip = np.arange(offsets[-1]) - offsets[clip_of_block]
        remaining_samples = sizes[clip_of_block] - block_in_clip * hop
        window_counts = (remaining_samples[:, None] - self._taps) // self._stride + 1
        frame_indices = np.flatnonzero(block_in_clip < frame_counts[clip_of_block])
        indices = (clip_of_block, offsets, window_counts, frame_indices)
        return torch.from_numpy(samples).view(-1, hop), WaveformPlan(
            *map(torch.from_numpy, indices)
        )

    def __call__(self, samples: Tensor, plan: WaveformPlan) -> Tensor:
        """[blocks, hop] samples to [frames, channels] features in the compute dtype."""
        (first, *others), dtype = self._layers, self._ops.dtype
        windows = self._make_windows(samples)
        if has_group_norm := isinstance(getattr(first, "layer_norm", None), nn.GroupNorm):
            first_kernel = _fold_group_norm(first, windows, plan).to(dtype)
        else:
            first_kernel = cache_if_frozen(_make_first_kernel, first.conv, windows.shape[2], dtype)
        windows = windows.to(dtype)
        kernels = [cache_if_frozen(_make_kernel, layer.conv, dtype) for layer in others]
        row_count, chunks = len(samples) - self._extra_blocks, []
        for start in range(0, row_count, self._ops.conv_chunk_frames):
            frame_count = min(self._ops.conv_chunk_frames, row_count - start)
            blocks = slice(start, start + frame_count + self._extra_blocks)
            kernel = first_kernel
            if has_group_norm:
                kernel = first_kernel.index_select(0, plan.clip_of_block[blocks])
            values = (windows[blocks] @ kernel).flatten(0, 1)
            sample_count = self.frame_spec.count_samples(frame_count)
            values = self._activate(
                first, values[: (sample_count - self._taps) // self._stride + 1]
            )
            for layer, (kernel, bias) in zip(others, kernels, strict=True):
                values = _convolve(values, kernel, bias, layer.conv.stride[0])
                values = self._activate(layer, values)
            chunks.append(values)
        rows = torch.cat(chunks) if len(chunks) > 1 else chunks[0]
        return rows.index_select(0, plan.frame_indices)

    def _make_windows(self, samples: Tensor) -> Tensor:
        """The first layer's [blocks, windows, inputs]: its samples, then ones for the bias."""
        padded = F.pad(samples.flatten(), (0, self._taps - self._stride))
        windows = padded.unfold(0, self._taps, self._stride).unflatten(0, (len(samples), -1))
        # Tensor cores need a multiple of 8 inputs. The extra ones have zero weights.
        extra_inputs = -(self._taps + 1) % 8 if self._ops.is_launch_bound else 0
        return F.pad(windows, (0, 1 + extra_inputs), value=1)

    def _activate(self, layer: Any, values: Tensor) -> Tensor:
        module = getattr(layer, "layer_norm", None)
        if isinstance(module, nn.LayerNorm):
            norm = Norm(module.weight, module.bias, module.eps)
            return self._ops.layer_norm(values, norm, values.dtype, self._activation)
        return self._activation(values)


def _make_first_kernel(conv: Any, input_count: int, dtype: torch.dtype) -> Tensor:
    """The first layer's weights and bias as one [inputs, channels] matrix."""
    rows = conv.weight[:, 0].T
    if conv.bias is not None:
        rows = torch.cat([rows, conv.bias[None]])
    return F.pad(rows, (0, 0, 0, input_count - len(rows))).to(dtype)


def _fold_group_norm(layer: Any, windows: Tensor, plan: WaveformPlan) -> Tensor:
    """Each clip's [inputs, channels] first kernel, with the group norm over the clip folded in.

    A channel is linear in a window's samples, so its mean and variance follow from their moments.
    """
    weight, norm = layer.conv.weight[:, 0].T.double(), layer.layer_norm
    taps = len(weight)
    is_inside = torch.arange(windows.shape[1], device=windows.device) < plan.window_counts
    inputs = windows[..., : taps + 1].double() * is_inside[..., None]
    sums = torch.segment_reduce(inputs.mT @ inputs, "sum", offsets=plan.block_offsets, unsafe=True)
    moments = sums / sums[:, -1:, -1:]  # [clips, taps + 1, taps + 1]
    mean = moments[:, -1:, :-1]
    covariance = moments[:, :-1, :-1] - mean.mT @ mean
    variance = (covariance @ weight * weight).sum(1, keepdim=True)
    weight = weight * norm.weight * (variance + norm.eps).rsqrt()
    kernel = torch.cat([weight, norm.bias - mean @ weight], 1)
    return F.pad(kernel, (0, 0, 0, windows.shape[2] - taps - 1))


def _make_kernel(conv: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight as [taps, input channels, output channels], and the bias."""
    weight = conv.weight.permute(2, 1, 0).contiguous().to(dtype)
    return weight, None if conv.bias is None else conv.bias.to(dtype)


def _convolve(values: Tensor, kernel: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """[rows, input channels] to [(rows - taps) // stride + 1, output channels]."""
    taps, channels, _ = kernel.shape
    row_count = (len(values) - taps) // stride + 1

    def get_windows(first_tap: int, tap_count: int) -> Tensor:
        flat = values[first_tap:].flatten()
        return flat.unfold(0, tap_count * channels, stride * channels)[:row_count]

    # Windows of up to `stride` taps do not overlap, so they need no copy.
    group_size = min(stride, taps)
    result = F.linear(get_windows(0, group_size), kernel[:group_size].flatten(0, 1).T, bias)
    for first_tap in range(group_size, taps, group_size):
        group = kernel[first_tap : first_tap + group_size]
        result.addmm_(get_windows(first_tap, len(group)), group.flatten(0, 1))
    return result
