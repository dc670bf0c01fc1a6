/* Seeded random products with weights, of every type, through the kernels of one instruction set and through the plain
 * reference. It needs no host, so it also runs under an emulator. Every array ends at a page that cannot be read. */
#include "kernels/cpu/matmul/scratch.h"
#include "kernels/cpu/reference/reference.h"
#include "tests/ops/cpu/arrays.h"

enum form { PLAIN, BIASED, GATED, PARTS, NORMED, EXPERTS, GATED_EXPERTS, STACKED };

/* Rows and columns lie on both sides of each width of a vector, a panel, a batch and a run. */
static const struct shape {
    enum form form;
    int rows, blocks, tokens;
    bool is_short, is_wild, always_refines; /* a short last block; scales and activations of any size, or not finite */
} shapes[] = {
    {PLAIN, 37, 2, 1, true, false, false},          {PLAIN, 64, 1, 1, false, true, false},
    {NORMED, 16, 18, 1, false, false, false},       {PLAIN, 17, 2, 2, true, false, true},
    {BIASED, 33, 2, 11, false, true, false},        {GATED, 20, 2, 5, true, false, false},
    {PARTS, 19, 1, 3, false, false, false},         {PARTS, 65, 1, 23, false, false, false},
    {BIASED, 5, 17, 17, true, false, false},        {GATED, 18, 2, 55, false, true, false},
    {PLAIN, 3, 1, 263, false, false, true},         {EXPERTS, 21, 2, 1, true, false, false},
    {GATED_EXPERTS, 17, 1, 4, false, false, false}, {EXPERTS, 9, 2, 16, false, true, false},
    {STACKED, 16, 1, 3, false, false, false},
};

#define NAME(name, host, ...) [LS_##name] = (host),
static const char *const names[LS_TYPE_UNKNOWN] = {LS_MATMUL_TYPES(NAME)};

/* The kernels are blind to what the tables hold, so any entries within the real ones' range will do. */
static const int8_t *random_codebooks(void) {
    static const int8_t ranges[LS_CODEBOOK_END][2] = {{0, 0},  {-127, 113}, {-12, 12}, {0, 16}, {8, 43},
                                                      {8, 43}, {8, 43},     {4, 62},   {1, 15}};
    int8_t *all = fenced(ls_codebook_at(LS_CODEBOOK_END));
    for (int book = LS_CODEBOOK_NONE + 1; book < LS_CODEBOOK_END; book++) {
        for (int i = ls_codebook_at(book); i < ls_codebook_at(book + 1); i++) {
            all[i] = (int8_t)(ranges[book][0] + (int)(draw() % (uint32_t)(ranges[book][1] - ranges[book][0] + 1)));
        }
    }
    return all;
}

/* Whether the scales of a block are finite, and so near 1 that the small ones of a K block do not round to nothing. */
static bool is_tame(int type, const int8_t *codebooks, const char *block) {
    for (int group = 0; group < ls_block_elements(type) / LS_GROUP; group++) {
        struct ls_group parts;
        ls_unpack(type, codebooks, block, group, &parts);
        if (!(fabsf(parts.scale[0]) + fabsf(parts.scale[1]) + fabsf(parts.offset[0]) < 4096.0F) ||
            (ls_rule_of(type) == LS_SCALED && fabsf(parts.scale[0]) < 1.0F)) {
            return false;
        }
    }
    return true;
}

/* Random bits would make nearly every row of floats NaN, so wild ones get a size of their own instead. Some K blocks
 * have a large weight, which makes about half of them uneven. */
static void fill_block(int type, const int8_t *codebooks, bool is_wild, int64_t row, char *block) {
    static const float sizes[] = {0x1p-20F, 0x1p-101F, 0x1p-130F, 65600.0F, 0x1p108F, 0x1p109F};
    if (ls_is_float(type)) {
        const float x = is_wild && draw() % 2048 == 0 ? NAN : uniform() * (draw() % 512 ? 1.0F : 24.0F);
        ls_store_float(type, block, is_wild ? x * sizes[row / 2 % 6] : x);
        return;
    }
    do {
        for (int i = 0; i < ls_block_bytes(type); i++) {
            block[i] = (char)(draw() >> 24);
        }
    } while (!is_wild && (type == LS_F8 ? (*block & 0x7F) == 0x7F : !is_tame(type, codebooks, block)));
}

