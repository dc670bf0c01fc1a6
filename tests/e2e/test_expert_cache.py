"""The newest host's expert cache gives the bits of a full offload."""

import json
import re
import unittest

import support
from support import LOCKSTEP, MODELS, needs_gpu, newest_host, tiny_model

from probing import ON_GPU, faults, probe, tokens
from toolkit.models.generate import generated

SMALL_CACHE = ("--cpu-moe", "--moe-cache", 3)  # MiB: 14 slots, for two layers of 16 experts
HALF_ON_CPU = ("--moe-cache-cpu-share", 0.5)


def verdict(model, *flags, env=None):
    report = probe(model, "--host", newest_host(), *flags, env=env)
    return faults(report), report["hash"]


class Tiny(unittest.TestCase):
    def test_the_hash_is_that_of_a_full_offload(self):
        model = tiny_model("30b", "q8_0")
        self.assertEqual(verdict(model, *SMALL_CACHE), ([], verdict(model)[1]))

    def test_a_cpu_share_changes_no_score(self):
        """The card multiplies by the cache's slots, and the CPU by all 16 experts, skipping most ids."""
        lines = support.scratch(self) / "lines"
        lines.write_text(json.dumps(tokens(0, 12)))
        argv = [LOCKSTEP, "score", "--host", newest_host(), "--batch", 1, tiny_model("30b", "q8_0"), lines]
        cached = support.succeed([*argv, *SMALL_CACHE, *HALF_ON_CPU], {"LOCKSTEP_LOG": "plan"})
        stacks = re.findall(r'MUL_MAT_ID "[^"]*" f32 256x4 from q8_0 256x256x(\d+),', cached.stderr)
        self.assertEqual(set(stacks), {"14", "16"})
        self.assertEqual(cached.stdout, support.succeed(argv).stdout)


@needs_gpu
class FullSize(unittest.TestCase):
    def test_the_8b_passes_the_probe(self):
        self.assertEqual(verdict(generated(MODELS, "8b", "q4_k_m", None), env=ON_GPU)[0], [])

    def test_the_30b_keeps_its_hash_with_more_than_4096_slots(self):
        model = generated(MODELS, "30b", "q4_k_m", None)
        found, expected = verdict(model, env=ON_GPU)
        self.assertEqual(found, [])
        self.assertEqual(verdict(model, "--cpu-moe", "--moe-cache", 14000, env=ON_GPU), ([], expected))
