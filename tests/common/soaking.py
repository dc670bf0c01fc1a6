"""The work of tests/soak. Each part runs in two processes, briefly and in full, which must end alike."""

from __future__ import annotations

import hashlib
import json
import random
import subprocess
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import support

from footprint import gpu_mib, host_mib
from probing import tokens
from serving import GREEDY, SEEDED, Server, request, steps
from toolkit.errors import ToolError
from toolkit.process import clean_environment

BRIEF = 5  # the first process does a fifth of the work
SLOTS, CLIENTS = 4, 6
PROMPT_LENGTHS = (1, 3, 9, 17, 40, 150)


@dataclass
class Ending:
    answers: int
    hashes: set[str]
    host: float
    gpu: int | None

    def __str__(self) -> str:
        gpu = "" if self.gpu is None else f", GPU {self.gpu} MiB"
        return (
            f"{self.answers} answers, hash {' '.join(sorted(self.hashes)[:3])}, host {self.host:.1f} MiB{gpu}"
        )


def end(process: subprocess.Popen, answers: int, hashes: set[str]) -> Ending:
    def stop() -> None:
        process.kill()
        process.wait()

    host = host_mib(process.pid)
    return Ending(answers, hashes, host, gpu_mib(process.pid, stop) if support.gpu_name() else None)


def cycle(model: Path, count: int) -> Ending:
    argv = [support.BUILD / "lockstep-cycles", str(count), "probe", "--host", support.HOST, model]
    env = clean_environment({"LOCKSTEP_LOG": "warn"})
    with subprocess.Popen(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        hashes = []
        for line in process.stdout:
            if line == "done\n":
                return end(process, len(hashes), set(hashes))
            hashes.append(line.strip())
    raise ToolError(f"lockstep-cycles ended with status {process.returncode}")


def digest(answers: list) -> str:
    return hashlib.sha256(json.dumps(answers).encode()).hexdigest()[:16]


def keep_asking(server: Server, bodies: list, alone: list, seed: int, deadline: float) -> list[str]:
    """A client that may use the prompt cache, and at times hangs up first on a streamed answer.

    For each answer it gives the hash of all the lone ones with this one in its place.
    """
    draw, hashes = random.Random(seed), []
    while not hashes or time.monotonic() < deadline:
        n = draw.randrange(len(bodies))
        if draw.random() < 0.2:
            server.send("/completion", {**draw.choice(bodies), "stream": True}).close()
        answer = steps(server.ask("/completion", {**bodies[n], "cache_prompt": draw.random() < 0.5}))
        hashes.append(digest([*alone[:n], answer, *alone[n + 1 :]]))
    return hashes


def serve(model: Path, seconds: int) -> Ending:
    bodies = [
        request(tokens(n % 3, length), n_predict=8 + 4 * n, ignore_eos=True, **(GREEDY, SEEDED)[n % 2])
        for n, length in enumerate(PROMPT_LENGTHS)
    ]
    owner = unittest.TestCase()  # a server ends with its test
    try:
        # By default the server keeps the states of idle slots, in up to 8 GiB of host memory.
        server = Server(owner, model, "-np", SLOTS, "--kv-unified", "--cache-ram", 0)
        alone = [steps(server.ask("/completion", body)) for body in bodies]
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(keep_asking, server, bodies, alone, n, deadline) for n in range(CLIENTS)]
        hashes = [entry for client in clients for entry in client.result()]
        return end(server.process, len(hashes), {digest(alone), *hashes})
    except AssertionError as error:
        raise ToolError(str(error)) from error
    finally:
        owner.doCleanups()


def complaints(brief: Ending, full: Ending, slack: int) -> list[str]:
    growth = {"host": full.host - brief.host, "GPU": (full.gpu or 0) - (brief.gpu or 0)}
    grown = [f"{where} memory grew by {mib:.0f} MiB" for where, mib in growth.items() if mib > slack]
    return grown + ["an answer changed"] * (len(brief.hashes | full.hashes) > 1)


def soak(model: Path | None, amounts: dict[str, int], slack: int) -> int:
    model = model or support.tiny_model("1b", "q4_k_m")
    print(f"{model.name} on {support.gpu_name() or 'the reference device'}", flush=True)
    failed = False
    for part, amount in amounts.items():
        work, unit = {"cycles": (cycle, "cycles"), "server": (serve, "s of serving")}[part]
        endings = []
        for size in (max(amount // BRIEF, 1), amount):
            endings.append(work(model, size))
            print(f"{size:5} {unit}: {endings[-1]}", flush=True)
        found = complaints(*endings, slack)
        print(f"FAIL {part}: {'; '.join(found)}" if found else f"PASS {part}", flush=True)
        failed |= bool(found)
    return int(failed)
