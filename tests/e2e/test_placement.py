"""Wherever layers, their parts and their caches lie, the logits have the bits of a full offload."""

import random
import re
import unittest

import support
from support import HOST, LOCKSTEP, PLUGIN, needs_gpu, newest_host, tiny_model, warnings

from placing import LAZY_CARD, draw, place
from probing import ON_REFERENCE

# Dense, with experts, hybrid, with latent attention, and with a cache that layers share.
SHAPES = ("1b", "30b", "qwen35", "deepseek", "e4b")
NEWEST_SHAPES = ("deepseek32", "deepseek4")
HAVE_EXPERTS = ("30b", "deepseek", *NEWEST_SHAPES)
SETTINGS = ("", "cache=q8_0", "flash=0")  # these change the bits, so each has a hash of its own
STREAMED = "layers=0 ubatch=16"


class Drawn(unittest.TestCase):
    on_gpu = False
    draws = 3

    def assert_one_hash(self, prefix, shapes, has_expert_cache):
        seen = {"on_card": 0, "streamed": 0, "in_host_memory": 0}
        for shape in shapes:
            generator = random.Random(f"{shape} {has_expert_cache}")
            for setting in SETTINGS:
                caches = has_expert_cache and shape in HAVE_EXPERTS
                placements = [setting, *(f"{setting} {draw(generator, caches)}" for _ in range(self.draws))]
                env = {"LOCKSTEP_STREAM_FROM": generator.choice((1, 4, 12))}
                model = tiny_model(shape, "q8_0")
                results, log = place(model, placements, "--host", prefix, on_gpu=self.on_gpu, env=env)
                self.assertEqual(warnings(log), [])
                for placement, result in zip(placements, results):
                    with self.subTest(shape, placement=placement, **env):
                        self.assertEqual(result["hash"], results[0]["hash"])
                        # llama.cpp pins one copy to its CPU under --no-kv-offload without flash attention.
                        pinned = "CONT" if {"flash=0", "kv_offload=0"} <= set(placement.split()) else ""
                        self.assertIn(result["strays"], ("", pinned))
                    seen = {name: count + result[name] for name, count in seen.items()}
        self.assertNotIn(0, seen.values(), seen)

    def test_build_9222_gives_one_hash(self):
        self.assert_one_hash(HOST, SHAPES, False)

    def test_the_newest_host_gives_one_hash(self):
        self.assert_one_hash(newest_host(), SHAPES + NEWEST_SHAPES, True)


@needs_gpu
class OnGpu(Drawn):
    on_gpu = True
    draws = 8


class Routes(unittest.TestCase):
    def test_the_threshold_divides_the_batches_between_cpu_and_card(self):
        """The batches have 53, 5, 1, 1 and 1 tokens. By default nothing streams to a stand-in."""
        for narrowest, batches in ((0, 0), (54, 0), (53, 1), (6, 1), (5, 2), (1, 5)):
            env = {"LOCKSTEP_STREAM_FROM": narrowest}
            (result,), _ = place(tiny_model("1b", "q8_0"), ["layers=2 census=1"], env=env)
            self.assertEqual(result["streamed"], 7 * batches, narrowest)

    def test_experts_stream_by_the_tokens_that_each_gets(self):
        """53 tokens choose 4 of 16 experts, so each gets 13."""
        for narrowest, products in ((13, 3), (14, 0)):
            env = {"LOCKSTEP_STREAM_FROM": narrowest}
            (result,), _ = place(tiny_model("30b", "q8_0"), [r"move=blk\.0\..*exps=CPU census=1"], env=env)
            self.assertEqual(result["streamed"], products)

    def test_the_expert_cache_gives_the_cpu_its_share(self):
        cached = "move=exps=CPU expert_cache=3 ubatch=1 census=1"
        placements = ["", f"{cached} cpu_percent=0", f"{cached} cpu_percent=50"]
        (whole, uploaded, shared), _ = place(tiny_model("30b", "q8_0"), placements, "--host", newest_host())
        self.assertEqual({uploaded["hash"], shared["hash"]}, {whole["hash"]})
        self.assertEqual(uploaded["in_host_memory"], 0)
        self.assertGreater(shared["in_host_memory"], 0)

    def test_an_adapter_follows_its_layers(self):
        placements = ["", STREAMED, "layers=2 kv_offload=0", "move=ffn_=CPU ubatch=7"]
        results, _ = place(tiny_model("1b", "q8_0"), placements, "--lora", support.tiny_adapter("1b"))
        self.assertEqual(len({result["hash"] for result in results}), 1)

    def test_a_context_on_the_hosts_cpu_is_left_alone(self):
        (ours, theirs), _ = place(tiny_model("1b", "f32"), ["", "devices=CPU census=1"])
        self.assertEqual(theirs["in_host_memory"], 0)
        self.assertNotEqual(theirs["hash"], ours["hash"])

    def test_no_op_offload_keeps_even_a_lone_convolution_off_the_hosts_cpu(self):
        placements = ["", "move=ssm_conv=CPU op_offload=0 census=1"]
        (whole, moved), _ = place(tiny_model("qwen35", "q8_0"), placements)
        self.assertEqual((moved["hash"], moved["strays"]), (whole["hash"], ""))

    def test_dry_runs_keep_the_fused_ops_wherever_a_layers_weights_lie(self):
        placements = ["", "layers=0 move=blk=LOCKSTEP0 sequences=4", "move=blk=CPU kv_offload=0"]
        placements += ["layers=0 sequences=32 ubatch=64", "devices=LOCKSTEP0,LOCKSTEP1 move=blk=LOCKSTEP1"]
        for prefix in (HOST, newest_host()):
            results, _ = place(tiny_model("qwen35", "q8_0"), placements, "--host", prefix)
            self.assertEqual([result["hash"] for result in results], [results[0]["hash"]] * len(placements))

    def test_naming_the_accel_device_is_told_to_be_wrong(self):
        model = tiny_model("1b", "q8_0")
        result = support.run([LOCKSTEP, "score", "--host", HOST, "--device", "LOCKSTEP_CPU", model])
        self.assertEqual((result.returncode, "LOCKSTEP_CPU takes no layers" in result.stderr), (2, True))
        argv = [LOCKSTEP, "run", "--host", HOST, "--", "llama-bench", "-m", model, "-dev", "LOCKSTEP_CPU"]
        log = support.succeed([*argv, "-p", 0, "-n", 1, "-r", 1, "-t", 1]).stderr
        self.assertEqual(["takes no layers" in line for line in warnings(log)], [True, True])  # run, plugin

    def test_the_cpu_reads_weights_from_the_mapped_file(self):
        """That holds for LOCKSTEP0 too, where it is the CPU."""
        placements = ["census=2", "layers=0 census=2", "mapped=0 census=2"]
        for prefix in (HOST, newest_host()):
            flags = ("--host", prefix, "--plugin", PLUGIN)
            results, _ = place(tiny_model("1b", "q8_0"), placements, *flags, env={"LOCKSTEP_STREAM_FROM": 0})
            self.assertEqual([result["unmapped"] for result in results], [0, 0, 5 * (2 * 7 + 1)])


