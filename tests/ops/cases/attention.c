/* FLASH_ATTN_EXT: which cases there are. Key tiles are 16 to 64; tiles of query rows, which count tokens
 * times grouped heads, are 8 to 64. */
#include "tests/ops/cases/build_attention.h"

static const char *const mask_names[] = {MASKS(NAME_ITEM)};
static const char *const score_names[] = {SCORES(NAME_ITEM)};
static const char *const value_names[] = {VALUE_KINDS(NAME_ITEM)};
static const char *const layout_names[] = {LAYOUTS(NAME_ITEM)};
static const char *const list_names[] = {LISTS(NAME_ITEM)};

static const enum ggml_type cache_types[] = {GGML_TYPE_F16,  GGML_TYPE_F32,  GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                                             GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q5_0, GGML_TYPE_Q5_1};
static const enum ggml_type usual_types[] = {GGML_TYPE_F16, GGML_TYPE_Q8_0};
static const int head_sizes[][2] = {{32, 32},   {40, 40},   {64, 64},   {72, 72},   {80, 80},   {96, 96},   {112, 112},
                                    {128, 128}, {192, 128}, {192, 192}, {256, 256}, {320, 256}, {512, 512}, {576, 512}};

static struct attention shape(int size, int heads, int kv_heads, int queries, int keys) {
    return (struct attention){.k_type = GGML_TYPE_F16,
                              .v_type = GGML_TYPE_F16,
                              .k_size = size,
                              .v_size = size,
                              .heads = heads,
                              .kv_heads = kv_heads,
                              .queries = queries,
                              .keys = keys,
                              .streams = 1};
}

static struct attention typed(struct attention c, enum ggml_type type) {
    c.k_type = c.v_type = type;
    return c;
}

static void add(unsigned flags, const char *group, struct attention c) {
    char streams[24] = "";
    if (c.streams > 1) {
        snprintf(streams, sizeof streams, "/streams%d", c.streams);
    }
    ADD_CASE("FLASH_ATTN_EXT", flags, build_attention, &c, "%s%s-%s/d%d-%d/h%d-%d/q%d/kv%d%s%s%s%s%s%s%s%s%s/", group,
             ggml_type_name(c.k_type), ggml_type_name(c.v_type), c.k_size, c.v_size, c.heads, c.kv_heads, c.queries,
             c.keys, streams, mask_names[c.mask], score_names[c.scores], value_names[c.values], layout_names[c.layout],
             list_names[c.list], c.alibi ? "/alibi" : "", c.softcap ? "/softcap" : "", c.sinks ? "/sinks" : "");
}

static void add_edges(void) {
    static const int keys[] = {1, 2, 13, 14, 15, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513, 1025};
    static const int queries[] = {7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129};
    for (int size = 64; size <= 128; size *= 2) {
        for (int64_t i = 0; i < COUNT(keys); i++) {
            add(SMALL, "keys/", shape(size, 4, 2, 1, keys[i]));
            add(SMALL, "keys/", shape(size, 4, 1, 19, keys[i]));
        }
        for (int64_t i = 0; i < COUNT(queries); i++) {
            add(SMALL, "queries/", shape(size, 1, 1, queries[i], 150));
        }
    }
    add(SMALL, "queries/", shape(64, 1, 1, 512, 512));
    add(SMALL, "queries/", shape(32, 1, 1, 2048, 96));
    add(LARGE, "queries/", shape(128, 4, 1, 2048, 2304));
    add(LARGE, "queries/", shape(128, 32, 8, 512, 512));
    add(LARGE, "queries/", shape(64, 9, 3, 300, 1056));
}

