"""The wheel, in a fresh virtual environment, used from outside the checkout."""

import json
import os
import re
import shutil
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path

from support import BUILD, HOST, LOCKSTEP, ROOT, newest_host, run, scratch, smollm2, succeed, tiny_model

from toolkit.process import describe

WITH_TOOLS = f"{HOST / 'bin'}:{os.environ['PATH']}"
OPEN = "import lockstep_llama, sys; print(lockstep_llama.open_model(sys.argv[1], verbose=False).n_vocab())"


def with_driver(folder):
    """A PATH on which there is an nvidia-smi."""
    (folder / "nvidia-smi").symlink_to(shutil.which("false"))
    return f"{folder}:{os.environ['PATH']}"


@unittest.skipUnless((BUILD / "CMakeCache.txt").is_file(), "no CMake build directory")
class Wheel(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        packages = newest_host()
        directory = tempfile.TemporaryDirectory(prefix="lockstep test ")
        cls.addClassCleanup(directory.cleanup)
        cls.home = Path(directory.name).resolve()
        cls.bin = cls.home / "venv" / "bin"
        succeed([sys.executable, "-m", "venv", "--without-pip", cls.bin.parent])
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
        # The directory is kept, so that a later run compiles only what has changed.
        settings = {"CMAKE_ARGS": "-DLOCKSTEP_CUDA=OFF", "SKBUILD_BUILD_DIR": f"{BUILD}-wheel"}
        # With the main build's compiler and launcher, a compiler cache has the objects already.
        cache = (BUILD / "CMakeCache.txt").read_text()
        for variable, name in (("CC", "COMPILER"), ("CMAKE_C_COMPILER_LAUNCHER", "COMPILER_LAUNCHER")):
            if found := re.search(rf"(?m)^CMAKE_C_{name}:\w+=(.+)", cache):
                settings[variable] = found[1]
        built = run([*pip, "wheel", "--no-deps", "-w", cls.home, ROOT], settings, timeout=1200)
        if "No matching distribution found for scikit-build-core" in built.stderr:
            raise unittest.SkipTest("pip cannot reach its index")
        if built.returncode != 0:
            raise AssertionError(describe(built))
        (cls.wheel,) = cls.home.glob("*.whl")
        succeed([*pip, "--python", cls.bin / "python", "install", "--no-deps", "--no-index", cls.wheel])
        (site,) = cls.bin.parent.glob("lib/python*/site-packages")
        (site / "host.pth").write_text(f"{packages}\n")

    def use(self, program, *words, **env):
        usual = {"PYTHONPATH": "", "LOCKSTEP_DEVICE": "reference"}
        return succeed(["env", "-C", self.home, self.bin / program, *words], {**usual, **env})

    def test_it_holds_the_product_and_its_licences(self):
        with zipfile.ZipFile(self.wheel) as archive:
            names = {name for name in archive.namelist() if not name.endswith("/")}
        version = succeed([LOCKSTEP, "--version"]).stdout.split()[1]
        self.assertTrue(self.wheel.name.startswith(f"lockstep_llama-{version}-py3-none-linux"), self.wheel)
        metadata = {name for name in names if ".dist-info/" in name}
        modules = {str(path.relative_to(ROOT / "python")) for path in ROOT.glob("python/lockstep_llama/*.py")}
        others = ["py.typed", "native/bin/lockstep"]
        others += ["native/lib/lockstep/libggml-lockstep.so", "native/lib/lockstep/without-cuda"]
        self.assertEqual(names - metadata - modules, {f"lockstep_llama/{name}" for name in others})
        self.assertLessEqual(modules, names)
        (native,) = self.bin.parent.glob("lib/*/*/lockstep_llama/native/bin/lockstep")
        shared = succeed(["readelf", "-d", native]).stdout
        linked = {"LICENSE.json-c": "libjson-c", "LICENSE.openssl": "libcrypto"}
        licences = {"LICENSE", *(name for name, library in linked.items() if library not in shared)}
        self.assertLessEqual(licences, {Path(name).name for name in metadata})

    def test_it_probes_and_scores(self):
        model = smollm2("q8_0", 4, 2048)
        self.assertIn("\nPASS", self.use("lockstep", "probe", "--quick", tiny_model("1b", "q8_0", 1)).stdout)
        (self.home / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}\n')
        answer = json.loads(self.use("lockstep", "score", model, "chat.jsonl").stdout)
        (self.home / "ids.jsonl").write_text(json.dumps(answer["tokens"]))
        native = succeed([LOCKSTEP, "score", "--host", newest_host(), model, self.home / "ids.jsonl"])
        self.assertEqual(answer["logprobs"], json.loads(native.stdout)["logprobs"])

    def test_the_host_is_llama_cpp_python_unless_another_is_named(self):
        own = self.use("lockstep", "doctor", PATH=WITH_TOOLS).stdout
        self.assertIn(f"{newest_host().resolve()}/llama_cpp/lib/libllama", own)
        self.assertIn(f"{self.bin.parent}/lib", own)
        for words, env in ((["--host", HOST], {}), ([], {"LOCKSTEP_HOST": HOST})):
            self.assertIn(
                f"{HOST.resolve()}/lib/libllama", self.use("lockstep", "doctor", *words, **env).stdout
            )

    def test_a_tool_runs_on_its_own_llama_cpp(self):
        model = tiny_model("1b", "q8_0")
        flags = ["-m", model, "-p", "a", "-n", 8, "-c", 256, "-t", 1, "--temp", 0, "-no-cnv"]
        text = self.use("lockstep", "run", "--", "llama-completion", *flags, PATH=WITH_TOOLS).stdout
        self.assertEqual(text, succeed([LOCKSTEP, "run", "--host", HOST, "llama-completion", *flags]).stdout)
        self.assertGreater(len(text.split()), 2)

    def test_a_model_opens_with_no_path_and_warns_of_an_unused_gpu(self):
        path = with_driver(scratch(self))
        result = self.use("python", "-c", OPEN, tiny_model("8b", "q4_k_m"), PATH=path, LOCKSTEP_DEVICE="auto")
        self.assertGreater(int(result.stdout), 0)
        self.assertEqual(result.stderr.count("was built without CUDA, so it computes on the CPU"), 1)

    def test_the_command_warns_of_an_unused_gpu(self):
        path = with_driver(scratch(self))
        for device, warns in (("auto", True), ("reference", False)):
            result = self.use(
                "lockstep", "score", tiny_model("1b", "q8_0"), PATH=path, LOCKSTEP_DEVICE=device
            )
            self.assertEqual("was built without CUDA, so it computes on the CPU" in result.stderr, warns)

    def test_a_build_for_pip_stops_if_a_gpu_has_no_nvcc(self):
        folder = scratch(self)
        flags = ["-DSKBUILD=2", "-DCMAKE_CUDA_COMPILER=NOTFOUND"]
        result = run(["cmake", "-S", ROOT, "-B", folder / "build", *flags], {"PATH": with_driver(folder)})
        self.assertIn("no working nvcc was found, so Lockstep could not", " ".join(result.stderr.split()))
        self.assertNotEqual(result.returncode, 0)
