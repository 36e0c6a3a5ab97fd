"""Reads the versions of the installed libraries and of the NVIDIA driver."""

import re
from importlib import metadata
from pathlib import Path

_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def get_library_versions(*extra_names: str) -> dict[str, str | None]:
    """Return the installed versions by package name, with None for a missing package."""

    def get_version(name: str) -> str | None:
        return next((package.version for package in metadata.distributions(name=name)), None)

    return {name: get_version(name) for name in ("torch", "triton", "transformers", *extra_names)}


def get_driver_version() -> str | None:
    """Return the NVIDIA driver's version, or None if the system does not publish one."""
    match = _DRIVER_FILE.exists() and re.search(r"\d+\.\d+[.\d]*", _DRIVER_FILE.read_text())
    return match[0] if match else None
