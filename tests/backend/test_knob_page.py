"""docs/reference/knobs.md is what its generator makes of the table in env/knobs.c."""

import unittest

from support import BUILD, ROOT, run, scratch, succeed

GENERATOR = BUILD / "lockstep-knob-page"


class Generated(unittest.TestCase):
    def setUp(self):
        self.page = (ROOT / "docs/reference/knobs.md").read_text()
        self.copy = scratch(self) / "knobs.md"

    def regenerated(self, text, **env):
        self.copy.write_text(text)
        succeed([GENERATOR, self.copy], env)
        return self.copy.read_text()

    def test_the_page_is_current(self):
        self.assertEqual(
            self.regenerated(self.page), self.page, "run build/lockstep-knob-page docs/reference/knobs.md"
        )

    def test_a_stale_row_is_mended_whatever_the_environment(self):
        stale = self.page.replace("| 0 to 256 | 0 |", "| 0 to 64 | 2 |")
        self.assertNotEqual(stale, self.page)
        self.assertEqual(self.regenerated(stale, LOCKSTEP_THREADS=2), self.page)

    def test_a_page_without_the_marks_is_left_alone(self):
        self.copy.write_text("# Knobs\n")
        result = run([GENERATOR, self.copy])
        self.assertEqual((result.returncode, self.copy.read_text()), (2, "# Knobs\n"))
        self.assertIn("needs the lines", result.stderr)
