"""Classifies the errors of S3 requests, and retries the transient ones with backoff."""

import errno
import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from raytrainer.errors import StorageError

log = logging.getLogger(__name__)

# How long a request is retried after its first failure, unless it waits for an outage to end.
CONNECTION_RETRY_SECONDS = 3.0  # short, because the usual cause is a wrong endpoint
SERVER_RETRY_SECONDS = 15.0
_FIRST_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_FAILURES_BEFORE_WARNING = 5

# A code decides whether an error is transient. For any other code, the HTTP status decides.
_TRANSIENT_CODES = {
    *("InternalError", "ServiceUnavailable", "SlowDown", "RequestTimeout"),
    *("Throttling", "ThrottlingException", "KMS.ThrottlingException", "RequestLimitExceeded"),
    *("ConditionalRequestConflict", "OperationAborted"),
    # The request body was corrupted in transit.
    *("BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"),
}
_PERMANENT_CODES = {
    *("XMinioStorageFull", "InsufficientStorage", "QuotaExceeded", "NotImplemented"),
    *("KMS.DisabledException", "KMS.KMSInvalidStateException", "KMS.NotFoundException"),
}
_PERMANENT_SERVER_STATUSES = {501, 505, 507}
_TRANSIENT_CLIENT_STATUSES = {408, 409, 429}
_EXPIRED_CREDENTIALS_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}

_jitter = random.SystemRandom()  # so that workers with the same seed do not retry in lockstep


class S3Error(StorageError):
    """A failed S3 request.

    Attributes:
        code: The server's error code, or "" if it sent none.
        status: The HTTP status, or 0 if there was no response.
        is_transient: Whether a retry can succeed.
    """

    def __init__(
        self, message: str, code: str = "", status: int = 0, is_transient: bool = False
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.is_transient = is_transient


def call_with_retries[T](
    send_request: Callable[[], T],
    url: str,
    outage_timeout_seconds: float | None,
    cancelled: threading.Event,
) -> T:
    """Return the result of `send_request`, which is called again after each transient error.

    Args:
        send_request: Makes an idempotent s3fs call.
        url: The URI that error messages name.
        outage_timeout_seconds: If set, how long to retry. Otherwise, retries take seconds.
        cancelled: Retries stop once it is set.

    Raises:
        FileNotFoundError: The object does not exist.
        S3Error: The error is permanent, or retries have stopped.
    """
    timeout_seconds = outage_timeout_seconds or CONNECTION_RETRY_SECONDS
    backoff_seconds = _FIRST_BACKOFF_SECONDS
    first_failure_time = None
    failure_count = 0
    while True:
        try:
            return send_request()
        except Exception as original_error:
            error = _translate_error(original_error, url)
            if error is None:
                raise
            if not isinstance(error, S3Error) or not error.is_transient:
                raise error from original_error
            if error.status and not outage_timeout_seconds:
                timeout_seconds = SERVER_RETRY_SECONDS
            first_failure_time = first_failure_time or time.monotonic()
            if time.monotonic() - first_failure_time > timeout_seconds:
                raise error from original_error
        failure_count += 1
        should_warn = outage_timeout_seconds and failure_count == _FAILURES_BEFORE_WARNING
        log.log(
            logging.WARNING if should_warn else logging.DEBUG,  # DEBUG events are heartbeats
            "Storage cannot be reached. Retrying for up to %d s. %s",
            timeout_seconds,
            str(error),
        )
        if cancelled.wait(backoff_seconds * _jitter.uniform(0.5, 1)):
            raise error
        backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)


def _translate_error(error: Exception, url: str) -> S3Error | FileNotFoundError | None:
    """Return the exception that reports s3fs's `error`, or None if `error` is unexpected."""
    import aiohttp
    from botocore import exceptions as botocore_errors
    from botocore.parsers import ResponseParserError

    network_errors = (
        botocore_errors.ConnectionError,
        botocore_errors.HTTPClientError,
        botocore_errors.IncompleteReadError,
        botocore_errors.FlexibleChecksumError,
        ResponseParserError,
        aiohttp.ClientError,
        ConnectionError,
        TimeoutError,
    )
    # s3fs converts a response to an OSError, whose errno is EIO for every code unknown to it.
    for candidate in (error, error.__cause__):
        if isinstance(candidate, botocore_errors.ClientError):
            return _translate_response(candidate.response, candidate.operation_name, url)
    if isinstance(error, network_errors):
        reason = str(error) or type(error).__name__
        return S3Error(f"Cannot reach {url}: {reason}", is_transient=True)
    if isinstance(error, RuntimeError) and "credentials are still expired" in str(error):
        return S3Error(_format_expiry_message(url, str(error)))  # botocore has no class for it
    if isinstance(error, botocore_errors.BotoCoreError | ValueError | OSError):
        return S3Error(f"Cannot use {url}: {error}")
    return None


def _translate_response(response: Any, operation: str, url: str) -> S3Error | FileNotFoundError:
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code, message = (response.get("Error", {}).get(name) or "" for name in ("Code", "Message"))
    if code.isdigit():  # botocore uses the status as the code of a response without a body
        code = ""
    if code == "NoSuchKey" or (status == 404 and not code):
        return FileNotFoundError(errno.ENOENT, "No such file", url)
    reason = f"{message.rstrip('.')} ({code + ', ' if code else ''}HTTP {status}).".lstrip()
    # `S3Client.fetch_headers` reports a 400 only if a GET of the same object has just succeeded.
    is_transient = _is_transient(status, code) or (operation, status) == ("HeadObject", 400)
    if is_transient:
        text = f"Cannot reach {url}: {reason}"
    elif code == "NoSuchBucket":
        text = f"The bucket of {url} does not exist: {reason} Check its name and AWS_ENDPOINT_URL."
    elif code in _EXPIRED_CREDENTIALS_CODES:
        text = _format_expiry_message(url, reason)
    elif status in (401, 403):
        text = f"S3 refused access to {url}: {reason}"
    else:
        text = f"S3 rejected a request for {url}: {reason}"
    return S3Error(text, code, status, is_transient)


def _is_transient(status: int, code: str) -> bool:
    if code in _TRANSIENT_CODES | _PERMANENT_CODES:
        return code in _TRANSIENT_CODES
    if status >= 500:
        return status not in _PERMANENT_SERVER_STATUSES
    return status in _TRANSIENT_CLIENT_STATUSES


def _format_expiry_message(url: str, reason: str) -> str:
    return (
        f"The AWS credentials for {url} have expired: {reason} Renew them and repeat the command. "
        "Keys in AWS_* variables cannot be refreshed, so give long runs a role or a profile."
    )
