"""Under `lockstep run`, each model of llama-server's router gets its own cures, warnings and tags."""

import re
import unittest

from support import scratch, tiny_adapter, tiny_model

from launching import Handed, Server, cache_in_hub, model, run, write_echo
from probing import tokens
from serving import steps


class Router(unittest.TestCase):
    def setUp(self):
        self.root = scratch(self)
        self.folder = self.root / "models"
        (self.folder / "nested").mkdir(parents=True)

    def presets(self, text):
        (self.root / "presets.ini").write_bytes(text.encode())
        return ["--models-preset", self.root / "presets.ini"]

    def serve(self, *flags, bare=False):
        return Server(
            self, "-c", 512, "--offline", *flags, bare=bare, env={"LLAMA_CACHE": self.root / "cache"}
        )

    def cached_tokens(self, router, name):
        first, second = (router.complete(tokens(1, 40), n_predict=1, model=name) for _ in range(2))
        self.assertEqual(steps(first), steps(second))
        return second["timings"]["cache_n"]

    def test_models_from_each_source_get_their_own_cures_and_keep_their_names(self):
        (self.folder / "dense.gguf").symlink_to(model("1b"))
        (self.folder / "nested/hybrid.gguf").symlink_to(model("qwen35"))
        cache_in_hub(self.root / "cache", "some/model", {"m-Q8_0.gguf": model("1b")})
        flags = self.presets(
            "version = 1\n[*]\ntags = all\n[dense]\ntags = own\nalias = short\n"
            f"[mamba]\nm = {model('mamba2')}\n"
            f"[tuned]\nLLAMA_ARG_MODEL = {model('1b')}\nlora = {tiny_adapter('1b')}\n"
        )
        router, bare = (self.serve("--models-dir", self.folder, *flags, bare=bare) for bare in (False, True))
        listed, usual = router.models(), bare.models()
        self.assertEqual(listed.keys(), usual.keys())
        expected = {"dense": 39, "some/model:Q8_0": 39, "nested": 0, "mamba": 0, "tuned": 0}
        for name in expected:
            self.assertEqual(listed[name]["aliases"], usual[name]["aliases"])
            tags = [re.sub(r"\d+$", "N", tag) for tag in listed[name]["tags"]]
            self.assertCountEqual(tags, [*usual[name]["tags"], "lockstep", "lockstep-numerics-N"])
        self.assertEqual({name: self.cached_tokens(router, name) for name in expected}, expected)
        told = re.findall(r"^lockstep: (\S+): --no-cache-prompt is set", router.output(), re.M)
        self.assertCountEqual(told, ["nested", "mamba", "tuned"])

    def test_a_model_that_appears_later_is_taken_for_recurrent(self):
        router = self.serve("--models-dir", self.folder)
        (self.folder / "late.gguf").symlink_to(model("qwen35"))
        self.assertIn("lockstep", router.models("?reload=1")["late"]["tags"])
        self.assertEqual(self.cached_tokens(router, "late"), 0)

    def test_only_a_model_with_experts_loses_its_warm_up(self):
        listed = self.serve(*self.presets(f"[a]\nm = {model('1b')}\n[b]\nm = {model('30b')}\n")).models()
        self.assertEqual(["--no-warmup" in listed[name]["status"]["args"] for name in "ab"], [False, True])

    def test_a_cure_for_later_models_does_not_reach_a_known_one(self):
        router = self.serve(*self.presets(f"[dense]\nmodel = {model('1b')}\n"), "--cache-prompt")
        self.assertEqual(len(router.complete(tokens(1, 9), model="dense", n_cmpl=4)), 4)

    def test_the_routers_own_drafts_end_only_for_the_recurrent_model(self):
        flags = self.presets(f"[dense]\nmodel = {model('longrope')}\n[hybrid]\nmodel = {model('qwen35')}\n")
        router = self.serve(*flags, "-md", model("longrope"), "--spec-draft-p-min", 0)
        drafted = [
            "draft_n" in router.complete(tokens(1, 9), model=name)["timings"] for name in ("dense", "hybrid")
        ]
        self.assertEqual(drafted, [True, False])
        self.assertIn("LOCKSTEP0", router.models()["dense"]["status"]["args"])

    def test_a_preset_draws_the_warnings_of_its_flags(self):
        text = (
            f"[*]\nmodel = {model('1b')}\ncontext-shift = true\n[a]\ncache-reuse = 8 ; a comment\n"
            f"[b]\nno-context-shift = true\nLLAMA_ARG_NO_HOST = true\n"
            f"[c]\ncontext-shift = 0\ndev = none\n"
            f"[d]\nm = {model('qwen35')}\ncache-prompt = on\ncontext-shift = off\n"
        )
        expected = [
            "with --backend-sampling",
            "a: --cache-reuse",
            "a: --context-shift",
            "b: --no-host",
            "c: a",
            "d: with",
        ]
        for saved in (text, "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" = ", "\t=")):
            handed = Handed(self, "llama-server", *self.presets(saved), "--backend-sampling")
            self.assertEqual(re.findall(r"warning: (\S+ \S+)", handed.said), expected)

    def test_the_routers_flag_wins_over_a_preset(self):
        flags = self.presets(f"[a]\nmodel = {model('1b')}\ncache-reuse = 8\n")
        self.assertEqual(Handed(self, "llama-server", *flags, "--cache-reuse", 0).said, "")

    def test_strictness_and_the_probe_reach_every_model(self):
        sound = f"[*]\nmodel = {tiny_model('1b', 'q8_0', layers=1)}\n[a]\n[b]\n"
        said = Handed(
            self, "llama-server", *self.presets(sound), flags=["--strict", "--probe", "--quick"]
        ).said
        self.assertEqual(said.count("PASS"), 2)
        server = write_echo(self.root / "llama-server")
        for more, cause in (
            ("cache-reuse = 8", "b: --cache-reuse keeps"),
            (f"[c]\nm = {model('1b')}\nno-host = true", "c: --no-host lets"),
            ("[c]\nhf = not/cached", "--strict needs a local model file: give c -m"),
        ):
            with self.subTest(cause):
                result = run("--strict", server, *self.presets(sound + more), LLAMA_CACHE=self.root)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)

    def test_refusals(self):
        server = write_echo(self.root / "llama-server")
        for words, cause in (
            (self.presets("[a]\r\n\r\nmodel a.gguf\r\n"), "presets.ini, line 3: it is neither"),
            (["--models-preset", self.root / "absent.ini"], "absent.ini: No such file"),
            (["--models-dir", self.root / "absent"], "absent: No such file"),
        ):
            with self.subTest(cause):
                result = run(server, *words)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)
