/* UPSCALE, PAD_REFLECT_1D, WIN_PART, WIN_UNPART and TIMESTEP_EMBEDDING. */
#include "tests/ops/cases/cases.h"
#include "tests/ops/suite/inputs.h"

struct upscale {
    int64_t from[4], to[4];
    int mode;
    enum form form;
    bool edges;
};

static void build_upscale(struct problem *p, const void *params) {
    const struct upscale *c = params;
    tensor *x = formed_input(p, GGML_TYPE_F32, c->from, c->form, c->edges ? shape_edges_and_nan : NULL, NULL);
    problem_output(p, ggml_interpolate(p->ctx, x, c->to[0], c->to[1], c->to[2], c->to[3], 0))->op_params[0] = c->mode;
    p->bits_only = c->edges;
}

static void add_upscale(unsigned flags, struct upscale c) {
    ADD_CASE("UPSCALE", flags, build_upscale, &c, "mode%x/%s/%s%s%s/", c.mode, shape_name(c.from).text,
             shape_name(c.to).text, form_names[c.form], c.edges ? "/edges" : "");
}

static void add_upscales(void) {
    enum { CORNERS = GGML_SCALE_FLAG_ALIGN_CORNERS, ANTIALIAS = GGML_SCALE_FLAG_ANTIALIAS };
    enum { NEAREST = GGML_SCALE_MODE_NEAREST, BILINEAR = GGML_SCALE_MODE_BILINEAR, BICUBIC = GGML_SCALE_MODE_BICUBIC };
    static const int modes[] = {NEAREST,           BILINEAR,           BICUBIC,          BILINEAR | ANTIALIAS,
                                NEAREST | CORNERS, BILINEAR | CORNERS, BICUBIC | CORNERS};
    static const struct upscale sizes[] = {{{9, 7, 3, 2}, .to = {18, 14, 3, 2}},
                                           {{48, 48, 3, 1}, .to = {22, 70, 3, 1}},
                                           {{5, 61, 2, 3}, .to = {33, 4, 5, 2}},
                                           {{1, 6, 4, 1}, .to = {17, 1, 4, 1}}};
    for (int64_t m = 0; m < COUNT(modes); m++) {
        for (int64_t i = 0; i <= COUNT(sizes); i++) {
            struct upscale c = sizes[i % COUNT(sizes)];
            c.mode = modes[m];
            c.form = (enum form)(i % 4);
            c.edges = i == COUNT(sizes);
            add_upscale(SMALL, c);
        }
    }
    add_upscale(LARGE | PERF, (struct upscale){{48, 48, 1152, 1}, {64, 40, 1152, 1}, .mode = BILINEAR | ANTIALIAS});
    add_upscale(SMALL | REFUSED, (struct upscale){{4, 4, 1, 1}, {8, 8, 1, 1}, .mode = 7});
    add_upscale(SMALL | REFUSED, (struct upscale){{4, 4, 1, 1}, {8, 8, 1, 1}, .mode = BICUBIC | ANTIALIAS});
}

static void build_reflect(struct problem *p, const void *params) {
    const int *padding = params;
    problem_output(p, ggml_pad_reflect_1d(p->ctx, random_input(p, GGML_TYPE_F32, 21, 3, 2, 2), padding[0], padding[1]));
}

struct windows {
    int width, height, side;
    int count; /* 0 to cut an image into them */
};

static void build_windows(struct problem *p, const void *params) {
    const struct windows *c = params;
    const int64_t ne[4] = {5, c->count ? c->side : c->width, c->count ? c->side : c->height, max64(c->count, 1)};
    tensor *x = formed_input(p, GGML_TYPE_F32, ne, c->side % 2 ? FORM_PERMUTED : FORM_DENSE, NULL, NULL);
    problem_output(p, c->count ? ggml_win_unpart(p->ctx, x, c->width, c->height, c->side)
                               : ggml_win_part(p->ctx, x, c->side));
}

static void add_windows(unsigned flags, struct windows c) {
    ADD_CASE(c.count ? "WIN_UNPART" : "WIN_PART", flags, build_windows, &c, "%dx%d/side%d/%d/", c.width, c.height,
             c.side, c.count);
}

static void build_timesteps(struct problem *p, const void *params) {
    tensor *times = formed_input(p, GGML_TYPE_F32, (const int64_t[]){7, 1, 1, 1}, FORM_DENSE, NULL, NULL);
    for (int i = 0; p->purpose == FOR_TEST && i < 7; i++) {
        ((float *)host_data(p, times))[i] *= 1000;
    }
    problem_output(p, ggml_timestep_embedding(p->ctx, times, *(const int *)params, 10000));
}

void add_resample_cases(void) {
    add_upscales();
    static const int paddings[][2] = {{0, 0}, {3, 7}, {20, 0}, {20, 20}};
    for (int64_t i = 0; i < COUNT(paddings); i++) {
        ADD_CASE("PAD_REFLECT_1D", SMALL, build_reflect, &paddings[i], "%d.%d/", paddings[i][0], paddings[i][1]);
    }
    static const struct windows windows[] = {{8, 12, 4, 6}, {64, 30, 14, 15}, {10, 4, 3, 8}, {3, 2, 7, 1}};
    for (int64_t i = 0; i < COUNT(windows); i++) {
        add_windows(SMALL, windows[i]);
        add_windows(SMALL, (struct windows){windows[i].width, windows[i].height, windows[i].side, 0});
    }
    add_windows(SMALL | REFUSED, (struct windows){8, 12, 4, 5});
    static const int lengths[] = {2, 33, 320, 4096};
    for (int64_t i = 0; i < COUNT(lengths); i++) {
        ADD_CASE("TIMESTEP_EMBEDDING", SMALL, build_timesteps, &lengths[i], "%d/", lengths[i]);
    }
}
