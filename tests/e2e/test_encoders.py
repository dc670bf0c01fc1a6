"""llama-server gives a client with an image or a sound the same answer however it is served."""

import base64
import hashlib
import io
import unittest
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import support
from support import needs_gpu, tiny_encoder

from probing import ON_GPU, ON_REFERENCE, usual_device
from serving import GREEDY, HOST_CPU, PLUGIN, Server, events, request, steps

MARKER = "<media>"
ALL_ON_HOST_CPU = (*HOST_CPU, "--no-mmproj-offload")
NGRAMS = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1, "--spec-ngram-simple-size-m", 2)
KEEP_DRAFTS = ("--repeat-last-n", 0)  # which run would take from a recurrent model
CROWD = ("-np", 3, "--kv-unified", "-c", 4096)


def noise(seed, size):
    return hashlib.shake_128(bytes([seed])).digest(size)


def image(seed):
    width, height = 100 + 60 * seed, 130
    return b"P6 %d %d 255\n" % (width, height) + noise(seed, 3 * width * height)


def sound(seed):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(noise(seed, 16000))
    return file.getvalue()


class Checks:
    encoder, medium = "", staticmethod(image)
    ops: tuple[str, ...] = ()  # that the plugin must be seen to run

    def serve(self, *flags, env=ON_REFERENCE, backend=PLUGIN):
        model, projector = tiny_encoder(self.encoder)
        sizes = ("--image-min-tokens", 8, "--image-max-tokens", 96)
        env = {**env, "LLAMA_MEDIA_MARKER": MARKER, "LOCKSTEP_LOG": "plan"}
        return Server(self, model, "--mmproj", projector, *sizes, *flags, env=env, backend=backend)

    def prompt(self, client):
        data = base64.b64encode(self.medium(client)).decode()
        return {"prompt_string": f"ba {MARKER} de fi", "multimodal_data": [data]}

    def answer(self, server, client):
        return steps(server.ask("/completion", request(self.prompt(client), n_predict=6, **GREEDY)))

    def alone(self, server):
        return [self.answer(server, client) for client in range(2)]

    def together(self, server):
        """A long answer to a text shares the batches."""
        long = request("ba de", n_predict=60, stream=True)
        with server.send("/completion", long), ThreadPoolExecutor(2) as pool:
            return list(pool.map(self.answer, [server] * 2, range(2)))

    def test_no_op_is_declined_and_other_clients_change_nothing(self):
        server = self.serve(*CROWD)
        alone = self.alone(server)
        self.assertNotEqual(alone[0], alone[1], "the answer depends on the medium")
        self.assertEqual(self.together(server), alone)
        self.assertEqual(support.warnings(server.output()), [])
        for op in self.ops:
            self.assertTrue(f"lockstep: plan: {op} " in server.output(), op)

    def test_staggered_clients_with_drafts_get_what_they_get_alone(self):
        prompts = {300: "ba de", 60: self.prompt(0), 50: self.prompt(1)}
        bodies = [
            request(prompt, n_predict=length, n_probs=0, **GREEDY) for length, prompt in prompts.items()
        ]
        plain, drafting = self.serve(), self.serve(*CROWD, *NGRAMS, *KEEP_DRAFTS, env=usual_device())
        alone = [plain.ask("/completion", body)["tokens"] for body in bodies]
        with ExitStack() as stack:  # each is sent once the one before has its first token
            streams = [
                stack.enter_context(drafting.send("/completion", {**b, "stream": True})) for b in bodies
            ]
            crowd = [list(events(stream)) for stream in streams]
        self.assertEqual([[token for event in each for token in event["tokens"]] for each in crowd], alone)
        self.assertGreater(sum(each[-1]["timings"].get("draft_n", 0) for each in crowd[1:]), 0)

    def test_the_hosts_cpu_gives_nearly_the_same_first_token(self):
        ours, theirs = (self.answer(self.serve(backend=each), 1)[0] for each in (PLUGIN, ALL_ON_HOST_CPU))
        self.assertEqual(ours["id"], theirs["id"])
        self.assertAlmostEqual(ours["logprob"], theirs["logprob"], delta=0.15)

    @needs_gpu
    def test_a_gpu_gives_the_cpus_answers(self):
        self.assertEqual(self.alone(self.serve(env=ON_GPU)), self.alone(self.serve()))


class Gemma3(Checks, unittest.TestCase):
    encoder, ops = "gemma3", ("IM2COL", "POOL_2D")

    def test_an_encoder_in_host_memory_changes_nothing(self):
        server = self.serve("--no-mmproj-offload")
        self.assertEqual(self.answer(server, 0), self.answer(self.serve(), 0))
        self.assertTrue("lockstep: plan: IM2COL " in server.output())

    def test_an_image_that_is_cut_into_batches_gets_another_answer_and_a_warning(self):
        """Its tokens attend to one another, but only within a batch."""
        servers = [self.serve(*flags) for flags in ([], ["-b", 16], ["-b", 15])]
        whole, exact, cut = (self.answer(server, 0) for server in servers)
        self.assertEqual(
            ["--batch-size changes" in server.output() for server in servers], [False, False, True]
        )
        self.assertEqual(exact, whole)
        self.assertNotEqual(cut, whole)


class Gemma4(Checks, unittest.TestCase):
    encoder, ops = "gemma4", ("IM2COL", "POOL_2D")


class Qwen3Vl(Checks, unittest.TestCase):
    encoder, ops = "qwen3vl", ("IM2COL", "UPSCALE")

    def answers_by_ubatch(self, backend):
        """The image has 72 tokens. For a few, the host's CPU has only one kernel."""
        return [self.answer(self.serve("-ub", size, backend=backend), 8) for size in (512, 3)]

    def test_the_micro_batch_changes_nothing_as_it_does_on_the_hosts_cpu(self):
        self.assertEqual(*self.answers_by_ubatch(PLUGIN))
        self.assertNotEqual(*self.answers_by_ubatch(ALL_ON_HOST_CPU))


class Whisper(Checks, unittest.TestCase):
    encoder, ops = "whisper", ("IM2COL", "POOL_1D")
    medium = staticmethod(sound)
