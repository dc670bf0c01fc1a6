"""Starts llama.cpp's tools under `lockstep run`, or bare: on the plugin, but with none of run's cures."""

import json
import sys

import support
from support import HOST, LOCKSTEP, PLUGIN, scratch

from serving import PATIENCE, request
from toolkit import server
from toolkit.process import clean_environment

# Exactly one device, whatever the machine, and no debugger when a tool aborts.
QUIET = {"LOCKSTEP_DEVICE": "reference", "LOCKSTEP_THREADS": 1, "GGML_NO_BACKTRACE": 1}
BARE = {
    "GGML_BACKEND_PATH": PLUGIN,
    "GGML_DISABLE_VULKAN": 1,
    "LLAMA_ARG_DEVICE": "LOCKSTEP0",
    "LLAMA_ARG_FLASH_ATTN": "on",
    "LLAMA_ARG_FIT": "off",
}
ECHO = f"""#!{sys.executable}
import json, os, sys
presets = os.environ.get("LLAMA_ARG_MODELS_PRESET")
print(json.dumps([sys.argv[1:], dict(os.environ), presets and open(presets).read()]))
sys.exit(7)
"""


def model(shape):
    return support.tiny_model(shape, "q8_0")


def run(*words, **env):
    return support.run([LOCKSTEP, "run", "--host", HOST, *words], {**QUIET, **env})


def write_echo(path):
    """A stand-in for a tool, which prints what it is given and ends with status 7."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(ECHO)
    path.chmod(0o755)
    return path


class Handed:
    """What run hands a stand-in for the tool, and what it says."""

    def __init__(self, test, tool, *words, flags=(), **env):
        result = run(*flags, "--", write_echo(scratch(test) / tool), *words, **env)
        test.assertEqual(result.returncode, 7, result.stderr)
        self.words, self.variables, self.presets = json.loads(result.stdout)
        self.said = result.stderr


def launch(tool, bare, host=HOST):
    """The first words of the command, and its environment."""
    if bare:
        return [host / "bin" / tool], {**QUIET, **BARE}
    return [LOCKSTEP, "run", "--host", host, "--", tool], QUIET


class Server(server.Server):
    """It ends with the test."""

    def __init__(self, test, *flags, bare=False, host=HOST, env=None):
        argv, usual = launch("llama-server", bare, host)
        argv += ["-t", 1, "--threads-http", 4, *flags]
        super().__init__(argv, clean_environment({**usual, **(env or {})}), scratch(test) / "log", PATIENCE)
        test.addCleanup(self.stop)

    def complete(self, prompt, **settings):
        """Unless the settings say otherwise, the server decides whether to use its cache."""
        body = request(prompt, n_predict=4, temperature=0)
        del body["cache_prompt"]
        return self.ask("/completion", {**body, **settings})

    def models(self, query=""):
        return {entry["id"]: entry for entry in self.ask(f"/v1/models{query}")["data"]}


def cache_in_hub(cache, repository, files):
    """Lays the files out as llama.cpp does when it has downloaded them."""
    folder, commit = cache / f"models--{repository.replace('/', '--')}", "a" * 40
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(commit)
    for name, target in files.items():
        link = folder / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
