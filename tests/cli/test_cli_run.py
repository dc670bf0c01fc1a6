"""lockstep run: what it hands a tool, where it finds things, and that the real tools obey."""

import json
import re
import shutil
import unittest

import support

from launching import QUIET, Handed, run, write_echo

DEFAULTS = {
    "LLAMA_ARG_DEVICE": "LOCKSTEP0",
    "LLAMA_ARG_FLASH_ATTN": "on",
    "GGML_DISABLE_VULKAN": "1",
}


class Handover(unittest.TestCase):
    def handed(self, tool, *words, flags=(), **env):
        env = {"GGML_DISABLE_VULKAN": None, "LLAMA_ARG_MODEL": "absent.gguf", **env}
        unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
        command = ["env", *unset, support.LOCKSTEP, "run", "--host", support.HOST, *flags, "--"]
        result = support.run([*command, write_echo(support.scratch(self) / tool), *words], {**QUIET, **env})
        self.assertEqual(result.returncode, 7, result.stderr)
        arguments, variables, _ = json.loads(result.stdout)
        self.assertEqual(variables["GGML_BACKEND_PATH"], str(support.PLUGIN.resolve()))
        self.assertNotIn("LOCKSTEP_LOG", variables)
        self.stderr = result.stderr
        return arguments, {name: variables[name] for name in DEFAULTS if name in variables}

    def test_defaults(self):
        words = ["-m", "a model.gguf", "-p", "--device", "--help"]
        self.assertEqual(self.handed("llama-server", *words), (words, DEFAULTS))
        self.assertEqual(self.stderr, "")

    def test_the_users_flags_and_variables_win(self):
        words = ["--n_gpu_layers", "3", "-fa", "off", "-ngld", "1", "-dev", "Vulkan0"]
        self.assertEqual(self.handed("llama-cli", *words), (words, {}))
        self.assertIn("Vulkan0, is not Lockstep's", self.stderr)
        variables = self.handed("llama-cli", LLAMA_ARG_FLASH_ATTN="off")[1]
        self.assertEqual(variables, {**DEFAULTS, "LLAMA_ARG_FLASH_ATTN": "off"})

    def test_draft_models(self):
        added = ["-devd", "LOCKSTEP0"]
        self.assertEqual(self.handed("llama-server", "-md", "d")[0], ["-md", "d", *added])
        self.assertEqual(self.handed("llama-server", "-md", "d", "-devd", "none")[0][2:], ["-devd", "none"])
        self.assertEqual(self.handed("llama-server", LLAMA_ARG_SPEC_DRAFT_MODEL="d")[0], added)
        self.assertEqual(self.handed("llama-completion", LLAMA_ARG_SPEC_DRAFT_MODEL="d")[0], [])

    def test_llama_bench_gets_flags(self):
        self.assertEqual(self.handed("llama-bench")[0], ["-dev", "LOCKSTEP0", "-ngl", "999", "-fa", "1"])
        own = ["-fa", "0,1", "-ngl", "2", "--device", "none"]
        self.assertEqual(self.handed("llama-bench", *own)[0], own)
        variables = {"LLAMA_ARG_DEVICE": "A,B", "LLAMA_ARG_N_GPU_LAYERS": 5, "LLAMA_ARG_FLASH_ATTN": "off"}
        self.assertEqual(self.handed("llama-bench", **variables)[0], ["-dev", "A/B", "-ngl", "5", "-fa", "0"])

    def test_another_backend_path_is_replaced_aloud(self):
        self.handed("llama-server", GGML_BACKEND_PATH="other.so")
        self.assertIn("replaces other.so", self.stderr)

    def test_the_probe_takes_the_tools_settings(self):
        model = support.tiny_model("1b", "q8_0")
        words = [
            "-ctk",
            "f16",
            "--lora",
            support.tiny_adapter("1b"),
            "--control-vector",
            "x",
            "-ngl",
            9,
            "-cmoe",
        ]
        self.handed("llama-server", *words, flags=["--probe", "--quick"], LLAMA_ARG_MODEL=model)
        self.assertIn("PASS: 18 of 18", self.stderr)
        self.assertIn("does not cover --control-vector", self.stderr)
        self.assertRegex(self.stderr, r"adapter .*lora16.*\nsettings .*GPU layers 9, experts in host memory")
        result = run("--probe", "--quick", "echo", "-m", model, "-dev", "none", "-fa", "off", "-ctk", "q8_0")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertRegex(result.stderr, r"device +CPU.*\nsettings +cache q8_0/f16, flash attention off")

    def test_each_step_outside_the_guarantee_is_told_once(self):
        causes = {
            "--cache-reuse keeps": ["--cache_reuse", 256],
            "flags turn on --cache-reuse": ["--fim-qwen-3b-default", "--no-warmup"],
            "--context-shift rewrites": ["--no-context-shift", "--context-shift"],
            "--grp-attn-n rewrites": ["-gan", 2],
            "--no-host lets": ["--no-host"],
            "placeholders for their probabilities": ["-md", "d", "--spec-type", "draft-simple"],
            "--backend-sampling a seed": ["-bs"],
            "CPU, is not Lockstep's": ["-dev", "LOCKSTEP0,CPU"],
        }
        for cause, words in causes.items():
            with self.subTest(cause):
                self.handed("llama-server", *words)
                self.assertRegex(self.stderr, rf"\Alockstep: warning: .*{cause}.*\. [A-Z].*\.\n\Z")
        self.handed("llama-server", LLAMA_ARG_CACHE_REUSE=1, LLAMA_ARG_NO_HOST=1)
        self.assertEqual(re.findall(r"warning: (\S+)", self.stderr), ["--cache-reuse", "--no-host"])

    def test_harmless_values_draw_no_warning(self):
        words = ["--cache-reuse", 0, "--no-context-shift", "-nkvo", "--spec-type", "none", "-ngl", 3, "-cmoe"]
        words += ["--fit", "on", "-ot", "ffn=CPU", "--no-op-offload"]
        self.handed("llama-server", *words, "-p", "-bs", LLAMA_ARG_CONTEXT_SHIFT=1, LLAMA_ARG_CACHE_REUSE=8)
        self.assertEqual(self.stderr, "")
        self.handed("llama-speculative", "-md", "d")
        self.assertEqual(self.stderr, "")

    def test_llama_bench_is_warned_of_what_it_will_run(self):
        off = ["--no-host", "0,0"]
        self.handed("llama-bench", *off, LLAMA_ARG_CACHE_REUSE=1, LLAMA_ARG_NO_HOST=1)
        self.assertEqual(self.stderr, "")
        self.handed("llama-bench", "-nkvo", "0,1", "-nopo", 1, "--no-host", "0,1", *off)
        warned = re.findall(r"warning: (\S+)", self.stderr)
        self.assertEqual(warned, ["--no-host"])

    def test_the_probe_takes_what_llama_bench_will_run(self):
        words = ["-m", support.tiny_model("1b", "q8_0", layers=1), "-nkvo", 0, "-ngl", 0, "-ngl", 9]
        self.handed("llama-bench", *words, flags=["--probe", "--quick"], LLAMA_ARG_CPU_MOE=1)
        self.assertEqual(re.findall(r"does not cover (\S+)", self.stderr), ["-ngl"])
        self.assertRegex(self.stderr, r"\nsettings .*seed 1, quick\n")

    def test_the_probe_says_that_it_misses_a_cache_in_host_memory(self):
        model = support.tiny_model("1b", "q8_0", layers=1)
        for words, env, expected in (
            ([], {"LLAMA_ARG_KV_OFFLOAD": 0}, ["-nkvo"]),
            ([], {"LLAMA_ARG_NO_KV_OFFLOAD": 1}, ["-nkvo"]),
            (["-nkvo", "-kvo"], {}, []),
        ):
            with self.subTest(words=words, env=env):
                self.handed("llama-server", "-m", model, *words, flags=["--probe", "--quick"], **env)
                self.assertEqual(re.findall(r"does not cover (\S+)", self.stderr), expected)

    def test_an_encoder_gets_the_models_first_device(self):
        for words, env, expected in (
            ([], {}, "LOCKSTEP0"),
            (["-dev", "LOCKSTEP0,CPU"], {}, "LOCKSTEP0"),
            (["-dev", "none"], {}, None),
            ([], {"MTMD_BACKEND_DEVICE": "CUDA1"}, "CUDA1"),
        ):
            with self.subTest(words=words, env=env):
                variables = Handed(self, "llama-server", *words, **env).variables
                self.assertEqual(variables.get("MTMD_BACKEND_DEVICE"), expected)

    def test_refusals(self):
        bench = write_echo(support.scratch(self) / "llama-bench")
        model, cut = support.tiny_model("1b", "q8_0"), bench.with_name("cut.gguf")
        cut.write_bytes(model.read_bytes()[:-9])
        for words, cause in (
            ([bench, "-m", f"{model},absent.gguf"], "absent.gguf: No such file"),
            ([bench, "--model", bench, "-m", model], "not a GGUF file"),
            ([bench, "-m", cut], "cut.gguf: it is truncated"),
            ([], "needs a tool"),
            (["--", "no-such-tool"], "cannot find no-such-tool"),
            (["--", bench.parent], "not an executable file"),
            (["-m", "x", "echo"], "flags go after its name"),
            (["--quick", "echo"], "only with --probe"),
            (["--plugin", bench, "echo"], "could not load the plugin"),
            (["--probe", "echo", "-hf", "a/b"], "needs a local model"),
            (["--probe", "echo", "-m", "absent.gguf"], "absent.gguf: No such file"),
            (["--probe", bench, "-m", model, "-m", model], "several values for -m"),
        ):
            with self.subTest(cause):
                result = run(*words)
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertIn(cause, result.stderr)

    def test_a_device_that_does_not_load_stops_the_tool(self):
        result = run("echo", "started", LOCKSTEP_DEVICE="cuda", CUDA_VISIBLE_DEVICES="-1", LOCKSTEP_TYPO=1)
        self.assertEqual((result.returncode, result.stdout), (2, ""))
        self.assertIn("echo was not started", result.stderr)
        self.assertEqual(result.stderr.count("LOCKSTEP_TYPO is not a knob"), 1)


