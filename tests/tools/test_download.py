"""Downloading and converting SmolLM2."""

import hashlib
import json
import os
import unittest
from unittest import mock

from support import HOST, ROOT, run, scratch, smollm2, succeed

from hub import Hub
from toolkit.errors import OfflineError, ToolError
from toolkit.models.download import download
from toolkit.models.smollm2 import FILES

CONTENT = hashlib.shake_128(b"weights").digest(10000)
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Download(unittest.TestCase):
    def setUp(self):
        self.hub = Hub(self, CONTENT)
        self.directory = scratch(self)
        self.partial = self.directory / "file.partial"

    def fetch(self, **environment):
        with mock.patch.dict(os.environ, {**self.hub.environment, **environment}):
            return download("owner/model", "file", self.directory, DIGEST).read_bytes()

    def test_a_file_is_fetched_once_from_the_endpoint(self):
        self.assertEqual([self.fetch(), self.fetch()], [CONTENT, CONTENT])
        self.assertEqual(self.hub.requests, [("/owner/model/resolve/main/file", 0)])

    def test_dropped_connections_are_resumed(self):
        self.hub.cut_after = 2000
        self.partial.write_bytes(CONTENT[:1000])
        self.assertEqual(self.fetch(), CONTENT)
        self.assertEqual([start for _, start in self.hub.requests], [1000, 3000, 5000, 7000, 9000])

    def test_a_server_may_ignore_the_range(self):
        self.hub.honours_ranges = False
        self.partial.write_bytes(CONTENT[:1000])
        self.assertEqual(self.fetch(), CONTENT)

    def test_a_partial_file_that_is_too_long_is_started_again(self):
        self.partial.write_bytes(CONTENT * 2)
        self.assertEqual(self.fetch(), CONTENT)

    def test_a_download_that_makes_no_progress_ends_and_keeps_what_it_has(self):
        self.hub.cut_after, self.hub.honours_ranges = 2000, False
        self.assertRaisesRegex(OfflineError, "closed 8000 bytes early", self.fetch)
        self.assertEqual(list(self.directory.iterdir()), [self.partial])

    def test_wrong_bytes_are_discarded(self):
        self.partial.write_bytes(bytes(1000))
        self.assertRaisesRegex(ToolError, "SHA-256", self.fetch)
        self.assertEqual(self.fetch(), CONTENT)

    def test_errors_name_their_cause(self):
        self.hub.content = None
        self.assertRaisesRegex(OfflineError, "resolve/main/file: HTTP 404", self.fetch)
        self.assertRaisesRegex(ToolError, "HF_ENDPOINT=mirror ", self.fetch, HF_ENDPOINT="mirror")
        self.assertRaisesRegex(ToolError, "HF_ENDPOINT=.* is not a URL", self.fetch, HF_ENDPOINT="http://[")


class Convert(unittest.TestCase):
    def source(self, text):
        """A download in which every file holds `text`."""
        source = scratch(self) / "smollm2-source"
        source.mkdir()
        for name in FILES:
            (source / name).write_text(text)
        return source

    def convert(self, models, *flags):
        return run([ROOT / "tools" / "model", "smollm2", "q8_0", "--host", HOST, "--models", models, *flags])

    def tokens(self, model, text):
        tokenize = HOST / "bin" / "llama-tokenize"
        if not tokenize.is_file():
            self.skipTest("this llama.cpp has no llama-tokenize")
        return json.loads(succeed([tokenize, "-m", model, "-p", text, "--ids", "--log-disable"]).stdout)

    def test_the_tokenizer_splits_digits_and_knows_the_chat_markers(self):
        tokens = self.tokens(smollm2("q8_0", 4), "<|im_start|>Hello world 123<|im_end|>")
        self.assertEqual(tokens, [1, 19556, 905, 216, 33, 34, 35, 2])

    def test_a_cut_vocabulary_spells_a_dropped_word_in_pieces(self):
        self.assertEqual(self.tokens(smollm2("q8_0", 4, 2048), "Hello world"), [56, 478, 95, 905])

    def test_a_vocabulary_out_of_range_is_refused(self):
        source = self.source('{"vocab_size": 49152}')
        for size in (255, 49153):
            result = self.convert(source.parent, "--vocabulary", size)
            self.assertEqual(result.returncode, 1)
            self.assertIn(f"cannot keep {size} tokens: keep 256 to 49152", result.stderr)

    def test_more_layers_than_there_are_is_refused(self):
        source = self.source('{"num_hidden_layers": 30}')
        result = self.convert(source.parent, "--layers", 31)
        self.assertEqual(result.returncode, 1)
        self.assertIn("cannot keep 31 layers: SmolLM2 has 30", result.stderr)

    def test_damaged_files_leave_no_model(self):
        source = self.source("<html>")
        result = self.convert(source.parent)
        self.assertEqual(result.returncode, 1)
        self.assertIn(f"the files in {source} are damaged", result.stderr)
        self.assertEqual(list(source.parent.iterdir()), [source])
