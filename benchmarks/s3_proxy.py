"""An HTTP proxy for a local S3 server. It records and throttles uploads, and injects faults."""

import contextlib
import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from xml.sax.saxutils import escape

_CHUNK_BYTES = 256 * 2**10
_UNTHROTTLED_BODY_BYTES = 64 * 2**10
_BURST_SECONDS = 0.02  # compensates for `time.sleep` returning late


@dataclass(frozen=True)
class Fault:
    """A failure of one request. To lose a reply, use `replace(fault, after_forwarding=True)`.

    Attributes:
        status: The HTTP status of the error response. None drops the connection instead.
        code: The S3 error code.
        message: The reason that the response gives.
        is_transient: Whether a client is expected to retry.
        after_forwarding: If True, the request takes effect on the server before it fails.
    """

    status: int | None = None
    code: str = ""
    message: str = ""
    is_transient: bool = True
    after_forwarding: bool = False


DROPPED_CONNECTION = Fault()

_TRANSIENT_ERRORS = [
    (500, "InternalError", "We encountered an internal error. Please try again."),
    (502, "BadGateway", "The upstream server sent an invalid response."),
    (503, "SlowDown", "Please reduce your request rate."),
    (503, "ServiceUnavailable", "Service is unable to handle request."),
    (504, "GatewayTimeout", "The upstream server timed out."),
    (429, "TooManyRequests", "The request rate is too high."),
    (400, "RequestTimeout", "Your socket connection was idle for longer than the timeout."),
    (409, "ConditionalRequestConflict", "A conflicting conditional operation is in progress."),
    (409, "OperationAborted", "A conflicting operation is in progress. Try again."),
]
_PERMANENT_ERRORS = [
    (403, "AccessDenied", "Access Denied"),
    (403, "InvalidAccessKeyId", "The AWS access key ID does not exist in our records."),
    (403, "SignatureDoesNotMatch", "The request signature does not match."),
    (403, "RequestTimeTooSkewed", "The request time differs too much from the server's time."),
    (403, "QuotaExceeded", "The bucket's quota is exceeded."),
    (400, "ExpiredToken", "The provided token has expired."),
    (400, "KMS.DisabledException", "The KMS key is disabled."),
    (404, "NoSuchBucket", "The specified bucket does not exist"),
    (501, "NotImplemented", "A header implies functionality that is not implemented."),
    (507, "XMinioStorageFull", "Storage backend has reached its minimum free drive threshold."),
]
S3_ERRORS: dict[str, Fault] = {
    code: Fault(status, code, message, is_transient)
    for errors, is_transient in ((_TRANSIENT_ERRORS, True), (_PERMANENT_ERRORS, False))
    for status, code, message in errors
}
"""The error responses of S3 servers, by code."""


