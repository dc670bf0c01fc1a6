"""The compile-time guard of the tile tables: a mutated rule must fail the build, and name the table."""

import re
import shutil
import tempfile
import unittest
from pathlib import Path

import support

import programs

TABLES = "kernels/cuda/config/tile_tables.h"
RULES = "compat/tiles/padding.h"
TILES = "kernels/cuda/config/gemm_tiles.h"
LOADS = "kernels/cuda/config/tile_loads.h"
GEMV = "kernels/cuda/config/gemv_tiles.h"
EVERY_TABLE = set(programs.TABLES)
PADDING = "_padding = tile.tokens - "

# The file, its text, the replacement, the message, and the tables that must be named.
MUTATIONS = [
    (RULES, f"activation{PADDING}1", f"activation{PADDING}2", "activation padding", EVERY_TABLE),
    (RULES, f"expert_id{PADDING}1", f"expert_id{PADDING}2", "expert-id padding", EVERY_TABLE),
    (
        RULES,
        f"activation{PADDING}1",
        f"activation{PADDING}1 - (shared < 65537)",
        "activation padding",
        {"sm_75"},
    ),
    (TILES, "ls_max_row_offset(type) + LS_OVERREAD", "0", "shared memory is short", EVERY_TABLE),
    (
        LOADS,
        "most_offset ? 2 * LS_VEC16",
        "most_offset ? LS_VEC16",
        "memory is short",
        EVERY_TABLE - {"sm_90"},
    ),
    (RULES, "LS_STATIC_SHARED > shared", "LS_STATIC_SHARED > 99 << 10", "less shared memory", {"sm_75"}),
    (TABLES, "LS_GEMM_MMA, 64, 64, 1", "LS_GEMM_MMA, 64, 256, 1", "cannot share", EVERY_TABLE - {"sm_90"}),
    (GEMV, "token < count", "token <= count", "activation padding", EVERY_TABLE),
    (GEMV, "ls_max_row_offset(type) + LS_OVERREAD", "0", "short of the loads", EVERY_TABLE),
    (GEMV, "LS_GEMV_TOTAL_BYTES = 128", "LS_GEMV_TOTAL_BYTES = 64", "short of the totals", EVERY_TABLE),
    (GEMV, "LS_GEMV_SHORT_RUN = 4", "LS_GEMV_SHORT_RUN = 16", "less shared memory", {"sm_75"}),
]


@unittest.skipUnless(shutil.which("g++"), "needs g++")
class TileGuard(unittest.TestCase):
    def compile(self, file: str = TABLES, old: str = "", new: str = ""):
        text = (support.ROOT / file).read_text()
        self.assertIn(old, text)
        with tempfile.TemporaryDirectory() as folder:
            mutant = Path(folder) / file
            mutant.parent.mkdir(parents=True)
            mutant.write_text(text.replace(old, new, 1))
            guard = support.ROOT / "compat/tiles" / ("gemv_guard.cu" if file == GEMV else "guard.cu")
            flags = ["-std=c++17", "-fsyntax-only", "-x", "c++", "-I", folder, "-I", support.ROOT]
            return support.run(["g++", *flags, guard])

    def test_the_tables_pass(self):
        for file in (TABLES, GEMV):
            result = self.compile(file)
            self.assertEqual(result.returncode, 0, result.stderr)

    def test_each_mutation_fails_and_names_its_tables(self):
        for file, old, new, message, tables in MUTATIONS:
            with self.subTest(new):
                result = self.compile(file, old, new)
                self.assertNotEqual(result.returncode, 0)
                named = re.findall(rf"assertion failed: tile table (\w+), row .*{message}", result.stderr)
                self.assertEqual(set(named), tables, result.stderr)
