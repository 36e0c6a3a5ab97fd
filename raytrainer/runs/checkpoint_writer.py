"""Asynchronous checkpoint writer. At most one save is in flight."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from raytrainer.errors import NonFiniteError
from raytrainer.runs.checkpoints import FROZEN_FILE, WEIGHTS_FILE, Checkpoint, CheckpointStore
from raytrainer.runs.record_io import write_history
from raytrainer.runs.safetensors_buffer import SafetensorsBuffer
from raytrainer.storage import StoragePath

type TensorsByFile = Mapping[str, Mapping[str, Tensor]]

# Of the node's memory. Only a large `checkpoint.keep` on slow storage reaches it.
_MAX_CANDIDATE_MEMORY_FRACTION = 0.125


class _Snapshot(NamedTuple):
    """A checkpoint in host memory."""

    name: str
    state: dict[str, Any]  # `TrainingState.to_json()`
    buffers: dict[str, SafetensorsBuffer]  # by file name
    copied: Future[None]  # done once `buffers` hold the tensors


class CheckpointWriter:
    """Saves checkpoints from host memory, without using the local disk.

    An epoch that ends during a save gets no full checkpoint. If its weights are among the best,
    they stay in memory as a candidate. The next save commits the candidates that are still among
    the best as weights-only checkpoints, and then the full checkpoint that refers to them. A
    candidate that a crash loses is recomputed on resume.

    Weights and moments change only in the optimizer step, so copying them overlaps the next forward
    and backward pass. The loop calls `wait_until_copied` before that step.

    Args:
        run_path: The run directory.
        launch: The number of the launch that writes.
        latest: The checkpoint that this launch started from.
        send_heartbeat: Called periodically while `wait` blocks.
    """

    def __init__(
        self,
        run_path: StoragePath,
        launch: int,
        latest: Checkpoint,
        send_heartbeat: Callable[[], None],
    ) -> None:
        self._run_path, self._launch, self._latest = run_path, launch, latest
        self._send_heartbeat = send_heartbeat
        self._store = CheckpointStore(run_path)
        self._in_flight: Future[None] | None = None
        self._copier = ThreadPoolExecutor(1, "raytrainer-snapshot")
        self._last_copy: Future[None] | None = None
        self._candidates: list[_Snapshot] = []
        # Buffers are reused, since allocating and pinning them is slower than copying.
        self._full_buffers: dict[str, SafetensorsBuffer] = {}
        self._free_candidate_buffers: list[SafetensorsBuffer] = []

    @property
    def is_busy(self) -> bool:
        """Whether a save is in flight. Raises the exception of a save that has failed."""
        if self._in_flight and self._in_flight.done():
            self._in_flight.result()
            self._in_flight = None
        return self._in_flight is not None

    @property
    def has_candidate_capacity(self) -> bool:
        """Whether one more candidate fits in memory. The first one always does."""
        weights_bytes = self._latest.files[WEIGHTS_FILE]["size"]
        max_bytes = psutil.virtual_memory().total * _MAX_CANDIDATE_MEMORY_FRACTION
        return len(self._candidates) <= max(max_bytes // weights_bytes - 1, 1)

    def wait(self) -> None:
        """Block until the save in flight is committed."""
        while self.is_busy:
            assert self._in_flight
            wait([self._in_flight], timeout=0.5)
            self._send_heartbeat()

    def wait_until_copied(self) -> None:
        """Block until no snapshot is reading the model's or the optimizer's tensors."""
        if self._last_copy:
            self._last_copy.result()

    def cancel_save(self) -> None:
        """Discard a prepared save that could not be started, so that `wait` does not block."""
        self._in_flight = None

    def update_candidates(
        self, name: str, weights: Mapping[str, Tensor], state: dict[str, Any]
    ) -> None:
        """Keep `weights` as the candidate `name`, if `state` ranks it among the best."""
        self._drop_outranked_candidates(state)
        if name in _get_best_names(state):
            free_buffers = self._free_candidate_buffers
            buffers = {WEIGHTS_FILE: free_buffers.pop() if free_buffers else SafetensorsBuffer()}
            self._candidates.append(
                self._take_snapshot(name, {WEIGHTS_FILE: weights}, state, buffers)
            )

    def prepare_save(
        self, name: str, tensors: TensorsByFile, state: dict[str, Any]
    ) -> Callable[[], None]:
        """Wait for the save in flight, and return a function that commits the checkpoint `name`.

        The checkpoint holds `tensors` and `state`. The function is for a background thread, and
        never raises: `is_busy` and `wait` do.
        """
        self.wait()
        self._drop_outranked_candidates(state)
        candidates, self._candidates = self._candidates, []
        buffers = {
            file: self._full_buffers.setdefault(file, SafetensorsBuffer()) for file in tensors
        }
        snapshot = self._take_snapshot(name, tensors, state, buffers)
        future: Future[None] = Future()
        self._in_flight = future

        def save() -> None:
            try:
                self._save(snapshot, candidates)
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        return save

    def _drop_outranked_candidates(self, state: dict[str, Any]) -> None:
        best_names = _get_best_names(state)
        self._free_candidate_buffers.extend(
            [c.buffers[WEIGHTS_FILE] for c in self._candidates if c.name not in best_names]
        )
        self._candidates = [c for c in self._candidates if c.name in best_names]

    def _take_snapshot(
        self,
        name: str,
        tensors: TensorsByFile,
        state: dict[str, Any],
        buffers: dict[str, SafetensorsBuffer],
    ) -> _Snapshot:
        """Start copying `tensors` into `buffers`."""
        device = next(iter(tensors[WEIGHTS_FILE].values())).device
        is_cuda = device.type == "cuda"
        ready_event = torch.cuda.current_stream(device).record_event() if is_cuda else None

        def copy() -> None:
            for file, buffer in buffers.items():
                buffer.copy_from(tensors[file], ready_event)

        self._last_copy = self._copier.submit(copy)
        return _Snapshot(name, state, buffers, self._last_copy)

    def _save(self, snapshot: _Snapshot, candidates: list[_Snapshot]) -> None:
        previous = self._latest
        for candidate in candidates:
            if candidate.name != snapshot.name:  # otherwise the full checkpoint has its weights
                self._commit(candidate, needs=[])
            candidate.copied.result()
            self._free_candidate_buffers.append(candidate.buffers[WEIGHTS_FILE])
        # The previous checkpoint and its best ones are the fallback if this one gets corrupted.
        needs = [previous.name, *_get_best_names(snapshot.state), *_get_best_names(previous.state)]
        self._latest = self._commit(snapshot, list(dict.fromkeys(needs)))
        if snapshot.state["history"] != previous.state["history"]:
            write_history(self._run_path, snapshot.state["history"])
        self._store.remove_superseded(previous, self._latest, self._launch)

    def _commit(self, snapshot: _Snapshot, needs: list[str]) -> Checkpoint:
        snapshot.copied.result()
        weights = snapshot.buffers[WEIGHTS_FILE].values
        if not np.isfinite([weights.min(), weights.max()]).all():
            raise NonFiniteError(
                f"Weights contain NaN or Inf at step {snapshot.state['step']}. "
                "Lower train.lr and set a new `name`."
            )
        files = {
            file: self._store.write_file(f"{snapshot.name}/{file}", buffer.data)
            for file, buffer in snapshot.buffers.items()
        }
        files[FROZEN_FILE] = self._latest.files[FROZEN_FILE]
        checkpoint = Checkpoint(snapshot.name, self._latest.model, snapshot.state, files, needs)
        self._store.commit(checkpoint, self._launch)
        return checkpoint


def _get_best_names(state: dict[str, Any]) -> list[str]:
    return [entry["checkpoint"] for entry in state["best"]]
