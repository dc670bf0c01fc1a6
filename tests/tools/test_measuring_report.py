"""What tools/bench concludes from its figures, which here are made up, and what its rows' names mean."""

import json
import unittest
from xml.etree import ElementTree

from support import ROOT, run, scratch

from toolkit.bench.report import ranges, summarize
from toolkit.bench.works import GENERATED, select

SVG = "{http://www.w3.org/2000/svg}"
SPEEDS = {
    "8b-q4_k_m/decode": {"stock": 200, "stock-again": 202, "lockstep": 325, "other-cards": 98},
    "8b-q4_k_m/deep-block16": {"stock": 2000, "stock-again": 1960, "lockstep": 1800},
    "8b-q4_k_m/block8": {"stock": 1000, "lockstep": 2080},
    "8b-q4_k_m/width1": {"stock": 100, "lockstep": 95},
    "8b-q4_k_m/width8": {"stock": 200, "lockstep": 640},
    "8b-q4_k_m/ngl24-decode": {"stock": 30, "lockstep": 4.5, "other": 27},
    "12b-q4_k_m/undrafted": {"stock": 50, "lockstep": 100},
    "12b-q4_k_m/drafted": {"stock": 60, "lockstep": 190},
}
STOCK_FACTS = {"peak_bytes": 100, "load_seconds": 4, "changed_tokens": 3, "changed_logits": 9}
OUR_FACTS = {"peak_bytes": 105, "load_seconds": 5, "changed_tokens": 0, "changed_logits": 0}


def made_up(speeds=SPEEDS, device="a <GPU>", **facts):
    return {
        "arms": {arm: {"device": device, "warnings": []} for arms in speeds.values() for arm in arms},
        "rows": {name: summarize({arm: [x] for arm, x in arms.items()}) for name, arms in speeds.items()},
        "processes": {"8b-q4_k_m/short": {"stock": STOCK_FACTS, "lockstep": {**OUR_FACTS, **facts}}},
    }


