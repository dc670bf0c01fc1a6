"""lockstep run --strict, and what is said when there is no GPU."""

import unittest
from dataclasses import replace
from unittest import mock

from support import needs_gpu, scratch

from launching import Handed, model, run, write_echo
from toolkit.models.generate import generated
from toolkit.models.shapes import SHAPES

NO_GPU = {"LOCKSTEP_DEVICE": "", "CUDA_VISIBLE_DEVICES": "-1"}


class Strict(unittest.TestCase):
    def refusal(self, *words, **env):
        """It also checks that the tool does start without the flag."""
        server = write_echo(scratch(self) / "llama-server")
        self.assertEqual(run(server, *words, **env).returncode, 7)
        result = run("--strict", server, *words, **env)
        self.assertEqual((result.returncode, result.stdout), (2, ""), result.stderr)
        return result.stderr

    def test_sound_settings_start_and_a_cure_is_no_warning(self):
        for shape, words in (
            ("30b", ["--cpu-moe", "-ot", "ffn=CPU"]),
            ("qwen35", []),
            ("bert", ["--embeddings"]),
        ):
            with self.subTest(shape):
                self.assertNotIn(
                    "warning",
                    Handed(self, "llama-server", "-m", model(shape), *words, flags=["--strict"]).said,
                )

    def test_whatever_draws_a_warning_is_refused(self):
        for words, env, cause in (
            (["--cache-reuse", 8], {}, "--cache-reuse keeps"),
            (["--spec-type", "ngram-mod"], {}, "placeholders"),
            (["-dev", "none"], {}, "none, is not Lockstep's"),
            (["--lora", "a", "--cache-prompt"], {}, "with your --cache-prompt"),
            (["-sm", "row"], {}, "--split-mode"),
            ([], {"GGML_BACKEND_PATH": "other.so"}, "replaces other.so"),
            ([], {"LOCKSTEP_TYPO": 1}, "LOCKSTEP_TYPO is not a knob"),
            ([], {"LOCKSTEP_TYPO": 1, "LOCKSTEP_LOG": "error"}, "allows no warning"),
            (["-bs"], {"LOCKSTEP_LOG": "error"}, "allows no warning"),
        ):
            with self.subTest(cause):
                self.assertIn(cause, self.refusal("-m", model("1b"), *words, **env))

    def test_a_declined_op_is_refused(self):
        for name, width in (("tiny-1b", 256), ("tiny-bert", 1024)):
            wide_heads = replace(SHAPES[name], layers=1, width=width, heads=1, kv_heads=1, head_size=1024)
            with self.subTest(name), mock.patch.dict(SHAPES, {name: wide_heads}):
                self.assertIn(
                    "declined FLASH_ATTN_EXT", self.refusal("-m", generated(scratch(self), name, "q8_0"))
                )

    def test_a_model_that_cannot_be_checked_is_refused(self):
        cut = scratch(self) / "cut.gguf"
        cut.write_bytes(model("1b").read_bytes()[:-9])
        self.assertIn("it is truncated", self.refusal("-m", cut))
        self.assertIn("needs a local model file", self.refusal("-hf", "not/cached", LLAMA_CACHE=cut.parent))

    def test_a_missing_gpu_is_refused(self):
        self.assertIn("--strict needs a GPU", self.refusal("-m", model("1b"), **NO_GPU))

    @needs_gpu
    def test_a_gpu_is_accepted_and_the_tool_must_use_it(self):
        handed = Handed(self, "llama-server", "-m", model("1b"), flags=["--strict"], LOCKSTEP_DEVICE="")
        self.assertEqual((handed.said, handed.variables["LOCKSTEP_DEVICE"]), ("", "cuda"))


class WithoutAGpu(unittest.TestCase):
    def test_a_cuda_build_warns_unless_the_reference_device_was_chosen(self):
        said = run("llama-bench", "--list-devices", **NO_GPU).stderr
        if "this build has no CUDA" in said:
            self.skipTest("this build has no CUDA")
        self.assertEqual(said.count("lockstep: warning: no GPU can be used"), 1)
        self.assertNotIn("lockstep: warning", run("llama-bench", "--list-devices").stderr)
