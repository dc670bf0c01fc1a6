"""Runs lockstep record and lockstep verify for the tests."""

import hashlib
import json
import unittest

from support import HOST, LOCKSTEP, ROOT, run, scratch

GOLDEN = ROOT / "tests" / "golden" / "receipt.json"
ONE_THREAD = {"LOCKSTEP_THREADS": 1}  # more gain nothing on models this small


class Receipts(unittest.TestCase):
    def assert_passes(self, result):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertRegex(result.stdout, r"\nPASS: all \d+ generated tokens.*\n\Z")
        return result.stdout

    def assert_differs(self, result, cause):
        self.assertEqual(result.returncode, 1, result.stdout + result.stderr)
        self.assertRegex(result.stdout, rf"(\A|\n)FAIL: .*{cause}.*\n\Z")

    def assert_refused(self, result, cause):
        self.assertEqual(result.returncode, 2, result.stdout + result.stderr)
        self.assertRegex(result.stderr, f"lockstep: error: .*{cause}")
        self.assertNotRegex(result.stdout, "PASS|FAIL")


def record(*words, host=HOST, **env):
    return run([LOCKSTEP, "record", "--host", host, *words], {**ONE_THREAD, **env})


def recorded(test, model, *flags, **env):
    """The receipt of a generation that has to succeed."""
    path = scratch(test) / "a receipt.json"
    result = record(model, path, *flags, **env)
    test.assertEqual(result.returncode, 0, result.stderr)
    return json.loads(path.read_text())


def verify(test, model, receipt, *flags, host=HOST, **env):
    """`receipt` is a file's bytes, or a JSON value."""
    path = scratch(test) / "a receipt.json"
    path.write_bytes(receipt if isinstance(receipt, bytes) else json.dumps(receipt).encode())
    return run([LOCKSTEP, "verify", "--host", host, *flags, model, path], {**ONE_THREAD, **env})


def sealed(receipt):
    """With the digest that docs/guide/receipts.md defines, as a forger would leave it."""
    claims = {key: value for key, value in receipt.items() if key not in ("digest", "notes")}
    text = json.dumps(claims, sort_keys=True, separators=(",", ":"))
    return {**receipt, "digest": hashlib.sha256(text.encode()).hexdigest()}
