"""Downloads through the real Hub client, from a server on loopback."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import torch
import xxhash
from huggingface_hub import constants

from raytrainer import InputError
from raytrainer.models.pretrained import read_pretrained
from tests.support import assert_close

REPOSITORY = "lab/speech-model"


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.directory`. `server.failures` maps (method, file) to (status, error code)."""

    def do_HEAD(self):
        path = self.server.directory / self.path.rpartition("/")[2]
        default = (200, None) if path.exists() else (404, "EntryNotFound")
        status, error_code = self.server.failures.get((self.command, path.name), default)
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", xxhash.xxh128_hexdigest(content))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(corpus, tmp_path, monkeypatch):
    """Serve an encoder that has only `pytorch_model.bin`, as many older repositories do."""
    directory = shutil.copytree(corpus / "encoder", tmp_path / "repository")
    weights = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    torch.save(weights, directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.directory, server.failures, server.weights = directory, {}, weights
        # The client reads HF_ENDPOINT and its other variables into these constants on import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_downloaded_model_loads_offline(hub, tmp_path, monkeypatch):
    (hub.directory / "preprocessor_config.json").unlink()
    assert_close(read_pretrained(REPOSITORY).weights, hub.weights)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # A snapshot download does not record which files are absent.
    for marker in (tmp_path / "cache").glob("*/.no_exist/*/model.safetensors*"):
        marker.unlink()
    assert_close(read_pretrained(REPOSITORY).weights, hub.weights)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        read_pretrained("lab/other-model")


@pytest.mark.parametrize(
    ("method", "file_name", "status", "error_code", "message"),
    [
        ("HEAD", "config.json", 401, "GatedRepo", "gated repository.*HF_TOKEN"),
        ("HEAD", "pytorch_model.bin", 403, "GatedRepo", "gated repository.*HF_TOKEN"),
        ("HEAD", "config.json", 401, "RepoNotFound", "private, set HF_TOKEN"),
        ("HEAD", "config.json", 404, "RepoNotFound", "private, set HF_TOKEN"),
        ("HEAD", "pytorch_model.bin", 403, None, "pytorch_model.bin.*403.*HF_TOKEN"),
        ("GET", "pytorch_model.bin", 403, None, "pytorch_model.bin.*403.*HF_TOKEN"),
        ("HEAD", "preprocessor_config.json", 501, None, "preprocessor_config.json.*HTTP 501"),
        ("HEAD", "pytorch_model.bin", 404, None, "has no model.safetensors or pytorch_model.bin"),
    ],
)
def test_only_404_means_absent(hub, method, file_name, status, error_code, message):
    hub.failures[method, file_name] = status, error_code
    with pytest.raises(InputError, match=message):
        read_pretrained(REPOSITORY)
