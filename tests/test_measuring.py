"""That tools/bench and tools/accuracy measure what they say. No test here looks at a speed."""

import json
import statistics
import unittest

from support import (
    BUILD,
    HOST,
    MODELS,
    PEER,
    PLUGIN,
    ROOT,
    needs_peer,
    run,
    scratch,
    smollm2,
    succeed,
    tiny_model,
)

from toolkit.divergence import Divergence
from toolkit.errors import ToolError
from toolkit.timing import Arm, check_device

PLACES = ["--host", HOST, "--build", BUILD, "--models", MODELS]
BENCH = [ROOT / "tools" / "bench", *PLACES, "--repetitions", 1]
ACCURACY = [ROOT / "tools" / "accuracy", *PLACES, "--layers", 4, "--context", 64, "--chunks", 4]


class Bench(unittest.TestCase):
    def report(self, *flags):
        path = scratch(self) / "speeds.json"
        succeed([*BENCH, "--json", path, *flags])
        return json.loads(path.read_text())

    def test_ratios_come_from_paired_rounds_on_the_named_devices(self):
        model = tiny_model("1b", "q8_0")
        report = self.report(
            "--peer", "cpu", "--model", model, "--rounds", 2, "--invariance-off", "decode", "block5"
        )
        self.assertEqual(list(report["arms"]), ["cpu", "cpu-again", "lockstep", "invariance-off"])
        self.assertRegex(report["arms"]["lockstep"]["device"], "^Lockstep reference")
        self.assertEqual(list(report["rows"]), [f"{model.name}/decode", f"{model.name}/block5"])
        for row in report["rows"].values():
            ratios = [ours / cpu for ours, cpu in zip(row["lockstep"]["rounds"], row["cpu"]["rounds"])]
            self.assertEqual((len(ratios), statistics.median(ratios)), (2, row["lockstep"]["ratio"]))

    @needs_peer
    def test_stock_is_timed_beside_the_gpu(self):
        report = self.report(
            "--peer", PEER, "--rounds", 1, "tiny-8b-q4_k_m/decode", "tiny-8b-q4_k_m/sequences8"
        )
        self.assertEqual(list(report["arms"]), ["stock", "stock-again", "lockstep"])
        self.assertEqual(len(report["rows"]), 2)

    def test_a_peer_that_does_not_load_is_not_timed(self):
        peer = scratch(self) / "libggml-cuda.so"
        peer.write_text("not a library")
        result = run([*BENCH, "--peer", peer, "tiny-1b-q8_0/decode"], {"CUDA_VISIBLE_DEVICES": ""})
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertIn("no device CUDA0", result.stderr)

    def test_a_result_from_another_device_is_refused(self):
        arm = Arm("lockstep", PLUGIN, "LOCKSTEP0", description="some GPU")
        good = {"devices": "LOCKSTEP0", "gpu_info": "some GPU", "backends": "Lockstep", "flash_attn": True}
        check_device(arm, good)
        for fault in ({"devices": "auto"}, {"gpu_info": "Lockstep reference"}, {"flash_attn": False}):
            self.assertRaisesRegex(ToolError, "should run on LOCKSTEP0", check_device, arm, {**good, **fault})

    def test_an_unknown_row_is_named(self):
        result = run([*BENCH, "--peer", "cpu", "8b-q4_k_m/encode"])
        self.assertEqual(result.returncode, 1)
        self.assertIn("no row '8b-q4_k_m/encode'", result.stderr)


class Accuracy(unittest.TestCase):
    def test_the_plugin_is_as_close_to_f32_as_the_cpu_backend_on_a_cut_of_smollm2(self):
        if not (HOST / "bin" / "llama-perplexity").is_file():
            self.skipTest("this llama.cpp has no llama-perplexity")
        for quant in ("f32", "q8_0", "q4_k_m"):
            smollm2(quant, 4)
        text = scratch(self) / "text"
        text.write_text(2 * (ROOT / "LICENSE").read_text())  # once is too short for four chunks
        table = succeed([*ACCURACY, "--text", text]).stdout
        self.assertRegex(table, r"\nq8_0 .*±.*±.* ok\nq4_k_m .*±.*±.* ok\n")

    def test_a_worse_result_is_told_from_noise(self):
        cpu = Divergence.parse("Mean PPL(Q) : 9.1 ± 0.2\nMean    KLD:   0.010000 ±   0.001000\n")
        self.assertTrue(Divergence(0.0109, 0.001).no_worse_than(cpu))
        self.assertFalse(Divergence(0.0111, 0.5).no_worse_than(cpu))
        self.assertFalse(Divergence.parse("Mean    KLD:   -nan ±   -nan\n").no_worse_than(cpu))
        self.assertRaises(ToolError, Divergence.parse, "failed to load")
