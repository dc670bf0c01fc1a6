/* Lays out the expert block's shared memory and its scratch. */
#include "compat/tiles/tiles.h"
#include "kernels/cpu/matmul/scratch.h"
#include "kernels/cuda/config/expert_tiles.h"

enum {
    SCRATCH_ALIGNMENT = 256,
    SPARE_SHARED = 2 << 10,   /* of an SM, so that the next small kernel fits too */
    FLYING_BYTES = 110 << 10, /* of weights, for an SM */
    AMPLE_STAGES = 4,
    MOST_ROWS = 1 << 16,
};

static bool has_kernel_for(const struct ls_expert_product *product) {
#define IS_TYPE(name) product->type == LS_##name ||
    return (LS_EXPERT_TYPES(IS_TYPE) false) && product->k % LS_EXPERT_FRAGMENT == 0 && product->rows > 0 &&
           product->rows % LS_WARP_TILE_ROWS == 0 && product->rows <= MOST_ROWS;
}

/* Rows are copied all at once, unless they would then start in the same few banks. */
static int pitch_for(int row_bytes) {
    return row_bytes % (2 * LS_VEC16) ? row_bytes : row_bytes + LS_VEC16;
}

/* A stage holds the largest warp tile, and of smaller ones about as many bytes. */
static void lay_out_stage(struct ls_expert_block_args *args) {
    struct ls_expert_product *const end = args->products + args->product_count;
    int widest = 1;
    for (struct ls_expert_product *product = args->products; product < end; product++) {
        product->pitch = pitch_for(product->row_bytes);
        widest = (int)ls_max(widest, product->pitch);
    }
    int64_t weight_bytes = 0;
    int64_t k_blocks = 0;
    for (struct ls_expert_product *product = args->products; product < end; product++) {
        product->stage_tiles = (widest + widest / 8) / product->pitch;
        product->per_k_block = (int)ls_ceil_div(1 << LS_EXPERT_RECIPROCAL_BITS, ls_matmul_k_blocks(product->k));
        weight_bytes = ls_max(weight_bytes, (int64_t)product->stage_tiles * LS_WARP_TILE_ROWS * product->pitch);
        k_blocks = ls_max(k_blocks, (int64_t)product->stage_tiles * ls_matmul_k_blocks(product->k));
    }
    args->memory.values_at = (int)weight_bytes + LS_VEC16; /* a dequantizer may read past the last row */
    args->memory.stage_bytes = args->memory.values_at + (int)k_blocks * LS_EXPERT_VALUE_BYTES;
}

/* Where too few stages fit, expert tiles are narrower, and an expert that many tokens chose is read again. */
static bool lay_out_shared(int table, struct ls_expert_block_args *args) {
    struct ls_expert_memory *memory = &args->memory;
    const int room = ls_table_shared(table) - SPARE_SHARED - LS_EXPERT_STATIC_SHARED;
    int k_blocks = 0;
    for (int i = 0; i < args->product_count; i++) {
        k_blocks = (int)ls_max(k_blocks, ls_matmul_k_blocks(args->products[i].k));
    }
    lay_out_stage(args);
    for (memory->width = (int)ls_min(args->route.tokens, LS_EXPERT_MOST_WIDTH); memory->width; memory->width /= 2) {
        const int activations = k_blocks * LS_EXPERT_OPERAND_ROWS * ls_expert_operand_pitch(memory->width);
        memory->stages = (int)ls_min((room - activations) / memory->stage_bytes, LS_EXPERT_MOST_STAGES);
        memory->activations_at = memory->stages * memory->stage_bytes;
        memory->bytes = memory->activations_at + activations;
        memory->flying = (int)ls_min(ls_ceil_div(FLYING_BYTES, memory->values_at), memory->stages);
        if (memory->stages >= LS_EXPERT_LEAST_STAGES) {
            return true;
        }
    }
    return false;
}

static int64_t append_floats(int64_t *end, int64_t count) {
    const int64_t at = *end;
    *end = ls_round_up(at + count * (int64_t)sizeof(float), SCRATCH_ALIGNMENT);
    return at;
}

static int64_t lay_out_scratch(const struct ls_target *target, struct ls_expert_block_args *args) {
    const int experts = args->product_count / 2;
    int64_t end = SCRATCH_ALIGNMENT; /* the first word counts a GPU's blocks */
    int64_t most_hidden = 0;
    for (struct ls_expert_product *up = args->products; up < args->products + experts; up++) {
        const int64_t hidden = (int64_t)ls_product_columns(args, up) * up->rows;
        up->hidden_at = up[experts].hidden_at = append_floats(&end, hidden);
        most_hidden = ls_max(most_hidden, hidden);
    }
    args->logits_at = append_floats(&end, args->route.tokens * args->route.experts);
    args->normed_at = append_floats(&end, args->route.tokens * args->products[0].k);
    args->residual_at = append_floats(&end, args->addend ? args->route.tokens * args->products[0].k : 0);
    if (!target->is_reference) {
        return end;
    }
    args->up_at = append_floats(&end, most_hidden);
    args->matmul_at = end;
    for (const struct ls_expert_product *product = args->products; product < args->products + args->product_count;
         product++) {
        const struct ls_matmul_args matmul = {.experts = {.stacks = {args->route.experts, 1}},
                                              .k = product->k,
                                              .tokens = ls_product_columns(args, product)};
        end = ls_max(end, args->matmul_at + ls_cpu_scratch_for(&matmul).bytes);
    }
    return end;
}

/* The kernel is no faster than two GEMVs. It pays where the products would take more kernels than those: for a sort,
 * and with stages enough, for biases or a shared expert. */
static bool pays(const struct ls_expert_block_args *args, bool would_sort) {
    const bool has_more = args->products[0].biases[0] || args->products[0].is_shared;
    return would_sort || (has_more && args->memory.stages >= AMPLE_STAGES);
}

int64_t ls_tile_expert_block(const struct ls_target *target, bool would_sort, struct ls_expert_block_args *args) {
    args->loader = ls_table_loader(target->table);
    bool can = args->loader >= LS_CP_ASYNC && args->route.tokens * args->route.used <= LS_EXPERT_MOST_COLUMNS;
    for (int i = 0; i < args->product_count; i++) {
        can &= has_kernel_for(&args->products[i]);
    }
    return can && lay_out_shared(target->table, args) && pays(args, would_sort) ? lay_out_scratch(target, args) : 0;
}
