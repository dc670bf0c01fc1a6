/* Plans prefill attention. */
#include "compat/tiles/tiles.h"

static bool has_prefill_heads(const struct ls_attention_args *args) {
    return args->k.ne[0] <= LS_PREFILL_MAX_K_SIZE && args->v.ne[0] > 0 && args->v.ne[0] <= LS_PREFILL_VALUES;
}

/* Packing reads and writes the cache once more, which one tile of rows cannot repay. The prefill kernel reads the mask
 * in words, as llama.cpp's caches always allow. */
bool ls_suits_prefill(const struct ls_target *target, const struct ls_attention_args *args) {
    const struct ls_view *mask = &args->mask;
    const int64_t low_bits = (int64_t)(uintptr_t)mask->data | mask->nb[1] | mask->nb[2] | mask->nb[3];
    return ls_table_has_wgmma(target->table) && has_prefill_heads(args) && ls_attention_rows(args) > LS_PREFILL_ROWS &&
           args->k.ne[1] > 0 && args->k.ne[1] % 2 == 0 && low_bits % 4 == 0 &&
           ls_prefill_layout_for(args).head_bytes <= LS_PACKED_SCRATCH;
}

int64_t ls_tile_prefill(const struct ls_target *target, struct ls_attention_args *args) {
    const int64_t head_bytes = ls_prefill_layout_for(args).head_bytes;
    args->heads = (int)ls_ceil_div(args->heads, ls_ceil_div(args->heads, LS_PACKED_SCRATCH / head_bytes));
    args->packed_at =
        ls_round_up(ls_choose_splits(args, LS_PREFILL_ROWS, LS_PREFILL_KEYS, target->sm_count), LS_SMEM_TILE_ROW);
    return args->packed_at + args->heads * head_bytes;
}

int64_t ls_attention_reserve(const struct ls_target *target, const struct ls_attention_args *args) {
    if (!ls_table_has_wgmma(target->table) || target->is_reference || !has_prefill_heads(args)) {
        return 0;
    }
    const int64_t heads = ls_min(args->k.ne[2] * args->k.ne[3], LS_PACKED_SCRATCH);
    return LS_SPLIT_SCRATCH + ls_min(heads * ls_prefill_layout_for(args).head_bytes, LS_PACKED_SCRATCH);
}
