"""The op suite: it passes, it covers the op table, and each of its checks catches a planted fault."""

from __future__ import annotations

import re
import signal
import unittest
from itertools import product

import support

from probing import ON_GPU, ON_REFERENCE
from programs import (
    GOLDEN_OPS,
    OPS,
    SAMPLE_CASES,
    errors_on_cpu,
    hashes,
    in_shards,
    needs_cpu_backend,
    recorded_cases,
    table_of_ops,
)

ONE_NORM = ["--op", "RMS_NORM", "--case", "f32/576x3/"]


def failures(output: str) -> list[set[str]]:
    """The checks that failed, for each case that did."""
    return [set(checks.split()) for checks in re.findall(r"^FAIL \S+ \S+:(.*)$", output, re.M)]


class OnReference(unittest.TestCase):
    def test_every_small_case_passes_with_the_recorded_hash(self):
        result = support.run([OPS, "--golden", GOLDEN_OPS], ON_REFERENCE, timeout=900)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertRegex(result.stdout, r"\d{4} cases passed\n$")


class AcrossSettings(unittest.TestCase):
    def test_threads_and_fusion_change_no_bit(self):
        for setting in ({"LOCKSTEP_THREADS": 1}, {"LOCKSTEP_THREADS": 3, "LOCKSTEP_FUSION": 0}):
            with self.subTest(**setting):
                passed = hashes([*SAMPLE_CASES, "--golden", GOLDEN_OPS], {**ON_REFERENCE, **setting})
                self.assertGreater(len(passed), 100)


@support.needs_gpu
class OnGpu(unittest.TestCase):
    def test_every_case_passes(self):
        in_shards([OPS, "--golden", GOLDEN_OPS], ON_GPU)

    def test_a_large_graph_is_the_same_in_fresh_processes(self):
        """Each process also compares its first run with its replays."""
        encoder = [OPS, "-v", "--op", "FUSED", "--case", "encoder/+layers12/"]
        seen = set()
        for process in range(20):
            output = support.succeed(encoder, {**ON_GPU, "LOCKSTEP_GRAPHS": int(process > 0)}).stdout
            seen.add(re.search(r"^ok \S+ \S+ \w{16} (\w{16}) ", output, re.M)[1])
        self.assertEqual(len(seen), 1)


