/* Support mode and test mode, for one case. */
#ifndef LS_TESTS_CHECK_H
#define LS_TESTS_CHECK_H

#include "tests/ops/cases/cases.h"

#include <ggml-backend.h>

struct bench {
    ggml_backend_t backend;
    ggml_backend_t reference; /* NULL when there is nothing to compare with */
    ggml_backend_t cpu;       /* ggml's scheduler insists on one */
    bool once;                /* compute and hash each case, with no check that needs more work */
    bool is_foreign;          /* the backend is not Lockstep */
    bool may_vary;            /* BATCH_INVARIANT is off, so attention is held to float64 and to no other bits */
    int repeats;              /* runs to add to the usual three */
};

void check_support(const struct bench *bench, const struct test_case *c, struct verdict *verdict);
void check_case(const struct bench *bench, const struct test_case *c, struct verdict *verdict);

/* False once the device cannot scale a vector, as after a GPU fault. */
bool device_works(ggml_backend_t backend);

#endif
