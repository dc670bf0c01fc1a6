"""A llama.cpp context on the plugin: a shift of its cache, and what is allocated once it is made."""

from __future__ import annotations

import array
import functools
import re
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

import support

from probing import scheduled_nodes
from programs import CONTEXT


@dataclass(frozen=True)
class Life:
    """What lockstep-context saw."""

    logits: bytes  # after the shift
    log: str

    def error_from(self, other: Life) -> float:
        got, want = array.array("f", self.logits), array.array("f", other.logits)
        return sum((a - b) ** 2 for a, b in zip(got, want)) / sum(b * b for b in want)

    def allocations(self) -> dict[str, int]:
        return {phase: int(n) for phase, n in re.findall(r"^end of (\w+): (\d+) allocations", self.log, re.M)}

    def shift_nodes(self) -> set[tuple[str, str]]:
        """Op and backend of the nodes in the graph that shifts the keys."""
        graph = self.log.split("applying K-shift")[1].split("graph_reserve")[0]
        return {(op, backend) for op, _, backend in scheduled_nodes(graph)}


@functools.cache
def live(device: str, k: str, v: str, attention: str, *fault: str) -> Life:
    """`device` is "CPU" for ggml's backend, and else a value of LOCKSTEP_DEVICE."""
    name, choice = ("CPU", "auto") if device == "CPU" else ("LOCKSTEP0", device)
    env = {"GGML_SCHED_DEBUG": "2", "LOCKSTEP_DEVICE": choice}
    model = support.tiny_model("qwen2", "f16")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "logits"
        result = support.succeed([CONTEXT, support.PLUGIN, name, model, k, v, attention, path, *fault], env)
        return Life(path.read_bytes(), result.stderr)


# Bounds on the logits' NMSE from the CPU backend's. A coarse cache turns small differences into other codes.
SHIFTS = {
    ("f16", "f16", "flash"): 5e-5,
    ("f16", "f16", "plain"): 5e-5,
    ("bf16", "bf16", "flash"): 1e-3,
    ("q8_0", "q8_0", "flash"): 1e-3,
    ("q5_1", "f16", "plain"): 5e-3,
    ("q4_0", "q4_0", "flash"): 1.5e-2,
}


def on_cpu(k: str, v: str, attention: str) -> Life:
    """ggml's CPU backend aborts when it has to shift bf16 keys."""
    return live("CPU", "f32" if k == "bf16" else k, v, attention)


class ContextShift(unittest.TestCase):
    def setUp(self):
        self.device = "cuda" if support.gpu_name() else "reference"

    def test_it_runs_on_the_plugin(self):
        for cache in SHIFTS:
            with self.subTest(cache):
                life = live(self.device, *cache)
                ops = {"ROPE", "CPY", "MUL_MAT"} if cache[0].startswith("q") else {"ROPE"}
                self.assertEqual(life.shift_nodes(), {(op, "LOCKS") for op in ops})
                self.assertNotRegex(life.log, "lockstep: (warning|error)")

    def test_a_shift_on_the_cpu_is_noticed(self):
        self.assertEqual(on_cpu("f16", "f16", "flash").shift_nodes(), {("ROPE", "CPU")})

    def test_it_agrees_with_the_cpu_backend(self):
        for cache, bound in SHIFTS.items():
            with self.subTest(cache):
                self.assertLess(live(self.device, *cache).error_from(on_cpu(*cache)), bound)

    def test_keys_left_where_they_were_do_not(self):
        for cache, bound in SHIFTS.items():
            with self.subTest(cache):
                self.assertGreater(
                    live(self.device, *cache, "no-shift").error_from(on_cpu(*cache)), 2 * bound
                )

    @support.needs_gpu
    def test_a_gpu_gives_the_reference_devices_bits(self):
        for cache in SHIFTS:
            with self.subTest(cache):
                self.assertTrue(live("cuda", *cache).logits == live("reference", *cache).logits)


class Scratch(unittest.TestCase):
    """Only the reference device's allocations can be counted. The executor that makes them is a GPU's too."""

    def test_nothing_is_allocated_once_the_context_is_made(self):
        for cache in SHIFTS:
            with self.subTest(cache):
                counts = live("reference", *cache).allocations()
                self.assertGreater(counts.pop("making"), 0)
                self.assertEqual(counts, {"prompt": 0, "shift": 0})

    def test_scratch_that_grows_on_demand_is_noticed(self):
        self.assertGreater(live("reference", "f16", "f16", "flash", "no-reserve").allocations()["prompt"], 0)
