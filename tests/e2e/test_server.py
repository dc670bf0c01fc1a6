"""llama-server gives a client the same tokens and probabilities however it is served.

Each check returns the ways of serving that changed an answer. On the plugin there must be none. On the
host's CPU backend and on stock ggml-cuda there must be some, which shows that the check can fail.
"""

import unittest

from support import has_blas, needs_gpu, needs_peer, scratch, tiny_model

from probing import tokens
from serving import (
    HOST_CPU,
    PLUGIN,
    SAMPLINGS,
    STOCK_CUDA,
    Server,
    by_index,
    events,
    messages,
    request,
    steps,
)

CLIENTS = 8


def stream_steps(response):
    """Reads a streamed answer to its end."""
    with response:
        parts = list(events(response))
    return [step for part in parts for step in part.get("completion_probabilities", [])], parts[-1]


class Checks:
    backend = PLUGIN
    shape = "1b"

    def serve(self, *flags):
        return Server(self, tiny_model(self.shape, "q4_k_m"), *flags, backend=self.backend)

    def among_clients(self, *flags):
        """Each client starts once the one before has its first token. Two pairs have the same request."""
        server = self.serve("-np", CLIENTS, *flags)
        samplings = list(SAMPLINGS.values())
        bodies = [
            request(tokens(client % 6, 36 - 5 * (client % 6)), n_predict=16, **samplings[client % 2])
            for client in range(CLIENTS)
        ]
        alone = [steps(server.ask("/completion", body)) for body in bodies[:6]]
        self.assertEqual(list(map(len, alone)), [16] * 6)
        # A fast device would finish one client before the next arrives, so a long answer keeps it busy.
        with server.send("/completion", request(tokens(9, 3), n_predict=250, stream=True, id_slot=0)):
            responses = [server.send("/completion", {**body, "stream": True}) for body in bodies]
        together, ends = zip(*map(stream_steps, responses))
        self.assertGreater(len({end["id_slot"] for end in ends}), 1)
        at_once = server.ask("/completion", {**bodies[0], "prompt": [body["prompt"] for body in bodies]})
        self.assertEqual(len({answer["id_slot"] for answer in at_once}), CLIENTS)
        greedy = by_index(at_once)[::2]
        changed = [f"client {n}" for n in range(CLIENTS) if together[n] != alone[n % 6]]
        return changed + [f"prompt {2 * n} of 8" for n in range(4) if steps(greedy[n]) != alone[2 * n % 6]]

    def test_clients_in_a_shared_cache(self):
        self.judge(self.among_clients("--kv-unified"))

    def test_clients_with_a_cache_each(self):
        self.judge(self.among_clients("--no-kv-unified"))

    def test_the_prompt_cache(self):
        server, prompt, changed = self.serve("-np", 1), tokens(1, 45), []
        for name, sampling in SAMPLINGS.items():
            fresh, cached = (server.complete(prompt, cache_prompt=on, **sampling) for on in (False, True))
            self.assertEqual(fresh["timings"]["cache_n"], 0)
            self.assertGreater(cached["timings"]["cache_n"], 0)
            changed += [name] if steps(cached) != steps(fresh) else []
        self.judge(changed)

    def test_a_chat_split_at_its_history(self):
        server, changed = self.serve("-np", 1, "--chat-template", "chatml"), []

        def chat(*turns, **settings):
            body = {**request(None, logprobs=True, top_logprobs=5, **settings), "messages": messages(turns)}
            answer = server.ask("/v1/chat/completions", body)
            return answer["choices"][0], answer["timings"]["cache_n"]

        for name, sampling in SAMPLINGS.items():
            first, _ = chat("ba de", **sampling)
            turns = ("ba de", first["message"]["content"], "ko")
            (split, reused), (whole, none) = (
                chat(*turns, cache_prompt=on, **sampling) for on in (True, False)
            )
            self.assertEqual((reused > 0, none, len(whole["logprobs"]["content"])), (True, 0, 12))
            changed += [name] if split != whole else []
        self.judge(changed)

    def test_a_slot_restored_in_another_server(self):
        flags = ("-np", 2, "--slot-save-path", scratch(self))
        first, second, changed = self.serve(*flags), self.serve(*flags), []
        for name, sampling in SAMPLINGS.items():
            prompt = tokens(2, 30)
            prompt += first.complete(prompt, id_slot=0, **sampling)["tokens"] + tokens(3, 4)
            saved = first.ask("/slots/0?action=save", {"filename": "slot"})["n_saved"]
            second.ask("/slots/1?action=restore", {"filename": "slot"})
            restored = second.complete(prompt, id_slot=1, cache_prompt=True, **sampling)
            self.assertEqual((saved, restored["timings"]["cache_n"]), (41, 41))
            changed += [name] if steps(restored) != steps(first.complete(prompt, **sampling)) else []
        self.judge(changed)


class OnThePlugin(Checks, unittest.TestCase):
    def judge(self, changed):
        self.assertEqual(changed, [])


@needs_gpu
class WithExperts(OnThePlugin):
    shape = "30b"


class Faulty(Checks):
    def judge(self, changed):
        self.assertNotEqual(changed, [])


@unittest.skipUnless(has_blas(), "without BLAS, the host's CPU passes some of these")
class OnTheHostsCpu(Faulty, unittest.TestCase):
    backend = HOST_CPU


@needs_peer
class OnStockCuda(Faulty, unittest.TestCase):
    backend = STOCK_CUDA
