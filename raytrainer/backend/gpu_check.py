"""Checks that torch can use a worker's GPU. Ray counts GPUs with NVML, which accepts any driver."""

import socket

import torch

from raytrainer.errors import InputError
from raytrainer.ops.environment import get_driver_version

# By CUDA major version, from NVIDIA's table of minor version compatibility.
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
_UNSUPPORTED_GPU_MESSAGE = "no kernel image"


def require_usable_gpu(device: torch.device, cpu_instruction: str) -> None:
    """Run one kernel on `device`, the GPU that Ray assigned to this worker.

    Args:
        device: A CUDA device.
        cpu_instruction: Completes the error message's sentence "To use CPUs instead, ...".

    Raises:
        InputError: If the driver or the build of torch does not support the GPU. Errors that a
            restart may fix, such as a busy device, propagate unchanged.
    """
    try:
        torch.ones(1, device=device).item()
    except Exception as error:  # torch's type depends on the cause, and includes AssertionError
        if _UNSUPPORTED_GPU_MESSAGE in str(error):
            fix = f"Install a build of torch that supports {torch.cuda.get_device_name(device)}."
        elif not torch.cuda.is_available():
            fix = _describe_driver_requirement()
        else:
            raise
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise InputError(
            f"Ray assigned a GPU on {socket.gethostname()}, but torch {torch.__version__} cannot "
            f"use it: {reason}. {fix} To use CPUs instead, {cpu_instruction}."
        ) from None


def _describe_driver_requirement() -> str:
    """Return the driver that this build of torch needs, the node's driver, and the fix."""
    if not (cuda_version := torch.version.cuda):
        return "Install a build of torch with CUDA."
    min_version = _MIN_DRIVER_VERSIONS.get(int(cuda_version.partition(".")[0]))
    required = f"NVIDIA driver {min_version} or later" if min_version else "a driver for it"
    requirement = f"This build uses CUDA {cuda_version}, which needs {required}."
    if not (driver_version := get_driver_version()):
        return (
            f"{requirement} Install the driver and, in a container, expose it "
            "(docker run --gpus all)."
        )
    if min_version and int(driver_version.partition(".")[0]) >= min_version:
        return (
            f"{requirement} The node has {driver_version}, so check that libcuda.so.1 is on the "
            "library path (LD_LIBRARY_PATH) and that nvidia-smi lists the GPU."
        )
    return (
        f"{requirement} The node has {driver_version}: upgrade the driver, or install a build of "
        "torch for an older CUDA version."
    )
