"""lockstep score: its bits, its input and its errors."""

import ctypes
import json
import math
import select
import struct
import subprocess
import unittest

from support import HOST, LOCKSTEP, PEER, needs_peer, run, scratch, tiny_model

from probing import ON_REFERENCE, score, tokens
from serving import Server
from toolkit.process import clean_environment

# More lines than fit a batch, and some too short to need the model.
LINES = [tokens(seed, count) for seed, count in enumerate([70, 1, 2, 0, 41, *[3] * 20, 17])]
COMMAND = [LOCKSTEP, "score", "--host", HOST]


class Bits(unittest.TestCase):
    def changes(self, model, *flags):
        """The batchings whose scores are not those of one-token decoding."""
        expected = score(model, LINES, "--batch", 1, *flags)
        self.assertEqual(list(map(len, expected)), [max(len(line) - 1, 0) for line in LINES])
        scores = {
            "whole": score(model, LINES, *flags),
            "cut and reversed": score(model, LINES[::-1], "--batch", 37, "--context", 70, *flags)[::-1],
        }
        return [way for way in scores if scores[way] != expected]

    def test_batches_give_the_bits_of_one_token_decoding(self):
        self.assertEqual(self.changes(tiny_model("1b", "q8_0")), [])

    def test_on_the_hosts_cpu_they_do_not(self):
        self.assertIn("whole", self.changes(tiny_model("1b", "q8_0"), "--device", "CPU"))

    @needs_peer
    def test_nor_on_stock_cuda(self):
        self.assertIn("whole", self.changes(tiny_model("1b", "q8_0"), "--plugin", PEER))


class Values(unittest.TestCase):
    def test_they_are_those_that_the_server_sampled_with(self):
        model, prompt = tiny_model("1b", "q8_0"), tokens(0, 9)
        answer = Server(self, model).complete(prompt, temperature=1.5, n_probs=1024)
        (scores,) = score(model, [prompt + answer["tokens"]])
        self.assertGreater(len(set(answer["tokens"])), 6)
        for step, ours in zip(answer["completion_probabilities"], scores[len(prompt) - 1 :]):
            self.assertAlmostEqual(ours, step["logprob"], delta=1e-5)  # the server sums in f32

    def test_a_tokens_probabilities_sum_to_one_and_carry_their_bits(self):
        lines = [[300, token] for token in range(1024)]
        scores = [value for (value,) in score(tiny_model("1b", "q8_0", layers=1), lines)]
        self.assertAlmostEqual(math.fsum(map(math.exp, scores)), 1, delta=2e-7)
        self.assertEqual([float(f"{ctypes.c_float(value).value:.9g}") for value in scores], scores)

    def test_they_are_the_recorded_ones_on_any_processor(self):
        line = [1, 300, 417, 5, 1023, 64, 999, 300]
        (scores,) = score(tiny_model("1b", "q8_0", layers=1), [line], env=ON_REFERENCE)
        expected = [-14.6222067, -14.9976387, -10.0177355, -14.3348722, -12.0005369, -12.5835905, -9.55324364]
        self.assertEqual(scores, expected)

    def test_broken_logits_are_an_error(self):
        model = scratch(self) / "model.gguf"
        model.write_bytes(tiny_model("1b", "f32").read_bytes()[:-4] + struct.pack("<f", math.nan))
        with self.assertRaisesRegex(AssertionError, "status 2:(?s:.*)line 1: the logits for item 2 hold NaN"):
            score(model, [[300, 301]])


