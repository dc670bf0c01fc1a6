/* The case list, which drives every mode. */
#ifndef LS_TESTS_CASES_H
#define LS_TESTS_CASES_H

#include "tests/ops/suite/problem.h"

enum case_flags {
    SMALL = 1,   /* quick on the reference device */
    LARGE = 2,   /* wants a GPU */
    PERF = 4,    /* a shape of a real model, for timing */
    REFUSED = 8, /* the plugin must decline its last node; it is never run */
    ABSENT = 16, /* this host cannot build it. A case of an op that the host lacks gets the flag by itself. */
};

/* The op of every case that has several nodes for the plugin to fuse. */
#define FUSED "FUSED"

typedef void builder(struct problem *p, const void *params);

struct test_case {
    const char *op;
    char name[112]; /* no spaces; unique within the op; seeds the inputs */
    unsigned flags;
    builder *build;
    void *params;
};

/* Copies *params. The rest of the arguments format the name. */
#define ADD_CASE(op, flags, build, params, ...) add_case(op, flags, build, params, sizeof *(params), __VA_ARGS__)
void add_case(const char *op, unsigned flags, builder *build, const void *params, size_t size, const char *format, ...)
    __attribute__((format(printf, 6, 7)));

/* Every case that this host can build, those of one op together; and the others. */
const struct test_case *all_cases(int *count);
const struct test_case *absent_cases(int *count);

/* The case's graphs and inputs, not yet finished. */
struct problem *build_case(const struct test_case *c, enum purpose purpose);

void add_elementwise_cases(void);
void add_copy_cases(void);
void add_row_cases(void);
void add_rope_cases(void);
void add_function_cases(void);
void add_place_cases(void);
void add_reduce_cases(void);
void add_sort_cases(void);
void add_linear_cases(void);
void add_pooling_cases(void);
void add_convolution_cases(void);
void add_resample_cases(void);
void add_hyper_cases(void);
void add_recurrence_cases(void);
void add_delta_mixer_cases(void);
void add_gate_cases(void);
void add_routing_cases(void);
void add_matmul_cases(void);
void add_integer_sum_cases(void);
void add_range_cases(void);
void add_order_free_cases(void);
void add_format_cases(void);
void add_expert_cases(void);
void add_attention_cases(void);
void add_indexer_cases(void);
void add_fusion_cases(void);
void add_residual_cases(void);
void add_head_cases(void);
void add_hadamard_cases(void);
void add_layer_cases(void);
void add_routed_cases(void);
void add_encoder_cases(void);

#endif