static struct ls_matmul_part random_part(const struct ls_matmul_args *args, int type, int rows, bool is_wild) {
    const int64_t row_bytes = (int64_t)(args->k / ls_block_elements(type)) * ls_block_bytes(type);
    const int64_t size = row_bytes * rows * ls_expert_count(&args->experts);
    char *weights = fenced(size);
    for (int64_t at = 0; at < size; at += ls_block_bytes(type)) {
        fill_block(type, args->codebooks, is_wild && at / row_bytes % 2, at / row_bytes, weights + at);
    }
    if (is_wild) {
        memset(weights + 2 * row_bytes, 0, (size_t)row_bytes);
    }
    return (struct ls_matmul_part){.weights = weights,
                                   .dst = fenced((int64_t)rows * args->tokens * 4),
                                   .row_bytes = row_bytes,
                                   .rows = rows,
                                   .type = type};
}

/* A third of the blocks have an outlier, and are refined. */
static float *random_floats(int64_t count, bool is_wild) {
    static const float sizes[] = {1.0F, 1.0F, 1.0F, 0.0F, 0x1p-140F, 0x1p-110F, 0x1p60F};
    static const float strays[] = {INFINITY, -INFINITY, NAN, 0x1p127F};
    float *x = fenced(count * 4);
    for (int64_t first = 0; first < count; first += LS_K_BLOCK) {
        const uint32_t length = (uint32_t)ls_min(count - first, LS_K_BLOCK);
        const float size = is_wild ? sizes[draw() % (sizeof sizes / sizeof *sizes)] : 1.0F;
        for (uint32_t i = 0; i < length; i++) {
            x[first + i] = draw() % 16 ? uniform() * size : -0.0F;
        }
        x[first + draw() % length] *= draw() % 3 ? 1.0F : 3000.0F;
        if (is_wild && draw() % 12 == 0) {
            x[first + draw() % length] = strays[draw() % 4];
        }
    }
    return x;
}

static void choose_columns(const struct shape *shape, struct ls_matmul_args *args) {
    enum { USED = 3, COUNT = 4 };
    const bool has_ids = shape->form == EXPERTS || shape->form == GATED_EXPERTS;
    struct ls_experts *experts = &args->experts;
    *experts = has_ids                  ? (struct ls_experts){.ne = {USED, shape->tokens, 1}, .stacks = {COUNT, 1}}
               : shape->form == STACKED ? (struct ls_experts){.ne = {shape->tokens, 4, 2}, .stacks = {2, 2}}
                                        : (struct ls_experts){.ne = {shape->tokens, 1, 1}, .stacks = {1, 1}};
    args->tokens = (int)(experts->ne[0] * experts->ne[1] * experts->ne[2]);
    if (has_ids) {
        int32_t *ids = fenced((int64_t)args->tokens * 4);
        for (int i = 0; i < args->tokens; i++) {
            ids[i] = shape->is_wild ? (int32_t)(draw() % (COUNT + 2)) - 1 : (int32_t)(draw() % COUNT);
        }
        experts->ids = (const char *)ids;
        experts->id_nb[0] = 4;
        experts->id_nb[1] = (int64_t)4 * USED;
        experts->skips = true;
    }
    const int64_t width = shape->form == GATED_EXPERTS ? 1 : experts->ne[0];
    const int64_t row = (int64_t)args->k * 4;
    args->activations.x =
        (struct ls_view){.data = (char *)random_floats(args->k * width * experts->ne[1] * experts->ne[2],
                                                       shape->is_wild && args->tokens > 1),
                         .ne = {args->k, width, experts->ne[1], experts->ne[2]},
                         .nb = {4, row, row * width, row * width * experts->ne[1]},
                         .type = LS_F32};
}

