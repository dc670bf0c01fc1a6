"""lockstep tune and its file. Without a GPU, the reference device stands in for a card."""

import os
import re
import unittest

import support
from support import HOST, LOCKSTEP, needs_gpu, run, scratch, succeed, tiny_model

from probing import CASES, ON_GPU, faults, read_golden, tokens
from toolkit.models.generate import generated

MOCK = support.BUILD / "liblockstep-mock-timings.so"
STAND_IN = {"LOCKSTEP_DEVICE": "reference", "LOCKSTEP_TILES": "sm_89", "LOCKSTEP_THREADS": 1}


def timings(log):
    """For each setting, the microseconds of each option, from the log at the level plan."""
    found = {}
    for setting, option, time in re.findall(r"^lockstep: plan: timed (\S+) (\S+): (\S+) us$", log, re.M):
        found.setdefault(setting, {})[option] = float(time)
    return found


class WithCache(unittest.TestCase):
    device = STAND_IN

    def setUp(self):
        self.cache = scratch(self) / "cache"
        self.env = {**self.device, "LOCKSTEP_TUNING": "on", "XDG_CACHE_HOME": self.cache}

    def command(self, *words, **env):
        return run([LOCKSTEP, words[0], "--host", HOST, *words[1:]], {**self.env, **env})

    def file(self):
        [path] = (self.cache / "lockstep").iterdir()
        return path

    def choices(self):
        return dict(line.split() for line in self.file().read_text().splitlines()[1:-1])

    def state(self, **env):
        result = self.command("doctor", **env)
        self.assertEqual(result.returncode, 0, result.stdout)
        return re.search("  tuning: (.*)", result.stdout)[1]


class Tune(WithCache):
    def tune(self, model=None, gain=2, status=0, **env):
        mock = {"LD_PRELOAD": MOCK, "MOCK_PLUGIN": support.PLUGIN, "MOCK_SECONDS": 0.01, "MOCK_GAIN": gain}
        model = model or tiny_model("1b", "q8_0", 1)
        result = self.command("tune", "--plugin", MOCK, model, **{**mock, "LOCKSTEP_LOG": "plan", **env})
        self.assertEqual(result.returncode, status, result.stdout + result.stderr[-2000:])
        return result

    def test_the_fastest_options_are_saved_and_another_types_are_kept(self):
        result = self.tune()
        timed = timings(result.stderr)
        fastest = {setting: list(options)[-1] for setting, options in timed.items() if len(options) > 1}
        self.assertEqual(self.choices(), fastest)
        self.assertEqual({name.split("/")[0] for name in fastest}, {"gemv", "attention", "q8_0"})
        self.assertRegex(result.stdout, rf"\nq8_0/65\+ +built-in +{fastest['q8_0/65+']} .* 2.00x\n")
        self.assertTrue(result.stdout.endswith(f"the same bits. Saved {self.file()}\n"))
        self.assertEqual(self.state(), f"in use: {self.file()}")
        self.assertIn(", sorted", self.tune(tiny_model("30b", "q4_0", 1)).stderr)
        self.assertLess(fastest.items(), self.choices().items())

    def test_a_choice_that_gains_next_to_nothing_is_dropped(self):
        self.tune()
        self.assertRegex(self.tune(gain=1.02).stdout, r"\nq8_0/65\+ +\S+ +built-in ")
        self.assertEqual(self.choices(), {})

    def test_other_bits_fail_it_and_nothing_is_saved(self):
        result = self.tune(status=1, MOCK_WRONG=1)
        self.assertRegex(result.stdout, r"\nq8_0/17-32 +\S+ gives OTHER BITS(.*\n)+FAIL: ")
        self.assertEqual(list((self.cache / "lockstep").iterdir()), [])

    def test_it_stops_in_time_and_saves_what_it_has(self):
        self.assertIn("\ntime ran out after ", self.tune(MOCK_SECONDS=0.3).stdout)
        self.assertNotIn("q8_0/65+", self.choices())

    def test_what_cannot_be_tuned_is_named(self):
        model, cut = tiny_model("1b", "q8_0", 1), scratch(self) / "cut.gguf"
        cut.write_bytes(model.read_bytes()[:200])
        for path, env, cause in (
            (model, {"LOCKSTEP_TILES": "auto"}, "cannot tune LOCKSTEP0: it is not a GPU"),
            (model, {"XDG_CACHE_HOME": "", "HOME": ""}, "neither XDG_CACHE_HOME nor HOME"),
            (model, {"XDG_CACHE_HOME": cut}, "cannot .* Not a directory"),
            (cut, {}, "cannot read the model"),
        ):
            result = self.command("tune", path, **env)
            self.assertEqual(result.returncode, 2)
            self.assertRegex(result.stderr, f"lockstep: error: .*{cause}")


