"""Uploads to S3 with checksums, in concurrent parts or on the condition that a key is unused."""

import base64
import contextlib
import hashlib
import logging
import math
import posixpath
import re
import threading
import uuid
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

from raytrainer.errors import StorageError
from raytrainer.storage.concurrency import map_concurrently
from raytrainer.storage.partial_files import (
    MAX_WRITE_ATTEMPTS,
    PARTIAL_SUFFIX,
    Content,
    generate_partial_name,
)
from raytrainer.storage.s3 import CONCURRENT_PART_COUNT, PART_BYTES, Response, S3Client
from raytrainer.storage.s3_errors import S3Error

log = logging.getLogger(__name__)

_MAX_PART_COUNT = 10_000
_WRITE_ID_KEY = "raytrainer-write-id"

_buckets_with_conditional_writes: set[tuple[str, str]] = set()  # (endpoint URL, bucket)


class _SentBody(NamedTuple):
    identifiers: dict[str, str]  # the fields by which a multipart completion refers to the body
    is_confirmed: bool


def upload(client: S3Client, content: Content) -> bool:
    """Write `content`, and return whether the server has confirmed the checksums of all of it."""
    if content.size <= PART_BYTES:
        body = bytes(content.read_range(0, content.size))
        return _send_body(client, "put_object", body).is_confirmed
    for _ in range(MAX_WRITE_ATTEMPTS - 1):
        try:
            return _upload_in_parts(client, content)
        except S3Error as error:
            if error.code != "NoSuchUpload":
                raise
    return _upload_in_parts(client, content)


def create_exclusive(client: S3Client, data: bytes) -> bool:
    """Write `data` unless the object exists, and return whether the server accepted the write."""
    bucket_id = (client.get_client_metadata().endpoint_url, client.bucket)
    if bucket_id not in _buckets_with_conditional_writes:
        _require_conditional_writes(client)
        _buckets_with_conditional_writes.add(bucket_id)
    return _put_if_absent(client, data)


def remove_partial_writes(client: S3Client) -> None:
    """Delete the probe objects and abort the incomplete multipart uploads under `client.url`."""
    for path in client.list_files():
        if path.endswith(PARTIAL_SUFFIX):
            client.call("delete_object", Key=client.prefix + path)
    markers: dict[str, str] = {}
    try:
        while True:
            page = client.call("list_multipart_uploads", Prefix=client.prefix, **markers)
            for entry in page.get("Uploads", []):
                if entry["Key"].startswith(client.prefix):
                    _abort_upload(client, entry["Key"], entry["UploadId"])
            if not page.get("IsTruncated"):
                return
            markers = {
                "KeyMarker": page.get("NextKeyMarker", ""),
                "UploadIdMarker": page.get("NextUploadIdMarker", ""),
            }
    except (S3Error, FileNotFoundError) as error:  # many IAM roles can write but not list uploads
        log.debug("Cannot list multipart uploads: %s", str(error))


def _upload_in_parts(client: S3Client, content: Content) -> bool:
    write_id = uuid.uuid4().hex
    upload_id = client.call(
        "create_multipart_upload",
        Key=client.key,
        Metadata={_WRITE_ID_KEY: write_id},
        **({"ChecksumAlgorithm": "CRC32"} if _uses_crc32(client) else {}),
    )["UploadId"]
    try:
        parts = _send_parts(client, content, upload_id)
        _complete_upload(client, upload_id, parts, write_id)
    except BaseException:
        _abort_upload(client, client.key, upload_id)
        raise
    return all(part.is_confirmed for part in parts)


def _send_parts(client: S3Client, content: Content, upload_id: str) -> list[_SentBody]:
    client = replace(client, cancelled=threading.Event())

    def send_part(numbered_chunk: tuple[int, bytes | memoryview]) -> _SentBody:
        number, chunk = numbered_chunk
        part = _send_body(
            client, "upload_part", bytes(chunk), UploadId=upload_id, PartNumber=number
        )
        log.debug("Writing %s", client.url)  # the driver counts log events as heartbeats
        return part

    part_bytes = max(PART_BYTES, math.ceil(content.size / _MAX_PART_COUNT))
    chunks = enumerate(content.iter_chunks(part_bytes), start=1)
    return list(map_concurrently(send_part, chunks, CONCURRENT_PART_COUNT, client.cancelled))


