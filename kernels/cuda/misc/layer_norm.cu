/* layer_norm. The arithmetic is in kernels/numerics/reduce.h.
 * Split   a warp for each row, which it holds in registers.
 * Bound   by memory. */
#include "kernels/cuda/common/lanes.cuh"

constexpr int WARPS = 4;

template <int WIDTH> struct alignas(WIDTH * sizeof(float)) run { float values[WIDTH]; };

/* A thread has LOADS runs of WIDTH neighbouring elements, a warp's width of runs apart. So with 512 lanes, each thread
 * has four neighbouring lanes in each of four groups. Elements past the end of the row must be zeros. */
template <int WIDTH, int LOADS, typename Take> DEVICE float sum_row(const run<WIDTH> (&x)[LOADS], Take take) {
    constexpr int GROUPS = (WIDTH == 1 ? LS_REDUCE_FEW_LANES : LS_REDUCE_MANY_LANES) / (WARP * WIDTH);
    float groups[GROUPS];
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        float lanes[WIDTH] = {};
#pragma unroll
        for (int load = group; load < LOADS; load += GROUPS) {
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                lanes[i] = take(lanes[i], x[load].values[i]);
            }
        }
        if constexpr (WIDTH > 1) {
            lanes[0] = (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
        }
        groups[group] = add_lanes<WARP>(lanes[0]);
    }
    if constexpr (GROUPS > 1) {
        groups[0] = (groups[0] + groups[1]) + (groups[2] + groups[3]);
    }
    return groups[0];
}

/* No NaN needs replacing, since a GPU's own NaN is the canonical one. */
template <int WIDTH, int LOADS>
static __global__ void __launch_bounds__(WARPS *WARP)
    layer_norm_kernel(kernel_context ctx, const __grid_constant__ ls_layer_norm_args args) {
    using floats = run<WIDTH>;
    pdl_trigger();
    const int64_t row = int64_t{blockIdx.x} * WARPS + warp_index();
    const int mine = lane_index() * WIDTH;
    const int64_t first = row * args.length + mine;
    const int left = row < args.rows ? args.length - mine : 0;
    const auto exists = [&](int load) { return load * WARP * WIDTH < left; };
    const auto read = [&](const float *from, int load) {
        return exists(load) ? reinterpret_cast<const floats *>(from)[load * WARP] : floats{};
    };
    const auto write = [&](float *to, const floats(&runs)[LOADS]) {
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            if (exists(load)) {
                reinterpret_cast<floats *>(to + first)[load * WARP] = runs[load];
            }
        }
    };
    floats x[LOADS];
    const auto update = [&](auto function) {
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
#pragma unroll
            for (int i = 0; i < WIDTH; i++) {
                x[load].values[i] = function(x[load].values[i], load, i);
            }
        }
    };
    const auto read_row = [&](const float *from, floats(&runs)[LOADS]) {
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            runs[load] = read(from, load);
        }
    };
    pdl_wait(ctx);
    floats other[LOADS];
    read_row(args.x + first, x);
    if (args.addend) {
        read_row(args.addend + first, other);
        update([&](float value, int load, int i) { return value + other[load].values[i]; });
        write(args.sum, x);
    }
    read_row(args.gain + mine, other);
    const float mean = sum_row(x, [](float sum, float value) { return sum + value; }) / static_cast<float>(args.length);
    update([&](float value, int load, int) { return exists(load) ? value - mean : 0.0F; });
    const float squares = sum_row(x, [](float sum, float value) { return fmaf(value, value, sum); });
    const float factor = ls_norm_factor(squares, args.length, args.eps);
    update([&](float value, int load, int i) { return value * factor * other[load].values[i]; });
    read_row(args.bias + mine, other);
    update([&](float value, int load, int i) { return value + other[load].values[i]; });
    write(args.dst, x);
}

int ls_cuda_layer_norm(const ls_layer_norm_args *args, const ls_launch_config *how) {
    constexpr int RUN = LS_LAYER_NORM_RUN;
    constexpr int USUAL_LENGTH = 1280; /* most encoders are no wider, and it takes far fewer registers */
    const grid_shape shape = {ls_ceil_div(args->rows, WARPS), WARPS * WARP};
    if (ls_lanes_for(args->length) == LS_REDUCE_FEW_LANES) {
        return launch<layer_norm_kernel<1, LS_REDUCE_MANY_LANES / WARP>>(how, shape, *args);
    }
    return args->length <= USUAL_LENGTH
               ? launch<layer_norm_kernel<RUN, USUAL_LENGTH / (WARP * RUN)>>(how, shape, *args)
               : launch<layer_norm_kernel<RUN, LS_LAYER_NORM_MAX_LENGTH / (WARP * RUN)>>(how, shape, *args);
}
