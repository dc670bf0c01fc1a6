/* Rotary position embedding, the Hadamard transform that shares its jobs, and the embedding of timesteps that shares
 * its frequencies. */
#include "ops/planner.h"

enum { MODE_ADJACENT = 0, MODE_SPLIT_HALVES = 2, MODE_SECTIONS = 8, MODE_VISION = 24, MODE_INTERLEAVED = 40 };
enum {
    ROTATED = 1,
    MODE,
    UNROUNDED_RAMP, /* before ggml 1.0, always 0 */
    TRAINED_CONTEXT,
    BASE,
    INTERPOLATION,
    EXTRAPOLATION,
    MAGNITUDE,
    FAST_TURNS,
    SLOW_TURNS,
    SECTIONS,
    OFFSET = SECTIONS + LS_ROPE_SECTIONS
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
    return radians > 0 && isfinite(radians) ? node->op_params[ROTATED] * portable_log(radians) / (2 * log_base)
           : radians > 0                    ? INFINITY
                                            : -INFINITY;
}

static void plan_decay(double log_ratio, int powers, double *decay) {
    decay[0] = portable_exp(log_ratio);
    for (int bit = 1; bit < powers; bit++) {
        decay[bit] = decay[bit - 1] * decay[bit - 1];
    }
}

static void plan_angles(const struct gg_tensor *node, struct ls_rope_angles *args) {
    const int rotated = node->op_params[ROTATED];
    const double log_base = portable_log(ls_float_param(node, BASE));
    plan_decay(-2 * log_base / rotated, LS_ROPE_POWERS, args->decay);
    args->interpolation = ls_float_param(node, INTERPOLATION);
    args->extrapolation = ls_float_param(node, EXTRAPOLATION);
    args->magnitude = ls_float_param(node, MAGNITUDE);
    if (args->extrapolation != 0.0F) {
        const double fast = pair_with_turns(node, ls_float_param(node, FAST_TURNS), log_base);
        const double slow = pair_with_turns(node, ls_float_param(node, SLOW_TURNS), log_base);
        const double start = fmax(0, node->op_params[UNROUNDED_RAMP] ? fast : floor(fast));
        const double end = fmin(rotated - 1, node->op_params[UNROUNDED_RAMP] ? slow : ceil(slow));
        args->ramp_start = (float)start;
        args->ramp_slope = (float)(1 / fmax(0.001, end - start));
        args->magnitude *= (float)(1 - 0.1 * portable_log(args->interpolation));
    }
}

static const char *plan_sections(const struct gg_tensor *node, struct ls_rope_angles *args) {
    for (int i = 0; i < LS_ROPE_SECTIONS; i++) {
        args->sections[i] = node->op_params[SECTIONS + i];
        if (args->sections[i] < 0 || args->sections[i] > 2 << LS_ROPE_POWERS) {
            return "a section is not within 0..2048";
        }
        args->period += args->sections[i];
    }
    args->interleaved = node->op_params[MODE] == MODE_INTERLEAVED;
    args->restarts = node->op_params[MODE] == MODE_VISION;
    args->section_stride = node->ne[2];
    return args->period && node->src[1]->ne[0] == LS_ROPE_SECTIONS * node->ne[2]
               ? NULL
               : "the sections are empty, or a token has not four positions";
}

void ls_count_head_items(struct ls_launch *launch) {
    struct ls_rope_args *args = &launch->args.rope;
    int64_t items = 0;
    for (int i = 0; i < LS_ROPE_JOBS; i++) {
        items += launch->kernel == LS_KERNEL_rope ? ls_rope_job_items(&args->jobs[i]) : ls_rows(&args->jobs[i].src);
        args->job_end[i] = items;
    }
}

/* The vision mode turns the whole head, and its parameter counts the pairs. */
static const char *check_vision(const struct ls_target *target, const struct gg_tensor *node) {
    if (target->numerics == 1) {
        return ls_not_in_numerics1;
    }
    for (int i = 1; i < LS_ROPE_SECTIONS; i++) {
        if (node->op_params[SECTIONS + i] && !node->op_params[SECTIONS + i - 1]) {
            return "a section follows an empty one, where ggml's backends disagree";
        }
    }
    const int64_t pairs = node->op_params[ROTATED];
    return node->ne[0] == 2 * pairs && (!node->src[2] || node->src[2]->ne[0] >= pairs)
               ? NULL
               : "the vision mode needs half as many pairs as the head has elements, and no fewer frequency factors";
}

