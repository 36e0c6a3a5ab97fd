"""Training on storage that is slower than an epoch."""

import threading

import pytest

from benchmarks.crash_points.delayed_saves import DelayedSaveRuntime
from raytrainer.runs import checkpoint_writer
from raytrainer.runs.checkpoints import CheckpointStore
from raytrainer.runs.safetensors_buffer import SafetensorsBuffer
from raytrainer.training.worker import run_job
from tests.support import (
    StopAtStepRuntime,
    assert_runs_equal,
    get_checkpoint_store,
    get_run_directory,
    read_last_checkpoint,
    train_in_process,
    train_on_gloo,
    train_with_launcher,
)

# One step per epoch.
MANY_EPOCHS = {
    "train": {"epochs": 12, "batch_size": 12, "fit_head": False, "head_lr": 0.01},
    "checkpoint.metric": "loss",
}


def train_with_delayed_saves(config, delay_steps):
    runtime = DelayedSaveRuntime(delay_steps)
    with runtime.patch_writer_wait():
        result = train_with_launcher(config, lambda job: run_job(job, runtime))
    return result, runtime.blocked_at_steps


def read_exported_weights(config):
    return (get_run_directory(config) / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("keep", [1, 3])
def test_slow_storage_never_blocks_and_changes_no_output(make_config, monkeypatch, keep):
    settings = MANY_EPOCHS | {"checkpoint.keep": keep}
    fast_config = make_config(settings | {"name": "fast", "checkpoint.every_steps": 1})
    expected = train_in_process(fast_config).metrics
    assert 1 < expected["best_epoch"] < 12
    buffers = []
    monkeypatch.setattr(
        checkpoint_writer,
        "SafetensorsBuffer",
        lambda: buffers.append(SafetensorsBuffer()) or buffers[-1],
    )
    config = make_config(settings)
    result, blocked_at_steps = train_with_delayed_saves(config, delay_steps=100)
    assert set(blocked_at_steps) == {12}
    assert_runs_equal(config, fast_config)
    assert read_exported_weights(config) == read_exported_weights(fast_config)
    assert result.metrics["best_epoch"] == expected["best_epoch"]
    store = get_checkpoint_store(config)
    best = [
        store.read_checkpoint(e["checkpoint"]) for e in read_last_checkpoint(config).state["best"]
    ]
    assert len(best) == keep
    assert not best[0].is_resumable
    assert sum(len(buffer.data) > 0 for buffer in buffers) <= 2 + keep


def test_every_steps_waits_for_each_save(make_config):
    config = make_config({"checkpoint.every_steps": 2})
    _, blocked_at_steps = train_with_delayed_saves(config, delay_steps=100)
    assert len(blocked_at_steps) == len([2, 3, 4, 6])


def test_postponed_checkpoint_is_saved_once_the_writer_is_idle(make_config, monkeypatch):
    committed_steps, commit = [], CheckpointStore.commit

    def record_commit(store, checkpoint, launch):
        if checkpoint.is_resumable:
            committed_steps.append(checkpoint.state["step"])
        commit(store, checkpoint, launch)

    monkeypatch.setattr(CheckpointStore, "commit", record_commit)
    train_with_delayed_saves(make_config({"train.epochs": 4}), delay_steps=4)
    # Epochs end at steps 3, 6, 9 and 12. The first save is committed after step 7.
    assert committed_steps == [0, 3, 8, 12]


def test_training_waits_if_candidates_exceed_their_memory_limit(make_config, monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "_MAX_CANDIDATE_MEMORY_FRACTION", 0)
    config = make_config(MANY_EPOCHS | {"train.epochs": 6, "checkpoint.keep": 6})
    _, blocked_at_steps = train_with_delayed_saves(config, delay_steps=100)
    assert blocked_at_steps[0] == 4  # epoch 1 is in flight, and epochs 2 and 3 are candidates


def run_job_with_storage_blocked_until_last_step(job):
    runtime, is_released = StopAtStepRuntime(), threading.Event()
    write_file = CheckpointStore.write_file

    def write_when_released(*arguments):
        assert is_released.wait(60)
        return write_file(*arguments)

    CheckpointStore.write_file = write_when_released
    runtime.on_step_end = lambda progress: progress.step == 12 and is_released.set()
    return run_job(job, runtime)


def test_ranks_agree_on_skipped_checkpoints(make_config):
    config = make_config(MANY_EPOCHS)
    fast_config = make_config(MANY_EPOCHS | {"name": "fast"})
    train_on_gloo(config, 2, run_job_with_storage_blocked_until_last_step)
    train_on_gloo(fast_config, 2)
    assert_runs_equal(config, fast_config)
    assert read_exported_weights(config) == read_exported_weights(fast_config)
