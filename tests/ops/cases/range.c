/* Weights at both ends of what their format holds. Unlike the wild scales of other cases, all are that small or large, so
 * that none hides behind a larger one. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

enum { ROWS = 40, LENGTH = 512, NVFP4_SCALES = 4 };

struct sized {
    enum ggml_type type;
    float size; /* the deviation of floats and MXFP4 weights, and else the largest scale */
    int n;
};

static void shape_sized(const struct draft *draft, const void *size) {
    scale_draft(draft, *(const float *)size);
}

static void set_scales(struct problem *p, const struct sized *c, uint8_t *block) {
    const float scale = c->size * (1 - (float)rng_below(&p->rng, 128) / 256);
    if (has_half_scale(c->type)) {
        set_half_scale(c->type, block, ggml_fp32_to_fp16(scale));
        set_half_offset(c->type, block,
                        ggml_fp32_to_fp16(c->type == GGML_TYPE_Q4_1 || c->type == GGML_TYPE_Q5_1 ? -scale : scale));
        return;
    }
    for (int i = 0; i < NVFP4_SCALES; i++) {
        encode(TYPE_F8, &scale, block + i, 1);
    }
}

static void build_sized(struct problem *p, const void *params) {
    const struct sized *c = params;
    tensor *w = random_weights(p, c->type, LENGTH, ROWS + (c->type == GGML_TYPE_F32 ? MOST_ROUTER_ROWS : 0));
    if (!ggml_is_quantized(c->type) || c->type == GGML_TYPE_MXFP4) {
        fill(p, w, shape_sized, &c->size);
    } else {
        for (size_t at = 0; at < ggml_nbytes(w); at += w->nb[0]) {
            set_scales(p, c, (uint8_t *)host_data(p, w) + at);
        }
    }
    problem_output(p, ggml_mul_mat(p->ctx, w, random_input(p, GGML_TYPE_F32, LENGTH, c->n, 1, 1)));
}

static void add(enum ggml_type type, float size) {
    for (int n = 3; n <= 70; n += 67) {
        const struct sized c = {type, size, n};
        ADD_CASE("MUL_MAT", n == 3 ? SMALL : LARGE, build_sized, &c, "range/%s/%.2g/n%d/", ggml_type_name(type), size,
                 n);
    }
}

void add_range_cases(void) {
    static const float beyond_f16[] = {1e-29F, 1.5e-7F, 3e-7F, 1e6F, 1e30F};
    for (int i = 0; i < weight_type_count(); i++) {
        const enum ggml_type type = weight_type(i);
        const bool is_wide = type == GGML_TYPE_F32 || type == GGML_TYPE_BF16 || type == GGML_TYPE_MXFP4;
        const bool is_byte = type == TYPE_F8 || type == GGML_TYPE_NVFP4;
        for (int j = 0; j < COUNT(beyond_f16) && is_wide; j++) {
            add(type, beyond_f16[j]);
        }
        if (!is_wide) {
            add(type, is_byte ? 0x1p-8F : 1.5e-7F);
            add(type, is_byte ? 448 : type == GGML_TYPE_F16 ? 18000 : 65504);
        }
    }
}
