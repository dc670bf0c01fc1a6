"""Other GPUs than Hopper: the build's code for each, the self-check, and the routes that it picks."""

from __future__ import annotations

import re
import unittest

import support

from probing import CASES, ON_GPU, faults, read_golden
from programs import GOLDEN_OPS, OPS

RELEASE = "75,80,90,100,120"
# Compute capability, KiB of shared memory, and how mma.sync and wgmma add.
T4 = "75,64,ampere"
H100 = "90,227,hopper,hopper"
INEXACT = ("one-bit-fewer", "no-subnormal-rows", "no-subnormal-columns")


class Architectures(unittest.TestCase):
    def choose(self, wanted, toolkit="13.0"):
        script = support.scratch(self) / "choose.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.18)\n"
            f'include("{support.ROOT}/cmake/architectures.cmake")\n'
            f'lockstep_choose_code("{wanted}" {toolkit} pairs flags)\n'
            'message("${flags}")\n'
        )
        return support.run(["cmake", "-P", script])

    def test_each_capability_gets_the_code_that_serves_it(self):
        for wanted, toolkit, codes in (
            ("all", "13.0", "75 80 90a 100f 120f"),
            ("all", "12.8", "75 80 90a 100 120"),
            ("86;89;87", "12.4", "80 87"),
            ("121, 103 110", "13.0", "120f 100f 110f"),
        ):
            with self.subTest(wanted, toolkit=toolkit):
                result = self.choose(wanted, toolkit)
                self.assertEqual(re.findall(r"code=sm_(\w+)", result.stderr), codes.split(), result.stderr)

    def test_what_cannot_be_built_is_named(self):
        for wanted, toolkit, cause in (
            ("70", "13.0", '"70"'),
            ("8.6", "13.0", '"8.6"'),
            ("all", "12.6", "12.8"),
        ):
            result = self.choose(wanted, toolkit)
            self.assertEqual(result.returncode, 1)
            self.assertIn(cause, result.stderr)


class MockCards(unittest.TestCase):
    def route(self, *cards, built=RELEASE, warning=None, **knobs):
        """Of the last card: its code and its tiles."""
        result = support.succeed([support.BUILD / "lockstep-cards", built, *cards], knobs)
        self.assertRegex(result.stderr, rf"\Alockstep: {warning}.*\n\Z" if warning else r"\A\Z")
        route, _, self.verdict = result.stdout.splitlines()[-1].partition(": ")
        return route

    def test_each_known_card_passes_and_gets_its_tiles(self):
        for card, route in {
            T4: "sm_75 sm_75",
            "80,163,ampere": "sm_80 sm_80",
            "86,99,ampere": "sm_80 sm_86",
            "89,99,ampere": "sm_80 sm_89",
            H100: "sm_90 sm_90",
            "100,227,hopper": "sm_100 sm_100",
            "103,227,hopper": "sm_100 sm_100",
            "120,99,hopper": "sm_120 sm_120",
            "121,99,hopper": "sm_120 sm_121",
        }.items():
            with self.subTest(card):
                self.assertEqual(self.route(card), route)
                self.assertRegex(self.verdict, "^passed")

    def test_a_card_whose_integer_sums_are_not_exact_is_refused(self):
        for cores in INEXACT:
            for card, instruction in ((f"80,163,{cores}", "mma.sync"), (f"90,227,hopper,{cores}", "wgmma")):
                with self.subTest(card):
                    error = f"error: LOCKSTEP0 failed its self-check .* {instruction} are not exact"
                    self.assertEqual(self.route(card, warning=error), "unused")

    def test_a_card_that_cannot_be_used_says_why(self):
        for card, built, warning in (
            ("70,96", RELEASE, "warning: .* 7.0 and is left out: Lockstep needs 7.5"),
            ("89,99", "75,90", "warning: .* sm_75, sm_90 only. .*-DLOCKSTEP_CUDA_ARCHITECTURES=89"),
            ("80,163", "87", "warning: .* sm_87 only"),
            ("130,99", RELEASE, "warning: .* 13.0 and is left out"),
            ("80,163", RELEASE, "error: LOCKSTEP0: cannot start: no such instruction"),
            ("90,227,hopper", RELEASE, "error: LOCKSTEP0: cannot start"),
        ):
            with self.subTest(card, built=built):
                self.assertEqual(self.route(card, built=built, warning=warning), "unused")

    def test_a_table_is_forced_only_where_it_can_run(self):
        self.assertEqual(self.route(H100, LOCKSTEP_TILES="sm_75"), "sm_90 sm_75")
        for card, table, own in ((T4, "sm_86", "sm_75"), ("100,227,hopper", "sm_90", "sm_100")):
            warning = f"warning: LOCKSTEP0 cannot run LOCKSTEP_TILES={table}"
            self.assertEqual(self.route(card, LOCKSTEP_TILES=table, warning=warning).split()[1], own)


class Planning(unittest.TestCase):
    def test_every_table_but_hoppers_takes_the_sm80_attention(self):
        case = [OPS, "--once", "--op", "FLASH_ATTN_EXT", "--case", "draft/+d64+/q3/"]
        for table in ("sm_75", "sm_90", "sm_121"):
            knobs = {"LOCKSTEP_DEVICE": "reference", "LOCKSTEP_TILES": table, "LOCKSTEP_LOG": "plan"}
            self.assertEqual("attention, sm80" in support.succeed(case, knobs).stderr, table != "sm_90")


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_the_doctor_shows_the_check(self):
        doctor = [support.LOCKSTEP, "doctor", "--host", support.HOST]
        self.assertIn(" self-check: passed for mma.sync", support.succeed(doctor).stdout)

    def test_the_sm80_kernels_give_the_recorded_hashes(self):
        suite = [OPS, "--once", "--golden", GOLDEN_OPS, "--size", "small", "--op", "FLASH_ATTN_EXT,FUSED"]
        for more, guard in (([], "off"), (["--processors", 1], "after")):
            with self.subTest(guard=guard):
                support.succeed(suite + more, {**ON_GPU, "LOCKSTEP_TILES": "sm_75", "LOCKSTEP_GUARD": guard})

    def test_a_model_keeps_its_hash_on_the_sm80_kernels(self):
        case = next(case for case in CASES if case.depth)
        report, entry = case.observe({**ON_GPU, "LOCKSTEP_TILES": "sm_86"})
        self.assertEqual(faults(report), [])
        self.assertEqual(entry["hash"], read_golden()["models"][case.name]["hash"])
