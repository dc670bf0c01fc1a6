"""LOCKSTEP_GUARD exposes planted stray accesses, finds none in the kernels, and changes no result."""

from __future__ import annotations

import math
import re
import shutil
import signal
import unittest

import support

from programs import CONTEXT, SCENARIOS, hashes

MODES = ("after", "before", "exact", "nan")
SOUND = "  the sound graph ran\n"

# Each planted overrun: the mode that catches it, and the op that commits it.
OVERRUNS = {
    "read-past-end": ("after", "ADD"),
    "write-past-end": ("after", "ADD"),
    "weights-past-end": ("after", "MUL_MAT"),
    "scratch-past-end": ("after", "MUL_MAT"),
    "read-before-start": ("before", "ADD"),
    "write-before-start": ("before", "ADD"),
    "scratch-before-start": ("before", "MUL_MAT"),
}
# The other scenarios: the mode in which each holds, and one in which it must fail.
PROPERTIES = {
    "unwritten": ("nan", "before"),
    "scratch-unwritten": ("nan", "before"),
    "scratch-at-end": ("after", "before"),
    "scratch-at-start": ("before", "after"),
    "exact-sizes": ("exact", "nan"),
}


# Cases of every kernel, with sizes that fill no tile.
SLICE = (
    "/m17/k256/n5/,/m19/k96/n70/,hadamard/128x5/,norm-gain-alone/+/n1/,d40-40/h2-1/q13/,31x5/f32-mask/,"
    "f32/9x3/,64x9x3/adjacent/,/n5/i32/,f16/33x5x3x2/"
)


class OnAnyDevice:
    device: str

    def env(self, mode):
        return {"LOCKSTEP_DEVICE": self.device, "LOCKSTEP_GUARD": mode}

    def test_each_mode_lays_out_memory_as_it_says(self):
        for scenario, (mode, _) in PROPERTIES.items():
            with self.subTest(scenario):
                result = support.succeed([SCENARIOS, scenario], self.env(mode))
                self.assertIn(f"ok {scenario}\n", result.stdout)

    def test_copies_and_errors_work_in_every_mode(self):
        copies = ["device", "buffers", "async", "between"]
        scenarios = [*copies, "empty", "out-of-memory", "bad-indices"]
        for mode in MODES:
            with self.subTest(mode):
                log = support.succeed([SCENARIOS, *scenarios], self.env(mode)).stderr
                refusals = re.findall(r"error: \w+: cannot allocate (.*): out of memory$", log, re.M)
                self.assertEqual(["LOCKSTEP_GUARD" in text for text in refusals], [mode in MODES[:2]] * 2)

    def test_no_mode_changes_a_models_logits(self):
        file = support.scratch(self) / "logits"
        model = support.tiny_model("1b", "q4_k_m")
        command = [CONTEXT, support.PLUGIN, "LOCKSTEP0", model, "q8_0", "f16", "flash", file]

        def logits(mode):
            support.succeed(command, self.env(mode))
            return file.read_bytes()

        unguarded = logits("off")
        self.assertTrue(all(map(math.isfinite, memoryview(unguarded).cast("f"))) and any(unguarded))
        self.assertEqual([mode for mode in MODES if logits(mode) != unguarded], [])

    def assert_suite_is_clean(self, *selection):
        unguarded = hashes(selection, self.env("off"))
        self.assertLessEqual({"MUL_MAT", "FLASH_ATTN_EXT", "FUSED"}, {line.split()[0] for line in unguarded})
        for mode in MODES:
            with self.subTest(mode):
                self.assertEqual(hashes(selection, self.env(mode)), unguarded)


class OnReference(OnAnyDevice, unittest.TestCase):
    device = "reference"

    def test_every_scenario_of_the_guards_is_played(self):
        listed = re.search(r"^guards: (.*)$", support.succeed([SCENARIOS, "--help"]).stdout, re.M)[1]
        self.assertEqual(set(listed.split()), {*OVERRUNS, *PROPERTIES})

    def test_an_overrun_ends_the_process(self):
        for scenario, (mode, _) in OVERRUNS.items():
            with self.subTest(scenario):
                result = support.run([SCENARIOS, scenario], self.env(mode))
                self.assertEqual((result.returncode, result.stdout), (-signal.SIGSEGV, SOUND))

    def test_each_scenario_fails_in_the_wrong_mode(self):
        # With the fence on its other side, a tensor's overrun lands in the spare part of a page. With no
        # guard it would land in the heap, and nothing could be said of the outcome.
        other_side = {"after": "before", "before": "after"}
        wrong = {name: other_side[mode] for name, (mode, _) in OVERRUNS.items() if "scratch" not in name}
        wrong.update({scenario: mode for scenario, (_, mode) in PROPERTIES.items()})
        for scenario, mode in wrong.items():
            with self.subTest(scenario):
                result = support.run([SCENARIOS, scenario], self.env(mode))
                self.assertEqual(result.returncode, 1, result.stdout)
                self.assertIn(f"\nFAIL {scenario}\n", result.stdout)

    def test_a_slice_of_the_op_suite_gives_the_same_bits_in_every_mode(self):
        self.assert_suite_is_clean("--case", SLICE)


@support.needs_gpu
class OnGpu(OnAnyDevice, unittest.TestCase):
    device = "cuda"

    def test_an_overrun_is_an_error_that_names_the_op(self):
        for scenario, (mode, op) in OVERRUNS.items():
            with self.subTest(scenario):
                result = support.succeed([SCENARIOS, scenario], self.env(mode))
                self.assertEqual(result.stdout, f"{SOUND}ok {scenario}\n")
                self.assertRegex(result.stderr, f'error: LOCKSTEP0: {op} "stray" .*illegal memory access')

    @unittest.skipUnless(shutil.which("compute-sanitizer"), "no compute-sanitizer")
    def test_exact_sizes_let_the_sanitizer_see_a_stray_read(self):
        for tool, scenario, report in (
            ("memcheck", "read-past-end", "Invalid __global__ read"),
            ("initcheck", "unwritten", "Uninitialized __global__ memory read"),
        ):
            with self.subTest(tool):
                result = support.run(
                    ["compute-sanitizer", "--tool", tool, SCENARIOS, scenario], self.env("exact")
                )
                sound, _, planted = result.stdout.partition(SOUND)
                self.assertNotIn(report, sound)
                self.assertIn(report, planted, result.stdout + result.stderr)

    def test_the_op_suite_gives_the_same_bits_in_every_mode(self):
        self.assert_suite_is_clean()
