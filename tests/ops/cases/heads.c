/* What lies between a layer's projections and its attention, which the plugin may launch as one. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

#define WRITES(X)                                                                                                      \
    X(WRITE_PLAIN, "")                                                                                                 \
    X(KEYS_ONLY, "/keys-only")                                                                                         \
    X(KEYS_KEPT, "/keys-kept")                                                                                         \
    X(OTHER_ANGLES, "/other-angles")                                                                                   \
    X(QUERIES_IN_PLACE, "/in-place")                                                                                   \
    X(KEYS_OVER_QUERIES, "/keys-over-queries")                                                                         \
    X(QUERIES_OVER_VALUES, "/queries-over-values")                                                                     \
    X(ONE_CACHE, "/values-over-keys")                                                                                  \
    X(NORM_KEPT, "/norm-kept")                                                                                         \
    X(QUERIES_OVER_GAIN, "/queries-over-gain")                                                                         \
    X(TURNED_TWICE, "/turned-twice")                                                                                   \
    X(SCALED_FIRST, "/scaled-first")                                                                                   \
    X(BOTH_OFFSET, "/both-offset") /* from here on, half of a head turns, under YaRN */                                \
    X(BOTH_BACK, "/both-back")                                                                                         \
    X(KEYS_OFFSET, "/keys-offset")                                                                                     \
    X(KEYS_BACK, "/keys-back")                                                                                         \
    X(KEYS_UNROUNDED, "/keys-unrounded")
enum write { WRITES(ENUM_ITEM) };
static const char *const write_names[] = {WRITES(NAME_ITEM)};

/* GAINED norms the queries and keys. SCALED norms the values too, and scales the queries. */
#define NORMS(X)                                                                                                       \
    X(BARE, "")                                                                                                        \
    X(GAINED, "norm-")                                                                                                 \
    X(SCALED, "norm-scale-")
enum norms { NORMS(ENUM_ITEM) };
static const char *const norm_names[] = {NORMS(NAME_ITEM)};

/* Queries and keys are rotated, then keys and values go to their caches. */
struct cache_write {
    enum ggml_type type;
    int size, heads, kv_heads, n, mode;
    enum write write;
    enum norms norms;
};

static tensor *with_norm(struct problem *p, const struct cache_write *c, tensor *x) {
    return c->norms == BARE
               ? x
               : ggml_mul(p->ctx, ggml_rms_norm(p->ctx, x, 1e-6F), random_input(p, GGML_TYPE_F32, c->size, 1, 1, 1));
}

static tensor *turned(struct problem *p, const struct cache_write *c, tensor *x, tensor *positions, bool keys) {
    const enum write write = c->write;
    if (write < BOTH_OFFSET) {
        return ggml_rope(p->ctx, x, positions, keys && write == OTHER_ANGLES ? c->size / 2 : c->size, c->mode);
    }
    tensor *node = (write == BOTH_BACK || (keys && write == KEYS_BACK) ? ggml_rope_ext_back : ggml_rope_ext)(
        p->ctx, x, positions, NULL, c->size / 2, c->mode, 4096, 1e4F, 0.25F, 1, 1, 32, 1);
    node->op_params[3] = keys && write == KEYS_UNROUNDED;
    node->op_params[15] = write == BOTH_OFFSET || (keys && write == KEYS_OFFSET) ? 10 : 0;
    return node;
}

