"""An encoder gives a text the same embedding alone and at any place in a batch, mean pooling included."""

import math
import unittest
from concurrent.futures import ThreadPoolExecutor

import support
from support import needs_gpu, needs_peer, real_model, tiny_model

from probing import ON_GPU, ON_REFERENCE, tokens
from serving import HOST_CPU, PLUGIN, STOCK_CUDA, Server, by_index
from toolkit.models.minilm import MINILM

TEXTS = [
    "A man is playing a guitar.",
    "Someone strums an instrument.",
    "Interest rates rose sharply in the second quarter, unexpectedly.",
    "No.",
]


def cosine(a, b):
    return math.fsum(x * y for x, y in zip(a, b)) / (math.hypot(*a) * math.hypot(*b))


class Embedding(unittest.TestCase):
    def serve(self, model, *flags, **settings):
        return Server(self, model, "--embeddings", "-np", 4, "--kv-unified", "-c", 512, *flags, **settings)

    def embed(self, server, *texts):
        """The texts of one request share a batch."""
        answers = server.ask("/embedding", {"content": texts, "embd_normalize": -1})
        return [answer["embedding"][0] for answer in by_index(answers)]

    def changes(self, server, texts):
        """The embeddings of the texts alone, and the rotations of the batch that give others."""
        alone = [self.embed(server, text)[0] for text in texts]
        turns = range(len(texts))
        return alone, [
            n for n in turns if self.embed(server, *texts[n:], *texts[:n]) != alone[n:] + alone[:n]
        ]


class MiniLm(Embedding):
    def test_a_text_has_one_embedding_which_is_near_the_cpus_and_has_its_meaning(self):
        model = real_model(MINILM, "f16")
        server = self.serve(model)
        ours, changed = self.changes(server, TEXTS)
        self.assertEqual(changed, [])
        self.assertEqual(support.warnings(server.output()), [])
        theirs, changed = self.changes(self.serve(model, backend=HOST_CPU), TEXTS)
        self.assertNotEqual(changed, [], "the host's CPU depends on the batch")
        self.assertGreater(min(map(cosine, ours, theirs)), 0.9999)
        self.assertGreater(cosine(ours[0], ours[1]), cosine(ours[0], ours[2]) + 0.3)


class Generated(Embedding):
    texts = tuple(tokens(seed, count) for seed, count in enumerate((33, 2, 17, 40)))

    def changed(self, *flags, backend=PLUGIN):
        return self.changes(self.serve(tiny_model("bert", "q8_0"), *flags, backend=backend), self.texts)[1]

    def test_with_and_without_flash_attention(self):
        self.assertEqual([self.changed("-fa", choice) for choice in ("on", "off")], [[], []])

    @needs_peer
    def test_stock_cuda_depends_on_the_batch(self):
        self.assertNotEqual(self.changed(backend=STOCK_CUDA), [])


@needs_gpu
class FreshProcesses(Embedding):
    def test_a_large_graphs_first_run_equals_its_replays(self):
        model, text = tiny_model("bert", "f16", layers=12), tokens(0, 306)

        def runs(env):
            server = self.serve(model, env=env)
            embeddings = {tuple(self.embed(server, text)[0]) for _ in range(4)}
            server.stop()
            return embeddings

        with ThreadPoolExecutor(5) as pool:
            results = list(pool.map(runs, [ON_REFERENCE, {**ON_GPU, "LOCKSTEP_GRAPHS": 0}, *[ON_GPU] * 20]))
        self.assertEqual(len(set().union(*results)), 1)
