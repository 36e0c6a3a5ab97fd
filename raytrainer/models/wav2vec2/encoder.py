"""The packed forward of wav2vec2, HuBERT and WavLM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from raytrainer.models.batch import ClipInput, ClipMask, PackedBatch, Stage
from raytrainer.models.wav2vec2 import masking
from raytrainer.models.wav2vec2.feature_encoder import FeatureEncoder, WaveformPlan
from raytrainer.models.wav2vec2.layer import (
    DropoutSite,
    TransformerLayer,
    create_weight_cache,
    make_dropout,
)
from raytrainer.models.wav2vec2.positional_conv import ConvPlan, convolve_positions, plan_windows
from raytrainer.ops import LayerInputs, Norm, Ops
from raytrainer.ops.transfer import concatenate_on_host


class _Plan(NamedTuple):
    waveforms: WaveformPlan | None  # None at `Stage.FEATURES`
    time_mask: Tensor | None  # [frames, 1] bool
    channel_mask: Tensor | None  # [frames, hidden] bool
    positional_conv: ConvPlan
    attention: Any
    row_count: int  # frames and padding


class Wav2Vec2Encoder:
    """Implements `Encoder`, where the methods are documented."""

    def __init__(self, module: Any, preprocessor: Any, ops: Ops, recompute: bool) -> None:
        self._module, self._config, self._ops = module, module.config, ops
        self._feature_encoder = FeatureEncoder(module, preprocessor, ops)
        self.frame_spec = self._feature_encoder.frame_spec
        self.feature_size, self.layers = self._config.conv_dim[-1], module.encoder.layers
        weights = [create_weight_cache(layer, ops) for layer in self.layers]
        self.flat_parameters = [flat for cache in weights for flat in cache.trainable]
        layer = TransformerLayer(self._config, ops)
        self._layer_runner = ops.create_layer_runner(layer, weights, recompute)
        self._distance_buckets = torch.zeros(0)

    def freeze(self, scope: str | int) -> None:
        module = self._module
        module.requires_grad_(scope in ("none", "conv", 0))
        module.feature_extractor.requires_grad_(scope == "none")
        if isinstance(scope, int):
            self.layers[scope:].requires_grad_(True)
        if self._config.do_stable_layer_norm:  # this norm then follows the last layer
            module.encoder.layer_norm.requires_grad_(self._uses_final_norm and scope != "encoder")

    @property
    def _uses_final_norm(self) -> bool:
        """Whether the head reads the last state after a pre-norm encoder's final LayerNorm."""
        config = self._config
        is_tied = bool(getattr(config, "tie_last_hidden_states", False))  # see compatibility.py
        return config.do_stable_layer_norm and (is_tied or not config.use_weighted_layer_sum)

    def sample_mask(self, frame_count: int, rng: np.random.Generator) -> ClipMask:
        return masking.sample_mask(self._config, frame_count, rng)

    def sample_dropped_layers(self, rng: np.random.Generator) -> frozenset[int]:
        return masking.sample_dropped_layers(self._config, rng)

    def pack(
        self, clips: Sequence[ClipInput], frame_counts: np.ndarray, masks: Sequence[ClipMask] | None
    ) -> tuple[Tensor, Any]:
        waveform_plan = time_mask = channel_mask = None
        if clips[0].stage == Stage.WAVEFORM:
            waveforms = [clip.values.numpy() for clip in clips]
            values, waveform_plan = self._feature_encoder.pack(waveforms, frame_counts)
        else:
            values = concatenate_on_host([clip.values for clip in clips])
        if masks is not None and hasattr(self._module, "masked_spec_embed"):
            # Also when no frame is masked: under DDP, every rank must use the same parameters.
            time_mask = torch.from_numpy(np.concatenate([mask.frames for mask in masks])[:, None])
            if self._config.mask_feature_prob > 0:
                by_clip = [mask.channels for mask in masks]
                channel_mask = torch.from_numpy(np.repeat(by_clip, frame_counts, axis=0))
        row_count = self._ops.round_up_rows(int(frame_counts.sum()))
        windows = plan_windows(frame_counts, self._module.encoder.pos_conv_embed.conv)
        attention = self._ops.plan_attention(frame_counts, row_count)
        return values, _Plan(waveform_plan, time_mask, channel_mask, windows, attention, row_count)

    def compute_features(self, batch: PackedBatch) -> Tensor:
        if batch.stage == Stage.FEATURES:
            return batch.values
        return self._feature_encoder(batch.values, batch.encoder_plan.waveforms)

    def compute_states(self, batch: PackedBatch, dropped_layers: frozenset[int]) -> list[Tensor]:
        config, ops, plan = self._config, self._ops, batch.encoder_plan
        seed = bias = None
        if self._module.training:
            seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=ops.device)
        hidden_states = self._embed(self.compute_features(batch), plan, seed)
        if config.model_type == "wavlm":
            bias = ops.prepare_position_bias(
                self._compute_bias_table, config.max_bucket_distance, plan.attention
            )
        inputs = LayerInputs(plan.attention, bias, seed)
        *earlier_states, last_state = self._layer_runner(hidden_states, inputs, dropped_layers)
        if self._uses_final_norm:
            last_state = self._normalize(self._module.encoder.layer_norm, last_state, torch.float32)
        return [*earlier_states, last_state] if config.use_weighted_layer_sum else [last_state]

    def _embed(self, features: Tensor, plan: _Plan, seed: Tensor | None) -> Tensor:
        """[frames, channels] features to the first layer's fp32 [rows, hidden] input."""
        config, ops, module = self._config, self._ops, self._module
        projection = module.feature_projection
        if hasattr(projection, "layer_norm"):
            features = self._normalize(projection.layer_norm, features, ops.dtype)
        weight, bias = projection.projection.weight, projection.projection.bias
        projected = F.linear(features, weight.to(ops.dtype), bias.to(ops.dtype))
        dropout = make_dropout(config.feat_proj_dropout, seed, DropoutSite.FEATURE_PROJECTION)
        states = ops.dropout(projected, dropout).float()
        if module.training and plan.time_mask is not None:
            states = torch.where(plan.time_mask, module.masked_spec_embed, states)
        if module.training and plan.channel_mask is not None:
            states = states.masked_fill(plan.channel_mask, 0)
        conv = module.encoder.pos_conv_embed
        states = states + convolve_positions(conv, states, plan.positional_conv, ops)
        if not config.do_stable_layer_norm:
            states = self._normalize(module.encoder.layer_norm, states, torch.float32)
        dropout = make_dropout(config.hidden_dropout, seed, DropoutSite.ENCODER_INPUT)
        states = ops.dropout(states, dropout)
        padding = plan.row_count - len(states)
        return F.pad(states, (0, 0, 0, padding)) if padding else states

    def _normalize(self, module: Any, values: Tensor, dtype: torch.dtype) -> Tensor:
        return self._ops.layer_norm(values, Norm(module.weight, module.bias, module.eps), dtype)

    def _compute_bias_table(self, radius: int) -> Tensor:
        """A `BiasTable` for WavLM, whose first layer owns the bias that all layers use."""
        attention, cached_radius = self.layers[0].attention, len(self._distance_buckets) // 2
        if radius >= cached_radius:
            cached_radius = 2 * radius + 1
            distances = torch.arange(-cached_radius, cached_radius + 1, device=self._ops.device)
            self._distance_buckets = attention._relative_positions_bucket(distances)
        buckets = self._distance_buckets[cached_radius - radius : cached_radius + radius + 1]
        return attention.rel_attn_embed(buckets).T.contiguous()