/* Every head size meets every tile of query rows, and every ratio meets the smallest and largest heads. */
static void add_heads(void) {
    static const int queries[] = {1, 7, 13, 35};
    for (int64_t i = 0; i < COUNT(head_sizes); i++) {
        for (int64_t j = 0; j < COUNT(queries); j++) {
            struct attention c = shape(head_sizes[i][0], 2, 1, queries[j], 141);
            c.v_size = head_sizes[i][1];
            add(SMALL, "size/", c);
            if (c.k_size % 32 == 0 && j % 3 == 0) {
                add(SMALL, "size/", typed(c, cache_types[3 + (i + j) % 5]));
            }
            if (c.k_size > c.v_size && j % 3 == 0) {
                c.layout = LAYOUT_V_IN_K;
                add(SMALL, "size/", c);
            }
        }
    }
    for (int ratio = 1; ratio <= 16; ratio++) {
        add(SMALL, "ratio/", shape(64, 2 * ratio, 2, 1, 100));
        add(SMALL, "ratio/", shape(128, ratio, 1, 5, 100));
        add(SMALL, "ratio/", shape(ratio % 2 ? 256 : 512, ratio, 1, 3, 40));
    }
    add(SMALL, "ratio/", shape(64, 71, 1, 2, 100));
    add(SMALL, "ratio/", shape(64, 128, 1, 1, 100));
}

/* A GPU gives the larger tiles only to work that fills it: many heads, or a few whose keys are split. The
 * small cases get there with short keys and a window. */
static void add_full_tiles(void) {
    for (int values = 128; values <= 512; values *= 2) {
        for (int rows = 8; rows * values <= 64 * 128; rows *= 2) {
            const int heads = values == 128 ? 134 : 68;
            struct attention c = shape(32, heads, heads, rows / 2 + 1, 20);
            c.v_size = values == 128 ? 32 : values / 2 + 32;
            add(SMALL, "tiles/", c);
            c.keys = 256 * heads / 2;
            c.heads = c.kv_heads = 2;
            c.mask = MASK_WINDOW;
            add(SMALL, "tiles/", c);
            for (int64_t i = 0; i < COUNT(usual_types); i++) {
                add(LARGE, "tiles/", typed(shape(values, heads, heads, rows - 1, 150), usual_types[i]));
                add(LARGE, "tiles/", typed(shape(values, 2, 2, rows - 1, c.keys - 3), usual_types[i]));
            }
        }
    }
}

/* The usual caches have main loops of their own. A GPU takes the larger tiles for these if it is given few SMs. */
static void add_usual(void) {
    static const int sizes[][2] = {{64, 64}, {128, 128}, {256, 256}, {512, 512}, {576, 512}};
    for (int64_t i = 0; i < COUNT(sizes) * COUNT(usual_types); i++) {
        const int *size = sizes[i / COUNT(usual_types)];
        for (int rows = 8; rows * size[1] <= 64 * 128 && rows <= 64; rows *= 2) {
            struct attention c = typed(shape(size[0], 2, 2, rows - 3, rows == 16 ? 256 : 960), usual_types[i % 2]);
            c.v_size = size[1];
            c.scores = c.k_type == GGML_TYPE_F16 ? SCORES_RISING : SCORES_PEAKED;
            c.mask = rows == 8 ? MASK_WINDOW : c.mask;
            add(SMALL, "usual/", c);
        }
    }
    /* Their conversion has paths of its own for tiny values and for large keys. */
    static const enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0};
    for (int64_t i = 0; i < 2 * COUNT(types); i++) {
        struct attention c = typed(shape(i % 2 ? 256 : 128, 2, 2, 21, 330), types[i / 2]);
        add(SMALL, "usual/", c);
        c.key_exponent = 12;
        c.value_exponent = -12;
        add(SMALL, "usual/range/", c);
    }
    add(SMALL, "usual/", shape(64, 68, 68, 21, 20));
    /* Many rows over a deep cache. */
    for (int heads = 2; heads <= 134; heads += 132) {
        struct attention c = shape(32, heads, heads, 33, heads == 2 ? 64 * 930 : 64 * 14);
        c.mask = MASK_WINDOW;
        add(SMALL, "tiles/", c);
    }
    for (int64_t i = 0; i < 2 * COUNT(usual_types); i++) {
        add(LARGE, "usual/", typed(shape(i < 2 ? 64 : 128, 32, 8, 15, 16384), usual_types[i % 2]));
    }
}

