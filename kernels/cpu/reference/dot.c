/* dot_f32 and dot_exact, one result at a time. */
#include "kernels/cpu/reference/reference.h"
#include "kernels/cpu/rows.h"

enum { GRAIN_TERMS = 1 << 15 };

struct job {
    const struct ls_dot_args *args;
    float (*result)(const struct ls_dot_args *args, const char *a, const char *b);
};

static float f32_result(const struct ls_dot_args *args, const char *a, const char *b) {
    return ls_sum_in_lanes((const float *)a, (const float *)b, args->a.ne[0]) + 0.0F;
}

static int task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    const struct job *job = opaque;
    for (int64_t output = first; output < end; output++) {
        const struct ls_dot_operands operands = ls_dot_operands_at(job->args, output);
        if (!ls_dot_store(operands, job->result(job->args, operands.a, operands.b))) {
            ls_report_bad_index(how);
        }
    }
    return 0;
}

static int run(struct job job, const struct ls_launch_config *how) {
    const struct ls_dot_args *args = job.args;
    return ls_pool_run(task, &job, how, args->dst.ne[0] * ls_rows(&args->dst), GRAIN_TERMS / (args->a.ne[0] + 1));
}

int ls_reference_dot_f32(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run((struct job){args, f32_result}, how);
}

int ls_reference_dot_exact(const struct ls_dot_args *args, const struct ls_launch_config *how) {
    return run((struct job){args, ls_dot_exact}, how);
}
