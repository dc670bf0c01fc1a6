"""Sparse attention, hyper-connections, looped layers, Mistral 4's experts and FP8, in the newest host.

test_hosts.py holds each architecture to the probe there, in its default settings.
"""

import unittest
from dataclasses import replace
from unittest import mock

import support
from support import needs_gpu, tiny_model

import probing
from probing import ON_GPU, ON_REFERENCE, faults
from test_architectures import LINES, MEDIAN_GAP, gap
from toolkit.models.generate import generate
from toolkit.models.shapes import SHAPES

SPARSE = ("deepseek32", "deepseek4", "deepseek41")
WHOLE = ("mistral4", "looped-mamba", *SPARSE)
Q8_0_CACHE = ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")


def score(model, *flags, env=None):
    return probing.score(model, LINES, "--host", support.newest_host(), *flags, env=env)


def probe(model, *flags, env):
    return probing.probe(model, "--host", support.newest_host(), *flags, env=env)


def with_indexer(test, name, **changes):
    """The tiny model, with these changes to its indexer if it has one."""
    shape = SHAPES[f"tiny-{name}"]
    path = support.scratch(test) / f"{name}.gguf"
    with mock.patch.dict(
        SHAPES, changed=replace(shape, indexer=shape.indexer and replace(shape.indexer, **changes))
    ):
        generate(path, "changed", "f16")
    return path


class NearTheCpu(unittest.TestCase):
    def test_each_architecture(self):
        for shape in (*WHOLE, "minimax-m3", "minimax-01"):
            with self.subTest(shape):
                # The CPU breaks ties in another way, and with many heads there are none.
                model = with_indexer(self, shape, **({"heads": 24} if shape in SPARSE else {}))
                self.assertLess(gap(score(model), score(model, "--device", "CPU")), MEDIAN_GAP)

    def test_each_indexer_moves_scores_far_more_than_is_allowed(self):
        for shape in (*SPARSE, "minimax-m3"):
            with self.subTest(shape):
                models = (tiny_model(shape, "f16"), with_indexer(self, shape, top_k=64))
                self.assertGreater(
                    gap(*(score(model, "--device", "CPU") for model in models)), 5 * MEDIAN_GAP
                )


class SameScores(unittest.TestCase):
    def test_wherever_the_weights_lie(self):
        for shape in WHOLE:
            model = tiny_model(shape, "q8_0")
            expected = score(model)
            # A batch of one token leaves experts unused, which the host then does not upload.
            for flags in (("--gpu-layers", 0), ("--gpu-layers", 2), ("--cpu-moe", "--batch", 1)):
                with self.subTest(shape, flags=flags):
                    self.assertEqual(score(model, *flags), expected)
            with self.subTest(shape, devices=2):
                self.assertEqual(score(model, env={"LOCKSTEP_LOGICAL_DEVICES": 2}), expected)

    def test_hybrids_in_host_memory(self):
        # Granite's attention stands between ops on two caches, and MiniMax multiplies by a copied state.
        for shape in ("granite-mamba", "minimax-01"):
            with self.subTest(shape):
                model = tiny_model(shape, "f32")
                self.assertEqual(score(model, "--batch", 13, "--gpu-layers", 0), score(model, "--batch", 13))

    def test_whether_quantized_keys_are_gathered_or_masked(self):
        # llama.cpp gathers for up to 32 tokens of DeepSeek 4.1, and for one of MiniMax-M3.
        for shape in ("deepseek41", "minimax-m3"):
            for kind in ("q8_0", "q4_1"):
                with self.subTest(shape, cache=kind):
                    model, flags = tiny_model(shape, "f32"), ("--cache-type-k", kind, "--cache-type-v", kind)
                    self.assertEqual(score(model, *flags, "--batch", 1), score(model, *flags))


class Fp8(unittest.TestCase):
    def test_the_hosts_cpu_computes_with_such_weights(self):
        model = tiny_model("30b", "f8_e4m3")
        self.assertLess(gap(score(model), score(model, "--device", "CPU")), 10 * MEDIAN_GAP)


@needs_gpu
class OnTheGpu(unittest.TestCase):
    def test_the_hash_is_the_reference_devices(self):
        for shape in WHOLE:
            for flags in ((), ("--depth", 150, *Q8_0_CACHE)):  # DeepSeek 4's longest blocks are of 128 tokens
                with self.subTest(shape, flags=flags):
                    model = tiny_model(shape, "q4_k_m")
                    report = probe(model, *flags, env=ON_GPU)
                    self.assertEqual(faults(report), [])
                    self.assertEqual(report["hash"], probe(model, *flags, env=ON_REFERENCE)["hash"])

    def test_without_flash_attention(self):
        for shape in WHOLE:
            with self.subTest(shape):
                self.assertEqual(
                    faults(probe(tiny_model(shape, "mixed"), "--flash-attn", "off", env=ON_GPU)), []
                )
