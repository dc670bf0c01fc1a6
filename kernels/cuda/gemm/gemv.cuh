/* The GEMV: matmul for up to 16 tokens on every card, with mma.sync. It is persistent and warp-specialized.
 * Split   a block takes warp tiles of 16 weight rows, in runs that share their activations. A stage of its pipeline
 *         holds up to 8 K blocks of each row. A pass takes the same K blocks of every tile of a run, so a consumer
 *         keeps its activations in registers, and only the weights move.
 * Bound   by memory, or by the instructions of each stage when a weight has fewer than 4 bits.
 *
 *   producer warp        one stage, 16 rows by 8 K blocks        consumer warps, one for each K block
 *                       +---------+---------+-----+---------+
 *   TMA, cp.async ----> | block 0 | block 1 | ... | block 7 | -> dequantize, mma.sync  <-- activations, once a pass
 *   or plain loads      +---------+---------+-----+---------+         |
 *                                                                     v  the blocks' values, through shared memory
 *                                                                epilogue warp: adds the blocks in order, and stores
 *
 * Before pdl_wait, the producer fills the pipeline and the epilogue warp warms the instruction cache. */
#ifndef LS_CUDA_GEMM_GEMV_CUH
#define LS_CUDA_GEMM_GEMV_CUH

#include "kernels/cuda/gemm/gemv/kernel.cuh"
#include "kernels/cuda/gemm/gemv_consumer.cuh"
#include "kernels/cuda/gemm/gemv_epilogue.cuh"
#include "kernels/cuda/gemm/gemv_producer.cuh"

/* The instances for one token are those of gemv_bytes.cuh. */
template <int TYPE_GROUP, int TOKENS>
static __global__ void __maxnreg__(ls_gemv_registers(TOKENS, HAS_TMA))
    gemv_kernel(kernel_context ctx, const __grid_constant__ ls_matmul_args args,
                const __grid_constant__ gemv_layout layout) {
    __shared__ gemv_shared<TOKENS> shared;
    static_assert(sizeof shared <= ls_gemv_static_shared(TOKENS), "the plan leaves this much");
    const ls_gemv_memory &memory = args.gemv.memory;
    if (args.dispatch == LS_DENSE) {
        pdl_trigger();
    }
    load_codebook<TYPE_GROUP>(args, gemv_stages + memory.codebook_at);
    const int warp = warp_index();
    constexpr int HANDOVERS = gemv_shared<TOKENS>::HANDOVERS;
#pragma unroll 1
    for (int stage = warp - HANDOVERS; stage < memory.stages; stage += memory.consumers + 2) {
        stage < 0 ? shared.handover.init_stage(stage + HANDOVERS, memory.consumers * WARP, WARP)
                  : shared.weights.init_stage(stage, producer_arrivals(args.gemv.loader), memory.consumers * WARP);
    }
    __syncthreads();
    if (warp == memory.consumers) {
        fence_async_proxy(); /* shows the barriers to TMA */
        gemv_producer<TOKENS>{args, ctx, layout, shared, shared_address(gemv_stages)}.run();
    } else if (warp < memory.consumers) {
        /* The address goes through a shuffle, or ptxas would compute it again for each stage. */
        const uint32_t address = __shfl_sync(ALL_LANES, shared_address(gemv_stages), 0);
        gemv_consumer<TYPE_GROUP, TOKENS>{args, ctx, layout, shared, address, warp}.run();
    } else {
        gemv_epilogue<TOKENS>{args, ctx, layout, shared, gemv_stages + memory.totals_at}.run();
    }
}

template <int TYPE_GROUP> int launch_gemv(const ls_matmul_args &args, const ls_launch_config *how) {
    const ls_gemv_plan &plan = args.gemv;
    if (plan.block.warps) {
        return launch_gemv2<TYPE_GROUP>(args, how);
    }
    const ls_view &x = args.activations.x;
    const bool dense = args.dispatch == LS_DENSE;
    gemv_layout layout = {};
    layout.tiles = number_tiles(args);
    const int64_t tiles = static_cast<int64_t>(layout.tiles.count) * args.expert_tiles;
    if (tiles > INT32_MAX || plan.blocks < 1) {
        return cudaErrorInvalidValue;
    }
    layout.k_blocks = ls_matmul_k_blocks(args.k);
    layout.short_k_block = args.k / LS_K_BLOCK;
    for (int part = 0; part < args.part_count; part++) {
        layout.k_block_bytes[part] = ls_k_block_bytes(args.parts[part].type);
    }
    layout.tile_step = dense ? plan.blocks : 1;
    layout.block_tiles = static_cast<int>(tiles / plan.blocks);
    layout.longer = static_cast<int>(tiles % plan.blocks);
    layout.top_k = static_cast<int>(args.experts.ne[0]);
    layout.choice_step = x.ne[1] > 1 ? x.nb[1] : 0;
    const grid_shape shape = {plan.blocks, (plan.memory.consumers + 2) * WARP, plan.memory.bytes};
    if constexpr (TYPE_GROUP == ls_type_group_of(LS_Q4_K) || TYPE_GROUP == ls_type_group_of(LS_PQ2_0)) {
        if (plan.tokens == 1) {
            return launch<gemv_kernel<TYPE_GROUP, 1>>(how, shape, args, layout);
        }
    }
    return plan.tokens == GROUP_TOKENS ? launch<gemv_kernel<TYPE_GROUP, GROUP_TOKENS>>(how, shape, args, layout)
                                       : launch<gemv_kernel<TYPE_GROUP, 2 * GROUP_TOKENS>>(how, shape, args, layout);
}

#endif
