"""Made-up later hosts get right results or a refusal. Each is the newest host, changed by later_host.c."""

import re
import shutil
import tempfile
import unittest
from pathlib import Path

import support

from probing import ON_REFERENCE, faults, probe, tokens
from programs import LATER_HOST, SCENARIOS

KINDS = ("buffer types", "buffers", "backends", "devices", "registries")
SLOTS = dict(zip(KINDS, (8, 14, 16, 15, 4)))
# Each is the first of two neighbours that the plugin leaves empty.
EMPTY_PAIRS = {"buffer types": (4, 5), "buffers": (10, 11, 12), "backends": (8, 9, 10)}


def assemble(folder):
    """Puts the changes before the real libggml-base and libllama, under those libraries' names."""
    real = support.newest_host() / "lib"
    for library in {*real.glob("libggml*.so.1"), real / "libllama.so.1"} - {real / "libggml-base.so.1"}:
        shutil.copy(library, folder)
    base = (real / "libggml-base.so.1").read_bytes()
    (folder / "libggml-real.so.1").write_bytes(base.replace(b"libggml-base.so.1", b"libggml-real.so.1"))
    for name, behind in (("libggml-base.so.1", "libggml-real.so.1"), ("libllama.so", "libllama.so.1")):
        flags = f"-Wl,--no-as-needed,-soname,{name},-rpath,$ORIGIN"
        support.succeed(["cc", "-shared", "-o", folder / name, flags, LATER_HOST, folder / behind])


