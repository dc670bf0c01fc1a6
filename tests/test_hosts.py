"""One plugin and one command in every host that is given with --other-host, and in stand-ins for more."""

import json
import re
import sys
import unittest

import support

from probing import faults, probe, score, tokens
from programs import GOLDEN_OPS, MOCK_GGML, in_shards
from toolkit.build import cores
from toolkit.host import DEVICE, REFERENCE

ABI = support.ROOT / "compat" / "ggml_abi.h"

LAYOUTS = r"""
#include "ggml_abi.h"
#include <ggml-backend.h>

#define EQUAL(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), "mismatch in " #theirs);
#define AT(ours, a, theirs, b, shift) EQUAL(offsetof(struct ours, a) + (shift), offsetof(struct theirs, b))
#define TENSOR(name) AT(gg_tensor, name, ggml_tensor, name, 0)
#define TRAIT(a, b) AT(gg_type_traits, a, ggml_type_traits, b, 0)
#define PROP(a, b) AT(gg_device_props, a, ggml_backend_dev_props, b, 0)

TENSOR(type) TENSOR(buffer) TENSOR(ne) TENSOR(nb) TENSOR(op) TENSOR(op_params) TENSOR(flags) TENSOR(src)
TENSOR(view_src) TENSOR(view_offs) TENSOR(data) TENSOR(name) TENSOR(extra)
TRAIT(name, type_name) TRAIT(block_size, blck_size) TRAIT(type_size, type_size) TRAIT(to_float, to_float)
PROP(name, name) PROP(description, description) PROP(memory_free, memory_free) PROP(type, type)
PROP(device_id, device_id) PROP(async, caps.async) PROP(host_buffer, caps.host_buffer)
PROP(events, caps.events)
#ifdef HAS_mmap_support
PROP(mmap, caps.mmap_support)
#endif
EQUAL(sizeof(struct gg_tensor), sizeof(struct ggml_tensor))
EQUAL(sizeof(struct gg_device_props), sizeof(struct ggml_backend_dev_props))
EQUAL(sizeof(struct gg_feature), sizeof(struct ggml_backend_feature))
EQUAL(GG_DEVICE_TYPE_GPU, GGML_BACKEND_DEVICE_TYPE_GPU)
EQUAL(GG_FLAG_OUTPUT, GGML_TENSOR_FLAG_OUTPUT) EQUAL(GG_FLAG_COMPUTE, GGML_TENSOR_FLAG_COMPUTE)
EQUAL(GG_ALLOC_FAILED, GGML_STATUS_ALLOC_FAILED) EQUAL(GG_FAILED, GGML_STATUS_FAILED)

/* Only a source tree has the private headers. */
#if __has_include(<ggml-backend-impl.h>)
#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#ifdef HAS_set_tensor_2d
#define ROWS 0
#else
#define ROWS -16
#endif
#define LISTS (8 * (GGML_BACKEND_API_VERSION - 2))
#define SLOT(ours, theirs, name, shift) AT(ours, vtable.name, theirs, iface.name, shift)
#define TYPE(name, shift) SLOT(gg_buffer_type, ggml_backend_buffer_type, name, shift)
#define BUFFER(name, shift) SLOT(gg_buffer, ggml_backend_buffer, name, shift)
#define BACKEND(name, shift) SLOT(gg_backend, ggml_backend, name, shift)
#define DEVICE(name) SLOT(gg_device, ggml_backend_device, name, 0)
#define GRAPH(a, b) AT(gg_graph, a, ggml_cgraph, b, 0)

TYPE(alloc_buffer, 0) TYPE(get_alignment, LISTS) TYPE(is_host, 2 * LISTS)
AT(gg_buffer_type, device, ggml_backend_buffer_type, device, 2 * LISTS)
BUFFER(get_base, 0) BUFFER(memset_tensor, 0) BUFFER(get_tensor, 0) BUFFER(cpy_tensor, ROWS)
BUFFER(clear, ROWS)
AT(gg_buffer, body.context, ggml_backend_buffer, context, ROWS)
AT(gg_buffer, body.size, ggml_backend_buffer, size, ROWS)
BACKEND(free, 0) BACKEND(get_tensor_async, 0) BACKEND(cpy_tensor_async, ROWS) BACKEND(synchronize, ROWS)
BACKEND(graph_compute, ROWS) BACKEND(event_wait, ROWS) BACKEND(graph_optimize, ROWS)
DEVICE(get_props) DEVICE(init_backend) DEVICE(get_host_buffer_type) DEVICE(supports_op) DEVICE(supports_buft)
DEVICE(offload_op) DEVICE(event_new) DEVICE(event_synchronize)
AT(gg_device, context, ggml_backend_device, context, 0)
SLOT(gg_registry, ggml_backend_reg, get_proc_address, 0)
AT(gg_event, context, ggml_backend_event, context, 0)
GRAPH(n_nodes, n_nodes) GRAPH(nodes, nodes) GRAPH(use_counts, use_counts) GRAPH(slots, visited_hash_set.size)
GRAPH(slot_used, visited_hash_set.used) GRAPH(slot_keys, visited_hash_set.keys)
#ifdef HAS_uid
GRAPH(uid, uid)
#endif
#endif
"""


