"""A training step on a GPU queues its work without waiting for any of it."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from raytrainer.config import TrainConfig
from raytrainer.runs.state import TrainingState
from raytrainer.training.optimizer import Optimizer
from raytrainer.training.train_step import wrap_in_ddp
from tests.models.support import GPU_OR_CPU, build_model, make_clips, make_ops


@pytest.fixture
def nccl_group():
    backend, store = "cpu:gloo,cuda:nccl", dist.HashStore()
    dist.init_process_group(backend, store=store, rank=0, world_size=1, device_id=GPU_OR_CPU)
    yield
    torch.cuda.set_sync_debug_mode("default")
    dist.destroy_process_group()


@pytest.mark.skipif(GPU_OR_CPU.type != "cuda", reason="it needs a GPU")
@pytest.mark.parametrize(
    ("ops", "dtype"), [("fused", torch.bfloat16), ("reference", torch.float16)]
)
def test_step_under_ddp_with_layerdrop_never_synchronizes(nccl_group, ops, dtype):
    model = build_model(hidden_dropout=0.1, attention_dropout=0.1).train()
    model.freeze("conv")
    model.set_ops(make_ops(ops, dtype))
    ddp = wrap_in_ddp(model, ranks_drop_same_layers=True)
    optimizer = Optimizer(model, TrainConfig(), TrainingState(loss_scale=1.0))
    clips, rng = make_clips(9000, 4000), np.random.default_rng(0)
    masks = [model.encoder.sample_mask(model.count_frames(clip), rng) for clip in clips]
    # Older versions of DDP, as in torch 2.11, do not size their initial buckets by the list.
    later_steps = [{1}, {2}] if torch.__version__ >= "2.16" else [set()]
    for dropped_layers in (set(), *later_steps):  # the first step captures graphs and fills caches
        ddp(model.pack_on_device(clips, masks), frozenset(dropped_layers)).sum().backward()
        outcome = optimizer.step(1e-4, 1e-4)
        torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        outcome.tolist()
