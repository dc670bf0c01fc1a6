"""The reference device gives the logits hashes that a GPU recorded."""

import unittest

from support import BUILD, HOST, ROOT, run, scratch

from probing import CASES, ON_REFERENCE, faults, mismatch, read_golden, record


class Reproduction:
    @classmethod
    def setUpClass(cls):
        cls.report, cls.entry = cls.case.observe(ON_REFERENCE)

    def test_the_model_runs_whole_on_the_device_and_passes_the_probe(self):
        self.assertTrue(self.report["description"].startswith("Lockstep reference"))
        self.assertEqual(faults(self.report), [])

    def test_hash(self):
        problem = mismatch(read_golden(), self.case.name, self.report["numerics_version"], self.entry)
        self.assertFalse(problem, problem)


# A class for each case, because classes are what tests/run spreads over the cores.
for _case in CASES:
    _name = "Golden_" + _case.name.replace("-", "_")
    globals()[_name] = type(_name, (Reproduction, unittest.TestCase), {"case": _case})


class Recording(unittest.TestCase):
    def setUp(self):
        self.path = scratch(self) / "models.json"
        self.entry = {"sha256": "aa", "probe": {"seed": 1}, "hash": "01"}

    def record(self, name, version):
        record(self.path, name, {"description": "some GPU", "numerics_version": version}, self.entry)
        return read_golden(self.path)

    def test_each_planted_difference_is_reported(self):
        golden = self.record("model", 1)
        self.assertIsNone(mismatch(golden, "model", 1, self.entry))
        self.assertIn("no hash is recorded", mismatch(golden, "other", 1, self.entry))
        self.assertIn("numerics version 1, not 2", mismatch(golden, "model", 2, self.entry))
        for key, cause in {
            "sha256": "recorded file",
            "probe": "settings",
            "hash": "some GPU gave 01",
        }.items():
            self.assertIn(cause, mismatch(golden, "model", 1, {**self.entry, key: "changed"}))

    def test_entries_merge_within_a_numerics_version_only(self):
        self.record("one", 1)
        self.assertEqual(list(self.record("two", 1)["models"]), ["one", "two"])
        self.assertEqual(list(self.record("three", 2)["models"]), ["three"])

    def test_the_reference_device_may_not_record(self):
        argv = [ROOT / "tests" / "record-golden", "--host", HOST, "--build", BUILD, "--file", self.path]
        result = run(argv, {"CUDA_VISIBLE_DEVICES": ""})
        self.assertEqual(result.returncode, 1)
        self.assertIn("only its reference device", result.stderr)
        self.assertFalse(self.path.exists())
