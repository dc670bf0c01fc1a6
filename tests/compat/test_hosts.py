"""One plugin and one command in the newest host, and in those that are given with --other-host."""

import json
import re
import unittest

import support

from probing import faults, probe, score, tokens
from programs import GOLDEN_OPS, built_against, in_shards, newest
from toolkit.models.shapes import tiny_decoders
from toolkit.setup.host import DEVICE, REFERENCE

ABI = support.ROOT / "compat/ggml/abi.h"

LAYOUTS = r"""
#include "abi.h"
#include <ggml-backend.h>

#define EQUAL(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), "mismatch in " #theirs);
#define AT(ours, a, theirs, b) EQUAL(offsetof(struct ours, a), offsetof(struct theirs, b))
#define TENSOR(name) AT(gg_tensor, name, ggml_tensor, name)
#define TRAIT(a, b) AT(gg_type_traits, a, ggml_type_traits, b)
#define PROP(a, b) AT(gg_device_props, a, ggml_backend_dev_props, b)

TENSOR(type) TENSOR(buffer) TENSOR(ne) TENSOR(nb) TENSOR(op) TENSOR(op_params) TENSOR(flags) TENSOR(src)
TENSOR(view_src) TENSOR(view_offs) TENSOR(data) TENSOR(name) TENSOR(extra)
TRAIT(name, type_name) TRAIT(block_size, blck_size) TRAIT(type_size, type_size) TRAIT(to_float, to_float)
PROP(name, name) PROP(description, description) PROP(memory_free, memory_free) PROP(type, type)
PROP(device_id, device_id) PROP(async, caps.async) PROP(host_buffer, caps.host_buffer)
PROP(events, caps.events)
EQUAL(sizeof(struct gg_tensor), sizeof(struct ggml_tensor))
EQUAL(sizeof(struct gg_device_props), sizeof(struct ggml_backend_dev_props))
EQUAL(sizeof(struct gg_feature), sizeof(struct ggml_backend_feature))
EQUAL(GG_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_GPU)
EQUAL(GG_FLAG_OUTPUT, GGML_TENSOR_FLAG_OUTPUT) EQUAL(GG_FLAG_COMPUTE, GGML_TENSOR_FLAG_COMPUTE)
EQUAL(GG_ALLOC_FAILED, GGML_STATUS_ALLOC_FAILED) EQUAL(GG_FAILED, GGML_STATUS_FAILED)
EQUAL(GG_DEVICE_TYPE_CPU, GGML_BACKEND_DEVICE_TYPE_CPU) EQUAL(GG_PRECISION_F32, GGML_PREC_F32)
AT(gg_context_params, size, ggml_init_params, mem_size)
AT(gg_context_params, allocates_no_data, ggml_init_params, no_alloc)
_Static_assert(GG_KNOWN_TYPES <= (int)GGML_TYPE_COUNT, "mismatch in GGML_TYPE_COUNT");
"""

SINCE_1_0 = """
PROP(mmap, caps.mmap_support)
EQUAL(GG_PRECISION_BF16, GGML_PREC_BF16) EQUAL(GG_PRECISION_F16, GGML_PREC_F16)
EQUAL(GG_PRECISION_Q4, GGML_PREC_Q4)
"""


class Headers(unittest.TestCase):
    """The structs of the public headers. The trial at load checks the private ones: see test_later_hosts."""

    def mismatches(self, prefix, declarations, checks=LAYOUTS):
        folder = support.scratch(self)
        (folder / ABI.name).write_text(declarations)
        (folder / "checks.c").write_text(checks)
        return support.run(
            ["cc", "-fsyntax-only", "-w", "-I", prefix / "include", folder / "checks.c"]
        ).stderr

    def test_the_layouts_are_those_of_the_tested_host(self):
        self.assertEqual(self.mismatches(support.HOST, ABI.read_text()), "")

    def test_the_layouts_are_those_of_the_newest_host(self):
        self.assertEqual(self.mismatches(support.newest_host(), ABI.read_text(), LAYOUTS + SINCE_1_0), "")

    def test_a_dropped_field_is_caught(self):
        self.assertIn(
            "mismatch in", self.mismatches(support.HOST, ABI.read_text().replace("size_t view_offs;", ""))
        )

    def test_the_layouts_are_those_of_other_hosts(self):
        for prefix in support.other_hosts("include/ggml-backend.h"):
            with self.subTest(str(prefix)):
                self.assertEqual(self.mismatches(prefix, ABI.read_text()), "")


