"""The logits hash does not depend on what the process did before, or does meanwhile."""

import unittest

from support import BUILD, HOST, needs_gpu, succeed, tiny_model

from probing import ON_GPU, probe


class History(unittest.TestCase):
    def hashes(self, other, model, *flags, **knobs):
        argv = [BUILD / "lockstep-history", other, "probe", "--quick", "--host", HOST, *flags, model]
        hashes = dict(map(str.split, succeed(argv, {"LOCKSTEP_LOG": "warn", **knobs}).stdout.splitlines()))
        self.assertEqual(list(hashes), ["after-another", "thread-1", "thread-2"])
        return set(hashes.values())

    def test_after_another_model_and_on_two_threads_it_is_as_in_a_fresh_process(self):
        other, model = tiny_model("qwen2", "f16"), tiny_model("1b", "q8_0", layers=1)
        fresh = probe(model)["hash"]
        self.assertEqual(self.hashes(other, model), {fresh})
        self.assertNotIn(fresh, self.hashes(other, model, "--cache-type-k", "q8_0"), "a planted change")

    @needs_gpu
    def test_also_for_bf16_experts_after_a_quantized_model(self):
        other, model = tiny_model("30b", "q4_k_m"), tiny_model("30b", "bf16")
        self.assertEqual(self.hashes(other, model, **ON_GPU), {probe(model, env=ON_GPU)["hash"]})
