import os
import time

import numpy as np
import psutil
import pytest
import torch

from raytrainer.ops.cpu import spin_control
from raytrainer.ops.cpu.attention import attend_bucket
from raytrainer.ops.cpu.dropout import ByteDropout, sample_keep_mask


def test_dropout_has_expected_rate_scale_and_gradient():
    values = torch.ones(1000, 1001, requires_grad=True)
    torch.manual_seed(0)
    output = ByteDropout.apply(values, 0.1)
    output.sum().backward()
    assert (output == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert output.max().item() == pytest.approx(1 / 0.9, rel=1e-4)
    assert torch.equal(values.grad, output)
    assert not torch.equal(ByteDropout.apply(values, 0.1), output)


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5])
def test_dropout_masks_have_expected_rate_and_are_independent(probability):
    torch.manual_seed(0)
    shape = torch.Size([2048, 3072])
    first, second = (sample_keep_mask(shape, probability).float() for _ in range(2))
    assert 1 - first.mean().item() == pytest.approx(probability, rel=0.1, abs=0)
    pairs = [(first, second), first.chunk(2), first.chunk(3)[:2], (first[:, 1:], first[:, :-1])]
    for pair in pairs:
        assert abs(np.corrcoef(*(part.flatten() for part in pair))[0, 1]) < 0.01


@pytest.mark.parametrize("lengths", [[1], [37], [16, 9, 12]])
def test_attention_with_dropout_matches_autograd(lengths):
    batch_size, max_length = len(lengths), lengths[0]
    shapes = [
        (batch_size, max_length, 3, 2, 8),
        (batch_size, max_length, 2),
        (2, max_length, max_length),
    ]
    inputs = qkv, gate, bias = [torch.randn(shape, requires_grad=True) for shape in shapes]
    key_mask = (torch.arange(max_length) < torch.tensor(lengths)[:, None, None, None]).float().log()
    torch.manual_seed(0)
    actual = attend_bucket(qkv, key_mask, gate, bias, 0.3)
    torch.manual_seed(0)
    keep_mask = sample_keep_mask(torch.Size([batch_size, *bias.shape]), 0.3)
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    scores = query @ key.mT / 8**0.5 + gate.mT[..., None] * bias + key_mask
    expected = (scores.softmax(-1) * keep_mask / 0.7 @ value).transpose(1, 2).flatten(0, 1)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out.sin().sum(), inputs)) for out in (actual, expected))
    )


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="it needs GNU OpenMP")
def test_idle_thread_pool_exists_only_during_cpu_contention(monkeypatch):
    def wait_until(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    values = torch.randn(1000, 1000)
    expected, process, clocks = values.sum(), psutil.Process(), [time.monotonic]
    monkeypatch.setattr(spin_control, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(spin_control, "_read_wait_seconds", lambda: clocks[-1]())
    thread_ids = {thread.id for thread in process.threads()}

    def count_new_threads():
        return len({thread.id for thread in process.threads()} - thread_ids)

    with spin_control.limit_spinning_under_contention():
        wait_until(lambda: count_new_threads() == 2 + os.cpu_count())
        assert torch.equal(values.sum(), expected)
        clocks.append(lambda: 0)
        wait_until(lambda: count_new_threads() == 1)
    wait_until(lambda: count_new_threads() == 0)
