"""Runs lockstep record and lockstep verify for the tests."""

import hashlib
import json

from support import HOST, LOCKSTEP, ROOT, run, scratch

GOLDEN = ROOT / "tests" / "golden" / "receipt.json"
ONE_THREAD = {"LOCKSTEP_THREADS": 1}  # more gain nothing on models this small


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
