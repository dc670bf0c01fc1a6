"""Each workaround of compat/workarounds.ini is still needed by a tested host."""

from __future__ import annotations

import base64
import configparser
import json
import re
import shutil
import sys
import unittest

import support

from launching import Server
from placing import LAZY_CARD
from probing import scheduled_nodes
from toolkit.setup import host

TABLE = support.ROOT / "compat" / "workarounds.ini"
TESTED = any(support.HOST.glob(f"conda-meta/{host.PACKAGE.replace('=', '-')}-*.json"))
WITH_PLUGIN = {
    **host.backend_environment(None),
    "LOCKSTEP_DEVICE": "reference",
    "GGML_BACKEND_PATH": support.PLUGIN,
}
PLANS = {"LOCKSTEP_LOG": "plan", "LLAMA_MEDIA_MARKER": "*"}
IMAGE = base64.b64encode(b"P6 2 2 255\n" + bytes(12)).decode()

NAME_TYPE = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).ggml_type_name(int(sys.argv[2]))"
LOAD_PLUGIN = """
import ctypes, os, sys
ggml, scope, plugin = sys.argv[1:]
load = ctypes.CDLL(ggml, getattr(ctypes, scope)).ggml_backend_load
load.restype = ctypes.c_void_p
assert load(os.fsencode(plugin))
print("global" if hasattr(ctypes.CDLL(None), "ggml_type_name") else "local")
"""


def rows(text: str) -> dict[str, configparser.SectionProxy]:
    table = configparser.ConfigParser(interpolation=None)
    table.read_string(text)
    return {name: table[name] for name in table.sections()}


def library(name: str, prefix=support.HOST):
    return prefix / "lib" / f"lib{name}.so"


def exports(path, pattern: str) -> bool:
    if not shutil.which("nm"):
        raise unittest.SkipTest("no binutils")
    return any(
        re.fullmatch(pattern, word) for word in output("nm", "--dynamic", "--defined-only", path).split()
    )


def output(*argv, **env) -> str:
    result = support.succeed(argv, {**WITH_PLUGIN, **env})
    return result.stdout + result.stderr


def completion(*flags) -> str:
    model = support.tiny_model("1b", "q8_0")
    short = ["-p", "ba", "-n", 1, "-c", 256, "-t", 1, "-no-cnv", "--no-warmup", "-v"]
    return output(host.program(support.HOST, "llama-completion"), "-m", model, *short, *flags)


def schedules(*flags, layers=0, steered=True) -> str:
    """The log of a hybrid model's graphs."""
    argv = [host.program(support.HOST, "llama-bench"), "-m", support.tiny_model("qwen35", "f16"), "-v"]
    argv += ["-p", 32, "-n", 0, "-r", 1, "-t", 1, "--no-warmup", "-dev", "LOCKSTEP0", "-ngl", layers]
    card = {"GGML_BACKEND_PATH": LAZY_CARD, "LAZY_CARD_PLUGIN": support.PLUGIN, "LOCKSTEP_STREAM_FROM": 8}
    return output(*argv, *flags, GGML_SCHED_DEBUG=2, LAZY_CARD_LACKS="" if steered else "steering", **card)


def bench(*flags, **env) -> dict[str, object] | None:
    """The one row of a run, or None if llama-bench refuses."""
    short = ["-m", support.tiny_model("1b", "q8_0"), "-p", 0, "-n", 1, "-r", 1, "-t", 1, "-o", "json"]
    result = support.run([host.program(support.HOST, "llama-bench"), *short, *flags], {**WITH_PLUGIN, **env})
    return None if result.returncode else json.loads(result.stdout)[0]


