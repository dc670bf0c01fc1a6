/* What a product with weights keeps in scratch on the CPU. */
#ifndef LS_CPU_MATMUL_SCRATCH_H
#define LS_CPU_MATMUL_SCRATCH_H

#include "kernels/numerics/matmul.h"

enum { LS_CACHE_LINE = 64, LS_MOST_RUN_COLUMNS = 256 };

/* A K block of activations, in the order of v_widen. Its low limbs have another of these, of which the rest goes
 * unused. Those lie apart, in pages that are seldom touched. */
struct ls_limbs {
    _Alignas(LS_CACHE_LINE) int16_t limbs[LS_K_BLOCK];
    float group_sums[LS_K_BLOCK / LS_GROUP];
    float scale;
    bool refined;
};

typedef float ls_unrounded_block[LS_K_BLOCK];

/* Columns that take the same activations for different experts share a slot. */
struct ls_sorted_column {
    int32_t number, slot;
    float factor;
};

/* Sorted columns that go through one expert together. */
struct ls_run {
    int32_t expert, first, count;
};

/* Offsets. The high limbs are at 0. Both kinds of limbs, and the unrounded activations that float weights may need,
 * are ordered by K block and then by slot. */
struct ls_cpu_scratch {
    int64_t lows_at, unrounded_at, columns_at, runs_at, counts_at, bytes;
};

/* It has room for a slot for each column, which the reference needs. */
LS_FN struct ls_cpu_scratch ls_cpu_scratch_for(const struct ls_matmul_args *args) {
    _Static_assert(sizeof(struct ls_activation_block) <= 2 * sizeof(struct ls_limbs),
                   "the reference's blocks must fit");
    const int64_t blocks = (int64_t)args->tokens * ls_matmul_k_blocks(args->k);
    struct ls_cpu_scratch at;
    at.lows_at = blocks * (int64_t)sizeof(struct ls_limbs);
    at.unrounded_at = 2 * at.lows_at;
    at.columns_at = at.unrounded_at + ls_has_float_weights(args) * blocks * (int64_t)sizeof(ls_unrounded_block);
    at.runs_at = at.columns_at + args->tokens * (int64_t)sizeof(struct ls_sorted_column);
    at.counts_at = at.runs_at + args->tokens * (int64_t)sizeof(struct ls_run);
    at.bytes = at.counts_at + ls_max(ls_expert_count(&args->experts), 1) * (int64_t)sizeof(int32_t);
    at.bytes = ls_round_up(at.bytes, LS_CACHE_LINE); /* under a guard, scratch is aligned by its end */
    return at;
}

/* NULL without float weights. */
LS_FN ls_unrounded_block *ls_unrounded_in(const struct ls_matmul_args *args, char *scratch) {
    return ls_has_float_weights(args) ? (ls_unrounded_block *)(scratch + ls_cpu_scratch_for(args).unrounded_at) : NULL;
}

#endif
