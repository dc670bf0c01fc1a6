"""lm-evaluation-harness on SmolLM2. These tests need a Python with the harness, and one needs PyTorch."""

import importlib.util
import json
import os
import sys
import unittest
from pathlib import Path

import support

from api import environment, load
from toolkit.models.smollm2 import SMOLLM2


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"{package} is not installed")


def lockstep(*words, quant="q8_0", more="", order="as written"):
    return order, ["--model", "lockstep", "--model_args", f"model={support.smollm2(quant)}{more}", *words]


def hugging_face(dtype):
    source = f"pretrained={SMOLLM2.downloaded(support.MODELS)},dtype={dtype}"
    return "as written", ["--model", "hf", "--device", "cpu", "--model_args", source]


def numbers(run, task):
    """A choice's response is its log-likelihood and whether it is greedy."""
    responses = [response for _, some in sorted(run[task].items()) for response in some]
    return [float(response[0] if task == "choice" else response) for response in responses]


def gap(run, other, task):
    return max(abs(a - b) for a, b in zip(numbers(run, task), numbers(other, task)))


@needs("lm_eval")
class Harness(unittest.TestCase):
    def runs(self, *runs):
        folder = support.scratch(self)
        env = environment(*os.environ.get("PYTHONPATH", "").split(":"), support.newest_host())
        script = Path(__file__).with_name("harness_runs.py")
        words = [sys.executable, script, folder, json.dumps(runs)]
        return json.loads(support.succeed(words, {**env, "HF_HOME": folder, "HF_HUB_OFFLINE": 1}, 900).stdout)

    def test_each_sample_is_the_same_at_any_batch_size_and_in_any_order(self):
        plain = [lockstep("--batch_size", size) for size in ("1", "7", "64")]
        plain.append(lockstep("--batch_size", "7", more=",context=4", order="shuffled"))  # which has to grow
        chat = lockstep("--apply_chat_template", "--limit", "1", "--batch_size", "auto")
        cut = lockstep("--limit", "1", more=",max_length=5")
        first, *others, chatted, shortened = self.runs(*plain, chat, cut)
        question = "The capital of France is"
        self.assertEqual((len(numbers(first, "choice")), len(numbers(first, "rolling"))), (15, 5))
        self.assertEqual(first["generation"][question], [" Paris"])
        self.assertEqual(others, [first] * 3)
        self.assertNotEqual(list(others[-1]["choice"]), list(first["choice"]))

        model = load(self, support.smollm2("q8_0"))
        turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
        (answer,) = model.generate(
            [f"<|im_start|>system\n{system}<|im_end|>\n{turn}"], max_tokens=4, stop="."
        )
        self.assertEqual(chatted["generation"][question], [answer.text])
        (ids,) = model.tokenize([f"{question} Paris."])
        windows = model.score([ids[:5], ids[5:]], [[model.bos], ids[1:5]])
        self.assertEqual(numbers(shortened, "rolling"), [sum(window.sum for window in windows)])

    @needs("torch")
    def test_its_hugging_face_backend_agrees_within_the_formats_error(self):
        """For 16 bits, that is how far the backend moves when it computes in the checkpoint's bfloat16."""
        runs = self.runs(hugging_face("float32"), hugging_face("bfloat16"), lockstep(quant="f16"), lockstep())
        exact, bf16, f16, q8_0 = runs
        self.assertEqual([f16["generation"], q8_0["generation"]], [exact["generation"]] * 2)
        for task in "choice", "rolling":
            self.assertLess(gap(f16, exact, task), gap(bf16, exact, task), task)
            self.assertLess(gap(q8_0, exact, task), 0.6, task)
