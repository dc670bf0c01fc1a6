/* Perf mode, for one case. */
#ifndef LS_TESTS_PERF_H
#define LS_TESTS_PERF_H

#include "tests/ops/cases/cases.h"

#include <ggml-backend.h>

/* The peer runs twice, on separate backends and memory: the gap between the two is the noise. */
enum { ARM_PLUGIN, ARM_PEER, ARM_PEER_AGAIN, ARM_COUNT };

void perf_heading(bool with_peer);

/* Prints a line of timings, or reports why there is none. The peer's backends may be NULL. */
void perf_case(ggml_backend_t const backends[ARM_COUNT], const struct test_case *c, struct verdict *verdict);

#endif
