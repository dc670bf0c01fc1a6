/* RMS norm. One task takes a whole row. */
#include "kernels/cpu/rows.h"

enum { GRAIN_ELEMENTS = 8192 };

/* Callers make it a constant whether each operand is there. Left to decide in the loop, GCC uses masked loads, and one
 * from a null pointer takes some processors hundreds of cycles. */
LS_FN void scale_row(const float *x, float factor, bool has_gain, const float *gain, bool has_addend,
                     const float *addend, int64_t length, float *dst) {
#pragma omp simd
    for (int64_t i = 0; i < length; i++) {
        const float scaled = has_gain ? x[i] * factor * gain[i] : x[i] * factor;
        dst[i] = ls_canonical(has_addend ? scaled + addend[i] : scaled);
    }
}

static int norm_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_norm_args *args = opaque;
    const float *gain = args->rows.gain;
    const int64_t length = args->dst.ne[0];
    for (int64_t row = first; row < end; row++) {
        const float *x = (const float *)ls_row(&args->rows.x, row);
        float *dst = (float *)ls_row(&args->dst, row);
        const float *addend = args->addend.data ? (const float *)ls_row(&args->addend, row) : NULL;
        const float factor = ls_row_factor(&args->rows, x);
        if (gain && addend) {
            scale_row(x, factor, true, gain, true, addend, length, dst);
        } else if (gain) {
            scale_row(x, factor, true, gain, false, NULL, length, dst);
        } else if (addend) {
            scale_row(x, factor, false, NULL, true, addend, length, dst);
        } else {
            scale_row(x, factor, false, NULL, false, NULL, length, dst);
        }
    }
    return 0;
}

int LS_VARIANT(norm)(const struct ls_norm_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(norm_task, args, how, ls_rows(&args->dst), GRAIN_ELEMENTS / args->dst.ne[0]);
}
