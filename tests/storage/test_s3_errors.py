"""Transient S3 errors are retried, and permanent ones are reported with the server's reason."""

import itertools
import pickle
import random
import socket
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.s3_proxy import DROPPED_CONNECTION, S3_ERRORS, Fault
from raytrainer import StorageError
from raytrainer.storage import StoragePath, s3_errors
from raytrainer.storage.s3 import S3Client

TRANSIENT_FAULTS = [DROPPED_CONNECTION, *(f for f in S3_ERRORS.values() if f.is_transient)]
PERMANENT_FAULTS = [fault for fault in S3_ERRORS.values() if not fault.is_transient]
OPERATIONS = [
    lambda file: file.stat(),
    lambda file: file.read_json(),
    lambda file: file.open(),
    lambda file: list(file.iter_chunks()),
    lambda file: file.parent.list_directory(),
    lambda file: file.parent.list_files(),
    lambda file: (file.parent / "*").glob(),
    lambda file: file.create_exclusive(b"1"),
    lambda file: file.write_bytes(b"1"),
    lambda file: file.remove(),
    lambda file: file.parent.remove_partial_writes(),
]


def inject_faults(proxy, faults):
    remaining_faults = iter(faults)
    proxy.inject_fault = lambda method, path: next(remaining_faults, None)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS, ids=lambda fault: fault.code or "dropped")
def test_transient_error_is_retried(proxy, s3_directory, fault):
    file = s3_directory / "file"
    inject_faults(proxy, [fault] * 2)
    assert file.write_bytes(b"123")
    inject_faults(proxy, [fault] * 3)
    assert file.stat().size == 3


def test_every_operation_survives_consecutive_errors(proxy, s3_directory):
    file = s3_directory / "file"
    faults = [S3_ERRORS["InternalError"]] * 5
    for operation in OPERATIONS:
        proxy.inject_fault = None
        file.write_bytes(b"1")
        expected = operation(file)
        inject_faults(proxy, faults)
        actual = operation(file)
        assert actual.read() == b"1" if hasattr(actual, "read") else actual == expected


def test_listing_retries_each_page_on_its_own(proxy, s3_directory, monkeypatch):
    names = [f"{index:02d}" for index in range(20)]
    for name in names:
        (s3_directory / name).write_bytes(b"")
    call = S3Client.call
    monkeypatch.setattr(S3Client, "call", lambda *args, **kwargs: call(*args, MaxKeys=2, **kwargs))
    inject_faults(proxy, itertools.cycle([S3_ERRORS["InternalError"], None]))
    assert s3_directory.list_files() == list(s3_directory.list_directory()) == names


@pytest.mark.parametrize("fault", PERMANENT_FAULTS, ids=lambda fault: fault.code)
def test_permanent_error_is_not_retried_and_has_the_reason(proxy, s3_directory, fault):
    file = replace(s3_directory / "file", retry_on_outage=True)
    request_counts = Counter()
    proxy.inject_fault = lambda *request: request_counts.update([request]) or fault
    for operation in OPERATIONS:
        request_counts.clear()
        with pytest.raises(StorageError) as error_info:
            operation(file)
        message = str(pickle.loads(pickle.dumps(error_info.value)))
        assert fault.code in message and fault.message.rstrip(".") in message
        assert max(request_counts.values()) == 1


def test_retries_are_bounded_and_report_the_reason(proxy, s3_directory, monkeypatch):
    monkeypatch.setattr(s3_errors, "SERVER_RETRY_SECONDS", 0.05)
    inject_faults(proxy, itertools.repeat(S3_ERRORS["SlowDown"]))
    random_state = random.getstate()
    with pytest.raises(StorageError, match=r"reduce your request rate.*SlowDown"):
        (s3_directory / "file").stat()
    assert random.getstate() == random_state


def test_refused_connection_is_reported(set_aws_variables, monkeypatch):
    monkeypatch.setattr(s3_errors, "CONNECTION_RETRY_SECONDS", 0.05)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        set_aws_variables(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{bound_socket.getsockname()[1]}",
            AWS_ACCESS_KEY_ID="test",
            AWS_SECRET_ACCESS_KEY="test",
        )
        with pytest.raises(StorageError, match="Cannot reach s3://bucket/file: Could not connect"):
            StoragePath("s3://bucket/file").read_bytes()


def test_outage_logs_one_warning_with_the_reason(proxy, s3_directory, monkeypatch, caplog):
    monkeypatch.setattr(s3_errors, "SERVER_RETRY_SECONDS", 0)
    inject_faults(proxy, [Fault(503, "UnknownCode", "Under maintenance.")] * 7)
    assert replace(s3_directory / "file", retry_on_outage=True).write_bytes(b"1")
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "Under maintenance (UnknownCode, HTTP 503)" in warning.getMessage()


def test_missing_bucket_is_not_reported_as_a_missing_file(proxy):
    for operation in OPERATIONS[:7]:  # SeaweedFS creates a bucket on the first write
        with pytest.raises(StorageError, match=r"The bucket of s3://missing.* does not exist"):
            operation(StoragePath("s3://missing/directory/file"))


def test_expired_credentials_are_explained(proxy, s3_directory, set_aws_variables):
    inject_faults(proxy, itertools.repeat(S3_ERRORS["ExpiredToken"]))
    with pytest.raises(StorageError, match=r"credentials .* have expired.*Renew them"):
        (s3_directory / "file").stat()
    proxy.inject_fault = None
    set_aws_variables(AWS_CREDENTIAL_EXPIRATION="2020-01-01T00:00:00Z")  # botocore checks it
    with pytest.raises(StorageError, match=r"credentials .* have expired.*Renew them"):
        (s3_directory / "file").stat()


def test_prefix_is_a_directory_if_only_its_descendants_are_accessible(proxy, s3_directory):
    (s3_directory / "file").write_bytes(b"1")
    proxy.inject_fault = lambda _, path: None if "?" in path else S3_ERRORS["AccessDenied"]
    assert s3_directory.stat() is None
    with pytest.raises(StorageError, match="AccessDenied"):
        (s3_directory / "file").stat()


@pytest.mark.parametrize(
    "fault",
    [S3_ERRORS["ConditionalRequestConflict"], replace(DROPPED_CONNECTION, after_forwarding=True)],
)
def test_conditional_create_is_retried(proxy, s3_directory, fault):
    assert (s3_directory / "first").create_exclusive(b"1")
    write_count = len(proxy.written_keys)
    inject_faults(proxy, [fault] * 2)
    assert (s3_directory / "lease").create_exclusive(b"1")
    assert not (s3_directory / "lease").create_exclusive(b"2")
    assert s3_directory.list_files() == ["first", "lease"]
    assert all(key.endswith("/lease") for key in proxy.written_keys[write_count:])  # no new probe


def test_server_that_ignores_conditional_writes_is_refused(fake_server):
    fake_server.objects["/bucket/run/lease"] = b"owner"
    for _ in range(2):
        with pytest.raises(StorageError, match="does not enforce conditional writes"):
            StoragePath("s3://bucket/run/lease").create_exclusive(b"second driver")
    assert fake_server.objects == {"/bucket/run/lease": b"owner"}
