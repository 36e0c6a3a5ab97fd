"""Counts the kernel launches of one forward and backward pass on the GPU code paths, on a CPU.

The model has WavLM-large's 24 layers at a small width, in bf16, with LayerDrop off. Views and
allocations are not counted. A dropout, a fused attention call, a Triton kernel and a graph replay
each count as one.
"""

import contextlib
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from benchmarks import corpora
from benchmarks.common import create_parser, print_table
from raytrainer import demo
from raytrainer.models.batch import ClipInput
from raytrainer.models.packed_model import PackedModel
from raytrainer.ops import Ops
from raytrainer.ops.cuda import FusedOps
from raytrainer.ops.cuda.capture import GraphRecorder
from raytrainer.ops.reference import ReferenceOps

BATCH_COUNT = 4
ALLOCATION_OPERATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
ALIAS_OPERATORS = {"_unsafe_view", "_local_scalar_dense", "lift_fresh"}  # not marked as views

type Waveforms = list[np.ndarray]
"""One batch. Each waveform has shape [samples]."""

type PreparedForward = tuple[nn.Module, Callable[[], Tensor]]
"""A model, and a function that computes its [clips, labels] logits for one batch."""


class LaunchCounter(TorchDispatchMode):
    """Counts the dispatched operators that would launch a kernel, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in ALLOCATION_OPERATORS | ALIAS_OPERATORS:
            self.counts[name] += 1
        return operator(*args, **(kwargs or {}))

    def create_launch_stub(self, name: str) -> Callable[..., None]:
        """Return a function that counts as one launch of `name` and computes nothing."""
        return lambda *_, **__: self.counts.update([name])

    @contextlib.contextmanager
    def emulate_gpu(self) -> Iterator[None]:
        """Patch the calls that are one launch on a GPU, but several operators or none on a CPU."""
        counts = self.counts

        class AttentionStub(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *tensors: Tensor) -> Tensor:
                counts["attention"] += 1
                ctx.save_for_backward(*tensors)
                query = tensors[0].transpose(1, 2)  # the kernel writes [batch, length, heads, dim]
                return query.new_empty(query.shape).transpose(1, 2)

            @staticmethod
            def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
                counts["attention_backward"] += 1
                return tuple(
                    None if tensor is None else torch.empty_like(tensor)
                    for tensor in ctx.saved_tensors
                )

        def apply_attention(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Tensor | None = None,
            *_: Any,
            **__: Any,
        ) -> Tensor:
            return AttentionStub.apply(query, key, value, attn_mask)

        def apply_dropout(
            values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
        ) -> Tensor:
            return torch.native_dropout(values, p, True)[0] if training and p else values

        launch_triton_kernel = self.create_launch_stub("triton")
        replay_graph = self.create_launch_stub("replay")
        with (
            mock.patch.object(F, "scaled_dot_product_attention", apply_attention),
            mock.patch.object(F, "dropout", apply_dropout),
            mock.patch.object(KernelInterface, "__getitem__", lambda *_: launch_triton_kernel),
            mock.patch.object(GraphRecorder, "capture", lambda *_: replay_graph),
        ):
            yield


def build_network() -> nn.Module:
    """Return a transformers classifier with WavLM-large's architecture at a small width."""
    reduced_sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "conv_dim": [4] * 7,
        "num_conv_pos_embeddings": 128,
    }
    architecture = demo.SMALL_ENCODER_CONFIG | corpora.ENCODER_CONFIGS["large"] | reduced_sizes
    config = transformers.WavLMConfig(**architecture, layerdrop=0, use_weighted_layer_sum=True)
    network = transformers.WavLMForSequenceClassification(config)
    network.freeze_feature_encoder()
    return network.train()


def prepare_transformers(waveforms: Waveforms) -> PreparedForward:
    """Prepare transformers' forward pass over `waveforms`, padded to the longest."""
    network = build_network()
    inputs = transformers.Wav2Vec2FeatureExtractor()(
        waveforms,
        sampling_rate=demo.SAMPLE_RATE,
        padding=True,
        return_attention_mask=True,
        return_tensors="pt",
    )

    def compute_logits() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return network(**inputs).logits

    return network, compute_logits


def prepare_raytrainer(
    ops_class: Callable[[torch.device, torch.dtype], Ops], waveforms: Waveforms
) -> PreparedForward:
    """Prepare raytrainer's forward pass over `waveforms`, computed with `ops_class`."""
    model = PackedModel(build_network(), transformers.Wav2Vec2FeatureExtractor()).train()
    model.freeze("conv")
    model.set_ops(ops_class(torch.device("cpu"), torch.bfloat16))
    clips = [ClipInput(torch.from_numpy(waveform)) for waveform in waveforms]
    rng = np.random.default_rng(0)
    masks = [model.encoder.sample_mask(model.count_frames(clip), rng) for clip in clips]
    batch = model.pack(clips, masks)  # in training, loader threads do this before the step
    return model, lambda: model(batch)


def count_launches(
    prepare_forward: Callable[[Waveforms], PreparedForward], waveforms: Waveforms
) -> int:
    """Count the launches in the forward and backward pass of `prepare_forward(waveforms)`."""
    counter = LaunchCounter()
    targets = torch.zeros(len(waveforms), dtype=torch.int64)
    with counter.emulate_gpu():
        model, compute_logits = prepare_forward(waveforms)
        F.cross_entropy(compute_logits(), targets).backward()  # a warm-up pass fills the caches
        model.zero_grad()
        counter.counts.clear()
        with counter:
            F.cross_entropy(compute_logits(), targets).backward()
    return counter.counts.total()


def count_launches_by_path(batch_size: int) -> dict[str, int]:
    """Return each code path's launch count for a batch of `batch_size` conversational clips."""
    rng = np.random.default_rng(0)
    durations = rng.choice(corpora.get_conversational_durations(None), (BATCH_COUNT, batch_size))
    batches = [
        [np.ones(round(seconds * demo.SAMPLE_RATE), np.float32) for seconds in batch_durations]
        for batch_durations in durations
    ]
    # Only the reference path's count depends much on the durations, through its attention buckets.
    # It is averaged over all batches, while the other paths run one.
    truncated_batch = [waveform[: demo.SAMPLE_RATE] for waveform in batches[0]]
    transformers_count = count_launches(prepare_transformers, truncated_batch)
    reference_counts = [
        count_launches(partial(prepare_raytrainer, ReferenceOps), batch) for batch in batches
    ]
    return {
        "transformers": transformers_count,
        "reference": round(sum(reference_counts) / BATCH_COUNT),
        "fused": count_launches(partial(prepare_raytrainer, FusedOps), batches[0]),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--clips", type=int, default=8, help="the batch size")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    counts = count_launches_by_path(options.clips)
    if options.json:
        print(json.dumps(counts))
    else:
        print_table(
            ["Path", "Launches", "Relative to transformers"],
            [
                (path_name, count, f"{count / counts['transformers']:.2f}")
                for path_name, count in counts.items()
            ],
        )


if __name__ == "__main__":
    main()
