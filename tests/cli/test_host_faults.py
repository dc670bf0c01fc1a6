"""The rows of the table in cli/run/faults.c: the bare host has each fault, and `lockstep run` avoids it.

When a test fails on the bare host, that host is mended: add its ggml's release to the row's `sound_in`.
"""

import functools
import json
import re
import subprocess
import sys
import unittest

import support
from support import ROOT, scratch, tiny_adapter

from launching import Server, launch, model
from probing import tokens
from serving import by_index, steps
from toolkit.errors import ToolError
from toolkit.process import clean_environment

SMALL = ("-c", 1024)
GREEDY = ("-t", 1, "-no-cnv", "--temp", 0, "-n", 12, "-p", "ba de ko mu ti")
EVERY_DRAFT = ("--spec-draft-p-min", 0, "--spec-draft-n-max", 3)
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1, "--spec-ngram-simple-size-m", 2)

# Whether the copy of a sampler that has seen token 0 still halves its logit. The arguments are the library
# and the sampler's whole numbers, of which later hosts take one more.
COPIED_PENALTY = """
import sys
from ctypes import CDLL, Structure, byref, c_bool, c_float, c_int32, c_int64, c_size_t, c_void_p, addressof
class Token(Structure):
    _fields_ = [("id", c_int32), ("logit", c_float), ("p", c_float)]
class Tokens(Structure):
    _fields_ = [("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool)]
llama = CDLL(sys.argv[1])
llama.llama_sampler_init_penalties.restype = llama.llama_sampler_clone.restype = c_void_p
sampler = c_void_p(llama.llama_sampler_init_penalties(*map(int, sys.argv[2:]), *map(c_float, (2, 0, 0))))
llama.llama_sampler_accept(sampler, 0)
token = Token(0, 8, 0)
copy = c_void_p(llama.llama_sampler_clone(sampler))
llama.llama_sampler_apply(copy, byref(Tokens(addressof(token), 1, -1)))
print(token.logit == 4)
"""


def scaled(scale):
    return [{"id": 0, "scale": scale}]


class Faults:
    bare = False

    def serve(self, shape, *flags):
        return Server(self, "-m", model(shape), *flags, bare=self.bare)

    def tool(self, name, *words, text="", **variables):
        argv, env = launch(name, self.bare)
        return subprocess.run(
            list(map(str, [*argv, *words])),
            env=clean_environment({**env, **support.WHOLE_LOG, **variables}),
            input=text,
            capture_output=True,
            errors="replace",
            timeout=300,
            check=False,
        )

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

    def test_mtp_mixes_requests(self):
        prompts = [tokens(1, 20), tokens(2, 33)]
        for slots in ((), ("-np", 4)):
            server = self.serve("qwen35", *SMALL, "--spec-type", "draft-mtp", *EVERY_DRAFT, *slots)
            ask = functools.partial(server.complete, n_predict=24, cache_prompt=False)
            alone = [ask(prompt)["tokens"] for prompt in prompts]
            together = by_index(ask(prompts))
            self.assertEqual("draft_n" in together[0]["timings"], self.bare or not slots)
            self.judge([answer["tokens"] for answer in together] != alone)

    def test_a_restore_skips_the_draft_model(self):
        draft = ("-md", support.tiny_model("1b", "q8_0", layers=1), *EVERY_DRAFT)
        server = self.serve("1b", *SMALL, "-np", 1, *draft, "--slot-save-path", scratch(self))
        first = server.complete(tokens(2, 33))
        server.ask("/slots/0?action=save", {"filename": "slot"})
        server.complete(tokens(1, 20))
        server.ask("/slots/0?action=restore", {"filename": "slot"})
        try:
            second = server.complete(tokens(2, 33))
        except ToolError:
            self.assertIn("fatal error", server.output())
            second = None
        self.judge(not second or second["tokens"] != first["tokens"])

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

    def test_a_first_tokens_checkpoint_outlives_it(self):
        for shape, first, flags in (("gpt-oss", tokens(1, 100), ()), ("mamba2", [], ("--cache-prompt",))):
            server = self.serve(shape, *SMALL, "-np", 1, *flags)
            for prompt in ([1, *first], [1, *tokens(2, 100)], tokens(3, 28)):
                server.complete(prompt, n_predict=1)
            self.judge(self.differs_from_cold(server, tokens(3, 3) + tokens(4, 9)))

    def test_a_pending_copy_overwrites_a_slot(self):
        server = self.serve("1b", *SMALL, "-np", 2)
        for seed, completions in ((2, 1), (3, 1), (1, 2)):
            server.complete(tokens(seed, 30), n_predict=1, n_cmpl=completions)
        self.judge(self.differs_from_cold(server, tokens(2, 30), n_predict=1))

    def test_a_pending_copy_overwrites_a_restored_slot(self):
        for shape in ("1b", "gemma4"):
            server = self.serve(shape, *SMALL, "-np", 4, "--slot-save-path", scratch(self))
            server.complete(tokens(2, 20), n_predict=1, id_slot=1)
            server.ask("/slots/1?action=save", {"filename": "slot"})
            server.complete(tokens(1, 30), n_predict=1, n_cmpl=2, id_slot=0)
            server.ask("/slots/1?action=restore", {"filename": "slot"})
            self.judge(self.differs_from_cold(server, tokens(2, 20) + tokens(3, 5), id_slot=1))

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

    def test_default_slots_take_each_others_windows(self):
        server = self.serve("gpt-oss", *SMALL, "-b", 64)  # so that the short text is done before the long one
        server.complete([tokens(2, 500), tokens(1, 40)], n_predict=1)
        self.judge(self.differs_from_cold(server, tokens(1, 40), n_predict=1, cache_prompt=True))

    def test_unified_slots_take_each_others_windows(self):
        server = self.serve("gpt-oss", *SMALL, "-np", 2, "-kvu", "--swa-full", "--cache-ram", 0)
        for seed, length, slot in ((5, 30, 0), (3, 200, 1), (7, 100, 0)):
            server.complete(tokens(seed, length), n_predict=1, id_slot=slot)
        self.judge(self.differs_from_cold(server, tokens(3, 80) + tokens(1, 40), n_predict=1, id_slot=1))

    def test_a_session_doubles_a_token(self):
        words = ["-m", model("1b"), *SMALL, *GREEDY, "--prompt-cache", scratch(self) / "session"]
        first, second = (self.tool("llama-completion", *words).stdout for _ in range(2))
        self.assertIn("ba de ko", first)
        self.judge(first != second)

    def test_the_warm_ups_graph_is_reused(self):
        self.judge(self.differs_from_cold(self.serve("30b", *SMALL), tokens(1, 2)))
        words = ["-m", model("30b"), *SMALL, "-t", 1, "--temp", 0, "-n", 32, "-p", "de ko"]
        usual = self.tool("llama-lookup", *words).stdout  # it decodes the prompt's last token apart
        rebuilt = self.tool("llama-lookup", *words, LLAMA_GRAPH_REUSE_DISABLE=1).stdout
        self.assertIn("de ko", rebuilt)
        self.judge(usual != rebuilt)


