"""Downloads a model's files from Hugging Face, or from the mirror that HF_ENDPOINT names."""

from __future__ import annotations

import http.client
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from http import HTTPStatus
from pathlib import Path

from toolkit.errors import OfflineError, ToolError, note
from toolkit.files import sha256

ATTEMPTS = 3
TIMEOUT_SECONDS = 30


def _url(repository: str, name: str) -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"
    if not endpoint.startswith(("http://", "https://")):
        raise ToolError(f"HF_ENDPOINT={endpoint} does not start with http:// or https://")
    try:
        urllib.parse.urlsplit(endpoint)
    except ValueError as error:
        raise ToolError(f"HF_ENDPOINT={endpoint} is not a URL: {error}") from error
    return f"{endpoint}/{repository}/resolve/main/{name}"


def _timeout() -> int:
    """Hugging Face's own variable, which slow mirrors ask their users to raise."""
    text = os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "").strip()
    return int(text) if text.isdecimal() and int(text) else TIMEOUT_SECONDS


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _transfer(url: str, partial: Path) -> None:
    have = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urllib.request.urlopen(request, timeout=_timeout())
    except OSError as error:
        if isinstance(error, urllib.error.URLError):
            raise
        raise urllib.error.URLError(error) from error  # which tells it from an error of the disk
    # A server may ignore the range and send the whole file.
    with response, partial.open("ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
        while True:
            try:
                chunk = response.read1(1 << 20)
            except OSError as error:
                raise urllib.error.URLError(error) from error
            if not chunk:
                break
            file.write(chunk)
        if response.length:
            raise urllib.error.URLError(f"the connection closed {response.length} bytes early")


def _complete(url: str, partial: Path) -> None:
    """Retries for as long as the file grows, and ATTEMPTS times when it does not."""
    failures = 0
    most = _size(partial)
    while True:
        try:
            _transfer(url, partial)
            return
        except urllib.error.HTTPError as error:
            cause = f"HTTP {error.code} {error.reason}"
            error.close()
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                partial.unlink(missing_ok=True)
        except urllib.error.URLError as error:
            cause = str(error.reason)
        except http.client.HTTPException as error:
            cause = repr(error)
        failures = 0 if _size(partial) > most else failures + 1
        most = max(most, _size(partial))
        if failures == ATTEMPTS:
            raise OfflineError(f"cannot download {url}: {cause}")
        time.sleep(0.2 * failures)


def download(repository: str, name: str, directory: Path, digest: str | None = None) -> Path:
    """The file's local path. An interrupted download goes on where it stopped, if `digest` can check it."""
    path = directory / name
    if path.is_file():
        return path
    url = _url(repository, name)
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
