/* total and cumsum. One task takes a whole sum. */
#include "kernels/cpu/runtime.h"

enum { GRAIN_ELEMENTS = 8192 };

int LS_VARIANT(total)(const struct ls_total_args *args, const struct ls_launch_config *how) {
    (void)how;
    struct ls_term_scan scan = ls_empty_scan();
    for (int64_t i = 0; i < ls_total_terms(args); i++) {
        ls_scan_term(&scan, i, ls_total_term(args, i));
    }
    int64_t high = 0;
    int64_t low = 0;
    for (int64_t i = 0; i < ls_total_terms(args); i++) {
        ls_total_add(ls_grid_units(&scan, ls_total_term(args, i)), &high, &low);
    }
    ls_total_finish(args, &scan, high, low);
    return 0;
}

static int cumsum_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_total_args *args = opaque;
    for (int64_t row = first; row < end; row++) {
        const char *x = ls_row(&args->x, row);
        char *dst = ls_row(&args->dst, row);
        struct ls_term_scan scan = ls_empty_scan();
        for (int64_t i = 0; i < args->x.ne[0]; i++) {
            ls_scan_term(&scan, i, *(const float *)(x + i * args->x.nb[0]));
        }
        int64_t units = 0;
        for (int64_t i = 0; i < args->x.ne[0]; i++) {
            units += ls_grid_units(&scan, *(const float *)(x + i * args->x.nb[0]));
            *(float *)(dst + i * args->dst.nb[0]) = ls_grid_sum(&scan, i, (double)units);
        }
    }
    return 0;
}

int LS_VARIANT(cumsum)(const struct ls_total_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(cumsum_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / args->x.ne[0]);
}
