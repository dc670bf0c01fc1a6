#include "compat/ggml/param_check.h"

#include "compat/ggml/attempt.h"
#include "compat/ggml/host.h"
#include "env/log.h"

#include <dlfcn.h>
#include <string.h>

enum { MOST_SOURCES = 7, WHOLE_OP = 1 << GG_MAX_PARAMS };
enum { FUNCTION_NUMBER = -1 }; /* as a parameter: it moves between hosts, and ops are matched by name instead */

enum source { X = 1, X3, ROW, ONE_WIDE, MIXES, STATE, MASK, IDS, ID_PAIRS, POSITIONS, FILTERS };
static const struct {
    const char *type;
    int64_t shape[4];
} sources[] = {
    [X] = {"f32", {8, 8, 8, 8}},          [X3] = {"f32", {8, 8, 8, 1}},      [ROW] = {"f32", {24, 1, 1, 1}},
    [ONE_WIDE] = {"f32", {1, 8, 1, 1}},   [MIXES] = {"f32", {24, 8, 1, 1}},  [STATE] = {"f32", {512, 1, 1, 1}},
    [MASK] = {"f16", {8, 8, 1, 1}},       [IDS] = {"i32", {8, 1, 1, 1}},     [ID_PAIRS] = {"i32", {8, 8, 1, 1}},
    [POSITIONS] = {"i32", {32, 1, 1, 1}}, [FILTERS] = {"f32", {8, 8, 1, 8}},
};

union param {
    int32_t number;
    float real;
};

static const int sections[] = {1, 2, 3, 4};

/* clang-format off */
#define N(value) {.number = (value)}
#define F(value) {.real = (value)}

