"""The ops of routers, samplers and recurrent layers: their fusions, their oracles, and the page of ops."""

from __future__ import annotations

import re
import unittest

import support

from probing import ON_REFERENCE
from programs import OPS, errors_on_cpu, needs_cpu_backend, newest, table_of_ops

# For each definition, a case that ggml's CPU backend can run too.
EXAMPLES = {
    "SIGMOID,SOFTPLUS,ABS,SGN,NEG,STEP,ELU,GELU_ERF,GELU_QUICK,HARDSWISH,HARDSIGMOID,EXP,EXPM1,FLOOR,CEIL,"
    "ROUND,TRUNC,XIELU,SQR,SIN,COS,CLAMP,LEAKY_RELU": "f32/67x4/halves/",
    "GEGLU_ERF,GEGLU_QUICK,SWIGLU_OAI": "/swapped/",
    "SUM_ROWS,MEAN,L2_NORM,NORM,SUM,CUMSUM": "384x7/",
    "GROUP_NORM": "45x5x5x2/",
    "ADD_ID": "67x4x7/",
    "SSM_CONV": "67x9x3/",
    "SOLVE_TRI": "8x15x2x2/",
    "ROPE": "sections/f32/+of128/",
    "ROPE_BACK": "/yarn/,/factors/",
    "POOL_1D,POOL_2D": "mean/f32/200x9x3x2/3.2.4/,max/f32/200x9x3x2/32.7.5/,f32/200x9x3x2/11.5.2/",
    "OUT_PROD": "f32/33x70x3x2/",
    "IM2COL,IM2COL_3D,CONV_2D,CONV_3D,CONV_TRANSPOSE_1D": "^f32/+/2.1.1/3.2.2/",
    "CONV_2D_DW": "^f32/+/2.1.1/3.2.2/",
    "UPSCALE": "/48x48x3/",
    "PAD_REFLECT_1D,WIN_PART,WIN_UNPART": "^3.7/,^64x30/",
    "GATED_LINEAR_ATTN,RWKV_WKV6,RWKV_WKV7": "64x+/n9/",
}
# Newer hosts give these ops other operands.
OLDER_EXAMPLES = {"GATED_DELTA_NET": "/n7/s2/k4/", "SSM_SCAN": "64x+/n9/"}
NEWER_EXAMPLES = {
    "GATED_DELTA_NET": "^counted/",
    "SSM_SCAN": "^counted/",
    "DSV4_HC_PRE,DSV4_HC_POST": "/33x13x34/",
    "DSV4_HC_COMB": "^n7/",
    "COL2IM_1D": "^f32/",
    "SWIGLU_CLAMP": "/halves/,/swapped/",
    "ADD_ID": "/no-expert/",
    "ROPE,ROPE_BACK": "f32/+/at77/offset,f32/+/unrounded/,/64of256/",
}

# The sections of the pages on numerics that are one definition each.
SECTIONS = {
    "Integer sums": ("MUL_MAT", "MUL_MAT_ID"),
    "Softmax and values": ("FLASH_ATTN_EXT",),
    "RoPE": ("ROPE",),
}


def fused_ops(case: str, kernel: str) -> set[str]:
    """The ops that the plans of some cases give to a kernel."""
    log = support.succeed([OPS, "--op", "FUSED", "--case", case], {"LOCKSTEP_LOG": "plan"}).stderr
    return set(re.findall(rf"^lockstep: plan: (\w+) .* kernel {kernel} \(fused\)", log, re.M))


