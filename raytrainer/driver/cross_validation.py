"""Cross-validation: an ordinary run for each fold, in a subdirectory, and their summary."""

import statistics
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from raytrainer.driver.cluster import Cluster
from raytrainer.driver.preflight import PreflightResult, run_fold_preflight
from raytrainer.inference import prediction_io
from raytrainer.records import RunResult, Scores
from raytrainer.runs.state import get_validation_error
from raytrainer.storage import run_files
from raytrainer.tasks import TASKS
from raytrainer.tasks.statistics import compute_scores_with_intervals
from raytrainer.training.job import get_selection_metric


def cross_validate(
    parent: PreflightResult,
    cluster: Cluster,
    complete_run: Callable[[PreflightResult], RunResult],
    report_result: Callable[[RunResult], None],
) -> RunResult:
    """Train every fold of `parent`, average the validation scores, and pool the test scores.

    Args:
        parent: The cross-validation's preflight result.
        cluster: Limits how many folds train concurrently.
        complete_run: Trains or resumes one fold.
        report_result: Called with the partial summary after each fold but the last.
    """
    preflight_lock = threading.Lock()  # bounds memory, since each preflight loads the encoder

    def run_fold(fold: int) -> RunResult:
        with preflight_lock:
            preflight = run_fold_preflight(parent, fold)
        return complete_run(preflight)

    results: list[RunResult] = []
    for result in _run_folds(run_fold, range(1, parent.fold_count + 1), cluster):
        results = sorted([*results, result], key=lambda result: result["fold"])
        if len(results) < parent.fold_count:
            report_result(_summarize_folds(parent, results))
    run_path = parent.run_directory.path
    predictions = [
        row | {"fold": result["fold"]}
        for result in results
        for row in prediction_io.read_predictions(
            run_path / result["name"] / run_files.PREDICTIONS_PARQUET
        )
    ]
    prediction_io.save_run_predictions(predictions, run_path)
    summary = _summarize_folds(parent, results)
    summary["valid"] = _average_validation_scores(results)
    summary["test"] = compute_scores_with_intervals(predictions, parent.splits.labels)
    return summary


def _run_folds(
    run_fold: Callable[[int], RunResult], folds: range, cluster: Cluster
) -> Iterator[RunResult]:
    """Yield the folds' results as they complete. After a failure, no further fold starts."""
    if cluster.max_concurrent_runs == 1:
        yield from map(run_fold, folds)
        return
    cancelled = threading.Event()

    def run_unless_cancelled(fold: int) -> RunResult | None:
        try:
            return None if cancelled.is_set() else run_fold(fold)
        except BaseException:
            cancelled.set()
            raise

    with ThreadPoolExecutor(cluster.max_concurrent_runs, "raytrainer-fold") as pool:
        try:
            for future in as_completed([pool.submit(run_unless_cancelled, fold) for fold in folds]):
                if result := future.result():
                    yield result
        finally:
            cancelled.set()
            cluster.request_stop()  # if one fold has failed, the others save a checkpoint


def _summarize_folds(parent: PreflightResult, results: list[RunResult]) -> RunResult:
    config, metric = parent.config, get_selection_metric(parent.config)
    test_scores = {
        name: [result["test"][name] for result in results] for name in TASKS[config.task].metrics
    }
    best_fold = min(results, key=lambda result: get_validation_error(result["valid"], metric))
    return {
        "name": config.name,
        "task": config.task,
        "steps": sum(result["steps"] for result in results),
        "restarts": sum(result["restarts"] for result in results),
        "workers": max(result["workers"] for result in results),
        "warnings": parent.audit["warnings"],
        "caveats": list(
            dict.fromkeys(caveat for result in results for caveat in result.get("caveats", ()))
        ),
        "mean": {name: statistics.fmean(values) for name, values in test_scores.items()},
        "std": {
            name: statistics.stdev(values) if len(values) > 1 else 0.0
            for name, values in test_scores.items()
        },
        "best_fold": best_fold["name"],
        "folds": results,
    }


def _average_validation_scores(results: list[RunResult]) -> Scores:
    """Return the folds' mean scores. Pooling would be wrong: folds can share validation clips."""
    scores: Scores = {"clips": sum(result["valid"]["clips"] for result in results)}
    for name in TASKS[results[0]["task"]].metrics:
        scores[name] = statistics.fmean(result["valid"][name] for result in results)
    return scores
