/* The last kernel of a GEMM with split-K. It adds the terms that a tile's blocks left in scratch, and runs the
 * epilogue.
 * Split   a block for each 8 tokens of a tile, with its threads laid out as the GEMM's consumers are. */
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/tile_job.cuh"

/* Adds the terms in order. They are K slices, or else K blocks, which then have `scales`. */
DEVICE void add_terms(float (&total)[4], const float4 *first, int stride, int count, const char *scales,
                      int64_t scales_stride) {
    total[0] = total[1] = total[2] = total[3] = 0.0F;
#pragma unroll 1
    do {
        float4 terms[LS_SLICE_BLOCKS];
        float2 factors[LS_SLICE_BLOCKS];
#pragma unroll
        for (int i = 0; i < LS_SLICE_BLOCKS; i++) {
            terms[i] = i < count ? first[i * stride] : float4{};
            factors[i] = i < count && scales ? *reinterpret_cast<const float2 *>(scales + i * scales_stride)
                                             : float2{1.0F, 1.0F};
        }
        float sums[4];
#pragma unroll
        for (int n = 0; n < 4; n++) {
            sums[n] = scales ? 0.0F : total[n];
        }
#pragma unroll
        for (int i = 0; i < LS_SLICE_BLOCKS; i++) {
            sums[0] = fmaf(terms[i].x, fabsf(factors[i].x), sums[0]);
            sums[1] = fmaf(terms[i].y, fabsf(factors[i].y), sums[1]);
            sums[2] = fmaf(terms[i].z, fabsf(factors[i].x), sums[2]);
            sums[3] = fmaf(terms[i].w, fabsf(factors[i].y), sums[3]);
        }
#pragma unroll
        for (int n = 0; n < 4; n++) {
            total[n] = scales ? total[n] + sums[n] : sums[n];
        }
        first += LS_SLICE_BLOCKS * stride;
        scales += scales ? LS_SLICE_BLOCKS * scales_stride : 0;
        count -= LS_SLICE_BLOCKS;
    } while (count > 0);
}

static __global__ void split_k_reduce_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                                             const __grid_constant__ job_layout layout, bool warms_icache) {
    pdl_trigger();
    const int groups = args.tile.tokens / GROUP_TOKENS;
    const int group = static_cast<int>(blockIdx.x) & (groups - 1);
    const int threads = static_cast<int>(blockDim.x);
    const tile_job work(args, ctx, layout, blockIdx.x / groups * args.split_k);
    const warp_tile rows(args, layout.tiles, work.row_tile, args.tile.rows, warp_index());
    const header_layout headers{args};
    const int slot = work.expert_tile.first + group * GROUP_TOKENS + lane_index() % ROW_LANES * 2;
    const char *scales = ls_splits_k_slices(&args) ? ctx.scratch + headers.scale_at(0, slot) : nullptr;
    const float4 *terms = work.term_in_scratch(args, ctx, layout, 0) + group * threads + threadIdx.x;
    warm_icache_and_run(ctx, warms_icache, [&](bool real) {
        const int tokens = real ? work.expert_tile.count - group * GROUP_TOKENS : 0;
        const epilogue<4> results(args, ctx, rows, work.expert_tile.first + group * GROUP_TOKENS, tokens);
        const auto inputs = results.load();
        float total[4];
        add_terms(total, terms, groups * threads, tokens > 0 ? layout.split_k_terms : 0, scales,
                  headers.k_block_bytes());
        results.store(args.gate, total, inputs);
    });
}

int launch_split_k_reduce(const ls_matmul_args &args, const ls_launch_config *how) {
    const job_layout layout = lay_out_jobs(args);
    const grid_shape shape = {layout.jobs / args.split_k * (args.tile.tokens / GROUP_TOKENS),
                              args.tile.rows / WARP_TILE_ROWS * WARP};
    return launch<split_k_reduce_kernel>(how, shape, args, layout, uses_pdl(how));
}
