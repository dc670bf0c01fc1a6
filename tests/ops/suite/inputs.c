#include "tests/ops/suite/inputs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Timing needs plausible values, not distinct ones, and gigabytes take long to draw. */
#define TIMING_PERIOD MIB

const char *const form_names[] = {FORMS(NAME_ITEM)};

struct filling {
    const struct slot *slot;
    uint64_t seed;
    shaper *shape;
    const void *arg;
    bool blocks, whole;
    enum scales scales; /* of blocks */
};

/* Each row has a generator of its own, so the number of threads plays no part. */
static void fill_rows(void *arg, int64_t begin, int64_t end) {
    const struct filling *job = arg;
    const tensor *t = job->slot->tensor;
    float *values = allocate((size_t)t->ne[0] * sizeof *values);
    for (int64_t row = begin; row < end; row++) {
        struct rng rng = {hash_bytes(job->seed, &row, sizeof row)};
        uint8_t *bytes = job->slot->initial + (size_t)row * t->nb[1];
        if (job->blocks) {
            draw_blocks(t->type, job->scales, &rng, bytes, t->nb[1]);
            continue;
        }
        for (int64_t i = 0; i < t->ne[0]; i++) {
            values[i] = rng_normal(&rng);
        }
        if (job->shape) {
            job->shape(&(struct draft){values, t->ne[0], row, row_index(t, row), &rng}, job->arg);
        }
        encode(t->type, values, bytes, t->ne[0]);
    }
    free(values);
}

static void run_filling(struct problem *p, tensor *leaf, struct filling job) {
    struct slot *slot = slot_of(p, leaf);
    int64_t rows = p->purpose == FOR_SUPPORT ? 0 : ggml_nrows(leaf);
    if (p->purpose == FOR_TIMING && !job.whole) {
        rows = min64(rows, (int64_t)(TIMING_PERIOD / leaf->nb[1]) + 1);
        slot->period = (size_t)rows * leaf->nb[1];
    }
    job.slot = slot;
    job.seed = rng_next(&p->rng);
    parallel_for(rows, (int64_t)leaf->nb[1], fill_rows, &job);
}

void fill(struct problem *p, tensor *leaf, shaper *shape, const void *arg) {
    run_filling(p, leaf, (struct filling){.shape = shape, .arg = arg});
}

void fill_whole(struct problem *p, tensor *leaf, shaper *shape, const void *arg) {
    run_filling(p, leaf, (struct filling){.shape = shape, .arg = arg, .whole = true});
}

void scale_draft(const struct draft *draft, float factor) {
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] *= factor;
    }
}

void spread_exponents(const struct draft *draft, int low, int high) {
    for (int64_t i = 0; i < draft->length; i++) {
        draft->values[i] = ldexpf(draft->values[i], low + (int)rng_below(draft->rng, high - low + 1));
    }
}

tensor *random_input(struct problem *p, enum ggml_type type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    tensor *t = problem_input(p, type, ne0, ne1, ne2, ne3);
    fill(p, t, NULL, NULL);
    return t;
}

static tensor *formed(struct problem *p, enum ggml_type type, const int64_t ne[4], enum form form, struct filling job) {
    const int64_t block = ggml_blck_size(type);
    int64_t stored[4] = {ne[0] + (form == FORM_PADDED ? 3 * block : 0), ne[1], ne[2], ne[3]};
    if (form == FORM_PERMUTED || form == FORM_TRANSPOSED) {
        const int other = form == FORM_PERMUTED ? 2 : 0;
        stored[1] = ne[other];
        stored[other] = ne[1];
    }
    tensor *leaf = problem_input(p, type, stored[0], stored[1], stored[2], stored[3]);
    run_filling(p, leaf, job);
    switch (form) {
    case FORM_PADDED: return slice(p, leaf, 0, block, ne[0]);
    case FORM_PERMUTED: return permuted(p, leaf);
    case FORM_TRANSPOSED: return ggml_transpose(p->ctx, leaf);
    default: return leaf;
    }
}

tensor *formed_input(struct problem *p, enum ggml_type type, const int64_t ne[4], enum form form, shaper *shape,
                     const void *arg) {
    return formed(p, type, ne, form, (struct filling){.shape = shape, .arg = arg});
}

struct shape_name shape_name(const int64_t ne[4]) {
    struct shape_name name = {""};
    const int dims = ne[3] != 1 ? 4 : ne[2] != 1 ? 3 : 2;
    for (int d = 0; d < dims; d++) {
        const size_t used = strlen(name.text);
        snprintf(name.text + used, sizeof name.text - used, "%s%" PRId64, d ? "x" : "", ne[d]);
    }
    return name;
}

