"""That tools/accuracy measures what it says, and that the plugin keeps its bounds on a cut of SmolLM2."""

import math
import re
import shlex
import unittest

import numpy as np

from support import BUILD, HOST, MODELS, ROOT, run, smollm2

from stand_ins import stand_in_program
from toolkit.bench.divergence import Divergence

CUT = ["--layers", 2, "--vocabulary", 2048, "--tokens", 64, "--text", ROOT / "LICENSE"]
ACCURACY = [ROOT / "tools" / "accuracy", "--host", HOST, "--build", BUILD, "--models", MODELS, *CUT]


class Accuracy(unittest.TestCase):
    def measure(self, *arguments):
        """The status, and for each type what the format, the CPU backend, the plugin and the cache cost."""
        smollm2("q8_0", 4, 2048)  # skips the test if the checkpoint cannot be had
        result = run([*ACCURACY, *arguments])
        rows = [(line.split()[0], re.findall(r"([\d,]+) ±", line)) for line in result.stdout.splitlines()[2:]]
        self.assertTrue(rows, result.stderr)
        return result.returncode, {name: [int(n.replace(",", "")) for n in means] for name, means in rows}

    def test_the_plugin_keeps_its_bounds(self):
        status, costs = self.measure("f16", "q8_0", "q6_k")
        self.assertEqual((status, list(costs)), (0, ["f16", "q8_0", "q6_k"]), costs)
        self.assertGreater(costs["q8_0"][1], 100)
        self.assertLess(costs["q8_0"][3], costs["q8_0"][2])
        # Q6_K needs a padded model, which would cost far more than this if its function had changed.
        self.assertLess(costs["q6_k"][0], 40 * costs["q8_0"][0])

    def test_outliers_keep_the_function_and_trouble_only_the_cpu_backend(self):
        status, costs = self.measure("f16", "q8_0", "--outliers", 1000)
        self.assertEqual((status, costs["f16"][0]), (0, 0), costs)
        self.assertGreater(costs["q8_0"][1], 50_000)

    def test_a_format_with_a_minimum_survives_unread_outliers(self):
        status, costs = self.measure("f16", "q4_k", "--outliers", 1000, "--unread")
        self.assertEqual((status, costs["f16"][0]), (0, 0), costs)
        _, plain = self.measure("q4_k")
        self.assertLess(costs["q4_k"][0], 2 * plain["q4_k"][0])
        self.assertGreater(costs["q4_k"][1], 20 * plain["q4_k"][1])

    def test_large_columns_of_float_weights_keep_the_function(self):
        status, costs = self.measure("f16", "bf16", "--outliers", 0.001)
        self.assertEqual(status, 0, costs)

    def test_the_cpu_backend_in_place_of_the_plugin_fails(self):
        script = f'exec {shlex.quote(str(BUILD / "lockstep-logits"))} "$1" "$2" "$3" "$4" "$5" f32'
        status, costs = self.measure("q8_0", "--build", stand_in_program(self, "lockstep-logits", script))
        self.assertEqual((status, costs["q8_0"][1]), (1, costs["q8_0"][2]))

    def test_the_divergence_of_two_coins(self):
        fair, loaded = [7.0, 7.0], [0, math.log(3)]
        found = Divergence.between(np.array([fair, fair]), np.array([loaded, fair]))
        half = 1e6 * math.log(4 / 3) / 4
        self.assertAlmostEqual(found.mean, half)
        self.assertAlmostEqual(found.standard_error, half)

    def test_bad_arguments_are_named(self):
        for arguments, message in (
            (["q4_k_m"], "unknown type q4_k_m"),
            (["--outliers", "nan"], "a positive number"),
            (["--text", "absent.txt"], "there is no text"),
            (["--build", ROOT], "has no lockstep-logits"),
        ):
            with self.subTest(message):
                result = run([*ACCURACY, *arguments])
                self.assertNotEqual(result.returncode, 0)
                self.assertIn(message, result.stderr)