class Headers(unittest.TestCase):
    def mismatches(self, prefix, declarations):
        folder = support.scratch(self)
        (folder / ABI.name).write_text(declarations)
        (folder / "checks.c").write_text(LAYOUTS)
        places = [prefix / "include", prefix / "src"]
        text = "".join(header.read_text() for place in places for header in place.glob("ggml*.h"))
        flags = [
            f"-DHAS_{name}"
            for name in ("mmap_support", "set_tensor_2d", "uid")
            if re.search(rf"\b{name}[;)]", text)
        ]
        flags += [f"-I{place}" for place in places]
        return support.run(["cc", "-std=gnu11", "-fsyntax-only", "-w", *flags, folder / "checks.c"]).stderr

    def test_the_layouts_are_those_of_the_tested_host(self):
        self.assertEqual(self.mismatches(support.HOST, ABI.read_text()), "")

    def test_a_dropped_field_is_caught(self):
        self.assertIn(
            "mismatch in", self.mismatches(support.HOST, ABI.read_text().replace("size_t view_offs;", ""))
        )

    def test_the_layouts_are_those_of_other_hosts(self):
        for prefix in support.other_hosts("include/ggml-backend.h"):
            with self.subTest(str(prefix)):
                self.assertEqual(self.mismatches(prefix, ABI.read_text()), "")


# A host with so many slots before the member that each accessor returns. It reads objects by slot.
STAND_IN = """
import ctypes, json, sys
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_size_t, c_void_p, cast
plugin, mock, base, slots = sys.argv[1:]
mock, base = (ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in (mock, base))
mock.mock_set_version(b"0.25.3")
mock.mock_set_slots(*json.loads(slots))
words = lambda address: cast(address, POINTER(c_void_p))
def call(owner, slot, result, *more):
    return CFUNCTYPE(result, *[c_void_p] * (1 + len(more)))(words(owner)[slot])(owner, *more)
registry = CFUNCTYPE(c_void_p)(("ggml_backend_init", ctypes.CDLL(plugin)))()
if registry:
    device = call(registry, 3, c_void_p, 0)
    memory, pinned = call(device, 6, c_void_p), call(device, 7, c_void_p)
    backend = call(device, 5, c_void_p, 0)
    buffer_slots, type_slots, backend_slots = json.loads(slots)
    print(json.dumps({
        "version": cast(registry, POINTER(c_int))[0],
        "type": [bool(words(pinned)[slot]) for slot in range(type_slots)],
        "name": call(pinned, 0, c_char_p).decode(),
        "is_host": [call(kind, type_slots - 1, c_bool) for kind in (memory, pinned)],
        "alignment": call(pinned, 2 if type_slots == 6 else 3, c_size_t),
        "owned": [words(memory)[type_slots] == device, words(backend)[backend_slots] == device],
    }))
"""


