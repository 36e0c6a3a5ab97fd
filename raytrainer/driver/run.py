"""The driver: runs preflight, takes the lease, and launches and restarts workers until the end."""

import logging
from contextlib import nullcontext, suppress

from raytrainer.config import Config
from raytrainer.driver.cluster import Cluster, OpenCluster, ScaleUpRequested, WorkerGroupError
from raytrainer.driver.cross_validation import cross_validate
from raytrainer.driver.preflight import PreflightResult, run_preflight
from raytrainer.errors import InputError, Interrupted, StorageError, TrainingError
from raytrainer.observer import Observer
from raytrainer.records import RunResult
from raytrainer.result import Result
from raytrainer.runs.checkpoints import Checkpoint
from raytrainer.runs.lease import Lease, confirm_ownership
from raytrainer.runs.record_io import read_result
from raytrainer.runs.resume import commit_initial_checkpoint, recover_latest_checkpoint
from raytrainer.storage import run_files
from raytrainer.training.job import FusedKernelError, Job

log = logging.getLogger(__name__)


def run_driver(config: Config, open_cluster: OpenCluster, observer: Observer) -> Result:
    """Train or resume the run of `config` on the cluster that `open_cluster` connects to."""
    preflight = run_preflight(config, observer)
    for line in preflight.splits.reading:
        log.info("%s", line)
    for warning in preflight.audit["warnings"]:
        log.warning("%s", warning)
    result = _complete_run(preflight, open_cluster, observer)
    run_path = preflight.run_directory.path
    best_run_path = run_path / result["best_fold"] if "folds" in result else run_path
    return Result(dict(result), run_path.url, (best_run_path / run_files.MODEL).url)


def _complete_run(
    preflight: PreflightResult, open_cluster: OpenCluster, observer: Observer
) -> RunResult:
    """Return the result of one run or of a cross-validation, after training any remaining steps."""
    config, directory = preflight.config, preflight.run_directory
    if preflight.is_finished and (result := read_result(directory.path)):
        log.info("%s is finished. A larger train.epochs continues it.", directory.path)
        # A driver can be killed while it releases the lease. The storage may be read-only.
        with suppress(StorageError):
            (directory.path / run_files.LAUNCHES).remove_partial_writes()
        return result
    with Lease(directory.path) as lease:
        run_path = directory.path = lease.enable_retries()
        checkpoint = None
        if preflight.fold_count:
            run_path.remove_partial_writes()
        else:
            checkpoint = _get_start_checkpoint(preflight, lease)
        with (
            open_cluster(config, preflight.fold_count or 1, observer) as cluster,
            lease.stop_on_permanent_error(cluster.request_stop),
        ):
            (run_path / run_files.RESULT).remove()
            directory.write_metadata(config, preflight.identity, preflight.splits.skipped)
            with observer.track_run(run_path, config.model_dump(mode="json")) as report_result:
                if checkpoint:
                    result = _launch_with_restarts(preflight, lease, checkpoint, cluster)
                else:
                    result = cross_validate(
                        preflight,
                        cluster,
                        lambda fold: _complete_run(fold, lambda *_: nullcontext(cluster), observer),
                        report_result,
                    )
                report_result(result)
            confirm_ownership(run_path, lease.launch)
            run_path.remove_partial_writes()  # a lost reply can leave a multipart upload open
            (run_path / run_files.RESULT).write_json(result)
    return result


def _get_start_checkpoint(preflight: PreflightResult, lease: Lease) -> Checkpoint:
    """Return the checkpoint to start from. For a new run, commit it first."""
    directory = preflight.run_directory
    # Preflight ran without the lease.
    if directory.can_resume(preflight.identity) != (preflight.model is None):
        raise InputError(
            f"Another driver changed {directory.path} during preflight. Run the command again."
        )
    if preflight.model is not None:
        directory.initialize(preflight.splits, lease.launch)
        commit_initial_checkpoint(directory.path, preflight.model, lease.launch)
        preflight.model = None  # frees its memory
    elif not read_result(directory.path):
        lease.record_restart()
    if skipped := preflight.splits.skipped:
        skipped_file = directory.path / run_files.SKIPPED
        log.warning("%d clips are skipped: see %s.", len(skipped), skipped_file)
    return recover_latest_checkpoint(directory.path, lease.launch)


def _launch_with_restarts(
    preflight: PreflightResult, lease: Lease, checkpoint: Checkpoint, cluster: Cluster
) -> RunResult:
    """Launch workers from `checkpoint`, and restart them after a failure or to scale up."""
    config, run_path = preflight.config, preflight.run_directory.path
    first_launch, max_failures = lease.launch, config.scaling.max_failures
    failure_count = 0  # consecutive, with no new checkpoint between them
    while True:
        job = Job(
            config=config,
            splits=preflight.splits,
            run_path=run_path,
            launch=lease.launch,
            checkpoint=checkpoint.name,
            restart_count=lease.restart_count,
            warnings=preflight.audit["warnings"],
            is_relaunch=lease.launch > first_launch,
            max_concurrent_runs=cluster.max_concurrent_runs,
        )
        start_step = checkpoint.state["step"]
        if start_step or lease.restart_count:
            log.info("%sResuming from step %d.", job.log_prefix, start_step)
        try:
            if result := cluster.launch(job):
                return result
            raise Interrupted(
                f"Stopped, with a checkpoint in {run_path}. The same command resumes."
            )
        except (ScaleUpRequested, WorkerGroupError, FusedKernelError) as error:
            lease.start_next_launch()
            checkpoint = recover_latest_checkpoint(run_path, lease.launch)
            if checkpoint.state["step"] != start_step:
                failure_count = 0
            if isinstance(error, ScaleUpRequested):
                continue
            failure_count += 1
            # One failure may be a preemption. After two without progress, assume a kernel fault.
            if isinstance(error, FusedKernelError) or (
                error.used_fused_kernels and failure_count >= 2
            ):
                log.warning(
                    "%sThe fused kernels failed: %s Resuming with model.kernels=reference.",
                    job.log_prefix,
                    error,
                )
                config, failure_count = config.with_values({"model.kernels": "reference"}), 0
            elif failure_count > max_failures:
                raise TrainingError(
                    f"{job.log_prefix}{error} Giving up after {failure_count} consecutive failures "
                    f"(scaling.max_failures is {max_failures}). The same command resumes."
                ) from None
            else:
                log.warning(
                    "%s%s Restarting (%d of %d).",
                    *(job.log_prefix, error, failure_count, max_failures),
                )
            lease.record_restart()
