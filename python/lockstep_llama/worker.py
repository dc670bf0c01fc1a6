"""The child process that holds a model. cli/worker/worker.h describes what it takes and answers."""

from __future__ import annotations

import codecs
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import IO, Any, cast

from lockstep_llama.errors import LockstepError

Answer = dict[str, Any]

_MOST_LINE_BYTES = 64 << 20
_READ_SIZE = 1 << 16
_KEPT_CHARACTERS = 2000  # of stderr, for the message about a death
_ERROR = "lockstep: error: "


def _plain(value: Any) -> Any:
    """For paths, and for the arrays and numbers of NumPy and PyTorch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, (bytes, bytearray)):
        return list(value)
    raise TypeError(f"a value of the type {type(value).__name__} is no text, number or list")


def _encode(request: Mapping[str, object]) -> bytes:
    try:
        line = json.dumps(request, default=_plain, ensure_ascii=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise LockstepError(f"bad input: {error}") from None
    if len(line) > _MOST_LINE_BYTES:
        raise LockstepError(f"the input is too large: the limit is {_MOST_LINE_BYTES >> 20} MiB")
    return line + b"\n"


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    """The worker has nothing to save. A forked copy of its owner leaves it alone."""
    if os.getpid() == owner:
        with process:
            process.kill()


class Worker:
    def __init__(self, words: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        try:
            # In a session of its own, it does not get a Ctrl-C that was meant for other work.
            self._process = subprocess.Popen(
                words, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
            )
        except (OSError, ValueError) as error:
            raise LockstepError(f"cannot start {words[0]}: {error}") from None
        self.pid = self._process.pid
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _stop, self._process, self._owner)
        self._stdin, self._stdout, self._stderr = (
            cast("IO[bytes]", stream).fileno()
            for stream in (self._process.stdin, self._process.stdout, self._process.stderr)
        )
        os.set_blocking(self._stdin, False)
        self._lock = threading.RLock()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._said = ""
        self._why_closed = "the model is closed"
        (self.greeting,) = self._exchange(b"", 1)

    def ask(self, requests: Sequence[Mapping[str, object]]) -> list[Answer]:
        """One answer for each request. That to a bad one has the key "error"."""
        return self._exchange(b"".join(map(_encode, requests)), len(requests))

    def close(self) -> None:
        if os.getpid() == self._owner:
            self._process.kill()  # which ends another thread's call before its pipes are closed
            with self._lock:
                self._finalizer()

    def _exchange(self, lines: bytes, count: int) -> list[Answer]:
        if os.getpid() != self._owner:
            raise LockstepError("a model does not pass to a forked process: open one there")
        with self._lock:
            if not self._finalizer.alive:
                raise LockstepError(self._why_closed)
            try:
                output = self._communicate(memoryview(lines), count)
            except BaseException as error:  # the answers still to come would be taken for the next call's
                cause = str(error) if isinstance(error, LockstepError) else "a call was interrupted"
                self._why_closed = f"the model is closed, because {cause}"
                self.close()
                raise
        return [json.loads(line.decode(errors="replace")) for line in output.split(b"\n")[:count]]

    def _communicate(self, unsent: memoryview, count: int) -> bytearray:
        """Writes and reads at once, since either pipe may fill."""
        output = bytearray()
        with selectors.PollSelector() as selector:
            selector.register(self._stdout, selectors.EVENT_READ)
            selector.register(self._stderr, selectors.EVENT_READ)
            selector.register(self._stdin, selectors.EVENT_WRITE)
            while count > 0:
                for key, _ in selector.select():
                    if key.fd == self._stdin:
                        unsent = self._write(unsent)
                        if not unsent:
                            selector.unregister(self._stdin)
                    elif not (data := os.read(key.fd, _READ_SIZE)):
                        raise self._death()
                    elif key.fd == self._stderr:
                        self._relay(data)
                    else:
                        output += data
                        count -= data.count(b"\n")
        return output

    def _write(self, unsent: memoryview) -> memoryview:
        try:
            return unsent[os.write(self._stdin, unsent) :]
        except BrokenPipeError:
            raise self._death() from None

    def _relay(self, data: bytes) -> None:
        """Through sys.stderr, so that a notebook shows the warnings too."""
        text = self._decoder.decode(data)
        self._said = (self._said + text)[-_KEPT_CHARACTERS:]
        if sys.stderr:
            sys.stderr.write(text)

    def _death(self) -> LockstepError:
        while data := os.read(self._stderr, _READ_SIZE):
            self._relay(data)
        status = self._process.wait()
        if status >= 0 and _ERROR in self._said:
            return LockstepError(self._said.rpartition(_ERROR)[2].strip())
        how = (
            f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        )
        last_words = "".join(f"\n{line}" for line in self._said.splitlines()[-3:])
        return LockstepError(f"the model's process {how}{last_words}")