/* Many heads, each with more than one tile of 64 rows, have their caches packed. */
static void add_packed(void) {
    for (int64_t i = 0; i < COUNT(cache_types); i++) {
        struct attention c = shape(i % 2 ? 32 : 96, 66, 66, 65, 70);
        c.k_type = cache_types[i];
        c.v_type = cache_types[(i + 3) % COUNT(cache_types)];
        c.layout = i % 2 ? c.layout : LAYOUT_DENSE;
        add(i % 2 ? SMALL : LARGE, "packed/", c);
    }
    struct attention c = shape(32, 2, 2, 129, 256 * 40);
    c.mask = MASK_WINDOW;
    add(SMALL, "packed/", c);
    /* Keys of two parts leave the least room for stages. */
    for (int64_t i = 0; i < COUNT(usual_types); i++) {
        c = typed(shape(i ? 160 : 192, 2, 2, 129, 256 * 40), usual_types[i]);
        c.v_size = i ? 32 : 128;
        c.mask = MASK_WINDOW;
        add(i ? SMALL : LARGE, "packed/", c);
        c.mask = MASK_RANDOM;
        add(LARGE, "packed/", c);
    }
    /* Keys of several parts, and values of several slices. */
    for (int64_t i = 0; i < COUNT(head_sizes); i++) {
        c = shape(head_sizes[i][0], 32, 2, 300, 1100);
        c.v_size = head_sizes[i][1];
        c.scores = i % 2 ? SCORES_SPIKED : SCORES_RISING;
        add(LARGE, "packed/", c);
    }
    /* With so many rows, a band of the block mask is several tiles. */
    for (enum mask_kind mask = MASK_WINDOW; mask <= MASK_SEQUENCES; mask++) {
        c = shape(32, 35, 1, 2000, 330);
        c.mask = mask;
        add(LARGE, "packed/", c);
    }
    add(LARGE, "packed/", shape(32, 17, 1, 2048, 2048));
    /* These take two passes, the second with fewer heads. The edge lies inside a stream. */
    c = shape(32, 6, 3, 33, 80000);
    c.streams = 3;
    c.mask = MASK_WINDOW;
    add(LARGE, "packed/", c);
}

/* lockstep-tiles checks that every tile is reached whole and split, and every number of splits. */
static void add_splits(void) {
    for (int key_tiles = 1; key_tiles <= 264; key_tiles++) {
        struct attention c = shape(32, 2, 1, 1, 64 * key_tiles - key_tiles % 7);
        c.scores = SCORES_PEAKED;
        add(LARGE, "splits/", c);
    }
    for (int splits = 2; splits <= 16; splits++) {
        add(LARGE, "splits/", shape(32, 264 / splits, 264 / splits, 1, 1100));
    }
    /* The splits of so many rows do not fit the scratch at once. */
    struct attention c = shape(128, 64, 1, 170, 33000);
    c.mask = MASK_WINDOW;
    add(LARGE, "splits/", c);
}

static void add_types(void) {
    for (int64_t i = 0; i < COUNT(cache_types); i++) {
        for (int64_t j = 0; j < COUNT(cache_types); j++) {
            struct attention c = shape((i + j) % 2 ? 64 : 128, 4, 2, (i + j) % 3 ? 2 : 18, 77);
            c.k_type = cache_types[i];
            c.v_type = cache_types[j];
            add(SMALL, "types/", c);
        }
        /* Three blocks a row, in rows that follow each other: the least aligned a cache can be. */
        struct attention c = typed(shape(96, 3, 3, 4, 131), cache_types[i]);
        c.layout = LAYOUT_DENSE;
        add(SMALL, "types/", c);
    }
}