class File(WithCache):
    def setUp(self):
        super().setUp()
        self.assertEqual(self.state(), "none: lockstep tune has not been run")
        log = Tune.tune(self).stderr
        self.heading = self.file().read_text().splitlines()[0]
        self.narrow = next(name for name in timings(log)["q8_0/17-32"] if "x32-" in name)
        self.good = f"{self.heading}\nq8_0/65+ {self.narrow}\nend\n"
        self.input = scratch(self) / "tokens"
        self.input.write_text(f"{tokens(1, 200)}\n")

    def planned(self, **env):
        """The tokens in the tile of a prefill's first product, and the log."""
        result = self.command("score", tiny_model("1b", "q8_0", 1), self.input, LOCKSTEP_LOG="plan", **env)
        self.assertEqual(result.returncode, 0, result.stderr)
        return int(re.search(r"x\d{3} from q8_0.* tile \w+ \d+x(\d+)", result.stderr)[1]), result.stderr

    def test_the_planner_follows_it_unless_told_not_to(self):
        self.file().write_text(self.good)
        self.assertEqual(self.planned()[0], 32)
        self.assertGreater(self.planned(LOCKSTEP_TUNING="off")[0], 32)
        self.assertEqual(self.state(LOCKSTEP_TUNING="off"), "none: LOCKSTEP_TUNING is off")
        self.assertEqual(self.state(LOCKSTEP_TILES="sm_80"), "none: lockstep tune has not been run")
        home = scratch(self)
        (home / ".cache").symlink_to(self.cache)
        self.assertIn(f"in use: {home}/.cache/", self.state(HOME=home, XDG_CACHE_HOME="relative"))

    def test_a_stale_or_damaged_one_is_ignored_whole(self):
        unlisted = self.narrow.replace("x32-", "x40-")
        for text, cause in (
            (self.good.replace("Lockstep ", "Lockstep 1", 1), "another version"),
            (self.good.replace("CUDA 0.0", "CUDA 12.8"), "another version, driver"),
            (self.good.replace("end", f"q8_0/33-64 {unlisted}\nend"), "this build lacks"),
            (self.good.replace("end", f"q9_0/65+ {self.narrow}\nend"), "this build lacks"),
            (self.good.replace("end", "x" * 100_000), "damaged"),
            (self.good + "\0" * 4096, "damaged"),
            (self.good.removesuffix("end\n"), "cut short"),
            ("", "damaged"),
        ):
            with self.subTest(text[-60:]):
                self.file().write_text(text)
                tile, log = self.planned()
                self.assertGreater(tile, 32)
                self.assertRegex(log, f"the tuning file .* is ignored: .*{cause}.* Run lockstep tune again")
                self.assertEqual(support.warnings(log), [])
        path = self.file()
        path.unlink()
        os.mkfifo(path)
        self.assertIn("is ignored: it is not a regular file", self.state())

    def test_no_other_test_reads_the_users_file(self):
        env = {name: value for name, value in self.env.items() if name != "LOCKSTEP_TUNING"}
        report = succeed([LOCKSTEP, "doctor", "--host", HOST], env).stdout
        self.assertIn("tuning: none: LOCKSTEP_TUNING is off", report)


@needs_gpu
class OnGpu(WithCache):
    device = ON_GPU

    def tune(self, model):
        result = self.command("tune", model, LOCKSTEP_LOG="plan")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr[-2000:])
        return timings(result.stderr)

    def assert_recorded_hash(self):
        case = next(case for case in CASES if case.model == "tiny-8b")
        self.assertIn("in use", self.state())
        report, entry = case.observe(self.env)
        self.assertEqual(faults(report), [])
        self.assertEqual(entry["hash"], read_golden()["models"][case.name]["hash"])

    def test_a_bad_table_is_repaired_and_the_hash_does_not_move(self):
        narrow = next(name for name in self.tune(tiny_model("8b", "q4_k_m"))["q4_K/17-32"] if "x32-" in name)
        bad = [f"{kind}/{width}" for kind in ("q4_K", "q6_K") for width in ("1-8", "9-16", "33-64", "65+")]
        heading = self.file().read_text().splitlines()[0]
        self.file().write_text("\n".join([heading, *(f"{setting} {narrow}" for setting in bad), "end\n"]))
        self.assert_recorded_hash()
        timed = self.tune(generated(support.MODELS, "8b", "q4_k_m", 1))
        for setting in (name for name in bad if name.startswith("q4_K")):
            times = timed[setting]
            self.assertIn(narrow, times)
            self.assertLessEqual(times[self.choices().get(setting, "built-in")], 1.031 * min(times.values()))
        self.assert_recorded_hash()