static void build_cache_write(struct problem *p, const void *params) {
    const struct cache_write *c = params;
    const int64_t row = (int64_t)c->size * c->kv_heads;
    tensor *positions = positions_from(p, 1000, c->n);
    tensor *cells = random_indices(p, c->n % 2 ? GGML_TYPE_I64 : GGML_TYPE_I32, c->n + 9, c->n, 1, 1);
    tensor *q = random_input(p, GGML_TYPE_F32, c->size, c->heads, c->n, 1);
    tensor *k = random_input(p, GGML_TYPE_F32, c->size, c->kv_heads, c->n, 1);
    tensor *v = random_input(p, GGML_TYPE_F32, row, c->n, 1, 1);
    tensor *normed_q = with_norm(p, c, q);
    tensor *turned_q =
        turned(p, c, c->write == SCALED_FIRST ? ggml_scale(p->ctx, normed_q, 3) : normed_q, positions, false);
    tensor *turned_k = turned(p, c, with_norm(p, c, k), positions, true);
    if (c->write == TURNED_TWICE) {
        turned_q = ggml_rope(p->ctx, turned_q, positions, c->size, c->mode);
    }
    if (c->norms == SCALED) {
        turned_q = ggml_scale_bias(p->ctx, turned_q, 0.3F, 0.25F);
    }
    switch (c->write) {
    case QUERIES_IN_PLACE: overlay(turned_q, q, 0); break;
    case KEYS_OVER_QUERIES: overlay(turned_k, q, 0); break;
    case QUERIES_OVER_VALUES: overlay(turned_q, v, 0); break;
    case QUERIES_OVER_GAIN: overlay(turned_q, normed_q->src[1], 0); break;
    default: break;
    }
    if (c->write != KEYS_ONLY) {
        problem_output(p, turned_q);
    }
    tensor *cache = random_input(p, c->type, row, c->n + 9, 1, 1);
    problem_output(p, ggml_set_rows(p->ctx, cache, ggml_reshape_2d(p->ctx, turned_k, row, c->n), cells));
    if (c->norms == SCALED) {
        v = ggml_rms_norm(p->ctx, ggml_reshape_3d(p->ctx, v, c->size, c->kv_heads, c->n), 1e-5F);
        v = ggml_reshape_2d(p->ctx, v, row, c->n);
    }
    if (c->write != KEYS_ONLY) {
        cache = c->write == ONE_CACHE ? cache : random_input(p, c->type, row, c->n + 9, 1, 1);
        problem_output(p, ggml_set_rows(p->ctx, cache, v, cells));
    }
    if (c->write == KEYS_KEPT) {
        problem_output(p, turned_k);
    }
    if (c->write == NORM_KEPT) {
        problem_output(p, normed_q);
    }
}

static void add_cache_write(unsigned flags, struct cache_write c) {
    ADD_CASE(FUSED, flags, build_cache_write, &c, "%srope-cache/%s/d%d/h%d-%d/n%d/%s%s/", norm_names[c.norms],
             ggml_type_name(c.type), c.size, c.heads, c.kv_heads, c.n, c.mode ? "halves" : "adjacent",
             write_names[c.write]);
}

/* Latent attention: each query joins its product with the absorbed keys to its rotated part, and the one key joins the
 * normed latent to its own. */
static void build_latent(struct problem *p, const void *params) {
    enum { TURNED = 64, UNTURNED = 32 };
    const struct cache_write *c = params;
    struct ggml_context *ctx = p->ctx;
    const int64_t row = c->size + TURNED;
    tensor *positions = positions_from(p, 1000, c->n);
    tensor *q = random_input(p, GGML_TYPE_F32, row, c->heads, c->n, 1);
    tensor *kv = random_input(p, GGML_TYPE_F32, row, c->n, 1, 1);
    tensor *keys =
        formed_weights(p, GGML_TYPE_Q8_0, (int64_t[]){UNTURNED, c->size, c->heads, 1}, FORM_DENSE, SCALES_SANE);
    tensor *absorbed = permuted(p, ggml_mul_mat(ctx, keys, permuted(p, slice(p, q, 0, 0, UNTURNED))));
    tensor *queries =
        ggml_concat(ctx, absorbed, ggml_rope(ctx, slice(p, q, 0, UNTURNED, TURNED), positions, TURNED, c->mode), 0);
    problem_output(p, c->write == QUERIES_IN_PLACE ? overlay(queries, q, 0) : queries);
    tensor *latent = ggml_reshape_3d(ctx, with_norm(p, c, slice(p, kv, 0, 0, c->size)), c->size, 1, c->n);
    tensor *part = ggml_view_3d(ctx, kv, TURNED, 1, c->n, kv->nb[1], kv->nb[1], (size_t)c->size * sizeof(float));
    tensor *key = ggml_concat(ctx, latent, ggml_rope(ctx, part, positions, TURNED, c->mode), 0);
    tensor *cells = random_indices(p, GGML_TYPE_I64, c->n + 9, c->n, 1, 1);
    problem_output(p, ggml_set_rows(ctx, random_input(p, c->type, row, c->n + 9, 1, 1),
                                    ggml_reshape_2d(ctx, key, row, c->n), cells));
    if (c->write == KEYS_KEPT) {
        problem_output(p, key);
    }
}

