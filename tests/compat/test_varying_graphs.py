"""Each model of compat/llama/varying_graphs.h is named at load, and still needs to be.

test_hosts.py shows that the other architectures draw no warning.
"""

import json
import unittest

import support

from toolkit.models.shapes import SHAPES

SHARED = {"neighbours-shared", "neighbours-leaving"}
# What the warning says, and the schedules in which the host departs from one-token decoding.
CASES = {
    "tiny-minimax-01": ("MiniMax-01's linear attention", {"blocks-5", "prefill"}),
    "tiny-minimax-m3": ("MiniMax-M3 dense attention", SHARED),
    "tiny-arwkv7": ("token shifts", {"neighbours-separate", *SHARED}),
    "tiny-cogvlm": ("CogVLM's logits", {"blocks-23-last", "prefill-ubatch-last"}),
}


class VaryingGraphs(unittest.TestCase):
    def test_the_plugin_warns_once_and_the_probe_fails(self):
        for shape in (name for name, entry in SHAPES.items() if entry.varies):
            with self.subTest(shape):
                cause, expected = CASES[shape]
                # F16 weights would round most of MiniMax-01's differences away.
                words = ["--host", support.newest_host(), support.tiny_model(shape, "f32")]
                result = support.run([support.LOCKSTEP, "probe", "--quick", "--json", *words])
                warnings = support.warnings(result.stderr)
                self.assertEqual([cause in warning for warning in warnings], [True], result.stderr)
                report = json.loads(result.stdout)
                self.assertEqual(report["off_device"], [])
                differing = {row["name"] for row in report["schedules"] if row["result"] == "different"}
                self.assertEqual(differing & expected if shape == "tiny-minimax-01" else differing, expected)