def _complete_upload(
    client: S3Client, upload_id: str, parts: list[_SentBody], write_id: str
) -> None:
    entries = [{"PartNumber": index + 1, **part.identifiers} for index, part in enumerate(parts)]
    try:
        client.call(
            "complete_multipart_upload",
            Key=client.key,
            UploadId=upload_id,
            MultipartUpload={"Parts": entries},
        )
    except S3Error as error:
        if error.code != "NoSuchUpload":
            raise
        # An earlier attempt may have completed the upload, and its response been lost.
        metadata = (client.fetch_headers() or {}).get("Metadata", {})
        if write_id not in metadata.values():  # some servers change the case of the keys
            raise


def _abort_upload(client: S3Client, key: str, upload_id: str) -> None:
    """Best effort, and without waiting for an outage to end."""
    with contextlib.suppress(S3Error, FileNotFoundError):
        replace(client, outage_timeout_seconds=None).call(
            "abort_multipart_upload", Key=key, UploadId=upload_id
        )


def _send_body(client: S3Client, operation: str, body: bytes, **parameters: Any) -> _SentBody:
    """Send `body` with a checksum. It is confirmed if the response has its CRC32 or its MD5.

    Acceptance alone confirms nothing, because some servers ignore checksum headers.
    """
    checksum = _compute_checksum_parameter(client, body)
    crc32 = checksum.get("ChecksumCRC32")
    for _ in range(2):  # repeats the request if the server has accepted corrupt data
        response = client.call(operation, Key=client.key, Body=body, **checksum, **parameters)
        identifiers = {"ETag": response.get("ETag", ""), **(checksum if crc32 else {})}
        if crc32 and response.get("ChecksumCRC32") == crc32:
            return _SentBody(identifiers, True)
        if (stored_md5 := _get_stored_md5(response)) is None:
            break
        md5 = base64.b64decode(checksum["ContentMD5"]) if not crc32 else _compute_md5(body)
        if stored_md5 == md5:
            return _SentBody(identifiers, True)
    return _SentBody(identifiers, False)


def _uses_crc32(client: S3Client) -> bool:
    """Return False if `AWS_REQUEST_CHECKSUM_CALCULATION` or the profile disables CRC headers."""
    return client.get_client_metadata().config.request_checksum_calculation != "when_required"


def _compute_checksum_parameter(client: S3Client, body: bytes) -> dict[str, str]:
    """Return one checksum, because some servers reject a request that has two."""
    if _uses_crc32(client):
        return {"ChecksumCRC32": base64.b64encode(zlib.crc32(body).to_bytes(4)).decode()}
    return {"ContentMD5": base64.b64encode(_compute_md5(body)).decode()}


def _compute_md5(body: bytes) -> bytes:
    return hashlib.md5(body, usedforsecurity=False).digest()


def _get_stored_md5(response: Response) -> bytes | None:
    """Return the MD5 in the ETag of `response`, or None if it is opaque, as it is under KMS."""
    if response.get("ServerSideEncryption", "").startswith("aws:kms"):
        return None
    match = re.fullmatch(r'"?([0-9a-fA-F]{32})"?', response.get("ETag", ""))
    return bytes.fromhex(match[1]) if match else None


def _put_if_absent(client: S3Client, data: bytes) -> bool:
    checksum = _compute_checksum_parameter(client, data)
    try:
        client.call("put_object", Key=client.key, Body=data, IfNoneMatch="*", **checksum)
    except S3Error as error:
        if error.status != 412:
            raise
        return False
    return True


def _require_conditional_writes(client: S3Client) -> None:
    """Raise `StorageError` unless the server refuses to create a probe object twice."""
    directory_url = posixpath.dirname(client.url)
    probe = replace(client, url=f"{directory_url}/{generate_partial_name()}")
    try:
        if not all(_put_if_absent(probe, b"\n") for _ in range(MAX_WRITE_ATTEMPTS)):
            return
    except S3Error as error:
        if error.code != "NotImplemented":
            raise
    finally:
        with contextlib.suppress(S3Error, FileNotFoundError):
            probe.remove()
    raise StorageError(
        f"The S3 server of {directory_url} does not enforce conditional writes (If-None-Match), "
        "so two drivers could write to one run. Upgrade the server, or set `storage` to another "
        "server or to a shared file system."
    )