class StandIns(unittest.TestCase):
    def load(self, *slots):
        base = next(support.HOST.glob("*/libggml-base.so"))
        argv = [sys.executable, "-c", STAND_IN, support.PLUGIN, MOCK_GGML, base, json.dumps(slots)]
        result = support.succeed(argv, {"LOCKSTEP_DEVICE": "reference"})
        return json.loads(result.stdout) if result.stdout else result.stderr

    def test_each_known_layout_is_met(self):
        common = {"name": "LOCKSTEP0_Host", "is_host": [False, True], "alignment": 128, "owned": [True, True]}
        second = {**common, "version": 2, "type": [True, True, True, False, False, True]}
        third = {**common, "version": 3, "type": [True, True, False, True, False, False, False, True]}
        self.assertEqual(self.load(9, 6, 15), second)
        self.assertEqual(self.load(11, 6, 17), second)
        self.assertEqual(self.load(11, 8, 17), third)

    def test_an_unknown_layout_is_named_and_gets_no_device(self):
        for slots, what in (
            ((13, 6, 17), "buffers"),
            ((11, 9, 17), "buffer types"),
            ((11, 8, 18), "backends"),
        ):
            self.assertIn(
                f"unknown host: ggml 0.25.3: its {what} have", self.load(*slots)
            )


def shapes_for(prefix, *shapes):
    """Build 8646 loads neither the generated Gemma 4, nor Qwen 3.5 with its MTP head."""
    is_old = any(prefix.glob("lib/libggml-base.so.0.9.*"))
    return [shape for shape in shapes if not (is_old and shape in ("gemma4", "qwen35"))]


def first_device():
    """As the tested host sees it. Another host must not fall back to the reference device."""
    return support.gpu_name() or REFERENCE


class OtherHosts(unittest.TestCase):
    def test_each_architecture_passes_the_probe(self):
        for prefix in support.other_hosts("lib/libllama.so"):
            for shape in shapes_for(prefix, "1b", "30b", "gemma4", "qwen35", "mamba2", "gpt-oss", "deepseek"):
                with self.subTest(str(prefix), shape=shape):
                    report = probe(support.tiny_model(shape, "q4_k_m"), "--host", prefix)
                    self.assertEqual(faults(report), [])
                    self.assertIn(first_device(), report["description"])

    def test_placement_changes_no_score(self):
        lines = [tokens(0, 40), tokens(1, 3)]
        for prefix in support.other_hosts("lib/libllama.so"):
            for shape in shapes_for(prefix, "1b", "mamba2", "qwen35"):
                with self.subTest(str(prefix), shape=shape):
                    model = support.tiny_model(shape, "f16")
                    flags = ("--host", prefix, "--batch", 13)
                    expected = score(model, lines, "--host", prefix)
                    self.assertEqual(score(model, lines, *flags, "--gpu-layers", 1), expected)
                    self.assertEqual(
                        score(model, lines, *flags, env={"LOCKSTEP_LOGICAL_DEVICES": 3}), expected
                    )


class OpSuite(unittest.TestCase):
    def test_it_passes_when_built_against_other_hosts(self):
        for number, prefix in enumerate(support.other_hosts("lib/libllama.so", "include/ggml.h")):
            with self.subTest(str(prefix)):
                build = support.scratch(self) / str(number)
                options = ["-DLOCKSTEP_CUDA=OFF", f"-DLOCKSTEP_TEST_HOST={prefix}"]
                support.succeed(["cmake", "-S", support.ROOT, "-B", build, *options])
                support.succeed(["cmake", "--build", build, "-t", "lockstep-ops", "-j", cores()], timeout=900)
                argv = [build / "lockstep-ops", "--plugin", support.PLUGIN, "--size", "small"]
                for output in in_shards([*argv, "--golden", GOLDEN_OPS]):
                    self.assertIn(f"{DEVICE}: {first_device()}", output)
                    self.assertRegex(output, r"\d{3} cases passed\n$")
