"""Checks, before a worker's first step, that it can access the driver's storage and data."""

import socket
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from raytrainer.data.audio.reader import get_container_path
from raytrainer.data.corpus import Corpus
from raytrainer.errors import InputError, StorageError
from raytrainer.runs.lease import get_launch_file
from raytrainer.storage import StoragePath
from raytrainer.storage.output_validation import require_writable
from raytrainer.training.job import Job

_MAX_DIRECTORIES = 32  # per split; the driver has already read every file
_SHARED_STORAGE = "on S3, or on a file system that every node mounts under the same path"


def check_worker_access(job: Job, needs_write_access: bool) -> None:
    """Raise `InputError` unless this node can access `job`'s run directory and sampled audio.

    The encoder needs no check: it is in the run directory, as the checkpoint of step 0.
    """
    node = f"The node {socket.gethostname()}"
    # The first launch does not retry, since this node may never be able to reach the storage.
    run_path = replace(job.run_path, retry_on_outage=job.is_relaunch)
    corpora = {f"data.{name}": corpus for name, corpus in job.splits.corpora.items()}
    if job.splits.noise:
        corpora["augment.noise.folder"] = job.splits.noise
    try:
        if not get_launch_file(run_path, job.launch).stat():
            raise InputError(
                f"{node} cannot access {run_path}, which the driver can. "
                f"Put storage {_SHARED_STORAGE}."
            )
        if needs_write_access:
            require_writable(run_path, f"{node} cannot write to storage")
        for key, corpus in corpora.items():
            for audio in _sample_one_file_per_directory(corpus):
                if not StoragePath(get_container_path(audio), job.is_relaunch).stat():
                    raise InputError(
                        f"{node} cannot access {audio}, which the driver can. "
                        f"Put {key} {_SHARED_STORAGE}."
                    )
    except (StorageError, PermissionError) as error:
        raise InputError(
            f"{node} lacks access that the driver has: {error} Every node needs the same "
            "permissions and, for S3, credentials and a route to the endpoint."
        ) from None


def _sample_one_file_per_directory(corpus: Corpus) -> list[str]:
    files = corpus.table["audio"].filter(pc.is_null(corpus.table["data"])).combine_chunks()
    directories = pc.replace_substring_regex(files, "[^/]*$", "")
    first_indices = pc.index_in(directories.unique(), directories).to_numpy()
    sample_size = min(len(first_indices), _MAX_DIRECTORIES)
    sample = np.linspace(0, len(first_indices) - 1, sample_size).astype(int)
    return files.take(first_indices[sample]).to_pylist()
