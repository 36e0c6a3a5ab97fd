"""The commands that run a trained model: `predict` and `evaluate`."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raytrainer.api import predict_on_ray
from raytrainer.cli.parameters import (
    JsonOption,
    KernelsOption,
    ModelArgument,
    OutputOption,
    OverwriteOption,
    PrecisionOption,
    WorkersOption,
)
from raytrainer.config import Kernels, Precision, ReadingConfig, parse_overrides
from raytrainer.errors import InputError
from raytrainer.inference.formats import FORMATS, Format, count_rows
from raytrainer.report import summaries

if TYPE_CHECKING:
    from raytrainer.inference.classifier import Classifier
    from raytrainer.report.console import ConsoleObserver


def predict(
    model: ModelArgument,
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...",
            help="Audio files, directories or manifests, and any data.KEY=VALUE overrides.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
    output_format: Annotated[
        Format, typer.Option("--format", help="The format of printed predictions.")
    ] = "text",
    precision: PrecisionOption = "auto",
    kernels: KernelsOption = "auto",
    workers: WorkersOption = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Classify audio with a trained model."""
    overrides = [item for item in arguments if item.startswith("data.") and "=" in item]
    inputs = [item for item in arguments if item not in overrides]
    reading_options = _parse_reading_options(overrides)
    output_path = _validate_output(output)
    stdout = sys.stdout  # _open_classifier redirects sys.stdout
    row_counts: Counter[str] = Counter()
    with _open_classifier(model, precision, kernels, workers) as (classifier, console):
        if output_path:
            row_counts.update(
                classifier.predict_to_file(
                    inputs,
                    output=output_path,
                    workers=workers,
                    overwrite=overwrite,
                    **reading_options,
                )
            )
            print(f"{row_counts['predictions']:,} predictions are in {output_path}", file=stdout)
        else:
            predictions = classifier.stream(inputs, workers=workers, **reading_options)
            format_lines = FORMATS["json" if as_json else output_format]
            for line in format_lines(count_rows(predictions, row_counts)):
                if stdout.isatty():
                    console.clear_progress()
                print(line, file=stdout, flush=True)
    _raise_on_clip_errors(row_counts["errors"], reading_options)


def evaluate(
    model: ModelArgument,
    data: Annotated[str, typer.Argument(metavar="DATA", help="A labelled corpus.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="KEY=VALUE", help="Options for reading DATA, such as data.label_column=emo."
        ),
    ] = None,
    as_json: JsonOption = False,
    precision: PrecisionOption = "auto",
    kernels: KernelsOption = "auto",
    workers: WorkersOption = None,
    output: OutputOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Evaluate a trained model on a labelled corpus."""
    reading_options = _parse_reading_options(overrides or [])
    output_path = _validate_output(output)
    with _open_classifier(model, precision, kernels, workers) as (classifier, _):
        scores = classifier.evaluate(
            data, workers=workers, output=output_path, overwrite=overwrite, **reading_options
        )
    print(json.dumps(scores) if as_json else summaries.format_scores(scores))
    _raise_on_clip_errors(len(scores.get("errors", ())), reading_options)


def _validate_output(output: str | None) -> str | None:
    """Return the absolute path of `output`. An unusable one fails before the model is loaded."""
    if not output:
        return None
    from raytrainer.inference.output_file import validate_output_path

    return validate_output_path(output).url


@contextlib.contextmanager
def _open_classifier(
    model: str, precision: Precision, kernels: Kernels, workers: int | None
) -> Iterator[tuple["Classifier", "ConsoleObserver"]]:
    """Yield the loaded `model` and its progress display, with stdout redirected to stderr."""
    from raytrainer.inference.classifier import Classifier
    from raytrainer.report.console import ConsoleObserver

    with ConsoleObserver() as console, contextlib.redirect_stdout(sys.stderr):
        device = "cpu" if workers else None  # leave the GPUs to the Ray workers
        yield Classifier(model, precision, device, predict_on_ray, console, kernels), console


def _raise_on_clip_errors(error_count: int, reading_options: dict[str, Any]) -> None:
    if error_count and not ReadingConfig.parse_values(reading_options).skip_bad:
        raise InputError(
            f"{error_count:,} of the clips could not be used. All other clips were processed."
        )


def _parse_reading_options(overrides: list[str]) -> dict[str, Any]:
    """Convert `data.KEY=VALUE` strings in `overrides` to validated `ReadingConfig` values."""
    options = {
        key.removeprefix("data."): value for key, value in parse_overrides(overrides).items()
    }
    ReadingConfig.parse_values(options)
    return options
