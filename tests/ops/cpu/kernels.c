/* Seeded random work for the tuned kernels whose vectors cross lanes, through those of one instruction set and through
 * the plain ones. It needs no host, so it also runs under an emulator. */
#include "kernels/cpu/reference/reference.h"
#include "tests/ops/cpu/arrays.h"

static struct ls_trace trace;
static struct ls_launch_config how = {.trace = &trace, .tag = 1};

static int between(int least, int most) {
    return least + (int)(draw() % (uint32_t)(most - least + 1));
}

static int64_t bytes_of(const struct ls_view *view) {
    return view->nb[3] * view->ne[3];
}

/* Each row has a size of its own, within a factor of 2^spread. */
static struct ls_view random_view(int type, int spread, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    const int block = ls_block_elements(type);
    const int64_t bytes = ls_block_bytes(type);
    const int64_t row = ne0 / block * bytes;
    struct ls_view view = {.ne = {ne0, ne1, ne2, ne3}, .nb = {bytes, row, row * ne1, row * ne1 * ne2}, .type = type};
    view.data = fenced(bytes_of(&view));
    float size = 1.0F;
    for (int64_t at = 0; at < bytes_of(&view); at += bytes) {
        float x[LS_GROUP] = {0};
        size = at % row ? size : ls_pow2(between(-spread, spread));
        for (int i = 0; i < block; i++) {
            x[i] = uniform() * size;
        }
        if (ls_is_float(type)) {
            ls_store_float(type, view.data + at, x[0]);
        } else {
            ls_quantize(type, x, view.data + at, (int)bytes, 0, 1);
        }
    }
    return view;
}

static struct ls_view result_view(int type, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3) {
    return random_view(type, 0, ne0, ne1, ne2, ne3);
}

/* Each token sees a range of keys, with gaps. */
static struct ls_view random_mask(int keys, int tokens) {
    const struct ls_view mask = random_view(LS_F16, 0, keys, tokens, 1, 1);
    for (int token = 0; token < tokens; token++) {
        const int first = between(0, keys / 2);
        const int last = between(first, keys);
        for (int key = 0; key < keys; key++) {
            if (key < first || key > last || draw() % 8 == 0) {
                ((uint16_t *)ls_row(&mask, token))[key] = LS_F16_MINUS_INFINITY;
            }
        }
    }
    return mask;
}

/* Sets the tuned kernel's result aside, and spoils it for the plain one to write. */
static char *set_aside(const struct ls_view *result) {
    char *copy = memcpy(fenced(bytes_of(result)), result->data, (size_t)bytes_of(result));
    memset(result->data, 0x7F, (size_t)bytes_of(result));
    return copy;
}

#define RETURN_WHETHER_EQUAL(name, args, result)                                                                       \
    const int code = LS_VARIANT(name)(&(args), &how);                                                                  \
    const char *tuned = set_aside(&(result));                                                                          \
    return !code && !ls_reference_##name(&(args), &how) &&                                                             \
           memcmp(tuned, (result).data, (size_t)bytes_of(&(result))) == 0

#define TYPE(name) LS_##name,
static const int cache_types[] = {LS_CACHE_TYPES(TYPE)};
enum { CACHE_TYPES = sizeof cache_types / sizeof *cache_types };

static int length_for(int type, int most) {
    return between(1, most / ls_block_elements(type)) * ls_block_elements(type);
}

/* Makes the squares of a key's first part sum to 1 but for roundings, which then decide its exponent. */
static void put_near_a_power_of_two(uint16_t *key, int size) {
    double rest = 1;
    for (int i = (int)ls_min(size, LS_HEAD_PART) - 1; i >= 0; i--) {
        key[i] = ls_to_f16(i < 3 ? (float)sqrt(rest) * 0.999F : uniform() / 12);
        rest -= (double)ls_from_f16(key[i]) * ls_from_f16(key[i]);
    }
}

/* The rounds take turns between few rows with keys enough to split, and more rows than a tile has. Some have scores
 * that are all alike, and a value that is always large, which fills the sums. */
static bool attention(int round) {
    const int k_type = cache_types[round % CACHE_TYPES];
    const int v_type = cache_types[round / 3 % CACHE_TYPES];
    const bool is_deep = round % 3 != 0;
    const bool is_flat = round % 4 == 1;
    const int tokens = is_deep ? 1 : between(23, 26);
    const int keys = is_deep ? between(512, 800) : between(1, 140);
    const int heads = is_deep ? between(1, 5) : 3;
    const int k_size = length_for(k_type, is_deep ? 160 : 64);
    const int v_size = length_for(v_type, 64);
    const struct ls_view dst = result_view(LS_F32, v_size, heads, tokens, 1);
    const struct ls_attention_args args = {.q = random_view(LS_F32, 2, k_size, tokens, heads, 1),
                                           .k = random_view(k_type, 2, k_size, keys, 1, 1),
                                           .v = random_view(v_type, is_flat ? 0 : 6, v_size, keys, 1, 1),
                                           .mask = is_flat ? (struct ls_view){0} : random_mask(keys, tokens),
                                           .dst = (float *)dst.data,
                                           .score_scale = is_flat ? 0.001F : 0.3F,
                                           .cap = round % 5 == 0 ? 20.0F : 0.0F,
                                           .heads = 1};
    for (int key = 0; key < keys && is_flat && ls_is_float(v_type); key++) {
        ls_store_float(v_type, ls_row(&args.v, key), 250.0F);
    }
    for (int key = 0; key < keys && k_type == LS_F16 && k_size > 2; key++) {
        put_near_a_power_of_two((uint16_t *)ls_row(&args.k, key), k_size);
    }
    RETURN_WHETHER_EQUAL(attention, args, dst);
}

