/* A convolution as a product with weights. Whether it is one follows from its filters, never from its input. */
#include "ops/planner.h"

enum {
    FEWEST_TERMS = 64, /* a shorter sum would be mostly the padding of its K block */
    LONGEST = 1 << 23, /* of a filter, and of a window's results */
    TERM_STEP = 8,     /* the product's rows are whole loads */
    SCRATCH_ALIGNMENT = 256,
    SLAB_BYTES = 64 << 20,
    BYTES_PER_TERM = 12, /* about what a window's element takes: an f32, and what the product makes of it */
};

static bool can_read_in_place(const struct ls_volumes *filters, int k) {
    int64_t expected = ls_block_bytes((int)filters->first.type);
    const bool has_whole_rows = filters->nb == k * expected && (uintptr_t)filters->first.data % LS_VEC16 == 0;
    for (int d = 0; d < 4; expected *= filters->first.ne[d++]) {
        if (filters->first.ne[d] > 1 && filters->first.nb[d] != expected) {
            return false;
        }
    }
    return has_whole_rows && expected == filters->nb;
}

static int64_t append(int64_t *end, int64_t bytes) {
    const int64_t at = ls_round_up(*end, SCRATCH_ALIGNMENT);
    *end = ls_round_up(at + bytes, SCRATCH_ALIGNMENT);
    return at;
}

/* Returns the size of scratch. */
static int64_t plan_slab(const struct ls_target *target, int k, int tokens, struct ls_conv_gemm_args *args) {
    const struct ls_volumes *filters = &args->convolution.filters;
    const int type = (int)filters->first.type;
    struct ls_matmul_args *product = &args->product;
    memset(product, 0, sizeof *product);
    product->activations.x = ls_matrix_view(NULL, LS_F32, k, tokens);
    product->experts.ne[0] = tokens;
    product->experts.ne[1] = product->experts.ne[2] = product->experts.stacks[0] = product->experts.stacks[1] = 1;
    product->k = k;
    product->tokens = tokens;
    product->part_count = 1;
    product->parts[0].row_bytes = (int64_t)k * ls_block_bytes(type);
    product->parts[0].rows = (int)filters->count;
    product->parts[0].type = type;
    int64_t end = ls_tile_matmul(target, product);
    args->filters_at = can_read_in_place(filters, k) ? 0 : append(&end, filters->count * product->parts[0].row_bytes);
    args->windows_at = append(&end, product->activations.x.nb[2]);
    args->results_at = append(&end, filters->count * tokens * (int64_t)sizeof(float));
    return end;
}

/* The size of the fewest equal parts of at most `most`. */
static int64_t even_part(int64_t whole, int64_t most) {
    return ls_ceil_div(whole, ls_ceil_div(whole, most));
}

bool ls_plan_conv_gemm(const struct ls_target *target, struct ls_convolution_args convolution,
                       struct ls_launch *launch) {
    const int64_t filters = convolution.filters.count;
    const int64_t terms = ls_volume_places(&convolution.filters) * convolution.filters.first.ne[3];
    const int64_t places = ls_volume_places(&convolution.dst);
    const int64_t windows = places * convolution.dst.count;
    if (terms < FEWEST_TERMS || terms > LONGEST || filters < 1 || filters > LONGEST || windows < 1) {
        return false;
    }
    struct ls_conv_gemm_args *args = &launch->args.conv_gemm;
    const int k = (int)ls_round_up(terms, TERM_STEP);
    const int64_t window_bytes = ls_round_up(k, LS_K_BLOCK) * BYTES_PER_TERM + filters * (int64_t)sizeof(float);
    const int64_t most = ls_max(SLAB_BYTES / window_bytes, 1);
    launch->kernel = LS_KERNEL_conv_gemm;
    args->convolution = convolution;
    args->places = even_part(places, most);
    args->volumes = even_part(convolution.dst.count, ls_max(most / places, 1));
    launch->reserve = plan_slab(target, k, (int)ls_min(windows, most), args);
    launch->scratch = plan_slab(target, k, (int)(args->places * args->volumes), args);
    return true;
}
