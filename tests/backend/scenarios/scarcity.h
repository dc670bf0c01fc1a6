/* Makes one of the plugin's allocations fail, and counts what it holds. An allocation is a call of the driver that
 * hands something out and, on the reference device, a call of the C library that does. */
#ifndef LS_TESTS_SCARCITY_H
#define LS_TESTS_SCARCITY_H

#include "tests/backend/scenarios/scenario.h"

struct scarcity_outcome {
    const char *refused; /* the function that was made to fail; NULL if there were not that many allocations */
    int held;            /* allocations since the beginning that have not been given back */
};

/* Allocation `number` fails, counting from 1. No backend may be alive at either call. */
void scarcity_begin(const struct stage *stage, int number);
struct scarcity_outcome scarcity_end(void);

/* What scarcity_end would give as `refused`. */
const char *scarcity_refused(void);

#endif