class Coverage(unittest.TestCase):
    def test_every_op_in_the_table_has_cases(self):
        output = support.succeed([OPS, "support", "--size", "small"]).stdout
        self.assertEqual(
            set(re.findall(r"^(?:accepted|absent) (\w+) ", output, re.M)) - {"FUSED"}, table_of_ops()
        )

    def test_the_golden_file_has_each_case_and_no_other(self):
        """Without a GPU the large cases do not run, and so would not miss their hashes."""
        output = support.succeed([OPS, "support", "--size", "small,large"]).stdout
        self.assertEqual(
            set(re.findall(r"^(?:accepted|absent) (\w+) (\S+)$", output, re.M)), recorded_cases()
        )

    def test_large_and_timed_cases_are_accepted(self):
        output = support.succeed([OPS, "support", "--size", "large,perf"]).stdout
        self.assertIn("kv262144", output)

    def test_fusion_cases_reach_the_fusions(self):
        """Fused equals unfused says nothing about a run that was never fused."""
        for case, ops in {
            "norm-gain-alone/+/n1/": {"RMS_NORM", "MUL"},
            "norm-gain-qkv-bias/q4_K-q8_0/+/n1/": {"RMS_NORM", "MUL", "MUL_MAT", "ADD"},
            "norm-gain-swiglu/+/n5/over-input-askew/": {"RMS_NORM", "MUL", "MUL_MAT", "SWIGLU"},
            "product-residual/+/n5/over-addend/": {"MUL_MAT", "ADD"},
            "^residual-layer-norm/768x9/over-input/": {"ADD", "NORM", "MUL"},
            "^gelu-product/GELU/f16/n131/over-input/": {"GELU", "MUL_MAT", "ADD"},
            "^rope-cache/f16/d128/+/n34/": {"ROPE", "SET_ROWS"},
            "norm-scale-rope-cache/f16/d128/+/n34/": {"RMS_NORM", "MUL", "SCALE", "ROPE", "SET_ROWS"},
            "hadamard/q8_0-q8_0/d128/h6-3/n34/": {"ROPE", "MUL_MAT", "SET_ROWS"},
        }.items():
            with self.subTest(case):
                log = support.succeed([OPS, "--op", "FUSED", "--case", case], {"LOCKSTEP_LOG": "plan"}).stderr
                self.assertEqual(set(re.findall(r"^lockstep: plan: (\w+) .*\(fused\)", log, re.M)), ops)

    def test_a_convolution_is_a_product_from_64_terms_on(self):
        for op, case, kernel in (
            ("CONV_2D", "f16/1x1x64x70/+/2.1.1/", "conv_gemm"),
            ("CONV_2D", "f32/3x2x5x4/+/2.1.1/", "convolution"),
            ("FUSED", "im2col-product/f32/14x14x3x40/", "conv_gemm"),
            ("FUSED", "im2col-product/f32/3x3x7x5/", "dot_exact"),
        ):
            with self.subTest(case):
                log = support.succeed([OPS, "--op", op, "--case", case], {"LOCKSTEP_LOG": "plan"}).stderr
                self.assertEqual(set(re.findall(r"kernel (\w+)", log)) - {"im2col"}, {kernel})

    def test_rotations_share_a_launch_only_if_their_angles_are_the_same(self):
        for twist in ("both-offset", "both-back", "keys-offset", "keys-back", "keys-unrounded"):
            with self.subTest(twist):
                arguments = ["--op", "FUSED", "--case", f"^rope-cache/+/n3/adjacent/{twist}/"]
                log = support.succeed([OPS, *arguments], {"LOCKSTEP_LOG": "plan"}).stderr
                self.assertEqual(": launch 1," in log, twist.startswith("keys"))

    def test_cache_writes_that_would_race_are_not_one_launch(self):
        """The reference device takes a launch's jobs in order, so only the plan shows such a race."""
        for twist in ("in-place", "queries-over-values", "values-over-keys"):
            with self.subTest(twist):
                arguments = ["--op", "FUSED", "--case", f"rope-cache/+/n34/halves/{twist}/"]
                log = support.succeed([OPS, *arguments], {"LOCKSTEP_LOG": "plan"}).stderr
                self.assertEqual(": launch 1," in log, twist != "in-place")


