"""Planted faults: each must turn the probe or a receipt red, and the report must name the place.

The faults come from a libllama.so that stands in front of the real one and obeys FAULT_ variables.
"""

import hashlib
import itertools
import json
import math
import struct
import tempfile
import unittest
from pathlib import Path

import support

from receipts import record, recorded, verify

FAULTY_HOST = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <llama.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
static bool fault(const char *kind) { return getenv("FAULT") && strcmp(getenv("FAULT"), kind) == 0; }
static int number(const char *name) { return getenv(name) ? atoi(getenv(name)) : -1; }

static struct llama_batch batch;
static ggml_backend_sched_eval_callback observer;
static bool observed;

/* Where to spoil a node: in one token's part of a lone sequence's batch of one size, or in one stream's. */
static long target(const struct ggml_tensor *node) {
    if (!getenv("FAULT_NODE") || strcmp(node->name, getenv("FAULT_NODE")) != 0 ||
        strcmp(ggml_op_desc(node), getenv("FAULT_OP")) != 0) return -1;
    if (number("FAULT_STREAM") >= 0)
        return node->ne[3] == 4 ? number("FAULT_STREAM") * (long)node->nb[3] : -1;
    const int row = number("FAULT_POSITION") - batch.pos[0];
    if (batch.n_tokens != number("FAULT_BATCH") || row < 0 || row >= batch.n_tokens) return -1;
    if (batch.seq_id[0][0] != batch.seq_id[batch.n_tokens - 1][0]) return -1;
    if (fault("no-outputs") && batch.logits[0]) return -1;
    if (node->op == GGML_OP_SET_ROWS) return number("FAULT_POSITION") * node->nb[1];
    if (node->op == GGML_OP_SOFT_MAX) return row * node->nb[1];
    return row * (ggml_nbytes(node) / batch.n_tokens);
}

static bool logs_cells(const struct ggml_tensor *node) {
    return fault("log") && node->op == GGML_OP_SET_ROWS && strncmp(node->name, "cache_k_l0", 10) == 0;
}

static bool intercept(struct ggml_tensor *node, bool ask, void *data) {
    if (ask) {
        observed = observer && observer(node, true, data);
        return observed || target(node) >= 0 || logs_cells(node);
    }
    if (logs_cells(node)) {
        int64_t cells[512];
        ggml_backend_tensor_get(node->src[1], cells, 0, ggml_nbytes(node->src[1]));
        fprintf(stderr, "@cells");
        for (int i = 0; i < node->src[1]->ne[0]; i++) fprintf(stderr, " %ld", (long)cells[i]);
        fprintf(stderr, "\n");
    }
    const bool hidden = (fault("fused") && observed) || (fault("shy") && observer);
    if (target(node) >= 0 && !hidden) {
        const float spoiled = 3.1f;
        ggml_backend_tensor_set(node, &spoiled, target(node), sizeof spoiled);
    }
    return !observed || observer(node, false, data);
}

/* With no ACCEL device and no offload, a layer in host memory is left to the host's CPU. */
static bool hides_accel;
enum ggml_backend_dev_type ggml_backend_dev_type(ggml_backend_dev_t device) {
    const enum ggml_backend_dev_type type = REAL(ggml_backend_dev_type)(device);
    return hides_accel && type == GGML_BACKEND_DEVICE_TYPE_ACCEL ? GGML_BACKEND_DEVICE_TYPE_IGPU : type;
}

struct llama_context *llama_init_from_model(struct llama_model *model, struct llama_context_params params) {
    observer = params.cb_eval;
    params.cb_eval = intercept;
    if (fault("log"))
        fprintf(stderr, "@context %d %d %d\n", params.n_ubatch, params.n_seq_max, params.kv_unified);
    params.op_offload = !fault("one-layer");
    hides_accel = fault("one-layer");
    struct llama_context *context = REAL(llama_init_from_model)(model, params);
    hides_accel = false;
    return context;
}

