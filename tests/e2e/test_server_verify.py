"""lockstep verify on llama-server's responses. The server takes a GPU if there is one; verify never does."""

import copy
import json
import re
import unittest
from concurrent.futures import ThreadPoolExecutor

from support import HOST, LOCKSTEP, newest_host, run, scratch, smollm2, tiny_adapter, tiny_model

from probing import ON_REFERENCE, tokens, usual_device
from receipts import GOLDEN, ONE_THREAD, verify
from serving import GREEDY, SEEDED, Server, messages, request

CHAT = "/v1/chat/completions"
VERBOSE = ("--verbose",)
TEXT = "a bedu baka, a bedu baka: bihe a bedu"
REASONING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant: <think>{% endif %}"
)
# Each changes the tokens of a seeded answer, so a replay that ignored it would fail.
SAMPLERS = [
    {"temperature": 2.0},
    {"top_k": 2},
    {"top_p": 0.5},
    {"min_p": 0.4},
    {"min_p": 0.9, "min_keep": 3},
    {"typical_p": 0.3},
    {"top_n_sigma": 0.2},
    {"repeat_penalty": 0.5},
    {"repeat_penalty": 0.5, "repeat_last_n": 2},
    {"presence_penalty": -4.0, "repeat_last_n": -1},
    {"frequency_penalty": -2.0},
    {"frequency_penalty": -2.0, "dry_multiplier": 4.0, "dry_allowed_length": 1},
    {"dynatemp_range": 0.9, "dynatemp_exponent": 2.0},
    {"xtc_probability": 0.6, "xtc_threshold": 0.05},
    {"mirostat": 1, "mirostat_tau": 8.0},
    {"mirostat": 2, "mirostat_tau": 2.0, "mirostat_eta": 0.5},
    {"temperature": 2.0, "samplers": ["temperature", "top_p"]},
]


def model():
    return tiny_model("1b", "f32", layers=1)


def changed(response, settings=None, **values):
    response = copy.deepcopy(response)
    response["generation_settings"] = {**response["generation_settings"], **(settings or {})}
    return {**response, **values}


class Served(unittest.TestCase):
    def serve(self, path, *flags):
        self.model = path
        self.server = Server(self, path, *flags, env={**usual_device(), **ONE_THREAD})

    def complete(self, prompt=TEXT, **settings):
        return self.server.complete(prompt, **{"n_probs": 0, "n_predict": 24, **SEEDED, **settings})

    def chat(self, text=TEXT, **settings):
        body = request(None, **{"n_probs": 0, "messages": messages([text]), **SEEDED, **settings})
        del body["prompt"]
        return self.server.ask(CHAT, body)

    def expect(self, status, cause, response, *flags, other_model=None, host=HOST):
        result = verify(self, other_model or self.model, response, *flags, host=host, **ON_REFERENCE)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        if status == 2:
            self.assertRegex(result.stderr, f"lockstep: error: .*{cause}")
            self.assertNotRegex(result.stdout, "PASS|FAIL")
        else:
            self.assertRegex(
                result.stdout, rf"Lockstep reference(.|\n)*\n{('PASS', 'FAIL')[status]}: .*{cause}.*\n\Z"
            )
        return result.stdout

    def expect_pass(self, response, *flags, **how):
        count = len(response.get("__verbose", response)["tokens"])
        return self.expect(0, f"all {count} generated tokens", response, *flags, **how)


class Load(Served):
    def test_fifty_answers_with_drafts_verify_on_the_cpu(self):
        drafts = (
            "--spec-type",
            "draft-simple",
            "-md",
            model(),
            "--spec-draft-p-min",
            0,
            "--spec-draft-n-max",
            2,
        )
        self.serve(tiny_model("1b", "f32"), "-np", 4, *VERBOSE, *drafts)
        penalties = {"repeat_penalty": 1.3, "presence_penalty": 0.5, "dry_multiplier": 0.8}

        def ask(n):
            how = {**(GREEDY if n % 3 == 0 else {}), **(penalties if n % 4 < 2 else {}), "seed": n}
            ask = self.chat if n % 5 < 2 else self.complete
            return ask(f"{TEXT[: 8 + n // 2]} {n}", cache_prompt=True, n_predict=8 + n % 9, **how)

        with ThreadPoolExecutor(6) as clients:
            answers = list(clients.map(ask, range(50)))
        timings = [answer["timings"] for answer in answers]
        accepted = sum(timing.get("draft_n_accepted", 0) for timing in timings)
        self.assertTrue(0 < accepted < sum(timing.get("draft_n", 0) for timing in timings))
        self.assertGreater(len({answer.get("__verbose", answer)["id_slot"] for answer in answers}), 1)
        for answer in answers:
            self.expect_pass(answer)


