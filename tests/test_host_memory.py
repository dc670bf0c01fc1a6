"""Weights left in host memory are computed by the plugin, and so give the bits of a full offload."""

import unittest

from support import HOST, LOCKSTEP, has_blas, needs_gpu, succeed, tiny_model

from probing import faults, probe, score, tokens
from serving import SEEDED, Server, steps

LINES = [tokens(0, 40), tokens(1, 3)]


class Experts(unittest.TestCase):
    def test_they_give_the_same_scores_at_any_width(self):
        model = tiny_model("30b", "q4_k_m", layers=1)
        expected = score(model, LINES)
        for batch in (1, 512):
            self.assertEqual(score(model, LINES, "--cpu-moe", "--batch", batch), expected, batch)
        self.assertNotEqual(score(model, LINES, "--cpu-moe", "--device", "CPU"), expected)

    @needs_gpu
    def test_they_give_the_same_hash(self):
        for model in (tiny_model("30b", "q4_k_m"), tiny_model("gpt-oss", "mxfp4")):
            report = probe(model, "--cpu-moe")
            self.assertEqual((faults(report), report["hash"]), ([], probe(model)["hash"]))


class DenseWeights(unittest.TestCase):
    def test_they_give_the_same_probabilities(self):
        def served(*flags):
            # F32 weights pass on a change in the last bit, which others may round away.
            return steps(Server(self, tiny_model("1b", "f32"), *flags).complete(LINES[0], **SEEDED))

        # The host offers the plugin only what its CPU backend would get, and BLAS claims wide batches.
        moved = ("-ot", "blk=CPU,output=CPU", "-ub", 31 if has_blas() else 512)
        expected = served()
        self.assertEqual(served(*moved), expected)
        self.assertNotEqual(served(*moved, "--no-op-offload"), expected)


class WholeLayers(unittest.TestCase):
    def test_the_probe_shows_that_the_host_keeps_their_norms(self):
        report = probe(tiny_model("1b", "f32"), "--gpu-layers", 1)  # the output head
        self.assertIn("RMS_NORM", [node["op"] for node in report["off_device"]])
        self.assertFalse(report["pass"])

    def test_score_warns_of_work_off_the_device_once(self):
        argv = [LOCKSTEP, "score", "--host", HOST, tiny_model("1b", "q8_0")]
        self.assertEqual(succeed([*argv, "--gpu-layers", 1]).stderr.count("runs off the device"), 1)
        self.assertNotIn("warning", succeed(argv).stderr)