/* On a GPU, the widest of these are packed if it is given few SMs. */
static void add_features(void) {
    for (int queries = 3; queries <= 39; queries += 18) {
        for (enum mask_kind mask = MASK_CAUSAL; mask <= MASK_ALL; mask++) {
            for (int feature = 0; feature < 5; feature++) {
                struct attention c = shape(64, 6, 2, queries, mask == MASK_WINDOW ? 700 : 400);
                c.mask = mask;
                c.alibi = feature == 1 && mask != MASK_NONE;
                c.softcap = feature == 2;
                c.sinks = feature == 3;
                c.streams = feature == 4 ? 3 : 1;
                add(SMALL, "feature/", c);
            }
        }
        for (enum score_kind scores = SCORES_FLAT; scores <= SCORES_LOW; scores++) {
            struct attention c = shape(128, 2, 1, queries, 1100);
            c.scores = scores;
            c.k_type = scores == SCORES_OUTLIER ? GGML_TYPE_BF16 : c.k_type;
            add(SMALL, "data/", c);
        }
        for (enum value_kind values = VALUES_OUTLIERS; values <= VALUES_BAD_LAST; values++) {
            struct attention c = shape(128, 2, 1, queries, 600);
            c.values = values;
            c.v_type = values == VALUES_BEYOND_F16 ? GGML_TYPE_BF16 : c.v_type;
            add(SMALL, "data/", c);
            c.mask = MASK_SEQUENCES;
            add(SMALL, "data/", c);
        }
    }
}

/* Each of these shapes takes another kernel or tile. The last is packed on a GPU. */
static void add_in_each_kernel(const char *group, struct attention c) {
    static const int shapes[][4] = {{128, 4, 1, 1}, {320, 2, 1, 7}, {96, 2, 1, 13}, {128, 66, 66, 65}};
    for (int64_t i = 0; i < COUNT(shapes); i++) {
        c.k_size = c.v_size = shapes[i][0];
        c.heads = shapes[i][1];
        c.kv_heads = shapes[i][2];
        c.queries = shapes[i][3];
        add(i + 1 < COUNT(shapes) ? SMALL : LARGE, group, c);
    }
}

/* Every type gets the magnitudes that it can hold. At 2^7 and at 2^14, some cells of the block formats take a shift and
 * some do not. */
static void add_ranges(void) {
    static const int exponents[] = {-100, -30, -18, 7, 14, 16, 120};
    for (int64_t i = 0; i < COUNT(cache_types); i++) {
        const enum ggml_type type = cache_types[i];
        const bool is_wide = type == GGML_TYPE_F32 || type == GGML_TYPE_BF16;
        const int highest = type == GGML_TYPE_F16 || type == GGML_TYPE_Q4_1 || type == GGML_TYPE_Q5_1 ? 14 : 16;
        struct attention c = typed(shape(0, 0, 0, 0, 70), type);
        for (int64_t j = 0; j < COUNT(exponents); j++) {
            char group[32];
            snprintf(group, sizeof group, "range/2^%d/", exponents[j]);
            c.value_exponent = exponents[j];
            c.key_exponent = (int)max64(-80, min64(exponents[j], 80));
            if (is_wide || (exponents[j] >= -18 && exponents[j] <= highest)) {
                add_in_each_kernel(group, c);
            }
        }
        c.key_exponent = c.value_exponent = 0;
        if (type != GGML_TYPE_F16) {
            c.values = VALUES_BEYOND_F16;
            add_in_each_kernel("range/", c);
            c.values = VALUES_NORMAL;
            c.scores = SCORES_OUTLIER;
            add_in_each_kernel("range/", c);
        }
        c.scores = SCORES_PARALLEL;
        add_in_each_kernel("bound/", c);
    }
}

/* One element that steers the score coarsens the integers of the others in its part of the key. */
static void add_steered_heads(void) {
    for (int64_t i = 0; i < COUNT(head_sizes); i++) {
        for (enum score_kind scores = SCORES_RISING; scores <= SCORES_LOW; scores += SCORES_LOW - SCORES_RISING) {
            struct attention c = shape(head_sizes[i][0], 8, 1, 2, 1100);
            c.v_size = 32;
            c.scores = scores;
            add(SMALL, "steered/", c);
        }
    }
}

