/* The row follows from the heads and the splits from the counts, so each is swept densely against a few of
 * the other. Seeded draws then vary everything at once. */
#include "tests/common/util.h"
#include "tests/compat/tiles/audit.h"

enum { MAX_QUERY_ROWS = 1 << 30, DRAWS = 200000, MATMUL_DRAWS = 10 << 20, FEW_DRAWS = 50000 };

#define CACHE_TYPE(name) LS_##name,
static const enum ls_type cache_types[] = {LS_CACHE_TYPES(CACHE_TYPE)};
static const int head_sizes[][2] = {{32, 32},   {40, 40},   {64, 64},   {128, 128}, {192, 128},
                                    {256, 256}, {320, 256}, {512, 512}, {576, 512}};

/* Every size for the types that take one; for a float type, each side of every multiple of 32. */
static int next_size(enum ls_type type, int size) {
    return size + (ls_is_quantized(type) ? LS_GROUP : size % LS_GROUP ? LS_GROUP - 1 : 1);
}

static void sweep_sizes(struct audit *audit, struct usage *usage, struct attention_shape shape) {
    static const int tokens[] = {1, 9, 17, 33, 65, 4096};
    static const int keys[] = {1, LS_ATTENTION_MAX_KEYS};
    for (shape.k_size = next_size(shape.k_type, 0); shape.k_size <= LS_ATTENTION_MAX_K_SIZE;
         shape.k_size = next_size(shape.k_type, shape.k_size)) {
        for (shape.v_size = next_size(shape.v_type, 0); shape.v_size <= LS_ATTENTION_MAX_V_SIZE;
             shape.v_size = next_size(shape.v_type, shape.v_size)) {
            for (int64_t i = 0; i < COUNT(tokens) * COUNT(keys); i++) {
                shape.tokens = tokens[i % COUNT(tokens)];
                shape.keys = keys[i / COUNT(tokens)];
                audit_attention(audit, usage, H100_SMS, shape);
            }
        }
    }
}

/* Each power of two, and one under and over. */
static void sweep_keys(struct audit *audit, struct usage *usage, int sm_count, struct attention_shape shape) {
    for (int power = 1; power <= LS_ATTENTION_MAX_KEYS; power *= 2) {
        for (shape.keys = power - 1; shape.keys <= min64(power + 1, LS_ATTENTION_MAX_KEYS); shape.keys++) {
            audit_attention(audit, usage, sm_count, shape);
        }
    }
}

static void sweep_counts(struct audit *audit, struct usage *usage, struct attention_shape shape) {
    static const int tokens[] = {1, 5, 17, 512, 2048};
    for (int sm_count = 1; sm_count <= H100_SMS; sm_count++) {
        for (int64_t i = 0; i < COUNT(tokens); i++) {
            shape.kv_heads = i % 2 ? 8 : 1;
            shape.heads = shape.kv_heads * (1 + (sm_count + (int)i) % 16);
            shape.tokens = tokens[i];
            sweep_keys(audit, usage, sm_count, shape);
        }
    }
    shape.heads = shape.kv_heads = shape.tokens = 1;
    for (shape.keys = 1; shape.keys <= 2 * LS_ATTENTION_SPLIT_KEYS; shape.keys += 16) {
        audit_attention(audit, usage, H100_SMS, shape);
    }
    /* The most query rows there can be: in one head, and each in a head of its own. */
    shape.tokens = MAX_QUERY_ROWS;
    sweep_keys(audit, usage, H100_SMS, shape);
    shape.tokens = 1;
    shape.heads = shape.kv_heads = MAX_QUERY_ROWS >> 10;
    shape.streams = 1 << 10;
    sweep_keys(audit, usage, H100_SMS, shape);
}

/* From 1 to 2^bits, spread evenly over the powers of two. */
static int draw_count(struct rng *rng, int bits) {
    return 1 + (int)rng_below(rng, (int64_t)1 << rng_below(rng, bits + 1));
}

static int draw_size(struct rng *rng, enum ls_type type, int limit) {
    const int step = ls_block_elements(type);
    return step * (1 + (int)rng_below(rng, limit / step));
}

