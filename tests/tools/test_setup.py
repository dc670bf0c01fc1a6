"""A new user's first minutes: the build, finding or installing llama.cpp, and tools/quickstart."""

import os
import shutil
import sys
import tempfile
import unittest
from pathlib import Path

from support import BUILD, HOST, ROOT, run, scratch, succeed, tiny_model

from hub import Hub
from receipts import GOLDEN

INSTALLER = """#!{python}
import pathlib, sys
prefix = pathlib.Path(sys.argv[sys.argv.index("-p") + 1])
(prefix / "bin").mkdir(parents=True, exist_ok=True)
(prefix / "bin" / "llama-completion").touch()
with open(sys.argv[0] + ".calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
sys.exit({status})
"""


class FindHost(unittest.TestCase):
    """In a copy of tools/, which has no .local, and with an empty PATH."""

    def setUp(self):
        self.checkout = scratch(self)
        shutil.copytree(ROOT / "tools", self.checkout / "tools")
        self.path = scratch(self)

    def python(self, *arguments, **env):
        modules = f"{self.checkout / 'tools'}:{os.environ.get('PYTHONPATH', '')}"
        return run([sys.executable, *arguments], {"PATH": self.path, "PYTHONPATH": modules, **env})

    def quickstart(self, *flags, **env):
        result = self.python(self.checkout / "tools" / "quickstart", *flags, **env)
        self.assertEqual(result.returncode, 1)
        self.assertNotIn("Traceback", result.stderr)
        return result.stderr

    def find(self, **env):
        return self.python(
            "-c", "from toolkit.setup.host import find_host; print(find_host(None))", **env
        ).stdout.strip()

    def provide_conda(self, status):
        conda = self.path / "conda"
        conda.write_text(INSTALLER.format(python=sys.executable, status=status))
        conda.chmod(0o755)

    def test_without_a_conda_tool_it_says_what_to_install(self):
        self.assertRegex(self.quickstart(), r"(?s)micromamba, mamba or conda.*--host")

    def test_a_wrong_host_is_an_error_and_not_replaced(self):
        self.assertIn(f"--host names {self.path}", self.quickstart("--host", self.path, LOCKSTEP_HOST=HOST))
        self.assertIn(f"LOCKSTEP_HOST names {self.path}", self.quickstart(LOCKSTEP_HOST=self.path))

    def test_the_variable_may_name_the_prefix_or_its_bin(self):
        self.assertEqual([self.find(LOCKSTEP_HOST=path) for path in (HOST, HOST / "bin")], [str(HOST)] * 2)

    def test_a_failed_installation_is_repeated_and_a_whole_one_is_not(self):
        self.provide_conda(status=1)
        self.assertIn("ended with status 1", self.quickstart())
        self.provide_conda(status=0)
        self.assertEqual([self.find(), self.find()], [str(self.checkout.resolve() / ".local" / "host")] * 2)
        calls = (self.path / "conda.calls").read_text().splitlines()
        self.assertEqual(len(calls), 2)
        self.assertIn("--override-channels -c conda-forge llama.cpp=9222", calls[-1])

    def test_a_missing_model_or_cmake_is_named(self):
        self.assertIn("absent.gguf does not exist", self.quickstart("--model", self.path / "absent.gguf"))
        self.assertIn("cmake is not on PATH", self.quickstart("--host", HOST))


# It installs the libraries that the build under test found, wherever they are.
LIBRARY_INSTALLER = """#!{python}
import pathlib, re, sys
prefix = pathlib.Path(sys.argv[sys.argv.index("-p") + 1])
found = dict(re.findall(r"LOCKSTEP_(\\w+):\\w+=(.*)", pathlib.Path({cache!r}).read_text()))
for name, headers in ("JSON_C", "json-c"), ("CRYPTO", "openssl"):
    library = pathlib.Path(found[name])
    for link, target in (
        (prefix / "include" / headers, pathlib.Path(found[name + "_INCLUDE"], headers)),
        (prefix / "lib" / library.name, library),
    ):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
print(*sys.argv[1:], file=open(sys.argv[0] + ".calls", "a"))
"""


