/* The last kernel of a GEMM with split-K. It adds the K slices that a tile's blocks left in scratch, and runs the
 * epilogue.
 * Split   a block for each 8 tokens of a tile, with its threads laid out as the GEMM's consumers are. */
#include "kernels/cuda/gemm/tile_job.cuh"

/* Adds the sums of the K slices in order, from zero. */
DEVICE void add_k_slices(float (&total)[4], const float4 *first, int stride, int k_slices) {
    constexpr int BATCH = 8;
    total[0] = total[1] = total[2] = total[3] = 0.0F;
#pragma unroll 1
    do {
        float4 all[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            all[i] = i < k_slices ? first[i * stride] : float4{};
        }
#pragma unroll
        for (const float4 &k_slice : all) {
            total[0] += k_slice.x;
            total[1] += k_slice.y;
            total[2] += k_slice.z;
            total[3] += k_slice.w;
        }
        first += BATCH * stride;
        k_slices -= BATCH;
    } while (k_slices > 0);
}

static __global__ void split_k_reduce_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                                             const __grid_constant__ job_layout layout, bool warms_icache) {
    pdl_trigger();
    const int groups = args.tile.tokens / GROUP_TOKENS;
    const int group = static_cast<int>(blockIdx.x) & (groups - 1);
    const int threads = static_cast<int>(blockDim.x);
    const tile_job work(args, ctx, layout, blockIdx.x / groups * args.split_k);
    const warp_tile rows(args, layout.tiles, work.row_tile, args.tile.rows, warp_index());
    const float4 *k_slices = work.acc_in_scratch(args, ctx, layout) + group * threads;
    warm_icache_and_run(ctx, warms_icache, [&](bool real) {
        const epilogue<4> results(args, ctx, rows, work.expert_tile.first + group * GROUP_TOKENS,
                                  real ? work.expert_tile.count - group * GROUP_TOKENS : 0);
        const auto inputs = results.load();
        float total[4];
        add_k_slices(total, k_slices, groups * threads, real ? layout.k_slices : 0);
        results.store(args.gate, total, inputs);
    });
}

int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how) {
    const job_layout layout = lay_out_jobs(args, 1);
    const grid_shape shape = {layout.jobs / args.split_k * (args.tile.tokens / GROUP_TOKENS),
                              args.tile.rows / WARP_TILE_ROWS * WARP};
    return launch<split_k_reduce_kernel>(how, shape, args, layout, uses_pdl(how));
}