static void add_accuracy(unsigned flags, int keys) {
    static const struct {
        enum score_kind scores;
        enum value_kind values;
    } kinds[] = {{SCORES_FLAT, VALUES_NORMAL},     {SCORES_PEAKED, VALUES_NORMAL},   {SCORES_SINK, VALUES_NORMAL},
                 {SCORES_SINK, VALUES_SMALL_SINK}, {SCORES_NORMAL, VALUES_OUTLIERS}, {SCORES_SINK, VALUES_OUTLIERS},
                 {SCORES_FLAT, VALUES_OFFSET},     {SCORES_SINK, VALUES_OFFSET},     {SCORES_PEAKED, VALUES_VARIED},
                 {SCORES_RISING, VALUES_NORMAL},   {SCORES_FALLING, VALUES_NORMAL}};
    for (int64_t i = 0; i < COUNT(kinds); i++) {
        struct attention c = keys > 4096 ? shape(64, 4, 1, 1, keys) : shape(128, 4, 1, 4, keys);
        c.scores = kinds[i].scores;
        c.values = kinds[i].values;
        add(flags, "accuracy/", c);
    }
    /* Weights are cut into bytes at fixed places. Where a sink falls in its byte sets what the others
     * keep. */
    for (int i = 0; i < 2 * 7; i++) {
        struct attention c = shape(64, 4, 1, 1, keys);
        c.scores = SCORES_SINK;
        c.values = i % 2 ? VALUES_SMALL_SINK : VALUES_NORMAL;
        c.lift = 1 + i / 2;
        char group[32];
        snprintf(group, sizeof group, "accuracy/lift%d/", c.lift);
        add(flags, group, c);
    }
}

/* Each usual cache has a kernel of its own for each tile. So many heads, or so many keys, leave the work to large tiles. */
static void add_usual_tiles(void) {
    static const struct {
        enum ggml_type type;
        int k_size, v_size;
    } caches[] = {{GGML_TYPE_F16, 64, 64},    {GGML_TYPE_F16, 128, 128},  {GGML_TYPE_Q8_0, 128, 128},
                  {GGML_TYPE_Q4_0, 128, 128}, {GGML_TYPE_Q4_0, 256, 256}, {GGML_TYPE_F16, 576, 512}};
    static const int rows[] = {7, 15, 23, 31, 47, 63};
    for (int64_t i = 0; i < COUNT(caches) * COUNT(rows); i++) {
        const int64_t cache = i / COUNT(rows);
        struct attention c =
            typed(shape(caches[cache].k_size, 134, 134, rows[i % COUNT(rows)], 200), caches[cache].type);
        c.v_size = caches[cache].v_size;
        if (c.queries * c.v_size < 64 * 128) {
            add(LARGE, "tiles/", c);
            c.heads = c.kv_heads = 2; /* for a GPU of one SM */
            c.keys = 330;
            add(LARGE, "tiles/", c);
            c.heads = c.kv_heads = 4;
            c.keys = 64 * 33 * 7 - 2;
            c.scores = c.k_type == GGML_TYPE_F16 ? SCORES_RISING : SCORES_PEAKED;
            add(LARGE, "tiles/", c);
        }
    }
    for (int queries = 33; queries <= 49; queries += 16) {
        struct attention c = shape(64, 2, 2, queries, 256 * 34);
        c.mask = MASK_WINDOW;
        add(SMALL, "tiles/", c);
        add(SMALL, "tiles/", shape(64, 68, 68, queries, 20));
    }
}

