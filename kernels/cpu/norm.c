/* RMS norm, alone or as the prologue of a product. One task takes a whole row. */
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

/* The addend may be NULL. */
static void norm_row(const struct ls_normed_rows *rows, const float *x, const float *addend, float *dst) {
    const float *gain = rows->gain;
    const int64_t length = rows->x.ne[0];
    const float factor = ls_row_factor(rows, x);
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

static int norm_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_norm_args *args = opaque;
    for (int64_t row = first; row < end; row++) {
        norm_row(&args->rows, (const float *)ls_row(&args->rows.x, row),
                 args->addend.data ? (const float *)ls_row(&args->addend, row) : NULL,
                 (float *)ls_row(&args->dst, row));
    }
    return 0;
}

int LS_VARIANT(norm)(const struct ls_norm_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(norm_task, args, how, ls_rows(&args->dst), GRAIN_ELEMENTS / args->dst.ne[0]);
}

static void add_residual(const struct ls_residual *residual, const struct ls_launch_config *how, int64_t length,
                         int64_t token, float *dst) {
    const struct ls_normed_rows rows = {{.ne = {length}}, residual->gain, residual->eps, residual->normalise};
    const int64_t row = residual->rows ? residual->rows[token] : token;
    if (residual->rows && (row < 0 || row >= residual->row_count)) {
        ls_report_bad_index(how);
        scale_row(dst, ls_nan(), false, NULL, false, NULL, length, dst);
        return;
    }
    norm_row(&rows, residual->x + row * length, residual->addend + row * length, dst);
    if (residual->scale) {
        scale_row(dst, *residual->scale, false, NULL, false, NULL, length, dst);
    }
}

static int prologue_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_matmul_args *args = opaque;
    const struct ls_segments *copied = &args->prologue.copied;
    for (int64_t token = first; token < end; token++) {
        float *row = (float *)ls_row(&args->activations.x, token);
        for (int i = 0; copied->data && i < args->k; i += LS_NORM_RUN) {
            memcpy(row + i, copied->data + token * copied->row_stride + i + ls_gaps_before(copied, i),
                   LS_NORM_RUN * sizeof *row);
        }
        if (args->prologue.residual.x) {
            add_residual(&args->prologue.residual, how, args->k, token, row);
        }
        if (args->prologue.normed) {
            norm_row(&args->activations, row, NULL, args->prologue.normed + token * args->k);
        }
    }
    return 0;
}

int LS_VARIANT(matmul_with_prologue)(const struct ls_matmul_args *args, const struct ls_launch_config *how) {
    ls_pool_run(prologue_task, args, how, args->tokens, GRAIN_ELEMENTS / args->k);
    struct ls_matmul_args rest = *args;
    memset(&rest.prologue, 0, sizeof rest.prologue);
    if (args->prologue.normed) { /* it may have taken the place of the norm's operand */
        struct ls_view *x = &rest.activations.x;
        x->data = (char *)args->prologue.normed;
        for (int d = 1; d < 4; d++) {
            x->nb[d] = x->nb[d - 1] * x->ne[d - 1];
        }
        rest.activations.gain = NULL;
        rest.activations.normalise = 0;
    }
    return LS_VARIANT(matmul)(&rest, how);
}
