/* The op table. Rows are matched to the host's ops by name. */
#include "compat/ggml/param_check.h"
#include "ops/planner.h"

#include <limits.h>
#include <stdatomic.h>

#define BIT(n) (1U << (n))
#define FIRST(n) (BIT(n) - 1)

/* clang-format off */
static const struct ls_op table[] = {
    /* name                planner                 variant            sources   parameters */
    {"NONE",               NULL,                   0,                 0,        0},
    {"VIEW",               NULL,                   0,                 0,        0},
    {"RESHAPE",            NULL,                   0,                 0,        0},
    {"PERMUTE",            NULL,                   0,                 0,        0},
    {"TRANSPOSE",          NULL,                   0,                 0,        0},
    {"MUL_MAT",            ls_plan_matmul,         0,                 FIRST(2), BIT(0) | BIT(1) | BIT(3)},
    {"MUL_MAT_ID",         ls_plan_matmul,         0,                 FIRST(3), BIT(0) | BIT(3)},
    {"ADD",                ls_plan_binary,         LS_ADD,            FIRST(2), 0},
    {"SUB",                ls_plan_binary,         LS_SUB,            FIRST(2), 0},
    {"MUL",                ls_plan_binary,         LS_MUL,            FIRST(2), 0},
    {"DIV",                ls_plan_binary,         LS_DIV,            FIRST(2), 0},
    {"RMS_NORM",           ls_plan_rms_norm,       0,                 FIRST(1), FIRST(1)},
    {"ROPE",               ls_plan_rope,           0,                 FIRST(3), FIRST(16) & ~BIT(0)},
    {"ROPE_BACK",          ls_plan_rope,           1,                 FIRST(3), FIRST(16) & ~BIT(0)},
    {"SET_ROWS",           ls_plan_set_rows,       0,                 FIRST(3), 0},
    {"GET_ROWS",           ls_plan_get_rows,       0,                 FIRST(2), 0},
    {"FLASH_ATTN_EXT",     ls_plan_attention,      0,                 FIRST(6), FIRST(5)},
    {"LIGHTNING_INDEXER",  ls_plan_indexer,        0,                 FIRST(4), 0},
    {"TOP_K_MASK",         ls_plan_top_k_mask,     0,                 FIRST(5), 0},
    {"SOFT_MAX",           ls_plan_softmax,        0,                 FIRST(3), FIRST(2)},
    {"SWIGLU",             ls_plan_gated,          LS_SILU,           FIRST(2), FIRST(2)},
    {"GEGLU",              ls_plan_gated,          LS_GELU,           FIRST(2), FIRST(2)},
    {"REGLU",              ls_plan_gated,          LS_RELU,           FIRST(2), FIRST(2)},
    {"SILU",               ls_plan_activation,     LS_SILU,           FIRST(1), FIRST(1)},
    {"GELU",               ls_plan_activation,     LS_GELU,           FIRST(1), FIRST(1)},
    {"RELU",               ls_plan_activation,     LS_RELU,           FIRST(1), FIRST(1)},
    {"TANH",               ls_plan_activation,     LS_TANH,           FIRST(1), FIRST(1)},
    {"SCALE",              ls_plan_scale,          0,                 FIRST(1), FIRST(2)},
    {"CPY",                ls_plan_copy,           0,                 FIRST(2), 0},
    {"CONT",               ls_plan_copy,           0,                 FIRST(1), 0},
    {"DUP",                ls_plan_copy,           0,                 FIRST(1), 0},
    {"ARGSORT",            ls_plan_sort,           LS_SORT_ALL,       FIRST(1), FIRST(1)},
    {"TOP_K",              ls_plan_top_k,          LS_SORT_TOP,       FIRST(1), 0},
    {"ARGMAX",             ls_plan_sort,           LS_SORT_LARGEST,   FIRST(1), 0},
    {"SUM_ROWS",           ls_plan_reduce,         LS_ROW_SUM,        FIRST(1), 0},
    {"MEAN",               ls_plan_reduce,         LS_ROW_MEAN,       FIRST(1), 0},
    {"L2_NORM",            ls_plan_reduce,         LS_UNIT_LENGTH,    FIRST(1), FIRST(1)},
    {"NORM",               ls_plan_reduce,         LS_UNIT_VARIANCE,  FIRST(1), FIRST(1)},
    {"GROUP_NORM",         ls_plan_group_norm,     LS_UNIT_VARIANCE,  FIRST(1), FIRST(2)},
    {"SUM",                ls_plan_total,          LS_KERNEL_total,   FIRST(1), 0},
    {"CUMSUM",             ls_plan_total,          LS_KERNEL_cumsum,  FIRST(1), 0},
    {"ADD_ID",             ls_plan_add_rows,       0,                 FIRST(3), 0},
    {"SSM_CONV",           ls_plan_convolve,       0,                 FIRST(2), 0},
    {"SOLVE_TRI",          ls_plan_solve,          0,                 FIRST(2), 0},
    {"OUT_PROD",           ls_plan_outer_product,  0,                 FIRST(2), 0},
    {"POOL_1D",            ls_plan_pooling,        1,                 FIRST(1), FIRST(4)},
    {"POOL_2D",            ls_plan_pooling,        2,                 FIRST(1), FIRST(7)},
    {"IM2COL",             ls_plan_im2col,         2,                 FIRST(2), FIRST(7)},
    {"IM2COL_3D",          ls_plan_im2col,         3,                 FIRST(2), FIRST(10)},
    {"COL2IM_1D",          ls_plan_col2im,         0,                 FIRST(1), FIRST(3)},
    {"CONV_2D",            ls_plan_convolution,    2,                 FIRST(2), FIRST(6)},
    {"CONV_3D",            ls_plan_convolution,    3,                 FIRST(2), FIRST(12)},
    {"CONV_2D_DW",         ls_plan_depthwise,      2,                 FIRST(2), FIRST(6)},
    {"CONV_TRANSPOSE_1D",  ls_plan_transposed,     1,                 FIRST(2), BIT(0) | BIT(2)},
    {"CONV_TRANSPOSE_2D",  ls_plan_transposed,     2,                 FIRST(2), FIRST(1)},
    {"UPSCALE",            ls_plan_upscale,        0,                 FIRST(1), FIRST(1)},
    {"PAD_REFLECT_1D",     ls_plan_reflect,        0,                 FIRST(1), FIRST(2)},
    {"WIN_PART",           ls_plan_windows,        LS_TO_WINDOWS,     FIRST(1), FIRST(3)},
    {"WIN_UNPART",         ls_plan_windows,        LS_FROM_WINDOWS,   FIRST(1), FIRST(1)},
    {"TIMESTEP_EMBEDDING", ls_plan_timesteps,      0,                 FIRST(1), FIRST(2)},
    {"DSV4_HC_PRE",        ls_plan_hyper_pre,      0,                 FIRST(2), FIRST(2)},
    {"DSV4_HC_COMB",       ls_plan_sinkhorn,       0,                 FIRST(3), FIRST(2)},
    {"DSV4_HC_POST",       ls_plan_hyper_post,     0,                 FIRST(4), 0},
    {"GATED_DELTA_NET",    ls_plan_delta_net,      0,                 FIRST(6), FIRST(1)},
    {"SSM_SCAN",           ls_plan_scan,           0,                 FIRST(7), FIRST(1)},
    {"GATED_LINEAR_ATTN",  ls_plan_rwkv,           LS_LINEAR,         FIRST(5), FIRST(1)},
    {"RWKV_WKV6",          ls_plan_rwkv,           LS_RWKV6,          FIRST(6), 0},
    {"RWKV_WKV7",          ls_plan_rwkv,           LS_RWKV7,          FIRST(7), 0},
    {"CONCAT",             ls_plan_concat,         0,                 FIRST(2), FIRST(1)},
    {"REPEAT",             ls_plan_roll,           0,                 FIRST(1), 0},
    {"ROLL",               ls_plan_roll,           0,                 FIRST(1), FIRST(4)},
    {"PAD",                ls_plan_pad,            0,                 FIRST(1), FIRST(9)},
    {"FILL",               ls_plan_fill,           0,                 FIRST(1), FIRST(1)},
    {"TRI",                ls_plan_triangle,       0,                 FIRST(1), FIRST(1)},
    {"DIAG",               ls_plan_diagonal,       0,                 FIRST(1), 0},
    {"DIAG_MASK_ZERO",     ls_plan_causal_mask,    0,                 FIRST(1), FIRST(1)},
    {"DIAG_MASK_INF",      ls_plan_causal_mask,    1,                 FIRST(1), FIRST(1)},
    {"ARANGE",             ls_plan_ramp,           0,                 0,        FIRST(3)},
    {"SET",                ls_plan_patch,          0,                 FIRST(2), FIRST(5)},
    {"ACC",                ls_plan_patch,          1,                 FIRST(2), FIRST(5)},
    {"SWIGLU_OAI",         ls_plan_gated_unary,    LS_LIMITED_SILU,   FIRST(2), FIRST(4)},
    {"SWIGLU_CLAMP",       ls_plan_gated_unary,    LS_CLAMPED_SILU,   FIRST(2), FIRST(2) | BIT(3)},
    {"GEGLU_ERF",          ls_plan_gated_unary,    LS_GELU_ERF,       FIRST(2), FIRST(2)},
    {"GEGLU_QUICK",        ls_plan_gated_unary,    LS_GELU_QUICK,     FIRST(2), FIRST(2)},
    {"CLAMP",              ls_plan_unary,          LS_CLAMP,          FIRST(1), FIRST(2)},
    {"LEAKY_RELU",         ls_plan_unary,          LS_LEAKY_RELU,     FIRST(1), FIRST(1)},
    {"XIELU",              ls_plan_unary,          LS_XIELU,          FIRST(1), FIRST(5)},
    {"SIGMOID",            ls_plan_unary,          LS_SIGMOID,        FIRST(1), FIRST(1)},
    {"SOFTPLUS",           ls_plan_unary,          LS_SOFTPLUS,       FIRST(1), FIRST(1)},
    {"ABS",                ls_plan_unary,          LS_ABS,            FIRST(1), FIRST(1)},
    {"SGN",                ls_plan_unary,          LS_SGN,            FIRST(1), FIRST(1)},
    {"NEG",                ls_plan_unary,          LS_NEG,            FIRST(1), FIRST(1)},
    {"STEP",               ls_plan_unary,          LS_UNIT_STEP,      FIRST(1), FIRST(1)},
    {"ELU",                ls_plan_unary,          LS_ELU,            FIRST(1), FIRST(1)},
    {"GELU_ERF",           ls_plan_unary,          LS_GELU_ERF,       FIRST(1), FIRST(1)},
    {"GELU_QUICK",         ls_plan_unary,          LS_GELU_QUICK,     FIRST(1), FIRST(1)},
    {"HARDSWISH",          ls_plan_unary,          LS_HARDSWISH,      FIRST(1), FIRST(1)},
    {"HARDSIGMOID",        ls_plan_unary,          LS_HARDSIGMOID,    FIRST(1), FIRST(1)},
    {"EXP",                ls_plan_unary,          LS_EXP,            FIRST(1), FIRST(1)},
    {"EXPM1",              ls_plan_unary,          LS_EXPM1,          FIRST(1), FIRST(1)},
    {"FLOOR",              ls_plan_unary,          LS_FLOOR,          FIRST(1), FIRST(1)},
    {"CEIL",               ls_plan_unary,          LS_CEIL,           FIRST(1), FIRST(1)},
    {"ROUND",              ls_plan_unary,          LS_ROUND,          FIRST(1), FIRST(1)},
    {"TRUNC",              ls_plan_unary,          LS_TRUNC,          FIRST(1), FIRST(1)},
    {"SQR",                ls_plan_unary,          LS_SQR,            FIRST(1), 0},
    {"SQRT",               ls_plan_unary,          LS_SQRT,           FIRST(1), 0},
    {"LOG",                ls_plan_unary,          LS_LOG,            FIRST(1), 0},
    {"SIN",                ls_plan_unary,          LS_SIN,            FIRST(1), 0},
    {"COS",                ls_plan_unary,          LS_COS,            FIRST(1), 0},
};
/* clang-format on */

