"""The probe covers an encoder and its medium's tokens, and run checks and places a tool's encoder."""

import json
import re
import unittest

import support
from support import HOST, LOCKSTEP, needs_gpu, scratch, tiny_encoder

from launching import QUIET, Handed, cache_in_hub, run
from probing import ON_GPU, faults, probe
from toolkit.models.generate import generate_projector

# Loaded first, it stands between libmtmd and the rest of the host.
FAULTS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <llama.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : -1; }

int32_t llama_decode(struct llama_context *context, struct llama_batch batch) {
    float *spoiled = batch.n_tokens == number("FAULT_BATCH") ? batch.embd : NULL;
    const float kept = spoiled ? *spoiled : 0;
    if (spoiled) *spoiled += 1;
    const int32_t status = REAL(llama_decode)(context, batch);
    if (spoiled) *spoiled = kept;
    return status;
}

/* libmtmd reads each encoding back with one call, which nothing else precedes. */
void ggml_backend_tensor_get(const struct ggml_tensor *tensor, void *data, size_t offset, size_t size) {
    static int encodings;
    Dl_info caller;
    REAL(ggml_backend_tensor_get)(tensor, data, offset, size);
    if (!dladdr(__builtin_return_address(0), &caller) || !strstr(caller.dli_fname, "libmtmd")) return;
    if (++encodings == number("FAULT_ENCODING")) ((char *)data)[3 * tensor->nb[1]] ^= 1;
    if (getenv("FAULT_NAN")) *(float *)data = NAN;
}
"""


def files(encoder="qwen3vl"):
    model, projector = tiny_encoder(encoder)
    return model, "--mmproj", projector


def red(report):
    return [row["name"] for row in report["schedules"] if row["result"] == "different"]


class Probe(unittest.TestCase):
    def result(self, *flags, **env):
        return support.run([LOCKSTEP, "probe", "--quick", "--host", HOST, *flags], {**QUIET, **env})

    def with_fault(self, encoder, *flags, **env):
        folder = scratch(self)
        (folder / "faults.c").write_text(FAULTS)
        library = HOST / "lib"
        support.succeed(
            [
                *("cc", "-shared", "-fPIC", "-I", HOST / "include", folder / "faults.c"),
                *("-o", folder / "faults.so", "-Wl,--no-as-needed", library / "libllama.so"),
                *(f"-Wl,-rpath,{library}", "-ldl"),
            ]
        )
        return self.result(*files(encoder), *flags, LD_PRELOAD="faults.so", LD_LIBRARY_PATH=folder, **env)

    def test_a_fault_in_one_batch_of_the_images_tokens(self):
        report = json.loads(self.with_fault("qwen3vl", "--json", FAULT_BATCH=9).stdout)
        self.assertEqual((red(report), report["pass"]), (["image-blocks-9"], False))
        self.assertEqual(report["divergence"]["found"], "op")

    def test_the_last_bit_of_one_embedding(self):
        for encoding, row in ((1, "unfused"), (4, "again")):
            result = self.with_fault("gemma3", FAULT_ENCODING=encoding)
            self.assertEqual(result.returncode, 1, result.stderr)
            self.assertEqual(re.findall(r"(\S+) .* different", result.stdout), [f"image-encoder-{row}"])
            self.assertIn(f"image-encoder-{row}, position 3: the encoder gave other", result.stdout)

    def test_embeddings_that_prove_nothing_are_an_error(self):
        result = self.with_fault("gemma3", FAULT_NAN=1)
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("the image's embeddings hold NaN", result.stderr)

    def test_a_bad_encoder_is_named(self):
        model, flag, projector = files()
        wide = scratch(self) / "wide.gguf"
        generate_projector(wide, "tiny-8b", "tiny-gemma3")
        for flags, cause in (
            ([flag, "absent"], "cannot open the encoder absent"),
            ([flag, model], "cannot load the encoder"),
            ([flag, wide], "mismatch between text model"),
            ([flag, projector, "--mmproj-device", "GPU7"], 'there is no device "GPU7"'),
        ):
            with self.subTest(cause):
                result = self.result(model, *flags)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)

    def test_the_hash_is_the_same_in_host_memory_and_another_on_the_hosts_cpu(self):
        usual, kept, foreign = (
            probe(*files("gemma3"), "--mmproj-device", device, env=QUIET)
            for device in ("LOCKSTEP0", "LOCKSTEP_CPU", "CPU")
        )
        self.assertEqual((faults(usual), faults(kept), kept["media"]), ([], [], usual["media"]))
        self.assertNotEqual(foreign["media"], usual["media"])
        self.assertEqual(foreign["hash"], usual["hash"])
        self.assertIn("IM2COL", [node["op"] for node in foreign["off_device"]])


class Encoders(unittest.TestCase):
    def test_other_hosts_are_probed_too(self):
        for host in support.other_hosts("lib/libmtmd.so"):
            with self.subTest(host):
                self.assertEqual(faults(probe(*files("gemma3"), "--host", host, env=QUIET)), [])

    def test_a_spectrogram_that_the_host_computes_as_a_graph_is_on_the_device(self):
        newest = support.newest_host()
        if not (newest / "lib" / "libmtmd.so").exists():
            self.skipTest("the newest host was built without libmtmd")
        usual, kept = (
            probe(*files("whisper"), "--host", newest, "--mmproj-device", device, env=QUIET)
            for device in ("LOCKSTEP0", "LOCKSTEP_CPU")
        )
        self.assertEqual((faults(usual), faults(kept), kept["media"]), ([], [], usual["media"]))

    @needs_gpu
    def test_a_gpu_gives_the_cpus_hashes_in_the_true_geometry(self):
        for encoder in support.ENCODED_FOR:
            with self.subTest(encoder):
                model, projector = tiny_encoder(encoder)[0], scratch(self) / "mmproj.gguf"
                generate_projector(projector, support.ENCODED_FOR[encoder], encoder, layers=2)
                on_gpu, on_cpu = (
                    probe(model, "--mmproj", projector, "--mmproj-device", device, env=ON_GPU)
                    for device in ("LOCKSTEP0", "LOCKSTEP_CPU")
                )
                self.assertEqual((faults(on_gpu), faults(on_cpu)), ([], []))
                self.assertEqual(on_gpu["media"], on_cpu["media"])


class Run(unittest.TestCase):
    def test_the_probe_takes_the_tools_encoder_where_the_tool_will_have_it(self):
        words = ["-m", *files("gemma3"), "--no-mmproj-offload"]
        handed = Handed(self, "llama-server", *words, flags=["--strict", "--probe", "--quick"])
        self.assertRegex(handed.said, r"\nencoder .*, on LOCKSTEP_CPU\n(?s:.*)\nPASS: 34 of 34")
        self.assertEqual(handed.words, list(map(str, words[:-1])))
        self.assertEqual(handed.variables["MTMD_BACKEND_DEVICE"], "LOCKSTEP_CPU")

    def test_every_way_to_keep_an_encoder_off_the_card_keeps_it_on_the_plugin(self):
        for env in ({"LLAMA_ARG_MMPROJ_OFFLOAD": 0}, {"LLAMA_ARG_NO_MMPROJ_OFFLOAD": 1}):
            for tool in ("llama-server", "serve.sh"):
                handed = Handed(self, tool, "-m", *files(), **env)
                chosen = {
                    name: value for name, value in handed.variables.items() if re.search("MTMD|MMPROJ", name)
                }
                self.assertEqual(chosen, {"MTMD_BACKEND_DEVICE": "LOCKSTEP_CPU"})
                self.assertEqual(support.warnings(handed.said), [])

    def test_an_encoder_that_stays_on_another_backend_draws_a_warning(self):
        script = Handed(self, "serve.sh", "-m", *files(), "--no-mmproj-offload")
        self.assertIn("--no-mmproj-offload gives", script.said)
        self.assertIn("--no-mmproj-offload", script.words)
        other = Handed(self, "llama-server", "-m", *files(), MTMD_BACKEND_DEVICE="CUDA1")
        self.assertIn("the encoder's device, CUDA1, is not Lockstep's", other.said)

    def test_a_batch_that_may_cut_an_image_draws_a_warning(self):
        for encoder, words, expected in (
            ("gemma4", ["-b", 256], ["280"]),
            ("gemma4", ["-b", 256, "--image-max-tokens", 140], []),
            ("gemma4", ["-b", 512, "--image-max-tokens", 560], ["560"]),
            ("qwen3vl", ["-b", 8], []),
        ):
            said = Handed(self, "llama-server", "-m", *files(encoder), *words).said
            self.assertEqual(re.findall(r"changes the answer. Raise it to (\d+)", said), expected, words)

    def test_the_encoder_that_comes_with_a_model_is_checked(self):
        cache, words = scratch(self), ["llama-server", "-hf", "some/model"]
        model = tiny_encoder("gemma3")[0]
        cache_in_hub(cache, "some/model", {"m.gguf": model, "mmproj.gguf": model})
        result = run("--strict", "--", *words, LLAMA_CACHE=cache)
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stderr, r"cannot load the encoder .*/mmproj\.gguf")
        Handed(self, *words, "--no-mmproj", flags=["--strict"], LLAMA_CACHE=cache)
        Handed(self, "llama-completion", *words[1:], flags=["--strict"], LLAMA_CACHE=cache)

    def test_an_encoder_that_is_not_downloaded_does_not_pass(self):
        words = ["llama-server", "-m", tiny_encoder("gemma3")[0], "--mmproj-url", "file:///absent.gguf"]
        said = Handed(self, *words, flags=["--probe", "--quick"], LLAMA_CACHE=scratch(self)).said
        self.assertRegex(said, r"TEXT ONLY: 18 of 18 .* images and sound were not probed")
        self.assertIn("not downloaded yet", run("--strict", "--", *words, LLAMA_CACHE=scratch(self)).stderr)
