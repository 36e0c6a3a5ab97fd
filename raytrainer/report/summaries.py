"""Plain-text summaries. The CLI imports this module at start-up: keep its imports light."""

import posixpath
import shlex
from collections.abc import Sequence
from typing import Any, cast

from raytrainer.metric_specs import METRIC_SPECS, MetricName
from raytrainer.records import RunResult, Scores
from raytrainer.report.caveats import get_run_caveats, get_score_caveats
from raytrainer.result import Result
from raytrainer.storage import run_files

_MAX_LISTED_CLASSES = 30
_MAX_SETTING_LENGTH = 40


def get_display_names(scores: Scores) -> dict[MetricName, str]:
    """Return the display name of each scalar metric in `scores`, the primary metric first."""
    return {name: spec.display_name for name, spec in METRIC_SPECS.items() if name in scores}


def format_metrics(scores: Scores) -> str:
    """Format the scalar metrics in `scores` on one line, with the primary metric's interval."""
    display_names = get_display_names(scores)
    texts = [f"{display_name} {scores[name]:.3f}" for name, display_name in display_names.items()]
    if "intervals" in scores:
        low, high = scores["intervals"][next(iter(display_names))]
        texts[0] += f" (95%: {low:.3f} to {high:.3f})"
    return ", ".join(texts)


def format_scores(scores: Scores) -> str:
    """Format the `scores` of `Classifier.evaluate`, with a table of per-class metrics."""
    lines = [_format_split_summary(scores), *_format_caveats(get_score_caveats(scores))]
    if len(scores["labels"]) <= _MAX_LISTED_CLASSES:
        rows = [["", "precision", "recall", "F1", *(f"as {label}" for label in scores["labels"])]]
        for (label, class_metrics), confusion_row in zip(
            scores["per_class"].items(), scores["confusion"], strict=True
        ):
            cells = [f"{class_metrics[key]:.3f}" for key in ("precision", "recall", "f1")]
            rows.append([label, *cells, *confusion_row])
        lines += ["", _format_table(rows)]
    return "\n".join(lines)


def format_result(result: Result) -> str:
    """Format the `result` of `raytrainer.train`."""
    metrics = result.metrics
    if "folds" in metrics:
        mean, std = metrics["mean"], metrics["std"]
        metric_texts = [
            f"{display_name} {mean[name]:.3f} ± {std[name]:.3f}"
            for name, display_name in get_display_names(mean).items()
        ]
        lines = [f"Test scores of {len(metrics['folds'])} folds: {', '.join(metric_texts)}"]
        if "valid" in metrics:
            lines.append(f"Mean validation scores, for tuning: {format_metrics(metrics['valid'])}")
        scores_by_name = {fold["name"]: fold["test"] for fold in metrics["folds"]}
        scores_by_name["pooled"] = metrics["test"]
    else:
        lines = ["Best of {epochs} epochs ({steps} steps): epoch {best_epoch}".format(**metrics)]
        scores_by_name = {split: metrics[split] for split in ("valid", "test") if split in metrics}
    for name, scores in scores_by_name.items():
        lines.append(f"{name:7} {_format_split_summary(scores)}")
    lines += _format_caveats(get_run_caveats(cast(RunResult, metrics)))
    lines += ["", f"Model:  {result.model_path}"]
    if "layer_mix" in metrics or "folds" in metrics:  # runs of format 1 have no report
        lines.append(f"Report: {result.path}/{run_files.REPORT}")
    lines.append(f"Try:    raytrainer predict {shlex.quote(result.model_path)} AUDIO")
    return "\n".join(lines)


def _format_split_summary(scores: Scores) -> str:
    return f"{scores['clips']} clips: {format_metrics(scores)}"


def _format_caveats(caveats: list[str]) -> list[str]:
    return [f"Note: {caveat}" for caveat in caveats]


def format_comparison(comparison: dict[str, Any]) -> str:
    """Format the `comparison` that `raytrainer.compare` returns."""
    run_names = [posixpath.basename(run["path"]) for run in comparison["runs"]]
    if len(set(run_names)) < len(run_names):
        run_names = [run["path"] for run in comparison["runs"]]
    lines = [_format_comparison_table(comparison, run_names), ""]
    if not comparison["same_valid"]:
        lines.append("The validation splits differ, so the validation scores are not comparable.")
    baseline_name, *candidate_names = run_names
    for name, test in zip(candidate_names, comparison["gaps"], strict=True):
        summary = _format_significance_test(test, baseline_name, name)
        lines.append(f"{name} vs. {baseline_name}: {summary}")
    if any("p" in test for test in comparison["gaps"]):
        lines.append(
            "The test covers the sampling variance of the test set only. "
            "To estimate the training variance, also train with seed=1."
        )
    lines += _format_comparison_caveats(comparison, run_names)
    return "\n".join(lines).rstrip()


