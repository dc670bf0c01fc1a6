/* Copies, conversions and row lookups. */
#include "ops/planner.h"

static const char *plan_copy(enum ls_copy_mode mode, const struct gg_tensor *node, const struct gg_tensor *index,
                             struct ls_launch *launch) {
    struct ls_copy_args *args = &launch->args.copy;
    launch->kernel = LS_KERNEL_copy;
    args->mode = mode;
    args->dst = ls_view_of(node);
    args->src = ls_view_of(node->src[0]);
    args->index = ls_view_of(index);
    const enum ls_type from = (enum ls_type)args->src.type;
    const enum ls_type to = (enum ls_type)args->dst.type;
    if (index && args->index.type != LS_I32 && args->index.type != LS_I64) {
        return "the indices are not i32 or i64";
    }
    if (ls_is_quantized(from) || ls_is_quantized(to)) {
        const bool dequantizes = ls_has_rows_of(node->src[0], from) && to == LS_F32;
        /* No model quantizes bf16, whose many ties ggml's own backends round in different ways. */
        const bool encodes = (from == LS_F32 || from == LS_F16) && (ls_can_quantize(to) || to == LS_IQ4_NL);
        if (!dequantizes && !encodes) {
            return "there is no conversion between these types";
        }
        return args->src.ne[0] % LS_GROUP || args->dst.ne[0] % LS_GROUP ? "a row is not whole blocks" : NULL;
    }
    const bool converts = (ls_is_float(from) && (ls_is_float(to) || to == LS_F8)) ||
                          (from == LS_F8 && ls_is_float(to)) || (from == LS_I32 && to == LS_I32);
    return converts ? NULL : "there is no conversion between these types";
}

/* Between contiguous rows of one type, blocks are only bytes. They move as the widest floats that fit, which keep their
 * bits. */
static bool plan_bytes(const struct gg_tensor *node, struct ls_launch *launch) {
    const enum ls_type type = ls_host_type(node);
    if (ls_is_float(type) || type == LS_I32 || !ls_has_rows_of(node, type) || !ls_has_rows_of(node->src[0], type)) {
        return false;
    }
    struct ls_copy_args *args = &launch->args.copy;
    struct ls_view *const views[] = {&args->dst, &args->src};
    launch->kernel = LS_KERNEL_copy;
    args->dst = ls_view_of(node);
    args->src = ls_view_of(node->src[0]);
    const int64_t offsets = ls_row_offsets(&args->dst) | ls_row_offsets(&args->src);
    const enum ls_type carrier = offsets & 1 ? LS_F8 : offsets & 3 ? LS_F16 : LS_F32;
    for (int i = 0; i < 2; i++) {
        views[i]->ne[0] = ls_row_bytes(views[i]) / ls_block_bytes(carrier);
        views[i]->nb[0] = ls_block_bytes(carrier);
        views[i]->type = carrier;
    }
    return true;
}

const char *ls_plan_copy(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target, (void)op;
    return ls_plan_cast(node, launch) || plan_bytes(node, launch) ? NULL
                                                                  : plan_copy(LS_COPY_IN_ORDER, node, NULL, launch);
}

const char *ls_plan_get_rows(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    if (ls_block_bytes(ls_host_type(node)) != 4) {
        return "the result is not f32 or i32";
    }
    return plan_copy(LS_COPY_GATHER, node, node->src[1], launch);
}

const char *ls_plan_set_rows(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    return plan_copy(LS_COPY_SCATTER, node, node->src[1], launch);
}