const char ls_not_in_numerics1[] = "numerics 1 does not have it";

/* Planning asks this many times for each node. The host's names are literals, so a row is remembered by its address. */
const struct ls_op *ls_op_of(const struct gg_tensor *node) {
    enum { ROWS = sizeof table / sizeof table[0], SLOTS = 1024 };
    _Static_assert(ROWS <= UCHAR_MAX, "a slot holds a row's number");
    static const char *_Atomic host_names[ROWS];
    static atomic_uchar last_rows[SLOTS];
    const char *name = ls_host.op_name(node);
    atomic_uchar *last = &last_rows[(uintptr_t)name % SLOTS];
    const int guess = *last;
    if (host_names[guess] == name) {
        return &table[guess];
    }
    for (int i = 0; i < ROWS; i++) {
        if (table[i].name[0] == name[0] && strcmp(table[i].name, name) == 0) {
            host_names[i] = name;
            *last = (unsigned char)i;
            return &table[i];
        }
    }
    return NULL;
}

bool ls_is_empty(const struct gg_tensor *node) {
    return !node->ne[0] || !node->ne[1] || !node->ne[2] || !node->ne[3];
}

bool ls_does_work(const struct gg_tensor *node) {
    const struct ls_op *op = ls_op_of(node);
    return (!op || op->plan) && (node->flags & GG_FLAG_COMPUTE) && !ls_is_empty(node);
}

static const char *outside_masks(const struct ls_op *op, const struct gg_tensor *node) {
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        if (node->src[i] && !(op->sources & BIT(i))) {
            return "it has a source that this release does not know";
        }
    }
    for (int i = 0; i < GG_MAX_PARAMS; i++) {
        if (node->op_params[i] && !(op->params & BIT(i))) {
            return "it has a parameter that this release does not know";
        }
    }
    if (ls_has_doubtful_params(node)) {
        return "this host gives one of its parameters another meaning";
    }
    return node->flags & ~GG_KNOWN_FLAGS ? "it has a flag that this release does not know" : NULL;
}

const char *ls_plan_node(const struct ls_target *target, const struct gg_tensor *node, struct ls_launch *launch) {
    const struct ls_op *op = ls_op_of(node);
    if (!op) {
        return "the op is not implemented";
    }
    memset(launch, 0, sizeof *launch);
    launch->nodes = 1;
    if (!op->plan) {
        return NULL;
    }
    const char *why = outside_masks(op, node);
    if (why) {
        return why;
    }
    return op->plan(target, op, node, launch);
}

const char *ls_why_declined(const struct ls_target *target, const struct gg_tensor *node) {
    struct ls_launch launch;
    return ls_plan_node(target, node, &launch);
}
