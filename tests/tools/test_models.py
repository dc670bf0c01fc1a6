"""The model generator, judged by the host's own dequantizers and by llama.cpp itself."""

import ctypes
import math
import struct
import unittest
from collections import Counter
from dataclasses import replace
from unittest import mock

import gguf

from support import HOST, ROOT, newest_host, run, scratch, succeed, tiny_model

from toolkit.errors import ToolError
from toolkit.files import sha256
from toolkit.models import ggml, weights
from toolkit.models.architectures import parts
from toolkit.models.generate import generate
from toolkit.models.quants import COMMON_QUANTS, QUANTS, RARE_TYPES
from toolkit.models.shapes import SHAPES, tiny_decoders
from toolkit.setup import packages

MODEL_TOOL = ROOT / "tools" / "model"
TYPES = [ggml.F32, ggml.F16, ggml.BF16, ggml.F8_E4M3, *weights.SCALES, *weights.FP4_SCALES]


def dequantize(kind, data):
    count = len(data) // kind.block_bytes * kind.block_values
    if kind == ggml.F32:
        return struct.unpack(f"<{count}f", data)
    plain = {ggml.F16: "ggml_fp16_to_fp32_row", ggml.BF16: "ggml_bf16_to_fp32_row"}
    host = newest_host() if kind == ggml.F8_E4M3 else HOST
    library = ctypes.CDLL(str(next(host.glob("*/libggml-base.so"))))
    values = (ctypes.c_float * count)()
    library[plain.get(kind, f"dequantize_row_{kind.name.replace('k', 'K')}")](
        data, values, ctypes.c_int64(count)
    )
    return values[:]


def complete(model, *flags):
    argv = [HOST / "bin" / "llama-completion", "-m", model, "--device", "none", "-t", 1, "-c", 256]
    return succeed([*argv, "-p", "Hello there", "-n", 32, "--seed", 1, *flags]).stdout


class Weights(unittest.TestCase):
    def test_the_types_agree_with_the_gguf_package(self):
        known = {kind.name.lower(): (kind, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
        ours = {kind.name: (kind.number, kind.block_values, kind.block_bytes) for kind in TYPES}
        shared = ours.keys() & known.keys()
        self.assertGreater(len(shared), 20)
        self.assertEqual({name: ours[name] for name in shared}, {name: known[name] for name in shared})

    def test_each_type_dequantizes_to_centred_values_of_the_size_asked_for(self):
        for kind in TYPES:
            for rms in (1.0, 1 / math.sqrt(15360)):
                with self.subTest(kind=kind.name, rms=rms):
                    values = dequantize(kind, b"".join(weights.matrix("seed", kind, 1024, 128, rms)))
                    self.assertEqual(len(values), 1024 * 128)
                    self.assertAlmostEqual(
                        math.sqrt(sum(v * v for v in values) / len(values)) / rms, 1, delta=0.1
                    )
                    self.assertLess(abs(sum(values) / len(values)), 0.03 * rms)

    def test_rows_differ_in_a_matrix_larger_than_its_pool(self):
        for kind, rows in ((ggml.Q4_K, 20000), (ggml.Q4_0, 70000), (ggml.F16, 4096)):
            with self.subTest(kind=kind.name):
                pieces = list(weights.matrix("seed", kind, 1024, rows, 1.0))
                self.assertGreater(len(pieces), 1)
                data = b"".join(pieces)
                size = len(data) // rows
                self.assertEqual(len({data[n : n + size] for n in range(0, len(data), size)}), rows)


class Generator(unittest.TestCase):
    def test_every_shape_and_format_generates_varied_text(self):
        cases = [(shape, "q4_k_m") for shape in tiny_decoders(newest_host=False)]
        for shape, quant in cases + [("1b", quant) for quant in (*COMMON_QUANTS, "mixed")]:
            with self.subTest(shape=shape, quant=quant):
                text = complete(tiny_model(shape, quant), "--check-tensors")
                self.assertTrue(text.strip().startswith("Hello there") and text.isascii(), text)
                self.assertGreater(len(set(zip(text, text[1:]))), 24, text)

    def test_bytes_are_the_same_everywhere(self):
        # If a deliberate change moves these, raise the shape's revision and record the golden hashes again.
        expected = {
            ("tiny-1b", "bf16"): "5adffebb22caebfb483168e9c660d392",
            ("tiny-30b", "q4_k_m"): "7bf64a9970a1c44f667d4b54df1171e0",
            ("tiny-1b", "f8_e4m3"): "a18a76ddc5ac5360e17187b9ddad3405",
            ("tiny-qwen2", "q8_0"): "5ca477860c5b92530d230eabc57029f5",
        }
        path = scratch(self) / "model.gguf"
        for (shape, quant), digest in expected.items():
            generate(path, shape, quant)
            self.assertEqual(sha256(path)[:32], digest, (shape, quant))

    def test_a_full_disk_is_reported_before_anything_is_written(self):
        directory = scratch(self)
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000)):
            self.assertRaisesRegex(
                ToolError, "GB are free", generate, directory / "model.gguf", "tiny-1b", "f16"
            )
        self.assertEqual(list(directory.iterdir()), [])

    def test_a_model_written_by_several_processes_is_the_same(self):
        path = scratch(self) / "model.gguf"
        with mock.patch("toolkit.models.generate.PARALLEL_BYTES", 0):
            generate(path, "tiny-30b", "q4_k_m")
        self.assertEqual(sha256(path), sha256(tiny_model("30b", "q4_k_m")))

    def test_full_shapes_have_the_parameters_of_the_models_they_stand_for(self):
        # 1b, Mamba-2 and the Gemmas have an output head of their own, which their namesakes share with the
        # embeddings.
        sizes = {
            "8b": 8.03,
            "1b": 1.50,
            "12b": 12.77,
            "30b": 30.53,
            "gpt-oss-20b": 20.91,
            "deepseek-16b": 15.71,
        }
        sizes |= {"gemma4-12b": 12.91, "gemma4-31b": 32.11, "gemma4-e4b": 8.13, "mamba2-3b": 2.83}
        for name, billions in sizes.items():
            count = sum(math.prod(part.tensor.shape) for part in parts(SHAPES[name], QUANTS["q4_k_m"]))
            self.assertAlmostEqual(count / 1e9, billions, places=2, msg=name)

    def test_bonsai_has_the_published_counts_of_tensors_and_parameters(self):
        tensors = [
            part.tensor for part in parts(replace(SHAPES["bonsai-27b"], mtp_layers=0), QUANTS["tq1_0"])
        ]
        self.assertEqual(
            Counter(tensor.type.name for tensor in tensors), {"tq1_0": 402, "bf16": 96, "f32": 353}
        )
        self.assertEqual(sum(math.prod(tensor.shape) for tensor in tensors), 26_895_998_464)

    def test_three_mixed_layers_hold_every_rare_type(self):
        content = parts(replace(SHAPES["tiny-1b"], layers=3), QUANTS["mixed"])
        self.assertEqual({part.tensor.type for part in content}, {*RARE_TYPES, ggml.F32, ggml.Q8_0})

    def test_q4_k_m_has_q6_k_in_the_head_and_in_odd_layers(self):
        content = parts(replace(SHAPES["8b"], layers=3), QUANTS["q4_k_m"])
        self.assertEqual(
            [part.tensor.name for part in content if part.tensor.type == ggml.Q6_K],
            ["blk.1.attn_v.weight", "blk.1.ffn_down.weight", "output.weight"],
        )


