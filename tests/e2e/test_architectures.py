"""Each architecture computes what ggml's CPU backend does, and keeps the guarantee in its other settings.

test_golden.py holds each to the probe in its default settings. Gemma 3 is in test_attention.py instead.
"""

import math
import unittest
from concurrent.futures import ThreadPoolExecutor

from support import needs_gpu, tiny_adapter, tiny_model

from probing import ON_GPU, ON_REFERENCE, faults, probe, score, tokens

SHAPES = ("30b", "12b", "gemma4", "e4b", "qwen35", "mamba2", "gpt-oss", "deepseek")
LINES = [tokens(0, 44), tokens(1, 5)]  # past the tiny windows of 32
# The arithmetic costs a KL of about 200 millionths, which moves a score by about sqrt(2 KL). Where rounding
# changes the choice of an expert, one token moves far.
MEDIAN_GAP = 0.02


def gap(ours, theirs):
    """The median distance between two lists of lines' scores."""
    gaps = sorted(abs(a - b) for lines in zip(ours, theirs) for a, b in zip(*lines))
    assert len(gaps) == sum(map(len, LINES)) - len(LINES) and all(map(math.isfinite, gaps))
    return gaps[len(gaps) // 2]


class NearTheCpu(unittest.TestCase):
    def test_each_architecture(self):
        for shape in SHAPES:
            with self.subTest(shape):
                model = tiny_model(shape, "f16")
                self.assertLess(gap(score(model, LINES), score(model, LINES, "--device", "CPU")), MEDIAN_GAP)

    def test_an_adapter_which_moves_scores_far_more_than_is_allowed(self):
        model, adapter = tiny_model("1b", "f16"), ("--lora", tiny_adapter("1b"))
        adapted = score(model, LINES, *adapter)
        self.assertLess(gap(adapted, score(model, LINES, "--device", "CPU", *adapter)), MEDIAN_GAP)
        self.assertGreater(gap(adapted, score(model, LINES, "--device", "CPU")), 30 * MEDIAN_GAP)


class Adapter(unittest.TestCase):
    def test_the_probe_passes(self):
        self.assertEqual(faults(probe(tiny_model("1b", "f16"), "--lora", tiny_adapter("1b"))), [])


class Recurrent(unittest.TestCase):
    def test_lines_that_share_batches_keep_their_own_states(self):
        lines = [tokens(seed, 3 + 5 * seed % 11) for seed in range(7)]
        for shape in ("qwen35", "mamba2"):
            with self.subTest(shape):
                model = tiny_model(shape, "f16")
                self.assertEqual(score(model, lines, "--batch", 19), score(model, lines, "--batch", 1))


@needs_gpu
class OtherSettings(unittest.TestCase):
    def assert_all_pass(self, cases, *flags):
        models = [tiny_model(shape, quant) for shape, quant in cases]
        with ThreadPoolExecutor(4) as pool:
            reports = list(pool.map(lambda model: probe(model, *flags, env=ON_GPU), models))
        self.assertEqual({report["model"]: faults(report) for report in reports if faults(report)}, {})
        return reports

    def test_at_depth_with_a_q8_0_cache(self):
        flags = ("--depth", 800, "--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
        self.assert_all_pass([(shape, "q4_k_m") for shape in SHAPES], *flags)

    def test_without_flash_attention(self):
        self.assert_all_pass([(shape, "mixed") for shape in SHAPES], "--flash-attn", "off")

    def test_a_ternary_hybrid(self):
        self.assert_all_pass([("qwen35", "tq1_0")])

    def test_an_adapter_on_experts_gives_the_reference_devices_hash(self):
        flags = ("--lora", tiny_adapter("30b"))
        (report,) = self.assert_all_pass([("30b", "mixed")], *flags)
        self.assertEqual(report["hash"], probe(tiny_model("30b", "mixed"), *flags, env=ON_REFERENCE)["hash"])
