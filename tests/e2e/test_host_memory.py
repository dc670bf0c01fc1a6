"""Weights left in host memory are computed by the plugin, and so give the bits of a full offload."""

import sys
import unittest

from support import HOST, LOCKSTEP, PLUGIN, needs_gpu, newest_host, succeed, tiny_model, warnings

from probing import faults, probe, score, tokens
from serving import SEEDED, Server, steps
from toolkit.setup import host

LINES = [tokens(0, 40), tokens(1, 3)]
Q8_CACHE = ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")


class Experts(unittest.TestCase):
    def test_they_give_the_same_scores_at_any_width(self):
        model = tiny_model("30b", "q4_k_m", layers=1)
        expected = score(model, LINES)
        for batch in (1, 512):
            self.assertEqual(score(model, LINES, "--cpu-moe", "--batch", batch), expected, batch)
        self.assertNotEqual(score(model, LINES, "--cpu-moe", "--device", "CPU"), expected)

    def test_the_report_says_where_the_weights_lay(self):
        model = tiny_model("1b", "q8_0", layers=1)
        for flags, expected in (([], (None, False)), (["--gpu-layers", 0, "--cpu-moe"], (0, True))):
            report = probe(model, *flags)
            self.assertEqual((report["gpu_layers"], report["cpu_moe"]), expected)

    @needs_gpu
    def test_they_give_the_same_hash(self):
        for model in (tiny_model("30b", "q4_k_m"), tiny_model("gpt-oss", "mxfp4")):
            report = probe(model, "--cpu-moe")
            self.assertEqual((faults(report), report["hash"]), ([], probe(model)["hash"]))


class DenseWeights(unittest.TestCase):
    def test_they_give_the_same_probabilities(self):
        def served(*flags):
            # F32 weights pass on a change in the last bit, which others may round away.
            return steps(Server(self, tiny_model("1b", "f32"), *flags).complete(LINES[0], **SEEDED))

        moved = ("-ot", "blk=CPU,output=CPU")
        expected = served()
        self.assertEqual(served(*moved), expected)
        self.assertEqual(served("--no-kv-offload", "-ngl", 2), expected)


class WholeLayers(unittest.TestCase):
    def assert_same_scores(self, model, *flags):
        # A cache with no spare cells is contiguous, and so the host's copy of it looks most like a weight.
        flags = ("--context", 256, *flags)
        expected = score(model, LINES, *flags)
        for layers, batch in ((0, 512), (2, 13)):
            actual = score(model, LINES, *flags, "--gpu-layers", layers, "--batch", batch)
            self.assertEqual(actual, expected, (model.name, layers, batch))

    def test_dense_layers_give_the_same_scores(self):
        for attention in ("on", "off"):
            self.assert_same_scores(tiny_model("1b", "f32"), "--flash-attn", attention)

    def test_hybrid_layers_give_the_same_scores(self):
        self.assert_same_scores(tiny_model("qwen35", "f16"))

    def test_the_host_keeps_its_fused_ops_for_a_plain_user(self):
        argv = [host.program(HOST, "llama-completion"), "-m", tiny_model("qwen35", "f16"), "-v"]
        argv += ["-dev", host.DEVICE, "-ngl", 0, "--fit", "off"]
        argv += ["-p", "ba", "-n", 1, "-c", 256, "-t", 1, "-no-cnv", "--no-warmup"]
        log = succeed(argv, host.backend_environment(PLUGIN)).stderr
        self.assertIn("Flash Attention was auto, set to enabled", log)
        self.assertNotIn("set to disabled", log)

    def test_they_draw_no_warning(self):
        argv = [LOCKSTEP, "score", "--host", HOST, "--gpu-layers", 0]
        for shape, attention in (("qwen35", "on"), ("e4b", "off"), ("granite-mamba", "on")):
            result = succeed([*argv, tiny_model(shape, "f16"), "--flash-attn", attention])
            self.assertEqual(warnings(result.stderr), [])
        self.assertEqual(warnings(succeed([*argv, tiny_model("1b", "f32"), *Q8_CACHE]).stderr), [])

    def test_nor_in_the_newest_host(self):
        argv = [LOCKSTEP, "score", "--host", newest_host(), "--gpu-layers", 0]
        for shape in ("mamba2", "deepseek4"):
            self.assertEqual(warnings(succeed([*argv, tiny_model(shape, "f16")]).stderr), [])

    @needs_gpu
    def test_every_architecture_gives_the_same_hash(self):
        for shape in ("1b", "30b", "gemma4", "e4b", "qwen35", "mamba2", "gpt-oss", "deepseek"):
            model = tiny_model(shape, "q4_k_m")
            for flags in ((), ("--flash-attn", "off"), Q8_CACHE):
                whole = probe(model, *flags)
                for layers in (0, 2):
                    with self.subTest(shape, flags=flags, layers=layers):
                        report = probe(model, *flags, "--gpu-layers", layers)
                        self.assertEqual(report["off_device"], [])
                        self.assertEqual(report["schedules"], whole["schedules"])
                        self.assertEqual(report["hash"], whole["hash"])


# Asks the host's CPU about a norm before and after it joins a graph: with no Lockstep backend open, with one,
# and once that is closed.
ASK_THE_CPU = """
import ctypes, os, sys
from ctypes import c_bool, c_float, c_int64, c_size_t, c_void_p
class Params(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]
ggml = ctypes.CDLL(sys.argv[1])
def call(name, *arguments, result=c_void_p):
    value = ctypes.CFUNCTYPE(result)(("ggml_" + name, ggml))(*arguments)
    return c_void_p(value) if result is c_void_p else value
call("backend_load", os.fsencode(sys.argv[2]))
cpu, context = call("backend_dev_by_name", b"CPU"), call("init", Params(1 << 20, None, True))
def ask():
    norm = call("rms_norm", context, call("new_tensor_1d", context, 0, c_int64(8)), c_float(0))
    call("set_name", norm, b"norm-0")
    alone = call("backend_dev_supports_op", cpu, norm, result=c_bool)
    call("build_forward_expand", call("new_graph", context), norm)
    print(alone, call("backend_dev_supports_op", cpu, norm, result=c_bool))
ask()
backend = call("backend_init_by_name", b"LOCKSTEP0", None)
ask()
call("backend_free", backend)
ask()
"""


class OtherModels(unittest.TestCase):
    def test_the_cpu_declines_only_the_pin_and_only_while_a_backend_is_open(self):
        argv = [sys.executable, "-c", ASK_THE_CPU, next(HOST.glob("*/libggml.so")), PLUGIN]
        answers = succeed(argv, host.backend_environment(None)).stdout
        self.assertEqual(answers.splitlines(), ["True True", "False True", "True True"])
