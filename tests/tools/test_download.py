"""Downloading and converting the real models."""

import errno
import hashlib
import json
import os
import unittest
from unittest import mock

import huggingface_hub

from support import HOST, MODELS, ROOT, run, scratch, smollm2, succeed

from hub import Hub
from toolkit.errors import OfflineError, ToolError
from toolkit.files import sha256
from toolkit.models.download import download
from toolkit.models.minilm import MINILM
from toolkit.models.smollm2 import FILES, SMOLLM2

CONTENT = hashlib.shake_128(b"weights").digest(10000)
DIGEST = hashlib.sha256(CONTENT).hexdigest()


class Download(unittest.TestCase):
    def setUp(self):
        self.hub = Hub(self, CONTENT)
        self.directory = scratch(self)
        self.partial = self.directory / "file.partial"
        # The package's client keeps the proxy settings that it was made with.
        huggingface_hub.close_session()
        self.addCleanup(huggingface_hub.close_session)

    def fetch(self, **environment):
        with mock.patch.dict(os.environ, {**self.hub.environment, **environment}):
            return download("owner/model", "file", self.directory, DIGEST).read_bytes()

    def test_a_file_is_fetched_once_from_the_endpoint(self):
        self.assertEqual([self.fetch(), self.fetch()], [CONTENT, CONTENT])
        self.assertEqual(self.hub.requests, [("/owner/model/resolve/main/file", 0)])

    def test_an_interrupted_download_is_kept_and_resumed(self):
        self.partial.write_bytes(CONTENT[:1000])
        self.hub.content = None
        self.assertRaises(OfflineError, self.fetch)
        self.assertEqual(list(self.directory.iterdir()), [self.partial])
        self.hub.content = CONTENT
        self.assertEqual(self.fetch(), CONTENT)
        self.assertEqual([start for _, start in self.hub.requests], [1000, 1000])

    def test_a_partial_file_that_is_too_long_is_started_again(self):
        self.partial.write_bytes(CONTENT * 2)
        self.assertEqual(self.fetch(), CONTENT)

    def test_a_hub_that_does_not_answer_is_told_from_a_full_disk(self):
        self.partial.symlink_to("/dev/full")
        with self.assertRaises(OSError) as caught:
            self.fetch()
        self.assertEqual(caught.exception.errno, errno.ENOSPC)
        self.hub.shutdown()
        self.hub.server_close()
        with mock.patch("time.sleep"):
            self.assertRaisesRegex(OfflineError, "resolve/main/file: .*refused", self.fetch)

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

    def downloaded(self, checkpoint):
        try:
            return checkpoint.downloaded(MODELS)
        except OfflineError as error:
            self.skipTest(f"no {checkpoint.title}: {error}")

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

    def test_converted_models_keep_their_bytes(self):
        path = scratch(self) / "model.gguf"
        for checkpoint, layers, vocabulary, digest in (
            (SMOLLM2, 1, 256, "5a8c82fb5fcae5748a0112f4c81ac153"),
            (MINILM, 1, None, "9303543b1492ad082bf924a63208cbc3"),
        ):
            checkpoint.write_f32(self.downloaded(checkpoint), path, layers, vocabulary)
            self.assertEqual(sha256(path)[:32], digest, checkpoint.title)

    def test_weights_that_are_cut_short_are_named(self):
        whole, source = self.downloaded(SMOLLM2), self.source("")
        for name in FILES:
            with (whole / name).open("rb") as file:
                (source / name).write_bytes(file.read(1 << 23))
        result = self.convert(source.parent)
        self.assertEqual(result.returncode, 1)
        self.assertIn(f"the files in {source} are damaged", result.stderr)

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
