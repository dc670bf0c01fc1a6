"""Each instruction set of the CPU gives the plain reference's bits, and those that a GPU recorded."""

import unittest
from pathlib import Path

from support import BUILD, HOST, PLUGIN, succeed

from probing import ON_REFERENCE, Case, faults, read_golden
from programs import GOLDEN_OPS, SAMPLE_CASES, hashes
from toolkit.process import clean_environment
from toolkit.setup.host import DEVICE, device_description


class Checks:
    simd: str
    cpu_flags: tuple[str, ...] = ()

    @classmethod
    def setUpClass(cls):
        """LOCKSTEP_SIMD is only an upper limit, so a narrower set could pass in this one's place."""
        if not set(cls.cpu_flags) <= set(Path("/proc/cpuinfo").read_text().split()):
            raise unittest.SkipTest(f"this CPU has no {cls.simd}")
        cls.env = {**ON_REFERENCE, "LOCKSTEP_SIMD": cls.simd}
        description = device_description(HOST, PLUGIN, DEVICE, clean_environment(cls.env))
        if f" {cls.simd}," not in description:
            raise AssertionError(f"the CPU has {cls.simd}, and the device is {description}")

    def test_a_sample_of_the_op_suite(self):
        self.assertGreater(len(hashes([*SAMPLE_CASES, "--once", "--golden", GOLDEN_OPS], self.env)), 100)

    def test_a_whole_model(self):
        case = Case("tiny-1b", "tq1_0", layers=1)
        report, entry = case.observe(self.env)
        self.assertEqual((faults(report), entry["hash"]), ([], read_golden()["models"][case.name]["hash"]))


class VectorChecks(Checks):
    def test_products_of_every_type_on_several_thread_counts(self):
        self.assertRegex(
            succeed([BUILD / f"lockstep-products-{self.simd}"]).stdout, r"^(\d{3,}) of \1 products"
        )

    def test_attention_and_the_other_kernels_on_several_thread_counts(self):
        self.assertRegex(
            succeed([BUILD / f"lockstep-kernels-{self.simd}"]).stdout, r"^(\d{3,}) of \1 kernels"
        )


class Pool(unittest.TestCase):
    def test_it_keeps_its_promises(self):
        self.assertEqual(succeed([BUILD / "lockstep-pool"]).stdout, "")


class Baseline(Checks, unittest.TestCase):
    simd = "baseline"


class Avx2(VectorChecks, unittest.TestCase):
    simd, cpu_flags = "avx2", ("avx2", "fma")


class Avx512(VectorChecks, unittest.TestCase):
    simd, cpu_flags = "avx512", ("avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni")
