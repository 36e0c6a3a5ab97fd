"""The `Encoder` protocol, and the registry of supported families."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from raytrainer.models.batch import ClipInput, ClipMask, PackedBatch
from raytrainer.models.frame_spec import FrameSpec
from raytrainer.models.wav2vec2 import Wav2Vec2Encoder
from raytrainer.ops import Ops
from raytrainer.ops.weight_cache import FlatParameter


class Encoder(Protocol):
    """A packed forward over the parameters of a transformers module, which keeps owning them."""

    frame_spec: FrameSpec
    feature_size: int  # channels at `Stage.FEATURES`
    layers: Sequence[Any]  # the modules that LayerDrop can skip
    flat_parameters: list[FlatParameter]  # optimized instead of their members

    def freeze(self, scope: str | int) -> None:
        """Set `requires_grad` as `model.freeze` describes. The encoder is then created again."""

    def sample_mask(self, frame_count: int, rng: np.random.Generator) -> ClipMask:
        """Draw one training clip's SpecAugment masks."""

    def sample_dropped_layers(self, rng: np.random.Generator) -> frozenset[int]:
        """Draw the indices of the layers that LayerDrop skips in one step."""

    def pack(
        self, clips: Sequence[ClipInput], frame_counts: np.ndarray, masks: Sequence[ClipMask] | None
    ) -> tuple[Tensor, Any]:
        """Return `PackedBatch.values` and `.encoder_plan`. Runs on the host, in loader threads."""

    def compute_features(self, batch: PackedBatch) -> Tensor:
        """Return the [frames, channels] output of the feature encoder."""

    def compute_states(self, batch: PackedBatch, dropped_layers: frozenset[int]) -> list[Tensor]:
        """Return the fp32 [rows, hidden] states that the head reads: all layers', or the last.

        Rows after the batch's frames are padding.
        """


class EncoderFamily(NamedTuple):
    class_prefix: str  # of transformers' classes, as in WavLMConfig
    # (transformers' base model, its preprocessor, ops, gradient checkpointing) -> encoder
    create: Callable[[Any, Any, Ops, bool], Encoder]


# By the `model_type` of transformers' config.
FAMILIES = {
    "wavlm": EncoderFamily("WavLM", Wav2Vec2Encoder),
    "wav2vec2": EncoderFamily("Wav2Vec2", Wav2Vec2Encoder),
    "hubert": EncoderFamily("Hubert", Wav2Vec2Encoder),
}