/* The variant is 1 for ROPE_BACK. */
const char *ls_plan_rope(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    const struct gg_tensor *divisors = node->src[2];
    const int offset = node->op_params[OFFSET];
    const int mode = node->op_params[MODE];
    const int64_t rotated = mode == MODE_VISION ? node->ne[0] : node->op_params[ROTATED];
    if (mode != MODE_ADJACENT && mode != MODE_SPLIT_HALVES && mode != MODE_SECTIONS && mode != MODE_VISION &&
        mode != MODE_INTERLEAVED) {
        return "it has a mode that this release does not know";
    }
    const char *why = mode == MODE_VISION ? check_vision(target, node) : NULL;
    if (why) {
        return why;
    }
    if (node->op_params[UNROUNDED_RAMP] & ~1) {
        return "it has a form of YaRN that this release does not know";
    }
    if (!ls_is_float(ls_host_type(node->src[0])) || !ls_has_rows_of(node->src[1], LS_I32) ||
        (divisors && !ls_has_rows_of(divisors, LS_F32))) {
        return "the heads are not floats, the positions not i32 or the frequency factors not f32";
    }
    if (node->ne[0] % 2 || rotated % 2 || rotated < 0 || rotated > node->ne[0] || rotated > 2 << LS_ROPE_POWERS) {
        return "the head size is odd, or the rotated part is odd or not within 0..2048";
    }
    if (offset % 2 || offset < 0 || offset > node->ne[0] - rotated) {
        return "the rotated part starts at an odd element, or leaves the head";
    }
    /* To choose a place for the frequency factors, llama.cpp asks about a node whose parameters are all zero. */
    if (rotated && !(ls_float_param(node, BASE) > 0.0F && ls_float_param(node, INTERPOLATION) > 0.0F)) {
        return "the frequency base or scale is not positive";
    }
    struct ls_rope_args *args = &launch->args.rope;
    launch->kernel = LS_KERNEL_rope;
    args->jobs[0].dst = ls_view_of(node);
    args->jobs[0].src = ls_view_of(node->src[0]);
    args->jobs[0].rotated = (int)rotated;
    args->angles.positions = node->src[1]->data;
    args->angles.divisors = divisors ? divisors->data : NULL;
    args->angles.backwards = op->variant;
    args->angles.offset = offset;
    args->angles.split_halves = mode != MODE_ADJACENT;
    if (rotated) {
        plan_angles(node, &args->angles);
    }
    ls_count_head_items(launch);
    return mode & MODE_SECTIONS ? plan_sections(node, &args->angles) : NULL;
}

const char *ls_plan_timesteps(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                              struct ls_launch *launch) {
    (void)op;
    enum { LENGTH, LONGEST_PERIOD };
    struct ls_timesteps_args *args = &launch->args.timesteps;
    const int64_t pairs = node->ne[0] / 2;
    if (target->numerics == 1) {
        return ls_not_in_numerics1;
    }
    if (node->ne[0] != node->op_params[LENGTH] || pairs > 1 << LS_TIMESTEP_POWERS ||
        node->op_params[LONGEST_PERIOD] < 1) {
        return "a row is padded or longer than 2^17, or the period is not positive";
    }
    launch->kernel = LS_KERNEL_timesteps;
    args->dst = ls_view_of(node);
    args->times = ls_view_of(node->src[0]);
    plan_decay(-portable_log(node->op_params[LONGEST_PERIOD]) / (double)ls_max(pairs, 1), LS_TIMESTEP_POWERS,
               args->decay);
    return ls_is_f32(node) && ls_is_f32(node->src[0]) ? NULL : "an operand is not f32";
}

bool ls_plan_hadamard(const struct gg_tensor *node, struct ls_launch *launch) {
    const int64_t size = node->ne[0];
    if (size < 2 || size > LS_HADAMARD_MAX_SIZE || size & (size - 1) || node->src[1]->ne[0] != size ||
        !ls_has_rows_of(node->src[1], LS_F32) || !ls_has_rows_of(node, LS_F32)) {
        return false;
    }
    launch->kernel = LS_KERNEL_hadamard;
    launch->args.hadamard.jobs[0] =
        (struct ls_rope_job){.dst = ls_view_of(node), .src = ls_view_of(node->src[1]), .hadamard = size};
    ls_count_head_items(launch);
    return true;
}
