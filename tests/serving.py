"""The real llama-server under `lockstep run`, on the loopback interface."""

import http.client
import json
import re
import subprocess
import time

from support import HOST, LOCKSTEP, PEER, scratch

from toolkit.host import clean_environment
from toolkit.vocabulary import QUIET_TOKENS

PATIENCE = 120  # seconds
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.0, "seed": 7}
SAMPLINGS = {"greedy": GREEDY, "seeded": SEEDED}
# A byte token that is no character makes the server answer with status 500.
NO_BYTES = [[token, False] for token in range(QUIET_TOKENS)]

# Backends, as the words that follow `lockstep run`.
PLUGIN = ("--", "llama-server")
HOST_CPU = ("--", "llama-server", "--device", "none")
STOCK_CUDA = ("--plugin", PEER, "--", "llama-server")


class Server:
    """It picks a free port itself, so tests never compete for one. It ends with the test."""

    def __init__(self, test, model, *flags, backend=PLUGIN, env=None):
        self.log = scratch(test) / "log"
        argv = [LOCKSTEP, "run", "--host", HOST, *backend, "-m", model, "--host", "127.0.0.1", "--port", 0]
        argv += ["-c", 2048, "-t", 1, "--threads-http", 10, "--no-warmup", *flags]
        with self.log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                env=clean_environment(env),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )
        test.addCleanup(self.stop)
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(r"is listening on http://127\.0\.0\.1:(\d+)\n", self.output())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                test.fail(f"the server did not start:\n{self.output()[-2000:]}")
            time.sleep(0.02)
        self.port = int(found[1])

    def stop(self):
        self.process.kill()
        self.process.wait()

    def output(self):
        return self.log.read_text(errors="replace")

    def send(self, path, body):
        """The open connection, once the server has begun to answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.request("POST", path, json.dumps(body), {"Connection": "close"})
        try:
            response = connection.getresponse()
        except OSError as error:
            raise AssertionError(f"{path}: {error}\n{self.output()[-2000:]}") from error
        if response.status != http.client.OK:
            with response:
                raise AssertionError(f"{path}: {response.read()}")
        return response

    def ask(self, path, body):
        with self.send(path, body) as response:
            return json.load(response)

    def complete(self, prompt, **settings):
        return self.ask("/completion", request(prompt, **settings))


def request(prompt, **settings):
    defaults = {"n_predict": 12, "n_probs": 5, "cache_prompt": False, "return_tokens": True, "seed": 7}
    return {"prompt": prompt, "logit_bias": NO_BYTES, **defaults, **settings}


def steps(answer):
    """Each token, with its log-probability and those of the likeliest ones."""
    return answer["completion_probabilities"]
