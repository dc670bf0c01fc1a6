"""The Python class Model: scores, receipts, and the life of its child process."""

import json
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import unittest

from support import HOST, LOCKSTEP, run, scratch, succeed, tiny_adapter, tiny_model

from api import LockstepError, environment, load
from serving import Server
from toolkit.process import clean_environment

BUSY = """
import sys, lockstep_llama
model = lockstep_llama.Model(sys.argv[1])
ask = model._worker._write
model._worker._write = lambda unsent: (ask(unsent), print(model._worker.pid, flush=True))[0]
try:
    model.generate([[5]] * 300, max_tokens=4000, ignore_eos=True)
except KeyboardInterrupt:
    model.generate([[5]])
"""


class Scores(unittest.TestCase):
    def test_texts_and_contexts_agree(self):
        model = load(self, tiny_model("1b", "q8_0", layers=1))
        (ids,) = model.tokenize(["One two"])
        by_text, by_ids = model.score(["One two", ids], top_logprobs=2, entropy=True)
        self.assertEqual(by_text, by_ids)
        self.assertEqual((by_ids.start, by_ids.tokens, len(by_ids.entropy)), (1, ids[1:], len(ids) - 1))
        self.assertAlmostEqual(by_ids.sum, math.fsum(by_ids.logprobs), delta=1e-9)
        best, value = by_ids.top_logprobs[1][0]
        rest, top = model.score([ids[2:], [best]], [ids[:2]] * 2)
        self.assertEqual((rest.start, rest.logprobs), (2, by_ids.logprobs[1:]))
        self.assertEqual((top.logprobs, top.greedy, rest.greedy), ([value], True, False))

    def test_a_bad_text_is_named_among_more_than_the_pipes_hold(self):
        model = load(self, tiny_model("1b", "q8_0", layers=1))
        with self.assertRaisesRegex(LockstepError, r"texts\[2000\]: .*1024"):
            model.score([[5]] * 2000 + [[5, 1024]] + [[5]] * 2000)
        self.assertEqual(model.score([[5, 6]])[0].tokens, [6])


