"""score copies a line's id as it was written, so it must refuse every spelling that only json-c takes."""

import json
import unittest

import support

from launching import QUIET, model


class Spellings(unittest.TestCase):
    def scored(self, ids):
        path = support.scratch(self) / "input.jsonl"
        path.write_text("".join(f'{{"id": {text}, "tokens": [7]}}\n' for text in ids))
        return support.run([support.LOCKSTEP, "score", "--host", support.HOST, model("1b"), path], QUIET)

    def test_what_is_not_json_is_refused_with_its_cause(self):
        for cause, ids in {
            "malformed number": ["007", "00", "-01", "1.", "1.e5", "1e", "-", "[1, 02.5]", "-infinity"],
            "expected a value after the comma": ["[1,]", '{"a": 1 , }'],
            "unexpected character": ["Null", "truE", "nan"],
        }.items():
            for text in ids:
                with self.subTest(text):
                    result = self.scored([text])
                    self.assertEqual((result.returncode, result.stdout), (2, ""))
                    self.assertRegex(result.stderr, rf"line 1: it is not valid JSON at column \d+: {cause}")

    def test_what_is_json_is_copied(self):
        ids = ["0", "-0.0", "700", "0e007", "1.00E+02", "[[], {}]", '"007,]"', '{"1.": [true, false]}']
        lines = self.scored(ids).stdout.splitlines()
        self.assertEqual([json.loads(line)["id"] for line in lines], [json.loads(text) for text in ids])
        for line, text in zip(lines, ids, strict=True):
            self.assertIn(f'"id": {text},', line)
