"""tests/soak passes, briefly, and catches a leak, a changed answer and GPU memory beside another process."""

import os
import sys
import unittest
from unittest import mock

from support import BUILD, HOST, LOCKSTEP, MODELS, PLUGIN, ROOT, run, scratch

import footprint
from soaking import Ending, complaints
from toolkit.errors import ToolError

# Each cycle keeps 8 MiB, and the fifth has another hash.
FAULTY_CYCLES = """
kept = [b"x" * (8 << 20) for _ in range(int(sys.argv[1]))]
print(*(cycle // 4 for cycle in range(len(kept))), "done", sep="\\n", flush=True)
sys.stdin.read()
"""
ON_THE_HOSTS_CPU = f"os.execv({str(LOCKSTEP)!r}, [*sys.argv, '--device', 'none'])"


def script(path, body):
    path.write_text(f"#!{sys.executable}\nimport os, sys\n{body}\n")
    path.chmod(0o755)


class Soak(unittest.TestCase):
    def soak(self, build, *flags):
        places = ["--host", HOST, "--build", build, "--models", MODELS]
        return run([ROOT / "tests/soak", *places, "--cycles", 5, "--seconds", 1, *flags])

    def failure_with(self, program, body, part):
        build = scratch(self)
        (build / PLUGIN.name).symlink_to(PLUGIN)
        script(build / program, body)
        result = self.soak(build, "--only", part)
        self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
        return result.stdout

    def test_it_passes(self):
        result = self.soak(BUILD, "--slack", 64)  # so brief a run has not reached its level
        self.assertRegex(
            result.stdout, r"(?s)5 cycles: 5 answers.*PASS cycles.*PASS server\n$", result.stderr
        )
        self.assertEqual(result.returncode, 0)

    @mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="")
    def test_a_leak_and_a_changed_hash_fail_it(self):
        output = self.failure_with("lockstep-cycles", FAULTY_CYCLES, "cycles")
        self.assertRegex(output, r"FAIL cycles: host memory grew by 3\d MiB; an answer changed")

    @mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="")
    def test_answers_that_depend_on_the_batch_fail_it(self):
        output = self.failure_with("lockstep", ON_THE_HOSTS_CPU, "server")
        self.assertRegex(output, "FAIL server: .*an answer changed")


class GpuMemory(unittest.TestCase):
    """With a mock of nvidia-smi, on a card where another process holds 5,000 MiB."""

    def measure(self, processes, before, after):
        folder = scratch(self)
        (folder / "used").write_text(before)
        answer = f"{processes!r} if 'apps' in sys.argv[1] else open({str(folder / 'used')!r}).read()"
        script(folder / "nvidia-smi", f"print({answer})")
        with mock.patch.dict(os.environ, PATH=str(folder)), mock.patch.object(footprint, "PAUSE", 0):
            return footprint.gpu_mib(77, lambda: (folder / "used").write_text(after))

    def test_it_is_the_listed_figure_or_else_what_the_end_gives_back(self):
        self.assertEqual(self.measure("12, 5000\n77, 600", "5600", "9000"), 600)
        self.assertEqual(self.measure("[N/A], [N/A]", "5700", "5000"), 700)
        with self.assertRaisesRegex(ToolError, "another process"):
            self.measure("", "5700", "9000")

    def test_growth_beyond_the_slack_is_a_complaint(self):
        brief, full = (Ending(1, {"a"}, 100, gpu) for gpu in (600, 618))
        self.assertEqual(complaints(brief, full, 16), ["GPU memory grew by 18 MiB"])
        self.assertEqual(complaints(brief, full, 18), [])
