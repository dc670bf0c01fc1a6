/* Convolutions, direct and transposed, and the ops that turn one into a product. */
#include "ops/planner.h"

/* The first `axes` dimensions are spatial. Channels and volumes have the next two, or with three axes share the last,
 * and only then is `channels` read. */
static struct ls_volumes volumes_of(const struct gg_tensor *tensor, int axes, int64_t channels) {
    const struct ls_view whole = ls_view_of(tensor);
    struct ls_volumes volumes = {.first = whole};
    for (int d = axes; d < LS_AXES; d++) {
        volumes.first.ne[d] = 1;
    }
    volumes.first.ne[3] = axes == LS_AXES ? channels : whole.ne[axes];
    volumes.first.nb[3] = whole.nb[axes];
    volumes.count = axes == LS_AXES ? whole.ne[3] / channels : whole.ne[axes + 1];
    volumes.nb = axes == LS_AXES ? whole.nb[3] * channels : whole.nb[axes + 1];
    return volumes;
}

/* The parameters are the strides, the paddings and the dilations, `listed` of each. */
static const char *read_slides(const struct gg_tensor *node, int axes, int listed, struct ls_slide slides[LS_AXES]) {
    const int32_t *params = node->op_params;
    for (int d = 0; d < LS_AXES; d++) {
        slides[d] = (struct ls_slide){.size = 1, .stride = 1, .dilation = 1};
    }
    for (int d = 0; d < axes; d++) {
        if (node->src[0]->ne[d] > INT32_MAX || params[d] < 1 || params[2 * listed + d] < 1) {
            return "a stride or a dilation is not positive, or the window is wider than 2^31";
        }
        slides[d] = (struct ls_slide){(int)node->src[0]->ne[d], params[d], params[listed + d], params[2 * listed + d]};
    }
    return NULL;
}

static const char *unless_floats(const struct ls_target *target, const struct gg_tensor *node,
                                 const struct gg_tensor *x, const struct gg_tensor *other) {
    if (target->numerics == 1) {
        return ls_not_in_numerics1;
    }
    return ls_is_float(ls_host_type(node)) && ls_is_float(ls_host_type(x)) && ls_is_float(ls_host_type(other))
               ? NULL
               : "an operand is not f32, f16 or bf16";
}

enum { ROW_PADDING = 3, IS_2D = 6, CHANNELS = 9 }; /* parameters of IM2COL, and of the ops with three axes */
static const char not_contiguous[] = "the result is not contiguous";
static const char no_channels[] = "the number of channels is not positive";

/* The variant is 3 for IM2COL_3D, else 2. Of the first source only the shape counts. */
const char *ls_plan_im2col(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    struct ls_im2col_args *args = &launch->args.im2col;
    const int axes = op->variant == 2 && node->op_params[IS_2D] != 1 ? 1 : op->variant;
    if (axes == LS_AXES && node->op_params[CHANNELS] < 1) {
        return no_channels;
    }
    if (axes == 1 && node->op_params[ROW_PADDING]) {
        return "it has one axis, and pads a second";
    }
    launch->kernel = LS_KERNEL_im2col;
    args->dst = ls_view_of(node);
    args->dst.nb[0] = ls_block_bytes(ls_host_type(node));
    args->x = volumes_of(node->src[1], axes, node->op_params[CHANNELS]);
    args->windows[0] = node->ne[1];
    args->windows[1] = axes > 1 ? node->ne[2] : 1;
    args->windows[2] = axes > 2 ? node->ne[3] / ls_max(args->x.count, 1) : 1;
    if (!ls_is_contiguous(node)) {
        return not_contiguous;
    }
    const char *why = read_slides(node, axes, op->variant, args->slides);
    return why ? why : unless_floats(target, node, node->src[1], node->src[1]);
}

const char *ls_plan_col2im(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                           struct ls_launch *launch) {
    (void)op;
    enum { STRIDE, RESULT_CHANNELS, PADDING };
    const int32_t *params = node->op_params;
    if (params[STRIDE] < 1 || params[RESULT_CHANNELS] < 1 || node->src[0]->ne[0] > INT32_MAX) {
        return "the stride or the number of channels is not positive, or a row is longer than 2^31";
    }
    launch->kernel = LS_KERNEL_col2im;
    launch->args.col2im = (struct ls_col2im_args){
        .dst = ls_view_of(node),
        .x = ls_view_of(node->src[0]),
        .slide = {(int)node->src[0]->ne[0] / params[RESULT_CHANNELS], params[STRIDE], params[PADDING], 1}};
    return unless_floats(target, node, node->src[0], node->src[0]);
}

