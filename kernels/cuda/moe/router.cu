/* router. The arithmetic is in kernels/numerics/router.h.
 * Split   a warp for each logit. Each block normalises its token's row for itself, and the token's first stores it.
 * Bound   by latency, so a warp loads its first weights before pdl_wait. */
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/dot.cuh"
#include "kernels/cuda/moe/router.cuh"

using reader = row_reader<row_kind<SHORT_RUNS, true>>;
constexpr int DEPTH = 16; /* loads of weights that a lane has in flight */
constexpr int BATCH = DEPTH * WARP * LS_DOT_RUN;
static_assert(reader::BATCH == LS_ROUTER_MAX_LENGTH && reader::BATCH % BATCH == 0, "a row is whole batches");

DEVICE void load_weights(const float *row, int first, int length, uint4 (&weights)[DEPTH]) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const int at = first + (i * WARP + lane_index()) * LS_DOT_RUN;
        weights[i] = {};
        load_if(at < length, row + at, weights[i]);
    }
}

/* With at most 128 registers, a block fits on an SM beside one of the GEMV. */
static __global__ void __launch_bounds__(ROW_THREADS, 2)
    norm_router_kernel(kernel_context ctx, const __grid_constant__ ls_router_args args, int token_blocks,
                       int unwritten_bytes) {
    __shared__ uint4 normed[LS_ROUTER_MAX_LENGTH / LS_DOT_RUN];
    pdl_trigger();
    const ls_dot_args &product = args.product;
    const int token = blockIdx.x / token_blocks;
    const int expert = blockIdx.x % token_blocks * ROW_WARPS + warp_index();
    const int length = static_cast<int>(product.a.ne[0]);
    const int own_length = expert < product.a.ne[1] ? length : 0;
    const float *row = reinterpret_cast<const float *>(product.a.data) + expert * length;
    const float *x = reinterpret_cast<const float *>(args.norm.rows.x.data) + token * length;
    float *dst = reinterpret_cast<float *>(args.norm.dst.data) + token * length;
    float *logit = reinterpret_cast<float *>(product.dst.data) + token * product.a.ne[1] + expert;
    uint4 weights[DEPTH];
    load_weights(row, 0, own_length, weights);
    for (int at = BATCH + lane_index() * WARP; at < own_length; at += WARP * WARP) {
        prefetch_l2(row + at);
    }
    prefetch_gain(args.norm.rows);
    warm_icache_and_run(ctx, true, [&](bool real) {
        const int count = real ? length : 0;
        reader(args.norm.rows, x, count).for_each_run(count, [&](int first, const float(&y)[LS_NORM_RUN]) {
#pragma unroll
            for (int i = 0; i < LS_NORM_RUN; i += LS_DOT_RUN) { /* a GPU's own NaN is the canonical one */
                const uint4 four = {ls_bits(y[i]), ls_bits(y[i + 1]), ls_bits(y[i + 2]), ls_bits(y[i + 3])};
                normed[(first + i) / LS_DOT_RUN] = four;
                store_if(first < count && expert < ROW_WARPS, dst + first + i, four);
            }
        });
#pragma unroll 1
        for (int at = (blockIdx.x * ROW_THREADS + threadIdx.x) * LS_VEC16; real && at < unwritten_bytes;
             at += gridDim.x * ROW_THREADS * LS_VEC16) {
            store_if(true, ctx.scratch + at, uint4{UNWRITTEN, UNWRITTEN, UNWRITTEN, UNWRITTEN});
        }
        __syncthreads();
        float sum = 0.0F;
#pragma unroll 1
        for (int first = 0;; load_weights(row, first, own_length, weights)) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                const uint4 run = normed[first / LS_DOT_RUN + i * WARP + lane_index()];
                sum = add_run(reinterpret_cast<const float4 &>(weights[i]), reinterpret_cast<const float4 &>(run), sum);
            }
            first += BATCH;
            if (first >= count) {
                break;
            }
        }
        store_if(real && own_length && lane_index() == 0, logit, add_lanes<WARP>(sum) + 0.0F);
    });
}

int launch_router(const ls_router_args &args, int64_t unwritten_bytes, const ls_launch_config *how) {
    const int token_blocks = static_cast<int>(ls_ceil_div(args.product.a.ne[1], ROW_WARPS));
    return launch<norm_router_kernel>(how, {ls_rows(&args.norm.dst) * token_blocks, ROW_THREADS}, args, token_blocks,
                                      static_cast<int>(unwritten_bytes));
}

int ls_cuda_router(const ls_router_args *args, const ls_launch_config *how) {
    return launch_router(*args, 0, how);
}
