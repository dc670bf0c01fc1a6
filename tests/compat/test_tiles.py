"""The tile tables: every shape can be launched, and on a GPU the choice of tiles changes no bit."""

import re
import unittest

import support

from probing import ON_GPU
from programs import OPS

TILES = support.BUILD / "lockstep-tiles"
LAUNCHES = support.BUILD / "lockstep-launches"


class Audit(unittest.TestCase):
    def test_every_shape_launches_and_every_row_is_reached_and_tested(self):
        result = support.run([TILES])
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def test_each_check_catches_its_fault(self):
        checks = support.run([TILES, "--plant", "?"]).stderr.split("choose from:")[1].split()
        self.assertIn("shared-memory", checks)
        for check in checks:
            with self.subTest(check):
                result = support.run([TILES, "--plant", check])
                self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
                self.assertIn(f"\nFAIL {check}\n", result.stdout)


@unittest.skipUnless(LAUNCHES.is_file(), "no nvcc")
class Launches(unittest.TestCase):
    def test_some_case_launches_every_kernel(self):
        self.assertRegex(support.succeed([LAUNCHES]).stdout, r"\d{3} are launched, .* 0 are missed")

    def test_it_notices_cases_that_are_gone(self):
        result = support.run([LAUNCHES, "--plant"])
        self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
        self.assertRegex(result.stdout, "FAIL no case launches .*decode_kernel")

    def test_the_cases_that_it_lists_are_those_of_the_table(self):
        def planned(table):
            cases = support.succeed([LAUNCHES, "kernels", table, 132]).stdout.strip()
            accepted = support.succeed([OPS, "support", "--size", "small,large", "--case", cases]).stdout
            return set(re.findall(r"^accepted FLASH_ATTN_EXT (\S+)", accepted, re.M))

        hopper, turing = planned("sm_90"), planned("sm_75")
        self.assertTrue(any("/q47/" in case for case in hopper - turing), hopper)


@support.needs_gpu
class FewerSms(unittest.TestCase):
    """A whole GPU gives nearly all of the small cases to its smallest tiles. A part of one does not."""

    def test_other_tiles_and_split_k_give_the_reference_devices_bits(self):
        for sms in (1, 7):
            with self.subTest(sms=sms):
                arguments = ["--size", "small", "--op", "FLASH_ATTN_EXT,MUL_MAT,FUSED"]
                result = support.run([OPS, *arguments, "--processors", sms], ON_GPU, timeout=900)
                self.assertEqual(result.returncode, 0, result.stdout + result.stderr)

    def test_a_persistent_kernel_ends_when_some_of_its_blocks_cannot_start(self):
        arguments = ["--size", "small", "--op", "FUSED", "--case", "expert-block/+/n5/"]
        support.succeed([OPS, *arguments, "--processors", 400], ON_GPU)

    def test_the_count_reaches_the_planner(self):
        case = [OPS, "--op", "FLASH_ATTN_EXT", "--case", "draft/f16+/kv1061/"]
        logs = [
            support.succeed(case + more, {**ON_GPU, "LOCKSTEP_LOG": "plan"}).stderr
            for more in ([], ["--processors", 1])
        ]
        whole, part = (int(re.search(r"(\d+) bytes of scratch", log)[1]) for log in logs)
        self.assertGreater(whole, part)
