"""Tests the GPU code against transformers, then benchmarks training and prediction against it.

It needs neither Ray nor the Hub. Arguments such as `--data DIRECTORY` are passed to both
benchmarks. All three stages run even if one fails; the exit code is then 1.
"""

import subprocess
import sys

import torch

TEST_PATHS = [
    "tests/ops",
    "tests/models/test_kernel_selection.py",
    "tests/models/test_forward.py",
    "tests/training/test_kernel_selection.py",
]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark requires a CUDA device, but torch.cuda.is_available() is False.")
    arguments_by_module = {
        "pytest": ["-q", "--numprocesses=10", "--dist=worksteal", *TEST_PATHS],
        "benchmarks.training": ["gpu-8", "gpu-32", *sys.argv[1:]],
        "benchmarks.inference": ["gpu", *sys.argv[1:]],
    }
    failures = []
    for module, arguments in arguments_by_module.items():
        if exit_code := subprocess.call([sys.executable, "-m", module, *arguments]):
            failures.append(f"{module} failed with exit code {exit_code}.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