void shape_varied_rows(const struct draft *draft, const void *unused) {
    (void)unused;
    scale_draft(draft, draft->row % 7 == 5 ? 0 : ldexpf(1, (int)(draft->row * 11 % 25) - 12));
}

void shape_edges(const struct draft *draft, const void *unused) {
    static const float edges[] = {0,          0x1p-149F,  0x1p-126F, 0x1p-25F,        0x3p-25F, 0x1p-14F,
                                  0x1.002p0F, 0x1.006p0F, 0x1.01p0F, 0x1.03p0F,       88.5F,    104,
                                  65504,      65519,      65520,     0x1.fffffep127F, INFINITY};
    (void)unused;
    for (int64_t i = 0; i < draft->length; i++) {
        const int64_t pick = rng_below(draft->rng, 2 * COUNT(edges));
        float *x = &draft->values[i];
        *x = pick < COUNT(edges) ? copysignf(edges[pick], *x) : ldexpf(*x, (int)rng_below(draft->rng, 48) - 30);
    }
}

void shape_edges_and_nan(const struct draft *draft, const void *unused) {
    shape_edges(draft, unused);
    draft->values[rng_below(draft->rng, draft->length)] = NAN;
}

static void shape_weights(const struct draft *draft, const void *unused) {
    (void)unused;
    scale_draft(draft, 0.1F);
}

tensor *formed_weights(struct problem *p, enum ggml_type type, const int64_t ne[4], enum form form,
                       enum scales scales) {
    const struct filling job = {.shape = shape_weights, .blocks = ggml_is_quantized(type), .scales = scales};
    tensor *t = formed(p, type, ne, form, job);
    slot_of(p, t)->weight = true;
    return t;
}

tensor *random_weights(struct problem *p, enum ggml_type type, int64_t k, int64_t rows) {
    return formed_weights(p, type, (int64_t[]){k, rows, 1, 1}, FORM_DENSE, SCALES_SANE);
}

void spoil_rows(struct problem *p, const tensor *weights) {
    const enum ggml_type type = weights->type;
    for (int64_t row = 1; row < ggml_nrows(weights); row += 5) {
        const int64_t block = rng_below(&p->rng, weights->ne[0] / ggml_blck_size(type));
        uint8_t *bytes = (uint8_t *)host_data(p, weights) + row * weights->nb[1] + block * weights->nb[0];
        const float bad = row % 2 ? INFINITY : NAN;
        if (!ggml_is_quantized(type)) {
            encode(type, type == TYPE_F8 ? &(float){NAN} : &bad, bytes, 1);
        } else if (row % 3 || !set_half_offset(type, bytes, ggml_fp32_to_fp16(bad))) {
            set_half_scale(type, bytes, ggml_fp32_to_fp16(bad));
        }
    }
}

tensor *random_indices(struct problem *p, enum ggml_type type, int64_t limit, int64_t ne0, int64_t ne1, int64_t ne2) {
    tensor *t = problem_input(p, type, ne0, ne1, ne2, 1);
    void *data = host_data(p, t);
    for (int64_t run = 0; run < ne1 * ne2; run++) {
        int64_t *order = rng_permutation(&p->rng, limit);
        for (int64_t i = 0; i < ne0; i++) {
            if (type == GGML_TYPE_I64) {
                ((int64_t *)data)[run * ne0 + i] = order[i % limit];
            } else {
                ((int32_t *)data)[run * ne0 + i] = (int32_t)order[i % limit];
            }
        }
        free(order);
    }
    return t;
}

tensor *positions_from(struct problem *p, int32_t first, int64_t count) {
    tensor *t = problem_input(p, GGML_TYPE_I32, count, 1, 1, 1);
    for (int32_t i = 0; i < count; i++) {
        ((int32_t *)host_data(p, t))[i] = first + i;
    }
    return t;
}

void fill_junk(struct rng *rng, uint8_t *bytes, size_t size) {
    static const uint32_t patterns[] = {0xffffffff, 0x7c007c00, 0xfc007c00, 0x7bff7bff,
                                        0x7f807f80, 0x7f800000, 0xff7f7f7f};
    const uint32_t pattern = patterns[rng_below(rng, COUNT(patterns))];
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (uint8_t)(pattern >> (i % 4 * 8));
    }
}