class Report(unittest.TestCase):
    def read(self, reports, *flags):
        paths = [scratch(self) / f"{index}.json" for index in range(len(reports))]
        for path, report in zip(paths, reports):
            path.write_text(json.dumps(report))
        return run([ROOT / "tools" / "bench", "--read", *paths, *flags])

    def test_figures_that_span_rows(self):
        self.assertEqual(
            {title: [round(value, 2) for _, value in ends] for title, ends in ranges(made_up())},
            {
                "Noise: stock over itself": [0.98, 1.01],
                "Batch widths, over stock": [0.95, 3.2],
                "Peak GPU memory, over stock": [1.05],
                "Load time, over stock": [1.25],
                "Time of a block of 8, over one token's": [1.25],
                "Scripted drafts over plain decoding, on lockstep": [1.9],
                "Scripted drafts over plain decoding, on stock": [1.2],
            },
        )

    def test_a_logit_that_speculation_changed_fails_the_plugin_and_not_stock(self):
        self.assertEqual(self.read([made_up()]).returncode, 0)
        result = self.read([made_up(changed_logits=1)])
        self.assertEqual(result.returncode, 1)
        self.assertIn("speculation changed 0 tokens and 1 logits on lockstep", result.stdout)

    def test_a_later_run_replaces_rows_and_their_failures_and_every_device_is_named(self):
        first = {**made_up(), "failures": ["8b-q4_k_m/short: lockstep: planted"]}
        second = made_up({"8b-q4_k_m/decode": {"stock": 100, "lockstep": 300}}, "another")
        result = self.read([first, second])
        self.assertEqual((result.returncode, self.read([first]).returncode), (0, 1))
        self.assertRegex(
            result.stdout, r"\n8b-q4_k_m/decode +100.0 +300.0 3.00x \S+\n(.*\n)8b-q4_k_m/deep-block16 "
        )
        self.assertIn("lockstep: device a <GPU> and another\n", result.stdout)

    def test_the_tables_give_every_ratio_and_stress_those_below_one(self):
        path = scratch(self) / "tables.md"
        self.read([made_up()], "--markdown", path)
        for text in (
            "| 8B Q4_K_M | Decode | 200 | 325 | 1.62 |\n",
            "\n| | Block of 16 at depth 32,768 | 2,000 | 1,800 | **0.90** |\n",
            "| 8B Q4_K_M | Decode | 200 | 98.0 | **0.49** |\n\n### Weights in host memory",
            "| 8B Q4_K_M | Decode, -ngl 24 | 30.0 | 4.5 | **0.15** | 27.0 (**0.90**) |\n",
            "| 8B Q4_K_M | 0 | **0.95** to 3.20 | 1 |\n",
        ):
            self.assertIn(text, path.read_text())

    def test_neighbouring_widths_at_which_stock_is_faster_are_joined(self):
        path = scratch(self) / "tables.md"
        speeds = {9: 90, 1: 95, 2: 120, 3: 99, 4: 98, 5: 97, 6: 100}
        rows = {f"8b-q4_k_m/width{width}": {"stock": 100, "lockstep": x} for width, x in speeds.items()}
        self.read([made_up(rows)], "--markdown", path)
        self.assertIn("| **0.90** to 1.20 | 1, 3 to 5, 9 |\n", path.read_text())

    def test_the_route_of_other_cards_is_compared_with_stock_without_pdl(self):
        path = scratch(self) / "tables.md"
        arms = {"stock": 200, "lockstep": 325, "stock-no-pdl": 160, "other-cards": 240, "blackwell": 300}
        self.read([made_up({"8b-q4_k_m/decode": arms})], "--markdown", path)
        for text in (
            "| Decode | 200 | 325 | 1.62 |\n",
            "| Stock without PDL | Lockstep | Ratio |\n",
            "| Decode | 160 | 240 | 1.50 |\n\n### The route of Blackwell",
            "| Decode | 200 | 300 | 1.50 |\n",
        ):
            self.assertIn(text, path.read_text())

    def test_the_chart_has_a_bar_to_scale_for_each_row_but_the_widths(self):
        path = scratch(self) / "chart.svg"
        self.read([made_up()], "--chart", path)
        chart = ElementTree.parse(path)
        faster, slower, *others = chart.iter(f"{SVG}rect")
        self.assertEqual(len(others), 4)
        self.assertAlmostEqual(
            float(faster.get("width")) / float(slower.get("width")), 1.625 / 0.9, delta=0.01
        )
        self.assertNotEqual(faster.get("fill"), slower.get("fill"))
        self.assertLessEqual(
            {"8B Q4_K_M, block of 16 at depth 32,768", "0.90x"},
            {text.text for text in chart.iter(f"{SVG}text")},
        )


class Rows(unittest.TestCase):
    def test_every_model_of_the_sets_can_be_generated(self):
        chosen = select(["all", "widths", "speculation", "partial", "cpu-moe", "expert-cache"], None)
        self.assertLessEqual(set(chosen), set(GENERATED))

    def test_a_name_says_what_is_timed(self):
        for name, meaning in {
            "deep-decode-q8_0": (1, 1, 32768, "q8_0", -1, False, 0),
            "depth8192-block16": (16, 1, 8192, "f16", -1, False, 0),
            "sequences32": (1, 32, 256, "f16", -1, False, 0),
            "ngl0-prefill": (512, 1, 0, "f16", 0, False, 0),
            "expert-cache-decode": (1, 1, 0, "f16", -1, True, 6000),
        }.items():
            work = select([name], "file")["file"][name]
            context, placement = work.context, work.context.placement
            cache = context.sequences, context.depth, context.cache
            self.assertEqual(
                (work.width, *cache, placement.gpu_layers, placement.cpu_moe, context.expert_cache_mib),
                meaning,
            )

    def test_a_set_takes_a_depth(self):
        works = select(["1b-q8_0/deep-widths"], None)["1b-q8_0"].values()
        self.assertEqual(
            [(work.width, work.context.depth) for work in works], [(n, 32768) for n in range(1, 65)]
        )
