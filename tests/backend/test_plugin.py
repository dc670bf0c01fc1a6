"""The plugin as a host meets it: the library file, loading, the vtables, and failures."""

from __future__ import annotations

import re
import shutil
import sys
import unittest

import support

from probing import NO_GPU, ON_GPU, ON_REFERENCE
from programs import LATER_HOST, SCENARIOS

# The fault that each scenario is shown to catch.
FAULTS = {
    "device": "host-memory",
    "declines": "accepts-all",
    "buffers": "memset-offset",
    "async": "lost-pitch",
    "pinned": "short-download",
    "events": "early-event",
    "between": "lost-copy",
    "operands": "accepts-all",
    "empty": "refuses-graphs",
    "replay": "stale-graph",
    "rotation": "stale-graph",
    "threads": "stale-graph",
    "launches": "stale-graph",
    "numerics1": "other-family",
    "out-of-memory": "overcommit",
    "allocations": "leak",
    "bad-indices": "quiet-failure",
}
GPU_ONLY = {"huge-mask", "wild-pointer"}


def messages(result, level: str) -> list[str]:
    return re.findall(rf"^lockstep: {level}: (.*)$", result.stderr, re.M)


class OnAnyDevice:
    env: dict[str, str]
    allocators: tuple[str, ...]  # those of this kind of device alone

    def play(self, *scenarios, **knobs):
        result = support.succeed([SCENARIOS, *scenarios], {**self.env, **knobs})
        self.assertEqual(result.stdout.splitlines(), [f"ok {scenario}" for scenario in scenarios])
        return result

    def test_the_device_and_its_copies(self):
        result = self.play("device", "buffers", "async", "pinned", "events", "between")
        (warning,) = messages(result, "(?:warning|error)")  # the first scenario asks for split buffers
        self.assertIn("--split-mode row", warning)

    def test_repeated_graphs_are_never_stale(self):
        result = self.play("empty", "replay", "rotation", "threads", "launches")
        self.assertEqual(messages(result, "(?:warning|error)"), [])

    def test_a_decline_is_told_once_for_each_op_and_reason(self):
        result = self.play("declines")
        first, second, third = messages(result, "warning")
        self.assertRegex(first, "MUL_MAT.*q8_K.*weight type")
        self.assertRegex(second, "MUL_MAT.*parameter")
        self.assertRegex(third, "SILU_BACK.*not implemented")
        (error,) = messages(result, "error")
        self.assertIn("SILU_BACK", error)

    def test_out_of_memory_is_an_error_and_not_the_end(self):
        buffer, scratch = messages(self.play("out-of-memory"), "error")
        self.assertRegex(buffer, r"cannot allocate 1073741824\.0 MiB.*out of memory")
        self.assertRegex(scratch, "scratch.*out of memory")

    def test_each_allocation_may_fail(self):
        refused = set()
        for guard in ("off", "after", "exact"):
            result = support.succeed(
                [SCENARIOS, "allocations"], {**self.env, "LOCKSTEP_GUARD": guard, "LOCKSTEP_THREADS": 2}
            )
            refused |= set(re.findall(r" without (\w+): ", result.stdout))
            # A missing event has no message.
            failed = re.findall(r"^  (?!making an event).*: an error$", result.stdout, re.M)
            self.assertEqual(len(messages(result, "error")), len(failed))
        self.assertEqual(
            refused, {"allocate", "allocate_pinned", "map_pages", "open_queue", *self.allocators}
        )

    def test_a_bad_index_names_the_op(self):
        errors = messages(self.play("bad-indices"), "error")
        named = [re.search(r'(\w+) "lookup" .*64x3.*out of range', error)[1] for error in errors]
        self.assertEqual(named, ["GET_ROWS"] * 3 + ["SET_ROWS"] * 8)


class OnReference(OnAnyDevice, unittest.TestCase):
    env = ON_REFERENCE
    allocators = ("malloc", "calloc", "posix_memalign", "mmap", "mprotect", "pthread_create")


@support.needs_gpu
class OnGpu(OnAnyDevice, unittest.TestCase):
    env = ON_GPU
    allocators = ("new_event", "end_capture")

    def test_launches_with_pdl_or_graphs_off(self):
        self.play("launches", "replay", LOCKSTEP_OVERLAP="0")
        self.play("launches", "replay", LOCKSTEP_GRAPHS="0")

    def test_a_mask_of_more_than_2_to_the_31_elements(self):
        self.play("huge-mask")

    def test_a_cuda_error_names_the_op_and_its_shapes(self):
        log = self.play("wild-pointer").stderr
        (error,) = re.findall("^lockstep: error: .*", log.split("synchronized\n")[0], re.M)
        self.assertRegex(error, 'MUL "wild" f32 256x3 from f32 256x3, f32 256x3.*illegal memory access')