/* A constructor takes a context, its sources in their order, and the other arguments. */
static const struct constructor {
    const char *op, *function;
    enum source sources[MOST_SOURCES];
    union ls_word words[12];
    float floats[6];
    union param params[GG_MAX_PARAMS];
} constructors[] = {
    {"MUL_MAT",           "ggml_mul_mat",           {X, X},             {{0}}, {0}, {{0}}},
    {"MUL_MAT_ID",        "ggml_mul_mat_id",        {X3, X3, ID_PAIRS}, {{0}}, {0}, {{0}}},
    {"FLASH_ATTN_EXT",    "ggml_flash_attn_ext",    {X, X, X, MASK},    {{0}}, {7, 2, 3}, {F(7), F(2), F(3)}},
    {"SOFT_MAX",          "ggml_soft_max_ext",      {X, MASK},          {{0}}, {2, 3},    {F(2), F(3)}},
    {"ROPE",              "ggml_rope_multi",        {X, POSITIONS, ROW}, {N(6), {sections}, N(8), N(5)},
     {7, 2, 3, 4, 5, 6},
     {N(0), N(6), N(8), N(0), N(5), F(7), F(2), F(3), F(4), F(5), F(6), N(1), N(2), N(3), N(4)}},
    {"ROPE_BACK",         "ggml_rope_ext_back",     {X, IDS, ROW},      {N(6), N(2), N(5)}, {7, 2, 3, 4, 5, 6},
     {N(0), N(6), N(2), N(0), N(5), F(7), F(2), F(3), F(4), F(5), F(6)}},
    {"RMS_NORM",          "ggml_rms_norm",          {X},    {{0}},  {7},    {F(7)}},
    {"NORM",              "ggml_norm",              {X},    {{0}},  {7},    {F(7)}},
    {"L2_NORM",           "ggml_l2_norm",           {X},    {{0}},  {7},    {F(7)}},
    {"GROUP_NORM",        "ggml_group_norm",        {X},    {N(2)}, {7},    {N(2), F(7)}},
    {"SCALE",             "ggml_scale_bias",        {X},    {{0}},  {7, 2}, {F(7), F(2)}},
    {"CLAMP",             "ggml_clamp",             {X},    {{0}},  {7, 2}, {F(7), F(2)}},
    {"LEAKY_RELU",        "ggml_leaky_relu",        {X},    {{0}},  {7},    {F(7)}},
    {"FILL",              "ggml_fill",              {X},    {{0}},  {7},    {F(7)}},
    {"ARANGE",            "ggml_arange",            {0},    {{0}},  {2, 9, 3}, {F(2), F(9), F(3)}},
    {"SWIGLU",            "ggml_swiglu_swapped",    {X},    {{0}},  {0},    {N(FUNCTION_NUMBER), N(1)}},
    {"GEGLU",             "ggml_geglu_swapped",     {X},    {{0}},  {0},    {N(FUNCTION_NUMBER), N(1)}},
    {"REGLU",             "ggml_reglu_swapped",     {X},    {{0}},  {0},    {N(FUNCTION_NUMBER), N(1)}},
    {"GEGLU_ERF",         "ggml_geglu_erf_swapped", {X},    {{0}},  {0},    {N(FUNCTION_NUMBER), N(1)}},
    {"GEGLU_QUICK",       "ggml_geglu_quick_swapped", {X},  {{0}},  {0},    {N(FUNCTION_NUMBER), N(1)}},
    {"SWIGLU_OAI",        "ggml_swiglu_oai",        {X, X}, {{0}},  {7, 2}, {N(FUNCTION_NUMBER), N(0), F(7), F(2)}},
    {"SWIGLU_CLAMP",      "ggml_swiglu_clamp",      {X, X}, {{0}},  {7},    {N(FUNCTION_NUMBER), N(0), F(0), F(7)}},
    /* The first two arguments go through softplus, which leaves numbers this large as they are. */
    {"XIELU",             "ggml_xielu",             {X},    {{0}},  {30, 40, 7, 2},
     {N(FUNCTION_NUMBER), F(37), F(40), F(7), F(2)}},
    {"ARGSORT",           "ggml_argsort",           {X},    {N(1)}, {0},    {N(1)}},
    {"CONCAT",            "ggml_concat",            {X, X}, {N(2)}, {0},    {N(2)}},
    {"TRI",               "ggml_tri",               {X},    {N(2)}, {0},    {N(2)}},
    {"ROLL",              "ggml_roll",              {X},    {N(1), N(2), N(3), N(4)}, {0}, {N(1), N(2), N(3), N(4)}},
    {"PAD",               "ggml_pad_ext_circular",  {X},    {N(2), N(3), N(4), N(5), N(6), N(7), N(8), N(9)}, {0},
     {N(2), N(3), N(4), N(5), N(6), N(7), N(8), N(9), N(1)}},
    {"SET",               "ggml_set_inplace",       {X, X3}, {N(32), N(256), N(2048), N(4)}, {0},
     {N(32), N(256), N(2048), N(4), N(1)}},
    {"ACC",               "ggml_acc_inplace",       {X, X3}, {N(32), N(256), N(2048), N(4)}, {0},
     {N(32), N(256), N(2048), N(4), N(1)}},
    {"POOL_1D",           "ggml_pool_1d",           {X},    {N(1), N(4), N(3), N(2)}, {0}, {N(1), N(4), N(3), N(2)}},
    {"POOL_2D",           "ggml_pool_2d",           {X},    {N(1), N(7), N(6), N(5), N(4)}, {3, 2},
     {N(1), N(7), N(6), N(5), N(4), N(3), N(2)}},
    {"IM2COL",            "ggml_im2col",            {X, X}, {N(2), N(3), N(20), N(21), N(4), N(5), N(1)}, {0},
     {N(2), N(3), N(20), N(21), N(4), N(5), N(1)}},
    {"IM2COL_3D",         "ggml_im2col_3d",         {X, X},
     {N(2), N(3), N(4), N(5), N(30), N(31), N(32), N(6), N(7), N(8)}, {0},
     {N(3), N(4), N(5), N(30), N(31), N(32), N(6), N(7), N(8), N(2)}},
    {"COL2IM_1D",         "ggml_col2im_1d",         {MIXES}, {N(5), N(3), N(2)}, {0}, {N(5), N(3), N(2)}},
    {"CONV_2D",           "ggml_conv_2d_direct",    {X, X}, {N(2), N(3), N(20), N(21), N(4), N(5)}, {0},
     {N(2), N(3), N(20), N(21), N(4), N(5)}},
    {"CONV_2D_DW",        "ggml_conv_2d_dw_direct", {FILTERS, X}, {N(2), N(3), N(20), N(21), N(4), N(5)}, {0},
     {N(2), N(3), N(20), N(21), N(4), N(5)}},
    {"CONV_3D",           "ggml_conv_3d_direct",    {X, X},
     {N(3), N(5), N(9), N(30), N(31), N(32), N(6), N(7), N(8), N(2), N(4), N(4)}, {0},
     {N(3), N(5), N(9), N(30), N(31), N(32), N(6), N(7), N(8), N(2), N(4), N(4)}},
    {"CONV_TRANSPOSE_1D", "ggml_conv_transpose_1d", {X3, MIXES}, {N(3), N(0), N(1)}, {0}, {N(3), N(0), N(1)}},
    {"CONV_TRANSPOSE_2D", "ggml_conv_transpose_2d_p0", {X, X}, {N(3)}, {0}, {N(3)}},
    {"UPSCALE",           "ggml_interpolate",       {X},    {N(2), N(3), N(4), N(5), N(0x201)}, {0}, {N(0x201)}},
    {"PAD_REFLECT_1D",    "ggml_pad_reflect_1d",    {X},    {N(2), N(3)}, {0}, {N(2), N(3)}},
    {"WIN_PART",          "ggml_win_part",          {X3},   {N(5)}, {0}, {N(2), N(2), N(5)}},
    {"WIN_UNPART",        "ggml_win_unpart",        {X},    {N(16), N(32), N(8)}, {0}, {N(8)}},
    {"TIMESTEP_EMBEDDING", "ggml_timestep_embedding", {ROW}, {N(6), N(7)}, {0}, {N(6), N(7)}},
    {"GATED_LINEAR_ATTN", "ggml_gated_linear_attn", {X3, X3, X3, X3, STATE},        {{0}},  {7}, {F(7)}},
    {"GATED_DELTA_NET",   "ggml_gated_delta_net",   {X, X, X, X, ONE_WIDE, X},      {N(2)}, {0}, {N(2)}},
    {"SSM_SCAN",          "ggml_ssm_scan",          {X, X, X3, ONE_WIDE, X, X, IDS}, {N(2)}, {0}, {N(2)}},
    {"DSV4_HC_COMB",      "ggml_dsv4_hc_comb",      {MIXES, ROW, ROW},              {N(2)}, {7}, {F(7), N(2)}},
    {"DSV4_HC_PRE",       "ggml_dsv4_hc_pre_gated", {X3, X3},                       {{0}},  {7}, {F(7), N(1)}},
};