/* Finishes the launch of a convolution, whose arguments are filled in. */
static const char *choose_kernel(const struct ls_target *target, const struct gg_tensor *node,
                                 struct ls_launch *launch) {
    const char *why = unless_floats(target, node, node->src[0], node->src[1]);
    if (why || launch->args.convolution.depthwise) {
        return why;
    }
    if (!ls_is_contiguous(node)) {
        return not_contiguous;
    }
    ls_plan_conv_gemm(target, launch->args.convolution, launch);
    return NULL;
}

static void plan_volumes(const struct gg_tensor *node, int axes, struct ls_launch *launch) {
    struct ls_convolution_args *args = &launch->args.convolution;
    launch->kernel = LS_KERNEL_convolution;
    args->filters = volumes_of(node->src[0], axes, node->op_params[CHANNELS]);
    args->x = volumes_of(node->src[1], axes, node->op_params[CHANNELS]);
    args->dst = volumes_of(node, axes, ls_max(args->filters.count, 1));
}

/* The variant is the number of axes. */
const char *ls_plan_convolution(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                                struct ls_launch *launch) {
    if (op->variant == LS_AXES && node->op_params[CHANNELS] < 1) {
        return no_channels;
    }
    plan_volumes(node, op->variant, launch);
    const char *why = read_slides(node, op->variant, op->variant, launch->args.convolution.slides);
    return why ? why : choose_kernel(target, node, launch);
}

const char *ls_plan_depthwise(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                              struct ls_launch *launch) {
    launch->args.convolution.depthwise = true;
    return ls_plan_convolution(target, op, node, launch);
}

/* The variant is the number of axes, which share one stride. The filters have the result's channels first. */
const char *ls_plan_transposed(const struct ls_target *target, const struct ls_op *op, const struct gg_tensor *node,
                               struct ls_launch *launch) {
    enum { STRIDE, PADDING, DILATION };
    struct ls_convolution_args *args = &launch->args.convolution;
    plan_volumes(node, op->variant, launch);
    const struct ls_volumes given = args->filters;
    args->transposed = true;
    args->filters.first.ne[3] = given.count;
    args->filters.first.nb[3] = given.nb;
    args->filters.count = given.first.ne[3];
    args->filters.nb = given.first.nb[3];
    for (int d = 0; d < LS_AXES; d++) {
        if (node->op_params[STRIDE] < 1 || node->op_params[DILATION] > 1 || given.first.ne[d] > INT32_MAX) {
            return "the stride is not positive, or the window is dilated or wider than 2^31";
        }
        args->slides[d] = (struct ls_slide){(int)given.first.ne[d], node->op_params[STRIDE], 0, 1};
    }
    return choose_kernel(target, node, launch);
}

bool ls_has_windows(const struct gg_tensor *tensor) {
    const struct ls_op *op = ls_op_of(tensor->view_src ? tensor->view_src : tensor);
    return op && op->plan == ls_plan_im2col;
}

/* A matrix as volumes of one row, with its columns as channels. */
static struct ls_volumes pointwise(const struct gg_tensor *matrix) {
    const struct ls_view view = ls_view_of(matrix);
    return (struct ls_volumes){
        .first = {view.data, {view.ne[1], 1, 1, view.ne[0]}, {view.nb[1], 0, 0, view.nb[0]}, view.type}, .count = 1};
}

bool ls_plan_window_product(const struct ls_target *target, const struct gg_tensor *node, struct ls_launch *launch) {
    const struct ls_slide point = {.size = 1, .stride = 1, .dilation = 1};
    struct ls_convolution_args args = {.dst = volumes_of(node, 1, 0),
                                       .x = pointwise(node->src[0]),
                                       .filters = pointwise(node->src[1]),
                                       .slides = {point, point, point}};
    args.filters.count = args.filters.first.ne[0];
    args.filters.nb = args.filters.first.nb[0];
    args.filters.first.ne[0] = 1;
    return node->ne[2] == 1 && node->ne[3] == 1 && ls_is_contiguous(node) && ls_is_float((int)args.x.first.type) &&
           ls_plan_conv_gemm(target, args, launch);
}
