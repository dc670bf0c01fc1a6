"""tools/check-includes passes this repository, and names each fault that is planted in a small one."""

import sys
import unittest

import support

CHECK = [sys.executable, support.ROOT / "tools/check-includes"]
SOUND = {
    "kernels/a.h": "",
    "kernels/b.h": '#include "kernels/a.h"',
    "kernels/b.c": '#include "kernels/b.h"',
    "compat/c.h": '#include "kernels/b.h"\n#include "ggml.h"',
    "env/d.h": "",
    **{f"tests/full/{n}.py": "" for n in range(40)},
}
# A file, its text, and what must be said.
FAULTS = [
    ("kernels/cuda/e.cu", '#include "compat/c.h"', "kernels/ may not include compat/"),
    ("kernels/e.c", '# include "../env/d.h"', "kernels/ may not include env/"),
    ("kernels/a.h", '#include "kernels/b.h"', "circle: kernels/[ab] -> kernels/[ab] -> "),
    ("kernels/a.c", '#include "b.h"', "circle: kernels/[ab] -> kernels/[ab] -> "),
    ("tests/full/40.py", "", "tests/full/ has 41 files"),
]


class CheckIncludes(unittest.TestCase):
    def check(self, files):
        root = support.scratch(self)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
        return support.run([*CHECK, root])

    def test_this_repository_passes(self):
        support.succeed(CHECK)

    def test_each_planted_fault_is_named(self):
        self.assertEqual(self.check(SOUND).returncode, 0)
        for name, text, message in FAULTS:
            with self.subTest(name):
                result = self.check({**SOUND, name: text})
                self.assertEqual((result.returncode, result.stderr.count("\n")), (1, 1), result.stderr)
                self.assertRegex(result.stderr, message)

    def test_a_folder_that_is_no_repository_is_an_error(self):
        self.assertEqual(self.check({}).returncode, 2)
