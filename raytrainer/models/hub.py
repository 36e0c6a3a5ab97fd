"""Downloads a model's files from the Hugging Face Hub. Only a 404 means that a file is absent."""

import difflib
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from raytrainer.errors import InputError
from raytrainer.storage import StoragePath


def is_valid_hub_id(name: str) -> bool:
    has_valid_form = re.fullmatch(r"(\w[\w.-]*/)?\w([\w.-]*\w)?", name) is not None
    return has_valid_form and "--" not in name and ".." not in name


def download_first(repository: str, file_names: Sequence[str]) -> Path | None:
    """Return the first of the alternatives `file_names` that exists, or None if none does.

    If a request fails, as it does offline, a cached alternative is used.
    """
    for file_name in file_names:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file_name))
        except Exception as error:  # the HTTP client's exceptions are not all wrapped
            cause = _get_cause(error)
            if _is_absent(repository, file_name, cause):
                continue
            for alternative in file_names:
                cached_path = huggingface_hub.try_to_load_from_cache(repository, alternative)
                if isinstance(cached_path, str):
                    return Path(cached_path)
            raise InputError(_describe_failure(repository, file_name, cause)) from None
    return None


def _get_cause(error: Exception) -> BaseException:
    """The Hub client reports most failed requests as a cache miss, caused by the real error."""
    return error if isinstance(error, HfHubHTTPError) else error.__cause__ or error


def _get_status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def _is_absent(repository: str, file_name: str, error: BaseException) -> bool:
    """Return whether the Hub answered 404 for `file_name`: in `error`, or in a cached response."""
    if _get_status(error) == HTTPStatus.NOT_FOUND:
        return not isinstance(error, RepositoryNotFoundError)
    cache_entry = huggingface_hub.try_to_load_from_cache(repository, file_name)
    return cache_entry is huggingface_hub._CACHED_NO_EXIST


def _describe_failure(repository: str, file_name: str, error: BaseException) -> str:
    """The text of a client's exception is omitted, since it can hold a signed URL or a token."""
    status = _get_status(error)
    if isinstance(error, GatedRepoError):
        return (
            f"{repository} is a gated repository. Request access on its Hub page, and set "
            "HF_TOKEN to a token of that account."
        )
    if isinstance(error, RepositoryNotFoundError):
        message = (
            f"{repository} is not a directory or a Hub repository that you can read (HTTP "
            f"{status}). If it is private, set HF_TOKEN. Otherwise, check the name."
        )
    elif status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        message = (
            f"The download of {file_name} from the Hub repository {repository} was refused (HTTP "
            f"{status}). Set HF_TOKEN to a valid token with read access, and check any proxy."
        )
    else:
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            reason = "HF_HUB_OFFLINE is set, and the file is not cached"
        elif status:
            reason = f"HTTP {status}"
        else:
            reason = getattr(error, "strerror", None) or type(error).__name__
        message = (
            f"{repository} is not a directory, and its {file_name} cannot be downloaded from the "
            f"Hub ({reason})."
        )
    path = StoragePath(repository)
    if similar_names := difflib.get_close_matches(path.name, path.parent.list_directory(), n=1):
        return f"{message} Did you mean {path.parent / similar_names[0]}?"
    return message
