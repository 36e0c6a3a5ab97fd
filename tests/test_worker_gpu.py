"""A Ray worker's GPU check and NCCL device, with CUDA stubbed and without a cluster."""

from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from raytrainer import InputError
from tests.support import REPOSITORY_ROOT

ray = pytest.importorskip("ray")

from raytrainer.backend import events, gpu_check, process_group, worker_entry  # noqa: E402
from raytrainer.backend.error_classification import get_fatal_error  # noqa: E402

GPU = torch.device("cuda:0")
OLD_DRIVER_ERROR = RuntimeError(
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU "
    "driver by downloading and installing a new version."
)


@pytest.fixture
def stub_cuda(monkeypatch):
    """Return a function that makes the first CUDA call raise `error`."""

    def stub_cuda(error, is_available=False, cuda_version="13.2", driver_version=None):
        monkeypatch.setattr(torch, "ones", Mock(side_effect=error))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.version, "cuda", cuda_version)
        monkeypatch.setattr(gpu_check, "get_driver_version", lambda: driver_version)

    return stub_cuda


@pytest.mark.parametrize(
    ("cuda_version", "driver_version", "expected_pattern"),
    [
        ("13.2", "550.54.15", r"driver 580 or later\. The node has 550\.54\.15: upgrade"),
        ("12.8", "470.57.02", r"driver 525 or later\. The node has 470\.57\.02: upgrade"),
        ("13.2", "580.65.06", r"has 580\.65\.06, so check .*LD_LIBRARY_PATH"),
        ("13.2", None, r"driver 580 or later\. Install the driver .*--gpus all"),
        ("99.0", "580.65.06", r"CUDA 99\.0, which needs a driver for it"),
        (None, "580.65.06", "Install a build of torch with CUDA"),
    ],
)
def test_unusable_gpu_error_names_required_driver(
    stub_cuda, cuda_version, driver_version, expected_pattern
):
    stub_cuda(OLD_DRIVER_ERROR, cuda_version=cuda_version, driver_version=driver_version)
    with pytest.raises(InputError, match=expected_pattern) as error_info:
        gpu_check.require_usable_gpu(GPU, "set scaling.device=cpu")
    assert "too old (found version 12040)" in str(error_info.value)


def test_gpu_without_compiled_kernels_is_rejected(stub_cuda):
    message = "CUDA error: no kernel image is available for execution on the device"
    stub_cuda(torch.AcceleratorError(message), is_available=True)
    with pytest.raises(InputError, match="build of torch that supports Tesla V100"):
        gpu_check.require_usable_gpu(GPU, "omit --workers")


def test_busy_gpu_is_retried(stub_cuda):
    stub_cuda(torch.AcceleratorError("CUDA error: device is busy"), is_available=True)
    with pytest.raises(torch.AcceleratorError) as error_info:
        gpu_check.require_usable_gpu(GPU, "omit --workers")
    assert get_fatal_error(error_info.value, rank=0) is None


def test_worker_reports_unusable_gpu_as_fatal_before_joining_process_group(stub_cuda, monkeypatch):
    stub_cuda(OLD_DRIVER_ERROR, driver_version="550.54.15")
    sender, ray_stub, init_process_group = Mock(), Mock(), Mock()
    ray_stub.train.torch.get_device.return_value = GPU
    ray_stub.train.get_context.return_value.get_local_world_size.return_value = 1
    monkeypatch.setattr(worker_entry, "ray", ray_stub)
    monkeypatch.setattr(worker_entry, "EventSender", lambda *_: sender)
    monkeypatch.setattr(worker_entry, "_redirect_logging", Mock())
    monkeypatch.setattr(worker_entry, "init_process_group", init_process_group)
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    with pytest.raises(InputError, match=r"driver 580 .* scaling\.device=cpu"):
        worker_entry.run_worker(None, None, thread_count=1, aws_environment={})
    (last_event,) = sender.send.call_args.args
    assert isinstance(last_event, events.WorkerFailed)
    init_process_group.assert_not_called()


def test_docs_name_driver_of_pinned_torch():
    constraints = (REPOSITORY_ROOT / "constraints.txt").read_text()
    cuda_major_version = int(constraints.partition("cuda-toolkit==")[2].partition(".")[0])
    expected_text = f"driver {gpu_check._MIN_DRIVER_VERSIONS[cuda_major_version]} or later"
    for path in ("docs/clusters.md", "cluster/Dockerfile"):
        assert expected_text in (REPOSITORY_ROOT / path).read_text(), path


class NcclCreated(Exception):
    """Raised in place of creating a NCCL backend. Its argument is the backend's device."""


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this build of torch has no NCCL")
@pytest.mark.parametrize("inherited_local_rank", [None, "0"])
@pytest.mark.parametrize("gpu_counts", [(4, 3), (2, 4), (1, 4)], ids=str)
def test_nccl_uses_assigned_gpu_on_uneven_nodes(gpu_counts, inherited_local_rank, monkeypatch):
    """Runs torch's own device selection, which without `device_id` picks another rank's GPU."""

    def create_nccl_backend(*arguments):
        raise NcclCreated(arguments[-1])

    monkeypatch.setattr(distributed_c10d, "ProcessGroupNCCL2", create_nccl_backend)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(process_group, "_create_store", lambda *_: dist.HashStore())
    monkeypatch.setenv("TORCH_GLOO_LAZY_INIT", "1")  # so that gloo does not wait for its peers
    monkeypatch.setattr(distributed_c10d._world, "group_count", distributed_c10d._world.group_count)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if inherited_local_rank:
        monkeypatch.setenv("LOCAL_RANK", inherited_local_rank)

    assignments = [(count, index) for count in gpu_counts for index in range(count)]
    for rank, (gpu_count, gpu_index) in enumerate(assignments):
        for module in (torch.cuda, torch.accelerator):
            monkeypatch.setattr(module, "device_count", Mock(return_value=gpu_count))
        device = torch.device("cuda", gpu_index)
        with pytest.raises(NcclCreated) as error_info:
            process_group.init_process_group(rank, len(assignments), device)
        assert error_info.value.args == (device,)
