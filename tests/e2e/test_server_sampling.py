"""With --backend-sampling the plugin draws the tokens, and a seed draws the same ones in any batch."""

import unittest

from support import tiny_model

from probing import scheduled_nodes, tokens
from serving import GREEDY, SEEDED, Server, by_index

PROMPTS = [tokens(seed, 4 + 3 * seed) for seed in range(3)]
# Each sampler that llama.cpp can run on a backend. A request for probabilities would be served by the host.
FILTERS = {"top_k": 20, "top_p": 0.9, "min_p": 0.02, "n_probs": 0}


class BackendSampling(unittest.TestCase):
    def drawn(self, server, prompts, **settings):
        answers = server.complete(prompts, n_predict=24, **FILTERS, **settings)
        return [answer["tokens"] for answer in by_index(answers)]

    def test_tokens_do_not_depend_on_neighbours(self):
        flags = ("-np", len(PROMPTS), "--backend-sampling", "--verbose")
        server = Server(self, tiny_model("1b", "q8_0", layers=1), *flags, env={"GGML_SCHED_DEBUG": 2})
        alone = {}
        for name, sampling in {
            "greedy": GREEDY,
            "seeded": SEEDED,
            "another seed": {**SEEDED, "seed": 8},
        }.items():
            alone[name] = [self.drawn(server, [prompt], **sampling)[0] for prompt in PROMPTS]
            self.assertEqual(self.drawn(server, PROMPTS, **sampling), alone[name], name)
        self.assertNotEqual(alone["seeded"], alone["another seed"])
        self.assertEqual(self.drawn(server, PROMPTS, backend_sampling=False, **GREEDY), alone["greedy"])
        nodes = scheduled_nodes(server.output())
        self.assertIn("CUMSUM", {op for op, _, backend in nodes if backend == "LOCKS"})
        self.assertEqual({(op, name) for op, name, backend in nodes if backend != "LOCKS"}, set())
