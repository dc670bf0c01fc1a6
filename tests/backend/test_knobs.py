"""The rules of the knobs, seen through the loaded plugin."""

from __future__ import annotations

import itertools
import re
import unittest

import support

from probing import NO_GPU, ON_REFERENCE
from programs import OPS, SCENARIOS

PAGE = support.ROOT / "docs/reference/knobs.md"
NAMES = ("LOCKSTEP_BATCH_INVARIANT", "GGML_CUDA_BATCH_INVARIANT", "BATCH_INVARIANT")
IS_OFF = "BATCH_INVARIANT is off"
LIMITS = ("LOCKSTEP_PTQ1_MMVQ_MAX", "GGML_CUDA_PTQ1_MMVQ_MAX", "PTQ1_MMVQ_MAX")


def load(env: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The devices and features that the plugin offers on a machine with no GPU, and its messages."""
    result = support.succeed([SCENARIOS, "--describe"], {**NO_GPU, **env})
    return dict(line.split("=", 1) for line in result.stdout.splitlines()), result.stderr.splitlines()


def invariance(env: dict[str, str]) -> tuple[str, list[str]]:
    """The feature, and the warnings besides the one that it is off."""
    offered, lines = load(env)
    return offered["BATCH_INVARIANT"], [line for line in warnings(lines) if IS_OFF not in line]


def warnings(lines: list[str]) -> list[str]:
    return support.warnings("\n".join(lines))


def table() -> list[tuple[list[str], list[str]]]:
    """The names and the choices of each row of env/knobs.c."""
    source = (support.ROOT / "env" / "knobs.c").read_text().replace('PREFIX "', '"LOCKSTEP_')

    def words(field: str, row: str) -> list[str]:
        return re.findall(r'"([\w-]+)"', "".join(re.findall(rf"\.{field} = {{(.*?)}}", row, re.S)))

    rows = re.findall(r"{\.names = .*?\.help", source, re.S)
    return [(words("names", row), words("choices", row)) for row in rows]


class Booleans(unittest.TestCase):
    def test_invariance_is_on_by_default(self):
        self.assertEqual(invariance({}), ("1", []))

    def test_only_turning_it_off_draws_a_warning(self):
        self.assertEqual(warnings(load({NAMES[2]: "1"})[1]), [])
        (warning,) = warnings(load({NAMES[2]: "0"})[1])
        self.assertRegex(warning, f"{IS_OFF}.*outside the guarantee")

    def test_the_most_specific_name_wins(self):
        for values in itertools.product((None, "0", "1"), repeat=len(NAMES)):
            env = {name: value for name, value in zip(NAMES, values) if value}
            with self.subTest(**env):
                self.assertEqual(invariance(env), (next(iter(env.values()), "1"), []))

    def test_every_spelling_in_any_case_and_with_stray_white_space(self):
        for meaning, words in {"1": "1 on true yes", "0": "0 off false no"}.items():
            for word in words.split():
                for value in {word, word.upper(), f"  {word.title()} ", f"{word}\r", f"\t{word} \r"}:
                    with self.subTest(value=value):
                        # A lesser name says the opposite, so a value that was ignored would show.
                        env = {NAMES[0]: value, NAMES[2]: str(1 - int(meaning))}
                        self.assertEqual(invariance(env), (meaning, []))

    def test_empty_means_unset(self):
        for value in ("", "  ", "\r"):
            with self.subTest(value=value):
                self.assertEqual(invariance({NAMES[0]: value}), ("1", []))
                self.assertEqual(invariance({NAMES[0]: value, NAMES[1]: "0"}), ("0", []))


class BadValues(unittest.TestCase):
    def assert_warns(self, env, name, allowed, used):
        (warning,) = invariance(env)[1]
        self.assertIn(f" {name}=", warning)
        self.assertIn(f"Allowed: {allowed}.", warning)
        self.assertIn(f"Using {used}.", warning)

    def test_one_warning_names_the_variable_what_is_allowed_and_what_is_used(self):
        booleans = "1/0, on/off, true/false, yes/no"
        for name, value, allowed, used in (
            *((name, "maybe", booleans, "on") for name in NAMES),
            *((NAMES[0], value, booleans, "on") for value in ("2", "o ff", "offf", "%s%n", "0" * 10000)),
            ("LOCKSTEP_GRAPHS", "-1", booleans, "on"),
            ("LOCKSTEP_DEVICE", "gpu", "auto, cuda, reference", "auto"),
            ("LOCKSTEP_LOG", "debug", "error, warn, info, plan", "info"),
            *(("LOCKSTEP_THREADS", value, "0 to 256", "0") for value in ("257", "-1", "2x", "4294967297")),
        ):
            with self.subTest(name=name, value=value[:16]):
                self.assert_warns({name: value}, name, allowed, used)

    def test_a_bad_value_gives_way_to_the_next_name(self):
        env = {NAMES[0]: "maybe", NAMES[2]: "0"}
        self.assertEqual(invariance(env)[0], "0")
        self.assert_warns(env, NAMES[0], "1/0, on/off, true/false, yes/no", "off")

    def test_an_unknown_name_gets_one_warning_with_the_known_ones(self):
        value, (warning,) = invariance({"LOCKSTEP_BATCH_INVARIENT": "0", "GGML_CUDA_OTHER": "1"})
        self.assertEqual(value, "1")
        self.assertRegex(
            warning, "LOCKSTEP_BATCH_INVARIENT .*ignored.*LOCKSTEP_BATCH_INVARIANT, LOCKSTEP_DEVICE"
        )

    def test_no_warning_is_cut_short(self):
        (warning,) = warnings(load({"LOCKSTEP_" + "X" * 5000: "1"})[1])
        self.assertTrue(warning.endswith(f"Allowed: {', '.join(names[0] for names, _ in table())}."), warning)
        for names, choices in table():
            if choices:
                with self.subTest(names[0]):
                    (warning,) = warnings(load({names[0]: "x" * 5000})[1])
                    self.assertRegex(warning, rf"Allowed: {', '.join(choices)}\. Using \w+\.$")

    def test_many_backends_and_graphs_do_not_repeat_a_warning(self):
        result = support.succeed(
            [SCENARIOS, "threads"], {**NO_GPU, "LOCKSTEP_FUSION": "x", "LOCKSTEP_X": "1"}
        )
        self.assertEqual(len(warnings(result.stderr.splitlines())), 2)


class Limit(unittest.TestCase):
    """A warning says which value is in force, so a name that holds nonsense shows what the others gave."""

    def told(self, *values):
        lines = warnings(load(dict(zip(LIMITS, (*values, "", ""))))[1])
        pattern = r'lockstep: warning: (\w+)=".*" is (.*) \(.*\)\. Allowed: 0 to 8\. Using (\d)\.'
        return [re.fullmatch(pattern, line).groups() for line in lines]

    def test_a_value_in_range_is_taken_in_silence(self):
        for value in ("0", "1", " 5\r", "8"):
            with self.subTest(value):
                self.assertEqual(self.told(value, "3", "x"), [(LIMITS[2], "not valid", value.strip())])

    def test_a_value_out_of_range_is_clamped_with_one_warning(self):
        for value, used in {
            "9": 8,
            "24": 8,
            "-3": 0,
            "4294967297": 8,
            "9" * 40: 8,
            "-" + "9" * 40: 0,
        }.items():
            for place, name in enumerate(LIMITS):
                with self.subTest(name=name, value=value):
                    values = [""] * place + [value, "3", "3"]
                    self.assertEqual(self.told(*values), [(name, "out of range", str(used))])

    def test_only_turning_it_off_draws_a_warning(self):
        self.assertEqual(warnings(load({NAMES[2]: "1"})[1]), [])
        (warning,) = warnings(load({NAMES[2]: "0"})[1])
        self.assertRegex(warning, f"{IS_OFF}.*outside the guarantee")

    def test_the_most_specific_name_wins(self):
        self.assertEqual(self.told("2", "24", "5"), [(LIMITS[1], "out of range", "2")])
        self.assertEqual(self.told("", "0", "24"), [(LIMITS[2], "out of range", "0")])

    def test_what_is_no_number_gives_way_to_the_next_name_or_the_default(self):
        default = re.search(rf"^\| `{LIMITS[0]}`.*?\| 0 to 8 \| (\d) \|", PAGE.read_text(), re.M)[1]
        for value in ("many", "4x", "2.5", "-", "0x4"):
            with self.subTest(value):
                self.assertEqual(self.told(value, "", "3"), [(LIMITS[0], "not valid", "3")])
                self.assertEqual(self.told(value), [(LIMITS[0], "not valid", default)])


class Page(unittest.TestCase):
    @staticmethod
    def missing(page):
        """The names and choices that their knob's row of the page lacks."""
        rows = dict(re.findall(r"^\| `(LOCKSTEP_\w+)`(.*)$", page, re.M))
        return [
            word
            for (name, *aliases), choices in table()
            for word in ([name] if name not in rows else aliases + choices)
            if f"`{word}`" not in rows.get(name, "")
        ]

    def test_it_lists_every_knob_with_its_names_and_choices(self):
        self.assertEqual(self.missing(PAGE.read_text()), [])

    def test_an_omission_is_caught(self):
        for word in ("LOCKSTEP_OVERLAP", "GGML_CUDA_PTQ1_MMVQ_MAX", "avx2"):
            self.assertEqual(self.missing(PAGE.read_text().replace(f"`{word}`", "")), [word])


class Device(unittest.TestCase):
    def test_auto_and_reference_give_the_reference_device(self):
        for value in ("auto", "reference", " Reference\r"):
            with self.subTest(value=value):
                offered, (announcement,) = load({"LOCKSTEP_DEVICE": value})
                self.assertEqual(set(offered), {"LOCKSTEP0", "BATCH_INVARIANT"})
                self.assertTrue(offered["LOCKSTEP0"].startswith("Lockstep reference"))
                self.assertEqual(announcement.endswith(": LOCKSTEP_DEVICE=reference"), value != "auto")

    def test_cuda_without_a_gpu_gives_an_error_and_no_device(self):
        offered, (error,) = load({"LOCKSTEP_DEVICE": "cuda"})
        self.assertNotIn("LOCKSTEP0", offered)
        self.assertRegex(error, "^lockstep: error: LOCKSTEP_DEVICE=cuda.*no GPU")

    @support.needs_gpu
    def test_reference_wins_over_a_gpu(self):
        output = support.succeed([SCENARIOS, "--describe"], {"LOCKSTEP_DEVICE": "reference"}).stdout
        self.assertRegex(output, r"^LOCKSTEP0=Lockstep reference.*\nBATCH_INVARIANT=1\n$")

    def test_threads_and_instruction_set_reach_the_reference_device(self):
        offered, _ = load({"LOCKSTEP_THREADS": " 3\r", "LOCKSTEP_SIMD": "BASELINE"})
        self.assertIn("baseline, 3 threads", offered["LOCKSTEP0"])


class Log(unittest.TestCase):
    def test_each_level_adds_its_messages(self):
        kinds = ["error: ", "warning: ", "", "plan: "]
        for value, count in {"error": 1, "warn": 2, "info": 3, "": 3, "plan": 4}.items():
            with self.subTest(value=value):
                log = support.succeed([SCENARIOS, "declines"], {**ON_REFERENCE, "LOCKSTEP_LOG": value}).stderr
                seen = set(re.findall(r"^lockstep: (error: |warning: |plan: |)", log, re.M))
                self.assertEqual(seen, set(kinds[:count]))

    def test_plan_shows_each_node_with_its_shapes_and_kernel(self):
        log = support.succeed([SCENARIOS, "declines"], {"LOCKSTEP_LOG": "plan"}).stderr
        plans = re.findall(r"^lockstep: plan: (\w+) .* (\w+ \d+x\d+) from .*kernel (\w+)", log, re.M)
        elementwise = [(op, "f32 256x3", "binary") for op in ("SCALE", "ADD", "MUL")]
        self.assertEqual(plans, [*elementwise, ("MUL_MAT", "f32 48x3", "matmul")])

    def test_zero_turns_fusion_off(self):
        command = [OPS, "--op", "FUSED", "--case", "norm-gain-alone/+/n1/"]
        for value, fused in (("1", True), ("0", False)):
            log = support.succeed(command, {"LOCKSTEP_LOG": "plan", "LOCKSTEP_FUSION": value}).stderr
            self.assertIn("plan: RMS_NORM", log)
            self.assertEqual("(fused)" in log, fused)
