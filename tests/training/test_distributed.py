"""Gradients and collectives under DDP, on gloo. `run_job_*` functions run in the workers."""

import itertools
import json
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from raytrainer import TrainingError
from raytrainer.models.wav2vec2 import masking
from raytrainer.ops.reference import ReferenceOps
from raytrainer.training import worker
from raytrainer.training.loop import TrainingLoop
from raytrainer.training.optimizer import Optimizer
from raytrainer.training.train_step import GradientAccumulator, wrap_in_ddp
from tests.models.support import build_model, make_clips
from tests.support import (
    load_last_weights,
    read_csv_rows,
    read_epoch_records,
    read_last_checkpoint,
    run_job_and_compare_ranks,
    run_job_on_cpu,
    run_on_gloo,
    train_on_gloo,
    write_csv,
)


def run_job_and_trace_steps(job, output_directory):
    """Write each step's dropped layers and microbatch loss weights to `rank-N.json`."""
    trace = {"dropped_layers": [], "loss_weights": []}
    sample_dropped_layers, accumulate = (
        masking.sample_dropped_layers,
        GradientAccumulator.accumulate,
    )

    def record_dropped_layers(*arguments):
        dropped_layers = sample_dropped_layers(*arguments)
        trace["dropped_layers"].append(sorted(dropped_layers))
        return dropped_layers

    def record_loss_weights(accumulator, step, microbatches, *arguments):
        trace["loss_weights"].append([float(microbatch.weight) for microbatch in microbatches])
        return accumulate(accumulator, step, microbatches, *arguments)

    with (
        mock.patch.object(masking, "sample_dropped_layers", record_dropped_layers),
        mock.patch.object(GradientAccumulator, "accumulate", record_loss_weights),
    ):
        result = run_job_and_compare_ranks(job)
    (output_directory / f"rank-{dist.get_rank()}.json").write_text(json.dumps(trace))
    return result


@pytest.mark.parametrize("accumulates", [False, True], ids=["one microbatch", "accumulated"])
@pytest.mark.parametrize(("layerdrop", "is_synchronized"), [(0.5, True), (0.5, False), (0, True)])
def test_layerdrop_keeps_weights_equal_across_ranks(
    make_config, corpus, tmp_path, layerdrop, is_synchronized, accumulates
):
    config = make_config(
        {
            "model.layerdrop": layerdrop,
            "model.layerdrop_sync": is_synchronized,
            "model.gradient_checkpointing": accumulates,
            "train": {"batch_size": 11, "epochs": 3},
            "train.max_batch_seconds": 0.1 if accumulates else 60,
        }
    )
    result = train_on_gloo(config, 2, partial(run_job_and_trace_steps, output_directory=tmp_path))
    assert (result.metrics["steps"], result.metrics["skipped_steps"]) == (6, 0)

    traces = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    dropped_on_rank_0, dropped_on_rank_1 = (trace["dropped_layers"] for trace in traces)
    assert any(dropped_on_rank_0) == any(dropped_on_rank_1) == (layerdrop > 0)
    assert (dropped_on_rank_0 == dropped_on_rank_1) == is_synchronized
    assert all((len(trace["loss_weights"][0]) > 1) == accumulates for trace in traces)
    # With 12 clips and batch_size=11, one rank has no clip in every second step.
    active_rank_counts = [
        sum(any(trace["loss_weights"][step]) for trace in traces) for step in range(6)
    ]
    assert active_rank_counts == [2, 1] * 3

    # The ranks would also be equal if no layer were updated.
    initial_weights = safetensors.torch.load_file(corpus / "encoder/model.safetensors")
    final_weights = load_last_weights(config)
    for layer_index in range(3):
        name = f"encoder.layers.{layer_index}.feed_forward.output_dense.weight"
        assert not torch.equal(final_weights[f"wavlm.{name}"], initial_weights[name]), name


