"""No partial sum of a product leaves 2^24 at any format's worst case, and a wider bound is noticed."""

from __future__ import annotations

import re
import unittest

import support

from programs import weight_types

BOUNDS = support.BUILD / "lockstep-bounds"
SOURCES = [support.ROOT / "tests/ops/bounds/definition.c", support.ROOT / "kernels/cpu/unpack.c"]
COMPILE = ["cc", "-shared", "-fPIC", "-ffp-contract=off", "-I", support.ROOT, *SOURCES, "-lm"]
# The formats whose weights span less than 960, and so leave part of the bound unused.
NARROW = {"q3_K", "iq1_s", "iq1_m", "iq3_s", "mxfp4", "q1_0", "tq1_0", "tq2_0", "ptq1_0", "q4_K"}

HIGH = "the sum of the high limbs stays within 2^24"
PLANTED = (
    ("activations.h", "LS_ACTIVATION_SUM = 16080", "LS_ACTIVATION_SUM = 16240", f"f32: {HIGH}"),
    ("weights.h", "LS_FLOAT_TOP = 512", "LS_FLOAT_TOP = 520", f"f32: {HIGH}"),
    ("weights.h", "LS_SHIFTED_SPAN = 1020", "LS_SHIFTED_SPAN = 1040", f"q4_1: {HIGH}"),
    ("weights.h", "X(NVFP4,   SCALED,   1365,", "X(NVFP4,   SCALED,   1389,", f"nvfp4: {HIGH}"),
    (
        "weights.h",
        "X(Q4_0,    SCALED,   2047,  32)",
        "X(Q4_0, SCALED, 4095, 64)",
        "q4_0: a multiplier is a normal f16",
    ),
    (
        "weights.h",
        " * factor | (ls_divisor_of(type) > 1)",
        " * factor",
        "q5_K: no product of a code is a tie",
    ),
    (
        "weights.h",
        "floorf(scale * ratio) | 1",
        "floorf(scale * ratio)",
        "q4_0: no product of a code is a tie",
    ),
    (
        "activations.h",
        "ls_from_f16(ls_to_f16(ls_round_product(shifted, in)))",
        "ls_round_product(shifted, in)",
        "activations: each limb is an f16",
    ),
    (
        "activations.h",
        "LS_GROUP_SUM_UNIT = 16",
        "LS_GROUP_SUM_UNIT = 32",
        "activations: a group's sum is that of its elements",
    ),
)


class Bounds(unittest.TestCase):
    def test_every_format_comes_near_the_bound_and_stays_within_it(self):
        for seed in range(3):
            with self.subTest(seed=seed):
                table = support.succeed([BOUNDS, seed]).stdout
                peaks = {
                    name: float(peak)
                    for name, peak in re.findall(r"(?m)^(\w+) .* high limbs ([\d.]+)", table)
                }
                self.assertEqual(set(peaks), weight_types())
                self.assertGreater(min(peak for name, peak in peaks.items() if name not in NARROW), 0.94)
                self.assertEqual(len(re.findall(r"(?m)^q[45]_K .* minimums 0\.97", table)), 2)

    def test_a_changed_definition_fails(self):
        for header, old, new, failure in PLANTED:
            with self.subTest(new):
                folder = support.scratch(self)
                text = (support.ROOT / "kernels/numerics" / header).read_text()
                self.assertEqual(text.count(old), 1)
                (folder / "kernels/numerics").mkdir(parents=True)
                (folder / "kernels/numerics" / header).write_text(text.replace(old, new))
                support.succeed([*COMPILE, "-iquote", folder, "-o", folder / "liblockstep-definition.so"])
                result = support.run([BOUNDS], {"LD_LIBRARY_PATH": folder})
                self.assertEqual((result.returncode, result.stdout.splitlines()[-1]), (1, f"FAIL {failure}"))
