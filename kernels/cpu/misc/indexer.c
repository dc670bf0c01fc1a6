/* indexer. A lane of a vector is a cell, whose key is read once for several tokens. */
#include "kernels/cpu/misc/floats.h"
#include "kernels/cpu/misc/transpose.h"
#include "kernels/cpu/reference/reference.h"

enum { GRAIN_TERMS = 1 << 18, TOKENS = 16, HEADS_AT_ONCE = 8, LARGEST_KEY = 256 };

static void read_keys(const struct ls_view *keys, int64_t cell, int cells, int64_t stream, f32v *to) {
    _Alignas(64) float rows[LS_LANES][LARGEST_KEY];
    for (int i = 0; i < LS_LANES; i++) {
        const char *row = ls_row_at(keys, 0, cell + ls_min(i, cells - 1), stream);
        const float *key = ls_read_floats(keys, NULL, row, 0, keys->ne[0], rows[i]);
        if (key != rows[i]) {
            memcpy(rows[i], key, (size_t)keys->ne[0] * sizeof *key);
        }
    }
    load_lanes((const char *)rows, sizeof(float), sizeof *rows, LS_LANES, keys->ne[0], to);
}

static f32v sum_heads(const struct ls_indexer_args *args, const f32v *keys, int64_t token, int64_t stream) {
    const int64_t heads = args->q.ne[1];
    const float *weights = (const float *)ls_row_at(&args->weights, token, 0, stream);
    f32v sum = {0};
    for (int64_t first = 0; first < heads; first += HEADS_AT_ONCE) {
        const float *q[HEADS_AT_ONCE];
        f32v products[HEADS_AT_ONCE] = {{0}};
        LS_UNROLLED
        for (int h = 0; h < HEADS_AT_ONCE; h++) {
            q[h] = (const float *)ls_row_at(&args->q, ls_min(first + h, heads - 1), token, stream);
        }
        for (int64_t i = 0; i < args->k.ne[0]; i++) {
            LS_UNROLLED
            for (int h = 0; h < HEADS_AT_ONCE; h++) {
                products[h] = v_fma(v_splat(q[h][i]), keys[i], products[h]);
            }
        }
        LS_UNROLLED
        for (int h = 0; h < HEADS_AT_ONCE; h++) {
            if (first + h < heads) {
                sum = v_fma((f32v)((i32v)products[h] & ~(products[h] <= 0.0F)), v_splat(weights[first + h]), sum);
            }
        }
    }
    return sum;
}

static int tile_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_indexer_args *args = opaque;
    f32v keys[LARGEST_KEY];
    for (int64_t number = first; number < end; number++) {
        int64_t stream = number;
        const int64_t cell = ls_peel(&stream, ls_ceil_div(args->dst.ne[0], LS_LANES)) * LS_LANES;
        const int64_t first_token = ls_peel(&stream, ls_ceil_div(args->dst.ne[1], TOKENS)) * TOKENS;
        const int cells = (int)ls_min(args->dst.ne[0] - cell, LS_LANES);
        bool has_keys = false;
        for (int64_t token = first_token; token < ls_min(first_token + TOKENS, args->dst.ne[1]); token++) {
            const char *row = ls_row_at(&args->mask, token, 0, ls_wrap(stream, args->mask.ne[3]));
            f32v scores = v_splat(-INFINITY);
            ls_read_floats(&args->mask, NULL, row, cell, cells, (float *)&scores);
            const i32v visible = scores != -INFINITY;
            if (v_sum(visible)) {
                if (!has_keys) {
                    read_keys(&args->k, cell, cells, stream, keys);
                    has_keys = true;
                }
                scores += (f32v)((i32v)sum_heads(args, keys, token, stream) & visible);
            }
            ls_write_floats(&args->dst, ls_row_at(&args->dst, token, 0, stream), cell, cells, (const float *)&scores);
        }
    }
    return 0;
}

int LS_VARIANT(indexer)(const struct ls_indexer_args *args, const struct ls_launch_config *how) {
    const int64_t *ne = args->dst.ne;
    if (args->k.ne[0] > LARGEST_KEY) {
        return ls_reference_indexer(args, how);
    }
    return ls_pool_run(tile_task, args, how, ls_ceil_div(ne[0], LS_LANES) * ls_ceil_div(ne[1], TOKENS) * ne[3],
                       GRAIN_TERMS / (LS_LANES * ls_min(ne[1], TOKENS) * args->q.ne[1] * args->k.ne[0] + 1));
}
