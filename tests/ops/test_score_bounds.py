"""No partial sum of attention's scores leaves the range in which hardware is exact."""

import unittest

import support


class ScoreBounds(unittest.TestCase):
    def test_the_worst_cases_come_near_the_bounds_and_stay_within_them(self):
        result = support.succeed([support.BUILD / "lockstep-score-bounds"])
        used = {name: float(figure) for name, figure in map(str.split, result.stdout.splitlines())}
        self.assertGreater(used["limb"], 0.97)
        self.assertGreater(used["element"], 0.99)
