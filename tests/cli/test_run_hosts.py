"""`lockstep run` checks the llama.cpp that the tool will really load."""

import re
import shutil
import unittest

import support
from support import HOST, LOCKSTEP, scratch, succeed

from launching import QUIET, model, run

# A program of the user's. With LOADS it asks for backends, as each of llama.cpp's tools does.
PROGRAM = r"""
#include <stdio.h>
void llama_backend_init(void);
void ggml_backend_load_all(void);
int main(int count, char **words) {
#ifdef LOADS
    ggml_backend_load_all();
#endif
#ifdef STATIC
    if (count > 9) printf("GGML_ASSERT(%s) failed", words[0]);
#else
    llama_backend_init();
#endif
    return puts("started") < 0;
}
"""


class Hosts(unittest.TestCase):
    def setUp(self):
        self.root = scratch(self)
        self.generate = ["-m", model("1b"), "-n", 1, "ba"]

    def installation(self, refused):
        """Another one, whose llama-simple would take the CPU if the plugin refused its ggml."""
        prefix = self.root / ("refused" if refused else "accepted")
        (prefix / "bin").mkdir(parents=True)
        (prefix / "lib").mkdir()
        shutil.copy(HOST / "bin/llama-simple", prefix / "bin")
        for library in (HOST / "lib").iterdir():
            if refused and library.name.startswith("libggml-base.so"):
                version = library.resolve().name.removeprefix("libggml-base.so.").encode()
                (prefix / "lib" / library.name).write_bytes(
                    library.read_bytes().replace(version + b"\0", re.sub(rb"\d", b"0", version) + b"\0")
                )
            else:
                (prefix / "lib" / library.name).symlink_to(library)
        return prefix

    def program(self, *flags):
        (self.root / "program.c").write_text(PROGRAM)
        succeed(["cc", self.root / "program.c", "-o", self.root / "program", *flags])
        return self.root / "program"

    def linked(self, *flags):
        return self.program(f"-L{HOST}/lib", f"-Wl,-rpath-link,{HOST}/lib", "-lllama", "-lggml", *flags)

    def assert_stopped(self, result, cause):
        self.assertEqual((result.returncode, result.stdout), (2, ""), result.stderr)
        self.assertIn(cause, result.stderr)
        self.assertIn("was not started", result.stderr)

    def test_a_tool_of_another_installation_than_the_named_one(self):
        accepted, refused = self.installation(refused=False), self.installation(refused=True)
        (self.root / "link").symlink_to(refused / "bin/llama-simple")
        for tool in (
            [refused / "bin/llama-simple"],
            [self.root / "link"],
            ["nice", refused / "bin/llama-simple"],
        ):
            with self.subTest(tool):
                result = support.run(
                    [LOCKSTEP, "run", *tool, *self.generate], {**QUIET, "LOCKSTEP_HOST": HOST}
                )
                self.assert_stopped(result, "unknown host")
        argv = [LOCKSTEP, "run", accepted / "bin/llama-simple", *self.generate]
        self.assertIn("using device LOCKSTEP0", succeed(argv, {**QUIET, "LOCKSTEP_HOST": refused}).stderr)

    def test_the_library_path_decides(self):
        program = self.linked("-DLOADS")
        self.assertEqual(run(program, LD_LIBRARY_PATH=HOST / "lib").stdout, "started\n")
        self.assert_stopped(
            run(program, LD_LIBRARY_PATH=self.installation(refused=True) / "lib"), "unknown host"
        )
        self.assert_stopped(run(program, LD_LIBRARY_PATH=""), "cannot open shared object file")

    def test_a_wrapper_may_supply_the_library_path(self):
        tool = self.linked("-DLOADS").rename(self.root / "llama-own")
        result = run("env", f"LD_LIBRARY_PATH={HOST}/lib", tool, "-t", 1, LD_LIBRARY_PATH="")
        self.assertEqual(result.stdout, "started\n")

    def test_a_program_that_loads_no_backend(self):
        self.assert_stopped(
            run(self.linked(), LD_LIBRARY_PATH=HOST / "lib"), "never asks ggml to load backends"
        )

    def test_a_program_with_its_own_copy_of_ggml(self):
        for flags in ([], ["-static"]):
            self.assert_stopped(run(self.program("-DSTATIC", *flags)), "linked into it statically")

    def test_run_may_start_itself(self):
        self.assertEqual(run(LOCKSTEP, "--version").returncode, 0)

    def test_llama_bench_behind_a_wrapper_gets_its_flags(self):
        result = run(
            "nice",
            HOST / "bin/llama-bench",
            "-m",
            model("1b"),
            "-p",
            0,
            "-n",
            1,
            "-r",
            1,
            "-t",
            1,
            "-o",
            "json",
        )
        self.assertIn('"devices": "LOCKSTEP0"', result.stdout)
