"""What Lockstep 0.1.0 wrote, in numerics 1, still verifies or loads."""

import json
import shutil
import unittest

from support import scratch, succeed, tiny_adapter, tiny_model

from api import LockstepError, load
from probing import ON_REFERENCE, tokens
from programs import SCENARIOS
from receipts import GOLDEN, Receipts, sealed, verify
from serving import GREEDY, Server, steps

RELEASED = GOLDEN.with_name("numerics1")
FAMILIES = {"hopper", "ampere", "turing"}


def released(name):
    return json.loads((RELEASED / f"receipt-{name}.json").read_text())


class OldReceipts(Receipts):
    def test_each_kind_of_model_and_cache(self):
        """A file's name gives its model's shape and type."""
        names = [path.stem.removeprefix("receipt-") for path in RELEASED.glob("receipt-*.json")]
        self.assertEqual({released(name)["family"] for name in names}, FAMILIES)
        for name in names:
            with self.subTest(name):
                self.assert_passes(verify(self, tiny_model(*name.rsplit("-", 1)), released(name)))

    def test_each_verifies_in_its_own_family_and_numerics_alone(self):
        """Turing's bf16 products are Hopper's. Its f16 products, here those of the adapter, are Ampere's."""
        model, flags = tiny_model("1b", "bf16"), ("--lora", tiny_adapter("1b"))
        for family in ("ampere", "turing"):
            receipt = json.loads(GOLDEN.with_name(f"receipt-{family}.json").read_text())
            report = self.assert_passes(verify(self, model, receipt, *flags))
            self.assertIn(f", {family} family, numerics version 1\n", report)
            others = [{"family": other} for other in FAMILIES - {family}]
            for change in (*others, {"family": "any", "numerics_version": 2}):
                result = verify(self, model, sealed({**receipt, **change}), *flags)
                self.assert_differs(result, "token 1 of 8.*logits have the SHA-256")

    def test_the_choice_of_devices_does_not_matter(self):
        model, receipt = tiny_model("30b", "q4_k_m"), released("30b-q4_k_m")
        self.assert_passes(verify(self, model, receipt, "--cpu-moe", "--device", "LOCKSTEP0"))
        self.assert_passes(verify(self, model, receipt, LOCKSTEP_DEVICE="cuda", CUDA_VISIBLE_DEVICES=""))

    def test_each_format_on_each_instruction_set(self):
        for simd in ("baseline", "avx2", "auto"):
            with self.subTest(simd):
                succeed([SCENARIOS, "numerics1"], {**ON_REFERENCE, "LOCKSTEP_SIMD": simd})
                self.assert_passes(
                    verify(self, tiny_model("30b", "q4_k_m"), released("30b-q4_k_m"), LOCKSTEP_SIMD=simd)
                )


class FromPython(unittest.TestCase):
    def test_the_model_keeps_its_own_bits_afterwards(self):
        model, receipt = load(self, tiny_model("30b", "q4_k_m"), cpu_moe=True), released("30b-q4_k_m")
        before = model.score(["One two"])
        self.assertIn("ampere family, numerics version 1", model.verify(receipt).report)
        self.assertTrue(model.verify(receipt))
        self.assertFalse(model.verify(sealed({**receipt, "family": "hopper"})))
        with self.assertRaisesRegex(LockstepError, "names its own family"):
            model.verify(receipt, family="ampere")
        self.assertEqual(model.score(["One two"]), before)
        self.assertTrue(model.verify(model.record("Hi", scratch(self) / "new.json", max_tokens=1)))

    def test_an_adapter_and_a_response(self):
        path = tiny_model("1b", "bf16")
        model = load(self, path)
        self.assertTrue(model.verify(GOLDEN.with_name("receipt-turing.json"), adapter=tiny_adapter("1b")))
        answer = Server(self, path).complete("Hi", n_predict=1, **GREEDY)
        self.assertIn("turing family, numerics version 1", model.verify(answer, family="turing").report)
        with self.assertRaisesRegex(LockstepError, 'not "volta"'):
            model.verify(answer, family="volta")


class SavedState(unittest.TestCase):
    def test_a_slot_is_restored_and_continues_alike_under_any_batching(self):
        """The slot holds the first 6 tokens of the prompt."""
        folder, prompt = scratch(self), tokens(2, 12)
        shutil.copy(RELEASED / "slot-1b-q8_0.bin", folder / "slot")
        answers = []
        for batch in (1, 512):
            server = Server(
                self, tiny_model("1b", "q8_0"), "-np", 1, "-ub", batch, "--slot-save-path", folder
            )
            server.ask("/slots/0?action=restore", {"filename": "slot"})
            answer = server.complete(prompt, cache_prompt=True, n_predict=2, **GREEDY)
            self.assertEqual(answer["timings"]["cache_n"], 6)
            answers.append(steps(answer))
        self.assertEqual(answers[0], answers[1])
        fresh = steps(server.complete(prompt, n_predict=2, **GREEDY))
        self.assertNotEqual(answers[0], fresh)
        self.assertAlmostEqual(answers[0][0]["logprob"], fresh[0]["logprob"], delta=0.05)
