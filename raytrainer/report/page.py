"""Renders `report.html`: a self-contained page with no scripts and no external resources."""

import posixpath
from typing import Any

import jinja2
from markupsafe import Markup

from raytrainer.inference import prediction_io
from raytrainer.metric_specs import MetricName
from raytrainer.records import EpochRecord, RunResult, Scores
from raytrainer.report import charts
from raytrainer.report.caveats import get_run_caveats
from raytrainer.report.summaries import get_display_names
from raytrainer.runs import record_io
from raytrainer.storage import StoragePath, run_files

_MAX_MISCLASSIFICATIONS = 20
_MAX_TIMELINES = 6
_MAX_TABLE_ROWS = 200
_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), autoescape=True, undefined=jinja2.StrictUndefined
)
_JINJA_ENVIRONMENT.filters["format_score"] = "{:.3f}".format
_JINJA_ENVIRONMENT.filters["basename"] = posixpath.basename


def render_report(
    run_path: StoragePath,
    settings: dict[str, Any],
    history: list[EpochRecord],
    result: RunResult | None,
) -> bytes:
    """Return the content of `report.html`.

    Args:
        run_path: The run directory, from which predictions and fold histories are read.
        settings: The run's config by dotted key.
        history: The epochs so far. A cross-validation has none.
        result: The run's result, a cross-validation's partial result, or None during training.
    """
    folds = result.get("folds", []) if result else []
    histories = [record_io.read_history(run_path / fold["name"]) for fold in folds] or [history]
    split, scores = _select_scores(history, result)
    display_names = get_display_names(scores)
    display_names.pop("loss", None)
    predictions = []
    if split == "test":
        predictions = prediction_io.read_predictions(run_path / run_files.PREDICTIONS_PARQUET)
    training_charts = _plot_training_charts(histories, display_names, result)
    confusion_chart = None
    if split:
        confusion_chart = charts.plot_confusion_matrix(scores["confusion"], scores["labels"])
    page = _JINJA_ENVIRONMENT.get_template("page.html").render(
        settings={key: value for key, value in settings.items() if value is not None},
        history=history,
        result=result or {},
        warnings=list(dict.fromkeys([*get_run_caveats(result), *result["warnings"]]))
        if result
        else [],
        folds=folds,
        split=split,
        scores=scores,
        display_names=display_names,
        training_charts=training_charts,
        confusion_chart=confusion_chart,
        misclassifications=_select_misclassifications(predictions),
        timelines=[
            (prediction, charts.plot_timeline(prediction, scores["labels"]))
            for prediction in _select_timeline_examples(predictions)
        ],
        max_table_rows=_MAX_TABLE_ROWS,
        run_files=run_files,
    )
    return page.encode(errors="backslashreplace")


def _select_scores(
    history: list[EpochRecord], result: RunResult | None
) -> tuple[str | None, Scores]:
    """Return the split to report and its scores. Without final scores, the split is None."""
    if result:
        if "test" in result:
            return "test", result["test"]
        if "valid" in result:
            return "valid", result["valid"]
        if fold_means := result.get("mean"):
            return None, fold_means
    return None, history[-1]["valid"]


def _plot_training_charts(
    histories: charts.Histories, display_names: dict[MetricName, str], result: RunResult | None
) -> dict[str, Markup]:
    """Return the charts of the page's training section, by heading."""
    if result and result.get("folds"):  # each fold has a curve, so plot only the primary metric
        primary_metric = next(iter(display_names))
        display_names = {primary_metric: display_names[primary_metric]}
    training_charts = {
        "Loss": charts.plot_losses(histories),
        "Validation scores": charts.plot_validation_metrics(histories, display_names),
        "Throughput": charts.plot_throughput(histories),
    }
    if result and result.get("layer_mix"):
        training_charts["Learned layer weights"] = charts.plot_layer_weights(result["layer_mix"])
    return training_charts


def _select_misclassifications(predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the incorrect utterance-level `predictions` that have the highest confidence."""
    incorrect = [row for row in predictions if "label" in row and row["label"] != row["reference"]]
    incorrect.sort(key=lambda row: -row["scores"][row["label"]])
    return incorrect[:_MAX_MISCLASSIFICATIONS]


def _select_timeline_examples(predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return frame-level `predictions` at evenly spaced ranks, from the highest EDER down."""
    ranked = sorted((row for row in predictions if "segments" in row), key=lambda row: -row["eder"])
    if not ranked:
        return []
    ranks = {
        round(index * (len(ranked) - 1) / (_MAX_TIMELINES - 1)) for index in range(_MAX_TIMELINES)
    }
    return [ranked[rank] for rank in sorted(ranks)]