def run_job_with_time_masks_on_rank_1(job):
    sample_mask = masking.sample_mask

    def sample_mask_on_rank_1(*arguments):
        mask = sample_mask(*arguments)
        if dist.get_rank() != 1:
            mask.frames[:] = False
        return mask

    with mock.patch.object(masking, "sample_mask", sample_mask_on_rank_1):
        return run_job_and_compare_ranks(job)


@pytest.mark.parametrize("time_mask", ["on", "off", "one rank"])
@pytest.mark.parametrize("freeze", ["none", "conv", 2, "encoder"])
def test_only_trainable_weights_are_updated(make_config, corpus, freeze, time_mask):
    config = make_config(
        {
            "model.freeze": freeze,
            "model.time_mask": 0 if time_mask == "off" else 0.3,
            "model.layerdrop": 0,
            "train.epochs": 1,
        }
    )
    if time_mask == "one rank":
        train_on_gloo(config, 2, run_job_with_time_masks_on_rank_1)
    else:
        train_on_gloo(config, 2, run_job_and_compare_ranks)
    initial_weights = safetensors.torch.load_file(corpus / "encoder/model.safetensors")
    final_weights = load_last_weights(config)
    for name, initial_value in initial_weights.items():
        # Softmax is invariant to the key bias, so that has no gradient.
        if f"wavlm.{name}" not in final_weights or name.endswith("k_proj.bias"):
            continue
        is_trainable = {
            "none": True,
            "conv": "feature_extractor" not in name,
            2: "encoder.layers.2." in name,
            "encoder": False,
        }[freeze]
        is_updated = not torch.equal(initial_value, final_weights[f"wavlm.{name}"])
        assert is_updated == is_trainable, name


def run_job_and_save_gradients(job):
    step = Optimizer.step

    def save_gradients_and_step(optimizer, *learning_rates):
        gradients = {
            name: value.clone() for name, value in optimizer._model.get_gradients().items()
        }
        safetensors.torch.save_file(gradients, f"{job.run_path}/gradients-{dist.get_rank()}")
        return step(optimizer, *learning_rates)

    with mock.patch.object(Optimizer, "step", save_gradients_and_step):
        return run_job_on_cpu(job)


@pytest.mark.parametrize("task", ["utterance", "frame"])
def test_gradient_is_independent_of_world_size_and_microbatch_size(make_config, task):
    gradients, losses = [], []
    for world_size, max_batch_seconds in [(1, 60), (1, 0.1), (2, 1.5), (3, 60)]:
        config = make_config(
            {
                "name": f"run-{len(gradients)}",
                "task": task,
                "data.background": "ah",
                "model": {"dropout": 0, "layerdrop": 0.4},
                "train": {"max_steps": 1, "batch_size": 7, "class_weights": {"ee": 20}},
                "train.max_batch_seconds": max_batch_seconds,
            }
        )
        result = train_on_gloo(config, world_size, run_job_and_save_gradients)
        gradients.append(safetensors.torch.load_file(f"{result.path}/gradients-0"))
        losses.append(read_epoch_records(config)[0]["train_loss"])
    for actual in gradients[1:]:
        torch.testing.assert_close(actual, gradients[0], rtol=1e-3, atol=1e-6)
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)


@pytest.mark.parametrize(("clip_count", "world_sizes"), [(5, (1, 2, 3)), (1, (1, 2))])
def test_validation_counts_each_clip_once(make_config, corpus, tmp_path, clip_count, world_sizes):
    manifest = write_csv(tmp_path / "valid.csv", read_csv_rows(corpus / "valid.csv")[:clip_count])
    settings = {"data.valid": manifest, "train": {"max_steps": 1, "lr": 0, "head_lr": 0}}
    results = [
        train_on_gloo(make_config(settings | {"name": f"workers-{world_size}"}), world_size)
        for world_size in world_sizes
    ]
    expected = results[0].metrics["valid"]
    for result in results:
        scores = result.metrics["valid"]
        assert scores["clips"] == np.sum(scores["confusion"]) == clip_count
        assert scores == expected | {"loss": pytest.approx(expected["loss"], abs=1e-6)}


