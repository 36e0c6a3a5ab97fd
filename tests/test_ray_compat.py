"""Checks each item of `ray_compat` against the installed Ray, without starting a cluster.

A failure after a Ray upgrade means that Ray has changed a private API that raytrainer relies on.
"""

import dataclasses
import inspect
import mmap
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import REPOSITORY_ROOT

ray = pytest.importorskip("ray")
ray_compat = pytest.importorskip("raytrainer.backend.ray_compat")

RAY_DIRECTORY = Path(ray.__file__).parent
RAYLET_BINARY = "core/src/ray/raylet/raylet"
TRAIN_CONSTANTS = "train/v2/_internal/constants.py"
# The file in which Ray defines each environment variable.
VARIABLE_SOURCES = {
    "RAY_worker_niceness": "_private/ray_constants.py",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "_private/ray_constants.py",
    "RAY_USAGE_STATS_REPORT_URL": "_common/usage/usage_lib.py",
    "AUTOSCALER_UPDATE_INTERVAL_S": "autoscaler/_private/constants.py",
    "REPORTER_UPDATE_INTERVAL_MS": "dashboard/modules/reporter/reporter_consts.py",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": TRAIN_CONSTANTS,
    "RAY_TRAIN_METRICS_ENABLED": TRAIN_CONSTANTS,
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": TRAIN_CONSTANTS,
    "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": TRAIN_CONSTANTS,
}
ENVIRONMENT_VARIABLES = [
    variable
    for constant_name, variables in vars(ray_compat).items()
    if constant_name.endswith("_ENV")
    for variable in variables
]
RAY_INIT = ray.init


