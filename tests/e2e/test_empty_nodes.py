"""A micro-batch without outputs has nodes with no rows, wherever the weights lie."""

import unittest

from support import HOST, LOCKSTEP, MODELS, needs_gpu, succeed, tiny_model

from probing import ON_GPU, tokens
from serving import SEEDED, Server, steps
from toolkit.models.generate import generated
from toolkit.models.shapes import SHAPES, tiny_decoders

DECODERS = tiny_decoders(newest_host=False)
WITH_EXPERTS = [shape for shape in DECODERS if SHAPES[shape].experts]
PLACEMENTS = (("-ngl", 0), ("-ngl", 2), ("-ot", "blk=CPU,output=CPU"))


def served(test, model, prompt, *flags, env=None):
    server = Server(test, model, *flags, env=env)
    try:
        return steps(server.complete(prompt, **SEEDED, n_predict=2))
    finally:
        server.stop()


class WithoutOutputs(unittest.TestCase):
    def assert_same_everywhere(self, shape, placements):
        model = tiny_model(shape, "q8_0")
        prompt = tokens(0, 21)
        expected = served(self, model, prompt)
        for placement in placements:
            with self.subTest(shape, placement=placement):
                self.assertEqual(served(self, model, prompt, "-ub", 8, *placement), expected)

    def test_dense_and_recurrent_models_give_the_bits_of_a_full_offload(self):
        for shape in DECODERS:
            if shape not in WITH_EXPERTS:
                self.assert_same_everywhere(shape, PLACEMENTS)

    def test_expert_models_give_the_bits_of_a_full_offload(self):
        for shape in WITH_EXPERTS:
            self.assert_same_everywhere(shape, (*PLACEMENTS, ("--cpu-moe",)))

    def test_llama_bench_takes_a_prompt_of_two_micro_batches(self):
        bench = ["llama-bench", "-m", tiny_model("30b", "q8_0"), "-t", 1, "-r", 1, "--no-warmup"]
        result = succeed([LOCKSTEP, "run", "--host", HOST, "--", *bench, "-ncmoe", 999, "-p", 600, "-n", 0])
        self.assertIn("pp600", result.stdout)


@needs_gpu
class FullSize(unittest.TestCase):
    def test_the_30b_answers_2000_tokens_with_its_experts_in_host_memory(self):
        model = generated(MODELS, "30b", "q4_k_m", None)
        prompt = tokens(0, 2000)
        expected = served(self, model, prompt, "-c", 4096, env=ON_GPU)
        self.assertEqual(served(self, model, prompt, "-c", 4096, "--cpu-moe", env=ON_GPU), expected)
