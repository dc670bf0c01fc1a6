"""Other GPUs than Hopper: the build's code for each, the self-check, and the routes that it picks."""

from __future__ import annotations

import os
import re
import unittest

import support

from probing import CASES, ON_GPU, faults, read_golden
from programs import GOLDEN_OPS, OPS
from toolkit.setup.build import OPTIONS

PTX = "compute_90"
ALL = f"75 80 86 90a 100f 120f {PTX}"
RELEASE = "75,80,86,90,100,120,ptx,87"
# Compute capability, KiB of shared memory, and how mma.sync and wgmma add.
T4 = "75,64,ampere"
H100 = "90,227,hopper,hopper"
INEXACT = ("one-bit-fewer", "no-subnormal-rows", "no-subnormal-columns")


class Architectures(unittest.TestCase):
    def choose(self, wanted, toolkit="13.0", options=(), smi="exit 9"):
        folder = support.scratch(self)
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
        (folder / "nvidia-smi").chmod(0o755)
        script = folder / "choose.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.18)\n"
            f'include("{support.ROOT}/cmake/architectures.cmake")\n'
            f'lockstep_choose_code("{wanted}" {toolkit} pairs flags)\n'
            'message("${flags} ${pairs}")\n'
        )
        return support.run(["cmake", *options, "-P", script], {"PATH": f"{folder}:{os.environ['PATH']}"})

    def codes(self, *arguments, **keywords):
        """What nvcc is asked for, which must be what the plugin is told."""
        said = self.choose(*arguments, **keywords).stderr
        codes = re.findall(r",code=(?:sm_)?(\w+)", said)
        told = ["90,LS_PTX" if code == PTX else "{0},{0}".format(code.rstrip("af")) for code in codes]
        self.assertEqual(re.findall(r"{(.*?)}", said), told, said)
        return " ".join(codes)

    def test_each_capability_gets_the_code_that_serves_it(self):
        for wanted, toolkit, codes in (
            ("all", "13.0", ALL),
            ("all", "12.8", f"75 80 86 90a 100 120 {PTX}"),
            ("all", "12.4", f"75 80 86 90a {PTX}"),
            ("86;89;87", "12.4", "86 87"),
            ("121, 103 110", "13.0", "120f 100f 110f"),
            ("110", "12.9", PTX),
            ("130", "13.0", PTX),
            ("80,ptx", "13.0", f"80 {PTX}"),
        ):
            with self.subTest(wanted, toolkit=toolkit):
                self.assertEqual(self.codes(wanted, toolkit), codes)

    def test_all_has_jetsons_code_on_arm(self):
        self.assertEqual(self.codes("all", options=["-DCMAKE_SYSTEM_PROCESSOR=aarch64"]), f"{ALL} 87 110f")

    def test_the_default_serves_the_gpus_in_sight_or_else_every_card(self):
        self.assertEqual(self.codes("native", smi="echo 8.9; echo 6.1; echo 12.1"), "86 120f")
        self.assertEqual(self.codes("native", smi="echo 6.1"), ALL)
        self.assertEqual(self.codes("native"), ALL)

    def test_the_scripts_build_for_one_card_if_none_is_in_sight(self):
        self.assertEqual(self.codes("native", options=OPTIONS), "90a")
        self.assertEqual(self.codes("native", options=OPTIONS, smi="echo 8.0"), "80")

    def test_what_cannot_be_built_is_named(self):
        for wanted in ("70", "8.6", "91"):
            result = self.choose(wanted)
            self.assertEqual(result.returncode, 1)
            self.assertIn(f'"{wanted}"', result.stderr)

    def test_the_docs_ask_for_the_toolkit_that_the_build_requires(self):
        [required] = re.findall(
            r"CUDAToolkit (\S+) REQUIRED", (support.ROOT / "cmake/plugin.cmake").read_text()
        )
        for page in ("README.md", "docs/guide/install.md", "cmake/install.cmake"):
            asked = re.findall(r"CUDA (?:toolkit )?([\d.]+) or later", (support.ROOT / page).read_text())
            self.assertEqual(set(asked), {required}, page)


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
            "86,99,ampere": "sm_86 sm_86",
            "87,163,ampere": "sm_87 sm_86",
            "89,99,ampere": "sm_86 sm_89",
            H100: "sm_90 sm_90",
            "100,227,hopper": "sm_100 sm_100",
            "103,227,hopper": "sm_100 sm_100",
            "120,99,hopper": "sm_120 sm_120",
            "121,99,hopper": "sm_120 sm_121",
        }.items():
            with self.subTest(card):
                self.assertEqual(self.route(card), route)
                self.assertRegex(self.verdict, "^passed")

    def test_a_card_with_no_binary_takes_the_ptx_if_it_passes(self):
        for card, built, table in (
            ("130,99,hopper", RELEASE, "sm_121"),
            ("110,227,hopper", RELEASE, "sm_100"),
            ("120,99,hopper", "90,ptx", "sm_120"),
            ("90,227,hopper", "ptx", "sm_89"),
        ):
            with self.subTest(card):
                self.assertEqual(self.route(card, built=built), f"{PTX} {table}")
                self.assertIn("passed for mma.sync; sm_90 PTX", self.verdict)
        self.assertEqual(self.route(H100, built="ptx,90"), "sm_90 sm_90")
        self.assertEqual(self.route("130,99,one-bit-fewer", warning="error: .* self-check"), "unused")

    def test_turing_without_tensor_cores_is_checked_and_called_slow(self):
        for name, is_slow in {
            "NVIDIA GeForce GTX 1660 SUPER": True,
            "NVIDIA T400 4GB": True,
            "Tesla T4": False,
            "Quadro RTX 4000": False,
        }.items():
            self.assertEqual(self.route(f"{T4},absent,{name}"), "sm_75 sm_75")
            self.assertEqual("lack of tensor cores" in self.verdict, is_slow, name)
        self.assertEqual(self.route("75,64,one-bit-fewer,absent,GTX 1650", warning="error: "), "unused")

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
            ("89,99", "87,ptx", "warning: .* sm_87, compute_90 only"),
            ("87,163", "80,86", "warning: .*-DLOCKSTEP_CUDA_ARCHITECTURES=87"),
            ("130,99", "90,120", "warning: .* 13.0 and is left out"),
            ("80,163", RELEASE, "error: LOCKSTEP0: cannot start: no such instruction"),
            ("90,227,hopper", RELEASE, "error: LOCKSTEP0: cannot start"),
        ):
            with self.subTest(card, built=built):
                self.assertEqual(self.route(card, built=built, warning=warning), "unused")

    def test_a_table_is_forced_only_where_it_can_run(self):
        self.assertEqual(self.route(H100, LOCKSTEP_TILES="sm_75"), "sm_90 sm_75")
        for card, table, lacks, own in (
            (T4, "sm_86", "more shared memory", "sm_75"),
            ("75,99,ampere", "sm_86", "cp.async", "sm_75"),
            ("89,99,ampere", "sm_120", "TMA", "sm_89"),
            ("100,227,hopper", "sm_90", "Hopper's own", "sm_100"),
        ):
            warning = f"warning: LOCKSTEP0 cannot run LOCKSTEP_TILES={table}, which needs {lacks}"
            self.assertEqual(self.route(card, LOCKSTEP_TILES=table, warning=warning).split()[1], own)


