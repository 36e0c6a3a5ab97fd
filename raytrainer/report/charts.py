"""The charts of `report.html`, as inline SVG with labels in text elements.

Each `plot_*` function is called without its `axes` parameter and returns SVG: see `_render_as_svg`.
"""

import io
import logging
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from markupsafe import Markup

from raytrainer.metric_specs import MetricName
from raytrainer.records import EpochRecord

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs when it builds its font cache

import matplotlib  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from matplotlib.patches import Patch  # noqa: E402
from matplotlib.ticker import MaxNLocator  # noqa: E402

_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#99a",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 3.5,
}
_RC_PARAMS_LOCK = threading.Lock()  # matplotlib's rcParams are global to the process
_MAX_CLASSES_WITH_TICKS = 24
_MAX_CLASSES_WITH_COUNTS = 12
_MAX_LEGEND_ENTRIES = 8
_MAX_LABEL_LENGTH = 16

Histories = Sequence[Sequence[EpochRecord]]  # one run's history, or one per fold


def _render_as_svg(plot: Callable[..., None]) -> Callable[..., Markup]:
    """Wrap `plot(axes, *arguments)` as a function that takes `arguments` and returns SVG."""

    @wraps(plot)
    def render(*arguments: Any) -> Markup:
        buffer = io.StringIO()
        with _RC_PARAMS_LOCK, matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # missing glyphs, which the browser's fonts supply
            figure = Figure((4.4, 2.9), layout="constrained")
            plot(figure.subplots(), *arguments)
            empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            figure.savefig(buffer, format="svg", metadata=empty_metadata)
        document = buffer.getvalue()
        return Markup(document[document.index("<svg") :])

    return render


@_render_as_svg
def plot_losses(axes: Any, histories: Histories) -> None:
    for history in histories:
        points: list[Sequence[float | None]] = []
        for record in history:
            points += record.get("losses") or [(record["step"], record["train_loss"])]
        axes.plot(*zip(*points, strict=True), color="C0", linewidth=1, label="training")
        valid_losses = [record["valid"]["loss"] for record in history]
        _plot_epoch_values(axes, history, valid_losses, color="C1", label="validation")
    _configure_step_axes(axes, histories, "loss")


@_render_as_svg
def plot_validation_metrics(
    axes: Any, histories: Histories, display_names: dict[MetricName, str]
) -> None:
    """Plot a curve for each metric in `display_names` and each of `histories`."""
    for history in histories:
        for index, (metric, display_name) in enumerate(display_names.items()):
            scores = [record["valid"][metric] for record in history]
            _plot_epoch_values(axes, history, scores, color=f"C{index}", label=display_name)
    axes.set_ylim(top=min(axes.get_ylim()[1], 1.005))
    _configure_step_axes(axes, histories, "score")


@_render_as_svg
def plot_throughput(axes: Any, histories: Histories) -> None:
    for history in histories:
        throughputs = [record["audio_seconds_per_second"] for record in history]
        _plot_epoch_values(axes, history, throughputs, color="C0")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    _configure_step_axes(axes, histories, "audio seconds per second")


@_render_as_svg
def plot_layer_weights(axes: Any, weights: Sequence[float]) -> None:
    axes.bar(range(len(weights)), weights)
    axes.xaxis.set_major_locator(MaxNLocator(13, integer=True))
    axes.set(xlabel="layer (0 is the input of the first)", ylabel="weight")


@_render_as_svg
def plot_confusion_matrix(
    axes: Any, confusion: Sequence[Sequence[int]], labels: Sequence[str]
) -> None:
    """Plot `confusion`, which is [reference, predicted] in the order of `labels`."""
    counts = np.array(confusion)
    row_fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.set(xlabel="predicted", ylabel="reference")
    if len(labels) <= _MAX_CLASSES_WITH_TICKS:
        axes.figure.set_figheight(max(2.9, 1.2 + 0.16 * len(labels)))
        tick_labels = [_truncate_label(label) for label in labels]
        fits_horizontally = sum(map(len, tick_labels)) < 36
        axes.set_xticks(range(len(labels)), tick_labels, rotation=0 if fits_horizontally else 90)
        axes.set_yticks(range(len(labels)), tick_labels)
    if len(labels) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if row_fractions[row, column] > 0.55 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=color)


@_render_as_svg
def plot_timeline(axes: Any, prediction: dict[str, Any], labels: Sequence[str]) -> None:
    """Plot the predicted and reference segments of `prediction`, colored by index in `labels`."""
    axes.figure.set_figheight(1.45)
    colors = {}
    for y, segments in enumerate((prediction["segments"], prediction["reference"])):
        for label in dict.fromkeys(segment["label"] for segment in segments):
            x_ranges = [
                (segment["start"], segment["end"] - segment["start"])
                for segment in segments
                if segment["label"] == label
            ]
            colors[label] = f"C{labels.index(label) % 10}"
            axes.broken_barh(x_ranges, (y - 0.4, 0.8), color=colors[label], linewidth=0)
    axes.set_yticks([0, 1], ["predicted", "reference"])
    axes.set(xlabel="seconds", xlim=(0, prediction["reference"][-1]["end"]))
    legend_labels = sorted(colors)[:_MAX_LEGEND_ENTRIES]
    axes.figure.legend(
        [Patch(color=colors[label]) for label in legend_labels],
        [_truncate_label(label) for label in legend_labels],
        loc="outside upper center",
        ncols=4,
    )


def _plot_epoch_values(
    axes: Any, history: Sequence[EpochRecord], values: Sequence[float], **style: Any
) -> None:
    axes.plot([record["step"] for record in history], values, "o-", **style)


def _configure_step_axes(axes: Any, histories: Histories, y_label: str) -> None:
    """Mark the restarts in `histories`, label the axes, and add a legend without duplicates."""
    resume_steps = {
        step for history in histories for record in history for step in record.get("resumed_at", ())
    }
    for step in resume_steps:
        axes.axvline(step, color="#667", linestyle=":", linewidth=1, label="restart")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="step", ylabel=y_label, xlim=(0, None))
    handles, labels = axes.get_legend_handles_labels()
    if handles_by_label := dict(zip(labels, handles, strict=True)):
        axes.legend(handles_by_label.values(), handles_by_label.keys())


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
