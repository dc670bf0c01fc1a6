"""BATCH_INVARIANT=0 alone selects the online softmax. It is held to float64, and every tool tells of it."""

from __future__ import annotations

import json
import re
import unittest
from collections.abc import Mapping
from itertools import product

import support

from launching import Handed, model, run
from probing import ON_GPU, ON_REFERENCE, probe
from programs import GOLDEN_OPS, OPS, TABLES, in_shards

OFF = {"BATCH_INVARIANT": 0}
WARNING = "warning: BATCH_INVARIANT is off"
ATTENTION = [OPS, "--op", "FLASH_ATTN_EXT"]
ONE_CASE = [*ATTENTION, "--case", "online/+d128+/q7/"]


def online(argv: list[object], env: Mapping[str, object]) -> set[bool]:
    """Whether the plans of attention have the online softmax. The CPU logs those of a GPU with one SM."""
    log = support.succeed(argv, {**ON_REFERENCE, "LOCKSTEP_THREADS": 1, "LOCKSTEP_LOG": "plan", **env}).stderr
    return {"online" in tile for tile in re.findall(r"kernel attention, ([^,]*)", log)}


class Plans(unittest.TestCase):
    def test_only_the_knob_selects_the_online_softmax(self):
        cases = [*ATTENTION, "--once", "--case", "online/+d64,online/+d128"]
        for table in TABLES:
            with self.subTest(table):
                self.assertEqual(online(cases, {"LOCKSTEP_TILES": table}), {False})
                self.assertEqual(online(cases, {"LOCKSTEP_TILES": table, **OFF}), {True})

    def test_a_model_gets_it_only_with_the_knob_off(self):
        line = support.scratch(self) / "line"
        line.write_text(json.dumps([300] * 70))
        score = [support.LOCKSTEP, "score", "--host", support.HOST, model("1b"), line]
        self.assertEqual(online(score, {}), {False})
        self.assertEqual(online(score, OFF), {True})


class OpSuite(unittest.TestCase):
    def planted(self, check, env):
        result = support.run([*ONE_CASE, "--plant", check], {**ON_REFERENCE, **env})
        return re.findall(r"^FAIL \S+ \S+: (.*)$", result.stdout, re.M), result.returncode

    def test_other_bits_pass_only_with_the_knob_off(self):
        for check in ("alone", "order", "reference"):
            with self.subTest(check):
                self.assertEqual(self.planted(check, OFF), ([], 0))
                self.assertEqual(self.planted(check, {})[1], 1)

    def test_a_wrong_element_or_a_race_still_fails(self):
        for check in ("oracle", "repeat"):
            with self.subTest(check):
                self.assertEqual(self.planted(check, OFF), ([check], 1))

    def test_no_hash_is_compared_or_recorded(self):
        for flags in (["--golden", GOLDEN_OPS], ["--record", support.scratch(self) / "ops.txt"]):
            result = support.run([*ONE_CASE, *flags], OFF)
            self.assertEqual(result.returncode, 2)
            self.assertIn("need BATCH_INVARIANT on", result.stderr)


class Tools(unittest.TestCase):
    def test_the_cpu_stays_exact_and_the_report_names_the_knob(self):
        small = support.tiny_model("1b", "q8_0", layers=1)
        usual, off = (probe(small, env={**ON_REFERENCE, **env}) for env in ({}, OFF))
        self.assertEqual((off["pass"], off["hash"]), (True, usual["hash"]))
        self.assertEqual((off["batch_invariant"], "batch_invariant" in usual), (False, False))

    def test_a_pass_does_not_vouch_for_a_gpu(self):
        small = support.tiny_model("1b", "q8_0", layers=1)
        command = [support.LOCKSTEP, "probe", "--quick", "--host", support.HOST, small]
        self.assertRegex(
            support.succeed(command, {**ON_REFERENCE, **OFF}).stdout, "PASS.*BATCH_INVARIANT is off"
        )

    def test_score_warns_once(self):
        result = support.succeed([support.LOCKSTEP, "score", "--host", support.HOST, model("1b")], OFF)
        self.assertEqual(result.stderr.count(WARNING), 1)

    def test_a_server_claims_no_numerics_version(self):
        handed = Handed(self, "llama-server", "-m", model("1b"), **OFF)
        self.assertEqual(handed.variables["LLAMA_ARG_TAGS"], "lockstep")

    def test_strict_refuses(self):
        result = run("--strict", "--", support.HOST / "bin/llama-completion", "-m", model("1b"), **OFF)
        self.assertEqual(result.returncode, 2)
        self.assertIn(WARNING, result.stderr)


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_attention_is_near_float64(self):
        in_shards(ATTENTION, {**ON_GPU, **OFF})

    def test_so_is_every_tile_whole_and_split(self):
        """A whole GPU gives many of these cases to the exact kernels. A part of one does not."""
        for table, sms in product(({}, {"LOCKSTEP_TILES": "sm_75"}, {"LOCKSTEP_TILES": "sm_86"}), (1, 7)):
            with self.subTest(sms=sms, **table):
                in_shards([*ATTENTION, "--case", "online/", "--processors", sms], {**ON_GPU, **OFF, **table})

    def test_the_probe_fails_at_attention(self):
        report = probe(model("1b"), "--depth", 4096, env={**ON_GPU, **OFF})
        self.assertFalse(report["pass"])
        self.assertEqual(report["divergence"]["node"]["op"], "FLASH_ATTN_EXT")
