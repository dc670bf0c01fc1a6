"""Model.generate gives the scorer's bits, whatever the batch, the drafts and the adapters before."""

import math
import re
import struct
import unittest
from pathlib import Path
from unittest import mock

from support import needs_gpu, newest_host, scratch, tiny_model

from api import LockstepError, load
from probing import ON_GPU, score, tokens
from toolkit.models.generate import generate_adapter


def small_model():
    return tiny_model("1b", "q8_0", layers=1)


def adapters(test):
    paths = [scratch(test) / "adapter.gguf" for _ in range(2)]
    for seed, path in enumerate(paths):
        generate_adapter(path, "tiny-1b", "f16", 32, layers=1, seed=seed)
    return paths


def spoiled(rollouts):
    """Drafts with one wrong token each, in a different place."""
    return [
        [token ^ (i == number % len(rollout.tokens)) for i, token in enumerate(rollout.tokens)]
        for number, rollout in enumerate(rollouts)
    ]


class Bits(unittest.TestCase):
    def check(self, path, prompts, adapter=None, model=None, env=None, temperature=0.9, **settings):
        """Returns the rollouts of one call with drafts, which must be those made alone and the scorer's."""
        model = model or load(self, path, env, **settings)
        how = {
            "max_tokens": 6,
            "temperature": temperature,
            "top_k": 200,
            "adapter": adapter,
            "ignore_eos": True,
        }
        alone = [model.generate([prompt], seeds=[seed], **how)[0] for seed, prompt in enumerate(prompts)]
        together = model.generate(prompts, seeds=range(len(prompts)), drafts=spoiled(alone), **how)
        self.assertEqual(together, alone)
        self.assertEqual(len({tuple(rollout.tokens) for rollout in together}), len(prompts))
        scores = model.score([r.tokens for r in together], prompts, temperature=temperature, adapter=adapter)
        self.assertEqual([s.logprobs for s in scores], [r.logprobs for r in together])
        return together

    def check_64(self, env=None):
        model = load(self, small_model(), env, context=150, parallel=12, batch=41)
        prompts = [tokens(i % 11, 1 + i % 11) for i in range(24)] + [tokens(i, 5) for i in range(20, 28)]
        first, second = (self.check(None, prompts, adapter, model) for adapter in adapters(self))
        self.assertNotEqual(first[0].logprobs, second[0].logprobs)
        accepted, drafted = (
            sum(getattr(r, name) for r in first + second) for name in ("accepted", "drafted")
        )
        self.assertGreater(accepted, 64)
        self.assertGreater(drafted - accepted, 64)

    def test_64_rollouts_with_drafts_and_two_adapters(self):
        self.check_64()

    @needs_gpu
    def test_so_on_the_gpu(self):
        self.check_64(ON_GPU)
        prompts = [tokens(i // 8, 300 + i // 8) for i in range(96)]
        for shape in ("8b", "gemma4", "qwen35"):
            self.check(tiny_model(shape, "q4_k_m"), prompts, env=ON_GPU, temperature=4)

    def test_the_hosts_cpu_would_fail_the_check(self):
        with self.assertRaisesRegex(AssertionError, "Lists differ"):
            self.check(
                small_model(), [tokens(i, 9) for i in range(3)], env={"OMP_THREAD_LIMIT": 1}, device="CPU"
            )

    def test_recurrent_states_sliding_windows_and_longrope(self):
        for shape, length, has_drafts in (
            ("mamba2", 4, 0),
            ("qwen35", 4, 0),
            ("gemma4", 40, 1),
            ("longrope", 4, 1),
        ):
            with self.subTest(shape):
                prompts = [tokens(0, length)] * 3 + [tokens(1, 3)]
                rollouts = self.check(tiny_model(shape, "q8_0"), prompts, temperature=2, parallel=2)
                self.assertEqual(any(rollout.accepted for rollout in rollouts), has_drafts)

    def test_a_model_whose_sequences_cannot_be_copied(self):
        prompts = [tokens(0, 9)] * 3 + [tokens(1, 3)]
        self.check(tiny_model("deepseek4", "q8_0"), prompts, temperature=2, parallel=2, host=newest_host())

    def test_greedy_rollouts_have_the_bits_of_the_command(self):
        (rollout,) = load(self, small_model()).generate([[5, 6, 7]], max_tokens=80, draft_length=3)
        (printed,) = score(small_model(), [rollout.prompt + rollout.tokens])
        self.assertEqual(*(struct.pack("80f", *values) for values in (rollout.logprobs, printed[2:])))
        self.assertGreater(rollout.accepted, 0)  # from n-grams, since the text repeats itself


class Calls(unittest.TestCase):
    def setUp(self):
        self.model = load(self, small_model(), context=64)

    def test_equal_prompts_are_computed_once(self):
        answers, ask = [], self.model._worker.ask
        with mock.patch.object(
            self.model._worker, "ask", lambda lines: answers.extend(got := ask(lines)) or got
        ):
            self.model.generate([tokens(0, 21), tokens(1, 21)] * 4, max_tokens=2, ignore_eos=True)
        self.assertEqual(answers[-1]["computed"], 2 * 20 + 8 * 2)

    def test_an_adapter_that_is_rewritten_in_place_is_read_again_and_memory_stays_flat(self):
        def results(adapter, **more):
            return [
                self.model.generate([[5, 6]], max_tokens=1, adapter=adapter, **more)[0].logprobs,
                self.model.score([[5, 6, 7]], adapter=adapter, **more)[0].logprobs,
            ]

        def memory():
            status = Path(f"/proc/{self.model._worker.pid}/status").read_text()
            return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10

        files, path, base = adapters(self), scratch(self) / "latest.gguf", results(None)
        expected, sizes = list(map(results, files)), []
        for step in range(260):  # the plugin's cache of plans is full after about 200
            path.write_bytes(files[step % 2].read_bytes())
            self.assertEqual(results(path), expected[step % 2])
            sizes.append(memory())
        self.assertLess(sizes[-1] - sizes[-41], 10 * path.stat().st_size)  # of the 40 loaded meanwhile
        halved = results(path, scale=0.5)
        self.assertEqual(len({repr(values) for pair in [base, halved, *expected] for values in pair}), 8)
        self.assertEqual(results(None), base)

    def test_stops(self):
        def generate(**how):
            return self.model.generate(["Hi"], temperature=2, seeds=[4], **{"max_tokens": 12, **how})[0]

        whole = generate()
        self.assertEqual((len(whole.tokens), whole.finish), (12, "length"))
        five, six = generate(max_tokens=5), generate(max_tokens=6)
        across = five.text[-1:] + six.text[len(five.text) :]
        for how, text in ({"stop_tokens": whole.tokens[5:6]}, five.text), ({"stop": across}, five.text[:-1]):
            for drafts in None, [whole.tokens]:
                cut = generate(drafts=drafts, draft_length=8, **how)
                self.assertEqual((cut.tokens, cut.logprobs), (six.tokens, six.logprobs))
                self.assertEqual((cut.text, cut.finish), (text, "stop"))

    def test_the_end_of_the_text_stops_it_unless_ignored(self):
        how = {"max_tokens": 3, "temperature": 100, "seeds": [1421]}  # this seed draws EOS first
        (ended,), (going,) = (self.model.generate([[5]], ignore_eos=flag, **how) for flag in (False, True))
        self.assertEqual((ended.tokens, ended.text, ended.finish), ([self.model.eos], "", "eos"))
        self.assertEqual((going.tokens[0], going.finish), (self.model.eos, "length"))

    def test_bad_input_names_its_cause_and_the_model_goes_on(self):
        good = self.model.generate([[5]], max_tokens=2)
        for prompts, how, cause in (
            ("text", {}, "prompts must be a list, not str"),
            ([5, 6], {}, r"prompts\[0\] must be a text"),
            ([[5], [6], [5], [7, 1024]], {}, r"prompts\[3\]: item 2 of prompt is 1024"),
            ([[5.5]], {}, "item 1 of prompt is 5.5"),
            ([[]], {}, "has no tokens"),
            (["\ud800"], {}, "surrogates"),
            ([[5] * 63], {}, "63 prompt tokens and 2 more do not fit the context of 64"),
            ([[5]], {"max_tokens": 0}, "max_tokens must be a whole number from 1"),
            ([[5]], {"temperature": 1}, "needs a seed"),
            ([[5]], {"temperature": math.nan, "seeds": [1]}, "temperature must be a finite number"),
            ([[5]], {"temperature": -1, "seeds": [1]}, "temperature must be 0, or from"),
            ([[5]], {"seeds": [1, 2]}, "one item for each"),
            ([[5]], {"seeds": [2**32]}, "seed must be"),
            ([[5]], {"top_p": 0}, "top_p must be"),
            ([[5]], {"stop": [""]}, "not empty"),
            ([[5]], {"drafts": [[-1]]}, "item 1 of draft is -1"),
            ([[5]], {"adapter": "absent.gguf"}, "cannot open the adapter"),
            ([[5]], {"adapter": small_model()}, "cannot load the adapter"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(LockstepError, cause):
                self.model.generate(prompts, **{"max_tokens": 2, **how})
        self.assertEqual(self.model.generate([[5]], max_tokens=2), good)
        self.assertEqual(self.model.generate([]), [])
