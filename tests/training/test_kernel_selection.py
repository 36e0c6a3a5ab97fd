"""Training on the fused kernels, and the fallback to the reference kernels."""

import itertools
import logging
from unittest import mock

import pytest
import torch.distributed as dist

import raytrainer
from raytrainer import demo
from raytrainer.models.kernel_selection import KernelChoice
from raytrainer.ops.cuda import FusedOps
from raytrainer.training import worker
from tests.models.support import GPU_OR_CPU
from tests.support import (
    assert_close,
    load_last_weights,
    read_csv_rows,
    read_epoch_records,
    run_job_and_compare_ranks,
    train_in_process,
    train_on_gloo,
    write_csv,
)


def run_job_with_slow_fused_kernels_on_rank_1(job):
    choices = [KernelChoice("fused", "", 2), KernelChoice("reference", "", 0.5)]
    with mock.patch.object(worker, "choose_kernels", lambda *_: choices[dist.get_rank()]):
        return run_job_and_compare_ranks(job)


def test_all_ranks_use_reference_kernels_if_one_rank_selects_them(make_config):
    config = make_config({"train.max_steps": 1})
    train_on_gloo(config, 2, run_job_with_slow_fused_kernels_on_rank_1)
    assert read_epoch_records(config)[0]["kernels"] == "reference"


@pytest.fixture
def make_fused_config(make_config, corpus, tmp_path):
    """Return a config factory for runs that are short enough for Triton's interpreter."""
    encoder = tmp_path / "encoder"
    demo.write_encoder(encoder, **demo.SMALL_ENCODER_CONFIG | {"num_attention_heads": 1})
    manifest = write_csv(tmp_path / "valid.csv", read_csv_rows(corpus / "valid.csv")[:1])
    settings = {
        "data": {"valid": manifest, "test": None},
        "model": {"dropout": 0, "kernels": "fused", "window_seconds": 1, "encoder": encoder},
        "train": {"max_steps": 3, "fit_head": False, "lr": 1e-4},
        "scaling.device": GPU_OR_CPU.type,
    }
    return lambda overrides: make_config(settings | overrides)


@pytest.mark.parametrize(("is_synchronized", "max_batch_seconds"), [(True, 0.1), (False, 60)])
def test_replayed_layers_under_ddp_match_reference_kernels(
    make_fused_config, is_synchronized, max_batch_seconds
):
    settings = {
        "model.layerdrop": 0.5,
        "model.layerdrop_sync": is_synchronized,
        "train.max_batch_seconds": max_batch_seconds,
    }
    fused, reference = (
        make_fused_config(settings | {"name": kernels, "model.kernels": kernels})
        for kernels in ("fused", "reference")
    )
    for config in (fused, reference):
        train_on_gloo(config, 2, run_job_and_compare_ranks)
        assert read_epoch_records(config)[0]["kernels"] == config.model.kernels
    expected_losses = read_epoch_records(reference)[0]["losses"]
    assert_close(read_epoch_records(fused)[0]["losses"], expected_losses, 1e-5)
    assert_close(load_last_weights(fused), load_last_weights(reference), 1e-4)


def test_exception_in_fused_kernels_resumes_with_reference_kernels(
    make_fused_config, monkeypatch, caplog
):
    call_counter, prepare_position_bias = itertools.count(), FusedOps.prepare_position_bias

    def fail_in_second_step(*arguments):
        if next(call_counter) == 1:
            raise RuntimeError("an illegal memory access was encountered")
        return prepare_position_bias(*arguments)

    monkeypatch.setattr(FusedOps, "prepare_position_bias", fail_in_second_step)
    config = make_fused_config({"checkpoint.every_steps": 1, "scaling.max_failures": 0})
    with caplog.at_level(logging.WARNING):
        assert train_in_process(config).metrics["steps"] == 3
    assert any(
        "illegal memory access" in message and "model.kernels=reference" in message
        for message in caplog.messages
    )
    record = read_epoch_records(config)[0]
    assert (record["kernels"], record["resumed_at"]) == ("reference", [1])


def test_fused_prediction_matches_reference_kernels(make_config, corpus):
    run_path = train_in_process(make_config({"train.max_steps": 1})).path
    audio_path = corpus / "audio/test0-1-ee.wav"
    actual, expected = (
        raytrainer.load(run_path, "fp32", kernels=kernels).predict(audio_path)[0]["scores"]
        for kernels in ("fused", "reference")
    )
    assert actual == pytest.approx(expected, abs=1e-5)
