"""When `lockstep run` applies a cure, what it says, and the tags that a client sees."""

import functools
import http.server
import re
import threading
import unittest
from unittest import mock

from support import HOST, LOCKSTEP, scratch, succeed, tiny_model

from launching import QUIET, Handed, Server, cache_in_hub, model, run, write_echo
from probing import score, tokens
from serving import steps
from toolkit.models.generate import generated
from toolkit.models.shapes import SHAPES, Shape

CURES = ("CACHE_PROMPT", "CACHE_RAM", "CTX_CHECKPOINTS", "KV_UNIFIED", "FIT_CTX", "N_PARALLEL")
NO_PROMPT_CACHE = {"CACHE_PROMPT": "off"}
NO_CHECKPOINTS = {"CTX_CHECKPOINTS": "0"}
NO_RAM_CACHE = {"CACHE_RAM": "0"}
UNIFIED = {"KV_UNIFIED": "on"}


def cures(handed):
    return {
        name: handed.variables[f"LLAMA_ARG_{name}"]
        for name in CURES
        if f"LLAMA_ARG_{name}" in handed.variables
    }


class Cures(unittest.TestCase):
    def server(self, shape, *words, **env):
        return Handed(self, "llama-server", "-m", model(shape), *words, **env)

    def test_each_cure_is_set_only_where_it_is_needed_and_is_told_in_a_line(self):
        slots, mean = ("--slot-save-path", "."), ("--embeddings", "--pooling", "mean")
        for shape, words, expected in (
            ("1b", ("-np", 4, "--fit", "on"), NO_RAM_CACHE),
            ("1b", (*slots, "-np", 4), {**NO_RAM_CACHE, **NO_PROMPT_CACHE}),
            ("1b", (*slots, "-np", 4, "-kvu"), {}),
            ("1b", ("-np", 4, "-kvu"), {}),
            (
                "gpt-oss",
                ("-np", 64, "--no-warmup", "--swa-full"),
                NO_RAM_CACHE,
            ),  # YaRN has an original context too
            ("qwen35", (), NO_PROMPT_CACHE),
            (
                "mamba2",
                ("--lora", "a", *slots),
                {**NO_PROMPT_CACHE, **NO_RAM_CACHE, **NO_CHECKPOINTS},
            ),
            ("1b", ("--lora-scaled", "a:0.5"), {**NO_PROMPT_CACHE, **NO_RAM_CACHE}),
            ("12b", (), {"N_PARALLEL": "1", **NO_CHECKPOINTS}),
            ("12b", slots, {**NO_PROMPT_CACHE, **NO_CHECKPOINTS}),
            ("12b", ("-np", 4), {**NO_CHECKPOINTS, **NO_RAM_CACHE}),
            ("12b", ("--no-cache-prompt",), {}),
            ("12b", ("-np", 4, *mean), {**UNIFIED, **NO_PROMPT_CACHE}),
            ("12b", (*slots, "-np", 2), {**NO_CHECKPOINTS, **NO_RAM_CACHE, **NO_PROMPT_CACHE}),
            ("12b", (*slots, "-np", 2, "--swa-full"), {**NO_RAM_CACHE, **NO_PROMPT_CACHE}),
            ("1b", (*mean, "--parallel", 2), UNIFIED),
            ("1b", ("--rerank", "-np", 2), UNIFIED),
            ("1b", mean, {}),
            ("1b", ("--embeddings", "--pooling", "last", "-np", 2), NO_RAM_CACHE),
            ("bert", ("--embeddings", "-np", 2), {}),
            ("longrope", ("-np", 4, "--fit", "off"), UNIFIED),
            ("longrope", ("-np", 2, "-c", 8192), UNIFIED),
            ("longrope", ("-np", 2, "--fit", "off"), NO_RAM_CACHE),
            ("longrope", ("-np", 2, "-c", 4096), NO_RAM_CACHE),
            ("longrope", ("-np", 2), {**UNIFIED, "FIT_CTX": "4352"}),
            ("longrope", ("--fit", "on", "--fit-ctx", 8192), {}),
        ):
            with self.subTest(shape=shape, words=words):
                handed = self.server(shape, *words)
                self.assertEqual((cures(handed), handed.words[2:]), (expected, list(map(str, words))))
                line = r"lockstep: --[\w -]+ is set, because llama\.cpp [^\n]*\.\n"
                self.assertRegex(handed.said, rf"\A({line}){{{len(expected)}}}\Z")

    def test_the_users_choice_wins_with_a_warning(self):
        for shape, words, env, own in (
            ("qwen35", ["--cache-prompt", "-ctxcp", 0], {}, "--cache-prompt"),
            ("qwen35", ["-ctxcp", 0], {"LLAMA_ARG_CACHE_PROMPT": 1}, "--cache-prompt"),
            (
                "12b",
                ["--slot-save-path", ".", "--swa_checkpoints", 8, "--no-cache-prompt"],
                {},
                "--ctx-checkpoints 8",
            ),
            ("30b", ["--warmup"], {}, "--warmup"),
            (
                "longrope",
                ["-np", 4, "-cram", 0, "--fit", "off"],
                {"LLAMA_ARG_NO_KV_UNIFIED": 1},
                "--no-kv-unified",
            ),
        ):
            with self.subTest(own):
                handed = self.server(shape, *words, **env)
                self.assertEqual(set(cures(handed).values()) - {"1"}, set())
                self.assertRegex(
                    handed.said, rf"\Alockstep: warning: with your {own}, llama.cpp .*\. Use --.*\.\n\Z"
                )
        self.assertEqual(self.server("qwen35", "--no-cache-prompt").said, "")

    def test_drafts_are_turned_off_only_where_they_change_tokens_or_abort(self):
        draft = model("qwen35")
        for shape, words, env, ends in (
            ("qwen35", ["-md", draft, "--spec-type", "draft-simple"], {}, True),
            ("qwen35", ["--spec-type", "ngram-mod", "--spec-type", "draft-mtp"], {}, True),
            ("mamba2", ["--spec-default"], {}, True),
            ("mamba2", [], {"LLAMA_ARG_SPEC_DRAFT_MODEL": draft, "LLAMA_ARG_SPEC_TYPE": "ngram-mod"}, True),
            ("longrope", ["-md", draft], {}, True),
            ("qwen35", ["--spec-type", "draft-mtp"], {}, False),
            ("1b", ["--spec-type", "ngram-mod", "--slot-save-path", "."], {}, False),
            ("qwen35", ["-md", draft, "--repeat-last-n", 0], {}, False),
            ("1b", ["-hfd", "a/b"], {"LLAMA_CACHE": scratch(self)}, False),
        ):
            with self.subTest(shape=shape, words=words):
                handed = self.server(shape, *words, "--port", 1, **env)
                self.assertEqual(
                    ("drafts are off" in handed.said, "placeholders" in handed.said), (ends, not ends)
                )
                self.assertEqual(handed.words[2:] == ["--port", "1"], ends)
                self.assertFalse([name for name in handed.variables if name.startswith("LLAMA_ARG_SPEC")])

    def test_tools_without_the_setting_are_warned(self):
        for tool, shape, words, advice in (
            ("llama-cli", "qwen35", ["-n", 1], "/regen"),
            ("llama-cli", "qwen35", ["--spec-type", "ngram-mod"], "drafts are off"),
            ("llama-embedding", "1b", ["--pooling", "mean", "-np", 2], "Leave out --parallel"),
            ("llama-completion", "longrope", ["--fit", "off", "-np", 4], "Leave out --parallel"),
            ("llama-completion", "1b", ["-p", "ba", "--prompt-cache", "file"], "--prompt-cache is off"),
        ):
            with self.subTest(tool=tool, advice=advice):
                self.assertIn(advice, Handed(self, tool, "-m", model(shape), *words).said)
                self.assertEqual(Handed(self, tool, "-m", model(shape), *words[:-2]).said, "")

    def test_tools_that_differ_from_the_server_by_themselves_are_warned(self):
        perplexity = functools.partial(Handed, self, "llama-perplexity", "-m", model("longrope"))
        self.assertIn("takes LongRoPE's short factors", perplexity().said)
        self.assertEqual(perplexity("-c", 512).said, "")
        self.assertIn("always shifts its cache", Handed(self, "llama-passkey").said)

    def test_a_session_that_stands_for_the_prompt_is_refused(self):
        result = run(write_echo(scratch(self) / "llama-completion"), "--prompt-cache", "file")
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("Give the whole text with --prompt", result.stderr)

    def test_a_recurrent_model_that_pools_its_last_token_starts_only_if_its_user_insists(self):
        metadata = {**SHAPES["tiny-mamba2"].metadata(1e-5), "mamba2.pooling_type": 3}
        with mock.patch.object(Shape, "metadata", return_value=metadata):
            words = ["-m", generated(scratch(self), "tiny-mamba2", "q8_0"), "--embeddings"]
        result = run(write_echo(scratch(self) / "llama-server"), *words)
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("Use --pooling none", result.stderr)
        for pooling, warns in (("last", True), ("none", False)):
            said = Handed(self, "llama-server", *words, "--pooling", pooling).said
            self.assertEqual("warning: llama.cpp aborts" in said, warns)

    def test_a_model_whose_graph_varies_draws_a_warning(self):
        handed = Handed(self, "llama-server", "-m", tiny_model("minimax-01", "f16"))
        self.assertIn("warning: llama.cpp computes MiniMax-01's linear attention", handed.said)

    def test_a_file_that_is_no_model_is_left_to_the_tool(self):
        cut = scratch(self) / "cut.gguf"
        cut.write_bytes(model("qwen35").read_bytes()[:300])
        for path in (cut, cut.parent, "absent.gguf"):
            self.assertEqual(Handed(self, "llama-server", "-m", path).said, "")

    def test_a_tool_behind_a_wrapper_gets_its_own_cures(self):
        server = write_echo(scratch(self) / "llama-server")
        for shape, expected in (("qwen35", True), ("longrope", False)):
            # This -c is not the server's.
            words = ["-m", model(shape), "-np", 2, "-cram", 0, "--fit", "off"]
            result = run("--", "sh", "-c", '"$0" "$@"', server, *words)
            self.assertEqual((result.returncode, "is set" in result.stderr), (7, expected), result.stderr)

    def test_a_script_may_start_any_model(self):
        for script, words in (("serve.sh", []), ("python", ["-m", "module"]), ("llama-server", [])):
            handed = Handed(self, script, *words)
            takes_flags = script == "llama-server"
            self.assertEqual(cures(handed), NO_PROMPT_CACHE)
            self.assertEqual(handed.words, ["--no-warmup"] if takes_flags else words)
            self.assertEqual("LLAMA_GRAPH_REUSE_DISABLE" in handed.variables, not takes_flags)
            self.assertIn("run has no file of it", handed.said)
        self.assertEqual(Handed(self, "serve.sh", "-m", model("1b")).said, "")

    def test_the_server_agrees_with_score_on_longrope_whatever_its_slots(self):
        prompt = tokens(1, 20)
        (step, *_) = steps(Server(self, "-m", model("longrope"), "-np", 4).complete(prompt))
        (scores,) = score(model("longrope"), [[*prompt, step["id"]]], env=QUIET)
        self.assertAlmostEqual(step["logprob"], scores[-1], places=4)

    def test_a_slot_that_was_saved_without_the_cures_still_restores(self):
        flags = ("-m", model("gpt-oss"), "-c", 1024, "-ub", 192, "--slot-save-path", scratch(self))
        before, after = (Server(self, *flags, bare=bare) for bare in (True, False))
        before.complete(tokens(1, 400), n_predict=1, id_slot=3)
        before.ask("/slots/3?action=save", {"filename": "slot"})
        self.assertEqual(after.ask("/slots/3?action=restore", {"filename": "slot"})["n_restored"], 400)

    def test_the_probe_takes_the_servers_longrope_factors(self):
        def logits_hash(*words):
            said = Handed(
                self, "llama-server", "-m", model("longrope"), *words, flags=["--probe", "--quick"]
            ).said
            return re.search(r"hash\W+(\w{16})", said)[1]

        self.assertNotEqual(logits_hash(), logits_hash("-c", 2048))


