"""A transformers classifier, run on clips that are concatenated instead of padded."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from raytrainer.config import ModelConfig
from raytrainer.models.batch import ClipInput, ClipMask, PackedBatch, Stage
from raytrainer.models.encoder import FAMILIES, Encoder
from raytrainer.models.heads import create_head
from raytrainer.ops import Ops, create_ops
from raytrainer.ops.transfer import StagedTensors, concatenate_on_host
from raytrainer.ops.weight_cache import FlatParameter


class PackedModel(nn.Module):
    """`network` stores the named weights, and is the module that is saved. It is never called.

    The optimizer updates this module's `parameters()`: the same memory, in fewer tensors.
    """

    network: Any
    ops: Ops
    encoder: Encoder

    def __init__(self, network: Any, preprocessor: Any) -> None:
        super().__init__()
        vars(self)["network"] = network  # not registered as a submodule
        self.preprocessor, self.config = preprocessor, network.config
        # The settings for reading and decoding clips are stored in the config, and so exported.
        self.saved_settings = getattr(self.config, "raytrainer", {})
        decoding = ModelConfig.parse_values(self.saved_settings.get("model", {}))
        self.window_seconds = decoding.window_seconds
        self.min_segment_seconds = decoding.min_segment_seconds
        self.head, self.head_is_new = create_head(network), False
        self.set_ops(create_ops(network.device, torch.float32))
        self.frame_spec = self.encoder.frame_spec
        self.eval()

    def set_ops(self, ops: Ops, gradient_checkpointing: bool = False) -> None:
        """Move the parameters to `ops.device`, and compute with `ops` from now on."""
        self.ops, self._gradient_checkpointing = ops, gradient_checkpointing
        self.network.to(ops.device)
        create_encoder = FAMILIES[self.config.model_type].create
        self.encoder = create_encoder(
            self.network.base_model, self.preprocessor, ops, gradient_checkpointing
        )
        flat_by_member = {m: flat for flat in self.encoder.flat_parameters for m in flat.members}
        trainable = (
            parameter for parameter in self.network.parameters() if parameter.requires_grad
        )
        self.flat_parameters = list(
            dict.fromkeys(flat_by_member.get(p) or FlatParameter([p]) for p in trainable)
        )
        self.trainable = nn.ParameterList(flat.parameter for flat in self.flat_parameters)

    def freeze(self, scope: str | int) -> None:
        """Apply `model.freeze`: `none`, `conv`, `encoder`, or a number of layers."""
        self.network.requires_grad_(True)
        self.encoder.freeze(scope)
        self.set_ops(self.ops, self._gradient_checkpointing)

    def train(self, mode: bool = True) -> Self:
        self.network.train(mode)
        return super().train(mode)

    def split_by_name(self, tensors: Iterable[Tensor | None]) -> dict[str, Tensor]:
        """Split one tensor for each of `parameters()` into views named as in `network`.

        A scalar is repeated for each name, and None is left out.
        """
        name_by_parameter = {parameter: name for name, parameter in self.network.named_parameters()}
        views: dict[str, Tensor] = {}
        for flat, tensor in zip(self.flat_parameters, tensors, strict=True):
            if tensor is not None:
                parts = flat.split(tensor) if tensor.dim() else [tensor] * len(flat.members)
                views |= {
                    name_by_parameter[m]: part for m, part in zip(flat.members, parts, strict=True)
                }
        return views

    def get_gradients(self) -> dict[str, Tensor]:
        """Return the gradients by their parameters' names in `network`."""
        return self.split_by_name(parameter.grad for parameter in self.parameters())

    @property
    def state_count(self) -> int:
        """How many layers' states the head reads."""
        return self.config.num_hidden_layers + 1 if self.config.use_weighted_layer_sum else 1

    @property
    def labels(self) -> list[str]:
        return [str(self.config.id2label[index]) for index in range(self.config.num_labels)]

    def count_frames(self, clip: ClipInput) -> int:
        is_waveform = clip.stage == Stage.WAVEFORM
        return self.frame_spec.count_frames(len(clip.values)) if is_waveform else len(clip.values)

    def count_output_frames(self, clip: ClipInput) -> int:
        return len(range(self.count_frames(clip))[clip.output_frames])

    def count_outputs(self, clip: ClipInput) -> int:
        """Return the clip's number of rows in the logits."""
        return self.head.count_outputs(self.count_output_frames(clip))

    def pack(
        self, clips: Sequence[ClipInput], masks: Sequence[ClipMask] | None = None
    ) -> PackedBatch:
        """Build a batch on the host from `clips` of one stage. Safe to call from any thread."""
        (stage,) = {clip.stage for clip in clips}
        frame_counts = np.array([self.count_frames(clip) for clip in clips])
        if stage == Stage.STATES:
            values, plan = concatenate_on_host([clip.values for clip in clips]), None
        else:
            values, plan = self.encoder.pack(clips, frame_counts, masks)
        ranges = np.array(
            [c.output_frames.indices(n)[:2] for c, n in zip(clips, frame_counts, strict=True)]
        )
        ranges += (np.cumsum(frame_counts) - frame_counts)[:, None]
        bounds = torch.from_numpy(ranges.ravel())
        return PackedBatch(stage, values, plan, frame_counts, ranges, bounds)

    def pack_on_device(
        self, clips: Sequence[ClipInput], masks: Sequence[ClipMask] | None = None
    ) -> PackedBatch:
        """`pack` and upload in one call, for code that has no loader thread."""
        return StagedTensors(self.pack(clips, masks), self.ops.device).upload()

    def forward(self, batch: PackedBatch, dropped_layers: frozenset[int] = frozenset()) -> Tensor:
        """Return the fp32 [outputs, labels] logits of all clips, in order."""
        if batch.stage == Stage.STATES:
            return self.head.classify(self.head.mix_layers(batch.values.unbind(1)))
        with torch.cuda.device_of(batch.values):  # Triton launches on the current device
            mixed = self.head.mix_layers(self.encoder.compute_states(batch, dropped_layers))
        return self.head.classify(self.head.pool(mixed, batch))

    @torch.no_grad()
    def precompute(self, clips: Sequence[ClipInput], stage: Stage) -> list[ClipInput]:
        """Advance `clips`, which are all of one earlier stage, to `stage`, on the host."""
        batch = self.pack_on_device(clips)
        with torch.cuda.device_of(batch.values):
            if stage == Stage.FEATURES:
                values = self.encoder.compute_features(batch)
            else:
                states = torch.stack(self.encoder.compute_states(batch, frozenset()), 1)
                values = self.head.pool(states, batch).contiguous()
        if stage == Stage.FEATURES:
            parts = values.cpu().split(batch.frame_counts.tolist())
            return [
                ClipInput(part, stage, clip.output_frames)
                for part, clip in zip(parts, clips, strict=True)
            ]
        parts = values.cpu().split(list(map(self.count_outputs, clips)))
        return [ClipInput(part, stage) for part in parts]
