"""That the two measurements of speculation really speculate, and notice a changed result."""

import json
import shlex
import subprocess
import unittest

from support import BUILD, HOST, LOCKSTEP, MODELS, PLUGIN, ROOT, run, scratch, succeed, tiny_model

from stand_ins import stand_in_gpu, stand_in_program


class ScriptedDrafts(unittest.TestCase):
    def figures(self, backend, request):
        argv = [BUILD / "lockstep-timer", HOST, backend, PLUGIN, tiny_model("1b", "f32", layers=1), "-1", "0"]
        requests = f"open 1 3 512 1 1 0 0\ndrafts {request}\n"
        output = subprocess.check_output(argv, input=requests, text=True, stderr=subprocess.DEVNULL)
        return json.loads(output.splitlines()[-1])

    def test_the_benchmark_takes_drafts_at_the_rate_and_no_logit_changes(self):
        path = scratch(self) / "speeds.json"
        argv = [ROOT / "tools" / "bench", "--host", HOST, "--build", BUILD, "--peer", "cpu", "--json", path]
        argv += ["--arms", "lockstep", "--rounds", 1, "--threads", 1]
        for model in (tiny_model("1b", "f32", layers=1), tiny_model("qwen35", "f32")):
            succeed([*argv, "--model", model, "speculation"])
            facts = json.loads(path.read_text())["processes"][f"{model.name}/speculation"]["lockstep"]
            self.assertEqual((facts["changed_tokens"], facts["changed_logits"]), (0, 0))
            self.assertAlmostEqual(facts["tokens_per_step"], sum(0.63**n for n in range(5)), delta=0.01)

    def test_all_drafts_or_none_are_taken(self):
        self.assertEqual(
            [self.figures("plugin", f"10 4 {rate}")["tokens_per_step"] for rate in (0, 100)], [1, 5]
        )

    def test_the_hosts_cpu_is_caught_in_a_wide_block(self):
        self.assertGreater(self.figures("cpu", "65 64 100")["changed_logits"], 0)


class DeepDrafts(unittest.TestCase):
    def outcome(self, build, mib):
        argv = [ROOT / "tools" / "deep-drafts", "--host", HOST, "--build", build, "--models", MODELS]
        result = run([*argv, "tiny-qwen35", "f32", "--depth", 20, "--tokens", 16], stand_in_gpu(self, mib))
        return result.returncode, result.stdout + result.stderr

    def test_equal_tokens_within_the_limit_pass(self):
        status, output = self.outcome(BUILD, 11444)
        self.assertIn("peak GPU memory 12.00 GB", output)
        self.assertIn("The 16 tokens are equal, and the peak is within 12 GB.", output)
        self.assertEqual(status, 0)

    def test_a_bad_path_is_refused_before_a_model_is_made(self):
        folder = scratch(self)
        for flags, cause in (
            (["--build", folder], "has no lockstep command"),
            (["--build", BUILD, "--json", folder], "not a regular file"),
        ):
            result = run([ROOT / "tools" / "deep-drafts", "tiny-qwen35", "f32", "--models", folder, *flags])
            self.assertIn(cause, result.stderr)
            self.assertEqual((result.returncode, list(folder.iterdir())), (1, []))

    def test_other_tokens_and_one_mebibyte_more_fail(self):
        plant = 'case "$*" in *draft-mtp*) set -- "$@" --rope-freq-base 2;; esac'
        build = stand_in_program(self, "lockstep", f'{plant}\nexec {shlex.quote(str(LOCKSTEP))} "$@"')
        status, output = self.outcome(build, 11445)
        self.assertIn("FAILED: the tokens differ from number", output)
        self.assertIn("FAILED: the peak is over 12 GB", output)
        self.assertEqual(status, 1)
