/* Matrix products. The arithmetic follows from the first operand alone, never from the batch. */
#include "ops/planner.h"

enum {
    PRECISION_F32 = 10,
    HINT_HADAMARD = 1,
    MAX_ROWS = 1 << 23,
    MAX_TOKENS = 1 << 30,
    WEIGHT_ALIGNMENT = 16
};

static bool has_decoder(enum ls_type type) {
#define IS_TYPE(name) type == LS_##name ||
    return LS_MATMUL_TYPES(IS_TYPE) false;
}

/* A matrix that is given, not computed: its rows have a fixed length, so the order of a sum can be fixed too.
 */
static bool is_weight_matrix(const struct gg_tensor *a) {
    return !a->src[0] && !a->view_src && a->ne[0] > 0 && a->ne[2] * a->ne[3] == 1 && ls_is_contiguous(a);
}

bool ls_is_weight_product(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan == ls_plan_matmul && is_weight_matrix(node->src[0]);
}

static const char *plan_tensor_cores(const struct ls_target *target, const struct gg_tensor *node,
                                     struct ls_step *step) {
    const struct gg_tensor *weights = node->src[0];
    struct ls_matmul_args *args = &step->args.matmul;
    if ((uintptr_t)weights->data % WEIGHT_ALIGNMENT) {
        return "the weights are not aligned as the buffer type asks";
    }
    step->kernel = LS_KERNEL_matmul;
    args->activations.x = ls_view_of(node->src[1]);
    if (weights->ne[1] > MAX_ROWS || ls_rows(&args->activations.x) > MAX_TOKENS) {
        return "there are more than 2^23 rows or 2^30 columns";
    }
    const enum ls_type type = ls_host_type(weights);
    args->k = (int)weights->ne[0];
    args->tokens = (int)ls_rows(&args->activations.x);
    args->part_count = 1;
    args->parts[0] =
        (struct ls_matmul_part){.weights = weights->data,
                                .dst = node->data,
                                .row_bytes = weights->ne[0] / ls_block_elements(type) * ls_block_bytes(type),
                                .rows = (int)weights->ne[1],
                                .type = (int)type};
    step->scratch = ls_tile_matmul(target, args);
    return NULL;
}

const char *ls_plan_matmul(const struct ls_target *target, const struct ls_op *op,
                           const struct gg_tensor *node, struct ls_step *step) {
    (void)op;
    const struct gg_tensor *a = node->src[0];
    const struct gg_tensor *b = node->src[1];
    const enum ls_type type = ls_host_type(a);
    if (node->src[2]) {
        return "experts are not implemented";
    }
    if ((node->op_params[0] != 0 && node->op_params[0] != PRECISION_F32) ||
        (node->op_params[1] != 0 && node->op_params[1] != HINT_HADAMARD)) {
        return "the precision or the hint is unknown";
    }
    if (!ls_is_float(type) && !(ls_is_quantized(type) && ls_has_rows_of(a, type))) {
        return "the weight type is not implemented";
    }
    if (!ls_is_float(ls_host_type(b)) || ls_host_type(node) != LS_F32) {
        return "the activations are not floats, or the result is not f32";
    }
    if (a->ne[0] > LS_DOT_MAX_LENGTH) {
        return "a row is longer than 2^23";
    }
    if (node->op_params[1] == HINT_HADAMARD && ls_plan_hadamard(node, step)) {
        return NULL;
    }
    const bool is_weights = is_weight_matrix(a) && ls_has_rows_of(b, LS_F32) && ls_is_contiguous(node);
    if (is_weights && ls_is_quantized(type) && !has_decoder(type)) {
        return "the weight type is not implemented";
    }
    /* The tile loader moves 16 bytes at a time, and cannot realign 2-byte elements for free. */
    if (is_weights && has_decoder(type) && (ls_is_quantized(type) || a->ne[0] % 8 == 0)) {
        return plan_tensor_cores(target, node, step);
    }
    const bool is_f32_weights = is_weights && type == LS_F32;
    step->kernel = is_f32_weights ? LS_KERNEL_dot_f32 : LS_KERNEL_dot_exact;
    *(is_f32_weights ? &step->args.dot_f32 : &step->args.dot_exact) =
        (struct ls_dot_args){.dst = ls_view_of(node), .a = ls_view_of(a), .b = ls_view_of(b)};
    return NULL;
}
