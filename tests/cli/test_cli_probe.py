"""lockstep probe on sound devices, and on bad input."""

import json
import os
import re
import shutil
import unittest

import support

DRAWS = ["draw-1", "draw-2", "draw-3", "draw-4"]
SCHEDULES = [
    *("repeat", "save-restore", "blocks-2", "blocks-5", "blocks-9", "blocks-37", "blocks-23-last"),
    *("wrong-drafts", "prefill", "prefill-ubatch-48", "prefill-ubatch-last"),
    *("neighbours-separate", "neighbours-shared", "neighbours-leaving"),
]


def probe(*words, **env):
    return support.run([support.LOCKSTEP, "probe", "--host", support.HOST, *words], env)


class Passing(unittest.TestCase):
    def passing(self, model, *flags, **env):
        result = probe("--json", *flags, model, **env)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual([row["name"] for row in report["schedules"]], DRAWS + SCHEDULES)
        self.assertEqual({row["result"] for row in report["schedules"]}, {"equal"})
        self.assertEqual((report["pass"], report["divergence"], report["off_device"]), (True, None, []))
        return report

    def test_the_full_probe(self):
        report = self.passing(support.tiny_model("1b", "q8_0"))
        rows = [row["rows"] for row in report["schedules"]]
        fewer = {"blocks-23-last": 12, "prefill-ubatch-last": 1}
        self.assertEqual(rows, [8, 8, 8, 1056] + [fewer.get(name, 272) for name in SCHEDULES])
        self.assertGreater(report["numerics_version"], 0)

    def test_the_table_and_its_hash(self):
        model = support.tiny_model("1b", "q8_0")
        result = probe("--quick", model, LOCKSTEP_THREADS=1)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(re.findall(r"^(\S+) +\d+ +0 +0  equal$", result.stdout, re.M), DRAWS + SCHEDULES)
        self.assertIn("every node but the input embedding ran on LOCKSTEP0", result.stdout)
        self.assertIn("PASS: 18 of 18", result.stdout)
        self.assertRegex(result.stderr, r"lockstep: .*: \d+/\d+")

        odd = support.scratch(self) / os.fsdecode(b'a "name"\\\t\xc3\xa9\xff.gguf')
        shutil.copy(model, odd)
        same = self.passing(odd, "--quick", LOCKSTEP_DEVICE="reference", LOCKSTEP_THREADS=2)
        self.assertIn(f"logits hash: {same['hash']}\n", result.stdout)
        self.assertTrue(same["model"].endswith('a "name"\\\t\u00e9\ufffd.gguf'))
        others = [self.passing(model, "--quick", flag)["hash"] for flag in ("--seed=2", "--depth=7")]
        self.assertEqual(len({same["hash"], *others}), 3)

    def test_the_json_is_utf8_whatever_the_path(self):
        # Two overlong forms, a surrogate, and a number past the last character; then the valid ones beside.
        malformed = b"\xe0\x9f\xbf\xf0\x8f\xbf\xbf\xed\xa0\x80\xf4\x90\x80\x80"
        valid = "\u0800\U00010000\ud7ff\U0010ffff"
        link = support.scratch(self) / os.fsdecode(malformed + valid.encode())
        link.symlink_to(support.tiny_model("1b", "q8_0", layers=1))
        argv = [support.LOCKSTEP, "probe", "--host", support.HOST, "--quick", "--json", link]
        output = link.with_name("report.json")
        support.succeed(["sh", "-c", '"$@" > "$0"', output, *argv])
        self.assertIn("/" + "\ufffd" * len(malformed) + valid, output.read_bytes().decode())

    def test_a_ubatch_without_outputs_with_the_experts_in_host_memory(self):
        self.passing(
            support.tiny_model("30b", "q4_k_m", layers=1), "--quick", "--cpu-moe", LOCKSTEP_THREADS=1
        )


class OtherBackends(unittest.TestCase):
    def assert_fails(self, *flags):
        result = probe("--quick", "--json", *flags, support.tiny_model("1b", "f16"))
        self.assertEqual(result.returncode, 1, result.stderr)
        report = json.loads(result.stdout)
        self.assertIsNone(report["numerics_version"])
        self.assertEqual(report["schedules"][len(DRAWS)]["result"], "equal", "a plain repeat must be equal")
        self.assertIn(report["divergence"]["node"]["op"], ("MUL_MAT", "FLASH_ATTN_EXT", "SOFT_MAX"))
        return report

    def test_the_hosts_cpu_fails_and_the_settings_reach_it(self):
        settings = ((), ("--cache-type-k", "q8_0"), ("--cache-type-v", "q8_0"), ("--flash-attn", "off"))
        hashes = {self.assert_fails("--device", "CPU", *flags)["hash"] for flags in settings}
        self.assertEqual(len(hashes), len(settings))

    @support.needs_peer
    def test_stock_cuda_fails(self):
        self.assert_fails("--device", "CUDA0", "--plugin", support.PEER)


