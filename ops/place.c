/* Ops that put elements in other places, or make them from nothing. */
#include "ops/planner.h"

static const char *plan_place(const struct gg_tensor *node, enum ls_place_mode mode, struct ls_launch *launch) {
    struct ls_place_args *args = &launch->args.place;
    const enum ls_type type = ls_host_type(node);
    launch->kernel = LS_KERNEL_place;
    args->mode = mode;
    args->dst = ls_view_of(node);
    args->a = ls_view_of(node->src[0]);
    args->b = ls_view_of(node->src[1]);
    args->element_bytes = ls_block_bytes(type);
    if (mode != LS_PLACE_BAND) { /* the only filler is +0, whose bits are those of the integer */
        return ls_is_float(type) || type == LS_I32 ? NULL : "the elements are not f32, f16, bf16 or i32";
    }
    return ls_is_float(type) ? NULL : "the elements are not f32, f16 or bf16";
}

static const char *plan_band(const struct gg_tensor *node, int64_t lowest, int64_t highest, float filler,
                             struct ls_launch *launch) {
    launch->args.place.shift[0] = lowest;
    launch->args.place.shift[1] = highest;
    launch->args.place.filler = filler;
    return plan_place(node, LS_PLACE_BAND, launch);
}

/* The shift that is not negative and moves elements `places` up. */
static int64_t wrapping_shift(int64_t places, int64_t size) {
    return size ? (size - places % size) % size : 0;
}

const char *ls_plan_roll(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target, (void)op;
    for (int d = 0; d < 4; d++) { /* REPEAT has no parameters, and so rolls by nothing */
        launch->args.place.shift[d] = wrapping_shift(node->op_params[d], node->src[0]->ne[d]);
    }
    return plan_place(node, LS_PLACE_WRAP, launch);
}

const char *ls_plan_pad(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                        struct ls_launch *launch) {
    (void)target, (void)op;
    const bool circular = node->op_params[8];
    for (int64_t d = 0; d < 4; d++) {
        const int64_t before = node->op_params[2 * d];
        if (circular && !node->src[0]->ne[d] && node->ne[d]) {
            return "there is nothing to wrap around";
        }
        launch->args.place.shift[d] = circular ? wrapping_shift(before, node->src[0]->ne[d]) : before;
    }
    return plan_place(node, circular ? LS_PLACE_WRAP : LS_PLACE_PAD, launch);
}

/* Contiguous rows are only bytes to a join, whatever their type. It moves them in the widest elements that fit. */
static void join_as_bytes(struct ls_place_args *args) {
    struct ls_view *const views[] = {&args->dst, &args->a, &args->b};
    const int64_t offsets = ls_row_offsets(&args->dst) | ls_row_offsets(&args->a) | ls_row_offsets(&args->b);
    args->element_bytes = offsets & 1 ? 1 : offsets & 3 ? 2 : offsets & 15 ? 4 : 16;
    for (int i = 0; i < 3; i++) {
        views[i]->ne[0] = ls_row_bytes(views[i]) / args->element_bytes;
        views[i]->nb[0] = args->element_bytes;
    }
}

/* The size of the small integers, which no other op takes; else 0. */
static int small_integer_bytes(const struct gg_tensor *node) {
    const char *name = ls_host.type_name(node->type);
    return strcmp(name, "i8") == 0 ? 1 : strcmp(name, "i16") == 0 ? 2 : 0;
}

const char *ls_plan_concat(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    (void)target, (void)op;
    const int dimension = node->op_params[0];
    if (dimension < 0 || dimension > 3) {
        return "there is no such dimension";
    }
    struct ls_place_args *args = &launch->args.place;
    const enum ls_type type = ls_host_type(node);
    const char *why = plan_place(node, LS_PLACE_JOIN, launch);
    const bool has_rows =
        ls_has_rows_of(node, type) && ls_has_rows_of(node->src[0], type) && ls_has_rows_of(node->src[1], type);
    if (has_rows) {
        join_as_bytes(args);
    } else if (small_integer_bytes(node)) {
        args->element_bytes = small_integer_bytes(node);
        why = NULL;
    }
    args->shift[dimension] = args->a.ne[dimension];
    return has_rows ? NULL : why;
}

const char *ls_plan_fill(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target, (void)op;
    return plan_band(node, 1, 0, ls_float_param(node, 0), launch);
}

