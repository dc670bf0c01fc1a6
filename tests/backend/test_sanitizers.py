"""The host code runs clean under ASan, UBSan and TSan, and each of them stops a planted fault.

The plugin and the command are built again. The usual test programs drive them, with the runtime preloaded.
"""

from __future__ import annotations

import json
import shutil
import unittest
from unittest import mock

import support

from probing import ON_REFERENCE, probe
from programs import GOLDEN_OPS, GRAPHS, OPS, SCENARIOS, recorded_cases
from toolkit.models.generate import generated
from toolkit.models.shapes import SHAPES, Shape
from toolkit.setup.build import PLUGIN_NAME

COSTLY = ("FLASH_ATTN_EXT", "FUSED", "MUL_MAT", "MUL_MAT_ID")
# Of those ops: each kernel, cache type and fusion, in sizes that fill no tile.
SMALL_CASES = (
    "/m17/k256/n5/,/m19/k96/n70/,hadamard/128x5/,order-free/values/f16/m64,/e8/u2/m20/,d40-40/,types/+/q2/,"
    "/n1/over-,rope-cache/+/n1/,hadamard/+/n1/,routed/+/n1/,model/+/n1/"
)


class Sanitized:
    sanitizers: str
    runtime: str
    targets: tuple[str, ...]
    faults: dict[str, str]  # a misuse among the scenarios, and what the report must say

    @classmethod
    def setUpClass(cls):
        if not (shutil.which("cmake") and shutil.which("gcc")):
            raise unittest.SkipTest("no cmake or no gcc")
        cls.library = support.succeed(["gcc", f"-print-file-name={cls.runtime}"]).stdout.strip()
        if cls.library == cls.runtime:
            raise unittest.SkipTest(f"gcc has no {cls.runtime}")
        cls.build = support.BUILD / cls.sanitizers.replace(",", "-")
        options = [f"-DCMAKE_PROJECT_INCLUDE={support.ROOT}/cmake/sanitizers.cmake", "-DCMAKE_C_COMPILER=gcc"]
        options += [f"-DLOCKSTEP_SANITIZERS={cls.sanitizers}"]
        support.succeed(["cmake", "-S", support.ROOT, "-B", cls.build, *options])
        support.succeed(["cmake", "--build", cls.build, "--target", *cls.targets], timeout=900)

    def drive(self, program, *arguments, how=support.succeed, **knobs):
        options = {"ASAN_OPTIONS": "allocator_may_return_null=1", "TSAN_OPTIONS": "halt_on_error=1"}
        env = {"LD_PRELOAD": self.library, "LOCKSTEP_THREADS": 3, **options, **knobs}
        return how([program, "--plugin", self.build / PLUGIN_NAME, *arguments], env)

    def check_cases(self, shard, costly_shard, **knobs):
        ops = {op for op, _ in recorded_cases()}
        suite = [OPS, "--once", "--golden", GOLDEN_OPS, "--op"]
        self.drive(*suite, ",".join(ops - set(COSTLY)), "--shard", shard, **knobs)
        self.drive(*suite, ",".join(COSTLY), "--case", SMALL_CASES, "--shard", costly_shard, **knobs)

    def test_a_planted_fault_is_found_in_the_plugins_code(self):
        for misuse, report in self.faults.items():
            with self.subTest(misuse):
                result = self.drive(SCENARIOS, misuse, how=support.run)
                self.assertNotEqual(result.returncode, 0)
                self.assertRegex(result.stderr, f"(?s){report}")


class Address(Sanitized, unittest.TestCase):
    sanitizers, runtime, targets = "address,undefined", "libasan.so", ("ggml-lockstep", "lockstep")
    faults = {  # noqa: RUF012
        "freed-buffer": "heap-use-after-free.*kernels/cpu/matmul.c",
        "odd-address": r"kernels/\S+ runtime error: .*misaligned address",
        "lost-backends": "detected memory leaks.*backend/stream.c",
    }

    def test_the_scenarios(self):
        self.drive(SCENARIOS, "device", "declines", "buffers", "async", "pinned", "events", "between")
        self.drive(SCENARIOS, "empty", "replay", "rotation", "numerics1", "out-of-memory", "bad-indices")
        self.drive(SCENARIOS, "allocations")

    def test_cases_of_every_op(self):
        """Each tensor is an allocation of its own."""
        self.check_cases("1/2", "1/1", LOCKSTEP_GUARD="exact")

    def test_random_graphs(self):
        self.drive(GRAPHS, "--count", 300, LOCKSTEP_GUARD="exact")

    def test_the_probe(self):
        with mock.patch.dict(SHAPES, speck=Shape("llama", 1, 32, 64, 2, 1, 16, 512)):
            model = generated(support.scratch(self), "speck", "q8_0")
        command = [self.build / "lockstep", "probe", "--quick", "--json", "--host", support.HOST, model]
        # ASan looks for C++'s throw as it starts, and the command would load the host only later.
        preloads = f"{self.library} {next(support.HOST.glob('*/libggml-base.so'))}"
        report = json.loads(support.succeed(command, {"LD_PRELOAD": preloads}).stdout)
        self.assertEqual(report["hash"], probe(model, env=ON_REFERENCE)["hash"])


class Thread(Sanitized, unittest.TestCase):
    sanitizers, runtime, targets = "thread", "libtsan.so", ("ggml-lockstep",)
    faults = {"shared-backend": "data race.*backend/stream.c"}  # noqa: RUF012

    def test_the_scenarios(self):
        self.drive(SCENARIOS, "threads", "events", "between", "bad-indices", "allocations")

    def test_some_cases(self):
        self.check_cases("1/8", "1/4")

    def test_random_graphs(self):
        self.drive(GRAPHS, "--count", 60)
