"""Runs an S3 server (SeaweedFS) on the loopback interface, behind an `S3Proxy`."""

import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import find_tool
from benchmarks.s3_proxy import S3Proxy
from raytrainer.storage import StoragePath

BUCKET = "bucket"
ADMIN_ACCESS_KEY_ID = "owner"
READ_ONLY_ACCESS_KEY_ID = "reader"
SECRET_ACCESS_KEY = "not-a-real-secret"  # the secret access key of both identities

_SERVICES = ("master", "volume", "filer", "s3")
_GRPC_PORT_OFFSET = 10_000
_STARTUP_TIMEOUT_SECONDS = 90


@contextlib.contextmanager
def run_s3_server(host: str = "127.0.0.1") -> Iterator[S3Proxy]:
    """Start the server, and yield its proxy, which listens on `host`.

    Within the context, this process's `AWS_*` variables select the proxy and the admin identity.
    """
    import s3fs

    ports = _find_free_ports()
    with _run_seaweedfs(ports), _restore_aws_environment():
        os.environ.update(
            AWS_ACCESS_KEY_ID=ADMIN_ACCESS_KEY_ID,
            AWS_SECRET_ACCESS_KEY=SECRET_ACCESS_KEY,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
        _wait_until_writable(f"http://127.0.0.1:{ports['s3']}")
        with contextlib.closing(S3Proxy(ports["s3"], host)) as proxy:
            os.environ["AWS_ENDPOINT_URL"] = f"http://{host}:{proxy.port}"
            s3fs.S3FileSystem.clear_instance_cache()
            yield proxy


def upload_corpus(corpus_directory: Path) -> StoragePath:
    """Copy the files in `corpus_directory` to the running server, and return their S3 prefix."""
    destination = StoragePath(f"s3://{BUCKET}/corpus")
    for relative_path in StoragePath(str(corpus_directory)).list_files():
        (destination / relative_path).write_bytes((corpus_directory / relative_path).read_bytes())
    return destination


@contextlib.contextmanager
def _run_seaweedfs(ports: dict[str, int]) -> Iterator[None]:
    """Run SeaweedFS in a temporary directory. `ports` has the port of each of `_SERVICES`."""
    if not (executable := find_tool("weed")):
        raise FileNotFoundError("SeaweedFS's `weed` is not installed. Run `make s3-server`.")
    actions_by_key_id = {ADMIN_ACCESS_KEY_ID: ["Admin"], READ_ONLY_ACCESS_KEY_ID: ["Read", "List"]}
    identities = [
        {
            "name": key_id,
            "credentials": [{"accessKey": key_id, "secretKey": SECRET_ACCESS_KEY}],
            "actions": actions,
        }
        for key_id, actions in actions_by_key_id.items()
    ]
    with tempfile.TemporaryDirectory(prefix="s3-") as directory:
        config_path = Path(directory, "s3.json")
        config_path.write_text(json.dumps({"identities": identities}))
        command = [
            executable,
            "server",
            f"-dir={directory}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.raftHashicorp",
            "-volume.max=100",
            "-master.volumeSizeLimitMB=1024",
            "-s3",
            f"-s3.config={config_path}",
            "-s3.port.iceberg=0",
            *(f"-{service}.port={port}" for service, port in ports.items()),
        ]
        process = subprocess.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            yield
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def _restore_aws_environment() -> Iterator[None]:
    """Revert all changes to `AWS_*` environment variables when the context exits."""
    original_variables = _get_aws_variables()
    try:
        yield
    finally:
        for name in _get_aws_variables():
            del os.environ[name]
        os.environ.update(original_variables)


def _get_aws_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def _find_free_ports() -> dict[str, int]:
    """Return a free port for each of `_SERVICES`, whose gRPC port is also free.

    All of these ports are below the ephemeral range.
    """
    while True:
        first_port = random.SystemRandom().randrange(20_000, 22_000)
        ports = {service: first_port + index for index, service in enumerate(_SERVICES)}
        with contextlib.suppress(OSError):
            for port in ports.values():
                socket.create_server(("127.0.0.1", port)).close()
                socket.create_server(("127.0.0.1", port + _GRPC_PORT_OFFSET)).close()
            return ports


def _wait_until_writable(endpoint_url: str) -> None:
    """Retry until the server at `endpoint_url` creates `BUCKET` and accepts an object."""
    import s3fs

    filesystem = s3fs.S3FileSystem(endpoint_url=endpoint_url)
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while True:
        try:
            filesystem.makedirs(BUCKET, exist_ok=True)
            for _ in range(2):  # after its first write, SeaweedFS blocks writes for about 13 s
                filesystem.pipe_file(f"{BUCKET}/ready", b"yes")
            return
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