class BadInput(unittest.TestCase):
    def assert_error(self, result, cause):
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertRegex(result.stderr, "lockstep: error: .*" + cause)
        self.assertNotIn("PASS", result.stdout)

    def test_models(self):
        folder = support.scratch(self)
        whole = support.tiny_model("1b", "q8_0").read_bytes()
        self.assert_error(probe(folder / "absent.gguf"), "absent.gguf: No such file")
        self.assert_error(probe(folder), "is a directory")
        cases = [(b"", "is empty"), (b"<html>Not found</html>", "not a GGUF file")]
        cases += [(whole[:size], "truncated") for size in (3, 20, 3000, len(whole) - 100)]
        cases += [(whole.replace(b"llama", b"alpac", 1), "unknown model architecture")]
        for content, cause in cases:
            with self.subTest(cause, size=len(content)):
                (folder / "model.gguf").write_bytes(content)
                self.assert_error(probe("--device", "CPU", folder / "model.gguf"), cause)

    def test_flags(self):
        model = support.tiny_model("1b", "q8_0")
        for words, cause in (
            (["--depth", "-1"], "--depth takes a whole number"),
            (["--depth", "12k"], "--depth takes a whole number"),
            (["--seed", "9" * 30], "--seed takes a whole number"),
            (["--seed"], "--seed needs a value"),
            (["--flash-attn", "auto"], "takes on or off"),
            (["--lora", "absent.gguf"], "the adapter absent.gguf: No such file"),
            (["--lora", model], "cannot load the adapter .*general.type"),
            (["--lora", support.tiny_adapter("8b")], "cannot load the adapter .*incorrect shape"),
            (["--gpu-layers", "half"], "--gpu-layers takes a whole number"),
            (["--depth="], "--depth needs a value"),
            (["--lora", "--"], "--lora needs a value"),
            (["--moe-cache", "8"], "give --cpu-moe or --gpu-layers too"),
            (["--moe-cache-cpu-share", "0.5"], "no effect without --moe-cache"),
            (["--moe-cache", "8", "--cpu-moe"], "has no expert cache"),
            (["--cpu"], "no option --cpu;"),
            (["--quick=1"], "no option --quick=1"),
            (["-ngl", "1"], "no option -ngl"),
            (["--", "--quick"], "takes one model, but got .* and --quick"),
            (["--deep"], "no option --deep"),
            (["other.gguf"], "takes one model"),
            (["--cache-type-k", "q4_K"], "not a cache type. Allowed: f32"),
            (["--flash-attn", "off", "--cache-type-v", "q8_0"], "requires flash_attn"),
            (["--device", "TPU0"], 'no device "TPU0". The devices are: .*CPU'),
            (["--device", "LOCKSTEP0,CPU"], "CPU cannot be listed with other"),
            (["--plugin", "absent.so"], "absent.so: No such file"),
            (["--plugin", model], "could not load the plugin"),
            (["--host", model.parent], "holds no libllama.so"),
        ):
            with self.subTest(cause):
                self.assert_error(probe(model, *words), cause)
        self.assert_error(probe(), "needs a model")

    def test_help_and_version(self):
        self.assertRegex(
            support.succeed([support.LOCKSTEP, "--version"]).stdout, r"^lockstep \d+\.\d+\.\d+\n$"
        )
        usage = support.succeed([support.LOCKSTEP, "--help"]).stdout
        self.assertEqual(support.succeed([support.LOCKSTEP, "probe", "--help"]).stdout, usage)
        full = support.run(["sh", "-c", '"$0" --help > /dev/full', support.LOCKSTEP])
        self.assert_error(full, "cannot write the usage: No space")
        bare = support.run([support.LOCKSTEP])
        self.assertEqual((bare.returncode, bare.stderr), (2, usage))
        self.assert_error(support.run([support.LOCKSTEP, "prove"]), 'no command "prove"')
        manual = "".join(page.read_text() for page in (support.ROOT / "docs").rglob("*.md"))
        for name in re.findall(r"--[a-z-]+", usage) + SCHEDULES:
            self.assertTrue(name in manual, name)
