"""cmake --install and the CPack archive, from the build that exists, used from outside the checkout."""

import re
import shutil
import unittest

from support import BUILD, HOST, LOCKSTEP, ROOT, run, scratch, succeed, tiny_model

from receipts import GOLDEN
from toolkit.files import sha256

MAN_PAGE = ROOT / "docs/reference/lockstep.1.in"


@unittest.skipUnless(
    (BUILD / "CPackConfig.cmake").is_file() and shutil.which("cpack"), "no CMake build directory, or no cpack"
)
class Installed(unittest.TestCase):
    def lockstep(self, prefix, *words):
        """As a user has it: through a link in a folder on PATH, with llama.cpp on PATH too."""
        home = scratch(self)
        (home / "lockstep").symlink_to(prefix / "bin" / "lockstep")
        return succeed(["env", "-C", home, f"PATH={home}:{HOST / 'bin'}", "lockstep", *words]).stdout

    def test_an_installation_can_be_moved(self):
        folder = scratch(self)
        succeed(["cmake", "--install", BUILD, "--prefix", folder / "first place"])
        prefix = (folder / "first place").rename(folder / "second place").resolve()
        alone = run([prefix / "bin" / "lockstep", "doctor"], {"PATH": folder})
        self.assertIn(f"nor in {prefix}; give --host", alone.stdout)
        self.assertRegex(self.lockstep(prefix, "doctor"), f"\nplugin +{re.escape(str(prefix))}/lib")
        self.assertIn("\nPASS: ", self.lockstep(prefix, "verify", tiny_model("8b", "q4_k_m"), GOLDEN))

    def test_the_archive_runs_llama_cpp(self):
        folder = scratch(self)
        # For make, cpack would first bring the build up to date. For Ninja it does not.
        flags = ["-B", folder, "-D", "CPACK_CMAKE_GENERATOR=Ninja"]
        succeed(["cpack", "--config", BUILD / "CPackConfig.cmake", *flags])
        (archive,) = folder.glob("*.tar.gz")
        self.assertIn(sha256(archive), archive.with_suffix(".gz.sha256").read_text())
        succeed(["tar", "-xf", archive, "-C", folder])
        prefix = folder / archive.name.removesuffix(".tar.gz")
        version = self.lockstep(prefix, "--version").split()[1]
        self.assertTrue(prefix.name.startswith(f"lockstep-{version}-linux-"), prefix.name)
        self.assertIn(f'"lockstep {version}"', (prefix / "share/man/man1/lockstep.1").read_text())
        for name in ("LICENSE", "README.md", "docs/guide/receipts.md"):
            self.assertTrue((prefix / "share/doc/lockstep" / name).is_file(), name)
        self.assertTrue((prefix / "include" / "lockstep.h").is_file())
        for binary in (prefix / "bin" / "lockstep", *prefix.glob("lib*/**/*.so")):
            needs = succeed(["readelf", "-d", binary]).stdout
            self.assertNotRegex(needs, r"RPATH|RUNPATH|libjson|libcrypto|libcud|libstdc|libggml\.")
        model = shutil.copy(tiny_model("1b", "q8_0"), folder / "a model.gguf")
        flags = ["-m", model, "-p", "a", "-n", 8, "-c", 256, "--temp", 0, "-no-cnv"]
        text = self.lockstep(prefix, "run", "--", "llama-completion", *flags)
        self.assertEqual(text, succeed([LOCKSTEP, "run", "--host", HOST, "llama-completion", *flags]).stdout)
        self.assertGreater(len(text.split()), 2)


class Manual(unittest.TestCase):
    def test_the_man_page_has_the_commands_and_flags_of_the_usage(self):
        page = MAN_PAGE.read_text().replace("\\-", "-")
        usage = run([LOCKSTEP, "--help"]).stdout
        for pattern in (r"--[a-z][a-z-]*", r"lockstep (?:run|probe|score|record|verify|doctor)\b"):
            self.assertEqual(set(re.findall(pattern, page)), set(re.findall(pattern, usage)))

    @unittest.skipUnless(shutil.which("groff"), "no groff")
    def test_groff_has_no_warning(self):
        result = succeed(["groff", "-man", "-ww", "-Tutf8", MAN_PAGE])
        self.assertEqual(result.stderr, "")
        self.assertIn("reference device", result.stdout)
