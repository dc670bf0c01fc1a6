"""The CUDA driver's handling of errors, which needs no GPU."""

import unittest

from support import BUILD, succeed

SELECTION = BUILD / "lockstep-selection"


@unittest.skipUnless(SELECTION.is_file(), "no nvcc")
class Selection(unittest.TestCase):
    def test_a_call_whose_gpu_was_not_selected_fails(self):
        verdicts = succeed([SELECTION]).stdout.splitlines()
        self.assertEqual([verdict.split()[0] for verdict in verdicts], ["ok"] * 10)
