"""Watches the GPUs' memory with nvidia-smi, which counts what a backend holds beside its buffers too."""

from __future__ import annotations

import os
import pty
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from toolkit.errors import note

PERIOD_MS = 10
PATIENCE, SETTLING = 10, 1  # seconds
IDLE_MIB = 100  # less than any CUDA context
MIB = 1 << 20
QUERY = ["--query-gpu=index,memory.used", "--format=csv,noheader,nounits", f"--loop-ms={PERIOD_MS}"]


@dataclass
class Peak:
    bytes: int | None = None  # None where nvidia-smi is missing or fails, or no GPU was used


@dataclass
class Turn:
    """Above what was in use when the turn began. Both are 0 where there are no readings."""

    peak_bytes: int = 0
    kept_bytes: int = 0


class Meter:
    """One nvidia-smi for a whole run. Whatever else starts to use a GPU meanwhile is counted too."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._idle: dict[str, int] = {}  # MiB, by GPU
        self._growths: list[int] = []
        self._complaint = ""
        self._running = False

    def _read(self, descriptor: int) -> None:
        # A terminal ends with an error, where a pipe would end with nothing.
        with suppress(OSError), open(descriptor, errors="replace") as lines:
            for line in lines:
                gpu, _, used = map(str.strip, line.partition(","))
                with self._changed:
                    if used.isdecimal():
                        self._idle[gpu] = min(self._idle.get(gpu, int(used)), int(used))
                        self._growths.append(int(used) - self._idle[gpu])
                    else:
                        self._complaint = line.strip() or self._complaint
                    self._changed.notify()
        with self._changed:
            self._running = False
            self._changed.notify()

    def _await_reading(self) -> bool:
        """Waits for a new reading of each GPU. False if there will be no more."""
        with self._changed:
            wanted = len(self._growths) + max(len(self._idle), 1)
            self._changed.wait_for(lambda: len(self._growths) >= wanted or not self._running, PATIENCE)
            self._running = self._running and len(self._growths) >= wanted
            return self._running

    @contextmanager
    def running(self) -> Iterator[None]:
        if not shutil.which("nvidia-smi"):
            yield
            return
        reader, writer = pty.openpty()  # into a pipe, a C program holds its lines back
        process = subprocess.Popen(
            ["nvidia-smi", *QUERY], stdin=subprocess.DEVNULL, stdout=writer, stderr=writer
        )
        os.close(writer)
        self._running = True
        threading.Thread(target=self._read, args=(reader,), daemon=True).start()
        try:
            self._await_reading()
            yield
            if not self._running:
                note(f"nvidia-smi did not report the GPU's memory: {self._complaint or 'it gave no answer'}")
        finally:
            process.kill()
            process.wait()

    def _latest(self) -> int:
        return max(self._growths[-len(self._idle) :])

    def settle(self) -> None:
        """The driver may take a moment to get the memory of a process that has ended back."""
        deadline = time.monotonic() + SETTLING
        while self._await_reading() and time.monotonic() < deadline and self._latest() >= IDLE_MIB:
            pass

    @contextmanager
    def turn(self) -> Iterator[Turn]:
        """For a block in which one process works, while others keep what they hold."""
        turn = Turn()
        before = self._latest() if self._await_reading() else 0
        start = len(self._growths)
        yield turn
        # The first reading to arrive may have been taken before the block ended.
        if self._await_reading() and self._await_reading():
            turn.peak_bytes = MIB * (max(self._growths[start:]) - before)
            turn.kept_bytes = MIB * (self._latest() - before)

    @contextmanager
    def watch(self) -> Iterator[Peak]:
        """Afterwards the peak is the most that a GPU held during the block, above what it holds when idle."""
        peak = Peak()
        self.settle()
        start = len(self._growths)
        yield peak
        if self._await_reading():
            peak.bytes = MIB * max(self._growths[start:]) or None
