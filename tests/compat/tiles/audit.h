/* Plans a shape with the plugin's own tile planner, and checks that the plan could be launched. */
#ifndef LS_TESTS_AUDIT_H
#define LS_TESTS_AUDIT_H

#include "compat/tiles/tiles.h"

#define CHECKS(X)                                                                                                      \
    X(VALUES, "values")                                                                                                \
    X(SHARED_MEMORY, "shared-memory")                                                                                  \
    X(SPLIT_KEYS, "split-keys")                                                                                        \
    X(LAUNCHES, "launches")                                                                                            \
    X(SCRATCH_SIZE, "scratch-size")                                                                                    \
    X(SCRATCH_LIMIT, "scratch-limit")                                                                                  \
    X(CACHE_RESERVED, "cache-reserved")                                                                                \
    X(INVARIANT, "invariant")                                                                                          \
    X(ONLINE, "online")                                                                                                \
    X(TOKENS, "tokens")                                                                                                \
    X(ACTIVATION_PADDING, "activation-padding")                                                                        \
    X(EXPERT_ID_PADDING, "expert-id-padding")                                                                          \
    X(EXPERT_TILES, "cohorts")                                                                                         \
    X(STAGES, "stages")                                                                                                \
    X(K_SLICES, "pieces")                                                                                              \
    X(MATMUL_SCRATCH, "matmul-scratch")                                                                                \
    X(RESERVED, "reserved")                                                                                            \
    X(ROWS_REACHED, "rows-reached")                                                                                    \
    X(ROWS_TESTED, "rows-tested")                                                                                      \
    X(SPLITS_TESTED, "splits-tested")
#define AUDIT_ITEM(item, name) AUDIT_##item,
enum audit_check { CHECKS(AUDIT_ITEM) AUDIT_CHECK_COUNT };

enum { H100_SMS = 132, ATTENTION_TUNINGS = 9, CACHE_ALIGNMENT = 16, MOST_TABLE_ROWS = 8 };

/* What a set of plans made use of. Rows are indexed by whether they were split. */
struct usage {
    int64_t plans, matmul_plans, largest_attention_scratch;
    int64_t attention_rows[LS_ATTENTION_TILES][2], matmul_rows[LS_TABLE_COUNT][MOST_TABLE_ROWS][2];
    int64_t in_several_launches, in_several_passes;
    bool split_counts[H100_SMS + 1];
};

struct audit {
    enum audit_check plant; /* AUDIT_CHECK_COUNT for none */
    int64_t failures[AUDIT_CHECK_COUNT];
};

struct attention_shape {
    enum ls_type k_type, v_type;
    int k_size, v_size;
    int heads, kv_heads, streams;
    int tokens, keys;
    int offset; /* bytes by which the caches lie off their best alignment */
    int tuning; /* one of the ATTENTION_TUNINGS that a tuner can store, of which 0 is none */
};

struct matmul_shape {
    enum ls_type type;
    int k, rows, tokens;
    int parts;
    bool gated;
    int experts, used; /* with none, a dense product; with none used, a stack of matrices without ids */
};

struct matmul_table {
    const char *name;
    int shared;
    struct ls_tile rows[MOST_TABLE_ROWS + 1], spares[MOST_TABLE_ROWS + 1]; /* each then has one of zeros */
};

extern const struct matmul_table matmul_tables[LS_TABLE_COUNT];
extern const char *const type_names[LS_TYPE_UNKNOWN];
extern const char *const audit_names[AUDIT_CHECK_COUNT];

/* Counts a failure, and prints the first few of each check. */
void audit_fail(struct audit *audit, enum audit_check check, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Under Hopper's table, under Turing's, and under one of those between them in turn. */
void audit_attention(struct audit *audit, struct usage *usage, int sm_count, struct attention_shape shape);
void audit_online(struct audit *audit, struct ls_target target, struct ls_attention_args args);
void audit_matmul(struct audit *audit, struct usage *usage, struct ls_target target, struct matmul_shape shape);

/* Shapes from end to end of what the plugin accepts, on 1 to 132 SMs. Unless `in_full`, a few suffice. */
void sweep_shapes(struct audit *audit, struct usage *usage, bool in_full);

/* The shapes of the op suite's cases that have one of these flags, on 132 SMs. */
void sweep_suite(struct audit *audit, struct usage *usage, unsigned flags);

#endif