def run_job_with_infinite_loss(job, step_indices):
    """Make rank 1's loss infinite in `step_indices`. Each step must have one microbatch."""
    compute_loss, step_counter = GradientAccumulator._compute_loss, itertools.count()

    def inject_infinite_loss(*arguments):
        loss = compute_loss(*arguments)
        is_injected = next(step_counter) in step_indices and dist.get_rank() == 1
        return loss * math.inf if is_injected else loss

    with mock.patch.object(GradientAccumulator, "_compute_loss", inject_infinite_loss):
        return run_job_and_compare_ranks(job)


@pytest.mark.parametrize(("precision", "expected_loss_scale"), [("fp32", 2**14), ("fp16", 2**12)])
def test_all_ranks_skip_step_with_non_finite_gradient(make_config, precision, expected_loss_scale):
    config = make_config({"train.precision": precision})
    result = train_on_gloo(config, 2, partial(run_job_with_infinite_loss, step_indices=(1, 2)))
    assert result.metrics["skipped_steps"] == 2
    assert all(math.isfinite(record["train_loss"]) for record in read_epoch_records(config))
    assert read_last_checkpoint(config).state["loss_scale"] == expected_loss_scale


def test_persistent_overflow_fails_the_run_and_last_checkpoint_stays_finite(make_config):
    config = make_config({"train.epochs": 9})
    with pytest.raises(TrainingError, match=r"gradient.* 10 .*steps"):
        train_on_gloo(config, 2, partial(run_job_with_infinite_loss, step_indices=range(3, 99)))
    assert all(value.isfinite().all() for value in load_last_weights(config).values())


def run_job_and_count_collectives(job):
    counts_by_step = [0]  # the first entry counts the collectives before the first step
    train_step, all_reduce = TrainingLoop._train_step, dist.all_reduce

    def start_count_and_train_step(*arguments):
        counts_by_step.append(0)
        return train_step(*arguments)

    def count_all_reduce(tensor):
        counts_by_step[-1] += 1
        all_reduce(tensor)

    with (
        # With `ReferenceOps`, the loop runs as on a GPU.
        mock.patch.object(
            worker, "create_ops", lambda device, dtype, _: ReferenceOps(device, dtype)
        ),
        mock.patch.object(TrainingLoop, "_train_step", start_count_and_train_step),
        mock.patch.object(dist, "all_reduce", count_all_reduce),
    ):
        result = run_job_on_cpu(job)
    assert counts_by_step[1:-1] == [1] * 11, counts_by_step
    return result


def test_step_makes_one_host_collective(make_config):
    config = make_config({"train": {"batch_size": 1, "epochs": 1, "precision": "fp16"}})
    assert train_on_gloo(config, 2, run_job_and_count_collectives).metrics["steps"] == 12


def record_layers_by_bucket():
    """Return the layer indices in each reduced bucket. None is a parameter outside the layers."""
    model, layers_by_bucket = build_model(style="large"), []
    model.freeze("conv")
    layer_index_by_member = {
        parameter: index
        for index, layer in enumerate(model.encoder.layers)
        for parameter in layer.parameters()
    }
    layer_indices = {
        flat.parameter: layer_index_by_member.get(flat.members[0]) for flat in model.flat_parameters
    }

    def record_bucket(_, bucket):
        layers_by_bucket.append({layer_indices[parameter] for parameter in bucket.parameters()})
        return default_hooks.allreduce_hook(None, bucket)

    ddp = wrap_in_ddp(model, ranks_drop_same_layers=True)
    ddp.register_comm_hook(None, record_bucket)
    ddp(model.pack(make_clips(4000)), frozenset({1})).sum().backward()
    return layers_by_bucket


def test_ddp_reduces_one_bucket_per_layer_and_skips_dropped_layers():
    assert run_on_gloo(2, record_layers_by_bucket) == [[{None}, {2}, {0}, {None}]] * 2