/* A setter takes a node and two more arguments, and changes one parameter. */
static const struct setter {
    const char *op, *function;
    int arguments[2], param, value;
} setters[] = {
    {"MUL_MAT",        "ggml_prec_set_acc",                {GG_PRECISION_F32},    0,  GG_PRECISION_F32},
    {"MUL_MAT",        "ggml_mul_mat_set_hint",            {1},                   1,  1},
    {"MUL_MAT",        "ggml_prec_set_src",                {GG_PRECISION_F32, 1}, 3,  GG_PRECISION_F32},
    {"MUL_MAT_ID",     "ggml_prec_set_acc",                {GG_PRECISION_F32},    0,  GG_PRECISION_F32},
    {"MUL_MAT_ID",     "ggml_prec_set_src",                {GG_PRECISION_F32, 1}, 3,  GG_PRECISION_F32},
    {"FLASH_ATTN_EXT", "ggml_prec_set_acc",                {GG_PRECISION_F32},    3,  GG_PRECISION_F32},
    {"FLASH_ATTN_EXT", "ggml_flash_attn_ext_set_n_kv_max", {4},                   4,  4},
    {"ROPE",           "ggml_rope_set_truncate",           {false},               3,  1},
    {"ROPE",           "ggml_rope_set_offset",             {2},                   15, 2},
    {"ROPE_BACK",      "ggml_rope_set_truncate",           {false},               3,  1},
    {"ROPE_BACK",      "ggml_rope_set_offset",             {2},                   15, 2},
};
/* clang-format on */

enum { OPS = sizeof constructors / sizeof constructors[0] };

