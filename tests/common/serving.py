"""The real llama-server under `lockstep run`, on the loopback interface."""

import json

from support import HOST, LOCKSTEP, PEER, scratch

from probing import usual_device
from toolkit import server
from toolkit.process import clean_environment

PATIENCE = 120  # seconds
GREEDY = {"temperature": 0}
SEEDED = {"temperature": 1.0, "seed": 7}
SAMPLINGS = {"greedy": GREEDY, "seeded": SEEDED}

# Backends, as the words that follow `lockstep run`.
PLUGIN = ("--", "llama-server")
HOST_CPU = ("--", "llama-server", "--device", "none")
STOCK_CUDA = ("--plugin", PEER, "--", "llama-server")

QUICK = ("-c", 2048, "--threads-http", 10, "--no-warmup")


class Server(server.Server):
    """It ends with the test."""

    def __init__(self, test, model, *flags, backend=PLUGIN, env=None, host=HOST, usual=QUICK):
        argv = [LOCKSTEP, "run", "--host", host, *backend, "-m", model, "-t", 1, *usual, *flags]
        super().__init__(argv, clean_environment(env or usual_device()), scratch(test) / "log", PATIENCE)
        test.addCleanup(self.stop)

    def complete(self, prompt, **settings):
        return self.ask("/completion", request(prompt, **settings))


def request(prompt, **settings):
    defaults = {"n_predict": 12, "n_probs": 5, "cache_prompt": False, "return_tokens": True, "seed": 7}
    return {"prompt": prompt, "logit_bias": server.NO_BYTES, **defaults, **settings}


def by_index(answers):
    """Those of one request, in the order of its prompts."""
    return sorted(answers, key=lambda answer: answer["index"]) if isinstance(answers, list) else [answers]


def messages(turns):
    """A chat in which the user speaks first."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def steps(answer):
    """Each token, with its log-probability and those of the likeliest ones."""
    return answer["completion_probabilities"]


def events(response):
    """Those of a streamed answer, as they arrive."""
    return (json.loads(line[len("data:") :]) for line in response if line.startswith(b"data: {"))
