"""The fitting of a new head stops on request, and is never skipped silently."""

import itertools
import math
from functools import partial

import pytest

from raytrainer.errors import Interrupted, NonFiniteError
from raytrainer.models.packed_model import PackedModel
from raytrainer.training.runtime import Runtime
from raytrainer.training.worker import run_job
from tests.support import (
    CPU,
    assert_runs_equal,
    read_last_checkpoint,
    run_on_gloo,
    train_in_process,
    train_with_launcher,
)

SETTINGS = {"model.freeze": "encoder", "train.epochs": 1}
# The first three polls follow the batches, and the later ones are iterations of the solver.
POLLS_BY_PHASE = {"encoding": 2, "solving": 6}


def run_job_until_poll(job, poll_count):
    runtime, counter = Runtime(CPU), itertools.count(1)
    runtime.is_stop_requested = lambda: next(counter) >= poll_count
    return run_job(job, runtime)


def run_job_and_get_stopped_phases(job):
    stopped_phases = []
    for phase, poll_count in POLLS_BY_PHASE.items():
        try:
            if run_job_until_poll(job, poll_count) is None:
                stopped_phases.append(phase)
        except Interrupted:
            stopped_phases.append(phase)
    return stopped_phases


def assert_head_is_still_new(config):
    state = read_last_checkpoint(config).state
    assert (state["step"], state["head_is_new"]) == (0, True)


def test_stopped_fit_is_repeated_on_resume(make_config):
    config, baseline = make_config(SETTINGS), make_config(SETTINGS | {"name": "baseline"})
    for poll_count in POLLS_BY_PHASE.values():
        with pytest.raises(Interrupted):
            train_with_launcher(config, partial(run_job_until_poll, poll_count=poll_count))
        assert_head_is_still_new(config)
    train_in_process(config)
    train_in_process(baseline)
    assert_runs_equal(config, baseline)


def test_all_ranks_stop_together(make_config):
    def launch(job):
        assert run_on_gloo(2, run_job_and_get_stopped_phases, job) == [list(POLLS_BY_PHASE)] * 2

    config = make_config(SETTINGS)
    with pytest.raises(Interrupted):
        train_with_launcher(config, launch)
    assert_head_is_still_new(config)


def corrupt_states(monkeypatch, batch_count, clip_slice):
    """Make the states of the clips in `clip_slice` NaN, in the first `batch_count` batches."""
    precompute, counter = PackedModel.precompute, itertools.count()

    def precompute_with_nan(model, clips, stage):
        results = precompute(model, clips, stage)
        if next(counter) < batch_count:
            for clip in results[clip_slice]:
                clip.values.fill_(math.nan)
        return results

    monkeypatch.setattr(PackedModel, "precompute", precompute_with_nan)


def test_one_non_finite_clip_does_not_prevent_the_fit(make_config, monkeypatch, caplog):
    corrupt_states(monkeypatch, 1, slice(1))
    settings = {"model.freeze": "none", "train": {"epochs": 1, "lr": 0, "head_lr": 1e-12}}
    result = train_in_process(make_config(settings | {"data.test": None}))
    assert "fitted on 11 of 12 clips" in caplog.text
    assert len(set(result.metrics["layer_mix"])) > 1  # an unfitted mix is uniform


def test_only_non_finite_clips_are_an_error(make_config, monkeypatch):
    corrupt_states(monkeypatch, math.inf, slice(None))
    with pytest.raises(NonFiniteError, match="head cannot be fitted"):
        train_in_process(make_config({"model.freeze": "none"}))


def test_zero_head_learning_rate_is_reported(make_config, caplog):
    with pytest.raises(Interrupted):
        train_with_launcher(make_config({"train.head_lr": 0}), lambda job: None)
    assert "train.head_lr is 0, so the new head is not fitted" in caplog.text
