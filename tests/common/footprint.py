"""How much host and GPU memory a process holds when it is stopped."""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import Callable

from toolkit.errors import ToolError
from toolkit.process import capture

PAUSE = 0.3  # seconds between readings of the cards
READINGS = 100


def host_mib(pid: int) -> float:
    """Resident memory; without mapped files, where the kernel tells them apart."""
    sizes = dict(re.findall(r"^(\w+):\s+(\d+) kB$", Path(f"/proc/{pid}/status").read_text(), re.M))
    return int(sizes.get("RssAnon") or sizes["VmRSS"]) / 1024


def _query(fields: str) -> list[list[int]]:
    """The rows that are all numbers. In a container others say [N/A]."""
    lines = capture(["nvidia-smi", fields, "--format=csv,noheader,nounits"]).stdout.splitlines()
    return [list(map(int, line.split(","))) for line in lines if re.fullmatch(r"[\d, ]+", line)]


def _steady_use() -> int:
    """The memory in use on all cards, once two readings agree."""
    last = None
    for _ in range(READINGS):
        now = sum(used for (used,) in _query("--query-gpu=memory.used"))
        if now == last:
            return now
        last = now
        time.sleep(PAUSE)
    raise ToolError("other processes keep changing the GPU's memory, so this one's cannot be told")


def gpu_mib(pid: int, stop: Callable[[], None]) -> int:
    """Stops the process. Where nvidia-smi does not list it, its part is what the cards give back as it ends.

    Either way, another process matters only if it allocates or frees in that second.
    """
    own = sum(used for user, used in _query("--query-compute-apps=pid,used_memory") if user == pid)
    before = 0 if own else _steady_use()
    stop()
    own = own or before - _steady_use()
    if own <= 0:
        raise ToolError("the GPU gave no memory back: another process may have taken some. Run this again.")
    return own
