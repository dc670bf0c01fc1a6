/* convolve. A lane of a vector is a channel, so the inputs of a few channels are transposed first. */
#include "kernels/cpu/misc/transpose.h"
#include "kernels/cpu/reference/reference.h"

enum { GRAIN_ELEMENTS = 8192, TOKENS = 64, MOST_TAPS = 64 };

static int channels_task(const void *opaque, const struct ls_launch_config *how, int64_t first, int64_t end) {
    (void)how;
    const struct ls_convolve_args *args = opaque;
    const int64_t tap_count = args->taps.ne[0];
    f32v taps[MOST_TAPS];
    f32v x[TOKENS + MOST_TAPS];
    for (int64_t number = first; number < end; number++) {
        int64_t sequence = number;
        const int64_t channel = ls_peel(&sequence, ls_ceil_div(args->dst.ne[0], LS_LANES)) * LS_LANES;
        const int channels = (int)ls_min(args->dst.ne[0] - channel, LS_LANES);
        load_lanes(ls_row_at(&args->taps, channel, 0, 0), args->taps.nb[0], args->taps.nb[1], channels, tap_count,
                   taps);
        for (int64_t token = 0; token < args->dst.ne[1]; token += TOKENS) {
            const int64_t count = ls_min(args->dst.ne[1] - token, TOKENS);
            load_lanes((const char *)ls_float_at(&args->x, token, channel, sequence, 0), args->x.nb[0], args->x.nb[1],
                       channels, count + tap_count - 1, x);
            for (int64_t t = 0; t < count; t++) {
                f32v sum = {0};
                for (int64_t i = 0; i < tap_count; i++) {
                    sum = v_fma(x[t + i], taps[i], sum);
                }
                x[t] = sum;
            }
            store_lanes((char *)ls_float_at(&args->dst, channel, token, sequence, 0), args->dst.nb[1], args->dst.nb[0],
                        channels, count, x);
        }
    }
    return 0;
}

int LS_VARIANT(convolve)(const struct ls_convolve_args *args, const struct ls_launch_config *how) {
    if (args->taps.ne[0] > MOST_TAPS) {
        return ls_reference_convolve(args, how);
    }
    /* Threads that wrote to one cache line would take it from each other at every token. */
    const int64_t grain = ls_max(GRAIN_ELEMENTS / (args->dst.ne[1] + args->taps.ne[0]), 128) / LS_LANES;
    return ls_pool_run(channels_task, args, how, ls_ceil_div(args->dst.ne[0], LS_LANES) * args->dst.ne[2], grain);
}
