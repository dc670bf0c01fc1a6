"""Weight formats and experts: what the op suite covers, and the knobs that choose kernels but no bits."""

from __future__ import annotations

import re
import unittest

import support

from probing import ON_GPU
from programs import OPS, TABLES, errors_on_cpu, needs_cpu_backend, weight_types

FORK_TYPES = {"q2_0", "pq2_0", "ptq1_0"}
PRODUCTS = "MUL_MAT,MUL_MAT_ID,FUSED"


def compute(ops: str, cases: str, **knobs: object) -> tuple[dict[str, str], str]:
    """Each small case's hash, in the order of running, and the plan."""
    arguments = [OPS, "--once", "-v", "--size", "small", "--op", ops, "--case", cases]
    result = support.succeed(arguments, {"LOCKSTEP_LOG": "plan", **knobs})
    return dict(re.findall(r"^ok \S+ (\S+) \w{16} (\w{16}) ", result.stdout, re.M)), result.stderr


def tiles(plan: str) -> list[str]:
    return re.findall(r"tile (\w+ \d+x\d+)", plan)


def dispatches(plan: str) -> set[str]:
    return set(re.findall(r"\b(?:un)?sorted\b", plan))


class Coverage(unittest.TestCase):
    def test_every_type_has_cases_in_every_op(self):
        types = weight_types()
        self.assertGreater(types, FORK_TYPES)
        arguments = [OPS, "support", "--size", "small", "--op", "GET_ROWS,MUL_MAT,MUL_MAT_ID"]
        output = support.succeed(arguments).stdout
        for op in arguments[-1].split(","):
            with self.subTest(op):
                covered = set(re.findall(rf"^(?:accepted|absent) {op} (?:blocks/)?(\w+)/", output, re.M))
                self.assertEqual(types - covered, set())

    def test_every_type_is_timed(self):
        arguments = [OPS, "support", "--size", "perf", "--op", "MUL_MAT", "--case", "/m14336/k4096/"]
        output = support.succeed(arguments).stdout
        for columns in (1, 5, 512):
            timed = set(re.findall(rf"^accepted MUL_MAT (\w+)/\S+/n{columns}/", output, re.M))
            self.assertEqual(timed, weight_types())

    def test_gate_and_up_are_fused_only_on_the_same_ids(self):
        for twist, fused in (("", {"MUL_MAT_ID", "SWIGLU"}), ("other-ids/", set())):
            with self.subTest(twist):
                case = "/e16/u4/m40/k256/n3/broadcast/" + twist if twist else "q4_K/e4/u2/m21/"
                _, plan = compute("FUSED", "experts/SWIGLU/+" + case)
                self.assertEqual(set(re.findall(r"^lockstep: plan: (\w+) .*\(fused\)", plan, re.M)), fused)

    def test_the_hadamard_hint_takes_its_own_kernel(self):
        orders = [64 << i for i in range(7)]
        _, plan = compute("MUL_MAT", ",".join(f"hadamard/{order}x5/" for order in orders))
        self.assertEqual(re.findall(r"kernel (\w+)", plan), ["hadamard"] * len(orders))

    @needs_cpu_backend
    def test_ggml_cpu_is_near_the_oracle_of_experts(self):
        """It vouches for the oracle's reading of ids and rows. The types that it lacks are kept from it."""
        errors, output = errors_on_cpu("MUL_MAT_ID", "/e4/u2/m19/,/n3/per-slot/repeated-ids/")
        self.assertLess(errors["MUL_MAT_ID"], 5e-4, output)
        declined = set(re.findall(r"^FAIL MUL_MAT_ID (\w+)/\S+ support$", output, re.M))
        self.assertLessEqual(declined, FORK_TYPES | {"f8_e4m3"})
        self.assertRegex(output, ", [34] failed support")  # the host may have FP8