const char *ls_plan_triangle(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    enum { UPPER_WITH_DIAGONAL, UPPER, LOWER_WITH_DIAGONAL, LOWER };
    switch (node->op_params[0]) {
    case UPPER_WITH_DIAGONAL: return plan_band(node, 0, INT64_MAX, 0.0F, launch);
    case UPPER: return plan_band(node, 1, INT64_MAX, 0.0F, launch);
    case LOWER_WITH_DIAGONAL: return plan_band(node, INT64_MIN, 0, 0.0F, launch);
    case LOWER: return plan_band(node, INT64_MIN, -1, 0.0F, launch);
    default: return "it keeps a part that this release does not know";
    }
}

const char *ls_plan_diagonal(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                             struct ls_launch *launch) {
    (void)target, (void)op;
    const char *why = plan_band(node, 0, 0, 0.0F, launch);
    launch->args.place.a.nb[1] = 0; /* the one row serves all */
    return why;
}

const char *ls_plan_causal_mask(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                                struct ls_launch *launch) {
    (void)target;
    return plan_band(node, INT64_MIN, node->op_params[0], op->variant ? -INFINITY : 0.0F, launch);
}

const char *ls_plan_ramp(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                         struct ls_launch *launch) {
    (void)target, (void)op;
    launch->args.place.filler = ls_float_param(node, 0);
    launch->args.place.step = ls_float_param(node, 2);
    return ls_is_f32(node) ? plan_place(node, LS_PLACE_RAMP, launch) : "the result is not f32";
}

bool ls_plan_cast(const struct gg_tensor *node, struct ls_launch *launch) {
    const enum ls_type from = ls_host_type(node->src[0]);
    const enum ls_type to = ls_host_type(node);
    if (!(from == LS_F32 && to == LS_I32) && !(from == LS_I32 && to == LS_F32)) {
        return false;
    }
    launch->kernel = LS_KERNEL_place;
    launch->args.place.mode = LS_PLACE_CAST;
    launch->args.place.dst = ls_view_of(node);
    launch->args.place.a = ls_view_of(node->src[0]);
    return true;
}

/* The bytes from a view's first element to the end of its last, or -1 if two of them might be the same. */
static int64_t extent_of(const struct ls_view *view) {
    int64_t extent = view->nb[0];
    for (int d = 0; d < 4; d++) {
        int64_t within = view->nb[0]; /* the extent of the dimensions with strides that are no longer */
        for (int e = 0; e < 4; e++) {
            within += e != d && view->nb[e] <= view->nb[d] ? (view->ne[e] - 1) * view->nb[e] : 0;
        }
        if (view->ne[d] > 1 && (view->nb[d] < within || view->nb[d] % view->nb[0])) {
            return -1;
        }
        extent += (view->ne[d] - 1) * view->nb[d];
    }
    return extent;
}

const char *ls_plan_patch(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                          struct ls_launch *launch) {
    (void)target;
    struct ls_patch_args *args = &launch->args.patch;
    const enum ls_type type = ls_host_type(node);
    if (!(type == LS_F32 || (type == LS_I32 && !op->variant)) || ls_host_type(node->src[1]) != type ||
        !ls_is_contiguous(node)) {
        return "the operands are not both f32 or, to be set, both i32; or the result is not contiguous";
    }
    const int64_t offset = node->op_params[3];
    struct ls_view window = ls_view_of(node->src[1]);
    window.data = (char *)((uintptr_t)node->data + (uintptr_t)offset);
    window.nb[0] = ls_block_bytes(type);
    for (int d = 1; d < 4; d++) {
        window.nb[d] = node->op_params[d - 1];
    }
    const int64_t extent = window.ne[0] && ls_rows(&window) ? extent_of(&window) : 0;
    if (extent < 0 || offset < 0 || offset % window.nb[0] || offset + extent > (int64_t)ls_host.tensor_bytes(node)) {
        return "the window overlaps itself, cuts elements or leaves the tensor";
    }
    launch->kernel = LS_KERNEL_patch;
    args->whole.dst = ls_view_of(node);
    args->whole.src = ls_view_of(node->src[0]);
    args->adds = op->variant;
    if (args->adds) {
        args->window.add.dst = args->window.add.a = window;
        args->window.add.b = ls_view_of(node->src[1]);
        args->window.add.combine = LS_ADD;
    } else {
        args->window.set.dst = window;
        args->window.set.src = ls_view_of(node->src[1]);
    }
    return NULL;
}
