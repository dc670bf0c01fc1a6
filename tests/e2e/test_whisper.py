"""whisper.cpp as a host, with the real weights of Whisper tiny. Give its prefix with --other-host."""

import importlib.util
import re
import shutil
import unittest

import support
from support import HOST, MODELS, PLUGIN, needs_gpu, scratch

from probing import ON_GPU, ON_REFERENCE
from toolkit.errors import OfflineError
from toolkit.models import whisper

SENTENCE = "Hello. How are you today? My name is John."

# whisper.cpp shows neither the encoder's input and output nor where its nodes run. Its first graph takes the
# spectrogram, and its second ends the encoder.
WITNESS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>

static void save(const char *variable, const struct ggml_tensor *tensor) {
    void *bytes = malloc(ggml_nbytes(tensor));
    FILE *file = fopen(getenv(variable), "wb");
    ggml_backend_tensor_get(tensor, bytes, 0, ggml_nbytes(tensor));
    fwrite(bytes, 1, ggml_nbytes(tensor), file);
    fclose(file);
}

enum ggml_status ggml_backend_sched_graph_compute(ggml_backend_sched_t scheduler, struct ggml_cgraph *graph) {
    static int graphs;
    if (++graphs == 1) save("SPECTROGRAM", ggml_graph_get_tensor(graph, "mel"));
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor *node = ggml_graph_node(graph, i);
        ggml_backend_t backend = ggml_backend_sched_get_tensor_backend(scheduler, node);
        if (!node->view_src || node->op == GGML_OP_CPY) fprintf(stderr, "@%s\n", ggml_backend_name(backend));
    }
    const enum ggml_status status =
        ((__typeof__(&ggml_backend_sched_graph_compute))dlsym(RTLD_NEXT, __func__))(scheduler, graph);
    if (graphs == 2) save("ENCODING", ggml_graph_node(graph, -1));
    return status;
}
"""


def words(text):
    return re.findall(r"\w+", text.lower())


class Heard:
    """One run of whisper-cli on the spoken sentence."""

    def __init__(self, test, env, *flags):
        folder = scratch(test)
        sound, spectrogram, encoding = folder / "speech.wav", folder / "in", folder / "out"
        (folder / "witness.c").write_text(WITNESS)
        support.succeed(
            [
                "cc",
                "-shared",
                "-fPIC",
                "-I",
                HOST / "include",
                folder / "witness.c",
                "-o",
                folder / "witness.so",
            ]
        )
        support.succeed(["espeak-ng", "-v", "en-us", "-s", 140, "-w", sound, SENTENCE])
        witness = {
            "LD_PRELOAD": "witness.so",
            "LD_LIBRARY_PATH": folder,
            "SPECTROGRAM": spectrogram,
            "ENCODING": encoding,
        }
        argv = [test.program, "-m", test.model, "-f", sound, "-t", 1, "--no-timestamps", *flags]
        result = support.succeed(argv, {**witness, **env})
        self.text, self.warnings = result.stdout.strip(), support.warnings(result.stderr)
        self.backends = set(re.findall(r"^@(\w+)$", result.stderr, re.M))
        self.spectrogram, self.encoding = spectrogram.read_bytes(), encoding.read_bytes()


class Whisper(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.program = support.other_hosts("bin/whisper-cli")[0] / "bin" / "whisper-cli"
        if not shutil.which("espeak-ng"):
            raise unittest.SkipTest("espeak-ng is not installed")
        try:
            cls.source, cls.model = whisper.converted(MODELS)
        except OfflineError as error:
            raise unittest.SkipTest(f"no Whisper: {error}") from error

    def on_plugin(self, device, *flags):
        heard = Heard(self, {"GGML_BACKEND_PATH": PLUGIN, **device}, *flags)
        self.assertEqual((heard.backends, heard.warnings), ({"LOCKSTEP0"}, []))
        return heard

    def test_a_sentence_gets_the_transcript_of_the_hosts_cpu(self):
        theirs = Heard(self, {**support.ONE_HOST_THREAD, "GGML_DISABLE_VULKAN": 1})
        self.assertNotIn("LOCKSTEP0", theirs.backends)
        self.assertEqual(words(theirs.text), words(SENTENCE))
        self.assertEqual(self.on_plugin(ON_REFERENCE).text, theirs.text)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "torch is not installed")
    def test_the_encoder_is_close_to_its_original(self):
        """With flash attention whisper.cpp also attends to the keys that pad its cache, on any backend."""
        import torch
        from transformers import WhisperModel

        heard = self.on_plugin(ON_REFERENCE, "--no-flash-attn")
        spectrogram = torch.frombuffer(bytearray(heard.spectrogram), dtype=torch.float32).reshape(1, 80, -1)
        ours = torch.frombuffer(bytearray(heard.encoding), dtype=torch.float32)
        with torch.no_grad():
            exact = WhisperModel.from_pretrained(self.source).encoder(spectrogram).last_hidden_state.flatten()
        self.assertLess((ours - exact).square().sum() / exact.square().sum(), 1e-4)

    @needs_gpu
    def test_a_gpu_gives_the_cpus_bits(self):
        on_gpu, on_cpu = self.on_plugin(ON_GPU), self.on_plugin(ON_REFERENCE)
        self.assertEqual(on_gpu.text, on_cpu.text)
        self.assertTrue(on_gpu.encoding == on_cpu.encoding)
