/* The GEMV: matmul for up to 16 tokens on every card, with mma.sync. It is warp-specialized.
 * Split   a block takes warp tiles of 16 weight rows from one matrix. A stage of its pipeline holds up to 20 K blocks of
 *         each row. A pass takes the same K blocks of a run of tiles, so a consumer keeps its activations in registers,
 *         and only the weights move.
 * Bound   by memory, or by the instructions of each stage when a weight has fewer than 4 bits.
 *
 *   producer warps       one stage, 16 rows by 16 K blocks        consumer warps, one for each K block
 *                       +---------+---------+-----+----------+
 *   TMA, cp.async ----> | block 0 | block 1 | ... | block 15 | -> dequantize, mma.sync  <-- activations, once a pass
 *   or plain loads      +---------+---------+-----+----------+         |
 *                                                                      v  the blocks' values, through the stage
 *                                                                 adder warps: add the blocks in order, and store
 *
 * The producers fill the pipeline before pdl_wait. */
#ifndef LS_CUDA_GEMM_GEMV_CUH
#define LS_CUDA_GEMM_GEMV_CUH

#include "kernels/cuda/gemm/gemv_adder.cuh"
#include "kernels/cuda/gemm/gemv_consumer.cuh"
#include "kernels/cuda/gemm/gemv_producer.cuh"

template <int TYPE_GROUP, int TOKENS>
static __global__ void __maxnreg__(ls_gemv_registers(TYPE_GROUP, TOKENS, CODE_TABLE))
    gemv_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                const __grid_constant__ gemv_grid grid) {
    __shared__ gemv_static_shared shared;
    static_assert(sizeof shared <= LS_GEMV_STATIC_SHARED, "the plan leaves this much");
    const ls_gemv_block &block = args.gemv.block;
    const bool is_dense = args.dispatch == LS_DENSE;
    if (is_dense) {
        pdl_trigger();
    }
    const int warp = warp_index();
    /* The addresses go through a shuffle, or ptxas would compute them again for each stage. */
    const gemv_ring ring = {block, __shfl_sync(ALL_LANES, shared_address(&shared), 0),
                            __shfl_sync(ALL_LANES, shared_address(gemv_stages), 0)};
    /* A barrier takes some 50 cycles to make, so the warps share that. */
#pragma unroll 1
    for (int stage = warp; stage < block.stages; stage += block.warps) {
        ring.make_barriers(stage, half_stage::arrivals(args.gemv.loader));
    }
    if (threadIdx.x == blockDim.x - 1) {
        mbarrier_init(ring.started(), block.consumers * WARP);
    }
    load_codebook<TYPE_GROUP>(args, gemv_stages + block.codebook_at);
    gemv_job job(args, grid);
    if (!args.weights_prefetchable || gemv_job::has_late_expert(args)) {
        pdl_wait(ctx);
    }
    if (!is_dense) {
        job.find_expert(args, ctx, grid);
    }
    __syncthreads();
    if (warp < block.consumers) {
        gemv_consumer<TYPE_GROUP, TOKENS>{args, ctx, grid, job, warp, ring}.run();
    } else if (const int adder = warp - block.consumers - block.producers; adder < 0) {
        fence_async_proxy(); /* shows the barriers to TMA */
        gemv_producer{args, grid, job, warp - block.consumers, ring}.run();
    } else {
        constexpr int GAIN_STEP = L2_FETCH / sizeof(float);
        /* The gain is a weight, so it would come from DRAM without this. */
#pragma unroll 1
        for (int i = lane_index() * GAIN_STEP; args.gemv.converts && args.activations.gain && i < args.k;
             i += WARP * GAIN_STEP) {
            prefetch_l2(args.activations.gain + i);
        }
        __syncwarp();
        pdl_wait(ctx);
        /* A routed product triggers only now, so that later products can prefetch the ids. */
        if (!is_dense) {
            pdl_trigger();
        }
        gemv_adder<groups_of(TOKENS)>{args, ctx, grid, job, adder, ring}.run();
    }
}

template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_gemv_plan &plan = args.gemv;
    const ls_view &x = args.activations.x;
    gemv_grid grid = {};
    for (int part = 0; part < LS_MATMUL_PARTS; part++) {
        const int blocks = plan.part_blocks[part];
        const int tiles = blocks ? ls_matmul_row_tiles(&args, part) : 0;
        const bool has_results = part < ls_matmul_outputs(&args);
        grid.parts[part] = {has_results ? grid.blocks : INT32_MAX, blocks, blocks ? tiles / blocks : 0,
                            blocks ? tiles % blocks : 0, ls_k_block_bytes(args.parts[part].type)};
        grid.blocks += blocks;
    }
    const int64_t blocks = int64_t{grid.blocks} * args.expert_tiles;
    if (blocks < 1) {
        return cudaErrorInvalidValue;
    }
    grid.k_blocks = ls_matmul_k_blocks(args.k);
    grid.short_k_block = args.k / LS_K_BLOCK;
    grid.top_k = static_cast<int>(args.experts.ne[0]);
    grid.choice_step = x.ne[1] > 1 ? x.nb[1] : 0;
    for (int part = 0; part < args.ahead_count; part++) {
        grid.ahead_end = ls_max(grid.ahead_end, args.ahead[part].size);
    }
    const grid_shape shape = {blocks, plan.block.warps * WARP, plan.block.bytes};
    if constexpr (TYPE_GROUP == LS_TYPE_GROUP_TERNARY) {
        if (plan.block.instance == 1) {
            return launch<gemv_kernel<TYPE_GROUP, 1>>(how, shape, args, grid);
        }
    }
    return plan.block.instance == GROUP_TOKENS
               ? launch<gemv_kernel<TYPE_GROUP, GROUP_TOKENS>>(how, shape, args, grid)
               : launch<gemv_kernel<TYPE_GROUP, 2 * GROUP_TOKENS>>(how, shape, args, grid);
}

#endif