/* Over a packed cache, Q.K has a kernel of its own for keys of more than two parts. */
static void add_long_keys(void) {
    static const int sizes[][2] = {{320, 256}, {512, 512}, {576, 512}, {448, 96}};
    static const struct attention features[] = {
        {.mask = MASK_WINDOW, .sinks = true},
        {.mask = MASK_RANDOM, .alibi = true},
        {.mask = MASK_NONE, .softcap = true},
        {.mask = MASK_SEQUENCES, .values = VALUES_BAD_LAST},
        {.mask = MASK_ALL},
        {.scores = SCORES_PARALLEL, .layout = LAYOUT_V_IN_K},
        {.mask = MASK_SEQUENCES, .list = LIST_SHUFFLED},
    };
    for (int64_t i = 0; i < COUNT(features) * COUNT(sizes); i++) {
        struct attention c = typed(features[i % COUNT(features)], usual_types[i % 2]);
        c.k_size = sizes[i / COUNT(features)][0];
        c.v_size = sizes[i / COUNT(features)][1];
        c.heads = 12, c.kv_heads = 1, c.queries = 25, c.keys = 3330, c.streams = 2;
        add(i == 0 ? SMALL : LARGE, "long-keys/", c);
    }
    for (int64_t i = 0; i < COUNT(sizes); i++) { /* for a GPU of one SM */
        struct attention c = shape(sizes[i][0], 2, 1, 33, 330);
        c.v_size = sizes[i][1];
        add(SMALL, "long-keys/", c);
    }
    /* The products of so many rows do not fit the scratch at once. */
    struct attention c = shape(576, 16, 1, 45, 33024);
    c.v_size = 512;
    c.mask = MASK_WINDOW;
    add(LARGE, "long-keys/", c);
}

/* Faults that other backends have had with drafts, neighbours and sizes. */
static void add_field_cases(void) {
    static const int prefills[] = {1, 2, 16, 63, 129};
    for (int width = 1; width <= 17; width++) {
        add(SMALL, "draft/", shape(64, 3, 1, width, 256 + width / 2));
        add(SMALL, "draft/", shape(128, 4, 1, width, 384 + width / 2));
    }
    for (int64_t i = 0; i < COUNT(usual_types); i++) {
        add(SMALL, "draft/", typed(shape(128, 8, 2, 5, 1056 + 5), usual_types[i]));
        add(SMALL, "draft/", typed(shape(64, 1, 1, 5, 29000 + 5), usual_types[i]));
        add(LARGE, "draft/", typed(shape(128, 8, 2, 5, 29000 + 5), usual_types[i]));
        add(LARGE, "draft/", typed(shape(128, 4, 1, 5, 262000 + 5), usual_types[i]));
    }
    for (int64_t i = 0; i < COUNT(prefills); i++) {
        struct attention c = shape(128, 4, 1, 1 + prefills[i], 20000 + prefills[i]);
        c.mask = MASK_NEIGHBOUR;
        add(prefills[i] == 16 ? SMALL : LARGE, "", c);
    }
    struct attention c = shape(64, 2, 1, 2, 65792);
    c.streams = 2;
    add(LARGE, "grid/", c);
    add(LARGE, "grid/", shape(32, 1, 1, 65792, 33));
}

static int pick(struct rng *rng, int64_t count) {
    return (int)rng_below(rng, count);
}

/* Spread evenly over the powers of two up to `limit`. */
static int pick_size(struct rng *rng, int limit) {
    return 1 + pick(rng, max64(2, limit >> pick(rng, 7)));
}

/* Seeded draws from everything above at once, held under a budget of multiply-adds. */
static void add_random(unsigned flags, int count, int max_keys, double budget) {
    struct rng rng = {(uint64_t)max_keys};
    while (count > 0) {
        const int *sizes = head_sizes[pick(&rng, COUNT(head_sizes))];
        struct attention c = shape(sizes[0], 0, 1 + pick(&rng, 3), 0, 0);
        const int64_t types = sizes[0] % 32 ? 3 : COUNT(cache_types);
        c.v_size = sizes[1];
        c.heads = c.kv_heads * (1 + pick(&rng, 8));
        c.queries = 1 + pick_size(&rng, 1 << (3 + pick(&rng, 9))) % 2048;
        c.keys = pick_size(&rng, max_keys);
        c.k_type = cache_types[pick(&rng, types)];
        c.v_type = cache_types[pick(&rng, types)];
        c.streams = pick(&rng, 4) ? 1 : 2;
        c.mask = pick(&rng, MASK_NEIGHBOUR);
        c.scores = pick(&rng, SCORES_PARALLEL);
        c.values = pick(&rng, VALUES_TINY);
        c.layout = pick(&rng, LAYOUT_V_IN_K);
        c.alibi = pick(&rng, 4) == 0 && c.mask != MASK_NONE;
        c.softcap = pick(&rng, 4) == 0;
        c.sinks = pick(&rng, 4) == 0;
        const double rows = (double)c.streams * (c.heads * (c.queries + 8.0) + 100.0 * c.kv_heads);
        if (rows * (c.keys + 64) * (c.k_size + c.v_size) <= budget) {
            add(flags, "random/", c);
            count--;
        }
    }
}

