"""The layouts in compat/llama/abi.h against each host's own llama.h."""

import re
import unittest

import support

from toolkit.setup.host import NEWEST_VERSION

HEADER = support.ROOT / "compat/llama/abi.h"

CHECKS = r"""
#include "abi.h"
#include <llama.h>

#define SAME(ours, theirs, name)                                                         \
    _Static_assert(offsetof(struct ours, name) == offsetof(struct theirs, name) &&       \
                   sizeof ((struct ours *)0)->name == sizeof ((struct theirs *)0)->name, \
                   "mismatch in " #theirs "." #name);
#define MODEL(type, name, preset, layouts) SAME(ls_llama_model_params, llama_model_params, name)
#define CONTEXT(type, name, preset, layouts) SAME(ls_llama_context_params, llama_context_params, name)
#define BATCH(name) SAME(ls_llama_batch, llama_batch, name)
#define TENSOR(name) SAME(ls_llama_tensor, ggml_tensor, name)
#define EQUAL(ours, theirs) _Static_assert((long)(ours) == (long)(theirs), "mismatch in " #theirs);
#define DECLARED(result, name, parameters) _Static_assert(sizeof &name, #name);

LS_LLAMA_MODEL_FIELDS(MODEL)
LS_LLAMA_CONTEXT_FIELDS(CONTEXT)
_Static_assert(sizeof(struct llama_model_params) <= 512 && sizeof(struct llama_context_params) <= 512, "");
BATCH(n_tokens) BATCH(token) BATCH(embd) BATCH(pos) BATCH(n_seq_id) BATCH(seq_id) BATCH(logits)
EQUAL(sizeof(struct ls_llama_batch), sizeof(struct llama_batch))
SAME(ls_llama_override, llama_model_tensor_buft_override, pattern)
SAME(ls_llama_override, llama_model_tensor_buft_override, buft)
TENSOR(type) TENSOR(buffer) TENSOR(ne) TENSOR(nb) TENSOR(op) TENSOR(op_params) TENSOR(flags)
TENSOR(src) TENSOR(view_src) TENSOR(view_offs) TENSOR(data) TENSOR(name)
EQUAL(LS_LLAMA_LOG_ERROR, GGML_LOG_LEVEL_ERROR)
EQUAL(LS_LLAMA_TENSOR_COMPUTED, GGML_TENSOR_FLAG_COMPUTE)
EQUAL(LS_LLAMA_FLASH_OFF, LLAMA_FLASH_ATTN_TYPE_DISABLED)
EQUAL(LS_LLAMA_FLASH_ON, LLAMA_FLASH_ATTN_TYPE_ENABLED)
EQUAL(LS_LLAMA_LAST_CACHE_TYPE, GGML_TYPE_BF16)
LS_LLAMA_DEVICE_CALLS(DECLARED)
LS_LLAMA_MODEL_CALLS(DECLARED)
"""


# For each known layout, the kinds of field that it lacks.
LACKING = {
    "8646": "SINCE_9222|AFTER_9222|SINCE_1_0",
    "9222": "AFTER_9222|SINCE_1_0",
    "0.3.36": "UNTIL_9222|SINCE_1_0",
    "0.3.38": "UNTIL_9222|BEFORE_1_0",
}


class Layouts(unittest.TestCase):
    def matching(self, prefix, declarations):
        """The layouts that are those of the host's header."""
        folder = support.scratch(self)
        (folder / "checks.c").write_text(CHECKS)
        argv = ["cc", "-std=c11", "-fsyntax-only", "-I", prefix / "include", folder / "checks.c"]
        found = []
        for layout, lacking in LACKING.items():
            (folder / HEADER.name).write_text(re.sub(rf"X\(.*, ({lacking})\)", "", declarations))
            found += [layout] if support.run(argv).returncode == 0 else []
        return found

    def test_one_layout_matches_the_header(self):
        self.assertEqual(len(self.matching(support.HOST, HEADER.read_text())), 1)

    def test_the_last_layout_matches_the_header_of_the_newest_host(self):
        self.assertEqual(self.matching(support.newest_host(), HEADER.read_text()), [NEWEST_VERSION])

    def test_one_layout_matches_the_header_of_each_other_host(self):
        for prefix in support.other_hosts("include/llama.h"):
            self.assertEqual(len(self.matching(prefix, HEADER.read_text())), 1, prefix)

    def test_a_dropped_field_is_caught(self):
        declarations = HEADER.read_text().replace("X(uint32_t, n_ubatch, 512, ANY)", "")
        self.assertEqual(self.matching(support.HOST, declarations), [])

    def test_the_command_links_no_host(self):
        libraries = support.succeed(["ldd", support.LOCKSTEP]).stdout
        self.assertIn("libc.so", libraries)
        self.assertNotRegex(libraries, "libggml|libllama")
