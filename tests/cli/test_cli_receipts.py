"""lockstep record and lockstep verify. test_cli_faults.py has their sampler and their planted faults."""

import functools
import hashlib
import json
import operator
import os
import re

from support import HOST, LOCKSTEP, gpu_name, run, scratch, smollm2, succeed, tiny_adapter, tiny_model

from probing import ON_REFERENCE, tokens
from receipts import GOLDEN, ONE_THREAD, Receipts, record, recorded, sealed, verify
from toolkit.files import sha256

GOLDEN_FLAGS = [
    "-p",
    "Once upon a time",
    "-n",
    40,
    "--temp",
    0.8,
    "--seed",
    7,
    "--top-k",
    200,
    "--top-p",
    0.95,
]
ABSENT = object()


def golden_model():
    return tiny_model("8b", "q4_k_m")


def small_model():
    return tiny_model("1b", "q8_0", layers=1)


def golden(*path, to=ABSENT):
    """The golden receipt, with the value at a path replaced, mapped or removed."""
    receipt = json.loads(GOLDEN.read_text())
    if path:
        owner = functools.reduce(operator.getitem, path[:-1], receipt)
        if to is ABSENT:
            del owner[path[-1]]
        else:
            owner[path[-1]] = to(owner[path[-1]]) if callable(to) else to
    return receipt


class Golden(Receipts):
    def test_it_verifies_on_the_cpu(self):
        report = self.assert_passes(verify(self, golden_model(), GOLDEN.read_bytes(), **ON_REFERENCE))
        self.assertRegex(report, r"device +LOCKSTEP0: Lockstep reference.*, hopper family")
        self.assertIn('prompt    "<s> Once upon a time"\n', report)
        self.assertIn(f"digest    {sealed(golden())['digest']}\n", report)

    def test_each_device_records_the_same_receipt_and_verifies_it(self):
        envs = [ON_REFERENCE] + ([{}] if gpu_name() else [])
        receipts = [recorded(self, golden_model(), *GOLDEN_FLAGS, **env) for env in envs]
        self.assertEqual(receipts[0]["digest"], receipts[-1]["digest"])
        self.assertEqual((receipts[0]["numerics_version"], receipts[0]["family"]), (2, "any"))
        for key in ("format", "version", "model", "adapters", "settings", "sampling", "prompt"):
            self.assertEqual(receipts[0][key], golden()[key])
        for env in envs:
            report = self.assert_passes(verify(self, golden_model(), receipts[-1], **env))
            device = "Lockstep reference" if env else gpu_name()
            self.assertRegex(report, rf"device +LOCKSTEP0: {device}.*, numerics version 2\n")

    def test_each_spelling_reads_the_same(self):
        text = json.dumps(
            golden("notes", to={"by": "Zo\u00eb", "seen": [None, 1.5]}), indent="\t", sort_keys=True
        )
        text = re.sub(r'"[0-9a-f]{64}"', lambda found: found[0].upper(), text).replace("0.95", "9.50e-1")
        content = (
            b"\xef\xbb\xbf\r\n"
            + text.replace('"top_k": 200', '"top_k" : 200.0').replace("\n", " \r\n").encode()
        )
        report = self.assert_passes(verify(self, golden_model(), content))
        self.assertIn(golden()["digest"], report)
        piped = ["sh", "-c", '"$@" - < "$0"', GOLDEN, LOCKSTEP, "verify", "--host", HOST, golden_model()]
        self.assertEqual(succeed(piped, ONE_THREAD).stdout, report)


