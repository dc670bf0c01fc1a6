"""The loader in python/ puts llama-cpp-python on the plugin, or raises."""

import shutil
import sys
import unittest

import support

FOLDER = support.ROOT / "python"
OPEN = """
import ast, sys, lockstep_llama
try:
    lockstep_llama.open_model(sys.argv[1], verbose=False, **ast.literal_eval(sys.argv[2]))
    print("opened")
except lockstep_llama.LockstepError as error:
    print(error)
"""


class Loader(unittest.TestCase):
    def setUp(self):
        self.packages = support.newest_host()
        self.model = support.tiny_model("8b", "q4_k_m")

    def python(self, *words, **env):
        paths = {"PYTHONPATH": f"{FOLDER}:{self.packages}", "PYTHONDONTWRITEBYTECODE": 1}
        return support.run([sys.executable, *words], {**paths, **env})

    def outcome(self, settings, **env):
        result = self.python("-c", OPEN, self.model, repr(settings), **env)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout.strip()

    def test_the_example_finds_the_same_logits(self):
        result = self.python(FOLDER / "example.py", self.model, support.PLUGIN)
        self.assertRegex(result.stdout, r"^\d\d+ tokens: the same logits\n", result.stderr)
        self.assertEqual(result.returncode, 0)

    def test_the_example_would_find_those_of_the_cpu_to_differ(self):
        unloaded = "import example, llama_cpp, sys\n"
        unloaded += (
            "example.open_model = lambda path, _, **more: llama_cpp.Llama(path, flash_attn=True, **more)\n"
        )
        result = self.python("-c", unloaded + "example.main(sys.argv[1], '')", self.model)
        self.assertRegex(result.stdout, "other logits", result.stderr)

    def test_the_variable_names_the_plugin(self):
        self.assertEqual(self.outcome({}, GGML_BACKEND_PATH=support.PLUGIN), "opened")

    def test_a_quiet_model_keeps_the_plugins_warnings(self):
        iq4_nl = 20  # a type of cache that attention declines
        settings = repr({"type_k": iq4_nl, "type_v": iq4_nl})
        result = self.python("-c", OPEN, self.model, settings, GGML_BACKEND_PATH=support.PLUGIN)
        self.assertIn("lockstep: warning: declined FLASH_ATTN_EXT", result.stderr)
        self.assertNotIn("llama_model_loader", result.stderr)

    def test_it_raises_unless_the_plugin_is_selected(self):
        plugin = {"plugin": str(support.PLUGIN)}
        alone = shutil.copytree(FOLDER, support.scratch(self) / "python")  # with no build beside it
        for settings, env, cause in (
            ({}, {"PYTHONPATH": f"{alone}:{self.packages}"}, "give the path"),
            ({"plugin": str(support.scratch(self))}, {}, "is not a file"),
            ({"plugin": str(self.model)}, {}, "is not the plugin"),
            (plugin, {"LOCKSTEP_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "offers no device"),
            ({**plugin, "offload_kqv": False}, {}, "offload_kqv=False hands work"),
            ({**plugin, "split_mode": 0, "main_gpu": -1}, {}, "chose no device"),
        ):
            with self.subTest(cause):
                self.assertIn(cause, self.outcome(settings, **env))

    def test_it_raises_when_another_backend_offers_a_gpu(self):
        rival = shutil.copy(support.PLUGIN, support.scratch(self))
        script = "import lockstep_llama.loader as loader, os, sys\nloader.load_plugin(sys.argv[1])\n"
        script += "loader._call('ggml_backend_load', None, os.fsencode(sys.argv[2]))\nloader.load_plugin()"
        result = self.python("-c", script, support.PLUGIN, rival)
        self.assertIn("LockstepError: llama.cpp would also use", result.stderr)
