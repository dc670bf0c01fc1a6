"""That tools/bench measures what it says. No test here looks at a speed."""

import json
import shlex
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
    needs_peer,
    newest_host,
    run,
    scratch,
    tiny_model,
)

from stand_ins import stand_in_gpu, stand_in_program

PLACES = ["--host", HOST, "--build", BUILD, "--models", MODELS]
BENCH = [ROOT / "tools" / "bench", *PLACES, "--repetitions", 1, "--threads", 1]
TIMER = shlex.quote(str(BUILD / "lockstep-timer"))
ON_REFERENCE = "LOCKSTEP_DEVICE=reference"


class Bench(unittest.TestCase):
    def outcome(self, *flags, env=None):
        path = scratch(self) / "speeds.json"
        result = run([*BENCH, "--json", path, *flags], env)
        return result, json.loads(path.read_text())

    def report(self, *flags, env=None):
        result, report = self.outcome(*flags, env=env)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return report

    def build_with(self, script):
        """A build whose timer is this shell script."""
        build = stand_in_program(self, "lockstep-timer", script)
        (build / PLUGIN.name).symlink_to(PLUGIN)
        return build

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
        for facts in report["processes"][f"{model.name}/short"].values():
            self.assertTrue(0 < facts["load_seconds"] < facts["ready_seconds"], facts)
            self.assertTrue(model.stat().st_size < facts["host_bytes"] < 4 << 30, facts)

    def test_a_model_can_be_generated_with_fewer_layers(self):
        build = self.build_with(f'[ -z "$4" ] || stat -c %s "$4" >>"$0.sizes"; exec {TIMER} "$@"')
        for layers in (1, 2):
            flags = ["--arms", "lockstep", "--rounds", 1, "--build", build, "--models", scratch(self)]
            self.report(*flags, "--peer", "cpu", "--layers", layers, "tiny-1b-q8_0/decode")
        fewer, more = map(int, (build / "lockstep-timer.sizes").read_text().split())
        self.assertLess(fewer, more)

    def test_an_encoder_is_timed_in_each_arm(self):
        flags = ["--peer", "cpu", "--arms", "cpu,lockstep", "--rounds", 1]
        report = self.report(*flags, "tiny-gemma3-encoder")
        self.assertEqual(list(report["rows"]["tiny-gemma3-encoder/encode"]), ["cpu", "lockstep"])
        facts = report["processes"]["tiny-gemma3-encoder/encoder"]
        self.assertEqual([arm["encoded_tokens"] for arm in facts.values()], [16, 16])
        self.assertEqual(report["arms"]["lockstep"]["warnings"], [])

    def test_each_arm_loads_once_and_they_take_turns_at_each_work(self):
        log = scratch(self) / "requests"
        keep = f">> {shlex.quote(str(log))}"
        note = f'while read -r line; do echo "$2 $line" {keep}; echo "$line"; done'
        build = self.build_with(f'echo "$2 starts with $#" {keep}\n{note} | {TIMER} "$@"')
        flags = ["--peer", "cpu", "--arms", "cpu,lockstep", "--rounds", 2, "--build", build]
        self.report(
            *flags, "--model", tiny_model("1b", "f32", layers=1), "block2", "depth9-width3-q8_0", "width2"
        )
        lines = log.read_text().splitlines()
        self.assertEqual(
            [line for line in lines if "with 6" in line], ["cpu starts with 6", "plugin starts with 6"]
        )
        self.assertEqual(
            [line for line in lines if "steps" in line],
            [
                f"{arm} steps {work} 4 1 1"
                for work in ("2 2", "2 1", "3 1")
                for arm in ("cpu", "plugin", "plugin", "cpu")
            ],
        )
        self.assertIn("plugin open 1 9 2057 8 1 0 0", lines)

    def test_timed_steps_reuse_the_hosts_graph_whatever_the_cache_and_the_environment(self):
        works = ["decode", "block5", "sequences3", "depth40-block2", "depth40-width65"]
        rows = [f"tiny-{shape}-f16/{work}" for shape in ("qwen35", "gemma4") for work in works]
        folder = scratch(self)
        flags = ["--peer", "cpu", "--arms", "cpu", "--rounds", 2, "--models", folder]
        report = self.report(*flags, *rows, env={"LLAMA_GRAPH_REUSE_DISABLE": 1})
        self.assertEqual((list(report["rows"]), list(folder.iterdir())), (rows, []))
        self.assertEqual([arms["cpu"]["reused_graphs"] for arms in report["processes"].values()], [1] * 6)

    def test_arms_are_picked_and_added_and_their_memory_is_watched(self):
        model, other = tiny_model("30b", "q4_k_m", layers=1), shutil.copy(PLUGIN, scratch(self))
        arms = ["--arms", "other", "--arm", f"other={other},{ON_REFERENCE}"]
        arms += ["--arm", f"off,{ON_REFERENCE},LOCKSTEP_FUSSION=0", "--model", model, "--rounds", 1]
        for flags in (["cpu-moe-decode"], ["--apart", "ngl1-decode"]):
            report = self.report(*arms, *flags, env=stand_in_gpu(self, 300))
            self.assertEqual([list(row) for row in report["rows"].values()], [["other", "off"]])
            self.assertEqual(report["arms"]["other"]["warnings"], [])
            self.assertRegex(report["arms"]["off"]["warnings"][0], "LOCKSTEP_FUSSION")
            peaks = [facts["peak_bytes"] for arms in report["processes"].values() for facts in arms.values()]
            self.assertEqual(peaks, [300 << 20] * 2)

    def test_an_arm_that_fails_costs_only_its_own_figures(self):
        model = tiny_model("1b", "f32", layers=1)
        build = self.build_with(
            f'case "$2 $5" in "plugin 1") echo planted >&2; exit 3;; esac; exec {TIMER} "$@"'
        )
        flags = ["--peer", "cpu", "--arms", "cpu,lockstep", "--rounds", 1, "--build", build, "--model", model]
        result, report = self.outcome(*flags, "ngl1-width2", "width2")
        self.assertEqual(result.returncode, 1)
        self.assertIn(f"FAILED {model.name}/ngl1: lockstep: planted", result.stdout)
        self.assertEqual([list(row) for row in report["rows"].values()], [["cpu"], ["cpu", "lockstep"]])

    def test_work_that_ran_on_another_device_is_refused(self):
        build = self.build_with(f"""{TIMER} "$@" | sed -u 's/"strays": \\[/& "MUL_MAT"/'""")
        flags = ["--peer", "cpu", "--arms", "lockstep", "--rounds", 1, "--build", build]
        result, report = self.outcome(*flags, "--model", tiny_model("1b", "f32", layers=1), "width2")
        self.assertEqual((result.returncode, report["rows"]), (1, {}))
        self.assertRegex(result.stdout, "FAILED .*MUL_MAT.* ran off the device")

    def test_a_peer_that_was_built_to_be_linked_is_timed(self):
        flags = [
            "--peer",
            BUILD / "liblockstep-mock-peer.so",
            "--arms",
            "stock",
            "--rounds",
            1,
            "--no-memory",
        ]
        env = {"MOCK_PEER": PLUGIN, "CUDA_VISIBLE_DEVICES": ""}
        report = self.report(*flags, "--model", tiny_model("1b", "f32", layers=1), "width2", env=env)
        self.assertRegex(report["arms"]["stock"]["device"], "^Lockstep reference")
        self.assertEqual([list(row) for row in report["rows"].values()], [["stock"]])

    def test_the_newest_host_times_an_expert_cache_and_an_older_one_refuses_it(self):
        flags = ["--peer", "cpu", "--arms", "lockstep", "--rounds", 1, "expert-cache"]
        flags += ["--model", tiny_model("30b", "q4_k_m", layers=1)]
        report = self.report(*flags, "--host", newest_host())
        self.assertEqual([arms["lockstep"]["reused_graphs"] for arms in report["processes"].values()], [1])
        if "moe_cache_size" not in (HOST / "include" / "llama.h").read_text():
            self.assertIn("this host has no expert cache", self.outcome(*flags)[0].stdout)

    @needs_peer
    def test_stock_is_timed_beside_the_gpu(self):
        rows = ["tiny-8b-q4_k_m/decode", "tiny-8b-q4_k_m/sequences8"]
        host = newest_host() if b"libggml-base.so.1" in PEER.read_bytes() else HOST
        report = self.report("--peer", PEER, "--host", host, "--rounds", 1, *rows)
        self.assertEqual(
            [list(row) for row in report["rows"].values()], [["stock", "stock-again", "lockstep"]] * 2
        )

    def test_a_peer_that_does_not_load_is_not_timed(self):
        junk = scratch(self) / "libggml-cuda.so"
        junk.write_text("not a library")
        for peer in (junk, PLUGIN, BUILD / "liblockstep-mock-peer.so"):
            result = run([*BENCH, "--peer", peer, "tiny-1b-q8_0/decode"], {"MOCK_PEER": junk})
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn("no device CUDA0", result.stderr)

    def test_a_mistake_is_named(self):
        for flags, cause in (
            (["--peer", "cpu", "8b-q4_k_m/encode"], "encode is the work of these generated encoders"),
            (["--peer", "cpu", "8b-q4_k_m/cpu-moe"], "8b-q4_k_m has no experts"),
            (["--peer", "cpu", "--arms", "cpu,ours"], "no arm 'ours'"),
            (["--peer", "cpu", "--arm", "b,LOCKSTEP_GRAPHS"], "--arm takes NAME"),
            ([], "stock needs --peer"),
            (["--peer", "cpu", "--build", ROOT], "has no lockstep-timer"),
            (["--peer", "cpu", "--chart", ROOT], "not a regular file"),
            (["--read", ROOT / "tests" / "golden" / "models.json"], "not what --json writes"),
        ):
            result = run([*BENCH, *flags])
            self.assertEqual(result.returncode, 1)
            self.assertIn(cause, result.stderr)
