"""A fault that is planted in the plugin trips the check that is meant for it, and none that it should not."""

import re
import unittest

import support

OPS = support.BUILD / "lockstep-ops"
ON_REFERENCE = {"LOCKSTEP_DEVICE": "reference"}
ATTENTION = ["--op", "FLASH_ATTN_EXT", "--case", "draft/+d64+/q3/"]
FUSED = ["--op", "FUSED", "--case", "norm-gain-swiglu/q4_K-q4_K/+/n13/"]


class Faults(unittest.TestCase):
    def failed_checks(self, *arguments):
        result = support.run([OPS, *arguments], ON_REFERENCE)
        self.assertRegex(result.stdout, r"\n0 of \d+ cases passed\n$")
        return set(re.findall(r"^FAIL \S+ \S+: (.*)", result.stdout, re.M))

    def test_a_fault_in_the_low_bits_is_seen_by_one_check_alone(self):
        """So each of these checks catches what all the others miss."""
        for checks, cases in (("order repeat reference", ATTENTION), ("fusion allocator guard", FUSED)):
            for check in checks.split():
                with self.subTest(check):
                    self.assertEqual(self.failed_checks("--plant", check, *cases), {check})

    def test_a_result_that_depends_on_the_batch_is_seen_by_the_twins_of_one_token(self):
        """One of attention's twins for the order of cells has a single token too."""
        self.assertEqual(self.failed_checks("--plant", "alone", *ATTENTION), {"alone order"})

    def test_perf_mode_times_neither_a_failed_graph_nor_a_wrong_result(self):
        arguments = ["perf", "--op", "RMS_NORM", "--case", "f32/4096x1/", "--peer", support.PLUGIN]
        for check in ("run", "oracle"):
            with self.subTest(check):
                self.assertEqual(self.failed_checks(*arguments, "--plant", check), {check})