class UnderRun(Faults, unittest.TestCase):
    def judge(self, showed):
        self.assertFalse(showed)


class OnTheBareHost(Faults, unittest.TestCase):
    bare = True

    def judge(self, showed):
        self.assertTrue(showed)

    def test_llama_cli_aborts_on_a_repeat(self):
        words = ["-m", model("qwen35"), *SMALL, "-n", 1, "--simple-io", "--chat-template", "chatml"]
        result = self.tool("llama-cli", *words, text="ba de\n/regen\n/exit\n")
        self.assertIn("failed to remove sequence", result.stderr)

    def test_llama_embedding_loses_tokens(self):
        def changes_beside_another(*flags):
            words = ["-m", model("1b"), *SMALL, "--pooling", "mean", *flags]
            words += ["--embd-output-format", "array", "-p"]
            alone, both = (
                self.tool("llama-embedding", *words, text) for text in ("ba de ko", "ba de ko\nko")
            )
            return json.loads(alone.stdout)[0] != json.loads(both.stdout)[0]

        self.assertEqual([changes_beside_another(), changes_beside_another("-np", 4)], [False, True])

    def test_a_repeated_embedding_aborts(self):
        def embed_twice(pooling):
            server = self.serve("mamba2", *SMALL, "--embeddings", "--pooling", pooling, "--no-cache-prompt")
            return [server.ask("/embedding", {"content": tokens(1, 40)}) for _ in range(2)]

        self.assertEqual(*embed_twice("none"))
        self.assertRaises(ToolError, embed_twice, "last")

    def test_a_tools_small_context_chooses_longropes_factors(self):
        path = model("longrope")
        simple = self.tool("llama-simple", "-m", path, "-n", 12, GREEDY[-1]).stdout.strip()
        texts = [
            self.tool("llama-completion", "-m", path, *GREEDY, *context).stdout for context in (SMALL, ())
        ]
        self.assertEqual([simple.endswith(text.strip()) for text in texts], [True, False])

    def test_each_row_names_one_of_these_tests(self):
        table = (ROOT / "cli/run/faults.c").read_text()
        named = re.findall(r'\.test = "(\w+)"', table)
        self.assertEqual(len(named), table.count("{.tools = "))
        self.assertEqual(
            set(named), {name for name in dir(self) if name.startswith("test_")} - {self._testMethodName}
        )


class OnASoundHost(unittest.TestCase):
    def test_ggml_1_comes_with_a_sampler_whose_copy_keeps_its_penalties(self):
        def keeps(host, *numbers):
            return support.succeed(
                [sys.executable, "-c", COPIED_PENALTY, host / "lib/libllama.so", *numbers]
            ).stdout

        self.assertEqual(
            [keeps(support.HOST, 64), keeps(support.newest_host(), 1, 64)], ["False\n", "True\n"]
        )

    def test_build_8646_repeats_a_prompt_and_needs_no_cure(self):
        for host in support.other_hosts("bin/llama-server", "lib/libggml-base.so.0.9.11"):
            server = Server(self, "-m", model("mamba2"), *SMALL, *NGRAMS[:2], host=host)
            first, second = (server.complete(tokens(1, 40), n_predict=1) for _ in range(2))
            self.assertEqual(steps(first), steps(second))
            self.assertNotIn("--no-cache-prompt is set", server.output())
            self.assertNotIn("drafts are off", server.output())
            self.assertIn("speculative decoding not supported", server.output())