@pytest.fixture(autouse=True)
def forbid_ray_init(monkeypatch):
    """Many Ray functions start a cluster implicitly."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))


def ray_file_contains(relative_path, text):
    with (
        (RAY_DIRECTORY / relative_path).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(text.encode()) >= 0


@pytest.mark.parametrize("variable", ENVIRONMENT_VARIABLES)
def test_ray_defines_environment_variable(variable):
    assert ray_file_contains(VARIABLE_SOURCES[variable], f'"{variable}"')


@pytest.mark.parametrize("key", ray_compat.LOW_OVERHEAD_SYSTEM_CONFIG)
def test_raylet_defines_system_config_key(key):
    # The raylet has a C string RAY_<key> for each key: the variable that overrides it.
    assert ray_file_contains(RAYLET_BINARY, f"RAY_{key}\0")


def test_storage_marker_filename_matches_ray():
    from ray.train.v2._internal.constants import VALIDATE_STORAGE_MARKER_FILENAME

    assert ray_compat.STORAGE_MARKER_FILENAME == VALIDATE_STORAGE_MARKER_FILENAME


def test_worker_failure_messages_match_ray():
    worker_group_source = "train/v2/_internal/execution/worker_group/worker_group.py"
    assert ray_file_contains(worker_group_source, f"{ray_compat.WORKER_DIED_MESSAGE} failed")
    assert ray_file_contains(RAYLET_BINARY, ray_compat.OUT_OF_MEMORY_MESSAGE)


def test_is_inside_ray_job_reads_job_supervisor_variable(monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    monkeypatch.delenv(RAY_JOB_CONFIG_JSON_ENV_VAR, raising=False)
    assert not ray_compat.is_inside_ray_job()
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    assert ray_compat.is_inside_ray_job()
    assert ray_file_contains("dashboard/modules/job/job_supervisor.py", RAY_JOB_CONFIG_JSON_ENV_VAR)


def test_get_cpu_count_is_at_most_host_cpu_count():
    assert 0 <= ray_compat.get_cpu_count() <= os.cpu_count()


def test_read_last_cluster_address_returns_recorded_address(monkeypatch, tmp_path):
    from ray._private import utils

    monkeypatch.setattr(utils, "get_ray_address_file", lambda _: str(tmp_path / "address"))
    assert ray_compat.read_last_cluster_address() is None
    utils.write_ray_address("127.0.0.1:9")
    assert ray_compat.read_last_cluster_address() == "127.0.0.1:9"


def test_get_autoscaler_max_resources_sums_node_groups(monkeypatch):
    from ray._private.state import state
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    monkeypatch.setattr(state, "get_cluster_config", lambda: None)
    assert ray_compat.get_autoscaler_max_resources() == {}
    config = ClusterConfig(node_group_configs=[{"resources": {"GPU": 4}, "max_count": 2}])
    monkeypatch.setattr(state, "get_cluster_config", lambda: config)
    assert ray_compat.get_autoscaler_max_resources()["GPU"] == 8


def test_disable_cloud_detection_skips_metadata_requests(monkeypatch, tmp_path):
    from ray._common.usage import usage_lib

    requests = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: requests.append(1))
    ray_compat.disable_cloud_detection(str(tmp_path))
    (config_file,) = tmp_path.iterdir()
    usage_stats_source = "dashboard/modules/usage_stats/usage_stats_head.py"
    assert ray_file_contains(usage_stats_source, f'"~/{config_file.name}"')

    usage_lib.get_cluster_config_to_report(str(config_file))
    assert not requests
    usage_lib.get_cluster_config_to_report(str(tmp_path / "missing.yaml"))
    assert requests


def test_reset_auth_token_cache_reloads_token(monkeypatch):
    from ray._raylet import AuthenticationTokenLoader

    try:
        for token in ("first-token", "second-token"):
            monkeypatch.setenv("RAY_AUTH_TOKEN", token)
            ray_compat.reset_auth_token_cache()
            assert AuthenticationTokenLoader.instance().get_raw_token() == token
    finally:
        ray_compat.reset_auth_token_cache()


def test_ray_init_accepts_private_arguments(monkeypatch):
    init_options = {}
    monkeypatch.setattr(ray, "init", lambda _, **options: init_options.update(options))
    ray_compat.init_loopback_cluster("unused")
    keyword_names = re.findall(r'kwargs\.pop\(\s*"(\w+)"', inspect.getsource(RAY_INIT))
    assert init_options and init_options.keys() <= set(keyword_names)


def test_preserve_loopback_address_patches_and_restores_ray_constant(monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda _: "routable")
    with ray_compat.preserve_loopback_address():
        assert services.get_node_ip_address() in ("127.0.0.1", "::1")
    assert services.get_node_ip_address() == "routable"


@pytest.fixture
def uv_run_init_calls(monkeypatch, tmp_path):
    """Simulate `uv run`. Return each `ray.init`'s runtime environment, after Ray's hook."""
    from ray._private import ray_constants, worker
    from ray._private.runtime_env import uv_runtime_env_hook

    runtime_envs = []

    def record_init(_, runtime_env, **options):
        runtime_envs.append(worker._maybe_modify_runtime_env(runtime_env, _skip_env_hook=False))

    assert "_maybe_modify_runtime_env(" in inspect.getsource(RAY_INIT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "x"])
    monkeypatch.setattr(ray, "init", record_init)
    return runtime_envs


@pytest.mark.parametrize(
    ("address", "expected_keys"), [("local", {"env_vars"}), ("127.0.0.1:9", {"py_modules"})]
)
def test_uv_run_uploads_no_working_directory(
    address, expected_keys, uv_run_init_calls, monkeypatch
):
    from raytrainer.backend.cluster import connect_to_ray

    monkeypatch.setenv("RAY_ADDRESS", address)
    with connect_to_ray(min_workers=1):
        assert uv_run_init_calls.pop().keys() == expected_keys
    ray.init("auto", runtime_env={})  # the caller's own connection keeps the hook
    assert "working_dir" in uv_run_init_calls.pop()


def test_ray_job_keeps_uv_run_hook(uv_run_init_calls, monkeypatch):
    from raytrainer.backend.cluster import connect_to_ray

    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setattr(ray_compat, "is_inside_ray_job", lambda: True)
    with connect_to_ray(min_workers=1):
        assert uv_run_init_calls.pop()["py_executable"].startswith("uv run")


def test_suppress_log_forwarding_patches_and_restores_error_printer():
    from ray._private import worker

    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names
    original = worker.print_to_stdstream
    with ray_compat.suppress_log_forwarding():
        assert worker.print_to_stdstream is not original
    assert worker.print_to_stdstream is original


def test_set_data_context_replaces_current_context():
    from ray.data import DataContext

    original = DataContext.get_current()
    replacement = original.copy()
    try:
        ray_compat.set_data_context(replacement)
        assert DataContext.get_current() is replacement
    finally:
        ray_compat.set_data_context(original)


def test_get_preemption_info_reads_train_context(monkeypatch):
    from ray.train.v2._internal.execution import context
    from ray.train.v2._internal.execution.preemption import PreemptionContext

    field_names = {field.name for field in dataclasses.fields(context.TrainContext)}
    assert "preemption_context" in field_names
    notice = object()
    train_context = SimpleNamespace(preemption_context=PreemptionContext(preemption_info=notice))
    monkeypatch.setattr(context, "_train_context", train_context)
    assert ray_compat.get_preemption_info() is notice


@pytest.mark.parametrize(
    ("is_local_cluster", "expected_removed"),
    [(False, {"DatasetsCallback"}), (True, {"DatasetsCallback", "PlacementGroupCleanerCallback"})],
)
def test_create_torch_trainer_removes_unused_callbacks(is_local_cluster, expected_removed):
    from ray.train.torch import TorchTrainer

    def get_callback_names(trainer):
        return {type(callback).__name__ for callback in trainer._create_default_callbacks()}

    assert "_create_default_callbacks" in inspect.getsource(TorchTrainer.fit)
    default_names = get_callback_names(TorchTrainer(lambda: None))
    trainer = ray_compat.create_torch_trainer(lambda: None, is_local_cluster=is_local_cluster)
    assert default_names - get_callback_names(trainer) == expected_removed


def test_create_torch_trainer_supplies_dataset_argument_of_train_context():
    from ray.train.v2._internal.execution.callback import WorkerGroupCallback
    from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker

    trainer = ray_compat.create_torch_trainer(lambda: None, is_local_cluster=True)
    # Ray pickles the callbacks to send them to its controller actor.
    callback = ray.cloudpickle.loads(ray.cloudpickle.dumps(trainer._create_default_callbacks()[0]))
    assert isinstance(callback, WorkerGroupCallback)
    hook_signature = inspect.signature(WorkerGroupCallback.before_init_train_context)
    assert list(hook_signature.parameters) == ["self", "workers"]
    arguments = callback.before_init_train_context(["rank 0", "rank 1"])
    assert arguments == {"dataset_shard_provider": [None, None]}
    assert (
        arguments.keys() <= inspect.signature(RayTrainWorker.init_train_context).parameters.keys()
    )


def test_ray_compat_and_event_queue_do_not_import_heavy_modules():
    script = (
        "import sys, raytrainer.backend.event_queue, raytrainer.backend.ray_compat;"
        "print(sorted({'ray.data', 'ray.train', 'torch'} & sys.modules.keys()))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT, text=True)
        == "[]\n"
    )
