"""compat/llama/sampler.h against each host's own llama.h."""

import unittest

import support

CHECKS = r"""
#include "compat/llama/sampler.h"
#include <llama.h>

#define SAME(ours, theirs, name) \
    _Static_assert(offsetof(struct ours, name) == offsetof(theirs, name) && \
                   sizeof(struct ours) == sizeof(theirs), #theirs "." #name);
#define DECLARED(result, name, parameters) _Static_assert(sizeof &name, #name);

SAME(ls_llama_bias, llama_logit_bias, bias)
SAME(ls_llama_candidate, llama_token_data, logit)
SAME(ls_llama_candidates, llama_token_data_array, size)
SAME(ls_llama_candidates, llama_token_data_array, selected)
SAME(ls_llama_candidates, llama_token_data_array, sorted)
_Static_assert(sizeof(llama_sampler_chain_params) == sizeof(bool), "the chain's parameters");
_Static_assert(LS_LLAMA_RANDOM_SEED == LLAMA_DEFAULT_SEED, "the seed");
_Static_assert(LS_LLAMA_TOKEN_SPECIAL ==
               (LLAMA_TOKEN_ATTR_UNKNOWN | LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_USER_DEFINED), "");
LS_LLAMA_SAMPLER_CALLS(DECLARED)
"""


class Samplers(unittest.TestCase):
    def check(self, prefix):
        source = support.scratch(self) / "checks.c"
        source.write_text(CHECKS)
        support.succeed(["cc", "-fsyntax-only", "-I", prefix / "include", "-I", support.ROOT, source])

    def test_they_match_the_header(self):
        self.check(support.HOST)

    def test_they_match_the_header_of_the_newest_host(self):
        self.check(support.newest_host())
