"""The scalar metrics that tasks report. The CLI imports this module, so it needs no NumPy."""

from typing import Literal, NamedTuple

MetricName = Literal["uar", "accuracy", "macro_f1", "loss", "eder"]


class MetricSpec(NamedTuple):
    name: MetricName  # the key in stored scores
    display_name: str
    lower_is_better: bool = False


# In display order: the first one that a task reports is its primary metric.
METRIC_SPECS: dict[MetricName, MetricSpec] = {
    spec.name: spec
    for spec in (
        MetricSpec("eder", "EDER", lower_is_better=True),
        MetricSpec("uar", "UAR"),
        MetricSpec("accuracy", "accuracy"),
        MetricSpec("macro_f1", "macro F1"),
        MetricSpec("loss", "loss", lower_is_better=True),
    )
}

LOWER_IS_BETTER = frozenset(name for name, spec in METRIC_SPECS.items() if spec.lower_is_better)
