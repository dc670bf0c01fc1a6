"""The rows of the table in tools/cli/faults.c: the bare host has each fault, and `lockstep run` avoids it.

When a test fails on the bare host, that host is mended: add its ggml's release to the row's `sound_in`.
"""

import json
import re
import subprocess
import unittest

import support
from support import ROOT, scratch, tiny_adapter

from launching import Server, launch, model
from probing import tokens
from serving import steps
from toolkit.errors import ToolError
from toolkit.process import clean_environment

SMALL = ("-c", 1024)
EVERY_DRAFT = ("--spec-draft-p-min", 0, "--spec-draft-n-max", 3)
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1, "--spec-ngram-simple-size-m", 2)


def scaled(scale):
    return [{"id": 0, "scale": scale}]


class Faults:
    bare = False

    def serve(self, shape, *flags):
        return Server(self, "-m", model(shape), *flags, bare=self.bare)

    def differs_from_cold(self, server, prompt, **settings):
        warm = steps(server.complete(prompt, **settings))
        return warm != steps(server.complete(prompt, **{**settings, "cache_prompt": False}))

    def aborts_on_a_repeat(self, shape, *flags, n_predict=1):
        server = self.serve(shape, *SMALL, *flags)
        try:
            first, second = (server.complete(tokens(1, 40), n_predict=n_predict) for _ in range(2))
        except ToolError:
            self.assertIn("failed to remove sequence", server.output())
            return True
        self.assertEqual(steps(first), steps(second))
        return False

    def test_a_repeated_prompt_aborts(self):
        self.judge(self.aborts_on_a_repeat("qwen35"))
        self.judge(self.aborts_on_a_repeat("mamba2"))

    def test_a_recurrent_draft_model_aborts(self):
        self.judge(self.aborts_on_a_repeat("longrope", "-md", model("mamba2"), *EVERY_DRAFT, n_predict=12))

    def test_drafts_lose_penalties(self):
        def answer(*flags):
            server = self.serve("qwen35", *SMALL, "-np", 1, *flags)
            return server.complete(tokens(1, 24), n_predict=32, repeat_penalty=1.3)["tokens"]

        plain = answer()
        self.judge(answer("-md", model("qwen35"), "--spec-type", "draft-simple", *EVERY_DRAFT) != plain)
        self.judge(answer(*NGRAMS) != plain)
        self.assertEqual(answer("--spec-type", "draft-mtp", *EVERY_DRAFT), plain)

    def test_a_slot_outlives_its_adapter(self):
        server = self.serve("1b", *SMALL, "-np", 1, "--lora", tiny_adapter("1b"))
        server.complete(tokens(1, 30), lora=scaled(0))
        self.judge(self.differs_from_cold(server, tokens(1, 30)))
        server.ask("/lora-adapters", scaled(0))
        self.judge(self.differs_from_cold(server, tokens(1, 30)))

    def test_the_ram_cache_mixes_adapters(self):
        server = self.serve("1b", *SMALL, "-np", 1, "--lora", tiny_adapter("1b"))
        server.complete(tokens(1, 30), lora=scaled(0), cache_prompt=True)
        server.complete(tokens(2, 30), lora=scaled(1), cache_prompt=True)
        self.judge(self.differs_from_cold(server, tokens(1, 30), lora=scaled(1), cache_prompt=True))

    def follows_another_text(self, shape, length, *flags):
        server = self.serve(shape, *SMALL, "-np", 1, "--slot-save-path", scratch(self), *flags)
        server.complete(tokens(1, length), n_predict=1)
        server.ask("/slots/0?action=save", {"filename": "slot"})
        server.complete(tokens(2, 100), n_predict=1)
        server.ask("/slots/0?action=restore", {"filename": "slot"})
        return self.differs_from_cold(server, tokens(1, 120) + tokens(3, 10), cache_prompt=True)

    def test_checkpoints_outlive_a_restore(self):
        self.judge(self.follows_another_text("mamba2", 150))
        self.judge(self.follows_another_text("gpt-oss", 400, "-ub", 32))  # its window's cache wraps

    def test_pooling_loses_tokens(self):
        for pooling in ("mean", "cls"):
            server = self.serve("1b", *SMALL, "--embeddings", "--pooling", pooling, "-np", 4)
            (alone,) = server.ask("/embedding", {"content": [tokens(1, 64)]})
            both = server.ask("/embedding", {"content": [tokens(1, 64), tokens(2, 60)]})
            self.judge(alone not in both)

    def rope_changes_with(self, *flags):
        first, second = (
            steps(self.serve("longrope", *words).complete(tokens(1, 20))) for words in ((), flags)
        )
        return first != second

    def test_slots_choose_longropes_factors(self):
        self.judge(self.rope_changes_with("-np", 4))

    def test_free_memory_chooses_longropes_factors(self):
        self.judge(self.rope_changes_with("--fit", "on", "--fit-target", 1 << 24, "-ngl", "all"))


class UnderRun(Faults, unittest.TestCase):
    def judge(self, showed):
        self.assertFalse(showed)


class OnTheBareHost(Faults, unittest.TestCase):
    bare = True

    def judge(self, showed):
        self.assertTrue(showed)

    def tool(self, name, *words, text=""):
        argv, env = launch(name, bare=True)
        return subprocess.run(
            list(map(str, [*argv, "-t", 1, "-c", 512, *words])),
            env=clean_environment({**env, **support.WHOLE_LOG}),
            input=text,
            capture_output=True,
            errors="replace",
            timeout=300,
            check=False,
        )

    def test_llama_cli_aborts_on_a_repeat(self):
        words = ["-m", model("qwen35"), "-n", 1, "--simple-io", "--chat-template", "chatml"]
        result = self.tool("llama-cli", *words, text="ba de\n/regen\n/exit\n")
        self.assertIn("failed to remove sequence", result.stderr)

    def test_llama_embedding_loses_tokens(self):
        def changes_beside_another(*flags):
            words = ["-m", model("1b"), "--pooling", "mean", "--embd-output-format", "array", *flags, "-p"]
            alone, both = (
                self.tool("llama-embedding", *words, text) for text in ("ba de ko", "ba de ko\nko")
            )
            return json.loads(alone.stdout)[0] != json.loads(both.stdout)[0]

        self.assertEqual([changes_beside_another(), changes_beside_another("-np", 4)], [False, True])

    def test_each_row_names_one_of_these_tests(self):
        table = (ROOT / "tools/cli/faults.c").read_text()
        named = re.findall(r'\.test = "(\w+)"', table)
        self.assertEqual(len(named), table.count("{.tools = "))
        self.assertEqual(
            set(named), {name for name in dir(self) if name.startswith("test_")} - {self._testMethodName}
        )


class OnASoundHost(unittest.TestCase):
    def test_build_8646_repeats_a_prompt_and_needs_no_cure(self):
        for host in support.other_hosts("bin/llama-server", "lib/libggml-base.so.0.9.11"):
            server = Server(self, "-m", model("mamba2"), *SMALL, *NGRAMS[:2], host=host)
            first, second = (server.complete(tokens(1, 40), n_predict=1) for _ in range(2))
            self.assertEqual(steps(first), steps(second))
            self.assertNotIn("because llama.cpp", server.output())
            self.assertIn("speculative decoding not supported", server.output())
