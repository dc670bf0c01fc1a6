"""Chat templates give llama-server's tokens, and the Python command scores lines with `messages`."""

import json
import os
import signal
import subprocess
import sys
import unittest

import support

import serving
from toolkit.errors import ToolError
from toolkit.process import clean_environment

TEMPLATES = support.ROOT / "tests/cli/templates"
RENDER = """
import json, sys
from lockstep_llama.chat import ChatError, Template
template = Template.of_model(sys.argv[1])
for request in json.loads(sys.argv[2]):
    try:
        print(json.dumps(template.render(request["messages"], request.get("chat_template_kwargs"))))
    except ChatError as error:
        print(json.dumps({"error": str(error)}))
"""


def chat(*turns, **more):
    pairs = (turn.split(": ", 1) for turn in turns)
    return {"messages": [{"role": role, "content": content} for role, content in pairs], **more}


CHATS = [
    chat('user: Is 1 < 2 & "é" a 字?'),
    chat("system:  Be brief. ", "user: Hi"),
    chat("developer: Be brief.", "user: Hi"),
    chat("user: Hi", "assistant: <think>So.</think>\nHello", "user:  Why?\n"),
    chat("user: Hi", "assistant: skip", "user: stop", "assistant: Unseen", "user: Unseen"),
    chat("user: Hi", "assistant: The answer is "),
    chat("user: Hi", "user: Hi again"),
    chat("user: Hi", "assistant: One", "assistant: Two"),
    chat("user: Hi", chat_template_kwargs={"enable_thinking": False}),
    {
        "messages": [
            *serving.messages(["Hi"]),
            {"role": "assistant", "content": "A", "reasoning_content": "B"},
        ]
    },
]


def environment():
    packages = f"{support.ROOT / 'python'}:{support.newest_host()}"
    return {"PYTHONPATH": packages, "PYTHONDONTWRITEBYTECODE": 1, "OPENBLAS_NUM_THREADS": 1}


def rendered(model, requests):
    result = support.succeed([sys.executable, "-c", RENDER, model, json.dumps(requests)], environment())
    return [json.loads(line) for line in result.stdout.splitlines()]


def with_template(test, source):
    """A tiny model, whose tokenizer adds a BOS."""
    import gguf

    reader = gguf.GGUFReader(support.tiny_model("1b", "q8_0"))
    path = support.scratch(test) / "chat.gguf"
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0])
    writer.add_chat_template(source)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def score_argv(*words):
    return [sys.executable, "-m", "lockstep_llama", "score", "--plugin", support.PLUGIN, *words]


class Templates(unittest.TestCase):
    def compare(self, model):
        server = serving.Server(self, model)
        accepted = []
        for request, text in zip(CHATS, rendered(model, CHATS)):
            with self.subTest(request):
                try:
                    prompt = server.ask("/apply-template", request)["prompt"]
                except ToolError:
                    self.assertIsInstance(text, dict)
                    continue
                self.assertEqual(text, prompt)
                tokens = server.ask("/tokenize", {"content": prompt, "add_special": True})["tokens"]
                accepted.append((request, tokens))
        self.assertGreaterEqual(len(accepted), len(CHATS) - 2)
        return accepted

    def compare_tokens(self, model):
        accepted = self.compare(model)[:2]
        path = support.scratch(self) / "chats.jsonl"
        path.write_text("".join(json.dumps(request) + "\n" for request, _ in accepted))
        variables = {**environment(), "GGML_BACKEND_PATH": support.PLUGIN}
        answers = support.succeed(score_argv(model, path), variables).stdout.splitlines()
        self.assertEqual([json.loads(line)["tokens"] for line in answers], [ids for _, ids in accepted])

    def test_smollm2(self):
        self.compare_tokens(support.smollm2("q8_0", 4, 2048))

    def test_a_template_that_writes_the_bos(self):
        self.compare_tokens(with_template(self, (TEMPLATES / "dated.jinja").read_text()))

    def test_other_kinds_of_template(self):
        for name in ("alternating", "parts", "thinking"):
            with self.subTest(name):
                self.compare(with_template(self, (TEMPLATES / f"{name}.jinja").read_text()))

    def test_a_template_cannot_reach_pythons_objects(self):
        (answer,) = rendered(with_template(self, "{{ messages.__class__.__name__ }}"), CHATS[:1])
        self.assertIn("unsafe", answer["error"])

    def test_bad_messages_name_their_cause(self):
        causes = {
            "one or more messages": {"messages": "Hi"},
            'message 1 is not an object with a "role"': {"messages": ["Hi"]},
            '"content" of message 1 is not a string': {"messages": [{"role": "user"}]},
            "message 2 uses a tool": chat("user: Hi", "tool: 4"),
            "must have content": chat("user: Hi", "assistant: "),
            "is not an object": chat("user: Hi", chat_template_kwargs=[1]),
            "The roles must alternate": chat("user: Hi", "user: Hi"),
        }
        model = with_template(self, (TEMPLATES / "alternating.jinja").read_text())
        for cause, answer in zip(causes, rendered(model, list(causes.values()))):
            self.assertIn(cause, answer["error"])


