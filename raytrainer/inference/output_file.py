"""The `--output` file of `predict` and `evaluate`. It protects inputs and users' files."""

import os
import posixpath
import uuid
from pathlib import Path

from raytrainer.errors import InputError
from raytrainer.inference import prediction_io, provenance
from raytrainer.inference.formats import Predictions
from raytrainer.inference.input_files import InputFiles
from raytrainer.storage import FileStat, StoragePath
from raytrainer.storage.output_validation import require_persistent_path, require_writable

_OVERWRITE_HINT = "Use a different output path, or pass --overwrite (overwrite=True in Python)."


class OutputFile:
    """A writable destination. Call `require_replaceable` before inference, and `save` after it.

    Args:
        output: A `.parquet`, `.jsonl` or `.csv` file, local or in S3.
        overwrite: Whether to replace a file that raytrainer did not write, unless it is an input.
    """

    def __init__(self, output: str | os.PathLike[str], overwrite: bool) -> None:
        self.path = validate_output_path(output)
        self._overwrite = overwrite
        # The state of the file when it was found to be raytrainer's own, unedited output.
        self._verified_stat: FileStat | None = None

    def require_replaceable(self, inputs: InputFiles) -> None:
        """Raise `InputError` if the file is one of `inputs`, or if `save` would not replace it."""
        path = self.path
        if not (file_stat := path.stat()):
            return
        recorded_hash = provenance.read_recorded_hash(path)
        is_own_output = self._has_hash(recorded_hash)
        self._require_not_input(inputs, is_own_output)
        if is_own_output:
            self._verified_stat = file_stat
        elif self._overwrite or file_stat.size == 0:
            return
        elif recorded_hash:
            raise InputError(
                f"The output {path} was modified after raytrainer wrote it. {_OVERWRITE_HINT}"
            )
        elif not provenance.could_be_predictions_for(path, inputs.list_audio_paths()):
            raise InputError(
                f"The output {path} exists, and raytrainer has no record of writing it. "
                f"{_OVERWRITE_HINT}"
            )

    def save(self, predictions: Predictions) -> None:
        """Write `predictions`.

        The file is checked again, since it can change during inference. If it must be kept,
        `predictions` go to a new file in its directory, and an `InputError` names that file.
        """
        suffix = prediction_io.get_suffix(self.path)
        with prediction_io.encode_predictions(predictions, suffix) as local_path:
            content_hash = StoragePath(str(local_path)).compute_hash()
            if self._can_replace_with(local_path):
                self.path.upload_file(local_path)
                provenance.record_hash(self.path, content_hash)
                return
            stem = posixpath.splitext(self.path.name)[0]
            fallback_path = self.path.parent / f"{stem}.{uuid.uuid4().hex[:8]}{suffix}"
            fallback_path.upload_file(local_path)
        raise InputError(
            f"The output {self.path} was not replaced: it has other content, which raytrainer has "
            f"no record of writing. The predictions are in {fallback_path}. To replace such a "
            "file, pass --overwrite (overwrite=True in Python)."
        )

    def _require_not_input(self, inputs: InputFiles, is_own_output: bool) -> None:
        input_file = inputs.find_read_file(self.path)
        if not input_file and not is_own_output:
            input_file = inputs.find_model_file(self.path)
            if not input_file and not provenance.has_prediction_layout(self.path):
                input_file = inputs.find_corpus_manifest(self.path)
        if input_file:
            alias = "" if input_file.absolute().url == self.path.url else f" ({input_file})"
            raise InputError(
                f"The output {self.path} is also an input{alias}. Inputs, including the model's "
                "files, are never replaced. Use a different output path."
            )

    def _can_replace_with(self, local_path: Path) -> bool:
        file_stat = self.path.stat()
        if self._overwrite or not file_stat or not file_stat.size:
            return True
        if file_stat == self._verified_stat:
            return True
        is_redundant = self._has_hash(
            provenance.read_recorded_hash(self.path)  # a concurrent command may have written it
        ) or provenance.have_same_predictions(self.path, StoragePath(str(local_path)))
        return is_redundant and self.path.stat() == file_stat

    def _has_hash(self, content_hash: str | None) -> bool:
        return content_hash is not None and self.path.compute_hash() == content_hash


def validate_output_path(output: str | os.PathLike[str]) -> StoragePath:
    """Return `output` as an absolute path that retries during storage outages.

    Raise `InputError` unless it has a supported suffix, and is persistent and writable.
    """
    path = StoragePath.parse(output)
    if prediction_io.get_suffix(path) not in prediction_io.SUFFIXES:
        raise InputError(f"The output {output} should end in .parquet, .jsonl or .csv.")
    if not path.is_remote:
        if ".." in path.url.split("/"):  # `absolute` would misread `symlink/..`
            path = StoragePath(os.path.realpath(path.parent.url)) / path.name
        if os.path.exists(path.url) and not path.stat():
            raise InputError(f"The output {output} exists and is not a regular file.")
    path = path.absolute()
    require_persistent_path(path, "--output")
    require_writable(path.parent, "--output")
    return StoragePath(path.url, retry_on_outage=True)
