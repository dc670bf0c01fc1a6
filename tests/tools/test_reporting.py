"""The counts of tests/run, on planted tests of every outcome."""

import os
import re
import sys
import unittest

from support import ROOT, run, scratch, succeed

import reporting

SEARCHED = os.pathsep.join(sys.path)
DRIVER = """
import pathlib, sys, settings, reporting
directory, allowed, *filters = sys.argv[1:]
sys.exit(reporting.run_tests(reporting.choose(pathlib.Path(directory), filters), 1, allowed.splitlines()))
"""

PLANTED = """
import os, unittest

class Fine(unittest.TestCase):
    def test_passes(self): print("chatter")
    @unittest.skip("no GPU")
    def test_skipped(self): pass

class Broken(unittest.TestCase):
    def test_fails(self): self.fail("planted failure")
    def test_raises(self): raise OSError
    def test_two_subtests_fail(self):
        for n in range(3):
            with self.subTest(n): self.assertEqual(n, 0)

class Partial(unittest.TestCase):
    def test_one_subtest_is_skipped(self):
        with self.subTest(0): pass
        with self.subTest(1): self.skipTest("no model")
        with self.subTest(2): pass

class NoFixture(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise OSError
    def test_one(self): pass
    def test_two(self): pass

class Crash(unittest.TestCase):
    def test_kills_its_process(self): os._exit(0)
    def test_never_runs(self): pass
"""


class Counts(unittest.TestCase):
    def lines(self, *filters, source=PLANTED, allowed="*"):
        directory = scratch(self)
        (directory / "test_planted.py").write_text(source)
        result = run([sys.executable, "-c", DRIVER, directory, allowed, *filters], {"PYTHONPATH": SEARCHED})
        *lines, counts = result.stdout.strip().splitlines() or [result.stderr]
        self.assertEqual(result.returncode, int(" 0 failed" not in counts), result.stdout + result.stderr)
        self.output = result.stdout
        verdicts = [line for line in lines if re.match(r"\w+ +[\d.]+s  ", line)]
        return [re.sub(r" +[\d.]+s  test_planted.", " ", line) for line in verdicts], counts

    def test_each_outcome_is_counted_once(self):
        lines, counts = self.lines("Fine", "Broken", "Partial", "NoFixture")
        self.assertEqual(counts, "1 passed, 5 failed, 2 skipped")
        self.assertCountEqual(
            lines,
            [
                "passed Fine.test_passes",
                "skipped Fine.test_skipped (no GPU)",
                "failed Broken.test_fails",
                "failed Broken.test_raises",
                "failed Broken.test_two_subtests_fail",
                "skipped Partial.test_one_subtest_is_skipped (no model)",
                "failed NoFixture.test_one",
                "failed NoFixture.test_two",
            ],
        )
        self.assertIn("planted failure", self.output)
        self.assertIn("1 != 0", self.output)

    def test_a_worker_that_dies_fails_its_test_and_those_that_it_leaves(self):
        self.assertEqual(self.lines("Crash")[1], "0 passed, 2 failed, 0 skipped")

    def test_a_file_that_does_not_load_fails_whatever_the_filter(self):
        _, counts = self.lines("Fine", source="import nothing_at_all")
        self.assertEqual(counts, "0 passed, 1 failed, 0 skipped")
        self.assertIn("No module named 'nothing_at_all'", self.output)

    def test_ci_allows_a_skip_for_want_of_a_gpu_and_not_of_a_model(self):
        lines, counts = self.lines("Fine", "Partial", allowed=(ROOT / ".ci/allowed-skips").read_text())
        self.assertEqual(counts, "1 passed, 1 failed, 1 skipped")
        self.assertRegex(min(lines), r"^failed Partial.* not allowed: no model")

    def test_a_run_of_no_test_is_an_error(self):
        self.assertIn("no test has 'Absent' in its name", self.lines("Fine", "Absent")[1])
        self.assertIn("pytest found no test", self.lines(source="")[1])

    def test_the_longest_classes_come_first(self):
        script = "import settings, reporting; print(*reporting.choose(settings.TESTS, []).tests, sep='\\n')"
        tests = succeed([sys.executable, "-c", script], {"PYTHONPATH": SEARCHED}).stdout.strip().splitlines()
        classes = tuple(dict.fromkeys(reporting.dotted(test).rpartition(".")[0] for test in tests))
        self.assertEqual(classes[: len(reporting.LONGEST)], reporting.LONGEST)
