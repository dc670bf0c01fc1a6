"""Each input that is too large is refused by its limit's name, under a cap on memory."""

import json
import unittest

from support import HOST, LOCKSTEP, run, scratch, smollm2, tiny_model

from receipts import GOLDEN, ONE_THREAD

CAP_KIB = 384 << 10  # of heap and other private memory; the host's libraries would not fit a cap on addresses


class Limits(unittest.TestCase):
    def setUp(self):
        self.model = tiny_model("1b", "q8_0", layers=1)
        self.file = scratch(self) / "input"
        self.receipt = self.file.with_name("receipt.json")

    def capped(self, command, *words, feed="true"):
        script = f'ulimit -d {CAP_KIB}; {feed} | "$@"'
        return run(["sh", "-c", script, "sh", LOCKSTEP, command, "--host", HOST, *words], ONE_THREAD)

    def refused(self, cause, *words, **feed):
        result = self.capped(*words, **feed)
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertRegex(result.stderr, f"lockstep: error: .*{cause}")
        self.assertFalse(self.receipt.exists())
        return result

    def test_a_line_that_never_ends(self):
        feed = "{ echo '[1, 2]'; yes 1, | tr -d '\\n'; }"
        result = self.refused("line 2: it is too long: the limit is 64 MiB", "score", self.model, feed=feed)
        self.assertEqual(json.loads(result.stdout)["line"], 1)
        self.refused("line 1: it is too long", "score", self.model, "/dev/zero")

    def test_a_line_at_the_limit_and_one_byte_above(self):
        line = b'{"tokens": [1]}'.ljust(64 << 20)
        self.file.write_bytes(line + b"\n" + line + b" \n")
        result = self.refused("line 2: it is too long", "score", self.model, self.file)
        self.assertEqual(result.stdout, '{"line": 1, "logprobs": [null]}\n')

    def test_a_line_of_too_many_values(self):
        for value, count in ((b"1,", 15_000_000), (b"{},", 600_000)):
            self.file.write_bytes(b'{"other": [' + value * count + b'1], "tokens": [1]}')
            self.refused("too many values: the limit is 4194304", "score", self.model, self.file)

    def test_a_line_of_a_million_tokens_is_read(self):
        self.file.write_text(
            json.dumps({"tokens": [1000] * (1 << 20), "logprobs": [-0.123456789] * (1 << 20)})
        )
        self.refused("it has 1048576 tokens and the context holds 4096", "score", self.model, self.file)

    def test_prompts(self):
        record = ["record", self.model, self.receipt, "-f"]
        too_long = "too long: the limit for this model is 131072 tokens"
        for text, cause in (
            ("?" * 30_000_000, "too large: the limit is 8 MiB"),
            ("?" * (8 << 20), too_long),
            ("</s>\u20ac" * 1_000_000, too_long),
            # Up to the limit, the whole text is tokenized: BOS, a space and a token for each byte.
            ("\u20ac" * 43690, "131072 prompt tokens and 128 more .* may have 131072"),
        ):
            self.file.write_bytes(text.encode())
            self.refused(cause, *record, self.file)
        self.refused("too large: the limit is 8 MiB", *record, "-", feed="yes")
        self.refused("too large: the limit is 32 MiB", *record, "-", "--ids", feed="yes 1,")
        for count, cause in ((15_000_000, "too many values: the limit is"), (1 << 20, "1 to 1048576 items")):
            self.file.write_bytes(b"1," * count + b"1")
            self.refused(cause, *record, self.file, "--ids")

    def test_a_chat_turn_counts_with_its_template(self):
        model = smollm2("q8_0", layers=4, vocabulary=2048)
        self.file.write_bytes(b"a" * (8 << 20))
        cause = "too large with its chat template: the limit is 8 MiB"
        self.refused(cause, "record", model, self.receipt, "--chat", "-f", self.file)

    def test_receipts(self):
        self.refused("too large: the limit is 32 MiB", "verify", self.model, "-", feed="yes")
        for value in (b"0,", b"[],", b'{"a":0},'):
            self.file.write_bytes(b"[" + value * ((30 << 20) // len(value)) + b"0]")
            self.refused("too many values: the limit is 2097152", "verify", self.model, self.file)
            self.refused("not a receipt", "record", self.model, self.file, "-p", "a", "--force")

    def test_the_largest_receipt_is_read(self):
        receipt = json.loads(GOLDEN.read_text())
        receipt["settings"]["context"] = 1 << 20
        receipt.update(prompt=[100000] * ((1 << 20) - 65536), steps=receipt["steps"][:1] * 65536)
        self.file.write_text(json.dumps(receipt, indent=2))
        result = self.capped("verify", self.model, self.file)
        self.assertIn("is not the recorded model", result.stdout, result.stderr)

    def test_numbers_in_flags(self):
        record = ["record", self.model, self.receipt, "-p", "a"]
        for words, cause in (
            (["score", self.model, "--context", (1 << 24) + 1], "from 1 to 16777216"),
            (["probe", self.model, "--depth", "9" * 30], "from 0 to 16777216"),
            (["score", self.model, "--context", 1 << 24], "cannot make a context of 16777216 cells"),
            (["probe", self.model, "--depth", 1 << 24], "cannot make a context of"),
            ([*record, "-n", 65537], "from 1 to 65536"),
            ([*record, "--context", 1 << 24], "a receipt for this model may have 131072"),
        ):
            with self.subTest(words[-2:]):
                self.refused(cause, *words)
