"""lockstep score on text and choices: its tokens, its settings, and the prefixes that it computes once."""

import json
import math
import re
import shutil
import struct
import subprocess
import unittest

from support import HOST, LOCKSTEP, needs_gpu, newest_host, run, scratch, smollm2, tiny_adapter, tiny_model

from probing import tokens, usual_device
from serving import Server
from toolkit.process import clean_environment

COMMAND = [LOCKSTEP, "score", "--host", HOST]


def small_model():
    return tiny_model("1b", "q8_0", layers=1)


class Scoring(unittest.TestCase):
    def attempt(self, lines, *flags, model=None):
        path = scratch(self) / "input.jsonl"
        path.write_bytes(b"\n".join(x if isinstance(x, bytes) else json.dumps(x).encode() for x in lines))
        return run(
            [*COMMAND, *flags, model or small_model(), path], {**usual_device(), "LOCKSTEP_LOG": "plan"}
        )

    def answers(self, lines, *flags, model=None):
        """They lack their line numbers. `self.work` gets the tokens decoded, and those with logits."""
        result = self.attempt(lines, *flags, model=model)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.work = tuple(map(int, re.search(r"decoded (\d+) tokens, (\d+) of", result.stderr).groups()))
        self.batches = int(re.search(r"in (\d+) batches", result.stderr)[1])
        self.log = result.stderr
        answers = list(map(json.loads, result.stdout.splitlines()))
        self.assertEqual([answer.pop("line") for answer in answers], list(range(1, len(lines) + 1)))
        return answers

    def alone(self, lines, *flags, model=None):
        """An empty line between two others keeps them from sharing anything."""
        return self.answers([x for line in lines for x in (line, [])], *flags, model=model)[::2]


class Text(Scoring):
    def test_the_tokens_are_the_servers(self):
        server = Server(self, small_model())
        lines = [{"text": text} for text in ("", "the cat", " a\n\0\u00e9\U0001f600 ", "a</s><s>b")]
        lines += [{"text": "a</s>", "add_special": False}, {"text": "a</s>", "parse_special": False}]
        answers = self.answers(lines)
        for line, answer in zip(lines, answers):
            asked = {"content": line["text"], "add_special": True, **line}
            self.assertEqual(answer["tokens"], server.ask("/tokenize", asked)["tokens"])
        plain = self.answers([answer["tokens"] for answer in answers])
        self.assertEqual([x["logprobs"] for x in answers], [x["logprobs"] for x in plain])

    def test_the_seam_is_that_of_the_evaluation_harness(self):
        pairs = [("a b", " c d"), ("a b \n", "c"), ("a\u3000\u00a0", "b"), ("a", "")]
        texts = [{"text": text} for left, right in pairs for text in (left.rstrip(), left + right)]
        wholes = self.answers(texts)
        answers = self.answers([{"context": left, "choices": [right]} for left, right in pairs])
        for context, whole, answer in zip(wholes[::2], wholes[1::2], answers):
            (choice,), start = answer["choices"], len(context["tokens"])
            self.assertEqual((choice["start"], choice["tokens"]), (start, whole["tokens"][start:]))
            self.assertEqual(choice["logprobs"], whole["logprobs"][start:])

    def test_an_empty_context_is_the_first_token_of_a_text(self):
        text, *others = self.answers(
            [{"text": "a b"}, *({"context": x, "choices": ["a b"]} for x in ("", []))]
        )
        for answer in others:
            self.assertEqual(answer["choices"][0]["logprobs"], text["logprobs"][1:])

    def test_a_choice_that_merges_into_the_context_is_refused(self):
        result = self.attempt([{"context": "th", "choices": [" a", "e"]}], model=smollm2("q8_0", 4))
        self.assertIn("line 1: choice 2: it has no token of its own", result.stderr)

    def test_a_bad_line_names_its_cause(self):
        for line, cause in (
            ({"messages": [], "choices": ["a"]}, "only the lockstep command that pip installs"),
            ({"text": "a", "choices": ["b"]}, 'give either "text", or "context" with "choices"'),
            ({"choices": ["a"]}, '"choices" needs a "context"'),
            ({"context": "a", "choices": "b"}, '"choices" must be a list of 1 to 4096'),
            ({"context": "a", "choices": ["b", 3]}, "choice 2: expected a string or a list of token ids"),
            ({"context": [1024], "choices": ["b"]}, '"context": item 1 is 1024'),
            ({"context": [1] * 4096, "choices": [[], [1]]}, "choice 2: it has 4097 tokens"),
            ({"text": "?" * 100000}, '"text": the text is too long'),
            ({"text": "a", "temperature": 0}, '"temperature" must be a number from 0.001 to 100'),
            ({"text": "a", "top_logprobs": 1.5}, '"top_logprobs" must be a whole number'),
            ({"text": "a", "entropy": "yes"}, '"entropy" must be true or false'),
            ({"text": "a", "scale": 2}, '"scale" has no effect without an adapter'),
            ({"text": "a", "adapter": "absent"}, "cannot open the adapter absent: No such file"),
            ({"text": "a", "adapter": __file__}, "cannot load the adapter"),
            (b'{"text": "\xe9"}', "not UTF-8"),
            (b'{"text": "a", "text": "b"}', '"text" is given twice'),
        ):
            with self.subTest(cause):
                result = self.attempt([{"text": "a"}, line, [1]])
                self.assertEqual((result.returncode, len(result.stdout.splitlines())), (2, 1))
                self.assertIn(cause, result.stderr.partition("input.jsonl, line 2: ")[2])