int32_t llama_decode(struct llama_context *context, struct llama_batch next) {
    batch = next;
    if (fault("log")) {
        fprintf(stderr, "@batch");
        for (int i = 0; i < batch.n_tokens; i++) fprintf(stderr, " %d", batch.seq_id[i][0]);
        int outputs[2] = {0, 0}; /* in the first ubatch of 48, and behind it */
        for (int i = 0; i < batch.n_tokens; i++) outputs[i >= 48] += batch.logits[i];
        fprintf(stderr, "\n@outputs %d %d\n", outputs[0], outputs[1]);
    }
    return REAL(llama_decode)(context, batch);
}

float *llama_get_logits_ith(struct llama_context *context, int32_t row) {
    float *logits = REAL(llama_get_logits_ith)(context, row);
    const int count = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    if (fault("nan") || (fault("nan-in-blocks") && batch.n_tokens == 9)) logits[7] = NAN;
    if (fault("last-bit") && batch.n_tokens == 37 && row == 36) *(char *)&logits[count - 1] ^= 1;
    if (fault("ending") && batch.pos[row] == 4) logits[2] = 1e9f;
    if (fault("crash")) abort();
    for (int i = 0; i < count && (fault("flat") || fault("stuck")); i++) logits[i] = fault("flat") ? 0 : i;
    return logits;
}

size_t llama_state_seq_get_data(struct llama_context *context, uint8_t *bytes, size_t size, llama_seq_id id) {
    const size_t written = REAL(llama_state_seq_get_data)(context, bytes, size, id);
    if (fault("saved-state")) bytes[written - 1] ^= 0x80;
    return written;
}

bool llama_memory_seq_rm(llama_memory_t memory, llama_seq_id id, llama_pos from, llama_pos to) {
    return !(fault("no-rollback") && from > 0) && REAL(llama_memory_seq_rm)(memory, id, from, to);
}

struct llama_model *llama_model_load_from_file(const char *path, struct llama_model_params params) {
    if (fault("one-layer")) params.n_gpu_layers = 2;
    return REAL(llama_model_load_from_file)(path, params);
}

bool llama_model_has_encoder(const struct llama_model *model) {
    return fault("encoder") || REAL(llama_model_has_encoder)(model);
}

