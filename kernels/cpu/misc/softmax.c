/* softmax. A row of the result holds its logits, and then its weights. */
#include "kernels/cpu/misc/floats.h"

/* A weight's 40 bits are summed in two halves. */
enum { GRAIN_ELEMENTS = 8192, HALF_BITS = 20, CHUNK = 1 << (30 - HALF_BITS) };

static float store_logits(const struct ls_softmax_args *args, const struct ls_softmax_row *row, int64_t first,
                          int64_t count, float peak) {
    static const float no_mask[CHUNK];
    _Alignas(64) float room[CHUNK];
    const float *mask = row->mask ? ls_read_floats(&args->mask, NULL, row->mask, first, count, room) : no_mask;
    const float *x = row->x + first;
    float *logits = row->dst + first;
    const float scale = args->scale;
    const float slope = row->slope;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < count; i++) {
        const float biased = fmaf(x[i], scale, mask[i] * slope);
        const float logit = mask[i] == -INFINITY ? -INFINITY : biased < INFINITY ? biased : INFINITY;
        logits[i] = logit;
        peak = logit > peak ? logit : peak;
    }
    return peak;
}

/* A masked logit is kept from ls_exp, which would pass through subnormals, at which some processors are slow. */
static int64_t store_weights(float *logits, int64_t count, float peak) {
    int32_t high = 0;
    int32_t low = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint32_t kept = -(uint32_t)(logits[i] != -INFINITY);
        logits[i] = ls_from_bits(ls_bits(ls_exp(ls_from_bits(ls_bits(logits[i] - peak) & kept))) & kept);
    }
    for (int64_t i = 0; i < count; i++) {
        const float scaled = logits[i] * (1 << HALF_BITS);
        high += (int32_t)scaled;
        low += (int32_t)((scaled - truncf(scaled)) * (1 << HALF_BITS));
    }
    return ((int64_t)high << HALF_BITS) + low;
}

static int softmax_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_softmax_args *args = opaque;
    const int64_t length = args->x.ne[0];
    for (int64_t number = first; number < end; number++) {
        const struct ls_softmax_row row = ls_softmax_row_at(args, number);
        float peak = ls_softmax_peak(-INFINITY, row.sink);
        for (int64_t i = 0; i < length; i += CHUNK) {
            peak = store_logits(args, &row, i, ls_min(length - i, CHUNK), peak);
        }
        int64_t units = ls_softmax_units(row.sink, peak);
        for (int64_t i = 0; i < length && peak < INFINITY; i += CHUNK) {
            units += store_weights(row.dst + i, ls_min(length - i, CHUNK), peak);
        }
        const float total = (float)units * 0x1p-40F;
        const float otherwise = peak < INFINITY ? 0.0F : ls_nan();
        for (int64_t i = 0; i < length; i++) {
            row.dst[i] = units ? row.dst[i] / total : otherwise;
        }
    }
    return 0;
}

int LS_VARIANT(softmax)(const struct ls_softmax_args *args, const struct ls_launch_config *how) {
    return ls_pool_run(softmax_task, args, how, ls_rows(&args->x), GRAIN_ELEMENTS / args->x.ne[0]);
}
