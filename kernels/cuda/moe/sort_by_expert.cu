/* The first kernel of a sorted product: a counting sort of its columns by expert.
 * Split   one block. The order of an expert's columns varies from run to run, and no result depends on it.
 * Gives   the routes, from places to columns, and the cohorts. */
#include "kernels/cuda/gemm/matmul.cuh"

#include <cub/block/block_scan.cuh>

constexpr int THREADS = 1024;

/* Calls visit(column, expert) for this thread's columns. Their ids travel in batches. */
template <typename Visitor> DEVICE void for_each_column(const ls_matmul_args &args, Visitor visit) {
    constexpr int BATCH = 4;
#pragma unroll 1
    for (int first = static_cast<int>(threadIdx.x); first < args.tokens; first += BATCH * THREADS) {
        int experts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const unsigned column = min(first + i * THREADS, args.tokens - 1);
            const unsigned slots = static_cast<unsigned>(args.experts.ne[0]);
            experts[i] = args.experts.ids ? *ls_id_at(&args.experts, column % slots, column / slots)
                                          : locate_column(args, column).expert;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * THREADS < args.tokens) {
                visit(first + i * THREADS, ls_is_expert(&args.experts, experts[i]) ? experts[i] : 0);
            }
        }
    }
}

static __global__ void __launch_bounds__(THREADS)
    routing_kernel(ticket job, const __grid_constant__ ls_matmul_args args) {
    using scan = cub::BlockScan<int64_t, THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ scan::TempStorage storage;
    __shared__ int next[LS_MOST_EXPERTS]; /* an expert's count, then its next place */
    ls_cohort *cohorts = reinterpret_cast<ls_cohort *>(job.scratch + args.cohorts_at);
    int32_t *routes = reinterpret_cast<int32_t *>(job.scratch + args.routes_at);
    const int thread = static_cast<int>(threadIdx.x);
    const int tokens = args.tile.tokens;
    admit_next_kernel();
    for (int expert = thread; expert < LS_MOST_EXPERTS; expert += THREADS) {
        next[expert] = 0;
    }
    __syncthreads();
    await_earlier_kernels(job);
    for (int place = thread; place < args.routes; place += THREADS) {
        routes[place] = -1;
    }
    for_each_column(args, [&](int, int expert) { atomicAdd(&next[expert], 1); });
    __syncthreads();
    int64_t mine = 0; /* cohorts in the high word, places in the low */
#pragma unroll 1
    for (int expert = thread; expert < ls_expert_count(&args.experts); expert += THREADS) {
        mine += static_cast<int64_t>((next[expert] + tokens - 1) / tokens) << 32 |
                ls_round_up(next[expert], LS_RUN_ALIGNMENT);
    }
    int64_t before = 0;
    int64_t all = 0;
    scan(storage).ExclusiveSum(mine, before, all);
    ls_cohort *cohort = cohorts + (before >> 32);
    int place = static_cast<int>(before);
#pragma unroll 1
    for (int expert = thread; expert < ls_expert_count(&args.experts); expert += THREADS) {
        const int count = next[expert];
#pragma unroll 1
        for (int done = 0; done < count; done += tokens) {
            *cohort++ = {expert, place + done, min(count - done, tokens), 0};
        }
        next[expert] = place;
        place += static_cast<int>(ls_round_up(count, LS_RUN_ALIGNMENT));
    }
    for (int number = static_cast<int>(all >> 32) + thread; number < args.cohorts; number += THREADS) {
        cohorts[number] = {};
    }
    __syncthreads();
    for_each_column(args, [&](int column, int expert) { routes[atomicAdd(&next[expert], 1)] = column; });
}

int launch_routing(const ls_matmul_args &args, const ls_launch *how) {
    return launch<routing_kernel>(how, {1, THREADS}, args);
}