class Command(unittest.TestCase):
    def setUp(self):
        self.model = with_template(self, (TEMPLATES / "alternating.jinja").read_text())
        self.variables = {**environment(), "GGML_BACKEND_PATH": support.PLUGIN, "LOCKSTEP_LOG": "warn"}
        self.path = support.scratch(self) / "lines.jsonl"

    def score(self, data, model=None):
        self.path.write_bytes(data)
        return support.run(score_argv("--batch", 7, model or self.model, "--", self.path), self.variables)

    def start(self, model):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = [str(word) for word in score_argv(model)]
        child = subprocess.Popen(argv, env=clean_environment(self.variables), text=True, **pipes)
        self.addCleanup(child.communicate)
        self.addCleanup(child.terminate)
        return child

    def test_messages_are_scored_as_their_text_is(self):
        text = json.dumps("<turn>user\nHi</turn>\n<turn>model\n")
        messages = json.dumps(serving.messages(["Hi"]))
        lines = '\ufeff{"id": 1.50, %s}\r\n\r\n[1, 300]\r\n{ %s , "choices": ["a", "b c"], "id": "\\u0041}" }'
        plain = self.score((lines % (f'"text": {text}', f'"context": {text}')).encode())
        result = self.score((lines % ((f'"messages" : {messages}',) * 2)).encode())
        self.assertEqual((result.returncode, result.stdout), (0, plain.stdout), result.stderr)
        self.assertEqual([json.loads(line)["line"] for line in result.stdout.splitlines()], [1, 3, 4])

    def test_a_bad_line_stops_it_after_the_answers_before(self):
        good = json.dumps(chat("user: Hi")).encode() + b"\n"
        for bad, cause in (
            (json.dumps(chat("user: Hi", "user: Hi")).encode(), "lines.jsonl, line 2: .*must alternate"),
            (b'{"messages": [', "line 2: it is not valid JSON"),
            (b'{"messages": "\xe9"}', "line 2: byte 15 is not UTF-8"),
            (json.dumps(chat("user: Hi", text="Hi")).encode(), 'line 2: "text" does not go with'),
            (b'{"messages": [], "messages": []}', 'line 2: "messages" is given twice'),
            (b"[-1]", "line 2: item 1 is -1"),
        ):
            with self.subTest(cause):
                result = self.score(good + bad + b"\n" + good)
                self.assertRegex(result.stderr, cause)
                self.assertEqual((result.returncode, len(result.stdout.splitlines())), (2, 1))

    def test_a_model_may_have_no_template(self):
        result = self.score(json.dumps(CHATS[0]).encode(), support.tiny_model("1b", "q8_0"))
        self.assertIn("has no chat template", result.stderr)
        self.assertEqual(result.returncode, 2)

    def test_a_line_is_answered_while_the_input_is_open(self):
        child = self.start(self.model)
        for number in (1, 2):
            print(json.dumps(chat("user: Hi")), file=child.stdin, flush=True)
            self.assertEqual(json.loads(child.stdout.readline())["line"], number)
        os.kill(child.pid, signal.SIGTERM)
        self.assertEqual(child.wait(serving.PATIENCE), -signal.SIGTERM)

    def test_it_stops_on_an_error_while_the_input_is_open(self):
        self.assertEqual(self.start(self.path).wait(serving.PATIENCE), 2)
