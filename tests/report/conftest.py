import pytest

import raytrainer
from benchmarks.without_ray import open_in_process_cluster


@pytest.fixture
def train(monkeypatch):
    """`raytrainer.train` with its report, trackers and callbacks, but without Ray."""
    monkeypatch.setattr("raytrainer.api._open_ray_cluster", open_in_process_cluster)
    return raytrainer.train