class Fusions(unittest.TestCase):
    """Fused equals unfused says nothing about a run that was never fused."""

    def test_each_router_is_one_launch(self):
        choice = {"ARGSORT", "GET_ROWS"}
        norm = {"SUM_ROWS", "CLAMP", "DIV"}
        for case, ops in {
            "qwen/e128/k8/n1/": {"SOFT_MAX", *choice, *norm},
            "qwen/e160/k32/n33/": {"SOFT_MAX", *choice, *norm},
            "qwen/+/n5/over-input/": {"SOFT_MAX", *choice, *norm},
            "deepseek/e512/": {"SIGMOID", "ADD", *choice, *norm, "SCALE"},
            "gpt-oss/+/edges/": {"ADD", *choice, "SOFT_MAX"},
            "grouped/e256/": {"SIGMOID", "ADD", "FILL", "SET_ROWS", *choice, *norm, "SCALE"},
            "all/e60/": {"ADD", "SOFT_MAX", "TOP_K", "GET_ROWS", "SUM_ROWS", "DIV", "SCALE"},
        }.items():
            with self.subTest(case):
                self.assertEqual(fused_ops(f"route/{case}", "route"), ops)
        self.assertEqual(
            fused_ops("route/qwen/+/n70/over-input/", "late_route"), {"SOFT_MAX", *choice, *norm}
        )

    def test_the_experts_sum_is_one_launch(self):
        for case, kernel in {
            "/k17/": "moe_combine",
            "/over-addend/": "moe_combine",
            "/over-weights/": "late_moe_combine",
        }.items():
            with self.subTest(case):
                self.assertEqual(fused_ops(f"mix/+{case}", kernel), {"MUL", "ADD"})

    def test_a_delta_net_takes_all_between_its_projections(self):
        common = {"GET_ROWS", "CONCAT", "SSM_CONV", "SILU", "ADD", "SOFTPLUS", "MUL", "SIGMOID"}
        common |= {"GATED_DELTA_NET", "CPY", "RMS_NORM"}
        for case, ops in {
            "/n2/+/l2/": {"L2_NORM"},
            "/n2/s2/k5/": {"SCALE", "ARANGE", "SET_ROWS"},
            "/over-x/+/n5/": {"SCALE"},
            "/projected/": {"SCALE"},
            "/in-z/+/n3/": {"SCALE", "ARANGE", "SET_ROWS"},
        }.items():
            with self.subTest(case):
                self.assertEqual(fused_ops(f"delta-mixer/+{case}", "delta_mixer"), common | ops)

    def test_a_few_tokens_norm_joins_their_router(self):
        self.assertEqual(fused_ops("router/gpt-oss/", "router"), {"RMS_NORM", "MUL", "MUL_MAT"})

    def test_a_few_tokens_layer_of_experts_is_one_launch(self):
        common = {"RMS_NORM", "MUL", "MUL_MAT", "ARGSORT", "GET_ROWS", "MUL_MAT_ID"}
        norm = {"SUM_ROWS", "CLAMP", "DIV"}
        for case, ops in {
            "qwen/+/e6/k4/n8/": {"SOFT_MAX", *norm, "SWIGLU"},
            "deepseek/+/all-read/": {"SIGMOID", "ADD", *norm, "SCALE", "SWIGLU"},
            "gpt-oss/+/e5/k2/n1/": {"ADD", "SOFT_MAX", "ADD_ID", "SWIGLU_OAI"},
        }.items():
            with self.subTest(case):
                self.assertEqual(fused_ops(f"expert-block/{case}", "expert_block"), common | ops)
        self.assertEqual(fused_ops("expert-block/+/h128+/e8/k3/n5/", "matmul"), set(), "the shared expert")

    def test_gates_biases_and_concats_join_their_neighbours(self):
        for case, kernel, ops in (
            ("gated/attention/l256/k3/n5/edges/", "unary", {"CONT", "SIGMOID", "MUL"}),
            ("gated/biased-unit/+/edges/", "biased_unit", {"ADD_ID", "SWIGLU_OAI"}),
            ("gated/biased-sum/+/edges/", "moe_combine", {"ADD_ID", "MUL", "ADD"}),
            ("gated/softcap/l1001/+/edges/", "unary", {"SCALE", "TANH"}),
            ("latent/projected/q8_0/k128/m64/n5/", "matmul", {"MUL_MAT", "CONT"}),
            ("latent/projected/q8_0/k96/m64/n1/", "matmul", {"MUL_MAT", "CONT"}),
            ("latent/q8_0/d512/n1/", "hadamard", {"ROPE", "CONCAT", "RMS_NORM", "MUL", "SET_ROWS"}),
        ):
            with self.subTest(case):
                self.assertEqual(fused_ops(case, kernel), ops)

    def test_the_end_of_a_branch_joins_the_next_product_unless_tokens_would_race(self):
        """The reference device takes the tokens in order, so only the plan shows some of those races."""
        scaled, gathered = "norm-gain-add-scale/q8_0/k2592/n6/", "gather-add/q8_0/k288/n6/"
        for case, joins in {
            scaled + "over-branch/": True,
            scaled + "over-stream/": True,
            scaled + "norm-over-stream/": True,
            scaled + "over-stream-askew/": False,
            scaled + "norm-over-stream-askew/": False,
            scaled + "over-next-gain/": False,
            gathered + "norm-kept/": True,
            gathered + "over-stream/": False,
            gathered + "norm-over-stream/": False,
        }.items():
            with self.subTest(case):
                self.assertEqual("ADD" in fused_ops(f"^residual/{case}", "matmul"), joins)

    def test_near_misses_stay_apart(self):
        twists = ("over-z", "kept", "read-again", "swapped", "other-scale", "oldest-first", "older-window")
        for kernel, cases in {
            "delta_mixer": [f"delta-mixer/+/{twist}/" for twist in twists],
            "expert_block": [
                f"expert-block/+/{twist}/"
                for twist in ("hidden-kept", "logits-read", "over-gate", "n9", "e6/k4/n1")
            ],
            "router": ["router/+/over-weights/", "router/+/kept/", "router/+/n9/"],
            "matmul": ["latent/projected/+/keys-kept/", "latent/projected/q8_0/k32/m48/"],
            "unary": ["softcap/+/kept/", "softcap/+/over-input/"],
            "biased_unit": ["biased-unit/+/kept/", "biased-unit/+/over-input/", "biased-unit/l33/"],
        }.items():
            with self.subTest(kernel):
                self.assertEqual(fused_ops(",".join(cases), kernel), set())


