"""Speculation changes none of llama-server's tokens. Its probabilities are then placeholders."""

import unittest

from support import HOST, needs_gpu, needs_peer, other_hosts, tiny_assistant, tiny_model

from probing import tokens
from serving import HOST_CPU, PLUGIN, SAMPLINGS, STOCK_CUDA, Server, steps

LENGTH = 256
PROMPT = tokens(4, 24)  # with the answer, it crosses the 256 cells at which the host lengthens the cache
# A random model is never sure of a draft, and by default the server would use none.
DRAFTS = ("--spec-draft-p-min", 0, "--spec-draft-n-max", 2)
MTP = ("--spec-type", "draft-mtp", *DRAFTS)
LONG = ("--spec-draft-n-max", 16)
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1, "--spec-ngram-simple-size-m", 2)


def draft_model(quant):
    """The model's own first layer, embeddings and head."""
    return ("--spec-type", "draft-simple", "-md", tiny_model("1b", quant, layers=1), *DRAFTS)


class Speculation(unittest.TestCase):
    backend = PLUGIN
    host = HOST
    length = LENGTH
    quant = "f32"  # the fastest on the reference device

    def answers(self, shape, *flags):
        model = tiny_model(shape, self.quant)
        server = Server(self, model, "-np", 1, *flags, backend=self.backend, host=self.host)
        answers = {
            name: server.complete(PROMPT, n_predict=self.length, **how) for name, how in SAMPLINGS.items()
        }
        self.assertNotIn("lockstep: warning: declined", server.output())
        return answers

    def changes(self, shape, *speculations):
        plain, changed = self.answers(shape), []
        for flags in speculations:
            for name, answer in self.answers(shape, *flags).items():
                timings, way = answer["timings"], f"{flags[1]}, {name}"
                self.assertEqual(len(answer["tokens"]), self.length, way)
                self.assertTrue(0 < timings["draft_n_accepted"] < timings["draft_n"], (way, timings))
                self.assertIn(0.0, [step["logprob"] for step in steps(answer)], "no placeholders any more")
                changed += [way] if answer["tokens"] != plain[name]["tokens"] else []
        return changed


class Drafts(Speculation):
    def test_a_draft_model_and_ngrams_change_no_token(self):
        self.assertEqual(self.changes("1b", draft_model(self.quant), NGRAMS), [])


class Mtp(Speculation):
    def test_a_hybrid_models_own_head_changes_no_token(self):
        self.assertEqual(self.changes("qwen35", MTP), [])


class NewerHost(Speculation):
    def setUp(self):
        for self.host in other_hosts("bin/llama-server", "lib/libllama.so"):
            if b"gemma4-assistant" in (self.host / "lib/libllama.so").read_bytes():
                return
        self.skipTest("no --other-host has a llama-server that knows Gemma 4's draft models")

    def test_gemma4s_draft_model_changes_no_token(self):
        self.assertEqual(self.changes("gemma4", (*MTP, "-md", tiny_assistant(self.quant))), [])

    def test_nor_does_a_hybrid_models_own_head(self):
        self.assertEqual(self.changes("qwen35", MTP), [])


@needs_gpu
class Quantized(Speculation):
    quant = "q8_0"

    def test_long_drafts_change_no_token(self):
        self.assertEqual(self.changes("1b", (*draft_model(self.quant), *LONG)), [])

    def test_nor_do_four_drafts_of_an_mtp_head(self):
        self.assertEqual(self.changes("qwen35", (*MTP, "--spec-draft-n-max", 4)), [])


class PlantedFault(Speculation):
    backend = HOST_CPU
    length = 48

    def test_drafts_verified_on_a_coarser_cache_are_caught(self):
        self.assertNotEqual(
            self.changes("1b", (*draft_model(self.quant), "-ctk", "q4_0", "-ctv", "q4_0")), []
        )


@needs_peer
class OnStockCuda(Speculation):
    backend = STOCK_CUDA
    quant = "q8_0"

    def test_long_drafts_change_tokens(self):
        self.assertNotEqual(self.changes("1b", (*draft_model(self.quant), *LONG)), [])