class Downloads(unittest.TestCase):
    """The real server shows that run reads the file that llama.cpp loads."""

    def cached_tokens(self, *flags, **env):
        server = Server(self, "-c", 512, *flags, env=env)
        return [server.complete(tokens(1, 40), n_predict=1) for _ in range(2)][1]["timings"]["cache_n"]

    def test_a_model_from_the_hub(self):
        home = scratch(self)
        files = {"m-Q8_0.gguf": model("1b"), "sub/m-Q4_K_M.gguf": model("qwen35")}
        cache_in_hub(home / "hub", "some/model", files)
        for flags, expected in (
            (["-hf", "some/model:q8_0"], 39),
            (["-hf", "some/model", "-hff", "m-Q8_0.gguf"], 39),
            (["-hf", "some/model"], 0),
        ):
            with self.subTest(flags):
                self.assertEqual(
                    self.cached_tokens("--offline", *flags, HF_HOME=home, LLAMA_CACHE=""), expected
                )

    def test_a_model_from_a_url_is_assumed_recurrent_until_it_is_at_hand(self):
        class Files(http.server.SimpleHTTPRequestHandler):
            def log_message(self, *_):
                pass

        files = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Files, directory=model("1b").parent)
        )
        threading.Thread(target=files.serve_forever).start()
        self.addCleanup(files.server_close)
        self.addCleanup(files.shutdown)
        url, cache = f"http://127.0.0.1:{files.server_port}/{model('1b').name}?download=true", scratch(self)
        self.assertEqual([self.cached_tokens("-mu", url, LLAMA_CACHE=cache) for _ in range(2)], [0, 39])

    def test_a_model_that_is_not_at_hand_gets_the_cure(self):
        cache = scratch(self)
        cache_in_hub(cache, "some/model", {"m-Q8_0.gguf": model("1b"), "mmproj-F16.gguf": model("1b")})
        for flags in (["-hf", "other/model"], ["-hf", "some/model:F16"], ["-dr", "model"]):
            self.assertEqual(cures(Handed(self, "llama-server", *flags, LLAMA_CACHE=cache)), NO_PROMPT_CACHE)
        for flag, expected in (
            ("--fim-qwen-3b-default", {}),
            ("--vision-gemma-4b-default", {"N_PARALLEL": "1", **NO_CHECKPOINTS}),
        ):
            self.assertEqual(cures(Handed(self, "llama-server", flag)), expected)


