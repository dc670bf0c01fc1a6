/* The definitions of the ops of routers, samplers and recurrent layers. */
#include "tests/ops/oracle.h"

struct row_oracle model_oracle_for(const struct problem *p, const tensor *node) {
    (void)p, (void)node;
    return (struct row_oracle){0};
}

bool model_oracle_bytes(const struct problem *p, const tensor *node, uint8_t *slot_bytes) {
    (void)p, (void)node, (void)slot_bytes;
    return false;
}
