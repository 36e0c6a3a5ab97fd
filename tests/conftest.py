import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.common import find_tool
from benchmarks.s3_server import run_s3_server
from raytrainer import demo
from raytrainer.config import load_config

# No test may connect to a remote host, or use the developer's cluster or credentials.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    RAY_ADDRESS="local",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo",
)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Return a directory with 12 training, 6 validation and 6 test clips, and a small encoder."""
    directory = tmp_path_factory.mktemp("corpus")
    demo.write_corpus(directory, {"train": 2, "valid": 1, "test": 1}, clips_per_speaker=6)
    demo.write_encoder(directory / "encoder", **demo.SMALL_ENCODER_CONFIG)
    return directory


@pytest.fixture
def make_config(corpus, tmp_path):
    """Return a function that builds a 2-epoch, 6-step CPU config, given dotted-key overrides."""

    def make_config(overrides=None):
        values = {
            "storage": tmp_path / "runs",
            "data": {split: corpus / f"{split}.csv" for split in ("train", "valid", "test")},
            "model": {"encoder": corpus / "encoder"},
            "train": {"epochs": 2, "batch_size": 4, "lr": 1e-3, "precision": "fp32"},
            "scaling": {"device": "cpu"},
        }
        return load_config(values, overrides)

    return make_config


@pytest.fixture(scope="session")
def require_tool():
    """Return a function that returns an executable's path, or skips the test if it is missing."""

    def require_tool(name):
        if not (path := find_tool(name)):
            assert not os.environ.get("CI"), f"{name} must be installed in CI"
            pytest.skip(f"this test needs {name}, which .ci/run installs")
        return path

    return require_tool


@pytest.fixture(scope="session")
def s3(require_tool):
    """Start a local S3 server, and yield the proxy in front of it, which can simulate outages."""
    require_tool("weed")
    with run_s3_server() as proxy:
        yield proxy
