/* What each op should give, worked out apart from the plugin: in float64, or as exact bytes. */
#ifndef LS_TESTS_ORACLE_H
#define LS_TESTS_ORACLE_H

#include "tests/ops/suite/problem.h"

/* Holds a node's result against the oracle. The problem has the node's sources; `got` is the bytes of the
 * node's slot after it ran. */
void oracle_check(const struct problem *p, const tensor *node, const uint8_t *got, struct verdict *verdict);

/* One row of a result. In `out`, NaN asks for NaN and infinity for anything that is not finite. */
struct row_query {
    const struct problem *p;
    const tensor *node;
    struct row_index at;
    double *out;
    float *a, *b; /* each with room for longest_row(node) values */
};

/* Of the node and its sources. */
int64_t longest_row(const tensor *node);

struct row_oracle {
    void (*evaluate)(const struct row_query *query);
    double bound; /* on the NMSE */
    int64_t cost; /* operations for one row */
    double faint; /* a row is judged as if its elements were at least this large */
};

/* `evaluate` is NULL for an op that only moves or converts data. */
struct row_oracle row_oracle_for(const struct problem *p, const tensor *node);

/* For such an op: writes the result into `stage_bytes`, which hold the node's slot as it was before. */
void oracle_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes);

/* The ops of routers, samplers and recurrent layers. These are asked first: the one gives a NULL `evaluate`, and
 * the other false, for a node that it does not define. */
struct row_oracle model_oracle_for(const struct problem *p, const tensor *node);
bool model_oracle_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes);

#endif
