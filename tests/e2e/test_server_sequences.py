"""Whatever clients have done to llama-server under `lockstep run`, each answer is the cold one.

tests/server-sequences plays more seeds, and cuts a failure down to the steps that it needs.
"""

import unittest

from support import needs_gpu

from replaying import Setup, Trial

FOUR_CACHES = ("-np", 4)  # without it the four slots share one


class Sequences(unittest.TestCase):
    seeds, steps = (1,), 24

    def check(self, setup):
        """Returns how many prompt tokens came from a cache."""
        trial = Trial(self, setup)
        for seed in self.seeds:
            if failure := trial.failure(seed, self.steps):
                self.fail(failure)
        self.assertGreater(trial.compared, self.steps)
        return trial.reused


class Dense(Sequences):
    def test_with_saved_slots(self):
        self.assertGreater(self.check(Setup("1b", ["slots"])), 0)

    def test_with_an_adapter(self):
        self.check(Setup("1b", ["lora"]))

    def test_with_embeddings(self):
        self.check(Setup("1b", pooling="mean", flags=FOUR_CACHES))


class SlidingWindow(Sequences):
    def test_with_no_flag(self):
        self.assertGreater(self.check(Setup("gemma4")), 0)

    def test_with_saved_slots(self):
        # With the default slots, run turns the prompt cache off here, and no restored slot would be used.
        self.assertGreater(self.check(Setup("gemma4", ["slots"], flags=("-np", 1))), 0)

    def test_with_an_adapter_and_embeddings(self):
        self.check(Setup("gemma4", ["lora"], "mean"))


class Hybrid(Sequences):
    def test_with_no_flag(self):
        self.check(Setup("qwen35"))

    def test_with_every_feature(self):
        self.check(Setup("qwen35", ["slots", "lora"], "mean"))


class Experts(Sequences):
    def test_with_saved_slots_and_embeddings(self):
        self.assertGreater(self.check(Setup("30b", ["slots"], "last")), 0)

    def test_with_an_adapter(self):
        self.check(Setup("30b", ["lora"]))


@needs_gpu
class AtLength(Sequences):
    seeds, steps = (2,), 150

    def test_every_kind_of_model_with_each_feature(self):
        for shape in ("1b", "gemma4", "qwen35", "30b"):
            for setup in (
                Setup(shape),
                Setup(shape, flags=FOUR_CACHES),
                Setup(shape, ["slots"]),
                Setup(shape, ["lora"]),
                Setup(shape, (), "mean"),
            ):
                with self.subTest(setup):
                    self.check(setup)
                    self.doCleanups()


class PlantedFault(Sequences):
    def test_keys_that_were_moved_are_caught(self):
        with self.assertRaisesRegex(AssertionError, r"(?s)^seed 1 .*\n +1 complete .*\n  got .*\n  cold "):
            self.check(Setup("1b", fields={"n_cache_reuse": 1}))
