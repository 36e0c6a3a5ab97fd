"""Temperature scaling: one divisor of the logits, fitted so that confidence matches accuracy."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize

from raytrainer.data.corpus import Clip, Corpus
from raytrainer.errors import StorageError
from raytrainer.models.packed_model import PackedModel
from raytrainer.tasks import Task
from raytrainer.tasks.metrics import log_softmax

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.25, 100.0
_MAX_SAMPLED_OUTPUTS = 100_000
_MAX_SAMPLED_LOGITS = 4_000_000  # outputs times labels
_MAX_BUFFER_MEMORY_BYTES = 64 * 2**20


class OutputSample(NamedTuple):
    """Some of one clip's outputs."""

    logits: np.ndarray  # [outputs, labels]
    targets: np.ndarray  # [outputs] class indices


class OutputSampler:
    """Selects a bounded number of evenly spaced outputs of `corpus`, however it is sharded."""

    def __init__(self, task: Task, corpus: Corpus) -> None:
        self._task = task
        total_count = min(_MAX_SAMPLED_OUTPUTS, _MAX_SAMPLED_LOGITS // len(task.labels))
        cumulative_weights = np.cumsum(task.get_loss_weights(corpus.durations))
        cumulative_counts = np.rint(cumulative_weights / cumulative_weights[-1] * total_count)
        self._max_counts = np.diff(cumulative_counts, prepend=0).astype(int)  # [clips]

    def sample_outputs(self, clip_index: int, clip: Clip, logits: np.ndarray) -> OutputSample:
        """Return the selected rows of the [outputs, labels] `logits` of `clip`, possibly none."""
        count = min(self._max_counts[clip_index], len(logits))
        indices = ((np.arange(count) + 0.5) * len(logits) / max(count, 1)).astype(int)
        targets = self._task.make_targets(clip.timeline, len(logits))
        return OutputSample(logits[indices], targets[indices])


def fit_temperature(samples: Sequence[OutputSample]) -> float:
    """Return the temperature that minimizes the regularized cross-entropy of `samples`.

    Without regularization, a few clips that are all classified correctly would give 0. The targets
    are smoothed by the rule of succession, as in Platt scaling, and the temperature's logarithm has
    a standard normal prior. Both count clips, since a clip's frames are correlated.
    """
    logits = np.concatenate([sample.logits for sample in samples])
    targets = np.concatenate([sample.targets for sample in samples])
    clip_count = sum(len(sample.targets) > 0 for sample in samples)
    smoothing = 1 / (clip_count + 2)
    smoothed_targets = np.full(logits.shape, smoothing / max(logits.shape[1] - 1, 1))
    smoothed_targets[np.arange(len(targets)), targets] = 1 - smoothing

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits.astype(np.float64) / math.exp(log_temperature))
        cross_entropy = -(smoothed_targets * log_probabilities).sum(1).mean()
        return cross_entropy + log_temperature**2 / (2 * clip_count)

    bounds = (math.log(_MIN_TEMPERATURE), math.log(_MAX_TEMPERATURE))
    return math.exp(optimize.minimize_scalar(compute_loss, bounds=bounds, method="bounded").x)


@torch.no_grad()
def fold_temperature(model: PackedModel, temperature: float) -> None:
    """Divide the logits of `model` by `temperature`, by scaling its last linear layer in place."""
    for parameter in model.network.classifier.parameters():
        parameter /= temperature


class LogitBuffer:
    """A list of [outputs, `label_count`] float32 arrays that moves to a temporary file if large."""

    def __init__(self, label_count: int) -> None:
        self._label_count = label_count
        self._byte_counts: list[int] = []
        self._file = tempfile.SpooledTemporaryFile(_MAX_BUFFER_MEMORY_BYTES)  # noqa: SIM115

    def append(self, logits: np.ndarray) -> None:
        try:
            self._byte_counts.append(self._file.write(logits.astype(np.float32).tobytes()))
        except OSError as error:
            raise StorageError(
                f"Cannot write the validation logits to {tempfile.gettempdir()}: {error}. "
                "Free space there or set TMPDIR. The same command resumes."
            ) from error

    def __iter__(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        for byte_count in self._byte_counts:
            data = self._file.read(byte_count)
            yield np.frombuffer(data, np.float32).reshape(-1, self._label_count)

    def close(self) -> None:
        self._file.close()
