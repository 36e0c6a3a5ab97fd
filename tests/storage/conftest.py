import base64
import binascii
import contextlib
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
import s3fs

from benchmarks.s3_proxy import S3Proxy
from raytrainer.storage import StoragePath, s3_errors


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    if request.param == "disk":
        return StoragePath(str(tmp_path))
    return request.getfixturevalue("s3_directory")


@pytest.fixture
def proxy(s3, monkeypatch):
    """Yield the S3 server's proxy, with short backoffs, and remove its faults afterwards."""
    monkeypatch.setattr(s3_errors, "_FIRST_BACKOFF_SECONDS", 0.001)
    yield s3
    s3.inject_fault = s3.should_corrupt = s3.upload_bytes_per_second = None


@pytest.fixture
def s3_directory(proxy):
    return StoragePath(f"s3://bucket/{uuid.uuid4().hex}")


@pytest.fixture
def set_aws_variables(monkeypatch):
    """Yield a function that sets environment variables, and makes the next request use them."""

    def set_aws_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()

    yield set_aws_variables
    s3fs.S3FileSystem.clear_instance_cache()


class FakeS3Handler(BaseHTTPRequestHandler):
    """Behaves as SeaweedFS does not.

    It has KMS's opaque ETags, checks CRC32 headers, forgets completed uploads, and ignores
    If-None-Match.
    """

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server = self.server
        if self.command == "PUT":
            self.store_body(url.path, query, body)
        elif self.command == "DELETE":
            server.objects.pop(url.path, None)
            self.respond(204)
        elif self.command == "HEAD":
            self.respond(200, headers=server.metadata)
        elif "uploads" in query:
            server.parts = {}
            server.metadata = {k: v for k, v in self.headers.items() if "-meta-" in k}
            self.respond(200, "<Result><UploadId>1</UploadId></Result>")
        elif server.parts is None:
            self.respond(404, "<Error><Code>NoSuchUpload</Code></Error>")
        else:
            numbers = re.findall(r"<PartNumber>(\d+)<", body.decode())
            server.objects[url.path] = b"".join(server.parts[number] for number in numbers)
            server.parts = None
            self.respond(200, "<Result></Result>")

    do_PUT = do_POST = do_DELETE = do_HEAD = handle_request

    def store_body(self, path, query, body):
        headers = {"ETag": f'"{uuid.uuid4().hex}"', "x-amz-server-side-encryption": "aws:kms"}
        expected_crc32 = self.headers["x-amz-checksum-crc32"]
        self.server.received_crc32s.append(expected_crc32)
        if expected_crc32 and self.server.checks_crc32:
            if int.from_bytes(base64.b64decode(expected_crc32)) != binascii.crc32(body):
                return self.respond(400, "<Error><Code>BadDigest</Code></Error>")
            headers["x-amz-checksum-crc32"] = expected_crc32
        if "partNumber" in query:
            self.server.parts[query["partNumber"]] = body
        else:
            self.server.objects[path] = body
        self.respond(200, headers=headers)

    def respond(self, status, body="", headers=None):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


@pytest.fixture
def fake_server(set_aws_variables):
    """Yield a `FakeS3Handler` server as the S3 endpoint, behind its attribute `proxy`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeS3Handler) as server:
        server.objects, server.received_crc32s, server.checks_crc32 = {}, [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with contextlib.closing(S3Proxy(server.server_port, "127.0.0.1")) as server.proxy:
            set_aws_variables(
                AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.proxy.port}",
                AWS_ACCESS_KEY_ID="test",
                AWS_SECRET_ACCESS_KEY="test",
            )
            yield server
        server.shutdown()
