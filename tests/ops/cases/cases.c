#include "tests/ops/cases/cases.h"

#include "tests/ops/suite/releases.h"

#include <stdarg.h>
#include <string.h>

enum { MAX_CASES = 32768, BUCKETS = 2 * MAX_CASES };

static struct test_case added[MAX_CASES], cases[MAX_CASES];
static int n_cases, n_absent; /* the absent ones end the list */

static uint64_t seed_of(const struct test_case *c) {
    return hash_bytes(hash_bytes(0, c->op, strlen(c->op)), c->name, strlen(c->name));
}

/* Where the case of this op and name is, or would be, kept. */
static struct test_case **bucket_for(const struct test_case *c) {
    static struct test_case *buckets[BUCKETS];
    uint64_t i = seed_of(c) % BUCKETS;
    while (buckets[i] && (strcmp(buckets[i]->op, c->op) != 0 || strcmp(buckets[i]->name, c->name) != 0)) {
        i = (i + 1) % BUCKETS;
    }
    return &buckets[i];
}

void add_case(const char *op, unsigned flags, builder *build, const void *params, size_t size, const char *format,
              ...) {
    struct test_case c = {.op = op, .build = build};
    va_list args;
    va_start(args, format);
    const int length = vsnprintf(c.name, sizeof c.name, format, args); // NOLINT(clang-analyzer-valist.*)
    va_end(args);
    GGML_ASSERT(n_cases < MAX_CASES && length < (int)sizeof c.name);
    /* Sweeps cross, and a name spells out every parameter, so a known name is the same case. */
    struct test_case **bucket = bucket_for(&c);
    if (!*bucket) {
        c.params = duplicate(params, size);
        *bucket = &added[n_cases++];
        **bucket = c;
    }
    (*bucket)->flags |= flags;
}

static void group_by_op(void) {
    for (int first = 0, done = 0; first < n_cases; first++) {
        const char *op = added[first].op;
        const bool lacks_op = op && strcmp(op, FUSED) != 0 && !host_has_op(op);
        for (int i = first; op && i < n_cases; i++) {
            if (added[i].op && strcmp(added[i].op, op) == 0) {
                cases[lacks_op || added[i].flags & ABSENT ? n_cases - ++n_absent : done++] = added[i];
                added[i].op = NULL;
            }
        }
    }
}

const struct test_case *all_cases(int *count) {
    if (n_cases == 0) {
        /* The simplest come first: a GPU fault ends the run. */
        add_elementwise_cases();
        add_copy_cases();
        add_row_cases();
        add_rope_cases();
        add_function_cases();
        add_place_cases();
        add_reduce_cases();
        add_sort_cases();
        add_linear_cases();
        add_pooling_cases();
        add_convolution_cases();
        add_resample_cases();
        add_hyper_cases();
        add_recurrence_cases();
        add_delta_mixer_cases();
        add_gate_cases();
        add_routing_cases();
        add_matmul_cases();
        add_integer_sum_cases();
        add_range_cases();
        add_order_free_cases();
        add_format_cases();
        add_expert_cases();
        add_attention_cases();
        add_indexer_cases();
        add_fusion_cases();
        add_residual_cases();
        add_head_cases();
        add_hadamard_cases();
        add_layer_cases();
        add_routed_cases();
        add_encoder_cases();
        group_by_op();
    }
    *count = n_cases - n_absent;
    return cases;
}

const struct test_case *absent_cases(int *count) {
    int present = 0;
    const struct test_case *first = all_cases(&present);
    *count = n_absent;
    return first + present;
}

struct problem *build_case(const struct test_case *c, enum purpose purpose) {
    struct problem *p = problem_new(seed_of(c), c->flags & REFUSED ? FOR_SUPPORT : purpose);
    c->build(p, c->params);
    return p;
}
