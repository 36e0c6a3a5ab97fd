"""The Triton kernels with dropout active, on a GPU or else in Triton's interpreter."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raytrainer.ops import Dropout, Norm
from tests.models.support import GPU_OR_CPU, build_model, make_ops
from tests.support import REPOSITORY_ROOT

HAS_GPU = GPU_OR_CPU.type == "cuda"
DTYPES = [torch.float32, torch.float16] + ([torch.bfloat16] if HAS_GPU else [])


def make_dropout(probability, seed=1, site=0):
    return Dropout(probability, torch.tensor([seed], dtype=torch.int32, device=GPU_OR_CPU), site)


def get_attention_factors(frame_count, head_count, dropout):
    """Return dropout's [heads, queries, keys] factors, through equal scores and one-hot values."""
    ops, parts = make_ops("fused"), []
    plan = ops.plan_attention(np.array([frame_count]), frame_count).to(GPU_OR_CPU)
    qkv = torch.zeros(frame_count, 3, head_count, 64, device=GPU_OR_CPU)
    for one_hot in torch.eye(frame_count, frame_count + -frame_count % 64).split(64, 1):
        qkv[:, 2] = one_hot[:, None]
        parts.append(ops.attention(qkv, plan, None, None, dropout))
    return torch.cat(parts, -1)[..., :frame_count].transpose(0, 1).double() * frame_count


def assert_same_values_and_gradients(actual, expected, inputs, tolerance):
    direction = torch.randn_like(expected)
    results = [
        (output, *torch.autograd.grad((output * direction).sum(), inputs, materialize_grads=True))
        for output in (actual, expected)
    ]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm()


def test_dropout_masks_have_expected_rate_and_are_independent():
    ops, ones = make_ops("fused"), torch.ones(256, 256, device=GPU_OR_CPU)
    masks = [
        *get_attention_factors(256, 2, make_dropout(0.1, site=2)),
        *(ops.dropout(ones, make_dropout(0.1, *key)) for key in [(1, 0), (1, 1), (2, 0), (2, 1)]),
    ]
    masks = np.stack([mask.cpu() for mask in masks])
    assert (masks == 0).mean() == pytest.approx(0.1, abs=0.002)
    assert masks.max() == pytest.approx(1 / 0.9, rel=1e-4)
    for rows in (masks[0], masks[0].T, masks[2], masks[2].T):
        correlations = np.corrcoef(rows)[np.triu_indices(256, 1)]
        assert abs(correlations.mean()) < 0.002
        assert correlations.std() == pytest.approx(1 / 16, rel=0.05)
    flattened = [*masks.reshape(len(masks), -1), masks[2].T.ravel()]
    assert np.abs(np.corrcoef(flattened) - np.eye(len(flattened))).max() < 0.02


@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_with_dropout_and_distant_keys_matches_autograd(dtype):
    ops, frame_count, dropout = make_ops("fused", dtype), 270, make_dropout(0.1)
    sizes = {"hidden_size": 128, "num_attention_heads": 2}
    model = build_model(ops="fused", num_buckets=16, max_bucket_distance=60, **sizes)
    module = model.encoder.layers[0].attention
    qkv = torch.randn(frame_count, 3, 2, 64).to(GPU_OR_CPU, dtype).requires_grad_()
    gate = torch.randn(frame_count, 2).to(GPU_OR_CPU).requires_grad_()
    plan = ops.plan_attention(np.array([frame_count]), frame_count).to(GPU_OR_CPU)
    table = ops.prepare_position_bias(model.encoder._compute_bias_table, 60, plan)
    query, key, value = qkv.double().permute(1, 2, 0, 3)
    scores = query @ key.mT / 8 + gate.T[..., None] * module.compute_bias(frame_count, frame_count)
    weights = scores.softmax(-1) * get_attention_factors(frame_count, 2, dropout)
    assert_same_values_and_gradients(
        ops.attention(qkv, plan, gate, table, dropout),
        (weights @ value).transpose(0, 1),
        (qkv, gate, module.rel_attn_embed.weight),
        max(2 * torch.finfo(dtype).eps, 1e-5),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_kernels_with_dropout_match_autograd(dtype):
    ops, dropout = make_ops("fused", dtype), make_dropout(0.25)
    shapes = [(37, 768), (37, 768), (768,), (768,)]
    residual, branch, weight, bias = (torch.randn(shape, device=GPU_OR_CPU) for shape in shapes)
    branch, norm = branch.to(dtype), Norm(weight, bias, 1e-5)
    inputs = [tensor.requires_grad_() for tensor in (residual, branch, weight, bias)]
    factors = ops.dropout(torch.ones_like(residual), dropout)

    def normalize(values):
        return F.layer_norm(values.float(), (768,), *norm)

    def add_dropout_norm():
        total = residual + branch * factors
        return total, normalize(total)

    for actual, expected in [
        (ops.add_dropout(residual, branch, dropout), residual + branch * factors),
        (ops.dropout(branch, dropout, F.gelu), F.gelu(branch.float()) * factors),
        (ops.layer_norm(branch, norm, dtype, F.gelu), F.gelu(normalize(branch))),
        (
            sum(ops.add_dropout_norm(residual, branch, dropout, norm, dtype)),
            sum(add_dropout_norm()),
        ),
    ]:
        assert_same_values_and_gradients(actual, expected, inputs, 10 * torch.finfo(dtype).eps)


@pytest.mark.skipif(HAS_GPU, reason="the other tests compile the kernels for this GPU")
def test_every_kernel_compiles_for_ampere_and_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_kernels"]
    output = subprocess.check_output(command, cwd=REPOSITORY_ROOT, env=environment, text=True)
    sources = "".join(
        file.read_text() for file in (REPOSITORY_ROOT / "raytrainer/ops/cuda").glob("*.py")
    )
    kernels = set(re.findall(r"^ +(_\w+)\[.+\]\(", sources, re.MULTILINE))  # kernel[grid](...)
    compiled = {tuple(line.split()[:2]) for line in output.splitlines()}
    assert len(kernels) == 10
    assert compiled == {(name, target) for name in kernels for target in ("sm_80", "sm_90")}
