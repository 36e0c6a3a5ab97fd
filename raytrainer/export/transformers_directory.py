"""Exports a model as a stock transformers directory, which is uploaded once its logits verify."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import torch
import transformers

from raytrainer.data.audio.reader import AudioReader
from raytrainer.data.corpus import Clip
from raytrainer.errors import StorageError, TrainingError
from raytrainer.models.batch import ClipInput
from raytrainer.models.packed_model import PackedModel
from raytrainer.ops import create_ops
from raytrainer.runs.lease import confirm_ownership
from raytrainer.storage import StoragePath, run_files
from raytrainer.tasks import Task

_PROBE_SECONDS = 5.0
_RELATIVE_TOLERANCE = 2e-3


def export_model(
    model: PackedModel,
    task: Task,
    *,
    model_card: str,
    probe_clip: Clip,
    reader: AudioReader,
    run_path: StoragePath,
    launch: int,
    send_heartbeat: Callable[[], None],
) -> None:
    """Write `model` to the run's `model/` directory. This moves `model` to the CPU and freezes it.

    Args:
        model: The trained model.
        task: Names the transformers class that must load the export.
        model_card: The text of `README.md`.
        probe_clip: The clip on which transformers must reproduce `model`'s logits.
        reader: Reads `probe_clip`.
        run_path: The run directory.
        launch: The launch that must still own the run.
        send_heartbeat: Called periodically during the upload.
    """
    transformers.logging.disable_progress_bar()
    waveform = reader.read(probe_clip.crop(0, min(probe_clip.duration, _PROBE_SECONDS)))
    waveform = np.pad(waveform, (0, max(model.frame_spec.receptive_field - len(waveform), 0)))
    model.network.requires_grad_(False)
    model.eval().set_ops(create_ops(torch.device("cpu"), torch.float32))
    with tempfile.TemporaryDirectory(prefix="raytrainer-") as name:
        directory = Path(name)
        try:
            model.network.save_pretrained(directory)
            model.preprocessor.save_pretrained(directory)
            (directory / "README.md").write_text(model_card, encoding="utf-8")
        except Exception as error:  # safetensors raises its own type for a full disk
            raise StorageError(f"Cannot write the model to {directory}: {error}") from error
        verify_logits(directory, model, task, waveform)
        with ThreadPoolExecutor(1) as pool:
            upload = pool.submit(_upload_directory, directory, run_path, launch)
            while wait([upload], timeout=0.5).not_done:
                send_heartbeat()
            upload.result()


@torch.no_grad()
def verify_logits(directory: Path, model: PackedModel, task: Task, waveform: np.ndarray) -> None:
    """Raise unless the export in `directory` reproduces `model`'s logits for `waveform`."""
    stock_model, loading_info = getattr(transformers, task.auto_class).from_pretrained(
        directory, output_loading_info=True
    )
    preprocessor = transformers.AutoFeatureExtractor.from_pretrained(directory)
    inputs = preprocessor(waveform, sampling_rate=model.frame_spec.sample_rate, return_tensors="pt")
    actual = stock_model.eval()(inputs["input_values"]).logits.flatten(0, -2)  # [outputs, labels]
    expected = model(model.pack([ClipInput(torch.from_numpy(waveform))]))
    relative_error = float((expected - actual).abs().max() / expected.abs().max().clamp(min=1))
    missing_keys = sorted(loading_info["missing_keys"])
    if missing_keys or not relative_error <= _RELATIVE_TOLERANCE:  # NaN fails too
        raise TrainingError(
            f"transformers {transformers.__version__} does not reproduce the model's logits "
            f"from its export (relative error {relative_error:.2g}, missing keys {missing_keys}). "
            "The checkpoints are kept."
        )


def _upload_directory(directory: Path, run_path: StoragePath, launch: int) -> None:
    # config.json goes last, since its presence marks a directory as a model.
    for file in sorted(directory.iterdir(), key=lambda file: file.name == "config.json"):
        confirm_ownership(run_path, launch)
        (run_path / run_files.MODEL / file.name).write_bytes(file.read_bytes())
