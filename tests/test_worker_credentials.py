"""Which of the driver's AWS variables a worker uses. The metadata service is a loopback mock."""

import json
import os
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest import mock

import botocore.session
import pytest

from raytrainer.backend.aws import apply_aws_environment, get_aws_environment
from raytrainer.data.manifests.schema import build_rows
from raytrainer.data.splits.loading import Splits
from raytrainer.storage import StoragePath

DRIVER_KEYS = {
    "AWS_ACCESS_KEY_ID": "driver",
    "AWS_SECRET_ACCESS_KEY": "driver-secret",
    "AWS_SESSION_TOKEN": "driver-token",
}
DRIVER_SETTINGS = {
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9",
    "AWS_DEFAULT_REGION": "auto",
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    "AWS_RESPONSE_CHECKSUM_VALIDATION": "when_required",
}
ROLE_CREDENTIALS = {
    "AccessKeyId": "role",
    "SecretAccessKey": "role-secret",
    "Token": "role-token",
    "Expiration": "2999-01-01T00:00:00Z",
}


class MetadataHandler(BaseHTTPRequestHandler):
    """Serves `ROLE_CREDENTIALS` as an instance role or a container role, if `server.has_role`."""

    def do_GET(self):
        self.server.request_count += 1
        is_credential_request = self.path.endswith("/role")
        body = (json.dumps(ROLE_CREDENTIALS) if is_credential_request else "role").encode()
        self.send_response(200 if self.server.has_role else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def metadata_server():
    """Give this process the environment of a node without credentials, and restore it on exit."""
    with HTTPServer(("127.0.0.1", 0), MetadataHandler) as server:
        server.has_role, server.request_count = False, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
        }
        with mock.patch.dict(os.environ, environment, clear=True):
            yield server
        server.shutdown()


def get_credentials():
    return botocore.session.Session().get_credentials()


def test_driver_forwards_keys_and_settings_but_no_local_paths():
    local_variables = {"AWS_PROFILE": "laptop", "AWS_CA_BUNDLE": "/ca.pem"}
    os.environ.update(DRIVER_KEYS | DRIVER_SETTINGS | local_variables)
    assert get_aws_environment() == DRIVER_KEYS | DRIVER_SETTINGS


def test_worker_without_credentials_uses_driver_keys_and_settings():
    apply_aws_environment(DRIVER_KEYS | DRIVER_SETTINGS)
    assert get_credentials().get_frozen_credentials()[:3] == tuple(DRIVER_KEYS.values())
    session = botocore.session.Session()
    for name in ("request_checksum_calculation", "response_checksum_validation"):
        assert session.get_config_variable(name) == "when_required"


@pytest.mark.parametrize(
    "provider",
    [
        "env",
        "shared-credentials-file",
        "assume-role-with-web-identity",
        "container-role",
        "iam-role",
    ],
)
def test_worker_prefers_its_own_credentials(provider, metadata_server, tmp_path):
    credentials_file = tmp_path / "credentials"
    credentials_file.write_text("[default]\naws_access_key_id=node\naws_secret_access_key=secret")
    variables_by_provider = {
        "env": {"AWS_ACCESS_KEY_ID": "node", "AWS_SECRET_ACCESS_KEY": "secret"},
        "shared-credentials-file": {"AWS_SHARED_CREDENTIALS_FILE": str(credentials_file)},
        "assume-role-with-web-identity": {
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "token"),
            "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/raytrainer",
        },
        "container-role": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{metadata_server.url}/role"},
        "iam-role": {},
    }
    os.environ.update(variables_by_provider[provider])
    metadata_server.has_role = True
    apply_aws_environment(DRIVER_KEYS | DRIVER_SETTINGS)
    assert get_credentials().method == provider
    assert not DRIVER_KEYS.items() & os.environ.items()
    assert DRIVER_SETTINGS.items() <= os.environ.items()


def test_driver_keys_do_not_replace_misconfigured_profile():
    os.environ["AWS_PROFILE"] = "missing"
    apply_aws_environment(DRIVER_KEYS)
    assert "AWS_ACCESS_KEY_ID" not in os.environ


def test_metadata_service_is_not_queried_if_driver_has_no_keys(metadata_server):
    apply_aws_environment(DRIVER_SETTINGS)
    assert metadata_server.request_count == 0


def test_metadata_service_is_not_queried_if_worker_inherited_driver_keys(metadata_server):
    os.environ.update(DRIVER_KEYS)
    apply_aws_environment(get_aws_environment())
    assert metadata_server.request_count == 0


@pytest.mark.parametrize("remote_part", [None, "storage", "train", "test", "noise"])
def test_job_uses_s3_if_its_storage_or_any_audio_does(remote_part):
    launcher = pytest.importorskip("raytrainer.backend.launcher")

    def get_url(part):
        return "s3://bucket/prefix" if part == remote_part else "/shared/s3"

    def make_corpus(part):
        return SimpleNamespace(table=build_rows(1, audio=f"{get_url(part)}/clip.wav"))

    splits = Splits({name: make_corpus(name) for name in ("train", "test")})
    if remote_part == "noise":
        splits = replace(splits, noise=make_corpus("noise"))
    job = SimpleNamespace(run_path=StoragePath(get_url("storage")), splits=splits)
    assert launcher.uses_s3(job) == (remote_part is not None)