static struct attention listed(struct attention c, enum list_kind list, int streams, enum mask_kind mask) {
    c.list = list;
    c.streams = streams;
    c.mask = mask;
    return c;
}

/* Each way of reading a cache: copied, decoded, converted and packed, whole and split. */
static void add_lists(void) {
    for (int64_t i = 0; i < COUNT(cache_types); i++) {
        const enum ggml_type type = cache_types[i];
        add(SMALL, "lists/", listed(typed(shape(128, 4, 2, 1, 300), type), LIST_SHUFFLED, 3, MASK_RANDOM));
        add(SMALL, "lists/", listed(typed(shape(64, 4, 1, 5, 141), type), LIST_SHUFFLED, 2, MASK_SEQUENCES));
        add(SMALL, "lists/", listed(typed(shape(32, 34, 34, 66, 70), type), LIST_SHUFFLED, 2, MASK_CAUSAL));
    }
    for (int64_t i = 0; i < COUNT(usual_types); i++) {
        const enum ggml_type type = usual_types[i];
        struct attention latent = typed(shape(576, 4, 1, 3, 140), type);
        latent.v_size = 512;
        latent.sinks = true;
        add(SMALL, "lists/", listed(latent, LIST_SHUFFLED, 2, MASK_WINDOW));
        add(SMALL, "lists/", listed(typed(shape(128, 2, 1, 2, 256), type), LIST_IN_ORDER, 1, MASK_CAUSAL));
        add(SMALL, "lists/", listed(typed(shape(64, 2, 1, 2, 256), type), LIST_BAD, 1, MASK_CAUSAL));
        add(LARGE, "lists/", listed(typed(shape(128, 32, 8, 130, 512), type), LIST_BAD, 1, MASK_CAUSAL));
        add(LARGE, "lists/", listed(typed(shape(128, 32, 8, 200, 2304), type), LIST_SHUFFLED, 2, MASK_CAUSAL));
        add(LARGE, "lists/", listed(typed(shape(256, 8, 2, 16, 33024), type), LIST_SHUFFLED, 2, MASK_CAUSAL));
        for (int queries = 1; queries <= 512; queries *= 512) {
            add(PERF, "", listed(typed(shape(128, 32, 8, queries, 32768), type), LIST_IN_ORDER, 1, MASK_CAUSAL));
        }
    }
    add(SMALL | REFUSED, "lists/", listed(shape(64, 2, 1, 1, 256), LIST_IN_ORDER, 2, MASK_CAUSAL));
}

/* Prefill over a cache of some depth for each kind of head, and the widths from which packing the cache may pay. */
static void add_prefill_timings(void) {
    static const int heads[][4] = {
        {64, 64, 64, 8}, {128, 128, 32, 8}, {256, 256, 24, 4}, {512, 512, 16, 1}, {576, 512, 16, 1}};
    static const int queries[] = {24, 64, 128, 512};
    for (int64_t i = 0; i < COUNT(heads) * COUNT(queries); i++) {
        const int *of = heads[i / COUNT(queries)];
        struct attention c = shape(of[0], of[2], of[3], queries[i % COUNT(queries)], 4096);
        c.v_size = of[1];
        add(PERF, "prefill/", c);
    }
}

/* With BATCH_INVARIANT=0 a GPU gives these heads and caches to the online softmax. Each feature meets each of its
 * tiles, and the small cases are a sample of that. */
