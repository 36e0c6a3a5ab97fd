"""Before step 1, fits a new head to the unchanged encoder, on the run's first batches.

The encoder's first gradients then come from a working head, and do not destroy its features.
"""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch

from raytrainer.errors import Interrupted, RaytrainerError
from raytrainer.models.batch import Stage
from raytrainer.models.linear_probe import fit_head
from raytrainer.models.network import Weights
from raytrainer.models.packed_model import PackedModel
from raytrainer.training.data_loader import DataLoader
from raytrainer.training.optimizer import make_non_finite_error
from raytrainer.training.runtime import Runtime

log = logging.getLogger(__name__)

_MAX_CLIPS = 2048
_MAX_STATE_ELEMENTS = 50_000_000  # over all rows and layers


class _ClipRows(NamedTuple):
    states: np.ndarray  # [rows, layers, hidden]
    targets: np.ndarray  # [rows]
    weights: np.ndarray  # [rows]


@torch.no_grad()
def init_head_from_probe(
    model: PackedModel, loader: DataLoader, max_steps: int, runtime: Runtime
) -> None:
    """Fit the head of `model` on at most `max_steps` batches of `loader`. This is a collective.

    Raises:
        Interrupted: On every rank, after a stop request. `model` is then unchanged, and the
            checkpoint of step 0 still marks its head as new.
        NonFiniteError: On every rank, if no clip has finite states.
    """
    clips = _collect_rows(model, loader, max_steps, runtime)
    outcome: Weights | RaytrainerError = {}
    if runtime.rank == 0:
        try:
            outcome = _fit_finite_clips(model, clips, runtime)
        except RaytrainerError as error:  # the other ranks are waiting for the outcome
            outcome = error
    outcome = runtime.all_gather(outcome)[0]
    if isinstance(outcome, RaytrainerError):
        raise outcome
    model.network.load_state_dict(outcome, strict=False)


def _collect_rows(
    model: PackedModel, loader: DataLoader, max_steps: int, runtime: Runtime
) -> list[_ClipRows]:
    """Return evenly spaced rows of all ranks' clips, in the order of the global batches."""
    max_rows = _MAX_STATE_ELEMENTS // (model.state_count * model.config.hidden_size)
    step_count = min(max_steps, math.ceil(min(_MAX_CLIPS, max_rows) / loader.batch_size))
    max_rows_per_clip = max(max_rows // (step_count * loader.batch_size), 1)
    local_rows = {}
    model.eval()
    for step, microbatches in enumerate(loader.iterate_steps(0, step_count), 1):
        for microbatch in microbatches:
            clips = microbatch.get_clips()
            if clips[0].stage != Stage.STATES:
                clips = model.precompute(clips, Stage.STATES)
            for example, clip in zip(microbatch.examples, clips, strict=True):
                output_count = len(example.targets)
                row_count = min(output_count, max_rows_per_clip)
                indices = ((np.arange(row_count) + 0.5) * output_count / row_count).astype(int)
                if example.weights.any():
                    local_rows[example.position] = _ClipRows(
                        clip.values.numpy()[indices],
                        example.targets[indices],
                        example.weights[indices] * output_count / row_count,
                    )
            runtime.send_heartbeat()
        if runtime.rank == 0:
            runtime.observer.on_head_init_progress(step, step_count)
        if runtime.all_reduce_sum([runtime.rank == 0 and runtime.is_stop_requested()])[0]:
            raise Interrupted
    return runtime.all_gather_sorted(local_rows)


def _fit_finite_clips(model: PackedModel, clips: list[_ClipRows], runtime: Runtime) -> Weights:
    """Return the head's parameters, fitted on those `clips` whose states are finite."""

    def poll_driver() -> None:
        runtime.send_heartbeat()
        if runtime.is_stop_requested():
            raise Interrupted

    finite_clips = [clip for clip in clips if np.isfinite(clip.states).all()]
    if not finite_clips:
        raise make_non_finite_error(
            "The head cannot be fitted, since the encoder's output is not finite for any clip"
        )
    if len(finite_clips) < len(clips):
        log.warning(
            "The head is fitted on %d of %d clips: the encoder's output for the others is not "
            "finite.",
            len(finite_clips),
            len(clips),
        )
    columns = zip(*finite_clips, strict=True)
    states, targets, weights = (torch.from_numpy(np.concatenate(column)) for column in columns)
    # A clip's frames are correlated: they count as more than one row, but fewer than all.
    weights *= math.sqrt(len(finite_clips) * len(weights)) / weights.sum()
    return fit_head(model, states, targets, weights, poll_driver)
