/* binary, unary, add_rows and moe_combine. Each loop over a run has its function as a constant, so that it vectorises. */
#include "kernels/cpu/misc/runs.h"

#define EACH_ELEMENT _Pragma("omp simd") for (int64_t i = 0; i < count; i++)

/* The elements of b that go with a run of the result, over which b is repeated. */
static const float *read_repeated(const struct ls_view *b, struct ls_index at, int64_t count, float *room) {
    for (int d = 0; d < 4; d++) {
        at.i[d] = b->ne[d] == 1 ? 0 : ls_wrap(at.i[d], b->ne[d]);
    }
    if (at.i[0] + count <= b->ne[0]) {
        return read_run(b, at, count, room);
    }
    if (b->ne[0] == 1) {
        const float only = ls_load_float((int)b->type, row_of(b, at));
        EACH_ELEMENT {
            room[i] = only;
        }
        return room;
    }
    for (int64_t i = 0; i < count; i++) {
        room[i] = ls_load_float((int)b->type, ls_element(b, at));
        at.i[0] = at.i[0] + 1 < b->ne[0] ? at.i[0] + 1 : 0;
    }
    return room;
}

LS_FN void activate(int activation, const float *x, int64_t count, float *to) {
    EACH_ELEMENT {
        to[i] = ls_activate(activation, x[i]);
    }
}

LS_FN void combine(int how, const float *x, const float *y, int64_t count, float *to) {
    EACH_ELEMENT {
        to[i] = how == LS_ADD ? x[i] + y[i] : how == LS_SUB ? x[i] - y[i] : how == LS_MUL ? x[i] * y[i] : x[i] / y[i];
    }
}

static bool binary_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_binary_args *args = opaque;
    _Alignas(64) float room[2][LONGEST_RUN];
    const float *x = read_run(&args->a, at, count, room[0]);
    float *result = room[0];
    switch (args->activation) {
    case LS_SILU: activate(LS_SILU, x, count, result); break;
    case LS_GELU: activate(LS_GELU, x, count, result); break;
    case LS_RELU: activate(LS_RELU, x, count, result); break;
    case LS_TANH: activate(LS_TANH, x, count, result); break;
    default: break;
    }
    x = args->activation == LS_IDENTITY ? x : result;
    switch (args->combine) {
    case LS_ADD: combine(LS_ADD, x, read_repeated(&args->b, at, count, room[1]), count, result); break;
    case LS_SUB: combine(LS_SUB, x, read_repeated(&args->b, at, count, room[1]), count, result); break;
    case LS_MUL: combine(LS_MUL, x, read_repeated(&args->b, at, count, room[1]), count, result); break;
    case LS_DIV: combine(LS_DIV, x, read_repeated(&args->b, at, count, room[1]), count, result); break;
    case LS_AFFINE: EACH_ELEMENT { result[i] = fmaf(x[i], args->scale, args->bias);
        }
        break;
    default: break;
    }
    write_run(&args->dst, at, count, args->combine == LS_ALONE ? x : result);
    return true;
}

int LS_VARIANT(binary)(const struct ls_binary_args *args, const struct ls_launch_config *how) {
    return ls_for_runs(binary_run, args, how, &args->dst, LONGEST_RUN);
}

LS_FN void evaluate(int function, const struct ls_unary_args *args, const float *x, int64_t count, float *to) {
    float constants[LS_FUNCTION_CONSTANTS];
    memcpy(constants, args->constants, sizeof constants);
    EACH_ELEMENT {
        to[i] = ls_evaluate(function, constants, x[i]);
    }
}

static bool unary_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_unary_args *args = opaque;
    _Alignas(64) float room[2][LONGEST_RUN];
    const float *x = read_run(&args->a, at, count, room[0]);
    float *result = room[0];
    switch (args->function) {
#define EVALUATE(name)                                                                                                 \
    case LS_##name: evaluate(LS_##name, args, x, count, result); break;
        LS_COMMON_FUNCTIONS(EVALUATE)
    default: evaluate(args->function, args, x, count, result);
    }
    if (args->gated) {
        const float *gate = read_run(&args->b, at, count, room[1]);
        const bool adds_one = args->function == LS_LIMITED_SILU;
        const float limit = adds_one || args->function == LS_CLAMPED_SILU ? args->constants[adds_one] : INFINITY;
        const float addend = adds_one ? 1.0F : -0.0F;
        EACH_ELEMENT {
            result[i] *= ls_clamp(gate[i], -limit, limit) + addend;
        }
    }
    write_run(&args->dst, at, count, result);
    return true;
}

int LS_VARIANT(unary)(const struct ls_unary_args *args, const struct ls_launch_config *how) {
    return ls_for_runs(unary_run, args, how, &args->dst, LONGEST_RUN);
}

static bool add_rows_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_add_rows_args *args = opaque;
    _Alignas(64) float room[2][LONGEST_RUN];
    const int32_t id = *(const int32_t *)ls_element(&args->ids, (struct ls_index){{at.i[1], at.i[2]}});
    const float *a = read_run(&args->a, at, count, room[0]);
    if (args->skips && id == -1) {
        write_run(&args->dst, at, count, a);
        return true;
    }
    const bool valid = id >= 0 && id < args->table.ne[1];
    if (valid) {
        combine(LS_ADD, a, read_run(&args->table, (struct ls_index){{at.i[0], id}}, count, room[1]), count, room[0]);
    } else {
        EACH_ELEMENT {
            room[0][i] = ls_nan();
        }
    }
    write_run(&args->dst, at, count, room[0]);
    return valid;
}

int LS_VARIANT(add_rows)(const struct ls_add_rows_args *args, const struct ls_launch_config *how) {
    return ls_for_runs(add_rows_run, args, how, &args->dst, LONGEST_RUN);
}

static bool moe_combine_run(const void *opaque, struct ls_index at, int64_t count) {
    const struct ls_moe_combine_args *args = opaque;
    _Alignas(64) float room[LONGEST_RUN];
    _Alignas(64) float sums[LONGEST_RUN];
    EACH_ELEMENT {
        sums[i] = -0.0F;
    }
    bool valid = true;
    for (int64_t expert = 0; expert < args->experts.ne[1]; expert++) {
        const float *x = read_run(&args->experts, (struct ls_index){{at.i[0], expert, at.i[1]}}, count, room);
        const float weight = *ls_float_at(&args->weights, 0, expert, at.i[1], 0);
        const struct ls_bias_row bias = ls_bias_row_at(&args->bias, expert, at.i[1], args->dst.ne[0]);
        if (bias.row) {
            combine(LS_ADD, x, bias.row + at.i[0], count, room);
            x = room;
        }
        EACH_ELEMENT {
            sums[i] += (x[i] + bias.otherwise) * weight;
        }
        valid &= bias.valid;
    }
    for (int n = 0; n < LS_MOE_COMBINE_ADDENDS && args->addends[n].data; n++) {
        combine(LS_ADD, sums, read_run(&args->addends[n], at, count, room), count, sums);
    }
    write_run(&args->dst, at, count, sums);
    return valid;
}

int LS_VARIANT(moe_combine)(const struct ls_moe_combine_args *args, const struct ls_launch_config *how) {
    return ls_for_runs(moe_combine_run, args, how, &args->dst, LONGEST_RUN);
}
