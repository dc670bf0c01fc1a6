"""Each arithmetic family gives the published MMA results, keeps the guarantee, and has bits of its own."""

from __future__ import annotations

import struct
import subprocess
import unittest

import support

from probing import ON_GPU, Case, faults, read_golden
from programs import FAMILIES, FAMILY_CASES, SCENARIOS, hashes

MEASURED = support.ROOT / "tests/golden/steps.txt"
CARDS = {"A100": "ampere", "Ada": "ampere", "B200": "hopper"}
INF, NAN = float("inf"), float("nan")


def results(lines):
    text = "".join(f"{line}\n" for line in lines)
    return subprocess.check_output([support.BUILD / "lockstep-step"], input=text, text=True).split()


def f32(value):
    return "7fffffff" if value != value else struct.pack(">f", value).hex()


def mma(family, products, total, kind="f16"):
    """`products` gives the two factors in each slot that is not zero."""
    factors = [products.get(slot, (0, 0))[side] for side in (0, 1) for slot in range(16)]
    bits = [struct.pack(">e", x).hex() if kind == "f16" else f32(x)[:4] for x in factors]
    return results([f"{family} {kind} {' '.join(bits)} {f32(total)}"])[0]


class Mma(unittest.TestCase):
    def test_those_measured_on_real_cards(self):
        rows = [line.split() for line in MEASURED.read_text().splitlines() if not line.startswith("#")]
        self.assertEqual(len(rows), 24)
        own = results(" ".join([CARDS[card], *rest]) for card, *rest, _ in rows)
        self.assertEqual(own, [row[-1] for row in rows])
        swapped = {"ampere": "hopper", "hopper": "ampere"}
        other = results(" ".join([swapped[CARDS[card]], *rest]) for card, *rest, _ in rows)
        self.assertFalse([bits for bits, wrong in zip(own, other) if bits == wrong])

    def test_what_fasi_higham_mikaitis_and_pranesh_found_on_a_t4_and_an_a100(self):
        least, below_one = 2**-24, 1 - 2**-24
        uneven = {**dict.fromkeys(range(3), (0.5, least)), 3: (0.5, 3 * least)}
        for family in ("turing", "ampere"):
            for finding, (products, total, want) in {
                "a subnormal operand": ({0: (least, 4)}, 0, 2**-22),
                "a subnormal sum": ({}, 2**-149, 2**-149),
                "small terms vanish": (dict.fromkeys(range(4), (0.5, least)), 1, 1),
                "toward zero": ({0: (1, -2), 1: (1, -3 * least)}, 0, -2),
                "one extra bit": ({0: (1, 1)}, -below_one, least),
                "one normalisation": (dict.fromkeys(range(4), (1, least)), below_one, 1 + 2**-23),
                "three carries": ({0: (1, 1), 1: (1, 1.5), 2: (1, 1.75), 3: (1, 1.875)}, 1.875, 8),
            }.items():
                with self.subTest(finding, family=family):
                    self.assertEqual(mma(family, products, total), f32(want))
            self.assertLess(mma(family, uneven, 1), mma(family, uneven, below_one), "not monotonic")

    def test_the_second_half_meets_the_rounded_sum_of_the_first(self):
        """Turing's bf16 MMAs are Hopper's."""
        late = {0: (2**14, 2**14), 1: (-(2**14), 2**14), 8: (1, 1)}
        early = {0: (2**14, 2**14), 1: (-(2**14), 2**14), 7: (1, 1)}
        for kind, halved in {"f16": {"ampere", "turing"}, "bf16": {"ampere"}}.items():
            for family in FAMILIES:
                with self.subTest(family=family, kind=kind):
                    self.assertEqual(mma(family, late, 0, kind), f32(family in halved))
                    self.assertEqual(mma(family, early, 0, kind), f32(0))

    def test_the_ends_of_the_range(self):
        for family in FAMILIES:
            for products, total, want in (
                ({3: (INF, -1)}, 5, -INF),
                ({3: (INF, 0)}, 5, NAN),
                ({3: (INF, 1), 12: (INF, -1)}, 5, NAN),
                ({12: (NAN, 1)}, 5, NAN),
                ({3: (1, 1)}, INF, INF),
                ({3: (2.0**64, -(2.0**64))}, 0, -INF),
                ({3: (2.0**64, 2.0**64), 4: (2.0**64, -(2.0**64))}, 0, 0),
                ({3: (2.0**-75, 3 * 2.0**-75)}, 0, 2**-149),
                ({3: (2.0**-75, -(2.0**-75))}, 0, 0),
            ):
                with self.subTest(family=family, products=products):
                    self.assertEqual(mma(family, products, total, "bf16"), f32(want))


class OnReference(unittest.TestCase):
    def test_a_sample_of_the_op_suite_passes_with_other_bits_where_tensor_cores_sum(self):
        hopper, ampere, turing = (
            hashes(FAMILY_CASES, {"LOCKSTEP_DEVICE": name}) for name in FAMILIES.values()
        )
        for lines in (ampere, turing):
            changed = {line.split()[0] for line in set(lines) - set(hopper)}
            self.assertEqual(changed, {"MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "FUSED"})
        apart = set(turing) - set(ampere)
        self.assertTrue(any(line.startswith("MUL_MAT ") for line in apart))
        self.assertLessEqual(apart, {line for line in turing if "bf16" in line})

    def test_the_probe_passes_with_a_hash_of_the_family(self):
        """With BF16 weights Turing's products are Hopper's, and its attention is Ampere's."""
        case = Case("tiny-qwen3", "bf16")
        seen = {read_golden()["models"][case.name]["hash"]}
        for family in ("ampere", "turing"):
            report, entry = case.observe({"LOCKSTEP_DEVICE": FAMILIES[family]})
            self.assertEqual(faults(report), [])
            seen.add(entry["hash"])
        self.assertEqual(len(seen), 3)


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_products_are_chains_of_the_scalar_mma(self):
        support.succeed([SCENARIOS, "steps"], ON_GPU)