static uint32_t doubts[OPS]; /* a bit for each parameter, and WHOLE_OP */
static bool has_doubts;

static struct gg_tensor *construct(void *context, const struct constructor *row) {
    struct ls_arguments arguments = {.words = {{context}}};
    int count = 0;
    for (; count < MOST_SOURCES && row->sources[count]; count++) {
        const enum source source = row->sources[count];
        arguments.words[1 + count].pointer = ls_new_tensor(context, sources[source].type, sources[source].shape);
    }
    const size_t room = sizeof arguments.words - (1 + (size_t)count) * sizeof *row->words;
    memcpy(&arguments.words[1 + count], row->words, room < sizeof row->words ? room : sizeof row->words);
    memcpy(arguments.floats, row->floats, sizeof row->floats);
    struct gg_tensor *node = ls_call(row->function, arguments);
    if (strcmp(ls_host.op_name(node), row->op) != 0) {
        ls_give_up("its %s makes another op", row->function);
    }
    for (int i = 0; i < GG_MAX_SOURCES; i++) {
        if (node->src[i] != (i < count ? arguments.words[1 + i].pointer : NULL)) {
            ls_give_up("its %s gives source %d another meaning", row->function, i);
        }
    }
    for (int i = 0; i < GG_MAX_PARAMS; i++) {
        if (node->op_params[i] != row->params[i].number && row->params[i].number != FUNCTION_NUMBER) {
            ls_give_up("its %s gives parameter %d another meaning", row->function, i);
        }
    }
    return node;
}

static void check_constructor(void *context, const void *row) {
    construct(context, row);
}

static int number_of(const char *op) {
    int number = 0;
    while (number < OPS && strcmp(constructors[number].op, op) != 0) {
        number++;
    }
    return number;
}

/* A parameter that the setter changes instead now has two meanings, and a node does not show which. */
static void check_setter(void *context, const void *row) {
    const struct setter *setter = row;
    struct gg_tensor *node = construct(context, &constructors[number_of(setter->op)]);
    struct gg_tensor expected = *node;
    expected.op_params[setter->param] = setter->value;
    ls_call(setter->function,
            (struct ls_arguments){.words = {{node}, N(setter->arguments[0]), N(setter->arguments[1])}});
    uint32_t differing = 0;
    for (int i = 0; i < GG_MAX_PARAMS; i++) {
        differing |= (uint32_t)(node->op_params[i] != expected.op_params[i]) << i;
    }
    doubts[number_of(setter->op)] |= differing;
    if (differing) {
        ls_give_up("its %s does not set parameter %d alone", setter->function, setter->param);
    }
}

/* An older host may predate the function. A later one that has dropped it may have reused its parameters. */
static bool is_expected(const char *function) {
    return ls_host.release >= LS_GGML_1_0 || dlsym(ls_host.library, function);
}

static void note(const char *difference, int op, uint32_t doubt) {
    if (difference) {
        doubts[op] |= doubt;
        has_doubts = true;
        ls_log(LS_LOG_WARN, "in ggml %s, %s is declined%s: %s", ls_host.version(), constructors[op].op,
               doubt == WHOLE_OP ? "" : " where it has a parameter in doubt", difference);
    }
}

void ls_check_params(void) {
    for (int op = 0; op < OPS; op++) {
        if (is_expected(constructors[op].function)) {
            note(ls_attempt(check_constructor, &constructors[op]), op, WHOLE_OP);
        }
    }
    for (const struct setter *row = setters; row < setters + sizeof setters / sizeof setters[0]; row++) {
        const int op = number_of(row->op);
        if (is_expected(row->function) && !(doubts[op] & WHOLE_OP)) {
            note(ls_attempt(check_setter, row), op, 1U << row->param);
        }
    }
}

bool ls_has_doubtful_params(const struct gg_tensor *node) {
    const int op = has_doubts ? number_of(ls_host.op_name(node)) : OPS;
    uint32_t used = WHOLE_OP;
    for (int i = 0; op < OPS && i < GG_MAX_PARAMS; i++) {
        used |= (uint32_t)(node->op_params[i] != 0) << i;
    }
    return op < OPS && doubts[op] & used;
}