/* As if the host had gained a field. */
struct llama_context_params llama_context_default_params(void) {
    struct llama_context_params params = REAL(llama_context_default_params)();
    if (fault("layout")) memmove(&params.n_threads, &params.n_rs_seq, 64);
    return params;
}
"""


class FaultyHost(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(prefix="faulty host ")
        cls.addClassCleanup(folder.cleanup)
        cls.host = Path(folder.name)
        (cls.host / "faulty.c").write_text(FAULTY_HOST)
        library = support.HOST / "lib"
        support.succeed(
            [
                *("cc", "-shared", "-fPIC", "-I", support.HOST / "include", cls.host / "faulty.c"),
                *("-o", cls.host / "libllama.so", "-Wl,--no-as-needed", library / "libllama.so"),
                *(f"-Wl,-rpath,{library}", "-ldl"),
            ]
        )
        cls.model = support.tiny_model("1b", "q8_0")

    def probe(self, *flags, **faults):
        return support.run(
            [support.LOCKSTEP, "probe", "--quick", "--host", self.host, *flags, self.model], faults
        )

    def report(self, status, *flags, **faults):
        result = self.probe("--json", *flags, **faults)
        self.assertEqual(result.returncode, status, result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual(report["pass"], status == 0)
        report["red"] = [row["name"] for row in report["schedules"] if row["result"] == "different"]
        report["by_name"] = {row["name"]: row for row in report["schedules"]}
        return report


def spoil(op, node, batch, position):
    return {"FAULT_OP": op, "FAULT_NODE": node, "FAULT_BATCH": batch, "FAULT_POSITION": position}


class Tracing(FaultyHost):
    def assert_names(self, report, schedule, position, op, tensor):
        found = report["divergence"]
        self.assertEqual((found["found"], found["schedule"], found["position"]), ("op", schedule, position))
        self.assertEqual((found["node"]["op"], found["node"]["tensor"]), (op, tensor))

    def test_a_matmul_in_the_middle_of_a_block(self):
        result = self.probe(**spoil("MUL_MAT", "ffn_up-0", 9, 13))
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertRegex(result.stdout, r"\nblocks-9 +50 +37 +\S+ +different\n")
        self.assertIn(
            'first divergence: blocks-9, position 13: MUL_MAT "ffn_up-0" [512, 9, 1, 1]', result.stdout
        )
        self.assertIn("FAIL: 1 of 18", result.stdout)

    def test_a_token_that_has_no_logits(self):
        report = self.report(1, **spoil("ROPE", "Kcur-1", 23, 30))
        self.assertEqual(report["red"], ["blocks-23-last"])
        self.assert_names(report, "blocks-23-last", 30, "ROPE", "Kcur-1")

    def test_a_token_in_a_ubatch_that_has_no_logits(self):
        report = self.report(1, FAULT="no-outputs", **spoil("ROPE", "Kcur-0", 50, 0))
        self.assertEqual(report["red"], ["prefill-ubatch-last"])
        self.assert_names(report, "prefill-ubatch-last", 0, "ROPE", "Kcur-0")

    def test_behind_a_prefix(self):
        report = self.report(1, "--depth", 40, **spoil("ADD", "l_out-1", 2, 47))
        self.assertEqual(report["by_name"]["blocks-2"]["differing"], 1)
        self.assert_names(report, "blocks-2", 47, "ADD", "l_out-1")

    def test_a_write_to_the_cache(self):
        report = self.report(1, **spoil("SET_ROWS", "cache_v_l1 (view)", 9, 20))
        self.assert_names(report, "blocks-9", 20, "SET_ROWS", "cache_v_l1 (view)")

    def test_attention_weights_without_flash_attention(self):
        report = self.report(1, "--flash-attn", "off", **spoil("SOFT_MAX", "kq_soft_max-1", 5, 3))
        self.assert_names(report, "draw-1", 3, "SOFT_MAX", "kq_soft_max-1")

    def test_only_the_probed_stream_counts(self):
        attention = {"FAULT_OP": "FLASH_ATTN_EXT", "FAULT_NODE": "__fattn__-1"}
        report = self.report(1, FAULT_STREAM=1, **attention)
        self.assertEqual(report["red"], ["neighbours-separate"])
        self.assert_names(report, "neighbours-separate", 0, "FLASH_ATTN_EXT", "__fattn__-1")
        self.assertEqual(self.report(0, FAULT_STREAM=2, **attention)["red"], [])

    def test_a_fault_that_needs_fusion_is_placed_in_its_layer(self):
        found = self.report(1, FAULT="fused", **spoil("MUL_MAT", "ffn_up-1", 9, 13))["divergence"]
        self.assertEqual(
            (found["found"], found["position"], found["node"]["tensor"]), ("layer", 13, "l_out-1")
        )

    def test_a_fault_that_no_replay_shows_still_fails(self):
        found = self.report(1, FAULT="shy", **spoil("MUL_MAT", "ffn_up-0", 9, 13))["divergence"]
        self.assertEqual(found, {"schedule": "blocks-9", "found": "nothing", "position": 13, "node": None})


class Verdicts(FaultyHost):
    def test_the_last_bit_of_the_last_logit(self):
        report = self.report(1, FAULT="last-bit")
        self.assertEqual(report["red"], ["blocks-37"])
        self.assertEqual(report["by_name"]["blocks-37"]["differing"], 1)
        self.assertTrue(0 < report["by_name"]["blocks-37"]["max_difference"] < 1e-5)

    def test_a_damaged_saved_state(self):
        self.assertEqual(self.report(1, FAULT="saved-state")["red"], ["save-restore"])

    def test_nan_in_one_schedule(self):
        report = self.report(1, FAULT="nan-in-blocks")
        self.assertIsNone(report["by_name"]["blocks-9"]["max_difference"])

    def test_equal_but_meaningless_logits_are_errors(self):
        for fault, cause in (
            ("nan", "NaN"),
            ("flat", "all the same value"),
            ("stuck", "has the same logits"),
        ):
            with self.subTest(fault):
                result = self.probe("--json", FAULT=fault)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)

    def test_a_schedule_that_cannot_run_is_not_called_equal(self):
        result = self.probe("--depth", 3, FAULT="no-rollback")
        self.assertRegex(result.stdout, r"\nwrong-drafts .* skipped \(not applicable: .*cannot remove tokens")
        self.assertIn("PASS: 17 of 18", result.stdout)

    def test_nodes_off_the_device_are_reported(self):
        report = json.loads(self.probe("--json", FAULT="one-layer").stdout)
        strays = {node["op"]: node["tensor"] for node in report["off_device"]}
        self.assertEqual((strays["MUL_MAT"], strays.get("SET_ROWS")), ("Qcur-0", None))

    def test_another_layout_is_refused(self):
        result = self.probe(FAULT="layout")
        self.assertEqual(result.returncode, 2)
        self.assertIn("llama_context_params has another layout (n_threads", result.stderr)

    def test_a_model_with_an_encoder_is_refused_but_is_no_problem_to_the_doctor(self):
        result = self.probe(FAULT="encoder")
        self.assertEqual(result.returncode, 2)
        self.assertIn("has an encoder; this command takes", result.stderr)
        argv = [support.LOCKSTEP, "doctor", "--host", self.host, self.model]
        report = support.succeed(argv, {"FAULT": "encoder", "LOCKSTEP_DEVICE": "reference"}).stdout
        self.assertIn("it loads on LOCKSTEP0. It has an encoder", report)

    def test_run_does_not_start_the_tool(self):
        argv = [
            support.LOCKSTEP,
            "run",
            "--probe",
            "--quick",
            "--host",
            self.host,
            "--",
            "echo",
            "-m",
            self.model,
        ]
        for fault, status, cause in (
            ("last-bit", 1, "probe found a mismatch"),
            ("crash", 2, "check crashed"),
        ):
            with self.subTest(fault):
                result = support.run(argv, {"FAULT": fault})
                self.assertEqual((result.returncode, result.stdout), (status, ""))
                self.assertIn(cause, result.stderr)

    def test_the_schedules_are_what_they_say(self):
        contexts = []
        for line in self.probe(FAULT="log").stderr.splitlines():
            kind, *words = line.split()
            if kind == "@context":
                contexts.append({"kind": tuple(map(int, words)), "@batch": [], "@cells": [], "@outputs": []})
            elif kind in ("@batch", "@cells", "@outputs"):
                contexts[-1][kind].append(list(map(int, words)))
        alone, small, separate, shared = contexts[-4:]
        kinds = [context["kind"] for context in contexts[-4:]]
        self.assertEqual(kinds, [(512, 1, 0), (48, 1, 0), (512, 4, 0), (512, 4, 1)])
        self.assertLessEqual({1, 2, 5, 9, 23, 37, 50}, set(map(len, alone["@batch"])))
        self.assertEqual(list(map(len, small["@cells"])), [48, 2, 48, 2])
        self.assertEqual(small["@outputs"], [[48, 2], [0, 1]])
        for batch in separate["@batch"] + shared["@batch"]:
            self.assertEqual(set(batch), {0, 1, 2, 3})
        rows = zip(sum(shared["@batch"], []), sum(shared["@cells"], []))  # noqa: RUF017
        cells = [cell for sequence, cell in rows if sequence == 1]
        staying, leaving = cells[:50], cells[50:]
        self.assertEqual(staying, sorted(staying))
        self.assertNotEqual(leaving, sorted(leaving))


def drawn(logits, step, seed, temperature, top_k, top_p):
    """The sampler of docs/guide/receipts.md, by sorting."""
    top = max(logits)
    weights = [int(math.exp((logit - top) / temperature) * 2**32) for logit in logits]
    falling = sorted(weights, reverse=True)[: top_k or None]
    totals = list(itertools.accumulate(falling))
    least = next(weight for weight, total in zip(falling, totals) if total >= top_p * totals[-1])
    passed = list(itertools.accumulate(weight * (weight >= least) for weight in weights))
    target = int(hashlib.sha256(f"{seed}:{step}".encode()).hexdigest()[:16], 16) * passed[-1] >> 64
    return next(token for token, total in enumerate(passed) if total > target)


class Receipts(FaultyHost):
    def recorded(self, fault, *flags):
        return recorded(self, self.model, "--ids", "-p", "1,300", *flags, host=self.host, FAULT=fault)

    def test_tokens_and_hashes_of_known_logits(self):
        logits = range(1024)
        digest = hashlib.sha256(struct.pack("<1024f", *logits)).hexdigest()
        for seed, temperature, top_k, top_p in ((0, 100, 0, 1), (2**32 - 1, 37.5, 30, 1), (5, 100, 150, 0.6)):
            flags = ["--seed", seed, "--temp", temperature, "--top-k", top_k, "--top-p", top_p]
            expected = [drawn(logits, step, seed, temperature, top_k, top_p) for step in range(24)]
            self.assertGreater(len(set(expected)), 12)
            steps = self.recorded("stuck", "-n", 24, *flags)["steps"]
            self.assertEqual(steps, [{"token": token, "logits_sha256": digest} for token in expected])

    def test_ties_go_to_the_first_token_and_stay_together_in_top_k(self):
        self.assertEqual(self.recorded("flat", "-n", 1)["steps"][0]["token"], 0)
        steps = self.recorded("flat", "-n", 4, "--temp", 1, "--top-k", 2)["steps"]
        self.assertEqual(
            [step["token"] for step in steps], [drawn([0] * 1024, step, 1, 1, 0, 1) for step in range(4)]
        )

    def test_the_end_of_the_text_is_the_last_step(self):
        receipt = self.recorded("ending", "-n", 9)
        self.assertEqual([step["token"] == 2 for step in receipt["steps"]], [False, False, False, True])
        report = verify(self, self.model, receipt, host=self.host, FAULT="ending").stdout
        self.assertRegex(report, r"\nend +the model ends the text\n.*\nPASS: .* as recorded\n")

    def test_record_decodes_and_verify_prefills(self):
        def batches(result):
            last_context = result.stderr.rpartition("@context")[2]
            return [len(line.split()) - 1 for line in last_context.splitlines() if line.startswith("@batch")]

        path = support.scratch(self) / "receipt.json"
        result = record(self.model, path, "--ids", "-p", "1,300", "-n", 36, host=self.host, FAULT="log")
        self.assertEqual(batches(result), [2] + [1] * 35)
        self.assertEqual(
            batches(verify(self, self.model, path.read_bytes(), host=self.host, FAULT="log")), [37]
        )
        result = verify(self, self.model, path.read_bytes(), host=self.host, FAULT="last-bit")
        self.assertEqual(result.returncode, 1)
        self.assertIn("first token that differs is generated token 36 of 36", result.stdout)
        result = verify(self, self.model, path.read_bytes(), host=self.host, FAULT="one-layer")
        self.assertEqual(result.returncode, 2)
        self.assertIn("runs off the device", result.stderr)

    def test_no_receipt_is_written_that_could_not_be_checked(self):
        path = support.scratch(self) / "receipt.json"
        for fault, cause in (("nan", "hold NaN"), ("one-layer", "runs off the device")):
            result = record(self.model, path, "-p", "a", host=self.host, FAULT=fault)
            self.assertEqual((result.returncode, path.exists()), (2, False))
            self.assertIn(cause, result.stderr)

    def test_the_doctor_finds_another_layout(self):
        result = support.run([support.LOCKSTEP, "doctor", "--host", self.host], {"FAULT": "layout"})
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, r"(?s)\ncommands +PROBLEM: .*another layout.*TO DO: .*self-check")