class Receipts(unittest.TestCase):
    def setUp(self):
        self.path, self.receipt = tiny_model("1b", "q8_0"), scratch(self) / "receipt.json"
        self.model = load(self, self.path)

    def test_they_are_those_of_the_command_and_of_generate(self):
        adapter, other = tiny_adapter("1b"), scratch(self) / "other.json"
        how = {"max_tokens": 5, "temperature": 1.5, "adapter": adapter}
        receipt = self.model.record("Hi", self.receipt, seed=7, **how)
        words = ["-p", "Hi", "-n", 5, "--temp", 1.5, "--seed", 7, "--lora", adapter]
        succeed([LOCKSTEP, "record", "--host", HOST, *words, self.path, other])
        self.assertEqual(self.receipt.read_text(), other.read_text())
        (rollout,) = self.model.generate(["Hi"], seeds=[7], **how)
        self.assertEqual((receipt.tokens, receipt.text), (rollout.tokens, rollout.text))
        verdict = self.model.verify(receipt, adapter=adapter)
        self.assertTrue(verdict, verdict.report)
        self.assertIn(receipt.digest, verdict.report)
        changed = json.loads(other.read_text())
        changed["steps"][2]["token"] ^= 1
        verdict = self.model.verify(changed, adapter=adapter)
        self.assertFalse(verdict)
        self.assertIn("generated token 3 of 5", verdict.report)

    def test_a_receipt_brings_its_settings_and_names_its_model(self):
        words = ["-p", "Hi", "-n", 2, "--cache-type-k", "q8_0", "--flash-attn", "off"]
        succeed([LOCKSTEP, "record", "--host", HOST, *words, self.path, self.receipt])
        self.assertTrue(self.model.verify(self.receipt))
        verdict = load(self, tiny_model("1b", "q8_0", layers=1)).verify(self.receipt)
        self.assertEqual((verdict.passed, "is not the recorded model" in verdict.report), (False, True))

    def test_a_context_beyond_the_trained_one_still_records(self):
        model = load(self, self.path, context=self.model.trained_context + 1)
        self.assertTrue(model.verify(model.record("Hi", self.receipt, max_tokens=1)))

    def test_a_served_answer(self):
        answer = Server(self, self.path).complete("Hi", temperature=1.5, seed=3, n_predict=4)
        self.assertTrue(self.model.verify(answer))
        answer["tokens"][1] ^= 1
        self.assertFalse(self.model.verify(answer))

    def test_errors_lose_nothing(self):
        self.receipt.write_text("notes")
        for call, cause in (
            (lambda: self.model.record("Hi", self.receipt), "exists"),
            (lambda: self.model.record("Hi", self.receipt, force=True), "is not a receipt"),
            (lambda: self.model.record([], self.receipt.with_name("new")), "no tokens"),
            (lambda: self.model.record("Hi", self.receipt, temperature=1 / 3), "at most 6 digits"),
            (lambda: self.model.verify(self.receipt), "JSON"),
            (lambda: self.model.verify("-"), "No such file"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(LockstepError, cause):
                call()
        self.assertEqual(self.receipt.read_text(), "notes")
        self.assertTrue(
            self.model.verify(self.model.record("Hi", self.receipt.with_name("new"), max_tokens=1))
        )

    def test_a_model_whose_file_was_replaced_makes_no_receipt(self):
        path = shutil.copy(self.path, scratch(self))
        model = load(self, path)
        os.replace(shutil.copy(tiny_model("1b", "q8_0", layers=1), scratch(self)), path)
        with self.assertRaisesRegex(LockstepError, "has changed since it was loaded"):
            model.record("Hi", self.receipt)


class Process(unittest.TestCase):
    def setUp(self):
        self.path = tiny_model("1b", "q8_0", layers=1)

    def test_a_model_that_does_not_load_gives_the_cause(self):
        with self.assertRaisesRegex(LockstepError, "^cannot open the model .*absent.gguf"):
            load(self, "absent.gguf")
        with self.assertRaisesRegex(LockstepError, "^--context takes a whole number"):
            load(self, self.path, context=-1)

    def test_the_end_of_the_block_ends_it(self):
        with load(self, self.path) as model:
            os.kill(model._worker.pid, 0)
        self.assertRaises(ProcessLookupError, os.kill, model._worker.pid, 0)
        self.assertRaisesRegex(LockstepError, "the model is closed", model.score, [[5]])

    def test_its_death_is_an_error_in_each_later_call(self):
        model = load(self, self.path)
        os.kill(model._worker.pid, signal.SIGKILL)
        for _ in range(2):
            self.assertRaisesRegex(LockstepError, r"ended by a signal \(Killed\)", model.score, [[5, 6]])

    def test_it_does_not_outlive_an_interrupted_or_killed_caller(self):
        for stop in signal.SIGINT, signal.SIGKILL:
            with (
                self.subTest(stop),
                subprocess.Popen(
                    [sys.executable, "-c", BUSY, self.path],
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                    env=clean_environment(environment()),
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
                ) as caller,
            ):
                worker = os.pidfd_open(int(caller.stdout.readline()))
                self.addCleanup(os.close, worker)
                caller.send_signal(stop)
                has_ended = select.select([worker], [], [], 30)[0]
                if not has_ended:
                    signal.pidfd_send_signal(worker, signal.SIGKILL)
                self.assertTrue(has_ended)
                self.assertEqual("a call was interrupted" in caller.stderr.read(), stop == signal.SIGINT)

    def test_the_package_imports_only_the_standard_library(self):
        result = run([sys.executable, "-S", "-c", "from lockstep_llama import Model"], environment())
        self.assertEqual(result.returncode, 0, result.stderr)
