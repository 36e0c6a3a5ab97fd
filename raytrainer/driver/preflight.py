"""The checks that the driver makes before any worker starts."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from raytrainer.config import Config
from raytrainer.data.splits.audit import audit_splits
from raytrainer.data.splits.loading import Splits, load_splits, select_fold
from raytrainer.driver.config_resolution import resolve_class_weights, resolve_paths
from raytrainer.driver.unused_settings import find_unused_settings
from raytrainer.errors import InputError, MissingFileError, StorageError
from raytrainer.models.builder import build_classifier
from raytrainer.models.packed_model import PackedModel
from raytrainer.models.pretrained import read_pretrained
from raytrainer.observer import Observer
from raytrainer.records import RunIdentity
from raytrainer.runs.identity import apply_versioned_defaults, compute_identity
from raytrainer.runs.run_directory import RunDirectory
from raytrainer.storage import StoragePath, run_files
from raytrainer.storage.output_validation import (
    is_in_ray_scratch_directory,
    require_persistent_path,
    require_writable,
)
from raytrainer.tasks import TASKS
from raytrainer.training.job import create_sampler

_RAY_JOB_PATH_HINT = (
    "In a Ray job, a relative path starts from the uploaded --working-dir, which lacks what "
    ".gitignore lists. Name a corpus by an s3:// URI, or by an absolute path that all nodes see."
)


@dataclass
class PreflightResult:
    user_config: Config  # with paths as the user gave them
    config: Config  # with absolute paths
    splits: Splits
    audit: dict[str, Any]  # what `check` returns
    identity: RunIdentity
    run_directory: RunDirectory
    is_finished: bool
    model: PackedModel | None  # None if the run resumes from a checkpoint

    @property
    def fold_count(self) -> int:
        """0 unless this is the parent run of a cross-validation."""
        return 0 if self.splits.folds is None else int(self.splits.folds.max())


def run_preflight(config: Config, observer: Observer) -> PreflightResult:
    """Validate the data, storage and encoder of `config`, and build a new run's model."""
    require_persistent_path(StoragePath.parse(config.storage) / config.name, "storage")
    for tracker in ("mlflow", "wandb"):
        if getattr(config.tracking, tracker) and not importlib.util.find_spec(tracker):
            raise InputError(f"tracking.{tracker} needs its extra: pip install '.[{tracker}]'.")
    try:
        defaults_version = _get_run_directory(config).get_defaults_version()
        config = apply_versioned_defaults(defaults_version, config)
        preflight = _check_run(config, _load_splits(config, observer), defaults_version)
    except (StorageError, OSError) as error:  # before the first step, these are input errors
        raise InputError(str(error)) from None
    preflight.audit["finished"] = preflight.is_finished
    preflight.audit["warnings"] += find_unused_settings(config, preflight.splits)
    if preflight.fold_count:
        preflight.model = None  # each fold builds its own
        _audit_folds(preflight, config)
    return preflight


def run_fold_preflight(parent: PreflightResult, fold: int) -> PreflightResult:
    """Check fold number `fold` of the cross-validation `parent`, as a run of its own."""
    fold_config = parent.user_config.with_values(
        {
            "storage": parent.run_directory.path.url,
            "name": run_files.format_fold_name(fold),
            "data.fold": fold,
        }
    )
    splits = select_fold(parent.splits, parent.config, fold)
    return _check_run(fold_config, splits, parent.identity["defaults"])


def _audit_folds(parent: PreflightResult, config: Config) -> None:
    """Add each fold's split sizes and warnings to `parent.audit`."""
    parent.audit["folds"] = []
    for fold in range(1, parent.fold_count + 1):
        audit = audit_splits(select_fold(parent.splits, config, fold))
        parent.audit["removed"] += audit["removed"]
        parent.audit["folds"].append(audit["splits"])
        parent.audit["warnings"] += [
            f"Fold {fold}: {warning}"
            for warning in audit["warnings"]
            if warning not in parent.splits.warnings
        ]


def _load_splits(user_config: Config, observer: Observer) -> Splits:
    config = resolve_paths(user_config)
    background = config.data.background if TASKS[config.task].has_events else None
    try:
        return load_splits(config, background, observer.on_probe_progress)
    except MissingFileError as error:
        if _has_data_in_ray_scratch_directory(config):
            raise InputError(f"{error}\n{_RAY_JOB_PATH_HINT}") from None
        raise


def _has_data_in_ray_scratch_directory(config: Config) -> bool:
    data = config.data
    sources = [*data.train, *(data.valid or ()), *(data.test or ()), data.root]
    paths = (StoragePath(source) for source in sources if isinstance(source, str))
    return any(map(is_in_ray_scratch_directory, paths))


def _get_run_directory(config: Config) -> RunDirectory:
    return RunDirectory(StoragePath.parse(config.storage).absolute() / config.name)


def _check_run(user_config: Config, splits: Splits, defaults_version: int) -> PreflightResult:
    directory = _get_run_directory(user_config)
    user_config = resolve_class_weights(user_config, splits.labels)
    config = resolve_paths(user_config)
    _, total_steps = create_sampler(config, splits)
    identity = compute_identity(user_config, splits, total_steps, defaults_version)
    can_resume = directory.can_resume(identity)
    is_finished = can_resume and directory.is_finished(identity)
    if not is_finished:
        require_writable(directory.path, "storage")
    model = None
    if not can_resume:
        pretrained = read_pretrained(config.model.encoder)
        model = build_classifier(pretrained, config, TASKS[config.task].head_suffix, splits.labels)
        model.freeze(config.model.freeze)
    audit = audit_splits(splits)
    return PreflightResult(
        user_config, config, splits, audit, identity, directory, is_finished, model
    )