static struct ls_matmul_args random_product(int type, const struct shape *shape) {
    const int step = (int)ls_max(ls_block_elements(type), type == LS_F8 ? 16 : 8);
    const bool is_gated = shape->form == GATED || shape->form == GATED_EXPERTS;
    struct ls_matmul_args args = {
        .codebooks = random_codebooks(),
        .k = shape->blocks * LS_K_BLOCK,
        .gate = is_gated ? LS_SILU + (int)(draw() % 3) : LS_IDENTITY,
        .part_count = shape->form == PARTS ? LS_MATMUL_PARTS : 1 + is_gated,
        .refining_peak = shape->always_refines ? 0.0F : ls_refining_peak(type, LS_SLICE_BLOCKS * LS_K_BLOCK)};
    args.k -= shape->is_short && step < LS_K_BLOCK ? step * (int)(1 + draw() % (uint32_t)(LS_K_BLOCK / step - 1)) : 0;
    choose_columns(shape, &args);
    for (int part = 0; part < args.part_count; part++) {
        const bool differs = shape->form == PARTS && part == 1;
        args.parts[part] = random_part(&args, differs ? LS_Q6_K : type, differs ? 3 : shape->rows, shape->is_wild);
    }
    if (shape->form == BIASED) {
        args.parts[0].addend = random_floats((int64_t)shape->rows * args.tokens, false);
        args.parts[0].addend_stride = shape->is_wild ? 0 : shape->rows;
    }
    if (shape->form == NORMED) {
        args.activations.normalise = true;
        args.activations.gain = random_floats(args.k, false);
    }
    return args;
}

/* Returns the number of results that differ, or -1 if too few of them are numbers to show anything. */
static int64_t differences(const struct ls_matmul_args *args, int threads) {
    struct ls_trace traces[2] = {{0}, {0}};
    struct ls_launch_config how = {
        .scratch = fenced(ls_round_up(ls_cpu_scratch_for(args).bytes, LS_CACHE_LINE)), .tag = 1, .sm_count = threads};
    struct ls_matmul_args plain = *args;
    for (int part = 0; part < args->part_count; part++) {
        plain.parts[part].dst = fenced((int64_t)args->parts[part].rows * args->tokens * 4);
    }
    how.trace = &traces[0];
    int64_t wrong = LS_VARIANT(matmul)(args, &how) != 0;
    how.trace = &traces[1];
    how.sm_count = 1;
    wrong += ls_reference_matmul(&plain, &how) != 0 || traces[0].bad_index != traces[1].bad_index;
    int64_t numbers = 0;
    for (int part = 0; part < ls_matmul_outputs(args); part++) {
        for (int i = 0; i < args->parts[part].rows * args->tokens; i++) {
            wrong += ls_bits(args->parts[part].dst[i]) != ls_bits(plain.parts[part].dst[i]);
            numbers += isnormal(plain.parts[part].dst[i]) != 0;
        }
    }
    return 16 * numbers < (int64_t)args->parts->rows * args->tokens ? -1 : wrong;
}

int main(void) {
    static const int threads[] = {1, 2, 3, 16};
    int count = 0;
    int passed = 0;
    ls_pool_hold();
    for (int type = 0; type < LS_TYPE_UNKNOWN; type++) {
        for (size_t shape = 0; names[type] && shape < sizeof shapes / sizeof *shapes; shape++) {
            const struct ls_matmul_args args = random_product(type, &shapes[shape]);
            const int64_t wrong = differences(&args, threads[count++ % 4]);
            passed += wrong == 0;
            if (wrong) {
                printf("FAIL %s, shape %zu: %s\n", names[type], shape, wrong < 0 ? "shows nothing" : "results differ");
            }
            free_arrays();
        }
    }
    ls_pool_drop();
    printf("%d of %d products passed\n", passed, count);
    return passed != count;
}
