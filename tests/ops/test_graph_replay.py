"""Layers replayed from static buffers: as CUDA graphs on a GPU, and as plain calls on a CPU."""

import numpy as np
import pytest
import torch

from raytrainer.ops import LayerInputs
from raytrainer.ops.layer_runner import EagerLayerRunner
from raytrainer.ops.weight_cache import WeightCache
from tests.models.support import (
    GPU_OR_CPU,
    assert_gradients_close,
    build_model,
    compute_gradients,
    get_gradients,
    make_clips,
    make_ops,
    run_model,
)

# (dropped layers, clip lengths of each microbatch). The second step exceeds the buffer capacity.
STEPS = [
    ({1}, [(8000, 3000)]),
    ({2}, [(5000,), (20800, 20800, 20800, 20800, 900)]),
    (set(), [(700,), (4000,)]),
]


def run_steps(model):
    gradients = []
    for step, (dropped_layers, microbatches) in enumerate(STEPS):
        torch.manual_seed(step)
        model.zero_grad()
        for lengths in microbatches:
            run_model(model, make_clips(*lengths), None, dropped_layers).sin().sum().backward()
        gradients.append(get_gradients(model))
        for parameter in model.parameters():
            parameter.data.mul_(1.01)
    return gradients


@pytest.mark.parametrize(("freeze", "use_layer_mix"), [("conv", True), (1, False)])
def test_replayed_steps_match_eager_steps(freeze, use_layer_mix):
    results = []
    for is_replayed in (True, False):
        model = build_model(
            ops="fused",
            use_weighted_layer_sum=use_layer_mix,
            hidden_dropout=0.2,
            num_attention_heads=1,
        ).train()
        model.freeze(freeze)
        if not is_replayed:
            model.ops.create_layer_runner = EagerLayerRunner
        results.append(run_steps(model))
    for replayed, eager in zip(*results, strict=True):
        assert_gradients_close(replayed, eager)


def test_gradients_are_bit_equal_for_the_same_seed_only():
    model = build_model(ops="fused", attention_dropout=0.2, num_hidden_layers=1).train()
    model.freeze("conv")
    results = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        results.append(compute_gradients(model, run_model(model, make_clips(22000, 4000))))
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=0)
    assert not torch.equal(*(result["layer_weights"] for result in results[:2]))


def test_backward_after_another_forward_is_rejected():
    model, clips = build_model(ops="fused", num_hidden_layers=1), make_clips(800)
    overwritten = run_model(model, clips)
    run_model(model, clips)
    with pytest.raises(RuntimeError, match="call backward before the next forward"):
        overwritten.sum().backward()


def test_row_counts_are_few_and_padding_is_small():
    round_up_rows = make_ops("fused").round_up_rows
    padded = np.array([round_up_rows(count) for count in range(1, 2**14)])
    assert len(set(padded[:3000])) == 20 and len(set(padded)) == 40
    assert (padded[1024:] / np.arange(1025, 2**14)).max() <= 1.125


@pytest.mark.parametrize(("order", "max_captures"), [(np.sort, 20), (np.array, 50)])
def test_captures_and_buffers_are_bounded_for_any_lengths(order, max_captures):
    ops, weight = make_ops("fused"), torch.nn.Parameter(torch.ones(4, device=GPU_OR_CPU))
    cache = WeightCache({"weight": ([weight], torch.float32)}, merge_matrices=True)
    runner = ops.create_layer_runner(
        lambda index, weights, states, inputs: states * weights["weight"], [cache], False
    )
    for frame_count in order(np.random.default_rng(0).integers(1, 3000, 400)).tolist():
        states = torch.ones(ops.round_up_rows(frame_count), 4, device=GPU_OR_CPU)
        plan = ops.plan_attention(np.array([frame_count]), len(states))
        weight.grad = None
        runner(states, LayerInputs(plan, None, None), frozenset())[-1].sum().backward()
        assert weight.grad.tolist() == [len(states)] * 4
    assert runner.capture_count <= max_captures + 1
    assert runner.capacity <= 1.25 * 3072
