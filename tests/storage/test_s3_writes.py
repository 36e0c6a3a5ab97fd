"""Multipart uploads, checksums, and the removal of partial writes."""

import itertools
import logging
import threading
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.s3_proxy import DROPPED_CONNECTION, S3_ERRORS
from raytrainer import StorageError
from raytrainer.storage import StoragePath, s3_writes
from raytrainer.storage.s3 import PART_BYTES, S3Client

TWO_PARTS = np.random.default_rng(0).bytes(PART_BYTES + 1000)
parametrize_data = pytest.mark.parametrize("data", [b"123", TWO_PARTS], ids=["single", "multipart"])


def list_upload_keys(directory):
    client = S3Client(directory.url)
    response = client.call("list_multipart_uploads", Prefix=client.key)
    return [upload["Key"] for upload in response.get("Uploads", [])]


def corrupt_first_put(proxy):
    put_counter = itertools.count()
    proxy.should_corrupt = lambda method, _: method == "PUT" and next(put_counter) == 0


@parametrize_data
@pytest.mark.parametrize("calculation", ["when_supported", "when_required"])
def test_corruption_is_caught_by_md5(proxy, s3_directory, set_aws_variables, calculation, data):
    set_aws_variables(AWS_REQUEST_CHECKSUM_CALCULATION=calculation)
    corrupt_first_put(proxy)
    assert (s3_directory / "file").write_bytes(data) is True
    assert (s3_directory / "file").read_bytes() == data


@parametrize_data
def test_corruption_is_caught_by_crc32_under_kms(fake_server, data):
    corrupt_first_put(fake_server.proxy)
    assert StoragePath("s3://bucket/file").write_bytes(data) is True
    assert fake_server.objects == {"/bucket/file": data}


def test_persistent_corruption_is_never_confirmed(proxy, s3_directory):
    proxy.should_corrupt = lambda method, path: path.endswith("partNumber=2")
    assert (s3_directory / "file").write_bytes(TWO_PARTS) is False


@parametrize_data
def test_server_that_ignores_checksums_confirms_nothing(fake_server, data):
    fake_server.checks_crc32 = False
    assert StoragePath("s3://bucket/file").write_bytes(data) is False
    assert fake_server.objects == {"/bucket/file": data}


def test_no_crc32_is_sent_unless_it_is_enabled(fake_server, set_aws_variables):
    set_aws_variables(AWS_REQUEST_CHECKSUM_CALCULATION="when_required")
    assert StoragePath("s3://bucket/file").write_bytes(TWO_PARTS) is False
    assert fake_server.received_crc32s == [None, None]


def test_parts_are_concurrent_and_retried_on_their_own(proxy, s3_directory, caplog):
    attempt_counts, both_parts = Counter(), threading.Barrier(2, timeout=30)

    def fail_second_part_twice(method, path):
        if method != "PUT":
            return None
        number = path.rpartition("partNumber=")[2]
        attempt_counts[number] += 1
        if attempt_counts[number] == 1:
            both_parts.wait()
        return S3_ERRORS["InternalError"] if number == "2" and attempt_counts["2"] < 3 else None

    proxy.inject_fault = fail_second_part_twice
    with caplog.at_level(logging.DEBUG, "raytrainer"):
        assert (s3_directory / "file").write_bytes(TWO_PARTS)
        assert b"".join((s3_directory / "file").iter_chunks()) == TWO_PARTS
    assert attempt_counts == {"1": 1, "2": 3}
    assert caplog.text.count("Writing s3://") == caplog.text.count("Reading s3://") == 2


def test_lost_completion_response_does_not_repeat_the_upload(fake_server):
    faults = iter([replace(DROPPED_CONNECTION, after_forwarding=True)])
    fake_server.proxy.inject_fault = lambda method, path: (
        next(faults, None) if method == "POST" and "uploadId" in path else None
    )
    assert StoragePath("s3://bucket/file").write_bytes(TWO_PARTS)
    assert fake_server.objects == {"/bucket/file": TWO_PARTS}
    assert len(fake_server.proxy.written_keys) == 2


def test_failed_upload_is_aborted_and_keeps_the_old_content(proxy, s3_directory):
    file = replace(s3_directory / "file", retry_on_outage=True)
    file.write_bytes(b"old")
    faults = {"1": S3_ERRORS["XMinioStorageFull"], "2": S3_ERRORS["InternalError"]}
    proxy.inject_fault = lambda _, path: faults.get(path.rpartition("partNumber=")[2])
    with pytest.raises(StorageError, match="XMinioStorageFull"):
        file.write_bytes(TWO_PARTS)
    assert file.read_bytes() == b"old"
    assert list_upload_keys(s3_directory) == []


@pytest.mark.parametrize("source", ["buffer", "file"])
def test_upload_memory_is_bounded(s3_directory, tmp_path, monkeypatch, source):
    monkeypatch.setattr(s3_writes, "CONCURRENT_PART_COUNT", 2)
    monkeypatch.setattr(s3_writes, "PART_BYTES", 5 * 2**20)  # the minimum
    data, file = bytearray(40 * 2**20), s3_directory / "file"
    (tmp_path / "file").write_bytes(data)
    file.write_bytes(b"")  # creates the client
    tracemalloc.start()
    try:
        assert file.write_bytes(data) if source == "buffer" else file.upload_file(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 0.75 * len(data)
    finally:
        tracemalloc.stop()


def test_multipart_uploads_are_aborted_only_under_the_prefix(s3_directory):
    client = S3Client(s3_directory.url)
    for key in ("run/a", "run/b/c", "run-sibling/d"):
        client.call("create_multipart_upload", Key=client.prefix + key)
    (s3_directory / "run").remove_partial_writes()
    assert list_upload_keys(s3_directory) == [client.prefix + "run-sibling/d"]


def test_removal_needs_no_permission_to_list_uploads(proxy, s3_directory):
    (s3_directory / ".0.raytrainer-partial").write_bytes(b"")
    proxy.inject_fault = lambda _, path: S3_ERRORS["AccessDenied"] if "?uploads" in path else None
    s3_directory.remove_partial_writes()
    assert s3_directory.list_files() == []


def test_upload_survives_concurrent_removal(proxy, s3_directory):
    completion_counter = itertools.count()

    def remove_before_first_completion(method, path):
        if method == "POST" and "uploadId" in path and next(completion_counter) == 0:
            s3_directory.remove_partial_writes()

    (s3_directory / "file").write_bytes(b"old")
    proxy.inject_fault = remove_before_first_completion
    assert (s3_directory / "file").write_bytes(TWO_PARTS)
    assert (s3_directory / "file").read_bytes() == TWO_PARTS