class PlantedFaults(unittest.TestCase):
    def test_each_scenario_catches_its_fault(self):
        listing = dict(re.findall(r"^(\w+): (.*)$", support.succeed([SCENARIOS, "--help"]).stdout, re.M))
        self.assertEqual(set(listing["scenarios"].split()), {*FAULTS, *GPU_ONLY})
        self.assertEqual(set(listing["faults"].split()), set(FAULTS.values()))
        for scenario, fault in FAULTS.items():
            with self.subTest(scenario):
                result = support.run([SCENARIOS, "--plant", fault, scenario], ON_REFERENCE)
                self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
                self.assertIn(f"\nFAIL {scenario}\n", result.stdout)

    def test_a_scenario_that_needs_a_gpu_is_skipped_without_one(self):
        result = support.succeed([SCENARIOS, "wild-pointer"], ON_REFERENCE)
        self.assertEqual(result.stdout, "skipped wild-pointer: no GPU\n")


@unittest.skipUnless(shutil.which("readelf") and shutil.which("nm"), "no binutils")
class LibraryFile(unittest.TestCase):
    @staticmethod
    def symbols(library, which):
        lines = support.succeed(["nm", "--dynamic", which, library]).stdout.splitlines()
        return {line.split()[-1].split("@")[0] for line in lines if line.split()[-2] != "A"}

    @staticmethod
    def beyond_libc(library):
        needed = re.findall(
            r"\(NEEDED\).*\[(.*)\]", support.succeed(["readelf", "--dynamic", library]).stdout
        )
        return [name for name in needed if not re.match(r"(lib(c|m|dl|pthread|rt)\.so|ld-linux)", name)]

    def test_it_exports_its_entry_point_alone(self):
        self.assertEqual(self.symbols(support.PLUGIN, "--defined-only"), {"ggml_backend_init"})
        self.assertIn("ggml_version", self.symbols(LATER_HOST, "--defined-only"))

    def test_it_needs_only_the_c_library(self):
        self.assertEqual(self.beyond_libc(support.PLUGIN), [])
        self.assertTrue(any("ggml" in name for name in self.beyond_libc(SCENARIOS)))

    def test_it_imports_nothing_of_ggml_or_cuda(self):
        imported = self.symbols(support.PLUGIN, "--undefined-only")
        self.assertIn("dlsym", imported)
        self.assertEqual([name for name in imported if re.match("ggml|_*cu(da|blas|[A-Z])|_Z", name)], [])


# Loads libraries as a Python host does, then asks the plugin for its registry twice.
LOADER = """
import ctypes, sys
plugin, scope, *libraries = sys.argv[1:]
loaded = [ctypes.CDLL(path, getattr(ctypes, scope)) for path in libraries]
init = ctypes.CDLL(plugin).ggml_backend_init
init.restype = ctypes.c_void_p
registry = init()
print("refused" if not registry else "accepted" if registry == init() else "two registries")
"""


class Hosts(unittest.TestCase):
    def setUp(self):
        self.ggml = next(support.HOST.glob("*/libggml-base.so"))

    def load(self, libraries, scope="RTLD_GLOBAL"):
        command = [sys.executable, "-c", LOADER, support.PLUGIN, scope, *libraries]
        result = support.succeed(command, ON_REFERENCE)
        return result.stdout.strip(), "\n".join(messages(result, "error"))

    def test_ggml_is_found_however_it_was_loaded(self):
        for scope in ("RTLD_GLOBAL", "RTLD_LOCAL"):
            for ggml in (self.ggml, support.newest_host() / "lib" / "libggml-base.so"):
                self.assertEqual(self.load([ggml], scope=scope), ("accepted", ""), scope)

    def test_a_process_without_ggml_is_refused(self):
        outcome, error = self.load([])
        self.assertEqual(outcome, "refused")
        self.assertIn("no ggml", error)

    def test_a_missing_function_is_named(self):
        lacking = support.scratch(self) / "libggml-base.so"
        whole = (support.newest_host() / "lib" / lacking.name).read_bytes()
        for name, version in (("ggml_version", "of unknown version"), ("ggml_set_abort_callback", "1.0.0")):
            lacking.write_bytes(whole.replace(f"{name}\0".encode(), f"{name[:-1]}_\0".encode()))
            outcome, error = self.load([lacking])
            self.assertEqual(outcome, "refused")
            self.assertIn(f"unknown host: ggml {version}: it has no function {name}.", error)


class Announcement(unittest.TestCase):
    def test_without_a_gpu_one_line_announces_the_reference_device(self):
        result = support.succeed([SCENARIOS, "buffers", "threads"], NO_GPU)
        (line,) = result.stderr.splitlines()
        self.assertRegex(line, r"^lockstep: .*LOCKSTEP0 is the reference device.*: \w+")

    @support.needs_gpu
    def test_with_a_gpu_the_reference_device_is_not_offered(self):
        result = support.succeed([SCENARIOS, "--describe"])
        self.assertNotIn("reference", result.stdout + result.stderr)