class Streaming(unittest.TestCase):
    def test_the_next_weights_are_copied_during_a_product(self):
        for placement, overlaps in ((STREAMED, True), (f"{STREAMED} mapped=0", True), ("", False)):
            _, log = place(tiny_model("1b", "q8_0"), [placement])
            self.assertEqual("lazy card: 0 uploads" not in log, overlaps, placement)

    def test_weights_of_several_chunks_arrive_whole(self):
        results, _ = place(support.smollm2("q8_0", 4), ["", "layers=0 census=1"])
        self.assertEqual(results[1]["hash"], results[0]["hash"])
        self.assertEqual(results[1]["streamed"], 2 * (4 * 7 + 1))

    def test_without_memory_for_it_a_slower_route_gives_the_same_hash(self):
        model = tiny_model("30b", "q8_0")
        (whole,), _ = place(model, [""])
        for lacking, warning in (
            ("pinned", "out of pinned host memory, so .* slower route"),
            ("memory", "out of device memory, so .* slower route"),
            ("all-pinned", "cannot pin .* trying ordinary memory"),
        ):
            placements = [f"{STREAMED} census=1", f"{STREAMED} mapped=0"]
            results, log = place(model, placements, env={"LAZY_CARD_LACKS": lacking})
            self.assertRegex(log, warning)
            self.assertEqual([(each["hash"], each["strays"]) for each in results], [(whole["hash"], "")] * 2)
            self.assertGreater(results[0]["streamed"], 0)


class TooLarge(unittest.TestCase):
    def completion(self, *flags, **env):
        argv = [LOCKSTEP, "run", "--strict", "--host", HOST, "--plugin", LAZY_CARD, "--", "llama-completion"]
        argv += ["-m", tiny_model("8b", "q8_0"), "-p", "ba", "-n", 8, "-c", 256, "-ub", 8, "-t", 1]
        argv += ["-no-cnv", "--temp", 0, "-v", *flags]
        return support.run(argv, {**ON_REFERENCE, "LAZY_CARD_PLUGIN": PLUGIN, **env})

    def test_run_lets_the_host_fit_a_model_and_the_text_stays(self):
        small = {"LAZY_CARD_BYTES": 2 << 20}
        whole, fitted = self.completion(), self.completion(**small)
        self.assertEqual((whole.returncode, fitted.returncode, fitted.stdout), (0, 0, whole.stdout))
        offloaded = [re.findall(r"offloaded (\d)/3 layers", each.stderr)[-1] for each in (whole, fitted)]
        self.assertEqual(offloaded, ["3", "0"])
        self.assertRegex(self.completion("-ngl", "all", **small).stderr, "LOCKSTEP0: cannot allocate .* MiB")
