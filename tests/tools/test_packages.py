"""How the scripts get their Python packages. pip is given a folder of wheels, and no index."""

import importlib.util
import os
import shutil
import sys
import unittest
import zipfile
from concurrent.futures import ThreadPoolExecutor

from support import ROOT, run, scratch, succeed

SCRIPT = """
import sys
from toolkit.errors import run_main
from toolkit.setup import packages

def main():
    packages.require(("lockstep_sample",))
    import lockstep_sample
    print(lockstep_sample.ORIGIN, sys.argv[1:])
    return 7

run_main("script", main)
"""
WHEEL = {
    "lockstep_sample.py": "ORIGIN = 'wheel'",
    "lockstep_sample-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: lockstep_sample\nVersion: 1\n",
    "lockstep_sample-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "lockstep_sample-1.dist-info/RECORD": "",
}


class Packages(unittest.TestCase):
    """In a copy of tools/, which has no .local."""

    def setUp(self):
        self.tools = scratch(self) / "tools"
        self.local = self.tools.with_name(".local")
        self.folder = scratch(self)  # of both wheels and modules
        shutil.copytree(ROOT / "tools", self.tools)
        (self.tools / "requirements.txt").write_text("lockstep_sample>=1\n")
        (self.tools / "script").write_text(SCRIPT)
        self.env = {
            "PYTHONPATH": self.folder,
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": 1,
            "PIP_FIND_LINKS": self.folder.as_uri(),
        }

    def script(self, *arguments):
        return run([sys.executable, self.tools / "script", *arguments], self.env)

    def test_a_package_that_is_there_is_used_as_it_is(self):
        (self.folder / "lockstep_sample.py").write_text("ORIGIN = 'user'")
        self.assertEqual(self.script().stdout, "user []\n")
        self.assertFalse(self.local.exists())

    def test_help_needs_no_package(self):
        for name in ("accuracy", "bench", "deep-drafts", "model", "quickstart"):
            self.assertIn("usage:", succeed([sys.executable, "-S", self.tools / name, "-h"], self.env).stdout)
        self.assertFalse(self.local.exists())

    def test_an_old_package_is_not_used_and_a_missing_venv_module_is_named(self):
        (self.folder / "lockstep_sample.py").write_text("ORIGIN = 'user'")
        (self.folder / "lockstep_sample-0.9.dist-info").mkdir()
        (self.folder / "lockstep_sample-0.9.dist-info" / "METADATA").write_text("Version: 0.9\n")
        (self.folder / "venv.py").write_text("raise SystemExit('ensurepip is not available')")
        result = self.script()
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, "(?s)script: error: .*ensurepip is not available.*python3-venv")

    @unittest.skipUnless(importlib.util.find_spec("ensurepip"), "no python3-venv")
    def test_a_failed_installation_is_repeated_once_for_all_who_wait(self):
        result = self.script()
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, "(?s)script: error: .*lockstep.sample.*when pip can reach its index")
        with zipfile.ZipFile(self.folder / "lockstep_sample-1-py3-none-any.whl", "w") as wheel:
            for name, text in WHEEL.items():
                wheel.writestr(name, text)
        with ThreadPoolExecutor() as pool:
            results = list(pool.map(self.script, ["a b"] * 3))
        self.assertEqual([(each.returncode, each.stdout) for each in results], [(7, "wheel ['a b']\n")] * 3)
        self.assertEqual(sum("Installing" in each.stderr for each in results), 1)

        next(self.local.glob("*/lib/*/site-packages/lockstep_sample.py")).unlink()
        self.assertIn("lacks lockstep_sample. Delete it", self.script().stderr)