static void add_online(void) {
    static const int sizes[][2] = {{64, 64}, {128, 128}, {256, 256}, {512, 512}, {576, 512}};
    static const struct attention features[] = {
        {.scores = SCORES_RISING},
        {.mask = MASK_NONE, .scores = SCORES_PEAKED},
        {.mask = MASK_WINDOW, .sinks = true},
        {.mask = MASK_RANDOM, .alibi = true},
        {.mask = MASK_PER_HEAD, .softcap = true},
        {.mask = MASK_SEQUENCES, .values = VALUES_BAD_LAST},
        {.mask = MASK_ALL, .sinks = true},
        {.values = VALUES_BAD_LAST, .softcap = true},
        {.mask = MASK_SEQUENCES, .list = LIST_SHUFFLED},
        {.list = LIST_BAD},
        {.scores = SCORES_SINK, .layout = LAYOUT_V_IN_K},
    };
    for (int64_t i = 0; i < COUNT(features) * COUNT(sizes) * 4; i++) {
        const int64_t tile = i / COUNT(features);
        const bool is_wide = tile / 2 % 2;
        struct attention c = typed(features[i % COUNT(features)], usual_types[tile % 2]);
        c.k_size = sizes[tile / 4][0];
        c.v_size = sizes[tile / 4][1];
        c.kv_heads = c.k_type == GGML_TYPE_F16 ? 1 : c.k_size % 128 ? 4 : 2; /* a cell of all heads is whole vec16s */
        c.heads = 3 * c.kv_heads;
        c.queries = !is_wide ? 7 : c.v_size > 256 ? 30 : 90;
        c.keys = c.mask == MASK_NONE ? 601 : i % 5 ? 600 : 602; /* the last leaves the mask unaligned */
        c.scores = c.scores == SCORES_RISING && c.k_type != GGML_TYPE_F16 ? SCORES_PEAKED : c.scores;
        c.streams = c.list == LIST_SHUFFLED ? 2 : 1;
        add(i % 23 == 0 ? SMALL : LARGE, "online/", c);
    }
    add(LARGE, "online/", shape(64, 32, 8, 30, 17408));
}

void add_attention_cases(void) {
    static const int perf_queries[] = {1, 5, 16, 32, 512};
    add_edges();
    add_heads();
    add_full_tiles();
    add_usual();
    add_usual_tiles();
    add_packed();
    add_long_keys();
    add_splits();
    add_types();
    add_features();
    add_lists();
    add_online();
    add_ranges();
    add_steered_heads();
    add_accuracy(SMALL, 4096);
    add_accuracy(SMALL, 32768);
    add_accuracy(LARGE, 262144);
    add_field_cases();
    add_prefill_timings();
    add_random(SMALL, 60, 2048, 4e7);
    add_random(LARGE, 40, 16384, 1e9);
    for (int64_t i = 0; i < COUNT(usual_types) * COUNT(perf_queries); i++) {
        for (int keys = 512; keys <= 32768; keys *= 64) {
            const int queries = perf_queries[i % COUNT(perf_queries)];
            add(PERF, "", typed(shape(128, 32, 8, queries, keys), usual_types[i / COUNT(perf_queries)]));
        }
    }
    for (int queries = 1; queries <= 512; queries *= 512) {
        add(PERF, "", shape(256, 16, 8, queries, 512));
        add(PERF, "", shape(512, 16, 1, queries, 512));
        add(PERF, "", shape(64, 64, 8, queries, 512));
        struct attention latent = shape(576, 16, 1, queries, 512);
        latent.v_size = 512;
        add(PERF, "", latent);
    }
    for (int queries = 1; queries <= 5; queries += 4) {
        add(PERF, "", shape(256, 16, 8, queries, 16384));
        add(PERF, "", shape(64, 64, 8, queries, 16384));
        struct attention latent = shape(576, 16, 1, queries, 16384);
        latent.v_size = 512;
        add(PERF, "", latent);
    }
    add(SMALL | REFUSED, "", typed(shape(256, 2, 1, 1, 256), GGML_TYPE_IQ2_XXS));
    add(SMALL | REFUSED, "", shape(2048, 2, 1, 1, 256));
    struct attention c = shape(64, 2, 1, 1, 256);
    c.unknown_source = true;
    add(SMALL | REFUSED, "unknown-source/", c);
}
