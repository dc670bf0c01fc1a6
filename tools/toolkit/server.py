"""The real llama-server, on the loopback interface."""

from __future__ import annotations

import http.client
import json
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.errors import ToolError
from toolkit.models.vocabulary import QUIET_TOKENS

# A byte token that is no character makes the server answer with status 500.
NO_BYTES = [[token, False] for token in range(QUIET_TOKENS)]


class Server:
    """It picks a free port itself, so servers never compete for one. The caller stops it."""

    def __init__(self, argv: Sequence[object], env: Mapping[str, str], log: Path, patience: float) -> None:
        self.log, self.patience = log, patience
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*map(str, argv), "--host", "127.0.0.1", "--port", "0"],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        try:
            self.port = self._await_port()
        except BaseException:
            self.stop()
            raise

    def _await_port(self) -> int:
        deadline = time.monotonic() + self.patience
        while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+)\n", self.output())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ToolError(f"the server did not start:\n{self.output()[-2000:]}")
            time.sleep(0.02)
        return int(found[1])

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def send(self, path: str, body: object = None) -> http.client.HTTPResponse:
        """The open connection, once the server has begun to answer. With no body it is a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=self.patience)
        try:
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, {"Connection": "close"})
            response = connection.getresponse()
        except OSError as error:
            raise ToolError(f"{path}: {error}\n{self.output()[-2000:]}") from error
        if response.status != http.client.OK:
            with response:
                raise ToolError(
                    f"{path}: {response.read().decode(errors='replace')}\n{self.output()[-2000:]}"
                )
        return response

    def ask(self, path: str, body: object = None) -> Any:
        with self.send(path, body) as response:
            return json.load(response)
