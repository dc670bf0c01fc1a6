"""Built for aarch64 and run under qemu-user, the reference device gives the hashes that a GPU recorded."""

from __future__ import annotations

import re
import shutil
import unittest
from concurrent.futures import ThreadPoolExecutor

import support

from programs import GOLDEN_OPS
from toolkit.setup.build import cores

TOOLS = ("aarch64-linux-gnu-gcc", "aarch64-linux-gnu-g++", "qemu-aarch64")
BUILD = support.BUILD / "emulated"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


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


class Emulated(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        source = ggml_source()
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            raise unittest.SkipTest(f"no {' and no '.join(missing)}")
        # The test programs' ggml encodes their inputs, so it may not fuse multiplies with adds.
        ggml = [
            f"-DCMAKE_INSTALL_PREFIX={BUILD}/host",
            "-DCMAKE_C_FLAGS=-ffp-contract=off",
            *(f"-DGGML_{part}=OFF" for part in ("NATIVE", "OPENMP", "BUILD_TESTS", "BUILD_EXAMPLES")),
        ]
        cross_build(source, BUILD / "ggml", ggml, ["install"])
        ours = ["-DLOCKSTEP_CUDA=OFF", "-DLOCKSTEP_COMMAND=OFF", f"-DLOCKSTEP_TEST_HOST={BUILD}/host"]
        cross_build(support.ROOT, BUILD, ours, ["ggml-lockstep", "lockstep-ops", "lockstep-scenarios"])

    def test_every_small_case_gives_the_recorded_hash(self):
        suite = [*QEMU, BUILD / "lockstep-ops", "--once", "--golden", GOLDEN_OPS, "--shard"]

        def passed(shard):
            result = support.succeed([*suite, f"{shard + 1}/{cores()}"], {"LOCKSTEP_THREADS": 1}, 3600)
            return int(re.search(r"(\d+) cases passed\n$", result.stdout)[1])

        with ThreadPoolExecutor(cores()) as pool:
            self.assertGreater(sum(pool.map(passed, range(cores()))), 1000)
