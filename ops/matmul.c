/* Matrix products, plain and with experts. The arithmetic follows from the first operand, never from the batch. */
#include "compat/ggml/marks.h"
#include "compat/ggml/scheduler.h"
#include "ops/planner.h"

enum { SUM_PRECISION, HINT, WEIGHT_PRECISION, ACTIVATION_PRECISION }; /* the parameters */
enum { MOST_ROUTER_ROWS = 1024 }; /* a near tie in a router changes which expert runs, so it keeps f32 arithmetic */
enum { HINT_HADAMARD = 1, MAX_ROWS = 1 << 23, MAX_TOKENS = 1 << 30 };

/* Matrices that are given, not computed: their rows have a fixed length, so the order of a sum can be fixed too. */
static bool is_weights(const struct gg_tensor *a) {
    return !a->src[0] && !a->view_src && a->ne[0] > 0 && a->ne[2] * a->ne[3] <= LS_MOST_EXPERTS && ls_is_contiguous(a);
}

/* The scheduler's copy of any tensor looks like weights, so the node is marked while its own operand can be seen. An
 * RPC server gets no marks, and copies of everything but weights: so a graph's inputs are not weights anywhere. */
static bool has_weights(const struct gg_tensor *node) {
    const struct gg_tensor *a = node->src[0];
    return is_weights(a) &&
           (ls_has_copied_operand(node) ? ls_has_mark(node, LS_MARK_WEIGHTS) : !(a->flags & GG_FLAG_INPUT));
}

/* Experts are weights wherever they lie. The host's expert cache shows them as a view of its slots, however many. */
static bool takes_weights(const struct ls_target *target, const struct gg_tensor *node) {
    const struct gg_tensor *a = node->src[0];
    if (node->src[2]) {
        return a->ne[0] > 0 && ls_is_contiguous(a);
    }
    return target->numerics == 1 ? is_weights(a) && !ls_is_named_as_copied_view(a) : has_weights(node);
}

bool ls_is_weight_product(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan == ls_plan_matmul && !node->src[2] && has_weights(node);
}

/* The second half of ggml's convolutions. A window has a fixed length, as a row of weights has. */
static bool multiplies_windows(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan == ls_plan_matmul && !node->src[2] &&
           (ls_has_mark(node, LS_MARK_WINDOWS) || ls_has_windows(node->src[0]));
}

void ls_note_operands(const struct gg_tensor *node) {
    if (!node->src[1] || node->buffer) {
        return;
    }
    if (ls_is_weight_product(node)) {
        ls_mark(node, LS_MARK_WEIGHTS);
    } else if (multiplies_windows(node)) {
        ls_mark(node, LS_MARK_WINDOWS);
    }
}

static struct ls_experts experts_of(const struct gg_tensor *node) {
    const struct gg_tensor *ids = node->src[2];
    struct ls_experts experts = {.ne = {node->ne[1], node->ne[2], node->ne[3]},
                                 .stacks = {node->src[0]->ne[2], node->src[0]->ne[3]}};
    if (ids) { /* before allocation, any address says that there are ids */
        experts.ids = ids->data ? ids->data : (const char *)ids;
        experts.id_nb[0] = (int64_t)ids->nb[0];
        experts.id_nb[1] = (int64_t)ids->nb[1];
        experts.skips = ls_host.skips_experts;
    }
    return experts;
}