class Settings(Scoring):
    def test_temperature_entropy_top_tokens_and_greedy_agree_with_every_tokens_score(self):
        line = {"context": [1, 300], "choices": [[token] for token in range(1024)]}
        extras = {"choices": [[5]], "temperature": 2, "entropy": True, "top_logprobs": 7}
        plain, warm, detailed = self.answers([line, {**line, "temperature": 2}, {**line, **extras}])
        cold, scores = ([choice["logprobs"][0] for choice in answer["choices"]] for answer in (plain, warm))
        total = math.log(math.fsum(math.exp(value / 2) for value in cold))
        self.assertLess(max(abs(a / 2 - total - b) for a, b in zip(cold, scores)), 1e-5)
        ranked = sorted(range(1024), key=lambda token: -scores[token])
        (choice,) = detailed["choices"]
        self.assertEqual(choice["top_logprobs"], [[[token, scores[token]] for token in ranked[:7]]])
        self.assertAlmostEqual(choice["entropy"][0], -sum(x * math.exp(x) for x in scores), delta=1e-5)
        self.assertEqual([c["tokens"] for c in plain["choices"] if c["greedy"]], [ranked[:1]])

    def test_the_sum_is_exact_and_greedy_needs_every_token(self):
        (first,) = self.answers([{"text": [1, 300, 5], "top_logprobs": 2}])
        (best, _), (second, _) = first["top_logprobs"][2]
        lines = [{"context": [1, 300], "choices": [[best], [second], [best, 0]]}]
        choices = self.answers(lines)[0]["choices"]
        self.assertEqual([choice["greedy"] for choice in choices], [True, False, False])
        floats = struct.unpack("2f", struct.pack("2f", *choices[2]["logprobs"]))
        self.assertEqual(choices[2]["sum"], sum(floats))

    def test_beside_tokens_they_are_ignored(self):
        notes = {"text": 1, "choices": [], "temperature": 0.5, "adapter": "absent", "messages": []}
        plain, noted = self.answers([[1, 5, 9], {**notes, "tokens": [1, 5, 9]}])
        self.assertEqual(noted, plain)
        self.assertIn('line 2: "adapter" is ignored beside "tokens"', self.log)

    def test_no_keys_are_reused_across_adapters(self):
        model, adapter, text = tiny_model("1b", "q8_0"), str(tiny_adapter("1b")), {"text": tokens(0, 24)}
        kinds = [
            {**text, "adapter": None},
            {**text, "adapter": adapter},
            {**text, "adapter": adapter, "scale": 0.5},
        ]
        expected = [self.answers([line], model=model)[0] for line in kinds]
        self.assertEqual(len({answer["sum"] for answer in expected}), 3)
        order = [0, 0, 1, 1, 2, 2, 0, 1]
        answers = self.answers([text, text, *(kinds[i] for i in order)], "--lora", adapter, model=model)
        self.assertEqual(answers, [expected[i] for i in [1, 1, *order]])

    def test_an_adapter_that_was_saved_anew_is_loaded_anew(self):
        path, pipe, sums = scratch(self) / "adapter.gguf", subprocess.PIPE, []
        shutil.copy(tiny_adapter("1b"), path)
        original, line = path.read_bytes(), json.dumps({"text": tokens(0, 4), "adapter": str(path)})
        argv = [*COMMAND, tiny_model("1b", "q8_0")]
        with subprocess.Popen(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=clean_environment()
        ) as process:
            for zeros in (0, 1024, 2048, 3072, 4096, 5120, 0):  # more than stay loaded
                path.write_bytes(original[: len(original) - zeros] + bytes(zeros))
                print(line, file=process.stdin, flush=True)
                sums.append(json.loads(process.stdout.readline())["sum"])
        self.assertEqual((len(set(sums)), sums[-1]), (6, sums[0]))


