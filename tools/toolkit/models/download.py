"""Downloads a model's files from Hugging Face, or from the mirror that HF_ENDPOINT names."""

from __future__ import annotations

import os
import urllib.parse
from http import HTTPStatus
from pathlib import Path

from toolkit.errors import OfflineError, ToolError, note
from toolkit.files import sha256


def _endpoint() -> str:
    """A mistyped one is an error, so that it does not pass for a hub that is down."""
    endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"
    if not endpoint.startswith(("http://", "https://")):
        raise ToolError(f"HF_ENDPOINT={endpoint} does not start with http:// or https://")
    try:
        urllib.parse.urlsplit(endpoint)
    except ValueError as error:
        raise ToolError(f"HF_ENDPOINT={endpoint} is not a URL: {error}") from error
    return endpoint


def _complete(url: str, partial: Path) -> None:
    # Not hf_hub_download: its later versions throw away what an interrupted run has fetched.
    try:
        from huggingface_hub.errors import HfHubHTTPError
        from huggingface_hub.file_download import http_get
    except ValueError as error:
        raise ToolError(f"an HF_ variable, such as HF_HUB_DOWNLOAD_TIMEOUT, is malformed: {error}") from error

    with partial.open("ab") as file:
        have = file.tell()
        try:
            http_get(url, file, resume_size=have, displayed_filename=partial.stem)
            return
        except HfHubHTTPError as error:
            status = error.response.status_code
            if not have or status != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise OfflineError(f"cannot download {url}: HTTP {status}") from error
        except Exception as error:  # of whichever HTTP client this version of the package uses
            if isinstance(error, OSError) and error.errno:  # the disk's
                raise
            raise OfflineError(f"cannot download {url}: {error}") from error
    partial.unlink()  # it is no shorter than the hub's file
    _complete(url, partial)


def download(repository: str, name: str, directory: Path, digest: str | None = None) -> Path:
    """The file's local path. An interrupted download goes on where it stopped, if `digest` can check it."""
    path = directory / name
    if path.is_file():
        return path
    url = f"{_endpoint()}/{repository}/resolve/main/{name}"
    note(f"Downloading {url}")
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / f"{name}.partial"
    if digest is None:
        partial.unlink(missing_ok=True)
    _complete(url, partial)
    if digest and (found := sha256(partial)) != digest:
        partial.unlink()
        raise ToolError(f"{url} has SHA-256 {found}, not {digest}. It was discarded; run this again.")
    partial.replace(path)
    return path
