"""The names of the files and directories in a run directory. Each is spelled only here."""

import re

METADATA = "run.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
RESULT = "result.json"
REPORT = "report.html"
SKIPPED = "skipped.txt"
PREDICTIONS_CSV = "predictions.csv"
PREDICTIONS_PARQUET = "predictions.parquet"
MODEL = "model"
CHECKPOINTS = "checkpoints"
LAUNCHES = "launches"
SPLITS = "splits"
TENSORBOARD = "tensorboard"

FOLD_NAME_PATTERN = re.compile(r"fold-\d+")


def format_fold_name(fold: int) -> str:
    """Return the name of a fold's run directory, which is inside the cross-validation's."""
    return f"fold-{fold}"
