"""Perf mode's columns for the peer and for cuBLAS, with a stand-in for the latter."""

import os
import re
import unittest

from support import BUILD, PLUGIN, needs_gpu, scratch, succeed

PERF = [BUILD / "lockstep-ops", "perf", "--op", "MUL_MAT"]
CUBLAS = r"  cuBLAS [\d.]+ us [\d.]+ TFLOP/s [\d.]+\n"


class Cublas(unittest.TestCase):
    def output(self, fault, *flags, case="q4_K/m1/k256/n130/"):
        directory = scratch(self)
        for name in ("libcudart.so.13", "libcublas.so.13"):
            (directory / name).symlink_to(BUILD / "liblockstep-mock-cublas.so")
        path = f"{directory}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        argv = [*PERF, "--size", "small", "--case", case, *flags]
        return succeed(argv, {"LD_LIBRARY_PATH": path, "MOCK_CUBLAS": fault, "LOCKSTEP_THREADS": 1}).stdout

    def test_a_gemm_is_timed_beside_the_peer_and_cublas(self):
        row = re.search(rf"/n130/((?: +[\d.]+){{8}}){CUBLAS}", self.output("", "--peer", PLUGIN))
        time, _, _, peer_time, ratio, *_ = map(float, row[1].split())
        self.assertAlmostEqual(ratio, peer_time / time, delta=0.01 + 0.05 * ratio)

    def test_cublas_is_given_the_layout_of_a_matrix(self):
        self.assertRegex(self.output("", case="f32/m40/k512/n128/"), CUBLAS)

    def test_a_wrong_result_is_not_timed(self):
        self.assertRegex(self.output("wrong"), r"/n130/( +[\d.]+){3}  cuBLAS: another result\n")

    def test_without_a_gpu_it_is_left_out_with_a_message(self):
        self.assertRegex(self.output("no-gpu"), r"cuBLAS is not timed: .* no GPU\n.*/n130/( +[\d.]+){3}\n")

    @needs_gpu
    def test_the_real_one_gives_the_plugins_result(self):
        output = succeed([*PERF, "--case", "q4_K/m1024/k4096/n512/"]).stdout
        if "there is no lib" in output:
            self.skipTest("no cuBLAS")
        self.assertRegex(output, CUBLAS)


class Choice(unittest.TestCase):
    def test_a_caret_tells_f16_from_bf16(self):
        for part, types in (("f16/", ["f16", "bf16"]), ("^f16/", ["f16"])):
            output = succeed([BUILD / "lockstep-ops", "support", "--case", f"{part}+m1/k256/n130/"]).stdout
            self.assertEqual(re.findall(r"accepted MUL_MAT (\w+)", output), types)