class ForkTypes(unittest.TestCase):
    def test_a_known_name_with_other_blocks_is_declined(self):
        result = support.succeed([OPS, "support", "--case", "unknown-blocks/"])
        for op in ("GET_ROWS", "MUL_MAT", "MUL_MAT_ID"):
            self.assertIn(f"declined {op} unknown-blocks/q2_0/128-in-34/\n", result.stdout)
        self.assertNotIn("accepted", result.stdout)

    def test_the_limit_changes_the_kernel_and_never_the_bits(self):
        widths = (1, 2, 3, 9)
        cases = "ptq1_0/m15/k384/n1/,ptq1_0/m48/k512/n2/,ptq1_0/m17/k2432/n3/,ptq1_0/m48/k512/n9/"
        usual, _ = compute("MUL_MAT", cases)
        self.assertEqual(len(usual), len(widths))
        for limit in (0, 1, 2, 8):
            with self.subTest(limit=limit):
                hashes, plan = compute("MUL_MAT", cases, PTQ1_MMVQ_MAX=limit, LOCKSTEP_TILES="sm_90")
                self.assertEqual(hashes, usual)
                columns = [int(re.search(r"/n(\d+)/", name)[1]) for name in hashes]
                expected = ["gemv" if n <= limit else "gemm_sm90" for n in columns]
                self.assertEqual([tile.split()[0] for tile in tiles(plan)], expected)

    def test_the_limit_leaves_other_types_alone(self):
        _, plan = compute("MUL_MAT", "pq2_0/m48/k512/n2/", PTQ1_MMVQ_MAX=0, LOCKSTEP_TILES="sm_90")
        self.assertEqual(tiles(plan), ["gemv 16x8"])


class OwnConversion(unittest.TestCase):
    def test_the_gemv_converts_only_what_no_result_overwrites(self):
        for case, converts in (
            ("^norm-gain-product/q8_0-q8_0/m136/k512/n1/over-input/", False),
            ("^norm-product/q8_0-q8_0/m136/k512/n1/over-input-askew/", False),
            ("^norm-gain-qkv-bias/q4_K-q4_K/m70/k768/n1/", True),
            ("^norm-gain-geglu/f16-f16/m70/k768/n1/", False),
            ("experts/SWIGLU/q4_K+/e4/u2/m21/", True),
            ("experts/SWIGLU/+/n3/+/over-input", False),
            ("experts/SWIGLU/+/n3/+/over-ids", False),
        ):
            with self.subTest(case):
                _, plan = compute("FUSED", case, LOCKSTEP_TILES="sm_89", LOCKSTEP_EXPERTS="unsorted")
                products = re.findall(r"^lockstep: plan: MUL_MAT.*", plan, re.M)
                self.assertEqual({", converts" in line for line in products}, {converts})