class Oracles(unittest.TestCase):
    def assert_caught(self, program, examples):
        for op, case in examples.items():
            with self.subTest(op):
                result = support.run(
                    [*program, "--plant", "oracle", "--op", op, "--case", case], ON_REFERENCE
                )
                self.assertRegex(result.stdout, r"\n0 of \d+ cases passed\n$")
                self.assertEqual(
                    set(re.findall(r"^FAIL (\w+) \S+ .*oracle", result.stdout, re.M)), {*op.split(",")}
                )

    def assert_near_cpu(self, examples, in_newest_host):
        for op, case in examples.items():
            with self.subTest(op):
                errors, output = errors_on_cpu(op, case, in_newest_host)
                self.assertEqual(set(errors), set(op.split(",")), output)
                self.assertNotRegex(output, r"failed (support|run)")
                self.assertLess(max(errors.values()), 1e-5, errors)

    def test_each_catches_a_wrong_element(self):
        exact = {
            "ARGSORT,TOP_K,ARGMAX": "257x3/",
            "CONCAT,REPEAT,ROLL,PAD,SET,ACC": "f32/13x5x3x2/permuted/",
            "FILL,ARANGE,TRI,DIAG,DIAG_MASK_INF,DIAG_MASK_ZERO": "x3x2/,f32/1x1/",
        }
        self.assert_caught([OPS], {**EXAMPLES, **OLDER_EXAMPLES, **exact, "SQRT,LOG": "f32/67x4/halves/"})

    def test_each_of_the_newest_host_catches_a_wrong_element(self):
        self.assert_caught([newest("lockstep-ops"), "--plugin", support.PLUGIN], NEWER_EXAMPLES)

    @needs_cpu_backend
    def test_ggml_cpu_is_near_each(self):
        """An implementation by other hands vouches for what the ops mean."""
        self.assert_near_cpu({**EXAMPLES, **OLDER_EXAMPLES}, in_newest_host=False)

    def test_the_newest_ggml_cpu_is_near_each(self):
        """An op can change its meaning and keep its name and parameters."""
        self.assert_near_cpu(EXAMPLES, in_newest_host=True)
        self.assert_near_cpu(NEWER_EXAMPLES, in_newest_host=True)


class Page(unittest.TestCase):
    def regenerated(self, text: str) -> str:
        copy = support.scratch(self) / "ops.md"
        copy.write_text(text)
        result = support.run([newest("lockstep-support"), copy, support.PLUGIN], ON_REFERENCE)
        if "admits no added types" in result.stderr:
            self.skipTest(result.stderr.strip())
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])
        return copy.read_text()

    def test_the_tables_are_what_the_plugin_answers(self):
        text = (support.ROOT / "docs/reference/ops.md").read_text()
        stale = text.replace("| q8_0 | yes |", "| q8_0 | |")
        self.assertNotEqual(stale, text)
        self.assertEqual(self.regenerated(stale), text, "rewrite them as docs/reference/ops.md says")


def defined_ops(text: str) -> set[str]:
    """The ops that are the subject of a table's row with a result, of a statement, or of a section.

    A mere mention does not count, and neither does a statement about errors or outside the sections.
    """
    names = r"\**((?:`\w+`(?:, | and )?)+)"
    subjects = []
    for section in text.split("\n## ")[1:]:
        heading, _, body = section.partition("\n")
        if heading != "Error":
            subjects += [f"`{op}`" for op in SECTIONS.get(heading, ()) if len(body.split()) > 50]
            subjects += re.findall(rf"^\| {names} \|(?:.*\|)? *[^|\s][^|]*\|$", body, re.M)
            subjects += re.findall(rf"(?:^|^- |\. )(?:So do )?{names}[.*]*(?: +[^\s|]+){{3}}", body, re.M)
    return set(re.findall(r"`(\w+)`", "".join(subjects)))


class Arithmetic(unittest.TestCase):
    def setUp(self):
        pages = sorted((support.ROOT / "docs/reference").glob("numerics*.md"))
        self.text = "".join(re.sub(r"(?s)\A.*?(?=\n## )", "", page.read_text()) for page in pages)

    def test_every_op_has_its_own_written(self):
        self.assertEqual(table_of_ops() - defined_ops(self.text), set())

    def test_an_ops_name_alone_is_not_taken_for_it(self):
        for op, stub in (("SILU", "| `SILU` | |"), ("NORM", "See also `NORM` for the rest of this.")):
            text = re.sub(rf"^\| `{op}` \|.*", stub, self.text, flags=re.M)
            self.assertEqual(table_of_ops() - defined_ops(text), {op})
