"""Compares the fused kernels with the reference ones on random weights, and times both.

It runs as a subprocess of `kernel_selection`, with a `SelfTestSpec` as JSON on standard input.
The last line of its output is a JSON object with a `mismatch`, or both paths' `seconds`.
"""

import json
import re
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from raytrainer.models.batch import ClipInput
from raytrainer.models.builder import DROPOUT_KEYS
from raytrainer.models.kernel_selection import TIMEOUT_SECONDS, SelfTestSpec
from raytrainer.models.network import build_on_meta_device
from raytrainer.models.packed_model import PackedModel
from raytrainer.ops import Dropout, Ops, create_ops
from raytrainer.ops.precision import DTYPES

# Runs the dropout code but drops nothing, since the two paths would draw different masks.
_NEGLIGIBLE_DROPOUT = 1e-9
# The fused kernels' error against fp32 may be this multiple of the reference kernels' error.
_ERROR_FACTOR = 3
# Added to that limit, as a fraction of a tensor's norm.
_RELATIVE_TOLERANCE = {"fp32": 1e-3, "fp16": 5e-3, "bf16": 3e-2}
_TIMED_PASS_COUNT = 7

Results = dict[str, Tensor]  # "logits", and the gradients by parameter name


def run_self_test(spec: SelfTestSpec) -> dict[str, Any]:
    device, dtype = torch.device(spec.device), DTYPES[spec.precision]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    fp32_model = _build_random_model(
        spec._replace(gradient_checkpointing=True), create_ops(device, torch.float32)
    )
    reference = _build_random_model(spec, create_ops(device, dtype))
    fused = _build_random_model(spec, create_ops(device, dtype, fused=True))
    last_layer = fp32_model.config.num_hidden_layers - 1
    # The first shape comes again after the others, so graphs are replayed on new inputs.
    for index, lengths in enumerate([*spec.clip_seconds, spec.clip_seconds[0][::-1]]):
        clips = _make_clips(fp32_model, lengths, seed=index)
        dropped_layers = frozenset([{1}, set(), {last_layer - 1, last_layer}][index % 3]) - {0}
        expected = _compute_results(fp32_model, clips, dropped_layers)
        reference_errors = _compute_errors(
            _compute_results(reference, clips, dropped_layers), expected
        )
        errors = _compute_errors(_compute_results(fused, clips, dropped_layers), expected)
        for name in errors.keys() | reference_errors.keys():
            limit = (
                _ERROR_FACTOR * reference_errors.get(name, 0) + _RELATIVE_TOLERANCE[spec.precision]
            )
            if not (error := errors.get(name, 0)) <= limit:
                subject = name if name == "logits" else f"the gradient of {name}"
                return {"mismatch": f"{subject}: relative error {error:.2g}, limit {limit:.2g}"}
    if fused.training and not _is_dropout_correct(fused.ops, fused.config):
        return {"mismatch": "dropout has the wrong rate, or another mask in the backward pass"}
    clips = _make_clips(fp32_model, spec.clip_seconds[0], seed=0)
    return {"seconds": {model.ops.name: _time_pass(model, clips) for model in (reference, fused)}}


def _build_random_model(spec: SelfTestSpec, ops: Ops) -> PackedModel:
    """Return a model for `spec` that computes with `ops`. Its weights have a fixed seed."""
    torch.manual_seed(0)
    dropouts = {key: _NEGLIGIBLE_DROPOUT for key in DROPOUT_KEYS if spec.config.get(key)}
    network = build_on_meta_device(spec.config | dropouts).to_empty(device=ops.device)
    for name, parameter in network.named_parameters():
        if name.endswith(("norm.weight", "original0", "_const")):
            parameter.data.normal_(1, 0.1)
        elif parameter.dim() > 1 and "rel_attn_embed" not in name:
            parameter.data.normal_(0, 0.7 * parameter[0].numel() ** -0.5)
        else:
            parameter.data.normal_(0, 0.1 if name.endswith("bias") else 1)
    model = PackedModel(network, transformers.Wav2Vec2FeatureExtractor())
    model.freeze(spec.freeze)
    model.set_ops(ops, spec.gradient_checkpointing)
    return model.train(spec.freeze != "encoder")


