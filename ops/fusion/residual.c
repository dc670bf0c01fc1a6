/* Fusion of the end of a layer's branch with the norm and the products that read it next:
 *     [gather]  [norm [gain]]  [gather]  add  [scale]   then   norm [gain], products
 * Gemma norms a branch before it adds it, and Gemma 4 scales the sum. The last layer gathers the rows that have logits,
 * from the branch and from the stream alike. */
#include "ops/fusion/fusion.h"

enum { WHOLE_ROWS = 2, READS = 6 };

struct branch {
    struct ls_residual args;
    const struct gg_tensor *x, *addend, *gain, *rows, *scale;
    const struct gg_tensor *result; /* of the nodes taken so far */
    int taken;
};

static bool is_next(const struct ls_window *window, const struct branch *branch, const char *op) {
    return branch->taken < window->count && ls_is_op(window->nodes[branch->taken], op);
}

/* Takes a gather of rows that has one reader. Returns it, or NULL. */
static const struct gg_tensor *take_gather(const struct ls_window *window, struct branch *branch) {
    const struct gg_tensor *node = is_next(window, branch, "GET_ROWS") ? window->nodes[branch->taken] : NULL;
    if (!node || !ls_can_elide(window, node, 1) || !ls_has_rows_of(node->src[1], LS_I32) ||
        node->ne[2] * node->ne[3] != 1 || node->src[0]->ne[2] * node->src[0]->ne[3] != 1 ||
        node->src[0]->ne[1] > INT32_MAX) {
        return NULL;
    }
    branch->taken++;
    return node;
}

static void take_norm(const struct ls_window *window, struct branch *branch) {
    const struct ls_window rest = ls_window_from(window, branch->taken);
    if (!rest.count || rest.launches->kernel != LS_KERNEL_norm ||
        (branch->result && rest.nodes[0]->src[0] != branch->result)) {
        return;
    }
    struct ls_normed_rows rows = rest.launches->args.norm.rows;
    const int count = ls_take_gain(&rest, &rows);
    branch->x = branch->x ? branch->x : rest.nodes[0]->src[0];
    branch->result = rest.nodes[count - 1];
    branch->gain = rows.gain ? branch->result->src[1] : NULL;
    branch->args.normalise = 1;
    branch->args.eps = rows.eps;
    branch->taken += count;
}

static bool take_sum(const struct ls_window *window, struct branch *branch) {
    const struct gg_tensor *gather = branch->rows ? take_gather(window, branch) : NULL;
    if (!is_next(window, branch, "ADD") || !ls_can_elide(window, branch->result, 1)) {
        return false;
    }
    const struct gg_tensor *sum = window->nodes[branch->taken++];
    const int own = sum->src[1] == branch->result;
    const bool adds = sum->src[own] == branch->result && ls_same_shape(sum->src[0], sum->src[1]);
    branch->result = sum;
    branch->addend = gather ? gather->src[0] : sum->src[!own];
    return adds && ls_same_shape(branch->addend, branch->x) &&
           (!branch->rows || (sum->src[!own] == gather && gather->src[1] == branch->rows));
}

static void take_scale(const struct ls_window *window, struct branch *branch) {
    const struct gg_tensor *node = is_next(window, branch, "MUL") ? window->nodes[branch->taken] : NULL;
    if (node && node->src[0] == branch->result && ls_is_f32_vector(node->src[1], 1) &&
        ls_can_elide(window, branch->result, 1)) {
        branch->scale = node->src[1];
        branch->result = node;
        branch->taken++;
    }
}

static const void *data_of(const struct gg_tensor *tensor) {
    return tensor ? tensor->data : NULL;
}

static bool is_aligned(const struct branch *branch) {
    const uintptr_t addresses =
        (uintptr_t)branch->x->data | (uintptr_t)branch->addend->data | (uintptr_t)data_of(branch->gain);
    return ls_is_dense_f32(branch->x) && ls_is_dense_f32(branch->addend) && ls_is_dense_f32(branch->result) &&
           addresses % LS_VEC16 == 0;
}

/* A row is read whole before it is written, so a result may take the place of rows that are not gathered. */
static bool can_write(const struct branch *branch, const struct gg_tensor *next_gain, const struct gg_tensor *result) {
    const struct gg_tensor *reads[READS] = {branch->x,     branch->addend, branch->gain,
                                            branch->scale, branch->rows,   next_gain};
    bool can = true;
    for (int i = 0; i < READS; i++) {
        can &= !ls_overlap(result, reads[i]) || (i < WHOLE_ROWS && !branch->rows && result->data == reads[i]->data);
    }
    return can;
}

int ls_fuse_residual(const struct ls_window *window, struct ls_launch *launch) {
    if (launch->kernel != LS_KERNEL_norm && launch->kernel != LS_KERNEL_copy) {
        return 0;
    }
    struct branch branch = {0};
    branch.result = take_gather(window, &branch);
    if (branch.result) {
        branch.x = branch.result->src[0];
        branch.rows = branch.result->src[1];
    }
    take_norm(window, &branch);
    if (!branch.result || !take_sum(window, &branch)) {
        return 0;
    }
    take_scale(window, &branch);
    const struct ls_window rest = ls_window_from(window, branch.taken);
    if (!rest.count || rest.launches->kernel != LS_KERNEL_norm || rest.nodes[0]->src[0] != branch.result ||
        !is_aligned(&branch)) {
        return 0;
    }
    *launch = rest.launches[0];
    const int products = ls_fuse_matmul(&rest, launch);
    if (!products) {
        return 0;
    }
    struct ls_matmul_args *args = &launch->args.matmul;
    const struct gg_tensor *normed = rest.nodes[args->activations.gain ? 1 : 0];
    const struct gg_tensor *next_gain = args->activations.gain ? normed->src[1] : NULL;
    if (!can_write(&branch, next_gain, branch.result) ||
        (args->prologue.normed && !can_write(&branch, next_gain, normed))) {
        return 0;
    }
    struct ls_residual *residual = &args->prologue.residual;
    residual->x = branch.x->data;
    residual->gain = data_of(branch.gain);
    residual->addend = branch.addend->data;
    residual->scale = data_of(branch.scale);
    residual->rows = data_of(branch.rows);
    residual->row_count = branch.rows ? (int)branch.x->ne[1] : 0;
    residual->normalise = branch.args.normalise;
    residual->eps = branch.args.eps;
    if (branch.rows) { /* a bad index is the gather's fault */
        launch->subject = window->launches[0].subject;
    }
    launch->scratch = ls_tile_matmul(window->target, args);
    return branch.taken + products;
}