static struct ls_dot_args random_product(int type, int spread) {
    const int length = length_for(type, 700);
    const int rows = between(1, 20);
    const int columns = between(1, 20);
    return (struct ls_dot_args){.dst = result_view(LS_F32, rows, columns, 1, 1),
                                .a = random_view(type, spread, length, rows, 1, 1),
                                .b = random_view(LS_F32, spread, length, columns, 1, 1),
                                .experts = {.ne = {columns, 1, 1}, .stacks = {1, 1}}};
}

static bool dot_f32(int round) {
    const struct ls_dot_args args = random_product(LS_F32, round);
    RETURN_WHETHER_EQUAL(dot_f32, args, args.dst);
}

static bool dot_exact(int round) {
    const int type = cache_types[round % CACHE_TYPES];
    const struct ls_dot_args args = random_product(type, type == LS_F32 ? 70 : 10);
    RETURN_WHETHER_EQUAL(dot_exact, args, args.dst);
}

static struct ls_series random_series(int length, int tokens) {
    const struct ls_view view = random_view(LS_F32, 0, length, 1, tokens, 1);
    return (struct ls_series){.data = view.data, .token = view.nb[2], .heads = 1, .sharers = 1};
}

static bool recurrence(int round) {
    const int length = between(1, 70);
    const int rows = between(1, 40);
    const int tokens = between(1, 11);
    const struct ls_view result = result_view(LS_F32, rows, tokens + 2 * length, 1, 1);
    struct ls_recurrence_args args = {.state = random_view(LS_F32, 0, length, rows, 1, 1),
                                      .values = random_series(rows, tokens),
                                      .rate = random_series(1, tokens),
                                      .gate = random_series(length, tokens),
                                      .outputs = (float *)result.data,
                                      .snapshots = ls_row(&result, tokens),
                                      .snapshot_stride = length * result.nb[1],
                                      .snapshot_count = 2,
                                      .tokens = tokens,
                                      .sequences = 1,
                                      .head_rows = (uint32_t)rows,
                                      .recurrence = round % (LS_RWKV7 + 1),
                                      .scale = 0.5F};
    for (int vector = 0; vector < LS_STATE_VECTORS; vector++) {
        args.vectors[vector] = random_series(length, tokens);
    }
    if (round % 2) {
        args.state.nb[0] = result.nb[1];
        args.state.nb[1] = sizeof(float);
    }
    RETURN_WHETHER_EQUAL(recurrence, args, result);
}

static bool convolve(int round) {
    const int channels = between(1, 40);
    const int tokens = between(1, 80);
    const int taps = 1 + round % 5;
    const struct ls_convolve_args args = {.dst = result_view(LS_F32, channels, tokens, 2, 1),
                                          .x = random_view(LS_F32, 4, tokens + taps - 1, channels, 2, 1),
                                          .taps = random_view(LS_F32, 4, taps, channels, 1, 1)};
    RETURN_WHETHER_EQUAL(convolve, args, args.dst);
}

static bool indexer(int round) {
    const int type = cache_types[round % CACHE_TYPES];
    const int size = length_for(type, 64);
    const int cells = between(1, 40);
    const int heads = between(1, 11);
    const int tokens = between(1, 19);
    const struct ls_indexer_args args = {.dst = result_view(LS_F32, cells, tokens, 1, 1),
                                         .q = random_view(LS_F32, 2, size, heads, tokens, 1),
                                         .k = random_view(type, 2, size, 1, cells, 1),
                                         .weights = random_view(LS_F32, 2, heads, tokens, 1, 1),
                                         .mask = random_mask(cells, tokens)};
    RETURN_WHETHER_EQUAL(indexer, args, args.dst);
}

/* To f16 from beyond both ends of its range, with NaNs of any sign and payload. */
static bool copy(int round) {
    const int type = cache_types[round % CACHE_TYPES];
    const int length = length_for(type, 100);
    const struct ls_copy_args args = {.dst = result_view(LS_F16, length, 30, 1, 1),
                                      .src = random_view(type, ls_is_float(type) ? 26 : 8, length, 30, 1, 1)};
    for (int row = 0; row < 30 && type == LS_F32; row++) {
        *(uint32_t *)ls_row(&args.src, row) = draw() | LS_INFINITY_BITS;
    }
    RETURN_WHETHER_EQUAL(copy, args, args.dst);
}

int main(void) {
    enum { ROUNDS = 24 };
    static const int threads[] = {1, 2, 16, 3, 5};
    static const struct {
        const char *name;
        bool (*is_equal)(int round);
    } kernels[] = {{"attention", attention},
                   {"dot_f32", dot_f32},
                   {"dot_exact", dot_exact},
                   {"recurrence", recurrence},
                   {"convolve", convolve},
                   {"indexer", indexer},
                   {"copy", copy}};
    int count = 0;
    int passed = 0;
    ls_pool_hold();
    for (size_t kernel = 0; kernel < sizeof kernels / sizeof *kernels; kernel++) {
        for (int round = 0; round < ROUNDS; round++) {
            how.sm_count = threads[count++ % 5];
            if (kernels[kernel].is_equal(round)) {
                passed++;
            } else {
                printf("FAIL %s, round %d\n", kernels[kernel].name, round);
            }
            free_arrays();
        }
    }
    ls_pool_drop();
    printf("%d of %d kernels passed\n", passed, count);
    return passed != count;
}