class LaterHost(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.host = Path(folder.name)
        assemble(cls.host)
        cls.model = support.tiny_model("1b", "q8_0", layers=1)
        cls.lines = cls.host / "lines"
        cls.lines.write_text(f"{tokens(0, 6)}\n")
        argv = [support.LOCKSTEP, "score", "--host", support.newest_host(), cls.model, cls.lines]
        cls.scores = support.succeed(argv, ON_REFERENCE).stdout

    def score(self, change, *flags, version="1.7.0"):
        argv = [support.LOCKSTEP, "score", "--host", self.host, *flags, self.model, self.lines]
        return support.run(argv, {**ON_REFERENCE, "LATER_VERSION": version, "LATER_CHANGE": change})

    def assert_right(self, result):
        self.assertEqual((result.returncode, result.stdout), (0, self.scores), result.stderr)
        self.assertIn('"logprobs"', result.stdout)

    def assert_refused(self, result, difference, version="1.7.0"):
        self.assertEqual((result.returncode, result.stdout), (2, ""), result.stderr)
        self.assertRegex(result.stderr, rf"unknown host: ggml {re.escape(version)}: {difference}\. No device")


class Versions(LaterHost):
    def test_a_later_release_with_the_same_interface_is_accepted(self):
        for version in ("0.22.0", "0.27.2-dev", "1.0.1", "1.7.0", "12.0.0"):
            with self.subTest(version):
                result = self.score("", version=version)
                self.assert_right(result)
                self.assertNotIn("warning: in ggml", result.stderr)

    def test_an_older_or_unnumbered_one_is_refused(self):
        self.assert_refused(self.score("", version="0.9.10"), "it is too old", "0.9.10")
        for version in ("0.9", "0.-1.2000", "nightly"):
            self.assert_refused(self.score("", version=version), "that is no release number", version)

    def test_the_releases_before_1_0_that_get_the_trial(self):
        for version in ("0.22.0", "0.27.0"):
            self.assert_refused(self.score("swap 1 4", version=version), "its buffers have .*", version)

    def test_the_tested_host_has_its_slots_where_the_plugin_expects_them(self):
        env = {**ON_REFERENCE, "LD_PRELOAD": LATER_HOST, "LATER_VERSION": "0.22.0"}
        self.assertIn("LOCKSTEP0=", support.succeed([SCENARIOS, "--describe"], env).stdout)
        swapped = support.run([SCENARIOS, "--describe"], {**env, "LATER_CHANGE": "swap 1 4"})
        self.assertIn("ggml_backend_tensor_set calls get_tensor, not set_tensor", swapped.stderr)


class Slots(LaterHost):
    def test_an_added_slot_is_refused(self):
        for number, kind in enumerate(KINDS[:-1]):
            with self.subTest(kind):
                difference = f"its {kind} have {SLOTS[kind] + 1} slots, not {SLOTS[kind]}"
                self.assert_refused(self.score(f"add {number}"), difference)

    def test_any_two_neighbours_swapped_are_refused_unless_both_are_empty(self):
        for number, kind in enumerate(KINDS):
            for slot in range(SLOTS[kind] - 1):
                with self.subTest(kind, slot=slot):
                    result = self.score(f"swap {number} {slot}")
                    if slot in EMPTY_PAIRS.get(kind, ()):
                        self.assert_right(result)
                    else:
                        difference = rf"its {kind} have another order of slots: ggml_\w+ calls \w+, not \w+"
                        self.assert_refused(result, difference)


class Trial(LaterHost):
    def test_each_difference_is_named(self):
        for change, difference in (
            ("props", "a device's properties take 64 bytes, not 56"),
            ("arguments", "its ggml_backend_tensor_memset gives other bytes than expected"),
            ("graph", "its graphs have another layout"),
            ("flag", "its tensors have other flags"),
            ("op", "a small graph does not give its known result"),
            ("optimize 15", "its scheduler does not show a graph to graph_optimize"),
        ):
            with self.subTest(change):
                self.assert_refused(self.score(change), difference)

    def test_the_process_outlives_an_assertion_and_a_fault(self):
        self.assert_refused(self.score("abort"), "its ggml_backend_tensor_memset fails with GGML_ASSERT.*")
        self.assert_refused(self.score("fault"), "its ggml_backend_tensor_memset faults")
        self.assert_refused(self.score("indirect"), "its accessor of an object's member faults")


class OpParameters(LaterHost):
    def test_an_op_with_a_reused_parameter_is_declined(self):
        result = self.score("reuse", "--flash-attn", "off")
        self.assertIn("SOFT_MAX is declined: its ggml_soft_max_ext gives parameter 0 another", result.stderr)
        self.assertEqual(set(re.findall(r"warning: declined (\w+)", result.stderr)), {"SOFT_MAX"})
        self.assert_right(self.score("reuse"))  # flash attention needs no such node

    def test_a_constructor_that_takes_other_arguments_costs_only_its_op(self):
        result = self.score("signature")
        self.assertIn("SOFT_MAX is declined: its ggml_soft_max_ext faults", result.stderr)
        self.assert_right(result)

    def test_a_moved_parameter_costs_only_the_nodes_that_set_it(self):
        result = self.score("setter")
        self.assertIn("its ggml_mul_mat_set_hint does not set parameter 1 alone", result.stderr)
        self.assertNotIn("warning: declined MUL_MAT", result.stderr)
        self.assert_right(result)
        self.assertIn('warning: declined MUL_MAT "kq-0"', self.score("setter", "--flash-attn", "off").stderr)


class AddedFields(LaterHost):
    def test_a_field_with_a_telling_default_may_lie_anywhere(self):
        for offset in range(0, 152, 8):
            with self.subTest(offset):
                self.assert_right(self.score(f"field {offset} 85"))

    def test_the_probe_passes(self):
        env = {**ON_REFERENCE, "LATER_VERSION": "1.7.0", "LATER_CHANGE": "field 16 85"}
        self.assertEqual(faults(probe(self.model, "--host", self.host, env=env)), [])

    def test_a_field_that_looks_like_its_neighbour_stops_only_what_sets_that(self):
        self.assert_right(self.score("field 112 0"))  # before moe_cache_size
        result = self.score("field 88 0")
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn("has a new field, which leaves the place of cb_eval in doubt", result.stderr)
