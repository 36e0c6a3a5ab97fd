"""Forwards the driver's AWS variables, which workers on a `ray start` cluster do not inherit."""

import os
import re

import pyarrow as pa
import pyarrow.compute as pc

# These exclude variables that name a profile or a file, such as AWS_CA_BUNDLE, because it may exist
# only on the driver's machine.
_CREDENTIAL_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTING_VARIABLE_PATTERN = re.compile(
    r"AWS_(ENDPOINT_URL.*|.*REGION|REQUEST_CHECKSUM_CALCULATION|RESPONSE_CHECKSUM_VALIDATION)"
)


def has_s3_audio(rows: pa.Table) -> bool:
    """Return whether any of the manifest `rows` refers to audio in S3."""
    return bool(pc.any(pc.starts_with(rows["audio"], "s3://")).as_py())


def get_aws_environment() -> dict[str, str]:
    """Return this process's AWS credential, endpoint, region and checksum variables.

    Send them through the object store. Ray displays a runtime environment in plain text. Send them
    only to workers that use S3, because `apply_aws_environment` can make network requests.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CREDENTIAL_VARIABLES or _SETTING_VARIABLE_PATTERN.fullmatch(name)
    }


def apply_aws_environment(variables: dict[str, str]) -> None:
    """Set the driver's `variables` in this process: its keys only if this node has no credentials.

    A node's role or service account is renewed, whereas the driver's temporary keys expire.
    """
    credentials = {name: variables[name] for name in _CREDENTIAL_VARIABLES if name in variables}
    os.environ.update({name: variables[name] for name in variables.keys() - credentials.keys()})
    if credentials and not _has_own_credentials():
        os.environ.update(credentials)


def _has_own_credentials() -> bool:
    """Return whether a provider in botocore's default chain is configured on this node.

    The chain queries the instance metadata service last, so a worker that has inherited the
    driver's keys makes no request.
    """
    import botocore.exceptions
    import botocore.session

    try:
        return botocore.session.Session().get_credentials() is not None
    except botocore.exceptions.BotoCoreError:
        return True  # a provider is configured but fails, which the first S3 request reports
