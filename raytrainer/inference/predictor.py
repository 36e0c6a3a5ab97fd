"""Runs a trained model on clips to produce prediction rows, in the driver or in a Ray worker."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from raytrainer.config import Kernels, Precision
from raytrainer.data.audio.probe import ProgressCallback
from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Clip, Corpus
from raytrainer.data.inputs import require_model_labels
from raytrainer.data.validation import RowError, validate_rows
from raytrainer.errors import InputError, RaytrainerError
from raytrainer.inference.windowed_inference import WindowedInference
from raytrainer.models.builder import load_classifier, serialize_configs
from raytrainer.models.kernel_selection import SelfTestSpec, choose_kernels
from raytrainer.models.network import get_architecture
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import PretrainedModel
from raytrainer.models.saved_head import SINGLE_LABEL, get_problem_type
from raytrainer.ops import Ops, create_ops
from raytrainer.ops.precision import DTYPES, resolve_precision
from raytrainer.tasks import PREDICTION_ONLY_TASKS, Task, find_task_class

log = logging.getLogger(__name__)

_CPU_BATCH_SECONDS = 30
_GPU_BATCH_SECONDS = 320

PredictionRow = dict[str, Any]


def create_task(model: PackedModel) -> Task:
    """Instantiate the task that matches the classification head of `model`."""
    architecture = get_architecture(model.config.to_dict())
    task_class = PREDICTION_ONLY_TASKS.get(get_problem_type(model.config))
    task_class = task_class or find_task_class(architecture)
    assert task_class is not None
    return task_class(model.labels, model.frame_spec, model.min_segment_seconds)


class Predictor:
    """Runs the trained classifier `pretrained` on `device`, by default a GPU if there is one."""

    def __init__(
        self,
        pretrained: PretrainedModel,
        precision: Precision,
        device: str | None,
        kernels: Kernels,
    ) -> None:
        self.model = load_classifier(pretrained)
        self.model.network.requires_grad_(False)
        self.task = create_task(self.model)
        self._name = pretrained.name
        self._precision = precision
        self._kernels = kernels
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))

    @cached_property
    def _ops(self) -> Ops:
        """Selected on first use: a driver that only sends the model to workers needs no kernels."""
        device = self._device
        if device == torch.device("cuda"):
            device = torch.device("cuda", torch.cuda.current_device())
        precision = resolve_precision(self._precision, device, self._kernels)
        model_config, _ = serialize_configs(self.model)
        self_test_spec = SelfTestSpec(model_config, str(device), precision)
        choice = choose_kernels(self._kernels, self_test_spec)
        if device.type == "cuda":
            log.info("Using the %s kernels: %s.", choice.kernels, choice.reason)
        self.model.set_ops(create_ops(device, DTYPES[precision], choice.kernels == "fused"))
        return self.model.ops

    def require_single_label(self) -> None:
        """Raise `InputError` unless the model predicts one class, which evaluation requires."""
        if (problem_type := get_problem_type(self.model.config)) != SINGLE_LABEL:
            raise InputError(
                f"{self._name} has problem_type {problem_type}, and `evaluate` scores only "
                "single-label classifiers. Use `raytrainer predict` to get its outputs."
            )

    def validate_rows(
        self,
        rows: pa.Table,
        has_references: bool,
        background: str | None,
        on_progress: ProgressCallback | None,
    ) -> tuple[Corpus, list[RowError]]:
        """Return the valid clips of the manifest `rows`, and an error for each invalid row.

        With `has_references`, a label that is not one of the model's raises `InputError`.
        With a `background` label, the rows are events and each file becomes one clip.
        """
        if has_references:
            self.require_single_label()
        corpus, row_errors = validate_rows(rows, has_references, background, on_progress)
        if has_references:
            require_model_labels(corpus.get_label_durations()["label"], rows, self.task.labels)
        return corpus, row_errors

    def predict(
        self,
        clips: Sequence[Clip] | Corpus,
        has_references: bool,
        on_batch: Callable[[float], None] = lambda seconds: None,
    ) -> Iterator[PredictionRow]:
        """Yield a row for each of `clips`, in order, with its reference if `has_references`.

        `on_batch` is called after each batch with its audio duration in seconds.
        """
        reader = AudioReader(self.model.frame_spec.sample_rate)
        batch_seconds = _GPU_BATCH_SECONDS if self._ops.is_launch_bound else _CPU_BATCH_SECONDS
        inference = WindowedInference(
            self.model, self.task, reader, batch_seconds, on_batch=on_batch
        )
        with self._ops.manage_threads():
            for clip, logits in inference.compute_logits((None, clip) for clip in clips):
                if not np.isfinite(logits).all():
                    raise RaytrainerError(
                        f"The logits of {clip} contain NaN or Inf. Try --precision fp32."
                    )
                yield self.task.make_prediction_row(logits, clip, has_references)

    def predict_with_error_rows(
        self, rows: pa.Table, has_references: bool, background: str | None
    ) -> list[PredictionRow]:
        """Return predictions for the manifest `rows`, in order. A failed clip gets an `error` row.

        `has_references` and `background` are as in `validate_rows`.
        """
        corpus, row_errors = self.validate_rows(rows, has_references, background, None)
        try:
            predictions = list(self.predict(corpus, has_references))
        except RaytrainerError:  # retry clip by clip, to isolate the failure
            predictions = [self._predict_single_clip(clip, has_references) for clip in corpus]
        if background is not None:  # a file is one clip, so keep one error per file, at its index
            file_indices = {path: i for i, path in enumerate(rows["audio"].unique().to_pylist())}
            errors_by_file = {error.audio: error for error in row_errors}
            row_errors = [
                error._replace(row_index=file_indices.get(path, error.row_index))
                for path, error in errors_by_file.items()
            ]
        for error in sorted(row_errors):
            predictions.insert(error.row_index, {"path": error.audio, "error": error.message})
        return predictions

    def _predict_single_clip(self, clip: Clip, has_references: bool) -> PredictionRow:
        try:
            return next(self.predict([clip], has_references))
        except RaytrainerError as error:
            return clip.id_fields | {"error": str(error)}