def _format_comparison_caveats(comparison: dict[str, Any], run_names: list[str]) -> list[str]:
    """Format each caveat once, with the names of the runs that it applies to."""
    names_by_caveat: dict[str, dict[str, None]] = {}
    tests: list[dict[str, Any]] = [{}, *comparison["gaps"]]  # the baseline has none
    for name, run, test in zip(run_names, comparison["runs"], tests, strict=True):
        for caveat in (*run["caveats"], *test.get("caveats", ())):
            names_by_caveat.setdefault(caveat, {})[name] = None
    return [f"Note on {', '.join(names)}: {caveat}" for caveat, names in names_by_caveat.items()]


def _format_comparison_table(comparison: dict[str, Any], run_names: list[str]) -> str:
    rows = [["", *run_names]]
    for scores_key, row_prefix in (("test", "test"), ("mean", "fold mean"), ("valid", "valid")):
        for metric, spec in METRIC_SPECS.items():
            cells = [_format_metric_cell(run, scores_key, metric) for run in comparison["runs"]]
            if any(cells):
                rows.append([f"{row_prefix} {spec.display_name}", *cells])
    if comparison["settings"]:
        rows.append([""] * len(rows[0]))
    for key, values in comparison["settings"].items():
        rows.append([key, *map(_format_setting, values)])
    return _format_table(rows)


def _format_metric_cell(run: dict[str, Any], scores_key: str, metric: MetricName) -> str:
    if metric not in run.get(scores_key, {}):
        return ""
    text = f"{run[scores_key][metric]:.3f}"
    return f"{text} ± {run['std'][metric]:.3f}" if scores_key == "mean" else text


def _format_setting(value: Any) -> str:
    text = "-" if value is None else str(value)
    return text if len(text) <= _MAX_SETTING_LENGTH else f"…{text[-(_MAX_SETTING_LENGTH - 1) :]}"


def _format_significance_test(test: dict[str, Any], baseline_name: str, candidate_name: str) -> str:
    if "untested" in test:
        return f"no significance test, since {test['untested']}."
    if test["interval"] == [0, 0]:
        return "they make the same errors."
    better_name = {"first": baseline_name, "other": candidate_name}.get(test["better"])
    conclusion = f"{better_name} is significantly better." if better_name else "Not significant."
    low, high = test["interval"]
    return (
        f"{METRIC_SPECS[test['metric']].display_name} {test['gap']:+.3f} "
        f"(95%: {low:+.3f} to {high:+.3f}, p = {test['p']:.2g}, over {test['resampled']}). "
        f"{conclusion}"
    )


def format_audit(audit: dict[str, Any]) -> str:
    """Format the data `audit` that `raytrainer.check` returns."""
    splits = audit["splits"].values()
    rows = [
        ["", *(_format_split_header(audit, name) for name in audit["splits"])],
        ["clips", *(split["clips"] for split in splits)],
        ["hours", *(f"{split['seconds'] / 3600:.3f}" for split in splits)],
        ["speakers", *(split["speakers"] or "unknown" for split in splits)],
    ]
    for label in audit["labels"][:_MAX_LISTED_CLASSES]:
        rows.append([f"label {label}", *(split["labels"].get(label, 0) for split in splits)])
    lines = [*audit["reading"], "", _format_table(rows)]
    if len(audit["labels"]) > _MAX_LISTED_CLASSES:
        lines.append(f"  ... {len(audit['labels'])} labels in total; --json lists them")
    for fold, fold_splits in enumerate(audit.get("folds", ()), 1):
        split_sizes = [
            f"{name} {split['clips']} ({split['speakers'] or '?'})"
            for name, split in fold_splits.items()
        ]
        lines.append(f"Fold {fold}, clips (speakers): {', '.join(split_sizes)}")
    lines += [f"Skipped: {error}" for error in audit["skipped"]]
    lines += [f"Warning: {warning}" for warning in audit["warnings"]]
    lines.append("This run is finished." if audit["finished"] else "Ready to train.")
    return "\n".join(lines)


def _format_split_header(audit: dict[str, Any], split: str) -> str:
    if "folds" in audit:
        return "all"
    return f"{split} (held out)" if split in audit["held_out"] else split


def format_diagnosis(diagnosis: dict[str, Any]) -> str:
    """Format the `diagnosis` that `raytrainer.doctor` returns."""
    fields = {
        "raytrainer": diagnosis["raytrainer"],
        "Python": diagnosis["python"],
        **{name: version or "not installed" for name, version in diagnosis["versions"].items()},
        "Platform": diagnosis["platform"],
        "CUDA": diagnosis["cuda"] or "not in this build of torch",
        "NVIDIA driver": diagnosis["driver"] or "not found",
        "Model": diagnosis["model"],
    }
    lines = [f"{name:<15}{value}" for name, value in fields.items()]
    for device in diagnosis["devices"]:
        lines += [
            "\n{device} ({name}), {precision}".format_map(device),
            "  Selects the {kernels} kernels: {reason}.".format_map(device),
        ]
    return "\n".join(lines)


def _format_table(rows: Sequence[Sequence[Any]]) -> str:
    """Align the columns of `rows`: the first to the left, the others to the right."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [str(cell).rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = str(row[0]).ljust(widths[0])
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