class Finding(unittest.TestCase):
    """In a checkout of its own. Each host holds a broken library, so the error says which was taken."""

    def setUp(self):
        self.root = support.scratch(self).resolve()
        (self.root / "build").mkdir()
        self.lockstep = shutil.copy(support.LOCKSTEP, self.root / "build")
        (self.root / "build" / support.PLUGIN.name).touch()

    def host(self, name, programs, libraries, tool="llama-server"):
        write_echo(self.root / name / programs / tool)
        (self.root / name / libraries).mkdir(exist_ok=True)
        (self.root / name / libraries / "libllama.so").touch()
        return self.root / name

    def attempt(self, *words, **env):
        result = support.run([self.lockstep, "run", *words], {"PATH": self.root / "nowhere", **env})
        self.assertEqual(result.returncode, 2)
        return result.stderr

    def taken(self, *words, **env):
        return re.search(
            rf"cannot use {re.escape(str(self.root))}/(.*?)/libllama", self.attempt(*words, **env)
        )[1]

    def test_the_order_of_the_search(self):
        plain = write_echo(self.root / "scripts" / "plain")
        self.assertIn("give --host PREFIX or set LOCKSTEP_HOST", self.attempt(plain))
        self.host(".local/host", "bin", "lib")
        self.assertEqual(self.taken("llama-server"), ".local/host/lib")
        env = {"PATH": self.host("on path", "bin", "lib64") / "bin"}
        self.assertEqual(self.taken(plain, **env), "on path/lib64")
        tool = self.host("source", "build/bin", "build/bin", "llama-cli") / "build/bin/llama-cli"
        (self.root / "link").symlink_to(tool)
        self.assertEqual(self.taken(self.root / "link", **env), "source/build/bin")
        env["LOCKSTEP_HOST"] = self.host("variable", "bin", "lib")
        self.assertEqual(self.taken(tool, **env), "variable/lib")
        for named in ("source", "source/build", "source/build/bin"):
            self.assertEqual(self.taken("--host", self.root / named, "llama-cli", **env), "source/build/bin")

    def test_a_missing_plugin(self):
        (self.root / "build" / support.PLUGIN.name).unlink()
        self.assertIn(
            "there is no libggml-lockstep.so in", self.attempt("--host", support.HOST, "llama-server")
        )