class Tags(unittest.TestCase):
    def test_a_client_sees_them_beside_the_users_own_and_under_the_same_names(self):
        version = re.search(r"numerics\D+(\d+)", succeed([LOCKSTEP, "doctor", "--host", HOST], QUIET).stdout)[
            1
        ]
        own = {"LLAMA_ARG_TAGS": "first"}
        for names in ([], ["--alias", "b,a", "--tags", "second,third"]):
            flags = ["-m", model("1b"), "-c", 256, *names]
            servers = [Server(self, *flags, bare=bare, env=own) for bare in (True, False)]
            ((name, bare),), ((same_name, tagged),) = (server.models().items() for server in servers)
            self.assertEqual((same_name, tagged["aliases"]), (name, bare["aliases"]))
            self.assertIn("first", bare["tags"])
            self.assertCountEqual(tagged["tags"], [*bare["tags"], "lockstep", f"lockstep-numerics-{version}"])
            self.assertNotIn("will be overwritten", servers[1].output())

    def test_a_server_on_another_device_has_none(self):
        handed = Handed(self, "llama-server", "-m", model("1b"), "-dev", "none")
        self.assertNotIn("LLAMA_ARG_TAGS", handed.variables)

    def test_another_programs_flag_of_that_name_is_left_alone(self):
        self.assertEqual(Handed(self, "behave", "--tags", "slow").words, ["--tags", "slow"])
