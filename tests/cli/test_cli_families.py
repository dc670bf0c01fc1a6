"""On GPUs of two arithmetic families, the commands take those of one unless the user chooses."""

import json
import unittest

import support

from launching import QUIET, Handed, model, run, write_echo

MIXED = "LOCKSTEP0 is of the hopper family and LOCKSTEP1 of the ampere family"


class TwoFamilies(unittest.TestCase):
    def setUp(self):
        self.flags = ["--plugin", support.BUILD / "liblockstep-two-families.so"]
        self.model = model("1b")

    def machine(self, devices="hopper 8 ampere 24"):
        count = len(devices.split()) // 2
        return {"REAL_PLUGIN": support.PLUGIN, "DEVICES": devices, "LOCKSTEP_LOGICAL_DEVICES": count}

    def handed(self, tool, *words, flags=(), **env):
        flags = [*self.flags, *flags]
        return Handed(self, tool, "-m", self.model, *words, flags=flags, **{**self.machine(), **env})

    def test_run_takes_the_family_with_the_most_memory(self):
        for devices, taken, left in (
            ("hopper 8 ampere 24", "LOCKSTEP1 (ampere)", "LOCKSTEP0 (hopper)"),
            ("hopper 24 ampere 24", "LOCKSTEP0 (hopper)", "LOCKSTEP1 (ampere)"),
            ("turing 16 ampere 24 turing 16", "LOCKSTEP0,LOCKSTEP2 (turing)", "LOCKSTEP1 (ampere)"),
        ):
            with self.subTest(devices):
                handed = self.handed("llama-cli", **self.machine(devices))
                self.assertEqual(handed.variables["LLAMA_ARG_DEVICE"], taken.split()[0])
                (line,) = handed.said.splitlines()
                self.assertIn(f"using {taken} and not {left},", line)

    def test_one_family_is_taken_whole_and_in_silence(self):
        handed = self.handed("llama-cli", **self.machine("ampere 8 ampere 24"))
        self.assertEqual((handed.variables["LLAMA_ARG_DEVICE"], handed.said), ("LOCKSTEP0,LOCKSTEP1", ""))

    def test_llama_bench_and_a_draft_model_get_the_same_devices(self):
        for tool, words, flag in (("llama-bench", [], "-dev"), ("llama-server", ["-md", "d"], "-devd")):
            with self.subTest(tool):
                given = self.handed(tool, *words).words
                self.assertEqual(given[given.index(flag) + 1], "LOCKSTEP1")

    def test_the_users_devices_win_with_a_warning(self):
        for tool, words, env in (
            ("llama-cli", ["--device", "LOCKSTEP0,lockstep1"], {}),
            ("llama-cli", [], {"LLAMA_ARG_DEVICE": "LOCKSTEP0,LOCKSTEP1"}),
            ("llama-bench", ["-dev", "LOCKSTEP1,LOCKSTEP0/LOCKSTEP1"], {}),
        ):
            with self.subTest(tool=tool, words=words):
                handed = self.handed(tool, *words, **env)
                self.assertEqual(handed.words[2 : 2 + len(words)], words)
                self.assertLessEqual(env.items(), handed.variables.items())
                (line,) = handed.said.splitlines()
                self.assertIn(f"warning: {MIXED}", line)

    def test_a_choice_of_one_family_for_each_run_draws_no_line(self):
        self.assertEqual(self.handed("llama-cli", "-dev", "LOCKSTEP0").said, "")
        self.assertEqual(self.handed("llama-bench", "-dev", "LOCKSTEP0,LOCKSTEP1").said, "")

    def test_a_routed_model_is_warned_of_its_own_devices(self):
        presets = support.scratch(self) / "presets.ini"
        presets.write_text(
            f"[a]\nmodel = {self.model}\n[b]\nmodel = {self.model}\ndevice = LOCKSTEP0,LOCKSTEP1\n"
        )
        handed = Handed(self, "llama-server", "--models-preset", presets, flags=self.flags, **self.machine())
        self.assertEqual(handed.variables["LLAMA_ARG_DEVICE"], "LOCKSTEP1")
        self.assertEqual(handed.said.count(MIXED), 1)
        self.assertIn(f"warning: b: {MIXED}", handed.said)

    def test_strict_takes_the_default_and_refuses_two_families(self):
        self.assertEqual(self.handed("llama-cli", flags=["--strict"]).said.count("using LOCKSTEP1"), 1)
        words = [
            write_echo(support.scratch(self) / "llama-cli"),
            "-m",
            self.model,
            "-dev",
            "LOCKSTEP0,LOCKSTEP1",
        ]
        result = run(*self.flags, "--strict", "--", *words, **self.machine())
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn(MIXED, result.stderr)
        self.assertIn("--strict allows no warning", result.stderr)

    def command(self, name, *words):
        argv = [support.LOCKSTEP, name, "--host", support.HOST, *self.flags, *words]
        return support.succeed(argv, {**QUIET, **self.machine()})

    def test_the_other_commands_take_the_same_default(self):
        receipt = support.scratch(self) / "receipt.json"
        result = self.command("record", "--ids", "-p", "1,2", "-n", 1, self.model, receipt)
        self.assertIn("using LOCKSTEP1 (ampere)", result.stderr)
        self.assertEqual(json.loads(receipt.read_text())["family"], "ampere")

    def test_the_doctor_shows_every_device(self):
        self.assertRegex(
            self.command("doctor").stdout, r"(?s)LOCKSTEP0.*hopper family.*LOCKSTEP1.*ampere family"
        )
