"""On a LongRoPE model the server, score, record, verify and the probe take the same factors."""

import json
import unittest

from support import tiny_model

from probing import probe, score, tokens
from receipts import GOLDEN, ONE_THREAD, recorded, sealed, verify
from serving import Server

PROMPT = tokens(3, 40)
# Version 0.1.0 recorded it, and took the short factors by default.
SHORT = GOLDEN.with_name("receipt-longrope-short.json")


def model():
    return tiny_model("longrope", "f16")


class Factors(unittest.TestCase):
    def served_as_scored_and_recorded(self, server_context, *flags):
        """The server's tokens. A context of 0 is its default, the trained one."""
        server = Server(self, model(), "-c", server_context, env=ONE_THREAD)
        answer = server.complete(PROMPT, temperature=0, n_predict=8, logit_bias=[])
        (scores,) = score(model(), [PROMPT + answer["tokens"]], *flags, env=ONE_THREAD)
        self.assertAlmostEqual(
            scores[len(PROMPT) - 1], answer["completion_probabilities"][0]["logprob"], delta=1e-5
        )
        receipt = recorded(self, model(), "--ids", "-p", PROMPT, "-n", 8, *flags)
        self.assertEqual([step["token"] for step in receipt["steps"]], answer["tokens"])
        return answer["tokens"], receipt

    def test_all_agree_by_default_and_with_the_same_short_context(self):
        long_text, long = self.served_as_scored_and_recorded(0)
        short_text, short = self.served_as_scored_and_recorded(4096, "--context", 4096)
        self.assertNotEqual(long_text, short_text)
        # One cell above the original context is enough: the trained one would cost four times the memory.
        self.assertEqual(
            (long["version"], long["settings"]["context"], long["settings"]["tokens"]), (2, 4097, 8)
        )
        for receipt, factors in ((long, "long"), (short, "short")):
            self.assertEqual(receipt, sealed(receipt))
            self.assertRegex(
                verify(self, model(), receipt).stdout, f"(?s)LongRoPE +the {factors} factors.*PASS"
            )
        swapped = sealed({**long, "settings": short["settings"]})
        self.assertIn("FAIL: the first token that differs", verify(self, model(), swapped).stdout)

    def test_the_probe_takes_them_too(self):
        reports = [
            probe(model(), *flags, env=ONE_THREAD)
            for flags in ([], ["--context", 16384], ["--context", 4096])
        ]
        self.assertEqual([report["pass"] for report in reports], [True] * 3)
        default, trained, original = (report["hash"] for report in reports)
        self.assertEqual((default == trained, default == original), (True, False))

    def test_a_receipt_of_version_1_keeps_its_short_factors(self):
        result = verify(self, model(), SHORT.read_bytes())
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        old = json.loads(SHORT.read_text())
        again = recorded(self, model(), "-p", "Once upon a time", "-n", 6, "--context", 20)
        self.assertEqual((again["version"], again["settings"]), (1, old["settings"]))

    def test_yarn_gets_no_larger_cache(self):
        receipt = recorded(self, tiny_model("gpt-oss", "mxfp4"), "--ids", "-p", "1,300", "-n", 1)
        self.assertEqual((receipt["version"], receipt["settings"]["context"]), (1, 3))
