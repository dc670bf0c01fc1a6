"""The CUDA driver's handling of errors and of integrated GPUs, which needs no GPU."""

import re
import unittest
from pathlib import Path

from support import BUILD, succeed

SELECTION = BUILD / "lockstep-selection"
INTEGRATED = BUILD / "lockstep-integrated"


@unittest.skipUnless(SELECTION.is_file(), "no nvcc")
class Selection(unittest.TestCase):
    def test_a_call_whose_gpu_was_not_selected_fails(self):
        verdicts = succeed([SELECTION]).stdout.splitlines()
        self.assertEqual([verdict.split()[0] for verdict in verdicts], ["ok"] * 10)


@unittest.skipUnless(INTEGRATED.is_file(), "no nvcc")
class Integrated(unittest.TestCase):
    def setUp(self):
        self.waits, self.free = zip(*map(str.split, succeed([INTEGRATED]).stdout.splitlines()))

    def test_free_memory_is_the_hosts_up_to_what_the_gpu_can_have(self):
        discrete, small, large = map(int, self.free)
        self.assertEqual((discrete, small), (4096, 1 << 20))
        available = int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
        self.assertAlmostEqual(large / available, 1, delta=0.5)  # other tests allocate meanwhile

    def test_only_a_gb10_is_told_to_spin(self):
        self.assertEqual(self.waits, ("default", "default", "spins"))
