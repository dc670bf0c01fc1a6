/* top_k_mask and top_cells, a row at a time. */
#include "kernels/cpu/runtime.h"

enum { GRAIN_CELLS = 8192 };

static const struct ls_team alone = {0, 1};

static int mask_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    for (int64_t row = first; row < end; row++) {
        ls_top_k_mask_row(args, row, alone);
    }
    return 0;
}

int LS_VARIANT(top_k_mask)(const struct ls_top_k_mask_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(mask_task, args, how, ls_rows(&args->dst), GRAIN_CELLS / args->dst.ne[0]);
}

static int tie_task(const void *args, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_view sorted = ls_top_cells_sort(args, how->scratch).dst;
    for (int64_t row = first; row < end; row++) {
        ls_settle_tie(args, &sorted, row, alone);
    }
    return 0;
}

int LS_VARIANT(top_cells)(const struct ls_top_cells_args *args, const struct ls_launch_config *how) {
    const struct ls_sort_args sort = ls_top_cells_sort(args, how->scratch);
    const struct ls_copy_args copy = ls_top_cells_copy(args, how->scratch);
    const int code = LS_VARIANT(sort)(&sort, how);
    if (code) {
        return code;
    }
    ls_pool_run(tie_task, args, how, ls_rows(&args->dst), GRAIN_CELLS / args->scores.ne[0]);
    return LS_VARIANT(copy)(&copy, how);
}
