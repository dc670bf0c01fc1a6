"""Attention in whole models: every cache type, depth, and windows that have wrapped."""

from __future__ import annotations

import unittest

import support

from probing import ON_GPU, ON_REFERENCE, faults, probe


def caches(k: str, v: str, flash: bool = True) -> list[str]:
    return ["--cache-type-k", k, "--cache-type-v", v, "--flash-attn", "on" if flash else "off"]


# Every type serves for K and for V. The host rotates a quantized cache. A quantized V needs flash attention.
FLASH_CACHES = [
    ("8b", caches("q8_0", "q8_0")),
    ("1b", caches("q4_0", "q4_0")),
    ("qwen2", caches("bf16", "bf16")),
    ("1b", caches("q4_1", "q5_0")),
    ("1b", caches("q5_0", "q5_1")),
    ("qwen3", caches("q5_1", "f32")),
    ("1b", caches("f32", "q4_1")),
]
PLAIN_CACHES = [
    ("qwen2", caches("f16", "f16", flash=False)),
    ("1b", caches("q8_0", "bf16", flash=False)),
]
WRAPPED = 800  # past the window of the tiny gemma3 plus one ubatch, in whole multiples of 256 cells


class ProbeTest(unittest.TestCase):
    def assert_kept(self, shape, *flags):
        """The probe passes with no node off the device, and a GPU gives the reference device's hash."""
        model = support.tiny_model(shape, "q4_k_m")
        report = probe(model, *flags)
        self.assertEqual(faults(report), [])
        if support.gpu_name():
            self.assertEqual(report["hash"], probe(model, *flags, env=ON_REFERENCE)["hash"])
        return report["hash"]

    def assert_all_kept(self, settings):
        hashes = set()
        for shape, flags in settings:
            with self.subTest(shape=shape, flags=flags):
                hashes.add(self.assert_kept(shape, *flags))
        self.assertEqual(len(hashes), len(settings), "some setting made no difference")


class Caches(ProbeTest):
    def test_with_flash_attention(self):
        self.assert_all_kept(FLASH_CACHES)

    def test_without_it(self):
        self.assert_all_kept(PLAIN_CACHES)


class Depth(ProbeTest):
    def test_1056_tokens_in_f16_and_q8_0(self):
        self.assert_all_kept([("1b", ["--depth", 1056, *caches(kind, kind)]) for kind in ("f16", "q8_0")])

    def test_a_window_whose_quantized_cache_has_wrapped(self):
        self.assert_kept("12b", "--depth", WRAPPED, *caches("q8_0", "q8_0"))


@support.needs_gpu
class DepthOnGpu(unittest.TestCase):
    def assert_passes(self, shape, depth, flags):
        with self.subTest(shape=shape, depth=depth, flags=flags):
            report = probe(support.tiny_model(shape, "q4_k_m"), "--depth", depth, *flags, env=ON_GPU)
            self.assertEqual(faults(report), [])

    def test_deep_caches(self):
        for depth in (29000, 131072):
            for kind in ("f16", "q8_0"):
                self.assert_passes("8b", depth, caches(kind, kind))

    def test_a_deep_cache_without_flash_attention(self):
        self.assert_passes("1b", 29000, caches("f16", "f16", flash=False))

    def test_a_window_whose_cache_has_wrapped(self):
        for flags in (caches("f16", "f16"), caches("q8_0", "q8_0"), caches("f16", "f16", flash=False)):
            for depth in (WRAPPED, 29000):
                self.assert_passes("12b", depth, flags)
