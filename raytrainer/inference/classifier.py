"""The public inference API: the `Classifier` that `raytrainer.load` returns."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import pyarrow as pa

from raytrainer.config import Kernels, Precision, ReadingConfig
from raytrainer.data.corpus import Clip, Corpus
from raytrainer.data.inputs import filter_valid_clips, read_labelled_rows
from raytrainer.data.manifests import MissingColumnError
from raytrainer.errors import InputError
from raytrainer.inference.arrays import is_array_input
from raytrainer.inference.formats import count_rows
from raytrainer.inference.input_files import InputFiles
from raytrainer.inference.output_file import OutputFile
from raytrainer.inference.predictor import PredictionRow, Predictor
from raytrainer.inference.sharding import InferenceJob
from raytrainer.inference.sources import has_optional_channels, normalize_inputs, read_inputs
from raytrainer.models.builder import to_pretrained
from raytrainer.models.pretrained import read_pretrained
from raytrainer.observer import Observer
from raytrainer.records import Scores
from raytrainer.storage import StoragePath, run_files
from raytrainer.tasks.class_scores import to_plain_row
from raytrainer.tasks.statistics import compute_scores_with_intervals

log = logging.getLogger(__name__)

OutputPath = str | os.PathLike[str]


class Classifier:
    """A trained model. Create one with `raytrainer.load`.

    If `workers` is set, a method shards the clips across that many Ray workers. An unreadable clip
    then produces a row with an `error` key instead of an exception.
    """

    def __init__(
        self,
        name: str,
        precision: Precision,
        device: str | None,
        run_inference_job: Callable[[InferenceJob, Observer], Iterator[PredictionRow]],
        observer: Observer | None = None,
        kernels: Kernels = "auto",
    ) -> None:
        _require_choice("precision", precision, get_args(Precision))
        _require_choice("kernels", kernels, get_args(Kernels))
        self._predictor = Predictor(read_pretrained(name), precision, device, kernels)
        self._model_path = StoragePath.parse(name).absolute()
        self._task = self._predictor.task
        self._precision = precision
        self._kernels = kernels
        self._run_inference_job = run_inference_job
        self._observer = observer or Observer()

    @property
    def labels(self) -> list[str]:
        return self._task.labels

    @property
    def task(self) -> str:
        return self._task.name

    def predict(
        self,
        inputs: Any,
        sample_rate: int | None = None,
        *,
        workers: int | None = None,
        output: OutputPath | None = None,
        overwrite: bool = False,
        **data_options: Any,
    ) -> list[PredictionRow]:
        """Return a prediction for each clip, in input order.

        Args:
            inputs: An audio file, a directory, a glob, a manifest, a table, an array or an
                `(array, sample_rate)` pair; or a list of those.
            sample_rate: The sample rate of the arrays that are not in a pair.
            workers: The number of Ray workers. None runs in this process.
            output: A `.parquet`, `.jsonl` or `.csv` file, local or in S3, to save the result to.
            overwrite: Lets `output` replace a file that raytrainer did not write, except an input.
            **data_options: The `data` config keys that control reading, such as `root`.
        """
        output_file = OutputFile(output, overwrite) if output else None
        predictions = list(self._predict(inputs, sample_rate, workers, output_file, data_options))
        if output_file:
            output_file.save(predictions)
        return [to_plain_row(row) for row in predictions]

    def predict_to_file(
        self,
        inputs: Any,
        sample_rate: int | None = None,
        *,
        output: OutputPath,
        workers: int | None = None,
        overwrite: bool = False,
        **data_options: Any,
    ) -> dict[str, int]:
        """Like `predict`, but return only the numbers of `predictions` and `errors` in `output`."""
        output_file = OutputFile(output, overwrite)
        predictions = self._predict(inputs, sample_rate, workers, output_file, data_options)
        row_counts = Counter(predictions=0, errors=0)
        output_file.save(count_rows(predictions, row_counts))
        return dict(row_counts)

    def stream(
        self,
        inputs: Any,
        sample_rate: int | None = None,
        *,
        workers: int | None = None,
        **data_options: Any,
    ) -> Iterator[PredictionRow]:
        """Yield each prediction as soon as it is computed. The parameters are as in `predict`."""
        yield from map(
            to_plain_row, self._predict(inputs, sample_rate, workers, None, data_options)
        )

    def evaluate(
        self,
        data: Any,
        *,
        workers: int | None = None,
        output: OutputPath | None = None,
        overwrite: bool = False,
        **data_options: Any,
    ) -> Scores:
        """Return the scores on the labelled corpus `data`, in the format of `result.json`.

        The other parameters are as in `predict`; `output` also includes the references. Clips that
        workers could not read are excluded from the scores and listed under `errors`.
        """
        self._predictor.require_single_label()
        source = os.fspath(data) if isinstance(data, os.PathLike) else data
        output_file = OutputFile(output, overwrite) if output else None
        if isinstance(source, str) and _is_saved_split(StoragePath.parse(source).absolute()):
            data_options.setdefault("label_map", {})  # its labels are already mapped
        predictions = self._call_with_reading_config(
            lambda config: self._predict_with_references(source, workers, output_file, config),
            data_options,
        )
        if output_file:
            output_file.save(predictions)

        errors = [row["error"] for row in predictions if "error" in row]
        valid_predictions = [row for row in predictions if "error" not in row]
        if not valid_predictions:
            raise InputError("None of the clips could be scored.")
        scores = compute_scores_with_intervals(valid_predictions, self.labels)
        if errors:
            scores["errors"] = errors
        return scores

    def _predict(
        self,
        inputs: Any,
        sample_rate: int | None,
        workers: int | None,
        output_file: OutputFile | None,
        data_options: dict[str, Any],
    ) -> Iterator[PredictionRow]:
        """Read `inputs` and check `output_file` now. Inference runs as the result is iterated."""
        items = normalize_inputs(inputs)
        if workers is not None and any(map(is_array_input, items)):
            raise InputError(
                f"Array inputs are not supported with workers={workers}. "
                "Pass files, manifests or tables, or omit `workers`."
            )
        config, groups = self._call_with_reading_config(
            lambda config: (config, read_inputs(items, sample_rate, config, self._task.has_events)),
            data_options,
        )
        tables = [group for group in groups if isinstance(group, pa.Table)]
        if output_file:
            output_file.require_replaceable(InputFiles(self._model_path, items, tables, config))
        if workers is None or not tables:
            clips: list[Clip] = []
            for group in groups:
                is_table = isinstance(group, pa.Table)
                clips += self._validate_rows(group, False, None, config) if is_table else group
            predictions = self._predict_locally(clips, has_references=False)
        else:
            predictions = self._predict_on_cluster(tables[0], workers, False, background=None)
        if has_optional_channels(groups):  # a streamed CSV takes its columns from the first row
            return ({"path": None, "channel": None} | row for row in predictions)
        return predictions

    def _predict_with_references(
        self,
        source: Any,
        workers: int | None,
        output_file: OutputFile | None,
        config: ReadingConfig,
    ) -> list[PredictionRow]:
        background = config.background if self._task.has_events else None
        rows = read_labelled_rows(source, config, self.labels, background)
        if output_file:
            output_file.require_replaceable(InputFiles(self._model_path, [source], [rows], config))
        if workers is not None:
            return list(
                self._predict_on_cluster(rows, workers, has_references=True, background=background)
            )
        clips = self._validate_rows(rows, True, background, config)
        return list(self._predict_locally(clips, has_references=True))

    def _validate_rows(
        self, rows: pa.Table, has_references: bool, background: str | None, config: ReadingConfig
    ) -> Corpus:
        corpus, row_errors = self._predictor.validate_rows(
            rows, has_references, background, self._observer.on_probe_progress
        )
        return filter_valid_clips(corpus, row_errors, config.skip_bad)

    def _predict_locally(
        self, clips: Sequence[Clip] | Corpus, has_references: bool
    ) -> Iterator[PredictionRow]:
        total_seconds = sum(clip.duration for clip in clips)
        processed_seconds = 0.0

        def report_progress(batch_seconds: float) -> None:
            nonlocal processed_seconds
            processed_seconds += batch_seconds
            self._observer.on_inference_progress(
                min(processed_seconds, total_seconds), total_seconds
            )

        return self._predictor.predict(clips, has_references, report_progress)

    def _predict_on_cluster(
        self, rows: pa.Table, workers: int, has_references: bool, background: str | None
    ) -> Iterator[PredictionRow]:
        pretrained = to_pretrained(self._predictor.model)
        job = InferenceJob(
            pretrained, self._precision, self._kernels, rows, has_references, background, workers
        )
        for prediction in self._run_inference_job(job, self._observer):
            if "error" in prediction:
                log.warning("%s.", prediction["error"].rstrip("."))
            yield prediction

    def _call_with_reading_config[T](
        self, function: Callable[[ReadingConfig], T], overrides: dict[str, Any]
    ) -> T:
        """Call `function` with the training run's `data` settings, updated with `overrides`.

        A setting of the run that matches nothing in the input, such as a column name, is dropped.
        """
        saved_options = dict(self._predictor.model.saved_settings.get("data", {}))
        while True:
            try:
                return function(ReadingConfig.parse_values(saved_options | overrides))
            except MissingColumnError as error:
                if error.key not in saved_options or error.key in overrides:
                    raise
                del saved_options[error.key]
                if error.key == "start_column":
                    saved_options.pop("time_unit", None)


def _require_choice(parameter: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{parameter} should be one of {', '.join(choices)}, got {value!r}.")


def _is_saved_split(manifest: StoragePath) -> bool:
    """Return whether `manifest` is in the `splits` directory of a run."""
    directory = manifest.parent
    return directory.name == run_files.SPLITS and bool(
        (directory.parent / run_files.METADATA).stat()
    )
