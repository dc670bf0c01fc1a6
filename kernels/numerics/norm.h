/* rms_norm: y[r][:] = x[r][:] / sqrt(mean(x[r][:]^2) + eps), then perhaps times gain[:] and plus addend[r][:].
 * Takes   f32 rows with unit stride.
 * Sums    element i goes to lane (i / 8) % 1024. A lane takes its squares by rising index with fused
 *         multiply-adds; neighbouring lanes then add in pairs. Empty lanes add zero, so a kernel may omit them. */
#ifndef LS_NUMERICS_NORM_H
#define LS_NUMERICS_NORM_H

#include "kernels/numerics/view.h"

enum { LS_NORM_RUN = 8, LS_NORM_LANES = 1024, LS_NORM_MAX_LENGTH = 1 << 24 };

/* Rows as a kernel reads them: as they are, or normalised on the way in. */
struct ls_normed_rows {
    struct ls_view x;
    const float *gain; /* may be NULL */
    float eps;
    int normalise;
};

struct ls_norm_args {
    struct ls_normed_rows rows;
    struct ls_view dst;
    struct ls_view addend; /* may be absent */
};

/* The end of a layer's branch, which the next product may compute on its way. All rows are contiguous.
 *     y[r][:] = ([rms_norm](x[rows[r]][:]) * gain[:] + addend[rows[r]][:]) * scale
 * The gain, the scale and the rows may be NULL. An index out of range fails the graph, and gives a row of NaN. */
struct ls_residual {
    const float *x, *gain, *addend, *scale;
    const int32_t *rows;
    int row_count; /* of x and the addend, with `rows` */
    int normalise;
    float eps;
};

/* A lane's sum, where a row has at most one run for each. */
LS_FN float ls_run_squares(const float *run) {
    float squares = 0.0F;
    for (int i = 0; i < LS_NORM_RUN; i++) {
        squares = fmaf(run[i], run[i], squares);
    }
    return squares;
}

LS_FN float ls_norm_factor(float squares, int64_t length, float eps) {
    return 1.0F / sqrtf(squares / (float)length + eps);
}

#endif
