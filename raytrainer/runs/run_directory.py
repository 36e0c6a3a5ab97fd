"""A run directory as the driver uses it: which run it holds, and that run's metadata."""

import json
import os
import uuid

import yaml

from raytrainer.config import Config
from raytrainer.data.manifests.writer import format_manifest_lines
from raytrainer.data.splits.loading import Splits
from raytrainer.errors import InputError, format_error_list
from raytrainer.records import RunIdentity, RunMetadata
from raytrainer.runs.checkpoints import CheckpointStore
from raytrainer.runs.identity import find_conflicts
from raytrainer.runs.lease import has_launch_record
from raytrainer.runs.record_io import FORMAT_VERSION, get_trained_runs, read_metadata, read_result
from raytrainer.storage import StoragePath, run_files
from raytrainer.storage.output_validation import is_in_ray_scratch_directory
from raytrainer.storage.path import PARTIAL_SUFFIX

# The directory entries that a run writes.
_RESERVED_NAMES = {
    run_files.CONFIG,
    run_files.METRICS,
    run_files.RESULT,
    run_files.METADATA,
    run_files.MODEL,
    run_files.CHECKPOINTS,
    run_files.SPLITS,
    run_files.SKIPPED,
    run_files.REPORT,
    run_files.PREDICTIONS_CSV,
    run_files.PREDICTIONS_PARQUET,
}


class RunDirectory:
    def __init__(self, path: StoragePath) -> None:
        self.path = path

    def get_defaults_version(self) -> int:
        """Return the version of the config defaults that this run started with."""
        if not self._has_progress():
            return FORMAT_VERSION
        metadata = read_metadata(self.path)
        return metadata.get("defaults", 1) if metadata else 1

    def can_resume(self, identity: RunIdentity) -> bool:
        """Return whether the directory holds the run `identity`; False if a new run may start.

        Raises `InputError` if it holds another run's progress, or files that are not a run's.
        """
        self._reject_foreign_files()
        metadata = read_metadata(self.path)
        if not self._has_progress():
            if not metadata or not CheckpointStore(self.path).list_names():
                return False
            return not find_conflicts(metadata, identity)
        if not metadata:
            raise InputError(
                f"{self.path / run_files.METADATA} is missing or corrupt. "
                "Restore it, or set a new `name`."
            )
        if conflicts := find_conflicts(metadata, identity):
            heading = f"{self.path} contains a run with different data or settings"
            raise InputError(
                f"{format_error_list(heading, conflicts)}\n"
                "Set a new `name` to start another run. To resume this one, undo the change "
                f"or train {self.path / run_files.CONFIG}."
            )
        return True

    def is_finished(self, identity: RunIdentity) -> bool:
        """Return whether the run has trained for `identity`'s steps, and all its outputs exist."""
        result, metadata = read_result(self.path), read_metadata(self.path)
        if not result or not metadata or metadata["length"]["steps"] != identity["length"]["steps"]:
            return False
        outputs = [f"{run_files.MODEL}/model.safetensors"]
        if "fold" in result:
            outputs.append(run_files.PREDICTIONS_PARQUET)
        run_paths = get_trained_runs(self.path, result)
        return all((run_path / output).stat() for run_path in run_paths for output in outputs)

    def _reject_foreign_files(self) -> None:
        """Raise `InputError` if a run would overwrite files that no run has written."""
        if read_metadata(self.path) or has_launch_record(self.path):
            return
        foreign_names = self.path.list_directory().keys() & _RESERVED_NAMES
        launch_files = (self.path / run_files.LAUNCHES).list_directory()
        # A driver that is killed while it takes the first lease can leave a temporary file.
        if any(not name.endswith(PARTIAL_SUFFIX) for name in launch_files):
            foreign_names.add(run_files.LAUNCHES)
        if foreign_names:
            raise InputError(
                f"{self.path} is not a run, and its {', '.join(sorted(foreign_names))} would be "
                "overwritten. Set another `name` or `storage`."
            )

    def _has_progress(self) -> bool:
        """Whether the run, or one of its folds, has stored anything after step 0."""
        names = self.path.list_directory().keys()
        folds = (self.path / name for name in names if run_files.FOLD_NAME_PATTERN.fullmatch(name))
        return (
            bool(names & {run_files.METRICS, run_files.RESULT, run_files.MODEL})
            or any(not n.endswith("-00000000") for n in CheckpointStore(self.path).list_names())
            or any(RunDirectory(fold)._has_progress() for fold in folds)
        )

    def initialize(self, splits: Splits, launch: int) -> None:
        """Prepare the directory for a new run, and save the splits that were held out."""
        # An earlier attempt that made no progress may have had other settings.
        split_files = {
            name: self.path / run_files.SPLITS / f"{name}.jsonl"
            for name in ("train", "valid", "test")
        }
        (self.path / run_files.METADATA).remove()
        (self.path / run_files.SKIPPED).remove()
        for file in split_files.values():
            file.remove()
        CheckpointStore(self.path).prune(None, launch)
        if splits.held_out:
            for name in ("train", *splits.held_out):
                split_files[name].write_lines(format_manifest_lines(splits.corpora[name]))

    def write_metadata(self, config: Config, identity: RunIdentity, skipped: list[str]) -> None:
        """Write `run.json`, `config.yaml` and, if there are `skipped` clips, `skipped.txt`."""
        previous = read_metadata(self.path)
        run_id = (previous and previous.get("id")) or uuid.uuid4().hex
        metadata: RunMetadata = {"format": FORMAT_VERSION, "id": run_id, **identity}
        (self.path / run_files.METADATA).write_json(metadata)
        config_json = config.model_dump_json()
        if is_in_ray_scratch_directory(StoragePath(".")):
            # The next job has another working directory, so paths inside it stay relative.
            config_json = config_json.replace(f'"{os.getcwd()}/', '"')
        config_yaml = yaml.safe_dump(json.loads(config_json), sort_keys=False, allow_unicode=True)
        (self.path / run_files.CONFIG).write_bytes(config_yaml.encode())
        if skipped:
            (self.path / run_files.SKIPPED).write_lines(skipped)
