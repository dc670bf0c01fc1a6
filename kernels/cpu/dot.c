/* The products that use no tensor cores. */
#include "kernels/cpu/rows.h"

enum { GRAIN_TERMS = 1 << 15 };

static int run(ls_task *task, const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(task, args, how, args->dst.ne[0] * ls_rows(&args->dst), GRAIN_TERMS / (args->a.ne[0] + 1));
}

static void store(const struct ls_launch_config *how, struct ls_dot_operands operands, float result) {
    if (!ls_dot_store(operands, result)) {
        ls_report_bad_index(how);
    }
}

static int f32_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    enum { ROUND = LS_DOT_LANES * LS_DOT_RUN };
    const struct ls_dot_args *args = opaque;
    const int64_t length = args->a.ne[0];
    for (int64_t output = first; output < end; output++) {
        const struct ls_dot_operands operands = ls_dot_operands_at(args, output);
        const float *a = (const float *)operands.a;
        const float *b = (const float *)operands.b;
        float lanes[LS_DOT_LANES] = {0};
        int64_t k = 0;
        for (; k + ROUND <= length; k += ROUND) {
            for (int64_t lane = 0; lane < LS_DOT_LANES; lane++) {
                for (int i = 0; i < LS_DOT_RUN; i++) {
                    lanes[lane] = fmaf(a[k + lane * LS_DOT_RUN + i], b[k + lane * LS_DOT_RUN + i], lanes[lane]);
                }
            }
        }
        for (int i = 0; k + i < length; i++) {
            lanes[i / LS_DOT_RUN] = fmaf(a[k + i], b[k + i], lanes[i / LS_DOT_RUN]);
        }
        store(how, operands, ls_sum_in_pairs(lanes, LS_DOT_LANES) + 0.0F);
    }
    return 0;
}

int LS_VARIANT(dot_f32)(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run(f32_task, args, how);
}

static int exact_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct ls_dot_args *args = opaque;
    for (int64_t output = first; output < end; output++) {
        const struct ls_dot_operands operands = ls_dot_operands_at(args, output);
        const double per_unit = ls_dot_per_unit(ls_dot_walk(args, operands, 0, 1, 0).largest);
        store(how, operands, ls_dot_result(ls_dot_walk(args, operands, 0, 1, per_unit).units, per_unit));
    }
    return 0;
}

int LS_VARIANT(dot_exact)(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run(exact_task, args, how);
}