class Changes(Receipts):
    def test_the_first_token_that_differs_is_named(self):
        def flip(text):
            return text[:-1] + ("1" if text[-1] == "0" else "0")

        drawn = r"\d+ \".*\": its logits are as recorded, but they give"
        hashed = ".*: its logits have the SHA-256"
        for path, to, cause in (
            (["steps", 0, "token"], 300, f"token 1 of 40, {drawn} {golden()['steps'][0]['token']} "),
            (["steps", 17, "token"], 300, f"token 18 of 40, {drawn}"),
            (["steps", 39, "token"], 300, f"token 40 of 40, {drawn}"),
            (["steps", 39, "logits_sha256"], flip, f"token 40 of 40, {hashed}"),
            (["steps", 5], ABSENT, f"token 6 of 39, {hashed}"),
            (["prompt", 2], 300, f"token 1 of 40, {hashed}.*any token of the prompt"),
            (["settings", "cache_type_k"], "q8_0", f"token 1 of 40, {hashed}"),
            (["settings", "cache_type_v"], "bf16", f"token 1 of 40, {hashed}"),
            (["settings", "flash_attn"], False, f"token 1 of 40, {hashed}"),
            (["sampling", "seed"], 8, drawn),
            (["sampling"], {"method": "greedy"}, drawn),
        ):
            with self.subTest(path):
                self.assert_differs(verify(self, golden_model(), sealed(golden(*path, to=to))), cause)

    def test_a_change_that_moves_no_bit_breaks_the_digest(self):
        for receipt in (
            golden("settings", "context", to=99),
            golden("steps", 39),
            golden("digest", to="0" * 64),
        ):
            self.assert_differs(verify(self, golden_model(), receipt), "changed after it was written")

    def test_a_text_that_stops_early_is_said_to(self):
        for flags in ([], ["--context", 300]):
            whole = recorded(self, small_model(), "-p", "a", "-n", 12, *flags)
            report = self.assert_passes(verify(self, small_model(), whole))
            self.assertNotIn("stops early", report)
            report = self.assert_passes(
                verify(self, small_model(), sealed({**whole, "steps": whole["steps"][:3]}))
            )
            self.assertIn(
                "PASS: all 3 generated tokens and their logits are as recorded, but the text stops early",
                report,
            )
            self.assertIn("the model would go on; the receipt has 3 of the 12 tokens", report)

    def test_another_llama_cpp_is_suspected(self):
        result = verify(
            self, golden_model(), {**golden("prompt", 1, to=300), "notes": {"ggml": "0.1\x1b[2J"}}
        )
        self.assertIn('the receipt notes ggml "0.1\\u001b[2J", not', result.stdout)

    def test_another_model_is_caught(self):
        model, whole = scratch(self) / "model.gguf", golden_model().read_bytes()
        model.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        self.assert_differs(
            verify(self, model, golden()), f"not the recorded model: its SHA-256 is {sha256(model)}"
        )
        model.write_bytes(whole[:-1])
        self.assert_differs(verify(self, model, golden()), "bytes, not .* truncated")
        other = tiny_model("1b", "q8_0")
        forged = sealed(golden("model", 0, to={"bytes": other.stat().st_size, "sha256": sha256(other)}))
        self.assert_differs(verify(self, other, forged), "token 1 of 40")

    def test_the_hash_is_sha256_at_every_edge_of_its_padding(self):
        model = scratch(self) / "model.gguf"
        for size in (24, 55, 56, 57, 63, 64, 65, 119, 120, 128, (1 << 20) + 56):
            model.write_bytes(b"GGUF" + hashlib.shake_128().digest(size - 4))
            self.assert_differs(
                verify(self, model, golden("model", 0, "bytes", to=size)), f"is {sha256(model)},"
            )


