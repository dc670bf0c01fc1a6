/* Rotary position embedding, alone or with the cache writes that follow it. */
#include "ops/planner.h"

enum { MODE_ADJACENT = 0, MODE_SPLIT_HALVES = 2 };
enum {
    ROTATED = 1,
    MODE,
    TRAINED_CONTEXT = 4,
    BASE,
    INTERPOLATION,
    EXTRAPOLATION,
    MAGNITUDE,
    FAST_TURNS,
    SLOW_TURNS
};

static const double ln2 = 0.6931471805599453;

/* The C library's log and exp differ in their last bit between versions, and these feed the angles. */
static double portable_log(double x) {
    int exponent = 0;
    const double mantissa = frexp(x, &exponent) * 2;
    const double z = (mantissa - 1) / (mantissa + 1);
    double series = 0;
    for (int n = 41; n >= 1; n -= 2) {
        series = series * z * z + 1.0 / n;
    }
    return 2 * z * series + (exponent - 1) * ln2;
}

static double portable_exp(double x) {
    const double whole = rint(fmin(fmax(x, -700), 700) / ln2);
    double series = 1;
    for (int n = 18; n >= 1; n--) {
        series = 1 + series * (x - whole * ln2) / n;
    }
    return x < -700 ? 0 : ldexp(series, (int)whole);
}

/* The pair that makes `turns` turns over the context that the model was trained on. */
static double pair_with_turns(const struct gg_tensor *node, double turns, double log_base) {
    const double radians = node->op_params[TRAINED_CONTEXT] / (turns * 2 * M_PI);
    return radians > 0 && isfinite(radians)
               ? node->op_params[ROTATED] * portable_log(radians) / (2 * log_base)
           : radians > 0 ? INFINITY
                         : -INFINITY;
}

static void plan_angles(const struct gg_tensor *node, struct ls_rope_args *args) {
    const int rotated = node->op_params[ROTATED];
    const double log_base = portable_log(ls_float_param(node, BASE));
    args->decay[0] = portable_exp(-2 * log_base / rotated);
    for (int bit = 1; bit < LS_ROPE_POWERS; bit++) {
        args->decay[bit] = args->decay[bit - 1] * args->decay[bit - 1];
    }
    args->interpolation = ls_float_param(node, INTERPOLATION);
    args->extrapolation = ls_float_param(node, EXTRAPOLATION);
    args->magnitude = ls_float_param(node, MAGNITUDE);
    if (args->extrapolation != 0.0F) {
        const double start =
            fmax(0, floor(pair_with_turns(node, ls_float_param(node, FAST_TURNS), log_base)));
        const double end =
            fmin(rotated - 1, ceil(pair_with_turns(node, ls_float_param(node, SLOW_TURNS), log_base)));
        args->ramp_start = (float)start;
        args->ramp_slope = (float)(1 / fmax(0.001, end - start));
        args->magnitude *= (float)(1 - 0.1 * portable_log(args->interpolation));
    }
}

static void count_items(struct ls_rope_args *args) {
    int64_t items = 0;
    for (int i = 0; i < LS_ROPE_JOBS; i++) {
        items += ls_rope_job_items(&args->jobs[i]);
        args->job_end[i] = items;
    }
}

const char *ls_plan_rope(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_step *step) {
    (void)target, (void)op;
    const struct gg_tensor *divisors = node->src[2];
    const int rotated = node->op_params[ROTATED];
    const int mode = node->op_params[MODE];
    if (mode != MODE_ADJACENT && mode != MODE_SPLIT_HALVES) {
        return "multi-section and vision rotations are not implemented";
    }
    if (!ls_is_float(ls_host_type(node->src[0])) || !ls_has_rows_of(node->src[1], LS_I32) ||
        (divisors && !ls_has_rows_of(divisors, LS_F32))) {
        return "the heads are not floats, the positions not i32 or the frequency factors not f32";
    }
    if (node->ne[0] % 2 || rotated % 2 || rotated < 2 || rotated > node->ne[0] ||
        rotated > 2 << LS_ROPE_POWERS) {
        return "the head size is odd, or the rotated part is odd or not within 2..2048";
    }
    if (!(ls_float_param(node, BASE) > 0.0F) || !(ls_float_param(node, INTERPOLATION) > 0.0F)) {
        return "the frequency base or scale is not positive";
    }
    struct ls_rope_args *args = &step->args.rope;
    step->kernel = LS_KERNEL_rope;
    args->jobs[0].dst = ls_view_of(node);
    args->jobs[0].src = ls_view_of(node->src[0]);
    args->jobs[0].rotated = rotated;
    args->positions = node->src[1]->data;
    args->divisors = divisors ? divisors->data : NULL;
    args->split_halves = mode == MODE_SPLIT_HALVES;
    plan_angles(node, args);
    count_items(args);
    return NULL;
}

/* The memory that one job touches. */
struct footprint {
    const struct gg_tensor *writes, *reads, *cells;
};

