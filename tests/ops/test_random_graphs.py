"""Whatever the plugin accepts of a random graph, it computes correctly."""

import re
import unittest

import support

from probing import ON_GPU
from programs import GRAPHS

REFERENCE = {"LOCKSTEP_DEVICE": "reference", "LOCKSTEP_THREADS": 1}


class OnReference(unittest.TestCase):
    def test_graphs_of_every_kind_pass_and_reach_the_fusions(self):
        result = support.succeed([GRAPHS, "--count", 2000], {**REFERENCE, "LOCKSTEP_LOG": "plan"})
        self.assertIn("2000 of 2000 graphs passed", result.stdout)
        census = re.search(r"^\d+ nodes.*", result.stdout, re.M)[0]
        counts = {kind: int(count) for count, kind in re.findall(r"(\d+) ([a-z ]+)", census)}
        for kind in ("strided", "broadcast", "in place", "empty", "from empty"):
            self.assertGreater(counts[kind], 100, kind)
        self.assertLess(counts["unjudged"], counts["nodes"] / 20)
        fused = set(re.findall(r"kernel (\w+) \(fused\)", result.stderr))
        self.assertLessEqual({"matmul", "norm", "rope", "route"}, fused)

    def test_each_check_catches_its_fault(self):
        for check in ("oracle", "repeat", "fusion", "allocator", "guard", "input", "reference"):
            with self.subTest(check):
                result = support.run([GRAPHS, "--plant", check, "--count", 10], REFERENCE)
                self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
                self.assertGreaterEqual(result.stdout.count(f"\n  {check}: "), 8, result.stdout)

    def test_a_seed_gives_its_graph_alone_and_among_others(self):
        def hashes(first, count):
            output = support.succeed([GRAPHS, "-v", "--first", first, "--count", count], REFERENCE).stdout
            return re.findall(r"^ok seed \d+ (\w+)", output, re.M)

        together = hashes(5, 3)
        self.assertEqual(len(set(together)), 3)
        self.assertEqual(hashes(7, 1), together[2:])


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_they_pass_and_equal_the_reference_device(self):
        support.succeed([GRAPHS, "--count", 3000], {**ON_GPU, "LOCKSTEP_THREADS": 2})
