"""Compares finished runs: their scores, their settings, and the significance of differences."""

from dataclasses import dataclass
from typing import Any, Self

import yaml

from raytrainer import plain_yaml
from raytrainer.config import flatten_keys
from raytrainer.errors import InputError
from raytrainer.inference import prediction_io
from raytrainer.records import RunResult, SplitFingerprint
from raytrainer.report.caveats import get_run_caveats
from raytrainer.runs import record_io
from raytrainer.runs.identity import add_missing_defaults
from raytrainer.storage import StoragePath, run_files
from raytrainer.tasks import TASKS
from raytrainer.tasks.statistics import run_paired_test

_SCORE_KEYS = ("valid", "test", "mean", "std")
_IGNORED_SETTINGS = ("name", "storage")


@dataclass
class _FinishedRun:
    path: StoragePath
    result: RunResult

    @classmethod
    def from_path(cls, path: str) -> Self:
        """Open the run at `path`, which may also name its model directory or its result file."""
        run_path = StoragePath.parse(path)
        is_run_entry = run_path.name in (run_files.MODEL, run_files.RESULT)
        if is_run_entry and (run_path.parent / run_files.METADATA).stat():
            run_path = run_path.parent
        if not (run_path / run_files.METADATA).stat():
            raise InputError(
                f"{path} is not a run directory (<storage>/<name>): it has no {run_files.METADATA}."
            )
        if not (result := record_io.read_result(run_path)):
            raise InputError(f"The run {path} is not finished. Resume it with `raytrainer train`.")
        return cls(run_path, result)

    def get_scores(self) -> dict[str, Any]:
        result = dict(self.result)
        return {key: result[key] for key in _SCORE_KEYS if key in result}

    def read_settings(self) -> dict[str, Any]:
        """Return the run's config by dotted key, with defaults for the keys that it lacks."""
        file = self.path / run_files.CONFIG
        values = None
        if file.stat():
            values = plain_yaml.parse_yaml(file.read_bytes(), file.url, yaml.SafeLoader)
        if not isinstance(values, dict):
            raise InputError(f"{file} is missing or corrupt.")
        if not (metadata := record_io.read_metadata(self.path)):
            raise InputError(f"{self.path / run_files.METADATA} is missing or corrupt.")
        settings = dict(flatten_keys(values))
        return settings | add_missing_defaults(settings, metadata.get("defaults", 1))

    def read_fingerprints(self, split: str) -> list[SplitFingerprint | None]:
        """Return the fingerprint of `split` in the run, or in each of its folds.

        A fingerprint covers the audio and the labels, but not the file paths.
        """
        fingerprints = []
        for run_path in record_io.get_trained_runs(self.path, self.result):
            metadata = record_io.read_metadata(run_path)
            fingerprints.append(metadata.get("data", {}).get(split) if metadata else None)
        return fingerprints


def compare_runs(paths: list[str]) -> dict[str, Any]:
    """Compare the finished runs at `paths`. The first is the baseline.

    Returns:
        runs: Each run's path, scores and caveats.
        same_valid: Whether all runs have the same validation split.
        settings: Each run's value of the config keys that differ.
        gaps: For each other run, a significance test against the baseline.
    """
    if not paths:
        raise InputError("Pass at least one run to compare.")
    runs = [_FinishedRun.from_path(path) for path in paths]
    baseline, *candidates = runs
    differing_settings = _find_differing_settings([run.read_settings() for run in runs])
    baseline_fingerprints = baseline.read_fingerprints("valid")
    return {
        "runs": [
            {"path": run.path.url, **run.get_scores(), "caveats": get_run_caveats(run.result)}
            for run in runs
        ],
        "same_valid": all(
            run.read_fingerprints("valid") == baseline_fingerprints for run in candidates
        ),
        "settings": differing_settings,
        "gaps": [
            {"path": run.path.url, **_run_significance_test(baseline, run)} for run in candidates
        ],
    }


def _find_differing_settings(run_settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    differences = {}
    for key in dict.fromkeys(key for settings in run_settings for key in settings):
        values = [settings.get(key) for settings in run_settings]
        if key not in _IGNORED_SETTINGS and values.count(values[0]) < len(values):
            differences[key] = values
    return differences


def _run_significance_test(baseline: _FinishedRun, candidate: _FinishedRun) -> dict[str, Any]:
    """Test the difference in the task's primary metric, or return the reason as `untested`."""
    test_fingerprints = baseline.read_fingerprints("test")
    if None in test_fingerprints or test_fingerprints != candidate.read_fingerprints("test"):
        return {"untested": "they do not share a test set"}
    task_name, labels = baseline.result["task"], baseline.result["test"]["labels"]
    if (task_name, labels) != (candidate.result["task"], candidate.result["test"]["labels"]):
        return {"untested": "their tasks or classes differ"}
    baseline_rows, candidate_rows = (
        prediction_io.read_predictions(
            run.path / run_files.PREDICTIONS_PARQUET, include_scores=False
        )
        for run in (baseline, candidate)
    )
    if not baseline_rows or not candidate_rows:
        return {"untested": f"one of them has no {run_files.PREDICTIONS_PARQUET}"}
    metric = TASKS[task_name].metrics[0]
    return {"metric": metric, **run_paired_test(baseline_rows, candidate_rows, labels, metric)}