class Refusals(Receipts):
    def test_damaged_files(self):
        whole = GOLDEN.read_bytes()
        cases = [(whole[:size], "truncated") for size in (1, 20, 66, len(whole) // 2, len(whole) - 2)]
        for content, cause in [
            *cases,
            (b"\xef\xbb\xbf\r\n", "is empty"),
            (b"<html>Not found</html>", r"not valid JSON \(line 1"),
            (whole + whole, "not valid JSON"),
            (whole.replace(b'"version": 1', b'"version": 1, "version": 1'), "duplicate object key"),
            (whole.replace(b'"seed"', b'"s\\u0065ed": 8, "seed"'), "duplicate object key"),
            (whole.replace(b'"seed"', b'"seed\\u0000s"'), r"holds \\u0000"),
            (whole.replace(b'"seed"', b"'seed'"), "not valid JSON"),
            (whole.replace(b'"ggml"', b'"\xe9"'), "not UTF-8"),
            (whole[:900] + bytes(900), "byte 901 is zero"),
            (whole.decode().encode("utf-16"), "UTF-16"),
            (whole + b" " * (32 << 20), "too large: the limit is 32 MiB"),
            (b"[" * 100000, "nested too deeply"),
            (b"[" + b"{}," * (1 << 20), "too many values"),
            (b"[1]", "not a receipt"),
            (
                b'{"format": "lockstep-receipt", "version": 3, "steps": "new"}',
                "version 3.*use a newer lockstep",
            ),
            (golden_model().read_bytes(), "is a GGUF file"),
        ]:
            with self.subTest(cause, size=len(content)):
                self.assert_refused(verify(self, golden_model(), content), cause)
        for path, cause in (
            ("absent.json", "No such file"),
            (HOST, "Is a directory"),
            ("/dev/zero", "too large"),
        ):
            self.assert_refused(run([LOCKSTEP, "verify", golden_model(), path]), cause)

    def test_bad_values(self):
        for path, to, cause in (
            (["steps"], ABSENT, 'it has no "steps"'),
            (["steps"], [], '"steps" must be a list of 1 to 65536'),
            (["steps"], [0] * 65537, '"steps" must be a list of 1 to 65536'),
            (["steps", 3, "token"], -1, "generated token 4 must be a whole number"),
            (
                ["steps", 3, "token"],
                1024,
                "generated token 4 is 1024, but this model's token ids are 0 to 1023",
            ),
            (["steps", 3, "logits_sha256"], "abc", "generated token 4: .* 64 hexadecimal digits"),
            (["prompt", 0], 1.5, "prompt token 1 must be a whole number"),
            (["prompt", 0], 1 << 32, "prompt token 1 must be a whole number"),
            (["prompt"], [], "the prompt must be a list"),
            (["text\x1b"], "unchecked", r'unknown key "text\?"'),
            (["settings", "rope_scale"], 2, '"settings" has the unknown key "rope_scale"'),
            (["settings", "tokens"], 40, '"settings" has the unknown key "tokens"'),
            (["version"], 2, '"settings" has no "tokens"'),
            (["settings"], None, '"settings" must be an object'),
            (["settings", "context"], float("nan"), '"context" must be a whole number'),
            (["sampling", "seed"], "7", '"seed" must be a whole number'),
            (["model", 0, "bytes"], 1 << 70, '"bytes" must be a whole number'),
            (["settings", "flash_attn"], "on", "true or false"),
            (["settings", "cache_type_k"], "f16 bf16", "does not know"),
            (["settings", "context"], 41, "do not fit its context of 41"),
            (["settings", "context"], 1 << 20, "a receipt for this model may have 131072"),
            (["sampling", "method"], "mirostat", "does not know"),
            (["sampling", "temperature"], 0, '"temperature" must be a number from 0.001'),
            (["sampling", "top_p"], 0.9500001, "at most 6 digits"),
            (["family"], "volta", '"volta", which this lockstep does not know'),
            (["family"], "any", 'numerics version 1 has no family "any"'),
            (["numerics_version"], 2, 'numerics version 2 has no family "hopper"'),
            (["adapters"], golden()["model"], "made with an adapter.*--lora"),
        ):
            with self.subTest(cause):
                self.assert_refused(verify(self, golden_model(), golden(*path, to=to)), cause)
        newer = {**golden(), "numerics_version": 99, "family": "any"}
        self.assert_refused(verify(self, golden_model(), newer), "numerics version 99 and this plugin of")

    def test_bad_models_and_flags(self):
        self.assert_refused(verify(self, "absent.gguf", golden()), "absent.gguf: No such file")
        self.assert_refused(verify(self, GOLDEN, golden()), "not a GGUF file")
        for flags, cause in (
            (["--lora", tiny_adapter("8b")], "leave out --lora"),
            (["--flash-attn", "off"], "a receipt holds its own settings; --flash-attn is for"),
            (["other.gguf"], "takes one receipt"),
        ):
            self.assert_refused(verify(self, golden_model(), golden(), *flags), cause)
        current = {**golden(), "numerics_version": 2, "family": "any"}
        result = verify(self, golden_model(), current, "--device", "CPU")
        self.assert_refused(result, "CPU is not a Lockstep device")
        result = verify(self, golden_model(), current, LOCKSTEP_DEVICE="cuda", CUDA_VISIBLE_DEVICES="")
        self.assert_refused(result, "no GPU can be used")
        self.assert_refused(run([LOCKSTEP, "verify", GOLDEN]), "needs a model and a receipt")


class Recording(Receipts):
    def test_greedy_text_is_that_of_llama_cpp(self):
        model, path = tiny_model("1b", "q8_0"), scratch(self) / "receipt.json"
        text = record(model, path, "-p", "a bedu", "-n", 12).stdout
        flags = [
            "-m",
            model,
            "-p",
            "a bedu",
            "-n",
            12,
            "-c",
            256,
            "--temp",
            0,
            "--no-display-prompt",
            "-no-cnv",
        ]
        theirs = succeed([LOCKSTEP, "run", "--host", HOST, "llama-completion", *flags]).stdout
        self.assertEqual(text.strip(), theirs.strip())
        receipt = json.loads(path.read_text())
        self.assertEqual((len(receipt["steps"]), receipt), (12, sealed(receipt)))
        self.assertEqual(receipt["model"], [{"bytes": model.stat().st_size, "sha256": sha256(model)}])
        self.assertIn(
            f"text      {json.dumps(text[:-1])}\n", self.assert_passes(verify(self, model, receipt))
        )

    def test_each_form_of_a_prompt(self):
        file = scratch(self) / "the prompt"
        expected = recorded(self, small_model(), "--prompt", "caf\u00e9\r\n\x1b</s>", "-n", 2)
        self.assertEqual((expected["prompt"][0], expected["prompt"][-1]), (1, 2))
        for content, flags in (
            ("\ufeffcaf\u00e9\r\n\x1b</s>\r\n", []),
            (json.dumps(expected["prompt"], indent=1), ["--ids"]),
        ):
            file.write_bytes(content.encode())
            self.assertEqual(recorded(self, small_model(), "-f", file, "-n", 2, *flags), expected)
        ids = ",".join(map(str, expected["prompt"]))
        self.assertEqual(recorded(self, small_model(), "--ids", f"-p={ids}", "--tokens=2"), expected)
        self.assertIn('"<s> caf\u00e9\\u000d\\n\\u001b</s>"', verify(self, small_model(), expected).stdout)

    def test_a_chat_turn_with_a_real_tokenizer(self):
        model = smollm2("q8_0", layers=4, vocabulary=2048)
        report = verify(self, model, recorded(self, model, "--chat", "-p", "Hi", "-n", 1)).stdout
        self.assertIn(r'"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"', report)

    def test_steps_on_both_sides_of_a_batchs_end(self):
        for length in (510, 513):
            receipt = recorded(self, small_model(), "--ids", "-p", tokens(1, length), "-n", 6, "--temp", 2)
            self.assert_passes(verify(self, small_model(), receipt))
        receipt["steps"][-1]["token"] ^= 1
        self.assert_differs(verify(self, small_model(), sealed(receipt)), "token 6 of 6")

    def test_settings_adapters_and_recurrent_models(self):
        adapter = ["--lora", tiny_adapter("1b")]
        for model, shared, flags in (
            (tiny_model("qwen35", "f16"), [], ["--cache-type-k", "q8_0", "--cache-type-v", "q4_0"]),
            (tiny_model("30b", "q4_k_m", layers=1), [], ["--cpu-moe", "--flash-attn", "off"]),
            (tiny_model("1b", "q8_0"), adapter, []),
        ):
            with self.subTest(model.name):
                receipt = recorded(self, model, "-p", "a", "-n", 6, *shared, *flags)
                self.assert_passes(verify(self, model, receipt, *shared))
        self.assertEqual(receipt["adapters"][0]["sha256"], sha256(adapter[1]))
        self.assert_differs(
            verify(self, model, receipt, "--lora", tiny_adapter("8b")), "not the recorded adapter"
        )
        self.assert_differs(verify(self, model, sealed({**receipt, "adapters": []})), "token 1 of 6")

    def test_a_split_model(self):
        folder = scratch(self)
        succeed(
            [HOST / "bin" / "llama-gguf-split", "--split-max-tensors", 5, small_model(), folder / "a model"]
        )
        parts = sorted(folder.iterdir())
        receipt = recorded(self, parts[0], "-p", "a", "-n", 2)
        self.assertEqual([file["sha256"] for file in receipt["model"]], list(map(sha256, parts)))
        self.assertGreater(len(parts), 2)
        self.assert_passes(verify(self, parts[0], receipt))
        self.assert_differs(verify(self, small_model(), receipt), f"number of files is 1, not {len(parts)}")
        self.assert_refused(verify(self, parts[1], receipt), "give its part 00001")
        parts[-1].write_bytes(parts[-1].read_bytes()[:-4] + b"edit")
        self.assert_differs(verify(self, parts[0], receipt), f"{parts[-1].name} is not the recorded model")
        parts[1].unlink()
        self.assert_refused(verify(self, parts[0], receipt), f"{parts[1].name}: No such file")


class Output(Receipts):
    def setUp(self):
        self.folder = scratch(self)
        self.path = self.folder / "receipt.json"

    def record(self, path, *flags):
        return record(small_model(), path, "-p", "a", "-n", 2, *flags)

    def in_shell(self, script):
        words = [LOCKSTEP, "record", "--host", HOST, small_model(), self.path, "-p", "a", "-n", 20, "--force"]
        return run(["sh", "-c", script, "sh", *words])

    def test_only_a_receipt_is_replaced_and_only_when_forced(self):
        self.path.write_bytes(GOLDEN.read_bytes())
        self.assert_refused(self.record(self.path), "exists.*--force")
        self.assert_refused(self.record(self.path, "--force", "--cache-type-k", "none"), "not a cache type")
        self.assertEqual(self.path.read_bytes(), GOLDEN.read_bytes())
        self.assertEqual(self.in_shell('umask 027; "$@"').returncode, 0)
        self.assertEqual(len(json.loads(self.path.read_text())["steps"]), 20)
        self.assertEqual(
            (os.listdir(self.folder), self.path.stat().st_mode & 0o777), ([self.path.name], 0o640)
        )
        one_line = json.dumps(golden()).encode() + b"\n"
        for content in (
            b'{"tokens": [1, 2]}\n{"tokens": [3]}\n',
            b'{"format": "another"}',
            b"{}",
            one_line * 2,
            one_line + b"\0more",
            one_line + b" " * (32 << 20) + b"more",
            b"GGUF",
            b"\xef\xbb\xbfA prompt",
        ):
            self.path.write_bytes(content)
            self.assert_refused(self.record(self.path, "--force"), "not a receipt")
            self.assertTrue(self.path.read_bytes() == content)
        for content in (b"", b"\xef\xbb\xbf\r\n" + one_line, b'{"version": 9, "format": "lockstep-receipt"}'):
            self.path.write_bytes(content)
            self.assertEqual(self.record(self.path, "--force").returncode, 0)
        (self.folder / "link").symlink_to(self.folder / "elsewhere")
        for path in (self.folder, self.folder / "link", "-", f"{self.folder}/new/"):
            self.assert_refused(self.record(path, "--force"), "must be a regular file")
        self.assert_refused(
            self.record(self.folder / "absent" / "r.json"), "cannot write the receipt .*No such file"
        )

    def test_a_file_that_cannot_be_read_is_not_replaced(self):
        self.path.write_text("precious")
        self.path.chmod(0)
        drop = "setpriv --bounding-set -dac_override,-dac_read_search" if os.geteuid() == 0 else ""
        if run(["sh", "-c", f'{drop} test ! -r "$0"', self.path]).returncode != 0:
            self.skipTest("this user reads every file")
        self.assert_refused(self.in_shell(f'{drop} "$@"'), "cannot read .*Permission denied")

    def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_receipt(self):
        os.mkfifo(self.folder / "prompt")
        # The prompt is opened after the check of the output.
        script = '"$@" & { echo precious > "$0/receipt.json"; echo a; } > "$0/prompt"; wait $!'
        words = [
            LOCKSTEP,
            "record",
            "--host",
            HOST,
            small_model(),
            self.path,
            "-f",
            self.folder / "prompt",
            "-n",
            2,
        ]
        for force in ([], ["--force"]):
            result = run(["sh", "-c", script, self.folder, *words, *force])
            self.assert_refused(result, "File exists. It is kept as")
            self.assertEqual(self.path.read_text(), "precious\n")
            (kept,) = self.folder.glob("lockstep-receipt-*")
            self.assert_passes(verify(self, small_model(), kept.read_bytes()))
            kept.unlink()
            self.path.unlink()

    def test_a_failed_write_leaves_the_old_receipt(self):
        old = GOLDEN.read_text()
        self.path.write_text(old)
        self.assert_refused(self.in_shell('trap "" XFSZ; ulimit -f 1; "$@"'), "File too large")
        self.assertEqual((os.listdir(self.folder), self.path.read_text()), ([self.path.name], old))

    def test_the_receipt_outlives_the_texts_reader(self):
        self.assertIn("the receipt is written", self.in_shell('"$@" | true').stderr)
        self.assertEqual(len(json.loads(self.path.read_text())["steps"]), 20)

    def test_bad_input_writes_nothing(self):
        for flags, cause in (
            ([], "needs one prompt"),
            (["-p", "a", "-f", GOLDEN], "needs one prompt"),
            (["-f", "absent.txt"], "the prompt absent.txt: No such file"),
            (["-f", "-"], "the prompt is empty"),
            (["-p", os.fsdecode(b"caf\xe9")], "not UTF-8"),
            (["-p", "1 2", "--ids"], r"as in \[1, 2, 3\]: it is not valid JSON"),
            (["-p", "1, 1024", "--ids"], "prompt token 2 is 1024"),
            (["-p", "1", "--ids", "--chat"], "does not go with --ids"),
            (["-p", "a", "--chat"], "no chat template"),
            (["-p", "a", "-n", 0], "-n takes a whole number from 1 to 65536"),
            (["-p", "1", "--ids", "-n", 9, "--context", 9], "need a context of 10; raise --context"),
            (["-p", "a", "-fa", "on"], "record has no option -fa"),
            (["-p"], "-p needs a value"),
            (["-p", "a", "--seed", 3], "--seed has no effect on greedy"),
            (["-p", "a", "--temp", "0,8"], "--temp takes 0, or a number"),
            (["-p", "a", "--temp", "nan"], "--temp takes 0, or a number"),
            (["-p", "a", "--temp", 1, "--top-p", 0], "--top-p takes a number from 0.001 to 1,"),
            (["-p", "a", "--device", "CPU"], "CPU is not a Lockstep device"),
        ):
            with self.subTest(cause):
                self.assert_refused(record(small_model(), self.path, *flags), cause)
        self.assert_refused(
            record(small_model(), self.path, "-p", "a", BATCH_INVARIANT=0), "BATCH_INVARIANT is off"
        )
        self.assertEqual(os.listdir(self.folder), [])
