"""Whole models in unmodified llama.cpp, on the GPU where there is one and else on the reference device."""

import unittest

import support
from support import HOST, LOCKSTEP, PEER, needs_gpu, needs_peer, smollm2, succeed, tiny_model

from probing import ON_GPU, ON_REFERENCE, faults, probe, scheduled_nodes
from toolkit.models.quants import COMMON_QUANTS

DENSE = ("8b", "1b", "qwen2", "qwen3")


def complete(model, *flags, env=None):
    argv = [LOCKSTEP, "run", "--host", HOST, "--", "llama-completion", "-m", model, "-c", 256, "--temp", 0]
    return succeed([*argv, *flags], env)


class Text(unittest.TestCase):
    def test_smollm2_answers_a_question(self):
        question = "What is the capital of France?"
        result = complete(smollm2("q4_k_m"), "--single-turn", "-p", question, "-n", 12, "--no-warmup")
        self.assertIn("The capital of France is Paris", result.stdout)
        self.assertEqual(support.warnings(result.stderr), [])


class Placement(unittest.TestCase):
    def nodes_elsewhere(self, shape, *flags):
        """Op and name of the nodes that ggml's scheduler gave to another backend, in any graph."""
        flags = ["-p", "Hello there " * 12, "-n", 2, "--verbose", *flags]
        log = complete(tiny_model(shape, "q4_k_m"), *flags, env={"GGML_SCHED_DEBUG": 2}).stderr
        nodes = scheduled_nodes(log)
        self.assertIn(("MUL_MAT", "LOCKS"), {(op, backend) for op, _, backend in nodes})
        return {(op, name) for op, name, backend in nodes if backend != "LOCKS"}

    def test_no_node_is_left_to_the_hosts_cpu_backend(self):
        for shape in DENSE:
            with self.subTest(shape):
                self.assertEqual(self.nodes_elsewhere(shape), set())

    def test_attention_that_is_declined_is_noticed(self):
        nodes = self.nodes_elsewhere("1b", "-ctk", "iq4_nl", "-ctv", "iq4_nl")
        self.assertIn("FLASH_ATTN", {op for op, _ in nodes})


class Probe(unittest.TestCase):
    @needs_peer
    def test_stock_cuda_breaks_the_guarantee(self):
        report = probe(tiny_model("8b", "q4_k_m"), "--plugin", PEER, "--device", "CUDA0")
        self.assertEqual((report["device"], report["pass"]), ("CUDA0", False))
        self.assertNotEqual(faults(report), [])


class HashTest(unittest.TestCase):
    def assert_one_hash(self, model, *environments):
        reports = [probe(model, env=env) for env in environments]
        for env, report in zip(environments, reports):
            self.assertEqual((faults(report), report["hash"]), ([], reports[0]["hash"]), env)
        return reports


class ReferenceHash(HashTest):
    def assert_no_effect(self, knob, *values):
        environments = [{**ON_REFERENCE, knob: value} for value in values]
        return self.assert_one_hash(tiny_model("qwen3", "q4_k_m", layers=1), *environments)

    def test_threads_do_not_change_it(self):
        for count, report in enumerate(self.assert_no_effect("LOCKSTEP_THREADS", 1, 2, 3), 1):
            self.assertIn(f" {count} thread", report["description"])

    def test_fusion_does_not_change_it(self):
        self.assert_no_effect("LOCKSTEP_FUSION", 1, 0)

    def test_other_weights_do(self):
        hashes = {probe(tiny_model("1b", quant), env=ON_REFERENCE)["hash"] for quant in ("q4_0", "q5_0")}
        self.assertEqual(len(hashes), 2)


@needs_gpu
class GpuHash(HashTest):
    def test_graphs_pdl_and_fusion_do_not_change_it(self):
        knobs = ("LOCKSTEP_GRAPHS", "LOCKSTEP_OVERLAP", "LOCKSTEP_FUSION")
        self.assert_one_hash(tiny_model("8b", "q4_k_m"), ON_GPU, *({**ON_GPU, knob: 0} for knob in knobs))

    def test_it_is_the_reference_devices(self):
        for index, quant in enumerate(COMMON_QUANTS):
            shape = DENSE[(index + 1) % len(DENSE)]
            with self.subTest(shape=shape, quant=quant):
                self.assert_one_hash(tiny_model(shape, quant), ON_GPU, ON_REFERENCE)