def _make_clips(model: PackedModel, lengths: Sequence[float], seed: int) -> list[ClipInput]:
    rng, sample_rate = np.random.default_rng(seed), model.frame_spec.sample_rate
    waveforms = (
        rng.standard_normal(round(seconds * sample_rate), np.float32) for seconds in lengths
    )
    return [ClipInput(torch.from_numpy(waveform)) for waveform in waveforms]


def _run_pass(
    model: PackedModel, clips: list[ClipInput], dropped_layers: frozenset[int] = frozenset()
) -> Tensor:
    with torch.set_grad_enabled(model.training):
        logits = model(model.pack_on_device(clips), dropped_layers)
    if model.training:
        direction = torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()
        logits.backward(direction)
    return logits.detach()


def _compute_results(
    model: PackedModel, clips: list[ClipInput], dropped: frozenset[int]
) -> Results:
    results = {"logits": _run_pass(model, clips, dropped), **model.get_gradients()}
    model.zero_grad()
    return results


def _compute_errors(actual: Results, expected: Results) -> dict[str, float]:
    """Return relative errors by name. A missing or extra gradient has an infinite error.

    Layers are pooled, because a tensor of a few elements can be near zero by chance.
    """
    squared_errors, squared_norms = defaultdict[str, float](float), defaultdict[str, float](float)
    for name in actual.keys() & expected.keys():
        pooled_name = re.sub(r"\.layers\.\d+", ".layers.*", name)
        squared_errors[pooled_name] += float((actual[name] - expected[name]).norm()) ** 2
        squared_norms[pooled_name] += float(expected[name].norm()) ** 2
    # Some gradients are zero up to rounding error, such as that of the key projection's bias.
    floor = 1e-4 * statistics.median(squared_norms.values())
    return dict.fromkeys(actual.keys() ^ expected.keys(), float("inf")) | {
        name: (error / max(squared_norms[name], floor)) ** 0.5
        for name, error in squared_errors.items()
    }


def _is_dropout_correct(ops: Ops, config: Any) -> bool:
    """Dropout is linear: on ones its mean is 1, and `sum(output ** 2) == sum(gradient)`."""
    row_count, head_count = ops.round_up_rows(100), config.num_attention_heads
    dropout = Dropout(0.5, torch.ones(1, dtype=torch.int32, device=ops.device), 0)
    ones = torch.ones(row_count, config.hidden_size, dtype=ops.dtype, device=ops.device)
    values = ones.requires_grad_().unflatten(1, (head_count, -1))
    qkv = torch.stack([values.detach() * 0, values.detach() * 0, values], 1)
    plan = ops.plan_attention(np.full(row_count // 4, 4), row_count).to(ops.device)
    for output in (ops.dropout(ones, dropout), ops.attention(qkv, plan, None, None, dropout)):
        (gradient,) = torch.autograd.grad(output, ones, output.detach())
        mean, energy = output.float().mean().item(), output.float().square().mean().item()
        if not (abs(mean - 1) < 0.1 < energy - 1 and abs(gradient.float().mean() - energy) < 0.02):
            return False
    return True


def _time_pass(model: PackedModel, clips: list[ClipInput]) -> float:
    durations = []
    for _ in range(_TIMED_PASS_COUNT if model.ops.device.type == "cuda" else 1):
        start_time = time.perf_counter()
        model.zero_grad()
        _run_pass(model, clips).cpu()  # waits for the device
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def main() -> None:
    signal.alarm(2 * TIMEOUT_SECONDS)  # ends a hung test whose parent was killed
    print(json.dumps(run_self_test(SelfTestSpec(**json.load(sys.stdin)))))


if __name__ == "__main__":
    main()
