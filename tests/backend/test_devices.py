"""More than one device: a split by layers gives the bits of one device, and other splits are warned about."""

import re
import sys
import unittest

import support
from support import HOST, PLUGIN, ROOT, needs_gpu, newest_host, succeed, tiny_model

from probing import ON_GPU, faults, probe, score, tokens
from toolkit.setup import host

LINES = [tokens(0, 40), tokens(1, 3)]


def times(count):
    return {"LOCKSTEP_LOGICAL_DEVICES": count}


def bench(*flags):
    """A plain user's run, in which llama.cpp picks the devices."""
    argv = [host.program(HOST, "llama-bench"), "-m", tiny_model("qwen3", "bf16"), "-fa", 1, "-t", 1, "-v"]
    argv += ["-p", 4, "-n", 0, "-r", 1, "--no-warmup", *flags]
    return succeed(argv, {**host.backend_environment(PLUGIN), **times(2)})


def warnings(result):
    return [line.removeprefix("lockstep: warning: ") for line in support.warnings(result.stderr)]


class Listing(unittest.TestCase):
    def test_each_device_is_offered_as_often_as_asked(self):
        def names(count):
            argv = [host.program(HOST, "llama-bench"), "--list-devices"]
            listing = succeed(argv, {**host.backend_environment(PLUGIN), **times(count)}).stdout
            return re.findall(r"LOCKSTEP\d+", listing)

        once = names(1)
        self.assertIn(host.DEVICE, once)
        self.assertEqual(names(0), once)
        for count in (3, 16):
            self.assertEqual(names(count), [f"LOCKSTEP{i}" for i in range(min(count * len(once), 16))])


class LayerSplit(unittest.TestCase):
    def test_llama_cpp_uses_each_device(self):
        result = bench()
        self.assertEqual(warnings(result), [])
        self.assertIn("LOCKSTEP1 model buffer size", result.stderr)

    def test_it_runs_with_pipeline_parallelism(self):
        """In the newest host, since llama.cpp turns that off when it has BLAS, which lacks events."""
        script = "import sys, lockstep_llama; lockstep_llama.open_model(*sys.argv[1:], verbose=True)"
        env = {"PYTHONPATH": f"{ROOT / 'python'}:{newest_host()}", "PYTHONDONTWRITEBYTECODE": 1, **times(2)}
        log = succeed([sys.executable, "-c", script, tiny_model("qwen3", "bf16"), PLUGIN], env).stderr
        self.assertIn("pipeline parallelism enabled", log)

    def test_it_gives_the_hash_of_one_device(self):
        model = tiny_model("1b", "f32")  # two layers and the head: one on each device
        report = probe(model, env=times(3))
        self.assertIn("LOCKSTEP0,LOCKSTEP1,LOCKSTEP2", report["device"])
        self.assertEqual(
            (faults(report), report["hash"]), ([], probe(model, "--device", host.DEVICE)["hash"])
        )

    def test_a_hybrid_model_gives_the_scores_of_one_device(self):
        model = tiny_model("qwen35", "f16")
        self.assertEqual(score(model, LINES, "--batch", 7, env=times(3)), score(model, LINES))

    @needs_gpu
    def test_every_architecture_gives_the_hash_of_one_device(self):
        for shape in ("8b", "30b", "gemma4", "e4b", "qwen35", "mamba2", "gpt-oss", "deepseek"):
            model = tiny_model(shape, "q4_k_m")
            for flags in (("--depth", 600), ("--flash-attn", "off")):
                with self.subTest(shape, flags=flags):
                    report = probe(model, *flags, env={**ON_GPU, **times(3)})
                    alone = probe(model, *flags, "--device", host.DEVICE, env=ON_GPU)
                    self.assertEqual((faults(report), report["hash"]), ([], alone["hash"]))


class OtherSplits(unittest.TestCase):
    def test_each_is_told_once(self):
        for mode in ("row", "tensor"):
            with self.subTest(mode):
                (warning,) = warnings(bench("-sm", mode))
                self.assertRegex(warning, rf"^--split-mode {mode} .* Use --split-mode layer\.$")