class Replay(Served):
    def setUp(self):
        self.serve(model(), "-np", 2, *VERBOSE)

    def expect_each_sampler(self, host):
        answers = [self.complete(**settings) for settings in [{}, *SAMPLERS]]
        self.assertEqual(len({tuple(answer["tokens"]) for answer in answers}), len(answers))
        for settings, answer in zip([{}, *SAMPLERS], answers):
            with self.subTest(settings):
                self.expect_pass(answer, host=host)

    def test_each_sampler(self):
        self.expect_each_sampler(HOST)

    def test_each_sampler_with_the_newest_host(self):
        self.expect_each_sampler(newest_host())

    def test_a_long_prompt_and_a_pipe(self):
        answer = self.complete(tokens(1, 500))
        self.expect(2, "does not give back its 500 tokens.*list of its token ids", answer)
        path = scratch(self) / "response.json"
        path.write_text("\ufeff" + json.dumps({**answer, "prompt": tokens(1, 500)}, indent=1), newline="\r\n")
        argv = [LOCKSTEP, "verify", "--host", HOST, model()]
        result = run(["sh", "-c", '"$@" - < "$0"', path, *argv], {**ON_REFERENCE, **ONE_THREAD})
        self.assertIn("PASS: all 24", result.stdout, result.stderr)

    def test_a_change_is_caught(self):
        answer = self.complete()
        ids = answer["tokens"]
        report = self.expect_pass(answer)
        self.assertIn(f'prompt    "<s> {TEXT}"\ntext      {json.dumps(answer["content"])}\n', report)
        for index in (0, 11, 23):
            forged = changed(answer, tokens=[*ids[:index], 300, *ids[index + 1 :]])
            self.expect(1, f"token {index + 1} of 24: it is 300, and the model gives {ids[index]}", forged)
        for cause, forged in (
            ("first token that is not", changed(answer, {"seed": 8})),
            ("first token that is not", changed(answer, {"temperature": 0})),
            ("first token that is not", changed(answer, prompt=answer["prompt"].replace("bedu", "baka"))),
            ("token 2 is 1024, but", changed(answer, tokens=[ids[0], 1024])),
            ("not their text", changed(answer, content=answer["content"] + "!")),
            ("not their text", changed(answer, content=answer["content"] + "\0")),
            ("not their text", changed(answer, content=answer["content"][:-1])),
            ("says otherwise", changed(answer, stop_type="eos")),
            ("would go on", changed(self.complete(n_predict=3), {"n_predict": 24})),
            ("token 6 of 24 comes after", changed(answer, {"n_predict": 5})),
        ):
            with self.subTest(cause):
                self.expect(1, cause, forged)
        self.expect(
            1, "--family.*--cache-type-k f16.*--flash-attn on", answer, other_model=tiny_model("1b", "f32")
        )

    def test_endings(self):
        whole = self.complete()
        word = whole["content"][20:27]
        stopped = self.complete(stop=["never", word])
        ended = self.complete(logit_bias=[[2, 100]])
        ignoring = self.complete(logit_bias=[[2, 100], *request(None)["logit_bias"][3:]], ignore_eos=True)
        self.assertEqual(
            [answer["stop_type"] for answer in (stopped, ended, ignoring)], ["word", "eos", "limit"]
        )
        for answer in (stopped, ended, ignoring, self.complete(seed=-1, **GREEDY)):
            self.expect_pass(answer)
        self.expect(1, "comes after the answer's end", changed(whole, {"stop": [word]}))
        self.expect(1, "would go on", changed(stopped, {"stop": []}))
        self.expect(1, "says otherwise", changed(ended, stop_type="limit"))
        self.expect(2, 'ask with "n_predict"', changed(whole, {"n_predict": -1}))

    def test_a_chats_message_is_held_to_its_tokens(self):
        answer = self.chat()
        choice = answer["choices"][0]
        text = choice["message"]["content"]
        self.expect_pass(self.server.ask("/v1/completions", request(TEXT)))
        for status, cause, change in (
            (1, "does not hold their text", {"message": {"content": text + "!"}}),
            (1, "does not hold their text", {"message": {"content": text, "reasoning_content": "Hmm."}}),
            (1, "finish_reason", {"finish_reason": "stop"}),
            (2, "only parts of their text", {"message": {"content": text[:9]}}),
            (2, "tool calls", {"message": {"content": text, "tool_calls": [{}]}}),
        ):
            self.expect(status, cause, {**answer, "choices": [{**choice, **change}]})

    def test_each_lack_names_its_remedy(self):
        answer = self.complete()
        with self.server.send("/completion", request(TEXT, stream=True)) as stream:
            streamed = stream.read()
        plain_chat = {key: value for key, value in self.chat().items() if key != "__verbose"}
        for cause, response in (
            ('"return_tokens": true', self.complete(return_tokens=False)),
            ('ask with a "seed"', self.complete(seed=-1)),
            ('without "grammar"', self.complete(grammar='root ::= "a"+')),
            ('"adaptive_p"; leave it out', self.complete(samplers=["adaptive_p"], adaptive_target=0.5)),
            ('"response_fields"', self.complete(response_fields=["content", "tokens"])),
            ("truncated.*larger -c", self.complete(tokens(1, 1020))),
            ('"stream": false', streamed),
            ('"stream": false', streamed.split(b"data:")[-1]),
            ("each alone", self.complete([TEXT, TEXT])),
            ('"n": 1', self.chat(n=2)),
            ("with --verbose", plain_chat),
            ("images or audio", changed(answer, tokens_evaluated=300)),
            ('"backend_sampling": false', changed(answer, {"backend_sampling": True, "seed": 8})),
            ("keys that verify does not know", changed(answer, {"new_sampler": 1, "seed": 8})),
            ("server's error.*Loading", {"error": {"message": "Loading model"}}),
            ("repeats a key", b'{"content": "Yes", ' + json.dumps(answer).encode()[1:]),
            ('"top_k" must be whole', changed(answer, {"top_k": "40"})),
            ('"tokens" must be whole', changed(answer, tokens=[-1])),
            ("truncated, or not JSON", json.dumps(answer).encode()[:-9]),
        ):
            with self.subTest(cause):
                self.expect(2, cause, response)
        self.expect(0, "", answer, "--family", "any")
        self.expect(
            1, "numerics version 1, --family turing", changed(answer, {"seed": 8}), "--family", "turing"
        )
        self.expect(2, "--family takes", answer, "--family", "volta")
        self.expect(2, "a receipt holds its own settings", GOLDEN.read_bytes(), "--family", "any")