class RealTools(unittest.TestCase):
    def output(self, tool, *words, flags=(), **env):
        if not (support.HOST / "bin" / tool).is_file():
            self.skipTest(f"this llama.cpp has no {tool}")
        result = run(*flags, "--", tool, "-m", support.tiny_model("1b", "q8_0"), *words, **env)
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])
        return result

    def completion(self, *words, **options):
        return self.output(
            "llama-completion", "-p", "ba", "-n", 2, "-c", 256, "-no-cnv", "-v", *words, **options
        )

    def test_completion_lands_on_the_device(self):
        log = self.completion().stderr
        self.assertIn("offloaded 3/3 layers", log)
        self.assertRegex(log, r"LOCKSTEP0 KV buffer size")
        self.assertRegex(log, r"flash_attn += enabled")
        self.assertNotRegex(log, r"ggml_vulkan|will be overwritten")

    def test_completion_obeys_the_user(self):
        log = self.completion("-ngl", 1, "--fit", "off", LLAMA_ARG_FLASH_ATTN="off").stderr
        self.assertIn("offloaded 1/3 layers", log)
        self.assertRegex(log, r"flash_attn += disabled")
        self.assertNotIn("fitting params", log)
        self.assertNotIn("will be overwritten", log)

    def test_the_plugin_says_things_once(self):
        for flags in ([], ["--probe", "--quick"]):
            log = self.completion(flags=flags, BATCH_INVARIANT="maybe", LOCKSTEP_TYPO=1).stderr
            self.assertEqual(log.count('BATCH_INVARIANT="maybe" is not valid'), 1)
            self.assertEqual(log.count("LOCKSTEP_TYPO is not a knob"), 1)

    def test_bench(self):
        (row,) = json.loads(self.output("llama-bench", "-p", 0, "-n", 2, "-r", 1, "-o", "json").stdout)
        self.assertEqual((row["devices"], row["n_gpu_layers"], row["flash_attn"]), ("LOCKSTEP0", 999, True))

    def test_the_draft_model_lands_on_the_device(self):
        draft = ["-md", support.tiny_model("1b", "q4_k_m"), "--spec-type", "draft-simple", "--fit", "off"]
        log = self.output("llama-speculative-simple", *draft, "-p", "ba", "-n", 2, "-c", 256, "-v").stderr
        self.assertEqual(len(re.findall(r"using device LOCKSTEP0", log)), 2)
        self.assertEqual(log.count("offloaded 3/3 layers"), 2)