/* A concat in the place of the heads that it starts from, which one launch would overwrite while it reads them. */
static void build_joined_in_place(struct problem *p, const void *params) {
    const struct cache_write *c = params;
    struct ggml_context *ctx = p->ctx;
    tensor *room = random_input(p, GGML_TYPE_F32, c->size, c->heads, 2 * (int64_t)c->n, 1);
    tensor *other = random_input(p, GGML_TYPE_F32, c->size, c->heads, c->n, 1);
    tensor *positions = positions_from(p, 1000, c->n);
    tensor *joined = ggml_concat(ctx, ggml_rope(ctx, slice(p, room, 2, 0, c->n), positions, c->size, c->mode),
                                 ggml_rope(ctx, other, positions, c->size, c->mode), 0);
    problem_output(p, overlay(joined, room, 0));
}

/* Every third row has a K block that is refined. */
static void shape_some_outliers(const struct draft *draft, const void *unused) {
    (void)unused;
    draft->values[draft->row * 37 % draft->length] *= draft->row % 3 ? 1.0F : 3000.0F;
}

/* The product with the values after latent attention, which the host copies into the order of the tokens. */
static void build_values(struct problem *p, const void *params) {
    const struct cache_write *c = params;
    tensor *x = random_input(p, GGML_TYPE_F32, c->size, c->heads, c->n, 1);
    tensor *values = formed_weights(p, c->type, (int64_t[]){c->size, 48, c->heads, 1}, FORM_DENSE, SCALES_SANE);
    tensor *copy = ggml_cont(p->ctx, permuted(p, ggml_mul_mat(p->ctx, values, permuted(p, x))));
    problem_output(p, c->write == QUERIES_IN_PLACE ? overlay(copy, x, 0) : copy);
}

/* The same with the projection that reads the copy. Here `kv_heads` is the length of a head's values. */
static void build_projected_values(struct problem *p, const void *params) {
    const struct cache_write *c = params;
    struct ggml_context *ctx = p->ctx;
    const int64_t width = (int64_t)c->kv_heads * c->heads;
    tensor *x = problem_input(p, GGML_TYPE_F32, c->size, c->heads, c->n, 1);
    fill(p, x, shape_some_outliers, NULL);
    tensor *values =
        formed_weights(p, c->type, (int64_t[]){c->size, c->kv_heads, c->heads, 1}, FORM_DENSE, SCALES_SANE);
    tensor *heads = ggml_mul_mat(ctx, values, permuted(p, x));
    tensor *copy = ggml_cont(ctx, permuted(p, heads));
    problem_output(
        p, ggml_mul_mat(ctx, random_weights(p, GGML_TYPE_Q8_0, width, 24), ggml_reshape_2d(ctx, copy, width, c->n)));
    problem_output(p, c->write == KEYS_KEPT ? copy : heads);
}

static void add_projected_values(enum ggml_type type, int size, int length, int n, enum write write) {
    const struct cache_write c = {type, size, 6, length, n, 0, write, BARE};
    ADD_CASE(FUSED, SMALL, build_projected_values, &c, "latent/projected/%s/k%d/m%d/n%d%s/", ggml_type_name(type), size,
             length, n, write_names[write]);
}

/* A GPU has a kernel for stacks of most of these types, with rows of up to two K blocks. */
static void add_short_stacks(void) {
    static const enum ggml_type stacked[] = {GGML_TYPE_Q4_0, GGML_TYPE_Q5_0,   GGML_TYPE_Q5_1,
                                             GGML_TYPE_Q8_0, GGML_TYPE_IQ4_NL, GGML_TYPE_Q4_K,
                                             GGML_TYPE_Q5_K, GGML_TYPE_Q6_K,   GGML_TYPE_F16};
    static const int sizes[] = {32, 96, 128, 288, 256, 512};
    static const int widths[] = {1, 5, 11, 40};
    for (int i = 0; i < COUNT(stacked); i++) {
        for (int j = 0; j < COUNT(sizes); j++) {
            if (sizes[j] % length_step(stacked[i]) == 0) {
                add_projected_values(stacked[i], sizes[j], j % 3 ? 64 : 48, widths[(i + j) % COUNT(widths)],
                                     WRITE_PLAIN);
            }
        }
    }
    add_projected_values(GGML_TYPE_Q8_0, 256, 64, 5, KEYS_KEPT);
}