class Input(unittest.TestCase):
    def scored(self, content, *flags):
        path = scratch(self) / "input.jsonl"
        path.write_bytes(content)
        return run([*COMMAND, *flags, tiny_model("1b", "q8_0"), path])

    def test_each_spelling_gives_the_same_scores(self):
        content = (
            b"\xef\xbb\xbf[5,0,1023]\r\n\r\n \t\n"
            b'{"text": "\\"tokens\\": \\u00e9 \xc3\xa9", "tokens" : [ 5, 0, 1023 ], "id": ["a", -1.5e3]}\n'
            b'{"meta": {"tokens": [[], {}, null, -Infinity]}, "tokens": [5, 0, 1023], "pad": "%s"}\n'
            b"[]\n[7]\n[5, 0, 1023]" % (b"x" * 200000)
        )
        result = self.scored(content)
        self.assertEqual(result.returncode, 0, result.stderr)
        answers = list(map(json.loads, result.stdout.splitlines()))
        scores = answers[0]["logprobs"]
        self.assertEqual([None if value is None else value < 0 for value in scores], [None, True, True])
        expected = {1: scores, 4: scores, 5: scores, 6: [], 7: [None], 8: scores}
        self.assertEqual(answers[1].pop("id"), ["a", -1500])
        self.assertEqual(answers, [{"line": line, "logprobs": values} for line, values in expected.items()])

    def test_ids_are_copied_unchanged_and_other_keys_may_hold_anything(self):
        huge = "9" * 400
        ids = [huge, f"[-{huge} ,1.50,  1E999]", "NaN", "null", "-0", "[" * 63 + "]" * 63]
        ids += [r'"\u00E9\/\u0000\ud800"', '"\u00e9 \' /"', '{"a": 1, "a": "\\\\"}']
        lines = [f'{{"id":\t{text} , "other": {text}, "other": 1, "tokens": [7]}}' for text in ids]
        result = self.scored("\n".join(lines).encode() + b'\n{"latin-1": "\xe9", "tokens": [], "id": 1}')
        expected = [f'{{"line": {i}, "id": {text}, "logprobs": [null]}}' for i, text in enumerate(ids, 1)]
        expected.append(f'{{"line": {len(ids) + 1}, "id": 1, "logprobs": []}}')
        self.assertEqual(result.stdout.splitlines(), expected, result.stderr)

    def test_no_input_gives_no_output(self):
        result = run([*COMMAND, tiny_model("1b", "q8_0"), "-"])
        self.assertEqual((result.returncode, result.stdout), (0, ""))

    def test_a_line_is_answered_before_the_next_is_sent(self):
        model, pipe = tiny_model("1b", "q8_0"), subprocess.PIPE
        with subprocess.Popen(
            [*COMMAND, model], stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, env=clean_environment()
        ) as process:
            for number, piece in enumerate([b"[1, 2]\n[3,", b" 4]\n"], 1):
                process.stdin.write(piece)
                self.assertTrue(select.select([process.stdout], [], [], 60)[0], "no answer")
                self.assertEqual(json.loads(process.stdout.readline())["line"], number)
        self.assertEqual(process.returncode, 0)

    def test_a_bad_line_is_named_and_those_before_it_are_scored(self):
        for line, cause in {
            b"[1, 1024]": "item 2 is 1024, but this model's token ids are the whole numbers 0 to 1023",
            b"[-100]": "item 1 is -100,",
            b"[1.0]": "item 1 is 1.0,",
            b'["the"]': 'item 1 is "the",',
            b"[[1, 2]]": "item 1 is [1,2],",
            b"[" + b"9" * 40 + b"]": "item 1 is out of range,",
            b'["%s"]' % (b"x" * 40): 'item 1 is "' + "x" * 23 + "...,",
            b"[null]": "item 1 is null,",
            b"[NaN]": "item 1 is NaN,",
            b"[1, 2": "the line ends within a value",
            b"[1,, 2]": "not valid JSON at column 4",
            b"[1 2]": "not valid JSON at column 4",
            b"[1]\r[2]": "at column 5: expected the end of the line",
            b"[1] // one": "not valid JSON at column 5",
            b"[1,\0 2]": "byte 4 is zero",
            b'{"tokens": [1], "id": True}': "not valid JSON at column 23",
            b'{"tokens": [1], "id": "\t"}': "not valid JSON at column 24",
            b'{"tokens": [1] "id": 1}': "at column 16: expected ',' or '}'",
            b"1, 2": "expected a list of token ids at column 1",
            b'{"input_ids": [1]}': 'the object has no "tokens"',
            b"{'tokens': [1]}": "at column 2: expected double quotes",
            b'{"tokens": [1], "tokens": [2]}': '"tokens" is given twice',
            b'{"tokens": [1], "id": "\\x"}': "not valid JSON at column 25",
            b'{"id": ' + b"[" * 9999: "nested more than 64 deep",
            "[1]".encode("utf-16"): "UTF-16",
            b"[1, 2, 3, 4, 5]": "it has 5 tokens and the context holds 4; raise --context",
        }.items():
            with self.subTest(cause):
                result = self.scored(b"[1, 2]\n\n" + line + b"\n[3, 4]\n", "--context", 4)
                self.assertEqual(result.returncode, 2)
                self.assertIn(cause, result.stderr.partition("input.jsonl, line 3: ")[2])
                self.assertEqual([json.loads(text)["line"] for text in result.stdout.splitlines()], [1])

    def test_bad_arguments_are_named(self):
        model = tiny_model("1b", "q8_0")
        for words, cause in (
            ([], "score needs a model"),
            ([model, "absent.jsonl"], "cannot read absent.jsonl: No such file"),
            ([model, model.parent], "it is a directory"),
            ([model, "a", "b"], "takes one input"),
            ([model, "--batch", 0], "--batch takes a whole number from 1 to 512"),
            ([model, "--quick"], "score has no option --quick"),
            ([tiny_model("bert", "f16"), "--device", "CPU"], "keeps no cache"),
        ):
            with self.subTest(cause):
                result = run([*COMMAND, *words])
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)

    def test_a_full_disk_is_an_error(self):
        script = 'echo "[1, 2]" | "$@" > /dev/full'
        result = run(["sh", "-c", script, "sh", *COMMAND, tiny_model("1b", "q8_0")])
        self.assertEqual(result.returncode, 2)
        self.assertIn("cannot write the scores: No space", result.stderr)
