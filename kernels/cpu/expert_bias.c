/* biased_unit, a row at a time. */
#include "kernels/cpu/runtime.h"

enum { GRAIN_ELEMENTS = 8192 };

static int unit_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_biased_unit_args args = *(const struct ls_biased_unit_args *)opaque;
    const int64_t used = args.biases[0].experts.ne[0];
    for (int64_t row = first; row < end; row++) {
        const struct ls_bias_row gate = ls_bias_row_at(&args.biases[0], row % used, row / used, args.length);
        const struct ls_bias_row up = ls_bias_row_at(&args.biases[1], row % used, row / used, args.length);
        const int64_t at = row * args.length;
        if (gate.row && up.row) {
#pragma omp simd
            for (int64_t i = 0; i < args.length; i++) {
                args.dst[at + i] = ls_biased_unit(&args, args.gate[at + i] + gate.row[i], args.up[at + i] + up.row[i]);
            }
            continue;
        }
        for (int64_t i = 0; i < args.length; i++) {
            args.dst[at + i] =
                ls_biased_unit(&args, ls_biased(args.gate[at + i], gate, i), ls_biased(args.up[at + i], up, i));
        }
        if (!gate.valid || !up.valid) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

int LS_VARIANT(biased_unit)(const struct ls_biased_unit_args *args, const struct ls_launch_config *how) {
    const int64_t *ne = args->biases[0].experts.ne;
    return ls_pool_run(unit_task, args, how, ne[0] * ne[1], GRAIN_ELEMENTS / args->length);
}