class Prefixes(Scoring):
    def test_four_choices_cost_little_more_than_one(self):
        line = {"context": tokens(0, 800), "choices": [tokens(seed, 5) for seed in (1, 2, 3, 4)]}
        self.answers([line])
        self.assertEqual(self.work, (799 + 4 * 5, 4 * 5))

    def assert_batches_stay_full(self, *flags, model=None):
        choices = [tokens(seed, 5) for seed in (1, 2, 3, 4)]
        lines = [{"context": [300 + i, *tokens(0, 49)], "choices": choices} for i in range(4)]
        singles = [{**line, "choices": [choice]} for line in lines for choice in choices]
        expected = [answer["choices"][0] for answer in self.alone(singles, *flags, model=model)]
        answers = self.answers(lines, "--batch", 32, *flags, model=model)
        self.assertEqual([choice for answer in answers for choice in answer["choices"]], expected)
        decoded = 4 * (49 + 4 * 5)
        self.assertEqual((self.work[0], self.batches), (decoded, math.ceil(decoded / 32)))

    def test_batches_stay_full_where_choices_branch(self):
        self.assert_batches_stay_full()

    def test_and_with_a_sliding_window_in_the_newest_host(self):
        self.assert_batches_stay_full("--host", newest_host(), model=tiny_model("12b", "q8_0"))

    def test_a_batch_ends_at_a_branch_if_no_sequence_is_free(self):
        choices = [[token] for token in range(15)]  # with the next context, they take all sequences
        lines = [{"context": [300 + i, *tokens(0, 19)], "choices": choices} for i in range(2)]
        expected = self.answers(lines, "--batch", 1)
        self.assertEqual(self.answers(lines), expected)
        self.assertEqual(self.batches, 2)

    def test_a_few_shot_prompt_is_computed_once_however_many_lines_follow(self):
        self.answers([{"context": [*tokens(0, 100), 300 + i], "choices": [[7]]} for i in range(600)])
        self.assertEqual(self.work, (100 + 600, 600))

    def test_reducing_a_batch_while_the_next_is_decoded_changes_no_bit(self):
        lines = [tokens(seed, 33) for seed in range(6)]
        expected = self.answers(lines)
        self.assertEqual(self.answers(lines, "--batch", 32), expected)
        self.assertIn("with overlap", self.log)

    def assert_sharing_changes_no_bit(self, model, *flags, shots=20):
        stem, extras = tokens(0, shots), {"entropy": True, "top_logprobs": 2}
        first, second = stem + tokens(1, 18), stem + tokens(2, 18)
        lines = [
            {"context": first, "choices": [[5, 6, 7], [5, 6, 8], [9]]},
            {"text": [*second, 5], **extras},
            {"text": [*second, 6, 7], **extras},
            {"context": stem, "choices": [second[shots:]], **extras},
            {"text": second, "temperature": 2},
        ]
        singles = [{**line, "choices": [x]} for line in lines[:1] for x in line["choices"]] + lines[1:]
        expected = self.alone(singles, *flags, model=model)
        expected[:3] = [{"choices": [answer["choices"][0] for answer in expected[:3]]}]
        unshared = self.work[0]
        self.assertEqual(self.answers(lines, *flags, model=model), expected)
        self.assertLess(self.work[0], 0.55 * unshared)

    def test_sharing_changes_no_bit(self):
        self.assert_sharing_changes_no_bit(small_model())
        self.assert_sharing_changes_no_bit(small_model(), "--batch", 7, "--context", 41)

    def test_nor_with_a_recurrent_state(self):
        self.assert_sharing_changes_no_bit(tiny_model("mamba2", "q8_0"))
        self.assert_sharing_changes_no_bit(tiny_model("qwen35", "q8_0"), "--host", newest_host())

    def test_nor_beyond_a_sliding_window(self):
        self.assert_sharing_changes_no_bit(tiny_model("gpt-oss", "q8_0"), shots=140)

    def test_nor_where_the_host_defers_its_copies(self):
        first = tokens(0, 34)
        lines = [[*first, 5 + i, 6] for i in range(5)] + [[*first[:17], 5 + i, 6] for i in range(2)]
        model, flags = tiny_model("tiny-deepseek4", "q8_0"), ("--host", newest_host(), "--context", 256)
        self.assertEqual(self.answers(lines, *flags, model=model), self.alone(lines, *flags, model=model))

    @needs_gpu
    def test_nor_in_long_contexts_of_any_kind(self):
        for shape in ("8b", "gemma4", "gpt-oss", "qwen35", "granite-mamba", "deepseek"):
            with self.subTest(shape):
                self.assert_sharing_changes_no_bit(tiny_model(shape, "q8_0"), shots=3500)

    def test_nested_prefixes_beyond_those_that_are_kept(self):
        lines = [[*tokens(0, 17 * depth), 7, 8] for depth in (7, 6, 5, 4, 3, 2, 1, 3, 7, 7)]
        self.assertEqual(self.answers(lines), self.alone(lines))