class S3Proxy:
    """Listens on `listen_host`, and forwards requests to `server_port` on the loopback address.

    Callbacks run concurrently, in the proxy's threads.

    Attributes:
        port: The port that the proxy listens on.
        written_keys: The `bucket/key` of every forwarded PUT request, in order. For a part of a
            multipart upload, it includes the query.
        last_tensor_upload_ip: The IP address of the last client to upload a safetensors file.
        on_write: If set, it is called with each new entry of `written_keys`.
        upload_bytes_per_second: If set, the limit for all request bodies together. Bodies of up
            to 64 KiB count towards it, but are never delayed.
        inject_fault: If set, it is called with each request's method and its path with the query,
            such as `/bucket/key?uploads`. It returns the request's fault, or None.
        should_corrupt: If set, it is called like `inject_fault`. If it returns True, one bit of
            the request body is flipped in transit.
    """

    def __init__(self, server_port: int, listen_host: str) -> None:
        self.server_port = server_port
        self.written_keys: list[str] = []
        self.last_tensor_upload_ip: str | None = None
        self.on_write: Callable[[str], None] | None = None
        self.upload_bytes_per_second: float | None = None
        self.inject_fault: Callable[[str, str], Fault | None] | None = None
        self.should_corrupt: Callable[[str, str], bool] | None = None
        self._throttle_lock = threading.Lock()
        self._next_upload_time = 0.0
        self._is_outage_active = False
        self._open_sockets: set[socket.socket] = set()
        self._listener = socket.create_server((listen_host, 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    @contextlib.contextmanager
    def simulate_outage(self) -> Iterator[None]:
        """Shut down all open connections, and close new ones until the context exits."""
        self._is_outage_active = True
        for connection in list(self._open_sockets):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            self._is_outage_active = False

    def close(self) -> None:
        self._listener.close()

    def record_write(self, key: str, client_ip: str) -> None:
        self.written_keys.append(key)
        if key.endswith(".safetensors"):
            self.last_tensor_upload_ip = client_ip
        if callback := self.on_write:  # read once, because another thread may reset it
            callback(key)

    def reserve_upload(self, byte_count: int) -> float:
        """Count `byte_count` towards the upload limit, and return the delay in seconds."""
        if not (bytes_per_second := self.upload_bytes_per_second):
            return 0.0
        with self._throttle_lock:
            now = time.monotonic()
            start_time = max(self._next_upload_time, now - _BURST_SECONDS)
            self._next_upload_time = start_time + byte_count / bytes_per_second
            return max(self._next_upload_time - now, 0.0)

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve_connection, args=self._listener.accept(), daemon=True
                ).start()

    def _serve_connection(self, client: socket.socket, address: tuple[str, int]) -> None:
        self._open_sockets.add(client)
        with client, contextlib.suppress(OSError, http.client.HTTPException):
            if not self._is_outage_active:
                _ConnectionHandler(client, address, self)
        self._open_sockets.discard(client)


class _ConnectionHandler(BaseHTTPRequestHandler):
    """Serves the requests of one client connection. A request body must have a Content-Length."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, client: socket.socket, address: tuple[str, int], proxy: S3Proxy) -> None:
        self._proxy = proxy
        self._upstream = http.client.HTTPConnection("127.0.0.1", proxy.server_port)
        with contextlib.closing(self._upstream):
            super().__init__(client, address, None)  # type: ignore[arg-type]

    def _handle_request(self) -> None:
        inject_fault = self._proxy.inject_fault
        fault = inject_fault(self.command, self.path) if inject_fault else None
        if fault is None:
            self._relay_response(self._forward_request())
            return
        if fault.after_forwarding:
            self._forward_request().read()
        else:
            for _ in self._iter_request_body():
                pass
        self._send_fault(fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _handle_request

    def _iter_request_body(self) -> Iterator[bytes]:
        body_size = remaining_bytes = int(self.headers.get("Content-Length", 0))
        while remaining_bytes:
            if not (chunk := self.rfile.read(min(remaining_bytes, _CHUNK_BYTES))):
                raise ConnectionResetError("The client disconnected during the request body.")
            remaining_bytes -= len(chunk)
            delay_seconds = self._proxy.reserve_upload(len(chunk))
            if delay_seconds and body_size > _UNTHROTTLED_BODY_BYTES:
                time.sleep(delay_seconds)
            yield chunk

    def _forward_request(self) -> http.client.HTTPResponse:
        upstream = self._upstream
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":  # the base class has answered with 100 Continue
                upstream.putheader(name, value)
        upstream.endheaders()
        if self.command == "PUT":
            self._proxy.record_write(self.path.removeprefix("/"), self.client_address[0])
        should_corrupt = self._proxy.should_corrupt
        for index, chunk in enumerate(self._iter_request_body()):
            if index == 0 and should_corrupt and should_corrupt(self.command, self.path):
                chunk = bytes([chunk[0] ^ 1]) + chunk[1:]
            with contextlib.suppress(ConnectionError):  # the server can reject a request early
                upstream.send(chunk)
        return upstream.getresponse()

    def _relay_response(self, response: http.client.HTTPResponse) -> None:
        headers = dict(response.getheaders())
        buffered_body = b""
        if headers.pop("Transfer-Encoding", None):  # only XML documents are chunked
            buffered_body = response.read()
            headers["Content-Length"] = str(len(buffered_body))
        self._send_headers(response.status, headers)
        self.wfile.write(buffered_body)
        while chunk := response.read(_CHUNK_BYTES):
            self.wfile.write(chunk)
        if response.length:  # the server disconnected during the body
            self.close_connection = True

    def _send_fault(self, fault: Fault) -> None:
        if fault.status is None:
            self.close_connection = True
            return
        body = (
            f"<Error><Code>{escape(fault.code)}</Code>"
            f"<Message>{escape(fault.message)}</Message></Error>"
        ).encode()
        self._send_headers(
            fault.status, {"Content-Type": "application/xml", "Content-Length": str(len(body))}
        )
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_headers(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
