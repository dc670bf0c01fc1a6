"""The C test programs, and what several tests ask of the op suite."""

from __future__ import annotations

import re
import unittest
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import support

from toolkit.files import locked
from toolkit.setup.build import cores

OPS = support.BUILD / "lockstep-ops"
SCENARIOS = support.BUILD / "lockstep-scenarios"
GRAPHS = support.BUILD / "lockstep-graphs"
CONTEXT = support.BUILD / "lockstep-context"
LATER_HOST = support.BUILD / "liblockstep-later-host.so"
GOLDEN_OPS = support.ROOT / "tests/golden/ops.txt"
CPU_BACKEND = support.HOST / "lib/libggml-cpu.so"

TABLES = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121")
# A few cases of every kernel.
SAMPLE_CASES = [
    "--case",
    "/edges/,/awkward/,/yarn/,/sinks/+130x7,8193x,m33/k288/,m33/k257/,m36/k768/n7/wide-range/,"
    "order-free/values/f16/m64,types/+/q2/,model/+/n5/",
]

needs_cpu_backend = unittest.skipUnless(CPU_BACKEND.is_file(), "the host has no lib/libggml-cpu.so")


def built_against(host: Path, build: Path, target: str) -> Path:
    """That C test program, built against another host. Give it the plugin with --plugin."""
    options = ["-DLOCKSTEP_CUDA=OFF", f"-DLOCKSTEP_TEST_HOST={host}"]
    with locked(build):
        support.succeed(["cmake", "-S", support.ROOT, "-B", build, *options])
        support.succeed(["cmake", "--build", build, "-t", target, "-j", cores()], timeout=1800)
    return build / target


def newest(target: str) -> Path:
    """The same for the newest host, in a build that all tests share."""
    return built_against(support.newest_host(), support.BUILD / "newest", target)


def table_of_ops() -> set[str]:
    return set(re.findall(r'^\s*\{"(\w+)",\s+ls_plan_', (support.ROOT / "ops/table.c").read_text(), re.M))


def weight_types() -> set[str]:
    """The names in the plugin's table of types, less those that products do not take."""
    table = (support.ROOT / "kernels/numerics/formats.h").read_text()
    return set(re.findall(r'X\(\w+, +"(\w+)",', table)) - {"i32", "i64"}


def recorded_cases() -> set[tuple[str, ...]]:
    """The op and the name of each case that has a golden hash."""
    return {tuple(line.split()[:2]) for line in GOLDEN_OPS.read_text().splitlines()[2:]}


def hashes(arguments: Sequence[object], env: Mapping[str, object]) -> list[str]:
    """Of the small cases, which must pass: lines as the golden file has them."""
    output = support.succeed([OPS, "-v", "--size", "small", *arguments], env, timeout=900).stdout
    lines = re.findall(r"^ok (\S+ \S+ \w{16} \w{16}) ", output, re.M)
    if not lines:
        raise AssertionError(f"no hash in:\n{output}")
    return lines


def errors_on_cpu(ops: str, cases: str, in_newest_host: bool = False) -> tuple[dict[str, float], str]:
    """Each op's NMSE on ggml's CPU backend, and the output. An op of which no case ran is left out."""
    program = newest("lockstep-ops") if in_newest_host else OPS
    backend = support.newest_host() / "lib/libggml-cpu.so" if in_newest_host else CPU_BACKEND
    output = support.run([program, "--plugin", backend, "--op", ops, "--case", cases]).stdout
    errors = {}
    for op, count, error, rest in re.findall(r"^(\w+) +\d+ of +(\d+) .* NMSE to ([^,\s]+)(.*)", output, re.M):
        if sum(map(int, re.findall(r"(\d+) failed (?:support|run)", rest))) < int(count):
            errors[op] = float(error)
    return errors, output


def in_shards(argv: Sequence[object], env: Mapping[str, object] | None = None) -> list[str]:
    """What each shard of a passing op suite printed. Even on a GPU, most of the work is the CPU's."""
    count = min(cores(), 8)
    with ThreadPoolExecutor(count) as pool:
        shards = [
            pool.submit(support.run, [*argv, "--shard", f"{i + 1}/{count}"], env, 900) for i in range(count)
        ]
    results = [shard.result() for shard in shards]
    for result in results:
        if result.returncode != 0:
            raise AssertionError(result.stdout + result.stderr)
    return [result.stdout for result in results]
