/* The op table. Rows are matched to the host's ops by name. */
#include "ops/planner.h"

/* clang-format off */
static const struct ls_op table[] = {
    /* name            planner            variant  sources params */
    {"NONE",           NULL,              0,       0,  0},
    {"VIEW",           NULL,              0,       0,  0},
    {"RESHAPE",        NULL,              0,       0,  0},
    {"PERMUTE",        NULL,              0,       0,  0},
    {"TRANSPOSE",      NULL,              0,       0,  0},
    {"MUL_MAT",        ls_plan_matmul,    0,       2,  2},
    {"MUL_MAT_ID",     ls_plan_matmul,    0,       3,  2},
    {"ADD",            ls_plan_binary,    LS_ADD,  2,  0},
    {"SUB",            ls_plan_binary,    LS_SUB,  2,  0},
    {"MUL",            ls_plan_binary,    LS_MUL,  2,  0},
    {"DIV",            ls_plan_binary,    LS_DIV,  2,  0},
    {"RMS_NORM",       ls_plan_rms_norm,  0,       1,  1},
    {"ROPE",           ls_plan_rope,      0,       3, 11},
    {"SET_ROWS",       ls_plan_set_rows,  0,       3,  0},
    {"GET_ROWS",       ls_plan_get_rows,  0,       2,  0},
    {"FLASH_ATTN_EXT", ls_plan_attention, 0,       5,  4},
    {"SOFT_MAX",       ls_plan_softmax,   0,       3,  2},
    {"SWIGLU",         ls_plan_gated,     LS_SILU, 2,  2},
    {"GEGLU",          ls_plan_gated,     LS_GELU, 2,  2},
    {"REGLU",          ls_plan_gated,     LS_RELU, 2,  2},
    {"SILU",           ls_plan_unary,     LS_SILU, 1,  1},
    {"GELU",           ls_plan_unary,     LS_GELU, 1,  1},
    {"RELU",           ls_plan_unary,     LS_RELU, 1,  1},
    {"TANH",           ls_plan_unary,     LS_TANH, 1,  1},
    {"SCALE",          ls_plan_scale,     0,       1,  2},
    {"CPY",            ls_plan_copy,      0,       2,  0},
    {"CONT",           ls_plan_copy,      0,       1,  0},
    {"DUP",            ls_plan_copy,      0,       1,  0},
};
/* clang-format on */

const struct ls_op *ls_op_of(const struct gg_tensor *node) {
    const char *name = ls_host.op_name(node);
    for (size_t i = 0; i < sizeof table / sizeof table[0]; i++) {
        if (table[i].name[0] == name[0] && strcmp(table[i].name, name) == 0) {
            return &table[i];
        }
    }
    return NULL;
}

static bool is_empty(const struct gg_tensor *node) {
    return !node->ne[0] || !node->ne[1] || !node->ne[2] || !node->ne[3];
}

bool ls_does_work(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return (!op || op->plan) && (node->flags & GG_FLAG_COMPUTE) && !is_empty(node);
}

const char *ls_plan_node(const struct ls_target *target, const struct gg_tensor *node, struct ls_step *step) {
    const struct ls_op *op = ls_op_of(node);
    if (!op) {
        return "the op is not implemented";
    }
    memset(step, 0, sizeof *step);
    step->nodes = 1;
    if (!op->plan) {
        return NULL;
    }
    for (int i = op->sources; i < GG_MAX_SOURCES; i++) {
        if (node->src[i]) {
            return "it has a source that this release does not know";
        }
    }
    for (int i = op->params; i < GG_MAX_PARAMS; i++) {
        if (node->op_params[i]) {
            return "it has a parameter that this release does not know";
        }
    }
    return op->plan(target, op, node, step);
}

const char *ls_why_declined(const struct ls_target *target, const struct gg_tensor *node) {
    struct ls_step step;
    return ls_plan_node(target, node, &step);
}

bool ls_wants_offload(const struct gg_tensor *node) {
    /* A lookup is exact anywhere, and moving it would upload the whole embedding table for every batch. */
    const struct ls_op *op = ls_op_of(node);
    return op && op->plan != ls_plan_get_rows;
}