class Experts(unittest.TestCase):
    def test_sorted_equals_unsorted(self):
        cases = "/e4/u2/,/e16/u4/,/e128/u8/+/n512/,/e1025/,/e3/u1/,/e8/u2/+bad-id,routed/"
        hashes = {}
        for dispatch in ("sorted", "unsorted"):
            hashes[dispatch], plan = compute("MUL_MAT_ID,FUSED", cases, LOCKSTEP_EXPERTS=dispatch)
            self.assertEqual(dispatches(plan), {dispatch})
        self.assertGreater(len(hashes["sorted"]), 150)
        self.assertEqual(hashes["sorted"], hashes["unsorted"])

    def test_ids_are_prefetched_only_if_no_kernel_in_flight_writes_them(self):
        for case, prefetchable in (
            ("routed/qwen3/+/n1/", [False, False, True]),  # gate and up follow the router; down follows them
            ("routed/gpt-oss/+/n1/", [False, True, True]),
            ("experts/SWIGLU/q4_K+/e4/u2/m21/", [True, True]),
            ("experts/SWIGLU/+/n3/+/over-ids", [False, False]),
        ):
            with self.subTest(case):
                _, plan = compute("FUSED", case, LOCKSTEP_TILES="sm_90", LOCKSTEP_EXPERTS="unsorted")
                products = re.findall(r"^lockstep: plan: MUL_MAT_ID .*", plan, re.M)
                self.assertEqual(["prefetchable ids" in line for line in products], prefetchable)

    def test_bf16_experts_do_not_depend_on_an_earlier_workload(self):
        workload, case = "q4_0/e128/u4/m32/k64/n4096/per-slot/", "bf16/e128/u4/m48/k192/n300/per-slot/"
        fresh, _ = compute("MUL_MAT_ID", case)
        for dispatch in ("sorted", "unsorted"):
            with self.subTest(dispatch):
                hashes, plan = compute("MUL_MAT_ID", f"{workload},{case}", LOCKSTEP_EXPERTS=dispatch)
                self.assertEqual((list(hashes), dispatches(plan)), ([workload, case], {dispatch}))
                self.assertEqual(hashes[case], fresh[case])

    def test_512_tokens_repeat_100_times(self):
        case = "q4_K/e128/u8/m16/k256/n512/"
        arguments = [OPS, "--op", "MUL_MAT_ID", "--case", case, "--repeats", "100"]
        self.assertIn("1 of 1 cases passed", support.succeed(arguments).stdout)

    def test_an_id_out_of_range_fails_the_call_with_a_message(self):
        """The cases count the failed calls, hold the other columns to the oracle, and go on computing."""
        arguments = [OPS, "--op", "MUL_MAT_ID", "--case", "/bad-id-"]
        self.assertRegex(support.succeed(arguments).stderr, r"error: .*MUL_MAT_ID.*out of range")
        planted = support.run([*arguments, "--plant", "run"])
        self.assertEqual(planted.returncode, 1)
        self.assertIn("an id out of range failed 2 calls", planted.stdout)


class PlantedFaults(unittest.TestCase):
    def test_each_kind_of_case_catches_a_wrong_element(self):
        for check, op, cases in (
            ("oracle", "GET_ROWS", "vector/+/worked/,blocks/+x7/"),
            ("oracle", "MUL_MAT", "q+/m17/+/n3/+-weights/,^f+/m17/k24/n3/+-weights/"),
            ("oracle", "MUL_MAT_ID", "/e8/u2/m33/"),
            ("alone", "MUL_MAT_ID", "/e4/u2/m17/"),
            ("fusion", "FUSED", "experts/+/e4/u2/m21/"),
            ("alone", "FUSED", "routed/+/n5/"),
        ):
            with self.subTest(check=check, op=op):
                result = support.run([OPS, "--size", "small", "--op", op, "--case", cases, "--plant", check])
                count = re.search(r"\n0 of (\d+) cases passed\n$", result.stdout)
                self.assertTrue(count, result.stdout)
                self.assertIn(f", {count[1]} failed {check}", result.stdout)


@support.needs_gpu
class TileTables(unittest.TestCase):
    def test_every_table_gives_the_same_bits(self):
        """Every type meets each width of tile, in plain and fused products and as experts."""
        cases = "/m15/,/m129/+/n33/,/m48/k512/n9/,/m17/+/n18/,/e4/u2/,/m68/k256/,/m73/k256/n2/"
        usual, _ = compute(PRODUCTS, cases, **ON_GPU)
        self.assertGreater(len(usual), 300)
        for table in TABLES:
            with self.subTest(table):
                hashes, plan = compute(PRODUCTS, cases, LOCKSTEP_TILES=table, **ON_GPU)
                kernels = {tile.split()[0] for tile in tiles(plan)}
                self.assertEqual(
                    kernels - {"gemm_int8"}, {"gemv", "gemm_sm90" if table == "sm_90" else "gemm_mma"}
                )
                self.assertEqual("gemm_int8" in kernels, table in ("sm_86", "sm_89", "sm_120"))
                self.assertEqual(hashes, usual)
