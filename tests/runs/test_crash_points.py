"""A seeded sample of `benchmarks.crash_points`."""

import random

import pytest

from benchmarks.crash_points.checks import ScenarioChecker
from benchmarks.crash_points.trials import SCENARIOS, write_inputs
from benchmarks.s3_proxy import S3_ERRORS


@pytest.fixture(scope="module")
def inputs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("crash-points")
    write_inputs(directory)
    return directory


@pytest.mark.parametrize("name", ["slow-storage", "recovery", "cross-validation"])
def test_run_resumes_bit_equal_after_crash_in_a_write(name, inputs_directory):
    checker = ScenarioChecker(SCENARIOS[name], inputs_directory)
    write_points = [point for point in checker.crash_points if point.phase != "before"]
    for crash_point in random.Random(name).sample(write_points, 2):
        assert checker.check_crash(crash_point) is None


def test_s3_run_ends_bit_equal_after_crash_and_errors(inputs_directory, s3, monkeypatch):
    monkeypatch.setattr(s3, "inject_fault", None)  # restores it afterwards
    checker = ScenarioChecker(SCENARIOS["s3"], inputs_directory, s3)
    tensor_writes = [
        point
        for point in checker.crash_points
        if point.phase == "during" and checker.operations[point[0]].path.endswith(".safetensors")
    ]
    assert checker.check_crash(random.Random(0).choice(tensor_writes)) is None
    assert checker.check_transient_error(S3_ERRORS["InternalError"], stride=15) is None
    assert checker.check_permanent_error(S3_ERRORS["XMinioStorageFull"], 100) is None
