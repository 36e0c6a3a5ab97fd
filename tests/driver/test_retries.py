"""How the driver restarts a worker group that failed."""

import pytest

from raytrainer import TrainingError
from raytrainer.driver.cluster import WorkerGroupError
from raytrainer.training.worker import run_job
from tests.support import (
    StopAtStepRuntime,
    read_learning_curve,
    run_job_on_cpu,
    train_baseline,
    train_with_launcher,
)


def test_progress_resets_the_failure_count(make_config):
    def fail_after_one_step(job):
        runtime = StopAtStepRuntime()
        runtime.is_stop_requested = lambda: True
        if result := run_job(job, runtime):
            return result
        raise WorkerGroupError("Worker 0 died.")

    def make_unfitted_config(overrides):  # a stop request would also end the head's fit
        return make_config(overrides | {"train.fit_head": False})

    config = make_unfitted_config({"scaling.max_failures": 1})
    assert train_with_launcher(config, fail_after_one_step).metrics["restarts"] == 6
    assert read_learning_curve(config) == read_learning_curve(train_baseline(make_unfitted_config))


def test_run_fails_when_consecutive_failures_exceed_max_failures(make_config):
    launch_numbers = []

    def fail_immediately(job):
        launch_numbers.append(job.launch)
        raise WorkerGroupError("Worker 0 died.")

    with pytest.raises(TrainingError, match=r"Worker 0 died\..*\b3\b.*scaling\.max_failures"):
        train_with_launcher(make_config({"scaling.max_failures": 2}), fail_immediately)
    assert launch_numbers == [1, 2, 3]


@pytest.mark.parametrize("used_fused_kernels", [True, False])
def test_second_consecutive_failure_disables_fused_kernels_if_used(make_config, used_fused_kernels):
    kernels_by_launch = []

    def fail_unless_reference_kernels(job):
        kernels_by_launch.append(job.config.model.kernels)
        if job.config.model.kernels == "auto":
            raise WorkerGroupError("Worker 0 died.", used_fused_kernels)
        return run_job_on_cpu(job)

    if used_fused_kernels:
        train_with_launcher(make_config(), fail_unless_reference_kernels)
        assert kernels_by_launch == ["auto", "auto", "reference"]
    else:
        with pytest.raises(TrainingError, match=r"scaling\.max_failures"):
            train_with_launcher(make_config(), fail_unless_reference_kernels)
        assert kernels_by_launch == ["auto"] * 4
