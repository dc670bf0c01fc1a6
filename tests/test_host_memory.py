"""Weights left in host memory are computed by the plugin, and so give the bits of a full offload."""

import unittest

from support import HOST, LOCKSTEP, has_blas, needs_gpu, succeed, tiny_model

from probing import faults, probe, score, tokens

LINES = [tokens(0, 40), tokens(1, 3)]
# The host offers the plugin only work that would go to its CPU backend. BLAS claims batches of 32 first.
WIDE_SCHEDULES = {"blocks-37", "prefill", "prefill-ubatch-48"}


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


class Layers(unittest.TestCase):
    def test_they_give_the_same_hash(self):
        model = tiny_model("1b", "q8_0", layers=1)
        report = probe(model, "--gpu-layers", 1)  # the output head
        self.assertEqual(report["hash"], probe(model)["hash"])
        self.assertIn(
            "SET_ROWS", [node["op"] for node in report["off_device"]], "its cache is in host memory"
        )
        unequal = {row["name"] for row in report["schedules"] if row["result"] != "equal"}
        self.assertLessEqual(unequal, WIDE_SCHEDULES if has_blas() else set())

    def test_score_warns_of_work_off_the_device_once(self):
        argv = [LOCKSTEP, "score", "--host", HOST, tiny_model("1b", "q8_0")]
        self.assertEqual(succeed([*argv, "--gpu-layers", 1]).stderr.count("runs off the device"), 1)
        self.assertNotIn("warning", succeed(argv).stderr)