def shapes_for(prefix, *shapes):
    """Build 8646 loads neither the generated Gemma 4, nor Qwen 3.5 with its MTP head."""
    is_old = any(prefix.glob("lib/libggml-base.so.0.9.*"))
    return [shape for shape in shapes if not (is_old and shape in ("gemma4", "qwen35"))]


def first_device():
    """As the tested host sees it. Another host must not fall back to the reference device."""
    return support.gpu_name() or REFERENCE


def assert_placement_changes_no_score(test, prefix):
    lines = [tokens(0, 40), tokens(1, 3)]
    for shape in shapes_for(prefix, "1b", "mamba2", "qwen35"):
        with test.subTest(str(prefix), shape=shape):
            model = support.tiny_model(shape, "f16")
            flags = ("--host", prefix, "--batch", 13)
            expected = score(model, lines, "--host", prefix)
            test.assertEqual(score(model, lines, *flags, "--gpu-layers", 1), expected)
            test.assertEqual(score(model, lines, *flags, env={"LOCKSTEP_LOGICAL_DEVICES": 3}), expected)


def in_newest(command, *words):
    return support.run([support.LOCKSTEP, command, "--host", support.newest_host(), *words])


class NewestArchitectures(unittest.TestCase):
    def test_each_passes_the_probe_whole_and_without_a_warning(self):
        for shape in tiny_decoders(newest_host=True):
            with self.subTest(shape):
                result = in_newest("probe", "--quick", "--json", support.tiny_model(shape, "q8_0"))
                self.assertIn(result.returncode, (0, 1), result.stderr)
                report = json.loads(result.stdout)
                self.assertEqual(faults(report), [])
                self.assertIn(first_device(), report["description"])
                warnings = re.findall("^lockstep: (?:warning|error): (?!no GPU can).*", result.stderr, re.M)
                self.assertEqual(warnings, [])


class NewestHost(unittest.TestCase):
    def test_placement_changes_no_score(self):
        assert_placement_changes_no_score(self, support.newest_host())

    def test_a_dense_model_has_the_scores_that_it_has_in_the_tested_host(self):
        model, lines = support.tiny_model("1b", "q8_0"), [tokens(0, 20)]
        self.assertEqual(score(model, lines, "--host", support.newest_host()), score(model, lines))

    def test_a_receipt_is_recorded_and_verified(self):
        model, receipt = support.tiny_model("1b", "q8_0"), support.scratch(self) / "receipt.json"
        self.assertEqual(in_newest("record", "-p", "ba", "-n", 4, model, receipt).returncode, 0)
        result = in_newest("verify", model, receipt)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn("PASS", result.stdout)

    def test_the_doctor_finds_no_problem(self):
        self.assertRegex(in_newest("doctor").stdout, r"(?s) ggml 1\.0\.0\n.*\nPASS: ")

    def test_the_scenarios_of_the_interface_pass(self):
        names = ("device", "buffers", "async", "pinned", "events", "between", "empty", "replay")
        result = support.succeed([newest("lockstep-scenarios"), "--plugin", support.PLUGIN, *names])
        self.assertEqual(result.stdout.splitlines(), [f"ok {name}" for name in names])


class OtherHosts(unittest.TestCase):
    def test_each_architecture_passes_the_probe(self):
        for prefix in support.other_hosts("lib/libllama.so"):
            for shape in shapes_for(prefix, "1b", "30b", "gemma4", "qwen35", "mamba2", "gpt-oss", "deepseek"):
                with self.subTest(str(prefix), shape=shape):
                    report = probe(support.tiny_model(shape, "q4_k_m"), "--host", prefix)
                    self.assertEqual(faults(report), [])
                    self.assertIn(first_device(), report["description"])

    def test_placement_changes_no_score(self):
        for prefix in support.other_hosts("lib/libllama.so"):
            assert_placement_changes_no_score(self, prefix)

    def test_the_op_suite_passes_when_built_against_them(self):
        for prefix in support.other_hosts("lib/libllama.so", "include/ggml.h"):
            with self.subTest(str(prefix)):
                program = built_against(prefix, support.scratch(self), "lockstep-ops")
                argv = [program, "--plugin", support.PLUGIN, "--size", "small"]
                for output in in_shards([*argv, "--once", "--golden", GOLDEN_OPS]):
                    self.assertIn(f"{DEVICE}: {first_device()}", output)
                    self.assertRegex(output, r"\d{3} cases passed\n$")
