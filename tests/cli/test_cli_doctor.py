"""lockstep doctor: what it shows, and its advice on each problem."""

import os
import re
import shutil
import unittest

from support import HOST, LOCKSTEP, PLUGIN, gpu_name, needs_gpu, run, scratch, succeed, tiny_model

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
int nvmlInit_v2(void) { return getenv("DRIVER_CRASHES") ? abort(), 0 : getenv("DRIVER_FAILS") ? 18 : 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { return snprintf(text, size, "555.1") < 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12040, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 2, 0; }
const char *nvmlErrorString(int code) { return code == 18 ? "version mismatch" : "?"; }
"""


class Doctor(unittest.TestCase):
    def report(self, *words, problems, command=LOCKSTEP, **env):
        result = run([command, "doctor", *words], {"LOCKSTEP_HOST": HOST, **env})
        self.assertEqual(result.returncode, int(problems > 0), result.stdout + result.stderr)
        self.assertRegex(
            result.stdout, rf"\nFAIL: {problems} problems?\n\Z" if problems else r"\nPASS: .*\n\Z"
        )
        return result.stdout

    def advice(self, cause, *words, **env):
        report = self.report(*words, problems=1, **{"LOCKSTEP_DEVICE": "reference", **env})
        found = re.search(f"PROBLEM: .*{cause}.*\n +TO DO: (.*)", report)
        self.assertTrue(found, report)
        return found[1]

    def test_a_sound_installation(self):
        report = self.report(
            tiny_model("1b", "q8_0"), problems=0, LOCKSTEP_DEVICE="reference", PTQ1_MMVQ_MAX=3
        )
        for line in (
            " LOCKSTEP_PTQ1_MMVQ_MAX=3 (not the default)\n",
            " LOCKSTEP_FUSION=on\n",
            f"\nhost      {HOST.resolve()}/lib/libllama.so",
            f"\nplugin    {PLUGIN.resolve()}\n",
            " LOCKSTEP0: Lockstep reference",
            "  numerics version",
            " self-check: ",
            " every node but the input embedding runs on LOCKSTEP0\n",
        ):
            self.assertIn(line, report)
        self.assertRegex(report, r" ggml \d+\.\d+")

    @needs_gpu
    def test_a_gpu(self):
        report = self.report(problems=0)
        self.assertRegex(report, r"\ndriver +NVIDIA \d+\.\d+.*, for CUDA up to \d+\.\d+; GPUs: [1-9]")
        self.assertIn(f" LOCKSTEP0: {gpu_name()}, ", report)

    def test_knobs(self):
        for cause, env in {
            "LOCKSTEP_TYPO is not a knob": {"LOCKSTEP_TYPO": 1, "LOCKSTEP_LOG": "error"},
            'LOCKSTEP_LOG="loud" is not valid': {"LOCKSTEP_LOG": "loud"},
            "BATCH_INVARIANT is off": {"BATCH_INVARIANT": 0},
        }.items():
            self.assertIn("unset it", self.advice(cause, **env))

    def test_missing_parts(self):
        folder = scratch(self)
        self.assertIn("set LOCKSTEP_HOST", self.advice("holds no libllama.so", "--host", folder))
        self.assertIn(
            "--plugin", self.advice("no libggml-lockstep.so", command=shutil.copy(LOCKSTEP, folder))
        )
        report = self.report("absent.gguf", problems=2, LOCKSTEP_DEVICE="cuda", CUDA_VISIBLE_DEVICES="")
        self.assertRegex(
            report, r"(?s)no GPU can be used.*TO DO: .*LOCKSTEP_DEVICE=reference.*\nmodel +not checked"
        )

    def test_models(self):
        model = scratch(self) / "a model.gguf"
        self.advice("No such file", model)
        for content, cause in (
            (b"<html>", "not a GGUF"),
            (tiny_model("1b", "q8_0").read_bytes()[:-9], "truncated"),
        ):
            model.write_bytes(content)
            self.assertIn("Fetch", self.advice(cause, model))

    def test_an_encoder_is_no_problem(self):
        report = self.report(tiny_model("bert", "f16"), problems=0, LOCKSTEP_DEVICE="reference")
        self.assertIn(" it loads on LOCKSTEP0. It keeps no cache", report)

    def test_drivers(self):
        folder = scratch(self)
        (folder / "driver.c").write_text(DRIVER)
        succeed(["cc", "-shared", "-fPIC", folder / "driver.c", "-o", folder / "libnvidia-ml.so.1"])
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        env = {"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        report = self.report(problems=1, **env)
        self.assertIn("driver    NVIDIA 555.1, for CUDA up to 12.4; GPUs: 2\n", report)
        self.assertIn(" CUDA_VISIBLE_DEVICES=\n", report)
        self.assertRegex(report, "the plugin uses none\n +TO DO: .*CUDA_VISIBLE_DEVICES")
        self.assertIn("restart", self.advice("does not answer: version mismatch", DRIVER_FAILS=1, **env))
        report = self.report(problems=1, DRIVER_CRASHES=1, LOCKSTEP_DEVICE="reference", **env)
        self.assertRegex(report, "(?s)driver +PROBLEM: the check crashed.*TO DO: .*self-check")
