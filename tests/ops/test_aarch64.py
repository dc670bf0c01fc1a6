"""Built for aarch64 and run under qemu-user, the NEON kernels give the bits of every other device."""

from __future__ import annotations

import re
import shutil
import unittest
from concurrent.futures import ThreadPoolExecutor

import support

from programs import GOLDEN_OPS
from toolkit.setup.build import cores

COMPILER = "aarch64-linux-gnu-gcc"
BUILD = support.BUILD / "emulated"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise unittest.SkipTest(f"no {' and no '.join(missing)}")


def ggml_source():
    reason = "no --other-host is the source of ggml 0.12"
    for source in support.other_hosts("src/ggml.c", "CMakeLists.txt", reason=reason):
        if "set(GGML_VERSION_MINOR 12)" in (source / "CMakeLists.txt").read_text():
            return source
    raise unittest.SkipTest(reason)


def cross_build(source, folder, options, targets):
    toolchain = f"-DCMAKE_TOOLCHAIN_FILE={support.ROOT}/cmake/aarch64.cmake"
    support.succeed(["cmake", "-S", source, "-B", folder, toolchain, "-DCMAKE_BUILD_TYPE=Release", *options])
    support.succeed(["cmake", "--build", folder, "-j", cores(), "--target", *targets], timeout=1800)


class WithoutHost(unittest.TestCase):
    def output_of(self, *patterns):
        require(COMPILER, QEMU[0])
        program = support.scratch(self) / "program"
        sources = [
            path for pattern in ("kernels/cpu/pool.c", *patterns) for path in support.ROOT.glob(pattern)
        ]
        flags = ["-O1", "-ffp-contract=off", "-D_GNU_SOURCE", "-DLS_SIMD=neon", "-DLS_VECTOR_BYTES=16"]
        support.succeed([COMPILER, *flags, "-I", support.ROOT, *sources, "-lm", "-pthread", "-o", program])
        return support.succeed([*QEMU, program]).stdout

    def test_products_of_every_type_on_several_thread_counts(self):
        kernels = [f"kernels/cpu/{name}.c" for name in ("matmul/*", "norm", "reference/matmul", "unpack")]
        self.assertRegex(self.output_of("tests/ops/cpu/products.c", *kernels), r"^(\d{3,}) of \1 products")

    def test_attention_and_the_other_kernels_on_several_thread_counts(self):
        kernels = [f"kernels/cpu/{name}.c" for name in ("attention/*", "misc/*", "reference/*", "unpack")]
        self.assertRegex(self.output_of("tests/ops/cpu/kernels.c", *kernels), r"^(\d{3,}) of \1 kernels")

    def test_the_pool_keeps_its_promises(self):
        self.assertEqual(self.output_of("tests/ops/cpu/pool.c"), "")


class Emulated(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        source = ggml_source()
        require(COMPILER, "aarch64-linux-gnu-g++", QEMU[0])
        # The test programs' ggml encodes their inputs, so it may not fuse multiplies with adds.
        ggml = [
            f"-DCMAKE_INSTALL_PREFIX={BUILD}/host",
            "-DCMAKE_C_FLAGS=-ffp-contract=off",
            *(f"-DGGML_{part}=OFF" for part in ("NATIVE", "OPENMP", "BUILD_TESTS", "BUILD_EXAMPLES")),
        ]
        cross_build(source, BUILD / "ggml", ggml, ["install"])
        ours = ["-DLOCKSTEP_CUDA=OFF", "-DLOCKSTEP_COMMAND=OFF", f"-DLOCKSTEP_TEST_HOST={BUILD}/host"]
        cross_build(support.ROOT, BUILD, ours, ["ggml-lockstep", "lockstep-ops"])

    def test_every_small_case_gives_the_recorded_hash(self):
        suite = [*QEMU, BUILD / "lockstep-ops", "--once", "--golden", GOLDEN_OPS, "--shard"]

        def passed(shard):
            result = support.succeed([*suite, f"{shard + 1}/{cores()}"], {"LOCKSTEP_THREADS": 1}, 3600)
            return int(re.search(r"(\d+) cases passed\n$", result.stdout)[1])

        with ThreadPoolExecutor(cores()) as pool:
            self.assertGreater(sum(pool.map(passed, range(cores()))), 1000)
