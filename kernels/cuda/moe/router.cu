/* router. The arithmetic is in kernels/numerics/router.h.
 * Split   a warp for each logit. Each block normalises its token's row for itself, and the token's first stores it.
 * Bound   by latency, so a warp loads its first weights before pdl_wait. */
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/dot.cuh"
#include "kernels/cuda/moe/router.cuh"

constexpr int RUNS = LS_ROUTER_MAX_LENGTH / (ROW_THREADS * LS_NORM_RUN); /* of a thread */
constexpr int DEPTH = 16; /* loads of weights that a lane has in flight */
constexpr int BATCH = DEPTH * WARP * LS_DOT_RUN;
static_assert(LS_ROUTER_MAX_LENGTH % BATCH == 0 && RUNS * ROW_THREADS <= LS_NORM_LANES, "a run is a lane of the norm");

DEVICE void load_weights(const float *row, int first, int length, uint4 (&weights)[DEPTH]) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const int at = first + (i * WARP + lane_index()) * LS_DOT_RUN;
        weights[i] = {};
        load_if(at < length, row + at, weights[i]);
    }
}

DEVICE int first_of_run(int run) {
    return (run * ROW_THREADS + opaque(static_cast<int>(threadIdx.x))) * LS_NORM_RUN;
}

/* Leaves the normed row in shared memory, with zeros after it. With `stores` it also goes to the result. */
DEVICE void normalise(const ls_norm_args &norm, const router_extras &extras, int token, int length, bool stores,
                      float *normed) {
    __shared__ float warp_sums[RUNS * ROW_WARPS];
    const int at = opaque(token * static_cast<int>(norm.dst.ne[0]));
    run_of_floats x[RUNS], addends[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        load_run<true>(reinterpret_cast<const float *>(norm.rows.x.data) + at, first_of_run(run), length, 0.0F, x[run]);
        load_run<true>(extras.addend + at, first_of_run(run), extras.addend ? length : 0, -0.0F, addends[run]);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            x[run][i] += addends[run][i];
        }
        store_run(stores && extras.addend && first_of_run(run) < length, extras.sums + at + first_of_run(run), x[run]);
        const float squares = add_lanes<WARP>(ls_run_squares(x[run]));
        store_shared_if(lane_index() == 0, shared_address(warp_sums + run * ROW_WARPS + threadIdx.x / WARP), squares);
    }
    __syncthreads();
    run_of_floats gains[RUNS];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        load_run<true>(norm.rows.gain, first_of_run(run), length, 0.0F, gains[run]);
    }
    const float squares = add_lanes<RUNS * ROW_WARPS>(warp_sums[lane_index() % (RUNS * ROW_WARPS)]);
    const float factor = ls_norm_factor(length ? squares : 1.0F, norm.dst.ne[0], norm.rows.eps);
#pragma unroll
    for (int run = 0; run < RUNS; run++) { /* a GPU's own NaN is the canonical one */
        const int first = first_of_run(run);
        float(&y)[LS_NORM_RUN] = x[run];
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            y[i] = y[i] * (first < length ? factor : 0.0F) * gains[run][i];
        }
        reinterpret_cast<float4 *>(normed + first)[0] = {y[0], y[1], y[2], y[3]};
        reinterpret_cast<float4 *>(normed + first)[1] = {y[4], y[5], y[6], y[7]};
        store_run(stores && first < length, reinterpret_cast<float *>(norm.dst.data) + at + first, y);
    }
}

/* With at most 112 registers, a block fits on an SM beside one of the GEMV. */
static __global__ void __maxnreg__(112)
    norm_router_kernel(kernel_context ctx, const __grid_constant__ ls_router_args args,
                       const __grid_constant__ router_extras extras, int token_blocks) {
    __shared__ float4 normed[LS_ROUTER_MAX_LENGTH / LS_DOT_RUN];
    pdl_trigger();
    const ls_dot_args &product = args.product;
    const int token = blockIdx.x / token_blocks;
    const int expert = blockIdx.x % token_blocks * ROW_WARPS + warp_index();
    const int length = static_cast<int>(product.a.ne[0]);
    const int own_length = expert < product.a.ne[1] ? length : 0;
    const float *row = reinterpret_cast<const float *>(product.a.data) + expert * length;
    uint4 weights[DEPTH];
    load_weights(row, 0, own_length, weights);
    for (int at = BATCH; at < own_length; at += WARP * L2_FETCH / sizeof(float)) {
        const int own = at + lane_index() * L2_FETCH / sizeof(float);
        prefetch_l2_if(own < own_length, row + own);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) { /* the gain is constant, so L1 may keep it */
        prefetch_l1(args.norm.rows.gain + min(first_of_run(run), length - 1));
    }
    warm_icache_and_run(ctx, true, [&](bool real) {
        const int count = real ? length : 0;
        normalise(args.norm, extras, token, count, expert < ROW_WARPS, &normed[0].x);
#pragma unroll 1
        for (int first = 0; real && first < extras.unwritten_bytes; first += gridDim.x * ROW_THREADS * LS_VEC16) {
            const int at = first + (blockIdx.x * ROW_THREADS + threadIdx.x) * LS_VEC16;
            store_if(at < extras.unwritten_bytes, ctx.scratch + at, uint4{UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN});
        }
        __syncthreads();
        float sum = 0.0F;
#pragma unroll 1
        for (int first = 0;; load_weights(row, first, own_length, weights)) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                sum = add_run(reinterpret_cast<const float4 &>(weights[i]),
                              normed[first / LS_DOT_RUN + i * WARP + lane_index()], sum);
            }
            first += BATCH;
            if (first >= count) {
                break;
            }
        }
        store_if(real && own_length && lane_index() == 0,
                 reinterpret_cast<float *>(product.dst.data) + token * product.a.ne[1] + expert,
                 add_lanes<WARP>(sum) + 0.0F);
    });
}

int launch_router(const ls_router_args &args, router_extras extras, const ls_launch_config *how) {
    const int token_blocks = static_cast<int>(ls_ceil_div(args.product.a.ne[1], ROW_WARPS));
    return launch<norm_router_kernel>(how, {ls_rows(&args.norm.dst) * token_blocks, ROW_THREADS}, args, extras,
                                      token_blocks);
}

int ls_cuda_router(const ls_router_args *args, const ls_launch_config *how) {
    return launch_router(*args, {}, how);
}