@unittest.skipUnless(TESTED, f"the host is not conda-forge's {host.PACKAGE}")
class StillNeeded(unittest.TestCase):
    """Each test looks for its quirk in the host, and in a real run or host that is free of it."""

    def assert_needed(self, has_quirk, actual, repaired):
        test = self.id().rpartition(".")[2]
        ((name, row),) = [item for item in rows(TABLE.read_text()).items() if item[1]["test"] == test]
        self.assertFalse(has_quirk(repaired), f"this test would not notice if {name} could be retired")
        if not has_quirk(actual):
            self.fail(f"the workaround {name} can be retired: see {row['function']} in {row['file']}")

    def test_ggml_stays_local_when_it_loads_a_plugin(self):
        def is_local(scope):
            return (
                "local"
                in output(
                    sys.executable, "-c", LOAD_PLUGIN, library("ggml"), scope, support.PLUGIN
                ).splitlines()
            )

        self.assert_needed(is_local, "RTLD_LOCAL", "RTLD_GLOBAL")

    def test_ggml_reads_past_its_last_type(self):
        def crashes(number):
            argv = [sys.executable, "-c", NAME_TYPE, library("ggml-base", support.newest_host()), number]
            return support.run(argv, {"GGML_NO_BACKTRACE": 1}).returncode < 0

        self.assert_needed(crashes, 1 << 30, 0)

    def test_ggml_does_not_export_use_counts(self):
        base = library("ggml-base", support.newest_host())
        self.assert_needed(
            lambda what: not exports(base, rf"ggml_\w*({what})\w*"), "use_count|n_uses", "n_nodes"
        )

    def test_small_batches_pin_norms_to_the_cpu(self):
        def pins(layers):
            # The weights are on the device, so only a pin takes the norms away.
            log = schedules("-ot", "blk=LOCKSTEP0", layers=layers, steered=False)
            return ("RMS_NORM", "norm-0", "CPU") in scheduled_nodes(log)

        self.assert_needed(pins, 0, 99)

    def test_blas_comes_before_an_offload(self):
        if not support.has_blas():
            self.skipTest("this variant of the package has no BLAS backend")

        def takes_products(steered):
            return any(backend == "BLAS" for _, _, backend in scheduled_nodes(schedules(steered=steered)))

        self.assert_needed(takes_products, False, True)

    def test_a_dry_run_decides_on_fused_ops(self):
        self.assert_needed(
            lambda layers: (
                "set to disabled" in schedules("-ot", "blk=LOCKSTEP0", layers=layers, steered=False)
            ),
            0,
            99,
        )

    def test_the_schedulers_copies_have_no_op(self):
        def has_bare_copies(layers):
            log = schedules(layers=layers)
            return "LOCKSTEP0#cache_" in log and not any("#" in name for _, name, _ in scheduled_nodes(log))

        self.assert_needed(has_bare_copies, 0, 99)

    def test_libllama_does_not_tell_its_build(self):
        self.assert_needed(
            lambda prefix: not exports(library("llama", prefix), "llama_version"),
            support.HOST,
            support.newest_host(),
        )

    def test_tools_ignore_a_plugin_unless_its_device_is_named(self):
        self.assert_needed(
            lambda flags: "using device LOCKSTEP0" not in completion(*flags), [], ["--device", "LOCKSTEP0"]
        )

    def test_the_draft_device_has_no_variable(self):
        entries = re.split(r"\n(?=-)", output(host.program(support.HOST, "llama-server"), "--help"))

        def has_no_variable(flag):
            (entry,) = [entry for entry in entries if flag in re.split("[, ]", entry.splitlines()[0])]
            return "(env: " not in entry

        self.assert_needed(has_no_variable, "-devd", "-dev")

    def test_an_encoder_that_is_not_offloaded_gets_the_cpu_alone(self):
        model, encoder = support.tiny_encoder("gemma3")

        def misses_plugin(flags):
            server = Server(self, "-m", model, "--mmproj", encoder, "-c", 256, *flags, bare=True, env=PLANS)
            server.complete({"prompt_string": "*", "multimodal_data": [IMAGE]})
            return "plan: IM2COL" not in server.output()

        self.assert_needed(misses_plugin, ["--no-mmproj-offload"], [])

    def test_llama_bench_reads_no_variable(self):
        def ignores_device(flags):
            return bench(*flags, LLAMA_ARG_DEVICE="LOCKSTEP0")["devices"] != "LOCKSTEP0"

        self.assert_needed(ignores_device, [], ["-dev", "LOCKSTEP0"])

    def test_llama_bench_goes_on_without_its_plugin(self):
        missing = support.scratch(self) / "missing.so"
        self.assert_needed(lambda flags: bench(*flags, GGML_BACKEND_PATH=missing), [], ["-dev", "LOCKSTEP0"])

    def test_vulkan_starts_unasked(self):
        if not library("ggml-vulkan").exists():
            self.skipTest("this variant of the package has no Vulkan backend")
        self.assert_needed(lambda name: "libggml-vulkan" in output("ldd", library(name)), "ggml", "ggml-base")


class Table(unittest.TestCase):
    @staticmethod
    def faults(text):
        page = (support.ROOT / "docs/internals/hosts.md").read_text()
        tests = set(unittest.defaultTestLoader.getTestCaseNames(StillNeeded))
        found = []
        for name, row in rows(text).items():
            source = (support.ROOT / row["file"]).read_text()
            checks = {
                "function": re.search(rf"^\w.*\b{row['function']}\(", source, re.M),
                "reason": row.get("reason"),
                "test": row["test"] in tests,
                "documentation": f"`{name}`" in page,
            }
            found += [f"{name} has no {what}" for what, holds in checks.items() if not holds]
            tests.discard(row["test"])
        return found + [f"{test} has no row" for test in tests]

    def test_each_row_has_its_code_reason_test_and_documentation(self):
        self.assertEqual(self.faults(TABLE.read_text()), [])

    def test_a_stale_row_is_caught(self):
        for old, new, faults in (
            ("= find_ggml", "= find_host", ["search-for-ggml has no function"]),
            ("reason = Most tools", "note = Most tools", ["name-the-device has no reason"]),
            ("[load-first]", "[load-last]", ["load-last has no documentation"]),
            ("_unasked", "", ["vulkan-off has no test", "test_vulkan_starts_unasked has no row"]),
        ):
            with self.subTest(old):
                self.assertEqual(self.faults(TABLE.read_text().replace(old, new)), faults)
