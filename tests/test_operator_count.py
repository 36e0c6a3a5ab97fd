import json
import subprocess
import sys

from tests.support import REPOSITORY_ROOT


def test_gpu_paths_stay_within_their_launch_budgets():
    command = [sys.executable, "-m", "benchmarks.operator_count", "--json"]
    counts = json.loads(subprocess.check_output(command, cwd=REPOSITORY_ROOT))
    assert counts["reference"] <= 0.6 * counts["transformers"]
    assert 2 * 24 < counts["fused"] <= 500  # at least two replays per layer
