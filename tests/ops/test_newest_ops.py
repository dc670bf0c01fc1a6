"""The ops in the newest host: the op suite, built against it, its choice of fused ops, and its caches."""

from __future__ import annotations

import array
import math
import re
import unittest

import support

from probing import ON_GPU, ON_REFERENCE, score, tokens
from programs import GOLDEN_OPS, OPS, in_shards, newest


def suite():
    return [newest("lockstep-ops"), "--plugin", support.PLUGIN]


def absent_from(program):
    """The op and the name of each case that the program's host cannot build."""
    output = support.succeed([*program, "support", "--size", "small,large"], ON_REFERENCE).stdout
    return set(re.findall(r"^absent (\w+) (\S+)$", output, re.M))


def choice_of(cases):
    ops, names = zip(*cases)
    return ["--op", ",".join(set(ops)), "--case", ",".join(f"^{name}" for name in set(names))]


class OnReference(unittest.TestCase):
    def test_one_of_the_two_hosts_can_build_each_case(self):
        self.assertEqual(absent_from([OPS]) & absent_from(suite()), set())

    def test_a_case_that_is_left_out_is_counted_and_cannot_pass(self):
        result = support.run([*suite(), "--op", "DIAG_MASK_ZERO"], ON_REFERENCE)
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stdout, r"cases left out, since ggml \S+ cannot build them: 1\b")
        self.assertIn("no case matches that this host can build", result.stderr)

    def test_the_cases_that_only_it_can_build_pass_every_check(self):
        arguments = ["--golden", GOLDEN_OPS, *choice_of(absent_from([OPS]))]
        self.assertIn("DSV4_HC_COMB", support.succeed([*suite(), *arguments], ON_REFERENCE).stdout)

    def test_its_nodes_give_the_hashes_of_the_older_host(self):
        """The host's functions make the nodes, so a new parameter or a new shape shows here."""
        output = support.succeed(
            [*suite(), "--once", "--golden", GOLDEN_OPS], ON_REFERENCE, timeout=900
        ).stdout
        self.assertRegex(output, r"\d{4} cases passed\n$")


class Placement(unittest.TestCase):
    def test_hyper_connections_stay_fused_with_layers_in_host_memory(self):
        """The host's other form of them rounds differently."""
        model = support.tiny_model("deepseek4", "f16")
        lines = [tokens(1, 12)]
        whole = score(model, lines, "--host", support.newest_host())
        for layers in (0, 2):
            with self.subTest(layers):
                self.assertEqual(
                    score(model, lines, "--host", support.newest_host(), "--gpu-layers", layers), whole
                )


class Caches(unittest.TestCase):
    def logits_after_a_shift(self, device, cache):
        path = support.scratch(self) / "logits"
        model = support.tiny_model("qwen2", "f16")
        log = support.succeed(
            [newest("lockstep-context"), support.PLUGIN, device, model, *cache, path]
        ).stderr
        return array.array("f", path.read_bytes()), log

    def test_those_that_attention_declines_are_written_and_shifted(self):
        """The host aborts if the cache's own device declines to write it."""
        for cache in (
            ("f8_e4m3", "f8_e4m3", "flash"),
            ("f8_e4m3", "f8_e4m3", "plain"),
            ("iq4_nl", "iq4_nl", "flash"),
        ):
            with self.subTest(cache):
                got, log = self.logits_after_a_shift("LOCKSTEP0", cache)
                want, _ = self.logits_after_a_shift("CPU", cache)
                self.assertLess(math.dist(got, want), 0.1 * math.hypot(*want))
                self.assertRegex(log, "lockstep: warning: declined (FLASH_ATTN_EXT|MUL_MAT)")


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_the_cases_that_only_it_can_build_pass_every_check(self):
        in_shards([*suite(), "--golden", GOLDEN_OPS, *choice_of(absent_from([OPS]))], ON_GPU)
