"""tools/check-kernels, on small kernels with a fault planted in each."""

import shutil
import unittest
from dataclasses import replace

from support import ROOT, run, scratch

from toolkit.kernels.compiler import ODD_DESCRIPTOR, Kernel
from toolkit.kernels.estimates import estimates
from toolkit.kernels.loops import Loop

SOURCE = r"""
template <int TILES, int KEPT> __device__ void work(float *data, int turns) {
    float sums[TILES][4] = {}, kept[KEPT];
#pragma unroll
    for (int i = 0; i < KEPT; i++) kept[i] = static_cast<volatile float *>(data)[i];
#pragma unroll 1
    for (int turn = 0; turn < turns; turn++) {
#pragma unroll
        for (auto &s : sums)
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, "
                         "{%0,%1,%2,%3};" : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(turn));
    }
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) data[i * turns] = sums[i / 4][i % 4];
#pragma unroll
    for (int i = 0; i < KEPT; i++) data[-i] = kept[i];
}
__global__ void __launch_bounds__(256, 2) sound(float *data, int turns) { work<4, 1>(data, turns); }
__global__ void __launch_bounds__(1024) spills_outside(float *data, int turns) { work<2, 80>(data, turns); }
__global__ void __launch_bounds__(1024) spills_inside(float *data, int turns) { work<20, 1>(data, turns); }
__global__ void __launch_bounds__(512, 3) crowded(float *data, int turns) { work<2, 1>(data, turns); }
__global__ void unbounded(float *data, int turns) { work<2, 1>(data, turns); }
"""


def kernel(name, instructions, f16_products=0, int8_products=0):
    return Kernel("86", name, 96, 0, 0, 0, 96, [Loop(instructions, f16_products, int8_products)], 0, 0)


class Checks(unittest.TestCase):
    @unittest.skipUnless(shutil.which("nvcc") and shutil.which("nvdisasm"), "no nvcc or nvdisasm")
    def test_each_fault_is_named_and_no_sound_kernel(self):
        source = scratch(self) / "planted.cu"
        source.write_text(SOURCE)
        result = run([ROOT / "tools/check-kernels", "--architectures", "75,120", source])
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertRegex(result.stdout, r"sm_120 sound: \d+ registers, 0 bytes spilt; \d+/2\n")
        self.assertRegex(result.stdout, r"sm_75 spills_outside: 64 registers, [1-9]\d* bytes spilt")
        faults = [line for line in result.stdout.splitlines() if line.startswith("FAULT")]
        expected = [
            "sm_120 spills_inside: its main loops load or store spilt registers",
            "sm_120 unbounded: .* declares neither",
            "sm_75 crowded: an SM holds 2 of its blocks, and its table assumes 3",
            "sm_75 spills_inside: its main loops load or store spilt registers",
            "sm_75 unbounded: .* declares neither",
        ]
        self.assertRegex("\n".join(faults), r"\AFAULT " + ".*\nFAULT ".join(expected) + r".*\Z")

    def test_a_miscompiled_copy_is_a_fault(self):
        for register, faults in ((14, 0), (15, 1)):
            found = ODD_DESCRIPTOR.findall(f"@P0 LDGSTS.E.BYPASS.128 [R3], desc[UR{register}][R4.64] ;")
            self.assertEqual(
                len(list(replace(kernel("some", 1), odd_descriptors=len(found)).faults())), faults
            )

    def test_an_estimate_is_bound_by_the_cards_peaks_and_falls_with_more_instructions(self):
        def row(instructions):
            return estimates(
                [
                    kernel("gemv_kernel<3, 8>", instructions, 2048),
                    kernel("gemm_mma_kernel<f16_products<3>, 64>", instructions, 2048),
                    kernel("gemm_mma_kernel<byte_products, 64>", instructions, 0, 4096),
                    kernel("gemm_mma_kernel<byte_products, 64>", instructions, 0, 6144),
                ]
            )[2:]

        # Decode: 4.62 GB at 454 GB/s, and 1 ms more. Prefill: 0.75 GFLOP at 58 TFLOP/s, 29.9 GOP at
        # 233 TOP/s, and 13 million further instructions at 456 billion a second.
        self.assertEqual(row(0), ["| RTX 4070 | 89 to 89 | 5,900 to 7,100 |"])
        self.assertEqual(row(200), ["| RTX 4070 | 42 to 72 | 600 to 660 |"])