@unittest.skipUnless((BUILD / "CMakeCache.txt").is_file(), "no CMake build directory")
class Libraries(unittest.TestCase):
    """In a copy of the checkout, where CMake sees none of the system's libraries."""

    def setUp(self):
        self.checkout = scratch(self).resolve() / "checkout"
        shutil.copytree(ROOT, self.checkout, ignore=lambda folder, names: self.unneeded(Path(folder), names))
        self.build = self.checkout / "build"
        self.options = [
            f"-DCMAKE_FIND_ROOT_PATH={self.checkout.parent}",
            *(f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}=ONLY" for kind in ("INCLUDE", "LIBRARY")),
            "-DLOCKSTEP_CUDA=OFF",
        ]

    @staticmethod
    def unneeded(folder, names):
        return [name for name in names if folder == ROOT and name.startswith((".", "build", "tests"))]

    def test_cmake_names_the_packages_and_the_plugin_needs_none(self):
        argv = ["cmake", "-S", self.checkout, "-B", self.build, *self.options]
        result = run(argv)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(
            result.stderr, "(?s)libjson-c-dev libssl-dev.*json-c-devel openssl-devel.*conda-forge"
        )
        succeed([*argv, "-DLOCKSTEP_COMMAND=OFF"])
        commands = (self.build / "compile_commands.json").read_text()
        self.assertEqual(("backend/registry.c" in commands, "cli/main.c" in commands), (True, False))

    def test_the_scripts_install_them_once(self):
        installer = scratch(self) / "micromamba"
        installer.write_text(
            LIBRARY_INSTALLER.format(python=sys.executable, cache=str(BUILD / "CMakeCache.txt"))
        )
        installer.chmod(0o755)
        script = (
            "import pathlib, sys; from toolkit.setup.build import configure;"
            " configure(pathlib.Path(sys.argv[1]), sys.argv[2:])"
        )
        env = {"PYTHONPATH": self.checkout / "tools", "PATH": f"{installer.parent}:{os.environ['PATH']}"}
        for build in (self.build, self.checkout / "another"):
            succeed([sys.executable, "-c", script, build, *self.options], env)
            cache = (build / "CMakeCache.txt").read_text()
            self.assertIn(f"LOCKSTEP_CRYPTO:FILEPATH={self.checkout}/.local/libraries/lib/libcrypto", cache)
        (call,) = installer.with_suffix(".calls").read_text().splitlines()
        self.assertIn("--override-channels -c conda-forge json-c libopenssl-static", call)


class Quickstart(unittest.TestCase):
    def test_without_nvcc_or_the_hub_it_builds_generates_and_probes_and_says_what_is_missing(self):
        directory = scratch(self)
        plain = tempfile.TemporaryDirectory()  # make cannot run from a path with a space
        self.addCleanup(plain.cleanup)
        tools = Path(plain.name)
        # A PATH with everything but nvcc, which may share its directory with the C compiler.
        for folder in filter(os.path.isdir, os.environ["PATH"].split(os.pathsep)):
            for entry in Path(folder).absolute().iterdir():
                if entry.name != "nvcc" and not (tools / entry.name).is_symlink():
                    (tools / entry.name).symlink_to(entry)
        env = {**Hub(self).environment, "PATH": tools, "CUDACXX": "", "CUDA_PATH": ""}
        flags = ["--host", HOST, "--build", directory / "build", "--models", directory / "models"]
        result = succeed([sys.executable, ROOT / "tools" / "quickstart", *flags], env)
        verify = [
            directory / "build" / "lockstep",
            "verify",
            "--host",
            HOST,
            tiny_model("8b", "q4_k_m"),
            GOLDEN,
        ]
        self.assertIn("\nPASS: ", succeed(verify).stdout)
        self.assertRegex(result.stderr, r"nvcc.*reference device")
        self.assertIn("Using a generated model", result.stderr)
        self.assertRegex(result.stdout, r"(?s)known for\?\s*(\S+ +){12}.*Lockstep reference.*\nPASS: ")

    def test_a_model_that_does_not_load_fails_it(self):
        model = scratch(self) / "cut.gguf"
        model.write_bytes(tiny_model("1b", "q4_0").read_bytes()[:100000])
        flags = ["--host", HOST, "--build", BUILD, "--no-build", "--model", model]
        result = run([ROOT / "tools" / "quickstart", *flags])
        self.assertEqual(result.returncode, 1)
        self.assertIn("`lockstep run` ended with status", result.stderr)