static struct attention_shape draw_attention(struct rng *rng) {
    struct attention_shape shape;
    shape.k_type = cache_types[rng_below(rng, COUNT(cache_types))];
    shape.v_type = cache_types[rng_below(rng, COUNT(cache_types))];
    shape.k_size = draw_size(rng, shape.k_type, LS_ATTENTION_MAX_K_SIZE);
    shape.v_size = draw_size(rng, shape.v_type, LS_ATTENTION_MAX_V_SIZE);
    shape.kv_heads = draw_count(rng, 6);
    shape.heads = shape.kv_heads * draw_count(rng, 7);
    shape.streams = draw_count(rng, 3);
    shape.tokens = draw_count(rng, 14);
    shape.keys = draw_count(rng, 22);
    shape.offset = 2 * (int)rng_below(rng, CACHE_ALIGNMENT / 2);
    shape.tuning = (int)rng_below(rng, ATTENTION_TUNINGS);
    return shape;
}

static struct matmul_shape draw_matmul(struct rng *rng) {
    struct matmul_shape shape = {.type = LS_I32};
    while (shape.type == LS_I32 || shape.type == LS_I64) {
        shape.type = (int)rng_below(rng, LS_TYPE_UNKNOWN);
    }
    shape.k = (int)ls_max(ls_block_elements(shape.type), shape.type == LS_F8 ? 16 : 8) * draw_count(rng, 15);
    shape.rows = draw_count(rng, 23);
    shape.tokens = draw_count(rng, 17);
    shape.parts = 1 + (int)rng_below(rng, LS_MATMUL_PARTS);
    shape.gated = shape.parts == 2 && rng_below(rng, 2);
    if (rng_below(rng, 2)) {
        shape.experts = draw_count(rng, 12);
        shape.used = (int)rng_below(rng, 17);
    }
    return shape;
}

static void sweep_matmuls(struct audit *audit, struct usage *usage, int draws) {
    struct rng rng = {2};
    for (int i = 0; i < draws; i++) {
        struct ls_target target = {.sm_count = 1 + (int)rng_below(&rng, 2 * (int64_t)H100_SMS),
                                   .table = i % LS_TABLE_COUNT,
                                   .dispatch = i % 3,
                                   .ptq1_mmvq_max = (int)rng_below(&rng, 9)};
        struct matmul_shape shape = draw_matmul(&rng);
        shape.rows *= i % 101 != 0;
        /* A tuning is a user's file, so any choice must be safe at any width. */
        for (int width = 0; i % 5 == 0 && width < LS_MATMUL_WIDTHS; width++) {
            target.tuned[shape.type][width] = (uint8_t)rng_below(&rng, LS_MOST_CANDIDATES + 3);
        }
        audit_matmul(audit, usage, target, shape);
    }
}

static void sweep_heads(struct audit *audit, struct usage *usage) {
    struct attention_shape shape = {.heads = 1, .kv_heads = 1, .streams = 1};
    for (int64_t i = 0; i < COUNT(cache_types) * COUNT(cache_types); i++) {
        shape.k_type = cache_types[i / COUNT(cache_types)];
        shape.v_type = cache_types[i % COUNT(cache_types)];
        for (shape.offset = 2; shape.offset >= 0; shape.offset -= 2) {
            sweep_sizes(audit, usage, shape);
        }
    }
    shape.offset = 0;
    for (int64_t i = 0; i < COUNT(head_sizes); i++) {
        shape.k_size = head_sizes[i][0];
        shape.v_size = head_sizes[i][1];
        shape.k_type = shape.v_type = LS_F16;
        sweep_counts(audit, usage, shape);
        if (shape.k_size % LS_GROUP == 0) {
            shape.k_type = shape.v_type = LS_Q8_0;
            sweep_counts(audit, usage, shape);
        }
    }
}

void sweep_shapes(struct audit *audit, struct usage *usage, bool in_full) {
    struct rng rng = {1};
    for (int i = 0; i < (in_full ? DRAWS : FEW_DRAWS); i++) {
        audit_attention(audit, usage, 1 + i % (2 * H100_SMS), draw_attention(&rng));
    }
    sweep_matmuls(audit, usage, in_full ? MATMUL_DRAWS : FEW_DRAWS);
    if (in_full || audit->plant == AUDIT_SPLITS_TESTED) {
        sweep_heads(audit, usage);
    }
}