class Planning(unittest.TestCase):
    def test_only_hoppers_table_takes_attention_with_wgmma(self):
        case = [OPS, "--once", "--op", "FLASH_ATTN_EXT", "--case", "draft/+d128+/q16/"]
        for table in ("sm_75", "sm_90", "sm_121"):
            knobs = {"LOCKSTEP_DEVICE": "reference", "LOCKSTEP_TILES": table, "LOCKSTEP_LOG": "plan"}
            self.assertEqual("attention, tile wgmma" in support.succeed(case, knobs).stderr, table == "sm_90")


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_the_doctor_shows_the_check(self):
        doctor = [support.LOCKSTEP, "doctor", "--host", support.HOST]
        self.assertIn(" self-check: passed for mma.sync", support.succeed(doctor).stdout)

    def test_turings_route_gives_the_recorded_hashes(self):
        suite = [OPS, "--once", "--golden", GOLDEN_OPS, "--size", "small", "--op", "FLASH_ATTN_EXT,FUSED"]
        for more, guard in (([], "off"), (["--processors", 1], "after")):
            with self.subTest(guard=guard):
                support.succeed(suite + more, {**ON_GPU, "LOCKSTEP_TILES": "sm_75", "LOCKSTEP_GUARD": guard})

    def test_a_model_keeps_its_hash_on_another_cards_route(self):
        case = next(case for case in CASES if case.depth)
        report, entry = case.observe({**ON_GPU, "LOCKSTEP_TILES": "sm_86"})
        self.assertEqual(faults(report), [])
        self.assertEqual(entry["hash"], read_golden()["models"][case.name]["hash"])