static void add_values(int heads, int n, enum write write) {
    const struct cache_write c = {GGML_TYPE_Q8_0, 256, heads, 1, n, 0, write, BARE};
    ADD_CASE(FUSED, SMALL, build_values, &c, "latent/values/h%d/n%d%s/", heads, n, write_names[write]);
}

static void add_latent(enum ggml_type type, int size, int n, enum write write) {
    const struct cache_write c = {type, size, 5, 1, n, 0, write, GAINED};
    ADD_CASE(FUSED, SMALL, build_latent, &c, "latent/%s/d%d/n%d%s/", ggml_type_name(type), size, n, write_names[write]);
}

static const enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_F32, GGML_TYPE_Q8_0};

static void add_normed_writes(int n) {
    static const int sizes[] = {32, 64, 96, 128, 256, 512};
    for (int64_t i = 0; i < COUNT(sizes); i++) {
        add_cache_write(SMALL, (struct cache_write){GGML_TYPE_F16, sizes[i], 9, 3, n, 0, WRITE_PLAIN, GAINED});
        add_cache_write(
            SMALL, (struct cache_write){GGML_TYPE_F16, sizes[i], 10, 5, n, GGML_ROPE_TYPE_NEOX, WRITE_PLAIN, SCALED});
        add_cache_write(
            SMALL, (struct cache_write){types[1 + i % 3], sizes[i], 4, 1, n, GGML_ROPE_TYPE_NEOX, WRITE_PLAIN, SCALED});
    }
    for (enum write write = KEYS_ONLY; write <= KEYS_UNROUNDED; write++) {
        const int heads = write == QUERIES_OVER_GAIN ? 1 : 5;
        if (write != QUERIES_OVER_GAIN || n == 1) {
            add_cache_write(
                SMALL, (struct cache_write){GGML_TYPE_F16, 128, heads, heads, n, GGML_ROPE_TYPE_NEOX, write, GAINED});
        }
    }
}

void add_head_cases(void) {
    const struct cache_write joined = {GGML_TYPE_F32, 64, 5, 5, 3, 0, QUERIES_IN_PLACE, BARE};
    ADD_CASE(FUSED, SMALL, build_joined_in_place, &joined, "latent/joined/in-place/");
    add_short_stacks();
    for (int n = 1; n <= 34; n += 33) {
        add_normed_writes(n);
        add_values(5, n, WRITE_PLAIN);
        add_values(5, n, QUERIES_IN_PLACE);
        add_values(1, n, QUERIES_IN_PLACE);
        add_latent(GGML_TYPE_F16, 512, n, WRITE_PLAIN);
        add_latent(GGML_TYPE_Q8_0, 512, n, WRITE_PLAIN);
        add_latent(GGML_TYPE_F16, 320, n, WRITE_PLAIN);
        add_latent(GGML_TYPE_F16, 256, n, KEYS_KEPT);
        add_latent(GGML_TYPE_F16, 256, n, QUERIES_IN_PLACE);
        for (int64_t i = 0; i < COUNT(types); i++) {
            add_cache_write(SMALL, (struct cache_write){types[i], 64, 9, 3, n, 0, WRITE_PLAIN, BARE});
            add_cache_write(SMALL,
                            (struct cache_write){types[i], 128, 10, 5, n, GGML_ROPE_TYPE_NEOX, WRITE_PLAIN, BARE});
        }
        for (enum write write = KEYS_ONLY; write <= ONE_CACHE; write++) {
            add_cache_write(SMALL, (struct cache_write){GGML_TYPE_F16, 64, 5, 5, n, GGML_ROPE_TYPE_NEOX, write, BARE});
        }
    }
    for (enum write write = BOTH_OFFSET; write <= KEYS_UNROUNDED; write++) {
        add_cache_write(SMALL,
                        (struct cache_write){write % 2 ? GGML_TYPE_Q8_0 : GGML_TYPE_F16, 64, 5, 5, 3, 0, write, BARE});
    }
    add_cache_write(SMALL, (struct cache_write){GGML_TYPE_IQ4_NL, 64, 5, 5, 3, 0, WRITE_PLAIN, BARE});
    for (int n = 1; n <= 512; n *= 512) {
        add_cache_write(LARGE | PERF, (struct cache_write){GGML_TYPE_F16, 128, 32, 8, n, 0, WRITE_PLAIN, BARE});
    }
}
