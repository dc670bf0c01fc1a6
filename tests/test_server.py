"""llama-server under `lockstep run`: a client gets the same probabilities however it is served."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

from support import HOST, LOCKSTEP, tiny_model

from toolkit.host import clean_environment

PROMPTS = [[300 + (start + 7 * index) % 700 for index in range(45 - start)] for start in (0, 11, 26)]
PATIENCE = 120  # seconds


class Server:
    """It listens on a Unix socket in a directory of its own, so tests never compete for a port."""

    def __init__(self, test, *flags):
        directory = tempfile.TemporaryDirectory()
        test.addCleanup(directory.cleanup)
        self.address = f"{directory.name}/server.sock"
        log = Path(directory.name) / "log"
        argv = [LOCKSTEP, "run", "--host", HOST, "--", "llama-server", "-m", tiny_model("qwen3", "q4_k_m")]
        argv += ["--host", self.address, "-c", "1024", "-np", "4", "--kv-unified", "-t", "1", *flags]
        with log.open("w") as file:
            process = subprocess.Popen(
                argv, env=clean_environment(), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
        test.addCleanup(process.wait)
        test.addCleanup(process.kill)
        deadline = time.monotonic() + PATIENCE
        while not self.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                test.fail(f"the server did not start:\n{log.read_text(errors='replace')[-2000:]}")
            time.sleep(0.05)

    def ask(self, method, path, body=None):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(self.address)
            connection.request(method, path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def is_ready(self):
        try:
            return self.ask("GET", "/health") == {"status": "ok"}
        except OSError:
            return False

    def complete(self, prompt, cached=False):
        settings = {"n_predict": 12, "temperature": 0, "n_probs": 5, "ignore_eos": True}
        return self.ask("POST", "/completion", {"prompt": prompt, "cache_prompt": cached, **settings})


def probabilities(answer):
    return answer["completion_probabilities"]


class Serving(unittest.TestCase):
    def changes(self, server):
        """The ways of serving a prompt that give other probabilities than serving it alone and afresh."""
        alone = [probabilities(server.complete(prompt)) for prompt in PROMPTS]
        self.assertEqual([len(steps) for steps in alone], [12] * len(PROMPTS))
        again = server.complete(PROMPTS[-1], cached=True)
        self.assertGreater(again["timings"]["cache_n"], 0)
        together = sorted(server.complete(PROMPTS), key=lambda answer: answer["index"])
        self.assertEqual(len({answer["id_slot"] for answer in together}), len(PROMPTS))
        equal = {
            "cached": probabilities(again) == alone[-1],
            "together": list(map(probabilities, together)) == alone,
        }
        return [way for way in equal if not equal[way]]

    def test_neighbours_and_the_prompt_cache_change_nothing(self):
        self.assertEqual(self.changes(Server(self)), [])

    def test_on_the_hosts_cpu_they_do(self):
        self.assertNotEqual(self.changes(Server(self, "--device", "none")), [])
