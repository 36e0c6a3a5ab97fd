"""One step's gradient, which does not depend on how workers and microbatches split the batch."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from raytrainer.config import Config
from raytrainer.models.packed_model import PackedModel
from raytrainer.seeding import Stream, create_rng
from raytrainer.training.data_loader import Microbatch
from raytrainer.training.runtime import Runtime


class GradientAccumulator:
    """Accumulates gradients over microbatches. DDP all-reduces them in the last backward pass."""

    def __init__(self, config: Config, model: PackedModel, runtime: Runtime) -> None:
        self._config, self._model, self._runtime = config, model, runtime
        self._ddp = (
            wrap_in_ddp(model, config.model.layerdrop_sync) if runtime.world_size > 1 else None
        )

    def accumulate(
        self, step: int, microbatches: list[Microbatch], loss_factor: Tensor | float
    ) -> Tensor:
        """Set `.grad` to the gradient of `loss_factor` times the loss, summed over workers.

        Returns this worker's weighted loss, on the device.
        """
        config, runtime = self._config, self._runtime
        dropped_layers: frozenset[int] = frozenset()
        if config.model.freeze != "encoder":
            if not self._model.training:  # `train` visits every submodule
                self._model.train()
            stream_rank = 0 if config.model.layerdrop_sync else runtime.rank
            rng = create_rng(config.seed, Stream.LAYERDROP, step, stream_rank)
            dropped_layers = self._model.encoder.sample_dropped_layers(rng)
        dropout_rng = create_rng(config.seed, Stream.DROPOUT, step, runtime.rank)
        torch.manual_seed(dropout_rng.integers(2**63))
        losses = []
        for microbatch in microbatches:
            is_last = microbatch is microbatches[-1]
            with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                loss = self._compute_loss(microbatch, dropped_layers)
                (loss * (loss_factor * runtime.world_size)).backward()  # DDP averages over workers
            losses.append(loss.detach())
            runtime.send_heartbeat()
        return sum(losses[1:], losses[0])

    def _compute_loss(self, microbatch: Microbatch, dropped_layers: frozenset[int]) -> Tensor:
        batch, targets, weights = microbatch.upload()
        logits = (self._ddp or self._model)(batch, dropped_layers)
        return F.cross_entropy(logits, targets, reduction="none") @ weights


def wrap_in_ddp(model: PackedModel, ranks_drop_same_layers: bool) -> DistributedDataParallel:
    """Gradients are all-reduced in one bucket per layer, while earlier layers still compute."""
    with _skip_ddp_setup_logging():
        return DistributedDataParallel(
            model,
            init_sync=False,  # every worker has loaded the same verified checkpoint
            gradient_as_bucket_view=True,
            bucket_cap_mb_list=_get_bucket_sizes_mib(model),
            # Also without LayerDrop: it keeps DDP from rebuilding its buckets, which would
            # change the order of summation, and so the rounding, after a resume.
            find_unused_parameters=True,
            skip_all_reduce_unused_params=ranks_drop_same_layers,
        )


@contextmanager
def _skip_ddp_setup_logging() -> Iterator[None]:
    """Work around a segfault in torch 2.16 with TORCH_DISTRIBUTED_DEBUG=DETAIL on gloo.

    DDP's logger casts the debug wrapper of the process group to a gloo backend.
    """
    logger_class: Any = dist.Logger
    log_setup = logger_class.set_construction_data_and_log
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        logger_class.set_construction_data_and_log = lambda *_: None
    try:
        yield
    finally:
        logger_class.set_construction_data_and_log = log_setup


def _get_bucket_sizes_mib(model: PackedModel) -> list[Any]:
    """The MiB of each layer's gradients, and of those before and after the layers.

    DDP skips a dropped layer's bucket. If a bucket had both used and unused parameters, DDP would
    synchronize with the GPU to learn what other ranks used.
    """
    layer_by_parameter = {p: layer for layer in model.encoder.layers for p in layer.parameters()}
    groups = itertools.groupby(
        model.flat_parameters, lambda flat: layer_by_parameter.get(flat.members[0])
    )
    return [sum(flat.parameter.nbytes for flat in group) / 2**20 for _, group in groups]
