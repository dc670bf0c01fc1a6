"""That tools/bench and tools/accuracy measure what they say. No test here looks at a speed."""

import json
import shutil
import statistics
import unittest

from support import (
    BUILD,
    HOST,
    MODELS,
    PEER,
    PLUGIN,
    ROOT,
    WHOLE_LOG,
    needs_peer,
    run,
    scratch,
    smollm2,
    succeed,
    tiny_model,
)

from stand_ins import stand_in_gpu, stand_in_program
from toolkit.divergence import Divergence
from toolkit.errors import ToolError
from toolkit.timing import Arm, check_device

PLACES = ["--host", HOST, "--build", BUILD, "--models", MODELS]
BENCH = [ROOT / "tools" / "bench", *PLACES, "--repetitions", 1]
ACCURACY = [ROOT / "tools" / "accuracy", *PLACES, "--layers", 4, "--context", 64, "--chunks", 4]


class Bench(unittest.TestCase):
    def report(self, *flags, env=None):
        path = scratch(self) / "speeds.json"
        succeed([*BENCH, "--json", path, *flags], env)
        return json.loads(path.read_text())

    def test_ratios_come_from_paired_rounds_on_the_named_devices(self):
        model = tiny_model("1b", "f32", layers=1)
        report = self.report(
            "--peer", "cpu", "--model", model, "--rounds", 2, "--invariance-off", "decode", "block5"
        )
        self.assertEqual(list(report["arms"]), ["cpu", "cpu-again", "lockstep", "invariance-off"])
        self.assertRegex(report["arms"]["lockstep"]["device"], "^Lockstep reference")
        self.assertEqual(list(report["rows"]), [f"{model.name}/decode", f"{model.name}/block5"])
        for row in report["rows"].values():
            ratios = [ours / cpu for ours, cpu in zip(row["lockstep"]["rounds"], row["cpu"]["rounds"])]
            self.assertEqual((len(ratios), statistics.median(ratios)), (2, row["lockstep"]["ratio"]))
        for times in report["processes"][f"{model.name}/short"].values():
            self.assertTrue(0 < times["load_seconds"] < times["ready_seconds"], times)

    def test_arms_are_picked_and_added_and_their_memory_is_watched(self):
        model, other = tiny_model("30b", "q4_k_m", layers=1), shutil.copy(PLUGIN, scratch(self))
        arms = ["--arms", "other", "--arm", f"other={other},LOCKSTEP_DEVICE=reference"]
        arms += ["--arm", "off,LOCKSTEP_DEVICE=reference,LOCKSTEP_OFFLOAD=0"]
        env = stand_in_gpu(self, 300)
        report = self.report(*arms, "--model", model, "--rounds", 1, "cpu-moe-decode", "ngl1-decode", env=env)
        self.assertEqual([list(row) for row in report["rows"].values()], [["other", "off"]] * 2)
        self.assertEqual(report["arms"]["other"]["warnings"], [])
        self.assertRegex(report["arms"]["off"]["warnings"][0], "weights in host memory")
        peaks = [facts["peak_bytes"] for arms in report["processes"].values() for facts in arms.values()]
        self.assertEqual(peaks, [300 << 20] * 4)

    def test_a_process_that_fails_costs_only_its_own_rows(self):
        path, model = scratch(self) / "speeds.json", tiny_model("1b", "f32", layers=1)
        build = stand_in_program(self, "lockstep-drafts", "echo planted >&2; exit 3")
        flags = ["--peer", "cpu", "--arms", "cpu", "--rounds", 1, "--build", build, "--json", path]
        result = run([*BENCH, *flags, "--model", model, "speculation", "width2"])
        self.assertEqual(result.returncode, 1)
        self.assertIn(f"FAILED {model.name}/speculation: planted", result.stdout)
        self.assertEqual(list(json.loads(path.read_text())["rows"]), [f"{model.name}/width2"])

    @needs_peer
    def test_stock_is_timed_beside_the_gpu(self):
        report = self.report(
            "--peer", PEER, "--rounds", 1, "tiny-8b-q4_k_m/decode", "tiny-8b-q4_k_m/sequences8"
        )
        self.assertEqual(list(report["arms"]), ["stock", "stock-again", "lockstep", "invariance-off"])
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

    def test_a_mistake_is_named(self):
        for flags, cause in (
            (["--peer", "cpu", "8b-q4_k_m/encode"], "no row '8b-q4_k_m/encode'"),
            (["--peer", "cpu", "8b-q4_k_m/cpu-moe"], "8b-q4_k_m has no experts"),
            (["--peer", "cpu", "--arms", "cpu,ours"], "no arm 'ours'"),
            (["--peer", "cpu", "--arm", "b,LOCKSTEP_GRAPHS"], "--arm takes NAME"),
            ([], "stock needs --peer"),
            (["--peer", "cpu", "--chart", ROOT], "not a regular file"),
            (["--read", ROOT / "tests" / "golden" / "models.json"], "not what --json writes"),
        ):
            result = run([*BENCH, *flags])
            self.assertEqual(result.returncode, 1)
            self.assertIn(cause, result.stderr)


class Accuracy(unittest.TestCase):
    def test_the_plugin_is_as_close_to_f32_as_the_cpu_backend_on_a_cut_of_smollm2(self):
        if not (HOST / "bin" / "llama-perplexity").is_file():
            self.skipTest("this llama.cpp has no llama-perplexity")
        for quant in ("f32", "q8_0", "q4_k_m"):
            smollm2(quant, 4)
        text = scratch(self) / "text"
        text.write_text(2 * (ROOT / "LICENSE").read_text())  # once is too short for four chunks
        table = succeed([*ACCURACY, "--text", text], WHOLE_LOG).stdout
        self.assertRegex(table, r"\nq8_0 .*±.*±.* ok\nq4_k_m .*±.*±.* ok\n")

    def test_a_worse_result_is_told_from_noise(self):
        cpu = Divergence.parse("Mean PPL(Q) : 9.1 ± 0.2\nMean    KLD:   0.010000 ±   0.001000\n")
        self.assertTrue(Divergence(0.0109, 0.001).no_worse_than(cpu))
        self.assertFalse(Divergence(0.0111, 0.5).no_worse_than(cpu))
        self.assertFalse(Divergence.parse("Mean    KLD:   -nan ±   -nan\n").no_worse_than(cpu))
        self.assertRaises(ToolError, Divergence.parse, "failed to load")