static bool same_angles(const struct gg_tensor *a, const struct gg_tensor *b) {
    return a->src[1] == b->src[1] && a->src[2] == b->src[2] &&
           memcmp(a->op_params, b->op_params, sizeof a->op_params) == 0;
}

static bool is_cache_write(const struct ls_step *step) {
    const struct ls_copy_args *args = &step->args.copy;
    return step->kernel == LS_KERNEL_copy && args->mode == LS_COPY_SCATTER && args->src.type == LS_F32 &&
           (args->dst.type == LS_F16 || args->dst.type == LS_BF16) && args->src.ne[0] % 2 == 0 &&
           args->src.ne[2] * args->src.ne[3] == 1 &&
           args->index.nb[0] == ls_block_bytes((int)args->index.type);
}

/* Whether `rows` is all of `rope` with each token's heads merged, and nothing else reads either. */
static bool is_only_reader(const struct ls_window *window, const struct gg_tensor *rope,
                           const struct gg_tensor *rows) {
    if (rows->data != rope->data || rows->ne[0] != rope->ne[0] * rope->ne[1] || rows->ne[1] != rope->ne[2] ||
        rope->ne[3] != 1 || !ls_is_contiguous(rows) || !ls_is_contiguous(rope) ||
        ls_host_type(rope) != LS_F32) {
        return false;
    }
    for (; rows != rope; rows = rows->src[0]) {
        if (rows->view_src != rope || ls_does_work(rows) || (rows->flags & GG_FLAG_OUTPUT) ||
            ls_host_use_count(window->graph, rows) != 1) {
            return false;
        }
    }
    return ls_can_elide(window, rope, 1);
}

/* Rows that are only copied, cut into as many heads as one item takes, if they divide. */
static struct ls_view as_heads(const struct ls_view *rows) {
    const int64_t heads = rows->ne[0] / 2 % LS_ROPE_HEADS ? 1 : LS_ROPE_HEADS;
    const int64_t size = rows->ne[0] / heads;
    return (struct ls_view){.data = rows->data,
                            .ne = {size, heads, rows->ne[1], 1},
                            .nb = {rows->nb[0], rows->nb[0] * size, rows->nb[1], 0},
                            .type = rows->type};
}

/* Sends a job's tokens to the cache rows of a write. */
static void redirect(struct ls_rope_job *job, const struct ls_copy_args *write) {
    job->dst =
        (struct ls_view){.data = write->dst.data,
                         .ne = {job->src.ne[0], job->src.ne[1], write->dst.ne[1], 1},
                         .nb = {write->dst.nb[0], write->dst.nb[0] * job->src.ne[0], write->dst.nb[1], 0},
                         .type = write->dst.type};
    job->cells = write->index.data;
    job->cell_type = (int)write->index.type;
}

/* Jobs run in any order, so none may write what another one touches. */
static bool are_independent(const struct footprint *jobs, int count, const struct gg_tensor *rope) {
    for (int i = 0; i < count; i++) {
        const struct gg_tensor *writes = jobs[i].writes;
        if (ls_overlap_askew(writes, jobs[i].reads) || ls_overlap(writes, rope->src[1]) ||
            ls_overlap(writes, rope->src[2])) {
            return false;
        }
        for (int j = 0; j < count; j++) {
            if (ls_overlap(writes, jobs[j].cells) ||
                (j != i && (ls_overlap(writes, jobs[j].writes) || ls_overlap(writes, jobs[j].reads)))) {
                return false;
            }
        }
    }
    return true;
}

int ls_fuse_rope(const struct ls_window *window, struct ls_step *step) {
    if (step->kernel != LS_KERNEL_rope) {
        return 0;
    }
    const struct gg_tensor *first = window->nodes[0];
    struct ls_rope_args *args = &step->args.rope;
    struct footprint footprints[LS_ROPE_JOBS] = {{first, first->src[0], NULL}};
    int jobs = 1;
    int taken = 1;
    for (; taken < window->count; taken++) {
        const struct gg_tensor *node = window->nodes[taken];
        const struct ls_step *next = &window->steps[taken];
        const struct ls_copy_args *write = &next->args.copy;
        struct footprint *last = &footprints[jobs - 1];
        if (is_cache_write(next) && !last->cells && is_only_reader(window, last->writes, node->src[0])) {
            redirect(&args->jobs[jobs - 1], write);
            *last = (struct footprint){node, last->reads, node->src[1]};
        } else if (jobs < LS_ROPE_JOBS && is_cache_write(next)) {
            args->jobs[jobs].src = as_heads(&write->src);
            redirect(&args->jobs[jobs], write);
            footprints[jobs++] = (struct footprint){node, node->src[0], node->src[1]};
        } else if (jobs < LS_ROPE_JOBS && next->kernel == LS_KERNEL_rope && same_angles(first, node)) {
            args->jobs[jobs] = next->args.rope.jobs[0];
            footprints[jobs++] = (struct footprint){node, node->src[0], NULL};
            continue;
        } else {
            break;
        }
        step->subject = next->subject; /* a bad index is the write's fault */
    }
    count_items(args);
    return taken > 1 && are_independent(footprints, jobs, first) ? taken : 0;
}
