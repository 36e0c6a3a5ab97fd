"""The outputs that must be equal between a resumed run and a fault-free one."""

import re
from typing import Any

import xxhash

from raytrainer.runs.checkpoints import COMMIT_FILE, CheckpointStore
from raytrainer.runs.record_io import get_trained_runs, read_history, read_result
from raytrainer.storage import StoragePath, run_files
from raytrainer.storage.s3 import get_s3_filesystem

_LAUNCH_FILE_PATTERN = re.compile(rf"(.*/)?{run_files.LAUNCHES}/\d+\.json")
_HASHED_FILE_PATTERN = re.compile(
    rf".*/({run_files.MODEL}/.*|{run_files.SPLITS}/.*|predictions\..*)"
)


def describe_outcome(storage: StoragePath, run_name: str) -> dict[str, Any]:
    """Return hashes, scores and the list of files of the finished run `run_name` in `storage`.

    Checkpoint files that the last checkpoint needs are verified and left out of the list, since
    their names depend on the launch. Any other file, and any open multipart upload, is listed.
    """
    result = read_result(storage / run_name)
    assert result is not None
    outcome: dict[str, Any] = {"test": result["test"]}
    files = {storage / path for path in storage.list_files()}
    for run_path in get_trained_runs(storage / run_name, result):
        store = CheckpointStore(run_path)
        last = store.read_checkpoint(store.list_names()[0])
        for checkpoint in map(store.read_checkpoint, [last.name, *last.needs]):
            store.verify(checkpoint)
            files.discard(store.directory / checkpoint.name / COMMIT_FILE)
            files -= {store.directory / entry["path"] for entry in checkpoint.files.values()}
        outcome[run_path.name] = {
            "tensors": {name: entry["xxh3"] for name, entry in last.files.items()},
            "best_epochs": [entry["epoch"] for entry in last.state["best"]],
            "epochs": [
                (record["step"], record["train_loss"], record["valid"])
                for record in read_history(run_path)
            ],
        }
    outcome["files"] = {
        file.url.removeprefix(storage.url): _hash_if_deterministic(file)
        for file in files
        if not _LAUNCH_FILE_PATTERN.fullmatch(file.url)
    }
    outcome["open_uploads"] = _list_open_uploads(storage) if storage.is_remote else []
    return outcome


def _hash_if_deterministic(file: StoragePath) -> str | None:
    is_deterministic = _HASHED_FILE_PATTERN.fullmatch(file.url)
    return xxhash.xxh3_64_hexdigest(file.read_bytes()) if is_deterministic else None


def _list_open_uploads(storage: StoragePath) -> list[str]:
    bucket, _, prefix = f"{storage.url}/".removeprefix("s3://").partition("/")
    response = get_s3_filesystem().call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
    keys = [upload["Key"] for upload in response.get("Uploads", [])]
    return [key for key in keys if key.startswith(prefix)]
