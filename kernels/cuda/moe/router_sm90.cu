/* router. The arithmetic is in kernels/numerics/router.h.
 * Split   a cluster for each token. Each block normalises the row for itself, and each warp takes an expert at a time.
 *         The logits go to the shared memory of the first block, which routes. The last block stores the rows.
 * Bound   by latency, so a warp loads its first weights before pdl_wait. */
#include "kernels/cuda/common/rows.cuh"
#include "kernels/cuda/gemm/dot.cuh"
#include "kernels/cuda/moe/router.cuh"

constexpr int CLUSTER = 8;
constexpr int RUNS = LS_ROUTER_MAX_LENGTH / (ROW_THREADS * LS_NORM_RUN);
constexpr int DEPTH = 16; /* loads of weights that a lane has in flight */
constexpr int BATCH = DEPTH * WARP * LS_DOT_RUN;
static_assert(LS_ROUTER_MAX_LENGTH % BATCH == 0, "the row in shared memory is whole batches");

DEVICE int first_of_run(int run) {
    return (run * ROW_THREADS + static_cast<int>(threadIdx.x)) * LS_NORM_RUN;
}

DEVICE void load_weights(const ls_router_args &args, int expert, int first, uint4 (&weights)[DEPTH]) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
        const int at = first + (i * WARP + lane_index()) * LS_DOT_RUN;
        weights[i] = {};
        load_if(expert < args.route.experts && at < args.length, args.matrix + expert * args.length + at, weights[i]);
    }
}

/* Leaves the token's sum and its norm in shared memory, with zeros after `length`. */
DEVICE void normalise(const ls_router_args &args, int start, int length, float *sums, float *normed) {
    __shared__ float warp_sums[RUNS * ROW_WARPS];
    float x[RUNS][LS_NORM_RUN], addend[RUNS][LS_NORM_RUN];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
        load_run<true>(args.x + start, first_of_run(run), length, 0.0F, x[run]);
        load_run<true>(args.addend + start, first_of_run(run), args.addend ? length : 0, -0.0F, addend[run]);
    }
    float gain[RUNS][LS_NORM_RUN];
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
#pragma unroll
        for (int i = 0; i < LS_NORM_RUN; i++) {
            sums[first_of_run(run) + i] = x[run][i] += addend[run][i];
        }
        load_run<true>(args.gain, first_of_run(run), args.length, 0.0F, gain[run]);
        const float squares = add_lanes<WARP>(ls_run_squares(x[run]));
        if (lane_index() == 0) {
            warp_sums[run * ROW_WARPS + threadIdx.x / WARP] = squares;
        }
    }
    __syncthreads();
    const float squares = add_lanes<RUNS * ROW_WARPS>(warp_sums[lane_index() % (RUNS * ROW_WARPS)]);
    const float factor = ls_norm_factor(length ? squares : 1.0F, args.length, args.eps);
#pragma unroll
    for (int i = 0; i < RUNS * LS_NORM_RUN; i++) {
        const int run = i / LS_NORM_RUN;
        normed[first_of_run(run) + i % LS_NORM_RUN] =
            first_of_run(run) < length ? x[run][i % LS_NORM_RUN] * factor * gain[run][i % LS_NORM_RUN] : 0.0F;
    }
    __syncthreads();
}

DEVICE void store_row(float *to, const float *row, int length) {
#pragma unroll
    for (int i = 0; i < LS_ROUTER_MAX_LENGTH / 4; i += ROW_THREADS) { /* a GPU's own NaN is the canonical one */
        const int at = (i + static_cast<int>(threadIdx.x)) * 4;
        store_if(at < length, to + at, *reinterpret_cast<const uint4 *>(row + at));
    }
}

/* With at most 128 registers, a block fits on an SM beside one of the GEMV. The first pass always runs, since its
 * barrier shows that the first block has started. */
static __global__ void __launch_bounds__(ROW_THREADS, 2)
    norm_route_kernel(kernel_context ctx, const __grid_constant__ ls_router_args args) {
    __shared__ alignas(16) float sums[LS_ROUTER_MAX_LENGTH], normed[LS_ROUTER_MAX_LENGTH];
    __shared__ float logits[LS_ROUTER_MOST_EXPERTS];
    pdl_trigger();
    const int token = blockIdx.x / CLUSTER;
    const int rank = blockIdx.x % CLUSTER;
    const int first_expert = warp_index() * CLUSTER + rank;
    uint4 weights[DEPTH];
    load_weights(args, first_expert, 0, weights);
    for (int expert = first_expert; expert < args.route.experts; expert += ROW_WARPS * CLUSTER) {
        for (int at = lane_index() * WARP; at < args.length; at += WARP * WARP) {
            prefetch_l2(args.matrix + expert * args.length + at);
        }
    }
    const float *added = args.route.offsets ? args.route.offsets : args.route.preferences;
    if (added && static_cast<int>(threadIdx.x) < args.route.experts) {
        prefetch_l2(added + threadIdx.x);
    }
    float *first_logits = static_cast<float *>(__cluster_map_shared_rank(logits, 0));
    warm_icache_and_run(ctx, true, [&](bool real) {
        normalise(args, token * args.length, real ? args.length : 0, sums, normed);
        float sum = 0.0F;
#pragma unroll 1
        for (int expert = first_expert, first = 0;; load_weights(args, expert, first, weights)) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                sum = add_run(reinterpret_cast<const float4 &>(weights[i]),
                              reinterpret_cast<const float4 *>(normed + first)[i * WARP + lane_index()], sum);
            }
            first += BATCH;
            if (!real || first >= args.length) {
                const float logit = add_lanes<WARP>(sum) + 0.0F;
                if (real && lane_index() == 0 && expert < args.route.experts) {
                    first_logits[expert] = logit;
                }
                sum = 0.0F;
                first = 0;
                expert += ROW_WARPS * CLUSTER;
            }
            if (!real || expert >= args.route.experts) {
                break;
            }
        }
        __cluster_barrier_arrive();
        __cluster_barrier_wait();
        if (rank == CLUSTER - 1) {
            store_row(args.sum + token * args.length, sums, real && args.sum ? args.length : 0);
            store_row(args.normed + token * args.length, normed, real ? args.length : 0);
        } else if (rank == 0 && threadIdx.x < WARP) {
            constexpr int SLOTS = LS_ROUTER_MOST_EXPERTS / WARP;
            ls_route_share own;
            ls_route_score(&args.route, real ? logits : nullptr, SLOTS, lane_index(), &own);
            ls_route_choose(&args.route, real ? token : -1, SLOTS, lane_index(), &own);
        }
    });
}

int launch_router_sm90(const ls_router_args &args, const ls_launch_config *how) {
    return launch<norm_route_kernel>(how, {args.route.tokens * CLUSTER, ROW_THREADS, 0, CLUSTER}, args);
}