class ModelCommand(unittest.TestCase):
    def test_seed_and_layers_each_give_another_model(self):
        directory = scratch(self)
        texts = set()
        for flags in ([], ["--seed", 7], ["--layers", 3]):
            path = succeed([MODEL_TOOL, "tiny-1b", "Q4_0", "--models", directory, *flags]).stdout.strip()
            texts.add(complete(path))
        self.assertEqual(len(texts), 3)
        self.assertEqual(len(list(directory.iterdir())), 3)

    def test_generating_imports_nothing_that_only_converting_needs(self):
        argv = [MODEL_TOOL, "tiny-1b", "q4_0", "--models", scratch(self)]
        imports = succeed(argv, {"PYTHONPROFILEIMPORTTIME": 1}).stderr
        self.assertEqual(set(imports.split()) & set(packages.TESTING), set(packages.GENERATING))

    def test_a_truncated_model_is_written_again(self):
        path = scratch(self) / "model.gguf"
        argv = [MODEL_TOOL, "tiny-1b", "q4_0", "--output", path]
        succeed(argv)
        whole = path.read_bytes()
        path.write_bytes(whole[:-1000])
        succeed(argv)
        self.assertEqual(path.read_bytes(), whole)

    def test_bad_input_is_named(self):
        directory = scratch(self)
        cases = {
            "q4_k_m": ["tiny-1b", "q3"],
            "not a positive integer": ["tiny-1b", "f16", "--layers", 0],
            "not a regular file": ["tiny-1b", "f16", "--output", directory],
            "--seed is for random weights": ["smollm2", "f16", "--seed", 1],
            "iq1_s is for generated models": ["smollm2", "iq1_s", "--host", HOST],
            "needs 6 layers or more": ["gemma4-e4b", "f16", "--layers", 5],
            "tiny-12b needs 6 layers": ["tiny-12b", "f16", "--layers", 5, "--models", directory],
            "tiny-gpt-oss needs 2 layers": ["tiny-gpt-oss", "f16", "--layers", 1, "--models", directory],
            "--lora is for random weights": ["minilm", "f16", "--lora", 8],
            "--vocabulary is for SmolLM2": ["tiny-1b", "f16", "--vocabulary", 512],
        }
        for cause, arguments in cases.items():
            with self.subTest(cause):
                result = run([MODEL_TOOL, *arguments])
                self.assertNotEqual(result.returncode, 0)
                self.assertIn(cause, result.stderr)
                self.assertNotIn("Traceback", result.stderr)
        self.assertEqual(list(directory.iterdir()), [])