static const char *plan_integer_sums(const struct ls_target *target, const struct gg_tensor *node,
                                     struct ls_launch *launch) {
    const struct gg_tensor *weights = node->src[0];
    struct ls_matmul_args *args = &launch->args.matmul;
    const int64_t columns = node->ne[1] * node->ne[2] * node->ne[3];
    if ((uintptr_t)weights->data % LS_VEC16) {
        return "the weights are not aligned as the buffer type asks";
    }
    if (weights->ne[1] > MAX_ROWS || columns > MAX_TOKENS) {
        return "there are more than 2^23 rows or 2^30 columns";
    }
    if (weights->ne[2] > LS_MOST_EXPERTS && columns * weights->ne[1] > LS_MOST_UNSORTED_RESULTS) {
        return "there are more than 4,096 experts and more than 2^30 results";
    }
    const enum ls_type type = ls_host_type(weights);
    launch->kernel = LS_KERNEL_matmul;
    args->activations.x = ls_view_of(node->src[1]);
    args->experts = experts_of(node);
    args->k = (int)weights->ne[0];
    args->tokens = (int)columns;
    args->refining_peak =
        node->op_params[ACTIVATION_PRECISION] == GG_PRECISION_F32 ? 0.0F : ls_refining_peak(type, args->k);
    args->part_count = 1;
    args->parts[0] =
        (struct ls_matmul_part){.weights = weights->data,
                                .dst = node->data,
                                .row_bytes = weights->ne[0] / ls_block_elements(type) * ls_block_bytes(type),
                                .rows = (int)weights->ne[1],
                                .type = (int)type};
    launch->scratch = columns ? ls_tile_matmul(target, args) : 0;
    return NULL;
}

static const char *check_parameters(const struct gg_tensor *node) {
    const int32_t *params = node->op_params;
    const int least = params[ACTIVATION_PRECISION];
    if (least && (least < GG_PRECISION_F32 || least > GG_PRECISION_Q4)) {
        return "the precision of the activations is unknown";
    }
    const bool knows_hint = !params[HINT] || params[HINT] == HINT_HADAMARD;
    return gg_f32_sums_suffice(params[SUM_PRECISION]) && knows_hint ? NULL : "the precision or the hint is unknown";
}

static const char *check_operands(const struct gg_tensor *node) {
    const struct gg_tensor *a = node->src[0];
    const struct gg_tensor *ids = node->src[2];
    const enum ls_type type = ls_host_type(a);
    if (!ls_is_float(type) && type != LS_F8 && !(ls_is_quantized(type) && ls_has_rows_of(a, type))) {
        return "the weight type is not implemented";
    }
    if (!ls_is_float(ls_host_type(node->src[1])) || ls_host_type(node) != LS_F32) {
        return "the activations are not floats, or the result is not f32";
    }
    if (ids && (ls_host_type(ids) != LS_I32 || a->ne[2] < 1 || a->ne[3] != 1)) {
        return "the ids are not i32, or the experts are not one stack";
    }
    return a->ne[0] > LS_DOT_MAX_LENGTH ? "a row is longer than 2^23" : NULL;
}

const char *ls_plan_matmul(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    (void)op;
    const struct gg_tensor *a = node->src[0];
    const struct gg_tensor *b = node->src[1];
    const enum ls_type type = ls_host_type(a);
    const char *why = check_parameters(node);
    if (why) {
        return why;
    }
    why = check_operands(node);
    if (why || (node->op_params[HINT] == HINT_HADAMARD && ls_plan_hadamard(node, launch))) {
        return why;
    }
    /* Numerics 1 took the order-free sum for f32 activations, and f32 arithmetic for all F32 weights. */
    const bool is_old = target->numerics == 1;
    if (!is_old && multiplies_windows(node) && ls_plan_window_product(target, node, launch)) {
        return NULL;
    }
    const bool is_given = takes_weights(target, node) && ls_has_rows_of(b, LS_F32) && ls_is_contiguous(node) &&
                          !(is_old && node->op_params[ACTIVATION_PRECISION] == GG_PRECISION_F32);
    const bool is_router = type == LS_F32 && (a->ne[1] <= MOST_ROUTER_ROWS || is_old);
    /* The matmul kernels load 16 bytes at a time, and cannot realign floats for free. */
    if (is_given && !is_router && a->ne[0] % (type == LS_F8 ? 16 : 8) == 0) {
        return plan_integer_sums(target, node, launch);
    }
    if (type == LS_F8) {
        return "an FP8 operand is not a matrix of weights whose rows are a multiple of 16";
    }
    const bool is_f32_weights = is_given && type == LS_F32;
    launch->kernel = is_f32_weights ? LS_KERNEL_dot_f32 : LS_KERNEL_dot_exact;
    *(is_f32_weights ? &launch->args.dot_f32 : &launch->args.dot_exact) = (struct ls_dot_args){
        .dst = ls_view_of(node), .a = ls_view_of(a), .b = ls_view_of(b), .experts = experts_of(node)};
    return NULL;
}