class Setups(Served):
    def test_flags_give_what_a_response_does_not_say(self):
        cache = ("--cache-type-k", "q4_0", "--cache-type-v", "q4_0")
        adapter = ("--lora", tiny_adapter("1b"))
        self.serve(tiny_model("1b", "f32"), *cache, *adapter)
        usual, scaled, off = (
            self.complete(n_predict=48, lora=lora)
            for lora in ([], [{"id": 0, "scale": 3.0}], [{"id": 0, "scale": 0}])
        )
        for answer in (usual, scaled, off):
            self.expect_pass(answer, *cache, *adapter)
        self.expect(1, "--cache-type-k f16", usual, *adapter)
        self.expect(1, "no --lora", usual, *cache)
        self.expect(2, "give its file with --lora", scaled, *cache)

    def test_a_real_tokenizer_and_template(self):
        self.serve(smollm2("q8_0", 4, 2048), *VERBOSE, "--special")
        text = "Zo\u00eb asks , \u201cwhy?\u201d\n\n  <|im_end|> it 's"
        for answer in (self.complete(text, n_predict=6, **GREEDY), self.chat(text, n_predict=6, **GREEDY)):
            self.assertRegex(self.expect_pass(answer), re.escape("asks , \u201cwhy?"))

    def test_a_prompt_that_lost_spaces_is_no_proof(self):
        path = scratch(self) / "falcon.gguf"  # llama.cpp drops spaces before punctuation for this tokenizer
        name = b"\x06" + bytes(7)
        path.write_bytes(smollm2("q8_0", 4, 2048).read_bytes().replace(name + b"smollm", name + b"falcon", 1))
        self.serve(path)
        answer = self.complete("it is a ,", n_predict=8)
        self.assertEqual(answer["prompt"], "it is a,")
        self.expect(2, "list of its token ids", answer)
        ids = self.server.ask("/tokenize", {"content": "it is a ,", "add_special": True})["tokens"]
        self.expect_pass(changed(answer, prompt=ids))
        self.expect(1, "first token that is not", changed(answer, {"seed": 8}, prompt=ids))
        self.expect(2, "drops spaces", changed(self.complete("it is.", n_predict=8), {"seed": 8}))

    def test_reasoning(self):
        self.serve(model(), *VERBOSE, "--jinja", "--chat-template", REASONING_TEMPLATE)
        answer = self.chat()
        self.assertTrue(answer["choices"][0]["message"]["reasoning_content"])
        self.expect_pass(answer)
        self.expect(2, "budget for reasoning", self.chat(thinking_budget_tokens=3, n_predict=24))