class PlantedFaults(unittest.TestCase):
    def assert_caught(self, check, arguments):
        support.succeed([OPS, *arguments], ON_REFERENCE)
        result = support.run([OPS, "--plant", check, *arguments], ON_REFERENCE)
        self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
        self.assertRegex(result.stdout, r"\n0 of \d+ cases passed\n$")
        self.assertEqual({check in checks for checks in failures(result.stdout)}, {True}, result.stdout)
        return result.stdout

    def test_each_check_catches_its_fault(self):
        attention = ["--op", "FLASH_ATTN_EXT", "--case", "draft/+d64+/q3/"]
        fused = ["--op", "FUSED", "--case", "norm-gain-swiglu/q4_K-q4_K/+/n13/"]
        planted = dict.fromkeys(["support", "run", "oracle", "alone", "order", "repeat"], attention)
        planted |= dict.fromkeys(["fusion", "allocator", "guard", "input", "reference"], fused)
        known = support.run([OPS, "--plant", "?"]).stderr.split("choose from:")[1].split()
        self.assertEqual({*planted, "golden"}, set(known))
        for check, arguments in planted.items():
            with self.subTest(check):
                self.assert_caught(check, arguments)

    def test_the_oracles_catch_a_wrong_element(self):
        """test_model_ops.py and test_formats.py have the other ops."""
        for op, case in {
            "ADD,SUB,MUL,DIV,SCALE,SILU,GELU,RELU,TANH,SWIGLU,GEGLU,REGLU": "f32/31x3/",
            "CPY": "f32/67x6x3x2/to/f16/+awkward",
            "CONT,DUP": "f16/+transposed",
            "GET_ROWS,SET_ROWS": "q8_0/96x40/n1/",
            "RMS_NORM": "f32/576x3/",
            "SOFT_MAX": "32x5/no-mask,33x5/f32",
            "ROPE": "f32/64x3x+halves",
            "MUL_MAT": "/m48/k512/n2/",
        }.items():
            with self.subTest(op):
                self.assert_caught("oracle", ["--op", op, "--case", case])

    def test_a_failure_says_where_and_how_many(self):
        output = self.assert_caught("repeat", ONE_NORM)
        self.assertIn("FAIL RMS_NORM f32/576x3/: repeat\n", output)
        got, want = re.search(r"1 of 1728 differ: \[0,0\] (\w{8}) want (\w{8})", output).groups()
        self.assertEqual(int(got, 16) ^ int(want, 16), 1)

    @needs_cpu_backend
    def test_ggml_cpu_is_near_the_oracle_and_depends_on_order(self):
        """An implementation by other hands vouches for the oracle, and has real faults for the bit checks."""
        cases = {
            "SUB,MUL,SILU,GELU,TANH,SWIGLU,GEGLU,REGLU": "f32/257x17/,/swapped/,/tiled/",
            "SCALE": "/bias/",
            "RMS_NORM": "f32/576x",
            "SOFT_MAX": "no-mask/sinks",
            "ROPE": "f32/80x3x5x2/+/partial/,f32/80x3x5x2/+/factors/,f32/80x3x5x2/+/yarn/",
            "MUL_MAT": "/m48/k512/n5/",
            "FLASH_ATTN_EXT": "/q3/kv400/alibi/,/q3/kv400/softcap/,/q3/kv400/sinks/",
        }
        outputs = {}
        for (ops, case), in_newest_host in product(cases.items(), (True, False)):
            with self.subTest(ops, in_newest_host=in_newest_host):
                errors, outputs[ops] = errors_on_cpu(ops, case, in_newest_host)
                self.assertEqual(set(errors), set(ops.split(",")), outputs[ops])
                self.assertLess(max(errors.values()), 5e-4, errors)
        self.assertIn("failed order", outputs["FLASH_ATTN_EXT"])


class GoldenFile(unittest.TestCase):
    def setUp(self):
        self.path = support.scratch(self) / "ops.txt"
        (self.line,) = hashes(ONE_NORM, ON_REFERENCE)
        self.version = int(re.search(r"numerics version (\d+)", support.succeed([OPS, *ONE_NORM]).stdout)[1])

    def check(self, line, *arguments, version=None):
        self.path.write_text(f"numerics {version or self.version}\ndevice Some Card\n{line}\n")
        result = support.run([OPS, *ONE_NORM, "--golden", self.path, *arguments], ON_REFERENCE)
        return result.returncode, result.stdout + result.stderr

    def test_only_the_recorded_hash_passes(self):
        op, case, inputs, outputs = self.line.split()
        self.assertEqual(self.check(self.line)[0], 0)
        for (status, output), expected, message in (
            (self.check(self.line, "--plant", "golden"), 1, "on Some Card"),
            (self.check(f"{op} {case} {inputs} {inputs}"), 1, "on Some Card"),
            (self.check(f"{op} {case} {outputs} {outputs}"), 1, "inputs are not those recorded"),
            (self.check(f"{op} other/ {inputs} {outputs}"), 1, "no hash for this case"),
            (self.check(f"{op} {case} nonsense"), 2, "line 3"),
            (self.check(self.line, version=self.version + 1), 2, "record it again"),
        ):
            with self.subTest(message):
                self.assertEqual(status, expected, output)
                self.assertIn(message, output)

    def test_only_a_clean_run_is_recorded(self):
        """With a GPU, it records and the CPU checks."""
        planted = support.run([OPS, *ONE_NORM, "--record", self.path, "--plant", "repeat"])
        self.assertEqual(planted.returncode, 1)
        self.assertFalse(self.path.exists())
        support.succeed([OPS, *ONE_NORM, "--record", self.path])
        support.succeed([OPS, *ONE_NORM, "--golden", self.path], ON_REFERENCE)


