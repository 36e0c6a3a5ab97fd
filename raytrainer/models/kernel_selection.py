"""Resolves `model.kernels` for one device, by a cached self-test in a subprocess."""

import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from raytrainer.config import Kernels
from raytrainer.errors import InputError, StorageError
from raytrainer.ops.environment import get_driver_version, get_library_versions
from raytrainer.storage import StoragePath, get_cache_directory

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 300
_SELF_TEST_COMMAND = [sys.executable, "-P", "-m", "raytrainer.models.self_test"]
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IGNORED_CONFIG_KEYS = ("id2label", "label2id", "raytrainer", "layerdrop", "_name_or_path")


class SelfTestSpec(NamedTuple):
    config: dict[str, Any]  # transformers' config of a classifier
    device: str
    precision: str
    freeze: str | int = "encoder"  # the default tests only the forward pass
    gradient_checkpointing: bool = False
    # The clip lengths of each batch. The first is typical of conversation, and is the timed one.
    clip_seconds: tuple[tuple[float, ...], ...] = (
        (1.6, 2.2, 2.8, 3.4, 4.1, 5.1, 6.6, 10.2),
        (0.01, 1.29, 0.4),
        (19.5, 1.31),
    )


class KernelChoice(NamedTuple):
    kernels: str  # "reference" or "fused"
    reason: str
    speedup: float | None = None  # of the fused path, if the self-test passed


def choose_kernels(
    requested: Kernels,
    spec: SelfTestSpec,
    on_wait: Callable[[], None] = lambda: None,
    use_cache: bool = True,
) -> KernelChoice:
    """Return the kernels to use on `spec.device`. `on_wait` is called while the self-test runs."""
    if requested == "reference":
        return KernelChoice("reference", "model.kernels is reference")
    missing_requirement = _find_missing_requirement(torch.device(spec.device))
    if requested == "fused":
        _require_fused_support(spec, missing_requirement)
        caveat = (
            "they run slowly, in Triton's interpreter"
            if missing_requirement
            else "there is no self-test"
        )
        return KernelChoice("fused", f"model.kernels is fused, so {caveat}")
    if missing_requirement:
        return KernelChoice("reference", missing_requirement)
    config = {k: v for k, v in spec.config.items() if k not in _IGNORED_CONFIG_KEYS}
    spec = spec._replace(config=config)
    cache_file = StoragePath(
        str(get_cache_directory() / "self-tests" / f"{_compute_cache_key(spec)}.json")
    )
    result = None
    with contextlib.suppress(OSError):
        result = cache_file.read_json() if use_cache else None
    if not result:
        log.info("Testing the fused kernels. The result is cached for this GPU and model.")
        result = _run_in_subprocess(spec, on_wait)
        if "failure" not in result:  # which may be transient, as when the GPU's memory is in use
            with contextlib.suppress(OSError, StorageError):
                cache_file.write_json(result)
    if "failure" in result:
        return KernelChoice("reference", f"the fused kernels' self-test {result['failure']}")
    if "mismatch" in result:
        return KernelChoice("reference", f"the fused kernels are wrong in {result['mismatch']}")
    seconds = result["seconds"]
    speedup = seconds["reference"] / seconds["fused"]
    reason = (
        f"the fused kernels passed the self-test at {speedup:.2f}x the reference speed "
        f"({seconds['fused'] * 1000:.1f} against {seconds['reference'] * 1000:.1f} ms a pass)"
    )
    return KernelChoice("fused" if speedup > 1 else "reference", reason, speedup)


def _find_missing_requirement(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the fused kernels need Triton, which is not installed"
    return None if device.type == "cuda" else "the fused kernels need a CUDA GPU"


def _require_fused_support(spec: SelfTestSpec, missing_requirement: str | None) -> None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec(
        "triton"
    )
    if missing_requirement and not is_interpreted:
        raise InputError(
            f"model.kernels is fused, but {missing_requirement}. Use auto or reference. "
            "To debug the kernels on a CPU, set TRITON_INTERPRET=1."
        )
    if is_interpreted and spec.precision == "bf16":
        raise InputError("Triton's interpreter has no bf16. Set the precision to fp32 or fp16.")


def _compute_cache_key(spec: SelfTestSpec) -> str:
    """Hash `spec`, the GPU model, the driver and library versions, and the kernel sources."""
    device = torch.device(spec.device)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    setup = [spec._replace(device=device_name), get_driver_version(), get_library_versions()]
    digest = xxhash.xxh3_64(json.dumps(setup, sort_keys=True).encode())
    for package in ("models", "ops"):
        for file in sorted((_PACKAGE_DIRECTORY / package).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _run_in_subprocess(spec: SelfTestSpec, on_wait: Callable[[], None]) -> dict[str, Any]:
    """Return the self-test's result, or a `failure` if it crashes or hangs."""
    # Ray extends `sys.path` to reach the driver's copy of this package.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    request: str | None = json.dumps(spec._asdict())
    deadline = time.monotonic() + TIMEOUT_SECONDS
    process = subprocess.Popen(
        _SELF_TEST_COMMAND, env=environment, text=True, errors="replace", **pipes
    )
    try:
        while time.monotonic() < deadline:
            try:
                output, errors = process.communicate(request, timeout=1)
            except subprocess.TimeoutExpired:
                request = None
                on_wait()
                continue
            if process.returncode == 0:
                return json.loads(output.splitlines()[-1])
            lines = errors.strip().splitlines()
            cause = next((line for line in reversed(lines) if "Error" in line), "no exception")
            return {"failure": f"exited with status {process.returncode} ({cause[:300]})"}
        return {"failure": f"timed out after {TIMEOUT_SECONDS} s"}
    finally:
        process.kill()
        # A process that hangs in the GPU driver may not end even now.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=5)