class LessWork(unittest.TestCase):
    """The options that make the suite cheap enough to run many times."""

    CASES = ("--case", "f32/576x3/,/m48/k512/n2/,rope-cache/+/n34/,/n5/over-,model/llama/+/n1/,/e8/u2/m20/")

    def test_one_run_gives_the_hashes_of_the_full_checks(self):
        usual = hashes([*self.CASES], {})
        self.assertGreater(len(usual), 50)
        self.assertEqual(hashes([*self.CASES, "--once"], {}), usual)

    def test_one_run_still_catches_a_stray_write(self):
        result = support.run([OPS, *ONE_NORM, "--once", "--plant", "guard"])
        self.assertEqual(failures(result.stdout), [{"guard"}])

    def test_under_a_guard_a_result_has_a_buffer_of_its_own(self):
        """In a shared buffer, other tensors would follow it."""
        guarded = {**ON_REFERENCE, "LOCKSTEP_GUARD": "after"}
        support.succeed([OPS, *ONE_NORM, "--once"], guarded)
        result = support.run([OPS, *ONE_NORM, "--once", "--plant", "guard"], guarded)
        self.assertEqual(result.returncode, -signal.SIGSEGV)
        self.assertIn("f32/576x3/: the process crashed", result.stdout)

    def test_shards_share_the_cases(self):
        shards = [hashes([*self.CASES, "--once", "--shard", f"{i}/3"], ON_REFERENCE) for i in (1, 2, 3)]
        self.assertLessEqual(len(shards[0]) - len(shards[2]), 1)
        together = sorted(line for shard in shards for line in shard)
        self.assertEqual(together, sorted(hashes([*self.CASES, "--once"], ON_REFERENCE)))

    def test_repeats_add_runs(self):
        def runs(*arguments):
            log = support.succeed(
                [OPS, *ONE_NORM, *arguments], {**ON_REFERENCE, "LOCKSTEP_LOG": "plan"}
            ).stderr
            return log.count("plan: RMS_NORM")

        self.assertEqual(runs("--repeats", "7"), runs() + 7)


class CommandLine(unittest.TestCase):
    def test_bad_arguments_are_named(self):
        for arguments, message in (
            (["bench"], 'unknown mode "bench"'),
            (["--op", "MATMUL"], "no case matches"),
            (["--size", "huge"], 'unknown size "huge"'),
            (["--device", "CUDA0"], "no device named CUDA0"),
            (["--plugin", "absent.so"], "absent.so"),
            (["--golden", "absent.txt"], "cannot read absent.txt"),
            (["--peer", support.PLUGIN], "perf mode"),
            (["--shard", "0/4"], "I from 1 to N"),
            (["--shard", "5/4"], "I from 1 to N"),
            (["--shard", "2"], "I from 1 to N"),
            (["--repeats", "many"], "a positive number"),
            (["--once", "--record", "ops.txt"], "--once goes with neither"),
            (["perf", "--once"], "test mode"),
            (["--processors", "0"], "a number from 1 to"),
            (["--processors", "9999"], "a number from 1 to"),
        ):
            with self.subTest(message):
                result = support.run([OPS, *arguments])
                self.assertEqual(result.returncode, 2)
                self.assertIn(message, result.stderr)

    def test_perf_mode_prints_a_row_beside_the_peer(self):
        arguments = ["perf", "--op", "RMS_NORM", "--case", "f32/4096x1/", "--peer", support.PLUGIN]
        self.assertRegex(support.succeed([OPS, *arguments]).stdout, r"\nf32/4096x1/( +[\d.]+){6}\n")
